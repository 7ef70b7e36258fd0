/* A slice of up to PASS_ROWS rows of a stays in L1 as floats while b's rows stream past, each
 * decoded in registers and read once, with lanes along K. Every step of 32 terms is scaled and
 * added to one accumulator for each row of a. Bound by memory bandwidth, or by decoding. */
#include "gemm/few_cpu.h"

#include "cpu/totals.h"
#include "gemm/decode_cpu.h"

enum {
  STEP = FM_GEMM_BLOCK_STEP,
  PASS_ROWS = FM_LANES >= 8 ? 4 : 2,
  SLICE_TERMS = 4096, /* of all rows together */
  MOST_PIECE_STEPS = 2 * FM_GEMM_TILE_ROW_BYTES / STEP,
  SCALE_STRIDE = SLICE_TERMS / STEP + 16, /* room for a vector or a piece more */
  PREFETCH_BYTES = 4096
};

/* With narrower vectors a step is long enough as it is. */
#if FM_LANES == 16
#define UNROLL_STEPS _Pragma("GCC unroll 4")
#else
#define UNROLL_STEPS _Pragma("GCC unroll 1")
#endif

fm_few_scratch fm_few_scratch_for(fm_arena *arena) {
  fm_few_scratch s;
  s.a = fm_arena_take(arena, SLICE_TERMS, sizeof(float));
  s.a_scales = fm_arena_take(arena, (int64_t)PASS_ROWS * SCALE_STRIDE, sizeof(float));
  s.b_scales = fm_arena_take(arena, SCALE_STRIDE, sizeof(float));
  s.adjustments = fm_arena_take(arena, SLICE_TERMS / FM_NVFP4_BLOCK, sizeof(float));
  s.scales = fm_arena_take(arena, (int64_t)PASS_ROWS * SCALE_STRIDE, sizeof(float));
  s.acc = fm_arena_take(arena, (int64_t)PASS_ROWS * FM_BLOCK_COLUMNS, sizeof(float));
  s.totals = fm_arena_take(arena, (int64_t)PASS_ROWS * FM_BLOCK_COLUMNS, sizeof(double));
  return s;
}

/* A multiple of 256. */
FM_INLINE int64_t slice_depth(int64_t rows) { return SLICE_TERMS / (rows == 3 ? 4 : rows); }

/* NVFP4's two scales of a step, for vector i of it in fm_decode_pair's order. */
FM_FORCE_INLINE fm_vec fine_scale_for(const float *scales, int64_t i) {
  if (FM_STEP_VECTORS > 2)
    return fm_vec_splat(scales[2 * i / FM_STEP_VECTORS]);
  return fm_vec_select(fm_ivec_iota() < FM_LANES / 2, fm_vec_splat(scales[0]),
                       fm_vec_splat(scales[1]));
}

/* `adjustments` is NULL unless b has any. */
FM_FORCE_INLINE void add_step(fm_format format, int64_t rows, const uint8_t *codes,
                              const float *adjustments, const float *a, const float *scales,
                              fm_vec *acc) {
  fm_vec b[FM_STEP_VECTORS];
  FM_UNROLL
  for (int64_t i = 0; i < FM_STEP_VECTORS; i += 2)
    fm_decode_pair(format, codes, i, b + i);
  FM_UNROLL
  for (int64_t i = 0; i < FM_STEP_VECTORS; i++)
    if (adjustments && format == FM_FORMAT_INT4)
      b[i] += adjustments[0];
    else if (adjustments)
      b[i] *= fine_scale_for(adjustments, i);
  FM_UNROLL
  for (int64_t row = 0; row < rows; row++, a += slice_depth(rows)) {
    fm_vec terms = b[0] * fm_vec_load(a);
    FM_UNROLL
    for (int64_t i = 1; i < FM_STEP_VECTORS; i++)
      terms = fm_vec_fma(b[i], fm_vec_load(a + i * FM_LANES), terms);
    acc[row] = fm_vec_fma(terms, fm_vec_splat(scales[row * SCALE_STRIDE]), acc[row]);
  }
}

/* Whole pieces of one row of b, from term `first` of the slice on. */
typedef struct stream {
  const uint8_t *codes, *upcoming;
  int64_t pitch, pieces, first;
} stream;

FM_FORCE_INLINE void add_pieces(fm_format format, bool adjusted, int64_t rows, const stream *b,
                                const fm_few_scratch *s, float *out) {
  const int64_t step_bytes = fm_format_bytes(format, STEP);
  const int64_t end = b->pieces * b->pitch;
  const float *a = s->a + b->first;
  const float *scales = s->scales + b->first / STEP;
  const float *fine = s->adjustments + b->first / FM_NVFP4_BLOCK;
  fm_vec acc[PASS_ROWS] = {0};
  for (int64_t offset = 0; offset < end; offset += b->pitch) {
    __builtin_prefetch(b->upcoming + offset, 0, 2);
    __builtin_prefetch(b->upcoming + offset + FM_GEMM_TILE_ROW_BYTES / 2, 0, 2);
    UNROLL_STEPS
    for (int64_t i = 0; i < fm_steps_in_piece(format); i++, a += STEP, fine += 2)
      add_step(format, rows, b->codes + offset + i * step_bytes, adjusted ? fine : NULL, a,
               scales++, acc);
  }
  FM_UNROLL
  for (int64_t row = 0; row < rows; row++)
    out[row * FM_BLOCK_COLUMNS] += fm_vec_reduce_sum(acc[row]) * fm_decode_shortfall(format);
}

FM_FORCE_INLINE void add_pieces_as(fm_format format, bool adjusted, int64_t rows, const stream *b,
                                   const fm_few_scratch *s, float *out) {
  if (rows == 1)
    add_pieces(format, adjusted, 1, b, s, out);
  else if (PASS_ROWS == 2 || rows == 2)
    add_pieces(format, adjusted, 2, b, s, out);
  else if (rows == 3)
    add_pieces(format, adjusted, 3, b, s, out);
  else
    add_pieces(format, adjusted, PASS_ROWS, b, s, out);
}

__attribute__((noinline)) static void add_stream(const fm_block *few, const stream *b,
                                                 const fm_few_scratch *s, float *out) {
  if (few->b->of->nvfp4) {
    add_pieces_as(FM_FORMAT_FP4, true, few->rows, b, s, out);
  } else if (fm_has_zero_points(few->b->of)) {
    add_pieces_as(FM_FORMAT_INT4, true, few->rows, b, s, out);
  } else {
    FM_FOR_FORMAT(few->b->of->format, add_pieces_as, false, few->rows, b, s, out)
  }
}

/* A last, short piece is copied, and meets zeros in a and in the scales past its end. */
static void add_column(const fm_block *few, int64_t column, int64_t upcoming, fm_slice slice,
                       const fm_few_scratch *s) {
  const fm_format format = few->b->of->format;
  const int64_t bytes = fm_format_bytes(format, slice.depth);
  const stream whole = {fm_line_values(few->b, column, slice.k),
                        fm_line_values(few->b, upcoming, slice.k), fm_piece_pitch(few->b->of),
                        bytes / FM_GEMM_TILE_ROW_BYTES, 0};
  if (fm_is_adjusted(few->b->of))
    fm_load_adjustments(few->b, column, slice, s->adjustments);
  add_stream(few, &whole, s, s->acc + column);
  if (bytes % FM_GEMM_TILE_ROW_BYTES == 0)
    return;
  uint16_t spare[FM_GEMM_TILE_ROW_BYTES / 2] = {0};
  const uint8_t *codes = memcpy(spare, whole.codes + whole.pieces * whole.pitch,
                                (size_t)bytes % FM_GEMM_TILE_ROW_BYTES);
  add_stream(few, &(stream){codes, codes, 1, 1, whole.pieces * fm_steps_in_piece(format) * STEP}, s,
             s->acc + column);
}

static void multiply_scales(const fm_block *few, int64_t column, fm_slice slice,
                            const fm_few_scratch *s) {
  fm_load_line_scales(few->b, column, slice, s->b_scales);
  const int64_t steps = fm_ceil_div(slice.depth, STEP);
  for (int64_t row = 0; row < few->rows; row++) {
    const float *a = s->a_scales + row * SCALE_STRIDE;
    const float *b = s->b_scales;
    float *both = s->scales + row * SCALE_STRIDE;
    for (int64_t i = 0; i < steps; i += FM_LANES)
      fm_vec_store(both + i, fm_vec_load(a + i) * fm_vec_load(b + i));
    memset(both + steps, 0, MOST_PIECE_STEPS * sizeof *both);
  }
}

/* Puts the even terms of each pair of vectors in the first. Repeating a zip undoes it. */
static void sort_by_parity(float *terms, int64_t count) {
  for (float *at = terms; at < terms + count; at += (ptrdiff_t)2 * FM_LANES) {
    fm_vec first = fm_vec_load(at);
    fm_vec second = fm_vec_load(at + FM_LANES);
    for (int width = 1; width < FM_LANES; width *= 2)
      fm_vec_zip(first, second, &first, &second);
    fm_vec_store(at, first);
    fm_vec_store(at + FM_LANES, second);
  }
}

static void add_slice(const fm_block *few, fm_slice slice, const fm_few_scratch *s) {
  for (int64_t row = 0; row < few->rows; row++) {
    float *terms = s->a + row * slice_depth(few->rows);
    fm_load_line_floats(few->a, row, slice, terms);
    memset(terms + slice.depth, 0,
           (size_t)(-slice.depth & (MOST_PIECE_STEPS * STEP - 1)) * sizeof *terms);
    fm_load_line_scales(few->a, row, slice, s->a_scales + row * SCALE_STRIDE);
    if (fm_decodes_by_parity(few->b->of->format))
      sort_by_parity(terms, slice.depth);
  }
  const fm_operand_view *b = few->b->of;
  const int64_t ahead = fm_ceil_div(PREFETCH_BYTES, fm_format_bytes(b->format, slice.depth));
  int64_t next_scales = 0; /* the first column that the scales at hand do not serve */
  for (int64_t column = 0; column < few->columns; column++) {
    if (column == next_scales) {
      multiply_scales(few, column, slice, s);
      const int64_t row = fm_row_of_line(few->b, column);
      next_scales = (fm_quotient(row, b->block_rows) + 1) * b->block_rows - few->b->first;
    }
    add_column(few, column, fm_min(column + ahead, few->columns - 1), slice, s);
  }
}

static void sum_rows(const fm_block *few, const fm_few_scratch *scratch) {
  /* Stale lanes past the last scale could be subnormal, which is slow. */
  memset(scratch->a_scales, 0, (size_t)few->rows * SCALE_STRIDE * sizeof(float));
  memset(scratch->b_scales, 0, SCALE_STRIDE * sizeof(float));
  memset(scratch->acc, 0, (size_t)few->rows * FM_BLOCK_COLUMNS * sizeof(float));
  const int64_t depth = slice_depth(few->rows);
  const int64_t slices = fm_ceil_div(few->depth, depth);
  for (int64_t k = 0; k < few->depth; k += depth) {
    fm_checkpoint();
    add_slice(few, (fm_slice){k, fm_min(few->depth - k, depth), STEP}, scratch);
    if (slices > FM_LONGEST_CHAIN)
      fm_carry_chain(scratch->totals, scratch->acc, few->rows * FM_BLOCK_COLUMNS, k / depth,
                     slices);
  }
}

void fm_multiply_few(const fm_block *few, const fm_few_scratch *scratch) {
  fm_lines a = *few->a;
  fm_block pass = *few;
  pass.a = &a;
  for (int64_t first = 0; first < few->rows; first += PASS_ROWS, a.first += PASS_ROWS) {
    pass.rows = fm_min(few->rows - first, PASS_ROWS);
    sum_rows(&pass, scratch);
    for (int64_t row = 0; row < pass.rows; row++)
      few->sink.store(few->sink.self, first + row, scratch->acc + row * FM_BLOCK_COLUMNS);
  }
}
