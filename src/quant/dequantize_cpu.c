/* A task is a stretch of rows, each taken a block at a time. Bound by memory bandwidth. */
#include "cpu/convert.h"
#include "cpu/parallel.h"
#include "quant/dequantize.h"
#include "quant/stretch.h"

typedef struct scaling {
  float shift, scale, global_scale; /* the first only of int4, and the last of FP4 */
} scaling;

FM_FORCE_INLINE void convert(fm_format format, fm_dtype dtype, const uint8_t *values, scaling by,
                             void *out, int64_t k, int64_t count) {
  fm_vec x = fm_vec_load_codes(format, values, k, count);
  x = (format == FM_FORMAT_INT4 ? x + by.shift : x) * by.scale;
  if (format == FM_FORMAT_FP4)
    x *= by.global_scale;
  const fm_vec nan = (fm_vec)fm_ivec_splat(0x7fffffff);
  fm_vec_store_strided(dtype, out, 1, k, count,
                       dtype == FM_BF16 ? x : fm_vec_select(fm_vec_is_nan(x), nan, x));
}

FM_FORCE_INLINE void dequantize_as(fm_format format, fm_dtype dtype, const fm_dequantize_problem *p,
                                   fm_stretch task) {
  const fm_operand_view x = p->x;
  const int64_t first_block = task.begin / x.block_k;
  for (int64_t i = task.first_row; i < task.end_row; i++) {
    const int64_t group = fm_quotient(i, p->rows);
    const int64_t row = i - group * p->rows;
    const uint8_t *values = fm_operand_values_at(&x, group, row, 0);
    const int64_t scales = fm_operand_scale_row_offset(&x, group, row);
    const float global_scale = fm_float_or(&p->global_scale, group, row, 1);
    void *out = fm_at(&p->out, group, row);
    for (int64_t block = first_block, k = task.begin; k < task.end; block++) {
      const scaling by = {(float)(8 - fm_zero_point(&x, group, row, block)),
                          fm_operand_scale_at(&x, scales + block * x.scale_k_stride), global_scale};
      const int64_t end = fm_min((block + 1) * x.block_k, task.end);
      for (; k + FM_LANES <= end; k += FM_LANES)
        convert(format, dtype, values, by, out, k, FM_LANES);
      if (k < end)
        convert(format, dtype, values, by, out, k, end - k);
      k = end;
    }
  }
}

FM_FORCE_INLINE void dequantize_from(fm_format format, const fm_dequantize_problem *p,
                                     fm_stretch task) {
  if (p->out.dtype == FM_BF16)
    dequantize_as(format, FM_BF16, p, task);
  else if (p->out.dtype == FM_F16)
    dequantize_as(format, FM_F16, p, task);
  else
    dequantize_as(format, FM_F32, p, task);
}

static void dequantize(const void *problem, int64_t number, int64_t worker) {
  (void)worker;
  const fm_dequantize_problem *p = problem;
  const fm_stretch task = fm_stretch_at(p->groups * p->rows, p->width, number);
  if (p->x.format == FM_FORMAT_E4M3)
    dequantize_from(FM_FORMAT_E4M3, p, task);
  else if (p->x.format == FM_FORMAT_E5M2)
    dequantize_from(FM_FORMAT_E5M2, p, task);
  else if (p->x.format == FM_FORMAT_BF16)
    dequantize_from(FM_FORMAT_BF16, p, task);
  else if (p->x.format == FM_FORMAT_F16)
    dequantize_from(FM_FORMAT_F16, p, task);
  else if (p->x.format == FM_FORMAT_FP4)
    dequantize_from(FM_FORMAT_FP4, p, task);
  else
    dequantize_from(FM_FORMAT_INT4, p, task);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_dequantize_problem *p = problem;
  fm_parallel_for(exec, fm_stretch_count(p->groups * p->rows, p->width), dequantize, p);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_dequantize) = {
    .name = FM_ISA_KERNEL_NAME("dequantize"), .backend = FM_ISA_BACKEND, .run = run};
