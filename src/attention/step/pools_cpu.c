/* A task is a run of tokens. A pool takes one look-up for each page that it meets, and vector
 * stores for the rest. Bound by those look-ups. */
#include "attention/step/fill_cpu.h"
#include "attention/step/pools.h"
#include "cpu/parallel.h"

enum { TASK_ELEMENTS = 1 << 16 };

static int64_t task_tokens(const fm_pools_problem *p) {
  return fm_ceil_div(TASK_ELEMENTS, p->width);
}

static void write_pool(const fm_pools_problem *p, fm_token query, fm_pool pool, int32_t *to,
                       int32_t room) {
  const int32_t page_size = p->table.page_size ? p->table.page_size : FM_MAX_ROWS;
  const int32_t count = (int32_t)fm_min(pool.count, room);
  int32_t run = page_size - pool.first % page_size;
  for (int32_t j = 0; j < count; j += run, run = page_size)
    fm_fill_slots(to + j, fm_pool_element(p, query, pool, j), (int32_t)fm_min(run, count - j));
  fm_fill_slots(to + count, -1, room - count);
}

static void expand(const void *problem, int64_t task, int64_t worker) {
  (void)worker;
  const fm_pools_problem *p = problem;
  const int64_t end = fm_min((task + 1) * task_tokens(p), p->tokens);
  for (int32_t t = (int32_t)(task * task_tokens(p)); t < end; t++) {
    const fm_token query = fm_token_at(&p->table, &p->positions, t);
    int32_t *row = fm_at(&p->indices, t, 0);
    for (int32_t i = 0, j = 0; j < p->width; i++, j += p->ratio)
      write_pool(p, query, fm_pool_at(p, t, query, i), row + j,
                 (int32_t)fm_min(p->ratio, p->width - j));
  }
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_pools_problem *p = problem;
  fm_parallel_for(exec, fm_ceil_div(p->tokens, task_tokens(p)), expand, p);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_expand_pools) = {
    .name = FM_ISA_KERNEL_NAME("expand_pools"), .backend = FM_ISA_BACKEND, .run = run};
