/* Inputs for the preparation of q and k, and checks that run a case on every back end. */
#ifndef PREPARE_FIXTURE_H
#define PREPARE_FIXTURE_H

#include "indexer/paged/formats.h"

/* k's outputs exclude each other, so the harness sees each form as an operation. */
extern const operation prepare_q_op, prepare_k_op, prepare_cache_op;

typedef struct prepare_case {
  fm_dtype dtype;
  format output;
  int tokens, heads, dim; /* no heads means k */
  int rope_dim;
  fm_norm norm;
  uint32_t flags;
} prepare_case;

/* The arguments of either operation, with `out` and `scales`: q's if x has three dimensions. */
typedef fm_indexer_prepare_k_args prepare_inputs;

/* Normal numbers off center, with every optional tensor that the case allows. The second token's
 * position, and a few more, are outside the tables. */
prepare_inputs prepare_normal(prepare_case spec);

fm_indexer_prepare_q_args prepare_q_args(const prepare_inputs *in);
/* The same keys into shuffled slots of a cache with spare room; some slots do not exist. */
prepare_inputs into_cache(const prepare_inputs *in, int64_t page_size);

/* Fills `out` and `scales` with the reference's result. */
void prepare_by_reference(const prepare_inputs *in);
/* They must be the roundings of the header's steps in double, give or take fp32's errors. */
void expect_prepared_accurately(const prepare_inputs *in);

/* Every back end must give the reference's bits. That leaves those in `out` and `scales`. */
void check_prepared_bits(const prepare_inputs *in, layout arrangement);
void check_cached_bits(const prepare_inputs *in, int64_t page_size, layout arrangement);

#endif
