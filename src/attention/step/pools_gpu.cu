/* Expanding pools on any GPU. A token has a CTA, or several while tokens are few, and a thread
 * looks up one element at a time. In decode this costs little more than its launch. */
#include "attention/step/pools.h"
#include "gpu/launch.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int CTAS_PER_SM = 8;

__global__ __launch_bounds__(THREADS) void expand(const fm_pools_problem p) {
  const int t = (int)blockIdx.x;
  const fm_token query = fm_token_at(&p.table, &p.positions, t);
  int32_t *row = (int32_t *)fm_at(&p.indices, t, 0);
  for (int j = (int)(blockIdx.y * THREADS + threadIdx.x); j < p.width;
       j += (int)gridDim.y * THREADS)
    row[j] = fm_expanded_at(&p, t, query, j);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_pools_problem &p = *(const fm_pools_problem *)problem;
  const int64_t pieces =
      fm_min(fm_ceil_div(p.width, THREADS), fm_ceil_div(CTAS_PER_SM * exec->num_sms, p.tokens));
  return fm_launch(expand, {dim3((unsigned)p.tokens, (unsigned)pieces), THREADS, 0}, exec, p);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_expand_pools_gpu = {"expand_pools.gpu", FM_BACKEND_GPU, nullptr,
                                                    nullptr, run};
