/* The middle of a MoE layer: the two products and SwiGLU, on rows that are grouped by expert. */
#ifndef FM_MOE_EXPERTS_H
#define FM_MOE_EXPERTS_H

#include "core/arena.h"
#include "moe/layer.h"

#include <fulmen/moe.h>

/* The layer fills `tokens` and `ends`, runs the steps, and reads `results`. */
typedef struct fm_experts {
  fm_operand tokens;
  fm_tensor ends, results;
  fm_gemm_args gate_up, down;
  fm_swiglu_args swiglu;
} fm_experts;

/* A matrix in the workspace, without padding between its rows. */
fm_tensor fm_take_table(fm_arena *arena, fm_dtype dtype, int64_t rows, int64_t width);

/* With room for `rows` rows, of which about `usual_rows` come. */
fm_experts fm_plan_experts(const fm_layer_problem *p, int64_t rows, int64_t usual_rows,
                           fm_arena *arena);

/* Queries each step, and returns the size of the workspace that they reuse in turn. */
fm_status fm_experts_workspace(const fm_experts *experts, const fm_context *context, size_t *bytes);

/* `context` is that of `exec`, with that workspace. */
fm_status fm_run_experts(const fm_experts *experts, const fm_exec *exec, const fm_context *context);

/* The context for a layer's steps that have no Hopper kernel. */
fm_context fm_without_sm90(fm_context context);

#endif
