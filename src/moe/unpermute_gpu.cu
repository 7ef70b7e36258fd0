/* The weighted sum of each token's rows on any GPU. A wave takes a piece of a token, and a lane
 * asks for 16 bytes of eight rows before it sums any. Bound by memory bandwidth. */
#include "basic/run.cuh"
#include "moe/block.cuh"
#include "moe/unpermute.h"

namespace {

constexpr int IN_FLIGHT = 8;
constexpr int RESIDENT = 4; /* blocks on a processor */

constexpr __host__ __device__ int step_of(fm_dtype dtype) { return dtype == FM_F32 ? 4 : 8; }

/* A row that is left out counts as zeros with weight 0, which changes no bit of a sum that began at
 * +0. */
template <fm_dtype TYPE, bool WHOLE, int N>
FM_DEVICE void add_rows(const fm_unpermute_problem &p, int64_t token, int first_choice, int first,
                        fm_lane_floats<N> &sums) {
  using codes = fm_lane_codes<TYPE, N>;
  const int choice = first_choice + fm_lane() % IN_FLIGHT;
  const int own_row = choice < p.choices ? fm_unpermute_row(&p, token, choice) : -1;
  const float given = choice < p.choices ? fm_f32_or(&p.weights, token, choice, 1) : 0;
  const float own_weight = own_row < 0 ? 0 : given;
  codes rows[IN_FLIGHT] = {};
#pragma unroll
  for (int j = 0; j < IN_FLIGHT; j++) {
    const int row = fm_from_lane(own_row, j);
    if (row >= 0 && first < p.width)
      rows[j] = codes::template load<WHOLE>(
          (const typename codes::element *)p.x.data + row * p.x.stride[0], first, p.width - first);
  }
#pragma unroll
  for (int j = 0; j < IN_FLIGHT; j++) {
    const float weight = fm_from_lane(own_weight, j);
    const fm_lane_floats<N> x = rows[j].widen();
#pragma unroll
    for (int i = 0; i < N; i++)
      sums.at[i] += fm_rounded_product(weight, x.at[i]);
  }
}

template <bool WHOLE, int N>
FM_DEVICE void finish(const fm_unpermute_problem &p, int64_t token, int first,
                      fm_lane_floats<N> &sums) {
  const int count = p.width - first;
  if (p.addend.data) {
    const void *row = fm_at(&p.addend, token, 0);
    const fm_lane_floats<N> x =
        p.addend.dtype == FM_F32
            ? fm_lane_codes<FM_F32, N>::template load<WHOLE>(row, first, count).widen()
            : fm_lane_codes<FM_BF16, N>::template load<WHOLE>(row, first, count).widen();
#pragma unroll
    for (int i = 0; i < N; i++)
      sums.at[i] += x.at[i];
  }
  void *out = fm_at(&p.out, token, 0);
  if (p.out.dtype == FM_F32)
    fm_narrow<FM_F32>(sums).template store<WHOLE>((uint32_t *)out + first, count);
  else
    sums.to_bf16().template store<WHOLE>((uint16_t *)out + first, count);
}

/* WHOLE vouches for aligned rows of whole steps. */
template <fm_dtype TYPE, bool WHOLE>
__global__ __launch_bounds__(FM_PIECE_THREADS,
                             WHOLE ? RESIDENT : 1) void sum_rows(const fm_unpermute_problem p,
                                                                 const int64_t pieces) {
  constexpr int STEP = step_of(TYPE);
  fm_await_predecessor();
  for (int64_t piece = fm_first_piece(); piece < p.tokens * pieces; piece += fm_piece_step()) {
    const int64_t token = fm_quotient(piece, pieces);
    const int first = ((int)(piece - token * pieces) * FM_WAVE + fm_lane()) * STEP;
    fm_lane_floats<STEP> sums = {};
#pragma unroll 1
    for (int choice = 0; choice < p.choices; choice += IN_FLIGHT)
      add_rows<TYPE, WHOLE>(p, token, choice, first, sums);
    if (first < p.width)
      finish<WHOLE>(p, token, first, sums);
  }
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_unpermute_problem &p = *(const fm_unpermute_problem *)problem;
  const int step = step_of(p.x.dtype);
  const bool whole = p.width % step == 0 && fm_rows_aligned(&p.x, 1, 16) &&
                     fm_rows_aligned(&p.addend, 1, 16) && fm_rows_aligned(&p.out, 1, 16);
  const auto kernel = p.x.dtype == FM_F32
                          ? (whole ? sum_rows<FM_F32, true> : sum_rows<FM_F32, false>)
                          : (whole ? sum_rows<FM_BF16, true> : sum_rows<FM_BF16, false>);
  const int64_t pieces = fm_ceil_div(p.width, FM_WAVE * step);
  return fm_launch(kernel, fm_piece_grid(p.tokens * pieces), exec, p, pieces);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_moe_unpermute_gpu = {"moe_unpermute.gpu", FM_BACKEND_GPU, nullptr,
                                                     nullptr, run};
