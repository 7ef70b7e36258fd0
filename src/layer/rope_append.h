/* What the kernels of RoPE with a cache insert share. The queries are fm_rope's own problem. */
#ifndef FM_LAYER_ROPE_APPEND_H
#define FM_LAYER_ROPE_APPEND_H

#include "kv_cache/cache.h"
#include "layer/rope.h"

FM_BEGIN_C

typedef struct fm_rope_append_problem {
  fm_rope_problem q;
  fm_view kv, kv_weight, slots, scale;
  fm_kv_cache cache;
} fm_rope_append_problem;

extern const fm_kernel fm_rope_and_append_reference, fm_rope_and_append_gpu;
FM_DECLARE_CPU_KERNELS(fm_rope_and_append);

FM_END_C

#endif
