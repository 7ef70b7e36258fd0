/* What the routing kernels share. */
#ifndef FM_MOE_ROUTE_H
#define FM_MOE_ROUTE_H

#include "core/dispatch.h"
#include "moe/score.h"
#include "topk/rank.h"

FM_BEGIN_C

enum { FM_ROUTE_MAX_EXPERTS = 4096, FM_ROUTE_MAX_CHOICES = 256 };

typedef struct fm_route_problem {
  fm_view logits, bias, table, token_ids, weights, ids;
  int32_t tokens, experts, choices; /* T, E, k */
  int32_t table_rows;               /* V */
  int32_t score;                    /* FM_SCORE_* */
  int32_t groups, keep_groups;
  float scale;
  bool has_table, normalizes;
} fm_route_problem;

FM_INLINE float fm_route_logit(const fm_route_problem *p, int64_t token, int64_t expert) {
  return fm_load_float(p->logits.data, p->logits.dtype, token * p->logits.stride[0] + expert);
}

/* Orders as selection does, and leaves 0 for an expert that is excluded. */
FM_INLINE uint32_t fm_route_key(float value) { return fm_score_key(value) + 1; }

FM_INLINE uint32_t fm_route_expert_key(const fm_route_problem *p, int64_t token, int64_t expert,
                                       fm_softmax_row row) {
  const float logit = fm_route_logit(p, token, expert);
  const float bias = fm_float_or(&p->bias, expert, 0, 0);
  return fm_route_key(p->bias.data ? fm_score_of(p->score, logit, row) + bias : logit);
}

/* From the keys of a group's best two; `second` is 0 in a group of one. */
FM_INLINE uint32_t fm_route_group_key(const fm_route_problem *p, uint32_t best, uint32_t second) {
  if (!p->bias.data || !second)
    return best;
  return fm_route_key(fm_key_score(best - 1) + fm_key_score(second - 1));
}

/* -1 if it is masked. */
FM_INLINE int32_t fm_route_table_id(const fm_route_problem *p, int64_t token, int64_t choice) {
  const int32_t row = fm_index_at(&p->token_ids, token, 0);
  if (row < 0 || row >= p->table_rows)
    return -1;
  const int32_t id = fm_index_at(&p->table, row, choice);
  return id >= 0 && id < p->experts ? id : -1;
}

/* A token's experts, and their scores. */
typedef struct fm_choices {
  int32_t ids[FM_ROUTE_MAX_CHOICES];
  float scores[FM_ROUTE_MAX_CHOICES];
} fm_choices;

FM_INLINE float fm_route_chosen_score(const fm_route_problem *p, int64_t token, int32_t id,
                                      fm_softmax_row row) {
  return id < 0 ? 0 : fm_score_of(p->score, fm_route_logit(p, token, id), row);
}

FM_INLINE float fm_route_divisor(const fm_route_problem *p, const fm_choices *chosen) {
  float sum = 0;
  for (int j = 0; j < p->choices; j++)
    sum += chosen->scores[j];
  return p->normalizes ? sum + 1e-20f : 1;
}

FM_INLINE void fm_route_write(const fm_route_problem *p, int64_t token, const fm_choices *chosen,
                              int choice, float divisor) {
  int32_t id = chosen->ids[choice];
  float score = chosen->scores[choice];
  for (int j = 0; p->has_table && j < p->choices; j++) {
    if (j < choice && chosen->ids[j] == id)
      id = -1;
    if (j > choice && chosen->ids[j] == id)
      score += chosen->scores[j];
  }
  *(int32_t *)fm_at(&p->ids, token, choice) = id;
  *(float *)fm_at(&p->weights, token, choice) = id < 0 ? 0 : score / divisor * p->scale;
}

/* On the host: takes the table's ids if there is one, then scores and writes a token's choices. */
void fm_route_finish(const fm_route_problem *p, int64_t token, fm_choices *chosen,
                     fm_softmax_row row);

extern const fm_kernel fm_moe_route_reference, fm_moe_route_gpu;
FM_DECLARE_CPU_KERNELS(fm_moe_route);

FM_END_C

#endif
