/* From a stage of keys to scores in registers. */
#ifndef FM_INDEXER_SM90_SCORER_CUH
#define FM_INDEXER_SM90_SCORER_CUH

#include "indexer/sm90/heads.cuh"
#include "indexer/sm90/queries.cuh"

namespace fm_indexer_sm90 {

/* A warpgroup loads the queries of its slot. */
template <class T>
FM_DEVICE void load_queries(const arguments &args, const typename T::segment &segment) {
  auto &shared = T::shared();
  const int slot = fm_warpgroup_index();
  const int skipped = slot * T::WARPGROUP_QUERIES;
  if (!fm_warp_any(segment.queries <= skipped))
    load_query_columns<T::DIM, T::ROW_BYTES, T::LANES>(args, segment.first_query + skipped,
                                                       segment.queries - skipped, shared.q[slot],
                                                       &shared.weights[slot * COLUMNS]);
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
