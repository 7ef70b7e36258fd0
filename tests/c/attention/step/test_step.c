/* A step against its parts, run one by one on the same back end over lists worked out here. */
#include "fixture.h"

#include "attention/sparse/fixture.h"
#include "core/examples.h"

#include <string.h>

typedef fm_sparse_step_args type;

static fm_recent_slots_args list_of(const type *args, bool of_window) {
  const fm_tensor *cache = of_window ? &args->window_kv : &args->kv;
  fm_recent_slots_args list = {.positions = tensor_copy(&args->positions),
                               .block_table =
                                   of_window ? args->window_block_table : args->block_table,
                               .sequences = args->sequences,
                               .page_size = cache->shape[1],
                               .ratio = of_window ? 1 : args->ratio};
  if (of_window)
    return worked_out_slots(list, args->window);
  /* Past the table's end, "all entries" are still the first ones. */
  const int64_t capacity = list.block_table.shape[1] * list.page_size;
  for (int64_t t = 0; t < list.positions.shape[0]; t++)
    if (get(&list.positions, t) < 1 << 30)
      set(&list.positions, t, fmin(get(&list.positions, t), (double)(capacity * list.ratio - 1)));
  return worked_out_slots(list, capacity);
}

static bool run_parts(const type *args) {
  fm_sparse_attention_args attention = {.struct_size = sizeof attention,
                                        .q = args->q,
                                        .sink = args->sink,
                                        .out = args->out,
                                        .lse = args->lse,
                                        .scale = args->scale,
                                        .batch_invariant = args->batch_invariant};
  const fm_tensor *caches[] = {&args->kv, &args->window_kv};
  for (int i = 0, used = 0; i < COUNT(caches); i++) {
    if (!is_present(caches[i]))
      continue;
    const fm_recent_slots_args slots = list_of(args, i);
    const sparse_list list = list_in(&attention, used++);
    *list.kv = *caches[i];
    *list.format = i ? args->window_format : args->format;
    *list.indices = slots.indices;
    *list.lengths = slots.lengths;
  }
  if (args->topk) {
    fm_paged_indexer_topk_args indexer = indexer_of(args);
    indexer.lengths = attention.lengths;
    indexer.indices = attention.indices =
        is_present(&args->indices) ? args->indices : TENSOR(FM_I32, args->q.shape[0], args->topk);
    if (!run_once(&paged_topk_op, &indexer, (call_options){0}))
      return false;
  }
  return run_once(&sparse_attention_op, &attention, (call_options){0});
}

static void check_step(const type *args, const char *name, layout arrangement) {
  const type *expected = with_own_outputs(&sparse_step_op, args);
  describe_case("%s T=%" PRId64 " batch_invariant=%" PRId64 " %s", name, args->q.shape[0],
                args->batch_invariant, layout_name(arrangement));
  FOR_EACH_BACKEND(0)
    if (run(&sparse_step_op, args, arrangement) && EXPECT(run_parts(expected)))
      expect_same_outputs(&sparse_step_op, args, expected, "against its parts");
}

static const layer *const layers[] = {&v32_layer, &sliding_layer, &csa_layer, &hca_layer};

TEST(step_takes_a_format_for_each_cache, 0) {
  layer kind = csa_layer;
  kind.rows = ROWS_V41;
  type args = step_args(kind, 2, 3, 45);
  const fm_tensor entries = decoded_rows(&args.kv, args.format);
  args.kv = encoded_rows(&entries, ROWS_V41_FP4_PLANAR, args.kv.shape[1]);
  args.format = FM_KV_V41_FP4_PLANAR;
  check_step(&args, "FP4 entries", DENSE);
  kind = sliding_layer;
  kind.rows = ROWS_V41_PLANAR;
  args = step_args(kind, 2, 3, 45);
  check_step(&args, "a window alone", DENSE);
}

TEST(step_equals_its_parts_in_every_layer, QUICK) {
  for (int i = 0; i < COUNT(layers); i++) {
    type args = step_args(*layers[i], 4, 4, 45);
    check_step(&args, layers[i]->name, DENSE);
    args.sequences = mixed_sequences(16, 4);
    args.batch_invariant = 1;
    check_step(&args, layers[i]->name, (layout)(PADDED + i));
  }
}

TEST(step_needs_no_optional_tensor, 0) {
  layer kind = csa_layer;
  kind.indexer = (pairing){BF16, BF16};
  type args = step_args(kind, 3, 2, 45);
  args.sink = args.lse = args.indices = (fm_tensor){0};
  check_step(&args, "bf16 indexer", DENSE);
}

TEST(step_takes_lists_of_the_models_lengths, 0) {
  const layer kinds[] = {{"V3.2", 576, ROWS_V32, 1, 2048, 0, {FP8, FP8}},
                         {"CSA", 512, ROWS_V4, 4, 512, 128, {FP8, FP4}},
                         {"HCA", 512, ROWS_V4, 128, 0, 128, {FP8, FP8}}};
  for (int i = 0; i < COUNT(kinds); i++) {
    const type args = step_args(kinds[i], 2, 1, kinds[i].topk + 300);
    check_step(&args, kinds[i].name, DENSE);
  }
}

TEST(step_accepts_no_queries_and_no_pages, 0) {
  for (int i = 0; i < COUNT(layers); i++) {
    const type no_queries = step_args(*layers[i], 2, 0, 20);
    check_step(&no_queries, layers[i]->name, DENSE);
    const type no_pages = step_args(*layers[i], 2, 2, 0);
    check_step(&no_pages, layers[i]->name, DENSE);
  }
}

static void check_split_rows(const operation *op, const void *args) {
  const call *prepared = prepare_example(op, args, (call_options){0});
  type *placed = prepared->args;
  fm_tensor *per_query[] = {&placed->q,       &placed->positions,     &placed->sequences,
                            &placed->index_q, &placed->index_q_scale, &placed->index_weights,
                            &placed->out,     &placed->lse,           &placed->indices};
  for (int i = 0; i < COUNT(per_query); i++)
    tensor_split_rows(per_query[i], 6);
  EXPECT_OK(call_launch(prepared));
  expect_plain_result(prepared, args, "with T as two dimensions");
}

TEST(step_takes_split_rows, 0) { check_example(&sparse_step_op, check_split_rows); }

static void check_arguments(const operation *op, const void *args) {
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(type, scale, 0, FM_INVALID_ARGUMENT, "scale");
  EXPECT(strstr(fm_last_error(), "fm_sparse_step: scale: expected") == fm_last_error());
  EXPECT_REFUSAL_WITH(type, index_q.dtype, FM_BF16, FM_INVALID_ARGUMENT, "index_q");
  EXPECT(strcmp(fm_last_error(), "fm_sparse_step: index_q: expected dtype e4m3 as the keys in "
                                 "index_cache have, got bf16") == 0);
  EXPECT_REFUSAL_WITH(type, index_cache.shape[1], 8, FM_INVALID_ARGUMENT, "index_cache");
  EXPECT_REFUSAL_WITH(type, index_cache.shape[2], 128, FM_INVALID_ARGUMENT, "index_cache");
  EXPECT_REFUSAL_WITH(type, window_kv.shape[2], 656, FM_INVALID_ARGUMENT, "window_kv");
  EXPECT_REFUSAL_WITH(type, out.shape[2], 0, FM_INVALID_ARGUMENT, "out");
  EXPECT_REFUSAL_WITH(type, ratio, -4, FM_INVALID_ARGUMENT, "ratio");
  EXPECT_REFUSAL_WITH(type, topk, 0, FM_INVALID_ARGUMENT, "topk");
  EXPECT_REFUSAL_WITH(type, topk, 13, FM_INVALID_ARGUMENT, "indices");
  EXPECT_REFUSAL_WITH(type, topk, (1 << 24) + 1, FM_UNSUPPORTED, "topk");
  EXPECT_REFUSAL_WITH(type, window, 0, FM_INVALID_ARGUMENT, "window");
  EXPECT_REFUSAL_WITH(type, window, (1 << 30) + 1, FM_UNSUPPORTED, "window");

  type *placed = prepared->args;
  const fm_tensor none = {0};
  placed->sequences = none;
  tensor_split_rows(&placed->index_weights, 4);
  expect_refusal(prepared, FM_INVALID_ARGUMENT, "block_table");
  placed->index_q = placed->index_q_scale = placed->index_weights = placed->index_cache = none;
  placed->indices = none;
  expect_refusal(prepared, FM_INVALID_ARGUMENT, "index_q"); /* topk is left */
  placed->topk = 0;
  placed->kv = placed->block_table = none;
  expect_refusal(prepared, FM_INVALID_ARGUMENT, "kv"); /* and ratio */
  placed->ratio = 0;
  placed->window_kv = placed->window_block_table = none;
  expect_refusal(prepared, FM_INVALID_ARGUMENT, "window_kv");
  EXPECT_REFUSAL_WITH(type, window, 0, FM_INVALID_ARGUMENT, "kv");
}

TEST(step_refuses_by_its_own_names, 0) { check_example(&sparse_step_op, check_arguments); }

TEST(step_refuses_lists_that_no_workspace_could_hold, 0) {
  type args = step_args(sliding_layer, 1, 1, 8);
  args.q.shape[0] = args.positions.shape[0] = args.out.shape[0] = args.lse.shape[0] = 1 << 20;
  args.window = 1 << 20;
  size_t bytes = 0;
  const fm_context reference = {.struct_size = sizeof reference, .backend = FM_BACKEND_REFERENCE};
  EXPECT_OK(fm_sparse_step_workspace(&args, &reference, &bytes));
  EXPECT(bytes > (size_t)4 << 40);
  args.window++;
  EXPECT(fm_sparse_step_workspace(&args, &reference, &bytes) == FM_UNSUPPORTED);
  EXPECT(strstr(fm_last_error(), "window: "));
}
