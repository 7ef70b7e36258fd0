/* Sparse attention's part in the CPU's backward pass: from S and dP to the factors a (dS) and p
 * (P). */
#include "train/gradients_cpu.h"

enum { LSE, GATE, OFFSET, GRAD_SINK };

typedef struct summed_sinks {
  fm_attention_gradients p;
  double *totals; /* [H] */
} summed_sinks;

static float delta_of(const fm_attention_gradients *p, int64_t t, int64_t h) {
  const int64_t dim = p->base.value_dim;
  fm_vec sum = {0};
  for (int64_t d = 0; d < dim; d += FM_LANES)
    sum = fm_vec_fma(fm_vec_load_as(FM_BF16, fm_at(&p->out, t, h), d, dim - d),
                     fm_vec_load_as(FM_BF16, fm_at(&p->base.grad_out, t, h), d, dim - d), sum);
  return fm_vec_reduce_sum(sum);
}

static void begin(const void *problem, int64_t t, fm_head_state *heads) {
  const fm_attention_gradients *p = problem;
  for (int64_t h = 0; h < p->base.heads; h++) {
    const fm_head_factors factors = fm_head_factors_of(p, t, h, delta_of(p, t, h));
    fm_vec *state = heads[h / FM_LANES].at;
    state[LSE][h % FM_LANES] = factors.lse;
    state[GATE][h % FM_LANES] = factors.gate;
    state[OFFSET][h % FM_LANES] = factors.offset;
    state[GRAD_SINK][h % FM_LANES] = factors.grad_sink;
  }
}

static void make_factors(const void *problem, int64_t t, const fm_key_block *block,
                         fm_head_state *heads, float *const dots[2]) {
  (void)t;
  const float scale = ((const fm_attention_gradients *)problem)->scale;
  const fm_head_state own = *heads;
  for (int64_t at = 0; at < (int64_t)block->count * FM_PANEL_WIDTH; at += FM_PANEL_WIDTH) {
    const fm_vec exponent = (fm_vec_load(dots[0] + at) * scale - own.at[LSE]) * FM_LOG2_E;
    const fm_vec e = fm_vec_exp2(fm_vec_min(fm_vec_splat(0), exponent));
    fm_vec_store(dots[0] + at,
                 e * scale * fm_vec_fma(fm_vec_load(dots[1] + at), own.at[GATE], own.at[OFFSET]));
    fm_vec_store(dots[1] + at, e * own.at[GATE]);
  }
}

static void end(const void *problem, int64_t t, const fm_head_state *heads) {
  (void)t;
  const summed_sinks *job = problem;
  for (int64_t h = 0; h < job->p.base.heads; h++)
    job->totals[h] += heads[h / FM_LANES].at[GRAD_SINK][h % FM_LANES];
}

static fm_status run(const void *problem, const fm_exec *exec) {
  double totals[FM_ATTENTION_GRADIENTS_MAX_HEADS] = {0};
  const summed_sinks job = {*(const fm_attention_gradients *)problem, totals};
  fm_run_gradients(&job, &(fm_gradient_steps){begin, make_factors, end}, exec);
  for (int64_t h = 0; job.p.grad_sink.data && h < job.p.base.heads; h++)
    *(float *)fm_at(&job.p.grad_sink, h, 0) = (float)totals[h];
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_sparse_attention_backward) = {
    FM_ISA_KERNEL_NAME("sparse_attention_backward"), FM_ISA_BACKEND, NULL, fm_gradients_workspace,
    run};
