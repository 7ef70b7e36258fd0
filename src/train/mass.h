/* What the kernels of the attention mass share, and what the indexer's loss needs to call them. */
#ifndef FM_TRAIN_MASS_H
#define FM_TRAIN_MASS_H

#include "indexer/indexer.h"

FM_BEGIN_C

enum { FM_MASS_MAX_DIM = 1024 };

/* A kernel needs at least one query and one column. S and A may be 0. No kernel objects to a
 * problem, and none needs more workspace for fewer queries. */
typedef struct fm_mass_problem {
  fm_view q, k, lse, starts, ends, indices, mass;
  int32_t queries, keys, heads, groups, dim; /* T, S, A, G, E */
  int32_t columns;                           /* of the mass: n if `listed`, or else S */
  float scale;
  bool listed;
} fm_mass_problem;

typedef struct fm_mass_inputs {
  const char *q_name, *k_name, *lse_name, *scale_name;
  const fm_tensor *q, *k, *lse;
  double scale;
} fm_mass_inputs;

/* Fills in q, k, lse, the scale and all sizes but `columns`. */
fm_status fm_check_mass_inputs(fm_checker *checker, const fm_mass_inputs *in, fm_dim *t, fm_dim *s,
                               fm_mass_problem *p);

FM_INLINE fm_range fm_mass_range(const fm_mass_problem *p, int64_t t) {
  const int64_t start = fm_length_or(&p->starts, t, p->keys, 0);
  const fm_range range = {(int32_t)start,
                          (int32_t)fm_max(start, fm_length_or(&p->ends, t, p->keys, p->keys))};
  return range;
}

/* The key in one of query t's columns, or -1 if that is skipped or past the last. */
FM_INLINE int32_t fm_mass_key(const fm_mass_problem *p, int64_t t, fm_range range, int32_t column) {
  if (column >= p->columns)
    return -1;
  const int32_t s = p->listed ? *(const int32_t *)fm_at(&p->indices, t, column) : column;
  return range.start <= s && s < range.end ? s : -1;
}

extern const fm_kernel fm_attention_mass_reference, fm_attention_mass_gpu, fm_attention_mass_sm90;
FM_DECLARE_CPU_KERNELS(fm_attention_mass);
extern const fm_kernel *const fm_attention_mass_kernels[]; /* as in fm_operation */

FM_END_C

#endif
