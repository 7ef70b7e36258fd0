/* Products of tensors on any GPU: the main loop of gpu/product.cuh, on a 128 x 128 tile per CTA,
 * with a loader that gathers lines (implicit GEMM). Bound by shared-memory bandwidth on tensor
 * cores, and by the FMA units in f32. */
#include "gpu/launch.cuh"
#include "gpu/matmul_fma.cuh"
#include "gpu/product_tiles.cuh"
#include "tensor/epilogue.cuh"
#include "tensor/lines.cuh"

namespace {

using cta_tile = fm_product_tile<FM_MATMUL_BLOCK, FM_MATMUL_BLOCK>;
using panel = fm_tile_panel<FM_MATMUL_BLOCK, 32, true>;
template <fm_dtype TYPE>
using block_of = std::conditional_t<TYPE == FM_F32, fm_fma_block<true, true>,
                                    fm_tile_block<TYPE, panel, panel, 2>>;

template <fm_dtype TYPE, int OPERAND> struct loader {
  using element = typename fm_lane_codes<TYPE, 4>::element;
  using slice = fm_slice<element, block_of<TYPE>::THREADS, block_of<TYPE>::DEPTH, true>;

  const fm_product_job &job;
  fm_coord lines[slice::PACKETS];
  typename slice::packet packets[slice::PACKETS] = {};

  __device__ __forceinline__ loader(const fm_product_job &job, int batch, int first) : job(job) {
#pragma unroll
    for (int i = 0; i < slice::PACKETS; i++)
      lines[i] = fm_line_coord<element>(job, OPERAND == FM_LEFT, batch, first + slice::line(i));
  }

  __device__ __forceinline__ void fetch(int first, int) {
    const int k = first + slice::place();
    const fm_coord term = OPERAND == FM_LEFT ? fm_term_coord<element>(job, k)
                                             : fm_coord{k * (int64_t)sizeof(element), {}};
#pragma unroll
    for (int i = 0; i < slice::PACKETS; i++) {
      packets[i] = {};
      if (OPERAND == FM_LEFT ? lines[i].is_inside(job, term) : k < job.depth)
        packets[i] = *lines[i].template plus<typename slice::packet>(term.address);
    }
  }

  template <class Panel> __device__ __forceinline__ void deposit(Panel &to) const {
#pragma unroll
    for (int i = 0; i < slice::PACKETS; i++)
      to.put(slice::line(i), slice::place(), packets[i]);
  }
};

template <fm_dtype TYPE> struct shared_layout {
  fm_product_shared<block_of<TYPE>> product;
  fm_result_offsets<cta_tile> offsets;
};

/* Not inlined, since draining the accumulators would make dozens of copies. */
__device__ __noinline__ void epilogue_run(const fm_product_job &job,
                                          const fm_result_offsets<cta_tile> &offsets, cta_tile at,
                                          int row, int column, float4 acc) {
  fm_result_runs<cta_tile, 1>{job, offsets, row, 0, column, {{{acc.x, acc.y, acc.z, acc.w}}}}
      .epilogue(at);
}

template <fm_dtype TYPE>
__global__ __launch_bounds__(block_of<TYPE>::THREADS,
                             2) void multiply(const __grid_constant__ fm_product_job given) {
  const fm_product_job &job = fm_in_place(given);
  auto &shared = fm_shared<shared_layout<TYPE>>();
  const cta_tile at(job);
  shared.offsets.fill(job, at);
  loader<TYPE, FM_LEFT> left(job, at.batch, at.row);
  loader<TYPE, FM_RIGHT> right(job, at.batch, at.column);
  block_of<TYPE> block;
  fm_multiply_block(shared.product, block, left, right, job.split.first(), job.split.end(),
                    [&](int row, int column, float4 acc) {
                      epilogue_run(job, shared.offsets, at, row, column, acc);
                    });
}

template <fm_dtype TYPE> fm_status launch(const fm_product_job &job, const fm_exec *exec) {
  static_assert(sizeof(shared_layout<TYPE>) <= FM_PORTABLE_SHARED_BYTES);
  return fm_launch(multiply<TYPE>,
                   {job.ctas(cta_tile::ROWS, cta_tile::COLUMNS), block_of<TYPE>::THREADS,
                    sizeof(shared_layout<TYPE>)},
                   exec, job);
}

fm_status launch_any(const fm_product_job &job, const fm_exec *exec) {
  if (job.p.depthwise)
    return fm_run_depthwise(job, exec);
  if (job.p.type == FM_F32)
    return launch<FM_F32>(job, exec);
  return job.p.type == FM_BF16 ? launch<FM_BF16>(job, exec) : launch<FM_F16>(job, exec);
}

fm_status run(const void *problem, const fm_exec *exec) {
  return fm_run_product_job(problem, exec, launch_any);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_tensor_product_gpu = {"tensor_product.gpu", FM_BACKEND_GPU, nullptr,
                                                      fm_product_job_workspace, run};
