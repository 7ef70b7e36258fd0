/* Sparse attention against the formula in double. */
#include "fixture.h"

#define OUT_TOLERANCE 4e-3
#define LSE_TOLERANCE 1e-4

/* Fills one head's output, and returns its lse. */
static double attend(const fm_sparse_attention_args *args, const double *q, const double *kv,
                     int64_t head, truth out) {
  const int64_t heads = args->q.shape[1], dim = args->q.shape[2], width = args->out.shape[2];
  const int64_t length = args->indices.shape[1];
  double logits[length + 1];
  double largest = -INFINITY;
  for (int64_t j = 0; j < length; j++) {
    const int64_t row = named_row(args, head / heads, j);
    logits[j] = row < 0 ? -INFINITY : (float)args->scale * dot(q + head * dim, kv + row * dim, dim);
    largest = fmax(largest, logits[j]);
  }
  if (largest == -INFINITY)
    return largest;

  double total = 0;
  for (int64_t j = 0; j < length; j++)
    total += exp(logits[j] - largest);
  const double sink = exp(get_or(&args->sink, head % heads, -INFINITY) - largest);
  double squares = 0;
  for (int64_t j = 0; j < length; j++) {
    const int64_t row = named_row(args, head / heads, j);
    const double weight = exp(logits[j] - largest) / (total + sink);
    if (row < 0)
      continue;
#pragma omp simd reduction(+ : squares)
    for (int64_t d = 0; d < width; d++) {
      const double term = weight * kv[row * dim + d];
      out.values[head * width + d] += term;
      squares += term * term;
    }
  }
  out.typical[head] = sqrt(squares / (double)width);
  return largest + log(total);
}

void check_attention(const fm_sparse_attention_args *args, layout arrangement) {
  const scope begun = scope_begin();
  const int64_t all_heads = args->q.shape[0] * args->q.shape[1];
  const double work = 3 * (double)element_count(&args->q) * (double)args->indices.shape[1];
  const double *q = as_doubles(&args->q);
  const double *kv = as_doubles(&args->kv);
  const truth out = truth_for(&args->out);
  double *lse = scope_alloc((size_t)all_heads * sizeof *lse);
#pragma omp parallel for schedule(dynamic, 8) if (work > 1e7)
  for (int64_t head = 0; head < all_heads; head++)
    lse[head] = attend(args, q, kv, head, out);

  describe_case("T=%" PRId64 " S=%" PRId64 " H=%" PRId64 " D=%" PRId64 " V=%" PRId64 " n=%" PRId64
                " scale=%g lengths=%d sink=%d %s",
                args->q.shape[0], args->kv.shape[0], args->q.shape[1], args->q.shape[2],
                args->out.shape[2], args->indices.shape[1], args->scale, is_present(&args->lengths),
                is_present(&args->sink), layout_name(arrangement));
  FOR_EACH_BACKEND(work) {
    if (!run(&sparse_attention_op, args, arrangement))
      continue;
    expect_close_elements("lse", &args->lse, lse, LSE_TOLERANCE);
    expect_close_rows("out", &args->out, out, OUT_TOLERANCE);
  }
  scope_end(begun);
}
