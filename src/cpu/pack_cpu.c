/* Packing rows of a tensor into the operands of fm_matmul. */
#include "core/convert.h"
#include "cpu/matmul.h"

enum { VECTOR_TERMS = FM_LANES * FM_WORD_DEPTH };

FM_FORCE_INLINE void pack_row(fm_word *to, const void *row, int64_t length, fm_dtype dtype) {
  int64_t d = 0;
  for (; d + VECTOR_TERMS <= length; d += VECTOR_TERMS, to += FM_LANES)
    fm_vec_store(to, fm_words_load(dtype, row, d, VECTOR_TERMS));
  if (d < length)
    fm_vec_store(to, fm_words_load(dtype, row, d, length - d));
}

FM_FORCE_INLINE float fp4_scale(fm_rows rows, int64_t i, int64_t offset) {
  return fm_ue8m0_to_float(((const uint8_t *)rows.scales_at[i])[offset / FM_FP4_BLOCK]);
}

FM_FORCE_INLINE void pack_fp4_row(fm_word *to, fm_rows rows, int64_t i) {
  const uint8_t *codes = rows.at[i];
  for (int64_t block = 0; block < rows.length; block += FM_FP4_BLOCK) {
    const float scale = fp4_scale(rows, i, block);
    FM_UNROLL
    for (int d = 0; d < FM_FP4_BLOCK; d += VECTOR_TERMS, codes += VECTOR_TERMS / 2, to += FM_LANES)
      fm_vec_store(to, fm_words_from_fp4(codes, scale));
  }
}

void fm_pack_rows(fm_word *to, int64_t stride, fm_rows rows) {
  for (int64_t i = 0; i < rows.count; i++)
    if (rows.dtype == FM_E4M3)
      pack_row(to + i * stride, rows.at[i], rows.length, FM_E4M3);
    else if (rows.dtype == FM_U8)
      pack_fp4_row(to + i * stride, rows, i);
    else
      pack_row(to + i * stride, rows.at[i], rows.length, FM_BF16);
}

FM_FORCE_INLINE fm_vec column_words(fm_rows rows, int64_t first, int64_t offset, int64_t count) {
  fm_vec terms[FM_WORD_DEPTH];
  FM_UNROLL
  for (int i = 0; i < FM_WORD_DEPTH; i++)
    terms[i] = first + i < rows.count ? fm_vec_load_as(FM_BF16, rows.at[first + i], offset, count)
                                      : (fm_vec){0};
  return fm_words_join(terms);
}

void fm_pack_columns(fm_word *to, int64_t stride, fm_rows rows) {
  for (int64_t first = 0; first < rows.count; first += FM_WORD_DEPTH, to += stride) {
    int64_t d = 0;
    for (; d + FM_LANES <= rows.length; d += FM_LANES)
      fm_vec_store(to + d, column_words(rows, first, d, FM_LANES));
    if (d < rows.length)
      fm_vec_store(to + d, column_words(rows, first, d, rows.length - d));
  }
}

/* Transposes one vector of words from each of the FM_LANES rows that start at `first`. */
static void pack_square(fm_word *to, fm_rows rows, int64_t first, int64_t offset) {
  fm_vec square[FM_LANES];
  for (int i = 0; i < FM_LANES; i++)
    if (first + i >= rows.count)
      square[i] = (fm_vec){0};
    else if (rows.dtype == FM_E4M3)
      square[i] = fm_words_load(FM_E4M3, rows.at[first + i], offset, rows.length - offset);
    else if (rows.dtype == FM_U8)
      square[i] = fm_words_from_fp4((const uint8_t *)rows.at[first + i] + offset / 2,
                                    fp4_scale(rows, first + i, offset));
    else
      square[i] = fm_words_load(FM_BF16, rows.at[first + i], offset, rows.length - offset);
  fm_vec_transpose(square);
  for (int64_t k = 0; k < FM_LANES; k++)
    fm_vec_store(to + k * FM_PANEL_WIDTH, square[k]);
}

void fm_pack_panel(fm_word *panel, fm_rows rows) {
  for (int64_t first = 0; first < rows.count; first += FM_LANES)
    for (int64_t d = 0; d < rows.length; d += VECTOR_TERMS)
      pack_square(panel + d / FM_WORD_DEPTH * FM_PANEL_WIDTH + first, rows, first, d);
}
