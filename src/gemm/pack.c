#include "gemm/pack.h"

#include "quant/operand.h"

#include <fulmen/gemm_pack.h>
#include <inttypes.h>

typedef struct sizes {
  fm_dim g, n, k;
  bool grouped;
} sizes;

static fm_status check_weights(const fm_gemm_pack_args *args, fm_checker *checker, sizes *s,
                               fm_operand_view *checked) {
  *s = (sizes){FM_DIM("G", 0, FM_GEMM_MAX_GROUPS), FM_DIM("N", 0, FM_MAX_ROWS),
               FM_DIM("K", 0, FM_MAX_ROWS), args->weights.values.ndim > 2};
  s->g.size = 1;
  const fm_operand_rule rule = {FM_OPERAND_OF(args, weights),
                                checked,
                                FM_GEMM_B_TYPES,
                                0,
                                s->grouped ? &s->g : NULL,
                                &s->n,
                                &s->k};
  FM_TRY(fm_check_operand(checker, &rule));
  FM_TRY(fm_check_group_total(&s->g, &s->n));
  if (args->packed.layout != FM_LAYOUT_TILES_1)
    return fm_fail(args->packed.layout ? FM_UNSUPPORTED : FM_INVALID_ARGUMENT,
                   "packed.layout: expected FM_LAYOUT_TILES_1, got version %" PRId64,
                   args->packed.layout);
  return FM_OK;
}

fm_status fm_gemm_packed_form(const fm_operand *weights, int64_t layout, fm_operand *packed) {
  if (!weights || !packed)
    return fm_fail(FM_INVALID_ARGUMENT, "%s: %s: expected a pointer, got NULL", __func__,
                   weights ? "packed" : "weights");
  fm_gemm_pack_args args = {.weights = *weights,
                            .packed = {.values.dtype = weights->values.dtype,
                                       .scales.dtype = weights->scales.dtype,
                                       .block_rows = weights->block_rows,
                                       .block_k = weights->block_k,
                                       .layout = layout}};
  fm_checker checker = {.needs_data = false};
  sizes s;
  fm_operand_view checked;
  FM_TRY(fm_blame(check_weights(&args, &checker, &s, &checked), __func__));
  fm_set_tiled_shapes(&args.packed, &checked, s.grouped ? s.g.size : -1, s.n.size, s.k.size);
  *packed = args.packed;
  return FM_OK;
}

static fm_status check_same_kind(const fm_operand *weights, const fm_operand *packed) {
  if (packed->block_rows != weights->block_rows || packed->block_k != weights->block_k)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "packed: expected blocks of %" PRId64 " x %" PRId64
                   " as in weights, got %" PRId64 " x %" PRId64,
                   weights->block_rows, weights->block_k, packed->block_rows, packed->block_k);
  if (packed->scales.dtype != weights->scales.dtype)
    return fm_fail(FM_INVALID_ARGUMENT, "packed.scales: expected dtype %s as in weights.scales",
                   fm_dtype_name(weights->scales.dtype));
  return FM_OK;
}

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_gemm_pack_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_gemm_pack_args, packed)));
  fm_pack_problem *p = problem;
  sizes s;
  FM_TRY(check_weights(&args, checker, &s, &p->from));
  FM_TRY(check_same_kind(&args.weights, &args.packed));
  const fm_operand_rule rule = {FM_OPERAND_OF(&args, packed),
                                &p->to,
                                FM_TYPE(args.weights.values.dtype),
                                FM_OUTPUT,
                                s.grouped ? &s.g : NULL,
                                &s.n,
                                &s.k};
  FM_TRY(fm_check_operand(checker, &rule));
  p->groups = s.g.size;
  p->rows = s.n.size;
  p->row_bytes = fm_format_bytes(p->from.format, s.k.size);
  p->blocks = fm_ceil_div(s.k.size, p->from.block_k);
  p->tiles_down = fm_ceil_div(p->rows, FM_GEMM_TILE_ROWS);
  p->tiles_across = fm_ceil_div(p->row_bytes, FM_GEMM_TILE_ROW_BYTES);
  p->scale_size = (int32_t)fm_dtype_size(p->to.scale_dtype);
  const int64_t *shape = args.packed.scales.shape + s.grouped;
  p->scale_count = p->scale_size ? shape[1] * shape[2] : 0;
  return FM_OK;
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_gemm_pack_gpu)      //
        FM_CPU_KERNELS(fm_gemm_pack) //
        & fm_gemm_pack_reference,
    NULL,
};
static const fm_operation pack = {"fm_gemm_pack", check, kernels};

fm_status fm_gemm_pack(const fm_gemm_pack_args *args, const fm_context *context) {
  fm_pack_problem problem;
  return fm_dispatch_run(&pack, args, context, &problem);
}

fm_status fm_gemm_pack_workspace(const fm_gemm_pack_args *args, const fm_context *context,
                                 size_t *bytes) {
  fm_pack_problem problem;
  return fm_dispatch_workspace(&pack, args, context, &problem, bytes);
}

fm_status fm_gemm_pack_kernel(const fm_gemm_pack_args *args, const fm_context *context,
                              const char **name) {
  fm_pack_problem problem;
  return fm_dispatch_kernel(&pack, args, context, &problem, name);
}
