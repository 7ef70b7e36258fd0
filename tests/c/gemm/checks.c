#include "fixture.h"

#include "harness/gpu.h"

#include <stdio.h>
#include <string.h>

/* Puts the elements of `out` in place of the poison that an output starts with. */
static void preload(const call *prepared, const fm_tensor *out) {
  const placement *placed = prepared->tensors;
  while (!(placed->of->flags & OUTPUT))
    placed++;
  const int last = out->ndim - 1;
  const size_t size = fm_dtype_size(out->dtype);
  const int64_t m = out->shape[last - 1], n = out->shape[last];
  char *image = scope_copy(placed->image, placed->piece_bytes);
  for (int64_t row = 0; row * n < element_count(out); row++) {
    const int64_t at =
        placed->origin + row / m * placed->strides[0] + row % m * placed->strides[last - 1];
    memcpy(image + (size_t)at * size, (char *)out->data + (size_t)(row * n) * size,
           (size_t)n * size);
  }
  buffer_write(&placed->memory, 0, image, placed->piece_bytes);
  if (backend_is_gpu())
    gpu_wait();
}

fm_tensor run_gemm(const fm_gemm_args *args, gemm_options options) {
  fm_gemm_args given = *args;
  given.out = tensor_copy(&args->out);
  const scope begun = scope_begin();
  if (options.tiled)
    given.b = tiled_copy(&args->b);
  const bool keep_tiles_whole = options.tiled && options.call.layout != DENSE;
  const call *prepared =
      call_prepare(keep_tiles_whole ? &gemm_tiled_op : &gemm_op, &given, options.call);
  if (prepared && args->accumulate && element_count(&args->out))
    preload(prepared, &args->out);
  const bool ran = prepared && EXPECT_OK(call_launch(prepared));
  if (ran)
    call_collect(prepared, &given);
  scope_end(begun);
  return ran ? given.out : (fm_tensor){0};
}

typedef struct words {
  char text[64];
} words;

static words describe_operand(const fm_operand *x) {
  words w;
  snprintf(w.text, sizeof w.text, "%s/%s %" PRId64 "x%" PRId64, fm_dtype_name(x->values.dtype),
           fm_dtype_name(x->scales.dtype), x->block_rows, x->block_k);
  return w;
}

static const char *grouping_name(const fm_gemm_args *args) {
  if (is_present(&args->row_groups))
    return "by ids";
  if (is_present(&args->group_ends))
    return "by ends";
  return is_present(&args->group_counts) ? "by counts" : "ungrouped";
}

static void describe(const fm_gemm_args *args, gemm_options options) {
  const int64_t *shape = args->out.shape + args->out.ndim - 2;
  describe_case("%s by %s%s to %s, %" PRId64 "x%" PRId64 "x%" PRId64 " %s%s%s, %s %s",
                describe_operand(&args->a).text, describe_operand(&args->b).text,
                options.tiled ? " tiled" : "", fm_dtype_name(args->out.dtype), shape[0], shape[1],
                operand_depth(&args->a), grouping_name(args),
                is_present(&args->bias) ? ", bias" : "", args->accumulate ? ", accumulating" : "",
                options.call.only ? options.call.only : "all", layout_name(options.call.layout));
}

/* Hopper's FP8 tensor cores keep about 14 bits of a block's sum. */
static double tolerance_for(fm_dtype out) {
  if (out != FM_F32)
    return 4e-3;
  return backend_context().backend == FM_BACKEND_SM90 ? 1e-3 : 1e-5;
}

void check_gemm(const fm_gemm_args *args, gemm_options options) {
  const scope begun = scope_begin();
  const truth expected = exact_gemm(args);
  const fm_tensor rounded = TENSOR(args->out.dtype, 1);
  for (int64_t i = 0; options.exact && i < element_count(&args->out); i++) {
    set(&rounded, 0, expected.values[i]);
    expected.values[i] = get(&rounded, 0);
  }
  describe(args, options);
  FOR_EACH_BACKEND(element_count(&args->out) * operand_depth(&args->a) * 16) {
    const fm_tensor out = run_gemm(args, options);
    if (is_present(&out))
      expect_close_rows("out", &out, expected, options.exact ? 0 : tolerance_for(out.dtype));
  }
  scope_end(begun);
}

void check_gemm_case(gemm_case c, gemm_options options) {
  const scope begun = scope_begin();
  const fm_gemm_args args = gemm_inputs(c);
  options.exact = c.exact;
  check_gemm(&args, options);
  scope_end(begun);
}
