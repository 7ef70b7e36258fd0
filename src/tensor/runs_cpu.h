/* Moving stretches of a group's elements to and from buffers of floats, which have room for a
 * vector more. */
#ifndef FM_TENSOR_RUNS_CPU_H
#define FM_TENSOR_RUNS_CPU_H

#include "cpu/run.h"
#include "tensor/product.h"

FM_FORCE_INLINE void fm_widen_run_of(fm_dtype dtype, float *to, const void *from, int64_t step,
                                     int64_t count) {
  int64_t i = 0;
  for (; step == 1 && i + FM_LANES <= count; i += FM_LANES)
    fm_vec_store(to + i, fm_vec_load_as(dtype, from, i, FM_LANES));
  for (; i < count; i++)
    to[i] = fm_load_float(from, dtype, i * step);
}

/* `count` elements of x, `step` apart. */
static inline void fm_widen_run(float *to, const fm_strided *x, int64_t offset, int64_t step,
                                int64_t count) {
  if (step == 0) {
    const fm_vec same = fm_vec_splat(fm_load_element(x->data, x->dtype, offset));
    for (int64_t i = 0; i < count; i += FM_LANES)
      fm_vec_store(to + i, same);
  } else if (x->dtype == FM_F32) {
    fm_widen_run_of(FM_F32, to, (const float *)x->data + offset, step, count);
  } else if (x->dtype == FM_BF16) {
    fm_widen_run_of(FM_BF16, to, (const uint16_t *)x->data + offset, step, count);
  } else if (x->dtype == FM_F16) {
    fm_widen_run_of(FM_F16, to, (const uint16_t *)x->data + offset, step, count);
  } else if (x->dtype == FM_E4M3) {
    fm_widen_run_of(FM_E4M3, to, (const uint8_t *)x->data + offset, step, count);
  } else if (x->dtype == FM_I8 && step == 1) {
    for (int64_t i = 0; i < count; i++)
      to[i] = ((const int8_t *)x->data)[offset + i];
  } else {
    for (int64_t i = 0; i < count; i++)
      to[i] = fm_load_element(x->data, x->dtype, offset + i * step);
  }
}

static inline void fm_narrow_run(const fm_strided *x, int64_t offset, int64_t step, int64_t count,
                                 const float *from) {
  int64_t i = 0;
  if (step == 1 && FM_TYPE(x->dtype) & FM_WIDE_FLOATS)
    for (; i + FM_LANES <= count; i += FM_LANES)
      fm_vec_store_whole(x->dtype, (char *)x->data + (offset + i) * fm_float_size(x->dtype),
                         fm_vec_load(from + i));
  for (; i < count; i++)
    fm_store_element(x->data, x->dtype, offset + i * step, from[i]);
}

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
    fm_widen_run(to + done, x, base + fm_offset_in(s->modes, s->group, x, s->first + done),
                 fm_inner_stride(s->modes, s->group, x), length);
  }
}

#endif
