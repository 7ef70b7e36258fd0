/* A task is a run of consecutive blocks. Each block is read twice, for its largest magnitude and
 * then to encode it, the second time from cache. Bound by the vector units that encode, until
 * enough threads share the memory bus. */
#include "cpu/convert.h"
#include "cpu/parallel.h"
#include "quant/quantize.h"

enum { TASK_ELEMENTS = 1 << 15 };

FM_INLINE fm_vec finite_magnitude(fm_vec x) {
  return (fm_vec)(fm_vec_magnitude(x) & fm_vec_is_finite(x));
}

/* Quantizes elements `begin` to `end` - 1 of a row and returns their scale. */
FM_FORCE_INLINE float quantize_block(fm_dtype dtype, const void *x, uint8_t *out, int64_t begin,
                                     int64_t end, bool power_of_two) {
  const int64_t tail = end - (end - begin) % FM_LANES;
  const fm_vec last = tail < end ? fm_vec_load_as(dtype, x, tail, end - tail) : (fm_vec){0};
  fm_vec amax = finite_magnitude(last);
  for (int64_t d = begin; d < tail; d += FM_LANES)
    amax = fm_vec_max(amax, finite_magnitude(fm_vec_load_as(dtype, x, d, FM_LANES)));

  const float scale = fm_quantize_scale(fm_vec_largest(amax), power_of_two);
  const float inverse = 1.0f / scale;
  for (int64_t d = begin; d < tail; d += FM_LANES)
    fm_vec_store_e4m3(out + d, fm_vec_load_as(dtype, x, d, FM_LANES) * inverse, FM_LANES);
  if (tail < end)
    fm_vec_store_e4m3(out + tail, last * inverse, end - tail);
  return scale;
}

/* Quantizes `count` blocks, numbered across rows, from number `first`. */
FM_FORCE_INLINE void quantize_blocks(const fm_quantize_problem *p, fm_dtype dtype, int64_t first,
                                     int64_t count) {
  int64_t row = first / p->blocks;
  int64_t block = first % p->blocks;
  while (count > 0) {
    /* Finding a row takes divisions, so step along the last leading dimension from there. */
    const char *x = fm_quantize_row(p, &p->x, row);
    uint8_t *out = fm_quantize_row(p, &p->out, row);
    float *scales = fm_quantize_row(p, &p->scales, row);
    const int64_t steps = p->leading[2] - row % p->leading[2];
    for (int64_t i = 0; i < steps && count > 0; i++, block = 0)
      for (; block < p->blocks && count > 0; block++, count--)
        scales[i * p->scales.stride[2] + block * p->scales.stride[3]] = quantize_block(
            dtype, x + i * p->x.stride[2] * fm_float_size(dtype), out + i * p->out.stride[2],
            block * p->block_size, fm_min((block + 1) * p->block_size, p->width), p->power_of_two);
    row += steps;
  }
}

static int64_t blocks_per_task(const fm_quantize_problem *p) {
  return fm_ceil_div(TASK_ELEMENTS, p->block_size);
}

static void quantize_task(const void *problem, int64_t task, int64_t worker) {
  (void)worker;
  const fm_quantize_problem *p = problem;
  const int64_t first = task * blocks_per_task(p);
  const int64_t count = fm_min(blocks_per_task(p), p->rows * p->blocks - first);
  if (p->x.dtype == FM_BF16)
    quantize_blocks(p, FM_BF16, first, count);
  else if (p->x.dtype == FM_F16)
    quantize_blocks(p, FM_F16, first, count);
  else
    quantize_blocks(p, FM_F32, first, count);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_quantize_problem *p = problem;
  fm_parallel_for(exec, fm_ceil_div(p->rows * p->blocks, blocks_per_task(p)), quantize_task, p);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_quantize) = {
    .name = FM_ISA_KERNEL_NAME("quantize"), .backend = FM_ISA_BACKEND, .run = run};
