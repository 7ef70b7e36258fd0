/* The indexer on any GPU, for the shapes that prefill_gpu.cu does not take. A CTA takes 8 queries
 * and loops over their keys in tiles of 128, which its warps share as in tiles.cuh. Bound by
 * staging q through shared memory. */
#include "indexer/prefill_gpu.cuh"
#include "indexer/tiles.cuh"

namespace {

using namespace fm_indexer_tiles;

struct shared_layout : operands {
  fm_select_scratch scratch;
  fm_range ranges[QUERIES];
  uint64_t thresholds[QUERIES];
  int32_t counts[QUERIES];
};
static_assert(sizeof(shared_layout) <= FM_PORTABLE_SHARED_BYTES);

template <fm_dtype TYPE>
FM_DEVICE void stage_keys(const fm_indexer_problem &p, shared_layout &shared, int first_key,
                          int dim) {
  stage_rows<TYPE, KEYS>(shared.k, p.dim - dim, [&](int row) -> const void * {
    const int key = first_key + row;
    return key < p.keys ? (const char *)fm_at(&p.k, key, 0) + dim * p.k.element_size : nullptr;
  });
}

template <fm_dtype TYPE>
__global__ __launch_bounds__(THREADS, CTAS_PER_SM) void score(const fm_indexer_problem p,
                                                              const fm_indexer_pass pass) {
  shared_layout &shared = fm_shared<shared_layout>();
  const int thread = (int)threadIdx.x;
  const bool selects = pass.entries;
  const int first_query = fm_cta_first_query(pass, QUERIES);
  const fm_range lane_range = fm_pass_range(p, pass, first_query + fm_lane() % QUERIES);
  if (thread < QUERIES) {
    shared.ranges[thread] = lane_range;
    shared.thresholds[thread] = 0;
    shared.counts[thread] = 0;
  }
  if (!selects && !p.keep_outside)
    fm_fill_outside(p, first_query, QUERIES);
  __syncthreads();

  fm_key_walk<KEYS> walk;
  walk.start(lane_range);
  for (int first_key; (first_key = walk.next()) >= 0;) {
    if (!fm_warp_any(fm_meets_range(lane_range, first_key, KEYS)))
      continue;
    if (p.dim <= DIMS)
      stage_keys<TYPE>(p, shared, first_key, 0);
    const int key = first_key + thread;
    const bool has_key = thread < KEYS && key < p.keys;
    const float k_scale = has_key ? fm_float_or(&p.k_scale, key, 0, 1.0f) : 0;
    for (int row = 0; row < QUERIES; row++) {
      const int query = first_query + row;
      if (!fm_meets_range(shared.ranges[row], first_key, KEYS))
        continue;
      sum_heads<TYPE>(
          p, shared, query, [&](int dim) { stage_keys<TYPE>(p, shared, first_key, dim); },
          [&](int head, int dim) { stage_q_rows<TYPE>(p, shared, query, head, dim); });
      if (!has_key || !fm_in_range(shared.ranges[row], key))
        continue;
      const float value = fm_scaled_score(shared.sums[thread], k_scale);
      if (!selects)
        ((float *)fm_at(&p.scores, query, 0))[key] = value;
      else if (fm_score_filter(shared.thresholds[row], key).passes(value))
        fm_list_of(pass, query)[atomicAdd(&shared.counts[row], 1)] = {value, key};
    }
    __syncthreads();
    for (int row = 0; selects && row < QUERIES; row++)
      if (shared.counts[row] + KEYS > pass.capacity)
        fm_compact_candidates(fm_cta<THREADS>{}, fm_list_of(pass, first_query + row),
                              &shared.counts[row], &shared.thresholds[row],
                              fm_indexer_max_selected(&p), shared.scratch);
  }
  if (selects && thread < QUERIES && first_query + thread < pass.end_query)
    pass.counts[fm_list_index(pass, first_query + thread)] = shared.counts[thread];
}

fm_status launch(const fm_indexer_problem &p, const fm_indexer_pass &pass, dim3 grid,
                 const fm_exec *exec) {
  return fm_launch(p.q.dtype == FM_E4M3 ? score<FM_E4M3> : score<FM_BF16>,
                   {grid, THREADS, sizeof(shared_layout)}, exec, p, pass);
}

fm_indexer_tiling tiling_for(const fm_indexer_problem &p) {
  return fm_suits_prefill_tiling(p) ? fm_prefill_tiling
                                    : fm_indexer_tiling{QUERIES, CTAS_PER_SM, launch};
}

fm_status run_scores(const void *problem, const fm_exec *exec) {
  const fm_indexer_problem &p = *(const fm_indexer_problem *)problem;
  return fm_indexer_run_scores(p, tiling_for(p), exec);
}

size_t topk_workspace(const void *problem, const fm_exec *exec) {
  const fm_indexer_problem &p = *(const fm_indexer_problem *)problem;
  return fm_indexer_topk_bytes(p, tiling_for(p), exec);
}

fm_status run_topk(const void *problem, const fm_exec *exec) {
  const fm_indexer_problem &p = *(const fm_indexer_problem *)problem;
  return fm_indexer_run_topk(p, tiling_for(p), exec);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_indexer_scores_gpu = {"indexer_scores.gpu", FM_BACKEND_GPU, nullptr,
                                                      nullptr, run_scores};
FM_HOST_DATA const fm_kernel fm_indexer_topk_gpu = {"indexer_topk.gpu", FM_BACKEND_GPU, nullptr,
                                                    topk_workspace, run_topk};
