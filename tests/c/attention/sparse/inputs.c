/* Builds sparse attention's arguments. */
#include "fixture.h"

#include <string.h>

const sparse_caches lone_caches[LONE_CACHES] = {
    {576, 1, {{ROWS_V32, 64}}},     {512, 1, {{ROWS_V4, 64}}},  {576, 1, {{ROWS_BF16, 16}}},
    {576, 1, {{ROWS_V32_ANY, 16}}}, {512, 1, {{ROWS_BF16, 0}}},
};

const sparse_caches cache_pairs[CACHE_PAIRS] = {
    {512, 2, {{ROWS_V4, 64}, {ROWS_V4, 2}}},     {576, 2, {{ROWS_V32_ANY, 16}, {ROWS_BF16, 5}}},
    {512, 2, {{ROWS_BF16, 7}, {ROWS_V4, 6}}},    {576, 2, {{ROWS_V32, 64}, {ROWS_V32_ANY, 3}}},
    {512, 2, {{ROWS_V4, 4}, {ROWS_BF16, 0}}},    {576, 2, {{ROWS_BF16, 0}, {ROWS_V32, 1}}},
    {512, 2, {{ROWS_BF16, 64}, {ROWS_BF16, 3}}}, {576, 2, {{ROWS_BF16, 2}, {ROWS_BF16, 16}}},
};

const sparse_caches e4m3_caches[E4M3_CACHES] = {
    {576, 1, {{ROWS_E4M3, 0}}},
    {512, 1, {{ROWS_E4M3, 64}}},
    {576, 2, {{ROWS_E4M3, 7}, {ROWS_E4M3, 0}}},
    {512, 2, {{ROWS_E4M3, 0}, {ROWS_E4M3, 2}}},
};

const sparse_caches named_caches[NAMED_CACHES] = {
    {512, 1, {{ROWS_V41, 64}}},
    {512, 1, {{ROWS_V41_FP4, 0}}},
    {512, 1, {{ROWS_V41_PLANAR, 5}}},
    {512, 1, {{ROWS_V41_FP4_PLANAR, 16}}},
    {512, 1, {{ROWS_V32_NO_ROPE, 3}}},
    {512, 2, {{ROWS_V41, 16}, {ROWS_V41_FP4, 7}}},
    {512, 2, {{ROWS_V41_FP4_PLANAR, 3}, {ROWS_V41_PLANAR, 64}}},
    {512, 2, {{ROWS_V4, 4}, {ROWS_V41_FP4, 2}}},
};

/* Each run of the last dimension is a random stretch of one pool: far cheaper than drawing it. */
static void fill_from_pool(const fm_tensor *tensor) {
  const int64_t width = tensor->shape[tensor->ndim - 1], count = element_count(tensor);
  const int64_t starts = min(count, 1 << 16);
  const fm_tensor pool = TENSOR(FM_BF16, starts + width);
  fill_normal(&pool);
  for (int64_t i = 0; i < count; i += width)
    memcpy((uint16_t *)tensor->data + i, (uint16_t *)pool.data + random_between(0, starts),
           (size_t)width * sizeof(uint16_t));
}

static void make_list(sparse_list list, sparse_shape shape) {
  *list.kv = TENSOR(FM_BF16, shape.keys, shape.dim);
  *list.indices = TENSOR(FM_I32, shape.queries, shape.list_length);
  fill_from_pool(list.kv);
  fill_integers(list.indices, 0, shape.keys - 1);
}

fm_sparse_attention_args sparse_args(sparse_shape shape) {
  fm_sparse_attention_args args = {.struct_size = sizeof args,
                                   .q = TENSOR(FM_BF16, shape.queries, shape.heads, shape.dim),
                                   .out =
                                       TENSOR(FM_BF16, shape.queries, shape.heads, shape.value_dim),
                                   .lse = TENSOR(FM_F32, shape.queries, shape.heads),
                                   .scale = 1 / sqrt(shape.dim)};
  fill_from_pool(&args.q);
  make_list(list_in(&args, 0), shape);
  return args;
}

fm_sparse_attention_args cached_args(cached_shape shape, int keys) {
  sparse_shape plain = {shape.queries, keys, shape.heads, shape.caches.dim, 512, shape.entries[0]};
  fm_sparse_attention_args args = sparse_args(plain);
  plain.keys -= plain.keys / 3;
  plain.list_length = shape.entries[1];
  if (shape.caches.count == 2)
    make_list(list_in(&args, 1), plain);
  for (int i = 0; i < shape.caches.count; i++) {
    fm_tensor *kv = list_in(&args, i).kv;
    *kv = encoded_rows(kv, shape.caches.of[i].format, shape.caches.of[i].page_size);
    *list_in(&args, i).format = named_format(shape.caches.of[i].format);
  }
  if (shape.caches.of[0].format == ROWS_E4M3) {
    args.q = e4m3_codes(&args.q);
    set_scales(&args, 1.5 * E4M3_SCALE, E4M3_SCALE / 1.5);
  }
  return args;
}

void set_scales(fm_sparse_attention_args *args, double q_scale, double kv_scale) {
  args->q_scale = TENSOR(FM_F32, 1);
  args->kv_scale = TENSOR(FM_F32, 1);
  fill(&args->q_scale, q_scale);
  fill(&args->kv_scale, kv_scale);
}

fm_sparse_attention_args masked_cached_args(cached_shape shape) {
  fm_sparse_attention_args args = cached_args(shape, 135);
  add_masks_and_sink(&args);
  return args;
}

sparse_list list_in(const fm_sparse_attention_args *args, int which) {
  fm_sparse_attention_args *own = (fm_sparse_attention_args *)args;
  return which ? (sparse_list){&own->extra_kv, &own->extra_indices, &own->extra_lengths,
                               &own->extra_format}
               : (sparse_list){&own->kv, &own->indices, &own->lengths, &own->format};
}

int list_count(const fm_sparse_attention_args *args) { return 1 + is_present(&args->extra_kv); }

void add_invalid_indices(const fm_sparse_attention_args *args) {
  for (int which = 0; which < list_count(args); which++) {
    const sparse_list list = list_in(args, which);
    const double invalid[] = {-1, -2, (double)slots_in(list.kv), INT32_MAX, INT32_MIN};
    for (int64_t i = 0; i < element_count(list.indices); i++)
      if (random_between(0, 4) == 0)
        set(list.indices, i, invalid[random_between(0, COUNT(invalid) - 1)]);
  }
}

void add_lengths(fm_sparse_attention_args *args) {
  for (int which = 0; which < list_count(args); which++) {
    const sparse_list list = list_in(args, which);
    const int64_t most = list.indices->shape[1];
    const int64_t edges[2][5] = {{most, INT32_MAX, 0, INT32_MIN, 1}, {INT32_MAX, -1, most, 0, 1}};
    *list.lengths = TENSOR(FM_I32, args->q.shape[0]);
    for (int64_t t = 0; t < args->q.shape[0]; t++)
      set(list.lengths, t, (double)(t < COUNT(*edges) ? edges[which][t] : random_between(0, most)));
  }
}

void add_sink(fm_sparse_attention_args *args) {
  args->sink = TENSOR(FM_F32, args->q.shape[1]);
  fill_uniform(&args->sink, -2, 8);
}

void add_masks_and_sink(fm_sparse_attention_args *args) {
  add_invalid_indices(args);
  add_lengths(args);
  add_sink(args);
}

static int64_t draw_length(length_pattern pattern, int64_t most, bool chosen) {
  const int64_t kind = chosen ? 7 : random_between(0, 7);
  switch (pattern) {
  case RAGGED:
    if (kind < 3)
      return kind ? random_between(0, most / 64) * 64 + random_between(-1, 1) : 0;
    return random_between(chosen ? most / 2 : 0, most);
  case ONE_LONG:
    return chosen ? most : 0;
  case MOSTLY_FEW:
    return kind == 7 ? most : kind % 2 * kind;
  default:
    return pattern == ALL_WHOLE ? most : 0;
  }
}

void set_lengths(fm_sparse_attention_args *args, length_pattern pattern) {
  const int64_t queries = args->q.shape[0], chosen = random_between(0, queries - 1);
  for (int which = 0; which < list_count(args); which++) {
    const sparse_list list = list_in(args, which);
    *list.lengths = TENSOR(FM_I32, queries);
    for (int64_t t = 0; t < queries; t++)
      set(list.lengths, t, (double)draw_length(pattern, list.indices->shape[1], t == chosen));
  }
}

int64_t named_slot(sparse_list list, int64_t query, int64_t j) {
  const int64_t slot = (int64_t)get(list.indices, query * list.indices->shape[1] + j);
  const bool listed = (double)j < get_or(list.lengths, query, INFINITY);
  return listed && slot >= 0 && slot < slots_in(list.kv) ? slot : -1;
}

void lengthen_list(sparse_list list, int64_t spare, bool by_lengths) {
  const int64_t queries = list.indices->shape[0], entries = list.indices->shape[1];
  const fm_tensor indices = TENSOR(FM_I32, queries, entries + spare);
  const fm_tensor lengths = TENSOR(FM_I32, queries);
  if (!by_lengths)
    fill(&indices, -1);
  for (int64_t t = 0; t < queries; t++) {
    set(&lengths, t, fmin(get_or(list.lengths, t, INFINITY), (double)entries));
    for (int64_t j = 0; j < entries; j++)
      set(&indices, t * (entries + spare) + j, (double)named_slot(list, t, j));
  }
  *list.indices = indices;
  *list.lengths = by_lengths ? lengths : (fm_tensor){0};
}

void poison_unnamed_slots(const fm_sparse_attention_args *args) {
  for (int which = 0; which < list_count(args); which++) {
    const sparse_list list = list_in(args, which);
    bool *named = (bool *)scope_alloc((size_t)slots_in(list.kv) + 1) + 1; /* -1 has a place */
    for (int64_t t = 0; t < args->q.shape[0]; t++)
      for (int64_t j = 0; j < list.indices->shape[1]; j++)
        named[named_slot(list, t, j)] = true;
    for (int64_t slot = 0; slot < slots_in(list.kv); slot++)
      if (!named[slot])
        poison_slot(list.kv, *list.format, slot);
  }
}
