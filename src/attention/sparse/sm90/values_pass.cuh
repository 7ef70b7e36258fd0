/* The second of two passes. A CTA has a few heads and a few panels of one query's columns, and goes
 * through all of its steps, so each output is the same chain of operations as in one pass. It takes
 * as many steps at a time as fill eight panels. TMA brings those, a warp exponentiates
 * eight heads of a step, and a warpgroup accumulates each panel, transposed. Bound by L2. */
#ifndef FM_ATTENTION_SPARSE_SM90_VALUES_PASS_CUH
#define FM_ATTENTION_SPARSE_SM90_VALUES_PASS_CUH

#include "attention/sparse/sm90/logits_pass.cuh"

namespace {

constexpr int VALUES_THREADS = 4 * FM_WARPGROUP;
constexpr int VALUES_WARPS = VALUES_THREADS / FM_WARP_SIZE;
constexpr int ROUND_PANELS = 8;

struct values_job {
  fm_sparse_problem p;
  stored_steps stored;
  int32_t warp_runs; /* how many runs of 16 keys a warp of the one pass adds up by itself */
};

struct values_shared {
  uint8_t values[STAGES][ROUND_PANELS][PANEL_BYTES]; /* by step, then by panel */
  /* These are by step, then by octet: one for each warp. */
  uint8_t probs[VALUES_WARPS][OCTET * WIDTH];
  float4 sums[VALUES_WARPS][FM_WARP_SIZE];
  alignas(16) float maxima[VALUES_WARPS][OCTET];
  alignas(16) float corrections[VALUES_WARPS][OCTET];
  fm_mbarrier full[STAGES];
};

/* A warp has TMA fill a stage with the CTA's panels of the steps from `first` on. */
template <int PANELS>
FM_DEVICE void load_values(const values_job &work, values_shared &shared, int stage, int first,
                           int steps) {
  constexpr int BYTES = PANELS * PANEL_BYTES;
  const int count = min(steps - first, ROUND_PANELS / PANELS);
  if (count <= 0 || !fm_elect_one())
    return;
  shared.full[stage].arrive_expect_tx(count * BYTES);
#pragma unroll 1
  for (int step = 0; step < count; step++)
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(fm_shared_address(shared.values[stage][step * PANELS])),
        "l"(work.stored.values_at((int)blockIdx.z, first + step).panels[blockIdx.x * PANELS]),
        "n"(BYTES), "r"(shared.full[stage].address())
        : "memory");
}

/* A warp's part of the softmax: eight heads, in one step of each round. */
template <int HEADS, int STEPS> struct octet_softmax {
  static constexpr int OCTETS = HEADS / OCTET;
  static_assert(STEPS * OCTETS <= VALUES_WARPS);
  const values_job &work;
  const int query, steps;
  const int warp = VALUES_WARPS - 1 - fm_uniform(fm_warp_index()); /* the first ones multiply */
  float4 logits[STEP_RUNS] = {}, next[STEP_RUNS] = {};
  fm_online_softmax<> softmax = {};
  float4 sums =
      {}; /* as the one pass's warps have them; only in the warps of a round's first step */

  __device__ __forceinline__ bool is_busy() const { return warp < STEPS * OCTETS; }
  __device__ __forceinline__ bool keeps_sums() const { return warp < OCTETS; }
  __device__ __forceinline__ int octet() const { return (int)blockIdx.y * OCTETS + warp % OCTETS; }

  __device__ __forceinline__ void fetch(int first_step) {
    const int step = first_step + warp / OCTETS;
    const bool exists = is_busy() && step < steps && octet() < work.stored.octets;
#pragma unroll
    for (int run = 0; run < STEP_RUNS; run++)
      next[run] = exists ? __ldcg(&work.stored.logits_at(query, step, octet()).of[run][fm_lane()])
                         : float4{-INFINITY, -INFINITY, -INFINITY, -INFINITY};
  }

  __device__ __forceinline__ void take_fetched() {
#pragma unroll
    for (int run = 0; run < STEP_RUNS; run++)
      logits[run] = next[run];
  }

  __device__ __forceinline__ void store_maxima(values_shared &shared) const {
    float lane_max = -INFINITY;
#pragma unroll
    for (const float4 &run : logits)
      lane_max = fmaxf(lane_max, fmaxf(fmaxf(run.x, run.y), fmaxf(run.z, run.w)));
    const float step_max = fm_row_max(lane_max);
    if (fm_lane() % 4 == 0)
      shared.maxima[warp][fm_lane() / 4] = step_max;
  }

  __device__ __forceinline__ void store_probs(values_shared &shared) {
    fm_online_softmax<> own;
    float own_max = 0;
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      const float step_max = shared.maxima[step * OCTETS + warp % OCTETS][fm_lane() / 4];
      if (step == warp / OCTETS) {
        own = softmax;
        own_max = step_max;
      }
      softmax.advance(new_shift(softmax, step_max));
    }
    const float correction = own.advance(new_shift(own, own_max));
    if (fm_lane() % 4 == 0)
      shared.corrections[warp][fm_lane() / 4] = correction;

    float of_run[STEP_RUNS];
#pragma unroll
    for (int run = 0; run < STEP_RUNS; run++) {
      float4 &p = logits[run];
      of_run[run] = exponentiate(p.x, p.y, p.z, p.w, own.shift());
    }
    const float half = of_run[0] + of_run[1];
    shared.sums[warp][fm_lane()] =
        work.warp_runs == 1   ? float4{of_run[0], of_run[1], of_run[2], of_run[3]}
        : work.warp_runs == 2 ? float4{half, of_run[2] + of_run[3], 0, 0}
                              : float4{half + of_run[2] + of_run[3], 0, 0, 0};
#pragma unroll
    for (int run = 0; run < STEP_RUNS; run += 2) {
      const float4 a = logits[run], b = logits[run + 1];
      const uint32_t offset = fm_lane() % 8 * WIDTH + run * FRAGMENT_WIDTH + fm_lane() / 8 * 16;
      fm_stmatrix(fm_shared_address(shared.probs[warp]) + fm_swizzle<WIDTH>(offset),
                  {{fm_pack_bf16(a.x, a.y), fm_pack_bf16(a.z, a.w), fm_pack_bf16(b.x, b.y),
                    fm_pack_bf16(b.z, b.w)}});
    }
  }

  __device__ __forceinline__ void add_sums(const values_shared &shared) {
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      const float correction = shared.corrections[step * OCTETS + warp][fm_lane() / 4];
      const float4 more = shared.sums[step * OCTETS + warp][fm_lane()];
      sums = {fm_rounded_product(sums.x, correction) + more.x,
              fm_rounded_product(sums.y, correction) + more.y,
              fm_rounded_product(sums.z, correction) + more.z,
              fm_rounded_product(sums.w, correction) + more.w};
    }
  }

  __device__ __forceinline__ void store_final_factors(float *factors) const {
    const auto total = [](float lane_sum) { return fm_quad_row::reduce(lane_sum, fm_plus{}); };
    const float row_sum = total(sums.x) + total(sums.y) + total(sums.z) + total(sums.w);
    const int head = octet() * OCTET + fm_lane() / 4;
    if (fm_lane() % 4 == 0)
      factors[warp * OCTET + fm_lane() / 4] =
          head < work.p.heads
              ? fm_sparse_finalize(work.p, query, head,
                                   {softmax.true_max, softmax.row_max, row_sum}, blockIdx.x == 0)
              : 0;
  }
};

/* The grid is (slices of columns, slices of heads, queries). */
template <int HEADS, int PANELS>
__global__ __launch_bounds__(VALUES_THREADS,
                             1) void values_pass(const __grid_constant__ values_job work) {
  constexpr int STEPS = ROUND_PANELS / PANELS, OCTETS = HEADS / OCTET;
  const fm_sparse_problem &p = work.p;
  values_shared &shared = fm_shared<values_shared>();
  const int query = (int)blockIdx.z, panel = fm_warpgroup_index();
  if (threadIdx.x < STAGES)
    shared.full[threadIdx.x].init(1);
  fm_fence_async_proxy();
  __syncthreads();
  const int steps = fm_uniform(fm_query_steps(p, query));
  octet_softmax<HEADS, STEPS> softmax = {work, query, steps};
  const bool loads = softmax.warp == VALUES_WARPS / 2;
  narrow_accumulators<HEADS, 1> acc;
  fm_grid_dependency_sync();
  softmax.fetch(0);
#pragma unroll 1
  for (int stage = 0; loads && stage < STAGES - 1; stage++)
    load_values<PANELS>(work, shared, stage, stage * STEPS, steps);

  fm_pipeline_state<STAGES> pipeline;
#pragma unroll 1
  for (int first = 0; first < steps; first += STEPS, pipeline.advance()) {
    softmax.take_fetched();
    softmax.fetch(first + STEPS);
    if (softmax.is_busy())
      softmax.store_maxima(shared);
    acc.await_pv();
    __syncthreads();
    if (loads)
      load_values<PANELS>(work, shared, stage_before(pipeline.stage), first + (STAGES - 1) * STEPS,
                          steps);
    if (softmax.is_busy())
      softmax.store_probs(shared);
    __syncthreads();

    if (panel < PANELS) {
      fm_fence_async_proxy();
      shared.full[pipeline.stage].wait(pipeline.parity);
#pragma unroll 1
      for (int step = 0; step < min(STEPS, steps - first); step++) {
        const float *corrections = shared.corrections[step * OCTETS];
        if (fm_warp_any(corrections[fm_lane() % HEADS] != 1 ||
                        corrections[(fm_lane() + 32) % HEADS] != 1)) {
          acc.await_pv();
          acc.scale(corrections);
        }
        acc.issue_pv(fm_smem_desc<WIDTH>(fm_shared_address(shared.probs[step * OCTETS])),
                     fm_smem_desc<WIDTH>(
                         fm_shared_address(shared.values[pipeline.stage][step * PANELS + panel]),
                         PANEL_BYTES));
      }
    }
    if (softmax.keeps_sums())
      softmax.add_sums(shared);
  }

  float *factors = shared.maxima[0];
  if (softmax.keeps_sums())
    softmax.store_final_factors(factors);
  acc.await_pv();
  __syncthreads();
  if (panel >= PANELS)
    return;
  acc.scale(factors);
  const int first_head = (int)blockIdx.y * HEADS;
  acc.store({(char *)fm_at(&p.out, query, first_head) + (blockIdx.x * PANELS + panel) * WIDTH,
             2 * p.out.stride[1], p.heads - first_head},
            0, nullptr);
}

} // namespace

#endif
