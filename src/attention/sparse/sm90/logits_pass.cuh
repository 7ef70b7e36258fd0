/* The first of two passes: the pipeline of attend.cuh, stopped at the logits, which are the
 * same whichever CTA computes them. It stores those, and each step's values as they lie in its
 * stage. Bound by those stores. */
#ifndef FM_ATTENTION_SPARSE_SM90_LOGITS_PASS_CUH
#define FM_ATTENTION_SPARSE_SM90_LOGITS_PASS_CUH

#include "attention/sparse/sm90/attend.cuh"
#include "sm90/tma.cuh"

namespace {

constexpr int OCTET = 8; /* heads */
constexpr int STEP_RUNS = FM_STEP / FM_TILE;

/* A step's logits for eight heads, in base 2 and masked, as a warp's accumulator holds them. */
struct octet_logits {
  float4 of[STEP_RUNS][FM_WARP_SIZE];
};

struct step_values {
  uint8_t panels[LAST_PANEL][PANEL_BYTES];
};

/* What the first pass leaves for the second. */
struct stored_steps {
  octet_logits *logits; /* [T, steps, octets] */
  step_values *values;  /* [T, steps] */
  int32_t steps, octets;

  __device__ __forceinline__ octet_logits &logits_at(int query, int step, int octet) const {
    return logits[(query * steps + step) * octets + octet];
  }
  __device__ __forceinline__ step_values &values_at(int query, int step) const {
    return values[query * steps + step];
  }
};

FM_DEVICE void store_panel(uint8_t *to, const uint8_t *from) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to),
               "r"(fm_shared_address(from)), "n"(PANEL_BYTES)
               : "memory");
}

template <class Gatherer, class Shared>
FM_DEVICE void gather_half(const job &work, Shared &shared, int half) {
  Gatherer ahead = {fm_uniform(shared.range.first_query), fm_uniform(shared.range.last_query)};
#pragma unroll 1
  for (fm_pipeline_state<STAGES> pipeline; ahead.query <= ahead.last_query || ahead.undelivered;
       pipeline.advance()) {
    ahead.locate(work, shared.range);
    if (ahead.located != ahead.NOTHING)
      shared.empty[pipeline.stage].wait(pipeline.parity ^ 1);
    ahead.refill(work, shared, half, pipeline.stage);
    ahead.deliver(shared, half, stage_before(pipeline.stage));
  }
}

template <class QkGroup, int HEADS>
FM_DEVICE void store_steps(const job &work, typename QkGroup::shared_type &shared,
                           const stored_steps &stored) {
  fm_pipeline_state<STAGES> pipeline;
  const auto release = [&] {
    shared.empty[pipeline.stage].arrive();
    pipeline.advance();
  };
  const int last_query = fm_uniform(shared.range.last_query);
  for (int query = fm_uniform(shared.range.first_query); query <= last_query; query++) {
    const fm_piece piece = piece_of(work, shared.range, query);
    shared.full[pipeline.stage].wait(pipeline.parity);
    QkGroup qk_group(shared, pipeline.stage);
    QkGroup::sync();
    release();

    for (int step = piece.step; step < piece.end_step; step++) {
      float scores[QkGroup::RUNS * FM_TILE_VALUES];
      shared.full[pipeline.stage].wait(pipeline.parity);
      fm_fence_async_proxy();
      if (threadIdx.x == 0) {
#pragma unroll 1
        for (int panel = (int)blockIdx.y; panel < LAST_PANEL; panel += (int)gridDim.y)
          store_panel(stored.values_at(query, step).panels[panel],
                      shared.stages[pipeline.stage][panel]);
        fm_tma_store_commit();
      }
      qk_group.compute_scores(shared, pipeline.stage, scores);
      const uint64_t present =
          *(const uint64_t *)shared.present[pipeline.stage] >> qk_group.first_key_run() * FM_TILE;
      float lane_max[2];
      make_logits(scores, work.p.scale, {present, present}, lane_max);
#pragma unroll
      for (int r = 0; r < 2; r++) {
        const int octet = ((int)blockIdx.y * HEADS + qk_group.first_head()) / OCTET + r;
        if (octet < stored.octets)
#pragma unroll
          for (int run = 0; run < QkGroup::RUNS; run++) {
            const float *values = &scores[run * FM_TILE_VALUES + 2 * r];
            stored.logits_at(query, step, octet).of[qk_group.first_key_run() + run][fm_lane()] = {
                values[0], values[1], values[4], values[5]};
          }
      }
      if (threadIdx.x == 0)
        fm_tma_store_wait();
      release();
    }
  }
}

template <int DIM, int HEADS>
__global__ __launch_bounds__(THREADS, 1) void logits_pass(const __grid_constant__ job work,
                                                          const stored_steps stored) {
  using qk_group = qk_group_of<DIM, HEADS, ANY_ROWS>;
  auto &shared = fm_shared<shared_of<DIM, HEADS, ANY_ROWS>>();
  init_barriers<qk_group>();
  /* The next pass starts only after the wait, so it may read the call's inputs at once. */
  fm_grid_dependency_wait();
  fm_grid_dependency_sync();
  fm_find_cta_range<THREADS>(work.p, work.split, shared.range, shared.warp_steps);
  const int group = fm_warpgroup_index();
  if (group == 0) {
    fm_reg_alloc<narrow_qk_group<DIM, 16>::REGISTERS>();
    store_steps<qk_group, HEADS>(work, shared, stored);
  } else {
    fm_reg_dealloc<narrow_accumulators<16>::REGISTERS>();
    gather_half<gatherer<DIM, HEADS, ANY_ROWS>>(work, shared, group - 1);
  }
}

} // namespace

#endif
