/* From a stage of keys to scores in registers. */
#ifndef FM_INDEXER_SM90_SCORER_CUH
#define FM_INDEXER_SM90_SCORER_CUH

#include "indexer/sm90/heads.cuh"
#include "indexer/sm90/tiling.cuh"
#include "sm90/cp_async.cuh"
#include "sm90/wgmma.cuh"

namespace fm_indexer_sm90 {

/* Column 8i + 2j + c belongs to lane j of each quad, as its head 2i + c. */
template <class T>
FM_DEVICE void load_q(const fm_indexer_problem &p, typename T::shared_layout &shared,
                      fm_warpgroup group, int first_query, int end_query) {
  constexpr int PIECES = T::ROW_BYTES / 16;
#pragma unroll
  for (int i = 0; i < PIECES; i++) {
    const int column = (i * FM_WARPGROUP + group.thread()) / PIECES;
    const int byte = group.thread() % PIECES * 16;
    const int owner = column % 8 / 2;
    const int query = first_query + owner / T::LANES;
    const int head = owner % T::LANES * LANE_HEADS + column / 8 * 2 + column % 2;
    const bool exists = query < end_query && head < p.heads;
    fm_cp_async_16(fm_shared_address(shared.q[group.index][byte / T::WIDTH]) +
                       fm_swizzle<T::WIDTH>(column * T::WIDTH + byte % T::WIDTH),
                   exists ? (const char *)fm_at(&p.q, query, head) + byte : p.q.data, exists);
  }
}

template <class T>
FM_DEVICE void issue_qk(float (&acc)[64], fm_smem_desc<T::WIDTH> keys, int tile,
                        fm_smem_desc<T::WIDTH> q) {
  fm_wgmma_fence();
#pragma unroll
  for (int byte = 0; byte < T::ROW_BYTES; byte += 32) {
    const int panel = byte / T::WIDTH;
    const int key_row = panel * T::STAGE_KEYS + tile * TILE_KEYS;
    fm_wgmma_n128<T::TYPE>(acc, keys.at(key_row * T::WIDTH + byte % T::WIDTH),
                           q.at(panel * COLUMNS * T::WIDTH + byte % T::WIDTH), byte > 0);
  }
  fm_wgmma_commit();
}

/* A lane's scores in a stage. */
template <class T> struct lane_scores {
  static constexpr int PER_TILE = T::LANES == 1 ? 2 : 1;
  static constexpr int COUNT = PER_TILE * T::STAGE_KEYS / TILE_KEYS;
  float at[COUNT];

  /* How far score i's key is past the lane's first. */
  FM_DEVICE int offset(int i) { return i / PER_TILE * TILE_KEYS + i % PER_TILE * 8; }
};

/* What a lane keeps in registers while it scores. */
template <class T> struct scorer {
  int warp = fm_uniform(fm_warp_index());
  int row = warp / 4 * T::WARPGROUP_QUERIES + fm_lane() % 4 / T::LANES;
  int first_key = warp % 4 * 16 + fm_lane() / 4 + (T::LANES > 1 ? fm_lane() % 2 * 8 : 0);
  float weights[LANE_HEADS];

  __device__ __forceinline__ explicit scorer(const typename T::shared_layout &shared) {
#pragma unroll
    for (int i = 0; i < LANE_HEADS; i++)
      weights[i] = shared.weights[warp / 4 * COLUMNS + fm_lane() % 4 * LANE_HEADS + i];
  }

  /* With four lanes a query, two of them hold each score. */
  FM_DEVICE bool is_duplicate() { return T::LANES == 4 && fm_lane() & 2; }

  template <bool UNROLLED>
  __device__ __forceinline__ lane_scores<T> score(const typename T::shared_layout &shared,
                                                  int stage) const {
    constexpr int PER_TILE = lane_scores<T>::PER_TILE;
    const fm_smem_desc<T::WIDTH> q(fm_shared_address(shared.q[warp / 4]));
    const fm_smem_desc<T::WIDTH> keys(fm_shared_address(shared.keys[stage]));
    const float *k_scales = &shared.k_scales[stage][first_key];
    lane_scores<T> scores = {};
#pragma unroll(UNROLLED ? 4 : 1)
    for (int tile = 0; tile < T::STAGE_KEYS / TILE_KEYS; tile++) {
      float acc[64];
      float sums[2];
      issue_qk<T>(acc, keys, tile, q);
      fm_wgmma_wait(acc);
      fm_sum_heads<T::LANES>(acc, weights, sums);
#pragma unroll
      for (int i = 0; i < scores.COUNT; i++) { /* shifted in, as registers cannot be indexed */
        const int fresh = i + PER_TILE - scores.COUNT;
        scores.at[i] = fresh < 0
                           ? scores.at[i + PER_TILE]
                           : fm_scaled_score(sums[fresh], k_scales[tile * TILE_KEYS + 8 * fresh]);
      }
    }
    return scores;
  }
};

} // namespace fm_indexer_sm90

#endif
