#include "fixture.h"

#include "core/examples.h"
#include "harness/gpu.h"

#include <string.h>

static truth exact_product(const fm_plain_matmul_args *args) {
  const int64_t m = args->a.shape[0], depth = args->a.shape[1], n = args->b.shape[1];
  const double *a = as_doubles(&args->a), *b = as_doubles(&args->b);
  const truth product = truth_for(&args->out);
  for (int64_t i = 0; i < m && n; i++) {
    product.typical[i] = sqrt((double)depth);
    for (int64_t k = 0; k < depth; k++)
      for (int64_t j = 0; j < n; j++)
        product.values[i * n + j] += a[i * depth + k] * b[k * n + j];
  }
  return product;
}

/* With `exact`, fp32 holds every partial sum, so only the last rounding is allowed. */
static void check_with(const operation *op, const fm_plain_matmul_args *args, call_options options,
                       bool exact) {
  const scope begun = scope_begin();
  const int64_t depth = args->a.shape[1];
  const truth expected = exact_product(args);
  const fm_tensor rounded = tensor_copy(&args->out);
  for (int64_t i = 0; exact && i < element_count(&rounded); i++)
    set(&rounded, i, expected.values[i]);
  describe_case("%s to %s M=%" PRId64 " N=%" PRId64 " K=%" PRId64 ", %s %s",
                fm_dtype_name(args->a.dtype), fm_dtype_name(args->out.dtype), args->a.shape[0],
                args->b.shape[1], depth, options.only ? options.only : "all",
                layout_name(options.layout));
  FOR_EACH_BACKEND(element_count(&args->out) * depth * 4) {
    if (!run_once(op, args, options))
      continue;
    if (exact)
      expect_same_values("out", &args->out, &rounded);
    else
      expect_close_rows("out", &args->out, expected, rounding_error(args->out.dtype) + 1e-5);
  }
  scope_end(begun);
}

static void check_matmul(const fm_plain_matmul_args *args, call_options options, bool exact) {
  check_with(&plain_matmul_op, args, options, exact);
}

/* Small integers, so that one wrong term shows in any dtype. */
static void check_shape(int pair, int64_t m, int64_t n, int64_t k, call_options options) {
  const fm_plain_matmul_args args = matmul_args(dtype_pairs[pair % ALL_PAIRS], m, n, k);
  fill_integers(&args.a, -3, 3);
  fill_integers(&args.b, -3, 3);
  check_matmul(&args, options, true);
}

TEST(matmul_small_and_deep, QUICK) {
  check_shape(0, 20, 72, 28, (call_options){0});
  check_shape(1, 70, 24, 104, (call_options){0});
  check_shape(2, 3, 8, 520, (call_options){0});
}

TEST(matmul_at_any_size, 0) {
  const int64_t shapes[][3] = {{0, 4, 4},      {4, 0, 4},      {5, 70, 0},     {1, 1, 1},
                               {1, 1, 9001},   {1, 300, 385},  {300, 1, 64},   {17, 33, 1},
                               {128, 128, 32}, {129, 131, 33}, {250, 264, 40}, {13, 65, 777},
                               {1160, 136, 8}};
  for (int i = 0; i < COUNT(shapes); i++)
    for (int pair = 0; pair < SAME_PAIRS; pair++)
      check_shape(pair + (pair && i % 2 ? 2 : 0), shapes[i][0], shapes[i][1], shapes[i][2],
                  (call_options){.threads = 1 + i % 2 * 4, .shifted = true});
}

/* Aligned, so that every orientation takes the wide loads, and ragged. */
TEST(matmul_of_transposes, 0) {
  const char *const tensors[] = {"none", "a", "b", "out", NULL};
  for (int i = 0; i < COUNT(tensors); i++)
    for (int pair = 0; pair < SAME_PAIRS; pair++) {
      const call_options options = {.layout = TRANSPOSED, .only = tensors[i], .shifted = true};
      check_shape(pair, 136, 152, 104, options);
      check_shape(pair + 2, 21, 35, 531, options);
    }
}

TEST(matmul_in_every_layout, 0) {
  for (layout arrangement = PADDED; arrangement <= BROADCAST; arrangement++)
    for (int pair = 0; pair < SAME_PAIRS; pair++) {
      const fm_plain_matmul_args args = matmul_args(dtype_pairs[pair], 19, 37, 45);
      for (int64_t i = 0; arrangement == BROADCAST && i < 45 * 37; i++) {
        set(&args.a, i % (19 * 45), get(&args.a, i % (19 * 45) % 45));
        set(&args.b, i, get(&args.b, i % 37));
      }
      check_matmul(&args, (call_options){.layout = arrangement}, false);
    }
}

TEST(matmul_sums_in_fp32, 0) {
  for (int pair = 0; pair < ALL_PAIRS; pair++) {
    const fm_plain_matmul_args args = matmul_args(dtype_pairs[pair], 9, 40, 2048);
    check_matmul(&args, (call_options){0}, false);
  }
}

/* Each operand in turn passes through an identity, which keeps every one of its bits. */
TEST(matmul_never_narrows_an_input, 0) {
  for (int i = 0; i < 2 * SAME_PAIRS; i++) {
    const fm_plain_matmul_args args = matmul_args(dtype_pairs[i / 2], 40, 40, 40);
    for (int64_t at = 0; at < 40 * 40; at++)
      set(i % 2 ? &args.a : &args.b, at, at % 41 == 0);
    check_matmul(&args, (call_options){0}, true);
  }
}

TEST(matmul_keeps_nan_and_infinities_to_their_rows_and_columns, 0) {
  for (int pair = 0; pair < SAME_PAIRS; pair++) {
    const fm_plain_matmul_args args = matmul_args(dtype_pairs[pair], 9, 11, 33);
    fill_integers(&args.a, 0, 3);
    fill_integers(&args.b, 0, 3);
    set(&args.a, 2 * 33, NAN);
    set(&args.a, 5 * 33 + 32, INFINITY);
    set(&args.b, 32 * 11 + 4, -INFINITY);
    set_row(&args.a, 7, 4096); /* overflows f16 */
    check_matmul(&args, (call_options){0}, true);
  }
}

/* The batch has enough blocks that a GPU would split its K differently. */
TEST(matmul_can_give_a_row_the_same_bits_in_any_batch, 0) {
  const int64_t last = 128 * 9, columns = 128 * 14, depth = 512;
  for (int pair = 0; pair < ALL_PAIRS; pair += 3) {
    fm_plain_matmul_args batch = matmul_args(dtype_pairs[pair], last + 1, columns, depth);
    batch.batch_invariant = 1;
    FOR_EACH_BACKEND(last * columns * depth) {
      /* On a CPU a few rows tell as much, in a fraction of the time. */
      const int64_t row = backend_is_gpu() ? last : 13;
      fm_plain_matmul_args some = batch, alone = batch;
      some.a.shape[0] = some.out.shape[0] = row + 1;
      alone.a = tensor_take_rows(&batch.a, &row, 1);
      alone.out = TENSOR(FM_F32, 1, columns);
      if (run_once(&plain_matmul_op, &some, (call_options){0}) &&
          run_once(&plain_matmul_op, &alone, (call_options){.layout = UNALIGNED, .only = "a"})) {
        const fm_tensor in_batch = tensor_take_rows(&batch.out, &row, 1);
        expect_same_bits("out", &alone.out, &in_batch);
      }
    }
  }
}

/* The harness forces each back end, and only a call that forces none can reach cuBLASLt. */
static fm_context unforced(fm_context context) {
  if (context.backend == FM_BACKEND_GPU)
    context.backend = FM_BACKEND_AUTO;
  return context;
}

static fm_status run_unforced(const void *args, const fm_context *forced) {
  const fm_context context = unforced(*forced);
  return fm_plain_matmul(args, &context);
}

static fm_status size_unforced(const void *args, const fm_context *forced, size_t *bytes) {
  const fm_context context = unforced(*forced);
  return fm_plain_matmul_workspace(args, &context, bytes);
}

static operation unforced_op(void) {
  operation op = plain_matmul_op;
  op.run = run_unforced;
  op.workspace = size_unforced;
  return op;
}

/* First by name, so that cuBLASLt has to start inside the capture. */
TEST(matmul_by_any_library_can_start_in_a_graph, GPU_ONLY) {
  const operation op = unforced_op();
  const fm_plain_matmul_args args = matmul_args(dtype_pairs[1], 64, 256, 512);
  FOR_EACH_BACKEND(0) {
    const call *prepared = call_prepare(&op, &args, (call_options){0});
    if (!prepared)
      continue;
    gpu_capture_begin(prepared->context.stream);
    EXPECT_OK(call_launch(prepared));
    void *graph = gpu_capture_end(prepared->context.stream);
    call_collect(prepared, NULL);
    gpu_replay(graph, prepared->context.stream);
    expect_plain_result(prepared, &args, "replayed from a graph");
  }
}

/* Positive terms make partial sums that only fp32 holds, should a deep product be split. */
TEST(matmul_by_any_library_is_exact_in_every_orientation, GPU_ONLY) {
  const operation op = unforced_op();
  const char *const tensors[] = {"none", "a", "b", "out", NULL};
  const int64_t shapes[][3] = {{136, 152, 208}, {16, 24, 16384}, {1, 1032, 4096}, {2056, 1, 2048}};
  for (int i = 0; i < COUNT(tensors) * COUNT(shapes); i++) {
    const scope begun = scope_begin();
    const int64_t *shape = shapes[i / COUNT(tensors)];
    const dtype_pair dtypes = dtype_pairs[(i + i / COUNT(tensors)) % ALL_PAIRS];
    const fm_plain_matmul_args args = matmul_args(dtypes, shape[0], shape[1], shape[2]);
    fill_integers(&args.a, 0, 3);
    fill_integers(&args.b, 0, 3);
    const char *only = tensors[i % COUNT(tensors)];
    check_with(&op, &args, (call_options){.layout = TRANSPOSED, .only = only, .shifted = i % 2},
               true);
    scope_end(begun);
  }
}

TEST(matmul_by_any_library_never_narrows_an_input, GPU_ONLY) {
  const operation op = unforced_op();
  for (int pair = 0; pair < SAME_PAIRS; pair++) {
    const fm_plain_matmul_args args = matmul_args(dtype_pairs[pair], 168, 168, 168);
    for (int64_t at = 0; at < 168 * 168; at++)
      set(&args.b, at, at % 169 == 0);
    set(&args.a, 5, dtype_pairs[pair].from == FM_F16 ? 0x1p-20 : 0x1p-130); /* subnormal */
    check_with(&op, &args, (call_options){0}, true);
  }
}

static bool runs_our_kernel(const fm_plain_matmul_args *args, fm_context context) {
  const char *name = "";
  EXPECT_OK(fm_plain_matmul_kernel(args, &context, &name));
  EXPECT(strcmp(name, "plain_matmul.gpu") == 0 || strcmp(name, "plain_matmul.cublaslt") == 0);
  return strcmp(name, "plain_matmul.gpu") == 0;
}

TEST(matmul_by_any_library_leaves_some_calls_to_our_kernel, GPU_ONLY) {
  const fm_plain_matmul_args args = matmul_args(dtype_pairs[1], 256, 256, 256);
  fm_plain_matmul_args invariant = args, ragged = args;
  invariant.batch_invariant = 1;
  ragged.a.shape[1] = ragged.b.shape[0] = 255;
  FOR_EACH_BACKEND(0) {
    if (backend_context().backend != FM_BACKEND_GPU)
      continue;
    describe_case("%s", runs_our_kernel(&args, unforced(backend_context())) ? "ours" : "cuBLASLt");
    EXPECT(runs_our_kernel(&args, backend_context()));
    EXPECT(runs_our_kernel(&invariant, unforced(backend_context())));
    EXPECT(runs_our_kernel(&ragged, unforced(backend_context())));
  }
}

static void check_limits(const operation *op, const void *args) {
  typedef fm_plain_matmul_args type;
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(type, a.shape[0], (1 << 30) + 1, FM_UNSUPPORTED, "a");
  EXPECT_REFUSAL_WITH(type, a.shape[1], (1 << 30) + 1, FM_UNSUPPORTED, "a");
  EXPECT_REFUSAL_WITH(type, b.shape[1], (1 << 30) + 1, FM_UNSUPPORTED, "b");
  EXPECT_REFUSAL_WITH(type, a.dtype, FM_E4M3, FM_INVALID_ARGUMENT, "a");
  EXPECT_REFUSAL_WITH(type, b.dtype, FM_F16, FM_INVALID_ARGUMENT, "b");
  EXPECT_REFUSAL_WITH(type, out.dtype, FM_F16, FM_INVALID_ARGUMENT, "out");
  EXPECT_REFUSAL_WITH(type, out.shape[1], 8, FM_INVALID_ARGUMENT, "out");
}

TEST(matmul_refuses_calls_past_its_limits, 0) { check_example(&plain_matmul_op, check_limits); }
