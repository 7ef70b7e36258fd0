/* The weighted sum of each token's rows on any GPU. A warp takes a piece of a token, and a lane
 * issues 16-byte loads from eight rows before it sums any. Bound by memory bandwidth. */
#include "gpu/convert.cuh"
#include "moe/block.cuh"
#include "moe/unpermute.h"

namespace {

constexpr int IN_FLIGHT = 8;
constexpr int CTAS_PER_SM = 4;

constexpr __host__ __device__ int step_of(fm_dtype dtype) { return dtype == FM_F32 ? 4 : 8; }

/* A row that is left out counts as zeros with weight 0, which changes no bit of a sum that began at
 * +0. */
template <fm_dtype TYPE, bool WHOLE, int N>
FM_DEVICE void add_rows(const fm_unpermute_problem &p, int64_t token, int first_choice, int first,
                        fm_lane_floats<N> &sums) {
  using codes = fm_lane_codes<TYPE, N>;
  const int choice = first_choice + fm_lane() % IN_FLIGHT;
  const int own_row = choice < p.choices ? fm_unpermute_row(&p, token, choice) : -1;
  const float given = choice < p.choices ? fm_float_or(&p.weights, token, choice, 1) : 0;
  const float own_weight = own_row < 0 ? 0 : given;
  codes rows[IN_FLIGHT] = {};
#pragma unroll
  for (int j = 0; j < IN_FLIGHT; j++) {
    const int row = fm_shuffle(own_row, j);
    if (row >= 0 && first < p.width)
      rows[j] = codes::template load<WHOLE>(
          (const typename codes::element *)p.x.data + row * p.x.stride[0], first, p.width - first);
  }
#pragma unroll
  for (int j = 0; j < IN_FLIGHT; j++) {
    const float weight = fm_shuffle(own_weight, j);
    const fm_lane_floats<N> x = rows[j].widen();
#pragma unroll
    for (int i = 0; i < N; i++)
      sums.at[i] += fm_rounded_product(weight, x.at[i]);
  }
}

template <bool WHOLE, int N>
FM_DEVICE void epilogue(const fm_unpermute_problem &p, int64_t token, int first,
                        fm_lane_floats<N> &sums) {
  const int count = p.width - first;
  if (p.addend.data) {
    const auto x =
        fm_load_floats<WHOLE, N>(fm_at(&p.addend, token, 0), p.addend.dtype, first, count);
#pragma unroll
    for (int i = 0; i < N; i++)
      sums.at[i] += x.at[i];
  }
  fm_store_floats<WHOLE>(fm_at(&p.out, token, 0), p.out.dtype, first, count, sums);
}

/* WHOLE requires aligned rows of whole steps, and at most FM_LONGEST_CHAIN choices. */
template <fm_dtype TYPE, bool WHOLE>
__global__ __launch_bounds__(FM_PIECE_THREADS,
                             WHOLE ? CTAS_PER_SM : 1) void sum_rows(const fm_unpermute_problem p,
                                                                    const int64_t pieces) {
  constexpr int STEP = step_of(TYPE);
  fm_grid_dependency_sync();
  for (int64_t piece = fm_first_piece(); piece < p.tokens * pieces; piece += fm_piece_step()) {
    const int64_t token = fm_quotient(piece, pieces);
    const int first = ((int)(piece - token * pieces) * FM_WARP_SIZE + fm_lane()) * STEP;
    fm_lane_floats<STEP> sums = {};
    double totals[STEP] = {};
#pragma unroll 1
    for (int choice = 0; choice < p.choices; choice += IN_FLIGHT) {
      if (!WHOLE && choice % FM_LONGEST_CHAIN == 0)
#pragma unroll
        for (int i = 0; i < STEP; i++) {
          totals[i] += sums.at[i];
          sums.at[i] = 0;
        }
      add_rows<TYPE, WHOLE>(p, token, choice, first, sums);
    }
    if (!WHOLE)
#pragma unroll
      for (int i = 0; i < STEP; i++)
        sums.at[i] = (float)(totals[i] + sums.at[i]);
    if (first < p.width)
      epilogue<WHOLE>(p, token, first, sums);
  }
}

template <fm_dtype TYPE> auto kernel_for(bool whole) {
  return whole ? sum_rows<TYPE, true> : sum_rows<TYPE, false>;
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_unpermute_problem &p = *(const fm_unpermute_problem *)problem;
  const int step = step_of(p.x.dtype);
  const bool whole = p.choices <= FM_LONGEST_CHAIN && p.width % step == 0 &&
                     fm_rows_aligned(&p.x, 1, 16) && fm_rows_aligned(&p.addend, 1, 16) &&
                     fm_rows_aligned(&p.out, 1, 16);
  const auto kernel = p.x.dtype == FM_F32    ? kernel_for<FM_F32>(whole)
                      : p.x.dtype == FM_BF16 ? kernel_for<FM_BF16>(whole)
                                             : kernel_for<FM_F16>(whole);
  const int64_t pieces = fm_ceil_div(p.width, FM_WARP_SIZE * step);
  return fm_launch(kernel, fm_piece_grid(p.tokens * pieces), exec, p, pieces);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_moe_unpermute_gpu = {"moe_unpermute.gpu", FM_BACKEND_GPU, nullptr,
                                                     nullptr, run};
