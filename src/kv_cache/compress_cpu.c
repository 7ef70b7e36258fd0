/* A task is a run of tokens and makes the entries that they close. An entry takes two passes over
 * its rows, one for each channel's largest logit and one for its sums, which stay in L1. Bound by
 * memory bandwidth in prefill. */
#include "cpu/parallel.h"
#include "kv_cache/compress.h"
#include "kv_cache/store_cpu.h"

#include <float.h>

enum { TASK_ELEMENTS = 1 << 15, MAX_PARTS = FM_KV_MAX_DIM / FM_LANES };

typedef struct compress_job {
  const fm_compress_problem *p;
  int64_t tokens_per_task;
  float weight[FM_KV_MAX_DIM];
} compress_job;

typedef struct softmax {
  fm_vec max_logit[MAX_PARTS], exp_sum[MAX_PARTS], sum[MAX_PARTS];
} softmax;

/* Takes `count` channels of a row, from channel d on, into one of the two passes. */
FM_FORCE_INLINE void add_channels(fm_dtype dtype, fm_compress_row row, fm_dtype bias_dtype,
                                  const char *bias, int64_t d, int64_t count, bool summing,
                                  softmax *s) {
  const int64_t i = d / FM_LANES;
  fm_vec logit = fm_vec_load_as(dtype, row.gate, d, count);
  if (bias)
    logit += fm_vec_load_as(bias_dtype, bias, d, count);
  if (!summing) {
    s->max_logit[i] = fm_vec_max(s->max_logit[i], logit);
    return;
  }
  const fm_vec weight = fm_vec_exp2((logit - s->max_logit[i]) * FM_LOG2_E);
  s->exp_sum[i] += weight;
  s->sum[i] = fm_vec_fma(weight, fm_vec_load_as(dtype, row.x, d, count), s->sum[i]);
}

FM_FORCE_INLINE void add_rows(const fm_compress_problem *p, fm_dtype dtype, fm_compress_entry entry,
                              bool summing, softmax *restrict s) {
  const int64_t dim = p->dim;
  const fm_dtype bias_dtype = p->bias.dtype;
  for (int32_t j = 0; j < p->span; j++) {
    const fm_compress_row row = fm_compress_row_of(p, entry, j);
    if (!row.x)
      continue;
    const char *bias = fm_compress_bias(p, j);
    int64_t d = 0;
    for (; d + FM_LANES <= dim; d += FM_LANES)
      add_channels(dtype, row, bias_dtype, bias, d, FM_LANES, summing, s);
    if (d < dim)
      add_channels(dtype, row, bias_dtype, bias, d, dim - d, summing, s);
  }
}

/* Fills whole vectors of x, with zeros past D. */
FM_FORCE_INLINE void pool(const fm_compress_problem *p, fm_dtype dtype, fm_compress_entry entry,
                          float *x) {
  const int64_t parts = fm_ceil_div(p->dim, FM_LANES);
  if (!p->has_gate) {
    for (int64_t d = 0; d < p->dim; d += FM_LANES)
      fm_vec_store(x + d, fm_vec_load_as(dtype, fm_at(&p->x, entry.t, 0), d, p->dim - d));
    return;
  }
  softmax s;
  for (int64_t i = 0; i < parts; i++) {
    s.max_logit[i] = fm_vec_splat(-FLT_MAX); /* finite, so that a logit of -inf always weighs 0 */
    s.exp_sum[i] = s.sum[i] = (fm_vec){0};
  }
  add_rows(p, dtype, entry, false, &s);
  add_rows(p, dtype, entry, true, &s);
  for (int64_t i = 0; i < parts; i++)
    fm_vec_store(x + i * FM_LANES,
                 fm_vec_select(s.exp_sum[i] == 0, (fm_vec){0}, s.sum[i] / s.exp_sum[i]));
}

static void normalize(const compress_job *job, float *x) {
  const int32_t dim = job->p->dim;
  fm_vec squares = {0};
  for (int32_t d = 0; d < dim; d += FM_LANES)
    squares = fm_vec_fma(fm_vec_load(x + d), fm_vec_load(x + d), squares);
  FM_UNROLL
  for (int level = 0; level < FM_LANE_BITS; level++)
    squares += fm_vec_swap(squares, 1 << level);
  const float r = fm_compress_factor(job->p, squares[0]);
  for (int32_t d = 0; d < dim; d += FM_LANES)
    fm_vec_store(x + d, fm_vec_load(x + d) * r * fm_vec_load(job->weight + d));
}

static void rotate(const fm_compress_problem *p, int32_t angles, float *restrict pairs) {
  const int64_t count = p->rope_dim / 2;
  float room[2][FM_KV_MAX_DIM / 2];
  const float *cosines = fm_as_floats(p->cos.dtype, fm_at(&p->cos, angles, 0), count, room[0]);
  const float *sines = fm_as_floats(p->sin.dtype, fm_at(&p->sin, angles, 0), count, room[1]);
  for (int64_t i = 0; i < count; i++) {
    const float a = pairs[2 * i];
    const float b = pairs[2 * i + 1];
    pairs[2 * i] = a * cosines[i] - b * sines[i];
    pairs[2 * i + 1] = b * cosines[i] + a * sines[i];
  }
}

/* `x` is room for the entry. */
static void write_entry(const compress_job *job, fm_compress_entry entry, float *x) {
  const fm_compress_problem *p = job->p;
  const size_t bytes = (size_t)p->dim * sizeof *x;
  const int32_t angles = fm_compress_angles(p, entry);
  if (angles < 0) {
    for (int32_t d = 0; d < p->dim; d++)
      x[d] = NAN;
  } else {
    if (p->x.dtype == FM_F32)
      pool(p, FM_F32, entry, x);
    else if (p->x.dtype == FM_BF16)
      pool(p, FM_BF16, entry, x);
    else
      pool(p, FM_F16, entry, x);
    normalize(job, x);
    if (p->rope_dim)
      rotate(p, angles, x + p->dim - p->rope_dim);
  }
  if (p->matrix.data)
    memcpy(fm_at(&p->matrix, entry.slot, 0), x, bytes);
  else
    fm_kv_store(&p->cache, entry.slot, x);
}

static int64_t end_of_task(const compress_job *job, int64_t task) {
  return fm_min((task + 1) * job->tokens_per_task, job->p->tokens);
}

static void write_entries(const void *given, int64_t task, int64_t worker) {
  (void)worker;
  const compress_job *job = given;
  float x[FM_KV_MAX_DIM] = {0};
  for (int64_t t = task * job->tokens_per_task; t < end_of_task(job, task); t++) {
    const fm_compress_entry entry = fm_compress_entry_at(job->p, (int32_t)t);
    if (entry.slot >= 0)
      write_entry(job, entry, x);
  }
}

static void save_rows(const void *given, int64_t task, int64_t worker) {
  (void)worker;
  const compress_job *job = given;
  for (int64_t t = task * job->tokens_per_task; t < end_of_task(job, task); t++)
    fm_compress_save(job->p, (int32_t)t);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_compress_problem *p = problem;
  compress_job job = {.p = p, .tokens_per_task = TASK_ELEMENTS / p->columns};
  for (int32_t d = 0; d < p->dim; d++)
    job.weight[d] = fm_compress_weight(p, d);
  const int64_t tasks = fm_ceil_div(p->tokens, job.tokens_per_task);
  fm_parallel_for(exec, tasks, write_entries, &job);
  if (p->state.data)
    fm_parallel_for(exec, tasks, save_rows, &job);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_compress) = {
    .name = FM_ISA_KERNEL_NAME("compress"), .backend = FM_ISA_BACKEND, .run = run};
