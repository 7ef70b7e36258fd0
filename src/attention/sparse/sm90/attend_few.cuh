/* A CTA for up to 16 heads on bf16 rows. It has the pipeline of attend.cuh, but two warpgroups for
 * Q K^T, one for P V and one that only gathers. Bound by shared memory's bandwidth and the
 * gather. */
#ifndef FM_ATTENTION_SPARSE_SM90_ATTEND_FEW_CUH
#define FM_ATTENTION_SPARSE_SM90_ATTEND_FEW_CUH

#include "attention/sparse/sm90/attend.cuh"
#include "attention/sparse/sm90/few_heads.cuh"

namespace {

constexpr int FEW_THREADS = 4 * FM_WARPGROUP;
constexpr int PRODUCER_REGISTERS = 32;

template <int DIM, class Shared> FM_DEVICE void run_producer(const job &work, Shared &shared) {
  gatherer<DIM, FM_TILE, BF16_ROWS, 2> ahead = {fm_uniform(shared.range.first_query),
                                                fm_uniform(shared.range.last_query)};
  for (fm_pipeline_state<STAGES> pipeline; ahead.query <= ahead.last_query; pipeline.advance()) {
    ahead.locate(work, shared.range);
    shared.empty[pipeline.stage].wait(pipeline.parity ^ 1);
    ahead.refill(work, shared, 0, pipeline.stage);
  }
  fm_cp_async_wait_all();
}

template <int HEADS, class Shared> FM_DEVICE void run_few_pv(const job &work, Shared &shared) {
  fm_pipeline_state<STAGES> pipeline;
  uint32_t piece_parity = 0;
  const auto release = [&] {
    shared.empty[pipeline.stage].arrive();
    pipeline.advance();
  };
  shared.factors_free.arrive();
  const int last_query = fm_uniform(shared.range.last_query);
  for (int query = fm_uniform(shared.range.first_query); query <= last_query;
       query = query_after(work, query)) {
    const fm_piece piece = piece_of(work, shared.range, query);
    shared.probs_ready.wait(pipeline.step_parity()); /* q has left its stage */
    shared.factors_free.arrive();
    release();

    few_accumulators<HEADS> acc;
    for (int steps = piece.end_step - piece.step; steps > 0; steps--) {
      shared.probs_ready.wait(pipeline.step_parity());
      acc.scale(shared.corrections);
      shared.factors_free.arrive();
      acc.add_pv(shared.stages[pipeline.stage]);
      release();
    }
    shared.final_factors_ready.wait(piece_parity);
    piece_parity ^= 1;
    acc.scale(shared.final_factors);
    acc.store(fm_destination(work.p, work.split, query, piece.partial));
  }
}

template <int DIM, int HEADS> FM_DEVICE void run_few_cta(const job &work) {
  using qk_group = few_qk_group<DIM, HEADS>;
  auto &shared = fm_shared<typename qk_group::shared_type>();
  fm_find_cta_range<FEW_THREADS>(work.p, work.split, shared.range, shared.warp_steps);
  const int group = fm_warpgroup_index();
  if (group < 2) {
    fm_reg_alloc<qk_group::REGISTERS>();
    run_qk_softmax<qk_group, HEADS>(work, shared);
  } else if (group == 2) {
    fm_reg_dealloc<few_accumulators<HEADS>::REGISTERS>();
    run_few_pv<HEADS>(work, shared);
  } else {
    fm_reg_dealloc<PRODUCER_REGISTERS>();
    run_producer<DIM>(work, shared);
  }
}

} // namespace

#endif
