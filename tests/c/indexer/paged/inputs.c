/* Builds the paged indexer's arguments. */
#include "fixture.h"

enum { MOST_SLOTS = 1 << 16 };

const pairing pairings[] = {{FP8, FP8}, {BF16, BF16}, {FP4, FP4}, {FP8, FP4}, {BF16, FP4}};

static void deal_pages(const fm_tensor *table, int64_t pages) {
  int32_t *entries = table->data;
  for (int64_t i = 0, count = element_count(table); i < count; i++) {
    const int64_t other = random_between(0, i);
    entries[i] = entries[other];
    entries[other] = (int32_t)(1 + i % (pages - 1));
  }
}

static paged_inputs new_inputs(paged_shape shape, bool integers) {
  const int64_t queries = shape.sequences * shape.next_n;
  const int64_t max_pages = (shape.keys + shape.page_size - 1) / shape.page_size;
  const int64_t pages = 1 + min(shape.sequences * max_pages, MOST_SLOTS / shape.page_size);
  const paged_inputs in = {
      .q = vectors_new(shape.formats.q, queries, shape.heads, shape.dim),
      .keys = vectors_new(shape.formats.keys, pages * shape.page_size, 0, shape.dim),
      .weights = TENSOR(FM_F32, queries, shape.heads),
      .block_table = TENSOR(FM_I32, shape.sequences, max_pages),
      .lengths = TENSOR(FM_I32, queries),
      .page_size = shape.page_size,
      .columns = max_pages * shape.page_size};
  vectors_fill(&in.q, integers);
  vectors_fill(&in.keys, integers);
  if (integers)
    fill_integers(&in.weights, -3, 3);
  else
    fill_normal(&in.weights);
  deal_pages(&in.block_table, pages);
  fill(&in.lengths, (double)in.columns);
  return in;
}

paged_inputs paged_normal(paged_shape shape) { return new_inputs(shape, false); }
paged_inputs paged_integers(paged_shape shape) { return new_inputs(shape, true); }

int64_t table_keys(const paged_inputs *in) { return in->block_table.shape[1] * in->page_size; }
static int64_t slot_count(const paged_inputs *in) { return in->keys.elements.shape[0]; }
static int64_t page_count(const paged_inputs *in) { return slot_count(in) / in->page_size; }
static int64_t next_n_of(const paged_inputs *in) {
  return query_count(in) / in->block_table.shape[0];
}

static int64_t sequence_of(const paged_inputs *in, int64_t query) {
  return is_present(&in->sequences) ? (int64_t)get(&in->sequences, query) : query / next_n_of(in);
}

static range paged_range(const void *any, int64_t query) {
  const paged_inputs *in = any;
  return (range){0, clamp((int64_t)get(&in->lengths, query), 0, table_keys(in))};
}

/* The index in the table of a key's page, or -1 if its sequence does not exist. */
static int64_t entry_of(const paged_inputs *in, int64_t query, int64_t position) {
  const int64_t sequence = sequence_of(in, query);
  if (sequence < 0 || sequence >= in->block_table.shape[0])
    return -1;
  return sequence * in->block_table.shape[1] + position / in->page_size;
}

static int64_t paged_slot(const void *any, int64_t query, int64_t position) {
  const paged_inputs *in = any;
  const int64_t entry = entry_of(in, query, position);
  const int64_t first = entry < 0 ? -1 : (int64_t)get(&in->block_table, entry) * in->page_size;
  return first < 0 || first >= slot_count(in) ? -1 : first + position % in->page_size;
}

key_map paged_map(const paged_inputs *in) { return (key_map){in, paged_range, paged_slot}; }

void set_sequence_length(const paged_inputs *in, int64_t sequence, int64_t length) {
  const int64_t next_n = next_n_of(in);
  for (int64_t back = 0; back < next_n; back++)
    set(&in->lengths, (sequence + 1) * next_n - 1 - back, (double)max(length - back, INT32_MIN));
}

void set_ragged_lengths(const paged_inputs *in) {
  const int64_t keys = table_keys(in), sequences = in->block_table.shape[0];
  const int64_t edges[] = {keys, random_between(0, keys), 0, INT32_MAX, INT32_MIN, 1, keys + 1, -1};
  for (int64_t i = 0; i < sequences; i++)
    set_sequence_length(in, sequences - 1 - i,
                        i < COUNT(edges) ? edges[i]
                                         : random_between(0, keys) >> random_between(0, 4));
}

/* A number outside [0, count). */
static double invalid_number(int64_t count) {
  const int64_t numbers[] = {-1, count, count + 1, INT32_MAX, INT32_MIN, 1 << 30};
  return (double)numbers[random_between(0, COUNT(numbers) - 1)];
}

void scramble_sequences(paged_inputs *in) {
  const int64_t count = in->block_table.shape[0];
  in->sequences = TENSOR(FM_I32, query_count(in));
  fill_integers(&in->lengths, -2, table_keys(in) + 2);
  for (int64_t t = 0, runs = 0; t < query_count(in); runs++) {
    const double sequence =
        runs % 5 == 1 ? invalid_number(count) : (double)random_between(0, count - 1);
    for (int64_t left = random_between(1, runs % 3 == 2 ? 11 : 2); left && t < query_count(in);
         left--)
      set(&in->sequences, t++, sequence);
  }
}

void invalidate_pages(const paged_inputs *in) {
  for (int64_t i = 0; i < element_count(&in->block_table); i++)
    if (random_between(0, 3) == 0)
      set(&in->block_table, i, invalid_number(page_count(in)));
}

void poison_unused(const paged_inputs *in) {
  const int64_t entries = element_count(&in->block_table);
  bool *entry_needed = scope_alloc((size_t)entries * sizeof(bool));
  int64_t *keys_seen = scope_alloc((size_t)page_count(in) * sizeof(int64_t));
  for (int64_t t = 0; t < query_count(in); t++) {
    const int64_t length = paged_range(in, t).end;
    for (int64_t s = 0; s < length && entry_of(in, t, s) >= 0; s += in->page_size) {
      const int64_t slot = paged_slot(in, t, s), page = slot / in->page_size;
      entry_needed[entry_of(in, t, s)] = true;
      if (slot >= 0)
        keys_seen[page] = max(keys_seen[page], length - s);
    }
  }
  for (int64_t slot = 0; slot < slot_count(in); slot++)
    if (slot % in->page_size >= keys_seen[slot / in->page_size])
      vectors_fill_bytes(&in->keys, slot, 0xff);
  for (int64_t i = 0; i < entries; i++)
    if (!entry_needed[i])
      set(&in->block_table, i, i % 2 ? 0 : invalid_number(page_count(in)));
}

paged_inputs make_ragged(paged_inputs in) {
  set_ragged_lengths(&in);
  poison_unused(&in);
  return in;
}

paged_inputs take_paged_queries(const paged_inputs *in, const int64_t *queries, int64_t count) {
  paged_inputs taken = *in;
  fm_tensor *per_query[] = {&taken.q.elements, &taken.q.scales, &taken.weights, &taken.lengths};
  for (int i = 0; i < COUNT(per_query); i++)
    *per_query[i] = tensor_take_rows(per_query[i], queries, count);
  taken.sequences = TENSOR(FM_I32, count);
  for (int64_t i = 0; i < count; i++)
    set(&taken.sequences, i, (double)sequence_of(in, queries[i]));
  return taken;
}

static fm_tensor lay_out_pages(const paged_inputs *in) {
  const fm_tensor cache = cache_new(&in->keys, page_count(in), in->page_size, 0);
  for (int64_t slot = 0; slot < slot_count(in); slot++)
    cache_put(&cache, slot, &in->keys, slot);
  return cache;
}

#define INPUTS_FROM(in)                                                                  \
  .q = (in)->q.elements, .cache = lay_out_pages(in), .weights = (in)->weights,           \
  .q_scale = (in)->q.scales, .block_table = (in)->block_table, .lengths = (in)->lengths, \
  .sequences = (in)->sequences

fm_paged_indexer_scores_args paged_scores_args(const paged_inputs *in) {
  return (fm_paged_indexer_scores_args){.struct_size = sizeof(fm_paged_indexer_scores_args),
                                        INPUTS_FROM(in),
                                        .scores = TENSOR(FM_F32, query_count(in), in->columns),
                                        .keep_outside = in->keep_outside};
}

fm_paged_indexer_topk_args paged_topk_args(const paged_inputs *in, int64_t topk, bool with_values) {
  fm_paged_indexer_topk_args args = {.struct_size = sizeof args,
                                     INPUTS_FROM(in),
                                     .indices = TENSOR(FM_I32, query_count(in), topk)};
  if (with_values)
    args.values = TENSOR(FM_F32, query_count(in), topk);
  return args;
}

double paged_work(const paged_inputs *in) {
  int64_t keys = 0;
  for (int64_t t = 0; t < query_count(in); t++)
    keys += paged_range(in, t).end;
  return (double)(keys * in->weights.shape[1] * dim_of(&in->q));
}

void describe_paged(const paged_inputs *in, const char *note) {
  describe_case("%s q, %s pages of %" PRId64 ", T=%" PRId64 " B=%" PRId64 " keys=%" PRId64
                " S=%" PRId64 " H=%" PRId64 " D=%" PRId64 "%s %s",
                format_name(format_of(&in->q)), format_name(format_of(&in->keys)), in->page_size,
                query_count(in), in->block_table.shape[0], table_keys(in), in->columns,
                in->weights.shape[1], dim_of(&in->q),
                is_present(&in->sequences) ? " sequences" : "", note ? note : "");
}
