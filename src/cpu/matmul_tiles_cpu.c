/* fm_matmul on AMX, FM_LANES rows at a time. A left operand that lies by columns, and the ragged
 * edges of either, go through zero-padded copies. Sums that need more than a store are finished
 * while the next rows are multiplied. Bound by the tile unit, or else by those copies. */
#include "cpu/prefetcher.h"

#ifdef FM_TILES
#include "core/interrupt.h"
#include "cpu/tiles.h"

enum { COPY_WORDS = 4 * FM_LANES };

typedef struct left_copy {
  _Alignas(64) fm_word rows[FM_LANES][COPY_WORDS];
} left_copy;

FM_FORCE_INLINE void copy_square(fm_word *to, const fm_product *m, const fm_word *from,
                                 int64_t rows, int64_t words) {
  const bool by_rows = m->a_depth_stride == 1;
  const int64_t stride = by_rows ? m->a_row_stride : m->a_depth_stride;
  fm_vec square[FM_LANES];
  FM_UNROLL
  for (int64_t i = 0; i < FM_LANES; i++)
    square[i] = i < (by_rows ? rows : words)
                    ? fm_vec_load_as(FM_F32, from, i * stride, by_rows ? words : rows)
                    : (fm_vec){0};
  if (!by_rows)
    fm_vec_transpose(square);
  FM_UNROLL
  for (int64_t i = 0; i < FM_LANES; i++)
    fm_vec_store(to + i * COPY_WORDS, square[i]);
}

static void copy_left(left_copy *to, const fm_product *m, int64_t row, int64_t first, int64_t end) {
  const int64_t rows = m->rows - row;
  for (int64_t k = first; k < end; k += FM_LANES) {
    const fm_word *from = m->a + row * m->a_row_stride + k * m->a_depth_stride;
    if (rows >= FM_LANES && end - k >= FM_LANES)
      copy_square(&to->rows[0][k - first], m, from, FM_LANES, FM_LANES);
    else
      copy_square(&to->rows[0][k - first], m, from, rows, end - k);
  }
}

static fm_tiled_panel panel_of(const fm_product *m, const fm_word *words) {
  return (fm_tiled_panel){words, m->vectors, FM_LANES, FM_PANEL_WIDTH};
}

/* `b_edge` has the words past the last whole square. */
static void multiply_rows(const fm_product *m, int64_t row, const fm_word *b_edge) {
  const int64_t whole = m->depth / FM_LANES * FM_LANES;
  const bool in_place = m->a_depth_stride == 1 && row + FM_LANES <= m->rows;
  fm_tiles_clear();
  if (in_place)
    fm_tiles_add(m->a + row * m->a_row_stride, m->a_row_stride, panel_of(m, m->b),
                 whole / FM_LANES);
  for (int64_t k = in_place ? whole : 0; k < m->depth; k += COPY_WORDS) {
    const int64_t end = fm_min(k + COPY_WORDS, m->depth);
    left_copy copy;
    copy_left(&copy, m, row, k, end);
    fm_tiles_add(copy.rows[0], COPY_WORDS, panel_of(m, m->b + k * FM_PANEL_WIDTH),
                 (end - k) / FM_LANES);
    if (end > whole)
      fm_tiles_add(&copy.rows[0][whole - k], COPY_WORDS, panel_of(m, b_edge), 1);
  }
}

static void finish_rows(const fm_product *m, int64_t row, const fm_tile_sums *sums) {
  const int64_t rows = fm_min(m->rows - row, FM_LANES);
  for (int64_t j = 0; j < m->vectors; j++) {
    float *c = m->c + row * FM_PANEL_WIDTH + j * FM_LANES;
    const bool carries = m->carry;
    const fm_vec carry = carries ? fm_vec_load(m->carry + j * FM_LANES) : (fm_vec){0};
    for (int64_t i = 0; i < rows; i++, c += FM_PANEL_WIDTH)
      fm_vec_store(c, carries ? fm_vec_fma(fm_vec_load(c), carry, sums->at[i][j]) : sums->at[i][j]);
  }
}

void fm_matmul(const fm_product *product) {
  const fm_product *m = product;
  const int64_t edge = m->depth % FM_LANES;
  fm_tile_sums b_edge;
  for (int64_t k = 0; edge && k < FM_LANES; k++)
    for (int64_t j = 0; j < m->vectors; j++)
      b_edge.at[k][j] =
          k < edge ? fm_vec_load(m->b + (m->depth - edge + k) * FM_PANEL_WIDTH + j * FM_LANES)
                   : (fm_vec){0};
  fm_prefetcher ahead = fm_prefetcher_of(m->upcoming, fm_ceil_div(m->rows, FM_LANES));
  fm_tile_sums sums;
  bool has_sums = false;
  fm_checkpoint();
  fm_tiles_begin();
  int64_t row = 0;
  for (; row < m->rows; row += FM_LANES) {
    multiply_rows(m, row, (const fm_word *)b_edge.at);
    fm_prefetch_some(&ahead);
    if (has_sums)
      finish_rows(m, row - FM_LANES, &sums);
    has_sums = m->carry || row + FM_LANES > m->rows;
    fm_tiles_store(has_sums ? (float *)sums.at : m->c + row * FM_PANEL_WIDTH, m->vectors);
  }
  fm_tiles_end();
  if (has_sums)
    finish_rows(m, row - FM_LANES, &sums);
}
#endif
