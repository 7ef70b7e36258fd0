#include "layer/rope.h"

#include "core/numbers.h"

#include <inttypes.h>

fm_status fm_check_rope(fm_checker *checker, const char *name, const fm_rope_args *args,
                        fm_vector_dims *dims, fm_rope_problem *p) {
  FM_TRY(fm_read_f32("epsilon", args->epsilon, true, 1e-6f, &p->epsilon));
  p->normalizes = args->flags & FM_ROPE_NORMALIZE;
  const fm_tensor_rule x = {name, &args->x, &p->x, FM_WIDE_FLOATS, FM_DENSE_ROWS, {0}};
  FM_TRY(fm_check_vectors(checker, x, dims, &dims->width));
  p->tokens = (int32_t)dims->leading[0].size;
  p->heads = (int32_t)dims->leading[1].size;
  p->dim = (int32_t)dims->width.size;
  const fm_rope_rule tables = {&args->cos, &args->sin,     p->dim,      &p->cos,
                               &p->sin,    &p->table_rows, &p->rope_dim};
  FM_TRY(fm_check_rope_tables(checker, &tables));
  FM_TRY(fm_check_rope_positions(checker, &args->positions, &dims->leading[0], p->table_rows,
                                 &p->positions));
  const fm_output_args output = {&args->out, &args->scales, args->block_size, args->power_of_two};
  FM_TRY(fm_check_output(checker, output, args->x.dtype, dims, &p->out));
  p->in_place = fm_allow_in_place(checker, name, &p->x, &p->out.values);
  p->rope_start = args->flags & FM_ROPE_TRAILING ? p->dim - p->rope_dim : 0;
  p->sign = args->flags & FM_ROPE_INVERSE ? -1.0f : 1.0f;
  p->interleaved = args->flags & FM_ROPE_INTERLEAVED;
  return FM_OK;
}

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_rope_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args, FM_SIZE_THROUGH(fm_rope_args, flags)));
  if (args.flags &
      ~(uint32_t)(FM_ROPE_INTERLEAVED | FM_ROPE_TRAILING | FM_ROPE_INVERSE | FM_ROPE_NORMALIZE))
    return fm_fail(FM_UNSUPPORTED, "flags: expected FM_ROPE_ flags, got %#" PRIx32, args.flags);
  const bool has_heads = args.x.ndim != 2;
  fm_vector_dims dims = {{FM_DIM("T", 0, FM_MAX_ROWS), FM_DIM("H", 0, FM_ROPE_MAX_HEADS)},
                         FM_DIM("D", 1, FM_ROPE_MAX_DIM),
                         has_heads ? 2 : 1,
                         has_heads ? FM_SPLIT_ROWS : 0};
  return fm_check_rope(checker, "x", &args, &dims, problem);
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_rope_gpu) FM_CPU_KERNELS(fm_rope) & fm_rope_reference, NULL};
static const fm_operation rope = {"fm_rope", check, kernels};

fm_status fm_rope(const fm_rope_args *args, const fm_context *context) {
  fm_rope_problem problem;
  return fm_dispatch_run(&rope, args, context, &problem);
}

fm_status fm_rope_workspace(const fm_rope_args *args, const fm_context *context, size_t *bytes) {
  fm_rope_problem problem;
  return fm_dispatch_workspace(&rope, args, context, &problem, bytes);
}

fm_status fm_rope_kernel(const fm_rope_args *args, const fm_context *context, const char **name) {
  fm_rope_problem problem;
  return fm_dispatch_kernel(&rope, args, context, &problem, name);
}
