/* Exact results at the edges of every tile, behind guard pages. The Python tests have the rest. */
#include "fixture.h"

static const fm_dtype dtypes[] = {FM_BF16, FM_F32, FM_F16, FM_I8, FM_E4M3, FM_E5M2};

static double window_sum(conv_shape s, const double *x, const double *weight, const int64_t *at) {
  double sum = 0;
  for (int64_t tap = 0; tap < (int64_t)s.taps * s.taps; tap++) {
    const int64_t row = at[1] * s.stride + tap / s.taps * s.dilation - s.padding;
    const int64_t column = at[2] * s.stride + tap % s.taps * s.dilation - s.padding;
    const int64_t line =
        ((at[0] * s.height + row) * s.width + column) * s.groups + at[3] / s.filters;
    if (row >= 0 && row < s.height && column >= 0 && column < s.width)
      sum += dot(x + line * s.channels, weight + (at[3] * s.taps * s.taps + tap) * s.channels,
                 s.channels);
  }
  return sum;
}

static void check_conv(conv_shape s, layout arrangement) {
  const scope begun = scope_begin();
  const fm_grouped_conv_args args = conv_args(s);
  const double *x = as_doubles(&args.x), *weight = as_doubles(&args.weight);
  double *expected = as_doubles(&args.epilogue.addend);
  for (int64_t i = 0; i < element_count(&args.out); i++) {
    int64_t at[4];
    for (int64_t d = 3, rest = i; d >= 0; rest /= args.out.shape[d--])
      at[d] = rest % args.out.shape[d];
    expected[i] =
        fmax(0, window_sum(s, x, weight, at) + 2 * expected[i] + get(&args.epilogue.bias, at[3]));
  }
  describe_case("%s N=%d %dx%d G=%d C=%d K=%d taps=%d %s", fm_dtype_name(s.dtype), s.images,
                s.height, s.width, s.groups, s.channels, s.filters, s.taps,
                layout_name(arrangement));
  FOR_EACH_BACKEND(40 * element_count(&args.out) * s.taps * s.taps * s.channels)
    if (run(&grouped_conv_op, &args, arrangement))
      expect_close_elements("out", &args.out, expected, 0);
  scope_end(begun);
}

TEST(conv_of_a_small_case, QUICK) {
  check_conv((conv_shape){FM_BF16, 2, 9, 8, 2, 24, 70, 3, 1, 1, 1}, DENSE);
  check_conv((conv_shape){FM_F32, 2, 9, 8, 1, 3, 5, 3, 2, 2, 2}, DENSE);
  check_conv((conv_shape){FM_F16, 2, 9, 8, 70, 1, 1, 3, 1, 1, 1}, DENSE);
}

TEST(conv_in_every_dtype_and_layout, 0) {
  for (int i = 0; i < 5 * COUNT(dtypes); i++) {
    check_conv((conv_shape){dtypes[i / 5], 2, 5, 7, 3, 8, 4, 1 + i % 2 * 2, 2, i % 2, 1},
               (layout)(i % 5));
    check_conv((conv_shape){dtypes[i / 5], 2, 5, 7, 16, 1, 1, 2, 1, 1, 2}, (layout)(i % 5));
  }
}

TEST(conv_across_many_blocks, 0) {
  check_conv((conv_shape){FM_BF16, 5, 43, 43, 1, 8, 132, 3, 1, 1, 1}, DENSE);
  check_conv((conv_shape){FM_F16, 1, 11, 12, 2, 100, 530, 3, 1, 0, 1}, DENSE);
  check_conv((conv_shape){FM_BF16, 2, 20, 20, 300, 1, 1, 5, 1, 2, 1}, DENSE);
  check_conv((conv_shape){FM_BF16, 2, 20, 20, 6, 1, 2, 1, 1, 0, 1}, DENSE);
}

static void check_contraction(fm_dtype dtype, int g, int m, int n, int k, layout arrangement) {
  const scope begun = scope_begin();
  const fm_contract_args args = contract_args(dtype, g, m, n, k);
  const double *a = as_doubles(&args.a), *b = as_doubles(&args.b),
               *more = as_doubles(&args.a_addend);
  double *out = truth_for(&args.out).values, *sums = truth_for(&args.rows.sum).values,
         *most = truth_for(&args.rows.max).values;
  for (int64_t i = 0; i < element_count(&args.out); i++) {
    const int64_t row = i % ((int64_t)g * m), column = i / m / g;
    for (int64_t j = 0; j < k; j++)
      out[i] += (a[row * k + j] + more[row * k + j]) * b[(row / m * k + j) * n + column];
    out[i] *= get(&args.b_multiplier, column);
    sums[i / m] += out[i];
    most[i / m] = i % m ? fmax(most[i / m], out[i]) : out[i];
  }
  describe_case("%s G=%d M=%d N=%d K=%d %s", fm_dtype_name(dtype), g, m, n, k,
                layout_name(arrangement));
  FOR_EACH_BACKEND(40 * element_count(&args.out) * k) {
    if (!run(&contract_op, &args, arrangement))
      continue;
    expect_close_elements("out", &args.out, out, 0);
    expect_close_elements("sum", &args.rows.sum, sums, 0);
    expect_close_elements("max", &args.rows.max, most, 0);
  }
  scope_end(begun);
}

TEST(contract_of_a_small_case, QUICK) { check_contraction(FM_BF16, 2, 132, 130, 200, DENSE); }

TEST(contract_at_the_edges_of_tiles, 0) {
  const int sizes[] = {1, 7, 64, 65, 97, 128, 129, 385, 513};
  for (int i = 0; i < 2 * COUNT(sizes); i++)
    check_contraction(dtypes[i % COUNT(dtypes)], 1 + i % 2, sizes[i / 2],
                      sizes[(i * 4 + 1) % COUNT(sizes)], sizes[(i * 2 + 3) % COUNT(sizes)],
                      (layout)(i % 5));
  check_contraction(FM_BF16, 2, 5, 3, 0, DENSE);
}

static void check_reductions(fm_dtype dtype, int before, int terms, int after, layout arrangement) {
  const scope begun = scope_begin();
  const fm_reduce_args args = reduce_args(dtype, before, terms, after);
  const fm_tensor *const outputs[] = {&args.out.sum, &args.out.mean, &args.out.max, &args.out.min,
                                      &args.out.squares};
  double *expected[COUNT(outputs)];
  for (int i = 0; i < COUNT(outputs); i++)
    expected[i] = truth_for(outputs[i]).values;
  for (int64_t i = 0; i < element_count(&args.x); i++) {
    /* All above 0, so that a lane's padding would show in the min. */
    const double x = (double)random_between(1, 3) + (i % 997 == 5 ? 9 : 0);
    const int64_t at = i / after / terms * after + i % after;
    set(&args.x, i, x);
    expected[0][at] += x;
    expected[1][at] = expected[0][at] / terms;
    expected[2][at] = fmax(expected[2][at], x);
    expected[3][at] = i / after % terms ? fmin(expected[3][at], x) : x;
    expected[4][at] += x * x;
  }
  describe_case("%s %d x %d x %d %s", fm_dtype_name(dtype), before, terms, after,
                layout_name(arrangement));
  FOR_EACH_BACKEND(50 * element_count(&args.x))
    if (run(&reduce_op, &args, arrangement))
      for (int i = 0; i < COUNT(outputs); i++)
        expect_close_elements("a reduction", outputs[i], expected[i], i == 1 ? 2e-7 : 0);
  scope_end(begun);
}

TEST(reduce_along_either_way, QUICK) {
  const int shapes[][3] = {{1, 1, 1},   {300, 16, 1},  {5, 1001, 1}, {2, 140000, 1},
                           {3, 5, 520}, {1, 9000, 24}, {2, 700, 3}};
  for (int i = 0; i < 3 * COUNT(shapes); i++)
    check_reductions(dtypes[i % 3], shapes[i / 3][0], shapes[i / 3][1], shapes[i / 3][2], DENSE);
}

TEST(reduce_in_every_layout, 0) {
  for (int i = 0; i < 8; i++)
    check_reductions(FM_BF16, 5, 72, i % 2 ? 16 : 1, (layout)(PADDED + i / 2));
}
