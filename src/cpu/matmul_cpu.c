/* The GEMM microkernel. Accumulators of FM_TILE_ROWS rows by up to FM_PANEL_VECTORS vectors stay in
 * registers for the whole depth; each step loads a row of b and broadcasts a word from each row of
 * a. Operands are expected in L2, which streams them fast enough. Bound by the multiply-add
 * units. */
#include "cpu/matmul.h"

#include "core/interrupt.h"
#include "cpu/prefetcher.h"

#ifndef FM_TILES
typedef fm_vec tile_row[FM_PANEL_VECTORS];

FM_FORCE_INLINE void store_acc(const tile_row acc, float *c, const float *carry, int64_t vectors) {
  FM_UNROLL
  for (int64_t j = 0; j < vectors; j++, c += FM_LANES)
    fm_vec_store(c, carry ? fm_vec_fma(fm_vec_load(c), fm_vec_load(carry + j * FM_LANES), acc[j])
                          : acc[j]);
}

FM_FORCE_INLINE void add_terms(tile_row acc, fm_word a, const fm_word *b, int64_t vectors) {
  FM_UNROLL
  for (int64_t j = 0; j < vectors; j++)
    acc[j] = fm_words_dot(fm_vec_splat(a), fm_vec_load(b + j * FM_LANES), acc[j]);
}

/* Computes the product's first `rows` rows and leaves the others in `m`. */
FM_FORCE_INLINE void multiply_tile(fm_product *m, int64_t rows, int64_t vectors) {
  tile_row acc[FM_TILE_ROWS] = {0};
  const fm_word *a = m->a;
  const fm_word *b = m->b;
  const fm_word *end = b + m->depth * FM_PANEL_WIDTH;
  do {
    FM_UNROLL
    for (int64_t i = 0; i < rows; i++)
      add_terms(acc[i], a[i * m->a_row_stride], b, vectors);
    a += m->a_depth_stride;
    b += FM_PANEL_WIDTH;
  } while (b < end);
  FM_UNROLL
  for (int64_t i = 0; i < rows; i++)
    store_acc(acc[i], m->c + i * FM_PANEL_WIDTH, m->carry, vectors);
  m->a += rows * m->a_row_stride;
  m->c += rows * FM_PANEL_WIDTH;
  m->rows -= rows;
}

FM_FORCE_INLINE void multiply(fm_product rest, int64_t vectors) {
  fm_prefetcher ahead = fm_prefetcher_of(rest.upcoming, fm_max(rest.rows / FM_TILE_ROWS, 1));
  while (rest.rows >= FM_TILE_ROWS) {
    fm_prefetch_some(&ahead);
    multiply_tile(&rest, FM_TILE_ROWS, vectors);
  }
  while (rest.rows > 0)
    multiply_tile(&rest, 1, vectors);
}

void fm_matmul(const fm_product *product) {
  fm_checkpoint();
  if (product->vectors == FM_PANEL_VECTORS)
    multiply(*product, FM_PANEL_VECTORS);
  else if (FM_PANEL_VECTORS > 3 && product->vectors == 3)
    multiply(*product, 3);
  else if (FM_PANEL_VECTORS > 2 && product->vectors == 2)
    multiply(*product, 2);
  else
    multiply(*product, 1);
}
#endif

void fm_matmul_block(const fm_blocked_product *block) {
  const fm_matmul_scratch *s = &block->scratch;
  const int64_t panels = fm_ceil_div(block->columns, FM_PANEL_WIDTH);
  const int64_t panel_size = block->rows * FM_PANEL_WIDTH;
  const int64_t slices = fm_ceil_div(block->depth, FM_MATMUL_SLICE);
  float ones[FM_PANEL_WIDTH];
  for (int i = 0; i < FM_PANEL_WIDTH; i++)
    ones[i] = 1;
  if (slices == 0 || s->totals)
    memset(s->acc, 0, (size_t)(panels * panel_size) * sizeof *s->acc);
  for (int64_t slice = 0; slice < slices; slice++) {
    const int64_t k = slice * FM_MATMUL_SLICE;
    fm_product product = {.rows = block->rows,
                          .depth = fm_words_for(fm_min(block->depth - k, FM_MATMUL_SLICE)),
                          .carry = slice ? ones : NULL};
    block->pack_slice(block, k, &product);
    for (int64_t panel = 0; panel < panels; panel++) {
      product.b = block->right_panel(block, k, panel);
      product.c = s->acc + panel * panel_size;
      product.vectors = fm_panel_vectors(block->columns, panel);
      fm_matmul(&product);
    }
    fm_carry_chain(s->totals, s->acc, panels * panel_size, slice, slices);
  }
}
