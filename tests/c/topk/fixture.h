/* Inputs for top-k, its log-probabilities and argsort, and checks that run on every back end. */
#ifndef TOPK_FIXTURE_H
#define TOPK_FIXTURE_H

#include "harness/harness.h"
#include "topk/distributions.h"

extern const operation topk_op, topk_logprobs_op, argsort_op, topk_blocks_op;

typedef struct matrix {
  fm_tensor x, lengths, temperatures; /* the last two may be absent */
  const char *note;
} matrix;

/* f32, bf16 and f16 in turn. */
fm_dtype dtype_number(int turn);

matrix normal_matrix(fm_dtype dtype, int64_t rows, int64_t width);
matrix matrix_of(const distribution *scores, fm_dtype dtype, int64_t rows, int64_t width);
/* Rows take turns among the distributions, normal numbers and random bits, from a random start. */
matrix mixed_matrix(fm_dtype dtype, int64_t rows, int64_t width);

/* Puts infinities and NaN past the length, which may be out of range. */
void set_length(matrix *in, int64_t row, int64_t length);
/* Random lengths; the first row is whole, and some later ones empty, short or out of range. */
void add_ragged_lengths(matrix *in);
int64_t length_of(const matrix *in, int64_t row); /* clamped */

typedef struct request {
  int k;
  bool sorted, smallest;
  bool bare; /* without the optional output */
  double temperature;
  call_options placed;
} request;

fm_topk_args select_args(const matrix *in, request asked);
fm_topk_logprobs_args logprobs_args(const matrix *in, request asked);
fm_argsort_args argsort_args(const matrix *in, request asked);

/* Random starts and ends, some of them out of range or inverted. */
void add_random_bounds(fm_topk_args *args);
/* A table that is a little narrower than x, with a few entries that name no page. Without
 * `with_sequences`, `count` divides R. */
void add_random_table(fm_topk_args *args, int64_t page_size, int64_t count, bool with_sequences);

/* Indices must be those of a stable sort, values the input's bits, and log-probabilities close to
 * the formula in double. */
void check_select(const matrix *in, request asked);
void check_logprobs(const matrix *in, request asked);
void check_argsort(const matrix *in, request asked); /* uses `smallest` and `placed` */

typedef void selection_check(const matrix *in, request asked);

/* Runs `check` on a mixed matrix of its own. */
void check_mixed(selection_check *check, fm_dtype dtype, int64_t rows, int64_t width,
                 request asked);

/* Runs `check` on both sides of each k and each width up to `widest` at which kernels change, in
 * `dtypes` of the three. Direction, order and whether there are lengths vary among the cases. */
void check_boundaries(selection_check *check, int64_t rows, int64_t widest, int dtypes);

#endif
