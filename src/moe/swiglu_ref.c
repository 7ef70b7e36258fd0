/* The definition of SwiGLU. */
#include "moe/block_ref.h"
#include "moe/swiglu.h"

static float activation(const fm_swiglu_problem *p, const void *x, int64_t i) {
  const fm_gating *gating = &p->gating;
  double gate = fm_load_float(x, p->x.dtype, p->interleaved ? 2 * i : i);
  double up = fm_load_float(x, p->x.dtype, p->interleaved ? 2 * i + 1 : p->width + i);
  if (gate > gating->limit)
    gate = gating->limit;
  if (fabs(up) > gating->limit)
    up = copysign(gating->limit, up);
  return (float)(gate / (1 + exp(-gating->alpha * gate)) * (up + gating->up_offset));
}

static void activate_row(const fm_swiglu_problem *p, int64_t group, int64_t row) {
  void *out = fm_at(&p->out, group, row);
  for (int64_t first = 0; first < p->width; first += FM_ACTIVATION_BLOCK) {
    const int64_t count = fm_min(p->width - first, FM_ACTIVATION_BLOCK);
    float values[FM_ACTIVATION_BLOCK];
    for (int64_t i = 0; i < count; i++)
      values[i] = activation(p, fm_at(&p->x, group, row), first + i);
    if (p->out.dtype == FM_E4M3)
      *fm_swiglu_scale(p, group, row, first) =
          fm_encode_block(values, count, p->power_of_two, (uint8_t *)out + first);
    else
      for (int64_t i = 0; i < count; i++)
        fm_store_float(out, p->out.dtype, first + i, values[i]);
  }
}

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_swiglu_problem *p = problem;
  for (int64_t group = 0; group < p->groups; group++)
    for (int64_t row = 0, rows = fm_swiglu_rows(p, group); row < rows; row++, fm_checkpoint())
      activate_row(p, group, row);
  return FM_OK;
}

const fm_kernel fm_swiglu_reference = {
    .name = "swiglu.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
