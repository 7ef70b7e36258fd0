#include "check.h"

#include "machine.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

static const fm_context reference = {.struct_size = sizeof reference,
                                     .backend = FM_BACKEND_REFERENCE};

static bool report(const char *label, const char *measure, double first, double last,
                   double limit) {
  const bool right = first <= limit && last <= limit;
  printf("  %-12s %-32s %9.2g    limit %-6g %s\n", label, measure,
         isnan(first) || first > last ? first : last, limit, right ? "ok" : "MISMATCH");
  return right;
}

static bool differ(fm_tensor a, fm_tensor b) {
  return memcmp(a.data, b.data, tensor_bytes(a)) != 0;
}

static double quantization_error(const fm_quantize_args *args, int64_t row) {
  fm_quantize_args again = *args;
  again.x = row_to_host(args->x, row);
  again.out = row_to_host(args->out, row);
  again.scales = row_to_host(args->scales, row);
  require(fm_quantize(&again, &reference));
  return differ(again.out, row_to_host(args->out, row)) ||
         differ(again.scales, row_to_host(args->scales, row));
}

bool check_quantization(const char *label, const fm_quantize_args *args) {
  return report(label, "any bit differs", quantization_error(args, 0),
                quantization_error(args, args->x.shape[0] - 1), 0);
}

#define SELECTION "relative score given up"
#define SELECTION_LIMIT 2e-3

/* Near-ties may fall either way, so this asks by how much the best key left out beats the worst
 * key chosen, relative to the root mean square of the scores. The row `indices` lists keys in
 * ascending order: by their `slots`, or if that is NULL by their positions. */
static double score_given_up(const float *scores, int32_t end, fm_tensor indices,
                             const int32_t *slots) {
  const int32_t *chosen = indices.data;
  const int64_t topk = indices.shape[1];
  double worst_chosen = INFINITY, best_left_out = -INFINITY, squares = 0;
  int64_t found = 0;
  for (int32_t s = 0; s < end; s++) {
    squares += (double)scores[s] * scores[s];
    if (found < topk && chosen[found] == (slots ? slots[s] : s)) {
      found++;
      worst_chosen = fmin(worst_chosen, scores[s]);
    } else {
      best_left_out = fmax(best_left_out, scores[s]);
    }
  }
  return found < topk ? INFINITY : fmax(best_left_out - worst_chosen, 0) / sqrt(squares / end);
}

static double selection_error(const fm_indexer_topk_args *args, int64_t row) {
  const fm_indexer_scores_args again = {
      .struct_size = sizeof again,
      .q = row_to_host(args->q, row),
      .q_scale = row_to_host(args->q_scale, row),
      .k = to_host(args->k),
      .k_scale = to_host(args->k_scale),
      .weights = row_to_host(args->weights, row),
      .ends = row_to_host(args->ends, row),
      .scores = host_tensor(FM_F32, 2, (int64_t[]){1, args->k.shape[0]}),
  };
  require(fm_indexer_scores(&again, &reference));
  return score_given_up(again.scores.data, *(const int32_t *)again.ends.data,
                        row_to_host(args->indices, row), NULL);
}

bool check_selection(const char *label, const fm_indexer_topk_args *args) {
  return report(label, SELECTION, selection_error(args, 0),
                selection_error(args, args->q.shape[0] - 1), SELECTION_LIMIT);
}

static double bf16_at(fm_tensor tensor, int64_t index) {
  const uint32_t bits = (uint32_t)((const uint16_t *)tensor.data)[index] << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/* The relative L2 error of the worst head. */
static double attention_error(const fm_sparse_attention_args *args, int64_t row) {
  const fm_tensor got = row_to_host(args->out, row);
  fm_sparse_attention_args again = *args;
  again.q = row_to_host(args->q, row);
  again.kv = to_host(args->kv);
  again.indices = row_to_host(args->indices, row);
  again.out = host_tensor(FM_BF16, got.ndim, got.shape);
  require(fm_sparse_attention(&again, &reference));

  const int64_t width = got.shape[2];
  double worst = 0;
  for (int64_t head = 0; head < got.shape[1]; head++) {
    double error = 0, norm = 0;
    for (int64_t i = head * width; i < (head + 1) * width; i++) {
      error += pow(bf16_at(got, i) - bf16_at(again.out, i), 2);
      norm += pow(bf16_at(again.out, i), 2);
    }
    worst = isnan(error) ? INFINITY : fmax(worst, sqrt(error / norm));
  }
  return worst;
}

/* The limit allows for the reference's own rounding to bf16. */
bool check_attention(const char *label, const fm_sparse_attention_args *args) {
  return report(label, "relative error, worst head", attention_error(args, 0),
                attention_error(args, args->q.shape[0] - 1), 4.5e-3);
}

static double paged_selection_error(const fm_sparse_step_args *args, int64_t row) {
  const int64_t keys[] = {1, args->block_table.shape[1] * args->kv.shape[1]};
  const fm_recent_slots_args seen = {.struct_size = sizeof seen,
                                     .positions = row_to_host(args->positions, row),
                                     .block_table = row_to_host(args->block_table, row),
                                     .indices = host_tensor(FM_I32, 2, keys),
                                     .lengths = host_tensor(FM_I32, 1, keys),
                                     .page_size = args->kv.shape[1]};
  require(fm_recent_slots(&seen, &reference));
  const fm_paged_indexer_scores_args again = {.struct_size = sizeof again,
                                              .q = row_to_host(args->index_q, row),
                                              .q_scale = row_to_host(args->index_q_scale, row),
                                              .cache = to_host(args->index_cache),
                                              .weights = row_to_host(args->index_weights, row),
                                              .block_table = seen.block_table,
                                              .lengths = seen.lengths,
                                              .scores = host_tensor(FM_F32, 2, keys)};
  require(fm_paged_indexer_scores(&again, &reference));
  return score_given_up(again.scores.data, *(const int32_t *)seen.lengths.data,
                        row_to_host(args->indices, row), seen.indices.data);
}

bool check_step(const fm_sparse_step_args *args) {
  const fm_sparse_attention_args attention = {.struct_size = sizeof attention,
                                              .q = args->q,
                                              .kv = args->kv,
                                              .indices = args->indices,
                                              .out = args->out,
                                              .scale = args->scale};
  const bool selected = report("select", SELECTION, paged_selection_error(args, 0),
                               paged_selection_error(args, args->q.shape[0] - 1), SELECTION_LIMIT);
  return check_attention("attend", &attention) && selected;
}
