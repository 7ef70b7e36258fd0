/* The MMAs for up to 16 heads on bf16 rows, all by mma.sync: a wgmma costs nearly as much for 16
 * heads as for 64. A warp's latency would bound so little work, so eight warps divide the keys of
 * Q K^T, and four more the columns of P V. */
#ifndef FM_ATTENTION_SPARSE_SM90_FEW_HEADS_CUH
#define FM_ATTENTION_SPARSE_SM90_FEW_HEADS_CUH

#include "attention/sparse/sm90/narrow.cuh"

namespace {

/* acc[16 x 8] += a[16 x 16] b[8 x 16]^T in bf16. */
FM_DEVICE void mma_n8(float (&acc)[4], const fm_mma_fragment &a, const uint32_t *b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : FM_ACC_4("+f", 0)
      : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "r"(b[0]), "r"(b[1]));
}

template <int DIM, int HEADS> struct few_qk_group : warps_sharing_rows<2 * WARPS, 1> {
  static constexpr int REGISTERS = 192;
  static constexpr bool USES_WGMMA = false, FEEDS_WGMMA = false;
  static constexpr int KEYS = 8; /* of a warp */

  /* With 8 heads, a fragment's lower rows hold their next 16 dimensions. */
  static constexpr int FOLD = FM_TILE / HEADS;

  fm_mma_fragment q[DIM / FM_TILE / FOLD];

  __device__ __forceinline__ few_qk_group(shared_type &shared, int stage) {
    const int lane = fm_unhoisted(fm_lane());
    const uint32_t first = fm_swizzle<WIDTH>(
        lane % HEADS * WIDTH + lane % FM_TILE / HEADS * FRAGMENT_WIDTH + lane / FM_TILE * 16);
#pragma unroll
    for (int fragment = 0; fragment < DIM / FM_TILE; fragment += FOLD)
      q[fragment / FOLD] = fm_load_matrices<false>(
          &shared.stages[stage][fragment / 4][first ^ fragment % 4 * FRAGMENT_WIDTH]);
  }

  __device__ __forceinline__ void compute_probs(const job &work, shared_type &shared, int stage,
                                                float (&corrections)[2]) {
    const int first_key = fm_warp_index() * KEYS;
    const uint64_t present = ((const uint8_t *)shared.present[stage])[fm_warp_index()];
    const uint32_t first =
        fm_swizzle<WIDTH>((first_key + fm_lane() % 8) * WIDTH + fm_lane() / 8 * 16);
    float acc[4][4] = {}; /* which hide each other's latency */
#pragma unroll
    for (int fragment = 0; fragment < DIM / FM_TILE; fragment += 2) {
      const fm_mma_fragment keys = fm_load_matrices<false>(
          &shared.stages[stage][fragment / 4][first ^ fragment % 4 * FRAGMENT_WIDTH]);
      mma_n8(acc[fragment % 4], q[fragment / FOLD], &keys.pairs[0]);
      mma_n8(acc[fragment % 4 + 1], q[(fragment + 1) / FOLD], &keys.pairs[2]);
    }
    float scores[4] = {};
#pragma unroll
    for (int i = 0; i < HEADS / 4; i++) {
      const int odd = FOLD > 1 ? i + 2 : i;
      scores[i] = (acc[0][i] + acc[1][odd]) + (acc[2][i] + acc[3][odd]);
    }

    float lane_max[2];
    make_logits(scores, work.p.scale, {present, present}, lane_max);
    advance(shared, lane_max, corrections);
    uint8_t *probs = &shared.stages[stage][LAST_PANEL][fm_swizzle<WIDTH>(
        fm_lane() / 4 * WIDTH + 2 * first_key + fm_lane() % 4 * 4)];
#pragma unroll
    for (int r = 0; r < HEADS / 8; r++) {
      const float first_prob = softmax[r].probability(scores[2 * r]);
      *(uint32_t *)&probs[8 * r * WIDTH] =
          fm_pack_bf16(first_prob, softmax[r].probability(scores[2 * r + 1]));
    }
  }
};

/* A warp's quarter of the output's columns, transposed: 16 columns by 8 heads in each fragment. */
template <int HEADS> struct few_accumulators {
  static constexpr int REGISTERS = 96;
  static constexpr int FRAGMENTS = VALUE_DIM / FM_TILE / WARPS, OCTETS = HEADS / 8;
  float out[OCTETS][FRAGMENTS][4] = {};

  __device__ __forceinline__ void scale(const float *factors) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
      const float *pair = &factors[8 * octet + fm_lane() % 4 * 2];
      const float factor[2] = {pair[0], pair[1]};
      if (fm_warp_any(factor[0] != 1.0f || factor[1] != 1.0f))
#pragma unroll
        for (int i = 0; i < 4 * FRAGMENTS; i++)
          out[octet][i / 4][i % 4] *= factor[i % 2];
    }
  }

  __device__ __forceinline__ void add_pv(const uint8_t (*panels)[PANEL_BYTES]) {
    const uint8_t *own = panels[own_warp() * FRAGMENTS / 4];
    /* This lane's row of a fragment whose matrices go along the columns first. */
    const uint32_t first =
        fm_swizzle<WIDTH>((fm_lane() % 8 + fm_lane() / 16 * 8) * WIDTH + (fm_lane() & 8) * 2);
#pragma unroll
    for (int run = 0; run < FM_STEP / FM_TILE; run++) {
      const fm_mma_fragment probs =
          fm_load_matrices<false>(&panels[LAST_PANEL][first ^ run * FRAGMENT_WIDTH]);
#pragma unroll
      for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
        const fm_mma_fragment values =
            fm_load_matrices<true>(own + fragment / 4 * PANEL_BYTES + run * FM_TILE * WIDTH +
                                   (first ^ fragment % 4 * FRAGMENT_WIDTH));
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++)
          mma_n8(out[octet][fragment], values, &probs.pairs[2 * octet]);
      }
    }
  }

  __device__ __forceinline__ void store(fm_destination out_rows) const {
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
      const int head = 8 * octet + fm_lane() / 4;
      char *to = out_rows.first + head * out_rows.pitch + own_warp() * FRAGMENTS * FRAGMENT_WIDTH;
#pragma unroll
      for (int fragment = 0; fragment < FRAGMENTS; fragment++)
        store_transposed(to + fragment * FRAGMENT_WIDTH, out[octet][fragment],
                         head < out_rows.heads);
    }
  }
};

} // namespace

#endif
