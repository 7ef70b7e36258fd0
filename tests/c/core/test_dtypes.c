/* Small float inputs may have 16 bits. The harness tries every index at both of its widths. */
#include "examples.h"

#include <string.h>

static bool is_small_input(const field *f, const fm_tensor *tensor) {
  const char *const names[] = {
      "sink",         "bias",          "cos",           "sin",          "weights",   "q_scale",
      "k_scale",      "kv_scales",     "grad_loss",     "grad_lse",     "norm_bias", "norm_weight",
      "temperatures", "index_weights", "index_q_scale", "gate_up_bias", "down_bias"};
  for (int i = 0; i < COUNT(names); i++)
    if (strcmp(f->name, names[i]) == 0)
      return !(f->flags & OUTPUT) && tensor->dtype == FM_F32;
  return false;
}

static void check_dtype(const operation *op, const void *args, fm_dtype dtype) {
  void *narrow = with_own_outputs(op, args);
  void *wide = with_own_outputs(op, args);
  int count = 0;
  FOR_EACH_FIELD(f, op)
    if (is_small_input(f, tensor_in(args, f))) {
      *tensor_in(narrow, f) = tensor_as(tensor_in(args, f), dtype);
      *tensor_in(wide, f) = tensor_as(tensor_in(narrow, f), FM_F32);
      count++;
    }
  describe_variant("%s", fm_dtype_name(dtype));
  if (count && run_once(op, wide, (call_options){0}) &&
      run_once(op, narrow, (call_options){.shifted = true}))
    expect_same_outputs(op, narrow, wide, "against the same numbers in f32");
}

static void check_halves(const operation *op, const void *args) {
  check_dtype(op, args, FM_BF16);
  check_dtype(op, args, FM_F16);
}

TEST(calls_take_small_inputs_of_16_bits, 0) { check_every_example(check_halves); }
