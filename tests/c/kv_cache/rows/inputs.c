/* Builds the arguments of append and gather. */
#include "fixture.h"

#include <string.h>

const kv_shape kv_formats[KV_FORMATS] = {
    {ROWS_BF16, 576, 4},       {ROWS_E4M3, 576, 4},        {ROWS_V32, 576, 4},
    {ROWS_V4, 512, 4},         {ROWS_V32_NO_ROPE, 512, 4}, {ROWS_V41, 512, 4},
    {ROWS_V41_PLANAR, 512, 4}, {ROWS_V41_FP4, 512, 4},     {ROWS_V41_FP4_PLANAR, 512, 4}};

static fm_tensor scale_for(kv_shape shape) {
  if (shape.format != ROWS_E4M3)
    return (fm_tensor){0};
  const fm_tensor scale = TENSOR(shape.page_size % 2 ? FM_BF16 : FM_F32, 1);
  fill(&scale, 2.7);
  return scale;
}

fm_tensor blank_cache(kv_shape shape, int64_t slots) {
  const fm_tensor cache = cache_for(shape.format, shape.dim, slots, shape.page_size);
  memset(cache.data, OUTPUT_POISON, byte_count(&cache));
  return cache;
}

static fm_tensor uneven_rows(fm_dtype dtype, int64_t tokens, int64_t width) {
  const fm_tensor x = TENSOR(dtype, tokens, width);
  double size = 1;
  for (int64_t i = 0; i < element_count(&x); i++) {
    if (i % 32 == 0)
      size = ldexp(1, (int)random_between(-12, 8));
    set(&x, i, size * normal_from(random_bits()));
  }
  return x;
}

static fm_tensor distinct_slots(int64_t count, int64_t slots) {
  fm_tensor all = TENSOR(FM_I32, slots);
  for (int64_t i = 0; i < slots; i++) {
    const int64_t other = random_between(0, i);
    set(&all, i, get(&all, other));
    set(&all, other, (double)i);
  }
  all.shape[0] = count;
  return all;
}

fm_kv_append_args append_args(kv_shape shape, fm_dtype dtype, int64_t tokens, int tail_dim) {
  fm_kv_append_args args = {.struct_size = sizeof args,
                            .cache = blank_cache(shape, tokens + 3),
                            .format = named_format(shape.format),
                            .scale = scale_for(shape)};
  args.x = uneven_rows(dtype, tokens, shape.dim - max(tail_dim, 0));
  if (tail_dim != NO_TAIL)
    args.tail = uneven_rows(dtype, tokens, tail_dim);
  args.slots = distinct_slots(tokens, slots_in(&args.cache));
  return args;
}

fm_kv_gather_args gather_args(kv_shape shape, int64_t slots, int64_t rows) {
  const fm_kv_gather_args args = {.struct_size = sizeof args,
                                  .cache = blank_cache(shape, slots),
                                  .slots = TENSOR(FM_I32, rows),
                                  .out = TENSOR(FM_BF16, rows, shape.dim),
                                  .format = named_format(shape.format),
                                  .scale = scale_for(shape)};
  for (size_t i = 0; i < byte_count(&args.cache); i++)
    ((uint8_t *)args.cache.data)[i] = (uint8_t)random_bits();
  fill_integers(&args.slots, 0, max(slots - 1, 0));
  return args;
}

void mask_some_slots(const fm_tensor *slots, const fm_tensor *cache) {
  const double outside[] = {-1, (double)slots_in(cache), INT32_MAX, INT32_MIN, -2};
  for (int64_t i = 1; i < element_count(slots); i += 4)
    set(slots, i, outside[i / 4 % COUNT(outside)]);
}
