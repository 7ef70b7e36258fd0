/* A task is one query, whose scores and mass it reads three times. Bound by exp and log. */
#include "cpu/convert.h"
#include "cpu/parallel.h"
#include "train/loss.h"

/* Past the row's end a score is -inf, like one that is skipped. */
static fm_vec scores_at(fm_divergence_row row, int32_t j) {
  return fm_vec_select(fm_ivec_iota() < row.length - j,
                       fm_vec_load_as(FM_F32, row.scores, j, row.length - j),
                       fm_vec_splat(-INFINITY));
}

static fm_vec mass_at(fm_divergence_row row, int32_t j) {
  return fm_vec_load_as(FM_F32, row.mass, j, row.length - j);
}

/* The natural logarithm of a positive normal number, as 2 atanh of its reduced significand. */
static fm_vec logarithm(fm_vec x) {
  const fm_ivec exponent = ((fm_ivec)x - 0x3f3504f3) >> 23; /* 0 from the root of 1/2 on */
  const fm_vec significand = (fm_vec)((fm_uvec)x - ((fm_uvec)exponent << 23));
  const fm_vec r = (significand - 1) / (significand + 1);
  const fm_vec square = r * r;
  const fm_vec series = 2 + square * (2.0f / 3 + square * (2.0f / 5 + square * (2.0f / 7)));
  return __builtin_convertvector(exponent, fm_vec) * 0.693147181f + r * series;
}

typedef struct long_sum {
  fm_vec lanes;
  double total;
} long_sum;

/* The terms from element j on. */
FM_FORCE_INLINE void add(long_sum *sum, int32_t j, fm_vec terms) {
  sum->lanes += terms;
  if ((j / FM_LANES + 1) % FM_LONGEST_CHAIN == 0)
    *sum = (long_sum){.total = sum->total + fm_vec_reduce_sum(sum->lanes)};
}

static float value_of(long_sum sum) { return (float)(sum.total + fm_vec_reduce_sum(sum.lanes)); }

static void compare(const void *problem, int64_t task, int64_t worker) {
  (void)worker;
  const fm_divergence_problem *p = problem;
  const fm_divergence_row row = fm_divergence_row_of(p->loss, p, (int32_t)task);
  const fm_vec zero = {0};
  fm_vec maxima = fm_vec_splat(-INFINITY);
  long_sum masses = {0};
  for (int32_t j = 0; j < row.length; j += FM_LANES) {
    maxima = fm_vec_max(scores_at(row, j), maxima);
    add(&masses, j, mass_at(row, j));
  }
  const float row_max = fm_vec_reduce_max(maxima);
  const float total_mass = value_of(masses);
  if (total_mass == 0) {
    memset(row.scores, 0, row.length * sizeof(float));
    *row.loss = 0;
    return;
  }
  long_sum row_sum = {0};
  for (int32_t j = 0; j < row.length; j += FM_LANES)
    add(&row_sum, j, fm_vec_exp2((scores_at(row, j) - row_max) * FM_LOG2_E));
  const float log_row_sum = logf(value_of(row_sum));
  long_sum loss = {0};
  for (int32_t j = 0; j < row.length; j += FM_LANES) {
    const fm_vec log_softmax = scores_at(row, j) - row_max - log_row_sum;
    const fm_vec target = mass_at(row, j) / total_mass;
    add(&loss, j, fm_vec_select(target == 0, zero, target * (logarithm(target) - log_softmax)));
    fm_vec_store_strided(FM_F32, row.scores, 1, j, row.length - j,
                         row.factor * (fm_vec_exp2(log_softmax * FM_LOG2_E) - target));
  }
  *row.loss = value_of(loss);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  fm_parallel_for(exec, ((const fm_divergence_problem *)problem)->count, compare, problem);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_divergence) = {
    .name = FM_ISA_KERNEL_NAME("divergence"), .backend = FM_ISA_BACKEND, .run = run};
