/* Products of tensors on Hopper. A block has 128 rows, half for each of two warpgroups, and all its
 * threads gather lines into a ring of three stages. Two blocks share a multiprocessor, so that one
 * multiplies while the other waits, starts or finishes. Bound by shared-memory bandwidth. */
#include "gpu/launch.cuh"
#include "sm90/copy.cuh"
#include "sm90/wgmma.cuh"
#include "tensor/epilogue.cuh"
#include "tensor/lines.cuh"

namespace {

constexpr int THREADS = 2 * FM_WARPGROUP;
constexpr int ROWS = 128, STAGES = 3;
constexpr int WIDTH = 128, DEPTH = WIDTH / 2; /* of a line of a stage, in bytes and in terms */
constexpr int PER_LINE = DEPTH / FM_TERM_RUN, APART = THREADS / PER_LINE;
constexpr int FINISHED_ROWS = 8; /* by a thread at a time */

template <int COLUMNS> union shared_layout {
  uint8_t stages[STAGES][ROWS + COLUMNS][WIDTH];
  struct {
    float sums[ROWS][COLUMNS + 8];
    fm_result_offsets<fm_product_block<ROWS, COLUMNS>> offsets;
  } results;
};

template <int COLUMNS> struct gatherer {
  fm_lines<uint16_t, FM_LEFT, ROWS / APART> left;
  fm_lines<uint16_t, FM_RIGHT, COLUMNS / APART> right;

  FM_DEVICE int line() { return (int)threadIdx.x / PER_LINE; }
  FM_DEVICE int term() { return (int)threadIdx.x % PER_LINE * FM_TERM_RUN; }

  __device__ __forceinline__ gatherer(const fm_product_job &job,
                                      const fm_product_block<ROWS, COLUMNS> &at)
      : left(job, at.batch, at.row + line(), APART),
        right(job, at.batch, at.column + line(), APART) {}

  __device__ __forceinline__ void fill(const fm_product_job &job, const void *stage, int k) const {
    const uint32_t to = fm_shared_address(stage) + fm_swizzle<WIDTH>(line() * WIDTH + 2 * term());
    if (k < job.depth) {
      left.at_term(job, k + term(), [&](int i, const void *from, bool inside) {
        fm_copy_16(to + i * APART * WIDTH, from, inside);
      });
      right.at_term(job, k + term(), [&](int i, const void *from, bool inside) {
        fm_copy_16(to + (ROWS + i * APART) * WIDTH, from, inside);
      });
    }
    fm_commit_copies();
  }
};

template <fm_dtype TYPE, int VALUES>
FM_DEVICE void start_stage(float (&sums)[VALUES], const void *stage) {
  const fm_matrix<WIDTH> left(fm_shared_address(stage) + fm_warpgroup_index() * (ROWS / 2) * WIDTH);
  const fm_matrix<WIDTH> right(fm_shared_address(stage) + ROWS * WIDTH);
  fm_wgmma_begin();
#pragma unroll
  for (int byte = 0; byte < WIDTH; byte += 2 * FM_TILE)
    if constexpr (VALUES == 64)
      fm_wgmma_n128<TYPE>(sums, left.at(byte), right.at(byte), true);
    else
      fm_wgmma_square<false, false, TYPE>(sums, left.at(byte), right.at(byte), true);
  fm_wgmma_commit();
}

template <int COLUMNS>
FM_DEVICE void finish(const fm_product_job &job, shared_layout<COLUMNS> &shared,
                      const float (&sums)[COLUMNS / 2]) {
  using place = fm_product_block<ROWS, COLUMNS>;
  constexpr int ACROSS = COLUMNS / FM_RESULT_RUN, DOWN = THREADS / ACROSS;
  const place at(job);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < COLUMNS / 2; i += 2)
    *(float2 *)&shared.results
         .sums[fm_wave_index() * FM_TILE + fm_tile_row(i % 4)][i / 4 * 8 + fm_tile_column(0)] =
        make_float2(sums[i], sums[i + 1]);
  shared.results.offsets.fill(job, at);
  __syncthreads();
#pragma unroll 1
  for (int row = (int)threadIdx.x / ACROSS; row < ROWS; row += DOWN * FINISHED_ROWS) {
    fm_result_runs<place, FINISHED_ROWS> results = {
        job, shared.results.offsets, row, DOWN, (int)threadIdx.x % ACROSS * FM_RESULT_RUN, {}};
#pragma unroll
    for (int i = 0; i < FINISHED_ROWS; i++) {
      const float4 run = *(const float4 *)&shared.results.sums[row + i * DOWN][results.column];
      results.runs[i] = {{run.x, run.y, run.z, run.w}};
    }
    results.finish(at);
  }
}

template <fm_dtype TYPE, int COLUMNS>
__global__ __launch_bounds__(THREADS, 2) void multiply(const __grid_constant__ fm_product_job job) {
  auto &shared = fm_shared<shared_layout<COLUMNS>>();
  const gatherer<COLUMNS> lines(job, fm_product_block<ROWS, COLUMNS>(job));
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; stage++)
    lines.fill(job, shared.stages[stage], stage * DEPTH);
  float sums[COLUMNS / 2] = {};
  fm_ring<STAGES> ring;
  for (int k = 0; k < job.depth; k += DEPTH, ring.advance()) {
    fm_wait_for_older_copies<STAGES - 2>();
    fm_fence_async_proxy();
    __syncthreads();
    start_stage<TYPE>(sums, shared.stages[ring.slot]);
    lines.fill(job, shared.stages[ring.slot ? ring.slot - 1 : STAGES - 1],
               k + (STAGES - 1) * DEPTH);
    fm_wgmma_wait(sums);
  }
  finish<COLUMNS>(job, shared, sums);
}

template <int COLUMNS> fm_status launch(const fm_product_job &job, const fm_exec *exec) {
  return fm_launch(job.p.type == FM_BF16 ? multiply<FM_BF16, COLUMNS> : multiply<FM_F16, COLUMNS>,
                   {job.blocks(ROWS, COLUMNS), THREADS, sizeof(shared_layout<COLUMNS>)}, exec, job);
}

fm_status run(const void *problem, const fm_exec *exec) {
  fm_product_job job;
  FM_TRY(fm_prepare_product_job(problem, exec, &job));
  const bool fills_gpu = job.blocks(ROWS, 128) >= (unsigned)exec->gpu_processors;
  return job.columns > 64 && fills_gpu ? launch<128>(job, exec) : launch<64>(job, exec);
}

} // namespace

const fm_kernel fm_tensor_product_sm90 = {"tensor_product.sm90", FM_BACKEND_SM90,
                                          fm_product_objection_on_sm90, fm_product_job_workspace,
                                          run};
