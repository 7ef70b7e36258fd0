/* A task is some columns of one query. Its keys are the SIMD lanes of a matmul whose rows are the
 * heads, so the sum over heads stays within each lane. Bound by that matmul. */
#include "cpu/parallel.h"
#include "train/block_cpu.h"
#include "train/head_sum.h"

enum { TASK_COLUMNS = 10 * FM_BLOCK_KEYS };

typedef struct scratch {
  const void **heads_at;
  fm_word *q, *panel;
  float *per_head, *dots;
} scratch;

typedef struct job {
  const fm_head_sum_problem *p;
  int64_t tasks_per_query, tasks;
  fm_shares shares;
} job;

static int64_t q_stride(const fm_head_sum_problem *p) {
  return fm_packed_stride(fm_words_for(p->dim));
}

static scratch take_scratch(const fm_head_sum_problem *p, fm_arena *arena) {
  scratch s;
  s.heads_at = (const void **)fm_arena_take(arena, p->heads, sizeof(void *));
  s.q = fm_arena_take(arena, p->heads * q_stride(p), sizeof(fm_word));
  s.panel = fm_arena_take(arena, fm_panel_words(p->dim), sizeof(fm_word));
  s.per_head = fm_arena_take(arena, p->heads, sizeof(float));
  s.dots = fm_arena_take(arena, (int64_t)p->heads / p->groups * FM_PANEL_WIDTH, sizeof(float));
  return s;
}

static job plan(const fm_head_sum_problem *p, const fm_exec *exec, fm_arena *arena) {
  job work = {.p = p, .tasks_per_query = fm_ceil_div(p->lists.columns, TASK_COLUMNS)};
  work.tasks = work.tasks_per_query * p->lists.queries;
  fm_arena one = {0};
  take_scratch(p, &one);
  work.shares = fm_take_shares(arena, fm_workers(exec, work.tasks), &one);
  return work;
}

static fm_vec add_heads(const fm_head_sum_problem *p, const float *dots, const float *per_head,
                        fm_vec sum) {
  for (int64_t h = 0; h < p->heads / p->groups; h++) {
    const fm_vec z = fm_vec_load(dots + h * FM_PANEL_WIDTH);
    if (!p->is_mass)
      sum = fm_vec_fma(fm_vec_max(fm_vec_splat(0), z), fm_vec_splat(per_head[h]), sum);
    else if (per_head[h] != -INFINITY)
      sum += fm_vec_exp2(fm_vec_min(fm_vec_splat(128), (z * p->scale - per_head[h]) * FM_LOG2_E));
  }
  return sum;
}

static void add_group(const fm_head_sum_problem *p, const scratch *s, fm_rows keys, int64_t group,
                      fm_vec *sums) {
  const int64_t heads = p->heads / p->groups;
  for (int64_t panel = 0; panel * FM_PANEL_WIDTH < keys.count; panel++) {
    const bool is_last = (panel + 1) * FM_PANEL_WIDTH >= keys.count;
    fm_pack_panel(s->panel, fm_rows_of_panel(keys, panel));
    const fm_product product = {.c = s->dots,
                                .a = s->q + group * heads * q_stride(p),
                                .b = s->panel,
                                .a_row_stride = q_stride(p),
                                .a_depth_stride = 1,
                                .rows = heads,
                                .vectors = fm_panel_vectors(keys.count, panel),
                                .depth = fm_words_for(p->dim),
                                .upcoming =
                                    is_last ? (fm_rows){0} : fm_rows_of_panel(keys, panel + 1)};
    fm_matmul(&product);
    for (int64_t i = 0; i < product.vectors; i++, sums++)
      *sums = add_heads(p, s->dots + i * FM_LANES, s->per_head + group * heads, *sums);
  }
}

static void sum_columns(const void *any, int64_t task, int64_t worker) {
  const job *work = any;
  const fm_head_sum_problem *p = work->p;
  const int64_t t = task / work->tasks_per_query;
  int64_t column = task % work->tasks_per_query * TASK_COLUMNS;
  const int64_t end = fm_min(column + TASK_COLUMNS, p->lists.columns);
  float *out = fm_at(&p->out, t, 0);
  for (int64_t j = column; j < end; j++)
    out[j] = fm_sum_of_no_key(p);
  const fm_query_keys own = fm_keys_of(&p->lists, t);
  if (!fm_may_have_keys(own, column, TASK_COLUMNS))
    return;
  fm_arena share = fm_share(work->shares, worker);
  const scratch s = take_scratch(p, &share);
  fm_pack_rows(s.q, q_stride(p), fm_rows_of_heads(&p->q, t, p->heads, 0, p->dim, s.heads_at));
  for (int64_t h = 0; h < p->heads; h++)
    s.per_head[h] = fm_per_head(p, t, h);
  for (fm_key_block block; fm_next_key_block(&p->lists, own, &column, end, &block);) {
    fm_vec sums[FM_BLOCK_KEYS / FM_LANES] = {0};
    const void *at[FM_BLOCK_KEYS];
    for (int64_t group = 0; group < p->groups; group++)
      add_group(p, &s, fm_rows_of_keys(&block, &p->k, group, p->dim, at), group, sums);
    for (int32_t j = 0; j < block.count; j++)
      out[block.columns[j]] = sums[j / FM_LANES][j % FM_LANES];
  }
}

static size_t workspace(const void *problem, const fm_exec *exec) {
  fm_arena arena = {0};
  plan(problem, exec, &arena);
  return fm_arena_bytes(&arena);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  fm_arena arena = fm_arena_of(exec);
  const job work = plan(problem, exec, &arena);
  fm_parallel_for(exec, work.tasks, sum_columns, &work);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_indexer_selected) = {FM_ISA_KERNEL_NAME("indexer_selected"),
                                                      FM_ISA_BACKEND, NULL, workspace, run};
const fm_kernel FM_ISA_SYMBOL(fm_attention_mass) = {FM_ISA_KERNEL_NAME("attention_mass"),
                                                    FM_ISA_BACKEND, NULL, workspace, run};
