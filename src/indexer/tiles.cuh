/* Scoring on any GPU. Keys are the M side of the MMA and heads the N side: each of a CTA's four
 * warps multiplies its 32 keys by 64 heads of one query at a time. */
#ifndef FM_INDEXER_TILES_CUH
#define FM_INDEXER_TILES_CUH

#include "gpu/stage.cuh"
#include "indexer/indexer.h"

namespace fm_indexer_tiles {

constexpr int WARPS = 4;
constexpr int THREADS = WARPS * FM_WARP_SIZE;
constexpr int CTAS_PER_SM = 3;
constexpr int QUERIES = 8;
constexpr int KEYS = 128;
constexpr int HEADS = 64;
constexpr int DIMS = 128;
constexpr int PITCH = DIMS + FM_TILE_PADDING;
constexpr int KEY_TILES = KEYS / WARPS / FM_TILE;
constexpr int HEAD_TILES = HEADS / FM_TILE;

struct operands {
  uint16_t k[KEYS * PITCH];
  uint16_t q[HEADS * PITCH];
  float weights[HEADS];
  float sums[KEYS];
};

template <fm_dtype STORED>
FM_DEVICE void stage_q_rows(const fm_indexer_problem &p, operands &shared, int query, int head,
                            int dim) {
  fm_stage_rows<STORED, THREADS, HEADS, DIMS>(shared.q, p.dim - dim, [&](int row) -> const void * {
    return head + row < p.heads
               ? (const char *)fm_at(&p.q, query, head + row) + dim * p.q.element_size
               : nullptr;
  });
}

template <fm_dtype TYPE>
FM_DEVICE void multiply(const operands &shared, int heads, int dims,
                        fm_mma_accumulator (&acc)[HEAD_TILES][KEY_TILES]) {
  const uint16_t *own_keys = &shared.k[fm_warp_index() * KEY_TILES * FM_TILE * PITCH];
  for (int dim = 0; dim < min(dims, DIMS); dim += FM_TILE) {
    fm_mma_fragment keys[KEY_TILES];
#pragma unroll
    for (int i = 0; i < KEY_TILES; i++)
      keys[i] = fm_tile_load_left(&own_keys[i * FM_TILE * PITCH + dim], PITCH);
#pragma unroll
    for (int h = 0; h < HEAD_TILES; h++) {
      if (h * FM_TILE >= heads)
        continue;
      const fm_mma_fragment q = fm_tile_load_right(&shared.q[h * FM_TILE * PITCH + dim], PITCH);
#pragma unroll
      for (int i = 0; i < KEY_TILES; i++)
        fm_mma<TYPE>(acc[h][i], keys[i], q);
    }
  }
}

/* Leaves one query's sums over heads in shared.sums. stage_keys(dim) and stage_q(head, dim) load
 * the operands from that offset on, as TYPE. If D <= DIMS, the caller has staged the keys. */
template <fm_dtype TYPE, class StageKeys, class StageQ>
FM_DEVICE void sum_heads(const fm_indexer_problem &p, operands &shared, int query,
                         StageKeys stage_keys, StageQ stage_q) {
  fm_mma_accumulator sums[KEY_TILES] = {};
  for (int head = 0; head < p.heads; head += HEADS) {
    fm_mma_accumulator acc[HEAD_TILES][KEY_TILES] = {};
    for (int dim = 0; dim < p.dim; dim += DIMS) {
      __syncthreads();
      const int own_head = head + (int)threadIdx.x;
      if (threadIdx.x < HEADS)
        shared.weights[threadIdx.x] =
            own_head < p.heads ? fm_indexer_weight(&p, query, own_head) : 0;
      if (p.dim > DIMS)
        stage_keys(dim);
      stage_q(head, dim);
      __syncthreads();
      multiply<TYPE>(shared, p.heads - head, p.dim - dim, acc);
    }
#pragma unroll
    for (int h = 0; h < HEAD_TILES; h++)
#pragma unroll
      for (int v = 0; v < FM_TILE_VALUES; v++) {
        const float weight = shared.weights[h * FM_TILE + fm_tile_column(v)];
#pragma unroll
        for (int i = 0; i < KEY_TILES; i++)
          sums[i].value[v] = fmaf(weight, fm_relu(acc[h][i].value[v]), sums[i].value[v]);
      }
  }
#pragma unroll
  for (int i = 0; i < KEY_TILES; i++)
    fm_tile_store_row_sums(sums[i], &shared.sums[(fm_warp_index() * KEY_TILES + i) * FM_TILE]);
  __syncthreads();
}

} // namespace fm_indexer_tiles

#endif
