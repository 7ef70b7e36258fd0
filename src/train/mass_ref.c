/* The definition of the attention mass. */
#include "train/mass.h"

static double probability(const fm_mass_problem *p, int32_t t, int32_t head, int32_t s) {
  const uint16_t *q = fm_at(&p->q, t, head);
  const uint16_t *k = fm_at(&p->k, s, head / (p->heads / p->groups));
  const double lse = *(const float *)fm_at(&p->lse, t, head);
  double dot = 0;
  for (int32_t e = 0; e < p->dim; e++)
    dot += (double)fm_bf16_to_float(q[e]) * fm_bf16_to_float(k[e]);
  return lse == -INFINITY ? 0 : exp(p->scale * dot - lse);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_mass_problem *p = problem;
  for (int32_t t = 0; t < p->queries; t++) {
    const fm_range range = fm_mass_range(p, t);
    float *mass = fm_at(&p->mass, t, 0);
    for (int32_t column = 0; column < p->columns; column++) {
      const int32_t s = fm_mass_key(p, t, range, column);
      double sum = 0;
      for (int32_t head = 0; s >= 0 && head < p->heads; head++)
        sum += probability(p, t, head, s);
      mass[column] = (float)sum;
    }
  }
  return FM_OK;
}

const fm_kernel fm_attention_mass_reference = {
    .name = "attention_mass.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
