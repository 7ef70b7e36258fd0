#include "gemm/lines_cpu.h"

#include "gemm/decode_cpu.h"

enum { STEP = FM_GEMM_BLOCK_STEP, CACHE_LINE = 64, EXPONENTS_AT_ONCE = 8 };

/* `depth` is how many terms each float of `to` holds: 1, or FM_WORD_DEPTH. */
FM_FORCE_INLINE void store_step(fm_format format, int64_t depth, const uint8_t *from, float *to) {
  FM_UNROLL
  for (int64_t i = 0; i < FM_STEP_VECTORS; i += 2) {
    float *words = to + i / 2 * FM_LANES;
    if (depth == 2 && (format == FM_FORMAT_BF16 || format == FM_FORMAT_E4M3)) {
      const fm_dtype dtype = format == FM_FORMAT_BF16 ? FM_BF16 : FM_E4M3;
      fm_vec_store(words, fm_words_load(dtype, from, i * FM_LANES, STEP));
      continue;
    }
    fm_vec pair[2];
    fm_decode_pair(format, from, i, pair);
    if (depth == 2 && fm_decodes_by_parity(format)) {
      fm_vec_store(words, fm_words_join(pair));
      continue;
    }
    if (fm_decodes_by_parity(format))
      fm_vec_zip(pair[0], pair[1], &pair[0], &pair[1]);
    FM_UNROLL
    for (int64_t j = 0; j < 2; j++)
      if (depth == 2)
        fm_words_store_terms(to, (i + j) * FM_LANES, pair[j]);
      else
        fm_vec_store(to + (i + j) * FM_LANES, pair[j] * fm_decode_shortfall(format));
  }
}

/* A row's last, short step: its `count` values and then zeros. */
static const uint8_t *pad_step(fm_format format, const uint8_t *from, int64_t count,
                               uint16_t spare[STEP]) {
  memset(spare, format == FM_FORMAT_INT4 ? 0x88 : 0, STEP * sizeof *spare);
  return memcpy(spare, from, (size_t)fm_format_bytes(format, count));
}

FM_FORCE_INLINE void store_folded_step(const uint8_t *from, float scale, fm_word *to) {
#if FM_LANES == 16 && FM_WORD_DEPTH == 2
  /* Code c picks half 2c + 1 of the sixteen floats. The product puts a byte's codes there. */
  const fm_uvec halves =
      (fm_uvec)_mm512_madd_epi16((__m512i)fm_widen_bytes(from), _mm512_set1_epi32(0x2002));
  fm_vec_store(to, (fm_vec)_mm512_permutexvar_epi16((__m512i)(halves | 0x10001),
                                                    (__m512i)((fm_vec){FM_E2M1_VALUES} * scale)));
#else
  FM_UNROLL
  for (int64_t word = 0; word < STEP / FM_WORD_DEPTH; word += FM_LANES)
    fm_vec_store(to + word, fm_words_from_fp4(from + word * FM_WORD_DEPTH / 2, scale));
#endif
}

/* `folded` is NULL, or has a scale for each step of FP4. */
FM_FORCE_INLINE void load_steps(fm_format format, int64_t depth, const uint8_t *from, int64_t first,
                                int64_t steps, const float *folded, float *to) {
  for (int64_t i = 0; i < steps; i++, from += fm_format_bytes(format, STEP))
    if (folded)
      store_folded_step(from, folded[first + i], to + (first + i) * (STEP / depth));
    else
      store_step(format, depth, from, to + (first + i) * (STEP / depth));
}

FM_FORCE_INLINE void load_values(fm_format format, int64_t depth, const fm_lines *lines,
                                 int64_t line, fm_slice slice, const float *folded, float *to) {
  const uint8_t *from = fm_line_values(lines, line, slice.k);
  const int64_t pitch = fm_piece_pitch(lines->of);
  const int64_t piece_steps = fm_steps_in_piece(format);
  int64_t step = 0;
  for (; (step + piece_steps) * STEP <= slice.depth; step += piece_steps, from += pitch)
    load_steps(format, depth, from, step, piece_steps, folded, to);
  for (; step * STEP < slice.depth; step++, from += fm_format_bytes(format, STEP)) {
    const int64_t left = slice.depth - step * STEP;
    uint16_t spare[STEP];
    load_steps(format, depth, left < STEP ? pad_step(format, from, left, spare) : from, step, 1,
               folded, to);
  }
}

static void load_fine_scales(const fm_lines *lines, int64_t line, fm_slice slice, float *to) {
  const fm_operand_view *x = lines->of;
  const int64_t row = fm_row_of_line(lines, line);
  const int64_t step = x->tiled ? 1 : x->fine.k_stride;
  const int64_t blocks = fm_ceil_div(slice.depth, FM_NVFP4_BLOCK);
  for (int64_t done = 0; done < blocks; done += FM_NVFP4_RUN) {
    const uint8_t *codes = fm_fine_scale_at(x, lines->group, row, slice.k / FM_NVFP4_BLOCK + done);
    uint8_t gathered[FM_NVFP4_RUN] = {0};
    if (step != 1 || blocks - done < FM_NVFP4_RUN) {
      for (int64_t i = 0; i < fm_min(blocks - done, FM_NVFP4_RUN); i++)
        gathered[i] = codes[i * step];
      codes = gathered;
    }
    for (int64_t i = 0; i < FM_NVFP4_RUN; i += FM_LANES)
      fm_vec_store(to + done + i, fm_vec_load_e4m3(codes + i));
  }
}

static void load_shifts(const fm_lines *lines, int64_t line, fm_slice slice, float *to) {
  const fm_operand_view *x = lines->of;
  const int64_t row = fm_row_of_line(lines, line);
  const int64_t count = fm_ceil_div(slice.depth, FM_NVFP4_BLOCK);
  int64_t i = 0;
  for (int64_t block = fm_quotient(slice.k, x->block_k); i < count; block++) {
    const float shift = (float)(8 - fm_zero_point(x, lines->group, row, block));
    for (; i < fm_min(((block + 1) * x->block_k - slice.k) / FM_NVFP4_BLOCK, count); i++)
      to[i] = shift;
  }
  for (; i % FM_NVFP4_RUN; i++)
    to[i] = 0;
}

void fm_load_adjustments(const fm_lines *lines, int64_t line, fm_slice slice, float *to) {
  (lines->of->nvfp4 ? load_fine_scales : load_shifts)(lines, line, slice, to);
}

/* A run at a time. The values have at most six bits, so a word holds them. */
FM_FORCE_INLINE void load_adjusted_as(fm_format format, int64_t depth, const fm_lines *lines,
                                      int64_t line, fm_slice slice, float *to) {
  enum { RUN_TERMS = FM_NVFP4_RUN * FM_NVFP4_BLOCK };
  for (int64_t done = 0; done < slice.depth; done += RUN_TERMS) {
    const fm_slice run = {slice.k + done, fm_min(slice.depth - done, RUN_TERMS), slice.run};
    float codes[RUN_TERMS];
    float adjustments[FM_NVFP4_RUN];
    load_values(format, 1, lines, line, run, NULL, codes);
    fm_load_adjustments(lines, line, run, adjustments);
    for (int64_t i = 0; i < fm_round_up(run.depth, STEP); i += FM_LANES) {
      const fm_vec plain = fm_vec_load(codes + i);
      const float by = adjustments[i / FM_NVFP4_BLOCK];
      const fm_vec terms = format == FM_FORMAT_FP4 ? plain * by : plain + by;
      if (depth == 1)
        fm_vec_store(to + done + i, terms);
      else
        fm_words_store_terms(to, done + i, terms);
    }
  }
}

FM_FORCE_INLINE void load_adjusted_values(int64_t depth, const fm_lines *lines, int64_t line,
                                          fm_slice slice, float *to) {
  if (lines->of->nvfp4)
    load_adjusted_as(FM_FORMAT_FP4, depth, lines, line, slice, to);
  else
    load_adjusted_as(FM_FORMAT_INT4, depth, lines, line, slice, to);
}

void fm_load_line_floats(const fm_lines *lines, int64_t line, fm_slice slice, float *to) {
  if (fm_is_adjusted(lines->of)) {
    load_adjusted_values(1, lines, line, slice, to);
  } else {
    FM_FOR_FORMAT(lines->of->format, load_values, 1, lines, line, slice, NULL, to)
  }
}

void fm_load_line_words(const fm_lines *lines, int64_t line, fm_slice slice, fm_word *to) {
  if (FM_WORD_DEPTH == 1)
    fm_load_line_floats(lines, line, slice, to);
  else if (fm_is_adjusted(lines->of))
    load_adjusted_values(FM_WORD_DEPTH, lines, line, slice, to);
  else
    FM_FOR_FORMAT(lines->of->format, load_values, FM_WORD_DEPTH, lines, line, slice, NULL, to)
}

FM_FORCE_INLINE void store_exponents(float *to, const uint8_t *codes) {
#if FM_LANES >= 8
  const __m256i bits = _mm256_slli_epi32(_mm256_cvtepu8_epi32(_mm_loadu_si64(codes)), 23);
  const __m256 power = (__m256)_mm256_max_epi32(bits, _mm256_set1_epi32(0x400000));
  /* 255 has become infinity, and a comparison's all-ones is a NaN. */
  _mm256_storeu_ps(
      to, _mm256_or_ps(power, (__m256)_mm256_cmpeq_epi32(bits, _mm256_set1_epi32(0x7f800000))));
#else
  for (int i = 0; i < EXPONENTS_AT_ONCE; i++)
    to[i] = fm_ue8m0_to_float(codes[i]);
#endif
}

/* MXFP4 has a scale for every 16 bytes, too many to take one by one. Returns how many it did. */
static int64_t load_exponents(const fm_operand_view *x, int64_t offset, int64_t count, float *to) {
  if (x->tiled ? 1 << x->run_shift != EXPONENTS_AT_ONCE : x->scale_k_stride != 1)
    return 0;
  const uint8_t *codes = (const uint8_t *)x->scales + offset;
  const int64_t pitch = x->tiled ? x->scale_k_stride : EXPONENTS_AT_ONCE;
  const int64_t whole = count / EXPONENTS_AT_ONCE * EXPONENTS_AT_ONCE;
  for (int64_t done = 0; done < whole; done += EXPONENTS_AT_ONCE, codes += pitch)
    store_exponents(to + done, codes);
  return whole;
}

void fm_load_line_scales(const fm_lines *lines, int64_t line, fm_slice slice, float *to) {
  const fm_operand_view *x = lines->of;
  const int64_t row_offset =
      fm_operand_scale_row_offset(x, lines->group, fm_row_of_line(lines, line));
  const int shift = __builtin_ctzll((uint64_t)slice.run);
  const int64_t runs = (slice.depth + slice.run - 1) >> shift;
  int64_t block = x->block_k & (x->block_k - 1) ? slice.k / x->block_k
                                                : slice.k >> __builtin_ctz((unsigned)x->block_k);
  int64_t run = 0;
  if (x->scale_dtype == FM_U8 && x->block_k == STEP) {
    run = load_exponents(x, row_offset + fm_operand_scale_block_offset(x, block), runs, to);
    block += run;
  }
  for (; run < runs; block++) {
    const float scale =
        fm_operand_scale_at(x, row_offset + fm_operand_scale_block_offset(x, block));
    const int64_t end = fm_min(((block + 1) * x->block_k - slice.k) >> shift, runs);
    for (; run < end; run += FM_LANES)
      fm_vec_store(to + run, fm_vec_splat(scale));
    run = end;
  }
}

bool fm_load_folded_line(const fm_lines *lines, int64_t line, fm_slice slice, fm_word *to) {
  float scales[FM_MOST_RUNS + FM_LANES] = {0};
  fm_load_line_scales(lines, line, (fm_slice){slice.k, slice.depth, STEP}, scales);
  load_values(FM_FORMAT_FP4, FM_WORD_DEPTH, lines, line, slice, scales, to);
  const int64_t steps = fm_ceil_div(slice.depth, STEP);
  uint32_t extreme = 0;
  for (int64_t i = 0; i < steps; i += FM_LANES) {
    const fm_ivec exponent = (fm_ivec)fm_vec_load(scales + i) >> 23;
    const uint32_t usual = fm_ivec_at_least(exponent, fm_ivec_splat(127 - 64)) &
                           fm_ivec_at_least(fm_ivec_splat(127 + 64), exponent);
    extreme |= ~usual & ((1u << fm_min(steps - i, FM_LANES)) - 1);
  }
  return !extreme;
}

void fm_prefetch_lines(const fm_lines *lines, int64_t first, int64_t end, fm_slice slice) {
  const fm_operand_view *x = lines->of;
  const int64_t pitch = fm_piece_pitch(x);
  const int64_t bytes = fm_format_bytes(x->format, slice.depth);
  for (int64_t line = first; line < end; line++) {
    const uint8_t *values = fm_line_values(lines, line, slice.k);
    for (int64_t byte = 0, at = 0; byte < bytes; byte += FM_GEMM_TILE_ROW_BYTES, at += pitch) {
      __builtin_prefetch(values + at, 0, 2);
      __builtin_prefetch(values + at + CACHE_LINE, 0, 2);
    }
    if (!x->tiled) /* a row that starts inside a cache line reaches into one more */
      __builtin_prefetch(values + bytes - 1, 0, 2);
    const int64_t row = fm_row_of_line(lines, line);
    if (x->nvfp4)
      __builtin_prefetch(fm_fine_scale_at(x, lines->group, row, slice.k / FM_NVFP4_BLOCK), 0, 2);
    else if (x->scale_dtype == FM_U8 && x->block_k == STEP)
      __builtin_prefetch((const uint8_t *)x->scales +
                             fm_operand_scale_row_offset(x, lines->group, row) +
                             fm_operand_scale_block_offset(x, slice.k / STEP),
                         0, 2);
  }
}
