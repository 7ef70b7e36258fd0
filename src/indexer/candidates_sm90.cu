/* A top-k among candidate blocks on Hopper. Queries that do not share their keys, and FP4 keys, go
 * to listed_sm90.cu, and queries that list all their keys to scorer_sm90.cu. Of the others, up to
 * four neighbours, whose heads fill the N side of a wgmma, score the union of their blocks here,
 * and each stores those that it listed. A persistent CTA is one warpgroup, and each warp streams
 * two blocks of every tile through a pipeline of its own. The scores have the bits of
 * scorer_sm90.cu's. Bound by the epilogue in prefill, and by memory bandwidth in decode. */
#include "indexer/paged_passes.cuh"
#include "indexer/sm90/heads.cuh"
#include "indexer/sm90/prefetch.cuh"
#include "indexer/sm90/queries.cuh"
#include "indexer/sm90/unions.cuh"
#include "topk/sieve.cuh"

namespace {

using namespace fm_indexer_sm90;

constexpr int DIM = 128, PITCH = DIM + 16; /* avoids bank conflicts */
constexpr int FEW_QUERIES = 48;
constexpr int MOST_ROWS = 65520; /* that a grid's y holds, in whole groups */
constexpr int CTAS_PER_SM = 3;
constexpr int START_COST = 3; /* of a stretch, in tiles */
constexpr int BLOCK = FM_BLOCK_KEYS;
constexpr int WARP_BLOCKS = WARP_KEYS / BLOCK, TILE_BLOCKS = TILE_KEYS / BLOCK;
constexpr int AHEAD = 4; /* tiles whose keys are in flight, and as many whose blocks are */

struct job {
  fm_view q, weights, q_scale;
  int32_t heads, count;
  fm_paged_bytes keys, scales;
  fm_block_unions unions;
  float *scores;
  int32_t pitch, groups;
};

struct alignas(16) warp_pipeline {
  uint8_t keys[AHEAD][WARP_KEYS][PITCH];
  float scales[AHEAD][WARP_KEYS];
  fm_union_block blocks[4 * AHEAD][WARP_BLOCKS];
};

struct shared_layout {
  uint8_t q[1][COLUMNS * DIM];
  float weights[COLUMNS];
  warp_pipeline of_warp[FM_WARPGROUP / FM_WARP_SIZE];
  int partials[FM_MAX_GROUP_WARPS];
  int2 start; /* a group, and how far past its cost the CTA begins */
};

/* A warp's part of a stretch of one union's tiles. */
struct warp_stream {
  const job &work;
  warp_pipeline &own;
  const fm_union_block *first;
  int count; /* of the stretch's blocks, from `first` on */

  __device__ __forceinline__ fm_union_block *blocks(int step) const {
    return own.blocks[(uint32_t)step % FM_COUNT(own.blocks)];
  }

  /* One past the stretch has no keys. */
  __device__ __forceinline__ void request_block(int step, int which) const {
    const int block = step * TILE_BLOCKS + fm_warp_index() * WARP_BLOCKS + which;
    fm_cp_async_16(fm_shared_address(&blocks(step)[which]), first + block, block < count);
  }

  /* Keys that do not exist keep stale data, which is harmless: a score depends on one key. */
  __device__ __forceinline__ void request_keys(int step) const {
    const uint32_t stage = (uint32_t)step % AHEAD;
    const int lane = fm_lane();
#pragma unroll
    for (int i = 0; i < WARP_BLOCKS; i++) {
      const fm_union_block block = blocks(step)[i];
      const char *from = work.keys.at(block.page, block.page_offset + lane / 8) + lane % 8 * 16;
#pragma unroll
      for (int key = 0; key < BLOCK; key += 4)
        fm_cp_async_16(
            fm_shared_address(&own.keys[stage][i * BLOCK + key + lane / 8][lane % 8 * 16]),
            from + key * work.keys.key_pitch, key + lane / 8 < (int)block.keys);
    }
    if (const fm_union_block block = blocks(step)[lane / BLOCK % WARP_BLOCKS];
        lane < WARP_KEYS && lane % BLOCK < (int)block.keys && work.scales.data)
      fm_cp_async_4(fm_shared_address(&own.scales[stage][lane]),
                    work.scales.at(block.page, block.page_offset + lane % BLOCK));
    if (lane < WARP_BLOCKS)
      request_block(step + AHEAD, lane);
    fm_cp_async_commit();
  }
};

/* Scores that many blocks of the group's union, from block `first` on. */
template <int LANES>
FM_DEVICE void score_stretch(const job &work, int group, int first, int count) {
  auto &shared = fm_shared<shared_layout>();
  const fm_block_unions &unions = work.unions;
  const int first_row = group * unions.group_queries;
  const warp_stream stream = {work, shared.of_warp[fm_uniform(fm_warp_index())],
                              unions.blocks + first_row * work.count + first, count};
  __syncthreads(); /* all warps are done with the previous group's queries */
  if (fm_lane() < AHEAD * WARP_BLOCKS)
    stream.request_block(fm_lane() / WARP_BLOCKS, fm_lane() % WARP_BLOCKS);
  load_query_columns<DIM, DIM, LANES>(work, unions.lists.first + first_row,
                                      min(unions.group_queries, unions.lists.rows - first_row),
                                      shared.q, shared.weights);
  fm_cp_async_wait_all();
  fm_fence_async_proxy();
  __syncthreads();
#pragma unroll 1
  for (int step = 0; step < AHEAD; step++)
    stream.request_keys(step);
  float weights[LANE_HEADS];
#pragma unroll
  for (int i = 0; i < LANE_HEADS; i++)
    weights[i] = shared.weights[fm_lane() % 4 * LANE_HEADS + i];

  constexpr int SCORES = LANES == 1 ? WARP_BLOCKS : 1; /* of a lane */
  const int member = fm_lane() % 4 / LANES;
  const int key = fm_lane() / 4;
  float *row = work.scores + (int64_t)(first_row + member) * work.pitch + key;
  const fm_smem_desc<DIM> q(fm_shared_address(shared.q));
#pragma unroll 1
  for (int step = 0; step * TILE_BLOCKS < count; step++) {
    const uint32_t stage = (uint32_t)step % AHEAD;
    fm_cp_async_wait<AHEAD - 1>();
    __syncwarp();
    fm_mma_fragment keys[DIM / 32];
#pragma unroll
    for (int byte = 0; byte < DIM; byte += 32)
      keys[byte / 32] =
          fm_tile_load_left((const uint16_t *)&stream.own.keys[stage][0][byte], PITCH / 2);
    float acc[64];
    fm_wgmma_fence();
#pragma unroll
    for (int byte = 0; byte < DIM; byte += 32)
      fm_wgmma_rs<FM_E4M3>(acc, keys[byte / 32], q.at(byte), byte > 0);
    fm_wgmma_commit();

    float scales[SCORES];
    int places[SCORES];
#pragma unroll
    for (int i = 0; i < SCORES; i++) {
      const int which = LANES == 1 ? i : fm_lane() % 2;
      const fm_union_block &block = stream.blocks(step)[which];
      scales[i] = work.scales.data ? stream.own.scales[stage][which * BLOCK + key] : 1;
      places[i] = key < (int)block.keys ? block.places[member] : FM_NOT_LISTED;
    }
    __syncwarp();
    stream.request_keys(step + AHEAD);
    fm_wgmma_wait(acc);
    float sums[2];
    fm_sum_heads<2>(acc, weights, sums);
    fm_join_lanes<LANES>(sums);
#pragma unroll
    for (int i = 0; i < SCORES; i++)
      if (places[i] != FM_NOT_LISTED)
        row[places[i] * BLOCK] = fm_scaled_score(sums[i], scales[i]);
  }
  fm_cp_async_wait_all();
}

FM_DEVICE int cost_of(int blocks) {
  return blocks ? START_COST + (blocks + TILE_BLOCKS - 1) / TILE_BLOCKS : 0;
}

/* As in stream-K, the unions' tiles are laid end to end and each CTA takes an equal share. */
template <int LANES>
__global__ __launch_bounds__(FM_WARPGROUP,
                             CTAS_PER_SM) void score(const __grid_constant__ job work) {
  auto &shared = fm_shared<shared_layout>();
  const int32_t *counts = work.unions.counts;
  if (blockIdx.x < (uint32_t)work.unions.lists.rows && threadIdx.x == 0) /* L2 is coherent */
    fm_prefetch_query(work, DIM, work.unions.lists.first + (int)blockIdx.x);
  /* In this order, so that the top-k may read the lists before it waits. */
  fm_grid_dependency_wait();
  fm_launch_dependents();
  const int each = (work.groups + FM_WARPGROUP - 1) / FM_WARPGROUP;
  const int first = (int)threadIdx.x * each;
  int own = 0;
#pragma unroll 4
  for (int group = first; group < min(first + each, work.groups); group++)
    own += cost_of(counts[group]);
  const int before = fm_group_scan(fm_cta<FM_WARPGROUP>{}, own, shared.partials);
  const int total = fm_group_total(fm_cta<FM_WARPGROUP>{}, shared.partials);
  const int share = (int)((total + gridDim.x - 1) / gridDim.x);
  const int begin = (int)blockIdx.x * share;
  if (before <= begin && begin < before + own)
    shared.start = {first, begin - before};
  __syncthreads();
  int left = min(share, total - begin);
#pragma unroll 1
  for (int2 at = shared.start; left > 0; at.x++) {
    const int count = fm_uniform(counts[at.x]);
    const int end = min(cost_of(count), at.y + left);
    const int first_block = fm_uniform(max(at.y - START_COST, 0) * TILE_BLOCKS);
    const int end_block = fm_uniform(min((end - START_COST) * TILE_BLOCKS, count));
    if (first_block < end_block)
      score_stretch<LANES>(work, fm_uniform(at.x), first_block, end_block - first_block);
    left -= max(end - at.y, 0);
    at.y = max(at.y - end, 0);
  }
}

/* How many neighbours score their union. A few queries would only wait for it. */
int32_t group_queries(const fm_candidate_problem &p) {
  const fm_indexer_problem &in = p.all.indexer;
  if (p.all.cache.format == FM_KEYS_FP4 || in.queries <= FEW_QUERIES)
    return 1;
  const int32_t run = in.queries / (int32_t)fm_max(p.all.table.sequence_count, 1);
  return (int32_t)fm_clamp(run, 1, FM_UNION_QUERIES / lanes_for(in.heads));
}

/* Only in a prefill do those make up for another launch. */
bool scores_whole_ranges(const fm_candidate_problem &p) {
  return fm_is_prefill(p.all) && (fm_keys_are_paged(&p) ? fm_scorer_can_read(p.all.cache)
                                                        : fm_tma_can_address(p.all.indexer.k));
}

/* A pass's workspace. */
job plan_pass(const fm_candidate_problem &p, int32_t rows, fm_arena *arena) {
  const fm_indexer_problem &in = p.all.indexer;
  job work = {in.q,
              in.weights,
              in.q_scale,
              in.heads,
              p.count,
              fm_paged_bytes::of_keys(p),
              fm_paged_bytes::of_scales(p),
              {},
              nullptr,
              0,
              0};
  fm_block_unions &unions = work.unions;
  unions.lists = fm_take_block_lists(&p, rows, arena);
  unions.group_queries = group_queries(p);
  if (unions.group_queries > 1) {
    unions.blocks = (fm_union_block *)fm_arena_take(
        arena, fm_round_up(rows, unions.group_queries) * p.count, sizeof *unions.blocks);
    unions.counts = (int32_t *)fm_arena_take(arena, unions.groups(), sizeof *unions.counts);
    if (scores_whole_ranges(p))
      unions.whole_ends = (int32_t *)fm_arena_take(arena, rows, sizeof *unions.whole_ends);
  }
  work.pitch = (int32_t)fm_round_up(fm_max(fm_longest_list(&p), 1), FM_LINE_BYTES / sizeof(float));
  work.scores = (float *)fm_arena_take(arena, (int64_t)rows * work.pitch, sizeof(float));
  return work;
}

size_t pass_bytes(const fm_candidate_problem &p, int32_t rows) {
  fm_arena arena = {};
  plan_pass(p, rows, &arena);
  return fm_arena_bytes(&arena);
}

/* The fewest equal passes, in whole groups. */
int32_t pass_rows(const fm_candidate_problem &p) {
  const int32_t all = p.all.indexer.queries;
  const int32_t most = fm_queries_in_budget(fm_min(all, MOST_ROWS),
                                            [&](int32_t rows) { return pass_bytes(p, rows); });
  return (int32_t)fm_min(fm_round_up(fm_ceil_div(all, fm_ceil_div(all, most)), 12), most);
}

fm_paged_pass pass_of(const job &work) {
  const fm_block_lists &lists = work.unions.lists;
  return {lists.first, lists.first + lists.rows, (uint32_t *)work.scores, work.pitch};
}

fm_status score_whole_ranges(const fm_candidate_problem &p, const job &work, const fm_exec *exec) {
  fm_paged_indexer_problem whole = p.all;
  whole.indexer.ends = {
      work.unions.whole_ends - work.unions.lists.first, {1}, FM_I32, sizeof(int32_t)};
  whole.indexer.keep_outside = whole.indexer.relative = true;
  return fm_score_rows(whole, pass_of(work), exec);
}

fm_status score_unions(const fm_candidate_problem &p, job work, const fm_exec *exec) {
  FM_TRY(fm_unite_blocks(p, work.unions, exec));
  if (work.unions.whole_ends)
    FM_TRY(score_whole_ranges(p, work, exec));
  work.groups = (int32_t)work.unions.groups();
  return fm_launch(lanes_for(work.heads) == 1 ? score<1> : score<2>,
                   {dim3(CTAS_PER_SM * exec->num_sms), FM_WARPGROUP, sizeof(shared_layout), true},
                   exec, work);
}

/* Each query's list is the table of a short sequence. */
fm_sieve_job selection_of(const fm_candidate_problem &p, const job &work) {
  const fm_block_lists &lists = work.unions.lists;
  fm_topk_problem rows = fm_paged_selection(p.all, pass_of(work));
  rows.starts = {};
  rows.ends = {lists.lengths, {1}, FM_I32, sizeof(int32_t)};
  rows.table = {
      {lists.blocks, {p.count, 1}, FM_I32, sizeof(int32_t)}, {}, lists.rows, 1, INT32_MAX, BLOCK};
  rows.first_query = 0;
  rows.width = rows.longest = fm_longest_list(&p);
  rows.slots = true;
  fm_sieve_job selection = {rows, rows.longest, true};
  selection.are_rows_alike = selection.table_has_slots = true;
  selection.are_lengths_new = work.unions.group_queries == 1;
  return selection;
}

const char *cannot_implement(const void *problem) {
  const fm_candidate_problem &p = *(const fm_candidate_problem *)problem;
  const fm_indexer_problem &in = p.all.indexer;
  const fm_key_cache &cache = p.all.cache;
  if (p.size != BLOCK || !p.count)
    return "some candidates, of 8 keys";
  const bool has_format =
      cache.format == FM_KEYS_FP4 || (in.q.dtype == FM_E4M3 && in.k_scale.element_size != 2);
  if (!has_format || in.dim != DIM || cache.page_size % BLOCK || cache.page_size >= 1 << 28 ||
      !fm_paged_bytes::of_keys(p).is_aligned(16) || !fm_paged_bytes::of_scales(p).is_aligned(4))
    return "for candidates, aligned keys with D of 128, in FP4 or in FP8 with f32 scales, and "
           "pages of a multiple of 8";
  const char *lack = fm_scorer_cannot_implement(in);
  return lack ? lack : fm_sieve_cannot_implement(fm_paged_selection(p.all, {}));
}

size_t workspace(const void *problem, const fm_exec *) {
  const fm_candidate_problem &p = *(const fm_candidate_problem *)problem;
  return pass_bytes(p, pass_rows(p));
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_candidate_problem &p = *(const fm_candidate_problem *)problem;
  const fm_indexer_problem &in = p.all.indexer;
  const int32_t rows = pass_rows(p);
  fm_arena arena = fm_arena_of(exec);
  job work = plan_pass(p, rows, &arena);
  for (fm_block_lists &lists = work.unions.lists; lists.first < in.queries; lists.first += rows) {
    lists.rows = (int32_t)fm_min(rows, in.queries - lists.first);
    FM_TRY(work.unions.group_queries > 1
               ? score_unions(p, work, exec)
               : fm_score_each_list(p, {lists, work.scores, work.pitch}, exec));
    FM_TRY(fm_launch_sieve(selection_of(p, work), exec));
  }
  return FM_OK;
}

} // namespace

const fm_kernel fm_candidate_topk_sm90 = {"candidate_topk.sm90", FM_BACKEND_SM90, cannot_implement,
                                          workspace, run};
