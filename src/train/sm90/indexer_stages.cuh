/* What the two passes of the Hopper indexer's backward share. Each consumer warpgroup holds 64 rows
 * x of q or k in registers, and each pipeline stage holds 64 rows y of the other. It computes z = x
 * y^T, and accumulates (factors where z > 0) y. */
#ifndef FM_TRAIN_SM90_INDEXER_STAGES_CUH
#define FM_TRAIN_SM90_INDEXER_STAGES_CUH

#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"
#include "train/gradients.h"

namespace {

constexpr int DIM = 128;
constexpr int ROWS = 64;
constexpr int CONSUMERS = 3; /* warpgroups; a fourth's warps take turns as the producer */
constexpr int PRODUCER_WARPS = FM_WARPGROUP / FM_WARP_SIZE;
constexpr int THREADS = (CONSUMERS + 1) * FM_WARPGROUP;
constexpr int CONSUMER_REGISTERS = 160, PRODUCER_REGISTERS = 32;
constexpr int STAGES = 2 * PRODUCER_WARPS;
constexpr int WIDTH = 128; /* bytes in a row of a swizzled panel */
constexpr int PANEL_BYTES = ROWS * WIDTH;

struct tile {
  uint8_t panels[2][PANEL_BYTES];
};

/* Which of a warpgroup's 64 keys a query has. */
struct key_span {
  int first, end;

  FM_DEVICE key_span of(int start, int end, int first_key) {
    return {max(start - first_key, 0), min(end - first_key, ROWS)};
  }
  __device__ __forceinline__ bool has(int key) const { return first <= key && key < end; }
  __device__ __forceinline__ bool is_empty() const { return first >= end; }
  __device__ __forceinline__ bool is_whole() const { return first == 0 && end == ROWS; }
};

template <class Metadata> struct pipeline_layout {
  tile tiles[STAGES], copies[CONSUMERS];
  Metadata metadata[STAGES]; /* what else comes with a stage */
  fm_mbarrier full[STAGES], empty[STAGES];

  /* The whole CTA calls this. */
  __device__ __forceinline__ void init() {
    if (threadIdx.x == 0)
#pragma unroll
      for (int stage = 0; stage < STAGES; stage++) {
        full[stage].init(FM_WARP_SIZE + 1);
        empty[stage].init(CONSUMERS * FM_WARPGROUP);
      }
    fm_fence_async_proxy();
    __syncthreads();
  }

  /* A warpgroup's own copy of a tile, with clean(row, bytes) for each 16 bytes. Where a range ends
   * within a warpgroup's keys, a factor of 0 would not keep a NaN from crossing that end. */
  template <class Clean>
  __device__ __forceinline__ const tile *cleaned(const tile &from, int index, Clean clean) {
    const fm_warpgroup group = {index};
    group.sync();
#pragma unroll 2
    for (int at = group.thread() * 16; at < (int)sizeof(tile); at += FM_WARPGROUP * 16)
      *(uint4 *)((char *)&copies[index] + at) =
          clean(at / WIDTH % ROWS, *(const uint4 *)((const char *)&from + at));
    fm_fence_async_proxy();
    group.sync();
    return &copies[index];
  }

  /* Called by a producer warp; write(meta) fills in the stage's metadata. A NULL desc loads no
   * tile. */
  template <class Write>
  __device__ __forceinline__ void fill(int step, const CUtensorMap *desc, int row, int query,
                                       Write write) {
    const int stage = step % STAGES;
    empty[stage].wait((step / STAGES + 1) % 2);
    if (fm_lane() == 0) {
      full[stage].arrive_expect_tx(desc ? (int)sizeof(tile) : 0);
      for (int panel = 0; desc && panel < 2; panel++)
        fm_tma_load(fm_shared_address(tiles[stage].panels[panel]), *desc,
                    {panel * WIDTH, row, query, 0}, full[stage]);
    }
    write(metadata[stage]);
    full[stage].arrive();
  }
};

/* The first of the two rows, 8 apart, that this lane holds of an accumulator. */
FM_DEVICE int own_row() { return fm_warp_index() % 4 * FM_TILE + fm_lane() / 4; }

/* The gradients of scores first_key + 2 * lane and the next, or 0 outside the span. */
FM_DEVICE float2 load_grads(const fm_indexer_gradients &p, int t, int first_key, key_span span) {
  const int j = 2 * fm_lane();
  return make_float2(span.has(j) ? fm_grad_score(&p, t, first_key + j) : 0,
                     span.has(j + 1) ? fm_grad_score(&p, t, first_key + j + 1) : 0);
}

struct row_fragments {
  fm_mma_fragment pieces[DIM / FM_TILE];

  /* row_at(i) may be NULL for zeros. */
  template <class RowAt> __device__ __forceinline__ explicit row_fragments(RowAt row_at) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const uint32_t *row = (const uint32_t *)row_at(own_row() + 8 * r);
#pragma unroll
      for (int i = 0; i < DIM / 8; i++)
        pair(r, i) = row ? row[4 * i + fm_lane() % 4] : 0;
    }
  }

  /* The elements that stand where values 4i + 2r and 4i + 2r + 1 of the accumulator do. */
  __device__ __forceinline__ uint32_t &pair(int r, int i) {
    return pieces[i / 2].pairs[i % 2 * 2 + r];
  }
};

/* factors_at(r, i) is the pair of bf16 that goes with values 4i + 2r and 4i + 2r + 1 of z. */
template <class FactorsAt>
FM_DEVICE void add_product(float (&acc)[DIM / 2], const row_fragments &x, const tile &y,
                           FactorsAt factors_at) {
  const fm_smem_desc<WIDTH> rows(fm_shared_address(&y));
  float z[ROWS / 2];
  fm_wgmma_fence();
#pragma unroll
  for (int i = 0; i < DIM / FM_TILE; i++)
    fm_wgmma_rs<FM_BF16>(z, x.pieces[i], rows.at(i / 4 * PANEL_BYTES + i % 4 * 32), i > 0);
  fm_wgmma_commit();
  fm_wgmma_wait(z);

  fm_mma_fragment factors[ROWS / FM_TILE];
#pragma unroll
  for (int i = 0; i < ROWS / 4; i++) {
    /* The upper 16 bits of a float say whether it is positive. */
    const uint32_t halves = __byte_perm(fm_bits_of(z[2 * i]), fm_bits_of(z[2 * i + 1]), 0x7632);
    uint32_t positive;
    asm("set.gt.u32.bf16x2 %0, %1, %2;" : "=r"(positive) : "r"(halves), "r"(0));
    factors[i / 4].pairs[i % 4] = factors_at(i % 2, i / 2) & positive;
  }

  const fm_smem_desc<WIDTH> terms(fm_shared_address(&y), PANEL_BYTES);
  fm_fence_operand(acc);
  fm_wgmma_fence();
#pragma unroll
  for (int i = 0; i < ROWS / FM_TILE; i++)
    fm_wgmma_transposed_right<FM_BF16>(acc, factors[i], terms.at(i * FM_TILE * WIDTH));
  fm_wgmma_commit();
  fm_wgmma_wait(acc);
}

struct job {
  fm_indexer_gradients p;
  CUtensorMap q_desc, k_desc;
  int head_tiles;
  int splits;      /* of the queries, in the pass over keys */
  float *partials; /* [splits, S, DIM] */
};

} // namespace

#endif
