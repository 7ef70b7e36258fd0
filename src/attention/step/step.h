/* A step, as the calls that it is made of. */
#ifndef FM_ATTENTION_STEP_STEP_H
#define FM_ATTENTION_STEP_STEP_H

#include "attention/step/slots.h"

#include <fulmen/step.h>

typedef struct fm_step_problem {
  fm_sparse_step_args args;
  fm_slots_problem slots; /* kv's list ahead of the window's, still without their outputs */
  bool has_indexer;
} fm_step_problem;

/* Checks what ties the parts together, and shows the checker every tensor. What concerns one part
 * alone is left to that part's own query. */
fm_status fm_check_step(const fm_sparse_step_args *given, fm_checker *checker, fm_step_problem *p);

#endif
