/* From a stage of keys to scores in registers. */
#ifndef FM_INDEXER_SM90_SCORER_CUH
#define FM_INDEXER_SM90_SCORER_CUH

#include "indexer/sm90/heads.cuh"
#include "indexer/sm90/tiling.cuh"
#include "sm90/cp_async.cuh"
#include "sm90/wgmma.cuh"

namespace fm_indexer_sm90 {

/* A warpgroup loads the queries of its slot. Column 8i + 2j + c belongs to lane j of each quad, as
 * its head 2i + c. */
template <class T>
FM_DEVICE void load_queries(const arguments &args, const typename T::segment &segment) {
  constexpr int PIECES = T::ROW_BYTES / 16;
  auto &shared = T::shared();
  const fm_warpgroup group = {fm_warpgroup_index()};
  const int first_query = segment.first_query + group.index * T::WARPGROUP_QUERIES;
  const int queries = segment.queries - group.index * T::WARPGROUP_QUERIES;
  if (fm_warp_any(queries <= 0))
    return;
  constexpr int STEP = FM_WARPGROUP / PIECES; /* columns */
  const int column = group.thread() / PIECES;
  const int byte = group.thread() % PIECES * 16;
  const int owner = column % 8 / 2;
  const int first_head = owner % T::LANES * LANE_HEADS + column / 8 * 2 + column % 2;
  const int heads = owner / T::LANES < queries ? args.heads - first_head : 0;
  const int64_t head_pitch = args.q.stride[1] * (T::ROW_BYTES / T::DIM);
  const char *from = (const char *)args.q.data + first_head * head_pitch + byte +
                     (first_query + owner / T::LANES) * args.q.stride[0] * (T::ROW_BYTES / T::DIM);
  const uint32_t to = fm_shared_address(shared.q[group.index][byte / T::WIDTH]) +
                      fm_swizzle<T::WIDTH>(column * T::WIDTH + byte % T::WIDTH);
#pragma unroll
  for (int i = 0; i < PIECES; i++, from += STEP / 4 * head_pitch)
    fm_cp_async_16(to + i * STEP * T::WIDTH, from, i * STEP / 4 < heads);
  const int query = group.thread() / (T::LANES * LANE_HEADS);
  const int head = group.thread() % (T::LANES * LANE_HEADS);
  shared.weights[threadIdx.x] = query < queries && head < args.heads
                                    ? fm_float_or(&args.weights, first_query + query, head, 1) *
                                          fm_float_or(&args.q_scale, first_query + query, head, 1)
                                    : 0;
}

/* A lane's scores in TILES tiles. */
template <class T, int TILES> struct lane_scores {
  static constexpr int PER_TILE = T::LANES == 1 ? 2 : 1;
  static constexpr int COUNT = PER_TILE * TILES;
  float at[COUNT];

  /* How far score i's key is past the lane's first. */
  FM_DEVICE int offset(int i) { return i / PER_TILE * TILE_KEYS + i % PER_TILE * 8; }
};

/* What a lane keeps in registers while it scores. */
template <class T> struct scorer {
  int tile_step, part; /* the warpgroups with the same queries take the tiles in turn */
  uint32_t q_address;
  int row;
  uint32_t place; /* of its first key in a tile */
  bool has_queries;
  float weights[LANE_HEADS];

  __device__ __forceinline__ explicit scorer(const typename T::segment &segment) {
    const int slot_bits = fm_uniform(segment.slot_bits);
    const int slot = fm_warpgroup_index() & ((1 << slot_bits) - 1);
    tile_step = WARPGROUPS >> slot_bits;
    part = fm_warpgroup_index() >> slot_bits;
    q_address = fm_shared_address(T::shared().q[slot]);
    row = slot * T::WARPGROUP_QUERIES + fm_lane() % 4 / T::LANES;
    place =
        fm_warp_index() % 4 * WARP_KEYS + fm_lane() / 4 + (T::LANES > 1 ? fm_lane() % 2 * 8 : 0);
    has_queries = fm_warp_any(slot * T::WARPGROUP_QUERIES < segment.queries);
#pragma unroll
    for (int i = 0; i < LANE_HEADS; i++)
      weights[i] = T::shared().weights[slot * COLUMNS + fm_lane() % 4 * LANE_HEADS + i];
  }

  /* With four lanes a query, two of them hold each score, and one of those gets no keys. */
  __device__ __forceinline__ fm_indexer_sm90::row row_in(const typename T::segment &segment) const {
    auto own = segment.rows[row];
    own.keys = T::LANES == 4 && fm_lane() & 2 ? 0 : own.keys;
    return own;
  }

  /* Tiles count through all the stages. */
  template <int TILES>
  __device__ __forceinline__ lane_scores<T, TILES> score(int first_tile) const {
    constexpr int PER_TILE = lane_scores<T, TILES>::PER_TILE;
    const auto &shared = T::shared();
    const fm_smem_desc<T::WIDTH> q(q_address);
    const fm_smem_desc<T::WIDTH> keys(fm_shared_address(shared.keys) +
                                      first_tile * TILE_KEYS * T::ROW_BYTES);
    const float *k_scales = &shared.k_scales[first_tile * TILE_KEYS + place];
    lane_scores<T, TILES> scores;
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
      float acc[64];
      fm_wgmma_fence();
#pragma unroll
      for (int byte = 0; byte < T::ROW_BYTES; byte += 32) {
        const int panel = byte / T::WIDTH;
        const int key_row = panel * T::STAGE_KEYS + tile * TILE_KEYS;
        fm_wgmma_n128<T::TYPE>(acc, keys.at(key_row * T::WIDTH + byte % T::WIDTH),
                               q.at(panel * COLUMNS * T::WIDTH + byte % T::WIDTH), byte > 0);
      }
      fm_wgmma_commit();
      fm_wgmma_wait(acc);
      float sums[2];
      fm_sum_heads<2>(acc, weights, sums);
      fm_join_lanes<T::LANES>(sums);
#pragma unroll
      for (int i = 0; i < PER_TILE; i++)
        scores.at[tile * PER_TILE + i] =
            fm_scaled_score(sums[i], k_scales[tile * TILE_KEYS + 8 * i]);
    }
    return scores;
  }
};

} // namespace fm_indexer_sm90

#endif
