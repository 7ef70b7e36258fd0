/* A convolution in which each channel is a group, and so multiplies no matrices. A CTA has 128
 * positions by 64 channels. A thread accumulates 4 channels at 8 positions, and takes the filter a
 * tap at a time. Bound by instruction issue. */
#include "gpu/launch.cuh"
#include "tensor/epilogue.cuh"
#include "tensor/lines.cuh"

namespace {

constexpr int THREADS = 256, POSITIONS = 8;
constexpr int ACROSS = 16, APART = THREADS / ACROSS;
using cta_tile = fm_product_tile<APART * POSITIONS, ACROSS * FM_RESULT_RUN>;

template <fm_dtype TYPE>
__global__ __launch_bounds__(THREADS, 2) void filter(const __grid_constant__ fm_product_job given) {
  const fm_product_job &job = fm_in_place(given);
  using codes = fm_lane_codes<TYPE, FM_RESULT_RUN>;
  using element = typename codes::element;
  __shared__ fm_result_offsets<cta_tile> offsets;
  __shared__ fm_coord all_lines[cta_tile::ROWS];
  fm_grid_dependency_sync();
  const cta_tile at(job);
  offsets.fill(job, at);
  if (threadIdx.x < cta_tile::ROWS)
    all_lines[threadIdx.x] = fm_line_coord<element>(job, true, 0, at.row + (int)threadIdx.x);
  __syncthreads();
  fm_result_runs<cta_tile, POSITIONS> acc = {
      job, offsets, (int)threadIdx.x / ACROSS, APART, (int)threadIdx.x % ACROSS * FM_RESULT_RUN,
      {}};
  const int channel = at.column + acc.column;
  if (channel >= job.columns)
    return;
  fm_coord lines[POSITIONS];
#pragma unroll
  for (int i = 0; i < POSITIONS; i++)
    lines[i] = all_lines[acc.row + i * APART];
  const int64_t pitch = fm_round_up(job.columns, FM_TERM_RUN);
  const element *weights =
      (const element *)job.p.tensors[FM_RIGHT].data + job.split.first() * pitch + channel;
#pragma unroll 1
  for (int tap = job.split.first(); tap < job.split.end(); tap++, weights += pitch) {
    codes x[POSITIONS] = {};
    const fm_coord term = fm_term_coord<element>(job, tap);
    const int64_t bytes = term.address + channel * (int64_t)sizeof(element);
#pragma unroll
    for (int i = 0; i < POSITIONS; i++)
      if (lines[i].is_inside(job, term))
        x[i] = *lines[i].template plus<codes>(bytes);
    const fm_result_run weight = codes::template load<true>(weights, 0, FM_RESULT_RUN).widen();
#pragma unroll
    for (int i = 0; i < POSITIONS; i++)
#pragma unroll
      for (int j = 0; j < FM_RESULT_RUN; j++)
        acc.runs[i].at[j] = fmaf(x[i].widen().at[j], weight.at[j], acc.runs[i].at[j]);
  }
  acc.epilogue(at);
}

} // namespace

fm_status fm_run_depthwise(const fm_product_job &job, const fm_exec *exec) {
  const auto narrow = job.p.type == FM_BF16 ? filter<FM_BF16> : filter<FM_F16>;
  return fm_launch(job.p.type == FM_F32 ? filter<FM_F32> : narrow,
                   {job.ctas(cta_tile::ROWS, cta_tile::COLUMNS), THREADS, 0, true}, exec, job);
}
