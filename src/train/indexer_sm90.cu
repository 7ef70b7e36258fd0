/* The indexer's backward on Hopper, without lists. One kernel accumulates grad_q in registers and
 * another grad_k, and each recomputes z = q k^T. That is four GEMMs where three would do, but it
 * needs no atomics, so it is deterministic. In both, a producer warpgroup loads tiles of 64 rows by
 * TMA for three consumer warpgroups. grad_k is split-K over the queries, and a third kernel
 * combines the partials. Bound by the tensor cores, and by power. */
#include "core/arena.h"
#include "train/sm90/indexer_keys.cuh"
#include "train/sm90/indexer_queries.cuh"

namespace {

constexpr int SUM_THREADS = 256;
constexpr int WAVES = 4;      /* of CTAs, to balance causal ranges */
constexpr int MIN_SPLIT = 16; /* queries */

__global__ __launch_bounds__(SUM_THREADS) void sum_partials(const fm_gradients p,
                                                            const float *partials,
                                                            const int splits) {
  const int64_t count = (int64_t)p.lists.keys * DIM;
  const int64_t at = ((int64_t)blockIdx.x * SUM_THREADS + threadIdx.x) * 2;
  if (at >= count)
    return;
  const void *row = fm_at(&p.grad_k, at / DIM, 0);
  float2 sum = p.accumulate ? ((const float2 *)row)[at % DIM / 2] : float2{};
#pragma unroll 8
  for (int split = 0; split < splits; split++) {
    const float2 term = *(const float2 *)&partials[split * count + at];
    sum = make_float2(sum.x + term.x, sum.y + term.y);
  }
  fm_store_pair(fm_at(&p.grad_k, at / DIM, 0), p.grad_k.dtype, (int)(at % DIM / 2), sum);
}

int64_t query_ctas(const fm_gradients &p) {
  return fm_ceil_div(p.lists.queries * fm_ceil_div(p.heads, ROWS), CONSUMERS);
}

job plan(const void *problem, const fm_exec *exec, fm_arena *arena) {
  job work = {};
  work.p = *(const fm_indexer_gradients *)problem;
  const fm_key_lists &lists = work.p.base.lists;
  work.head_tiles = (int)fm_ceil_div(work.p.base.heads, ROWS);
  work.splits = (int)fm_clamp((int64_t)WAVES * exec->num_sms / fm_ceil_div(lists.keys, CTA_KEYS), 1,
                              fm_ceil_div(lists.queries, MIN_SPLIT));
  work.partials =
      (float *)fm_arena_take(arena, (int64_t)work.splits * lists.keys * DIM, sizeof(float));
  return work;
}

/* As [query, row, byte]. An axis of one element has a stride of 0, which TMA takes. */
fm_status make_tile_desc(const fm_view &x, int64_t queries, int64_t query_stride, int64_t rows,
                         int64_t row_stride, CUtensorMap *desc) {
  const fm_tma_dim axes[] = {
      {2 * DIM, 1, WIDTH}, {rows, 2 * row_stride, ROWS}, {queries, 2 * query_stride, 1}, {1, 0, 1}};
  return fm_make_tma_desc(x.data, FM_COUNT(axes), axes, desc);
}

const char *cannot_implement(const void *problem) {
  const fm_gradients &p = *(const fm_gradients *)problem;
  if (p.lists.listed)
    return "with indices, D of 128 and the rows of q, k and their gradients aligned to 16 bytes";
  if (p.dim != DIM)
    return "D of 128";
  if (!p.lists.queries || !p.lists.keys || query_ctas(p) > INT32_MAX)
    return "at least one query and one key, and T * H under 2^38";
  if (p.lists.keys > FM_SM90_MAX_COLUMNS)
    return "S of at most 2^20";
  if (!fm_tma_can_address(p.q, 2) || !fm_tma_can_address(p.k))
    return "the rows of q and k aligned to 16 bytes, in rising order";
  return fm_rows_aligned(&p.grad_q, 2, 16) && fm_rows_aligned(&p.grad_k, 1, 16)
             ? nullptr
             : "the rows of grad_q and grad_k aligned to 16 bytes";
}

size_t workspace(const void *problem, const fm_exec *exec) {
  fm_arena arena = {};
  plan(problem, exec, &arena);
  return fm_arena_bytes(&arena);
}

fm_status run(const void *problem, const fm_exec *exec) {
  fm_arena arena = fm_arena_of(exec);
  job work = plan(problem, exec, &arena);
  const fm_gradients &p = work.p.base;
  FM_TRY(make_tile_desc(p.q, p.lists.queries, p.q.stride[0], p.heads, p.q.stride[1], &work.q_desc));
  FM_TRY(make_tile_desc(p.k, 1, 0, p.lists.keys, p.k.stride[0], &work.k_desc));
  FM_TRY(fm_launch(find_grad_q, {(unsigned)query_ctas(p), THREADS, sizeof(queries_shared)}, exec,
                   work));
  const dim3 key_grid((unsigned)fm_ceil_div(p.lists.keys, CTA_KEYS), work.splits);
  FM_TRY(fm_launch(find_grad_k, {key_grid, THREADS, sizeof(keys_shared)}, exec, work));
  const int64_t sum_ctas = fm_ceil_div((int64_t)p.lists.keys * DIM / 2, SUM_THREADS);
  return fm_launch(sum_partials, {(unsigned)sum_ctas, SUM_THREADS, 0}, exec, p,
                   (const float *)work.partials, work.splits);
}

} // namespace

const fm_kernel fm_indexer_backward_sm90 = {"indexer_backward.sm90", FM_BACKEND_SM90,
                                            cannot_implement, workspace, run};
