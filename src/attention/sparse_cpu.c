/* A task is one query and a group of its heads, which lie along the lanes throughout: the online
 * softmax needs no shuffles, and no head's bits depend on its group. The valid rows of the list
 * are packed a tile at a time, and are the broadcast operand of both products, logits = kv q^T and
 * out^T += kv^T p, and the second prefetches the next tile. Bound by the multiply-add units. */
#include "attention/sparse.h"
#include "cpu/matmul.h"
#include "cpu/parallel.h"

#include <float.h>

enum {
  /* Its probabilities stay in L1 beside the values, which the second product reads by columns. */
  KEY_TILE = 8 * FM_TILE_ROWS * FM_WORD_DEPTH,
  MAX_GROUP = 64 /* heads whose queries and sums fit in L2 beside a tile */
};

#define LOG2_E 1.44269504f

typedef struct sparse_job {
  const fm_sparse_problem *p;
  int64_t group;  /* heads in a task */
  int64_t groups; /* in a query */
  int64_t tasks;
  fm_shares scratch; /* one for each worker */
} sparse_job;

/* The running softmax of one panel of heads. Maxima are of sign(scale) * q . kv: scaling only
 * differences keeps huge logits exact and finite. */
typedef struct panel {
  int64_t first_head, heads, vectors;
  fm_word *q;
  float *sums; /* a row for each of the V outputs */
  float largest[FM_PANEL_WIDTH];
  float total[FM_PANEL_WIDTH];   /* of the probabilities, for lse */
  float divisor[FM_PANEL_WIDTH]; /* of them as words hold them, so their rounding cancels in out */
} panel;

typedef struct scratch {
  panel panels[MAX_GROUP / FM_PANEL_WIDTH];
  fm_word *keys;   /* from fm_pack_rows */
  fm_word *values; /* from fm_pack_columns; the keys again where that gives the same */
  float *logits;   /* a panel of KEY_TILE rows, which then become words of probabilities */
} scratch;

static int64_t key_stride(const fm_sparse_problem *p) {
  return fm_packed_stride(fm_words_for(p->dim));
}

static int64_t value_stride(const fm_sparse_problem *p) {
  return FM_WORD_DEPTH == 1 ? key_stride(p) : fm_packed_stride(p->value_dim);
}

static int64_t sum_floats(const fm_sparse_problem *p) {
  return fm_round_up(p->value_dim, FM_LANES) * FM_PANEL_WIDTH;
}

static scratch take_scratch(const fm_sparse_problem *p, fm_arena *arena) {
  scratch s = {0};
  for (size_t i = 0; i < FM_COUNT(s.panels); i++) {
    s.panels[i].q = fm_arena_take(arena, fm_panel_words(p->dim), sizeof(fm_word));
    s.panels[i].sums = fm_arena_take(arena, sum_floats(p), sizeof(float));
  }
  s.keys = fm_arena_take(arena, KEY_TILE * key_stride(p), sizeof(fm_word));
  s.values = FM_WORD_DEPTH == 1
                 ? s.keys
                 : fm_arena_take(arena, fm_words_for(KEY_TILE) * value_stride(p), sizeof(fm_word));
  s.logits = fm_arena_take(arena, KEY_TILE, sizeof(float[FM_PANEL_WIDTH]));
  return s;
}

/* Groups shrink, down to one vector of heads, until every thread has a task. */
static sparse_job plan(const fm_sparse_problem *p, const fm_exec *exec, fm_arena *arena) {
  const int64_t groups_wanted = fm_ceil_div(exec->context.threads, p->queries);
  const int64_t vectors = fm_ceil_div(p->heads, FM_LANES) / groups_wanted;
  sparse_job job = {.p = p, .group = fm_clamp(vectors * FM_LANES, FM_LANES, MAX_GROUP)};
  job.groups = fm_ceil_div(p->heads, job.group);
  job.tasks = p->queries * job.groups;
  fm_arena one = {0};
  take_scratch(p, &one);
  job.scratch = fm_take_shares(arena, fm_workers(exec, job.tasks), &one);
  return job;
}

static void start_panel(const fm_sparse_problem *p, int64_t t, int64_t first_head, int64_t heads,
                        panel *state) {
  state->first_head = first_head;
  state->heads = heads;
  state->vectors = fm_ceil_div(heads, FM_LANES);
  const void *at[FM_PANEL_WIDTH];
  for (int64_t i = 0; i < heads; i++)
    at[i] = fm_at(&p->q, t, first_head + i);
  fm_pack_panel(state->q, (fm_rows){at, heads, p->dim, FM_BF16, NULL});
  memset(state->sums, 0, sum_floats(p) * sizeof(float));
  for (int i = 0; i < FM_PANEL_WIDTH; i++) {
    state->largest[i] = -FLT_MAX;
    state->total[i] = state->divisor[i] = 0;
  }
}

/* The next tile of valid rows, from entry `*cursor` of the list on. */
static fm_rows locate_rows(const fm_sparse_problem *p, int64_t t, int32_t *cursor,
                           const void *at[KEY_TILE]) {
  const int32_t length = fm_sparse_length(p->lists, t);
  int64_t count = 0;
  for (; *cursor < length && count < KEY_TILE; ++*cursor) {
    const int32_t row = fm_sparse_slot(p->lists, t, *cursor, length);
    if (row >= 0)
      at[count++] = fm_kv_locate(&p->lists[0].cache, row).data;
  }
  return (fm_rows){at, count, p->dim, FM_BF16, NULL};
}

/* Turns the vector of heads at `lane` from dot products into probabilities, and returns the factor
 * that brings their earlier sums to the new maximum. */
static fm_vec update_softmax(float scale, panel *state, int64_t lane, float *logits, int64_t keys) {
  float *column = logits + lane;
  const float sign = copysignf(1, scale);
  const fm_vec before = fm_vec_load(state->largest + lane);
  fm_vec largest = before;
  for (int64_t i = 0; i < keys; i++) {
    /* A product that overflowed is held at the limit, or its difference from itself is NaN. */
    const fm_vec dot = fm_vec_load(column + i * FM_PANEL_WIDTH) * sign;
    const fm_vec held = fm_vec_min(fm_vec_splat(FLT_MAX), fm_vec_max(fm_vec_splat(-FLT_MAX), dot));
    fm_vec_store(column + i * FM_PANEL_WIDTH, held);
    largest = fm_vec_max(held, largest);
  }

  const float to_log2 = fabsf(scale) * LOG2_E;
  fm_vec total = {0};
  fm_vec divisor = {0};
  for (int64_t word = 0; word < fm_words_for(keys); word++) {
    fm_vec terms[FM_WORD_DEPTH] = {0};
    FM_UNROLL
    for (int j = 0; j < FM_WORD_DEPTH; j++) {
      const int64_t i = word * FM_WORD_DEPTH + j;
      if (i >= keys)
        continue;
      const fm_vec weight =
          fm_vec_exp2((fm_vec_load(column + i * FM_PANEL_WIDTH) - largest) * to_log2);
      terms[j] = fm_words_round(weight);
      total += weight;
      divisor += terms[j];
    }
    fm_vec_store(column + word * FM_PANEL_WIDTH, fm_words_join(terms));
  }

  const fm_vec carry = fm_vec_exp2((before - largest) * to_log2);
  fm_vec_store(state->largest + lane, largest);
  fm_vec_store(state->total + lane, fm_vec_fma(fm_vec_load(state->total + lane), carry, total));
  fm_vec_store(state->divisor + lane,
               fm_vec_fma(fm_vec_load(state->divisor + lane), carry, divisor));
  return carry;
}

static void attend_tile(const fm_sparse_problem *p, const scratch *s, panel *state, int64_t keys,
                        fm_rows upcoming) {
  fm_matmul(&(fm_product){.c = s->logits,
                          .a = s->keys,
                          .b = state->q,
                          .a_row_stride = key_stride(p),
                          .a_depth_stride = 1,
                          .rows = keys,
                          .vectors = state->vectors,
                          .depth = fm_words_for(p->dim)});
  float carry[FM_PANEL_WIDTH];
  for (int64_t lane = 0; lane < state->heads; lane += FM_LANES)
    fm_vec_store(carry + lane, update_softmax(p->scale, state, lane, s->logits, keys));
  fm_matmul(&(fm_product){.c = state->sums,
                          .a = s->values,
                          .b = s->logits,
                          .a_row_stride = 1,
                          .a_depth_stride = value_stride(p),
                          .rows = p->value_dim,
                          .vectors = state->vectors,
                          .depth = fm_words_for(keys),
                          .carry = carry,
                          .upcoming = upcoming});
}

/* Writes a head's lse, and returns the factor that turns its sums into its output. */
static float finish_head(const fm_sparse_problem *p, int64_t t, const panel *state, int64_t lane) {
  const int64_t h = state->first_head + lane;
  const float total = state->total[lane];
  const float lse = total == 0 ? -INFINITY : state->largest[lane] * fabsf(p->scale) + logf(total);
  if (p->lse.data)
    *(float *)fm_at(&p->lse, t, h) = lse;
  if (total == 0)
    return 0;
  /* An lse past fp32's range is neither an empty list nor the equal of an infinite sink. */
  return fm_sink_gate(&p->sink, h, isinf(lse) ? copysignf(FLT_MAX, lse) : lse) /
         state->divisor[lane];
}

static void finish_panel(const fm_sparse_problem *p, int64_t t, const panel *state) {
  for (int64_t lane = 0; lane < state->heads; lane += FM_LANES) {
    const int64_t heads = fm_min(FM_LANES, state->heads - lane);
    float factors[FM_LANES];
    uint16_t *out[FM_LANES];
    for (int64_t i = 0; i < heads; i++) {
      factors[i] = finish_head(p, t, state, lane + i);
      out[i] = fm_at(&p->out, t, state->first_head + lane + i);
    }
    for (int64_t d = 0; d < p->value_dim; d += FM_LANES) {
      fm_vec sums[FM_LANES];
      fm_vec_load_columns(sums, state->sums + d * FM_PANEL_WIDTH + lane, FM_PANEL_WIDTH);
      for (int64_t i = 0; i < heads; i++)
        fm_vec_store_bf16(out[i] + d, sums[i] * factors[i], p->value_dim - d);
    }
  }
}

static void attend_task(const void *given, int64_t task, int64_t worker) {
  const sparse_job *job = given;
  const fm_sparse_problem *p = job->p;
  fm_arena arena = fm_share(job->scratch, worker);
  scratch s = take_scratch(p, &arena);
  const int64_t t = task / job->groups;
  const int64_t first_head = task % job->groups * job->group;
  const int64_t end_head = fm_min(first_head + job->group, p->heads);
  int64_t panels = 0;
  for (int64_t h = first_head; h < end_head; h += FM_PANEL_WIDTH)
    start_panel(p, t, h, fm_min(FM_PANEL_WIDTH, end_head - h), &s.panels[panels++]);

  const void *at[KEY_TILE];
  int32_t cursor = 0;
  fm_rows rows = locate_rows(p, t, &cursor, at);
  while (rows.count > 0) {
    const int64_t keys = rows.count;
    fm_pack_rows(s.keys, key_stride(p), rows);
    if (s.values != s.keys)
      fm_pack_columns(s.values, value_stride(p), (fm_rows){at, keys, p->value_dim, FM_BF16, NULL});
    rows = locate_rows(p, t, &cursor, at);
    for (int64_t i = 0; i < panels; i++)
      attend_tile(p, &s, &s.panels[i], keys, fm_rows_share(rows, i, panels));
  }
  for (int64_t i = 0; i < panels; i++)
    finish_panel(p, t, &s.panels[i]);
}

static size_t workspace(const void *problem, const fm_exec *exec) {
  fm_arena arena = {0};
  plan(problem, exec, &arena);
  return fm_arena_bytes(&arena);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  fm_arena arena = fm_arena_of(exec);
  const sparse_job job = plan(problem, exec, &arena);
  fm_parallel_for(exec, job.tasks, attend_task, &job);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_sparse_attention) = {
    .name = FM_ISA_KERNEL_NAME("sparse_attention"),
    .backend = FM_ISA_BACKEND,
    .workspace = workspace,
    .run = run};
