/* Dense attention in double, from the words of its header. */
#include "fixture.h"

#define MOST_ORACLE_WORK 1e8 /* multiply-adds, past which rows are sampled */

int64_t dense_sequence_count(const dense_args *args) {
  const fm_tensor *offsets[] = {&args->q_offsets, &args->page_indptr, &args->kv_offsets};
  for (int i = 0; i < COUNT(offsets); i++)
    if (is_present(offsets[i]))
      return offsets[i]->shape[0] - 1;
  return is_present(&args->kv_lengths) ? args->kv_lengths.shape[0] : 1;
}

static int64_t clamped(const fm_tensor *vector, int64_t i, int64_t most) {
  return clamp((int64_t)get_or(vector, i, (double)most), 0, most);
}

/* The keys whose pages are in `numbers` from entry `first` on; without it, the entries are pages.
 * The first key is number `skipped` of its page. */
static void find_slots(const dense_args *args, const fm_tensor *numbers, int64_t first,
                       int64_t skipped, dense_sequence *sequence) {
  const int64_t page_size = dense_page_size(args);
  sequence->slots = scope_alloc((size_t)sequence->keys * sizeof(int64_t));
  for (int64_t s = 0; s < sequence->keys; s++) {
    const int64_t entry = first + (skipped + s) / page_size;
    const int64_t page = (int64_t)get_or(numbers, entry, (double)entry);
    const bool masked = page < 0 || page >= args->k.shape[0];
    sequence->slots[s] = masked ? -1 : page * page_size + (skipped + s) % page_size;
  }
}

dense_sequence dense_sequence_of(const dense_args *args, int64_t b) {
  const int64_t rows = args->q.shape[0], count = dense_sequence_count(args);
  const int64_t pages = args->k.shape[0], page_size = dense_page_size(args);
  dense_sequence sequence = {.first_query = rows / count * b, .queries = rows / count};
  if (is_present(&args->q_offsets)) {
    sequence.first_query = 0;
    for (int64_t before = 0; before <= b; before++)
      sequence.first_query = max(sequence.first_query, clamped(&args->q_offsets, before, rows));
    sequence.queries = max(clamped(&args->q_offsets, b + 1, rows) - sequence.first_query, 0);
  }
  if (is_present(&args->page_indptr)) {
    const int64_t first = clamped(&args->page_indptr, b, args->page_indices.shape[0]);
    const int64_t last = clamped(&args->page_indptr, b + 1, args->page_indices.shape[0]) - 1;
    if (last >= first)
      sequence.keys = (last - first) * page_size + clamped(&args->last_page_lengths, b, page_size);
    find_slots(args, &args->page_indices, first, 0, &sequence);
  } else if (is_present(&args->kv_offsets)) {
    const int64_t first = clamped(&args->kv_offsets, b, pages * page_size);
    sequence.keys = max(clamped(&args->kv_offsets, b + 1, pages * page_size) - first, 0);
    find_slots(args, &args->block_table, 0, first, &sequence);
  } else {
    const fm_tensor *table = &args->block_table;
    const int64_t width = is_present(table) ? table->shape[1] : pages / count;
    sequence.keys = clamped(&args->kv_lengths, b, width * page_size);
    find_slots(args, table, b * width, 0, &sequence);
  }
  return sequence;
}

typedef struct operands {
  const dense_args *args;
  const double *q, *k, *v;
  const dense_sequence **sequence_of_row; /* NULL for a row in none */
} operands;

static bool sees(const dense_args *args, const dense_sequence *sequence, int64_t t, int64_t s) {
  const int64_t position = sequence->keys - sequence->queries + (t - sequence->first_query);
  return sequence->slots[s] >= 0 && !(args->causal && s > position) &&
         !(args->window && position - s >= args->window) &&
         !(args->window_after && s - position > args->window_after);
}

static double page_scale(const dense_args *args, int64_t slot, int64_t kv_head, int which) {
  const int64_t page = slot / dense_page_size(args);
  return get_or(&args->kv_scales, (page * args->kv_scales.shape[1] + kv_head) * 2 + which, 1);
}

/* Row h of query t, in one pass with a running maximum. */
static void attend(const operands *in, int64_t t, int64_t h, const dense_truth *expected) {
  const dense_args *args = in->args;
  const dense_sequence *sequence = in->sequence_of_row[t];
  const int64_t heads = args->q.shape[1], dim = args->q.shape[2], width = args->out.shape[2];
  const int64_t kv_heads = args->k.shape[args->k.ndim - 2], kv_head = h * kv_heads / heads;
  const int64_t row = t * heads + h;
  const double scale =
      (args->scale != 0 ? args->scale : 1 / sqrt((double)dim)) * get_or(&args->q_scale, 0, 1);
  double *sum = expected->out.values + row * width;
  double largest = -INFINITY, total = 0, squares = 0;
  for (int64_t s = 0; sequence && s < sequence->keys; s++) {
    if (!sees(args, sequence, t, s))
      continue;
    const int64_t slot = sequence->slots[s], key = slot * kv_heads + kv_head;
    double logit =
        dot(in->q + row * dim, in->k + key * dim, dim) * scale * page_scale(args, slot, kv_head, 0);
    if (args->soft_cap != 0)
      logit = args->soft_cap * tanh(logit / args->soft_cap);
    if (logit > largest) {
      const double kept = exp(largest - logit);
      for (int64_t d = 0; d < width; d++)
        sum[d] *= kept;
      total *= kept;
      squares *= kept * kept;
      largest = logit;
    }
    const double weight = exp(logit - largest);
    const double scaled = weight * page_scale(args, slot, kv_head, 1);
    const double *value = in->v + key * width;
    total += weight;
    squares += scaled * scaled * dot(value, value, width);
#pragma omp simd
    for (int64_t d = 0; d < width; d++)
      sum[d] += scaled * value[d];
  }
  expected->lse[row] = largest + log(total);
  if (total == 0)
    return;
  const double factor = 1 / (total + exp(get_or(&args->sink, h, -INFINITY) - largest));
  for (int64_t d = 0; d < width; d++)
    sum[d] *= factor;
  const double finest = args->out.dtype == FM_F16 ? 0x1p-13 : 0; /* allows for its subnormals */
  expected->out.typical[row] = fmax(factor * sqrt(squares / (double)width), finest);
}

dense_truth dense_oracle(const dense_args *args) {
  const int64_t rows = args->q.shape[0], heads = args->q.shape[1];
  dense_truth expected = {truth_for(&args->out),
                          scope_alloc((size_t)(rows * heads) * sizeof(double)), 0};
  const scope begun = scope_begin();
  const operands in = {args, as_doubles(&args->q), as_doubles(&args->k), as_doubles(&args->v),
                       (const dense_sequence **)scope_alloc((size_t)rows * sizeof(void *))};
  for (int64_t b = 0; b < dense_sequence_count(args); b++) {
    dense_sequence *sequence = scope_alloc(sizeof *sequence);
    *sequence = dense_sequence_of(args, b);
    for (int64_t i = 0; i < sequence->queries; i++)
      in.sequence_of_row[sequence->first_query + i] = sequence;
    expected.work += 2 * (double)(sequence->queries * sequence->keys * heads * args->q.shape[2]);
  }
  /* At random, so that the sample meets every place in any tile. */
  const uint64_t one_in = (uint64_t)(expected.work / MOST_ORACLE_WORK) + 1, seed = random_bits();
#pragma omp parallel for schedule(dynamic, 4) if (expected.work > 2e7)
  for (int64_t row = 0; row < rows * heads; row++) {
    const int64_t t = row / heads;
    const dense_sequence *sequence = in.sequence_of_row[t];
    const bool cheap = !sequence || sequence->keys < 16;
    if (cheap || row == 0 || row == rows * heads - 1 || random_bits_at(seed, row) % one_in == 0)
      attend(&in, t, row % heads, &expected);
    else
      expected.out.typical[row] = NOT_SAMPLED;
  }
  scope_end(begun);
  return expected;
}
