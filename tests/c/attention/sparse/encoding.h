/* The formats of kv_cache.h, written and read with no code of the library's. */
#ifndef ATTENTION_ENCODING_H
#define ATTENTION_ENCODING_H

#include "harness/harness.h"

typedef enum row_format {
  ROWS_BF16,
  ROWS_V32,     /* with scales that are powers of two */
  ROWS_V32_ANY, /* with any scales, negative ones too */
  ROWS_V4,
  ROWS_E4M3, /* codes alone */
  ROWS_V32_NO_ROPE,
  ROWS_V41,
  ROWS_V41_FP4,
  ROWS_V41_PLANAR,
  ROWS_V41_FP4_PLANAR
} row_format;

/* The `format` of a call and of the functions below: FM_KV_AUTO wherever that will do. */
int64_t named_format(row_format format);

/* Whole pages with at least that many slots. A page size of 0 gives a matrix. */
fm_tensor cache_for(row_format format, int64_t dim, int64_t slots, int64_t page_size);

/* Quantizes a bf16 matrix, with scales that differ from block to block even where the values do
 * not. Every byte that holds no row is 0xff, which is NaN. */
fm_tensor encoded_rows(const fm_tensor *rows, row_format format, int64_t page_size);

/* A copy in e4m3 of the values divided by E4M3_SCALE, which brings normal ones near its top. */
#define E4M3_SCALE 0.0137
fm_tensor e4m3_codes(const fm_tensor *values);

/* The bf16 matrix that a cache stands for. Rows of f32 or ROWS_E4M3 come back as they are. */
fm_tensor decoded_rows(const fm_tensor *cache, int64_t format);

int64_t slots_in(const fm_tensor *cache); /* 0 if it is absent */
const char *encoding_name(const fm_tensor *cache, int64_t format);

/* Where one row is in a cache. */
typedef struct stored_row {
  fm_tensor codes;  /* e4m3, or u8 for pairs of e2m1; empty in a bf16 cache */
  fm_tensor scales; /* f32, e4m3, or u8 for ue8m0; empty in a bf16 cache */
  fm_tensor tail;   /* the bf16 elements that follow the codes; all of ROWS_E4M3 */
} stored_row;

stored_row row_at(const fm_tensor *cache, int64_t format, int64_t slot);
int64_t code_count(const stored_row *row);
void set_code(const stored_row *row, int64_t d, double value); /* which rounds and saturates */
/* NaN in each code, scale and element. */
void poison_slot(const fm_tensor *cache, int64_t format, int64_t slot);

#endif
