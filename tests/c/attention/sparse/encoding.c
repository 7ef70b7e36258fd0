#include "encoding.h"

#include "harness/minifloat.h"

#include <string.h>

enum { V32_BYTES = 656, V4_BYTES = 584, TAIL = 64, UE8M0_BIAS = 127, NAN_BYTE = 0xff };

static int64_t width_of(const fm_tensor *cache) { return cache->shape[cache->ndim - 1]; }
static int64_t page_size_of(const fm_tensor *cache) {
  return cache->ndim == 3 ? cache->shape[1] : 1;
}

int64_t slots_in(const fm_tensor *cache) { return cache->shape[0] * page_size_of(cache); }

const char *encoding_name(const fm_tensor *cache) {
  if (cache->dtype != FM_U8)
    return is_present(cache) ? fm_dtype_name(cache->dtype) : "none";
  return width_of(cache) == V32_BYTES ? "V3.2" : "V4";
}

static fm_tensor vector_at(void *data, fm_dtype dtype, int64_t count) {
  return (fm_tensor){.data = data, .dtype = dtype, .ndim = 1, .shape = {count}};
}

stored_row row_at(const fm_tensor *cache, int64_t slot) {
  const int64_t width = width_of(cache);
  char *row = (char *)cache->data + slot * width * (int64_t)fm_dtype_size(cache->dtype);
  if (cache->dtype != FM_U8)
    return (stored_row){vector_at(row, FM_E4M3, 0), vector_at(row, FM_F32, 0),
                        vector_at(row, cache->dtype, width)};
  if (width == V32_BYTES)
    return (stored_row){vector_at(row, FM_E4M3, 512), vector_at(row + 512, FM_F32, 4),
                        vector_at(row + 528, FM_BF16, TAIL)};
  const int64_t page_size = page_size_of(cache), number = slot % page_size;
  char *page = row - number * V4_BYTES;
  return (stored_row){vector_at(page + number * 576, FM_E4M3, 448),
                      vector_at(page + page_size * 576 + number * 8, FM_U8, 7),
                      vector_at(page + number * 576 + 448, FM_BF16, TAIL)};
}

void poison_slot(const fm_tensor *cache, int64_t slot) {
  const stored_row row = row_at(cache, slot);
  memset(row.codes.data, NAN_BYTE, byte_count(&row.codes));
  memset(row.scales.data, NAN_BYTE, byte_count(&row.scales));
  memset(row.tail.data, NAN_BYTE, byte_count(&row.tail));
}

static double scale_of(const stored_row *row, int64_t block) {
  const double stored = get(&row->scales, block);
  if (row->scales.dtype == FM_F32)
    return stored;
  return stored == NAN_BYTE ? NAN : ldexp(1, (int)stored - UE8M0_BIAS);
}

/* Up to 64 times the least that would do, so that the smallest codes occur too. */
static double stored_scale(double largest, row_format format, uint64_t bits) {
  const double scale = fmax(largest, 1e-4) / 448 * exp2(5 * uniform_from(bits));
  if (format == ROWS_V32_ANY)
    return bits % 8 ? scale : -scale;
  return format == ROWS_V4 ? ceil(log2(scale)) + UE8M0_BIAS : exp2(ceil(log2(scale)));
}

static void encode_row(const uint16_t *values, stored_row row, row_format format, uint64_t seed) {
  const int64_t codes = row.codes.shape[0], blocks = row.scales.shape[0];
  for (int64_t block = 0; block < blocks; block++) {
    const int64_t begin = block * codes / blocks, end = begin + codes / blocks;
    double largest = 0;
    for (int64_t d = begin; d < end; d++)
      largest = fmax(largest, fabs(minifloat_decode(FM_BF16, values[d])));
    set(&row.scales, block, stored_scale(largest, format, random_bits_at(seed, block)));
    const double scale = scale_of(&row, block);
    for (int64_t d = begin; d < end; d++)
      set(&row.codes, d, minifloat_decode(FM_BF16, values[d]) / scale);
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
  const fm_dtype dtype = format == ROWS_BF16 ? FM_BF16 : format == ROWS_E4M3 ? FM_E4M3 : FM_U8;
  const int64_t fp8_bytes = format == ROWS_V4 ? V4_BYTES : V32_BYTES;
  const int64_t width = dtype == FM_U8 ? fp8_bytes : dim;
  const fm_tensor cache = page_size
                              ? TENSOR(dtype, (count + page_size - 1) / page_size, page_size, width)
                              : TENSOR(dtype, count, width);
  memset(cache.data, NAN_BYTE, byte_count(&cache));
  if (format == ROWS_E4M3) {
    memcpy(cache.data, e4m3_codes(rows).data, (size_t)(count * dim));
    return cache;
  }
  for (int64_t slot = 0; slot < count; slot++)
    encode_row((uint16_t *)rows->data + slot * dim, row_at(&cache, slot), format, random_bits());
  return cache;
}

static void decode_row(stored_row row, uint16_t *values) {
  const int64_t codes = row.codes.shape[0], blocks = row.scales.shape[0];
  for (int64_t block = 0; block < blocks; block++) {
    const double scale = scale_of(&row, block);
    for (int64_t d = block * codes / blocks; d < (block + 1) * codes / blocks; d++)
      values[d] = (uint16_t)minifloat_encode(FM_BF16, (float)(get(&row.codes, d) * scale));
  }
  memcpy(values + codes, row.tail.data, byte_count(&row.tail));
}

fm_tensor decoded_rows(const fm_tensor *cache) {
  if (!is_present(cache) || cache->dtype == FM_F32 || cache->dtype == FM_E4M3)
    return *cache;
  const int64_t fp8_dim = width_of(cache) == V4_BYTES ? 512 : 576;
  const int64_t dim = cache->dtype == FM_BF16 ? width_of(cache) : fp8_dim;
  const fm_tensor rows = TENSOR(FM_BF16, slots_in(cache), dim);
  for (int64_t slot = 0; slot < rows.shape[0]; slot++)
    decode_row(row_at(cache, slot), (uint16_t *)rows.data + slot * dim);
  return rows;
}
