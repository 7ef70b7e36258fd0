/* Inputs for sparse attention, and a check that runs a case on every back end. */
#ifndef ATTENTION_FIXTURE_H
#define ATTENTION_FIXTURE_H

#include "encoding.h"

extern const operation sparse_attention_op;
extern const operation sparse_e4m3_op; /* which has the scales too */

typedef struct sparse_shape {
  int queries, keys, heads, dim, value_dim, list_length;
} sparse_shape;

/* Normal q and kv, valid indices, logits of unit variance, an lse, and no lengths or sink. */
fm_sparse_attention_args sparse_args(sparse_shape shape);

/* The caches of a call whose V is 512. */
typedef struct sparse_caches {
  int dim, count;
  struct {
    row_format format;
    int page_size; /* 0 for a matrix */
  } of[2];
} sparse_caches;

/* Each format alone at each D that it has, and each pair of formats. Dense, all suit sm90. */
enum { LONE_CACHES = 5, CACHE_PAIRS = 8, E4M3_CACHES = 4, NAMED_CACHES = 8 };
extern const sparse_caches lone_caches[LONE_CACHES], cache_pairs[CACHE_PAIRS];
/* The same for an e4m3 q: two alone, and then two pairs. */
extern const sparse_caches e4m3_caches[E4M3_CACHES];
/* The formats that a call has to name: five alone, and then pairs. sm90 lacks the last. */
extern const sparse_caches named_caches[NAMED_CACHES];

typedef struct cached_shape {
  sparse_caches caches;
  int queries, heads;
  int entries[2]; /* of each list */
} cached_shape;

/* As sparse_args, with `keys` rows in the first cache and two thirds of that in the second. Over
 * ROWS_E4M3, q is e4m3 too, and both have scales. */
fm_sparse_attention_args cached_args(cached_shape shape, int keys);
void set_scales(fm_sparse_attention_args *args, double q_scale, double kv_scale);
/* The same over a few pages, with masks and a sink. */
fm_sparse_attention_args masked_cached_args(cached_shape shape);

/* The tensors of the first list or of the extra one. */
typedef struct sparse_list {
  fm_tensor *kv, *indices, *lengths;
  int64_t *format;
} sparse_list;

sparse_list list_in(const fm_sparse_attention_args *args, int which);
int list_count(const fm_sparse_attention_args *args);

/* Makes about one index in five invalid. */
void add_invalid_indices(const fm_sparse_attention_args *args);
/* Random lengths; the first are whole, too long, zero, negative and one, in another order for the
 * extra list. */
void add_lengths(fm_sparse_attention_args *args);
void add_sink(fm_sparse_attention_args *args);
void add_masks_and_sink(fm_sparse_attention_args *args); /* those three */

typedef enum length_pattern {
  RAGGED,     /* anything, with zeros and the edges of a kernel's steps among them */
  ONE_LONG,   /* one query has whole lists, and the others none */
  MOSTLY_FEW, /* a few entries or none, and now and then all */
  ALL_EMPTY,
  ALL_WHOLE,
  LENGTH_PATTERNS
} length_pattern;

void set_lengths(fm_sparse_attention_args *args, length_pattern pattern);

/* The slot at place j of a query's list, or -1 if that place is masked. */
int64_t named_slot(sparse_list list, int64_t query, int64_t j);

/* Gives a list `spare` more entries and the same rows. With `by_lengths` the new entries are slot 0
 * and past its lengths; without, it has no lengths and all masked entries are -1. */
void lengthen_list(sparse_list list, int64_t spare, bool by_lengths);

/* Fills the slots that no list names with NaN. */
void poison_unnamed_slots(const fm_sparse_attention_args *args);

void describe_attention(const fm_sparse_attention_args *args, layout arrangement);

/* Against the formula in double, with and without batch_invariant and fp8_probabilities. In a large
 * case only some heads of each query are worked out, and the others need only be written and
 * finite. */
void check_attention(const fm_sparse_attention_args *args, layout arrangement);

/* The same for masked_cached_args. */
void check_masked_caches(cached_shape shape, layout arrangement);

#endif
