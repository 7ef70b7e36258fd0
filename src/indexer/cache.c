#include "indexer/cache.h"

#include "core/status.h"

#include <inttypes.h>

enum { PAGE_ALIGNMENT = 4 };

/* `width` is the tensor's last dimension. */
static fm_status choose_format(fm_dtype dtype, int64_t width, int32_t dim, fm_key_cache *cache) {
  const int32_t fp8_width = dim + (int32_t)sizeof(float);
  const int32_t fp4_width = dim / 2 + dim / FM_FP4_BLOCK;
  if (dtype == FM_BF16 && width == dim)
    *cache = (fm_key_cache){.format = FM_KEYS_BF16, .key_bytes = 2 * dim};
  else if (dtype == FM_U8 && width == fp8_width)
    *cache = (fm_key_cache){.format = FM_KEYS_FP8, .key_bytes = dim, .scale_bytes = sizeof(float)};
  else if (dtype == FM_U8 && width == fp4_width)
    *cache = (fm_key_cache){
        .format = FM_KEYS_FP4, .key_bytes = dim / 2, .scale_bytes = dim / FM_FP4_BLOCK};
  else
    return fm_fail(
        FM_INVALID_ARGUMENT,
        "cache: expected a key to be %d u8 (FP8), %d u8 (FP4) or %d bf16 for D = %d, got %" PRId64
        " %s",
        fp8_width, fp4_width, dim, dim, width, fm_dtype_name(dtype));
  return FM_OK;
}

fm_status fm_check_key_cache(fm_checker *checker, const fm_tensor *tensor, uint32_t flags,
                             int32_t dim, fm_key_cache *cache) {
  fm_view view;
  fm_dim pages = FM_DIM("pages", 0, FM_MAX_ROWS);
  fm_dim page_size = FM_DIM("page_size", 1, FM_MAX_ROWS);
  fm_dim width = FM_DIM("width", 0, INT64_MAX);
  const uint32_t types = FM_TYPE(FM_U8) | FM_TYPE(FM_BF16);
  const fm_tensor_rule rule = {
      "cache", tensor, &view, types, flags | FM_DENSE_ROWS, {&pages, &page_size, &width}};
  FM_TRY(fm_check_tensors(checker, &rule, 1));
  FM_TRY(choose_format(view.dtype, width.size, dim, cache));
  if (pages.size * page_size.size > FM_MAX_ROWS)
    return fm_fail(FM_UNSUPPORTED,
                   "cache: expected at most 2^30 keys, got %" PRId64 " pages of %" PRId64,
                   pages.size, page_size.size);
  if (pages.size > 0 && page_size.size > 1 && view.stride[1] != width.size)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "cache: expected dense pages (a second stride of %" PRId64 "), got %" PRId64,
                   width.size, view.stride[1]);
  cache->data = view.data;
  cache->page_bytes = view.stride[0] * view.element_size;
  cache->pages = (int32_t)pages.size;
  cache->page_size = (int32_t)page_size.size;
  if (!fm_rows_aligned(&view, 1, PAGE_ALIGNMENT))
    return fm_fail(FM_INVALID_ARGUMENT,
                   "cache: expected pages on %d-byte boundaries, got address %p and %" PRId64
                   " bytes a page",
                   PAGE_ALIGNMENT, view.data, cache->page_bytes);
  return FM_OK;
}
