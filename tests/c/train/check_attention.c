/* Sparse attention's gradients in double, from the `out` and `lse` that the call is given. */
#include "fixture.h"

#include "attention/sparse/fixture.h"

typedef fm_sparse_attention_backward_args type;

typedef struct gradients {
  truth q, kv;
  double *sink;
} gradients;

static gradients true_gradients(const type *args) {
  const int64_t heads = args->q.shape[1], dim = args->q.shape[2], width = args->out.shape[2];
  const double *q = as_doubles(&args->q), *kv = as_doubles(&args->kv);
  const double *out = as_doubles(&args->out), *grad_out = as_doubles(&args->grad_out);
  type own = *args;
  const sparse_list list = {&own.kv, &own.indices, &own.lengths, NULL};
  const gradients sums = {truth_for(&args->grad_q), truth_for(&args->grad_kv),
                          scope_alloc((size_t)heads * sizeof(double))};
  for (int64_t row = 0; row < element_count(&args->lse); row++) {
    const double lse = get(&args->lse, row);
    if (isinf(lse))
      continue;
    const double *given = grad_out + row * width;
    const double gate = 1 / (1 + exp(get_or(&args->sink, row % heads, -INFINITY) - lse));
    const double delta = dot(given, out + row * width, width);
    sums.sink[row % heads] -= (1 - gate) * delta;
    sums.q.typical[row] = 1e-3; /* a lone key's terms cancel */
    for (int64_t j = 0; j < args->indices.shape[1]; j++) {
      const int64_t s = named_slot(list, row / heads, j);
      if (s < 0)
        continue;
      const double p = exp(args->scale * dot(q + row * dim, kv + s * dim, dim) - lse);
      const double a =
          args->scale * p *
          (gate * (dot(given, kv + s * dim, width) - delta) + get_or(&args->grad_lse, row, 0));
      add_to_run(sums.q, row, dim, a, kv + s * dim, dim);
      add_to_run(sums.kv, s, dim, a, q + row * dim, dim);
      add_to_run(sums.kv, s, dim, p * gate, given, width);
    }
  }
  return sums;
}

static void expect_gradients(const type *args, const gradients *expected) {
  expect_close_rows("grad_q", &args->grad_q, expected->q, 1e-2);
  expect_close_rows("grad_kv", &args->grad_kv, expected->kv, 1e-2);
  if (is_present(&args->grad_sink))
    expect_close_elements("grad_sink", &args->grad_sink, expected->sink, 1e-4);
}

void check_attention_backward(const type *args, layout arrangement) {
  const gradients expected = true_gradients(args);
  type unordered = *args;
  unordered.deterministic = 0;
  describe_case("T=%" PRId64 " S=%" PRId64 " H=%" PRId64 " D=%" PRId64 " V=%" PRId64 " n=%" PRId64
                " %s",
                args->q.shape[0], args->kv.shape[0], args->q.shape[1], args->q.shape[2],
                args->out.shape[2], args->indices.shape[1], layout_name(arrangement));
  FOR_EACH_BACKEND(20 * element_count(&args->q) * args->indices.shape[1]) {
    if (run(&attention_backward_op, args, arrangement))
      expect_gradients(args, &expected);
    if (backend_is_gpu() &&
        run_once(&attention_backward_op, &unordered, (call_options){.layout = arrangement}))
      expect_gradients(args, &expected);
  }
}
