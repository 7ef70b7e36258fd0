#include "topk/blocks.h"

#include "core/arena.h"
#include "core/numbers.h"

#include <fulmen/topk.h>

enum { DEFAULT_SIZE = 8, PITCH_ALIGNMENT = 4 };

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_topk_blocks_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_topk_blocks_args, block_size)));
  FM_TRY(fm_check_count("block_size", args.block_size, 0, FM_MAX_ROWS));
  fm_blocks_problem *p = problem;
  *p = (fm_blocks_problem){.size = args.block_size ? (int32_t)args.block_size : DEFAULT_SIZE};
  fm_topk_problem *rows = &p->rows;
  fm_dim r = FM_DIM("R", 0, FM_MAX_ROWS);
  fm_dim n = FM_DIM("N", 0, FM_MAX_ROWS);
  fm_dim k = FM_DIM("k", 0, FM_MAX_ROWS);
  const fm_tensor_rule rules[] = {
      {"x", &args.x, &rows->x, FM_TYPE(FM_F32), FM_DENSE_ROWS, {&r, &n}},
      {"starts", &args.starts, &rows->starts, FM_INDICES, FM_OPTIONAL, {&r}},
      {"ends", &args.ends, &rows->ends, FM_INDICES, FM_OPTIONAL, {&r}},
      {"indices",
       &args.indices,
       &rows->indices,
       FM_TYPE(FM_I32),
       FM_OUTPUT | FM_DENSE_ROWS,
       {&r, &k}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  rows->rows = (int32_t)r.size;
  rows->width = rows->longest = (int32_t)n.size;
  rows->k = (int32_t)k.size;
  p->pitch = (int32_t)fm_round_up(fm_max(n.size / p->size, 1), PITCH_ALIGNMENT);
  return FM_OK;
}

/* Lays out the workspace, and describes the call of fm_topk. */
static void plan(fm_blocks_problem *p, const fm_exec *exec, fm_arena *arena, fm_topk_args *args,
                 fm_context *context) {
  const int64_t rows = p->rows.rows;
  const fm_view *out = &p->rows.indices;
  p->scores = fm_arena_take(arena, rows * p->pitch, sizeof *p->scores);
  p->counts = fm_arena_take(arena, rows, sizeof *p->counts);
  *args = (fm_topk_args){
      .struct_size = sizeof *args,
      .x = {.data = p->scores, .dtype = FM_F32, .ndim = 2, .shape = {rows, p->pitch}},
      .lengths = {.data = p->counts, .dtype = FM_I32, .ndim = 1, .shape = {rows}},
      .indices = {.data = out->data,
                  .dtype = FM_I32,
                  .ndim = 2,
                  .shape = {rows, p->rows.k - 1},
                  .strides = {out->stride[0], 1}}};
  *context = exec->context;
  context->struct_size = sizeof *context;
  context->workspace_bytes = 0;
  (void)fm_topk_workspace(args, context,
                          &context->workspace_bytes); /* a failure recurs in fm_topk */
  context->workspace = fm_arena_take(arena, (int64_t)context->workspace_bytes, 1);
}

size_t fm_blocks_workspace(const void *problem, const fm_exec *exec) {
  fm_blocks_problem p = *(const fm_blocks_problem *)problem;
  fm_arena arena = {0};
  fm_topk_args args;
  fm_context context;
  plan(&p, exec, &arena, &args, &context);
  return fm_arena_bytes(&arena);
}

fm_status fm_run_blocks(const void *problem, const fm_exec *exec, fm_blocks_step *reduce,
                        fm_blocks_step *finish) {
  fm_blocks_problem p = *(const fm_blocks_problem *)problem;
  fm_arena arena = fm_arena_of(exec);
  fm_topk_args args;
  fm_context context;
  plan(&p, exec, &arena, &args, &context);
  FM_TRY(reduce(&p, exec));
  FM_TRY(fm_topk(&args, &context));
  return finish(&p, exec);
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_topk_blocks_gpu)      //
        FM_CPU_KERNELS(fm_topk_blocks) //
        & fm_topk_blocks_reference,
    NULL,
};
static const fm_operation blocks = {"fm_topk_blocks", check, kernels};

fm_status fm_topk_blocks(const fm_topk_blocks_args *args, const fm_context *context) {
  fm_blocks_problem problem;
  return fm_dispatch_run(&blocks, args, context, &problem);
}

fm_status fm_topk_blocks_workspace(const fm_topk_blocks_args *args, const fm_context *context,
                                   size_t *bytes) {
  fm_blocks_problem problem;
  return fm_dispatch_workspace(&blocks, args, context, &problem, bytes);
}

fm_status fm_topk_blocks_kernel(const fm_topk_blocks_args *args, const fm_context *context,
                                const char **name) {
  fm_blocks_problem problem;
  return fm_dispatch_kernel(&blocks, args, context, &problem, name);
}
