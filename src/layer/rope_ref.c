/* The definition of RoPE. */
#include "layer/rope.h"

void fm_rope_vector(const fm_rope_problem *p, int32_t t, const void *given, const fm_view *weight,
                    float *x) {
  const int32_t position = fm_rope_position(&p->positions, t);
  const bool lacks = fm_rope_lacks(p, position);
  for (int32_t d = 0; d < p->dim; d++)
    x[d] = lacks ? fm_rope_filler(position) : fm_load_wide(given, p->x.dtype, d);
  if (!lacks && weight) {
    double squares = 0;
    for (int32_t d = 0; d < p->dim; d++)
      squares += (double)x[d] * x[d];
    for (int32_t d = 0; d < p->dim; d++)
      x[d] =
          x[d] * fm_rms_factor((float)squares, p->dim, p->epsilon) * fm_float_or(weight, d, 0, 1);
  }
  if (!lacks)
    fm_rope_rotate(&p->cos, &p->sin, position, p->rope_dim, p->interleaved, p->sign,
                   x + p->rope_start);
}

static void rotate_vector(const fm_rope_problem *p, int32_t t, int32_t h) {
  const fm_view no_weight = {0};
  float x[FM_ROPE_MAX_DIM];
  fm_rope_vector(p, t, fm_at(&p->x, t, h), p->normalizes ? &no_weight : NULL, x);
  fm_store_output(&p->out, p->x.dtype, (fm_vector_index){{t, h, 0}}, 0, p->dim, x);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_rope_problem *p = problem;
  for (int32_t t = 0; t < p->tokens; t++, fm_checkpoint())
    for (int32_t h = 0; h < p->heads; h++)
      rotate_vector(p, t, h);
  return FM_OK;
}

const fm_kernel fm_rope_reference = {
    .name = "rope.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
