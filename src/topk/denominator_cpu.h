/* A row's softmax denominator, in fixed blocks so that it does not depend on who sums them. */
#ifndef FM_TOPK_DENOMINATOR_CPU_H
#define FM_TOPK_DENOMINATOR_CPU_H

#include "topk/emit.h"
#include "topk/keys.h"

#define fm_sum_blocks FM_ISA_SYMBOL(fm_sum_blocks)
#define fm_combine_blocks FM_ISA_SYMBOL(fm_combine_blocks)

enum { FM_LOGIT_BLOCK = 4096 };

/* Writes the denominator of each block of `logits`. */
void fm_sum_blocks(const fm_scores *logits, float temperature, fm_denominator *blocks);

fm_denominator fm_combine_blocks(const fm_denominator *blocks, int64_t count, float temperature);

#endif
