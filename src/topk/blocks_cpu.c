/* A task reduces a stretch of a row. A vector's worth of blocks is transposed, so that each has a
 * lane. Bound by memory bandwidth. */
#include "cpu/parallel.h"
#include "cpu/vec.h"
#include "topk/blocks.h"

enum { TASK_ELEMENTS = 1 << 16 };

static int64_t task_blocks(const fm_blocks_problem *p) {
  return fm_round_up(fm_ceil_div(TASK_ELEMENTS, p->size), FM_LANES);
}

static int64_t tasks_in_row(const fm_blocks_problem *p) {
  return fm_ceil_div(p->pitch, task_blocks(p));
}

/* Loads, and ignores, less than a vector past the blocks. */
static fm_vec score_blocks(const float *x, int64_t size) {
  fm_vec largest = fm_vec_splat(-INFINITY);
  for (int64_t first = 0; first < size; first += FM_LANES) {
    fm_vec columns[FM_LANES];
    fm_vec_load_columns(columns, x + first, size);
    FM_UNROLL
    for (int i = 0; i < FM_LANES; i++)
      if (first + i < size)
        largest = fm_vec_max(columns[i], largest); /* which keeps its second beside a NaN */
  }
  return largest;
}

static void reduce_task(const void *problem, int64_t task, int64_t worker) {
  (void)worker;
  const fm_blocks_problem *p = problem;
  const int64_t row = task / tasks_in_row(p);
  const int64_t length = fm_topk_length(&p->rows, row);
  const int32_t count = fm_last_block(p, row);
  int64_t i = task % tasks_in_row(p) * task_blocks(p);
  const int64_t end = fm_min(i + task_blocks(p), count);
  if (i == 0)
    p->counts[row] = count;
  if (i >= end)
    return;
  const float *x = fm_topk_range(&p->rows, row);
  float *scores = fm_block_scores(p, row);
  for (; i + FM_LANES <= end && (i + FM_LANES) * p->size + FM_LANES <= length; i += FM_LANES)
    fm_vec_store(scores + i, score_blocks(x + i * p->size, p->size));
  for (; i < end; i++)
    scores[i] = fm_block_score(x + i * p->size, p->size);
}

static fm_status reduce(const fm_blocks_problem *p, const fm_exec *exec) {
  fm_parallel_for(exec, p->rows.rows * tasks_in_row(p), reduce_task, p);
  return FM_OK;
}

static void finish_task(const void *problem, int64_t row, int64_t worker) {
  (void)worker;
  fm_finish_blocks(problem, row);
}

static fm_status finish(const fm_blocks_problem *p, const fm_exec *exec) {
  fm_parallel_for(exec, p->rows.rows, finish_task, p);
  return FM_OK;
}

static fm_status run(const void *problem, const fm_exec *exec) {
  return fm_run_blocks(problem, exec, reduce, finish);
}

const fm_kernel FM_ISA_SYMBOL(fm_topk_blocks) = {.name = FM_ISA_KERNEL_NAME("topk_blocks"),
                                                 .backend = FM_ISA_BACKEND,
                                                 .workspace = fm_blocks_workspace,
                                                 .run = run};
