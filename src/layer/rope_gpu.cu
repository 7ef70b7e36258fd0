/* RoPE on any GPU, as in rope.cuh. A few tokens of plain bf16 in neighbouring pairs have a kernel
 * of their own, with a thread for each run. */
#include "layer/rope.cuh"

namespace {

using namespace fm_rope_teams;

constexpr int FEW_THREADS = 128;
constexpr int FEW_RUNS = 4096; /* for each SM: two waves */

template <bool USUAL, int HEADS, bool NORMALIZES>
__global__ __launch_bounds__(THREADS) void rotate_all(const fm_rope_problem p, const teams t) {
  rotate_heads<USUAL, HEADS, NORMALIZES>(p, t, blockIdx.x);
}

struct few_tokens {
  const uint16_t *x;
  const float *cos, *sin;
  const void *positions;
  uint16_t *out;
  int32_t x_pitches[2], out_pitches[2], table_pitch, position_pitch;
  int32_t heads, dim, head_bits; /* log2 of a head's threads */
  int32_t rope_start, rope_dim, table_rows;
  fm_dtype position_type;
  float sign;
};

__global__ __launch_bounds__(FEW_THREADS) void rotate_few(const few_tokens p) {
  using run = fm_run<true>;
  const int64_t token = blockIdx.x;
  const int thread = (int)(blockIdx.y * FEW_THREADS + threadIdx.x);
  const int head = thread >> p.head_bits;
  const int first = (thread - (head << p.head_bits)) * FM_RUN;
  fm_grid_dependency_sync();
  if (head >= p.heads || first >= p.dim)
    return;

  run x = run::load(p.x + token * p.x_pitches[0], FM_BF16, head * p.x_pitches[1] + first, FM_RUN);
  const int position = p.positions
                           ? fm_load_index(p.positions, p.position_type, token * p.position_pitch)
                           : (int)token;
  if (const uint32_t d = first - p.rope_start; (uint32_t)position >= (uint32_t)p.table_rows) {
    x = fm_filled_run<true>(fm_rope_filler(position), FM_BF16);
  } else if (d < (uint32_t)p.rope_dim) {
    const int64_t at = (int64_t)position * p.table_pitch + d / 2;
    const auto cos = fm_lane_codes<FM_F32, FM_RUN / 2>::load<true>(p.cos + at, 0, FM_RUN).widen();
    const auto sin = fm_lane_codes<FM_F32, FM_RUN / 2>::load<true>(p.sin + at, 0, FM_RUN).widen();
    fm_run_floats y = x.widen();
#pragma unroll
    for (int i = 0; i < FM_RUN; i += 2)
      turn_pair(y.at[i], y.at[i + 1], cos.at[i / 2], sin.at[i / 2] * p.sign);
    x = run::rounding(y, FM_BF16);
  } else if (p.out == p.x) {
    return;
  }
  x.store(p.out + token * p.out_pitches[0], FM_BF16, head * p.out_pitches[1] + first, FM_RUN);
}

bool suits_few(const fm_rope_problem &p, const fm_exec *exec) {
  return p.interleaved && !p.normalizes && !p.out.block_bits && p.cos.dtype == FM_F32 &&
         p.cos.stride[0] == p.sin.stride[0] && fm_rows_aligned(&p.cos, 1, 16) &&
         fm_rows_aligned(&p.sin, 1, 16) &&
         fm_have_small_strides(p.heads, {&p.x, &p.out.values, &p.cos, &p.positions}) &&
         (int64_t)p.tokens * p.heads * p.dim / FM_RUN <= FEW_RUNS * exec->num_sms;
}

fm_status launch_few(const fm_rope_problem &p, const fm_exec *exec) {
  const fm_view &out = p.out.values;
  const few_tokens args = {(const uint16_t *)p.x.data,
                           (const float *)p.cos.data,
                           (const float *)p.sin.data,
                           p.positions.data,
                           (uint16_t *)out.data,
                           {(int32_t)p.x.stride[0], (int32_t)p.x.stride[1]},
                           {(int32_t)out.stride[0], (int32_t)out.stride[1]},
                           (int32_t)p.cos.stride[0],
                           (int32_t)p.positions.stride[0],
                           p.heads,
                           p.dim,
                           fm_bits_to_hold(p.dim / FM_RUN),
                           p.rope_start,
                           p.rope_dim,
                           p.table_rows,
                           p.positions.dtype,
                           p.sign};
  const dim3 ctas((unsigned)p.tokens,
                  (unsigned)fm_ceil_div(p.heads << args.head_bits, FEW_THREADS));
  return fm_launch(rotate_few, {ctas, FEW_THREADS, 0, true}, exec, args);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_rope_problem &p = *(const fm_rope_problem *)problem;
  const plan by(p, true, exec);
  if (by.usual && suits_few(p, exec))
    return launch_few(p, exec);
  const auto kernel = by.kernel(p.normalizes, [](auto usual, auto heads, auto normalizes) {
    return rotate_all<usual.value, heads.value, normalizes.value>;
  });
  return fm_launch(kernel, {dim3(by.ctas), THREADS, 0, true}, exec, p, by.of);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_rope_gpu = {"rope.gpu", FM_BACKEND_GPU, nullptr, nullptr, run};
