#include "kv_cache/cache.h"

#include "core/status.h"

#include <inttypes.h>

enum { FP8_ALIGNMENT = 4, V4_BYTES = FM_V4_ROW_BYTES + FM_V4_SCALE_BYTES };

static fm_status choose_fp8_format(const char *name, int64_t width, fm_dim *dim,
                                   fm_kv_cache *cache) {
  if (width != FM_V32_BYTES && width != V4_BYTES)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "%s: expected a u8 row to be %d bytes (V3.2) or %d (V4), got %" PRId64, name,
                   FM_V32_BYTES, V4_BYTES, width);
  cache->format = width == FM_V32_BYTES ? FM_KV_V32 : FM_KV_V4;
  const int32_t held = width == FM_V32_BYTES ? FM_V32_DIM : FM_V4_DIM;
  cache->codes = held - FM_KV_TAIL;
  if (dim->source && dim->size != held)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "%s: expected rows of %s = %" PRId64 " from %s, got %" PRId64
                   "-byte rows, which hold %d",
                   name, dim->name, dim->size, dim->source, width, held);
  if (!dim->source) {
    dim->size = held;
    dim->source = name;
  }
  return FM_OK;
}

static fm_status check_layout(const char *name, fm_kv_cache *cache) {
  if (cache->format == FM_KV_V4 && cache->slots > 0 && cache->page_size > 1) {
    if (cache->row_bytes != V4_BYTES)
      return fm_fail(FM_INVALID_ARGUMENT,
                     "%s: expected dense V4 pages (a second stride of %d), got %" PRId64, name,
                     V4_BYTES, cache->row_bytes);
    cache->row_bytes = FM_V4_ROW_BYTES;
  }
  if ((cache->format == FM_KV_V32 || cache->format == FM_KV_V4) &&
      !fm_kv_rows_aligned(cache, FP8_ALIGNMENT))
    return fm_fail(FM_INVALID_ARGUMENT,
                   "%s: expected rows on %d-byte boundaries, got address %p with strides of "
                   "%" PRId64 " and %" PRId64,
                   name, FP8_ALIGNMENT, (void *)cache->data, cache->page_bytes, cache->row_bytes);
  return FM_OK;
}

static void flatten_if_even(fm_kv_cache *cache) {
  if (cache->format == FM_KV_V4 || cache->page_size == 1 ||
      (cache->slots > cache->page_size && cache->page_bytes != cache->page_size * cache->row_bytes))
    return;
  cache->page_bytes = cache->row_bytes;
  cache->row_bytes = 0;
  cache->page_size = 1;
}

static fm_status check_cache(fm_checker *checker, const char *name, const fm_tensor *tensor,
                             uint32_t types, uint32_t flags, fm_dim *dim, fm_kv_cache *cache,
                             int32_t *page_size) {
  const bool paged = tensor->ndim > 2;
  const bool fp8 = tensor->dtype == FM_U8;
  fm_dim pages = FM_DIM(paged ? "pages" : "S", 0, FM_MAX_ROWS);
  fm_dim rows = {.name = "page_size", .least = 1, .most = FM_MAX_ROWS, .size = 1};
  fm_dim bytes = FM_DIM("bytes", 0, INT64_MAX);
  fm_dim *width = fp8 ? &bytes : dim;
  fm_view view;
  const fm_tensor_rule rule = {name,
                               tensor,
                               &view,
                               types,
                               flags | FM_DENSE_ROWS,
                               {&pages, paged ? &rows : width, paged ? width : NULL}};
  FM_TRY(fm_check_tensors(checker, &rule, 1));
  if (pages.size * rows.size > FM_MAX_ROWS)
    return fm_fail(FM_UNSUPPORTED,
                   "%s: expected at most 2^30 rows, got %" PRId64 " pages of %" PRId64, name,
                   pages.size, rows.size);
  *cache = (fm_kv_cache){.data = view.data,
                         .page_bytes = view.stride[0] * view.element_size,
                         .row_bytes = paged ? view.stride[1] * view.element_size : 0,
                         .slots = (int32_t)(pages.size * rows.size),
                         .page_size = (int32_t)rows.size};
  if (fp8)
    FM_TRY(choose_fp8_format(name, bytes.size, dim, cache));
  cache->dim = (int32_t)dim->size;
  if (tensor->dtype == FM_E4M3) {
    cache->format = FM_KV_E4M3;
    cache->codes = cache->dim;
  }
  FM_TRY(check_layout(name, cache));
  if (page_size)
    *page_size = cache->page_size;
  flatten_if_even(cache);
  return FM_OK;
}

fm_status fm_check_kv_cache(fm_checker *checker, const char *name, const fm_tensor *tensor,
                            uint32_t flags, fm_dim *dim, fm_kv_cache *cache, int32_t *page_size) {
  return check_cache(checker, name, tensor, FM_TYPE(FM_BF16) | FM_TYPE(FM_U8), flags, dim, cache,
                     page_size);
}

fm_status fm_check_e4m3_cache(fm_checker *checker, const char *name, const fm_tensor *tensor,
                              fm_dim *dim, fm_kv_cache *cache) {
  return check_cache(checker, name, tensor, FM_TYPE(FM_E4M3), 0, dim, cache, NULL);
}
