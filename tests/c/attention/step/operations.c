/* The lists and the step, as the harness sees them. */
#include "fixture.h"

#include "attention/sparse/fixture.h"

typedef fm_recent_slots_args slots_type;
typedef fm_sparse_step_args type;

static void *slots_example(void) {
  const slots_type args = worked_out_slots((slots_type){.positions = mixed_positions(600, 2000),
                                                        .block_table = mixed_table(5, 70, 300),
                                                        .sequences = mixed_sequences(600, 5),
                                                        .page_size = 7,
                                                        .ratio = 4},
                                           150);
  return scope_copy(&args, sizeof args);
}

WRAP_ENTRY_POINTS(fm_recent_slots)
const operation recent_slots_op = {
    ENTRY_POINTS(fm_recent_slots),
    .example = slots_example,
    .fields = {FIELD(slots_type, positions, 0), FIELD(slots_type, block_table, OWN_ROWS),
               FIELD(slots_type, sequences, OPTIONAL),
               FIELD(slots_type, indices, OUTPUT | OPTIONAL | DENSE_ROWS),
               FIELD(slots_type, lengths, OUTPUT | OPTIONAL),
               FIELD(slots_type, slots, OUTPUT | OPTIONAL)},
};

static void *pools_example(void) {
  const fm_expand_pools_args args = pools_args(30, 9, 16, 7);
  return scope_copy(&args, sizeof args);
}

WRAP_ENTRY_POINTS(fm_expand_pools)
const operation expand_pools_op = {
    ENTRY_POINTS(fm_expand_pools),
    .example = pools_example,
    .fields = {FIELD(fm_expand_pools_args, pools, 0), FIELD(fm_expand_pools_args, positions, 0),
               FIELD(fm_expand_pools_args, block_table, OWN_ROWS),
               FIELD(fm_expand_pools_args, sequences, OPTIONAL),
               FIELD(fm_expand_pools_args, indices, OUTPUT | DENSE_ROWS)},
};

static bool sm90_takes(const void *any) {
  const type *args = any;
  const fm_paged_indexer_topk_args indexer = indexer_of(args);
  const fm_sparse_attention_args attention = {.q = args->q,
                                              .kv = args->kv,
                                              .extra_kv = args->window_kv,
                                              .out = args->out,
                                              .format = args->format,
                                              .extra_format = args->window_format};
  return sparse_attention_op.sm90_takes(&attention) &&
         (!args->topk || paged_topk_op.sm90_takes(&indexer));
}

static void *step_example(void) {
  layer kind = csa_layer;
  kind.indexer = (pairing){FP8, FP8};
  type args = step_args(kind, 3, 4, 40);
  args.sequences = mixed_sequences(12, 3);
  return scope_copy(&args, sizeof args);
}

#define CACHE (DENSE_ROWS | KV_CACHE)

WRAP_ENTRY_POINTS(fm_sparse_step)
const operation sparse_step_op = {
    ENTRY_POINTS(fm_sparse_step),
    .sm90_takes = sm90_takes,
    .first_args_size = offsetof(type, format),
    .example = step_example,
    .fields = {FIELD(type, q, DENSE_ROWS), FIELD(type, positions, 0),
               FIELD(type, sequences, OPTIONAL), FIELD(type, kv, CACHE),
               FIELD(type, block_table, 0), FIELD(type, index_q, DENSE_ROWS),
               FIELD(type, index_q_scale, OPTIONAL | DENSE_IF_U8), FIELD(type, index_weights, 0),
               FIELD(type, index_cache, DENSE_ROWS | PAGES),
               FIELD(type, window_kv, CACHE | OWN_ROWS), FIELD(type, window_block_table, 0),
               FIELD(type, sink, OPTIONAL), FIELD(type, out, OUTPUT | DENSE_ROWS),
               FIELD(type, lse, OUTPUT | OPTIONAL),
               FIELD(type, indices, OUTPUT | OPTIONAL | DENSE_ROWS)},
};
