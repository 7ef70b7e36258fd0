/* Inputs for cache append and gather, and checks that run a case on every back end. */
#ifndef KV_FIXTURE_H
#define KV_FIXTURE_H

#include "attention/sparse/encoding.h"

extern const operation kv_append_op, kv_gather_op;
extern const operation e4m3_append_op, e4m3_gather_op; /* which have the scale too */

typedef struct kv_shape {
  row_format format;
  int dim;
  int page_size; /* 0 for a matrix */
} kv_shape;

enum { KV_FORMATS = 9, NO_TAIL = -1 };
extern const kv_shape kv_formats[KV_FORMATS]; /* each in small pages; bf16 and e4m3 first */

/* Whole pages with at least that many slots, which hold OUTPUT_POISON. */
fm_tensor blank_cache(kv_shape shape, int64_t slots);

/* Normal rows whose size changes every 32 elements, each bound for a slot of its own. The last
 * `tail_dim` elements come apart, unless that is NO_TAIL. */
fm_kv_append_args append_args(kv_shape shape, fm_dtype dtype, int64_t tokens, int tail_dim);

/* Random slots of a cache of random bytes, which stand for every kind of number and NaN. */
fm_kv_gather_args gather_args(kv_shape shape, int64_t slots, int64_t rows);

/* Puts every fourth slot, from the second on, outside the cache. */
void mask_some_slots(const fm_tensor *slots, const fm_tensor *cache);

/* Bit for bit against the header's words. The outputs in `args` end up as expected. */
void check_append(const fm_kv_append_args *args, layout arrangement);
void check_gather(const fm_kv_gather_args *args, layout arrangement);

#endif
