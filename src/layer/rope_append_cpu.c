/* The queries go to fm_rope's kernel. For the rows of kv, a task is a run of tokens, and each row
 * is widened into L1 and encoded from there. Bound by memory bandwidth, on the queries. */
#include "kv_cache/store_cpu.h"
#include "layer/rope_append.h"
#include "layer/rope_cpu.h"

enum { TASK_TOKENS = 64 };

FM_FORCE_INLINE void make_row(fm_dtype dtype, const fm_rope_append_problem *p, const void *kv,
                              int32_t position, const float *weights, float *row) {
  const fm_rope_problem *q = &p->q;
  const float factor = p->kv_weight.data
                           ? fm_rms_factor(fm_sum_of_squares(dtype, kv, q->dim), q->dim, q->epsilon)
                           : 1;
  FM_FOR_EACH_REGISTER(q->dim,
                       fm_vec_store(row + i, fm_vec_load_as(dtype, kv, i, count) * factor *
                                                 fm_vec_load_as(FM_F32, weights, i, count)));
  fm_angles by;
  fm_lay_out_angles(&q->cos, &q->sin, position, q->rope_dim, true, 1, by.cos, by.sin);
  fm_rotate(FM_F32, q, &by, row + q->rope_start, row + q->rope_start);
  fm_piece rounded;
  FM_FOR_EACH_REGISTER(q->dim, {
    fm_vec_store_strided(dtype, &rounded, 1, i, count, fm_vec_load(row + i));
    fm_vec_store(row + i, fm_vec_load_as(dtype, &rounded, i, count));
  });
}

static void append_rows(const void *problem, int64_t task, int64_t worker) {
  (void)worker;
  const fm_rope_append_problem *p = problem;
  const fm_rope_problem *q = &p->q;
  const float scale = fm_float_or(&p->scale, 0, 0, 1);
  float weights[FM_ROPE_MAX_DIM];
  float row[FM_ROPE_MAX_DIM];
  for (int32_t d = 0; d < q->dim; d++)
    weights[d] = fm_float_or(&p->kv_weight, d, 0, 1);
  for (int64_t t = task * TASK_TOKENS; t < fm_min((task + 1) * TASK_TOKENS, q->tokens); t++) {
    const int32_t position = fm_rope_position(&q->positions, (int32_t)t);
    if (fm_rope_lacks(q, position))
      for (int32_t d = 0; d < q->dim; d += FM_LANES)
        fm_vec_store(row + d, fm_vec_splat(fm_rope_filler(position)));
    else
      FM_WITH_DTYPE(p->kv.dtype, make_row, p, fm_at(&p->kv, t, 0), position, weights, row);
    for (int32_t d = 0; p->scale.data && d < q->dim; d += FM_LANES)
      fm_vec_store(row + d, fm_vec_load(row + d) / scale);
    fm_kv_store(&p->cache, fm_index_at(&p->slots, t, 0), row);
  }
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_rope_append_problem *p = problem;
  fm_parallel_for(exec, fm_ceil_div(p->q.tokens, TASK_TOKENS), append_rows, p);
  return FM_ISA_SYMBOL(fm_rope).run(&p->q, exec);
}

const fm_kernel FM_ISA_SYMBOL(fm_rope_and_append) = {
    .name = FM_ISA_KERNEL_NAME("rope_and_append"), .backend = FM_ISA_BACKEND, .run = run};
