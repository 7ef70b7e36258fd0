/* The backward's preprocessing. A warp computes delta = grad_out . out for one head of one query.
 * Then one CTA for each head sums grad_sink, in a fixed order. Bound by reading out and
 * grad_out. */
#include "gpu/launch.cuh"
#include "gpu/vector.cuh"
#include "train/head_factors.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / FM_WARP_SIZE;

FM_DEVICE float warp_dot(const uint16_t *a, const uint16_t *b, int length) {
  using packet = fm_packet<4, uint16_t>;
  float sum = 0;
#pragma unroll 2
  for (int d = fm_lane() * 8; d < length; d += FM_WARP_SIZE * 8) {
    const packet x = packet::load(a + d, length - d);
    const packet y = packet::load(b + d, length - d);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      sum = fmaf(fm_float_of(x.word[i] << 16), fm_float_of(y.word[i] << 16), sum);
      sum = fmaf(fm_float_of(x.word[i] & 0xffff0000), fm_float_of(y.word[i] & 0xffff0000), sum);
    }
  }
  return fm_warp_reduce(sum, fm_plus{});
}

__global__ __launch_bounds__(THREADS) void make_factors(const fm_attention_gradients p,
                                                        fm_head_factors *factors) {
  for (int64_t row = (int64_t)blockIdx.x * WARPS + fm_warp_index();
       row < (int64_t)p.base.lists.queries * p.base.heads; row += (int64_t)gridDim.x * WARPS) {
    const int64_t t = fm_quotient(row, p.base.heads);
    const int64_t h = row - t * p.base.heads;
    const float delta = warp_dot((const uint16_t *)fm_at(&p.base.grad_out, t, h),
                                 (const uint16_t *)fm_at(&p.out, t, h), p.base.value_dim);
    if (fm_lane() == 0)
      factors[row] = fm_head_factors_of(&p, t, h, delta);
  }
}

__global__ __launch_bounds__(THREADS) void sum_sinks(const fm_attention_gradients p,
                                                     fm_head_factors *factors) {
  __shared__ float partials[WARPS];
  double own = 0;
#pragma unroll 8
  for (int64_t t = threadIdx.x; t < p.base.lists.queries; t += THREADS)
    own += factors[t * p.base.heads + blockIdx.x].grad_sink;
  float sum = fm_warp_reduce((float)own, fm_plus{});
  if (fm_lane() == 0)
    partials[fm_warp_index()] = sum;
  __syncthreads();
  sum = fm_warp_reduce(partials[fm_lane() % WARPS], fm_plus{}, WARPS);
  if (threadIdx.x == 0)
    *(float *)fm_at(&p.grad_sink, blockIdx.x, 0) = sum;
}

} // namespace

fm_status fm_make_head_factors(const fm_attention_gradients &p, fm_head_factors *factors,
                               const fm_exec *exec) {
  const int64_t ctas =
      fm_min(fm_ceil_div((int64_t)p.base.lists.queries * p.base.heads, WARPS), 1 << 20);
  if (ctas)
    FM_TRY(fm_launch(make_factors, {(unsigned)ctas, THREADS, 0}, exec, p, factors));
  if (!p.grad_sink.data)
    return FM_OK;
  return fm_launch(sum_sinks, {(unsigned)p.base.heads, THREADS, 0}, exec, p, factors);
}
