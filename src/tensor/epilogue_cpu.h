/* The epilogue on a CPU. */
#ifndef FM_TENSOR_EPILOGUE_CPU_H
#define FM_TENSOR_EPILOGUE_CPU_H

#include "tensor/runs_cpu.h"

enum { FM_EPILOGUE_COLUMNS = 256 };

static inline void fm_activate_all(fm_activator f, float *x, int64_t count) {
  const fm_vec zero = {0};
  for (int64_t i = 0; f.kind != FM_ACTIVATION_NONE && i < count; i += FM_LANES) {
    fm_vec v = fm_vec_load(x + i);
    if (f.kind == FM_ACTIVATION_RELU) {
      v = fm_vec_max(zero, v);
    } else if (f.kind == FM_ACTIVATION_LEAKY_RELU) {
      v = fm_vec_select(v < 0, v * f.alpha, v);
    } else if (f.kind == FM_ACTIVATION_CLIP) {
      v = fm_vec_min(zero + f.beta, fm_vec_max(zero + f.alpha, v));
    } else if (f.kind == FM_ACTIVATION_SIGMOID || f.kind == FM_ACTIVATION_SILU) {
      const fm_vec divisor = 1 + fm_vec_exp2(fm_vec_min(zero + 128, v * -FM_LOG2_E));
      v = (f.kind == FM_ACTIVATION_SILU ? v : zero + 1) / divisor;
    } else {
      for (int lane = 0; lane < FM_LANES; lane++)
        v[lane] = fm_activate(f, v[lane]);
    }
    fm_vec_store(x + i, v);
  }
}

/* Applies the epilogue to up to FM_EPILOGUE_COLUMNS accumulators of one row, which fill whole
 * vectors, and stores them. */
static inline void fm_row_epilogue(const fm_tensor_product *p, int64_t batch, int64_t row,
                                   int64_t column, int64_t count, float *acc) {
  const fm_stretch_of_group columns = {&p->modes, FM_COLUMNS, column, count};
  for (int64_t i = 0; p->scale != 1 && i < count; i += FM_LANES)
    fm_vec_store(acc + i, fm_vec_load(acc + i) * p->scale);
  for (int tensor = FM_INPUT_SCALE; tensor < FM_PRODUCT_TENSORS; tensor++) {
    const fm_strided *x = &p->tensors[tensor];
    if (tensor == FM_MULTIPLIER)
      fm_activate_all(p->activator, acc, count);
    if (!x->data)
      continue;
    float values[FM_EPILOGUE_COLUMNS + FM_LANES];
    fm_vec_store(values + count / FM_LANES * FM_LANES, fm_vec_splat(1));
    fm_widen_stretch(values, &columns, x, fm_result_offset(&p->modes, x, batch, row, 0));
    const fm_epilogue_step step = fm_step_for(p, tensor);
    for (int64_t i = 0; i < count; i += FM_LANES) {
      const fm_vec y = fm_vec_load(acc + i);
      const fm_vec value = fm_vec_load(values + i);
      if (step.adds)
        fm_vec_store(acc + i, y + step.factor * value);
      else
        fm_vec_store(acc + i, step.divides ? y / value : y * value);
    }
  }
  const fm_strided *out = &p->tensors[FM_OUT];
  for (int64_t done = 0, length = 0; done < count; done += length) {
    length = fm_run_length(&columns, done);
    fm_narrow_run(out->dtype, out->data,
                  fm_result_offset(&p->modes, out, batch, row, column + done),
                  fm_inner_stride(&p->modes, FM_COLUMNS, out), length, acc + done);
  }
}

#endif
