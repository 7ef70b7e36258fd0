/* A block is read twice from L1: for its maximum, then for its exponentials. Short runs of those
 * are added in f32, and the blocks in double. Bound by the exponential's multiply-adds. */
#include "topk/denominator_cpu.h"

enum { RUN = 16 * FM_LANES };

#define LOG2_E 1.4426950408889634

/* NaN past the end, which counts for nothing. */
FM_FORCE_INLINE fm_vec load_logits(fm_dtype dtype, fm_scores logits, int64_t i) {
  const int64_t left = logits.count - i;
  if (left >= FM_LANES)
    return fm_vec_load_as(dtype, logits.data, i, FM_LANES);
  return fm_vec_select(fm_ivec_iota() < (int32_t)left, fm_vec_load_as(dtype, logits.data, i, left),
                       fm_vec_splat(NAN));
}

FM_FORCE_INLINE float max_of(fm_dtype dtype, fm_scores logits) {
  fm_vec even = fm_vec_splat(-INFINITY);
  fm_vec odd = even;
  int64_t i = 0;
  for (; i + 2 * FM_LANES <= logits.count; i += 2 * FM_LANES) {
    even = fm_vec_max(fm_vec_load_as(dtype, logits.data, i, FM_LANES), even);
    odd = fm_vec_max(fm_vec_load_as(dtype, logits.data, i + FM_LANES, FM_LANES), odd);
  }
  for (; i < logits.count; i += FM_LANES)
    even = fm_vec_max(load_logits(dtype, logits, i), even);
  return fm_vec_reduce_max(fm_vec_max(even, odd));
}

static double count_infinities(fm_scores logits) {
  int64_t count = 0;
  for (int64_t i = 0; i < logits.count; i += FM_LANES)
    count -= fm_ivec_sum(load_logits(logits.dtype, logits, i) == INFINITY);
  return (double)count;
}

/* 2^(gap * scale). Subnormal numbers would slow the multiplications tenfold, so the exponent is
 * clamped between -2^-40, which gives 1, and -100, which is lost beside that 1. A NaN gets -100. */
FM_FORCE_INLINE fm_vec scaled_exp2(fm_vec gap, float scale) {
  const fm_vec exponent = fm_vec_min(fm_vec_splat(-0x1p-40f / scale), gap) * scale;
  return fm_vec_exp2(fm_vec_max(exponent, fm_vec_splat(-100)));
}

FM_FORCE_INLINE fm_denominator sum_block(fm_dtype dtype, fm_scores logits, float scale) {
  const float row_max = max_of(dtype, logits);
  if (isinf(row_max))
    return (fm_denominator){row_max, row_max > 0 ? count_infinities(logits) : 0};
  fm_vec sums = {0};
  int64_t i = 0;
  for (; i + RUN <= logits.count; i += RUN) {
    fm_vec run = {0};
    for (int64_t j = i; j < i + RUN; j += FM_LANES)
      run += scaled_exp2(fm_vec_load_as(dtype, logits.data, j, FM_LANES) - row_max, scale);
    sums += run;
  }
  for (; i < logits.count; i += FM_LANES)
    sums += scaled_exp2(load_logits(dtype, logits, i) - row_max, scale);
  double row_sum = 0;
  for (int lane = 0; lane < FM_LANES; lane++)
    row_sum += sums[lane];
  return (fm_denominator){row_max, row_sum};
}

void fm_sum_blocks(const fm_scores *logits, float temperature, fm_denominator *blocks) {
  const float scale = (float)(LOG2_E / temperature);
  for (int64_t i = 0; i < logits->count; i += FM_LOGIT_BLOCK) {
    const fm_scores block =
        fm_scores_between(*logits, i, fm_min(i + FM_LOGIT_BLOCK, logits->count));
    *blocks++ = FM_WITH_DTYPE(logits->dtype, sum_block, block, scale);
  }
}

fm_denominator fm_combine_blocks(const fm_denominator *blocks, int64_t count, float temperature) {
  if (count == 1)
    return blocks[0];
  fm_denominator whole = {.row_max = -INFINITY};
  for (int64_t i = 0; i < count; i++)
    whole.row_max = fmax(whole.row_max, blocks[i].row_max);
  for (int64_t i = 0; i < count; i++)
    whole.row_sum +=
        blocks[i].row_sum * exp(fm_shifted_logit(blocks[i].row_max, whole.row_max) / temperature);
  return whole;
}
