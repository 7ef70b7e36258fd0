/* The definition of RoPE with a cache insert. */
#include "kv_cache/store.h"
#include "layer/rope_append.h"

static void append_row(const fm_rope_append_problem *p, int32_t t) {
  const fm_rope_problem *q = &p->q;
  float x[FM_ROPE_MAX_DIM] = {0};
  fm_rope_vector(q, t, fm_at(&p->kv, t, 0), p->kv_weight.data ? &p->kv_weight : NULL, x);
  for (int32_t d = 0; d < q->dim; d++)
    x[d] = fm_rounded_to(p->kv.dtype, x[d]) / fm_float_or(&p->scale, 0, 0, 1);
  fm_kv_store_reference(&p->cache, fm_index_at(&p->slots, t, 0), x);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_rope_append_problem *p = problem;
  for (int32_t t = 0; t < p->q.tokens; t++, fm_checkpoint())
    append_row(p, t);
  return fm_rope_reference.run(&p->q, exec);
}

const fm_kernel fm_rope_and_append_reference = {
    .name = "rope_and_append.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
