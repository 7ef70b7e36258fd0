/* Sparse attention on Hopper. A persistent CTA has a tile of 8 to 64 heads, and takes its queries'
 * lists 64 rows at a time through a three-stage pipeline. One warpgroup holds Q in registers and
 * computes Q K^T and the softmax. Two more each accumulate P V for half of the output's columns,
 * and are also the producers: when one is done with a stage, it gathers its half of the rows that
 * come three steps later, and widens those before them if they are FP8. Keeping Q out of shared
 * memory is what makes room for the third stage, and Q itself arrives as a step of the same
 * pipeline. Bound by the gather and by power. */
#include "attention/sparse/sm90/gather.cuh"
#include "attention/sparse/sm90/narrow.cuh"
#include "attention/sparse/sm90/wide.cuh"
#include "gpu/launch.cuh"

#include <type_traits>

namespace {

constexpr int64_t REREADS = 4; /* of the average row, from which L2 should favour the rows */

template <int DIM, int HEADS>
using qk_group_of =
    std::conditional_t<HEADS == 64, wide_qk_group<DIM>, narrow_qk_group<DIM, HEADS>>;
template <int HEADS>
using accumulators_of =
    std::conditional_t<HEADS == 64, wide_accumulators, narrow_accumulators<HEADS>>;

/* Returns once no warp reads what this half is about to refill. */
FM_DEVICE void leave_stage(fm_warpgroup group, int stage) {
  if (group.index == 1) {
    fm_named_barrier_arrive(LAST_PANEL_FREE + stage, 2 * FM_WARPGROUP);
    group.sync();
  } else {
    fm_named_barrier_sync(LAST_PANEL_FREE + stage, 2 * FM_WARPGROUP);
  }
}

FM_DEVICE int stage_after(int stage, int steps) {
  return stage + steps < STAGES ? stage + steps : stage + steps - STAGES;
}

template <class Accumulators, class Gatherer, class Shared>
FM_DEVICE void run_pv(const job &work, Shared &shared, fm_warpgroup group) {
  const int half = group.index - 1;
  const int first_query = fm_uniform(shared.range.first_query);
  Gatherer ahead = {first_query, fm_uniform(shared.range.last_query)};
  ahead.start(work, shared, half);
  shared.factors_free.arrive();

  fm_pipeline_state<STAGES> pipeline;
  uint32_t piece_parity = 0;
  const auto move_on = [&] {
    ahead.refill(work, shared, half, pipeline.stage);
    ahead.start_delivery(shared, half, stage_after(pipeline.stage, 2));
    pipeline.advance();
  };
  for (int query = first_query; query <= ahead.last_query;
       query = fm_next_query(work.split, query)) {
    ahead.finish_delivery(shared, half, stage_after(pipeline.stage, 1));
    const fm_piece piece = piece_of(work, shared.range, query);
    shared.probs_ready.wait(pipeline.step_parity()); /* q has left its stage */
    shared.factors_free.arrive();

    Accumulators acc;
    for (int steps = piece.end_step - piece.step; steps > 0; steps--) {
      move_on();
      auto &panels = shared.stages[pipeline.stage];
      shared.probs_ready.wait(pipeline.step_parity());
      acc.scale(shared.corrections);
      acc.await_turn(half);
      if (steps > 1)
        shared.factors_free.arrive();
      acc.issue_pv(fm_smem_desc<WIDTH>(fm_shared_address(panels[LAST_PANEL])),
                   fm_smem_desc<WIDTH>(fm_shared_address(panels[half * HALF_PANELS]), PANEL_BYTES));
      ahead.finish_delivery(shared, half, stage_after(pipeline.stage, 1));
      acc.await_pv();
      leave_stage(group, pipeline.stage);
    }
    shared.final_factors_ready.wait(piece_parity);
    piece_parity ^= 1;
    acc.scale(shared.final_factors);
    shared.factors_free.arrive();
    acc.store(fm_destination(work.p, work.split, query, piece.partial), half,
              shared.stages[pipeline.stage][half * HALF_PANELS]);
    move_on();
  }
}

template <class QkGroup, int HEADS>
FM_DEVICE void store_final_factors(const job &work, typename QkGroup::shared_type &shared,
                                   const QkGroup &qk_group, const fm_piece &piece) {
  float factors[2];
  qk_group.reduce_row_sums(shared, factors);
  if (!qk_group.stores_factors())
    return;
  const int head = fm_unhoisted(qk_group.first_head() + fm_tile_row(0));
#pragma unroll
  for (int r = 0; r < (HEADS > 8 ? 2 : 1); r++)
    factors[r] = fm_finish_piece(work.p, work.split, piece.query, piece.partial, head + 8 * r,
                                 qk_group.softmax[r], factors[r]);
  store_for_rows(&shared.final_factors[qk_group.first_head()], factors);
}

template <class QkGroup, int HEADS>
FM_DEVICE void run_qk_softmax(const job &work, typename QkGroup::shared_type &shared) {
  fm_pipeline_state<STAGES> pipeline;
  const int last_query = fm_uniform(shared.range.last_query);
  for (int query = fm_uniform(shared.range.first_query); query <= last_query;
       query = fm_next_query(work.split, query)) {
    const fm_piece piece = piece_of(work, shared.range, query);
    shared.full[pipeline.stage].wait(pipeline.parity);
    QkGroup qk_group(shared, pipeline.stage);
    fm_warpgroup{0}.sync();
    shared.factors_free.wait(pipeline.step_parity());
    shared.probs_ready.arrive();
    pipeline.advance();

    for (int steps = piece.end_step - piece.step; steps > 0; steps--) {
      float corrections[2];
      shared.full[pipeline.stage].wait(pipeline.parity);
      qk_group.compute_probs(shared, pipeline.stage, work.p.scale, corrections);
      shared.factors_free.wait(pipeline.step_parity());
      if (qk_group.stores_factors())
        store_for_rows(&shared.corrections[qk_group.first_head()], corrections);
      fm_fence_async_proxy();
      shared.probs_ready.arrive();
      pipeline.advance();
      qk_group.pace_halves(steps > 1 &&
                           fm_warp_any(shared.full[pipeline.stage].test(pipeline.parity)));
    }
    store_final_factors<QkGroup, HEADS>(work, shared, qk_group, piece);
    shared.final_factors_ready.arrive();
  }
}

template <int DIM, int HEADS, bool WIDENS>
__global__ __launch_bounds__(THREADS, 1) void attend(const __grid_constant__ job work) {
  using qk_group = qk_group_of<DIM, HEADS>;
  using accumulators = accumulators_of<HEADS>;
  auto &shared = fm_shared<typename qk_group::shared_type>();
  if (threadIdx.x == 0) {
    for (fm_mbarrier &full : shared.full)
      full.init(2 * FM_WARPGROUP);
    shared.probs_ready.init(FM_WARPGROUP);
    shared.final_factors_ready.init(FM_WARPGROUP);
    shared.factors_free.init(2 * FM_WARPGROUP);
  }
  fm_grid_dependency_sync();
  fm_find_cta_range<THREADS>(work.p, work.split, shared.range, shared.warp_steps);
  const fm_warpgroup group = {fm_warpgroup_index()};
  if (group.index == 0) {
    fm_reg_alloc<qk_group::REGISTERS>();
    run_qk_softmax<qk_group, HEADS>(work, shared);
  } else {
    fm_reg_dealloc<accumulators::REGISTERS>();
    run_pv<accumulators, gatherer<DIM, HEADS, WIDENS>>(work, shared, group);
  }
}

template <int DIM, int HEADS> fm_status launch(const job &work, const fm_exec *exec) {
  constexpr size_t BYTES = sizeof(typename qk_group_of<DIM, HEADS>::shared_type);
  static_assert(BYTES <= FM_SM90_SHARED_BYTES);
  const fm_sparse_list *lists = work.p.lists;
  const bool widens = lists[0].cache.format != FM_KV_BF16 || lists[1].cache.format != FM_KV_BF16;
  return fm_launch(widens ? attend<DIM, HEADS, true> : attend<DIM, HEADS, false>,
                   {work.split.grid(work.p), THREADS, BYTES, true}, exec, work);
}

template <int DIM> fm_status launch_for_heads(const job &work, const fm_exec *exec) {
  switch (work.split.tile_heads) {
  case 8:
    return launch<DIM, 8>(work, exec);
  case 16:
    return launch<DIM, 16>(work, exec);
  case 32:
    return launch<DIM, 32>(work, exec);
  default:
    return launch<DIM, 64>(work, exec);
  }
}

int choose_tile(int heads) { return heads <= 8 ? 8 : heads <= 16 ? 16 : heads <= 32 ? 32 : 64; }

job plan(const fm_sparse_problem &p, const fm_exec *exec, fm_arena *arena) {
  const fm_sparse_list &list = p.lists[0];
  return {p, fm_plan_split_kv(p, choose_tile(p.heads), exec->num_sms, FM_BF16, arena),
          (int64_t)p.queries * list.entries >= REREADS * list.cache.slots};
}

const char *cannot_implement(const void *problem) {
  const fm_sparse_problem &p = *(const fm_sparse_problem *)problem;
  for (const fm_sparse_list &list : p.lists)
    if (!fm_is_readable(&list.indices) || !fm_is_readable(&list.lengths) ||
        !fm_is_readable(&p.sink))
      return "the usual types";
  if (!FM_ANY_TYPES && fm_most_steps(&p) > FM_CHAIN_STEPS)
    return "lists of the usual length";
  if ((p.dim != 512 && p.dim != 576) || p.value_dim != VALUE_DIM)
    return "D of 512 or 576 and value_dim of 512";
  if (!fm_rows_aligned(&p.q, 2, 16))
    return "the rows of q aligned to 16 bytes";
  if (!fm_kv_rows_aligned(&p.lists[0].cache, 16))
    return "the rows of kv aligned to 16 bytes";
  if (!fm_kv_rows_aligned(&p.lists[1].cache, 16))
    return "the rows of extra_kv aligned to 16 bytes";
  return fm_rows_aligned(&p.out, 2, 16) ? nullptr : "the rows of out aligned to 16 bytes";
}

size_t workspace(const void *problem, const fm_exec *exec) {
  const fm_sparse_problem &p = *(const fm_sparse_problem *)problem;
  return fm_split_kv_workspace(p, choose_tile(p.heads), exec->num_sms, FM_BF16);
}

fm_status run(const void *problem, const fm_exec *exec) {
  return fm_for_each_launch(*(const fm_sparse_problem *)problem, [&](const fm_sparse_problem &p) {
    fm_arena arena = fm_arena_of(exec);
    const job work = plan(p, exec, &arena);
    FM_TRY(p.dim == 576 ? launch_for_heads<576>(work, exec) : launch_for_heads<512>(work, exec));
    return fm_combine_splits(p, work.split, exec);
  });
}

} // namespace

const fm_kernel FM_TYPED_SYMBOL(fm_sparse_attention_sm90) = {
    "sparse_attention.sm90", FM_BACKEND_SM90, cannot_implement, workspace, run};
