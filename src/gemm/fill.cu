/* The rows of a result that a GPU fills: with NaN if a chunk was late, or with zeros if skipped. */
#include "gemm/gpu/chunks.cuh"
#include "gpu/launch.cuh"
#include "gpu/vector.cuh"

namespace {

constexpr int THREADS = 256;

__global__ __launch_bounds__(THREADS) void poison(const fm_gemm_problem p) {
  if (!*p.chunks.late)
    return;
  for (int64_t row = blockIdx.x; row < (int64_t)fm_gemm_slabs(&p) * p.m; row += gridDim.x)
    fm_gemm_poison_row(&p, row, (int)threadIdx.x, THREADS);
}

/* A warp for each row. */
__global__ __launch_bounds__(THREADS) void zero_skipped(const fm_gemm_problem p) {
  const int64_t number = (int64_t)blockIdx.x * (THREADS / FM_WARP_SIZE) + fm_warp_index();
  if (number >= (int64_t)fm_gemm_slabs(&p) * p.m)
    return;
  uint16_t *row = (uint16_t *)fm_gemm_skipped_row(&p, number);
  const int64_t halves = row ? (int64_t)p.n * p.out.element_size / 2 : 0;
  for (int64_t at = fm_lane() * 8; at < halves; at += FM_WARP_SIZE * 8)
    fm_packet<4, uint16_t>{}.store(row + at, (int)fm_min(halves - at, 8));
}

fm_status launch_zeroing(const void *problem, const fm_exec *exec) {
  const fm_gemm_problem &p = *(const fm_gemm_problem *)problem;
  const int64_t ctas = fm_ceil_div((int64_t)fm_gemm_slabs(&p) * p.m, THREADS / FM_WARP_SIZE);
  return fm_launch(zero_skipped, {(unsigned)ctas, THREADS, 0}, exec, p);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_zero_skipped_gpu = {"zero_skipped.gpu", FM_BACKEND_GPU, nullptr,
                                                    nullptr, launch_zeroing};

fm_status fm_load_poison_kernel() { return fm_load_kernels(poison, zero_skipped); }

fm_status fm_launch_poison(const fm_gemm_problem &p, const fm_exec *exec) {
  return fm_launch(poison, {dim3(exec->num_sms), THREADS, 0}, exec, p);
}
