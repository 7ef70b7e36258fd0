/* As many slices of a as stay in L2, a slab, are transposed at once. Each strip of b's lines then
 * streams through that slab, widened into L1 a slice at a time while the next is prefetched. Bound
 * by that stream with few rows, and else by the microkernel.
 *
 * MXFP4's scales would end a run every 32 terms. They are powers of two, so they go into the words
 * instead, wherever that is exact. */
#include "gemm/block_cpu.h"

#include "core/interrupt.h"
#include "cpu/totals.h"

#ifdef FM_TILES
#include "cpu/tiles.h"
enum { SLAB_VECTORS = 2 * FM_BLOCK_ROWS / FM_LANES }; /* such processors have 2 MB of L2 */
#else
enum { SLAB_VECTORS = FM_BLOCK_ROWS / FM_LANES };
#endif

static int64_t strip_sums(int64_t rows) { return fm_ceil_div(rows, FM_LANES) * FM_VECTOR_SUMS; }

static int64_t block_sums(int64_t rows, int64_t columns) {
  return fm_ceil_div(columns, FM_STRIP_LINES) * strip_sums(rows);
}

fm_block_scratch fm_block_scratch_for(fm_arena *arena, int64_t rows, int64_t columns,
                                      int64_t depth) {
  const int64_t vectors =
      fm_min(fm_ceil_div(rows, FM_LANES) * fm_ceil_div(depth, FM_SLICE_DEPTH), SLAB_VECTORS);
  fm_block_scratch s;
  s.a = fm_arena_take(arena, vectors * FM_VECTOR_WORDS, sizeof(fm_word));
  s.lines = fm_arena_take(arena, (int64_t)FM_STRIP_LINES * FM_LINE_STRIDE, sizeof(fm_word));
  s.a_scales = fm_arena_take(arena, vectors * FM_VECTOR_SCALES, sizeof(float));
  s.line_scales = fm_arena_take(arena, FM_STRIP_LINES * FM_MOST_RUNS + FM_LANES, sizeof(float));
  s.acc = fm_arena_take(arena, block_sums(rows, columns), sizeof(float));
  s.spare_acc = fm_arena_take(arena, strip_sums(rows), sizeof(float));
  s.totals =
      fm_take_totals(arena, block_sums(rows, columns), fm_ceil_div(depth, FM_GEMM_BLOCK_STEP));
  return s;
}

/* The largest power of two that divides these block sizes, ORed together, and a slice. */
static int64_t run_of(int32_t sizes) {
  sizes |= FM_SLICE_DEPTH;
  return sizes & -sizes;
}

static int64_t common_run(const fm_block *block) {
  return run_of(block->a->of->block_k | block->b->of->block_k);
}

/* A bf16 times b's scale alone could leave fp32's range, and a's scale bring it back. */
static bool folds_scales(const fm_block *block) {
  const fm_operand_view *a = block->a->of;
  const fm_operand_view *b = block->b->of;
  return b->format == FM_FORMAT_FP4 && b->scale_dtype == FM_U8 && !b->nvfp4 &&
         run_of(a->block_k) > common_run(block) &&
         (a->format != FM_FORMAT_BF16 || a->scale_dtype == FM_DTYPE_NONE);
}

static fm_slice slice_at(const fm_block *block, int64_t k, int64_t run) {
  return (fm_slice){k, fm_min(block->depth - k, FM_SLICE_DEPTH), run};
}

/* Gives a lane to each of FM_LANES rows from `first` on, with zeros past the last. */
static void pack_vector(const fm_block *block, int64_t first, fm_slice slice, fm_word *lines,
                        fm_word *words_to, float *scales_to) {
  const int64_t words = fm_slice_words(slice);
  const int64_t runs = fm_ceil_div(slice.depth, slice.run);
  for (int64_t i = 0, row = first; i < FM_LANES; i++, row++) {
    float scales[FM_MOST_RUNS + FM_LANES] = {0};
    if (row + FM_LANES < block->rows)
      fm_prefetch_lines(block->a, row + FM_LANES, row + FM_LANES + 1, slice);
    if (row < block->rows) {
      fm_load_line_scales(block->a, row, slice, scales);
      fm_load_line_words(block->a, row, slice, lines + i * FM_LINE_STRIDE);
    } else {
      memset(lines + i * FM_LINE_STRIDE, 0, (size_t)words * sizeof *lines);
    }
    for (int64_t run = 0; run < runs; run++)
      scales_to[run * FM_LANES + i] = scales[run];
  }
  for (int64_t word = 0; word < words; word += FM_LANES) {
    fm_vec square[FM_LANES];
    fm_vec_load_columns(square, lines + word, FM_LINE_STRIDE);
    FM_UNROLL
    for (int64_t i = 0; i < FM_LANES; i++)
      fm_vec_store(words_to + (word + i) * FM_LANES, square[i]);
  }
}

/* Terms `begin` to `end` - 1. */
typedef struct slab {
  int64_t begin, end;
} slab;

static void pack_slab(const fm_block *block, slab terms, const fm_block_scratch *s) {
  const int64_t run = run_of(block->a->of->block_k);
  for (int64_t k = terms.begin, vector = 0; k < terms.end; k += FM_SLICE_DEPTH)
    for (int64_t row = 0; row < block->rows; row += FM_LANES, vector++)
      pack_vector(block, row, slice_at(block, k, run), s->lines, s->a + vector * FM_VECTOR_WORDS,
                  s->a_scales + vector * FM_VECTOR_SCALES);
}

/* The strip and slice that come after these. */
static fm_upcoming_lines lines_after(const fm_block *block, slab terms, int64_t column, int64_t k) {
  k += FM_SLICE_DEPTH;
  if (k >= terms.end) {
    column = column + FM_STRIP_LINES < block->columns ? column + FM_STRIP_LINES : 0;
    k = column ? terms.begin : terms.end;
  }
  const int64_t end = k < block->depth ? fm_min(column + FM_STRIP_LINES, block->columns) : column;
  return (fm_upcoming_lines){block->b, slice_at(block, k, FM_SLICE_DEPTH), column, end, 1};
}

/* A short strip repeats its last line. */
static int64_t line_of(const fm_block *block, int64_t column) {
  return fm_min(column, block->columns - 1);
}

static void add_plain(const fm_block *block, int64_t column, int64_t k, fm_strip strip,
                      fm_upcoming_lines upcoming, const fm_block_scratch *s) {
  const fm_slice slice = slice_at(block, k, common_run(block));
  const int64_t row = fm_row_of_line(block->b, column);
  const int32_t sharing = block->b->of->block_rows;
  const bool shared = fm_quotient(row, sharing) == fm_quotient(row + FM_STRIP_LINES - 1, sharing);
  for (int64_t i = 0; i < FM_STRIP_LINES; i++) {
    if (i % 4 < 2) /* the product prefetches the other half */
      fm_prefetch_next_lines(&upcoming);
    if (i == 0 || !shared)
      fm_load_line_scales(block->b, line_of(block, column + i), slice,
                          s->line_scales + i * FM_MOST_RUNS);
    fm_load_line_words(block->b, line_of(block, column + i), slice, s->lines + i * FM_LINE_STRIDE);
  }
  strip.run_words = slice.run / FM_WORD_DEPTH;
  strip.scale_stride = shared ? 0 : FM_MOST_RUNS;
  fm_multiply_strip(&strip, upcoming);
}

/* Lines with extreme scales take the plain product. Only they do, so that no line's bits depend on
 * its neighbours. */
static void add_folded(const fm_block *block, int64_t column, int64_t k, fm_strip strip,
                       fm_upcoming_lines upcoming, const fm_block_scratch *s) {
  const fm_slice slice = slice_at(block, k, run_of(block->a->of->block_k));
  uint32_t extreme = 0;
  for (int64_t i = 0; i < FM_STRIP_LINES; i++) {
    if (i % 4 < 2) /* the product prefetches the other half */
      fm_prefetch_next_lines(&upcoming);
    if (!fm_load_folded_line(block->b, line_of(block, column + i), slice,
                             s->lines + i * FM_LINE_STRIDE))
      extreme |= 1u << i;
  }
  for (int64_t run = 0; run < FM_MOST_RUNS; run++)
    s->line_scales[run] = 1;
  float *acc = strip.acc;
  if (extreme)
    memcpy(s->spare_acc, acc, (size_t)strip_sums(block->rows) * sizeof *acc);
  strip.run_words = slice.run / FM_WORD_DEPTH;
  fm_multiply_strip(&strip, upcoming);
  if (!extreme)
    return;
  strip.acc = s->spare_acc;
  add_plain(block, column, k, strip, (fm_upcoming_lines){0}, s);
  for (int64_t i = 0; i < strip.vectors * FM_STRIP_LINES; i++)
    if (extreme >> i % FM_STRIP_LINES & 1)
      fm_vec_store(acc + i * FM_LANES, fm_vec_load(s->spare_acc + i * FM_LANES));
}

static void add_slab(const fm_block *block, slab terms, const fm_block_scratch *s) {
  const int64_t sums = strip_sums(block->rows);
  const int64_t chain = FM_LONGEST_CHAIN * common_run(block);
  const bool folds = folds_scales(block);
  for (int64_t column = 0, at = 0; column < block->columns; column += FM_STRIP_LINES, at += sums) {
    fm_strip strip = {.a = s->a,
                      .lines = s->lines,
                      .a_scales = s->a_scales,
                      .line_scales = s->line_scales,
                      .acc = s->acc + at,
                      .vectors = fm_ceil_div(block->rows, FM_LANES),
                      .a_run_shift =
                          __builtin_ctzll((uint64_t)run_of(block->a->of->block_k) / FM_WORD_DEPTH)};
    for (int64_t k = terms.begin; k < terms.end; k += FM_SLICE_DEPTH) {
      if (s->totals && k % chain == 0)
        fm_add_to_totals(s->totals + at, strip.acc, sums);
      strip.words = fm_slice_words(slice_at(block, k, FM_SLICE_DEPTH));
      (folds ? add_folded : add_plain)(block, column, k, strip,
                                       lines_after(block, terms, column, k), s);
      strip.a += strip.vectors * FM_VECTOR_WORDS;
      strip.a_scales += strip.vectors * FM_VECTOR_SCALES;
    }
  }
}

static void store_rows(const fm_block *block, const fm_block_scratch *s) {
  enum { STRIDE = FM_BLOCK_COLUMNS + 16 };
  _Static_assert(FM_LANES * STRIDE <= FM_STRIP_LINES * FM_LINE_STRIDE, "results fit in the lines");
  for (int64_t row = 0; row < block->rows; row += FM_LANES) {
    for (int64_t column = 0; column < block->columns; column += FM_LANES) {
      const float *strip = s->acc + column / FM_STRIP_LINES * strip_sums(block->rows);
      fm_vec square[FM_LANES];
      fm_vec_load_columns(square, strip + row * FM_STRIP_LINES + column % FM_STRIP_LINES * FM_LANES,
                          FM_LANES);
      for (int64_t i = 0; i < FM_LANES; i++)
        fm_vec_store(s->lines + i * STRIDE + column, square[i]);
    }
    for (int64_t i = 0; i < fm_min(block->rows - row, FM_LANES); i++)
      block->sink.store(block->sink.self, row + i, s->lines + i * STRIDE);
  }
}

void fm_multiply_block(const fm_block *block, const fm_block_scratch *scratch) {
  const int64_t count = block_sums(block->rows, block->columns);
  memset(scratch->acc, 0, (size_t)count * sizeof(float));
  if (scratch->totals)
    memset(scratch->totals, 0, (size_t)count * sizeof(double));
  const int64_t depth = SLAB_VECTORS / fm_ceil_div(block->rows, FM_LANES) * FM_SLICE_DEPTH;
  for (int64_t k = 0; k < block->depth; k += depth) {
    const slab terms = {k, fm_min(k + depth, block->depth)};
    fm_checkpoint();
    pack_slab(block, terms, scratch);
#ifdef FM_TILES
    fm_tiles_begin();
    add_slab(block, terms, scratch);
    fm_tiles_end();
#else
    add_slab(block, terms, scratch);
#endif
  }
  if (scratch->totals)
    fm_round_totals(scratch->totals, scratch->acc, count);
  store_rows(block, scratch);
}
