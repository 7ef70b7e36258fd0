/* Batch-invariant sparse attention on Hopper, for queries too few to fill the GPU. */
#ifndef FM_ATTENTION_SPARSE_TWO_PASS_CUH
#define FM_ATTENTION_SPARSE_TWO_PASS_CUH

#include "attention/sparse/sparse.h"

/* How many of the last queries are sooner done in two passes. Those before them make whole rounds
 * of one pass, which then needs no workspace. */
int32_t fm_two_pass_queries(const fm_sparse_problem &p, const fm_exec *exec);

/* These take the problem of those queries alone. */
size_t fm_two_pass_workspace(const fm_sparse_problem &p);
fm_status fm_attend_in_two_passes(const fm_sparse_problem &p, const fm_exec *exec);

#endif
