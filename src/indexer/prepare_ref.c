/* The definition of preparation. It works in fp32, in the order that prepare.h fixes. */
#include "indexer/prepare.h"
#include "quant/quantize.h"

/* The mean of x, or of its squares. */
static float mean(const float *x, int32_t dim, bool of_squares) {
  float sums[FM_PREPARE_MAX_DIM] = {0};
  for (int32_t d = 0; d < dim; d++)
    sums[d] = of_squares ? x[d] * x[d] : x[d];
  for (int32_t distance = 1; distance < dim; distance *= 2)
    for (int32_t d = 0; d < dim; d += 2 * distance)
      sums[d] += sums[d + distance];
  return sums[0] * (1.0f / (float)dim);
}

static void normalize(const fm_prepare_problem *p, float *x) {
  const float center = p->norm == FM_NORM_LAYER ? mean(x, p->dim, false) : 0;
  for (int32_t d = 0; d < p->dim; d++)
    x[d] -= center;
  const float r = 1 / sqrtf(mean(x, p->dim, true) + p->epsilon);
  for (int32_t d = 0; d < p->dim; d++)
    x[d] = fmaf(x[d] * r, fm_prepare_element_or(&p->norm_weight, d, 1),
                fm_prepare_element_or(&p->norm_bias, d, 0));
}

static void hadamard(const fm_prepare_problem *p, float *x) {
  for (int32_t distance = 1; distance < p->dim; distance *= 2)
    for (int32_t d = 0; d < p->dim; d++)
      if (!(d & distance)) {
        const float low = x[d];
        x[d] = low + x[d + distance];
        x[d + distance] = low - x[d + distance];
      }
  for (int32_t d = 0; d < p->dim; d++)
    x[d] *= p->hadamard_scale;
}

static float largest_finite(const float *x, int32_t count) {
  float amax = 0;
  for (int32_t d = 0; d < count; d++)
    if (isfinite(x[d]))
      amax = fmaxf(amax, fabsf(x[d]));
  return amax;
}

static void store_fp8(const fm_prepare_problem *p, const float *x, fm_prepare_target to) {
  const float scale = fm_quantize_scale(largest_finite(x, p->dim), p->power_of_two);
  // NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): only bf16 has no scales
  memcpy(to.scales, &scale, sizeof scale);
  for (int32_t d = 0; d < p->dim; d++)
    to.elements[d] = fm_float_to_e4m3(x[d] * (1.0f / scale));
}

/* Returns the block's scale. */
static uint8_t store_fp4_block(const float *x, uint8_t *codes) {
  memset(codes, 0, FM_FP4_BLOCK / 2);
  for (int32_t d = 0; d < FM_FP4_BLOCK; d++)
    if (!isfinite(x[d]))
      return FM_UE8M0_NAN;
  const uint8_t scale = fm_fp4_scale(largest_finite(x, FM_FP4_BLOCK));
  for (int32_t d = 0; d < FM_FP4_BLOCK; d++)
    codes[d / 2] |= fm_float_to_e2m1(x[d] / fm_ue8m0_to_float(scale)) << d % 2 * 4;
  return scale;
}

static void store(const fm_prepare_problem *p, const float *x, fm_prepare_target to) {
  if (p->format == FM_KEYS_FP8)
    store_fp8(p, x, to);
  else if (p->format == FM_KEYS_FP4)
    for (int32_t d = 0; d < p->dim; d += FM_FP4_BLOCK)
      // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): only bf16 has no scales
      to.scales[d / FM_FP4_BLOCK * to.scale_stride] = store_fp4_block(x + d, to.elements + d / 2);
  else
    for (int32_t d = 0; d < p->dim; d++)
      ((uint16_t *)to.elements)[d] = fm_float_to_bf16(x[d]);
}

static void prepare_vector(const fm_prepare_problem *p, int32_t t, int32_t h) {
  const fm_prepare_target target = fm_prepare_target_of(p, t, h);
  if (!target.elements)
    return;
  float x[FM_PREPARE_MAX_DIM] = {0};
  const int32_t position = fm_rope_position(&p->positions, t);
  if (fm_prepare_lacks(p, position)) {
    for (int32_t d = 0; d < p->dim; d++)
      x[d] = fm_prepare_filler(position);
  } else {
    for (int32_t d = 0; d < p->dim; d++)
      x[d] = fm_load_float(fm_at(&p->x, t, h), p->x.dtype, d);
    if (p->norm != FM_NORM_NONE)
      normalize(p, x);
    fm_rope_rotate(&p->cos, &p->sin, position, p->rope_dim, p->interleaved, 1, x + p->rope_start);
    if (p->hadamard_scale != 0)
      hadamard(p, x);
  }
  store(p, x, target);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_prepare_problem *p = problem;
  for (int32_t t = 0; t < p->tokens; t++, fm_checkpoint())
    for (int32_t h = 0; h < p->heads; h++)
      prepare_vector(p, t, h);
  return FM_OK;
}

const fm_kernel fm_indexer_prepare_reference = {
    .name = "indexer_prepare.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
