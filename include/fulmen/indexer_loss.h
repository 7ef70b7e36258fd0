/* The loss that teaches an indexer to follow the main attention.
 *
 * A query's keys are as in indexer_backward.h: its range in the dense warm-up, and the entries of
 * its list in the sparse stage. The main attention has A heads of E elements. They share G key
 * heads, where G divides A, and head a reads key head a / (A / G).
 *
 * The last dimension of every q and k, and of their gradients, has stride 1.
 * Limits: T, S and n at most 2^30, A from 1 to 4096, E from 1 to 1024. */
#ifndef FULMEN_INDEXER_LOSS_H
#define FULMEN_INDEXER_LOSS_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The main attention's probabilities, summed over its heads:
 *
 *   mass[t, s] = sum_a exp(scale * q[t, a] . k[s, a / (A / G)] - lse[t, a])
 *
 * It is 0 for what is not one of the query's keys. A head whose lse is -inf adds nothing.
 * FM_BACKEND_SM90 takes G of 1, A up to 128 and E of 128, 512 or 576, with the rows of q and k
 * starting on 16-byte boundaries. */
typedef struct fm_attention_mass_args {
  size_t struct_size;
  fm_tensor q;       /* bf16 [T, A, E] */
  fm_tensor k;       /* bf16 [S, G, E], or [S, E] if G is 1 */
  fm_tensor lse;     /* f32 [T, A]: natural log */
  fm_tensor starts;  /* optional int [T]; 0 if absent */
  fm_tensor ends;    /* optional int [T]; S if absent */
  fm_tensor indices; /* optional int [T, n] */
  fm_tensor mass;    /* output, f32 [T, S], or [T, n] with indices, with a last stride of 1 */
  double scale;      /* required, finite and not zero */
} fm_attention_mass_args;

FM_API fm_status fm_attention_mass(const fm_attention_mass_args *args, const fm_context *context);
FM_API fm_status fm_attention_mass_workspace(const fm_attention_mass_args *args,
                                             const fm_context *context, size_t *bytes);
FM_API fm_status fm_attention_mass_kernel(const fm_attention_mass_args *args,
                                          const fm_context *context, const char **name);

/* With p[t] the mass of the query's keys divided by its sum, and the softmax over the same keys:
 *
 *   loss[t] = sum_s p[t, s] * (log p[t, s] - log softmax(score[t])[s])
 *
 * The gradients are those of sum_t grad_loss[t] * loss[t]; give all three or none. The main
 * attention gets none. A query with no keys, or no mass on them, has loss 0 and adds nothing.
 * The workspace does not grow with T x S. */
typedef struct fm_indexer_loss_args {
  size_t struct_size;
  fm_tensor q; /* these six are as in fm_indexer_backward_args */
  fm_tensor k;
  fm_tensor weights;
  fm_tensor starts;
  fm_tensor ends;
  fm_tensor indices;
  fm_tensor attention_q; /* these three are q, k and lse of fm_attention_mass_args */
  fm_tensor attention_k;
  fm_tensor attention_lse;
  fm_tensor grad_loss; /* optional float [T]; 1 if absent */
  fm_tensor loss;      /* output, f32 [T] */
  fm_tensor grad_q;    /* optional outputs, as in fm_indexer_backward_args */
  fm_tensor grad_k;
  fm_tensor grad_weights;
  double attention_scale; /* required, finite and not zero */
  int64_t deterministic;  /* as in fm_indexer_backward_args */
} fm_indexer_loss_args;

FM_API fm_status fm_indexer_loss(const fm_indexer_loss_args *args, const fm_context *context);
FM_API fm_status fm_indexer_loss_workspace(const fm_indexer_loss_args *args,
                                           const fm_context *context, size_t *bytes);
FM_API fm_status fm_indexer_loss_kernel(const fm_indexer_loss_args *args, const fm_context *context,
                                        const char **name);

#ifdef __cplusplus
}
#endif

#endif
