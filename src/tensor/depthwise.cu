/* A convolution in which each channel is a group, and so multiplies no matrices. A thread has a run
 * of channels at a few positions, and takes the filter a tap at a time. Bound by the instruction
 * rate. */
#include "gpu/launch.cuh"
#include "tensor/epilogue.cuh"
#include "tensor/lines.cuh"

namespace {

constexpr int THREADS = 256, POSITIONS = 8;
constexpr int ACROSS = 16, APART = THREADS / ACROSS;
using place = fm_product_block<APART * POSITIONS, ACROSS * FM_RESULT_RUN>;

template <fm_dtype TYPE>
__global__ __launch_bounds__(THREADS, 2) void filter(const __grid_constant__ fm_product_job job) {
  using codes = fm_lane_codes<TYPE, FM_RESULT_RUN>;
  using element = typename codes::element;
  __shared__ fm_result_offsets<place> offsets;
  const place at(job);
  offsets.fill(job, at);
  __syncthreads();
  fm_result_runs<place, POSITIONS> sums = {
      job, offsets, (int)threadIdx.x / ACROSS, APART, (int)threadIdx.x % ACROSS * FM_RESULT_RUN,
      {}};
  const int channel = at.column + sums.column;
  if (channel >= job.columns)
    return;
  const fm_lines<element, FM_LEFT, POSITIONS> lines(job, 0, at.row + sums.row, APART);
  const element *weights = (const element *)job.p.tensors[FM_RIGHT].data + channel;
#pragma unroll 1
  for (int tap = 0; tap < job.depth; tap++, weights += fm_round_up(job.columns, FM_TERM_RUN)) {
    codes x[POSITIONS] = {};
    lines.at_tap(job, tap, channel, [&](int i, const element *from, bool inside) {
      if (inside)
        x[i] = codes::template load<true>(from, 0, FM_RESULT_RUN);
    });
    const fm_result_run weight = codes::template load<true>(weights, 0, FM_RESULT_RUN).widen();
#pragma unroll
    for (int i = 0; i < POSITIONS; i++)
#pragma unroll
      for (int j = 0; j < FM_RESULT_RUN; j++)
        sums.runs[i].at[j] = fmaf(x[i].widen().at[j], weight.at[j], sums.runs[i].at[j]);
  }
  sums.finish(at);
}

} // namespace

fm_status fm_run_depthwise(const fm_product_job &job, const fm_exec *exec) {
  const auto narrow = job.p.type == FM_BF16 ? filter<FM_BF16> : filter<FM_F16>;
  return fm_launch(job.p.type == FM_F32 ? filter<FM_F32> : narrow,
                   {job.blocks(place::ROWS, place::COLUMNS), THREADS, 0}, exec, job);
}
