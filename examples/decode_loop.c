/* One DeepSeek-V3.2 layer decoding a batch over paged caches. A step's five calls read all that
 * changes from device memory, so on a GPU they are captured once as a CUDA graph and replayed as
 * the sequences grow. Random numbers stand in for the model's projections. */
#include "check.h"
#include "machine.h"

#include <fulmen/step.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { INDEX_HEADS = 64, INDEX_DIM = 128, TOPK = 2048, HEADS = 128, DIM = 576, VALUE_DIM = 512 };
enum { ROPE_PAIRS = 32, PAGE_SIZE = 64, MAX_PAGES = 128, MAX_LENGTH = MAX_PAGES * PAGE_SIZE };
enum { MAX_BATCH = 16, STEPS = 24 };

/* What outlasts a step. The caches need no clearing. */
typedef struct memory {
  fm_tensor kv, index_cache, block_table, cos, sin;
} memory;

/* The calls that put tokens in both caches, whether a prompt's or a step's. */
typedef struct appending {
  fm_recent_slots_args find;
  fm_indexer_prepare_k_args key;
  fm_kv_append_args row;
} appending;

typedef struct decoding {
  fm_context context;
  appending append;
  fm_indexer_prepare_q_args query;
  fm_sparse_step_args step;
} decoding;

static memory new_memory(int batch) {
  static int32_t table[MAX_BATCH][MAX_PAGES];
  static float cosines[MAX_LENGTH][ROPE_PAIRS], sines[MAX_LENGTH][ROPE_PAIRS];
  for (int b = 0; b < batch; b++)
    for (int page = 0; page < MAX_PAGES; page++)
      table[b][page] = page * batch + b; /* as if the sequences took turns at a free list */
  for (int position = 0; position < MAX_LENGTH; position++)
    for (int i = 0; i < ROPE_PAIRS; i++) {
      const double angle = position * pow(10000, -(double)i / ROPE_PAIRS);
      cosines[position][i] = (float)cos(angle);
      sines[position][i] = (float)sin(angle);
    }
  return (memory){.kv = TENSOR(FM_U8, batch * MAX_PAGES, PAGE_SIZE, 656),
                  .index_cache = TENSOR(FM_U8, batch * MAX_PAGES, PAGE_SIZE, INDEX_DIM + 4),
                  .block_table = filled(TENSOR(FM_I32, batch, MAX_PAGES), table),
                  .cos = filled(TENSOR(FM_F32, MAX_LENGTH, ROPE_PAIRS), cosines),
                  .sin = filled(TENSOR(FM_F32, MAX_LENGTH, ROPE_PAIRS), sines)};
}

static appending appending_at(fm_tensor positions, const memory *m) {
  const int64_t tokens = positions.shape[0];
  const fm_tensor slots = TENSOR(FM_I32, tokens);
  return (appending){.find = {.struct_size = sizeof(fm_recent_slots_args),
                              .positions = positions,
                              .block_table = m->block_table,
                              .slots = slots,
                              .page_size = PAGE_SIZE},
                     .key = {.struct_size = sizeof(fm_indexer_prepare_k_args),
                             .x = randomized(TENSOR(FM_BF16, tokens, INDEX_DIM)),
                             .cos = m->cos,
                             .sin = m->sin,
                             .positions = positions,
                             .cache = m->index_cache,
                             .slots = slots,
                             .norm = FM_NORM_LAYER,
                             .flags = FM_PREPARE_HADAMARD},
                     .row = {.struct_size = sizeof(fm_kv_append_args),
                             .x = randomized(TENSOR(FM_BF16, tokens, DIM)),
                             .slots = slots,
                             .cache = m->kv}};
}

static void append(const appending *calls, const fm_context *context) {
  require(fm_recent_slots(&calls->find, context));
  require(fm_indexer_prepare_k(&calls->key, context));
  require(fm_kv_append(&calls->row, context));
}

static decoding new_decoding(int batch, const memory *m, fm_context context) {
  const fm_tensor positions = TENSOR(FM_I32, batch);
  decoding calls = {.context = context, .append = appending_at(positions, m)};
  calls.query = (fm_indexer_prepare_q_args){.struct_size = sizeof calls.query,
                                            .x = TENSOR(FM_BF16, batch, INDEX_HEADS, INDEX_DIM),
                                            .cos = m->cos,
                                            .sin = m->sin,
                                            .positions = positions,
                                            .out = TENSOR(FM_E4M3, batch, INDEX_HEADS, INDEX_DIM),
                                            .scales = TENSOR(FM_F32, batch, INDEX_HEADS),
                                            .flags = FM_PREPARE_HADAMARD};
  calls.step = (fm_sparse_step_args){
      .struct_size = sizeof calls.step,
      .q = TENSOR(FM_BF16, batch, HEADS, DIM),
      .positions = positions,
      .kv = m->kv,
      .block_table = m->block_table,
      .index_q = calls.query.out,
      .index_q_scale = calls.query.scales,
      .index_weights = TENSOR(FM_BF16, batch, INDEX_HEADS),
      .index_cache = m->index_cache,
      .out = TENSOR(FM_BF16, batch, HEADS, VALUE_DIM),
      .indices = TENSOR(FM_I32, batch, TOPK), /* only for the check at the end */
      .scale = 1 / sqrt(192),
      .topk = TOPK};
  /* The other calls need no workspace. */
  require(fm_sparse_step_workspace(&calls.step, &context, &calls.context.workspace_bytes));
  calls.context.workspace = device_alloc(calls.context.workspace_bytes);
  return calls;
}

static void decode(const void *any) {
  const decoding *calls = any;
  append(&calls->append, &calls->context);
  require(fm_indexer_prepare_q(&calls->query, &calls->context));
  require(fm_sparse_step(&calls->step, &calls->context));
}

/* Prompts of different lengths, as one batch in which a position of -1 is padding. */
static void append_prompts(int batch, int32_t *lengths, const memory *m, fm_context context) {
  static int32_t positions[MAX_BATCH][MAX_LENGTH];
  for (int b = 0; b < batch; b++) {
    lengths[b] = MAX_LENGTH - STEPS - 312 * b;
    for (int i = 0; i < MAX_LENGTH; i++)
      positions[b][i] = i < lengths[b] ? i : -1;
  }
  const appending calls = appending_at(filled(TENSOR(FM_I32, batch * MAX_LENGTH), positions), m);
  append(&calls, &context);
}

int main(void) {
  fm_context context = {.struct_size = sizeof context, .device_type = choose_device()};
  context.stream = device_stream();
  const bool on_gpu = context.device_type != FM_DEVICE_CPU;
  const int batch = on_gpu ? MAX_BATCH : 2;
  const memory m = new_memory(batch);
  int32_t lengths[MAX_BATCH];
  append_prompts(batch, lengths, &m, context);

  const decoding calls = new_decoding(batch, &m, context);
  const recording step = record(decode, &calls);
  double milliseconds = 0;
  for (int i = 0; i < STEPS; i++) {
    filled(calls.step.positions, lengths);
    randomized(calls.append.key.x);
    randomized(calls.append.row.x);
    randomized(calls.query.x);
    randomized(calls.step.index_weights);
    randomized(calls.step.q);
    const double start = milliseconds_when_idle();
    replay(step);
    milliseconds += milliseconds_when_idle() - start;
    for (int b = 0; b < batch; b++)
      lengths[b]++;
  }

  const char *kernel = NULL;
  require(fm_sparse_step_kernel(&calls.step, &context, &kernel));
  printf("%d sequences grew by %d tokens to at most %d, %s\n  %-12s %-32s %9.3f ms\n", batch, STEPS,
         lengths[0], on_gpu ? "replayed from a graph on the GPU" : "on the CPU", "a step", kernel,
         milliseconds / STEPS);
  puts("Sample rows of the last step against the reference back end");
  const bool right = check_step(&calls.step);
  forget(step);
  free_everything();
  return right ? EXIT_SUCCESS : EXIT_FAILURE;
}
