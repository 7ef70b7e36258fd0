/* A block takes one query, whose scores and mass it reads three times. Bound by L2. */
#include "gpu/launch.cuh"
#include "gpu/numeric.cuh"
#include "train/loss.h"

namespace {

constexpr int THREADS = 512;
constexpr int WAVES = THREADS / FM_WAVE;

template <class Combine> FM_DEVICE float over_block(float value, Combine combine) {
  __shared__ float partials[WAVES];
  value = fm_wave_reduce(value, combine);
  __syncthreads();
  if (fm_lane() == 0)
    partials[fm_wave_index()] = value;
  __syncthreads();
  return fm_wave_reduce(partials[fm_lane() % WAVES], combine, WAVES);
}

__global__ __launch_bounds__(THREADS) void compare(const fm_loss_problem whole,
                                                   const fm_divergence_problem p) {
  const fm_divergence_row row = fm_divergence_row_of(&whole, &p, (int)blockIdx.x);
  float largest = -INFINITY;
  float total_mass = 0;
#pragma unroll 4
  for (int j = (int)threadIdx.x; j < row.length; j += THREADS) {
    largest = fmaxf(largest, row.scores[j]);
    total_mass += row.mass[j];
  }
  largest = over_block(largest, fm_larger{});
  total_mass = over_block(total_mass, fm_plus{});
  float total_weight = 0;
#pragma unroll 4
  for (int j = (int)threadIdx.x; j < row.length; j += THREADS)
    total_weight += fm_exp2((row.scores[j] - largest) * FM_LOG2_E);
  const float log_total = logf(over_block(total_weight, fm_plus{}));
  float loss = 0;
#pragma unroll 2
  for (int j = (int)threadIdx.x; j < row.length; j += THREADS) {
    const float log_softmax = row.scores[j] - largest - log_total;
    const float target = row.mass[j] / total_mass;
    if (total_mass != 0 && target != 0)
      loss += target * (logf(target) - log_softmax);
    row.scores[j] = total_mass == 0 ? 0 : row.factor * (fm_exp2(log_softmax * FM_LOG2_E) - target);
  }
  loss = over_block(loss, fm_plus{});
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
