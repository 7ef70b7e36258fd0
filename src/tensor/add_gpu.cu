/* The element-wise sum on any GPU. A thread takes 16 bytes of a row from each tensor, in one access
 * where they are contiguous and aligned. Bound by memory bandwidth. */
#include "gpu/convert.cuh"
#include "gpu/launch.cuh"
#include "tensor/add.h"

namespace {

constexpr int THREADS = 256;

/* As many as the threads of an SM allow. */
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
constexpr int CTAS_PER_SM = 8;
#else
constexpr int CTAS_PER_SM = 6;
#endif

/* FLAT tensors are one contiguous row, which spares the index arithmetic. */
template <fm_dtype TYPE, int RUN, bool FLAT>
__global__ __launch_bounds__(THREADS, FLAT ? CTAS_PER_SM : 4) void add(const fm_add_problem p,
                                                                       const int64_t runs_per_row,
                                                                       const int64_t runs) {
  using codes = fm_lane_codes<TYPE, RUN>;
  using element = typename codes::element;
  const int64_t run = (int64_t)blockIdx.x * THREADS + threadIdx.x;
  if (run >= runs)
    return;
  const int64_t row = FLAT ? 0 : fm_quotient(run, runs_per_row);
  const int64_t column = (run - row * runs_per_row) * RUN;
  const int count = (int)fm_min(p.shape[0] - column, RUN);
  const fm_add_offsets at =
      FLAT ? fm_add_offsets{column, column, column} : fm_add_locate(&p, row, column);
  const codes a = {fm_load_strided<4>((element *)p.a.data + at.a, FLAT ? 1 : p.a.stride[0], count)};
  const codes b = {fm_load_strided<4>((element *)p.b.data + at.b, FLAT ? 1 : p.b.stride[0], count)};
  fm_lane_floats<RUN> sums = a.widen();
  const fm_lane_floats<RUN> terms = b.widen();
#pragma unroll
  for (int i = 0; i < RUN; i++)
    sums.at[i] += terms.at[i];
  fm_store_strided<TYPE>(p.out.data, at.out, FLAT ? 1 : p.out.stride[0], count, sums);
}

template <fm_dtype TYPE> fm_status launch(const fm_add_problem &p, const fm_exec *exec) {
  constexpr int RUN = TYPE == FM_F32 ? 4 : 8;
  const int64_t runs_per_row = fm_ceil_div(p.shape[0], RUN);
  const int64_t runs = fm_add_rows(&p) * runs_per_row;
  const bool flat =
      fm_add_rows(&p) == 1 && p.a.stride[0] == 1 && p.b.stride[0] == 1 && p.out.stride[0] == 1;
  const dim3 ctas((unsigned)fm_ceil_div(runs, THREADS));
  return fm_launch(flat ? add<TYPE, RUN, true> : add<TYPE, RUN, false>, {ctas, THREADS, 0}, exec, p,
                   runs_per_row, runs);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_add_problem &p = *(const fm_add_problem *)problem;
  if (p.out.dtype == FM_F32)
    return launch<FM_F32>(p, exec);
  return p.out.dtype == FM_BF16 ? launch<FM_BF16>(p, exec) : launch<FM_F16>(p, exec);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_add_gpu = {"add.gpu", FM_BACKEND_GPU, nullptr, nullptr, run};
