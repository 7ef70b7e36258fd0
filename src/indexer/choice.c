#include "indexer/choice.h"

#include "cpu/parallel.h"

#include <fulmen/topk.h>

enum { SCORES_AT_ONCE = 3 << 24, LINE = 32 };

static const fm_kernel *const *scorers_for(const fm_candidate_problem *p) {
  return fm_keys_are_paged(p) ? fm_paged_indexer_scores_kernels : fm_indexer_scores_kernels;
}

static int64_t pitch_of(const fm_candidate_problem *p) {
  return fm_round_up(fm_max(p->all.indexer.keys, 1), LINE);
}

/* Without `sequences`, a pass has whole sequences, or a part of one. */
static int32_t queries_from(const fm_candidate_problem *p, int32_t first) {
  const int64_t each =
      fm_keys_are_paged(p) && !p->all.table.sequences.data ? p->all.table.queries_per_sequence : 1;
  const int64_t most = fm_max(SCORES_AT_ONCE / pitch_of(p), 1);
  return (int32_t)(most < each ? fm_min(most, each - first % each)
                               : fm_min(most / each * each, p->all.indexer.queries - first));
}

static fm_paged_indexer_problem pass_from(const fm_candidate_problem *p, int32_t first) {
  fm_paged_indexer_problem pass = p->all;
  fm_indexer_problem *in = &pass.indexer;
  fm_page_table *table = &pass.table;
  in->queries = queries_from(p, first);
  in->keep_outside = true;
  pass.score_columns = in->keys;
  fm_view *const by_query[] = {&in->q,           &in->weights, &in->q_scale, &in->starts,
                               &in->ends,        &in->indices, &in->values,  &pass.q_block_scales,
                               &table->sequences};
  for (size_t i = 0; i < FM_COUNT(by_query); i++)
    *by_query[i] = fm_view_from(*by_query[i], first);
  if (fm_keys_are_paged(p) && !table->sequences.data) {
    table->table = fm_view_from(table->table, first / table->queries_per_sequence);
    table->queries_per_sequence = (int32_t)fm_min(table->queries_per_sequence, in->queries);
    table->sequence_count = in->queries / table->queries_per_sequence;
  }
  return pass;
}

/* A vector if `columns` is negative. */
static fm_tensor tensor_of(fm_view view, int64_t rows, int64_t columns) {
  if (view.dtype == FM_DTYPE_NONE)
    return (fm_tensor){0};
  return (fm_tensor){.data = view.data,
                     .dtype = view.dtype,
                     .ndim = columns < 0 ? 1 : 2,
                     .shape = {rows, fm_max(columns, 0)},
                     .strides = {view.stride[0], columns >= 0},
                     .flags = FM_TENSOR_EXACT_STRIDES};
}

/* The calls of a pass, which take turns at what follows the scores in the workspace. */
typedef struct plan {
  fm_paged_indexer_problem pass, scoring;
  const fm_kernel *scorer;
  fm_topk_args keys;
  fm_topk_blocks_args blocks;
  fm_exec exec;
} plan;

static fm_status make_plan(const fm_candidate_problem *p, int32_t first, const fm_exec *exec,
                           fm_arena *arena, plan *out) {
  out->pass = pass_from(p, first);
  fm_indexer_problem *in = &out->pass.indexer;
  in->scores = (fm_view){fm_arena_take(arena, in->queries * pitch_of(p), sizeof(float)),
                         {pitch_of(p), 1},
                         FM_F32,
                         sizeof(float)};
  out->keys = (fm_topk_args){.struct_size = sizeof out->keys,
                             .x = tensor_of(in->scores, in->queries, in->keys),
                             .starts = tensor_of(in->starts, in->queries, -1),
                             .ends = tensor_of(in->ends, in->queries, -1),
                             .values = tensor_of(in->values, in->queries, in->topk),
                             .indices = tensor_of(in->indices, in->queries, in->topk),
                             .sorted = in->sorted,
                             .relative = in->relative};
  out->blocks =
      (fm_topk_blocks_args){sizeof out->blocks,
                            out->keys.x,
                            out->keys.starts,
                            out->keys.ends,
                            tensor_of(fm_view_from(p->candidates, first), in->queries, p->count),
                            p->size};
  out->scoring = out->pass;
  out->scoring.indexer.indices = out->scoring.indexer.values = (fm_view){0};
  out->scoring.indexer.topk = 0;
  out->scoring.indexer.sorted = out->scoring.indexer.relative = out->scoring.slots = false;
  out->exec = *exec;
  fm_context *context = &out->exec.context;
  context->struct_size = sizeof *context;
  if (context->backend == FM_BACKEND_SM90) /* the selections are exact on any */
    context->backend = FM_BACKEND_AUTO;
  out->scorer = fm_choose_kernel(scorers_for(p), &out->scoring, exec);
  if (!out->scorer)
    return FM_UNSUPPORTED;
  size_t bytes[3] = {out->scorer->workspace ? out->scorer->workspace(&out->scoring, exec) : 0};
  FM_TRY(fm_topk_workspace(&out->keys, context, &bytes[1]));
  FM_TRY(fm_topk_blocks_workspace(&out->blocks, context, &bytes[2]));
  context->workspace_bytes = (size_t)fm_max(bytes[0], fm_max(bytes[1], bytes[2]));
  context->workspace = fm_arena_take(arena, (int64_t)context->workspace_bytes, 1);
  return FM_OK;
}

static const fm_kernel *fused_for(const fm_candidate_problem *p, const fm_exec *exec) {
  static const fm_kernel *const kernels[] = {FM_IF_SM90(fm_choosing_topk_sm90) NULL};
  const fm_kernel *fused = kernels[0];
  return fused && exec->backends >> fused->backend & 1 && !fused->cannot_implement(p) ? fused
                                                                                      : NULL;
}

static size_t workspace(const void *problem, const fm_exec *exec) {
  const fm_candidate_problem *p = problem;
  const fm_kernel *fused = fused_for(p, exec);
  if (fused)
    return fused->workspace(p, exec);
  size_t most = 0;
  for (int32_t first = 0; first < p->all.indexer.queries; first += queries_from(p, first)) {
    fm_arena arena = {0};
    plan counting;
    (void)make_plan(p, first, exec, &arena, &counting); /* a failure recurs in `run` */
    most = (size_t)fm_max(most, fm_arena_bytes(&arena));
  }
  return most;
}

static void finish_row(const void *pass, int64_t t, int64_t worker) {
  (void)worker;
  const fm_paged_indexer_problem *p = pass;
  for (int32_t place = 0; place < p->indexer.topk; place++)
    if (fm_selected_masked(p, (int32_t)t, place))
      fm_select_without_masked(p, (int32_t)t);
  fm_paged_emit_slots(p, (int32_t)t);
}

static fm_status finish(const fm_paged_indexer_problem *pass, const fm_exec *exec) {
#if defined(FM_WITH_CUDA) || defined(FM_WITH_HIP)
  if (exec->context.device_type != FM_DEVICE_CPU)
    return fm_finish_choice_on_gpu(pass, exec);
#endif
  fm_parallel_for(exec, pass->indexer.queries, finish_row, pass);
  return FM_OK;
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_candidate_problem *p = problem;
  const fm_kernel *fused = fused_for(p, exec);
  if (fused)
    return fused->run(p, exec);
  for (int32_t first = 0; first < p->all.indexer.queries; first += queries_from(p, first)) {
    fm_arena arena = fm_arena_of(exec);
    plan calls;
    FM_TRY(make_plan(p, first, exec, &arena, &calls));
    if (p->all.indexer.keys)
      FM_TRY(calls.scorer->run(&calls.scoring, &calls.exec));
    FM_TRY(fm_topk(&calls.keys, &calls.exec.context));
    FM_TRY(fm_topk_blocks(&calls.blocks, &calls.exec.context));
    if (fm_keys_are_paged(p))
      FM_TRY(finish(&calls.pass, exec));
  }
  return FM_OK;
}

static const char *sm90_cannot_implement(const void *problem) {
  const char *lack = "a build with CUDA";
  for (const fm_kernel *const *kernel = scorers_for(problem); *kernel && lack; kernel++)
    if ((*kernel)->backend == FM_BACKEND_SM90)
      lack = (*kernel)->cannot_implement(problem);
  return lack;
}

const fm_kernel *const fm_choosing_topk_kernels[] =
    FM_COMPOSED_KERNELS("choosing_topk", sm90_cannot_implement, workspace, run);
