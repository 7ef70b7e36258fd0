/* Builds the arguments of a case. */
#include "fixture.h"

#include <string.h>

enum { SPARE_PAGES = 3, FIRST_SLOT = 5, FP8_SPREAD = 32 };

static const struct {
  fm_dtype q, cache, out;
} pairings[DENSE_TYPES] = {
    [ALL_BF16] = {FM_BF16, FM_BF16, FM_BF16},       [ALL_F16] = {FM_F16, FM_F16, FM_F16},
    [FP8_TO_BF16] = {FM_E4M3, FM_E4M3, FM_BF16},    [FP8_TO_F16] = {FM_E4M3, FM_E4M3, FM_F16},
    [BF16_OVER_FP8] = {FM_BF16, FM_E4M3, FM_BF16},  [F16_OVER_FP8] = {FM_F16, FM_E4M3, FM_F16},
    [BF16_OVER_E5M2] = {FM_BF16, FM_E5M2, FM_BF16}, [F16_OVER_E5M2] = {FM_F16, FM_E5M2, FM_F16},
};

/* Draws from a pool, since rounding each element would take longer than the tests do. */
static void fill_from_pool(const fm_tensor *tensor, double spread) {
  enum { POOL = 1024 };
  const fm_tensor pool = TENSOR(tensor->dtype, POOL);
  for (int i = 0; i < POOL; i++)
    set(&pool, i, i % 2 ? -get(&pool, i - 1) : spread * normal_from(random_bits()));
  const int64_t count = element_count(tensor);
  uint64_t bits = 0;
  for (int64_t i = 0; i < count; i++, bits /= POOL) {
    if (i % 4 == 0)
      bits = random_bits();
    if (is_fp8(tensor->dtype))
      ((uint8_t *)tensor->data)[i] = ((const uint8_t *)pool.data)[bits % POOL];
    else
      ((uint16_t *)tensor->data)[i] = ((const uint16_t *)pool.data)[bits % POOL];
  }
}

static dense_extent extent_of(const dense_case *shape, int64_t b) {
  return shape->of[b % MAX_EXTENTS];
}

static int64_t pages_for(const dense_case *shape, int64_t keys) {
  const int64_t page_size = max(shape->page_size, 1);
  return (keys + page_size - 1) / page_size;
}

static int32_t *shuffled_pages(int64_t pages) {
  int32_t *order = scope_alloc((size_t)pages * sizeof *order);
  for (int32_t i = 0; i + 1 < pages; i++) {
    const int64_t other = random_between(0, i);
    order[i] = order[other];
    order[other] = i + 1;
  }
  return order;
}

static void add_table(const dense_case *shape, int64_t pages, int64_t width, dense_args *args) {
  const int32_t *next = shuffled_pages(pages);
  args->block_table = TENSOR(FM_I32, shape->sequences, width);
  for (int64_t b = 0; b < shape->sequences; b++)
    for (int64_t i = 0; i < pages_for(shape, extent_of(shape, b).keys); i++)
      set(&args->block_table, b * width + i, *next++);
}

static void add_lists(const dense_case *shape, int64_t pages, dense_args *args) {
  args->page_indptr = TENSOR(FM_I32, shape->sequences + 1);
  args->page_indices = TENSOR(FM_I32, pages);
  args->last_page_lengths = TENSOR(FM_I32, shape->sequences);
  memcpy(args->page_indices.data, shuffled_pages(pages), byte_count(&args->page_indices));
  int32_t *ends = args->page_indptr.data;
  ends[0] = 1;
  for (int64_t b = 0; b < shape->sequences; b++) {
    const int keys = extent_of(shape, b).keys;
    ends[b + 1] = ends[b] + (int32_t)pages_for(shape, keys);
    set(&args->last_page_lengths, b, keys ? (keys - 1) % (int)max(shape->page_size, 1) + 1 : 1);
  }
}

/* Returns the number of pages. */
static int64_t add_paging(const dense_case *shape, dense_args *args) {
  const fm_tensor lengths = TENSOR(FM_I32, shape->sequences);
  const fm_tensor offsets = TENSOR(FM_I32, shape->sequences + 1);
  int64_t pages = SPARE_PAGES, width = 0;
  set(&offsets, 0, FIRST_SLOT);
  for (int64_t b = 0; b < shape->sequences; b++) {
    const int keys = extent_of(shape, b).keys;
    set(&lengths, b, keys);
    set(&offsets, b + 1, get(&offsets, b) + keys);
    pages += pages_for(shape, max(keys, shape->room));
    width = max(width, pages_for(shape, max(keys, shape->room)));
  }
  if (shape->paging == BY_LISTS) {
    add_lists(shape, pages, args);
    return pages;
  }
  if (shape->paging == BY_OFFSETS) {
    args->kv_offsets = offsets;
    return pages + pages_for(shape, FIRST_SLOT);
  }
  args->kv_lengths = lengths;
  if (shape->paging == IN_ORDER)
    return width * shape->sequences;
  add_table(shape, pages, width, args);
  return pages;
}

static fm_tensor cache_of(const dense_case *shape, int64_t pages, int64_t dim) {
  const fm_dtype dtype = pairings[shape->types].cache;
  const fm_tensor cache = shape->page_size
                              ? TENSOR(dtype, pages, shape->page_size, shape->kv_heads, dim)
                              : TENSOR(dtype, pages, shape->kv_heads, dim);
  fill_from_pool(&cache, is_fp8(dtype) && !shape->unscaled ? FP8_SPREAD : 1);
  return cache;
}

dense_args dense_inputs(dense_case shape) {
  const int64_t dim = shape.dim ? shape.dim : 128;
  const int64_t value_dim = shape.value_dim ? shape.value_dim : dim == 192 ? 128 : dim;
  const int64_t heads = (int64_t)shape.kv_heads * shape.group;
  const fm_tensor q_offsets = TENSOR(FM_I32, shape.sequences + 1);
  set(&q_offsets, 0, shape.rows_before);
  for (int64_t b = 0; b < shape.sequences; b++)
    set(&q_offsets, b + 1, get(&q_offsets, b) + extent_of(&shape, b).queries);
  const int64_t rows = (int64_t)get(&q_offsets, shape.sequences) + shape.rows_after;

  dense_args args = {.struct_size = sizeof args,
                     .q = TENSOR(pairings[shape.types].q, rows, heads, dim),
                     .q_offsets = shape.even ? (fm_tensor){0} : q_offsets,
                     .out = TENSOR(pairings[shape.types].out, rows, heads, value_dim),
                     .lse = TENSOR(FM_F32, rows, heads),
                     .soft_cap = shape.soft_cap,
                     .window = shape.window,
                     .window_after = shape.window_after,
                     .causal = shape.causal,
                     .fp8_probabilities = shape.fp8_probabilities};
  const int64_t pages = add_paging(&shape, &args);
  args.k = cache_of(&shape, pages, dim);
  args.v = cache_of(&shape, pages, value_dim);
  const size_t size = fm_dtype_size(args.k.dtype);
  for (int64_t slot = 0; is_latent(&args) && slot < element_count(&args.k) / dim; slot++)
    memcpy((char *)args.v.data + slot * value_dim * size, (char *)args.k.data + slot * dim * size,
           value_dim * size);
  if (args.q.dtype == FM_E4M3 && !shape.unscaled) {
    args.q_scale = TENSOR(FM_F32, 1);
    fill_uniform(&args.q_scale, 0.7 / FP8_SPREAD, 1.3 / FP8_SPREAD);
  }
  fill_from_pool(&args.q, is_present(&args.q_scale) ? FP8_SPREAD : 1);
  if (is_fp8(args.k.dtype) && !shape.unscaled) {
    args.kv_scales = TENSOR(FM_F32, pages, shape.kv_heads, 2);
    fill_uniform(&args.kv_scales, 0.5 / FP8_SPREAD, 1.5 / FP8_SPREAD);
  }
  if (shape.sink) {
    args.sink = TENSOR(FM_F32, heads);
    fill_uniform(&args.sink, -1, 6);
  }
  return args;
}

void poison_unused_keys(const dense_args *args) {
  const scope begun = scope_begin();
  const int64_t pages = args->k.shape[0], page_size = dense_page_size(args);
  bool *slot_used = scope_alloc((size_t)(pages * page_size));
  bool *page_used = scope_alloc((size_t)pages);
  for (int64_t b = 0; b < dense_sequence_count(args); b++) {
    const dense_sequence sequence = dense_sequence_of(args, b);
    for (int64_t s = 0; s < sequence.keys; s++)
      if (sequence.slots[s] >= 0)
        slot_used[sequence.slots[s]] = page_used[sequence.slots[s] / page_size] = true;
  }
  const fm_tensor *caches[] = {&args->k, &args->v};
  for (int i = 0; i < COUNT(caches); i++) {
    const size_t slot_bytes = byte_count(caches[i]) / (size_t)max(pages * page_size, 1);
    for (int64_t slot = 0; slot < pages * page_size; slot++)
      if (!slot_used[slot])
        memset((char *)caches[i]->data + slot * slot_bytes, 0xff, slot_bytes);
  }
  for (int64_t page = 0; page < pages && is_present(&args->kv_scales); page++)
    if (!page_used[page])
      set_row(&args->kv_scales, page, NAN);
  scope_end(begun);
}
