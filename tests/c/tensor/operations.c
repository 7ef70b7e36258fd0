/* The tensor operations' arguments, and how the harness sees them. */
#include "fixture.h"

static fm_tensor small(fm_tensor tensor) {
  fill_integers(&tensor, -3, 3);
  return tensor;
}

fm_grouped_conv_args conv_args(conv_shape s) {
  const int lost = s.dilation * (s.taps - 1) + 1 - 2 * s.padding;
  const int filters = s.groups * s.filters;
  const fm_tensor out = TENSOR(FM_F32, s.images, (s.height - lost) / s.stride + 1,
                               (s.width - lost) / s.stride + 1, filters);
  return (fm_grouped_conv_args){
      .struct_size = sizeof(fm_grouped_conv_args),
      .x = small(TENSOR(s.dtype, s.images, s.height, s.width, (int64_t)s.groups * s.channels)),
      .weight = small(TENSOR(s.dtype, filters, s.taps, s.taps, s.channels)),
      .out = out,
      .epilogue = {.addend = small(tensor_new(FM_BF16, 4, out.shape)),
                   .bias = small(TENSOR(FM_F32, filters)),
                   .addend_scale = 2,
                   .activation = FM_ACTIVATION_RELU},
      .groups = s.groups,
      .stride = {s.stride, s.stride},
      .padding = {s.padding, s.padding},
      .dilation = {s.dilation, s.dilation}};
}

fm_contract_args contract_args(fm_dtype dtype, int g, int m, int n, int k) {
  return (fm_contract_args){
      .struct_size = sizeof(fm_contract_args),
      .a = small(TENSOR(dtype, g, m, k)),
      .b = small(TENSOR(dtype, g, k, n)),
      .out = TENSOR(FM_F32, n, g, m),
      .a_addend = small(TENSOR(FM_I8, g, m, k)),
      .b_multiplier = small(TENSOR(FM_F16, n)),
      .rows = {.sum = TENSOR(FM_F32, n, g, 1), .max = TENSOR(FM_F32, n, g, 1)},
      .equation = "gmk,gkn->ngm"};
}

fm_reduce_args reduce_args(fm_dtype dtype, int before, int terms, int after) {
  const fm_tensor out = TENSOR(FM_F32, before, 1, after);
  return (fm_reduce_args){
      sizeof(fm_reduce_args),
      small(TENSOR(dtype, before, terms, after)),
      {out, tensor_copy(&out), tensor_copy(&out), tensor_copy(&out), tensor_copy(&out)},
      1 << 1};
}

static bool sm90_takes_conv(const void *any) {
  const fm_grouped_conv_args *args = any;
  return args->x.dtype != FM_F32 &&
         (args->weight.shape[3] != 1 || args->weight.shape[0] != args->groups);
}

static void *conv_example(void) {
  const fm_grouped_conv_args args = conv_args((conv_shape){FM_BF16, 3, 5, 6, 2, 3, 4, 3, 1, 1, 1});
  return scope_copy(&args, sizeof args);
}

WRAP_ENTRY_POINTS(fm_grouped_conv)
const operation grouped_conv_op = {
    ENTRY_POINTS(fm_grouped_conv),
    .sm90_takes = sm90_takes_conv,
    .example = conv_example,
    .fields = {FIELD(fm_grouped_conv_args, x, 0), FIELD(fm_grouped_conv_args, weight, 0),
               FIELD(fm_grouped_conv_args, out, OUTPUT),
               FIELD(fm_grouped_conv_args, epilogue.addend, OPTIONAL),
               FIELD(fm_grouped_conv_args, epilogue.bias, OPTIONAL)},
};

static bool sm90_takes_contraction(const void *args) {
  return ((const fm_contract_args *)args)->a.dtype != FM_F32;
}

static void *contract_example(void) {
  const fm_contract_args args = contract_args(FM_BF16, 3, 20, 9, 13);
  return scope_copy(&args, sizeof args);
}

WRAP_ENTRY_POINTS(fm_contract)
const operation contract_op = {
    ENTRY_POINTS(fm_contract),
    .sm90_takes = sm90_takes_contraction,
    .example = contract_example,
    .fields = {FIELD(fm_contract_args, a, 0), FIELD(fm_contract_args, b, 0),
               FIELD(fm_contract_args, out, OUTPUT), FIELD(fm_contract_args, a_addend, OPTIONAL),
               FIELD(fm_contract_args, b_multiplier, OPTIONAL),
               FIELD(fm_contract_args, rows.sum, OUTPUT | OPTIONAL),
               FIELD(fm_contract_args, rows.max, OUTPUT | OPTIONAL)},
};

static bool sm90_takes_chain(const void *args) {
  return ((const fm_chained_matmul_args *)args)->a.dtype != FM_F32;
}

static void *chain_example(void) {
  const fm_chained_matmul_args args = {
      .struct_size = sizeof args,
      .a = small(TENSOR(FM_BF16, 3, 9, 16)),
      .b = small(TENSOR(FM_BF16, 3, 16, 21)),
      .c = small(TENSOR(FM_BF16, 3, 21, 7)),
      .out = TENSOR(FM_BF16, 3, 9, 7),
      .hidden_epilogue = {.addend = small(TENSOR(FM_BF16, 3, 9, 21)),
                          .activation = FM_ACTIVATION_RELU},
      .epilogue = {.addend = small(TENSOR(FM_BF16, 3, 9, 7))}};
  return scope_copy(&args, sizeof args);
}

WRAP_ENTRY_POINTS(fm_chained_matmul)
const operation chained_matmul_op = {
    ENTRY_POINTS(fm_chained_matmul),
    .sm90_takes = sm90_takes_chain,
    .example = chain_example,
    .fields = {FIELD(fm_chained_matmul_args, a, 0), FIELD(fm_chained_matmul_args, b, 0),
               FIELD(fm_chained_matmul_args, c, 0), FIELD(fm_chained_matmul_args, out, OUTPUT),
               FIELD(fm_chained_matmul_args, hidden_epilogue.addend, OPTIONAL),
               FIELD(fm_chained_matmul_args, epilogue.addend, OPTIONAL)},
};

static void *reduce_example(void) {
  const fm_reduce_args args = reduce_args(FM_BF16, 3, 50, 7);
  return scope_copy(&args, sizeof args);
}

WRAP_ENTRY_POINTS(fm_reduce)
const operation reduce_op = {
    ENTRY_POINTS(fm_reduce),
    .example = reduce_example,
    .fields = {FIELD(fm_reduce_args, x, 0), FIELD(fm_reduce_args, out.sum, OUTPUT | OPTIONAL),
               FIELD(fm_reduce_args, out.mean, OUTPUT | OPTIONAL),
               FIELD(fm_reduce_args, out.max, OUTPUT | OPTIONAL),
               FIELD(fm_reduce_args, out.min, OUTPUT | OPTIONAL),
               FIELD(fm_reduce_args, out.squares, OUTPUT | OPTIONAL)},
};
