/* The Hopper top-k, for the families that select. */
#ifndef FM_TOPK_SIEVE_CUH
#define FM_TOPK_SIEVE_CUH

#include "topk/topk.h"

/* Longer rows are exact too, but slow. */
constexpr int FM_SIEVE_LONGEST = 1 << 20;

/* In scratch, a NaN that no arithmetic gives. It stands for a masked key, which is never taken. */
constexpr uint32_t FM_MASKED_SCORE = 0xffffffff;

/* A row of up to k elements is not read, unless values are wanted. */
struct fm_sieve_job {
  fm_topk_problem p;
  int32_t usual_length; /* of a long row, as far as the host can tell */
  /* x holds what the previous kernel, the indexer's, has scored, and is dead afterwards. */
  bool is_scratch = false;
  /* If given, where in x that kernel has put each row's range. Negative skips the row. */
  const int32_t *offsets = nullptr;
  bool are_rows_alike = false;                 /* in length, as a prompt's are */
  int32_t shortest = 0, longest = FM_MAX_ROWS; /* rows of other lengths are skipped too */
  bool table_has_slots = false;                /* of the pages' first keys, for their numbers */
  bool are_lengths_new = false;                /* that kernel also writes them, and the table */
};

/* What it needs and the problem lacks, or NULL. */
const char *fm_sieve_cannot_implement(const fm_topk_problem &p);
fm_status fm_launch_sieve(const fm_sieve_job &job, const fm_exec *exec);

#endif
