#include "attention/fixture.h"
#include "indexer/fixture.h"
#include "quant/fixture.h"

const operation *const operations[] = {&quantize_op, &indexer_scores_op, &indexer_topk_op,
                                       &sparse_attention_op, NULL};
