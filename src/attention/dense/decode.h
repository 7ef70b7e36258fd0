/* Telling decode from prefill. */
#ifndef FM_ATTENTION_DENSE_DECODE_H
#define FM_ATTENTION_DENSE_DECODE_H

#include "attention/dense/dense.h"

enum { FM_DECODE_ROWS = 16 };

/* Whether the portable GPU kernel runs its variant for few rows: if on average a sequence has no
 * more than FM_DECODE_ROWS for a key head. A batch-invariant call's kernel cannot depend on that.
 */
FM_INLINE bool fm_dense_is_decode(const fm_dense_problem *p) {
  return !p->batch_invariant &&
         (int64_t)p->queries * (p->heads / p->kv_heads) <= (int64_t)p->sequences * FM_DECODE_ROWS;
}

#endif
