/* The caches of rows that sparse attention reads.
 *
 * A cache is [pages, page_size, bytes or elements a row], and slot s is row s % page_size of page
 * s / page_size. A matrix [S, bytes or elements a row] is a cache of S pages of one row. The last
 * dimension has stride 1. The formats are:
 *
 *   FM_KV_*      dtype, last  D    a row
 *   BF16         bf16, D      any  its D elements
 *   E4M3         e4m3, D      any  its D codes; the call gives one scale for the whole cache
 *   V32          u8, 656      576  512 e4m3, four f32 scales, one for each 128, then 64 bf16
 *   V32_NO_ROPE  u8, 528      512  the same without the bf16
 *   V4           u8, 584      512  448 e4m3 and 64 bf16; seven ue8m0, one for each 64, and a pad
 *   V41          u8, 528      512  512 e4m3; 16 ue8m0, one for each 32
 *   V41_FP4      u8, 288      512  512 e2m1, the even one in the low bits; 32 e4m3, one for each 16
 *
 * V4, V41_PLANAR and V41_FP4_PLANAR are planar: a page has the values of all its rows, which is
 * what stands before the semicolon, and then the scales of all. Pages may be any distance apart,
 * and so may rows, except that a planar page is dense. Rows of u8 start on 4-byte boundaries.
 *
 * With FM_KV_AUTO, the dtype and the last dimension tell the format. Several formats have 528 and
 * 288 bytes, so those must be named.
 *
 * A ue8m0 byte stands for 2^(byte - 127), and 255 for NaN. Everywhere, a code of a u8 format counts
 * as its fp32 product with its scale, rounded to bf16.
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

enum {
  FM_KV_AUTO = 0,
  FM_KV_BF16 = 1,
  FM_KV_E4M3 = 2,
  FM_KV_V32 = 3,
  FM_KV_V32_NO_ROPE = 4,
  FM_KV_V4 = 5,
  FM_KV_V41 = 6,
  FM_KV_V41_FP4 = 7,
  FM_KV_V41_PLANAR = 8,
  FM_KV_V41_FP4_PLANAR = 9
};

/* Writes row t, which is x[t] followed by tail[t], to slot slots[t]. A slot outside the cache, such
 * as -1, is skipped. Two tokens must not name one slot. No other byte is written, padding included.
 *
 * With amax the largest finite |x| of a block, its scale is:
 *
 *   V32, V4  max(amax / 448, 1e-4) rounded up to a power of two, as FlashMLA makes it
 *   V41      max(amax, 1e-4) / 448 rounded up to a power of two, as vLLM makes it
 *   V41_FP4  the fp32 product of amax and 1 / 6, within [2^-9, 448], rounded to e4m3
 *
 * A code is the fp32 quotient of x and its scale. Codes and bf16 round to nearest, ties to even,
 * and codes saturate: FP4 at 2688, and E4M3 at 448 times `scale`. An element or quotient that is
 * NaN or infinite is stored as NaN, and leaves the others as they would be beside a zero. e2m1 has
 * no NaN, so there its whole block becomes NaN, with codes of 0. A magnitude above 3.29e38 may
 * round to 2^128, and then reads back as an infinity. */
typedef struct fm_kv_append_args {
  size_t struct_size;
  fm_tensor x;     /* float [T, D], or [T, D - R] with a tail; not of width 0 */
  fm_tensor tail;  /* optional [T, R] of x's dtype, for any R: the RoPE part, say */
  fm_tensor slots; /* int [T] */
  fm_tensor cache; /* output */
  int64_t format;  /* FM_KV_* */
  fm_tensor scale; /* float [1] or [], given if and only if the cache is in FM_KV_E4M3 */
} fm_kv_append_args;

FM_API fm_status fm_kv_append(const fm_kv_append_args *args, const fm_context *context);
FM_API fm_status fm_kv_append_workspace(const fm_kv_append_args *args, const fm_context *context,
                                        size_t *bytes);
FM_API fm_status fm_kv_append_kernel(const fm_kv_append_args *args, const fm_context *context,
                                     const char **name);

/* out[i] is the row in slot slots[i], as attention sees it, or zeros for a slot outside the cache.
 * bf16 elements keep their bits. A code's product with its scale is rounded to bf16, in
 * FM_KV_E4M3 too, and becomes 0x7fff if it is NaN. */
typedef struct fm_kv_gather_args {
  size_t struct_size;
  fm_tensor cache;
  fm_tensor slots; /* int [N] */
  fm_tensor out;   /* output, bf16 [N, D] */
  int64_t format;  /* FM_KV_* */
  fm_tensor scale; /* float [1] or [], given if and only if the cache is in FM_KV_E4M3 */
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
