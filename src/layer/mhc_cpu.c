/* mHC before a sublayer, in three steps. A task of the first projects one piece of one stream for a
 * block of tokens: four of them at a time, widened in L1, against a few rows of fn from L2. So even
 * one token's work is shared among threads. The second adds each token's pieces in order and makes
 * its gates, and the third is the mix. Bound by the FMA units, or for a few tokens by reading fn.
 */
#include "layer/mhc.h"
#include "layer/vectors_cpu.h"

enum {
  BLOCK_TOKENS = 32,
  TOKENS = 4,
#if FM_LANES == 16 || defined(FM_NEON) /* with 32 registers */
  COLUMNS = 6
#else
  COLUMNS = 3
#endif
};

typedef struct mhc_job {
  const fm_mhc_problem *p;
  int64_t stream_pieces, pieces;
  float *partials; /* [T, pieces, N + 1], with the sum of squares last */
} mhc_job;

static float *partials_of(const mhc_job *job, int64_t t, int64_t piece) {
  return job->partials + (t * job->pieces + piece) * (job->p->columns + 1);
}

/* Also returns the sum of squares. The last register is filled up with zeros. */
FM_FORCE_INLINE float widen(fm_dtype dtype, const void *x, int64_t length, float *to) {
  FM_FOR_EACH_REGISTER(length, fm_vec_store(to + i, fm_vec_load_as(dtype, x, i, count)));
  return fm_sum_of_squares(FM_F32, to, fm_round_up(length, FM_LANES));
}

FM_FORCE_INLINE void multiply_register(fm_vec acc[TOKENS][COLUMNS], const fm_piece *x,
                                       const float *const *fn, int64_t k, int64_t count) {
  fm_vec weights[COLUMNS];
  FM_UNROLL
  for (int n = 0; n < COLUMNS; n++)
    weights[n] = fm_vec_load_as(FM_F32, fn[n], k, count);
  FM_UNROLL
  for (int t = 0; t < TOKENS; t++) {
    const fm_vec terms = fm_vec_load(x[t].f32 + k);
    FM_UNROLL
    for (int n = 0; n < COLUMNS; n++)
      acc[t][n] = fm_vec_fma(terms, weights[n], acc[t][n]);
  }
}

static void multiply(const fm_piece *x, const float *const *fn, int64_t length,
                     float sums[TOKENS][COLUMNS]) {
  fm_vec acc[TOKENS][COLUMNS] = {0};
  FM_FOR_EACH_REGISTER(length, multiply_register(acc, x, fn, i, count));
  FM_UNROLL
  for (int t = 0; t < TOKENS; t++) {
    FM_UNROLL
    for (int n = 0; n < COLUMNS; n++)
      sums[t][n] = fm_vec_reduce_sum(acc[t][n]);
  }
}

static void project_tokens(const mhc_job *job, int64_t first, int64_t tokens, int64_t piece) {
  const fm_mhc_problem *p = job->p;
  const int64_t stream = piece / job->stream_pieces;
  const int64_t d = piece % job->stream_pieces * FM_PIECE;
  const int64_t length = fm_min(p->dim - d, FM_PIECE);
  _Alignas(sizeof(fm_vec)) fm_piece x[TOKENS];
  for (int64_t t = 0; t < tokens; t++) {
    const char *from = (char *)fm_at(&p->streams, first + t, stream) + d * p->streams.element_size;
    partials_of(job, first + t, piece)[p->columns] =
        FM_WITH_DTYPE(p->streams.dtype, widen, from, length, x[t].f32);
  }
  memset(x + tokens, 0, (size_t)(TOKENS - tokens) * sizeof *x);
  for (int64_t column = 0; column < p->columns; column += COLUMNS) {
    const int64_t columns = fm_min(p->columns - column, COLUMNS);
    const float *fn[COLUMNS];
    for (int n = 0; n < COLUMNS; n++)
      fn[n] = fm_at(&p->fn, column + fm_min(n, columns - 1), stream * p->dim + d);
    float sums[TOKENS][COLUMNS];
    multiply(x, fn, length, sums);
    for (int64_t t = 0; t < tokens; t++)
      memcpy(partials_of(job, first + t, piece) + column, sums[t], (size_t)columns * sizeof(float));
  }
}

static void project_block(const void *any, int64_t task, int64_t worker) {
  (void)worker;
  const mhc_job *job = any;
  const int64_t first = task / job->pieces * BLOCK_TOKENS;
  const int64_t end = fm_min(first + BLOCK_TOKENS, job->p->tokens);
  for (int64_t t = first; t < end; t += TOKENS)
    project_tokens(job, t, fm_min(end - t, TOKENS), task % job->pieces);
}

static void finish_block(const void *any, int64_t task, int64_t worker) {
  (void)worker;
  const mhc_job *job = any;
  const int64_t end = fm_min((task + 1) * BLOCK_TOKENS, job->p->tokens);
  for (int64_t t = task * BLOCK_TOKENS; t < end; t++) {
    double sums[FM_MHC_MAX_COLUMNS + 1] = {0};
    for (int64_t piece = 0; piece < job->pieces; piece++)
      for (int n = 0; n <= job->p->columns; n++)
        sums[n] += partials_of(job, t, piece)[n];
    fm_mhc_finish_token(job->p, (int32_t)t, sums);
  }
}

static mhc_job plan(const fm_mhc_problem *p, fm_arena *arena) {
  const int64_t stream_pieces = fm_ceil_div(p->dim, FM_PIECE);
  const int64_t pieces = p->count * stream_pieces;
  return (mhc_job){p, stream_pieces, pieces,
                   fm_arena_take(arena, p->tokens * pieces * (p->columns + 1), sizeof(float))};
}

static size_t workspace(const void *problem, const fm_exec *exec) {
  (void)exec;
  fm_arena arena = {0};
  plan(problem, &arena);
  return fm_arena_bytes(&arena);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_mhc_problem *p = problem;
  fm_arena arena = fm_arena_of(exec);
  const mhc_job job = plan(p, &arena);
  const int64_t blocks = fm_ceil_div(p->tokens, BLOCK_TOKENS);
  fm_parallel_for(exec, blocks * job.pieces, project_block, &job);
  fm_parallel_for(exec, blocks, finish_block, &job);
  const fm_mix_problem collapse = fm_mhc_collapse(p);
  return p->only_projects ? FM_OK : FM_ISA_SYMBOL(fm_mhc_mix).run(&collapse, exec);
}

const fm_kernel FM_ISA_SYMBOL(fm_mhc) = {.name = FM_ISA_KERNEL_NAME("mhc"),
                                         .backend = FM_ISA_BACKEND,
                                         .workspace = workspace,
                                         .run = run};
