/* The operation as the harness sees it, and its inputs. */
#include "fixture.h"

const cache_kind cache_kinds[CACHE_KINDS] = {{FM_E4M3, MAINTAINED_SCALES}, {FM_E4M3, FIXED_SCALES},
                                             {FM_E4M3, NO_SCALES},         {FM_E5M2, FIXED_SCALES},
                                             {FM_BF16, NO_SCALES},         {FM_F16, NO_SCALES}};

static fm_tensor new_tokens(append_shape shape, int width, fm_dtype dtype) {
  const fm_tensor x = TENSOR(dtype, shape.tokens, shape.heads, width);
  for (int64_t first = 0; first < element_count(&x); first += width) {
    const double size = exp2((double)random_between(-8, 8));
    for (int64_t i = first; i < first + width; i++)
      set(&x, i, size * normal_from(random_bits()));
  }
  return x;
}

static fm_tensor used_cache(append_shape shape, int width, fm_dtype dtype) {
  const fm_tensor cache = shape.page_size
                              ? TENSOR(dtype, shape.pages, shape.page_size, shape.heads, width)
                              : TENSOR(dtype, shape.pages, shape.heads, width);
  for (size_t i = 0; i < byte_count(&cache); i++)
    ((uint8_t *)cache.data)[i] = (uint8_t)random_bits();
  return cache;
}

/* Tokens for which the cache has no room get slots past its end. */
static fm_tensor shuffled_slots(int64_t tokens, int64_t room) {
  fm_tensor slots = TENSOR(FM_I32, max(tokens, room));
  int32_t *at = slots.data;
  for (int32_t i = 0; i < slots.shape[0]; i++) {
    const int64_t other = random_between(0, i);
    at[i] = at[other];
    at[other] = i;
  }
  slots.shape[0] = tokens;
  return slots;
}

fm_paged_append_args paged_append_args(append_shape shape, fm_dtype dtype, cache_kind kind) {
  fm_paged_append_args args = {.struct_size = sizeof args,
                               .fixed_scales = kind.scales == FIXED_SCALES};
  args.k = new_tokens(shape, shape.dim, dtype);
  args.v = new_tokens(shape, shape.value_dim, dtype);
  args.slots = shuffled_slots(shape.tokens, shape.pages * max(shape.page_size, 1));
  args.k_cache = used_cache(shape, shape.dim, kind.dtype);
  args.v_cache = used_cache(shape, shape.value_dim, kind.dtype);
  if (kind.scales == NO_SCALES)
    return args;
  args.kv_scales = TENSOR(FM_F32, shape.pages, shape.heads, 2);
  for (int64_t i = 0; i < element_count(&args.kv_scales); i++) {
    const double power = exp2((double)random_between(-14, 2));
    set(&args.kv_scales, i, i % 3 ? power : power * (1 + uniform_from(random_bits())));
  }
  if (kind.scales == MAINTAINED_SCALES) {
    args.live_rows = TENSOR(FM_I32, shape.pages);
    fill_integers(&args.live_rows, -1, shape.page_size + 2);
  }
  return args;
}

void skip_some_tokens(const fm_paged_append_args *args) {
  const fm_tensor *cache = &args->k_cache;
  const int64_t room = cache->shape[0] * (cache->ndim == 4 ? cache->shape[1] : 1);
  const int64_t outside[] = {-1, room, INT32_MIN, INT32_MAX};
  for (int64_t t = 2; t < args->slots.shape[0]; t += 5)
    set(&args->slots, t, (double)outside[t % COUNT(outside)]);
}

static void *example(void) {
  const fm_paged_append_args args =
      paged_append_args((append_shape){40, 2, 64, 32, 12, 5}, FM_BF16, GROWING_CACHE);
  skip_some_tokens(&args);
  return scope_copy(&args, sizeof args);
}

#define APPEND_FIELDS(scale_flags)                            \
  {FIELD(fm_paged_append_args, k, DENSE_ROWS),                \
   FIELD(fm_paged_append_args, v, DENSE_ROWS),                \
   FIELD(fm_paged_append_args, slots, 0),                     \
   FIELD(fm_paged_append_args, live_rows, 0),                 \
   FIELD(fm_paged_append_args, k_cache, OUTPUT | DENSE_ROWS), \
   FIELD(fm_paged_append_args, v_cache, OUTPUT | DENSE_ROWS), \
   FIELD(fm_paged_append_args, kv_scales, OPTIONAL | (scale_flags))}

WRAP_ENTRY_POINTS(fm_paged_append)
const operation paged_append_op = {ENTRY_POINTS(fm_paged_append), .example = example,
                                   .first_args_size = offsetof(fm_paged_append_args, live_rows),
                                   .fields = APPEND_FIELDS(OUTPUT)};
const operation paged_append_fixed_op = {ENTRY_POINTS(fm_paged_append), .fields = APPEND_FIELDS(0)};
