#include "kv_cache/cache.h"

#include "core/status.h"

#include <inttypes.h>

enum { U8_ALIGNMENT = 4 };

/* What a format's rows hold, as fulmen/kv_cache.h lists it. Sizes of 0 follow from the tensor. */
typedef struct format_row {
  const char *name;
  fm_dtype dtype;
  int32_t width, dim, codes; /* the width is the tensor's last dimension */
  fm_kv_encoding encoding;
} format_row;

#define V32_SCALES \
  .scale_type = FM_KV_F32_SCALES, .block_log2 = 7, .least_amax = FM_E4M3_MAX * 1e-4f
#define V4_SCALES \
  .scale_type = FM_KV_UE8M0_SCALES, .block_log2 = 6, .least_amax = FM_E4M3_MAX * 1e-4f
#define V41_SCALES .scale_type = FM_KV_UE8M0_SCALES, .block_log2 = 5, .least_amax = 1e-4f
#define FP4_SCALES \
  .scale_type = FM_KV_E4M3_SCALES, .block_log2 = 4, .least_amax = 6 * 0x1p-9f, .fp4 = true

/* clang-format off */
static const format_row formats[] = {
    [FM_KV_BF16] = {.name = "bf16", .dtype = FM_BF16},
    [FM_KV_E4M3] = {.name = "e4m3", .dtype = FM_E4M3, .encoding.block_log2 = 7},
    [FM_KV_V32] = {"v32", FM_U8, 656, FM_V32_DIM, 512,
        {.scales_offset = 512, .tail_offset = FM_V32_TAIL_OFFSET, V32_SCALES}},
    [FM_KV_V32_NO_ROPE] = {"v32_no_rope", FM_U8, 528, 512, 512,
        {.scales_offset = 512, V32_SCALES}},
    [FM_KV_V4] = {"v4", FM_U8, 584, 512, 448,
        {.scales_offset = 576, .tail_offset = 448, .planar_scale_bytes = 8, V4_SCALES}},
    [FM_KV_V41] = {"v41", FM_U8, 528, 512, 512,
        {.scales_offset = 512, V41_SCALES}},
    [FM_KV_V41_FP4] = {"v41_fp4", FM_U8, 288, 512, 512,
        {.scales_offset = 256, FP4_SCALES}},
    [FM_KV_V41_PLANAR] = {"v41_planar", FM_U8, 528, 512, 512,
        {.scales_offset = 512, .planar_scale_bytes = 16, V41_SCALES}},
    [FM_KV_V41_FP4_PLANAR] = {"v41_fp4_planar", FM_U8, 288, 512, 512,
        {.scales_offset = 256, .planar_scale_bytes = 32, FP4_SCALES}},
};
/* clang-format on */

static bool fits(const format_row *format, fm_dtype dtype, int64_t width) {
  return format->dtype == dtype && (!format->width || format->width == width);
}

static fm_status check_named_format(fm_kv_argument in, int64_t width) {
  if (in.format < 0 || in.format >= (int64_t)FM_COUNT(formats))
    return fm_fail(FM_INVALID_ARGUMENT, "%s: expected an FM_KV_* value, got %" PRId64,
                   in.format_name, in.format);
  const format_row *format = &formats[in.format];
  if (format->dtype != in.tensor->dtype)
    return fm_fail(FM_INVALID_ARGUMENT, "%s: expected dtype %s for %s %s, got %s", in.name,
                   fm_dtype_name(format->dtype), in.format_name, format->name,
                   fm_dtype_name(in.tensor->dtype));
  if (!fits(format, format->dtype, width))
    return fm_fail(FM_INVALID_ARGUMENT, "%s: expected rows of %d bytes for %s %s, got %" PRId64,
                   in.name, format->width, in.format_name, format->name, width);
  return FM_OK;
}

static fm_status infer_format(fm_kv_argument in, int64_t width, int64_t *format) {
  for (int64_t i = FM_KV_BF16; i < (int64_t)FM_COUNT(formats); i++) {
    if (!fits(&formats[i], in.tensor->dtype, width))
      continue;
    if (*format != FM_KV_AUTO)
      return fm_fail(FM_INVALID_ARGUMENT,
                     "%s: expected the format of %s, since several have rows of %" PRId64
                     " bytes, such as %s and %s",
                     in.format_name, in.name, width, formats[*format].name, formats[i].name);
    *format = i;
  }
  if (*format == FM_KV_AUTO)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "%s: expected a u8 row to be 656 bytes (V3.2), 584 (V4), 528 or 288 (V4.1), "
                   "got %" PRId64,
                   in.name, width);
  return FM_OK;
}

static fm_status check_format(fm_kv_argument in, int64_t width, fm_dim *dim, fm_kv_cache *cache) {
  int64_t number = in.format;
  FM_TRY(number == FM_KV_AUTO ? infer_format(in, width, &number) : check_named_format(in, width));
  const format_row *format = &formats[number];
  if (format->dim && dim->source && dim->size != format->dim)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "%s: expected rows of %s = %" PRId64 " from %s, got %" PRId64
                   "-byte rows, which hold %d",
                   in.name, dim->name, dim->size, dim->source, width, format->dim);
  if (format->dim && !dim->source) {
    dim->size = format->dim;
    dim->source = in.name;
  }
  cache->dim = (int32_t)dim->size;
  cache->codes = number == FM_KV_E4M3 ? cache->dim : format->codes;
  cache->encoding = format->encoding;
  cache->encoding.format = (uint8_t)number;
  cache->encoding.bytes = (uint16_t)(width * (int64_t)fm_dtype_size(format->dtype) -
                                     format->encoding.planar_scale_bytes);
  return FM_OK;
}

static fm_status check_layout(const char *name, fm_kv_cache *cache) {
  const format_row *format = &formats[cache->encoding.format];
  if (cache->encoding.planar_scale_bytes && cache->slots > 0 && cache->page_size > 1) {
    if (cache->row_bytes != format->width)
      return fm_fail(FM_INVALID_ARGUMENT,
                     "%s: expected dense %s pages (a second stride of %d), got %" PRId64, name,
                     format->name, format->width, cache->row_bytes);
    cache->row_bytes = cache->encoding.bytes;
  }
  if (format->dtype == FM_U8 && !fm_kv_rows_aligned(cache, U8_ALIGNMENT))
    return fm_fail(FM_INVALID_ARGUMENT,
                   "%s: expected rows on %d-byte boundaries, got address %p with strides of "
                   "%" PRId64 " and %" PRId64,
                   name, U8_ALIGNMENT, (void *)cache->data, cache->page_bytes, cache->row_bytes);
  return FM_OK;
}

static void flatten_if_even(fm_kv_cache *cache) {
  if (cache->encoding.planar_scale_bytes || cache->page_size == 1 ||
      (cache->slots > cache->page_size && cache->page_bytes != cache->page_size * cache->row_bytes))
    return;
  cache->page_bytes = cache->row_bytes;
  cache->row_bytes = 0;
  cache->page_size = 1;
}

fm_status fm_check_kv_cache(fm_checker *checker, fm_kv_argument argument, uint32_t flags,
                            fm_dim *dim, fm_kv_cache *cache, int32_t *page_size) {
  const bool paged = argument.tensor->ndim > 2;
  fm_dim pages = FM_DIM(paged ? "pages" : "S", 0, FM_MAX_ROWS);
  fm_dim rows = {.name = "page_size", .least = 1, .most = FM_MAX_ROWS, .size = 1};
  fm_dim bytes = FM_DIM("bytes", 0, INT64_MAX);
  fm_dim *width = argument.tensor->dtype == FM_U8 ? &bytes : dim;
  fm_view view;
  const fm_tensor_rule rule = {argument.name,
                               argument.tensor,
                               &view,
                               FM_TYPE(FM_BF16) | FM_TYPE(FM_E4M3) | FM_TYPE(FM_U8),
                               flags | FM_DENSE_ROWS,
                               {&pages, paged ? &rows : width, paged ? width : NULL}};
  FM_TRY(fm_check_tensors(checker, &rule, 1));
  if (pages.size * rows.size > FM_MAX_ROWS)
    return fm_fail(FM_UNSUPPORTED,
                   "%s: expected at most 2^30 rows, got %" PRId64 " pages of %" PRId64,
                   argument.name, pages.size, rows.size);
  *cache = (fm_kv_cache){.data = view.data,
                         .page_bytes = view.stride[0] * view.element_size,
                         .row_bytes = paged ? view.stride[1] * view.element_size : 0,
                         .slots = (int32_t)(pages.size * rows.size),
                         .page_size = (int32_t)rows.size};
  FM_TRY(check_format(argument, width->size, dim, cache));
  FM_TRY(check_layout(argument.name, cache));
  if (page_size)
    *page_size = cache->page_size;
  flatten_if_even(cache);
  return FM_OK;
}

fm_status fm_check_kv_scale(fm_checker *checker, const char *name, const fm_tensor *scale,
                            uint32_t flags, const fm_kv_cache *cache, fm_view *view) {
  if (fm_is_given(scale) && !fm_kv_is_e4m3(cache))
    return fm_fail(FM_INVALID_ARGUMENT, "%s: expected none, since the cache's dtype is not e4m3",
                   name);
  if (!fm_is_given(scale) && fm_kv_is_e4m3(cache) && !(flags & FM_OPTIONAL))
    return fm_fail(FM_INVALID_ARGUMENT,
                   "%s: expected one, since the cache's dtype is e4m3; a cache whose rows hold "
                   "their own scales has dtype u8",
                   name);
  fm_dim one = {.name = "1", .size = 1, .source = "its one scale"};
  const fm_tensor_rule rule = {name,  scale, view, FM_WIDE_FLOATS, FM_OPTIONAL | FM_MAY_BE_SCALAR,
                               {&one}};
  return fm_check_tensors(checker, &rule, 1);
}
