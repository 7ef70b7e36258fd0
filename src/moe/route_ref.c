/* The definition of routing. */
#include "moe/route.h"

static fm_softmax_row softmax_stats(const fm_route_problem *p, int64_t token) {
  float row_max = -FLT_MAX;
  for (int e = 0; e < p->experts; e++) {
    const float logit = fm_finite_logit(fm_route_logit(p, token, e));
    row_max = logit > row_max ? logit : row_max;
  }
  int64_t terms = 0;
  for (int e = 0; e < p->experts; e++)
    terms += fm_softmax_term(fm_route_logit(p, token, e), row_max);
  return (fm_softmax_row){row_max, fm_softmax_row_sum(terms)};
}

/* Picks the first of the largest keys, and excludes it from later picks. */
static int32_t take_best(uint32_t *keys, int count) {
  int32_t best = 0;
  for (int i = 1; i < count; i++)
    if (keys[i] > keys[best])
      best = i;
  keys[best] = 0;
  return best;
}

static void drop_groups(const fm_route_problem *p, uint32_t *keys) {
  const int size = p->experts / p->groups;
  uint32_t group_keys[FM_ROUTE_MAX_EXPERTS] = {0};
  for (int g = 0; g < p->groups; g++) {
    uint32_t best = 0;
    uint32_t second = 0;
    for (int e = g * size; e < (g + 1) * size; e++) {
      second = (uint32_t)fm_max(second, fm_min(best, keys[e]));
      best = (uint32_t)fm_max(best, keys[e]);
    }
    group_keys[g] = fm_route_group_key(p, best, second);
  }
  for (int kept = 0; kept < p->keep_groups; kept++)
    take_best(group_keys, p->groups);
  for (int e = 0; e < p->experts; e++)
    if (group_keys[e / size])
      keys[e] = 0;
}

static void choose(const fm_route_problem *p, int64_t token, fm_softmax_row row, int32_t *ids) {
  uint32_t keys[FM_ROUTE_MAX_EXPERTS] = {0};
  for (int e = 0; e < p->experts; e++)
    keys[e] = fm_route_expert_key(p, token, e, row);
  drop_groups(p, keys);
  for (int j = 0; j < p->choices; j++)
    ids[j] = take_best(keys, p->experts);
}

void fm_route_finish(const fm_route_problem *p, int64_t token, fm_choices *chosen,
                     fm_softmax_row row) {
  for (int j = 0; j < p->choices; j++) {
    if (p->has_table)
      chosen->ids[j] = fm_route_table_id(p, token, j);
    chosen->scores[j] = fm_route_chosen_score(p, token, chosen->ids[j], row);
  }
  const float divisor = fm_route_divisor(p, chosen);
  for (int j = 0; j < p->choices; j++)
    fm_route_write(p, token, chosen, j, divisor);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_route_problem *p = problem;
  fm_choices chosen = {0};
  for (int64_t token = 0; token < p->tokens; token++, fm_checkpoint()) {
    const fm_softmax_row row = softmax_stats(p, token);
    if (!p->has_table)
      choose(p, token, row, chosen.ids);
    fm_route_finish(p, token, &chosen, row);
  }
  return FM_OK;
}

const fm_kernel fm_moe_route_reference = {
    .name = "moe_route.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
