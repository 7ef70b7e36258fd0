/* A task is a run of tokens. The compiler vectorizes score.h over a token's experts, and each
 * choice is then a vector search of their keys. Bound by the vector units. */
#include "cpu/convert.h"
#include "cpu/parallel.h"
#include "moe/route.h"

enum { TASK_LOGITS = 1 << 13, ROOM = FM_ROUTE_MAX_EXPERTS + FM_LANES };

/* Vectors compare signed numbers, so keys are kept with their top bit flipped. */
enum { EXCLUDED = INT32_MIN };
FM_INLINE int32_t flipped(uint32_t key) { return (int32_t)(key ^ 0x80000000); }
FM_INLINE uint32_t unflipped(int32_t key) { return (uint32_t)key ^ 0x80000000; }

static void widen_logits(const fm_route_problem *p, int64_t token, float *logits) {
  const void *row = fm_at(&p->logits, token, 0);
  for (int e = 0; e < p->experts; e += FM_LANES)
    fm_vec_store(logits + e, fm_vec_load_as(p->logits.dtype, row, e, p->experts - e));
}

static fm_softmax_row softmax_stats(const float *logits, int count) {
  fm_vec top = fm_vec_splat(-FLT_MAX);
  for (int e = 0; e < count; e += FM_LANES)
    top = fm_vec_max(fm_vec_select(fm_ivec_iota() < count - e, fm_vec_load(logits + e), top), top);
  const float row_max = fm_finite_logit(fm_vec_reduce_max(top));
  int64_t terms = 0;
  for (int e = 0; e < count; e++)
    terms += fm_softmax_term(logits[e], row_max);
  return (fm_softmax_row){row_max, fm_softmax_row_sum(terms)};
}

FM_FORCE_INLINE void score_as(int score, float *logits, int count, fm_softmax_row row) {
  for (int e = 0; e < count; e++)
    logits[e] = fm_score_of(score, logits[e], row);
}

/* Overwrites the logits. */
static void make_keys(const fm_route_problem *p, float *values, fm_softmax_row row, int32_t *keys) {
  const int count = p->experts;
  if (p->bias.data) {
    if (p->score == FM_SCORE_SIGMOID)
      score_as(FM_SCORE_SIGMOID, values, count, row);
    else if (p->score == FM_SCORE_SQRT_SOFTPLUS)
      score_as(FM_SCORE_SQRT_SOFTPLUS, values, count, row);
    else
      score_as(FM_SCORE_SOFTMAX, values, count, row);
    for (int e = 0; e < count; e++)
      values[e] += fm_float_or(&p->bias, e, 0, 0);
  }
  for (int e = 0; e < count; e++)
    keys[e] = flipped(fm_route_key(values[e]));
  fm_ivec_store(keys + count, fm_ivec_splat(EXCLUDED));
}

/* The first of the largest keys. Reads whole vectors. */
static int32_t find_best(const int32_t *keys, int count) {
  fm_ivec best = fm_ivec_splat(EXCLUDED);
  for (int i = 0; i < count; i += FM_LANES) {
    const fm_uvec run = (fm_uvec)fm_ivec_load(keys + i);
    best =
        fm_ivec_max(best, (fm_ivec)fm_uvec_select(fm_ivec_iota() < count - i, run, (fm_uvec)best));
  }
  best = fm_ivec_splat(fm_ivec_reduce_max(best));
  for (int i = 0;; i += FM_LANES) {
    const uint32_t found = fm_ivec_at_least(fm_ivec_load(keys + i), best);
    if (found)
      return i + __builtin_ctz(found);
  }
}

static int32_t group_key(const fm_route_problem *p, int32_t *members, int size) {
  int32_t *first = members + find_best(members, size);
  const int32_t best = *first;
  *first = EXCLUDED;
  const int32_t second = members[find_best(members, size)];
  *first = best;
  return flipped(fm_route_group_key(p, unflipped(best), unflipped(second)));
}

static void drop_groups(const fm_route_problem *p, int32_t *keys) {
  const int size = p->experts / p->groups;
  int32_t group_keys[ROOM];
  for (int g = 0; g < p->groups; g++)
    group_keys[g] = group_key(p, keys + g * size, size);
  fm_ivec_store(group_keys + p->groups, fm_ivec_splat(EXCLUDED));
  for (int kept = 0; kept < p->keep_groups; kept++)
    group_keys[find_best(group_keys, p->groups)] = EXCLUDED;
  for (int g = 0; g < p->groups; g++)
    if (group_keys[g] != EXCLUDED)
      for (int e = g * size; e < (g + 1) * size; e++)
        keys[e] = EXCLUDED;
}

static void route_token(const fm_route_problem *p, int64_t token) {
  float logits[ROOM];
  int32_t keys[ROOM];
  fm_choices chosen;
  widen_logits(p, token, logits);
  const fm_softmax_row row =
      p->score == FM_SCORE_SOFTMAX ? softmax_stats(logits, p->experts) : (fm_softmax_row){0};
  if (!p->has_table) {
    make_keys(p, logits, row, keys);
    if (p->keep_groups < p->groups)
      drop_groups(p, keys);
    for (int j = 0; j < p->choices; j++) {
      chosen.ids[j] = find_best(keys, p->experts);
      keys[chosen.ids[j]] = EXCLUDED;
    }
  }
  fm_route_finish(p, token, &chosen, row);
}

static void route_task(const void *problem, int64_t task, int64_t worker) {
  (void)worker;
  const fm_route_problem *p = problem;
  const int64_t each = TASK_LOGITS / p->experts;
  for (int64_t token = task * each; token < fm_min((task + 1) * each, p->tokens); token++)
    route_token(p, token);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_route_problem *p = problem;
  fm_parallel_for(exec, fm_ceil_div(p->tokens, TASK_LOGITS / p->experts), route_task, p);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_moe_route) = {
    .name = FM_ISA_KERNEL_NAME("moe_route"), .backend = FM_ISA_BACKEND, .run = run};
