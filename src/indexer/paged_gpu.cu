/* The paged indexer on any GPU, for every shape. A persistent CTA takes up to 8 queries of a
 * sequence and 128 of its keys at a time, which its warps share as in tiles.cuh. Pages are looked
 * up a tile ahead. Bound by staging the operands through shared memory. */
#include "indexer/located_tiles.cuh"
#include "indexer/paged_passes.cuh"

namespace {

using namespace fm_indexer_tiles;

struct shared_layout : located_operands {
  fm_schedule_scratch schedule;
};
static_assert(sizeof(shared_layout) <= FM_PORTABLE_SHARED_BYTES);

/* A thread's share of a tile of FP8 keys, on its way to shared memory. */
class held_keys {
  static constexpr int LANES = 8, VECTOR = 8; /* that share a row, and codes in a load */
  static constexpr int ROW_STEP = THREADS / LANES, DOWN = KEYS / ROW_STEP,
                       ACROSS = DIMS / LANES / VECTOR;
  using packet = fm_packet<2, uint8_t>;

  packet packets[DOWN][ACROSS] = {};

  FM_DEVICE int row(int i) { return (int)(threadIdx.x / LANES) + i * ROW_STEP; }
  FM_DEVICE int column(int j) { return ((int)(threadIdx.x % LANES) + j * LANES) * VECTOR; }

public:
  FM_DEVICE bool takes(const fm_key_cache &cache) {
    return cache.key_bytes <= DIMS &&
           ((uintptr_t)cache.data | cache.page_bytes | cache.key_bytes) % VECTOR == 0;
  }

  /* A masked key keeps what an earlier one left. */
  __device__ __forceinline__ void fetch(const located_operands &shared, int dim) {
#pragma unroll
    for (int i = 0; i < DOWN; i++) {
      const uint8_t *key = shared.keys[row(i)];
      const uint8_t *from = (const uint8_t *)fm_global_pointer(fm_global_address(key));
#pragma unroll
      for (int j = 0; j < ACROSS; j++)
        if (key && column(j) < dim)
          packets[i][j] = packet::load<true>(from + column(j), VECTOR);
    }
  }

  __device__ __forceinline__ void deposit(operands &shared) const {
#pragma unroll
    for (int i = 0; i < DOWN; i++)
#pragma unroll
      for (int j = 0; j < ACROSS; j++)
        stage_eight_codes(&shared.k[row(i) * PITCH], column(j), packets[i][j]);
  }
};

/* Scores a range of a group's tiles. A thread has one key of each. */
template <fm_key_format FORMAT> struct scorer {
  const fm_paged_indexer_problem &p;
  const fm_paged_pass &pass;
  const fm_query_group &group;
  const int first_tile, end_tile;
  shared_layout &shared = fm_shared<shared_layout>();
  fm_pending_index next_page = page_in(first_tile);

  struct own_key {
    bool masked;
    float scale;
  };

  FM_DEVICE uint32_t key_in(int tile) { return tile * KEYS + threadIdx.x; }

  __device__ __forceinline__ fm_pending_index page_in(int tile) const {
    return fm_request_index_at(&p.table.table, group.sequence, key_in(tile) / p.cache.page_size,
                               threadIdx.x < KEYS && tile < end_tile &&
                                   (int)key_in(tile) < group.length && group.sequence >= 0);
  }

  /* For each tile in turn. Ends with a barrier. */
  __device__ __forceinline__ own_key locate(int tile) {
    const int page = fm_settle_index(next_page), place = (int)(key_in(tile) % p.cache.page_size);
    const bool masked = !fm_page_exists(&p.table, page);
    const uint8_t *scale = fm_cached_scale(&p.cache, page, place);
    if (threadIdx.x < KEYS) {
      shared.keys[threadIdx.x] = masked ? nullptr : fm_cached_key(&p.cache, page, place);
      shared.scales[threadIdx.x] = scale;
    }
    next_page = page_in(tile + 1);
    const own_key key = {masked, FORMAT == FM_KEYS_FP8 && !masked ? *(const float *)scale : 1.0f};
    __syncthreads();
    return key;
  }

  template <class StageKeys>
  __device__ __forceinline__ void score_tile(int tile, own_key key, StageKeys stage) const {
    for (int query = group.first; query < group.first + group.count; query++) {
      sum_heads<STORED<FORMAT>>(
          p.indexer, shared, query, stage,
          [&](int head, int dim) { stage_q<FORMAT>(p, shared, query, head, dim); },
          group.count == 1 && tile > first_tile);
      if (threadIdx.x < KEYS && (int)key_in(tile) < fm_scored_length(p, pass, query))
        fm_pass_row(pass, query)[key_in(tile)] =
            fm_pass_bits(pass, fm_scaled_score(shared.sums[threadIdx.x], key.scale), key.masked);
    }
  }

  __device__ __forceinline__ void run_in_turn() {
    const auto stage = [&](int dim) { stage_keys<FORMAT>(p.indexer, shared, dim); };
    for (int tile = first_tile; tile < end_tile; tile++) {
      const own_key key = locate(tile);
      if (p.indexer.dim <= DIMS)
        stage(0);
      score_tile(tile, key, stage);
    }
  }

  /* The next tile's keys are in flight while one is scored. */
  __device__ __forceinline__ void run_overlapped() {
    held_keys held;
    own_key key = locate(first_tile);
    held.fetch(shared, p.indexer.dim);
    __syncthreads();
    for (int tile = first_tile; tile < end_tile; tile++) {
      held.deposit(shared);
      const own_key next = locate(tile + 1);
      held.fetch(shared, p.indexer.dim);
      score_tile(tile, key, [](int) {});
      key = next;
    }
  }
};

template <fm_key_format FORMAT>
__global__
__launch_bounds__(THREADS,
                  CTAS_PER_SM) void score(const __grid_constant__ fm_paged_indexer_problem p,
                                          const __grid_constant__ fm_paged_pass pass) {
  const fm_paged_schedule<THREADS, KEYS> schedule = {p, pass, QUERIES};
  schedule.run(fm_shared<shared_layout>().schedule,
               [&](const fm_query_group &group, int first_tile, int end_tile) {
                 scorer<FORMAT> cta = {p, pass, group, first_tile, end_tile};
                 if (FORMAT == FM_KEYS_FP8 && held_keys::takes(p.cache))
                   cta.run_overlapped();
                 else
                   cta.run_in_turn();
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
