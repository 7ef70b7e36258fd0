/* A task is a run of rows. Bound by memory: its latency for scattered slots, else its bandwidth. */
#include "cpu/parallel.h"
#include "kv_cache/gather.h"
#include "kv_cache/load_cpu.h"

enum { TASK_ROWS = 64 };

static void gather_task(const void *problem, int64_t task, int64_t worker) {
  (void)worker;
  const fm_gather_problem *p = problem;
  for (int64_t i = task * TASK_ROWS; i < fm_min((task + 1) * TASK_ROWS, p->rows); i++) {
    const int32_t slot = fm_gather_slot(p, i);
    uint16_t *out = fm_at(&p->out, i, 0);
    if (slot < 0)
      memset(out, 0, p->cache.dim * sizeof *out);
    else
      fm_kv_load_bf16(&p->cache, fm_kv_locate(&p->cache, slot), fm_gather_scale(p), out);
  }
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_gather_problem *p = problem;
  fm_parallel_for(exec, fm_ceil_div(p->rows, TASK_ROWS), gather_task, p);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_kv_gather) = {
    .name = FM_ISA_KERNEL_NAME("kv_gather"), .backend = FM_ISA_BACKEND, .run = run};
