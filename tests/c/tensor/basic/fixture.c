#include "fixture.h"

const dtype_pair dtype_pairs[ALL_PAIRS] = {
    {FM_F32, FM_F32}, {FM_BF16, FM_BF16}, {FM_F16, FM_F16}, {FM_BF16, FM_F32}, {FM_F16, FM_F32}};

double rounding_error(fm_dtype dtype) {
  if (dtype == FM_F32)
    return 0x1p-24;
  return dtype == FM_BF16 ? 0x1p-8 : 0x1p-11;
}

fm_softmax_args softmax_args(dtype_pair dtypes, int64_t rows, int64_t width) {
  const fm_softmax_args args = {.struct_size = sizeof args,
                                .x = TENSOR(dtypes.from, rows, width),
                                .out = TENSOR(dtypes.to, rows, width)};
  fill_uniform(&args.x, -6, 6);
  return args;
}

void add_softmax_lengths(fm_softmax_args *args) {
  const int64_t rows = args->x.shape[0], width = args->x.shape[1];
  args->lengths = TENSOR(FM_I32, rows);
  fill_integers(&args->lengths, -width / 8 - 1, width + width / 8 + 1);
  for (int64_t row = 0; row < rows; row++)
    for (int64_t i = max((int64_t)get(&args->lengths, row), 0); i < width; i++)
      set(&args->x, row * width + i, i % 2 ? INFINITY : NAN);
}

fm_add_args add_args(fm_dtype dtype, int ndim, const int64_t *shape) {
  const fm_add_args args = {.struct_size = sizeof args,
                            .a = tensor_new(dtype, ndim, shape),
                            .b = tensor_new(dtype, ndim, shape),
                            .out = tensor_new(dtype, ndim, shape)};
  fill_normal(&args.a);
  fill_normal(&args.b);
  return args;
}

fm_plain_matmul_args matmul_args(dtype_pair dtypes, int64_t m, int64_t n, int64_t k) {
  const fm_plain_matmul_args args = {.struct_size = sizeof args,
                                     .a = TENSOR(dtypes.from, m, k),
                                     .b = TENSOR(dtypes.from, k, n),
                                     .out = TENSOR(dtypes.to, m, n)};
  fill_normal(&args.a);
  fill_normal(&args.b);
  return args;
}

/* Long enough to be split, on a CPU with more threads than rows and on a GPU. */
static void *softmax_example(void) {
  fm_softmax_args args = softmax_args((dtype_pair){FM_BF16, FM_BF16}, 2, 65544);
  add_softmax_lengths(&args);
  return scope_copy(&args, sizeof args);
}

static void *add_example(void) {
  const fm_add_args args = add_args(FM_BF16, 3, (int64_t[]){5, 3, 40});
  return scope_copy(&args, sizeof args);
}

/* Deep enough that a GPU splits K. */
static void *matmul_example(void) {
  const fm_plain_matmul_args args = matmul_args((dtype_pair){FM_BF16, FM_BF16}, 7, 24, 520);
  return scope_copy(&args, sizeof args);
}

WRAP_ENTRY_POINTS(fm_softmax)
const operation softmax_op = {
    ENTRY_POINTS(fm_softmax),
    .example = softmax_example,
    .fields = {FIELD(fm_softmax_args, x, DENSE_ROWS), FIELD(fm_softmax_args, lengths, OPTIONAL),
               FIELD(fm_softmax_args, out, OUTPUT | DENSE_ROWS)},
};

WRAP_ENTRY_POINTS(fm_add)
const operation add_op = {
    ENTRY_POINTS(fm_add),
    .example = add_example,
    .fields = {FIELD(fm_add_args, a, 0), FIELD(fm_add_args, b, 0), FIELD(fm_add_args, out, OUTPUT)},
};

WRAP_ENTRY_POINTS(fm_plain_matmul)
const operation plain_matmul_op = {
    ENTRY_POINTS(fm_plain_matmul),
    .example = matmul_example,
    .fields = {FIELD(fm_plain_matmul_args, a, 0), FIELD(fm_plain_matmul_args, b, 0),
               FIELD(fm_plain_matmul_args, out, OUTPUT)},
};
