/* A task streams a few rows through a selection, or, when rows are too few for the threads, one
 * part of a row; the parts are merged afterwards. Log-probabilities sum each chunk of a row right
 * after it was scanned, while it is in L2. Bound by memory for a small k, and otherwise by the
 * selection and its sort. */
#include "cpu/parallel.h"
#include "topk/denominator_cpu.h"
#include "topk/select_cpu.h"

enum {
  TASK_ELEMENTS = 16384, /* enough work to hand to a thread */
  TASKS_PER_THREAD = 4,  /* so that unequal lengths and unequal cores even out */
  CHAINED_ROWS = 8,      /* in a task if they can be spared, since each prefetches the next */
  MAX_PREFETCH = 32768,  /* elements; as many again must stay in L2 */
  MIN_PART = 32768,
  PART_PER_K = 4, /* a shorter part would leave most of its work to the merge */
  LOGIT_CHUNK = 16 * FM_LOGIT_BLOCK
};

typedef struct topk_job {
  const fm_topk_problem *p;
  int64_t parts;         /* of a row */
  int64_t rows_per_task; /* if rows are whole */
  int64_t tasks;
  /* One of each for a worker; or if rows are split, a selection for a part and blocks for a row. */
  fm_shares selections, blocks;
  fm_selection *finished; /* each part's, if rows are split */
} topk_job;

static int64_t max_selected(const fm_topk_problem *p) { return fm_min(p->k, p->width); }

static fm_denominator *take_blocks(const fm_topk_problem *p, fm_arena *arena) {
  return fm_arena_take(arena, p->logprobs ? fm_ceil_div(p->width, FM_LOGIT_BLOCK) : 0,
                       sizeof(fm_denominator));
}

static int64_t rows_per_task(const fm_topk_problem *p, const fm_exec *exec) {
  const int64_t spared = p->rows / (exec->context.threads * TASKS_PER_THREAD);
  return fm_max(fm_ceil_div(TASK_ELEMENTS, (int64_t)p->width + p->k + FM_LANES),
                fm_min(spared, CHAINED_ROWS));
}

/* Lengths stay out of the plan, since the workspace query reads no data. */
static topk_job plan(const fm_topk_problem *p, const fm_exec *exec, fm_arena *arena) {
  const int64_t min_part = fm_max(MIN_PART, PART_PER_K * max_selected(p));
  topk_job job = {
      .p = p,
      .parts = fm_max(fm_min(fm_ceil_div(exec->context.threads, p->rows), p->width / min_part), 1),
      .rows_per_task = rows_per_task(p, exec)};
  const bool split = job.parts > 1;
  job.tasks = split ? p->rows * job.parts : fm_ceil_div(p->rows, job.rows_per_task);
  const int64_t workers = fm_workers(exec, job.tasks);

  fm_arena one_selection = {0};
  fm_arena one_row = {0};
  fm_selection_take(&one_selection, max_selected(p));
  take_blocks(p, &one_row);
  job.selections = fm_take_shares(arena, split ? job.tasks : workers, &one_selection);
  job.blocks = fm_take_shares(arena, split ? p->rows : workers, &one_row);
  job.finished = fm_arena_take(arena, split ? job.tasks : 0, sizeof(fm_selection));
  return job;
}

static fm_selection empty_selection(const topk_job *job, int64_t index) {
  fm_arena share = fm_share(job->selections, index);
  return fm_selection_take(&share, max_selected(job->p));
}

static fm_denominator *blocks_of(const topk_job *job, int64_t index) {
  fm_arena share = fm_share(job->blocks, index);
  return take_blocks(job->p, &share);
}

/* Memory would idle while a window is filtered from L2, so the next window or row is prefetched. */
static int64_t prefetch_distance_of(const fm_topk_problem *p, int64_t count) {
  return (count > MAX_PREFETCH ? MAX_PREFETCH / 2 : p->x.stride[0]) * p->x.element_size;
}

/* `start` is where a block of logits starts. */
static void scan_row(const fm_topk_problem *p, int64_t row, int64_t start, int64_t end,
                     fm_selection *selection, fm_denominator *blocks) {
  const int64_t chunk = p->logprobs ? LOGIT_CHUNK : end - start;
  const int64_t prefetch_distance = prefetch_distance_of(p, end - start);
  for (; start < end; start += chunk) {
    const fm_scores whole = {fm_topk_range(p, row), end, p->x.dtype, p->smallest,
                             prefetch_distance};
    const fm_scores scores = fm_scores_between(whole, start, fm_min(start + chunk, end));
    fm_selection_scan(selection, &scores, (int32_t)start);
    if (p->logprobs)
      fm_sum_blocks(&scores, fm_topk_temperature(p, row), blocks + start / FM_LOGIT_BLOCK);
  }
}

static void finish_row(const fm_topk_problem *p, int64_t row, fm_selection *selection,
                       const fm_denominator *blocks) {
  if (p->sorted)
    fm_selection_sort(selection);
  else
    fm_selection_trim(selection);
  if (selection->count)
    memcpy(fm_at(&p->indices, row, 0), selection->positions,
           (size_t)selection->count * sizeof(int32_t));
  if (!p->logprobs) {
    fm_emit_selection(p, row, selection->count);
    return;
  }
  const int64_t count = fm_ceil_div(fm_topk_length(p, row), FM_LOGIT_BLOCK);
  fm_emit_logprobs(p, row, selection->count,
                   fm_combine_blocks(blocks, count, fm_topk_temperature(p, row)));
}

static void rows_task(const void *given, int64_t task, int64_t worker) {
  const topk_job *job = given;
  const fm_topk_problem *p = job->p;
  const fm_selection empty = empty_selection(job, worker);
  fm_denominator *blocks = blocks_of(job, worker);
  const int64_t first = task * job->rows_per_task;
  for (int64_t row = first; row < fm_min(first + job->rows_per_task, p->rows); row++) {
    fm_selection selection = empty;
    scan_row(p, row, 0, fm_topk_length(p, row), &selection, blocks);
    finish_row(p, row, &selection, blocks);
  }
}

static void part_task(const void *given, int64_t task, int64_t worker) {
  (void)worker;
  const topk_job *job = given;
  const int64_t row = task / job->parts;
  const int64_t length = fm_topk_length(job->p, row);
  const int64_t size = fm_round_up(fm_ceil_div(length, job->parts), FM_LOGIT_BLOCK);
  const int64_t start = task % job->parts * size;
  fm_selection selection = empty_selection(job, task);
  scan_row(job->p, row, start, fm_min(start + size, length), &selection, blocks_of(job, row));
  fm_selection_trim(&selection); /* leaves less for the merge, which is serial */
  job->finished[task] = selection;
}

static void merge_task(const void *given, int64_t row, int64_t worker) {
  (void)worker;
  const topk_job *job = given;
  const fm_selection *parts = job->finished + row * job->parts;
  fm_selection best = parts[0];
  for (int64_t part = 1; part < job->parts; part++)
    fm_selection_merge(&best, &parts[part]);
  finish_row(job->p, row, &best, blocks_of(job, row));
}

static size_t workspace(const void *problem, const fm_exec *exec) {
  fm_arena arena = {0};
  plan(problem, exec, &arena);
  return fm_arena_bytes(&arena);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  fm_arena arena = fm_arena_of(exec);
  const topk_job job = plan(problem, exec, &arena);
  fm_parallel_for(exec, job.tasks, job.parts > 1 ? part_task : rows_task, &job);
  if (job.parts > 1)
    fm_parallel_for(exec, job.p->rows, merge_task, &job);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_topk) = {.name = FM_ISA_KERNEL_NAME("topk"),
                                          .backend = FM_ISA_BACKEND,
                                          .workspace = workspace,
                                          .run = run};
const fm_kernel FM_ISA_SYMBOL(fm_topk_logprobs) = {.name = FM_ISA_KERNEL_NAME("topk_logprobs"),
                                                   .backend = FM_ISA_BACKEND,
                                                   .workspace = workspace,
                                                   .run = run};
