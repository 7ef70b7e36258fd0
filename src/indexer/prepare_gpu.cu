/* Preparing q and k on any GPU. A team of adjacent lanes holds one vector in registers (see
 * prepare_steps.cuh). On large inputs a team takes several vectors, and prefetches the next while
 * it works on one. Bound by instruction issue, with memory bandwidth close behind. */
#include "gpu/launch.cuh"
#include "indexer/prepare_steps.cuh"

namespace {

using namespace fm_prepare_steps;

constexpr int THREADS = 128;
constexpr int CTAS_PER_SM = 5;
constexpr int MAX_STEPS = 8;

/* A team starts at one of tokens x heads vectors, and steps that many tokens or heads further. */
struct division {
  int tokens, heads;
  int steps;
  int lane_bits; /* log2 of a team's lanes */
};

FM_DEVICE void stage_norm(const fm_prepare_problem &p, norm_parameters &shared) {
  for (int d = (int)threadIdx.x; d < p.dim; d += THREADS) {
    shared.weight[d] = fm_prepare_element_or(&p.norm_weight, d, 1);
    shared.bias[d] = fm_prepare_element_or(&p.norm_bias, d, 0);
  }
  __syncthreads();
}

/* Teams that step OVER_HEADS keep their token's angles. Others read indices and angles at every
 * step, which is faster if their types are known to be USUAL. */
template <fm_dtype TYPE, class Team, bool OVER_HEADS, bool USUAL = false>
__global__ __launch_bounds__(THREADS, CTAS_PER_SM) void prepare(const fm_prepare_problem p,
                                                                const division by) {
  __shared__ norm_parameters shared;
  vector<Team> x(p);
  const int64_t team = ((int64_t)blockIdx.x * THREADS + threadIdx.x) >> by.lane_bits;
  const int64_t first_token = fm_quotient(team, by.heads);
  uint32_t token = first_token < by.tokens ? (uint32_t)first_token : p.tokens;
  int head = (int)(team - first_token * by.heads);
  const auto exists = [&] { return token < (uint32_t)p.tokens && head < p.heads; };

  using codes = fm_lane_codes<TYPE, RUN>;
  const auto *source =
      (const typename codes::element *)p.x.data + token * p.x.stride[0] + head * p.x.stride[1];
  codes loaded[Team::RUNS] = {};
  int position = 0;
  int slot = 0;
  const auto index_in = [&](const fm_view &view) {
    return fm_load_index(view.data, USUAL ? FM_I32 : view.dtype, token * view.stride[0]);
  };
  const fm_dtype angle_type = USUAL ? FM_F32 : p.cos.dtype;
  const auto load = [&](bool new_token) {
    if (!exists())
      return;
#pragma unroll
    for (int r = 0; r < Team::RUNS; r++)
      loaded[r] = codes::template load<Team::ALIGNED>(source, x.start(r), RUN);
    if (new_token)
      position = p.positions.data ? index_in(p.positions) : (int)token;
    if (!OVER_HEADS && p.slots.data)
      slot = index_in(p.slots);
  };
  load(true);
  if (p.norm)
    stage_norm(p, shared);
  rotation<Team> angles = {};
  if (OVER_HEADS)
    angles.load(p, x, position, angle_type);

#pragma unroll 1
  for (int step = 0; step < by.steps; step++) {
#pragma unroll
    for (int r = 0; r < Team::RUNS; r++)
      x.runs[r] = loaded[r].widen();
    if (!OVER_HEADS)
      angles.load(p, x, position, angle_type);
    if (p.norm)
      normalize(p, shared, x);
    angles.apply(p, x);
    const fm_prepare_target target = !exists() ? fm_prepare_target{}
                                     : !OVER_HEADS && p.slots.data
                                         ? fm_prepare_slot_target(&p, slot)
                                         : fm_prepare_dense_target(&p, (int32_t)token, head);

    /* Prefetch only now, as a wait for the angles would wait for these loads too. */
    token += OVER_HEADS ? 0 : by.tokens;
    head += OVER_HEADS ? by.heads : 0;
    source += OVER_HEADS ? by.heads * p.x.stride[1] : by.tokens * p.x.stride[0];
    load(!OVER_HEADS);
    if (p.hadamard_scale != 0)
      hadamard(x, p.hadamard_scale);
    store(p, x, target);
  }
}

bool is_aligned(const fm_prepare_problem &p) {
  const int64_t run_bytes = p.format == FM_KEYS_FP4   ? RUN / 2
                            : p.format == FM_KEYS_FP8 ? RUN
                                                      : 2 * RUN;
  return fm_rows_aligned(&p.x, 2, 16) && fm_rows_aligned(&p.cos, 1, 16) &&
         fm_rows_aligned(&p.sin, 1, 16) && fm_rows_aligned(&p.out, 2, run_bytes) &&
         ((uintptr_t)p.cache.data | p.cache.page_bytes) % run_bytes == 0;
}

template <fm_dtype TYPE> fm_status launch(const fm_prepare_problem &p, const fm_exec *exec) {
  const bool is_model = p.dim == 128 && (p.rope_dim == 0 || p.rope_dim == 64) && is_aligned(p);
  const bool over_heads = is_model && p.heads >= MAX_STEPS;
  const int lane_bits =
      __builtin_ctz(is_model ? model_team::lanes : p.dim / (general_team::RUNS * RUN));
  const int64_t filling = (int64_t)4 * CTAS_PER_SM * exec->num_sms * THREADS >> lane_bits;
  const int steps =
      1 << (63 - __builtin_clzll(fm_clamp((int64_t)p.tokens * p.heads / filling, 1, MAX_STEPS)));
  const division by = {(int)fm_ceil_div(p.tokens, over_heads ? 1 : steps),
                       (int)fm_ceil_div(p.heads, over_heads ? steps : 1), steps, lane_bits};
  const dim3 grid((unsigned)fm_ceil_div((int64_t)by.tokens * by.heads << lane_bits, THREADS));
  const bool is_usual =
      p.positions.dtype != FM_I64 && p.slots.dtype != FM_I64 && p.cos.element_size != 2;
  const auto kernel = over_heads             ? prepare<TYPE, model_team, true>
                      : is_model && is_usual ? prepare<TYPE, model_team, false, true>
                      : is_model             ? prepare<TYPE, model_team, false>
                                             : prepare<TYPE, general_team, false>;
  return fm_launch(kernel, {grid, THREADS, 0}, exec, p, by);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_prepare_problem &p = *(const fm_prepare_problem *)problem;
  return (p.x.dtype == FM_F32    ? launch<FM_F32>
          : p.x.dtype == FM_BF16 ? launch<FM_BF16>
                                 : launch<FM_F16>)(p, exec);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_indexer_prepare_gpu = {"indexer_prepare.gpu", FM_BACKEND_GPU,
                                                       nullptr, nullptr, run};
