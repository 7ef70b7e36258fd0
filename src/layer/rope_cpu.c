/* A task is a run of tokens. Each one's cosines and sines are laid out once, element by element,
 * for all its heads. Bound by memory bandwidth, or by the vector units that encode. */
#include "layer/rope_cpu.h"

FM_FORCE_INLINE void normalize_and_rotate(fm_dtype dtype, const fm_rope_problem *p,
                                          const fm_angles *by, const void *x, void *out) {
  const float factor = fm_rms_factor(fm_sum_of_squares(dtype, x, p->dim), p->dim, p->epsilon);
  float y[FM_ROPE_MAX_DIM];
  FM_FOR_EACH_REGISTER(p->dim, fm_vec_store(y + i, fm_vec_load_as(dtype, x, i, count) * factor));
  fm_rotate(FM_F32, p, by, y + p->rope_start, y + p->rope_start);
  FM_FOR_EACH_REGISTER(p->dim, fm_vec_store_strided(dtype, out, 1, i, count, fm_vec_load(y + i)));
}

static void rotate_token(const fm_rope_problem *p, int32_t t) {
  const fm_dtype dtype = p->x.dtype;
  const int32_t position = fm_rope_position(&p->positions, t);
  const bool lacks = fm_rope_lacks(p, position);
  const int64_t size = p->x.element_size;
  const int64_t turning = p->rope_start * size;
  const int64_t resting = p->rope_start ? 0 : p->rope_dim * size;
  fm_angles by;
  if (!lacks)
    fm_lay_out_angles(&p->cos, &p->sin, position, p->rope_dim, p->interleaved, p->sign, by.cos,
                      by.sin);
  for (int32_t h = 0; h < p->heads; h++) {
    const char *x = fm_at(&p->x, t, h);
    fm_piece piece;
    char *out = p->out.block_bits ? (char *)&piece : fm_at(&p->out.values, t, h);
    if (lacks) {
      for (int32_t d = 0; d < p->dim; d++)
        fm_store_float(out, dtype, d, fm_rope_filler(position));
    } else if (p->normalizes) {
      FM_WITH_DTYPE(dtype, normalize_and_rotate, p, &by, x, out);
    } else {
      if (!p->in_place)
        memcpy(out + resting, x + resting, (size_t)((p->dim - p->rope_dim) * size));
      FM_WITH_DTYPE(dtype, fm_rotate, p, &by, x + turning, out + turning);
    }
    if (p->out.block_bits)
      fm_quantize_piece(&p->out, dtype, (fm_vector_index){{t, h, 0}}, 0, p->dim, &piece);
  }
}

static int64_t task_tokens(const fm_rope_problem *p) {
  return fm_ceil_div(FM_TASK_ELEMENTS,
                     (int64_t)p->heads * (p->in_place && !p->normalizes ? p->rope_dim : p->dim));
}

static void rotate_tokens(const void *problem, int64_t task, int64_t worker) {
  (void)worker;
  const fm_rope_problem *p = problem;
  const int64_t end = fm_min((task + 1) * task_tokens(p), p->tokens);
  for (int64_t t = task * task_tokens(p); t < end; t++)
    rotate_token(p, (int32_t)t);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_rope_problem *p = problem;
  fm_parallel_for(exec, fm_ceil_div(p->tokens, task_tokens(p)), rotate_tokens, p);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_rope) = {
    .name = FM_ISA_KERNEL_NAME("rope"), .backend = FM_ISA_BACKEND, .run = run};
