/* SwiGLU on any GPU. A lane takes 16 gates and their ups, so 8 lanes share a scale. The warps of a
 * persistent grid stride over the pieces of all groups' valid rows, so that neither unused rows nor
 * uneven groups cost time. Bound by memory bandwidth. */
#include "gpu/convert.cuh"
#include "moe/block.cuh"
#include "moe/gate.cuh"

namespace {

constexpr int STEP = FM_LANE_ACTIVATIONS;
constexpr int CTAS_PER_SM = 4;

template <fm_dtype TYPE, bool INTERLEAVED>
FM_DEVICE fm_lane_floats<STEP> activations(const fm_swiglu_problem &p, const void *x, int first) {
  const int count = p.width - first;
  fm_lane_floats<STEP> values;
  if constexpr (INTERLEAVED) {
    const auto pairs = fm_lane_codes<TYPE, 2 * STEP>::load(x, 2 * first, 2 * count).widen();
#pragma unroll
    for (int i = 0; i < STEP; i++)
      values.at[i] = fm_gate(p.gating, pairs.at[2 * i], pairs.at[2 * i + 1]);
  } else {
    const auto gate_codes = fm_lane_codes<TYPE, STEP>::load(x, first, count);
    const auto ups = fm_lane_codes<TYPE, STEP>::load(x, p.width + first, count).widen();
    const auto gates = gate_codes.widen();
#pragma unroll
    for (int i = 0; i < STEP; i++)
      values.at[i] = fm_gate(p.gating, gates.at[i], ups.at[i]);
  }
  return values;
}

template <fm_dtype TYPE, bool INTERLEAVED>
FM_DEVICE void activate_piece(const fm_swiglu_problem &p, int group, int row, int first) {
  const auto values = activations<TYPE, INTERLEAVED>(p, fm_at(&p.x, group, row), first);
  void *out = fm_at(&p.out, group, row);
  if (p.out.dtype == FM_E4M3)
    fm_lane_block::encode(values, p.power_of_two)
        .store(out, fm_at(&p.scales, group, row), p.scales.stride[2], first, p.width);
  else
    fm_store_floats<false>(out, p.out.dtype, first, p.width - first, values);
}

/* fm_swiglu_rows, or 0 past the last group. The warp shares the search for the largest end. */
FM_DEVICE int rows_of(const fm_swiglu_problem &p, int group) {
  uint32_t rows =
      group < max(p.groups, p.ends) ? fm_length_or(&p.counts, group, p.rows, p.rows) : 0;
  if (!p.ends)
    return (int)rows;
  for (int i = group + FM_WARP_SIZE; i < p.ends; i += FM_WARP_SIZE)
    rows = max(rows, (uint32_t)fm_length_or(&p.counts, i, p.rows, 0));
  rows = fm_warp_max(rows);
  return group == 0 ? (int)rows : 0;
}

template <fm_dtype TYPE, bool INTERLEAVED>
__global__ __launch_bounds__(FM_PIECE_THREADS, CTAS_PER_SM) void activate(const fm_swiglu_problem p,
                                                                          const int64_t pieces) {
  fm_grid_dependency_sync();
  int64_t piece = fm_first_piece();
  for (int first_group = 0; first_group < p.groups; first_group += FM_WARP_SIZE) {
    const int own_group = first_group + fm_lane();
    const int rows = rows_of(p, own_group);
    const int rows_through = fm_warp_scan(rows);
    const int64_t end = fm_shuffle(rows_through, FM_WARP_SIZE - 1) * pieces;
    for (; piece < end; piece += fm_piece_step()) {
      const int row = (int)fm_quotient(piece, pieces);
      const int owner = fm_warp_count(rows_through <= row);
      activate_piece<TYPE, INTERLEAVED>(
          p, first_group + owner, row - fm_shuffle(rows_through - rows, owner),
          ((int)(piece - row * pieces) * FM_WARP_SIZE + fm_lane()) * STEP);
    }
    piece -= end;
  }
}

template <fm_dtype TYPE> auto kernel_for(bool interleaved) {
  return interleaved ? activate<TYPE, true> : activate<TYPE, false>;
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_swiglu_problem &p = *(const fm_swiglu_problem *)problem;
  const int64_t pieces = fm_ceil_div(p.width, FM_WARP_SIZE * STEP);
  const auto choose = p.x.dtype == FM_BF16  ? kernel_for<FM_BF16>
                      : p.x.dtype == FM_F16 ? kernel_for<FM_F16>
                                            : kernel_for<FM_F32>;
  return fm_launch(choose(p.interleaved),
                   fm_piece_grid(pieces * p.groups * p.rows, CTAS_PER_SM * exec->num_sms), exec, p,
                   pieces);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_swiglu_gpu = {"swiglu.gpu", FM_BACKEND_GPU, nullptr, nullptr, run};
