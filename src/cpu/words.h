/* The operands of matrix products. A word is the 32 bits that one lane multiplies in one step:
 * FM_WORD_DEPTH consecutive terms of a dot product. Words travel in floats and fm_vecs, but only
 * these functions know what they hold. Words made from bf16, e4m3 or FP4 are exact, and zero bits
 * are zeros. */
#ifndef FM_CPU_WORDS_H
#define FM_CPU_WORDS_H

#include "cpu/convert.h"

typedef float fm_word;

#ifdef FM_BF16_WORDS
#include "cpu/words_bf16.h"
#else

#define FM_WORD_DEPTH 1

/* Adds the dot product of a's and b's words to `acc`, lane by lane. */
FM_INLINE fm_vec fm_words_dot(fm_vec a, fm_vec b, fm_vec acc) { return fm_vec_fma(a, b, acc); }

/* A vector of words from a row of bf16 or e4m3, by the rules of fm_vec_load_as. */
FM_FORCE_INLINE fm_vec fm_words_load(fm_dtype dtype, const void *row, int64_t offset,
                                     int64_t count) {
  return fm_vec_load_as(dtype, row, offset, count);
}

/* The nearest values that a word can hold. */
FM_INLINE fm_vec fm_words_round(fm_vec x) { return x; }

/* Makes each lane's word from that lane of the terms, whose values a word must be able to hold. */
FM_INLINE fm_vec fm_words_join(const fm_vec terms[FM_WORD_DEPTH]) { return terms[0]; }

/* Stores FM_LANES values that a word can hold as the terms of a row from number `offset` on. */
FM_INLINE void fm_words_store_terms(fm_word *row, int64_t offset, fm_vec terms) {
  fm_vec_store(row + offset, terms);
}

#endif

/* A vector of words from packed e2m1 codes, times a power of two. */
FM_FORCE_INLINE fm_vec fm_words_from_fp4(const uint8_t *codes, float scale) {
  enum { BYTES = FM_LANES * FM_WORD_DEPTH / 2, PIECE = BYTES < 4 ? BYTES : 4 };
  const fm_uvec first_term = (fm_uvec)fm_ivec_iota() * FM_WORD_DEPTH;
  fm_uvec pieces = {0}; /* for each lane, the 32 bits that hold its codes */
  FM_UNROLL
  for (uint32_t i = 0; i < BYTES / PIECE; i++) {
    uint32_t piece = 0;
    memcpy(&piece, codes + i * PIECE, PIECE);
    pieces = fm_uvec_select(first_term / 8 >= i, (fm_uvec){0} + piece, pieces);
  }
  fm_vec terms[FM_WORD_DEPTH];
  FM_UNROLL
  for (uint32_t i = 0; i < FM_WORD_DEPTH; i++)
    terms[i] = fm_vec_from_e2m1(pieces >> (first_term + i) % 8 * 4) * scale;
  return fm_words_join(terms);
}

/* The words that hold `terms` terms. */
FM_INLINE int64_t fm_words_for(int64_t terms) { return fm_ceil_div(terms, FM_WORD_DEPTH); }

#endif
