/* A top-k among candidate blocks on any GPU, for a pass of queries at a time. One CTA sorts a
 * query's blocks, unless they ascend. Several then score them, 128 keys at a time as in tiles.cuh,
 * and keep q in shared memory if it fits. Bound by staging the keys, which no two queries share. */
#include "indexer/candidates.h"
#include "indexer/located_tiles.cuh"
#include "indexer/paged_passes.cuh"

namespace {

using namespace fm_indexer_tiles;

constexpr int LIST_THREADS = 512;
constexpr int WAVES = 4; /* of scoring CTAs, so that unequal lists even out */

struct list_scratch {
  int32_t blocks[FM_MAX_CANDIDATES];
  int partials[FM_MAX_GROUP_WARPS];
};

/* A bitonic sort, of a power of two. */
FM_DEVICE void sort(int32_t *blocks, int count) {
  for (int run = 2; run <= count; run *= 2)
    for (int apart = run / 2; apart > 0; apart /= 2) {
      for (int pair = (int)threadIdx.x; pair < count / 2; pair += LIST_THREADS) {
        const int low = 2 * pair - (pair & (apart - 1));
        const int32_t a = blocks[low], b = blocks[low + apart];
        blocks[low] = low & run ? max(a, b) : min(a, b);
        blocks[low + apart] = low & run ? min(a, b) : max(a, b);
      }
      __syncthreads();
    }
}

/* `padded` is n rounded up to a power of two. */
__global__
__launch_bounds__(LIST_THREADS) void list_blocks(const __grid_constant__ fm_candidate_problem p,
                                                 const __grid_constant__ fm_block_lists lists,
                                                 const int padded) {
  auto &[blocks, partials] = fm_shared<list_scratch>();
  const int thread = (int)threadIdx.x;
  const fm_candidate_query query = fm_candidate_query_at(&p, lists.first + (int)blockIdx.x);
  for (int j = thread; j < padded; j += LIST_THREADS)
    blocks[j] = j < p.count ? fm_candidate_at(&p, query, j) : FM_NO_BLOCK;
  __syncthreads();
  bool descends = false;
  for (int j = thread + 1; j < padded; j += LIST_THREADS)
    descends |= blocks[j] < blocks[j - 1];
  if (__syncthreads_or(descends))
    sort(blocks, padded);

  const int32_t *sorted = blocks;
  const auto is_new = [&](int j) {
    return sorted[j] != FM_NO_BLOCK && (j == 0 || sorted[j] != sorted[j - 1]);
  };
  const int each = (padded + LIST_THREADS - 1) / LIST_THREADS;
  const int end = min((thread + 1) * each, padded);
  int own = 0;
  for (int j = thread * each; j < end; j++)
    own += is_new(j);
  int count = fm_group_scan(fm_cta<LIST_THREADS>{}, own, partials);
  const int total = fm_group_total(fm_cta<LIST_THREADS>{}, partials);
  for (int j = thread * each; j < end; j++)
    if (is_new(j)) {
      fm_listed_blocks(&p, &lists, query.t)[count++] = sorted[j];
      if (count == total)
        lists.lengths[blockIdx.x] = fm_list_length(&p, query, total, sorted[j]);
    }
  if (total == 0 && thread == 0)
    lists.lengths[blockIdx.x] = 0;
}

template <fm_key_format FORMAT>
FM_DEVICE float key_scale(const fm_candidate_problem &p, fm_key_address at) {
  const bool has_one =
      at.scale && (FORMAT == FM_KEYS_FP8 || (FORMAT == FM_KEYS_BF16 && !fm_keys_are_paged(&p)));
  return has_one ? fm_load_wide(at.scale, p.all.indexer.k_scale.dtype, 0) : 1.0f;
}

template <fm_key_format FORMAT>
__global__ __launch_bounds__(THREADS,
                             CTAS_PER_SM) void score(const __grid_constant__ fm_candidate_problem p,
                                                     const __grid_constant__ fm_block_lists lists,
                                                     const __grid_constant__ fm_paged_pass pass) {
  located_operands &shared = fm_shared<located_operands>();
  const fm_indexer_problem &in = p.all.indexer;
  const int thread = (int)threadIdx.x;
  const int t = lists.first + (int)blockIdx.x;
  const int length = lists.lengths[blockIdx.x];
  bool has_q = false;
  for (int first = (int)blockIdx.y * KEYS; first < length;
       first += (int)gridDim.y * KEYS, has_q = true) {
    const bool has_key = thread < KEYS && first + thread < length;
    fm_key_address at = {};
    if (has_key) {
      const fm_candidate_query query = fm_candidate_query_at(&p, t);
      at = fm_candidate_key(&p, query, fm_listed_position(&p, &lists, query, first + thread));
    }
    const float k_scale = key_scale<FORMAT>(p, at);
    if (thread < KEYS) {
      shared.keys[thread] = at.key;
      shared.scales[thread] = at.scale;
    }
    __syncthreads();
    if (in.dim <= DIMS)
      stage_keys<FORMAT>(in, shared, 0);
    sum_heads<STORED<FORMAT>>(
        in, shared, t, [&](int dim) { stage_keys<FORMAT>(in, shared, dim); },
        [&](int head, int dim) { stage_q<FORMAT>(p.all, shared, t, head, dim); }, has_q);
    if (has_key)
      fm_pass_row(pass, t)[first + thread] =
          fm_pass_bits(pass, fm_scaled_score(shared.sums[thread], k_scale), !at.key);
  }
}

__global__
__launch_bounds__(LIST_THREADS) void renumber(const __grid_constant__ fm_candidate_problem p,
                                              const __grid_constant__ fm_block_lists lists) {
  const fm_candidate_query query = fm_candidate_query_at(&p, lists.first + (int)blockIdx.x);
  int32_t *indices = (int32_t *)fm_at(&p.all.indexer.indices, query.t, 0);
  for (int i = (int)threadIdx.x; i < p.all.indexer.topk && indices[i] >= 0; i += LIST_THREADS)
    indices[i] = fm_listed_index(&p, &lists, query, indices[i]);
}

fm_status launch_scores(const fm_candidate_problem &p, const fm_block_lists &lists,
                        const fm_paged_pass &pass, const fm_exec *exec) {
  int padded = 1;
  while (padded < p.count)
    padded *= 2;
  FM_TRY(fm_launch(list_blocks, {dim3((unsigned)lists.rows), LIST_THREADS, sizeof(list_scratch)},
                   exec, p, lists, padded));
  const bool fp4 = p.all.cache.format == FM_KEYS_FP4;
  const auto kernel = fp4                                ? score<FM_KEYS_FP4>
                      : p.all.indexer.q.dtype == FM_E4M3 ? score<FM_KEYS_FP8>
                                                         : score<FM_KEYS_BF16>;
  const int64_t splits = fm_min(fm_ceil_div(pass.pitch, KEYS),
                                fm_ceil_div(WAVES * CTAS_PER_SM * exec->num_sms, lists.rows));
  return fm_launch(
      kernel, {dim3((unsigned)lists.rows, (unsigned)splits), THREADS, sizeof(located_operands)},
      exec, p, lists, pass);
}

/* Reserves workspace for a pass of `planned` queries and, if it `launches`, runs the pass that
 * starts at `first`. */
fm_status topk_pass(const fm_candidate_problem &p, int32_t planned, int32_t first, bool launches,
                    const fm_exec *exec, fm_arena *arena) {
  fm_block_lists lists = fm_take_block_lists(&p, planned, arena);
  lists.first = first;
  lists.rows = (int32_t)fm_min(planned, p.all.indexer.queries - first);
  const int64_t pitch = fm_round_up(fm_max(fm_longest_list(&p), 1), 32);
  uint32_t *keys = (uint32_t *)fm_arena_take(arena, planned * pitch, sizeof *keys);
  const fm_paged_pass pass = {first, first + lists.rows, keys, pitch, true};
  fm_topk_problem selection = fm_paged_selection(p.all, pass);
  selection.starts = {};
  selection.ends = {lists.lengths, {1}, FM_I32, sizeof(int32_t)};
  selection.table = {};
  selection.width = selection.longest = fm_longest_list(&p);
  selection.slots = false;
  if (launches)
    FM_TRY(launch_scores(p, lists, pass, exec));
  FM_TRY(fm_run_levels({selection, planned, false}, exec, arena, launches));
  return launches
             ? fm_launch(renumber, {dim3((unsigned)lists.rows), LIST_THREADS, 0}, exec, p, lists)
             : FM_OK;
}

size_t pass_bytes(const fm_candidate_problem &p, int32_t planned, const fm_exec *exec) {
  fm_arena arena = {};
  topk_pass(p, planned, 0, false, exec, &arena);
  return fm_arena_bytes(&arena);
}

int32_t plan(const fm_candidate_problem &p, const fm_exec *exec) {
  const int64_t most = fm_min(p.all.indexer.queries, FM_MAX_ROWS / (fm_longest_list(&p) / 64 + 16));
  return fm_queries_in_budget(most, [&](int32_t planned) { return pass_bytes(p, planned, exec); });
}

size_t workspace(const void *problem, const fm_exec *exec) {
  const fm_candidate_problem &p = *(const fm_candidate_problem *)problem;
  return pass_bytes(p, plan(p, exec), exec);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_candidate_problem &p = *(const fm_candidate_problem *)problem;
  const int32_t planned = plan(p, exec);
  for (int32_t first = 0; first < p.all.indexer.queries; first += planned) {
    fm_arena arena = fm_arena_of(exec);
    FM_TRY(topk_pass(p, planned, first, true, exec, &arena));
  }
  return FM_OK;
}

} // namespace

FM_HOST_DATA const fm_kernel fm_candidate_topk_gpu = {"candidate_topk.gpu", FM_BACKEND_GPU, nullptr,
                                                      workspace, run};
