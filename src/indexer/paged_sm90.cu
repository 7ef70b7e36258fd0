/* The paged indexer on Hopper. Persistent CTAs of two warpgroups, which take alternate tiles of 64
 * keys. Each warp streams its own 16 keys of a tile through a private cp.async pipeline, so any
 * page size works and no barrier is needed within a group of queries. The keys go to registers as
 * the A operand of wgmma, widened to bf16 if they are FP4; each query's heads in turn are the B
 * operand, in shared memory. Bound by memory bandwidth up to two queries a sequence, and beyond
 * that by the tensor cores. */
#include "indexer/paged_tiers.cuh"
#include "indexer/sm90/heads.cuh"
#include "indexer/sm90/prefetch.cuh"
#include "sm90/cp_async.cuh"
#include "sm90/wgmma.cuh"

namespace {

constexpr int WARPGROUPS = 2;
constexpr int THREADS = WARPGROUPS * FM_WARPGROUP;
constexpr int CTAS_PER_SM = 2;
constexpr int DIM = 128;
constexpr int MAX_HEADS = 128;
constexpr int TILE_KEYS = 64;
constexpr int WARP_KEYS = 16;
constexpr int WIDTH = 128; /* bytes in a row of a swizzled panel */
constexpr int Q_BYTES = 32 << 10;

/* A head tile is the HEADS heads of one query that one wgmma takes. CONTIGUOUS pages hold a warp's
 * keys side by side, on 16-byte boundaries. */
template <fm_key_format FORMAT_, int HEADS_, bool CONTIGUOUS_> struct tiling {
  static constexpr fm_key_format FORMAT = FORMAT_;
  static constexpr bool CONTIGUOUS = CONTIGUOUS_;
  static constexpr int HEADS = HEADS_;
  static constexpr fm_dtype TYPE = FORMAT == FM_KEYS_FP8 ? FM_E4M3 : FM_BF16;
  static constexpr int OPERAND_BYTES = TYPE == FM_E4M3 ? DIM : 2 * DIM;
  static constexpr int KEY_BYTES = FORMAT == FM_KEYS_FP4 ? DIM / 2 : OPERAND_BYTES;
  static constexpr int PITCH =
      FORMAT == FM_KEYS_FP4 ? KEY_BYTES : KEY_BYTES + 16;      /* avoids bank conflicts */
  static constexpr int STAGES = FORMAT == FM_KEYS_FP4 ? 4 : 2; /* more only lengthen the queues */
  static constexpr int HEAD_TILES = Q_BYTES / (HEADS * OPERAND_BYTES);

  struct alignas(16) stage {
    uint8_t keys[WARP_KEYS][PITCH];
    uint32_t scales[WARP_KEYS];
    fm_lane_mask present;
  };

  struct shared_layout {
    uint8_t q[HEAD_TILES][OPERAND_BYTES / WIDTH][HEADS * WIDTH];
    stage stages[THREADS / FM_WARP_SIZE][STAGES];
    alignas(16) float weights[HEAD_TILES][HEADS / 16][4][4]; /* by lane of a quad, four at a time */
    int32_t lengths[HEAD_TILES];
    fm_schedule_scratch schedule;
  };
  static_assert(CTAS_PER_SM * (sizeof(shared_layout) + 1024) <= FM_SM90_SHARED_BYTES);
};

/* FP4 keys reach the tensor cores in the order that is cheapest to unpack, so q must too. This is a
 * quarter of a head's row, from one run of 8 dimensions in each block. */
template <fm_dtype TYPE>
FM_DEVICE void load_in_fp4_order(const fm_paged_indexer_problem &p, int query, int head,
                                 int quarter, fm_mma_fragment (&pieces)[4]) {
  const void *run =
      (const char *)fm_at(&p.indexer.q, query, head) + quarter * (TYPE == FM_U8     ? 4
                                                                  : TYPE == FM_E4M3 ? 8
                                                                                    : 16);
  const auto *scales = (const uint8_t *)fm_at(&p.q_block_scales, query, head);
#pragma unroll
  for (int piece = 0; piece < 4; piece++) {
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int d = i / 2 * FM_FP4_BLOCK + piece + i % 2 * 4;
      values[i] = TYPE == FM_U8 ? fm_load_fp4((const uint8_t *)run, scales, d)
                                : fm_load_float(run, TYPE, d);
    }
    pieces[piece] = fm_pack_fragment(values);
  }
}

/* The head in a column of a query's tiles. In tiles of 64, each lane gets a chain of heads that
 * scorer_sm90.cu also sums in that order, so that both kernels give the same bits. */
template <class T> FM_DEVICE int head_in(int column) {
  if (T::HEADS < 64)
    return column;
  const int lane = column % 8 / 2;
  return column / 64 * 64 + lane / 2 * 32 + (column % 64 / 8 * 2 + column % 2) * 2 + lane % 2;
}

/* Starts the copies. */
template <class T>
FM_DEVICE void load_queries(const fm_paged_indexer_problem &p, const fm_paged_pass &pass,
                            typename T::shared_layout &shared, const fm_query_group &group,
                            int tile_bits) {
  constexpr int PIECES = T::FORMAT == FM_KEYS_FP4 ? 4 : 1; /* of 16 bytes, for a thread */
  constexpr int LANES = T::OPERAND_BYTES / 16 / PIECES;
  const int rows = (group.count << tile_bits) * T::HEADS;
  const int thread = (int)threadIdx.x;
  const auto query_of = [&](int row) { return group.first + (row / T::HEADS >> tile_bits); };
  const auto head_of = [&](int row) { return head_in<T>(row & ((T::HEADS << tile_bits) - 1)); };
  const int lane = thread % LANES;
#pragma unroll 1
  for (int row = thread / LANES; row < rows; row += THREADS / LANES) {
    const auto to = [&](int byte) {
      return &shared.q[row / T::HEADS][byte / WIDTH]
                      [fm_swizzle<WIDTH>(row % T::HEADS * WIDTH + byte % WIDTH)];
    };
    const int query = query_of(row);
    const int head = head_of(row);
    const bool exists = head < p.indexer.heads;
    if constexpr (T::FORMAT == FM_KEYS_FP4) {
      fm_mma_fragment pieces[PIECES] = {};
      if (exists && p.indexer.q.dtype == FM_U8)
        load_in_fp4_order<FM_U8>(p, query, head, lane, pieces);
      else if (exists && p.indexer.q.dtype == FM_E4M3)
        load_in_fp4_order<FM_E4M3>(p, query, head, lane, pieces);
      else if (exists)
        load_in_fp4_order<FM_BF16>(p, query, head, lane, pieces);
#pragma unroll
      for (int i = 0; i < PIECES; i++)
        *(fm_mma_fragment *)to((lane * PIECES + i) * 16) = pieces[i];
    } else {
      fm_cp_async_16(fm_shared_address(to(lane * 16)),
                     (const char *)fm_at(&p.indexer.q, query, head) + lane * 16, exists);
    }
  }
  if (thread < group.count)
    shared.lengths[thread] = fm_scored_length(p, pass, group.first + thread);
  const int column = thread % T::HEADS;
  if (thread < rows)
    shared
        .weights[thread / T::HEADS][column / 16][column % 8 / 2][column % 16 / 8 * 2 + column % 2] =
        head_of(thread) < p.indexer.heads
            ? fm_indexer_weight(&p.indexer, query_of(thread), head_of(thread))
            : 0;
}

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

FM_DEVICE uint32_t multiply_bf16_pairs(uint32_t a, uint32_t b) {
  uint32_t product;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

/* Two e2m1 codes, set into the lowest exponent bits of bf16: their values times 2^-126. */
FM_DEVICE uint32_t tiny_pair(uint32_t word, int pair) {
  const int shift = pair % 2 * 4;
  return (word >> pair / 2 * 8 & 0x000f000f << shift) * (0x1040 >> shift) & 0x81c081c0;
}

/* A lane takes one block of 32 from each of its two keys. */
template <class T>
FM_DEVICE void widen_fp4(const typename T::stage &stage, fm_mma_fragment (&keys)[DIM / 16]) {
  constexpr uint32_t LIFT = 126, BIAS = 127;
  uint32_t exponents[2];
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int row = fm_lane() / 4 + 8 * r;
    const uint4 block = *(const uint4 *)&stage.keys[row][fm_lane() % 4 * 16];
    const uint32_t words[] = {block.x, block.y, block.z, block.w};
    exponents[r] = ((const uint8_t *)&stage.scales[row])[fm_lane() % 4];
#pragma unroll
    for (int pair = 0; pair < 16; pair++)
      keys[pair / 2].pairs[pair % 2 * 2 + r] = tiny_pair(words[pair / 4], pair % 4);
  }
  /* One factor serves if bf16 holds the scale times 2^126, and otherwise two. */
  uint32_t factors[2];
#pragma unroll
  for (int r = 0; r < 2; r++)
    factors[r] = (exponents[r] + LIFT) << 7;
#pragma unroll 1
  for (bool is_large = fm_warp_any(max(exponents[0], exponents[1]) + LIFT > 2 * BIAS);;
       is_large = false) {
#pragma unroll
    for (int i = 0; i < DIM / 4; i++) {
      uint32_t &values = keys[i / 4].pairs[i % 4];
      values =
          multiply_bf16_pairs(values, (is_large ? (BIAS + LIFT) << 7 : factors[i % 2]) * 0x10001);
    }
    if (!is_large)
      return;
#pragma unroll
    for (int r = 0; r < 2; r++)
      factors[r] = fm_bits_of(fm_ue8m0_to_float((uint8_t)exponents[r])) >> 16;
  }
}

/* The sum over one tile of heads, for the key that the low bit of the lane's index picks. */
template <class T>
FM_DEVICE float sum_head_tile(const typename T::shared_layout &shared, int head_tile,
                              const fm_mma_fragment (&keys)[T::OPERAND_BYTES / 32]) {
  const fm_smem_desc<WIDTH> q(fm_shared_address(shared.q[head_tile]));
  float acc[T::HEADS / 2];
  fm_wgmma_fence();
#pragma unroll
  for (int byte = 0; byte < T::OPERAND_BYTES; byte += 32)
    fm_wgmma_rs<T::TYPE>(acc, keys[byte / 32], q.at(byte / WIDTH * T::HEADS * WIDTH + byte % WIDTH),
                         byte > 0);
  fm_wgmma_commit();
  float weights[T::HEADS / 4];
#pragma unroll
  for (int i = 0; i < T::HEADS / 4; i += 4)
    *(float4 *)&weights[i] = *(const float4 *)shared.weights[head_tile][i / 4][fm_lane() % 4];
  fm_wgmma_wait(acc);
  float sums[2];
  fm_sum_heads<1>(acc, weights, sums);
  fm_join_lanes<4>(sums);
  return sums[0];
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
  load_queries<T>(p, pass, shared, group, tile_bits);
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
    if constexpr (T::FORMAT == FM_KEYS_FP4)
      widen_fp4<T>(stage, keys);
    else
#pragma unroll
      for (int byte = 0; byte < T::KEY_BYTES; byte += 32)
        keys[byte / 32] = fm_tile_load_left((const uint16_t *)&stage.keys[0][byte], T::PITCH / 2);
    const float k_scale = T::FORMAT == FM_KEYS_FP8 ? fm_float_of(stage.scales[own_row]) : 1.0f;
    const bool masked = !(stage.present >> own_row & 1);
    __syncwarp();
    load_keys<T>(p, stage, location, policy);

    const int key = warp_first_key(tile) + own_row;
    uint32_t *to = first_row + key;
#pragma unroll 1
    for (int query = 0; query < queries; query++, to += pass.pitch) {
      const bool stores = fm_lane() % 4 < 2 && key < shared.lengths[query];
      float sum = sum_head_tile<T>(shared, query << tile_bits, keys);
      if (2 * T::HEADS == MAX_HEADS && tile_bits)
        sum += sum_head_tile<T>(shared, 2 * query + 1, keys);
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
