/* The paged indexer on Hopper. Each warp streams its own 16 keys of every tile through a private
 * ring with cp.async, so any page size works and no barrier is needed within a group of queries.
 * The keys go to registers as the M side of wgmma, widened to bf16 if they are FP4, and meet each
 * query's heads in turn from shared memory. Bound by memory bandwidth up to two queries a sequence,
 * and beyond that by the tensor cores. */
#include "indexer/paged_passes.cuh"
#include "indexer/sm90/heads.cuh"
#include "sm90/copy.cuh"
#include "sm90/wgmma.cuh"

namespace {

constexpr int GROUPS = 2;
constexpr int THREADS = GROUPS * FM_WARPGROUP;
constexpr int RESIDENT = 2; /* blocks on a processor */
constexpr int DIM = 128;
constexpr int MAX_HEADS = 128;
constexpr int TILE_KEYS = 64;
constexpr int WARP_KEYS = 16;
constexpr int WIDTH = 128; /* bytes in a row of a swizzled panel */
constexpr int Q_BYTES = 32 << 10;

/* A slab is the HEADS heads of one query that one wgmma takes. */
template <fm_key_format FORMAT_, int HEADS_> struct tiling {
  static constexpr fm_key_format FORMAT = FORMAT_;
  static constexpr int HEADS = HEADS_;
  static constexpr fm_dtype TYPE = FORMAT == FM_KEYS_FP8 ? FM_E4M3 : FM_BF16;
  static constexpr int OPERAND_BYTES = TYPE == FM_E4M3 ? DIM : 2 * DIM;
  static constexpr int KEY_BYTES = FORMAT == FM_KEYS_FP4 ? DIM / 2 : OPERAND_BYTES;
  static constexpr int PITCH =
      FORMAT == FM_KEYS_FP4 ? KEY_BYTES : KEY_BYTES + 16; /* for the banks */
  static constexpr int STAGES = FORMAT == FM_KEYS_BF16 ? 2 : 4;
  static constexpr int SLABS = Q_BYTES / (HEADS * OPERAND_BYTES);

  struct alignas(16) stage {
    uint8_t keys[WARP_KEYS][PITCH];
    uint32_t scales[WARP_KEYS];
    fm_lane_mask present;
  };

  struct shared_layout {
    uint8_t q[SLABS][OPERAND_BYTES / WIDTH][HEADS * WIDTH];
    stage stages[THREADS / FM_WAVE][STAGES];
    alignas(16) float weights[SLABS][HEADS / 16][4][4]; /* by lane of a quad, four at a time */
    int32_t lengths[SLABS];
    fm_schedule_scratch schedule;
  };
  static_assert(RESIDENT * (sizeof(shared_layout) + 1024) <= FM_SM90_SHARED_BYTES);
};

/* FP4 keys reach the tensor cores in the order that is cheapest to unpack. This is the dimension
 * that then stands in column `column`. */
FM_DEVICE int fp4_dimension(int column) {
  const int pair = column / 8;
  return column % 8 / 2 * FM_FP4_BLOCK + pair / 4 * 8 + pair % 4 + column % 2 * 4;
}

template <class T>
FM_DEVICE void load_queries(const fm_paged_indexer_problem &p, typename T::shared_layout &shared,
                            const fm_query_group &group, int slab_bits) {
  constexpr int PIECES = T::OPERAND_BYTES / 16;
  const int rows = (group.count << slab_bits) * T::HEADS;
  const int thread = (int)threadIdx.x;
  const auto query_of = [&](int row) { return group.first + (row / T::HEADS >> slab_bits); };
  const auto head_of = [&](int row) { return row & ((T::HEADS << slab_bits) - 1); };
  const int byte = thread % PIECES * 16;
#pragma unroll 2
  for (int row = thread / PIECES; row < rows; row += THREADS / PIECES) {
    uint8_t *to = &shared.q[row / T::HEADS][byte / WIDTH]
                           [fm_swizzle<WIDTH>(row % T::HEADS * WIDTH + byte % WIDTH)];
    const bool exists = head_of(row) < p.indexer.heads;
    if constexpr (T::FORMAT == FM_KEYS_FP4) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; i++)
        values[i] =
            exists ? fm_paged_q(&p, query_of(row), head_of(row), fp4_dimension(byte / 2 + i)) : 0;
      *(fm_tile_operand *)to = fm_pack_piece(values);
    } else {
      fm_copy_16(fm_shared_address(to),
                 (const char *)fm_at(&p.indexer.q, query_of(row), head_of(row)) + byte, exists);
    }
  }
  if (thread < rows) {
    const int column = thread % T::HEADS;
    shared
        .weights[thread / T::HEADS][column / 16][column % 8 / 2][column % 16 / 8 * 2 + column % 2] =
        head_of(thread) < p.indexer.heads
            ? fm_indexer_weight(&p.indexer, query_of(thread), head_of(thread))
            : 0;
  }
  if (thread < group.count)
    shared.lengths[thread] = fm_paged_length(p, group.first + thread);
}

/* Where the key of lane % 16 lies. The page is not checked until it is used, a tile later. */
struct key_place {
  int page, number;
};

FM_DEVICE int warp_first_key(int tile) {
  return tile * TILE_KEYS + fm_wave_index() % 4 * WARP_KEYS;
}

FM_DEVICE key_place look_up(const fm_paged_indexer_problem &p, int sequence, int tile,
                            int end_key) {
  const int key = warp_first_key(tile) + fm_lane() % WARP_KEYS;
  const int entry = (int)((uint32_t)key / (uint32_t)p.cache.page_size);
  return {key < end_key ? fm_table_entry(&p.table, sequence, entry) : -1,
          key - entry * p.cache.page_size};
}

/* Masked keys keep whatever the stage held: each row of the product depends on its own key alone.
 */
template <class T>
FM_DEVICE void load_keys(const fm_paged_indexer_problem &p, typename T::stage &stage,
                         key_place place, bool aligned) {
  constexpr int LANES = T::KEY_BYTES / 16; /* for a key */
  const bool exists = fm_page_exists(&p.table, place.page);
  const fm_lane_mask present = fm_ballot(exists);
  const uint8_t *page = p.cache.data + place.page * p.cache.page_bytes;
  const uint64_t address = (uint64_t)(page + (int64_t)place.number * T::KEY_BYTES);
#pragma unroll
  for (int first = 0; first < WARP_KEYS; first += FM_WAVE / LANES) {
    const int row = first + fm_lane() / LANES;
    const uint8_t *from = (const uint8_t *)fm_from_lane(address, row) + fm_lane() % LANES * 16;
    const uint32_t to = fm_shared_address(&stage.keys[row][fm_lane() % LANES * 16]);
    if (aligned)
      fm_copy_16(to, from, present >> row & 1);
    else if (present >> row & 1)
#pragma unroll
      for (int byte = 0; byte < 16; byte += 4)
        fm_copy_4(to + byte, from + byte);
  }
  if (T::FORMAT != FM_KEYS_BF16 && exists && fm_lane() < WARP_KEYS)
    fm_copy_4(fm_shared_address(&stage.scales[fm_lane()]),
              page + (int64_t)p.cache.page_size * T::KEY_BYTES + 4 * (int64_t)place.number);
  if (fm_lane() == 0)
    stage.present = present;
  fm_commit_copies();
}

FM_DEVICE uint32_t multiply_bf16_pairs(uint32_t a, uint32_t b) {
  uint32_t product;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

/* A lane takes one block of 32 from each of its two keys. An e2m1 code set into a bf16's lowest
 * exponent bits is its value times 2^-126. */
template <class T>
FM_DEVICE void widen_fp4(const typename T::stage &stage, fm_tile_operand (&keys)[DIM / 16]) {
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int row = fm_lane() / 4 + 8 * r;
    const uint4 block = *(const uint4 *)&stage.keys[row][fm_lane() % 4 * 16];
    const uint32_t words[] = {block.x, block.y, block.z, block.w};
    const uint32_t scale =
        (fm_bits_of(fm_ue8m0_to_float((uint8_t)(stage.scales[row] >> fm_lane() % 4 * 8))) >> 16) *
        0x10001;
#pragma unroll
    for (int pair = 0; pair < 16; pair++) {
      const uint32_t codes = words[pair / 4] >> pair % 4 * 4 & 0x000f000f;
      const uint32_t tiny = codes * 0x1040 & 0x81c081c0;
      keys[pair / 2].pairs[pair % 2 * 2 + r] =
          multiply_bf16_pairs(multiply_bf16_pairs(tiny, 0x7e807e80), scale);
    }
  }
}

/* The sum over one slab's heads, for the key that the lane's lowest bit names. */
template <class T>
FM_DEVICE float sum_slab(const typename T::shared_layout &shared, int slab,
                         const fm_tile_operand (&keys)[T::OPERAND_BYTES / 32]) {
  const fm_matrix<WIDTH> q(fm_uniform((int)fm_shared_address(shared.q[slab])));
  float dots[T::HEADS / 2];
  fm_wgmma_begin();
#pragma unroll
  for (int byte = 0; byte < T::OPERAND_BYTES; byte += 32)
    fm_wgmma_from_registers<T::TYPE>(
        dots, keys[byte / 32], q.at(byte / WIDTH * T::HEADS * WIDTH + byte % WIDTH), byte > 0);
  fm_wgmma_commit();
  float weights[T::HEADS / 4];
#pragma unroll
  for (int i = 0; i < T::HEADS / 4; i += 4)
    *(float4 *)&weights[i] = *(const float4 *)shared.weights[slab][i / 4][fm_lane() % 4];
  fm_wgmma_wait(dots);
  float sums[2];
  fm_sum_heads<4>(dots, weights, sums);
  return sums[0];
}

template <class T>
FM_DEVICE void score_group(const fm_paged_indexer_problem &p, const fm_paged_pass &pass,
                           const fm_query_group &group, int first_tile, int end_tile,
                           int slab_bits) {
  auto &shared = fm_shared<typename T::shared_layout>();
  typename T::stage *stages = shared.stages[fm_wave_index()];
  const bool aligned = ((uintptr_t)p.cache.data | p.cache.page_bytes) % 16 == 0;
  const int end_key = group.sequence < 0 ? 0 : min(group.length, end_tile * TILE_KEYS);
  first_tile = fm_uniform(first_tile + (int)threadIdx.x / FM_WARPGROUP);
  end_tile = fm_uniform(end_tile);
  const int queries = fm_uniform(group.count);

  key_place places[T::STAGES + 1];
#pragma unroll
  for (int i = 0; i <= T::STAGES; i++)
    places[i] = look_up(p, group.sequence, first_tile + i * GROUPS, end_key);
  __syncthreads(); /* the last group's queries are done with */
  load_queries<T>(p, shared, group, slab_bits);
#pragma unroll
  for (int i = 0; i < T::STAGES; i++)
    load_keys<T>(p, stages[i], places[i], aligned);
  fm_wait_for_older_copies<T::STAGES - 1>();
  fm_fence_async_proxy();
  __syncthreads();

  key_place place = places[T::STAGES];
  const int own_row = fm_lane() / 4 + fm_lane() % 2 * 8;
  fm_ring<T::STAGES> ring;
  for (int tile = first_tile; tile < end_tile; tile += GROUPS, ring.advance()) {
    typename T::stage &stage = stages[ring.slot];
    fm_wait_for_older_copies<T::STAGES - 1>();
    __syncwarp();
    fm_tile_operand keys[T::OPERAND_BYTES / 32];
    if constexpr (T::FORMAT == FM_KEYS_FP4)
      widen_fp4<T>(stage, keys);
    else
#pragma unroll
      for (int byte = 0; byte < T::KEY_BYTES; byte += 32)
        keys[byte / 32] = fm_tile_load_left((const uint16_t *)&stage.keys[0][byte], T::PITCH / 2);
    const float k_scale = T::FORMAT == FM_KEYS_FP8 ? fm_float_of(stage.scales[own_row]) : 1.0f;
    const bool masked = !(stage.present >> own_row & 1);
    __syncwarp();
    load_keys<T>(p, stage, place, aligned);
    place = look_up(p, group.sequence, tile + (T::STAGES + 1) * GROUPS, end_key);

    const int key = warp_first_key(tile) + own_row;
    float sum = 0;
#pragma unroll 1
    for (int slab = 0; slab < queries << slab_bits; slab++) {
      sum += sum_slab<T>(shared, slab, keys);
      if (~slab & slab_bits)
        continue;
      const int query = slab >> slab_bits;
      if (fm_lane() % 4 < 2 && key < shared.lengths[query])
        fm_store_paged_score(pass, group.first + query, key, fm_scaled_score(sum, k_scale), masked);
      sum = 0;
    }
  }
  fm_wait_for_copies();
  __syncwarp();
}

template <class T>
__global__
__launch_bounds__(THREADS, RESIDENT) void score(const __grid_constant__ fm_paged_indexer_problem p,
                                                const __grid_constant__ fm_paged_pass pass) {
  const int slab_bits = p.indexer.heads > T::HEADS; /* log2 of the slabs in a query */
  const fm_paged_schedule<THREADS, TILE_KEYS> schedule = {p, pass, T::SLABS >> slab_bits};
  schedule.run(fm_shared<typename T::shared_layout>().schedule,
               [&](const fm_query_group &group, int first_tile, int end_tile) {
                 score_group<T>(p, pass, group, first_tile, end_tile, slab_bits);
               });
}

template <class T>
fm_status launch(const fm_paged_indexer_problem &p, const fm_paged_pass &pass,
                 const fm_exec *exec) {
  return fm_launch(
      score<T>, {dim3(RESIDENT * exec->gpu_processors), THREADS, sizeof(typename T::shared_layout)},
      exec, p, pass);
}

template <int HEADS> fm_paged_scorer scorer_by_format(fm_key_format format) {
  return format == FM_KEYS_FP8   ? launch<tiling<FM_KEYS_FP8, HEADS>>
         : format == FM_KEYS_FP4 ? launch<tiling<FM_KEYS_FP4, HEADS>>
                                 : launch<tiling<FM_KEYS_BF16, HEADS>>;
}

fm_paged_scorer scorer_for(const fm_paged_indexer_problem &p) {
  return p.indexer.heads <= 32 ? scorer_by_format<32>(p.cache.format)
                               : scorer_by_format<64>(p.cache.format);
}

const char *objection(const void *problem) {
  const fm_indexer_problem &p = ((const fm_paged_indexer_problem *)problem)->indexer;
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
  return fm_paged_run_topk(p, scorer_for(p), exec);
}

} // namespace

const fm_kernel fm_paged_indexer_scores_sm90 = {"paged_indexer_scores.sm90", FM_BACKEND_SM90,
                                                objection, nullptr, run_scores};
const fm_kernel fm_paged_indexer_topk_sm90 = {"paged_indexer_topk.sm90", FM_BACKEND_SM90, objection,
                                              fm_paged_topk_workspace, run_topk};
