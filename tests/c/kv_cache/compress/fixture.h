/* Inputs for the compressor, its formula, and a way to run it on a state that is in use. */
#ifndef COMPRESS_FIXTURE_H
#define COMPRESS_FIXTURE_H

#include "harness/harness.h"

#include <fulmen/compress.h>

extern const operation compress_op;

typedef struct compressor {
  fm_dtype rows, parameters; /* of x and gate; of bias and norm_weight */
  int dim, ratio;
  bool overlap;
  int rope_dim;
} compressor;

/* The model's three, with `rows` of f32. */
extern const compressor csa, csa_indexer, hca;

static inline int64_t span_of(compressor kind) { return kind.ratio * (1 + kind.overlap); }

/* A whole sequence with no positions, slots or state, into an f32 matrix with a row to spare. */
fm_compress_args whole_sequence(compressor kind, int64_t tokens);

/* The same tokens again as `sequences` of equal length, whose entries follow each other in out. */
void cut_into_sequences(fm_compress_args *args, int64_t sequences);

void describe_compressor(compressor kind, const char *note);

/* Against the formula in double, for a call with an f32 out that has no use for a state. */
void check_entries(const fm_compress_args *args, layout arrangement);

/* As run_once, except that the call finds the state as `args` has it, and not poisoned. */
bool run_on_state(const fm_compress_args *args, call_options options);

#endif
