/* Scores each query's candidate blocks, of FP8 or FP4 keys, on Hopper. A CTA takes a span of one
 * query's candidates as they are given, and each warp streams two of every tile, as in
 * paged_sm90.cu, whose bits the scores have. While the first keys are on their way, the CTA finds
 * its blocks' places in the sorted list: it sets a bit for each of the query's, and counts those
 * before. Bound by memory bandwidth, or with FP4 by widening, and for a few queries by latency. */
#include "gpu/launch.cuh"
#include "indexer/sm90/candidates.cuh"
#include "indexer/sm90/warp_keys.cuh"
#include "topk/sieve.cuh"

namespace {

using namespace fm_warp_keys;

constexpr int WARPS = THREADS / FM_WARP_SIZE;
constexpr int BLOCK = FM_BLOCK_KEYS;
constexpr int WARP_BLOCKS = WARP_KEYS / BLOCK, TILE_BLOCKS = TILE_KEYS / BLOCK;
constexpr int STEP = WARPGROUPS * TILE_BLOCKS; /* from a warp's blocks to its next */
constexpr int HELD = 8; /* of the query's candidates, by a thread at a time */
constexpr int THREAD_WORDS = 16, WINDOW = 32 * THREAD_WORDS * THREADS; /* blocks at a time */

struct job {
  fm_candidate_reader given;
  int32_t span, unscored;
  fm_paged_bytes keys, scales;
  fm_listed_scores out;
  fm_paged_indexer_problem all;
};

struct bitmap {
  alignas(16) uint32_t words[THREADS * THREAD_WORDS];
  uint16_t before[THREADS];
  int partials[WARPS];
};

template <fm_key_format FORMAT, int HEADS> struct tiling : operands<FORMAT, HEADS> {
  using base = operands<FORMAT, HEADS>;
  static constexpr int HEAD_TILES = HEADS < 64 ? 1 : MAX_HEADS / HEADS;
  static constexpr int CTAS_PER_SM = FORMAT == FM_KEYS_FP4 && HEADS == 64 ? 2 : 3;

  struct alignas(16) stage {
    uint8_t keys[WARP_KEYS][base::PITCH];
    uint32_t scales[WARP_KEYS];
  };

  struct shared_layout {
    uint8_t q[HEAD_TILES][base::OPERAND_BYTES / WIDTH][HEADS * WIDTH];
    stage stages[WARPS][base::STAGES];
    alignas(16) float weights[HEAD_TILES][HEADS / 16][4][4];
    bitmap listed;
    /* Of the span's blocks. */
    const char *keys[THREADS], *scales[THREADS];
    uint16_t places[THREADS];
    uint8_t sizes[THREADS];
    int ends[WARPS];
  };
  static_assert(CTAS_PER_SM * (sizeof(shared_layout) + 1024) <= FM_SM90_SHARED_BYTES + 1024);
};

/* A thread's candidates are neighbours, so that a warp's atomics seldom meet in a word. */
struct batch {
  fm_pending_index given[HELD];

  __device__ __forceinline__ void request(const job &work, int first) {
#pragma unroll
    for (int i = 0; i < HELD; i++)
      given[i] = work.given.request_block((int)blockIdx.y, first + (int)threadIdx.x * HELD + i);
  }

  /* Past the row's end it has the last one again. */
  __device__ __forceinline__ void set_bits(const job &work, fm_candidate_query query, int origin,
                                           bitmap &listed) const {
#pragma unroll
    for (const fm_pending_index &block : given) {
      const uint32_t at = work.given.settle_block(query, 0, block) - origin;
      fm_set_bits_if(at < WINDOW, &listed.words[at % WINDOW / 32], 1u << at % 32);
    }
  }
};

FM_DEVICE void clear(bitmap &listed) {
#pragma unroll
  for (int i = 0; i < THREAD_WORDS / 4; i++)
    ((uint4 *)listed.words)[i * THREADS + threadIdx.x] = {};
}

/* Returns the place of the thread's block, and stores the list's length. The bitmap is clear. */
FM_DEVICE int find_place(const job &work, fm_candidate_query query, int block, batch &held,
                         bitmap &listed) {
  const int last = (query.length - 1) >> 3;
  int place = 0, total = 0;
#pragma unroll 1
  for (int origin = 0;; origin += WINDOW) {
#pragma unroll 1
    for (int first = 0; first < work.given.count; first += HELD * THREADS) {
      if (__builtin_expect(first | origin, false))
        held.request(work, first);
      held.set_bits(work, query, origin, listed);
    }
    __syncthreads();
    int own = 0;
#pragma unroll
    for (int i = 0; i < THREAD_WORDS / 4; i++) {
      const uint4 bits = ((const uint4 *)listed.words)[threadIdx.x * (THREAD_WORDS / 4) + i];
      own += __popc(bits.x) + __popc(bits.y) + __popc(bits.z) + __popc(bits.w);
    }
    listed.before[threadIdx.x] =
        (uint16_t)(total + fm_group_scan(fm_cta<THREADS>{}, own, listed.partials));
    total += fm_group_total(fm_cta<THREADS>{}, listed.partials);
    __syncthreads();
    if (const uint32_t at = block - origin; at < WINDOW) {
      place = listed.before[at / 32 / THREAD_WORDS] +
              __popc(listed.words[at / 32] & ((1u << at % 32) - 1));
#pragma unroll 1
      for (uint32_t word = at / 32 / THREAD_WORDS * THREAD_WORDS; word < at / 32; word++)
        place += __popc(listed.words[word]);
    }
    if (__builtin_expect(last - origin < WINDOW, true))
      break;
    __syncthreads();
    clear(listed);
    __syncthreads();
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    const bool has_last = listed.words[(uint32_t)last % WINDOW / 32] >> (last & 31) & 1;
    work.out.lists.lengths[query.t] = total * BLOCK - (has_last ? -query.length & (BLOCK - 1) : 0);
  }
  return place;
}

/* Of the span's blocks from `first` on. Keys that do not exist become zeros. */
template <class T>
FM_DEVICE void request_keys(const job &work, const typename T::shared_layout &shared,
                            typename T::stage &stage, int first, int end) {
  constexpr int LANES = T::KEY_BYTES / 16; /* for a key */
  const int lane = fm_lane();
  if (first < end) {
#pragma unroll
    for (int row = 0; row < WARP_KEYS; row += FM_WARP_SIZE / LANES) {
      const int block = first + row / BLOCK, key = row % BLOCK + lane / LANES;
      fm_cp_async_16(fm_shared_address(&stage.keys[row + lane / LANES][lane % LANES * 16]),
                     shared.keys[block] + key * work.keys.key_pitch + lane % LANES * 16,
                     key < shared.sizes[block]);
    }
    if (const int block = first + lane / BLOCK; lane < WARP_KEYS && work.scales.data)
      fm_cp_async_small<4>(fm_shared_address(&stage.scales[lane]),
                           shared.scales[block] + lane % BLOCK * work.scales.key_pitch,
                           lane % BLOCK < shared.sizes[block]);
  }
  fm_cp_async_commit();
}

template <class T>
__global__ __launch_bounds__(THREADS, T::CTAS_PER_SM) void score(const __grid_constant__ job work) {
  auto &shared = fm_shared<typename T::shared_layout>();
  const fm_candidate_reader &given = work.given;
  const int thread = (int)threadIdx.x, row = (int)blockIdx.y;
  const int j = thread < work.span ? (int)blockIdx.x * work.span + thread : given.count;
  const int tile_bits = work.all.indexer.heads > T::HEADS;
  fm_grid_dependency_sync();
  const auto pending_query = given.request_query(row);
  const fm_pending_index pending_block = given.request_block(row, j);
  batch held;
  held.request(work, 0);
  clear(shared.listed);
  load_queries<T>(work.all, shared, given.first + row, 1, tile_bits);
  const fm_candidate_query query = given.settle_query(row, pending_query);
  const int block = given.settle_block(query, j, pending_block);
  const int page = given.settle_page(query, block, given.request_page(query, block));
  shared.keys[thread] = work.keys.at(page, given.page_offset(block));
  shared.scales[thread] = work.scales.at(page, given.page_offset(block));
  shared.sizes[thread] = (uint8_t)(page < 0 ? 0 : min(query.length - block * BLOCK, BLOCK));
  if (const uint32_t warp_end = fm_warp_max(block < 0 ? 0 : thread + 1); fm_lane() == 0)
    shared.ends[fm_warp_index()] = (int)warp_end;
  fm_cp_async_wait_all();
  fm_fence_async_proxy();
  __syncthreads();
  int end = (int)fm_warp_max(shared.ends[fm_lane() % WARPS]);
  if (!end && blockIdx.x > 0)
    return;

  end = fm_uniform(query.length > work.unscored ? (end + TILE_BLOCKS - 1) & -TILE_BLOCKS : 0);
  typename T::stage *stages = shared.stages[fm_uniform(fm_warp_index())];
  int first = fm_uniform(fm_warp_index() * WARP_BLOCKS);
#pragma unroll 1
  for (int i = 0; i < T::STAGES; i++)
    request_keys<T>(work, shared, stages[i], first + i * STEP, end);

  const int place = find_place(work, query, block, held, shared.listed);
  float *scores = work.out.scores + (int64_t)row * work.out.pitch;
  shared.places[thread] = (uint16_t)place;
  if (block >= 0)
    work.out.lists.blocks[row * given.count + place] =
        page < 0 ? -1 : given.number(query, block, page);
  if (block >= 0 && page < 0)
#pragma unroll
    for (int key = 0; key < BLOCK; key += 4)
      *(uint4 *)&scores[place * BLOCK + key] = {FM_MASKED_SCORE, FM_MASKED_SCORE, FM_MASKED_SCORE,
                                                FM_MASKED_SCORE};
  __syncthreads();

  const int key = fm_lane() / 4, which = fm_lane() % 2;
#pragma unroll 1
  for (fm_pipeline_state<T::STAGES> pipeline; first < end; first += STEP, pipeline.advance()) {
    typename T::stage &stage = stages[pipeline.stage];
    fm_cp_async_wait<T::STAGES - 1>();
    __syncwarp();
    fm_mma_fragment keys[T::OPERAND_BYTES / 32];
    take_keys<T>(stage, keys);
    const float k_scale = T::FORMAT == FM_KEYS_FP8 && work.scales.data
                              ? fm_float_of(stage.scales[which * BLOCK + key])
                              : 1.0f;
    __syncwarp();
    request_keys<T>(work, shared, stage, first + T::STAGES * STEP, end);
    const float sum = sum_heads<T>(shared, 0, tile_bits, keys);
    if (fm_lane() % 4 < 2 && key < shared.sizes[first + which])
      scores[shared.places[first + which] * BLOCK + key] = fm_scaled_score(sum, k_scale);
  }
}

template <class T> fm_status launch(job &work, const fm_exec *exec) {
  /* Short spans make one CTA for each SM, and longer ones two, so the top-k can start beside them.
   */
  const int64_t rows = work.out.lists.rows, count = work.given.count;
  const int64_t wave = exec->num_sms * (rows * count <= THREADS / 2 * exec->num_sms ? 1 : 2);
  work.span =
      (int32_t)fm_min(fm_round_up(fm_ceil_div(count, fm_max(wave / rows, 1)), STEP), THREADS);
  const dim3 ctas((unsigned)fm_ceil_div(work.given.count, work.span), (unsigned)rows);
  return fm_launch(score<T>, {ctas, THREADS, sizeof(typename T::shared_layout), true}, exec, work);
}

} // namespace

fm_status fm_score_each_list(const fm_candidate_problem &p, const fm_listed_scores &out,
                             const fm_exec *exec) {
  job work = {fm_candidate_reader::of(p, out.lists.first),
              0,
              fm_indexer_unscored(&p.all.indexer),
              fm_paged_bytes::of_keys(p),
              fm_paged_bytes::of_scales(p),
              out,
              p.all};
  if (p.all.cache.format == FM_KEYS_FP8)
    return launch<tiling<FM_KEYS_FP8, 64>>(work, exec);
  return p.all.indexer.heads <= 32 ? launch<tiling<FM_KEYS_FP4, 32>>(work, exec)
                                   : launch<tiling<FM_KEYS_FP4, 64>>(work, exec);
}
