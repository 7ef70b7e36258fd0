/* Inputs and checks for fm_paged_append. */
#ifndef APPEND_FIXTURE_H
#define APPEND_FIXTURE_H

#include "harness/harness.h"

#include <fulmen/paged_append.h>

extern const operation paged_append_op;
extern const operation paged_append_fixed_op; /* kv_scales is an input */

typedef enum scaling { NO_SCALES, FIXED_SCALES, MAINTAINED_SCALES } scaling;

typedef struct cache_kind {
  fm_dtype dtype;
  scaling scales;
} cache_kind;

enum { CACHE_KINDS = 6 };
extern const cache_kind cache_kinds[CACHE_KINDS];
#define GROWING_CACHE ((cache_kind){FM_E4M3, MAINTAINED_SCALES})

typedef struct append_shape {
  int tokens, heads, dim, value_dim;
  int pages, page_size; /* a page size of 0 leaves that dimension out */
} append_shape;

/* Tokens of very different sizes, for distinct slots in any order, and caches of random bytes. */
fm_paged_append_args paged_append_args(append_shape shape, fm_dtype dtype, cache_kind kind);

/* Puts some slots outside the cache. */
void skip_some_tokens(const fm_paged_append_args *args);

/* Runs the call on the current back end, from and to the contents of its own caches and scales. */
bool append_in_place(const fm_paged_append_args *args, call_options options);

/* Every back end must leave every byte as the header says. `args` keeps its contents. */
void check_paged_append(const fm_paged_append_args *args, layout arrangement);

#endif
