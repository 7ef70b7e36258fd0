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

static void *e4m3_append_example(void) {
  const fm_kv_append_args args = append_args((kv_shape){ROWS_E4M3, 72, 4}, FM_BF16, 70, 8);
  return scope_copy(&args, sizeof args);
}

static void *e4m3_gather_example(void) {
  const fm_kv_gather_args args = gather_args((kv_shape){ROWS_E4M3, 72, 6}, 40, 70);
  return scope_copy(&args, sizeof args);
}

#define APPEND_FIELDS                                                                             \
  FIELD(fm_kv_append_args, x, DENSE_ROWS), FIELD(fm_kv_append_args, tail, OPTIONAL | DENSE_ROWS), \
      FIELD(fm_kv_append_args, slots, 0),                                                         \
      FIELD(fm_kv_append_args, cache, OUTPUT | KV_CACHE | DENSE_ROWS | OWN_ROWS)
#define GATHER_FIELDS                                                \
  FIELD(fm_kv_gather_args, cache, KV_CACHE | DENSE_ROWS | OWN_ROWS), \
      FIELD(fm_kv_gather_args, slots, 0), FIELD(fm_kv_gather_args, out, OUTPUT | DENSE_ROWS)

WRAP_ENTRY_POINTS(fm_kv_append)
const operation kv_append_op = {
    ENTRY_POINTS(fm_kv_append),
    .first_args_size = offsetof(fm_kv_append_args, format),
    .example = append_example,
    .fields = {APPEND_FIELDS},
};
const operation e4m3_append_op = {
    ENTRY_POINTS(fm_kv_append),
    .first_args_size = offsetof(fm_kv_append_args, format),
    .example = e4m3_append_example,
    .fields = {APPEND_FIELDS, FIELD(fm_kv_append_args, scale, 0)},
};

WRAP_ENTRY_POINTS(fm_kv_gather)
const operation kv_gather_op = {
    ENTRY_POINTS(fm_kv_gather),
    .first_args_size = offsetof(fm_kv_gather_args, format),
    .example = gather_example,
    .fields = {GATHER_FIELDS},
};
const operation e4m3_gather_op = {
    ENTRY_POINTS(fm_kv_gather),
    .first_args_size = offsetof(fm_kv_gather_args, format),
    .example = e4m3_gather_example,
    .fields = {GATHER_FIELDS, FIELD(fm_kv_gather_args, scale, 0)},
};
