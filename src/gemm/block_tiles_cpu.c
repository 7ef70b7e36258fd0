/* fm_multiply_block on AMX. The tiles take one operand as it lies and the other transposed, so it
 * computes the transposed product: the right operand's lines, the weights, are only widened,
 * FM_LANES at a time into L1, and meet the left's whole slice from L2. A run's sums are scaled
 * while the next is multiplied. Bound by that widening with few rows, and else by L2. */
#include "gemm/block_cpu.h"

#ifdef FM_TILES
#include "core/interrupt.h"
#include "cpu/tiles.h"
#include "cpu/totals.h"

/* Of FM_LANES rows of the left operand. */
enum { VECTOR_WORDS = FM_SLICE_WORDS * FM_LANES, VECTOR_SCALES = FM_MOST_RUNS * FM_LANES };

static int64_t acc_count(int64_t rows, int64_t columns) {
  return fm_round_up(columns, FM_LANES) * fm_packed_stride(rows);
}

fm_block_scratch fm_block_scratch_for(fm_arena *arena, int64_t rows, int64_t columns,
                                      int64_t depth) {
  const int64_t vectors = fm_ceil_div(rows, FM_LANES);
  fm_block_scratch s = {0};
  s.left = fm_arena_take(arena, vectors * VECTOR_WORDS, sizeof(fm_word));
  s.lines = fm_arena_take(arena, (int64_t)FM_LANES * FM_LINE_STRIDE, sizeof(fm_word));
  s.left_scales = fm_arena_take(arena, vectors * VECTOR_SCALES, sizeof(float));
  s.panel_scales = fm_arena_take(arena, VECTOR_SCALES + FM_LANES, sizeof(float));
  s.acc = fm_arena_take(arena, acc_count(rows, columns), sizeof(float));
  s.totals = fm_take_totals(arena, acc_count(rows, columns), fm_ceil_div(depth, FM_SHORTEST_RUN));
  return s;
}

static fm_slice slice_at(const fm_block *block, int64_t k) {
  return (fm_slice){k, fm_min(block->depth - k, FM_SLICE_DEPTH), block->run};
}

static void load_left(const fm_block *block, fm_slice slice, const fm_block_scratch *s) {
  const fm_block_source *left = &block->left;
  for (int64_t row = 0; row < block->rows; row += FM_LANES) {
    const int64_t end = fm_min(row + FM_LANES, block->rows);
    for (int64_t next = end; left->prefetch && next < fm_min(end + FM_LANES, block->rows); next++)
      left->prefetch(left->self, next, slice);
    const fm_block_lanes to = {s->left + row * FM_SLICE_WORDS, s->left_scales + row * FM_MOST_RUNS,
                               FM_LANES};
    fm_load_lanes(left, row, end, slice, s->lines, to);
  }
}

/* Lines past the last keep what load_left put there. Nothing reads their sums. */
static void load_right(const fm_block *block, int64_t column, fm_slice slice,
                       const fm_block_scratch *s) {
  const fm_block_source *right = &block->right;
  const bool wraps = column + FM_LANES >= block->columns;
  const fm_slice next_slice = wraps ? slice_at(block, slice.k + FM_SLICE_DEPTH) : slice;
  const int64_t next = wraps ? 0 : column + FM_LANES;
  for (int64_t i = 0; i < FM_LANES; i++) {
    if (right->prefetch && next_slice.depth > 0 && next + i < block->columns)
      right->prefetch(right->self, next + i, next_slice);
    if (column + i < block->columns)
      right->load(right->self, column + i, slice, s->lines + i * FM_LINE_STRIDE,
                  s->panel_scales + i * FM_MOST_RUNS);
  }
}

/* A run's sums that have yet to be scaled and added. */
typedef struct pending_run {
  float *acc;
  const float *left_scales, *right_scales;
  int64_t vectors;
} pending_run;

FM_FORCE_INLINE void add_scaled(pending_run run, const fm_tile_sums *sums, int64_t lines,
                                int64_t stride) {
  for (int64_t j = 0; j < run.vectors; j++) {
    const fm_vec left_scale = fm_vec_load(run.left_scales + j * VECTOR_SCALES);
    float *acc = run.acc + j * FM_LANES;
    for (int64_t i = 0; i < lines; i++, acc += stride) {
      const fm_vec scale = left_scale * run.right_scales[i * FM_MOST_RUNS];
      fm_vec_store(acc, fm_vec_fma(sums->at[i][j], scale, fm_vec_load(acc)));
    }
  }
}

static void multiply_lines(const fm_block *block, int64_t column, fm_slice slice,
                           const fm_block_scratch *s) {
  const int64_t stride = fm_packed_stride(block->rows);
  const int64_t lines = fm_min(block->columns - column, FM_LANES);
  const int64_t words = fm_slice_words(slice);
  const int64_t run_words = slice.run / FM_WORD_DEPTH;
  fm_tile_sums sums;
  pending_run pending = {0};
  for (int64_t row = 0; row < block->rows; row += FM_PANEL_WIDTH) {
    const int64_t vectors = fm_panel_vectors(block->rows, row / FM_PANEL_WIDTH);
    for (int64_t word = 0, run = 0; word < words; word += run_words, run++) {
      const fm_tiled_panel left = {s->left + row * FM_SLICE_WORDS + word * FM_LANES, vectors,
                                   VECTOR_WORDS, FM_LANES};
      fm_tiles_clear();
      fm_tiles_add(s->lines + word, FM_LINE_STRIDE, left,
                   fm_min(run_words, words - word) / FM_LANES);
      add_scaled(pending, &sums, lines, stride);
      fm_tiles_store((float *)sums.at, vectors);
      pending = (pending_run){s->acc + column * stride + row,
                              s->left_scales + row * FM_MOST_RUNS + run * FM_LANES,
                              s->panel_scales + run, vectors};
    }
  }
  add_scaled(pending, &sums, lines, stride);
}

static void store_rows(const fm_block *block, const fm_block_scratch *s) {
  _Static_assert(FM_BLOCK_COLUMNS <= FM_LINE_STRIDE, "a row of results fits in a line");
  const int64_t stride = fm_packed_stride(block->rows);
  for (int64_t row = 0; row < block->rows; row += FM_LANES) {
    for (int64_t column = 0; column < block->columns; column += FM_LANES) {
      fm_vec square[FM_LANES];
      fm_vec_load_columns(square, s->acc + column * stride + row, stride);
      for (int64_t i = 0; i < FM_LANES; i++)
        fm_vec_store(s->lines + i * FM_LINE_STRIDE + column, square[i]);
    }
    for (int64_t i = 0; i < fm_min(block->rows - row, FM_LANES); i++)
      block->sink.store(block->sink.self, row + i, s->lines + i * FM_LINE_STRIDE);
  }
}

void fm_multiply_block(const fm_block *block, const fm_block_scratch *scratch) {
  const int64_t count = acc_count(block->rows, block->columns);
  memset(scratch->acc, 0, (size_t)count * sizeof(float));
  if (scratch->totals)
    memset(scratch->totals, 0, (size_t)count * sizeof(double));
  for (int64_t k = 0; k < block->depth; k += FM_SLICE_DEPTH) {
    const fm_slice slice = slice_at(block, k);
    if (scratch->totals && k % (FM_LONGEST_CHAIN * block->run) == 0)
      fm_add_to_totals(scratch->totals, scratch->acc, count);
    load_left(block, slice, scratch);
    fm_checkpoint();
    fm_tiles_begin();
    for (int64_t column = 0; column < block->columns; column += FM_LANES) {
      load_right(block, column, slice, scratch);
      multiply_lines(block, column, slice, scratch);
    }
    fm_tiles_end();
  }
  if (scratch->totals)
    fm_round_totals(scratch->totals, scratch->acc, count);
  store_rows(block, scratch);
}
#endif
