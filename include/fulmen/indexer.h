/* The lightning indexer, which scores S keys for each of T queries:
 *
 *   score[t, s] = k_scale[s] * sum_h weights[t, h] * q_scale[t, h] * max(0, q[t, h] . k[s])
 *
 * for starts[t] <= s < ends[t]. Both bounds are clamped to [0, S]; a start at or past its end is
 * an empty range. Keys outside a query's range never influence its result, and a query's result
 * never depends on the other queries. A NaN operand makes its scores NaN. One with an infinite
 * operand is what IEEE arithmetic gives, or NaN. Subnormal bf16 operands may count as zero.
 *
 * The last dimension of q and of k has stride 1.
 * Limits: T and S at most 2^30, H and D from 1 to 4096, topk at most 2^24.
 * FM_BACKEND_SM90 takes D of 32, 64 or 128 and H up to 128, with the rows of q and of k starting
 * on 16-byte boundaries and k's rows in ascending order in memory. It widens a 16-bit k_scale
 * first, with a further launch and 4 S bytes of workspace. */
#ifndef FULMEN_INDEXER_H
#define FULMEN_INDEXER_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Writes every score. A zero score is +0. */
typedef struct fm_indexer_scores_args {
  size_t struct_size;
  fm_tensor q;       /* e4m3 or bf16 [T, H, D] */
  fm_tensor k;       /* q's dtype [S, D] */
  fm_tensor weights; /* float [T, H]; may be negative */
  fm_tensor q_scale; /* optional float [T, H]; 1 if absent */
  fm_tensor k_scale; /* optional float [S]; 1 if absent */
  fm_tensor starts;  /* optional int [T]; 0 if absent */
  fm_tensor ends;    /* optional int [T]; S if absent */
  fm_tensor scores;  /* output, f32 [T, S] with a last stride of 1 */
  /* Scores outside a query's range are set to -inf; nonzero leaves that memory untouched. */
  int64_t keep_outside;
} fm_indexer_scores_args;

FM_API fm_status fm_indexer_scores(const fm_indexer_scores_args *args, const fm_context *context);
FM_API fm_status fm_indexer_scores_workspace(const fm_indexer_scores_args *args,
                                             const fm_context *context, size_t *bytes);
FM_API fm_status fm_indexer_scores_kernel(const fm_indexer_scores_args *args,
                                          const fm_context *context, const char **name);

/* Selects each query's topk best keys, without needing room for all T x S scores.
 *
 * The result is the exact top-k of what fm_indexer_scores gives on the same back end. Larger
 * scores rank first, a tie goes to the lower position, and NaN ranks below -inf. A query with
 * fewer than topk keys in range is padded with index -1 and value -inf.
 *
 * With `candidates`, a query's range is cut into blocks of candidate_size keys from its start, and
 * only the blocks that its row names are read. They may come in any order. A duplicate counts once,
 * and a number that is no block of the range, such as -1, is skipped. The result is the exact top-k
 * of those keys, and the time and the workspace follow n * candidate_size, not S. fm_topk_blocks
 * chooses such blocks. Limits: n at most 8192, candidate_size at most 65536. FM_BACKEND_SM90 takes
 * candidates of 8 keys, in FP4 or in e4m3 with f32 scales, with D of 128, in pages of a multiple of
 * 8, for an unsorted topk of at most 2048.
 *
 * Only with candidates, the keys may be FP4: k is u8 [S, D / 2], and k_scale u8 [S, D / 32] with a
 * last stride of 1. The formats of both, q, q_scale and the scores are then as in paged_indexer.h.
 *
 * With `blocks`, the call selects from all keys, and also chooses the candidates of later layers,
 * as fm_topk_blocks would from the same scores. Those are computed once, and held in the workspace
 * for as many queries as fit in 192 MiB, or for one. For blocks of 8 keys in e4m3, with D of 128
 * and H up to 32, Hopper's scorer finds the blocks' maxima itself, in at most 256 MiB for S up to
 * 2^27.
 *
 * Otherwise, and apart from that widened k_scale, the workspace does not grow with S once S reaches
 * topk. On a GPU it is at most 256 MiB for any T while topk, or n * candidate_size, is at most
 * 2^22. */
typedef struct fm_indexer_topk_args {
  size_t struct_size;
  fm_tensor q; /* these seven are as in fm_indexer_scores_args */
  fm_tensor k;
  fm_tensor weights;
  fm_tensor q_scale;
  fm_tensor k_scale;
  fm_tensor starts;
  fm_tensor ends;
  fm_tensor indices;      /* output, i32 [T, topk] with a last stride of 1: positions in k */
  fm_tensor values;       /* optional output, f32 [T, topk] with a last stride of 1: their scores */
  int32_t sorted;         /* nonzero orders a row by rank, not by ascending position */
  int32_t relative;       /* nonzero counts positions from the query's clamped start */
  fm_tensor candidates;   /* optional int [T, n] */
  int64_t candidate_size; /* only with candidates or blocks; 0 means 8 */
  fm_tensor blocks; /* optional output, i32 [T, n] with a last stride of 1; not with candidates */
} fm_indexer_topk_args;

FM_API fm_status fm_indexer_topk(const fm_indexer_topk_args *args, const fm_context *context);
FM_API fm_status fm_indexer_topk_workspace(const fm_indexer_topk_args *args,
                                           const fm_context *context, size_t *bytes);
FM_API fm_status fm_indexer_topk_kernel(const fm_indexer_topk_args *args, const fm_context *context,
                                        const char **name);

#ifdef __cplusplus
}
#endif

#endif
