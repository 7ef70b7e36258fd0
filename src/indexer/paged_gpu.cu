/* The paged indexer on any GPU, for every shape. A persistent CTA takes up to 8 queries of a
 * sequence and 128 of its keys at a time, which its warps share as in tiles.cuh. Bound by staging
 * the operands through shared memory. */
#include "indexer/located_tiles.cuh"
#include "indexer/paged_passes.cuh"

namespace {

using namespace fm_indexer_tiles;

struct shared_layout : located_operands {
  fm_schedule_scratch schedule;
};
static_assert(sizeof(shared_layout) <= FM_PORTABLE_SHARED_BYTES);

template <fm_key_format FORMAT>
FM_DEVICE void score_tile(const fm_paged_indexer_problem &p, const fm_paged_pass &pass,
                          const fm_query_group &group, int first_key) {
  shared_layout &shared = fm_shared<shared_layout>();
  const int thread = (int)threadIdx.x;
  const int key = first_key + thread;
  const bool listed = thread < KEYS && key < group.length && group.sequence >= 0;
  const int page = listed ? fm_table_entry(&p.table, group.sequence, key / p.cache.page_size) : -1;
  const bool masked = !fm_page_exists(&p.table, page);
  const uint8_t *scale = fm_cached_scale(&p.cache, page, key % p.cache.page_size);
  const float k_scale = FORMAT == FM_KEYS_FP8 && !masked ? *(const float *)scale : 1.0f;
  if (thread < KEYS) {
    shared.keys[thread] = masked ? nullptr : fm_cached_key(&p.cache, page, key % p.cache.page_size);
    shared.scales[thread] = scale;
  }
  __syncthreads();
  if (p.indexer.dim <= DIMS)
    stage_keys<FORMAT>(p.indexer, shared, 0);
  for (int query = group.first; query < group.first + group.count; query++) {
    sum_heads<FM_OPERAND_TYPE<STORED<FORMAT>>>(
        p.indexer, shared, query, [&](int dim) { stage_keys<FORMAT>(p.indexer, shared, dim); },
        [&](int head, int dim) { stage_q<FORMAT>(p, shared, query, head, dim); });
    if (thread < KEYS && key < fm_scored_length(p, pass, query))
      fm_pass_row(pass, query)[key] =
          fm_pass_bits(pass, fm_scaled_score(shared.sums[thread], k_scale), masked);
  }
}

template <fm_key_format FORMAT>
__global__
__launch_bounds__(THREADS,
                  CTAS_PER_SM) void score(const __grid_constant__ fm_paged_indexer_problem p,
                                          const __grid_constant__ fm_paged_pass pass) {
  const fm_paged_schedule<THREADS, KEYS> schedule = {p, pass, QUERIES};
  schedule.run(fm_shared<shared_layout>().schedule,
               [&](const fm_query_group &group, int first_tile, int end_tile) {
                 for (int tile = first_tile; tile < end_tile; tile++)
                   score_tile<FORMAT>(p, pass, group, tile * KEYS);
               });
}

fm_status launch(const fm_paged_indexer_problem &p, const fm_paged_pass &pass,
                 const fm_exec *exec) {
  const auto kernel = p.cache.format == FM_KEYS_FP8   ? score<FM_KEYS_FP8>
                      : p.cache.format == FM_KEYS_FP4 ? score<FM_KEYS_FP4>
                                                      : score<FM_KEYS_BF16>;
  return fm_launch(kernel, {dim3(CTAS_PER_SM * exec->num_sms), THREADS, sizeof(shared_layout)},
                   exec, p, pass);
}

fm_status run_scores(const void *problem, const fm_exec *exec) {
  return fm_paged_run_scores(*(const fm_paged_indexer_problem *)problem, launch, exec);
}

fm_status run_topk(const void *problem, const fm_exec *exec) {
  return fm_paged_run_topk(*(const fm_paged_indexer_problem *)problem, launch, exec);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_paged_indexer_scores_gpu = {
    "paged_indexer_scores.gpu", FM_BACKEND_GPU, nullptr, nullptr, run_scores};
FM_HOST_DATA const fm_kernel fm_paged_indexer_topk_gpu = {
    "paged_indexer_topk.gpu", FM_BACKEND_GPU, nullptr, fm_paged_topk_workspace, run_topk};
