/* A task is a run of rows. Each is read from memory for its sum of squares, and again from the
 * cache to be scaled, a piece at a time. Bound by memory bandwidth, or by the vector units that
 * round and encode. */
#include "layer/rms_norm.h"
#include "layer/vectors_cpu.h"

FM_FORCE_INLINE void add(fm_dtype dtype, const void *a, const void *b, void *sum, int64_t length) {
  FM_FOR_EACH_REGISTER(length, fm_vec_store_strided(dtype, sum, 1, i, count,
                                                    fm_vec_load_as(dtype, a, i, count) +
                                                        fm_vec_load_as(dtype, b, i, count)));
}

/* Of a piece that starts at element `first`. */
FM_FORCE_INLINE void scale(fm_dtype dtype, const void *x, float factor, const fm_view *weight,
                           int64_t first, void *out, int64_t length) {
  const void *weights = weight->data ? fm_at(weight, first, 0) : NULL;
  fm_dtype weight_dtype = weight->dtype;
  float gathered[FM_PIECE];
  if (weights && weight->stride[0] != 1) {
    for (int64_t d = 0; d < length; d++)
      gathered[d] = fm_float_or(weight, first + d, 0, 1);
    weights = gathered;
    weight_dtype = FM_F32;
  }
  FM_FOR_EACH_REGISTER(length, {
    fm_vec y = fm_vec_load_as(dtype, x, i, count) * factor;
    if (weights)
      y *= fm_vec_load_as(weight_dtype, weights, i, count);
    fm_vec_store_strided(dtype, out, 1, i, count, y);
  });
}

FM_FORCE_INLINE void normalize(fm_dtype dtype, const fm_rms_norm_problem *p, fm_vector_index row) {
  const int64_t size = fm_float_size(dtype);
  const char *x = fm_vector_at(&p->x, row);
  if (p->residual.data) {
    char *sum = fm_vector_at(&p->residual_out, row);
    add(dtype, x, fm_vector_at(&p->residual, row), sum, p->dim);
    x = sum;
  }
  double squares = 0;
  for (int32_t first = 0; first < p->dim; first += FM_PIECE)
    squares += fm_sum_of_squares(dtype, x + first * size, fm_min(p->dim - first, FM_PIECE));
  const float factor = fm_rms_factor((float)squares, p->dim, p->epsilon);
  for (int32_t first = 0; first < p->dim; first += FM_PIECE) {
    const int32_t length = (int32_t)fm_min(p->dim - first, FM_PIECE);
    fm_piece piece;
    void *out = p->out.block_bits ? (char *)&piece
                                  : (char *)fm_vector_at(&p->out.values, row) + first * size;
    scale(dtype, x + first * size, factor, &p->weight, first, out, length);
    if (p->out.block_bits)
      fm_quantize_piece(&p->out, dtype, row, first, length, &piece);
  }
}

static int64_t task_rows(const fm_rms_norm_problem *p) {
  return fm_ceil_div(FM_TASK_ELEMENTS, p->dim);
}

static void normalize_rows(const void *problem, int64_t task, int64_t worker) {
  (void)worker;
  const fm_rms_norm_problem *p = problem;
  const int64_t end = fm_min((task + 1) * task_rows(p), p->rows);
  for (int64_t row = task * task_rows(p); row < end; row++)
    FM_WITH_DTYPE(p->x.dtype, normalize, p, fm_rms_norm_row(p, (int32_t)row));
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_rms_norm_problem *p = problem;
  fm_parallel_for(exec, fm_ceil_div(p->rows, task_rows(p)), normalize_rows, p);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_rms_norm) = {
    .name = FM_ISA_KERNEL_NAME("rms_norm"), .backend = FM_ISA_BACKEND, .run = run};
