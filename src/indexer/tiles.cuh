/* Scoring on any GPU. Keys are the M side of the MMA and heads the N side: each of a CTA's four
 * warps multiplies its 32 keys by 64 heads of one query at a time. */
#ifndef FM_INDEXER_TILES_CUH
#define FM_INDEXER_TILES_CUH

#include "gpu/convert.cuh"
#include "gpu/stage.cuh"
#include "gpu/tile_e4m3.cuh"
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

/* Where the GPU multiplies e4m3, it is staged as codes in the first half of a row, and otherwise as
 * f16. */
template <fm_dtype STORED> constexpr bool AS_CODES = STORED == FM_E4M3 && FM_HAS_E4M3_MMA;
template <fm_dtype STORED> constexpr int TERMS_PER_ELEMENT = AS_CODES<STORED> ? 2 : 1;

template <fm_dtype STORED>
FM_DEVICE void add_dots(fm_mma_accumulator &acc, const fm_mma_fragment &keys,
                        const fm_mma_fragment &q) {
  static_assert(STORED == FM_E4M3 || STORED == FM_BF16);
  if constexpr (AS_CODES<STORED>)
    fm_native_mma_e4m3(acc, keys, q);
  else
    fm_mma<FM_OPERAND_TYPE<STORED>>(acc, keys, q);
}

/* The value of anything that is in proportion to those dots. */
template <fm_dtype STORED> FM_DEVICE float true_sum(float sum) {
  return AS_CODES<STORED> ? fm_e4m3_sum(sum) : sum;
}

/* From term `column` of a row on. */
FM_DEVICE void stage_eight_codes(uint16_t *row, int column, fm_packet<2, uint8_t> codes) {
  if constexpr (AS_CODES<FM_E4M3>)
    fm_store_mma_codes(&row[column / 2], codes);
  else
    fm_widen_e4m3<FM_F16>(codes.word[0], codes.word[1]).store<true>(&row[column], 8);
}

/* As fm_stage_rows. */
template <fm_dtype STORED, int ROWS, class RowAt>
FM_DEVICE void stage_rows(uint16_t *to, int width, RowAt row_at) {
  if constexpr (AS_CODES<STORED>) {
    constexpr int ACROSS = DIMS / 16, APART = THREADS / ACROSS, IN_FLIGHT = 2;
    const int column = (int)threadIdx.x % ACROSS * 16;
#pragma unroll 1
    for (int first = (int)threadIdx.x / ACROSS; first < ROWS; first += IN_FLIGHT * APART) {
      fm_packet<4, uint8_t> codes[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) {
        const uint8_t *row = (const uint8_t *)row_at(first + i * APART);
        codes[i] = codes->load(row + column, row ? width - column : 0);
      }
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++)
        fm_store_mma_codes(&to[(first + i * APART) * PITCH + column / 2], codes[i]);
    }
  } else {
    fm_stage_rows<STORED, THREADS, ROWS, DIMS>(to, width, row_at);
  }
}

template <fm_dtype STORED>
FM_DEVICE void stage_q_rows(const fm_indexer_problem &p, operands &shared, int query, int head,
                            int dim) {
  stage_rows<STORED, HEADS>(shared.q, p.dim - dim, [&](int row) -> const void * {
    return head + row < p.heads
               ? (const char *)fm_at(&p.q, query, head + row) + dim * p.q.element_size
               : nullptr;
  });
}

template <fm_dtype STORED>
FM_DEVICE void multiply(const operands &shared, int heads, int dims,
                        fm_mma_accumulator (&acc)[HEAD_TILES][KEY_TILES]) {
  const uint16_t *own_keys = &shared.k[fm_warp_index() * KEY_TILES * FM_TILE * PITCH];
  for (int dim = 0; dim * TERMS_PER_ELEMENT<STORED> < min(dims, DIMS); dim += FM_TILE) {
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
        add_dots<STORED>(acc[h][i], keys[i], q);
    }
  }
}

/* Leaves one query's sums over heads in shared.sums. stage_keys(dim) and stage_q(head, dim) load
 * the operands from that offset on. If D <= DIMS, the caller has staged the keys.
 * `has_q` says that the last call was for the same query. */
template <fm_dtype STORED, class StageKeys, class StageQ>
FM_DEVICE void sum_heads(const fm_indexer_problem &p, operands &shared, int query,
                         StageKeys stage_keys, StageQ stage_q, bool has_q = false) {
  has_q = has_q && p.heads <= HEADS && p.dim <= DIMS;
  fm_mma_accumulator sums[KEY_TILES] = {};
  for (int head = 0; head < p.heads; head += HEADS) {
    fm_mma_accumulator acc[HEAD_TILES][KEY_TILES] = {};
    for (int dim = 0; dim < p.dim; dim += DIMS) {
      if (!has_q) {
        __syncthreads();
        const int own_head = head + (int)threadIdx.x;
        if (threadIdx.x < HEADS)
          shared.weights[threadIdx.x] =
              own_head < p.heads ? fm_indexer_weight(&p, query, own_head) : 0;
        if (p.dim > DIMS)
          stage_keys(dim);
        stage_q(head, dim);
      }
      __syncthreads();
      multiply<STORED>(shared, p.heads - head, p.dim - dim, acc);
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
  for (int i = 0; i < KEY_TILES; i++) {
#pragma unroll
    for (float &sum : sums[i].value)
      sum = true_sum<STORED>(sum);
    fm_tile_store_row_sums(sums[i], &shared.sums[(fm_warp_index() * KEY_TILES + i) * FM_TILE]);
  }
  __syncthreads();
}

} // namespace fm_indexer_tiles

#endif
