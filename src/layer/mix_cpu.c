/* A task is a run of tokens. A register's worth of every stream is read before any is written, so
 * the mix may be in place. Bound by the vector units, until enough threads share the memory bus. */
#include "layer/mhc.h"
#include "layer/vectors_cpu.h"

enum { MOST = FM_MHC_MAX_STREAMS };

typedef struct token {
  const void *x, *streams[MOST];
  void *out[MOST];
  float post[MOST], comb[MOST][MOST]; /* by target */
  int sources, targets;
} token;

FM_FORCE_INLINE void mix_register(fm_dtype dtype, const token *of, int64_t d, int64_t count) {
  const fm_vec x = of->x ? fm_vec_load_as(dtype, of->x, d, count) : (fm_vec){0};
  fm_vec streams[MOST];
  FM_UNROLL
  for (int i = 0; i < MOST; i++)
    streams[i] = i < of->sources ? fm_vec_load_as(dtype, of->streams[i], d, count) : (fm_vec){0};
  for (int j = 0; j < of->targets; j++) {
    fm_vec sum = x * of->post[j];
    FM_UNROLL
    for (int i = 0; i < MOST; i++)
      if (i < of->sources)
        sum = fm_vec_fused(fm_vec_splat(of->comb[j][i]), streams[i], sum);
    fm_vec_store_strided(dtype, of->out[j], 1, d, count, sum);
  }
}

FM_FORCE_INLINE void mix_as(fm_dtype dtype, const token *of, int64_t dim) {
  FM_FOR_EACH_REGISTER(dim, mix_register(dtype, of, i, count));
}

static void mix_token(const fm_mix_problem *p, int64_t t) {
  token of = {
      .x = p->x.data ? fm_at(&p->x, t, 0) : NULL, .sources = p->sources, .targets = p->targets};
  for (int i = 0; i < p->sources; i++)
    of.streams[i] = fm_at(&p->streams, t, i);
  for (int j = 0; j < p->targets; j++) {
    of.out[j] = fm_at(&p->out, t, j);
    of.post[j] = fm_float_or(&p->post, t, j, 0);
    for (int i = 0; i < p->sources; i++)
      of.comb[j][i] = *fm_gate_at(&p->comb, t, i, j);
  }
  FM_WITH_DTYPE(p->streams.dtype, mix_as, &of, p->dim);
}

static int64_t task_tokens(const fm_mix_problem *p) {
  return fm_ceil_div(FM_TASK_ELEMENTS, (int64_t)p->sources * p->dim);
}

static void mix_tokens(const void *problem, int64_t task, int64_t worker) {
  (void)worker;
  const fm_mix_problem *p = problem;
  const int64_t end = fm_min((task + 1) * task_tokens(p), p->tokens);
  for (int64_t t = task * task_tokens(p); t < end; t++)
    mix_token(p, t);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_mix_problem *p = problem;
  fm_parallel_for(exec, fm_ceil_div(p->tokens, task_tokens(p)), mix_tokens, p);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_mhc_mix) = {
    .name = FM_ISA_KERNEL_NAME("mhc_mix"), .backend = FM_ISA_BACKEND, .run = run};
