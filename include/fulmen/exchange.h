/* Exchanges between the R ranks of a group, each of which serves G of its `experts`:
 *
 *   route -> dispatch -> fm_gemm -> swiglu -> fm_gemm -> combine
 *
 * An exchange is a round, in which every rank sends and then receives, even if it has no rows. All
 * ranks make the same calls in the same order, with the same capacity C, k, row format and options.
 * T is each rank's own. A group has one round open at a time; to overlap two, use two groups.
 *
 * A send never waits for a peer, and a receive waits at most for the group's timeout. A call that
 * returns FM_INVALID_ARGUMENT, FM_UNSUPPORTED or FM_WORKSPACE_TOO_SMALL took no part in the round,
 * and may be made again. What goes wrong in a round fails the group: see fm_group_status. No row is
 * ever dropped without that. A graph can capture whole rounds. Except under NCCL, a round's calls
 * may also be captured in several graphs, which are then replayed in order.
 *
 * The last dimension of x, addend and out has stride 1, and scales may have any strides. Every back
 * end and transport gives the same bits, apart from a NaN's. Only the layer needs a workspace. */
#ifndef FULMEN_EXCHANGE_H
#define FULMEN_EXCHANGE_H

#include "group.h"
#include "moe_layer.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The parts of a round that a call does, as bits; 0 is the whole round. Each call of a round takes
 * the same inputs, but may leave out the outputs that it does not write. Ranks that share a thread
 * or a stream must all do one phase before any does the next. */
enum {
  FM_PHASE_SEND = 1,
  /* Optional, in a dispatch: waits, and writes only group_counts and group_ends, so that the caller
   * can size out. */
  FM_PHASE_COUNT = 2,
  FM_PHASE_EXPERTS = 4, /* in the layer: receives tokens, runs the experts, and sends the results */
  FM_PHASE_RECEIVE = 8
};

/* Sends rows that are already in order. The first counts[0, 0] + ... + counts[0, n - 1] rows of x
 * go to rank 0, the next run to rank 1, and so on. out gets rank 0's run, then rank 1's, with no
 * gaps, and out_counts[r] is rank r's counts[this rank]. So the same call on out and out_counts
 * sends every row back. A negative count is 0. Later rows of out are not written.
 *
 * It is FM_OVERFLOW if a run is longer than C, or the runs add up to more than T or M.
 * Limits: n at most G, and T and M at most 2^30. */
typedef struct fm_all_to_all_args {
  size_t struct_size;
  fm_group *group;
  int64_t phases;       /* FM_PHASE_* */
  int64_t capacity;     /* C; 0 means the group's max_tokens */
  fm_tensor x;          /* [T, D], of any dtype */
  fm_tensor x_scales;   /* optional f32 or u8 [T, S] */
  fm_tensor counts;     /* int [R, n], such as the rows for each expert */
  fm_tensor out;        /* output, x's dtype [M, D] */
  fm_tensor out_scales; /* with x_scales: output [M, S] */
  fm_tensor out_counts; /* output, i32 [R, n] */
} fm_all_to_all_args;

FM_API fm_status fm_all_to_all(const fm_all_to_all_args *args, const fm_context *context);
FM_API fm_status fm_all_to_all_workspace(const fm_all_to_all_args *args, const fm_context *context,
                                         size_t *bytes);
FM_API fm_status fm_all_to_all_kernel(const fm_all_to_all_args *args, const fm_context *context,
                                      const char **name);

/* Sends each token once to each rank that serves one of its choices. There each such choice gets a
 * row, ordered by expert, then source rank, token and choice:
 *
 *   out[rows[r, t, j]] = rank r's x[t]        out_weights[r, t, j] = rank r's weights[t, j]
 *
 * Every other entry of rows is -1, and of out_weights 0. An id outside [0, E), such as -1, goes
 * nowhere, and one that repeats gets a row each time. Rows that no choice has are not written.
 *
 *   mode          out          expert g's rows                       fm_gemm takes
 *   normal        [M, D]       end at group_ends[g], with padding    group_ends
 *   low latency   [G, M, D]    start at row g * M, which is out[g]   group_counts
 *
 * If a token's ids are distinct, M = R * C is always enough for low latency, and
 * R * C * min(k, G) + G * (alignment - 1) in normal mode. With `scatter`, the sender says which row
 * each choice gets instead; counts and ends stay as they were, and two choices must not name one
 * row.
 *
 * It is FM_OVERFLOW if T is more than C, or a row, padding included, falls outside out or out[g].
 * Limits: G * M, or M in normal mode, at most 2^30. */
typedef struct fm_moe_dispatch_args {
  size_t struct_size;
  fm_group *group;
  int64_t phases;         /* FM_PHASE_* */
  int64_t capacity;       /* C; 0 means the group's max_tokens */
  fm_tensor x;            /* [T, D], of any dtype */
  fm_tensor x_scales;     /* optional f32 or u8 [T, S] */
  fm_tensor ids;          /* int [T, k] */
  fm_tensor weights;      /* optional float [T, k], for a combine that pre-reduces */
  fm_tensor scatter;      /* optional int [T, k] */
  fm_tensor out;          /* output, x's dtype or e4m3 [M, D] or [G, M, D] */
  fm_tensor out_scales;   /* with x_scales, or f32 to quantize: output [M, S] or [G, M, S] */
  fm_tensor out_weights;  /* with weights: output, f32 [R, C, k] */
  fm_tensor rows;         /* output, i32 [R, C, k] */
  fm_tensor group_counts; /* output, i32 [G]: each expert's rows, without padding */
  fm_tensor group_ends;   /* optional output in normal mode, i32 [G] */
  int64_t alignment;      /* in normal mode, as in fm_moe_permute; 0 means 1 */
  /* Nonzero sends a bf16 or f16 x as e4m3, with the bits that fm_quantize gives with a block_size
   * of 128. Then x_scales is absent and S is ceil(D / 128). */
  int64_t quantize;
  int64_t power_of_two; /* as in fm_quantize */
  fm_tensor ticket;     /* optional output, i32 [1]: names this dispatch to its combine */
} fm_moe_dispatch_args;

FM_API fm_status fm_moe_dispatch(const fm_moe_dispatch_args *args, const fm_context *context);
FM_API fm_status fm_moe_dispatch_workspace(const fm_moe_dispatch_args *args,
                                           const fm_context *context, size_t *bytes);
FM_API fm_status fm_moe_dispatch_kernel(const fm_moe_dispatch_args *args, const fm_context *context,
                                        const char **name);

/* Sends each row back to its token, which sums them as fm_moe_unpermute does. With y[t, j] for
 * x[rows[this rank, t, j]] on the rank that serves ids[t, j]:
 *
 *   out[t] = 0 + weights[t, 0] * y[t, 0] + ... + weights[t, k - 1] * y[t, k - 1] + addend[t]
 *
 * An id outside [0, E) is left out, whatever its weight. On all ranks, ids, rows and
 * ticket are those of one dispatch, which need not be the latest. Otherwise it is FM_MISMATCH. Only
 * the ticket tells two dispatches apart that sent every choice to the same rank.
 *
 * With `prereduce`, each rank first sums its own terms of a token in that way, under row_weights,
 * and sends one row, rounded to x's dtype. The token adds those in the order of each rank's first
 * choice. Fewer bytes travel, but the bits then depend on R.
 *
 * It is FM_OVERFLOW if T is more than C, or an entry of rows is M or more. Between machines it is
 * too if over C * min(k, G) rows go to one rank, which takes repeated ids.
 * Limits: M at most 2^30. */
typedef struct fm_moe_combine_args {
  size_t struct_size;
  fm_group *group;
  int64_t phases;        /* FM_PHASE_* */
  fm_tensor x;           /* float [M, D], or [G, M / G, D] if those two step as one */
  fm_tensor rows;        /* int [R, C, k] */
  fm_tensor row_weights; /* optional with prereduce, float [R, C, k]: the dispatch's out_weights */
  fm_tensor ids;         /* int [T, k]; this and the next two are read by the receive */
  fm_tensor weights;     /* optional without prereduce, float [T, k]; absent weights are 1 */
  fm_tensor addend;      /* optional float [T, D] */
  fm_tensor out;         /* output, float [T, D] */
  int64_t prereduce;
  fm_tensor ticket; /* optional: the dispatch's, from all ranks or none */
} fm_moe_combine_args;

FM_API fm_status fm_moe_combine(const fm_moe_combine_args *args, const fm_context *context);
FM_API fm_status fm_moe_combine_workspace(const fm_moe_combine_args *args,
                                          const fm_context *context, size_t *bytes);
FM_API fm_status fm_moe_combine_kernel(const fm_moe_combine_args *args, const fm_context *context,
                                       const char **name);

/* fm_moe_layer with its experts spread over the ranks, in two rounds. `layer` holds this rank's
 * tokens and its G experts; its ids count all E, and its first_expert is 0. Its expected_rows
 * defaults to C * k / G. FP8 activations are quantized before they travel.
 *
 * With batch_invariant and without prereduce, on one back end a token gets the bits that
 * fm_moe_layer gives with all E experts, whatever R is.
 *
 * Every phase takes `out` and the workspace, though nothing stays there from one to the next. */
typedef struct fm_moe_parallel_layer_args {
  size_t struct_size;
  fm_group *group;
  int64_t phases;   /* FM_PHASE_*, with none skipped between two */
  int64_t capacity; /* C; 0 means the group's max_tokens */
  const fm_moe_layer_args *layer;
  /* The rows that the workspace has room for, past which it is FM_OVERFLOW. 0 means
   * R * C * min(k, G), which is always enough if a token's ids are distinct. */
  int64_t max_rows;
  int64_t prereduce; /* as in fm_moe_combine */
} fm_moe_parallel_layer_args;

FM_API fm_status fm_moe_parallel_layer(const fm_moe_parallel_layer_args *args,
                                       const fm_context *context);
FM_API fm_status fm_moe_parallel_layer_workspace(const fm_moe_parallel_layer_args *args,
                                                 const fm_context *context, size_t *bytes);
FM_API fm_status fm_moe_parallel_layer_kernel(const fm_moe_parallel_layer_args *args,
                                              const fm_context *context, const char **name);

#ifdef __cplusplus
}
#endif

#endif
