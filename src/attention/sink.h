/* Attention sinks: a logit for each head that takes probability and has no value. */
#ifndef FM_ATTENTION_SINK_H
#define FM_ATTENTION_SINK_H

#include "core/view.h"

/* The share of head h's output that the sink leaves; 0 for an empty list. */
FM_INLINE float fm_sink_gate(const fm_view *sink, int64_t h, float lse) {
  if (lse == -INFINITY)
    return 0;
  return sink->data ? 1.0f / (1.0f + expf(fm_float_or(sink, h, 0, 0) - lse)) : 1.0f;
}

#endif
