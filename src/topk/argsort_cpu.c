/* Argsort is the top-k kernel's sort, a row to a thread, unless rows are few and long. Then the
 * threads share one row at a time: each level of the quicksort has twice the tasks of the last,
 * until there are enough segments to sort apart. Bound by the sort, and on many threads by its
 * first splits. */
#include "cpu/parallel.h"
#include "topk/sort_cpu.h"
#include "topk/topk.h"

enum {
  MIN_SEGMENT = 4096,
  SEGMENTS_PER_THREAD = 8, /* since they come out unequal */
  MAX_SPEEDUP = 12         /* that the first splits allow */
};

typedef struct sort_job {
  const fm_topk_problem *p;
  int64_t row;
  int64_t count, most; /* of segments: so far, and in the end */
  fm_segment *segments;
  int32_t *keys, *scratch;
} sort_job;

static bool shares_rows(const fm_topk_problem *p, const fm_exec *exec) {
  return p->rows < fm_min(fm_workers(exec, p->width / (4 * MIN_SEGMENT)), MAX_SPEEDUP);
}

static sort_job plan(const fm_topk_problem *p, const fm_exec *exec, fm_arena *arena) {
  sort_job job = {.p = p, .most = 1};
  while (job.most < fm_min(exec->context.threads * SEGMENTS_PER_THREAD, p->width / MIN_SEGMENT))
    job.most *= 2;
  job.segments = fm_arena_take(arena, job.most, sizeof(fm_segment));
  job.keys = fm_arena_take(arena, p->width + FM_LANES, sizeof(int32_t));
  job.scratch = fm_arena_take(arena, p->width, 2 * sizeof(int32_t));
  return job;
}

static void load_task(const void *given, int64_t part, int64_t worker) {
  (void)worker;
  const sort_job *job = given;
  const fm_topk_problem *p = job->p;
  const int64_t size = fm_round_up(fm_ceil_div(p->width, job->most), FM_LANES);
  const int64_t end = fm_min((part + 1) * size, p->width);
  const fm_scores row = {fm_at(&p->x, job->row, 0), end, p->x.dtype, p->smallest, 0};
  for (int64_t i = part * size; i < end; i += FM_LANES)
    fm_ivec_store(job->keys + i, FM_WITH_DTYPE(row.dtype, fm_load_keys, row, i));
  int32_t *positions = fm_at(&p->indices, job->row, 0);
  for (int64_t i = part * size; i < end; i++)
    positions[i] = (int32_t)i;
  if (part == 0)
    job->segments[0] = (fm_segment){job->keys, positions, job->scratch, fm_any_keys(p->width)};
}

static void split_task(const void *given, int64_t task, int64_t worker) {
  (void)worker;
  const sort_job *job = given;
  job->segments[job->count + task] = fm_split_segment(&job->segments[task]);
}

static void sort_task(const void *given, int64_t task, int64_t worker) {
  (void)worker;
  fm_segment mine = ((const sort_job *)given)->segments[task];
  fm_sort_segment(&mine);
}

static size_t workspace(const void *problem, const fm_exec *exec) {
  if (!shares_rows(problem, exec))
    return FM_ISA_SYMBOL(fm_topk).workspace(problem, exec);
  fm_arena arena = {0};
  plan(problem, exec, &arena);
  return fm_arena_bytes(&arena);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_topk_problem *p = problem;
  if (!shares_rows(p, exec))
    return FM_ISA_SYMBOL(fm_topk).run(p, exec);
  fm_arena arena = fm_arena_of(exec);
  for (sort_job job = plan(p, exec, &arena); job.row < p->rows; job.row++) {
    fm_parallel_for(exec, job.most, load_task, &job);
    for (job.count = 1; job.count < job.most; job.count *= 2)
      fm_parallel_for(exec, job.count, split_task, &job);
    fm_parallel_for(exec, job.count, sort_task, &job);
  }
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_argsort) = {.name = FM_ISA_KERNEL_NAME("argsort"),
                                             .backend = FM_ISA_BACKEND,
                                             .workspace = workspace,
                                             .run = run};
