/* The pipeline of stages in the Hopper attention kernels, and who may touch a stage when. */
#ifndef FM_ATTENTION_SPARSE_SM90_STAGES_CUH
#define FM_ATTENTION_SPARSE_SM90_STAGES_CUH

#include "attention/sparse/epilogue.cuh"
#include "attention/sparse/union.cuh"
#include "sm90/wgmma.cuh"

namespace {

constexpr int THREADS = 3 * FM_WARPGROUP;
constexpr int WARPS = 4; /* of a warpgroup */
constexpr int STAGES = 3;
constexpr int VALUE_DIM = 512;
constexpr int WIDTH = 128; /* bytes in a row of a swizzled panel */
constexpr int PANEL_BYTES = FM_STEP * WIDTH;
constexpr int HALF_PANELS = VALUE_DIM / WIDTH;
/* After the value's panels: a row's last 64 dimensions, if it has them, and then P. */
constexpr int LAST_PANEL = 2 * HALF_PANELS;
constexpr int FRAGMENT_WIDTH = 32; /* bytes in the 16 dimensions of one MMA */

/* Named barriers. 2 and 3 are the P V warpgroups' own. */
constexpr int QK_WARPS = 1;
constexpr int QK_ISSUED = 4;       /* one for each half */
constexpr int LAST_PANEL_FREE = 6; /* one for each stage */

/* `Scratch` belongs to the Q K^T warpgroup. */
template <class Scratch> struct shared_layout {
  uint8_t stages[STAGES][LAST_PANEL + 1][PANEL_BYTES];
  Scratch scratch;
  float corrections[64];
  float final_factors[64];
  alignas(8) uint16_t present[STAGES][WARPS]; /* a bit for each row of the stage */
  fm_mbarrier full[STAGES];
  fm_mbarrier empty[STAGES];             /* unless the producers are the last to read a stage */
  fm_mbarrier probs_ready, factors_free; /* a phase for each step */
  fm_mbarrier final_factors_ready;       /* and for each piece */
  fm_cta_range range;
  int warp_steps[4 * WARPS];
};

/* The kernel's argument. */
struct job {
  fm_sparse_problem p;
  fm_split_kv split;
  bool rereads_rows;
  float most_headroom;    /* of the tile of 64 heads: see LEAST_HEADROOM */
  fm_union_masks masks;   /* if p's queries are groups */
  const int32_t *is_done; /* optional: nonzero if an earlier kernel has done the call */
};

/* A piece, in uniform registers. */
FM_DEVICE fm_piece piece_of(const job &work, const fm_cta_range &range, int query) {
  fm_piece piece(work.p, work.split, range, query);
#pragma unroll
  for (int &length : piece.lengths)
    length = fm_uniform(length);
  piece.step = fm_uniform(piece.step);
  piece.end_step = fm_uniform(piece.end_step);
  piece.partial = fm_uniform(piece.partial);
  return piece;
}

FM_DEVICE int query_after(const job &work, int query) {
  return fm_uniform(fm_next_query(work.split, query));
}

FM_DEVICE int own_warp() { return fm_warp_index() % WARPS; }
FM_DEVICE int warp_first_row() { return own_warp() * FM_TILE; }
/* The first of the two rows, 8 apart, that this lane holds in a wgmma accumulator. */
FM_DEVICE int acc_row() { return warp_first_row() + fm_lane() / 4; }

/* This lane's ldmatrix or stmatrix address for a 16 x 16 fragment of a row of panels. */
template <int ROW_BYTES> FM_DEVICE uint32_t first_fragment_offset(int first_row) {
  return fm_swizzle<ROW_BYTES>((first_row + fm_lane() % 16) * ROW_BYTES + fm_lane() / 16 * 16);
}
FM_DEVICE uint32_t fragment_offset(int first_row, int fragment) {
  return (first_fragment_offset<WIDTH>(first_row) ^ fragment % 4 * FRAGMENT_WIDTH) +
         fragment / 4 * PANEL_BYTES;
}

/* Global memory is moved four rows of a panel at a time, by 16 bytes a lane. */
FM_DEVICE int line_row(int i) { return 4 * i + fm_lane() / 8; }
FM_DEVICE uint32_t line_offset(int i, uint32_t panel = 0) {
  const uint32_t line = panel + (warp_first_row() + line_row(i % 2)) * WIDTH;
  return fm_swizzle<WIDTH>(line + fm_lane() % 8 * 16) + i / 2 * 8 * WIDTH;
}

/* A stage's keys as wgmma's right operand, for 16 of their dimensions. */
FM_DEVICE uint64_t key_fragment(const uint8_t (*panels)[PANEL_BYTES], int fragment) {
  return fm_smem_desc<WIDTH>(fm_shared_address(panels))
      .at(fragment / 4 * PANEL_BYTES + fragment % 4 * FRAGMENT_WIDTH);
}

/* Turns a warp's scores into logits, -inf where their row's `present` lacks the key's bit, and
 * finds the largest that this lane has of each of its two rows. */
template <int VALUES>
FM_DEVICE void make_logits(float (&scores)[VALUES], float scale, const uint64_t (&present)[2],
                           float (&lane_max)[2]) {
#pragma unroll
  for (float &score : scores)
    score = fm_rounded_product(score, scale * FM_LOG2_E);
  if (~(present[0] & present[1]) << (64 - 2 * VALUES)) {
    const int first = fm_unhoisted(fm_lane()) % 4 * 2;
    const uint64_t own[2] = {present[0] >> first, present[1] >> first};
#pragma unroll
    for (int i = 0; i < VALUES; i++)
      if (!(own[i / 2 % 2] >> (i / 4 * 8 + i % 2) & 1))
        scores[i] = -INFINITY;
  }
  float maxima[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
  for (int i = 4; i < VALUES; i++)
    maxima[i % 4] = fmaxf(maxima[i % 4], scores[i]);
#pragma unroll
  for (int r = 0; r < 2; r++)
    lane_max[r] = fmaxf(maxima[2 * r], maxima[2 * r + 1]);
}

/* Conditional rescaling: a row's shift stays until a logit passes it by more than this, so that no
 * probability is large enough for its rounding to dominate. */
constexpr float LEAST_HEADROOM = 1;

/* `maximum` if it calls for a new shift, or else -inf. */
FM_DEVICE float new_shift(fm_online_softmax<> &softmax, float maximum,
                          float headroom = LEAST_HEADROOM) {
  softmax.true_max = fmaxf(softmax.true_max, maximum);
  return maximum > softmax.row_max + headroom ? maximum : -INFINITY;
}

/* Turns a lane's logits of one row and a run of 16 keys into probabilities, and returns their
 * sum. */
FM_DEVICE float exponentiate(float &a, float &b, float &c, float &d, float shift) {
  a = fm_exp2(a - shift);
  b = fm_exp2(b - shift);
  c = fm_exp2(c - shift);
  d = fm_exp2(d - shift);
  return (a + b) + (c + d);
}

/* Turns a warp's logits into probabilities in place. values_pass.cuh adds them in this order
 * too. */
template <int VALUES>
FM_DEVICE void make_probs(float (&logits)[VALUES], fm_online_softmax<> (&softmax)[2]) {
  float sums[2] = {};
#pragma unroll
  for (int i = 0; i < VALUES; i += FM_TILE_VALUES)
#pragma unroll
    for (int r = 0; r < 2; r++) {
      float *run = &logits[i + 2 * r];
      const float sum = exponentiate(run[0], run[1], run[4], run[5], softmax[r].shift());
      sums[r] = i ? sums[r] + sum : sum;
    }
#pragma unroll
  for (int r = 0; r < 2; r++)
    softmax[r].lane_sum += sums[r];
}

/* Stores a value for each of this lane's two rows, of a warp's 16 from `to` on. */
FM_DEVICE void store_for_rows(float *to, const float (&values)[2]) {
  if (fm_lane() % 4 < 2)
    to[fm_lane() / 4 + fm_lane() % 2 * 8] = fm_lane() % 2 ? values[1] : values[0];
}

} // namespace

#endif
