/* The tilings of FP8 sparse attention on Hopper, and what its warpgroups pass to each other. */
#ifndef FM_ATTENTION_SPARSE_SM90_FP8_STAGES_CUH
#define FM_ATTENTION_SPARSE_SM90_FP8_STAGES_CUH

#include "attention/sparse/epilogue.cuh"
#include "sm90/wgmma_widths.cuh"

namespace {

constexpr int THREADS = 4 * FM_WARPGROUP;
constexpr int WARPS = 4; /* of a warpgroup */
constexpr int VALUE_DIM = 512;
/* A buffer has 64 rows of q or of kv: four swizzled panels, and a narrower one if D is 576. */
constexpr int WIDTH = 128, TAIL_WIDTH = 64;
constexpr int PANEL_BYTES = FM_STEP * WIDTH;
constexpr int TAIL_START = FM_STEP * VALUE_DIM;
constexpr int FRAGMENT_WIDTH = 32; /* bytes along k in one wgmma */
constexpr int PROB_SLOTS = 2;

template <int DIM_, int HEADS_, bool ROUNDS_> struct tiling {
  static constexpr int DIM = DIM_, HEADS = HEADS_;
  static constexpr bool ROUNDS = ROUNDS_; /* probabilities to e4m3, and not to f16 */
  /* With few heads, Q stays in registers, and a lane of the softmax has one head and not two. */
  static constexpr bool NARROW = HEADS < 64;
  static constexpr int LANE_HEADS = NARROW ? 1 : 2;
  static constexpr int SOFTMAX_HEADS = 32 * LANE_HEADS;
  static constexpr int FRAGMENTS = DIM / FRAGMENT_WIDTH;
  /* Q K^T is the fp32 sum of this many accumulators, since the tensor cores keep only 14 bits of
   * one. With few heads, each has two parts. */
  static constexpr int CHAINS = ROUNDS ? 1 : NARROW ? 2 : 4;

  static constexpr int BUFFER_BYTES = FM_STEP * DIM;
  static constexpr int PROB_WIDTH = ROUNDS ? FM_STEP : 2 * FM_STEP;
  static constexpr int PROB_BYTES = SOFTMAX_HEADS * PROB_WIDTH;
  static constexpr int BUFFERS =
      (FM_SM90_SHARED_BYTES - 1024 - PROB_SLOTS * PROB_BYTES) / BUFFER_BYTES;
  static constexpr int STAGES = NARROW ? BUFFERS : BUFFERS - 1; /* the other holds the current q */

  static constexpr int PRODUCER_REGISTERS = NARROW ? 56 : 40;
  static constexpr int PV_REGISTERS = NARROW ? ROUNDS ? 152 : 128 : ROUNDS ? 200 : 184;
  static constexpr int QK_REGISTERS = 512 - PRODUCER_REGISTERS - 2 * PV_REGISTERS;
};

/* The steps of one query that fall to the CTA. */
struct alignas(16) piece_note {
  int steps; /* 0 after the CTA's last */
  int query, partial;
};

/* A number for each head, in the order in which a lane of O^T has them. */
struct alignas(16) head_factors {
  float values[64];

  FM_DEVICE uint32_t place_of(uint32_t head) {
    return head / FM_TILE * FM_TILE + head / 2 % 4 * 4 + head / 8 % 2 * 2 + head % 2;
  }
};

template <class T> struct shared_layout {
  uint8_t buffers[T::BUFFERS][T::BUFFER_BYTES];
  uint8_t probs[PROB_SLOTS][T::PROB_BYTES];
  /* With P, what rescales the accumulators. A piece's last slot has only the output's factors. */
  head_factors factors[PROB_SLOTS];
  alignas(4) bool rescales[PROB_SLOTS][WARPS]; /* whether any of a warp's factors is not 1 */
  /* A stage has either the q that starts a piece, or a step's rows with a bit for each. */
  piece_note pieces[T::STAGES];
  alignas(8) uint16_t present[T::STAGES][WARPS];
  uint4 zeros;
  fm_mbarrier full[T::STAGES], empty[T::STAGES];
  fm_mbarrier probs_full[PROB_SLOTS], probs_empty[PROB_SLOTS];
  fm_cta_range range;
  int warp_steps[THREADS / FM_WARP_SIZE];
};

/* A role's place in the pipeline. Unless NARROW, a stage that brings a q keeps it there, and takes
 * the buffer of the q before in exchange. */
template <class T> struct stage_cursor : fm_pipeline_state<T::STAGES> {
  /* Four bits for each stage's buffer, from this stage's on, and then for that of q. */
  uint32_t order = 0x76543210 & ((1u << 4 * T::BUFFERS) - 1);

  __device__ __forceinline__ uint32_t buffer(const shared_layout<T> &shared) const {
    return fm_shared_address(shared.buffers) +
           (T::NARROW ? this->stage : order & 15) * T::BUFFER_BYTES;
  }

  __device__ __forceinline__ void advance(bool had_q) {
    constexpr int LAST = 4 * (T::STAGES - 1);
    const uint32_t own = order & 15;
    const uint32_t of_q = order >> (LAST + 4);
    order = (order >> 4 & ((1u << LAST) - 1)) | (had_q ? own << 4 | of_q : of_q << 4 | own) << LAST;
    fm_pipeline_state<T::STAGES>::advance();
  }
};

/* The kernel's argument. */
struct job {
  fm_sparse_problem p;
  fm_split_kv split;
};

FM_DEVICE int own_warp() { return fm_warp_index() % WARPS; }

template <bool TRANSPOSE> FM_DEVICE fm_mma_fragment load_matrices(uint32_t lane_address) {
  return fm_load_matrices<TRANSPOSE>(__cvta_shared_to_generic(lane_address));
}

/* Keeps what computes a wgmma's register operand ahead of the fence. */
FM_DEVICE void fence_fragment(fm_mma_fragment &fragment) {
#pragma unroll
  for (uint32_t &word : fragment.pairs)
    asm volatile("" : "+r"(word)::"memory");
}

} // namespace

#endif
