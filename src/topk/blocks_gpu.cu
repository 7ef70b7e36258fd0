/* Choosing blocks on any GPU. A thread reduces a block, four elements at a time, and a CTA finishes
 * a row. Bound by memory bandwidth. */
#include "gpu/launch.cuh"
#include "gpu/vector.cuh"
#include "topk/blocks.h"

namespace {

constexpr int THREADS = 256;
constexpr int CTAS_PER_SM = 16;
constexpr int RUN = 4;
constexpr int HELD = 8; /* of the chosen blocks, by a thread at a time */

__global__
__launch_bounds__(THREADS) void reduce_blocks(const __grid_constant__ fm_blocks_problem p) {
  const int row = (int)blockIdx.x;
  fm_grid_dependency_sync();
  const int count = fm_last_block(&p, row);
  const int first = (int)(blockIdx.y * THREADS + threadIdx.x);
  if (first == 0)
    p.counts[row] = count;
  for (int block = first; block < count; block += (int)gridDim.y * THREADS) {
    const uint32_t *x = (const uint32_t *)fm_topk_range(&p.rows, row) + (int64_t)block * p.size;
    float largest = -INFINITY;
#pragma unroll 2
    for (int at = 0; at < p.size; at += RUN) {
      const auto run = fm_packet<RUN, uint32_t>::load(x + at, p.size - at);
#pragma unroll
      for (int i = 0; i < RUN; i++)
        if (const float value = fm_float_of(run.word[i]); at + i < p.size && value > largest)
          largest = value;
    }
    fm_block_scores(&p, row)[block] = largest;
  }
}

struct scan_scratch {
  int partials[FM_MAX_GROUP_WARPS];
};

/* In place: the scan's barrier comes between a stretch's loads and its stores, which only move
 * down. */
__global__
__launch_bounds__(THREADS) void finish_rows(const __grid_constant__ fm_blocks_problem p) {
  int *partials = fm_shared<scan_scratch>().partials;
  const int row = (int)blockIdx.x;
  const int thread = (int)threadIdx.x;
  int32_t *blocks = (int32_t *)fm_at(&p.rows.indices, row, 0);
  int kept = 0;
  fm_grid_dependency_sync();
  const int last = fm_last_block(&p, row);
  for (int first = 0; first < p.rows.k - 1; first += HELD * THREADS) {
    int32_t held[HELD];
    float scores[HELD];
#pragma unroll
    for (int i = 0, at = first + thread * HELD; i < HELD; i++, at++)
      held[i] = at < p.rows.k - 1 ? blocks[at] : -1;
#pragma unroll
    for (int i = 0; i < HELD; i++)
      scores[i] = held[i] >= 0 ? fm_block_scores(&p, row)[held[i]] : -INFINITY;
    int own = 0;
#pragma unroll
    for (const float score : scores)
      own += score > -INFINITY;
    int32_t *to = blocks + kept + fm_group_scan(fm_cta<THREADS>{}, own, partials);
#pragma unroll
    for (int i = 0; i < HELD; i++)
      if (scores[i] > -INFINITY)
        *to++ = held[i];
    kept += fm_group_total(fm_cta<THREADS>{}, partials);
    __syncthreads();
  }
  for (int i = kept + thread; i < p.rows.k; i += THREADS)
    blocks[i] = i == kept ? last : -1;
}

fm_status reduce(const fm_blocks_problem *p, const fm_exec *exec) {
  const int64_t splits = fm_min(fm_ceil_div(p->pitch, THREADS),
                                fm_ceil_div(CTAS_PER_SM * exec->num_sms, p->rows.rows));
  return fm_launch(reduce_blocks,
                   {dim3((unsigned)p->rows.rows, (unsigned)splits), THREADS, 0, true}, exec, *p);
}

fm_status run(const void *problem, const fm_exec *exec) {
  return fm_run_blocks(problem, exec, reduce, fm_finish_blocks_on_gpu);
}

} // namespace

fm_status fm_finish_blocks_on_gpu(const fm_blocks_problem *p, const fm_exec *exec) {
  return fm_launch(finish_rows, {dim3((unsigned)p->rows.rows), THREADS, sizeof(scan_scratch), true},
                   exec, *p);
}

FM_HOST_DATA const fm_kernel fm_topk_blocks_gpu = {"topk_blocks.gpu", FM_BACKEND_GPU, nullptr,
                                                   fm_blocks_workspace, run};
