#include "encoding.h"

#include "harness/minifloat.h"

#include <string.h>

enum { TAIL = 64, UE8M0_BIAS = 127, NAN_BYTE = 0xff };

typedef struct u8_format {
  const char *name;
  int width, code_bytes, tail, scales;
  fm_dtype scale_type;
  bool planar;
} u8_format;

static const u8_format u8_formats[] = {
    [FM_KV_V32] = {"V3.2", 656, 512, TAIL, 4, FM_F32, false},
    [FM_KV_V32_NO_ROPE] = {"V3.2 without RoPE", 528, 512, 0, 4, FM_F32, false},
    [FM_KV_V4] = {"V4", 584, 448, TAIL, 7, FM_U8, true},
    [FM_KV_V41] = {"V4.1", 528, 512, 0, 16, FM_U8, false},
    [FM_KV_V41_FP4] = {"V4.1 FP4", 288, 256, 0, 32, FM_E4M3, false},
    [FM_KV_V41_PLANAR] = {"planar V4.1", 528, 512, 0, 16, FM_U8, true},
    [FM_KV_V41_FP4_PLANAR] = {"planar V4.1 FP4", 288, 256, 0, 32, FM_E4M3, true},
};

static const int64_t format_numbers[] = {
    [ROWS_BF16] = FM_KV_BF16,
    [ROWS_V32] = FM_KV_V32,
    [ROWS_V32_ANY] = FM_KV_V32,
    [ROWS_V4] = FM_KV_V4,
    [ROWS_E4M3] = FM_KV_E4M3,
    [ROWS_V32_NO_ROPE] = FM_KV_V32_NO_ROPE,
    [ROWS_V41] = FM_KV_V41,
    [ROWS_V41_FP4] = FM_KV_V41_FP4,
    [ROWS_V41_PLANAR] = FM_KV_V41_PLANAR,
    [ROWS_V41_FP4_PLANAR] = FM_KV_V41_FP4_PLANAR,
};

static const double e2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};

int64_t named_format(row_format format) {
  return format > ROWS_E4M3 ? format_numbers[format] : FM_KV_AUTO;
}

fm_tensor cache_for(row_format format, int64_t dim, int64_t slots, int64_t page_size) {
  const fm_dtype dtype = format == ROWS_BF16 ? FM_BF16 : format == ROWS_E4M3 ? FM_E4M3 : FM_U8;
  const int64_t width = dtype == FM_U8 ? u8_formats[format_numbers[format]].width : dim;
  return page_size ? TENSOR(dtype, (slots + page_size - 1) / page_size, page_size, width)
                   : TENSOR(dtype, slots, width);
}

static int64_t width_of(const fm_tensor *cache) { return cache->shape[cache->ndim - 1]; }
static int64_t page_size_of(const fm_tensor *cache) {
  return cache->ndim == 3 ? cache->shape[1] : 1;
}

int64_t slots_in(const fm_tensor *cache) { return cache->shape[0] * page_size_of(cache); }

static u8_format format_of(const fm_tensor *cache, int64_t format) {
  return u8_formats[format ? format : width_of(cache) == 656 ? FM_KV_V32 : FM_KV_V4];
}

const char *encoding_name(const fm_tensor *cache, int64_t format) {
  if (cache->dtype != FM_U8)
    return is_present(cache) ? fm_dtype_name(cache->dtype) : "none";
  return format_of(cache, format).name;
}

static fm_tensor vector_at(void *data, fm_dtype dtype, int64_t count) {
  return (fm_tensor){.data = data, .dtype = dtype, .ndim = 1, .shape = {count}};
}

stored_row row_at(const fm_tensor *cache, int64_t format, int64_t slot) {
  const int64_t width = width_of(cache);
  char *row = (char *)cache->data + slot * width * (int64_t)fm_dtype_size(cache->dtype);
  if (cache->dtype != FM_U8)
    return (stored_row){vector_at(row, FM_E4M3, 0), vector_at(row, FM_F32, 0),
                        vector_at(row, cache->dtype, width)};
  const u8_format of = format_of(cache, format);
  char *scales = row + of.code_bytes;
  char *tail = scales + of.scales * fm_dtype_size(of.scale_type);
  if (of.planar) {
    const int64_t page_size = page_size_of(cache), number = slot % page_size;
    const int64_t values = of.code_bytes + 2 * of.tail;
    char *page = row - number * width;
    row = page + number * values;
    tail = row + of.code_bytes;
    scales = page + page_size * values + number * (width - values);
  }
  return (stored_row){vector_at(row, of.scale_type == FM_E4M3 ? FM_U8 : FM_E4M3, of.code_bytes),
                      vector_at(scales, of.scale_type, of.scales),
                      vector_at(tail, FM_BF16, of.tail)};
}

int64_t code_count(const stored_row *row) {
  return row->codes.shape[0] * (row->codes.dtype == FM_U8 ? 2 : 1);
}

static double get_code(const stored_row *row, int64_t d) {
  if (row->codes.dtype != FM_U8)
    return get(&row->codes, d);
  const int code = ((const uint8_t *)row->codes.data)[d / 2] >> d % 2 * 4;
  return code & 8 ? -e2m1[code & 7] : e2m1[code & 7];
}

void set_code(const stored_row *row, int64_t d, double value) {
  if (row->codes.dtype != FM_U8) {
    set(&row->codes, d, value);
    return;
  }
  int code = 0;
  for (int i = 1; i < COUNT(e2m1); i++) {
    const double midpoint = (e2m1[i - 1] + e2m1[i]) / 2;
    if (fabs(value) > midpoint || (fabs(value) == midpoint && i % 2 == 0))
      code = i;
  }
  code += signbit(value) ? 8 : 0;
  uint8_t *pair = (uint8_t *)row->codes.data + d / 2;
  *pair = (uint8_t)(d % 2 ? (*pair & 15) | code << 4 : (*pair & 0xf0) | code);
}

void poison_slot(const fm_tensor *cache, int64_t format, int64_t slot) {
  const stored_row row = row_at(cache, format, slot);
  memset(row.codes.data, NAN_BYTE, byte_count(&row.codes));
  memset(row.scales.data, NAN_BYTE, byte_count(&row.scales));
  memset(row.tail.data, NAN_BYTE, byte_count(&row.tail));
}

static double scale_of(const stored_row *row, int64_t block) {
  const double stored = get(&row->scales, block);
  if (row->scales.dtype != FM_U8)
    return stored;
  return stored == NAN_BYTE ? NAN : ldexp(1, (int)stored - UE8M0_BIAS);
}

/* Up to 64 times the least that would do, so that the smallest codes occur too. */
static double stored_scale(double largest, row_format format, fm_dtype type, uint64_t bits) {
  if (type == FM_E4M3)
    return fmax(largest / 6 * exp2(uniform_from(bits)), 0x1p-9);
  const double scale = fmax(largest, 1e-4) / 448 * exp2(5 * uniform_from(bits));
  if (format == ROWS_V32_ANY)
    return bits % 8 ? scale : -scale;
  return type == FM_U8 ? ceil(log2(scale)) + UE8M0_BIAS : exp2(ceil(log2(scale)));
}

static void encode_row(const uint16_t *values, stored_row row, row_format format, uint64_t seed) {
  const int64_t codes = code_count(&row), blocks = row.scales.shape[0];
  for (int64_t block = 0; block < blocks; block++) {
    const int64_t begin = block * codes / blocks, end = begin + codes / blocks;
    double largest = 0;
    for (int64_t d = begin; d < end; d++)
      largest = fmax(largest, fabs(minifloat_decode(FM_BF16, values[d])));
    set(&row.scales, block,
        stored_scale(largest, format, row.scales.dtype, random_bits_at(seed, block)));
    const double scale = scale_of(&row, block);
    for (int64_t d = begin; d < end; d++)
      set_code(&row, d, minifloat_decode(FM_BF16, values[d]) / scale);
  }
  memcpy(row.tail.data, values + codes, byte_count(&row.tail));
}

fm_tensor e4m3_codes(const fm_tensor *values) {
  static uint8_t code_of[1 << 16]; /* a bf16: far cheaper than rounding each */
  if (!code_of[0x3f80])
    for (int bits = 0; bits < 1 << 16; bits++)
      code_of[bits] =
          (uint8_t)minifloat_encode(FM_E4M3, minifloat_decode(FM_BF16, bits) / E4M3_SCALE);
  const fm_tensor codes = tensor_new(FM_E4M3, values->ndim, values->shape);
  const int64_t count = element_count(values);
  for (int64_t i = 0; i < count; i++)
    ((uint8_t *)codes.data)[i] = code_of[((const uint16_t *)values->data)[i]];
  return codes;
}

fm_tensor encoded_rows(const fm_tensor *rows, row_format format, int64_t page_size) {
  const int64_t count = rows->shape[0], dim = rows->shape[1];
  const fm_tensor cache = cache_for(format, dim, count, page_size);
  memset(cache.data, NAN_BYTE, byte_count(&cache));
  if (format == ROWS_E4M3) {
    memcpy(cache.data, e4m3_codes(rows).data, (size_t)(count * dim));
    return cache;
  }
  for (int64_t slot = 0; slot < count; slot++)
    encode_row((uint16_t *)rows->data + slot * dim, row_at(&cache, named_format(format), slot),
               format, random_bits());
  return cache;
}

static void decode_row(stored_row row, uint16_t *values) {
  const int64_t codes = code_count(&row), blocks = row.scales.shape[0];
  for (int64_t block = 0; block < blocks; block++) {
    const double scale = scale_of(&row, block);
    for (int64_t d = block * codes / blocks; d < (block + 1) * codes / blocks; d++)
      values[d] = (uint16_t)minifloat_encode(FM_BF16, (float)(get_code(&row, d) * scale));
  }
  memcpy(values + codes, row.tail.data, byte_count(&row.tail));
}

fm_tensor decoded_rows(const fm_tensor *cache, int64_t format) {
  if (!is_present(cache) || cache->dtype == FM_F32 || cache->dtype == FM_E4M3)
    return *cache;
  const int64_t fp8_dim = width_of(cache) == 656 ? 576 : 512;
  const int64_t dim = cache->dtype == FM_BF16 ? width_of(cache) : fp8_dim;
  const fm_tensor rows = TENSOR(FM_BF16, slots_in(cache), dim);
  for (int64_t slot = 0; slot < rows.shape[0]; slot++)
    decode_row(row_at(cache, format, slot), (uint16_t *)rows.data + slot * dim);
  return rows;
}
