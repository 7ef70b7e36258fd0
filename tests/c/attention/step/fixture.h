/* Inputs for the lists of slots and for a whole step, and what the lists must be. */
#ifndef STEP_FIXTURE_H
#define STEP_FIXTURE_H

#include "attention/sparse/encoding.h"
#include "indexer/paged/fixture.h"

#include <fulmen/step.h>

extern const operation recent_slots_op, expand_pools_op, sparse_step_op;

/* Positions from 0 to `most`; the first tokens have the edges, and some are padding. */
fm_tensor mixed_positions(int64_t tokens, int64_t most);
/* Rows of a table of `count`, now and then one that it lacks. */
fm_tensor mixed_sequences(int64_t tokens, int64_t count);
/* Page numbers below `pages`, now and then one that is not. */
fm_tensor mixed_table(int64_t sequences, int64_t max_pages, int64_t pages);

/* Arguments with all three outputs, which hold what the header says. */
fm_recent_slots_args worked_out_slots(fm_recent_slots_args inputs, int64_t n);

/* Pools of 3 sequences, some that their queries do not see, in a table that some are past. */
fm_expand_pools_args pools_args(int tokens, int count, int ratio, int page_size);

typedef struct layer {
  const char *name;
  int dim;
  row_format rows;
  int ratio; /* 0 without kv */
  int topk, window;
  pairing indexer;
} layer;

/* V3.2 and V4's three kinds, with short lists. */
extern const layer v32_layer, sliding_layer, csa_layer, hca_layer;

/* With mixed positions and tables, a sink, lse and indices. `entries` is what a row of kv's table
 * has room for. */
fm_sparse_step_args step_args(layer kind, int sequences, int next_n, int entries);

/* The indexer's call within a step, without lengths and indices. */
fm_paged_indexer_topk_args indexer_of(const fm_sparse_step_args *args);

#endif
