/* A stable sort is a strict order, so no sort is needed to compare with one: distinct indices are
 * its first n if exactly n - 1 elements of the row precede the last of them. */
#include "fixture.h"

#include "harness/minifloat.h"

#include <string.h>

#define LOGPROB_TOLERANCE 1e-5

enum { WORTH_THREADS = 50000, REFERENCE_WORK_PER_ELEMENT = 100 };

/* A row of the input, and the direction to sort it in. */
typedef struct sequence {
  const void *data;
  const float *decoded; /* the value of each 16-bit code; NULL for f32 */
  int64_t length;
  bool smallest;
} sequence;

static const float *decoding_of(fm_dtype dtype) {
  static float tables[2][1 << 16];
  if (dtype == FM_F32)
    return NULL;
  float *table = tables[dtype == FM_F16];
  if (table[1 << 14] == 0)
    for (uint32_t code = 0; code < 1 << 16; code++)
      table[code] = (float)minifloat_decode(dtype, code);
  return table;
}

static sequence *sequences_of(const matrix *in, bool smallest) {
  sequence *rows = scope_alloc((size_t)in->x.shape[0] * sizeof *rows);
  const size_t row_bytes = (size_t)in->x.shape[1] * fm_dtype_size(in->x.dtype);
  for (int64_t r = 0; r < in->x.shape[0]; r++)
    rows[r] = (sequence){(char *)in->x.data + r * row_bytes, decoding_of(in->x.dtype),
                         length_of(in, r), smallest};
  return rows;
}

static inline float value_at(const sequence *row, int64_t i) {
  return row->decoded ? row->decoded[((const uint16_t *)row->data)[i]]
                      : ((const float *)row->data)[i];
}

static inline bool precedes(const sequence *row, int64_t i, int64_t j) {
  const float a = value_at(row, i);
  const float b = value_at(row, j);
  if (isnan(a) || isnan(b))
    return !isnan(a) || (isnan(b) && i < j);
  return a == b ? i < j : (a < b) == row->smallest;
}

/* What is wrong with a row's indices and in which slot, or NULL. */
static const char *flaw_of(const sequence *row, const int32_t *indices, request asked,
                           int64_t *slot) {
  const int64_t count = min(asked.k, row->length);
  int64_t last = 0;
  for (int64_t i = 0; i < asked.k; i++) {
    const int32_t index = indices[i];
    *slot = i;
    if (i >= count ? index != -1 : index < 0 || index >= row->length)
      return i >= count ? "is not padding" : "is out of range";
    if (i == 0 || i >= count)
      continue;
    if (asked.sorted ? !precedes(row, indices[i - 1], index) : indices[i - 1] >= index)
      return "is out of order";
    if (asked.sorted || precedes(row, indices[last], index))
      last = i;
  }
  int64_t ahead = 0;
  for (int64_t i = 0; count && i < row->length; i++)
    ahead += precedes(row, i, indices[last]);
  *slot = last;
  return count && ahead != count - 1 ? "was chosen over a better element" : NULL;
}

static bool expect_stable_order(const matrix *in, const fm_tensor *indices, request asked) {
  const sequence *rows = sequences_of(in, asked.smallest);
  const int32_t *got = indices->data;
  int64_t wrong = 0;
  int64_t first = INT64_MAX;
#pragma omp parallel for reduction(+ : wrong) \
    reduction(min : first) if (element_count(&in->x) > WORTH_THREADS)
  for (int64_t r = 0; r < in->x.shape[0]; r++)
    if (flaw_of(&rows[r], got + r * asked.k, asked, &(int64_t){0})) {
      wrong++;
      first = min(first, r);
    }
  if (!wrong)
    return true;
  int64_t slot = 0;
  got += first * asked.k;
  const char *flaw = flaw_of(&rows[first], got, asked, &slot);
  return fail("%" PRId64 " rows are wrong; indices[%" PRId64 "][%" PRId64
              "] = %d, after %d, %s in a row of %" PRId64,
              wrong, first, slot, got[slot], slot ? got[slot - 1] : -1, flaw, rows[first].length);
}

static void expect_values(const matrix *in, const fm_topk_args *got) {
  const fm_tensor expected = tensor_copy(&got->values);
  const fm_tensor padding = TENSOR(in->x.dtype, 1);
  set(&padding, 0, got->smallest ? INFINITY : -INFINITY);
  const size_t size = fm_dtype_size(in->x.dtype);
  const int64_t count = element_count(&expected);
#pragma omp parallel for if (count > WORTH_THREADS)
  for (int64_t i = 0; i < count; i++) {
    const int32_t index = ((const int32_t *)got->indices.data)[i];
    const int64_t at = i / expected.shape[1] * in->x.shape[1] + index;
    memcpy((char *)expected.data + i * size,
           index < 0 ? padding.data : (char *)in->x.data + at * size, size);
  }
  expect_same_bits("values", &got->values, &expected);
}

/* Returns the row's lse and fills in its log-probabilities, both rounded to f32's range. */
static double true_logprobs(const sequence *row, double temperature, const int32_t *indices,
                            int64_t k, double *logprobs) {
  double largest = -INFINITY;
  for (int64_t i = 0; i < row->length; i++)
    largest = value_at(row, i) > largest ? value_at(row, i) : largest;
  double sum = 0;
  for (int64_t i = 0; i < row->length; i++) {
    const double logit = value_at(row, i);
    sum += logit == largest ? 1 : logit < largest ? exp((logit - largest) / temperature) : 0;
  }
  for (int64_t j = 0; j < k; j++) {
    const double logit = indices[j] < 0 ? -INFINITY : value_at(row, indices[j]);
    const double shifted = logit == largest ? 0 : (logit - largest) / temperature;
    logprobs[j] = logit == -INFINITY ? logit : (float)(shifted - log(sum));
  }
  return largest == -INFINITY ? largest : (float)(largest / temperature + log(sum));
}

static void expect_logprobs(const matrix *in, const fm_topk_logprobs_args *got) {
  const int64_t k = got->indices.shape[1];
  const sequence *rows = sequences_of(in, false);
  double *logprobs = scope_alloc((size_t)(in->x.shape[0] * k) * sizeof *logprobs);
  double *lse = scope_alloc((size_t)in->x.shape[0] * sizeof *lse);
#pragma omp parallel for if (element_count(&in->x) > WORTH_THREADS)
  for (int64_t r = 0; r < in->x.shape[0]; r++) {
    double temperature = get_or(&in->temperatures, r, 0);
    if (!(temperature >= 0x1p-64 && temperature <= 0x1p64))
      temperature = got->temperature == 0 ? 1 : got->temperature;
    lse[r] = true_logprobs(&rows[r], temperature, (const int32_t *)got->indices.data + r * k, k,
                           logprobs + r * k);
  }
  expect_close_elements("logprobs", &got->logprobs, logprobs, LOGPROB_TOLERANCE);
  expect_close_elements("lse", &got->lse, lse, LOGPROB_TOLERANCE);
}

/* Names the case and returns its work. */
static double begin_case(const operation *op, const matrix *in, request asked) {
  describe_case("%s of %s %s [%" PRId64 ", %" PRId64 "]%s k=%d sorted=%d smallest=%d %s threads=%d",
                op->name, in->note, fm_dtype_name(in->x.dtype), in->x.shape[0], in->x.shape[1],
                is_present(&in->lengths) ? " with lengths" : "", asked.k, asked.sorted,
                asked.smallest, layout_name(asked.placed.layout), asked.placed.threads);
  return (double)element_count(&in->x) * REFERENCE_WORK_PER_ELEMENT;
}

/* One run is enough, since only one result is right. Cases differ in where their buffers end. */
static bool run_request(const operation *op, const void *args, request asked) {
  asked.placed.shifted = random_bits() & 1;
  return run_once(op, args, asked.placed);
}

void check_select(const matrix *in, request asked) {
  FOR_EACH_BACKEND(begin_case(&topk_op, in, asked)) {
    const fm_topk_args args = select_args(in, asked);
    if (run_request(&topk_op, &args, asked) && expect_stable_order(in, &args.indices, asked))
      expect_values(in, &args);
  }
}

void check_logprobs(const matrix *in, request asked) {
  asked.smallest = false;
  FOR_EACH_BACKEND(begin_case(&topk_logprobs_op, in, asked)) {
    const fm_topk_logprobs_args args = logprobs_args(in, asked);
    describe_variant("temperature %g", asked.temperature);
    if (run_request(&topk_logprobs_op, &args, asked) &&
        expect_stable_order(in, &args.indices, asked))
      expect_logprobs(in, &args);
  }
}

void check_argsort(const matrix *in, request asked) {
  asked.k = (int)in->x.shape[1];
  asked.sorted = true;
  FOR_EACH_BACKEND(begin_case(&argsort_op, in, asked)) {
    const fm_argsort_args args = argsort_args(in, asked);
    if (run_request(&argsort_op, &args, asked))
      expect_stable_order(in, &args.indices, asked);
  }
}
