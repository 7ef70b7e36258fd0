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
 * Limits: pages * page_size at most 2^30, D from 1 to 1024. */
#ifndef FULMEN_KV_CACHE_H
#define FULMEN_KV_CACHE_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

#ifdef __cplusplus
}
#endif

#endif
