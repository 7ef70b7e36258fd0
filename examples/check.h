/* Each runs a call's first and last rows again on the reference back end, prints the error under
 * `label`, and returns whether it is within the limit. */
#ifndef EXAMPLES_CHECK_H
#define EXAMPLES_CHECK_H

#include <fulmen.h>
#include <fulmen/step.h>
#include <stdbool.h>

bool check_quantization(const char *label, const fm_quantize_args *args);
bool check_selection(const char *label, const fm_indexer_topk_args *args);
bool check_attention(const char *label, const fm_sparse_attention_args *args);
/* Both of those, for a step of one query a sequence, with `indices` and no window or sink. */
bool check_step(const fm_sparse_step_args *args);

#endif
