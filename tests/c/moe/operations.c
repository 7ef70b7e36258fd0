#include "fixture.h"

static void *route_example(void) {
  fm_moe_route_args args = route_args(FM_F32, 70, 256, 8);
  args.bias = normal_tensor(TENSOR(FM_F32, 256));
  args.groups = 8;
  args.keep_groups = 4;
  return scope_copy(&args, sizeof args);
}

static void *table_example(void) {
  fm_moe_route_args args = route_args(FM_BF16, 9, 16, 6);
  args.table = integer_tensor(TENSOR(FM_I32, 7, 6), -1, 16);
  args.tokens = integer_tensor(TENSOR(FM_I32, 9), -1, 7);
  return scope_copy(&args, sizeof args);
}

#define ROUTE_FIELDS                                                                   \
  FIELD(fm_moe_route_args, logits, DENSE_ROWS), FIELD(fm_moe_route_args, ids, OUTPUT), \
      FIELD(fm_moe_route_args, weights, OUTPUT)

WRAP_ENTRY_POINTS(fm_moe_route)
const operation route_op = {
    ENTRY_POINTS(fm_moe_route),
    .example = route_example,
    .fields = {ROUTE_FIELDS, FIELD(fm_moe_route_args, bias, OPTIONAL)},
};
const operation route_by_table_op = {
    ENTRY_POINTS(fm_moe_route),
    .example = table_example,
    .fields = {ROUTE_FIELDS, FIELD(fm_moe_route_args, table, OWN_ROWS),
               FIELD(fm_moe_route_args, tokens, 0)},
};

static fm_moe_permute_args aligned_permutation(fm_dtype from) {
  const fm_tensor ids = integer_tensor(TENSOR(FM_I32, 11, 3), -1, 6);
  fm_moe_permute_args args = permute_args(ids, 6, 4, from, FM_E4M3, 256);
  args.group_counts = TENSOR(FM_I32, 6);
  return args;
}

static void *copying_example(void) {
  fm_moe_permute_args args = aligned_permutation(FM_E4M3);
  args.x_scales = normal_tensor(TENSOR(FM_F32, 11, 2));
  args.out_scales = TENSOR(FM_F32, args.out.shape[0], 2);
  return scope_copy(&args, sizeof args);
}

static void *quantizing_example(void) {
  const fm_moe_permute_args args = aligned_permutation(FM_BF16);
  return scope_copy(&args, sizeof args);
}

#define PERMUTE_FIELDS                                                                          \
  FIELD(fm_moe_permute_args, ids, 0), FIELD(fm_moe_permute_args, x, DENSE_ROWS),                \
      FIELD(fm_moe_permute_args, out, OUTPUT | DENSE_ROWS),                                     \
      FIELD(fm_moe_permute_args, out_scales, OUTPUT), FIELD(fm_moe_permute_args, rows, OUTPUT), \
      FIELD(fm_moe_permute_args, group_ends, OUTPUT),                                           \
      FIELD(fm_moe_permute_args, group_counts, OUTPUT | OPTIONAL)

WRAP_ENTRY_POINTS(fm_moe_permute)
const operation permute_op = {
    ENTRY_POINTS(fm_moe_permute),
    .example = copying_example,
    .fields = {PERMUTE_FIELDS, FIELD(fm_moe_permute_args, x_scales, 0)},
};
const operation permute_quantizing_op = {
    ENTRY_POINTS(fm_moe_permute),
    .example = quantizing_example,
    .fields = {PERMUTE_FIELDS},
};

static void *swiglu_example(void) {
  fm_swiglu_args args = swiglu_args(FM_E4M3, 0, 150, 256);
  args.group_ends = integer_tensor(TENSOR(FM_I32, 3), 130, 150);
  return scope_copy(&args, sizeof args);
}

static void *masked_example(void) {
  fm_swiglu_args args = swiglu_args(FM_E4M3, 5, 6, 256);
  args.group_counts = integer_tensor(TENSOR(FM_I32, 5), 1, 7);
  return scope_copy(&args, sizeof args);
}

#define SWIGLU_FIELDS                                                                    \
  FIELD(fm_swiglu_args, x, DENSE_ROWS), FIELD(fm_swiglu_args, out, OUTPUT | DENSE_ROWS), \
      FIELD(fm_swiglu_args, scales, OUTPUT)

WRAP_ENTRY_POINTS(fm_swiglu)
const operation swiglu_op = {
    ENTRY_POINTS(fm_swiglu),
    .example = swiglu_example,
    .fields = {SWIGLU_FIELDS, FIELD(fm_swiglu_args, group_ends, OPTIONAL | OWN_ROWS)},
};
const operation swiglu_masked_op = {
    ENTRY_POINTS(fm_swiglu),
    .example = masked_example,
    .fields = {SWIGLU_FIELDS, FIELD(fm_swiglu_args, group_counts, OPTIONAL)},
};

static fm_context without_sm90(fm_context context) {
  context.backend = context.backend == FM_BACKEND_SM90 ? FM_BACKEND_GPU : context.backend;
  return context;
}

static fm_status run_beside_sm90(const void *args, const fm_context *context) {
  const fm_context portable = without_sm90(*context);
  return fm_swiglu(args, &portable);
}

static fm_status size_beside_sm90(const void *args, const fm_context *context, size_t *bytes) {
  const fm_context portable = without_sm90(*context);
  return fm_swiglu_workspace(args, &portable, bytes);
}

static bool takes_all(const void *args) { return args; }

const operation swiglu_beside_sm90_op = {
    .name = "fm_swiglu",
    .args_size = sizeof(fm_swiglu_args),
    .run = run_beside_sm90,
    .workspace = size_beside_sm90,
    .sm90_takes = takes_all,
    .fields = {SWIGLU_FIELDS, FIELD(fm_swiglu_args, group_ends, 0)},
};

static void *unpermute_example(void) {
  fm_moe_unpermute_args args = unpermute_args(FM_BF16, FM_BF16, 70, 3, 256);
  args.weights = normal_tensor(TENSOR(FM_F32, 70, 3));
  args.addend = normal_tensor(TENSOR(FM_BF16, 70, 256));
  return scope_copy(&args, sizeof args);
}

WRAP_ENTRY_POINTS(fm_moe_unpermute)
const operation unpermute_op = {
    ENTRY_POINTS(fm_moe_unpermute),
    .example = unpermute_example,
    .fields = {FIELD(fm_moe_unpermute_args, x, DENSE_ROWS | OWN_ROWS),
               FIELD(fm_moe_unpermute_args, rows, 0),
               FIELD(fm_moe_unpermute_args, weights, OPTIONAL),
               FIELD(fm_moe_unpermute_args, addend, OPTIONAL | DENSE_ROWS),
               FIELD(fm_moe_unpermute_args, out, OUTPUT | DENSE_ROWS)},
};

static void *layer_example(void) {
  fm_moe_layer_args args = layer_args((layer_shape){3, 2, 2, 128, 128}, FP8_WEIGHTS);
  quantize_tokens(&args);
  args.gate_up_bias = normal_tensor(TENSOR(FM_F32, 2, 256));
  args.down_bias = normal_tensor(TENSOR(FM_BF16, 2, 128));
  args.addend = normal_tensor(TENSOR(FM_BF16, 3, 128));
  return scope_copy(&args, sizeof args);
}

/* Whether Hopper multiplies these weights by aligned rows of the layer's activations. */
static bool sm90_takes_product(const fm_moe_layer_args *args, fm_operand b, int64_t n, int64_t k) {
  const int64_t m = element_count(&args->ids);
  fm_gemm_args product = {sizeof product,
                          .a.values = {NULL, FM_BF16, 2, {m, k}, {128 * blocks_of(k), 1}, 0},
                          .b = b, .group_ends = {NULL, FM_I32, 1, .shape = {b.values.shape[0]}},
                          .out = {NULL, FM_BF16, 2, .shape = {m, n}}};
  if (has_fp8_activations(args)) {
    product.a.values.dtype = FM_E4M3;
    product.a.scales = (fm_tensor){NULL, FM_F32, 2, .shape = {m, blocks_of(k)}};
    product.a.block_rows = 1;
    product.a.block_k = 128;
  }
  const fm_context context = backend_context();
  size_t bytes;
  return fm_gemm_workspace(&product, &context, &bytes) == FM_OK;
}

static bool sm90_takes_layer(const void *any) {
  const fm_moe_layer_args *args = any;
  const int64_t hidden = args->x.shape[1];
  const int64_t width = args->intermediate ? args->intermediate : args->gate_up.values.shape[1] / 2;
  return sm90_takes_product(args, args->gate_up, 2 * width, hidden) &&
         sm90_takes_product(args, args->down, hidden, width);
}

WRAP_ENTRY_POINTS(fm_moe_layer)
const operation moe_layer_op = {
    ENTRY_POINTS(fm_moe_layer),
    .sm90_takes = sm90_takes_layer,
    .first_args_size = offsetof(fm_moe_layer_args, gate_up_global_scale),
    .example = layer_example,
    .fields = {FIELD(fm_moe_layer_args, x, DENSE_ROWS), FIELD(fm_moe_layer_args, x_scales, 0),
               FIELD(fm_moe_layer_args, ids, 0), FIELD(fm_moe_layer_args, weights, 0),
               FIELD(fm_moe_layer_args, gate_up.values, DENSE_ROWS),
               FIELD(fm_moe_layer_args, gate_up.scales, 0),
               FIELD(fm_moe_layer_args, down.values, DENSE_ROWS),
               FIELD(fm_moe_layer_args, down.scales, 0),
               FIELD(fm_moe_layer_args, gate_up_bias, OPTIONAL),
               FIELD(fm_moe_layer_args, down_bias, OPTIONAL),
               FIELD(fm_moe_layer_args, addend, OPTIONAL | DENSE_ROWS),
               FIELD(fm_moe_layer_args, out, OUTPUT | DENSE_ROWS)},
};
