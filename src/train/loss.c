/* The loss takes the queries a chunk at a time: their scores, their mass, the divergence of the
 * two, and the backward pass. It calls those parts through their public functions, so that it runs
 * the kernels that they would. Its own checks imply theirs, so no part refuses. */
#include "train/loss.h"

#include "train/key_sums.h"

#include <fulmen/indexer.h>
#include <fulmen/indexer_backward.h>
#include <fulmen/indexer_loss.h>

enum {
  CHUNK_SCORES = 1 << 24, /* with their mass, 128 MiB */
  CPU_CHUNK_SCORES = 1 << 21,
  LINE_FLOATS = 32
};

typedef struct plan {
  const fm_loss_problem *p;
  int32_t chunk; /* queries */
  float *scores, *mass;
  int64_t pitch;
  fm_key_sums sums;   /* if several chunks add up */
  fm_view grad_k;     /* those sums, or else the result */
  fm_context context; /* of the parts, which reuse one piece of the workspace */
} plan;

typedef struct parts {
  fm_indexer_scores_args scores;
  fm_indexer_selected_args selected;
  fm_attention_mass_args mass;
  fm_divergence_problem divergence;
  fm_indexer_backward_args backward;
} parts;

/* Rows of a view from `first` on, as a part's argument. Sizes that it does not have are -1. */
static fm_tensor rows_of(const fm_view *view, int64_t first, int64_t count, int64_t middle,
                         int64_t last) {
  if (view->dtype == FM_DTYPE_NONE)
    return (fm_tensor){0};
  return (fm_tensor){.data = view->data ? fm_at(view, first, 0) : NULL,
                     .dtype = view->dtype,
                     .ndim = 1 + (middle >= 0) + (last >= 0),
                     .shape = {count, middle, last},
                     .strides = {view->stride[0], view->stride[1], view->stride[2]},
                     .flags = FM_TENSOR_EXACT_STRIDES};
}

static fm_view table_of(float *data, int64_t pitch) {
  return (fm_view){data, {pitch, 1}, FM_F32, sizeof(float)};
}

static bool has_own_sums(const plan *call) {
  return call->p->has_gradients && call->chunk < call->p->indexer.base.lists.queries;
}

static parts parts_from(const plan *call, int32_t first) {
  const fm_loss_problem *p = call->p;
  const fm_gradients *in = &p->indexer.base;
  const int32_t count = (int32_t)fm_min(call->chunk, in->lists.queries - first);
  const fm_view scores = table_of(call->scores, call->pitch);
  const fm_view mass = table_of(call->mass, call->pitch);
  fm_view attention_k = p->mass.k;
  attention_k.stride[2] = 1; /* in case it came without G */
  const fm_indexer_backward_args b = {
      .struct_size = sizeof b,
      .q = rows_of(&in->q, first, count, in->heads, in->dim),
      .k = rows_of(&in->k, 0, in->lists.keys, in->dim, -1),
      .weights = rows_of(&p->indexer.weights, first, count, in->heads, -1),
      .starts = rows_of(&in->lists.starts, first, count, -1, -1),
      .ends = rows_of(&in->lists.ends, first, count, -1, -1),
      .indices = rows_of(&in->lists.indices, first, count, in->lists.columns, -1),
      .grad_scores = rows_of(&scores, 0, count, in->lists.columns, -1),
      .grad_q = rows_of(&in->grad_q, first, count, in->heads, in->dim),
      .grad_k = rows_of(&call->grad_k, 0, in->lists.keys, in->dim, -1),
      .grad_weights = rows_of(&p->indexer.grad_weights, first, count, in->heads, -1),
      .deterministic = in->deterministic,
      .accumulate = has_own_sums(call)};
  return (parts){
      .scores = {.struct_size = sizeof(fm_indexer_scores_args),
                 .q = b.q,
                 .k = b.k,
                 .weights = b.weights,
                 .starts = b.starts,
                 .ends = b.ends,
                 .scores = b.grad_scores,
                 .keep_outside = 1},
      .selected = {sizeof(fm_indexer_selected_args), b.q, b.k, b.weights, b.starts, b.ends,
                   b.indices, b.grad_scores},
      .mass = {.struct_size = sizeof(fm_attention_mass_args),
               .q = rows_of(&p->mass.q, first, count, p->mass.heads, p->mass.dim),
               .k = rows_of(&attention_k, 0, in->lists.keys, p->mass.groups, p->mass.dim),
               .lse = rows_of(&p->mass.per_head, first, count, p->mass.heads, -1),
               .starts = b.starts,
               .ends = b.ends,
               .indices = b.indices,
               .mass = rows_of(&mass, 0, count, in->lists.columns, -1),
               .scale = p->mass.scale},
      .divergence = {p, first, count, call->scores, call->mass, call->pitch},
      .backward = b};
}

static size_t workspace_of_parts(const plan *call, int32_t first) {
  const parts part = parts_from(call, first);
  size_t scores = 0;
  size_t mass = 0;
  size_t backward = 0;
  if (call->p->indexer.base.lists.listed)
    fm_indexer_selected_workspace(&part.selected, &call->context, &scores);
  else
    fm_indexer_scores_workspace(&part.scores, &call->context, &scores);
  fm_attention_mass_workspace(&part.mass, &call->context, &mass);
  if (call->p->has_gradients)
    fm_indexer_backward_workspace(&part.backward, &call->context, &backward);
  return (size_t)fm_max((int64_t)scores, fm_max((int64_t)mass, (int64_t)backward));
}

static plan plan_of(const fm_loss_problem *p, const fm_exec *exec, fm_arena *arena) {
  const fm_gradients *in = &p->indexer.base;
  plan call = {.p = p,
               .pitch = fm_round_up(fm_max(in->lists.columns, 1), LINE_FLOATS),
               .grad_k = in->grad_k,
               .context = exec->context};
  const bool on_cpu = exec->context.device_type == FM_DEVICE_CPU;
  /* Two queries show the parts their strides, so that all whole chunks get the same kernels. */
  const int64_t fitting = fm_max((on_cpu ? CPU_CHUNK_SCORES : CHUNK_SCORES) / call.pitch, 2);
  call.chunk = (int32_t)fm_clamp(in->lists.queries, 1, fitting);
  call.scores = fm_arena_take(arena, call.chunk * call.pitch, sizeof(float));
  call.mass = fm_arena_take(arena, call.chunk * call.pitch, sizeof(float));
  if (has_own_sums(&call)) {
    call.sums = fm_plan_key_sums(in, arena);
    call.grad_k = table_of(call.sums.data, call.sums.pitch);
  }
  call.context.struct_size = sizeof call.context;
  if (call.context.backend == FM_BACKEND_SM90)
    call.context.backend = FM_BACKEND_AUTO;
  const size_t whole = workspace_of_parts(&call, 0);
  const size_t last = workspace_of_parts(&call, (int32_t)fm_max(in->lists.queries - 1, 0) /
                                                    call.chunk * call.chunk);
  call.context.workspace_bytes = whole > last ? whole : last;
  call.context.workspace = fm_arena_take(arena, (int64_t)call.context.workspace_bytes, 1);
  return call;
}

static size_t workspace(const void *problem, const fm_exec *exec) {
  fm_arena counting = {0};
  plan_of(problem, exec, &counting);
  return fm_arena_bytes(&counting);
}

static fm_status find_divergence(const fm_divergence_problem *problem, const fm_exec *exec) {
  static const fm_kernel *const kernels[] = {
      FM_IF_GPU(fm_divergence_gpu)      //
          FM_CPU_KERNELS(fm_divergence) //
          & fm_divergence_reference,
      NULL,
  };
  const bool on_cpu = exec->context.device_type == FM_DEVICE_CPU;
  const uint32_t backends = on_cpu ? exec->backends : 1u << FM_BACKEND_GPU;
  const fm_kernel *const *kernel = kernels;
  while (kernel[1] && !(backends >> (*kernel)->backend & 1))
    kernel++;
  return problem->count ? (*kernel)->run(problem, exec) : FM_OK;
}

static fm_status run_chunk(const plan *call, int32_t first, const fm_exec *exec) {
  const parts part = parts_from(call, first);
  FM_TRY(call->p->indexer.base.lists.listed ? fm_indexer_selected(&part.selected, &call->context)
                                            : fm_indexer_scores(&part.scores, &call->context));
  FM_TRY(fm_attention_mass(&part.mass, &call->context));
  FM_TRY(find_divergence(&part.divergence, exec));
  return call->p->has_gradients ? fm_indexer_backward(&part.backward, &call->context) : FM_OK;
}

static fm_status run(const void *problem, const fm_exec *exec) {
  fm_arena arena = fm_arena_of(exec);
  const plan call = plan_of(problem, exec, &arena);
  if (has_own_sums(&call))
    FM_TRY(fm_start_key_sums(&call.sums, false, exec));
  /* Even without queries, since a lone chunk clears grad_k. */
  for (int64_t first = 0; first < fm_max(call.p->indexer.base.lists.queries, 1);
       first += call.chunk) {
    FM_TRY(run_chunk(&call, (int32_t)first, exec));
    FM_TRY(fm_carry_key_sums_if_due(&call.sums, first, first + call.chunk, exec));
  }
  return has_own_sums(&call) ? fm_finish_key_sums(&call.sums, exec) : FM_OK;
}

static const fm_kernel *const kernels[] = FM_COMPOSED_KERNELS("indexer_loss", NULL, workspace, run);
static const fm_operation loss = {"fm_indexer_loss", fm_check_loss, kernels};

fm_status fm_indexer_loss(const fm_indexer_loss_args *args, const fm_context *context) {
  fm_loss_problem problem;
  return fm_dispatch_run(&loss, args, context, &problem);
}

fm_status fm_indexer_loss_workspace(const fm_indexer_loss_args *args, const fm_context *context,
                                    size_t *bytes) {
  fm_loss_problem problem;
  return fm_dispatch_workspace(&loss, args, context, &problem, bytes);
}

fm_status fm_indexer_loss_kernel(const fm_indexer_loss_args *args, const fm_context *context,
                                 const char **name) {
  fm_loss_problem problem;
  return fm_dispatch_kernel(&loss, args, context, &problem, name);
}
