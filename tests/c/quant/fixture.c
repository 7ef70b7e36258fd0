#include "fixture.h"

fm_quantize_args quantize_args(const fm_tensor *x, int64_t block_size) {
  fm_tensor blocks = *x;
  if (block_size)
    blocks.shape[x->ndim - 1] = (x->shape[x->ndim - 1] - 1) / block_size + 1;
  return (fm_quantize_args){.struct_size = sizeof(fm_quantize_args),
                            .x = *x,
                            .out = tensor_new(FM_E4M3, x->ndim, x->shape),
                            .scales = tensor_new(FM_F32, x->ndim - !block_size, blocks.shape),
                            .block_size = block_size};
}

/* Quantizes elements [begin, end), and returns their scale. */
static float quantize_block(const fm_quantize_args *args, int64_t begin, int64_t end) {
  float largest = 1e-4f;
  for (int64_t i = begin; i < end; i++)
    if (isfinite(get(&args->x, i)))
      largest = fmaxf(largest, fabsf((float)get(&args->x, i)));
  float scale = largest * (1.0f / 448);
  if (args->power_of_two)
    scale = (float)exp2(ceil(log2((double)scale)));
  for (int64_t i = begin; i < end; i++)
    set(&args->out, i, (float)get(&args->x, i) * (1 / scale));
  return scale;
}

static void quantize(const fm_quantize_args *args) {
  const int64_t width = args->x.shape[args->x.ndim - 1];
  const int64_t block_size = args->block_size ? min(args->block_size, width) : width;
  int64_t block = 0;
  for (int64_t row = 0; row < element_count(&args->x); row += width)
    for (int64_t begin = row; begin < row + width; begin += block_size)
      set(&args->scales, block++,
          quantize_block(args, begin, min(begin + block_size, row + width)));
}

void check_quantize(const fm_tensor *x, int64_t block_size, layout arrangement) {
  for (int power_of_two = 0; power_of_two < 2; power_of_two++) {
    const scope begun = scope_begin();
    fm_quantize_args args = quantize_args(x, block_size);
    args.power_of_two = power_of_two;
    const void *expected = with_own_outputs(&quantize_op, &args);
    quantize(expected);
    describe_case("%s ndim=%d D=%" PRId64 " block_size=%" PRId64 " power_of_two=%d %s",
                  fm_dtype_name(x->dtype), x->ndim, x->shape[x->ndim - 1], block_size, power_of_two,
                  layout_name(arrangement));
    FOR_EACH_BACKEND(element_count(x))
      if (run(&quantize_op, &args, arrangement))
        expect_same_outputs(&quantize_op, &args, expected, "against the formula");
    scope_end(begun);
  }
}

static void *example(void) {
  const fm_tensor x = TENSOR(FM_BF16, 9, 5, 128);
  fill_normal(&x);
  const fm_quantize_args args = quantize_args(&x, 32);
  return scope_copy(&args, sizeof args);
}

WRAP_ENTRY_POINTS(fm_quantize)
const operation quantize_op = {
    ENTRY_POINTS(fm_quantize),
    .example = example,
    .fields = {FIELD(fm_quantize_args, x, DENSE_ROWS),
               FIELD(fm_quantize_args, out, OUTPUT | DENSE_ROWS),
               FIELD(fm_quantize_args, scales, OUTPUT)},
};
