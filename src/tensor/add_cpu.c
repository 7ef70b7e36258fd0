/* A task is a stretch of out, which may span rows. Bound by memory bandwidth. */
#include "cpu/convert.h"
#include "cpu/parallel.h"
#include "tensor/add.h"

enum { TASK_ELEMENTS = 1 << 16 };

FM_FORCE_INLINE void add_run(fm_dtype dtype, const fm_add_problem *p, fm_add_offsets at,
                             int64_t count) {
  const int64_t size = fm_float_size(dtype);
  const char *a = (const char *)p->a.data + at.a * size;
  const char *b = (const char *)p->b.data + at.b * size;
  char *out = (char *)p->out.data + at.out * size;
  const fm_add_offsets step = {p->a.stride[0], p->b.stride[0], p->out.stride[0]};
  int64_t i = 0;
  if (step.a == 1 && step.b == 1 && step.out == 1)
    for (; i + FM_LANES <= count; i += FM_LANES)
      fm_vec_store_whole(dtype, out + i * size,
                         fm_vec_load_as(dtype, a, i, FM_LANES) +
                             fm_vec_load_as(dtype, b, i, FM_LANES));
  for (; i < count; i += FM_LANES)
    fm_vec_store_strided(dtype, out, step.out, i, count - i,
                         fm_vec_load_strided(dtype, a, step.a, i, count - i) +
                             fm_vec_load_strided(dtype, b, step.b, i, count - i));
}

static int64_t all_elements(const fm_add_problem *p) { return fm_add_rows(p) * p->shape[0]; }

static void add_task(const void *problem, int64_t task, int64_t worker) {
  (void)worker;
  const fm_add_problem *p = problem;
  const int64_t first = task * TASK_ELEMENTS;
  int64_t left = fm_min(all_elements(p) - first, TASK_ELEMENTS);
  for (int64_t row = first / p->shape[0], column = first % p->shape[0]; left; row++, column = 0) {
    const fm_add_offsets at = fm_add_locate(p, row, column);
    const int64_t count = fm_min(p->shape[0] - column, left);
    if (p->out.dtype == FM_F32)
      add_run(FM_F32, p, at, count);
    else if (p->out.dtype == FM_BF16)
      add_run(FM_BF16, p, at, count);
    else
      add_run(FM_F16, p, at, count);
    left -= count;
  }
}

static fm_status run(const void *problem, const fm_exec *exec) {
  fm_parallel_for(exec, fm_ceil_div(all_elements(problem), TASK_ELEMENTS), add_task, problem);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_add) = {
    .name = FM_ISA_KERNEL_NAME("add"), .backend = FM_ISA_BACKEND, .run = run};
