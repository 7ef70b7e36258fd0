/* Scoring keys that each warp has streamed for itself. They go to registers as the A operand of
 * wgmma, widened to bf16 if they are FP4; a query's heads are the B operand, in shared memory. */
#ifndef FM_INDEXER_SM90_WARP_KEYS_CUH
#define FM_INDEXER_SM90_WARP_KEYS_CUH

#include "indexer/paged.h"
#include "indexer/sm90/heads.cuh"
#include "sm90/cp_async.cuh"
#include "sm90/wgmma.cuh"

namespace fm_warp_keys {

constexpr int WARPGROUPS = 2;
constexpr int THREADS = WARPGROUPS * FM_WARPGROUP;
constexpr int DIM = 128;
constexpr int MAX_HEADS = 128;
constexpr int TILE_KEYS = 64;
constexpr int WARP_KEYS = 16;
constexpr int WIDTH = 128; /* bytes in a row of a swizzled panel */

/* A head tile is the HEADS heads of one query that one wgmma takes. */
template <fm_key_format FORMAT_, int HEADS_> struct operands {
  static constexpr fm_key_format FORMAT = FORMAT_;
  static constexpr int HEADS = HEADS_;
  static constexpr fm_dtype TYPE = FORMAT == FM_KEYS_FP8 ? FM_E4M3 : FM_BF16;
  static constexpr int OPERAND_BYTES = TYPE == FM_E4M3 ? DIM : 2 * DIM;
  static constexpr int KEY_BYTES = FORMAT == FM_KEYS_FP4 ? DIM / 2 : OPERAND_BYTES;
  static constexpr int PITCH =
      FORMAT == FM_KEYS_FP4 ? KEY_BYTES : KEY_BYTES + 16;      /* avoids bank conflicts */
  static constexpr int STAGES = FORMAT == FM_KEYS_FP4 ? 4 : 2; /* more only lengthen the queues */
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
FM_DEVICE void load_queries(const fm_paged_indexer_problem &p, typename T::shared_layout &shared,
                            int first, int count, int tile_bits) {
  constexpr int PIECES = T::FORMAT == FM_KEYS_FP4 ? 4 : 1; /* of 16 bytes, for a thread */
  constexpr int LANES = T::OPERAND_BYTES / 16 / PIECES;
  const int rows = (count << tile_bits) * T::HEADS;
  const int thread = (int)threadIdx.x;
  const auto query_of = [&](int row) { return first + (row / T::HEADS >> tile_bits); };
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
  const int column = thread % T::HEADS;
  if (thread < rows)
    shared
        .weights[thread / T::HEADS][column / 16][column % 8 / 2][column % 16 / 8 * 2 + column % 2] =
        head_of(thread) < p.indexer.heads
            ? fm_indexer_weight(&p.indexer, query_of(thread), head_of(thread))
            : 0;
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
template <class Stage>
FM_DEVICE void widen_fp4(const Stage &stage, fm_mma_fragment (&keys)[DIM / 16]) {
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

template <class T, class Stage>
FM_DEVICE void take_keys(const Stage &stage, fm_mma_fragment (&keys)[T::OPERAND_BYTES / 32]) {
  if constexpr (T::FORMAT == FM_KEYS_FP4)
    widen_fp4(stage, keys);
  else
#pragma unroll
    for (int byte = 0; byte < T::KEY_BYTES; byte += 32)
      keys[byte / 32] = fm_tile_load_left((const uint16_t *)&stage.keys[0][byte], T::PITCH / 2);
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

/* The same over the 2^tile_bits tiles of a query. */
template <class T>
FM_DEVICE float sum_heads(const typename T::shared_layout &shared, int query, int tile_bits,
                          const fm_mma_fragment (&keys)[T::OPERAND_BYTES / 32]) {
  float sum = sum_head_tile<T>(shared, query << tile_bits, keys);
  if (2 * T::HEADS == MAX_HEADS && tile_bits)
    sum += sum_head_tile<T>(shared, 2 * query + 1, keys);
  return sum;
}

} // namespace fm_warp_keys

#endif
