/* The definition of mHC before a sublayer, and of its projection. */
#include "layer/mhc.h"
#include "layer/rms_norm.h"

enum { MOST = FM_MHC_MAX_STREAMS };

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

/* Divides each of the `count` lines of a matrix by its sum + epsilon. */
static void balance(double *matrix, int count, int line_step, int step, double epsilon) {
  for (int line = 0; line < count; line++) {
    double *elements = matrix + line * line_step;
    double sum = epsilon;
    for (int i = 0; i < count; i++)
      sum += elements[i * step];
    const double factor = 1 / sum;
    for (int i = 0; i < count; i++)
      elements[i * step] *= factor;
  }
}

static void sinkhorn(const fm_mhc_problem *p, double *comb) {
  const int s = p->count;
  for (int i = 0; i < s; i++) {
    double *row = comb + i * s;
    double row_max = -INFINITY;
    for (int j = 0; j < s; j++)
      row_max = fmax(row_max, row[j]);
    for (int j = 0; j < s; j++)
      row[j] = exp(row[j] - row_max);
  }
  balance(comb, s, s, 1, 0);
  for (int i = 0; i < s * s; i++)
    comb[i] += p->epsilon;
  for (int32_t iteration = 0; iteration < p->iterations; iteration++) {
    if (iteration > 0)
      balance(comb, s, s, 1, p->epsilon);
    balance(comb, s, 1, s, p->epsilon);
  }
}

void fm_mhc_finish_token(const fm_mhc_problem *p, int32_t t, const double *sums) {
  const float squares = (float)sums[p->columns];
  if (p->only_projects) {
    for (int n = 0; n < p->columns; n++)
      *(float *)fm_at(&p->projected, t, n) = (float)sums[n];
    *(float *)fm_at(&p->squares, t, 0) = squares;
    return;
  }
  const int s = p->count;
  const double factor = fm_rms_factor(squares, s * p->dim, p->norm_epsilon);
  double logits[(2 + MOST) * MOST] = {0};
  for (int n = 0; n < p->columns; n++)
    logits[n] = sums[n] * factor * fm_float_or(&p->scale, fm_min(n / s, 2), 0, 0) +
                fm_float_or(&p->base, n, 0, 0);
  for (int i = 0; i < s; i++)
    *fm_gate_at(&p->pre, t, i, 0) = (float)(sigmoid(logits[i]) + p->epsilon);
  if (!p->post.data)
    return;
  double *comb = logits + 2 * s;
  sinkhorn(p, comb);
  for (int i = 0; i < s; i++) {
    *fm_gate_at(&p->post, t, i, 0) = (float)(2 * sigmoid(logits[s + i]));
    for (int j = 0; j < s; j++)
      *fm_gate_at(&p->comb, t, i, j) = (float)comb[i * s + j];
  }
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_mhc_problem *p = problem;
  for (int32_t t = 0; t < p->tokens; t++, fm_checkpoint()) {
    double sums[FM_MHC_MAX_COLUMNS + 1] = {0};
    for (int32_t i = 0; i < p->count; i++)
      for (int32_t d = 0; d < p->dim; d++) {
        const double x = fm_load_wide(fm_at(&p->streams, t, i), p->streams.dtype, d);
        for (int32_t n = 0; n < p->columns; n++)
          sums[n] += x * *(const float *)fm_at(&p->fn, n, i * p->dim + d);
        sums[p->columns] += x * x;
      }
    fm_mhc_finish_token(p, t, sums);
  }
  const fm_mix_problem collapse = fm_mhc_collapse(p);
  return p->only_projects ? FM_OK : fm_mhc_mix_reference.run(&collapse, exec);
}

const fm_kernel fm_mhc_reference = {
    .name = "mhc.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
