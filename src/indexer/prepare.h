/* What the kernels that prepare q and k share. They agree bit for bit by keeping to this order:
 *
 *   sums      a balanced tree over neighbours: 1 apart, then 2, then 4
 *   norm      x -= sum(x) * (1 / D) for LayerNorm; r = 1 / sqrtf(sum(x * x) * (1 / D) + epsilon);
 *             x = fmaf(x * r, weight, bias), with 1 and 0 for absent ones
 *   RoPE      fmaf(a, cos, -(b * sin)) and fmaf(b, cos, a * sin)
 *   Hadamard  (low + high, low - high), 1 apart, then 2, then 4; then times hadamard_scale
 *
 * A token whose position is outside cos and sin becomes fm_prepare_filler from RoPE on. A NaN
 * stored as bf16 is 0x7fff. */
#ifndef FM_INDEXER_PREPARE_H
#define FM_INDEXER_PREPARE_H

#include "core/dispatch.h"
#include "core/rope.h"
#include "indexer/cache.h"

#include <fulmen/prepare.h>

FM_BEGIN_C

#define FM_PREPARE_MAX_DIM 256

/* k is viewed as having one head. With `slots`, the output is `cache`, not `out` and `scales`. */
typedef struct fm_prepare_problem {
  fm_view x, norm_weight, norm_bias, cos, sin, positions, slots;
  fm_view out, scales; /* FP4's scales are stride[2] apart */
  fm_key_cache cache;
  fm_key_format format;
  int32_t tokens, heads, dim;
  int32_t table_rows;           /* P */
  int32_t rope_start, rope_dim; /* rope_dim is R, or 0 without RoPE */
  fm_norm norm;
  float epsilon;
  float hadamard_scale; /* D^-1/2, or 0 without the transform */
  bool interleaved, power_of_two;
} fm_prepare_problem;

FM_INLINE bool fm_prepare_lacks(const fm_prepare_problem *p, int32_t position) {
  return p->rope_dim && (uint32_t)position >= (uint32_t)p->table_rows;
}

FM_INLINE float fm_prepare_filler(int32_t position) { return fm_rope_filler(position); }

/* Element d of norm_weight or norm_bias. */
FM_INLINE float fm_prepare_element_or(const fm_view *view, int32_t d, float absent) {
  return view->data ? fm_load_float(view->data, view->dtype, d * view->stride[0]) : absent;
}

/* Where a vector goes. `elements` is NULL if it is skipped. */
typedef struct fm_prepare_target {
  uint8_t *elements, *scales;
  int64_t scale_stride; /* in bytes, between FP4's */
} fm_prepare_target;

FM_INLINE fm_prepare_target fm_prepare_slot_target(const fm_prepare_problem *p, int32_t slot) {
  fm_prepare_target target = {NULL, NULL, 1};
  const uint32_t size = (uint32_t)p->cache.page_size;
  if ((uint32_t)slot < (uint32_t)p->cache.pages * size) {
    const int32_t page = (int32_t)((uint32_t)slot / size);
    const int32_t page_offset = (int32_t)((uint32_t)slot % size);
    target.elements = fm_cached_key(&p->cache, page, page_offset);
    target.scales = fm_cached_scale(&p->cache, page, page_offset);
  }
  return target;
}

FM_INLINE fm_prepare_target fm_prepare_dense_target(const fm_prepare_problem *p, int32_t t,
                                                    int32_t h) {
  const fm_prepare_target target = {(uint8_t *)fm_at(&p->out, t, h),
                                    p->scales.data ? (uint8_t *)fm_at(&p->scales, t, h) : NULL,
                                    p->scales.stride[2]};
  return target;
}

FM_INLINE fm_prepare_target fm_prepare_target_of(const fm_prepare_problem *p, int32_t t,
                                                 int32_t h) {
  return p->slots.data ? fm_prepare_slot_target(p, fm_index_at(&p->slots, t, 0))
                       : fm_prepare_dense_target(p, t, h);
}

/* Both operations run these, under the name "indexer_prepare". */
extern const fm_kernel fm_indexer_prepare_reference, fm_indexer_prepare_gpu;
FM_DECLARE_CPU_KERNELS(fm_indexer_prepare);

FM_END_C

#endif
