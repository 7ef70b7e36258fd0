/* A task is a run of vectors, each of which goes through all the steps in registers if it fits, and
 * otherwise in L1. Every step pairs element d with element d ^ distance: another lane for a short
 * distance and another register for a long one. A token's cosines and sines are laid out once,
 * element by element, for all its heads. Bound by the vector units, until enough threads share the
 * memory bus. */
#include "cpu/convert.h"
#include "cpu/parallel.h"
#include "cpu/rope.h"
#include "indexer/prepare.h"
#include "quant/quantize.h"

enum {
  TASK_ELEMENTS = 1 << 15,
  MAX_PARTS = FM_PREPARE_MAX_DIM / FM_LANES, /* registers' worth in a vector */
  BLOCK_PARTS = FM_FP4_BLOCK / FM_LANES
};

typedef struct prepare_job {
  const fm_prepare_problem *p;
  float weight[FM_PREPARE_MAX_DIM], bias[FM_PREPARE_MAX_DIM];
} prepare_job;

/* By element of the vector. The first of a pair has -sin. */
typedef struct rotation {
  float cos[FM_PREPARE_MAX_DIM], sin[FM_PREPARE_MAX_DIM];
} rotation;

/* The mean of x, or of its squares, in every lane. */
FM_FORCE_INLINE fm_vec mean(const fm_vec *x, int parts, bool of_squares) {
  fm_vec sums[MAX_PARTS];
  for (int i = 0; i < parts; i++) {
    sums[i] = of_squares ? x[i] * x[i] : x[i];
    FM_UNROLL
    for (int level = 0; level < FM_LANE_BITS; level++)
      sums[i] += fm_vec_swap(sums[i], 1 << level);
  }
  for (int level = 1; level <= __builtin_ctz(parts); level++) {
    for (int i = 0; i < parts >> level; i++)
      sums[i] = sums[2 * i] + sums[2 * i + 1];
  }
  return sums[0] * (1.0f / (float)(parts * FM_LANES));
}

FM_FORCE_INLINE void normalize(const prepare_job *job, fm_vec *x, int parts) {
  const fm_vec center = job->p->norm == FM_NORM_LAYER ? mean(x, parts, false) : (fm_vec){0};
  for (int i = 0; i < parts; i++)
    x[i] -= center;
  const float r = 1 / sqrtf(mean(x, parts, true)[0] + job->p->epsilon);
  for (int i = 0; i < parts; i++)
    x[i] = fm_vec_fused(x[i] * r, fm_vec_load(job->weight + i * FM_LANES),
                        fm_vec_load(job->bias + i * FM_LANES));
}

FM_FORCE_INLINE void rotate(const fm_prepare_problem *p, const rotation *by, fm_vec *x, int parts) {
  const int distance = p->interleaved ? 1 : p->rope_dim / 2;
  fm_vec before[MAX_PARTS];
  for (int i = 0; i < parts; i++)
    before[i] = x[i];
  for (int i = 0; i < parts; i++) {
    const int d = i * FM_LANES;
    if (d < p->rope_start || d >= p->rope_start + p->rope_dim)
      continue;
    const fm_vec other =
        distance < FM_LANES ? fm_vec_swap(x[i], distance) : before[i ^ distance >> FM_LANE_BITS];
    x[i] = fm_vec_fused(x[i], fm_vec_load(by->cos + d), other * fm_vec_load(by->sin + d));
  }
}

FM_FORCE_INLINE void hadamard(fm_vec *x, int parts, float scale) {
  FM_UNROLL
  for (int level = 0; level < FM_LANE_BITS; level++) {
    const fm_vec signs =
        fm_vec_select((fm_ivec_iota() >> level & 1) != 0, fm_vec_splat(-1), fm_vec_splat(1));
    for (int i = 0; i < parts; i++) /* the product is exact, so it need not be fused */
      x[i] = fm_vec_fma(x[i], signs, fm_vec_swap(x[i], 1 << level));
  }
  for (int level = 0; level < __builtin_ctz(parts); level++) {
    for (int i = 0; i < parts; i++)
      if (!(i >> level & 1)) {
        const fm_vec low = x[i];
        x[i] = low + x[i + (1 << level)];
        x[i + (1 << level)] = low - x[i + (1 << level)];
      }
  }
  for (int i = 0; i < parts; i++)
    x[i] *= scale;
}

FM_FORCE_INLINE void store_fp8(const fm_vec *x, int parts, bool power_of_two,
                               fm_prepare_target to) {
  fm_ivec amax = {0};
  for (int i = 0; i < parts; i++)
    amax = fm_ivec_max(amax, fm_vec_magnitude(x[i]) & fm_vec_is_finite(x[i]));
  const float scale =
      fm_quantize_scale(fm_float_of((uint32_t)fm_ivec_reduce_max(amax)), power_of_two);
  const float inverse = 1.0f / scale;
  memcpy(to.scales, &scale, sizeof scale);
  for (int i = 0; i < parts; i++)
    fm_vec_store_fp8(FM_E4M3, to.elements + i * FM_LANES, x[i] * inverse, FM_LANES);
}

/* Writes a byte for each element, and returns the block's scale. */
FM_FORCE_INLINE uint8_t encode_fp4_block(const fm_vec *x, uint8_t *codes) {
  fm_ivec magnitudes = {0};
  FM_UNROLL
  for (int i = 0; i < BLOCK_PARTS; i++)
    magnitudes = fm_ivec_max(magnitudes, fm_vec_magnitude(x[i]));
  const float amax = fm_float_of((uint32_t)fm_ivec_reduce_max(magnitudes));
  if (!isfinite(amax)) {
    memset(codes, 0, FM_FP4_BLOCK);
    return FM_UE8M0_NAN;
  }
  const uint8_t scale = fm_fp4_scale(amax);
  const float inverse = fm_float_of((254u - scale) << 23);
  FM_UNROLL
  for (int i = 0; i < BLOCK_PARTS; i++)
    fm_uvec_store_u8(codes + i * FM_LANES, fm_vec_to_e2m1(x[i] * inverse));
  return scale;
}

FM_FORCE_INLINE void store_fp4(const fm_vec *x, int parts, fm_prepare_target to) {
  uint8_t codes[FM_PREPARE_MAX_DIM] = {0};
  for (int block = 0; block < parts / BLOCK_PARTS; block++)
    to.scales[block * to.scale_stride] =
        encode_fp4_block(x + block * BLOCK_PARTS, codes + block * FM_FP4_BLOCK);
  for (int i = 0; i < parts * FM_LANES / 2; i++)
    to.elements[i] = (uint8_t)(codes[2 * i] | codes[2 * i + 1] << 4);
}

FM_FORCE_INLINE void load_as(fm_dtype dtype, const void *from, fm_vec *x, int parts) {
  for (int i = 0; i < parts; i++)
    x[i] = fm_vec_load_as(dtype, from, i * FM_LANES, FM_LANES);
}

/* `from` is NULL for a token whose position is out of range. */
FM_FORCE_INLINE void prepare_vector(const prepare_job *job, const rotation *by, const void *from,
                                    float filler, fm_prepare_target to, int parts) {
  const fm_prepare_problem *p = job->p;
  fm_vec x[MAX_PARTS];
  if (!from)
    for (int i = 0; i < parts; i++)
      x[i] = fm_vec_splat(filler);
  else if (p->x.dtype == FM_F32)
    load_as(FM_F32, from, x, parts);
  else if (p->x.dtype == FM_BF16)
    load_as(FM_BF16, from, x, parts);
  else
    load_as(FM_F16, from, x, parts);
  if (from && p->norm != FM_NORM_NONE)
    normalize(job, x, parts);
  if (from && p->rope_dim)
    rotate(p, by, x, parts);
  if (p->hadamard_scale != 0)
    hadamard(x, parts, p->hadamard_scale);

  if (p->format == FM_KEYS_FP8) {
    store_fp8(x, parts, p->power_of_two, to);
  } else if (p->format == FM_KEYS_FP4) {
    store_fp4(x, parts, to);
  } else {
    for (int i = 0; i < parts; i++)
      fm_vec_store_bf16((uint16_t *)to.elements + i * FM_LANES, x[i], FM_LANES);
  }
}

/* Prepares heads `first` to `end` - 1 of a token. */
FM_FORCE_INLINE void prepare_heads(const prepare_job *job, int32_t t, int32_t first, int32_t end,
                                   int dim) {
  const fm_prepare_problem *p = job->p;
  const int32_t position = fm_rope_position(&p->positions, t);
  rotation by;
  const bool out_of_range = fm_prepare_lacks(p, position);
  if (p->rope_dim && !out_of_range)
    fm_lay_out_angles(&p->cos, &p->sin, position, p->rope_dim, p->interleaved, 1,
                      by.cos + p->rope_start, by.sin + p->rope_start);
  for (int32_t h = first; h < end; h++) {
    const fm_prepare_target to = fm_prepare_target_of(p, t, h);
    if (to.elements)
      prepare_vector(job, &by, out_of_range ? NULL : fm_at(&p->x, t, h),
                     fm_prepare_filler(position), to, dim / FM_LANES);
  }
}

static int64_t vector_count(const fm_prepare_problem *p) { return (int64_t)p->tokens * p->heads; }
static int64_t vectors_per_task(const fm_prepare_problem *p) { return TASK_ELEMENTS / p->dim; }

static void prepare_task(const void *given, int64_t task, int64_t worker) {
  (void)worker;
  const prepare_job *job = given;
  const fm_prepare_problem *p = job->p;
  const int64_t start = task * vectors_per_task(p);
  int64_t left = fm_min(vectors_per_task(p), vector_count(p) - start);
  int32_t first = (int32_t)(start % p->heads);
  for (int32_t t = (int32_t)(start / p->heads); left > 0; t++, first = 0) {
    const int32_t end = (int32_t)fm_min(p->heads, first + left);
    if (p->dim == 32)
      prepare_heads(job, t, first, end, 32);
    else if (p->dim == 64)
      prepare_heads(job, t, first, end, 64);
    else if (p->dim == 128)
      prepare_heads(job, t, first, end, 128);
    else
      prepare_heads(job, t, first, end, 256);
    left -= end - first;
  }
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_prepare_problem *p = problem;
  prepare_job job = {.p = p};
  for (int32_t d = 0; d < p->dim && p->norm != FM_NORM_NONE; d++) {
    job.weight[d] = fm_prepare_element_or(&p->norm_weight, d, 1);
    job.bias[d] = fm_prepare_element_or(&p->norm_bias, d, 0);
  }
  fm_parallel_for(exec, fm_ceil_div(vector_count(p), vectors_per_task(p)), prepare_task, &job);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_indexer_prepare) = {
    .name = FM_ISA_KERNEL_NAME("indexer_prepare"), .backend = FM_ISA_BACKEND, .run = run};
