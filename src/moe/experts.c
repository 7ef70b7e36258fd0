#include "moe/experts.h"

#include "moe/fused.h"

/* Rows and pieces of the workspace are whole cache lines of a GPU. */
enum { LINE_BYTES = 128 };
enum { SMALL_GROUP = 128 }; /* rows */

static fm_tensor take_rows(fm_arena *arena, fm_dtype dtype, int64_t rows, int64_t width) {
  const int64_t size = (int64_t)fm_dtype_size(dtype);
  const int64_t pitch = fm_round_up(width * size, LINE_BYTES);
  return (fm_tensor){.data = fm_arena_take(arena, rows, (size_t)pitch),
                     .dtype = dtype,
                     .ndim = 2,
                     .shape = {rows, width},
                     .strides = {pitch / size, 1}};
}

fm_tensor fm_take_table(fm_arena *arena, fm_dtype dtype, int64_t rows, int64_t width) {
  return (fm_tensor){.data = take_rows(arena, dtype, 1, rows * width).data,
                     .dtype = dtype,
                     .ndim = 2,
                     .shape = {rows, width}};
}

/* Scales lie by row, which the permutation writes fastest and the products read as fast. */
static fm_operand take_activations(fm_arena *arena, fm_dtype dtype, fm_dtype scale_dtype,
                                   int64_t rows, int64_t width) {
  fm_operand a = {.values = take_rows(arena, dtype, rows, width)};
  if (dtype == FM_E4M3) {
    a.scales = fm_take_table(arena, scale_dtype, rows, fm_ceil_div(width, FM_ACTIVATION_BLOCK));
    a.block_rows = 1;
    a.block_k = FM_ACTIVATION_BLOCK;
  }
  return a;
}

/* A small group that outgrows its tile has its weights read twice, so tiles leave room for two
 * standard deviations. */
static int64_t rows_to_expect(const fm_layer_problem *p, int64_t usual_rows) {
  const int64_t given = p->args.expected_rows;
  const int64_t usual = given ? given : fm_ceil_div(usual_rows, p->groups);
  return usual > 0 && usual < SMALL_GROUP ? usual + (int64_t)(2 * sqrt((double)usual)) : usual;
}

fm_experts fm_plan_experts(const fm_layer_problem *p, int64_t rows, int64_t usual_rows,
                           fm_arena *arena) {
  const fm_moe_layer_args *args = &p->args;
  fm_experts e = {.ends = fm_take_table(arena, FM_I32, p->groups, 1)};
  e.ends.ndim = 1;
  const fm_operand hidden = take_activations(arena, p->activations, FM_F32, rows, p->intermediate);
  const fm_dtype products = p->activations == FM_F16 ? FM_F16 : FM_BF16;
  const fm_dtype token_scales = args->x_scales.dtype == FM_U8 ? FM_U8 : FM_F32;
  /* The second product's result replaces the first one's input and result. */
  fm_arena later = *arena;
  e.results = take_rows(&later, products, rows, p->hidden);
  e.tokens = take_activations(arena, p->activations, token_scales, rows, p->hidden);
  const fm_tensor gates = take_rows(arena, products, rows, 2 * p->intermediate);
  if (later.used > arena->used)
    *arena = later;

  e.gate_up = (fm_gemm_args){.struct_size = sizeof e.gate_up,
                             .a = e.tokens,
                             .b = args->gate_up,
                             .b_global_scale = args->gate_up_global_scale,
                             .b_zero_points = args->gate_up_zero_points,
                             .bias = args->gate_up_bias,
                             .group_ends = e.ends,
                             .out = gates,
                             .expected_rows = rows_to_expect(p, usual_rows),
                             .batch_invariant = args->batch_invariant != 0};
  e.swiglu = (fm_swiglu_args){.struct_size = sizeof e.swiglu,
                              .x = gates,
                              .group_ends = e.ends,
                              .out = hidden.values,
                              .scales = hidden.scales,
                              .limit = args->limit,
                              .alpha = args->alpha,
                              .up_offset = args->up_offset,
                              .interleaved = args->interleaved,
                              .power_of_two = args->power_of_two};
  e.down = e.gate_up;
  e.down.a = hidden;
  e.down.b = args->down;
  e.down.b_global_scale = args->down_global_scale;
  e.down.b_zero_points = args->down_zero_points;
  e.down.bias = args->down_bias;
  e.down.out = e.results;
  return e;
}

fm_context fm_without_sm90(fm_context context) {
  if (context.backend == FM_BACKEND_SM90)
    context.backend = FM_BACKEND_GPU;
  return context;
}

fm_status fm_experts_workspace(const fm_experts *experts, const fm_context *context,
                               size_t *bytes) {
  size_t gate_up = 0;
  FM_TRY(fm_gemm_workspace(&experts->gate_up, context, &gate_up));
  FM_TRY(fm_swiglu_workspace(&experts->swiglu, NULL, bytes));
  FM_TRY(fm_gemm_workspace(&experts->down, context, bytes));
  if (gate_up > *bytes)
    *bytes = gate_up;
  return FM_OK;
}

/* The first product and SwiGLU, as one kernel where there is one. */
static fm_status activate(const fm_experts *experts, const fm_exec *exec,
                          const fm_context *context) {
  static const fm_kernel *const fused[] = {FM_IF_SM90(fm_gemm_swiglu_sm90) NULL};
  if (fused[0] && exec->backends >> fused[0]->backend & 1 && experts->results.shape[0]) {
    fm_gemm_swiglu_problem both;
    FM_TRY(fm_check_gemm(&experts->gate_up, &(fm_checker){0}, &both.gemm));
    FM_TRY(fm_check_swiglu(&experts->swiglu, &(fm_checker){0}, &both.swiglu));
    if (!fused[0]->cannot_implement(&both))
      return fused[0]->run(&both, exec);
  }
  FM_TRY(fm_gemm(&experts->gate_up, context));
  const fm_context portable = fm_without_sm90(*context);
  return fm_swiglu(&experts->swiglu, &portable);
}

fm_status fm_run_experts(const fm_experts *experts, const fm_exec *exec,
                         const fm_context *context) {
  FM_TRY(activate(experts, exec, context));
  return fm_gemm(&experts->down, context);
}
