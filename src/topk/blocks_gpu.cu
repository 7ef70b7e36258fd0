/* Choosing blocks on any GPU. A thread reduces a block, four elements at a time, and a CTA finishes
 * a row. Bound by memory bandwidth. */
#include "gpu/launch.cuh"
#include "gpu/vector.cuh"
#include "topk/blocks.h"

namespace {

constexpr int THREADS = 256;
constexpr int CTAS_PER_SM = 16;
constexpr int RUN = 4;

__global__
__launch_bounds__(THREADS) void reduce_blocks(const __grid_constant__ fm_blocks_problem p) {
  const int row = (int)blockIdx.x;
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
  for (int first = 0; first < p.rows.k - 1; first += THREADS) {
    const int32_t block = first + thread < p.rows.k - 1 ? blocks[first + thread] : -1;
    const bool counts = fm_block_counts(&p, row, block);
    const int before = fm_group_scan(fm_cta<THREADS>{}, counts, partials);
    if (counts)
      blocks[kept + before] = block;
    kept += fm_group_total(fm_cta<THREADS>{}, partials);
    __syncthreads();
  }
  for (int i = kept + thread; i < p.rows.k; i += THREADS)
    blocks[i] = i == kept ? fm_last_block(&p, row) : -1;
}

fm_status reduce(const fm_blocks_problem *p, const fm_exec *exec) {
  const int64_t splits = fm_min(fm_ceil_div(p->pitch, THREADS),
                                fm_ceil_div(CTAS_PER_SM * exec->num_sms, p->rows.rows));
  return fm_launch(reduce_blocks, {dim3((unsigned)p->rows.rows, (unsigned)splits), THREADS, 0},
                   exec, *p);
}

fm_status finish(const fm_blocks_problem *p, const fm_exec *exec) {
  return fm_launch(finish_rows, {dim3((unsigned)p->rows.rows), THREADS, sizeof(scan_scratch)}, exec,
                   *p);
}

fm_status run(const void *problem, const fm_exec *exec) {
  return fm_run_blocks(problem, exec, reduce, finish);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_topk_blocks_gpu = {"topk_blocks.gpu", FM_BACKEND_GPU, nullptr,
                                                   fm_blocks_workspace, run};
