/* Appending tokens to the caches that paged_attention.h reads.
 *
 * k[t] and v[t] go to row slots[t] % page_size of page slots[t] / page_size. A slot outside the
 * cache, such as -1, is skipped. Tokens may come in any order and share pages, but two must not
 * name one slot. The caches may have any strides, which covers NHD, HND and the two packed
 * together; [S, Hkv, D or V] is S pages of one row.
 *
 * An element is multiplied in fp32 by the fp32 reciprocal of its scale, if it has one, and rounded
 * to the nearest finite value of the cache's dtype, ties to even. One that is NaN or infinite is
 * stored as NaN and leaves the others as they would be beside a zero.
 *
 * Unless `fixed_scales` is set, a call also maintains the scales of the pages that it writes to,
 * one for each head of k and of v. What the new elements need is the least power of two that,
 * times 448, reaches their largest finite magnitude.
 *
 *   - A page's first live_rows[page] rows keep their meaning, unless the call writes them. Writes
 *     may come in any order, as a ring buffer's do.
 *   - If no such row stays, the page starts afresh with that scale, whatever its old scale and
 *     bytes. So neither caches nor scales need clearing.
 *   - If all stay, the scale only rises. Otherwise it may also fall, as far as those that stay
 *     allow. They are multiplied by old scale / new scale, which between powers of two is exact but
 *     for underflow.
 *
 * Scales lie between 2^-100 and 2^120; one that is read outside that range counts as the nearer
 * bound, and NaN as the lower. A magnitude above 3.29e38 may round to 2^128 in e4m3, and then reads
 * back as an infinity. No other byte is written, and every back end gives the same bits. Only
 * maintained scales need a workspace: 4 bytes for each row of the cache, 8 for each page, and about
 * 16 for each head of each token.
 *
 * Where a shape starts with T, it may start with two dimensions that step through memory as one,
 * such as B, n. The last dimension of k, v and the caches has stride 1.
 * Limits: T and pages * page_size at most 2^30, Hkv from 1 to 4096, T * Hkv at most 2^32, D and V
 * from 1 to 1024. */
#ifndef FULMEN_PAGED_APPEND_H
#define FULMEN_PAGED_APPEND_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct fm_paged_append_args {
  size_t struct_size;
  fm_tensor k;       /* float [T, Hkv, D] */
  fm_tensor v;       /* [T, Hkv, V] of k's dtype */
  fm_tensor slots;   /* int [T] */
  fm_tensor k_cache; /* output, bf16, f16, e4m3 or e5m2 [pages, page_size, Hkv, D] */
  fm_tensor v_cache; /* output, [pages, page_size, Hkv, V] of k_cache's dtype */
  /* Optional [pages, Hkv, 2], of k and of v, for FP8 caches: f32, or if they are fixed, float.
   * Those of e5m2 are fixed. */
  fm_tensor kv_scales;
  /* If nonzero, kv_scales is only read, so strides of 0 may broadcast one scale a tensor. */
  int64_t fixed_scales;
  /* int [pages]: how many leading rows of each page matter before this call, clamped to
   * [0, page_size]. Maintained scales need it unless page_size is 1. It is only read. */
  fm_tensor live_rows;
} fm_paged_append_args;

FM_API fm_status fm_paged_append(const fm_paged_append_args *args, const fm_context *context);
FM_API fm_status fm_paged_append_workspace(const fm_paged_append_args *args,
                                           const fm_context *context, size_t *bytes);
FM_API fm_status fm_paged_append_kernel(const fm_paged_append_args *args, const fm_context *context,
                                        const char **name);

#ifdef __cplusplus
}
#endif

#endif
