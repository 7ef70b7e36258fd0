/* AMX's eight tile registers in plain C, each a square of FM_LANES words. This file defines what
 * the primitives mean. The sanitizers cannot see what the real instructions touch, so their build
 * runs this instead, on any CPU. A tile's number is a literal, and a stride counts words. */
#ifndef FM_CPU_TILES_MODEL_H
#define FM_CPU_TILES_MODEL_H

#include "cpu/words.h"

#include <stdlib.h>

/* Weak, so that all files share one. */
__attribute__((weak)) _Thread_local struct fm_tile_unit {
  bool is_begun;
  fm_vec tiles[8][FM_LANES];
} fm_tile_unit;

/* Nothing that may use tiles of its own, or not return, may come between these two. */
FM_INLINE void fm_tiles_begin(void) {
  if (fm_tile_unit.is_begun)
    abort();
  fm_tile_unit.is_begun = true;
}

FM_INLINE void fm_tiles_end(void) { fm_tile_unit.is_begun = false; }

FM_INLINE fm_vec *fm_tile(int number) {
  if (!fm_tile_unit.is_begun)
    abort();
  return fm_tile_unit.tiles[number];
}

FM_INLINE void fm_copy_square(void *to, int64_t to_stride, const void *from, int64_t from_stride) {
  for (int64_t i = 0; i < FM_LANES; i++)
    fm_vec_store((float *)to + i * to_stride, fm_vec_load((const float *)from + i * from_stride));
}

/* A tile's terms are summed before they meet c, so the bits depend on where tiles start. */
FM_INLINE void fm_add_square_product(fm_vec *c, const fm_vec *a, const fm_vec *b) {
  for (int i = 0; i < FM_LANES; i++) {
    fm_vec sum = {0};
    for (int k = 0; k < FM_LANES; k++)
      sum = fm_words_dot(fm_vec_splat(a[i][k]), b[k], sum);
    c[i] += sum;
  }
}

#define FM_TILE_ZERO(tile) memset(fm_tile(tile), 0, FM_LANES * sizeof(fm_vec))
#define FM_TILE_LOAD(tile, from, stride) fm_copy_square(fm_tile(tile), FM_LANES, from, stride)
#define FM_TILE_STORE(tile, to, stride) fm_copy_square(to, stride, fm_tile(tile), FM_LANES)
#define FM_TILE_DOT(c, a, b) fm_add_square_product(fm_tile(c), fm_tile(a), fm_tile(b))

#endif
