/* AMX's microkernel. Tiles 0 to 3 hold the sums of FM_LANES rows by a panel. Tile registers are not
 * renamed, so each operand takes turns in two. */
#ifndef FM_CPU_TILES_H
#define FM_CPU_TILES_H

#include "cpu/matmul.h"

#ifdef FM_MODELS_TILES
#include "cpu/tiles_model.h"
#else
#include "cpu/tiles_amx.h"
#endif

/* A right operand: word k of vector j is at `words + j * vector_stride + k * depth_stride`. */
typedef struct fm_tiled_panel {
  const fm_word *words;
  int64_t vectors, vector_stride, depth_stride;
} fm_tiled_panel;

/* Where sums wait for the vector units, while the tiles go on. */
typedef struct fm_tile_sums {
  _Alignas(64) fm_vec at[FM_LANES][FM_PANEL_VECTORS];
} fm_tile_sums;

FM_FORCE_INLINE void fm_tiles_clear(void) {
  FM_TILE_ZERO(0);
  FM_TILE_ZERO(1);
  FM_TILE_ZERO(2);
  FM_TILE_ZERO(3);
}

#define FM_ADD_VECTOR(j, a_tile, b_tile)                                   \
  if (b.vectors > (j)) {                                                   \
    FM_TILE_LOAD(b_tile, b.words + (j) * b.vector_stride, b.depth_stride); \
    FM_TILE_DOT(j, a_tile, b_tile);                                        \
  }
#define FM_ADD_SQUARE(a_tile, b_tile, other_b_tile) \
  do {                                              \
    FM_TILE_LOAD(a_tile, a, a_stride);              \
    FM_ADD_VECTOR(0, a_tile, b_tile)                \
    FM_ADD_VECTOR(1, a_tile, other_b_tile)          \
    FM_ADD_VECTOR(2, a_tile, b_tile)                \
    FM_ADD_VECTOR(3, a_tile, other_b_tile)          \
  } while (0)

/* Adds the product of `squares` times FM_LANES words of a's rows and of b. */
FM_FORCE_INLINE void fm_tiles_add(const fm_word *a, int64_t a_stride, fm_tiled_panel b,
                                  int64_t squares) {
  for (int64_t i = 0; i < squares; i++, a += FM_LANES, b.words += FM_LANES * b.depth_stride)
    if (i % 2 == 0)
      FM_ADD_SQUARE(4, 6, 7); /* NOLINT(bugprone-branch-clone): it cannot read asm */
    else if (b.vectors % 2 == 0)
      FM_ADD_SQUARE(5, 6, 7);
    else
      FM_ADD_SQUARE(5, 7, 6);
}

#undef FM_ADD_VECTOR
#undef FM_ADD_SQUARE

/* The same for twice the rows by two vectors, which loads b half as often. The later rows' sums
 * take the place of a panel's last two vectors. */
FM_FORCE_INLINE void fm_tiles_add_tall(const fm_word *a, int64_t a_stride, fm_tiled_panel b,
                                       int64_t squares) {
  for (int64_t i = 0; i < squares; i++, a += FM_LANES, b.words += FM_LANES * b.depth_stride) {
    FM_TILE_LOAD(4, a, a_stride);
    FM_TILE_LOAD(6, b.words, b.depth_stride);
    FM_TILE_DOT(0, 4, 6);
    FM_TILE_LOAD(7, b.words + b.vector_stride, b.depth_stride);
    FM_TILE_DOT(1, 4, 7);
    FM_TILE_LOAD(5, a + FM_LANES * a_stride, a_stride);
    FM_TILE_DOT(2, 5, 6);
    FM_TILE_DOT(3, 5, 7);
  }
}

FM_FORCE_INLINE void fm_tiles_store(float *panel, int64_t vectors) {
  const int64_t lanes = FM_LANES;
  FM_TILE_STORE(0, panel, FM_PANEL_WIDTH);
  if (vectors > 1)
    FM_TILE_STORE(1, panel + lanes, FM_PANEL_WIDTH);
  if (vectors > 2)
    FM_TILE_STORE(2, panel + 2 * lanes, FM_PANEL_WIDTH);
  if (vectors > 3)
    FM_TILE_STORE(3, panel + 3 * lanes, FM_PANEL_WIDTH);
}

#endif
