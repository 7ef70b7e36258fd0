/* Writing runs of slots, for *_cpu.c files. */
#ifndef FM_ATTENTION_STEP_FILL_CPU_H
#define FM_ATTENTION_STEP_FILL_CPU_H

#include "cpu/vec.h"

/* `count` slots from `first` on, or as many times -1. */
static inline void fm_fill_slots(int32_t *to, int32_t first, int32_t count) {
  const int32_t step = first >= 0;
  int32_t i = 0;
  for (; i + FM_LANES <= count; i += FM_LANES)
    fm_ivec_store(to + i, first + (fm_ivec_iota() + i) * step);
  for (; i < count; i++)
    to[i] = first + i * step;
}

#endif
