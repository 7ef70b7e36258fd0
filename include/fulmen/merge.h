/* Merging the results of attention over separate sets of keys. */
#ifndef FULMEN_MERGE_H
#define FULMEN_MERGE_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Given each set's out and lse, computed without a sink, gives those of one pass over all the keys.
 * For each t and h:
 *
 *   lse = log sum_p exp(parts_lse[p])
 *   out = sigmoid(lse - sink[h]) * sum_p exp(parts_lse[p] - lse) * parts[p]
 *
 * A part is empty if its lse is -inf, or +inf, which is FlashMLA's mark of an empty row. An empty
 * part never influences a result, whatever bits it holds. With only empty parts, or P = 0, out is 0
 * and lse is -inf. A sink may be infinite: -inf is none, and +inf gives out 0. A NaN in parts_lse
 * makes that head's out and lse NaN.
 *
 * Sums are in fp32, in the order of p. On one back end a head's bits depend only on its own sink
 * and parts, not on the batch. No back end needs a workspace.
 *
 * out and lse may start with B, n instead of T. The last dimension of parts and of out has
 * stride 1.
 * Limits: P and T at most 2^30, H at most 4096, V from 1 to 65536. */
typedef struct fm_merge_attention_args {
  size_t struct_size;
  fm_tensor parts;     /* float [P, T, H, V] */
  fm_tensor parts_lse; /* f32 [P, T, H]: natural log */
  fm_tensor sink;      /* optional float [H]; -inf if absent */
  fm_tensor out;       /* output, float [T, H, V] */
  fm_tensor lse;       /* optional output, f32 [T, H]: without the sink */
} fm_merge_attention_args;

FM_API fm_status fm_merge_attention(const fm_merge_attention_args *args, const fm_context *context);
FM_API fm_status fm_merge_attention_workspace(const fm_merge_attention_args *args,
                                              const fm_context *context, size_t *bytes);
FM_API fm_status fm_merge_attention_kernel(const fm_merge_attention_args *args,
                                           const fm_context *context, const char **name);

#ifdef __cplusplus
}
#endif

#endif
