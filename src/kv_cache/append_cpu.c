/* A task is a run of tokens. Each row is widened into L1 and encoded from there. Bound by the
 * vector units that encode, until enough threads share the memory bus. */
#include "cpu/parallel.h"
#include "kv_cache/append.h"
#include "kv_cache/store_cpu.h"

enum { TASK_TOKENS = 64 };

/* May write up to a vector past `count`. */
FM_FORCE_INLINE void widen_as(fm_dtype dtype, const void *from, int64_t count, float *to) {
  int64_t d = 0;
  for (; d + FM_LANES <= count; d += FM_LANES)
    fm_vec_store(to + d, fm_vec_load_as(dtype, from, d, FM_LANES));
  if (d < count)
    fm_vec_store(to + d, fm_vec_load_as(dtype, from, d, count - d));
}

static void widen(const fm_view *view, int64_t t, int64_t count, float *to) {
  if (view->dtype == FM_BF16)
    widen_as(FM_BF16, fm_at(view, t, 0), count, to);
  else if (view->dtype == FM_F16)
    widen_as(FM_F16, fm_at(view, t, 0), count, to);
  else
    widen_as(FM_F32, fm_at(view, t, 0), count, to);
}

static void append_task(const void *problem, int64_t task, int64_t worker) {
  (void)worker;
  const fm_append_problem *p = problem;
  const float scale = fm_append_scale(p);
  _Alignas(fm_vec) float row[FM_KV_MAX_DIM + FM_LANES];
  for (int64_t t = task * TASK_TOKENS; t < fm_min((task + 1) * TASK_TOKENS, p->tokens); t++) {
    widen(&p->x, t, p->tail_start, row);
    if (p->tail.data)
      widen(&p->tail, t, p->cache.dim - p->tail_start, row + p->tail_start);
    for (int32_t d = 0; p->scale.data && d < p->cache.dim; d += FM_LANES)
      fm_vec_store(row + d, fm_vec_load_as(FM_F32, row, d, p->cache.dim - d) / scale);
    fm_kv_store(&p->cache, fm_append_slot(p, t), row);
  }
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_append_problem *p = problem;
  fm_parallel_for(exec, fm_ceil_div(p->tokens, TASK_TOKENS), append_task, p);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_kv_append) = {
    .name = FM_ISA_KERNEL_NAME("kv_append"), .backend = FM_ISA_BACKEND, .run = run};
