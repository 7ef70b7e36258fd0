/* The definition of the compressor. */
#include "kv_cache/compress.h"
#include "kv_cache/store.h"

#include <float.h>

static float logit(const fm_compress_problem *p, fm_compress_row row, int32_t j, int32_t d) {
  const char *bias = fm_compress_bias(p, j);
  return (p->has_gate ? fm_load_float(row.gate, p->x.dtype, d) : 0) +
         (bias ? fm_load_float(bias, p->bias.dtype, d) : 0);
}

static double pool(const fm_compress_problem *p, const fm_compress_row *rows, int32_t d) {
  float logits[2 * FM_COMPRESS_MAX_RATIO];
  double max_logit = -FLT_MAX; /* finite, so that a logit of -inf always weighs 0 */
  for (int32_t j = 0; j < p->span; j++) {
    logits[j] = rows[j].x ? logit(p, rows[j], j, d) : -INFINITY;
    max_logit = fmax(max_logit, logits[j]);
  }
  double exp_sum = 0;
  double sum = 0;
  for (int32_t j = 0; j < p->span; j++) {
    const double weight = exp(logits[j] - max_logit);
    exp_sum += weight;
    sum += rows[j].x ? weight * fm_load_float(rows[j].x, p->x.dtype, d) : 0;
  }
  return exp_sum == 0 ? 0 : sum / exp_sum;
}

static void normalize(const fm_compress_problem *p, double *x) {
  double squares = 0;
  for (int32_t d = 0; d < p->dim; d++)
    squares += x[d] * x[d];
  const double rms = p->skips_norm ? 1 : sqrt(squares / p->dim + p->epsilon);
  for (int32_t d = 0; d < p->dim; d++)
    x[d] = x[d] / rms * fm_compress_weight(p, d);
}

static void rotate(const fm_compress_problem *p, int32_t angles, double *x) {
  for (int32_t i = 0; i < p->rope_dim / 2; i++) {
    double *pair = x + p->dim - p->rope_dim + 2 * i;
    const double cosine = fm_float_or(&p->cos, angles, i, 0);
    const double sine = fm_float_or(&p->sin, angles, i, 0);
    const double a = pair[0];
    const double b = pair[1];
    pair[0] = a * cosine - b * sine;
    pair[1] = b * cosine + a * sine;
  }
}

static void write_entry(const fm_compress_problem *p, fm_compress_entry entry) {
  double x[FM_KV_MAX_DIM] = {0};
  const int32_t angles = fm_compress_angles(p, entry);
  if (angles >= 0) {
    fm_compress_row rows[2 * FM_COMPRESS_MAX_RATIO];
    for (int32_t j = 0; j < p->span; j++)
      rows[j] = fm_compress_row_of(p, entry, j);
    for (int32_t d = 0; d < p->dim; d++)
      x[d] = pool(p, rows, d);
    normalize(p, x);
    rotate(p, angles, x);
  }
  float rounded[FM_KV_MAX_DIM] = {0};
  for (int32_t d = 0; d < p->dim; d++)
    rounded[d] = angles < 0 ? NAN : (float)x[d];
  if (p->matrix.data)
    memcpy(fm_at(&p->matrix, entry.slot, 0), rounded, (size_t)p->dim * sizeof(float));
  else
    fm_kv_store_reference(&p->cache, entry.slot, rounded);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_compress_problem *p = problem;
  for (int32_t t = 0; t < p->tokens; t++, fm_checkpoint()) {
    const fm_compress_entry entry = fm_compress_entry_at(p, t);
    if (entry.slot >= 0)
      write_entry(p, entry);
  }
  for (int32_t t = 0; p->state.data && t < p->tokens; t++)
    fm_compress_save(p, t);
  return FM_OK;
}

const fm_kernel fm_compress_reference = {
    .name = "compress.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
