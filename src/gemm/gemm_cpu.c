/* The rows are first listed by group. A task is then a block of one group's rows and some columns,
 * which block_cpu.c multiplies, or few_cpu.c if the group has only a few rows. */
#include "cpu/convert.h"
#include "cpu/matmul.h"
#include "cpu/parallel.h"
#include "gemm/few_cpu.h"

enum {
#ifdef FM_TILES /* each task packs its rows of a again, which then costs as much as multiplying */
  TASKS_PER_THREAD = 2,
#else
  TASKS_PER_THREAD = 4,
#endif
  NARROWEST = 2 * FM_STRIP_LINES,
  WORTH_THREADS = 1 << 18 /* multiply-adds */
};

typedef struct job {
  const fm_gemm_problem *p;
  int64_t columns, blocks_across;
  /* [G + 1] running totals of the groups' rows, and of their blocks of rows. */
  int32_t *rows_before, *blocks_before;
  int32_t *order; /* with row_groups, the rows that take a group, by group */
  fm_shares shares;
} job;

typedef struct scratch {
  fm_block_scratch block;
  fm_few_scratch few;
} scratch;

static bool has_few_rows(const fm_gemm_problem *p, int64_t rows) {
  return rows <= FM_FEW_ROWS && !p->batch_invariant;
}

static scratch take_scratch(const job *j, fm_arena *arena) {
  scratch s = {.few = fm_few_scratch_for(arena)};
  if (!has_few_rows(j->p, j->p->m))
    s.block = fm_block_scratch_for(arena, fm_min(j->p->m, FM_BLOCK_ROWS), j->columns, j->p->k);
  return s;
}

/* Blocks narrow until the threads can share them evenly. No result depends on their size. */
static job plan(const fm_gemm_problem *p, const fm_exec *exec, fm_arena *arena) {
  job j = {.p = p, .columns = FM_BLOCK_COLUMNS};
  const int64_t rows = (int64_t)fm_gemm_slabs(p) * p->m;
  const int64_t usual_blocks =
      fm_min(p->groups, rows) * fm_ceil_div(p->expected_rows, FM_BLOCK_ROWS);
  const int64_t wanted = (int64_t)(exec->context.threads - 1) * TASKS_PER_THREAD;
  while (j.columns > NARROWEST &&
         (j.columns / 2 >= p->n || usual_blocks * fm_ceil_div(p->n, j.columns) < wanted))
    j.columns /= 2;
  j.blocks_across = fm_ceil_div(p->n, j.columns);
  j.rows_before = fm_arena_take(arena, p->groups + 1, sizeof(int32_t));
  j.blocks_before = fm_arena_take(arena, p->groups + 1, sizeof(int32_t));
  if (p->grouping == FM_GEMM_ROW_GROUPS)
    j.order = fm_arena_take(arena, p->m, sizeof(int32_t));
  fm_arena one = {0};
  take_scratch(&j, &one);
  const int64_t most_blocks = rows / FM_BLOCK_ROWS + fm_min(p->groups, rows);
  j.shares = fm_take_shares(arena, fm_workers(exec, most_blocks * j.blocks_across), &one);
  return j;
}

/* A counting sort, in which each group's total moves from its start to its end. */
static void sort_rows(const job *j) {
  const fm_gemm_problem *p = j->p;
  int32_t *next = j->rows_before + 1;
  memset(next, 0, (size_t)p->groups * sizeof *next);
  for (int64_t row = 0; row < p->m; row++) {
    const int32_t group = fm_gemm_group_of(p, 0, row);
    if (group >= 0)
      next[group]++;
  }
  for (int32_t group = 0, start = 0; group < p->groups; group++) {
    const int32_t count = next[group];
    next[group] = start;
    start += count;
  }
  for (int32_t row = 0; row < p->m; row++) {
    const int32_t group = fm_gemm_group_of(p, 0, row);
    if (group >= 0)
      j->order[next[group]++] = row;
  }
}

static void list_rows(const job *j) {
  const fm_gemm_problem *p = j->p;
  int32_t *before = j->rows_before;
  before[0] = j->blocks_before[0] = 0;
  if (j->order)
    sort_rows(j);
  for (int32_t group = 0; group < p->groups; group++) {
    const int32_t limit = j->order ? 0 : fm_gemm_group_limit(p, group); /* M if ungrouped */
    if (p->grouping == FM_GEMM_GROUP_COUNTS)
      before[group + 1] = before[group] + limit;
    else if (!j->order)
      before[group + 1] = (int32_t)fm_max(before[group], limit);
    j->blocks_before[group + 1] =
        j->blocks_before[group] +
        (int32_t)fm_ceil_div(before[group + 1] - before[group], FM_BLOCK_ROWS);
  }
}

static int64_t group_of_block(const job *j, int64_t block) {
  int64_t low = 0;
  for (int64_t high = j->p->groups - 1; low < high;) {
    const int64_t middle = (low + high) / 2;
    if (j->blocks_before[middle + 1] > block)
      high = middle;
    else
      low = middle + 1;
  }
  return low;
}

/* One task's part of the problem. */
typedef struct part {
  const fm_gemm_problem *p;
  fm_lines a, b;
  int64_t rows, columns;
  float bias[FM_BLOCK_COLUMNS];
} part;

FM_FORCE_INLINE void store_as(fm_dtype dtype, const part *t, void *out, const float *acc) {
  for (int64_t i = 0; i < t->columns; i += FM_LANES) {
    const int64_t at = t->b.first + i;
    const int64_t count = t->columns - i;
    fm_vec x = fm_vec_load(acc + i) + fm_vec_load(t->bias + i);
    if (t->p->accumulate)
      x += fm_vec_load_as(dtype, out, at, count);
    fm_vec_store_strided(dtype, out, 1, at, count, x);
  }
}

static void store(const void *self, int64_t line, const float *acc) {
  const part *t = self;
  void *out = fm_gemm_out_row(t->p, t->a.group, fm_row_of_line(&t->a, line));
  if (t->p->out.dtype == FM_BF16)
    store_as(FM_BF16, t, out, acc);
  else if (t->p->out.dtype == FM_F16)
    store_as(FM_F16, t, out, acc);
  else
    store_as(FM_F32, t, out, acc);
}

/* Neighbouring tasks share their rows of a. A group's blocks have nearly equal sizes. */
static void block_task(const void *any, int64_t task, int64_t worker) {
  const job *j = any;
  const fm_gemm_problem *p = j->p;
  const int64_t group = group_of_block(j, task / j->blocks_across);
  const int64_t rows = j->rows_before[group + 1] - j->rows_before[group];
  const int64_t blocks = j->blocks_before[group + 1] - j->blocks_before[group];
  const int64_t vectors = fm_ceil_div(rows, FM_LANES);
  const int64_t pivot = fm_ceil_div(fm_ceil_div(p->chunks.first_row, FM_LANES) * blocks, vectors);
  const int64_t block = (task / j->blocks_across - j->blocks_before[group] + pivot) % blocks;
  const int64_t first = vectors * block / blocks * FM_LANES;
  const int64_t start = p->grouping == FM_GEMM_GROUP_COUNTS ? 0 : j->rows_before[group];
  const int64_t column = task % j->blocks_across * j->columns;
  part t = {.p = p,
            .a = {&p->a, group, start + first, j->order},
            .b = {&p->b, group, column, NULL},
            .rows = fm_min(vectors * (block + 1) / blocks * FM_LANES, rows) - first,
            .columns = fm_min(p->n - column, j->columns)};
  for (int64_t i = 0; p->bias.data && i < t.columns; i++)
    t.bias[i] = fm_gemm_bias(p, group, column + i);
  const int64_t rows_above = p->grouping == FM_GEMM_GROUP_COUNTS ? group * p->m : 0;
  for (int64_t i = 0; p->chunks.signals && i < t.rows; i++)
    fm_await_chunk_of(&p->chunks, rows_above + fm_row_of_line(&t.a, i));
  fm_arena arena = fm_share(j->shares, worker);
  const scratch s = take_scratch(j, &arena);
  const fm_block product = {&t.a, &t.b, {&t, store}, t.rows, t.columns, p->k};
  if (has_few_rows(p, rows))
    fm_multiply_few(&product, &s.few);
  else
    fm_multiply_block(&product, &s.block);
}

static bool needs_f32_words(const fm_gemm_problem *p) {
  return p->a.format == FM_FORMAT_F16 || p->b.format == FM_FORMAT_F16;
}

static size_t workspace(const void *problem, const fm_exec *exec) {
  fm_arena arena = {0};
  plan(problem, exec, &arena);
  return fm_arena_bytes(&arena);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_gemm_problem *p = problem;
  fm_arena arena = fm_arena_of(exec);
  if (!arena.base) /* a running call has its workspace */
    __builtin_unreachable();
  const job j = plan(p, exec, &arena);
  list_rows(&j);
  fm_exec team = *exec;
  if ((double)j.rows_before[p->groups] * p->n * (p->k + 1) < WORTH_THREADS)
    team.context.threads = 1;
  fm_parallel_for(&team, j.blocks_before[p->groups] * j.blocks_across, block_task, &j);
  fm_gemm_poison_if_late(p);
  return FM_OK;
}

FM_MATMUL_KERNEL(fm_gemm, "gemm", needs_f32_words, workspace, run);
