/* Argsort is the top-k kernel's sort, a row to a thread, unless rows are few and long. Then all the
 * threads radix-sort one row at a time: in each pass they count the digits of their parts, and then
 * scatter them to slots laid out by digit and by part. Bound by scalar stores. */
#include "cpu/parallel.h"
#include "topk/sort_cpu.h"
#include "topk/topk.h"

enum { LEAST_PART = 16384, LOADED_AT_ONCE = 512 };

typedef struct part_state {
  int32_t slots[FM_MOST_DIGITS];
  fm_spread spread;
} part_state;

typedef struct sort_job {
  const fm_topk_problem *p;
  int64_t parts, part_size;
  part_state *states;
  fm_entry *lists[2]; /* a pass reads lists[pass % 2] */
  int64_t row;
  fm_radix radix;
  int pass;
} sort_job;

static int64_t parts_of(const fm_topk_problem *p, const fm_exec *exec) {
  return fm_workers(exec, p->width / LEAST_PART);
}

/* Sharing a row costs about half as much work again. */
static bool shares_rows(const fm_topk_problem *p, const fm_exec *exec) {
  return 2 * parts_of(p, exec) > 3 * (int64_t)p->rows;
}

static sort_job plan(const fm_topk_problem *p, const fm_exec *exec, fm_arena *arena) {
  sort_job job = {.p = p, .parts = parts_of(p, exec)};
  job.part_size = fm_ceil_div(p->width, job.parts);
  job.states = fm_arena_take(arena, job.parts, sizeof(part_state));
  for (int i = 0; i < 2; i++)
    job.lists[i] = fm_arena_take(arena, p->width, sizeof(fm_entry));
  return job;
}

typedef struct stretch {
  int64_t start, count;
} stretch;

static stretch stretch_of(const sort_job *job, int64_t part) {
  const int64_t start = part * job->part_size;
  return (stretch){start, fm_min(job->part_size, job->p->width - start)};
}

static void load_task(const void *given, int64_t part, int64_t worker) {
  (void)worker;
  const sort_job *job = given;
  const fm_topk_problem *p = job->p;
  const stretch mine = stretch_of(job, part);
  const fm_scores row = {fm_at(&p->x, job->row, 0), mine.start + mine.count, p->x.dtype,
                         p->smallest};
  fm_spread spread = FM_NO_SPREAD;
  for (int64_t start = mine.start; start < row.count; start += LOADED_AT_ONCE) {
    const int64_t count = fm_min(LOADED_AT_ONCE, row.count - start);
    int32_t keys[LOADED_AT_ONCE];
    int32_t positions[LOADED_AT_ONCE];
    for (int64_t i = 0; i < count; i += FM_LANES) {
      fm_ivec_store(keys + i, FM_WITH_DTYPE(row.dtype, fm_load_keys, row, start + i));
      fm_ivec_store(positions + i, fm_ivec_iota() + (int32_t)(start + i));
    }
    spread =
        fm_join_spreads(spread, fm_pack_entries(job->lists[0] + start, keys, positions, count));
  }
  job->states[part].spread = spread;
}

static void count_task(const void *given, int64_t part, int64_t worker) {
  (void)worker;
  const sort_job *job = given;
  const stretch mine = stretch_of(job, part);
  fm_count_digits(job->radix, job->pass, job->lists[job->pass % 2] + mine.start, mine.count,
                  job->states[part].slots);
}

static void turn_counts_into_slots(const sort_job *job) {
  int32_t slot = 0;
  for (int digit = 0; digit < 1 << job->radix.digit_bits; digit++)
    for (int64_t part = 0; part < job->parts; part++) {
      const int32_t count = job->states[part].slots[digit];
      job->states[part].slots[digit] = slot;
      slot += count;
    }
}

static void scatter_task(const void *given, int64_t part, int64_t worker) {
  (void)worker;
  const sort_job *job = given;
  const stretch mine = stretch_of(job, part);
  fm_scatter_entries(job->radix, job->pass, job->lists[job->pass % 2] + mine.start, mine.count,
                     job->states[part].slots, job->lists[1 - job->pass % 2]);
}

static void store_task(const void *given, int64_t part, int64_t worker) {
  (void)worker;
  const sort_job *job = given;
  const stretch mine = stretch_of(job, part);
  const fm_entry *sorted = job->lists[job->radix.passes % 2];
  int32_t *indices = fm_at(&job->p->indices, job->row, 0);
  for (int64_t i = mine.start; i < mine.start + mine.count; i++)
    indices[i] = sorted[i].position;
}

static void sort_row(sort_job *job, const fm_exec *exec) {
  fm_parallel_for(exec, job->parts, load_task, job);
  fm_spread spread = FM_NO_SPREAD;
  for (int64_t part = 0; part < job->parts; part++)
    spread = fm_join_spreads(spread, job->states[part].spread);
  job->radix = fm_plan_radix(spread, job->p->width);
  for (job->pass = 0; job->pass < job->radix.passes; job->pass++) {
    fm_parallel_for(exec, job->parts, count_task, job);
    turn_counts_into_slots(job);
    fm_parallel_for(exec, job->parts, scatter_task, job);
  }
  fm_parallel_for(exec, job->parts, store_task, job);
}

static size_t workspace(const void *problem, const fm_exec *exec) {
  if (!shares_rows(problem, exec))
    return FM_ISA_SYMBOL(fm_topk).workspace(problem, exec);
  fm_arena arena = {0};
  plan(problem, exec, &arena);
  return fm_arena_bytes(&arena);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  if (!shares_rows(problem, exec))
    return FM_ISA_SYMBOL(fm_topk).run(problem, exec);
  fm_arena arena = fm_arena_of(exec);
  sort_job job = plan(problem, exec, &arena);
  for (; job.row < job.p->rows; job.row++)
    sort_row(&job, exec);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_argsort) = {.name = FM_ISA_KERNEL_NAME("argsort"),
                                             .backend = FM_ISA_BACKEND,
                                             .workspace = workspace,
                                             .run = run};
