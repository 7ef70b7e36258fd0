/* A task is a run of heads, numbered across queries. A chunk of one head's sums stays in L1 while
 * its parts stream past. Bound by memory bandwidth. */
#include "attention/merge.h"
#include "cpu/convert.h"
#include "cpu/parallel.h"
#include "cpu/totals.h"

enum { STRETCH = 1024, TASK_ELEMENTS = 1 << 16 };

FM_FORCE_INLINE void add_part(fm_vec *sums, fm_dtype dtype, const void *row, int64_t begin,
                              int64_t end, float weight) {
  int64_t d = begin;
  for (; d + FM_LANES <= end; d += FM_LANES, sums++)
    *sums = fm_vec_fma(fm_vec_load_as(dtype, row, d, FM_LANES), fm_vec_splat(weight), *sums);
  if (d < end)
    *sums = fm_vec_fma(fm_vec_load_as(dtype, row, d, end - d), fm_vec_splat(weight), *sums);
}

static void merge_stretch(const fm_merge_problem *p, int64_t t, int64_t h, fm_merge_softmax softmax,
                          int64_t begin, int64_t end) {
  fm_vec sums[STRETCH / FM_LANES];
  double totals[STRETCH];
  memset(sums, 0, fm_ceil_div(end - begin, FM_LANES) * sizeof *sums);
  for (int64_t part = 0; part < p->part_count; part++) {
    const float lse = fm_merge_part_lse(p, part, t, h);
    const void *row = fm_merge_part(p, part, t, h);
    const float weight = fm_merge_weight(softmax, lse);
    const fm_dtype dtype = lse == -INFINITY ? FM_DTYPE_NONE : p->parts.dtype;
    if (dtype == FM_BF16)
      add_part(sums, FM_BF16, row, begin, end, weight);
    else if (dtype == FM_F16)
      add_part(sums, FM_F16, row, begin, end, weight);
    else if (dtype == FM_F32)
      add_part(sums, FM_F32, row, begin, end, weight);
    if (fm_merge_is_long(p)) {
      fm_carry_chain(totals, (float *)sums, end - begin, part, p->part_count);
      fm_checkpoint();
    }
  }
  void *out = fm_at(&p->out, t, h);
  for (int64_t d = begin, i = 0; d < end; d += FM_LANES, i++)
    fm_vec_store_strided(p->out.dtype, out, 1, d, end - d, sums[i]);
}

static int64_t all_heads(const fm_merge_problem *p) { return (int64_t)p->queries * p->heads; }

static int64_t heads_per_task(const fm_merge_problem *p) {
  return fm_ceil_div(TASK_ELEMENTS, (p->part_count + 1) * fm_round_up(p->value_dim, FM_LANES));
}

static void merge_task(const void *problem, int64_t task, int64_t worker) {
  (void)worker;
  const fm_merge_problem *p = problem;
  const int64_t first = task * heads_per_task(p);
  const int64_t end = fm_min(first + heads_per_task(p), all_heads(p));
  for (int64_t head = first; head < end; head++) {
    const int64_t t = fm_quotient(head, p->heads);
    const int64_t h = head - t * p->heads;
    const fm_merge_softmax softmax = fm_merge_softmax_of(p, t, h, fm_merge_is_long(p));
    fm_merge_store_lse(p, t, h, softmax);
    for (int64_t d = 0; d < p->value_dim; d += STRETCH)
      merge_stretch(p, t, h, softmax, d, fm_min(d + STRETCH, p->value_dim));
  }
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_merge_problem *p = problem;
  fm_parallel_for(exec, fm_ceil_div(all_heads(p), heads_per_task(p)), merge_task, p);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_merge_attention) = {
    .name = FM_ISA_KERNEL_NAME("merge_attention"), .backend = FM_ISA_BACKEND, .run = run};
