/* The paged indexer on Hopper. Persistent CTAs of two warpgroups, which take alternate tiles of 64
 * keys. Each warp streams its own 16 keys of a tile through a private cp.async pipeline, so any
 * page size works and no barrier is needed within a group of queries, which take turns as in
 * warp_keys.cuh. Bound by memory bandwidth up to two queries a sequence, and beyond that by the
 * tensor cores. */
#include "indexer/paged_tiers.cuh"
#include "indexer/sm90/prefetch.cuh"
#include "indexer/sm90/warp_keys.cuh"

namespace {

using namespace fm_warp_keys;

constexpr int CTAS_PER_SM = 2;
constexpr int Q_BYTES = 32 << 10;

/* CONTIGUOUS pages hold a warp's keys side by side, on 16-byte boundaries. */
template <fm_key_format FORMAT, int HEADS, bool CONTIGUOUS_>
struct tiling : operands<FORMAT, HEADS> {
  using base = operands<FORMAT, HEADS>;
  static constexpr bool CONTIGUOUS = CONTIGUOUS_;
  static constexpr int HEAD_TILES = Q_BYTES / (HEADS * base::OPERAND_BYTES);

  struct alignas(16) stage {
    uint8_t keys[WARP_KEYS][base::PITCH];
    uint32_t scales[WARP_KEYS];
    fm_lane_mask present;
  };

  struct shared_layout {
    uint8_t q[HEAD_TILES][base::OPERAND_BYTES / WIDTH][HEADS * WIDTH];
    stage stages[THREADS / FM_WARP_SIZE][base::STAGES];
    alignas(16) float weights[HEAD_TILES][HEADS / 16][4][4]; /* by lane of a quad, four at a time */
    int32_t lengths[HEAD_TILES];
    fm_schedule_scratch schedule;
  };
  static_assert(CTAS_PER_SM * (sizeof(shared_layout) + 1024) <= FM_SM90_SHARED_BYTES);
};

/* Where a key lies. The page is not checked until it is used, a tile later. */
struct key_location {
  fm_pending_index page;
  int page_offset;
};

FM_DEVICE int warp_first_key(int tile) {
  return tile * TILE_KEYS + fm_warp_index() % 4 * WARP_KEYS;
}

/* Follows every STEP-th key through the block table, with no division in the loop. */
template <int STEP> struct table_cursor {
  const char *entry;
  int page_offset, keys_left;
  int step_entries, step_offset;

  __device__ __forceinline__ table_cursor(const fm_paged_indexer_problem &p, int sequence, int key,
                                          int end_key) {
    const uint32_t size = p.cache.page_size;
    entry = (const char *)fm_at(&p.table.table, sequence, key / size);
    page_offset = (int)(key % size);
    keys_left = sequence < 0 ? 0 : end_key - key;
    step_entries = (int)(STEP / size);
    step_offset = (int)(STEP % size);
  }

  __device__ __forceinline__ key_location next(const fm_paged_indexer_problem &p) {
    const key_location location = {fm_request_index(entry, p.table.table.dtype, 0, keys_left > 0),
                                   page_offset};
    const bool wraps = page_offset + step_offset >= p.cache.page_size;
    page_offset += step_offset - (wraps ? p.cache.page_size : 0);
    entry += (step_entries + wraps) * (p.table.table.stride[1] * p.table.table.element_size);
    keys_left -= STEP;
    return location;
  }
};

constexpr int WARP_STEP = WARPGROUPS * TILE_KEYS; /* keys from one of a warp's tiles to the next */

/* The locations of a warp's tiles in turn. Under load a look-up takes longer than a tile, so in
 * CONTIGUOUS pages the lanes look up 32 tiles at once, 32 tiles ahead. */
template <bool CONTIGUOUS> struct location_prefetcher {
  table_cursor<CONTIGUOUS ? FM_WARP_SIZE * WARP_STEP : WARP_STEP> cursor;
  key_location current = {}, upcoming;
  int taken = 0;

  __device__ __forceinline__ location_prefetcher(const fm_paged_indexer_problem &p, int sequence,
                                                 int key, int end_key)
      : cursor(p, sequence, key + (CONTIGUOUS ? fm_lane() * WARP_STEP : fm_lane() % WARP_KEYS),
               end_key),
        upcoming(cursor.next(p)) {}

  __device__ __forceinline__ key_location next(const fm_paged_indexer_problem &p) {
    if (!CONTIGUOUS || taken % FM_WARP_SIZE == 0) {
      current = upcoming;
      upcoming = cursor.next(p);
    }
    const int lane = taken++ % FM_WARP_SIZE;
    if (!CONTIGUOUS)
      return current;
    return {{fm_shuffle(fm_settle_index(current.page), lane), 0},
            fm_shuffle(current.page_offset, lane)};
  }
};

/* `location` is that of the warp's first key in CONTIGUOUS pages, and otherwise of key lane % 16.
 * Masked keys keep stale data, which is harmless: each accumulator row depends on one key. */
template <class T>
FM_DEVICE void load_keys(const fm_paged_indexer_problem &p, typename T::stage &stage,
                         key_location location, uint64_t policy) {
  constexpr int LANES = T::KEY_BYTES / 16; /* for a key */
  const int page_number = fm_settle_index(location.page);
  const bool exists = fm_page_exists(&p.table, page_number);
  const fm_lane_mask present = fm_ballot(exists);
  const uint8_t *page = p.cache.data + page_number * p.cache.page_bytes;
  const uint8_t *key = page + (int64_t)location.page_offset * T::KEY_BYTES;
  const uint8_t *scale =
      page + (int64_t)p.cache.page_size * T::KEY_BYTES + 4 * (int64_t)location.page_offset;
  const uint32_t to = fm_shared_address(&stage.keys[fm_lane() / LANES][fm_lane() % LANES * 16]);
  if constexpr (T::CONTIGUOUS) {
    if (present)
#pragma unroll
      for (int row = 0; row < WARP_KEYS; row += FM_WARP_SIZE / LANES)
        fm_cp_async_stream_16(to + row * T::PITCH, key + fm_lane() * 16 + row * T::KEY_BYTES,
                              policy);
    scale += 4 * fm_lane();
  } else {
    const bool aligned = ((uintptr_t)p.cache.data | p.cache.page_bytes) % 16 == 0;
#pragma unroll
    for (int first = 0; first < WARP_KEYS; first += FM_WARP_SIZE / LANES) {
      const int row = first + fm_lane() / LANES;
      const uint8_t *from =
          p.cache.data + fm_shuffle(key - p.cache.data, row) + fm_lane() % LANES * 16;
      if (aligned)
        fm_cp_async_16(to + first * T::PITCH, from, present >> row & 1);
      else if (present >> row & 1)
#pragma unroll
        for (int byte = 0; byte < 16; byte += 4)
          fm_cp_async_4(to + first * T::PITCH + byte, from + byte);
    }
  }
  if (T::FORMAT != FM_KEYS_BF16 && exists && fm_lane() < WARP_KEYS)
    fm_cp_async_stream_4(fm_shared_address(&stage.scales[fm_lane()]), scale, policy);
  if (fm_lane() == 0)
    stage.present = present;
  fm_cp_async_commit();
}

template <class T>
FM_DEVICE void score_group(const fm_paged_indexer_problem &p, const fm_paged_pass &pass,
                           const fm_query_group &group, int first_tile, int end_tile,
                           int tile_bits) {
  auto &shared = fm_shared<typename T::shared_layout>();
  typename T::stage *stages = shared.stages[fm_uniform(fm_warp_index())];
  first_tile = fm_uniform(first_tile + (int)threadIdx.x / FM_WARPGROUP);
  end_tile = fm_uniform(end_tile);
  const int queries = fm_uniform(group.count);

  location_prefetcher<T::CONTIGUOUS> locations(p, group.sequence, warp_first_key(first_tile),
                                               min(group.length, end_tile * TILE_KEYS));
  __syncthreads(); /* all warps are done with the previous group's queries */
  load_queries<T>(p, shared, group.first, group.count, tile_bits);
  if ((int)threadIdx.x < group.count)
    shared.lengths[threadIdx.x] = fm_scored_length(p, pass, group.first + (int)threadIdx.x);
  /* The proxy fence waits for all copies, so a long stretch starts on its keys after that. */
  const bool is_short = end_tile - first_tile <= 2 * WARPGROUPS;
  const auto await_queries = [] {
    fm_cp_async_wait_all();
    fm_fence_async_proxy();
  };
  if (!is_short)
    await_queries();
  /* At decode a key is read once, and the scores should outlast it in L2. */
  const uint64_t policy = fm_cache_policy(p.indexer.queries <= (int64_t)p.table.sequence_count *
                                                                   (T::HEAD_TILES >> tile_bits));
#pragma unroll 1
  for (int i = 0; i < T::STAGES; i++)
    load_keys<T>(p, stages[i], locations.next(p), policy);
  if (is_short)
    await_queries();
  __syncthreads();

  const int own_row = fm_lane() / 4 + fm_lane() % 2 * 8;
  uint32_t *first_row = fm_pass_row(pass, group.first);
  fm_pipeline_state<T::STAGES> pipeline;
  for (int tile = first_tile; tile < end_tile; tile += WARPGROUPS, pipeline.advance()) {
    typename T::stage &stage = stages[pipeline.stage];
    const key_location location = locations.next(p);
    fm_cp_async_wait<T::STAGES - 1>();
    __syncwarp();
    fm_mma_fragment keys[T::OPERAND_BYTES / 32];
    take_keys<T>(stage, keys);
    const float k_scale = T::FORMAT == FM_KEYS_FP8 ? fm_float_of(stage.scales[own_row]) : 1.0f;
    const bool masked = !(stage.present >> own_row & 1);
    __syncwarp();
    load_keys<T>(p, stage, location, policy);

    const int key = warp_first_key(tile) + own_row;
    uint32_t *to = first_row + key;
#pragma unroll 1
    for (int query = 0; query < queries; query++, to += pass.pitch) {
      const bool stores = fm_lane() % 4 < 2 && key < shared.lengths[query];
      const float sum = sum_heads<T>(shared, query, tile_bits, keys);
      if (stores)
        *to = fm_pass_bits(pass, fm_scaled_score(sum, k_scale), masked);
    }
  }
  fm_cp_async_wait_all();
  __syncwarp();
}

template <class T>
__global__
__launch_bounds__(THREADS,
                  CTAS_PER_SM) void score(const __grid_constant__ fm_paged_indexer_problem p,
                                          const __grid_constant__ fm_paged_pass pass) {
  const int tile_bits = p.indexer.heads > T::HEADS; /* log2 of a query's head tiles */
  if (const int query = pass.first_query + (int)threadIdx.x;
      pass.is_first && query < pass.end_query)
    fm_prefetch(fm_at(&p.indexer.ends, query, 0));
  if (T::FORMAT != FM_KEYS_FP4 && pass.is_first)
    fm_prefetch_blindly(
        p.indexer, T::OPERAND_BYTES, pass.first_query, pass.end_query - pass.first_query,
        p.table.page_size, [&](int sequence, int key) {
          return sequence < p.table.sequence_count
                     ? fm_at(&p.table.table, sequence, (uint32_t)key / p.table.page_size)
                     : nullptr;
        });
  const fm_paged_schedule<THREADS, TILE_KEYS> schedule = {p, pass, T::HEAD_TILES >> tile_bits};
  schedule.run(fm_shared<typename T::shared_layout>().schedule,
               [&](const fm_query_group &group, int first_tile, int end_tile) {
                 score_group<T>(p, pass, group, first_tile, end_tile, tile_bits);
               });
}

template <class T>
fm_status launch(const fm_paged_indexer_problem &p, const fm_paged_pass &pass,
                 const fm_exec *exec) {
  return fm_launch(
      score<T>,
      {dim3(CTAS_PER_SM * exec->num_sms), THREADS, sizeof(typename T::shared_layout), true}, exec,
      p, pass);
}

template <fm_key_format FORMAT>
fm_paged_scorer scorer_for_format(const fm_paged_indexer_problem &p) {
  const bool contiguous = p.cache.page_size % WARP_KEYS == 0 &&
                          ((uintptr_t)p.cache.data | p.cache.page_bytes) % 16 == 0;
  if constexpr (FORMAT != FM_KEYS_FP8) /* see head_in */
    if (p.indexer.heads <= 32)
      return contiguous ? launch<tiling<FORMAT, 32, true>> : launch<tiling<FORMAT, 32, false>>;
  return contiguous ? launch<tiling<FORMAT, 64, true>> : launch<tiling<FORMAT, 64, false>>;
}

fm_paged_scorer scorer_for(const fm_paged_indexer_problem &p) {
  return p.cache.format == FM_KEYS_FP8   ? scorer_for_format<FM_KEYS_FP8>(p)
         : p.cache.format == FM_KEYS_FP4 ? scorer_for_format<FM_KEYS_FP4>(p)
                                         : scorer_for_format<FM_KEYS_BF16>(p);
}

const char *cannot_implement(const void *problem) {
  const fm_paged_indexer_problem &paged = *(const fm_paged_indexer_problem *)problem;
  const fm_indexer_problem &p = paged.indexer;
  for (const fm_view *view : {&paged.table.table, &paged.table.sequences, &p.ends, &p.q_scale})
    if (!fm_is_readable(view))
      return "the usual types";
  if (p.dim != DIM)
    return "D of 128";
  if (p.heads > MAX_HEADS)
    return "H of at most 128";
  return fm_rows_aligned(&p.q, 2, 16) ? nullptr : "the rows of q aligned to 16 bytes";
}

fm_status run_scores(const void *problem, const fm_exec *exec) {
  const fm_paged_indexer_problem &p = *(const fm_paged_indexer_problem *)problem;
  return fm_paged_run_scores(p, scorer_for(p), exec);
}

fm_status run_topk(const void *problem, const fm_exec *exec) {
  const fm_paged_indexer_problem &p = *(const fm_paged_indexer_problem *)problem;
  return fm_paged_run_tiers(p, scorer_for(p), exec);
}

} // namespace

const fm_kernel FM_TYPED_SYMBOL(fm_paged_indexer_scores_sm90) = {
    "paged_indexer_scores.sm90", FM_BACKEND_SM90, cannot_implement, nullptr, run_scores};
const fm_kernel FM_TYPED_SYMBOL(fm_paged_indexer_topk_sm90) = {"paged_indexer_topk.sm90",
                                                               FM_BACKEND_SM90, cannot_implement,
                                                               fm_paged_tiers_workspace, run_topk};
