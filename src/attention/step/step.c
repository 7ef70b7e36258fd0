/* The step calls its parts through their public functions, so that it takes what they take and
 * runs the kernels that they would. Their queries come first: once those pass, no part refuses. */
#include "attention/step/step.h"

#include "core/arena.h"

#include <fulmen/attention.h>
#include <fulmen/kv_cache.h>
#include <fulmen/paged_indexer.h>
#include <stdio.h>

static const char operation[] = "fm_sparse_step";

typedef struct plan {
  fm_exec exec;
  fm_checker checker;
  fm_step_problem step;
  fm_paged_indexer_topk_args indexer;
  fm_sparse_attention_args attention;
  fm_context context;     /* of the parts, which take turns at one piece of the workspace */
  bool writes;            /* whether any output has an element */
  size_t workspace_bytes; /* of the whole step */
} plan;

static bool is_indexer_argument(const char *word, size_t length) {
  static const char *const names[] = {"q", "q_scale", "weights", "cache"};
  for (size_t i = 0; i < FM_COUNT(names); i++)
    if (strlen(names[i]) == length && strncmp(names[i], word, length) == 0)
      return true;
  return false;
}

/* Makes a part's error the step's own: drops the part's name, and puts `prefix` before the names
 * of the indexer's arguments. */
static fm_status adopt(fm_status status, const char *prefix) {
  if (status == FM_OK)
    return status;
  char text[512] = "";
  const char *rest = fm_last_error();
  rest += strcspn(rest, ":");
  rest += strspn(rest, ": ");
  for (size_t used = 0; *rest; used = strlen(text)) {
    const size_t word = strspn(rest, "abcdefghijklmnopqrstuvwxyz_");
    const int length = word ? (int)word : 1;
    (void)snprintf(text + used, sizeof text - used, "%s%.*s",
                   is_indexer_argument(rest, word) ? prefix : "", length, rest);
    rest += length;
  }
  return fm_fail(status, "%s", text);
}

/* An i32 [rows, width] in the workspace, as a part's argument and as an output of the lists. */
static fm_tensor take_list(fm_arena *arena, int64_t rows, int64_t width, fm_view *view) {
  void *data = fm_arena_take(arena, rows * width, sizeof(int32_t));
  *view = (fm_view){data, {width, 1}, FM_I32, sizeof(int32_t)};
  return (fm_tensor){.data = data, .dtype = FM_I32, .ndim = 2, .shape = {rows, width}};
}

/* Fills in the parts' arguments, with the lists that pass between them. */
static void connect_parts(plan *call, fm_arena *arena) {
  const fm_sparse_step_args *args = &call->step.args;
  fm_slots_problem *slots = &call->step.slots;
  fm_tensor indices[FM_MAX_SLOT_LISTS] = {0};
  fm_tensor lengths[FM_MAX_SLOT_LISTS] = {0};
  for (int32_t i = 0; i < slots->list_count; i++) {
    fm_slot_list *list = &slots->lists[i];
    indices[i] = take_list(arena, slots->tokens, list->width, &list->indices);
    lengths[i] = take_list(arena, slots->tokens, 1, &list->lengths);
    lengths[i].ndim = 1;
  }
  if (call->step.has_indexer) {
    fm_view unused;
    indices[0] = fm_is_given(&args->indices) ? args->indices
                                             : take_list(arena, slots->tokens, args->topk, &unused);
    call->indexer = (fm_paged_indexer_topk_args){.struct_size = sizeof call->indexer,
                                                 .q = args->index_q,
                                                 .cache = args->index_cache,
                                                 .weights = args->index_weights,
                                                 .q_scale = args->index_q_scale,
                                                 .block_table = args->block_table,
                                                 .lengths = lengths[0],
                                                 .sequences = args->sequences,
                                                 .indices = indices[0],
                                                 .slots = 1,
                                                 .candidates = args->candidates,
                                                 .candidate_size = args->candidate_size};
  }
  call->attention = (fm_sparse_attention_args){
      .struct_size = sizeof call->attention,
      .q = args->q,
      .kv = fm_is_given(&args->kv) ? args->kv : args->window_kv,
      .indices = indices[0],
      .lengths = lengths[0],
      .sink = args->sink,
      .out = args->out,
      .lse = args->lse,
      .scale = args->scale,
      .format = fm_is_given(&args->kv) ? args->format : args->window_format,
      .extra_format = slots->list_count > 1 ? args->window_format : FM_KV_AUTO,
      .kv_scale = args->kv_scale,
      .extra_kv = slots->list_count > 1 ? args->window_kv : (fm_tensor){0},
      .extra_indices = indices[1],
      .extra_lengths = lengths[1],
      .batch_invariant = args->batch_invariant};
}

static fm_status make_plan(const fm_sparse_step_args *args, const fm_context *context,
                           bool needs_data, plan *out) {
  FM_TRY(fm_exec_from(context, &out->exec));
  out->context = out->exec.context;
  out->context.struct_size = sizeof out->context;
  out->checker.needs_data = needs_data;
  out->checker.count = 0;
  FM_TRY(fm_check_step(args, &out->checker, &out->step));

  fm_arena counting = {0};
  connect_parts(out, &counting);
  size_t indexer = 0;
  size_t attention = 0;
  if (out->step.has_indexer)
    FM_TRY(
        adopt(fm_paged_indexer_topk_workspace(&out->indexer, &out->context, &indexer), "index_"));
  FM_TRY(adopt(fm_sparse_attention_workspace(&out->attention, &out->context, &attention), ""));
  out->context.workspace_bytes = indexer > attention ? indexer : attention;
  fm_arena_take(&counting, (int64_t)out->context.workspace_bytes, 1);

  out->writes = false;
  for (int i = 0; i < out->checker.count; i++)
    out->writes |= out->checker.spans[i].written;
  out->workspace_bytes = out->writes ? fm_arena_bytes(&counting) : 0;
  return FM_OK;
}

static fm_status run(const fm_sparse_step_args *args, const fm_context *context) {
  plan call;
  FM_TRY(make_plan(args, context, true, &call));
  if (!call.writes)
    return FM_OK;
  FM_TRY(fm_check_memory(&call.checker, &call.exec, call.workspace_bytes));
  fm_arena arena = fm_arena_of(&call.exec);
  connect_parts(&call, &arena);
  call.context.workspace = fm_arena_take(&arena, (int64_t)call.context.workspace_bytes, 1);
  FM_TRY(fm_list_slots(&call.step.slots, &call.exec));
  if (call.step.has_indexer)
    FM_TRY(adopt(fm_paged_indexer_topk(&call.indexer, &call.context), "index_"));
  return adopt(fm_sparse_attention(&call.attention, &call.context), "");
}

/* A kernel's name ends with a dot and the name of its back end. */
static bool same_backend(const char *a, const char *b) {
  return strcmp(a + strcspn(a, "."), b + strcspn(b, ".")) == 0;
}

static fm_status name_kernel(const fm_sparse_step_args *args, const fm_context *context,
                             const char **name) {
  static const char *const names[] = FM_KERNEL_NAMES("sparse_step");
  plan query;
  FM_TRY(make_plan(args, context, false, &query));
  const char *attention = "";
  FM_TRY(adopt(fm_sparse_attention_kernel(&query.attention, &query.context, &attention), ""));
  const char *indexer = attention;
  if (query.step.has_indexer)
    FM_TRY(adopt(fm_paged_indexer_topk_kernel(&query.indexer, &query.context, &indexer), "index_"));
  for (size_t i = 0; i < FM_COUNT(names); i++) {
    *name = names[i];
    if (same_backend(*name, attention) || same_backend(*name, indexer))
      break;
  }
  return FM_OK;
}

fm_status fm_sparse_step(const fm_sparse_step_args *args, const fm_context *context) {
  return fm_blame(run(args, context), operation);
}

fm_status fm_sparse_step_workspace(const fm_sparse_step_args *args, const fm_context *context,
                                   size_t *bytes) {
  if (!bytes)
    return fm_fail(FM_INVALID_ARGUMENT, "%s: bytes: expected a pointer, got NULL", operation);
  plan query;
  FM_TRY(fm_blame(make_plan(args, context, false, &query), operation));
  *bytes = query.workspace_bytes;
  return FM_OK;
}

fm_status fm_sparse_step_kernel(const fm_sparse_step_args *args, const fm_context *context,
                                const char **name) {
  if (!name)
    return fm_fail(FM_INVALID_ARGUMENT, "%s: name: expected a pointer, got NULL", operation);
  return fm_blame(name_kernel(args, context, name), operation);
}
