/* Sparse attention against the formula in double. */
#include "fixture.h"

#include <stdio.h>

#define OUT_TOLERANCE 4e-3
#define F32_TOLERANCE 4e-6
#define FP8_PROBABILITIES_TOLERANCE 0x1p-4 /* half a step of e4m3 */
#define LSE_TOLERANCE 1e-4
/* Tensor cores add FP8 products with fewer bits than fp32 has. With fp8_probabilities they add a
 * whole row's, and otherwise a quarter. */
#define FP8_LSE_TOLERANCE 1e-3
#define MOST_ORACLE_WORK 2e8 /* multiply-adds, past which heads are sampled */
#define MOST_BLOCKS 160      /* more than a GPU has multiprocessors */

/* The rows that a query attends to, from both of its lists. */
typedef struct attended {
  const double **rows;
  int64_t count;
} attended;

static attended *attended_rows(const fm_sparse_attention_args *args) {
  const int64_t queries = args->q.shape[0], dim = args->q.shape[2];
  const int64_t most = args->indices.shape[1] + args->extra_indices.shape[1];
  attended *all = scope_alloc((size_t)queries * sizeof *all);
  const double **rows = (const double **)scope_alloc((size_t)(queries * most) * sizeof *rows);
  for (int which = 0; which < list_count(args); which++) {
    const sparse_list list = list_in(args, which);
    const fm_tensor matrix = decoded_rows(list.kv, *list.format);
    const double *values = as_doubles(&matrix);
    for (int64_t t = 0; t < queries; t++) {
      all[t].rows = rows + t * most;
      for (int64_t j = 0; j < list.indices->shape[1]; j++) {
        const int64_t slot = named_slot(list, t, j);
        if (slot >= 0)
          all[t].rows[all[t].count++] = values + slot * dim;
      }
    }
  }
  return all;
}

typedef struct expectation {
  truth out;
  double *lse, *max_logits;
  double work;
} expectation;

static void attend(const fm_sparse_attention_args *args, attended keys, int64_t head,
                   const expectation *expected) {
  const truth out = expected->out;
  expected->lse[head] = expected->max_logits[head] = -INFINITY;
  if (keys.count == 0)
    return;
  const int64_t heads = args->q.shape[1], dim = args->q.shape[2], width = args->out.shape[2];
  const double kv_scale = get_or(&args->kv_scale, 0, 1);
  const double scale = (float)args->scale * get_or(&args->q_scale, 0, 1) * kv_scale;
  double q[dim], logits[keys.count];
  for (int64_t d = 0; d < dim; d++)
    q[d] = get(&args->q, head * dim + d);
  double largest = -INFINITY;
  for (int64_t j = 0; j < keys.count; j++) {
    logits[j] = scale * dot(q, keys.rows[j], dim);
    largest = fmax(largest, logits[j]);
  }

  double total = 0;
  for (int64_t j = 0; j < keys.count; j++)
    total += exp(logits[j] - largest);
  const double sink = exp(get_or(&args->sink, head % heads, -INFINITY) - largest);
  double squares = 0;
  for (int64_t j = 0; j < keys.count; j++) {
    const double weight = exp(logits[j] - largest) / (total + sink) * kv_scale;
    const double *row = keys.rows[j];
#pragma omp simd reduction(+ : squares)
    for (int64_t d = 0; d < width; d++) {
      const double term = weight * row[d];
      out.values[head * width + d] += term;
      squares += term * term;
    }
  }
  out.typical[head] = sqrt(squares / (double)width);
  expected->lse[head] = largest + log(total);
  expected->max_logits[head] = isnan(total) ? total : largest;
}

static expectation work_out(const fm_sparse_attention_args *args) {
  const int64_t queries = args->q.shape[0], heads = args->q.shape[1];
  const attended *keys = attended_rows(args);
  const size_t bytes = (size_t)(queries * heads) * sizeof(double);
  expectation expected = {truth_for(&args->out), scope_alloc(bytes), scope_alloc(bytes), 0};
  for (int64_t t = 0; t < queries; t++)
    expected.work += 3 * (double)(heads * args->q.shape[2] * keys[t].count);
  /* Odd, so that the sample meets every place in a tile; and no query goes without. */
  const int64_t step = min((int64_t)(expected.work / MOST_ORACLE_WORK + 1) | 1, max(heads, 1));
#pragma omp parallel for schedule(dynamic, 8) if (expected.work > 1e7)
  for (int64_t head = 0; head < queries * heads; head++) {
    const int64_t t = head / heads;
    if ((head % heads + t) % step == 0 || keys[t].count == 0)
      attend(args, keys[t], head, &expected);
    else
      expected.out.typical[head] = NOT_SAMPLED;
  }
  return expected;
}

static void expect_per_head(const char *name, const fm_tensor *output, double *expected, truth out,
                            double tolerance) {
  for (int64_t head = 0; head < element_count(output); head++) {
    const double got = get(output, head);
    if (out.typical[head] == NOT_SAMPLED)
      expected[head] = isfinite(got) && got != poisoned_f32() ? got : 0;
  }
  expect_close_elements(name, output, expected, tolerance);
}

static void expect_outputs(const fm_sparse_attention_args *args, expectation expected) {
  const bool in_fp8 = args->q.dtype == FM_E4M3 && backend_context().backend == FM_BACKEND_SM90;
  const double tolerance =
      in_fp8 ? FP8_LSE_TOLERANCE * (args->fp8_probabilities ? 4 : 1) : LSE_TOLERANCE;
  expect_per_head("lse", &args->lse, expected.lse, expected.out, tolerance);
  expect_per_head("max_logits", &args->max_logits, expected.max_logits, expected.out, tolerance);
  expect_close_rows("out", &args->out, expected.out,
                    in_fp8 && args->fp8_probabilities ? FP8_PROBABILITIES_TOLERANCE
                    : args->q.dtype == FM_F32         ? F32_TOLERANCE
                                                      : OUT_TOLERANCE);
}

void describe_attention(const fm_sparse_attention_args *args, layout arrangement) {
  char lists[2][90] = {"", ""};
  for (int which = 0; which < list_count(args); which++) {
    const sparse_list list = list_in(args, which);
    snprintf(lists[which], sizeof lists[which], " (%s S=%d page=%d n=%d lengths=%d)",
             encoding_name(list.kv, *list.format), (int)slots_in(list.kv),
             list.kv->ndim == 3 ? (int)list.kv->shape[1] : 0, (int)list.indices->shape[1],
             is_present(list.lengths));
  }
  describe_case("T=%" PRId64 " H=%" PRId64 " D=%" PRId64 " V=%" PRId64 "%s%s scale=%g sink=%d %s",
                args->q.shape[0], args->q.shape[1], args->q.shape[2], args->out.shape[2], lists[0],
                lists[1], args->scale, is_present(&args->sink), layout_name(arrangement));
}

static void check_variant(const fm_sparse_attention_args *args, layout arrangement,
                          expectation expected, const char *name) {
  describe_variant("%s", name);
  if (run_once(&sparse_e4m3_op, args, (call_options){.layout = arrangement, .shifted = true}))
    expect_outputs(args, expected);
}

/* A GPU kernel picks its tile and whether to split from n, before it sees the lengths. So room to
 * spare sends a small case down the paths of a large one. */
static void check_with_spare_entries(fm_sparse_attention_args args, layout arrangement,
                                     expectation expected) {
  const int64_t queries = args.q.shape[0];
  if (queries == 0 || queries > MOST_BLOCKS)
    return;
  lengthen_list(list_in(&args, 0), 64 * (10 + MOST_BLOCKS / queries), true);
  check_variant(&args, arrangement, expected, "with many entries past the lengths");
}

static void check_fp8_probabilities(fm_sparse_attention_args args, layout arrangement,
                                    expectation expected) {
  args.fp8_probabilities = 1;
  check_variant(&args, arrangement, expected, "fp8_probabilities");
  args.batch_invariant = 1;
  check_variant(&args, arrangement, expected, "fp8_probabilities and batch_invariant");
}

void check_attention(const fm_sparse_attention_args *args, layout arrangement) {
  const scope begun = scope_begin();
  const expectation expected = work_out(args);
  fm_sparse_attention_args invariant = *args;
  fm_sparse_attention_args with_max_logits = *args;
  with_max_logits.max_logits = TENSOR(FM_F32, args->q.shape[0], args->q.shape[1]);
  invariant.batch_invariant = 1;
  describe_attention(args, arrangement);
  const bool fp8 =
      args->q.dtype == FM_E4M3 || args->kv.dtype == FM_U8 || args->extra_kv.dtype == FM_U8;
  FOR_EACH_BACKEND(expected.work *(fp8 ? 3 : 1)) { /* the reference decodes rows for each head */
    if (!run(&sparse_e4m3_op, &with_max_logits, arrangement))
      continue;
    expect_outputs(&with_max_logits, expected);
    if (backend_context().backend != FM_BACKEND_REFERENCE)
      check_variant(&invariant, arrangement, expected, "batch_invariant");
    if (backend_is_gpu())
      check_with_spare_entries(*args, arrangement, expected);
    if (args->q.dtype == FM_E4M3 && backend_context().backend == FM_BACKEND_SM90)
      check_fp8_probabilities(with_max_logits, arrangement, expected);
  }
  scope_end(begun);
}

void check_masked_caches(cached_shape shape, layout arrangement) {
  const scope begun = scope_begin();
  const fm_sparse_attention_args args = masked_cached_args(shape);
  check_attention(&args, arrangement);
  scope_end(begun);
}
