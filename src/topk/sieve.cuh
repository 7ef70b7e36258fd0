/* The Hopper top-k, for the families that select. */
#ifndef FM_TOPK_SIEVE_CUH
#define FM_TOPK_SIEVE_CUH

#include "topk/topk.h"

/* The candidates that a CTA holds. A longer row is sampled and filtered first. */
constexpr int FM_SIEVE_CAPACITY = 8192;

struct fm_sieve_job {
  fm_topk_problem p;         /* an x of FM_I32 is scratch that holds sort keys, and has a table */
  int32_t shortest, longest; /* rows of other lengths are left as they are */
  int32_t unread;            /* x is not read for a row up to this long, which is at most k */
  int32_t usual_length;      /* of a long row, as far as the host can tell */
  bool is_first;             /* launch of its call: the lengths may still be being written */
};

/* What it needs and the problem lacks, or NULL. */
const char *fm_sieve_cannot_implement(const fm_topk_problem &p);
fm_status fm_launch_sieve(const fm_sieve_job &job, const fm_exec *exec);

#endif
