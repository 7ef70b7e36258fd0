/* Inputs for the paged indexer, and checks that run a case on every back end. */
#ifndef PAGED_FIXTURE_H
#define PAGED_FIXTURE_H

#include "formats.h"
#include "indexer/oracle.h"

extern const operation paged_scores_op, paged_topk_op, paged_candidate_topk_op,
    paged_choosing_topk_op;

typedef struct pairing {
  format q, keys;
} pairing;
enum { PAIRINGS = 5 };
extern const pairing pairings[PAIRINGS]; /* all that the header allows, FP8 first */

typedef struct paged_shape {
  pairing formats;
  int sequences, next_n, heads, dim, page_size;
  int keys; /* that a row of the table has room for, at least */
} paged_shape;

typedef struct paged_inputs {
  vectors q, keys; /* the keys are [slots, D]; a call's arguments lay them out as pages */
  fm_tensor weights, block_table, lengths, sequences;
  int64_t page_size;
  int64_t columns; /* of the scores */
  bool keep_outside;
} paged_inputs;

/* Each sequence fills its row of the table with shuffled pages, none of which is page 0. In a very
 * large batch the sequences share pages. */
paged_inputs paged_normal(paged_shape shape);
paged_inputs paged_integers(paged_shape shape); /* every back end scores these exactly */

/* A sequence's last query gets `length`, and each one before it one key fewer. */
void set_sequence_length(const paged_inputs *in, int64_t sequence, int64_t length);
/* The last sequences are whole, empty, too long, negative and one key; the others are random. */
void set_ragged_lengths(const paged_inputs *in);
/* Runs of queries with random lengths from random sequences, some of which do not exist. */
void scramble_sequences(paged_inputs *in);
/* Puts page numbers that do not exist in about a quarter of the table. */
void invalidate_pages(const paged_inputs *in);
/* Makes NaN of every key that no query sees, and rubbish of every entry that none needs. */
void poison_unused(const paged_inputs *in);
paged_inputs make_ragged(paged_inputs in); /* with ragged lengths, and poison in all else */

static inline int64_t query_count(const paged_inputs *in) { return in->weights.shape[0]; }
int64_t table_keys(const paged_inputs *in); /* max_pages * page_size */
key_map paged_map(const paged_inputs *in);

paged_inputs take_paged_queries(const paged_inputs *in, const int64_t *queries, int64_t count);
fm_paged_indexer_scores_args paged_scores_args(const paged_inputs *in);
fm_paged_indexer_topk_args paged_topk_args(const paged_inputs *in, int64_t topk, bool with_values);
double paged_work(const paged_inputs *in);
void describe_paged(const paged_inputs *in, const char *note);

/* As their namesakes in indexer/fixture.h. */
void check_paged_scores(const paged_inputs *in, layout arrangement);
void check_exact_paged_scores(const paged_inputs *in, layout arrangement);
void check_paged_topk(const paged_inputs *in, topk_case options);

#endif
