/* S = Q K^T for a step, with heads as the wgmma's M. A lane has two of its rows. With few heads
 * both are the same head, each with a part of its columns and zeros in place of the others. */
#ifndef FM_ATTENTION_SPARSE_SM90_FP8_SCORES_CUH
#define FM_ATTENTION_SPARSE_SM90_FP8_SCORES_CUH

#include "attention/sparse/sm90/fp8_stages.cuh"

namespace {

/* A lane's of one head: score i is of key 8 (i / 2) + 2 (lane % 4) + i % 2. */
constexpr int SCORES = FM_STEP / 4;

template <class T> FM_DEVICE int warp_first_head() { return own_warp() * 8 * T::LANE_HEADS; }

/* The descriptor of a buffer's 32 bytes of every row. */
FM_DEVICE uint64_t fragment_desc(uint32_t buffer, int fragment) {
  const int byte = fragment * FRAGMENT_WIDTH;
  return byte < VALUE_DIM
             ? fm_smem_desc<WIDTH>(buffer).at(byte / WIDTH * PANEL_BYTES + byte % WIDTH)
             : fm_smem_desc<TAIL_WIDTH>(buffer).at(TAIL_START + byte - VALUE_DIM);
}

template <class T> struct query_tile {
  uint32_t buffer;
  fm_mma_fragment held[T::NARROW ? T::FRAGMENTS : 1] = {};

  __device__ __forceinline__ void take(const shared_layout<T> &shared, uint32_t from) {
    buffer = from;
    if constexpr (T::NARROW) {
      const int head = fm_unhoisted(warp_first_head<T>() + fm_lane() % 8);
      const int byte = fm_lane() / 16 * 16;
      const uint32_t body = from + fm_swizzle<WIDTH>(head * WIDTH + byte);
      const uint32_t tail = from + fm_swizzle<TAIL_WIDTH>(head * TAIL_WIDTH + byte);
#pragma unroll
      for (int i = 0; i < T::FRAGMENTS; i++) {
        const uint32_t start = i * FRAGMENT_WIDTH < VALUE_DIM ? body : tail;
        held[i] = load_matrices<false>(fm_lane() / 8 % 2 == i / T::CHAINS % 2
                                           ? (start ^ i % 4 * FRAGMENT_WIDTH) + i / 4 * PANEL_BYTES
                                           : fm_shared_address(&shared.zeros));
      }
    }
  }
};

/* The product, while it is in flight. */
template <class T> struct pending_scores {
  static constexpr int AT_ONCE = T::CHAINS > 1 ? 2 : 1;
  float acc[AT_ONCE][2 * SCORES];

  /* The chains take the fragments in turn. */
  __device__ __forceinline__ void issue(const query_tile<T> &q, uint32_t keys, int first, int end) {
    /* False, but ptxas cannot know. It would give each later chain registers of its own. */
    const bool reuses = first > 0 && keys >> 31;
    fm_wgmma_fence();
#pragma unroll
    for (int i = 0; i < T::FRAGMENTS; i++)
      if (const int chain = i % T::CHAINS; chain >= first && chain < end) {
        const uint64_t right = fragment_desc(keys, i);
        const bool adds = i >= T::CHAINS || reuses;
        if constexpr (T::NARROW)
          fm_wgmma_rs_any_width<FM_E4M3>(acc[chain > 0], q.held[i], right, adds);
        else
          fm_wgmma_e4m3(acc[chain > 0], fragment_desc(q.buffer, i), right, adds);
      }
    fm_wgmma_commit();
  }

  __device__ __forceinline__ void start(const query_tile<T> &q, uint32_t keys) {
    issue(q, keys, 0, AT_ONCE);
  }

  __device__ __forceinline__ void finish(const query_tile<T> &q, uint32_t keys,
                                         float (&scores)[T::LANE_HEADS][SCORES]) {
    fm_wgmma_wait(acc[0]);
#pragma unroll
    for (int chain = 1; chain < T::CHAINS; chain++) {
      if (chain >= AT_ONCE) {
        issue(q, keys, chain, chain + 1);
        fm_wgmma_wait(acc[0]);
      }
      fm_fence_operand(acc[AT_ONCE - 1]);
#pragma unroll
      for (int i = 0; i < 2 * SCORES; i++)
        acc[0][i] += acc[AT_ONCE - 1][i];
      fm_fence_operand(acc[0]);
    }
#pragma unroll
    for (int i = 0; i < SCORES; i++) {
      const float *rows = &acc[0][i / 2 * 4 + i % 2];
      if constexpr (T::NARROW) {
        scores[0][i] = rows[0] + rows[2];
      } else {
        scores[0][i] = rows[0];
        scores[1][i] = rows[2];
      }
    }
  }
};

} // namespace

#endif
