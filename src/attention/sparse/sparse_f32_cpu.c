/* A task is a few heads of one query, whose q and accumulators stay in L1 while the listed rows
 * stream past, once each. Bound by loads and stores of L1. */
#include "attention/sparse/sparse_f32.h"
#include "cpu/convert.h"
#include "cpu/parallel.h"
#include "cpu/totals.h"

enum { HEADS = 4, MOST_VECTORS = FM_KV_MAX_DIM / FM_LANES };

typedef struct head_group {
  fm_vec q[HEADS][MOST_VECTORS], acc[HEADS][MOST_VECTORS];
  float totals[HEADS][FM_KV_MAX_DIM];
  fm_running_softmax softmax[HEADS], carried[HEADS];
} head_group;

/* The rest of the last vector is zeros. */
FM_FORCE_INLINE void load_row(fm_vec *to, const float *row, int64_t dim) {
  to[(dim - 1) / FM_LANES] = fm_vec_splat(0);
  memcpy(to, row, dim * sizeof *row);
}

static void admit_row(const fm_sparse_problem *p, head_group *group, const float *elements) {
  fm_vec row[MOST_VECTORS];
  load_row(row, elements, p->dim);
  fm_vec scores[HEADS] = {0};
  for (int64_t i = 0; i * FM_LANES < p->dim; i++) {
    FM_UNROLL
    for (int h = 0; h < HEADS; h++)
      scores[h] = fm_vec_fma(group->q[h][i], row[i], scores[h]);
  }
  const int64_t vectors = fm_ceil_div(p->value_dim, FM_LANES);
  for (int h = 0; h < HEADS; h++) {
    float carry;
    const float prob =
        fm_softmax_admit(&group->softmax[h], fm_vec_reduce_sum(scores[h]) * p->scale, &carry);
    for (int64_t i = 0; i < vectors; i++)
      group->acc[h][i] = fm_vec_fma(row[i], fm_vec_splat(prob), group->acc[h][i] * carry);
  }
}

static void carry_acc(const fm_sparse_problem *p, head_group *group) {
  for (int h = 0; h < HEADS; h++) {
    const float factor = fm_softmax_carry(&group->carried[h], &group->softmax[h]);
    for (int64_t d = 0; d < p->value_dim; d++)
      group->totals[h][d] *= factor;
    fm_carry_each(group->totals[h], (float *)group->acc[h], p->value_dim);
  }
  fm_checkpoint();
}

static void attend(const void *problem, int64_t task, int64_t worker) {
  (void)worker;
  const fm_sparse_problem *p = problem;
  const int64_t groups = fm_ceil_div(p->heads, HEADS);
  const int64_t t = task / groups;
  const int64_t first = task % groups * HEADS;
  head_group group = {0};
  for (int h = 0; h < HEADS; h++) {
    load_row(group.q[h], fm_at(&p->q, t, fm_min(first + h, p->heads - 1)), p->dim);
    group.softmax[h] = group.carried[h] = fm_softmax_of_nothing();
  }
  for (const fm_sparse_list *list = p->lists; list < p->lists + FM_SPARSE_LISTS; list++)
    for (int32_t j = 0, length = fm_sparse_length(list, t); j < length; j++) {
      const int32_t slot = fm_sparse_slot(list, t, j, length);
      if (slot >= 0)
        admit_row(p, &group, fm_sparse_f32_row(list, slot));
      if (j && j % FM_SPARSE_F32_CHAIN == 0)
        carry_acc(p, &group);
    }
  carry_acc(p, &group);
  for (int h = 0; h < HEADS && first + h < p->heads; h++) {
    const float factor = fm_softmax_factor(p, first + h, group.carried[h]);
    float *out = fm_at(&p->out, t, first + h);
    for (int64_t d = 0; d < p->value_dim; d++)
      out[d] = group.totals[h][d] * factor;
    fm_softmax_report(p, t, first + h, group.carried[h]);
  }
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_sparse_problem *p = problem;
  fm_parallel_for(exec, p->queries * fm_ceil_div(p->heads, HEADS), attend, p);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_sparse_attention_f32) = {
    .name = FM_ISA_KERNEL_NAME("sparse_attention_f32"), .backend = FM_ISA_BACKEND, .run = run};
