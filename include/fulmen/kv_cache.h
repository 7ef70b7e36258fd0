/* The caches of rows that sparse attention reads.
 *
 * A cache is [pages, page_size, bytes or elements a row], and slot s is row s % page_size of page
 * s / page_size. A matrix [S, bytes or elements a row] is a cache of S pages of one row. The dtype
 * and the last dimension, which has stride 1, tell the format:
 *
 *   bf16  bf16, D  a row is its D elements
 *   V3.2  u8, 656  D = 576. A row is 512 e4m3, four f32 scales, one for each 128, then 64 bf16.
 *   V4    u8, 584  D = 512. A page is page_size rows of 448 e4m3 and 64 bf16, then page_size
 *                  groups of seven ue8m0 scales, one for each 64, and a byte of padding.
 *
 * The last two are FlashMLA's. Pages may be any distance apart, and so may rows, except that a V4
 * page is dense. V3.2 and V4 rows start on 4-byte boundaries. A ue8m0 byte stands for
 * 2^(byte - 127), and 255 for NaN. Everywhere, an e4m3 element counts as its fp32 product with its
 * scale, rounded to bf16.
 *
 * In the operations below, every back end gives the same bits and none needs a workspace. The last
 * dimension of x, tail and out has stride 1. Where a shape starts with T or N, it may start with
 * two dimensions that step through memory as one, such as B, next_n.
 *
 * Limits: pages * page_size, T and N at most 2^30, D from 1 to 1024. */
#ifndef FULMEN_KV_CACHE_H
#define FULMEN_KV_CACHE_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Writes row t, which is x[t] followed by tail[t], to slot slots[t]. A slot outside the cache, such
 * as -1, is skipped. Two tokens must not name one slot. No other byte is written, padding included.
 *
 * A block's scale is max(largest finite |x| / 448, 1e-4) rounded up to a power of two, as FlashMLA
 * makes it. Elements round to the nearest e4m3 or bf16, ties to even. In every format, an element
 * that is NaN or infinite is stored as NaN and leaves the others as they would be beside a zero.
 * A magnitude above 3.29e38 may round to 2^128, and then reads back as an infinity. */
typedef struct fm_kv_append_args {
  size_t struct_size;
  fm_tensor x;     /* float [T, D], or [T, D - R] with a tail; not of width 0 */
  fm_tensor tail;  /* optional [T, R] of x's dtype, for any R: the RoPE part, say */
  fm_tensor slots; /* int [T] */
  fm_tensor cache; /* output */
} fm_kv_append_args;

FM_API fm_status fm_kv_append(const fm_kv_append_args *args, const fm_context *context);
FM_API fm_status fm_kv_append_workspace(const fm_kv_append_args *args, const fm_context *context,
                                        size_t *bytes);
FM_API fm_status fm_kv_append_kernel(const fm_kv_append_args *args, const fm_context *context,
                                     const char **name);

/* out[i] is the row in slot slots[i], as attention sees it, or zeros for a slot outside the cache.
 * bf16 elements keep their bits, and an e4m3 product that is NaN becomes 0x7fff. */
typedef struct fm_kv_gather_args {
  size_t struct_size;
  fm_tensor cache;
  fm_tensor slots; /* int [N] */
  fm_tensor out;   /* output, bf16 [N, D] */
} fm_kv_gather_args;

FM_API fm_status fm_kv_gather(const fm_kv_gather_args *args, const fm_context *context);
FM_API fm_status fm_kv_gather_workspace(const fm_kv_gather_args *args, const fm_context *context,
                                        size_t *bytes);
FM_API fm_status fm_kv_gather_kernel(const fm_kv_gather_args *args, const fm_context *context,
                                     const char **name);

#ifdef __cplusplus
}
#endif

#endif
