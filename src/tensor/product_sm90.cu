/* Products of tensors on Hopper, as an implicit GEMM. A CTA has a tile of 128 rows, half for each
 * of two warpgroups, by 64 or 128 columns. All its threads gather lines by cp.async into a pipeline
 * of 3 or 4 stages. Two CTAs share an SM, so that one runs wgmma while the other waits, or is in
 * its prologue or epilogue. Issue slots are scarce, so one thread computes each address for all.
 * Bound by shared-memory bandwidth. */
#include "gpu/launch.cuh"
#include "sm90/cp_async.cuh"
#include "sm90/wgmma.cuh"
#include "tensor/epilogue.cuh"
#include "tensor/lines.cuh"

namespace {

constexpr int THREADS = 2 * FM_WARPGROUP;
constexpr int ROWS = 128;
constexpr int WIDTH = 128, DEPTH = WIDTH / 2; /* of a line of a stage, in bytes and in terms */
constexpr int PER_LINE = DEPTH / FM_TERM_RUN, APART = THREADS / PER_LINE;
constexpr int EPILOGUE_ROWS = 8; /* by a thread at a time */

constexpr int TABLE_TERMS = 8 * DEPTH;

template <int COLUMNS> struct shared_layout {
  static constexpr int STAGES = COLUMNS == 64 ? 4 : 3;
  union {
    uint8_t stages[STAGES][ROWS + COLUMNS][WIDTH];
    float acc[ROWS][COLUMNS + 8];
    uint16_t rounded_acc[ROWS][COLUMNS + 8];
  };
  fm_coord terms[2 * TABLE_TERMS / FM_TERM_RUN]; /* one half is read while the other is written */
  fm_result_offsets<fm_product_tile<ROWS, COLUMNS>> offsets;

  /* They are read before that stage is first filled. */
  __device__ __forceinline__ fm_coord *lines() { return (fm_coord *)stages[STAGES - 1]; }

  __device__ __forceinline__ void list_terms(const fm_product_job &job, int first) {
    if (threadIdx.x < TABLE_TERMS / FM_TERM_RUN)
      terms[first % (2 * TABLE_TERMS) / FM_TERM_RUN + threadIdx.x] =
          fm_term_coord<uint16_t>(job, first + (int)threadIdx.x * FM_TERM_RUN);
  }
};

template <int COLUMNS> struct gatherer {
  fm_coord left[ROWS / APART];
  const char *right[COLUMNS / APART];

  FM_DEVICE int line() { return (int)(threadIdx.x / PER_LINE); }
  FM_DEVICE int run() { return (int)(threadIdx.x % PER_LINE); }

  __device__ __forceinline__ explicit gatherer(const fm_coord *lines) {
#pragma unroll
    for (int i = 0; i < ROWS / APART; i++)
      left[i] = lines[line() + i * APART];
#pragma unroll
    for (int i = 0; i < COLUMNS / APART; i++)
      right[i] = lines[ROWS + line() + i * APART].plus<char>(run() * 16);
  }

  __device__ __forceinline__ void fill(const fm_product_job &job, shared_layout<COLUMNS> &shared,
                                       int stage, unsigned k, int end) const {
    const uint32_t to =
        fm_shared_address(shared.stages[stage]) + fm_swizzle<WIDTH>(line() * WIDTH + run() * 16);
    if ((int)k < end) {
      const fm_coord term = shared.terms[k % (2 * TABLE_TERMS) / FM_TERM_RUN + run()];
#pragma unroll
      for (int i = 0; i < ROWS / APART; i++)
        fm_cp_async_16(to + i * APART * WIDTH, left[i].plus<char>(term.address),
                       left[i].is_inside(job, term));
#pragma unroll
      for (int i = 0; i < COLUMNS / APART; i++)
        fm_cp_async_16(to + (ROWS + i * APART) * WIDTH, right[i] + 2 * k,
                       (int)k + run() * FM_TERM_RUN < job.depth);
    }
    fm_cp_async_commit();
  }
};

template <fm_dtype TYPE, int VALUES>
FM_DEVICE void issue_wgmma(float (&acc)[VALUES], const void *stage) {
  const fm_smem_desc<WIDTH> left(fm_shared_address(stage) +
                                 fm_warpgroup_index() * (ROWS / 2) * WIDTH);
  const fm_smem_desc<WIDTH> right(fm_shared_address(stage) + ROWS * WIDTH);
  fm_wgmma_fence();
#pragma unroll
  for (int byte = 0; byte < WIDTH; byte += 2 * FM_TILE)
    if constexpr (VALUES == 64)
      fm_wgmma_n128<TYPE>(acc, left.at(byte), right.at(byte), true);
    else
      fm_wgmma_n64<false, false, TYPE>(acc, left.at(byte), right.at(byte), true);
  fm_wgmma_commit();
}

template <fm_dtype TYPE, int COLUMNS>
FM_DEVICE void store_plainly(const fm_product_job &job, shared_layout<COLUMNS> &shared,
                             const fm_product_tile<ROWS, COLUMNS> &at,
                             const float (&acc)[COLUMNS / 2]) {
  constexpr int ACROSS = COLUMNS / FM_TERM_RUN;
  const int top = fm_warp_index() * FM_TILE;
#pragma unroll
  for (int piece = 0; piece < COLUMNS / FM_TILE; piece++) {
    fm_mma_fragment rounded;
#pragma unroll
    for (int i = 0; i < 4; i++)
      rounded.pairs[i] = fm_narrow_pair(TYPE, acc[8 * piece + 2 * i], acc[8 * piece + 2 * i + 1]);
    fm_stmatrix(
        fm_shared_address(
            &shared.rounded_acc[top + fm_lane() % 16][piece * FM_TILE + fm_lane() / 16 * 8]),
        rounded);
  }
  fm_warp_sync();
  const int column = fm_lane() % ACROSS * FM_TERM_RUN;
  uint16_t *out = (uint16_t *)job.p.tensors[FM_OUT].data + shared.offsets.columns[0][column];
#pragma unroll
  for (int i = 0; i < FM_TILE; i += FM_WARP_SIZE / ACROSS)
    if (const int row = top + i + fm_lane() / ACROSS;
        at.row + row < job.rows && at.column + column < job.columns)
      *(uint4 *)&out[shared.offsets.rows[0][row]] =
          *(const uint4 *)&shared.rounded_acc[row][column];
}

template <int COLUMNS>
FM_DEVICE void epilogue(const fm_product_job &job, shared_layout<COLUMNS> &shared,
                        const fm_product_tile<ROWS, COLUMNS> &at, const float (&acc)[COLUMNS / 2]) {
  constexpr int ACROSS = COLUMNS / FM_RESULT_RUN, DOWN = FM_WARP_SIZE / ACROSS;
  const int top = fm_warp_index() * FM_TILE;
#pragma unroll
  for (int i = 0; i < COLUMNS / 2; i += 2)
    *(float2 *)&shared.acc[top + fm_tile_row(i % 4)][i / 4 * 8 + fm_tile_column(0)] =
        make_float2(acc[i], acc[i + 1]);
  fm_warp_sync();
#pragma unroll 1
  for (int row = top + fm_lane() / ACROSS; row < top + FM_TILE; row += DOWN * EPILOGUE_ROWS) {
    fm_result_runs<fm_product_tile<ROWS, COLUMNS>, EPILOGUE_ROWS> results = {
        job, shared.offsets, row, DOWN, fm_lane() % ACROSS * FM_RESULT_RUN, {}};
#pragma unroll
    for (int i = 0; i < EPILOGUE_ROWS; i++) {
      const float4 run = *(const float4 *)&shared.acc[row + i * DOWN][results.column];
      results.runs[i] = {{run.x, run.y, run.z, run.w}};
    }
    results.epilogue(at);
  }
}

/* Prefetches the start and the middle of each row of the addend, which is as large as out. */
template <int COLUMNS>
FM_DEVICE void prefetch_addend(const fm_product_job &job, const shared_layout<COLUMNS> &shared) {
  constexpr int TENSOR = FM_ADDEND - FM_OUT;
  const fm_strided &addend = job.p.tensors[FM_ADDEND];
  if (job.in_runs >> FM_ADDEND & 1)
    fm_with_width(addend.dtype, [&](auto element) {
      fm_prefetch((const decltype(element) *)addend.data +
                  shared.offsets.rows[TENSOR][threadIdx.x / 2] +
                  shared.offsets.columns[TENSOR][threadIdx.x % 2 * COLUMNS / 2]);
    });
}

template <fm_dtype TYPE, int COLUMNS>
__global__ __launch_bounds__(THREADS, 2) void multiply(const __grid_constant__ fm_product_job job) {
  constexpr int STAGES = shared_layout<COLUMNS>::STAGES;
  auto &shared = fm_shared<shared_layout<COLUMNS>>();
  const fm_product_tile<ROWS, COLUMNS> at(job);
  const int thread = (int)threadIdx.x;
  if (thread < ROWS + COLUMNS)
    shared.lines()[thread] = fm_line_coord<uint16_t>(
        job, thread < ROWS, at.batch, thread < ROWS ? at.row + thread : at.column + thread - ROWS);
  const int first = job.split.first(), end = job.split.end();
  shared.list_terms(job, first);
  __syncthreads();
  const gatherer<COLUMNS> lines(shared.lines());
  fm_grid_dependency_sync();
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; stage++)
    lines.fill(job, shared, stage, first + stage * DEPTH, end);
  shared.offsets.fill(job, at);
  __syncthreads();
  prefetch_addend(job, shared);

  float acc[COLUMNS / 2] = {};
  fm_pipeline_state<STAGES> pipeline;
  for (int k = first; k < end; k += DEPTH, pipeline.advance()) {
    fm_cp_async_wait<STAGES - 2>();
    fm_fence_async_proxy();
    __syncthreads();
    issue_wgmma<TYPE>(acc, shared.stages[pipeline.stage]);
    lines.fill(job, shared, pipeline.stage ? pipeline.stage - 1 : STAGES - 1,
               k + (STAGES - 1) * DEPTH, end);
    if (k % TABLE_TERMS == 0 && k + TABLE_TERMS < end)
      shared.list_terms(job, k + TABLE_TERMS);
    fm_wgmma_wait(acc);
  }
  __syncthreads();
  if (job.is_plain)
    store_plainly<TYPE>(job, shared, at, acc);
  else
    epilogue(job, shared, at, acc);
}

template <int COLUMNS> fm_status launch(const fm_product_job &job, const fm_exec *exec) {
  return fm_launch(job.p.type == FM_BF16 ? multiply<FM_BF16, COLUMNS> : multiply<FM_F16, COLUMNS>,
                   {job.ctas(ROWS, COLUMNS), THREADS, sizeof(shared_layout<COLUMNS>), true}, exec,
                   job);
}

fm_status launch_any(const fm_product_job &job, const fm_exec *exec) {
  const bool fills_gpu = job.ctas(ROWS, 128).x >= (unsigned)exec->num_sms;
  return job.columns > 64 && fills_gpu ? launch<128>(job, exec) : launch<64>(job, exec);
}

fm_status run(const void *problem, const fm_exec *exec) {
  return fm_run_product_job(problem, exec, launch_any);
}

} // namespace

const fm_kernel fm_tensor_product_sm90 = {"tensor_product.sm90", FM_BACKEND_SM90,
                                          fm_product_sm90_cannot_implement,
                                          fm_product_job_workspace, run};
