/* A CTA takes one query, and makes three passes over its scores and mass: for the maximum, the
 * softmax denominator, and the loss with its gradient. Bound by L2. */
#include "gpu/launch.cuh"
#include "gpu/numeric.cuh"
#include "train/loss.h"

namespace {

constexpr int THREADS = 512;
constexpr int WARPS = THREADS / FM_WARP_SIZE;

template <class Combine> FM_DEVICE float cta_reduce(float value, Combine combine) {
  __shared__ float partials[WARPS];
  value = fm_warp_reduce(value, combine);
  __syncthreads();
  if (fm_lane() == 0)
    partials[fm_warp_index()] = value;
  __syncthreads();
  return fm_warp_reduce(partials[fm_lane() % WARPS], combine, WARPS);
}

/* The CTA-wide sum of term(j) over the row. */
template <int IN_FLIGHT, class Term> FM_DEVICE float sum_over(int length, Term term) {
  constexpr int SPAN = THREADS * FM_LONGEST_CHAIN;
  float total = 0;
#pragma unroll 1
  for (int first = 0; first < length; first += SPAN) {
    float sum = 0;
#pragma unroll IN_FLIGHT
    for (int j = first + (int)threadIdx.x; j < min(first + SPAN, length); j += THREADS)
      sum += term(j);
    total += sum;
  }
  return cta_reduce(total, fm_plus{});
}

__global__ __launch_bounds__(THREADS) void compare(const fm_loss_problem whole,
                                                   const fm_divergence_problem p) {
  const fm_divergence_row row = fm_divergence_row_of(&whole, &p, (int)blockIdx.x);
  float row_max = -INFINITY;
  const float total_mass = sum_over<4>(row.length, [&](int j) {
    row_max = fmaxf(row_max, row.scores[j]);
    return row.mass[j];
  });
  row_max = cta_reduce(row_max, fm_maximum{});
  const float log_row_sum = logf(sum_over<4>(
      row.length, [&](int j) { return fm_exp2((row.scores[j] - row_max) * FM_LOG2_E); }));
  const float loss = sum_over<2>(row.length, [&](int j) {
    const float log_softmax = row.scores[j] - row_max - log_row_sum;
    const float target = row.mass[j] / total_mass;
    row.scores[j] = total_mass == 0 ? 0 : row.factor * (fm_exp2(log_softmax * FM_LOG2_E) - target);
    return total_mass != 0 && target != 0 ? target * (logf(target) - log_softmax) : 0.0f;
  });
  if (threadIdx.x == 0)
    *row.loss = loss;
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_divergence_problem &p = *(const fm_divergence_problem *)problem;
  return fm_launch(compare, {(unsigned)p.count, THREADS, 0}, exec, *p.loss, p);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_divergence_gpu = {"divergence.gpu", FM_BACKEND_GPU, nullptr,
                                                  nullptr, run};
