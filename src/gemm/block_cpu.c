/* For each slice of K, the left operand's lines are packed once, and the right one's a panel at a
 * time. The microkernel sums one run for FM_TILE_ROWS rows by a panel in registers, which is then
 * scaled and added to the block's accumulators. The next panel is prefetched meanwhile. Bound by
 * the FMA units. */
#include "gemm/block_cpu.h"

#include "core/interrupt.h"
#include "cpu/totals.h"

void fm_load_lanes(const fm_block_source *source, int64_t first, int64_t end, fm_slice slice,
                   fm_word *lines, fm_block_lanes to) {
  const int64_t words = fm_slice_words(slice);
  const int64_t runs = fm_ceil_div(slice.depth, slice.run);
  for (int64_t i = 0; i < FM_LANES; i++) {
    float scales[FM_MOST_RUNS + FM_LANES] = {0};
    fm_word *line = lines + i * FM_LINE_STRIDE;
    if (first + i < end)
      source->load(source->self, first + i, slice, line, scales);
    else
      memset(line, 0, (size_t)words * sizeof *line);
    for (int64_t run = 0; run < runs; run++)
      to.scales[run * to.width + i] = scales[run];
  }
  for (int64_t word = 0; word < words; word += FM_LANES) {
    fm_vec square[FM_LANES];
    fm_vec_load_columns(square, lines + word, FM_LINE_STRIDE);
    FM_UNROLL
    for (int64_t i = 0; i < FM_LANES; i++)
      fm_vec_store(to.words + (word + i) * to.width, square[i]);
  }
}

#ifndef FM_TILES
enum { LINES_AHEAD = 6 };

static int64_t acc_stride(int64_t columns) {
  return fm_packed_stride(fm_round_up(columns, FM_PANEL_WIDTH));
}

fm_block_scratch fm_block_scratch_for(fm_arena *arena, int64_t rows, int64_t columns,
                                      int64_t depth) {
  fm_block_scratch s;
  s.left = fm_arena_take(arena, rows * FM_LINE_STRIDE, sizeof(fm_word));
  s.lines = fm_arena_take(arena, (int64_t)FM_LANES * FM_LINE_STRIDE, sizeof(fm_word));
  s.panel = fm_arena_take(arena, (int64_t)FM_SLICE_WORDS * FM_PANEL_WIDTH, sizeof(fm_word));
  s.left_scales = fm_arena_take(arena, rows * FM_MOST_RUNS + FM_LANES, sizeof(float));
  s.panel_scales = fm_arena_take(arena, (int64_t)FM_MOST_RUNS * FM_PANEL_WIDTH, sizeof(float));
  s.acc = fm_arena_take(arena, rows * acc_stride(columns), sizeof(float));
  s.totals = fm_take_totals(arena, rows * acc_stride(columns), fm_ceil_div(depth, FM_SHORTEST_RUN));
  return s;
}

/* A slice of the right operand's lines from `first` to `end` - 1. */
typedef struct panel {
  fm_slice slice;
  int64_t first, end;
} panel;

static panel panel_at(const fm_block *block, int64_t k, int64_t first) {
  const fm_slice slice = {k, fm_min(block->depth - k, FM_SLICE_DEPTH), block->run};
  return (panel){slice, first, fm_min(first + FM_PANEL_WIDTH, block->columns)};
}

static panel panel_after(const fm_block *block, panel now) {
  return now.end < block->columns ? panel_at(block, now.slice.k, now.end)
                                  : panel_at(block, now.slice.k + FM_SLICE_DEPTH, 0);
}

/* The product of a loaded slice and a loaded panel, from some row on. */
typedef struct product {
  const fm_word *left, *panel;
  const float *left_scales, *panel_scales;
  float *acc;
  int64_t acc_stride, words, run_words;
} product;

typedef fm_vec tile_row[FM_PANEL_VECTORS];

FM_FORCE_INLINE void microkernel(tile_row *tile, int64_t rows, int64_t vectors, const fm_word *left,
                                 const fm_word *right, int64_t words) {
  const fm_word *end = left + words;
  do {
    FM_UNROLL
    for (int64_t i = 0; i < rows; i++) {
      const fm_vec word = fm_vec_splat(left[i * FM_LINE_STRIDE]);
      FM_UNROLL
      for (int64_t j = 0; j < vectors; j++)
        tile[i][j] = fm_words_dot(word, fm_vec_load(right + j * FM_LANES), tile[i][j]);
    }
    right += FM_PANEL_WIDTH;
  } while (++left < end);
}

FM_FORCE_INLINE void add_scaled(float *acc, const fm_vec *terms, int64_t vectors, float left_scale,
                                const float *right_scales) {
  FM_UNROLL
  for (int64_t j = 0; j < vectors; j++) {
    const fm_vec scale = fm_vec_load(right_scales + j * FM_LANES) * left_scale;
    fm_vec_store(acc + j * FM_LANES, fm_vec_fma(terms[j], scale, fm_vec_load(acc + j * FM_LANES)));
  }
}

FM_FORCE_INLINE void multiply_tile(const product *p, int64_t row, int64_t rows, int64_t vectors) {
  const float *left_scales = p->left_scales + row * FM_MOST_RUNS;
  const float *panel_scales = p->panel_scales;
  const int64_t stride = p->acc_stride;
  float *acc = p->acc + row * stride;
  for (int64_t word = 0; word < p->words; word += p->run_words) {
    tile_row tile[FM_TILE_ROWS] = {0};
    microkernel(tile, rows, vectors, p->left + row * FM_LINE_STRIDE + word,
                p->panel + word * FM_PANEL_WIDTH, fm_min(p->run_words, p->words - word));
    FM_UNROLL
    for (int64_t i = 0; i < rows; i++)
      add_scaled(acc + i * stride, tile[i], vectors, left_scales[i * FM_MOST_RUNS], panel_scales);
    left_scales++;
    panel_scales += FM_PANEL_WIDTH;
  }
}

/* Returns how many of the `left` rows it did. */
static int64_t multiply_some(const product *p, int64_t row, int64_t left) {
  if (left >= FM_TILE_ROWS) {
    multiply_tile(p, row, FM_TILE_ROWS, FM_PANEL_VECTORS);
    return FM_TILE_ROWS;
  }
  if (left >= 4) {
    multiply_tile(p, row, 4, FM_PANEL_VECTORS);
    return 4;
  }
  if (left >= 2) {
    multiply_tile(p, row, 2, FM_PANEL_VECTORS);
    return 2;
  }
  multiply_tile(p, row, 1, FM_PANEL_VECTORS);
  return 1;
}

static void multiply_panel(const fm_block *block, panel now, const fm_block_scratch *s) {
  const product p = {.left = s->left,
                     .panel = s->panel,
                     .left_scales = s->left_scales,
                     .panel_scales = s->panel_scales,
                     .acc = s->acc + now.first,
                     .acc_stride = acc_stride(block->columns),
                     .words = fm_slice_words(now.slice),
                     .run_words = block->run / FM_WORD_DEPTH};
  panel next = panel_after(block, now);
  if (!block->right.prefetch || next.slice.depth <= 0)
    next.end = next.first;
  const int64_t lines_per_tile =
      fm_ceil_div(FM_PANEL_WIDTH, fm_ceil_div(block->rows, FM_TILE_ROWS));
  for (int64_t row = 0; row < block->rows; row += multiply_some(&p, row, block->rows - row))
    for (int64_t i = 0; i < lines_per_tile && next.first < next.end; i++)
      block->right.prefetch(block->right.self, next.first++, next.slice);
}

static void load_left(const fm_block *block, fm_slice slice, const fm_block_scratch *s) {
  const fm_block_source *left = &block->left;
  for (int64_t row = 0; row < block->rows; row++) {
    if (left->prefetch && row + LINES_AHEAD < block->rows)
      left->prefetch(left->self, row + LINES_AHEAD, slice);
    left->load(left->self, row, slice, s->left + row * FM_LINE_STRIDE,
               s->left_scales + row * FM_MOST_RUNS);
  }
}

void fm_multiply_block(const fm_block *block, const fm_block_scratch *scratch) {
  const int64_t stride = acc_stride(block->columns);
  const int64_t count = block->rows * stride;
  memset(scratch->acc, 0, (size_t)count * sizeof(float));
  if (scratch->totals)
    memset(scratch->totals, 0, (size_t)count * sizeof(double));
  for (panel now = panel_at(block, 0, 0); now.slice.depth > 0; now = panel_after(block, now)) {
    if (now.first == 0 && scratch->totals && now.slice.k % (FM_LONGEST_CHAIN * block->run) == 0)
      fm_add_to_totals(scratch->totals, scratch->acc, count);
    if (now.first == 0)
      load_left(block, now.slice, scratch);
    for (int64_t lane = 0; lane < FM_PANEL_WIDTH; lane += FM_LANES)
      fm_load_lanes(
          &block->right, now.first + lane, now.end, now.slice, scratch->lines,
          (fm_block_lanes){scratch->panel + lane, scratch->panel_scales + lane, FM_PANEL_WIDTH});
    fm_checkpoint();
    multiply_panel(block, now, scratch);
  }
  if (scratch->totals)
    fm_round_totals(scratch->totals, scratch->acc, count);
  for (int64_t row = 0; row < block->rows; row++)
    block->sink.store(block->sink.self, row, scratch->acc + row * stride);
}
#endif
