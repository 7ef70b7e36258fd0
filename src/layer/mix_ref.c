/* The definition of mHC's mix. */
#include "layer/mhc.h"

static void mix_element(const fm_mix_problem *p, int32_t t, int32_t d) {
  const fm_dtype dtype = p->streams.dtype;
  float sums[FM_MHC_MAX_STREAMS] = {0};
  for (int j = 0; j < p->targets; j++) {
    if (p->x.data)
      sums[j] = *fm_gate_at(&p->post, t, j, 0) * fm_load_wide(fm_at(&p->x, t, 0), dtype, d);
    for (int i = 0; i < p->sources; i++)
      sums[j] = fmaf(*fm_gate_at(&p->comb, t, i, j),
                     fm_load_wide(fm_at(&p->streams, t, i), dtype, d), sums[j]);
  }
  for (int j = 0; j < p->targets; j++)
    fm_store_float(fm_at(&p->out, t, j), dtype, d, sums[j]);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_mix_problem *p = problem;
  for (int32_t t = 0; t < p->tokens; t++, fm_checkpoint())
    for (int32_t d = 0; d < p->dim; d++)
      mix_element(p, t, d);
  return FM_OK;
}

const fm_kernel fm_mhc_mix_reference = {
    .name = "mhc_mix.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
