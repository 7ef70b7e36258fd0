/* Append and gather, as the harness sees them. */
#include "fixture.h"

static void *append_example(void) {
  const fm_kv_append_args args = append_args((kv_shape){ROWS_V32, 576, 4}, FM_BF16, 70, 64);
  mask_some_slots(&args.slots, &args.cache);
  return scope_copy(&args, sizeof args);
}

static void *gather_example(void) {
  const fm_kv_gather_args args = gather_args((kv_shape){ROWS_V4, 512, 6}, 40, 70);
  mask_some_slots(&args.slots, &args.cache);
  return scope_copy(&args, sizeof args);
}

WRAP_ENTRY_POINTS(fm_kv_append)
const operation kv_append_op = {
    ENTRY_POINTS(fm_kv_append),
    .example = append_example,
    .fields = {FIELD(fm_kv_append_args, x, DENSE_ROWS),
               FIELD(fm_kv_append_args, tail, OPTIONAL | DENSE_ROWS),
               FIELD(fm_kv_append_args, slots, 0),
               FIELD(fm_kv_append_args, cache, OUTPUT | KV_CACHE | DENSE_ROWS | OWN_ROWS)},
};

WRAP_ENTRY_POINTS(fm_kv_gather)
const operation kv_gather_op = {
    ENTRY_POINTS(fm_kv_gather),
    .example = gather_example,
    .fields = {FIELD(fm_kv_gather_args, cache, KV_CACHE | DENSE_ROWS | OWN_ROWS),
               FIELD(fm_kv_gather_args, slots, 0),
               FIELD(fm_kv_gather_args, out, OUTPUT | DENSE_ROWS)},
};
