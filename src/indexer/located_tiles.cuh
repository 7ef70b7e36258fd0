/* Staging the operands of tiles.cuh from keys that lie anywhere, in any format. FP4 is widened to
 * bf16, which is exact. */
#ifndef FM_INDEXER_LOCATED_TILES_CUH
#define FM_INDEXER_LOCATED_TILES_CUH

#include "indexer/paged.h"
#include "indexer/tiles.cuh"

namespace fm_indexer_tiles {

struct located_operands : operands {
  const uint8_t *keys[KEYS]; /* NULL if masked */
  const uint8_t *scales[KEYS];
};

template <fm_key_format FORMAT>
constexpr fm_dtype STORED = FORMAT == FM_KEYS_FP8 ? FM_E4M3 : FM_BF16;

template <fm_key_format FORMAT>
FM_DEVICE void stage_keys(const fm_indexer_problem &p, located_operands &shared, int dim) {
  if constexpr (FORMAT == FM_KEYS_FP4)
    fm_stage_elements<THREADS, KEYS, DIMS>(shared.k, [&](int row, int column) {
      return shared.keys[row] && dim + column < p.dim
                 ? fm_load_fp4(shared.keys[row], shared.scales[row], dim + column)
                 : 0;
    });
  else
    stage_rows<STORED<FORMAT>, KEYS>(shared.k, p.dim - dim, [&](int row) {
      return shared.keys[row] ? shared.keys[row] + dim * p.q.element_size : nullptr;
    });
}

template <fm_key_format FORMAT>
FM_DEVICE void stage_q(const fm_paged_indexer_problem &p, located_operands &shared, int query,
                       int head, int dim) {
  if (FORMAT == FM_KEYS_FP4 && p.indexer.q.dtype != FM_BF16)
    fm_stage_elements<THREADS, HEADS, DIMS>(shared.q, [&](int row, int column) {
      return head + row < p.indexer.heads && dim + column < p.indexer.dim
                 ? fm_paged_q(&p, query, head + row, dim + column)
                 : 0;
    });
  else
    stage_q_rows<STORED<FORMAT>>(p.indexer, shared, query, head, dim);
}

} // namespace fm_indexer_tiles

#endif
