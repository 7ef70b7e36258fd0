/* Widening stretches of a group's elements to buffers of floats, which have room for a vector more.
 */
#ifndef FM_TENSOR_RUNS_CPU_H
#define FM_TENSOR_RUNS_CPU_H

#include "cpu/convert.h"
#include "tensor/product.h"

/* Elements `first` to `first + count - 1` of a group, in a tensor where the other groups lead to
 * `base`. */
typedef struct fm_stretch_of_group {
  const fm_modes *modes;
  int group;
  int64_t first, count;
} fm_stretch_of_group;

/* How many from element `done` of the stretch on are in one run of the fastest mode. */
static inline int64_t fm_run_length(const fm_stretch_of_group *s, int64_t done) {
  const int64_t line = fm_inner_size(s->modes, s->group);
  const int64_t at = s->first + done;
  return fm_min(s->count - done, line - (at < line ? at : at - fm_quotient(at, line) * line));
}

static inline void fm_widen_stretch(float *to, const fm_stretch_of_group *s, const fm_strided *x,
                                    int64_t base) {
  for (int64_t done = 0, length = 0; done < s->count; done += length) {
    length = fm_run_length(s, done);
    fm_widen_run(to + done, x->dtype, x->data,
                 base + fm_offset_in(s->modes, s->group, x, s->first + done),
                 fm_inner_stride(s->modes, s->group, x), length);
  }
}

#endif
