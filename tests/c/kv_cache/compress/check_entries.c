/* The formula of fulmen/compress.h, with no code of the library's. */
#include "fixture.h"

static int64_t position_of(const fm_compress_args *args, int64_t t) {
  const int64_t position = (int64_t)get_or(&args->positions, t, (double)t);
  return position >= 1 << 30 || get_or(&args->sequences, t, 0) < 0 ? -1 : position;
}

/* How many rows, up to that of token t, its sequence has in the call. */
static int64_t rows_through(const fm_compress_args *args, int64_t t) {
  int64_t first = t;
  while (first > 0 && position_of(args, first - 1) >= 0 &&
         get_or(&args->sequences, first - 1, 0) == get_or(&args->sequences, t, 0))
    first--;
  return t + 1 - first;
}

/* Over the `count` rows that end with row t, which closes a window. */
static double pooled(const fm_compress_args *args, int64_t t, int64_t count, int64_t d) {
  const int64_t ratio = max(args->ratio, args->bias.shape[0]), columns = args->x.shape[1];
  double largest = -INFINITY, total = 0, sum = 0;
  for (int pass = 0; pass < 2; pass++)
    for (int64_t back = 0; back < count; back++) {
      const int64_t column = d + (args->overlap && back < ratio ? columns / 2 : 0);
      const int64_t at = (t - back) * columns + column;
      const float logit =
          (float)get_or(&args->gate, at, 0) +
          (float)get_or(&args->bias, (ratio - 1 - back % ratio) * columns + column, 0);
      largest = fmax(largest, logit);
      const double weight = pass == 0 || logit == -INFINITY ? 0 : exp(logit - largest);
      total += weight;
      sum += weight * get(&args->x, at);
    }
  return total == 0 ? 0 : sum / total;
}

static void work_out_entry(const fm_compress_args *args, int64_t t, double *entry) {
  const int64_t ratio = max(args->ratio, args->bias.shape[0]), dim = args->out.shape[1],
                pairs = args->cos.shape[1];
  const int64_t count = min(rows_through(args, t), args->overlap ? 2 * ratio : ratio);
  const int64_t first = position_of(args, t) / ratio * ratio;
  const bool outside = pairs && first >= args->cos.shape[0];
  for (int64_t d = 0; d < dim; d++)
    entry[d] = outside ? NAN : pooled(args, t, count, d);
  const double epsilon = args->epsilon == 0 ? 1e-6 : args->epsilon;
  const double rms = args->skip_norm ? 1 : sqrt(dot(entry, entry, dim) / (double)dim + epsilon);
  for (int64_t d = 0; d < dim; d++)
    entry[d] *= get_or(&args->norm_weight, d, 1) / rms;
  for (int64_t i = 0; i < pairs && !outside; i++) {
    double *pair = entry + dim - 2 * (pairs - i);
    const double a = pair[0], b = pair[1];
    pair[0] = a * get(&args->cos, first * pairs + i) - b * get(&args->sin, first * pairs + i);
    pair[1] = b * get(&args->cos, first * pairs + i) + a * get(&args->sin, first * pairs + i);
  }
}

void check_entries(const fm_compress_args *args, layout arrangement) {
  const scope begun = scope_begin();
  const int64_t ratio = max(args->ratio, args->bias.shape[0]), dim = args->out.shape[1];
  const truth expected = truth_for(&args->out);
  for (int64_t i = 0; i < element_count(&args->out); i++)
    expected.values[i] = poisoned_f32();
  for (int64_t t = 0; t < args->x.shape[0]; t++) {
    const int64_t position = position_of(args, t), entry = position / ratio;
    const int64_t slot = (int64_t)get_or(&args->slots, t, (double)entry);
    if (position >= 0 && (position + 1) % ratio == 0 && slot >= 0 && slot < args->out.shape[0]) {
      work_out_entry(args, t, expected.values + slot * dim);
      expected.typical[slot] = 1;
    }
  }
  FOR_EACH_BACKEND(element_count(&args->x) * 10) {
    describe_variant("%s", layout_name(arrangement));
    if (run(&compress_op, args, arrangement))
      expect_close_rows("out", &args->out, expected, 1e-5);
  }
  scope_end(begun);
}
