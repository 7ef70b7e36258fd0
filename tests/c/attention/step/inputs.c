/* Builds the arguments of the lists and of a step. */
#include "fixture.h"

enum { HEADS = 3, INDEX_HEADS = 4, INDEX_DIM = 128, PAGE_SIZE = 16, WINDOW_PAGE_SIZE = 6 };

const layer v32_layer = {"V3.2", 576, ROWS_V32, 1, 24, 0, {FP8, FP8}};
const layer sliding_layer = {"sliding", 512, ROWS_V4, 0, 0, 20, {FP8, FP8}};
const layer csa_layer = {"CSA", 512, ROWS_V4, 4, 12, 20, {FP4, FP4}};
const layer hca_layer = {"HCA", 512, ROWS_BF16, 128, 0, 20, {FP8, FP8}};

/* Replaces about one element in `period`. */
static fm_tensor spoiled(fm_tensor numbers, int64_t past_the_last, int period) {
  const double outside[] = {-1, (double)past_the_last, INT32_MIN, INT32_MAX};
  for (int64_t i = 0; i < element_count(&numbers); i++)
    if (random_between(1, period) == 1)
      set(&numbers, i, outside[random_between(0, COUNT(outside) - 1)]);
  return numbers;
}

fm_tensor mixed_positions(int64_t tokens, int64_t most) {
  const fm_tensor positions = TENSOR(FM_I32, tokens);
  fill_integers(&positions, 0, most);
  spoiled(positions, 1 << 30, 10);
  const int64_t edges[] = {most, 0, 3, -1, 127, 2, (1 << 30) - 1};
  for (int64_t t = 0; t < min(tokens / 2 + tokens % 2, COUNT(edges)); t++)
    set(&positions, t, (double)edges[t]);
  return positions;
}

fm_tensor mixed_sequences(int64_t tokens, int64_t count) {
  const fm_tensor sequences = TENSOR(FM_I32, tokens);
  fill_integers(&sequences, 0, count - 1);
  return spoiled(sequences, count, 8);
}

fm_tensor mixed_table(int64_t sequences, int64_t max_pages, int64_t pages) {
  const fm_tensor table = TENSOR(FM_I32, sequences, max_pages);
  fill_integers(&table, 0, pages - 1);
  return spoiled(table, pages, 10);
}

fm_expand_pools_args pools_args(int tokens, int count, int ratio, int page_size) {
  const int64_t pools = 2 * count + 3;
  fm_expand_pools_args args = {.struct_size = sizeof args,
                               .pools = mixed_table(tokens, count, pools),
                               .positions = mixed_positions(tokens, pools * ratio),
                               .indices = TENSOR(FM_I32, tokens, (count + 1) * ratio - 1),
                               .page_size = page_size,
                               .ratio = ratio};
  if (page_size) {
    args.block_table = mixed_table(3, (pools - 1) * ratio / page_size, 50);
    args.sequences = mixed_sequences(tokens, 3);
  }
  return args;
}

static fm_tensor normal(fm_tensor tensor) {
  fill_normal(&tensor);
  return tensor;
}

static fm_tensor normal_cache(layer kind, int64_t pages, int64_t page_size) {
  const fm_tensor rows = normal(TENSOR(FM_BF16, pages * page_size, kind.dim));
  return encoded_rows(&rows, kind.rows, page_size);
}

/* Of integers, so that every back end and layout makes the same choice. */
static void add_indexer(fm_sparse_step_args *args, layer kind) {
  const int64_t tokens = args->q.shape[0], pages = args->kv.shape[0];
  const vectors q = vectors_new(kind.indexer.q, tokens, INDEX_HEADS, INDEX_DIM);
  const vectors keys = vectors_new(kind.indexer.keys, pages * PAGE_SIZE, 0, INDEX_DIM);
  vectors_fill(&q, true);
  vectors_fill(&keys, true);
  args->index_q = q.elements;
  args->index_q_scale = q.scales;
  args->index_weights = TENSOR(FM_F32, tokens, INDEX_HEADS);
  fill_integers(&args->index_weights, -3, 3);
  args->index_cache = cache_new(&keys, pages, PAGE_SIZE, 0);
  for (int64_t slot = 0; slot < pages * PAGE_SIZE; slot++)
    cache_put(&args->index_cache, slot, &keys, slot);
  args->indices = TENSOR(FM_I32, tokens, kind.topk);
}

fm_sparse_step_args step_args(layer kind, int sequences, int next_n, int entries) {
  const int64_t tokens = sequences * next_n, length = entries * max(kind.ratio, 1);
  fm_sparse_step_args args = {.struct_size = sizeof args,
                              .q = normal(TENSOR(FM_BF16, tokens, HEADS, kind.dim)),
                              .positions = mixed_positions(tokens, max(length - 1, 0)),
                              .sink = normal(TENSOR(FM_F32, HEADS)),
                              .out = TENSOR(FM_BF16, tokens, HEADS, 512),
                              .lse = TENSOR(FM_F32, tokens, HEADS),
                              .scale = 1 / sqrt(kind.dim),
                              .ratio = kind.ratio,
                              .topk = kind.topk,
                              .window = kind.window};
  if (kind.ratio) {
    const int64_t max_pages = (entries + PAGE_SIZE - 1) / PAGE_SIZE, pages = min(max_pages + 2, 9);
    args.kv = normal_cache(kind, pages, PAGE_SIZE);
    args.format = named_format(kind.rows);
    args.block_table = mixed_table(sequences, max_pages, pages);
  }
  if (kind.topk)
    add_indexer(&args, kind);
  if (kind.window) {
    args.window_kv = normal_cache(kind, 7, WINDOW_PAGE_SIZE);
    args.window_format = named_format(kind.rows);
    args.window_block_table = mixed_table(sequences, length / WINDOW_PAGE_SIZE + 1, 7);
  }
  return args;
}

fm_paged_indexer_topk_args indexer_of(const fm_sparse_step_args *args) {
  return (fm_paged_indexer_topk_args){.struct_size = sizeof(fm_paged_indexer_topk_args),
                                      .q = args->index_q,
                                      .cache = args->index_cache,
                                      .weights = args->index_weights,
                                      .q_scale = args->index_q_scale,
                                      .block_table = args->block_table,
                                      .sequences = args->sequences,
                                      .slots = 1};
}
