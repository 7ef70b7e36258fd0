/* A CTA of sparse attention on Hopper. It is persistent, has a tile of 8 to 64 heads, and takes its
 * queries' lists 64 rows at a time through a three-stage pipeline. One warpgroup holds Q in
 * registers and computes Q K^T and the softmax. Two more each accumulate P V for half of the
 * output's columns, and are also the producers: when one is done with a stage, it gathers its half
 * of the rows that come three steps later, and widens those before them if they are FP8. Keeping Q
 * out of shared memory is what makes room for the third stage, and Q itself arrives as a step of
 * the same pipeline. Bound by the gather and by power. */
#ifndef FM_ATTENTION_SPARSE_SM90_ATTEND_CUH
#define FM_ATTENTION_SPARSE_SM90_ATTEND_CUH

#include "attention/sparse/sm90/gather.cuh"
#include "attention/sparse/sm90/narrow.cuh"
#include "attention/sparse/sm90/wide.cuh"

#include <type_traits>

namespace {

constexpr int64_t REREADS = 4; /* of the average row, from which L2 should favour the rows */
constexpr float MOST_HEADROOM = 4;

template <int DIM, int HEADS, row_source SOURCE>
using qk_group_of = std::conditional_t<HEADS == 64, wide_qk_group<DIM, SOURCE == UNION_ROWS>,
                                       narrow_qk_group<DIM, HEADS>>;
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

FM_DEVICE int stage_before(int stage) { return stage ? stage - 1 : STAGES - 1; }

template <class Shared> FM_DEVICE fm_smem_desc<WIDTH> probs_in(Shared &shared, int stage) {
  return fm_smem_desc<WIDTH>(fm_shared_address(shared.stages[stage][LAST_PANEL]));
}

template <class Shared>
FM_DEVICE fm_smem_desc<WIDTH> values_in(Shared &shared, int stage, int half) {
  return fm_smem_desc<WIDTH>(fm_shared_address(shared.stages[stage][half * HALF_PANELS]),
                             PANEL_BYTES);
}

/* Half of P V, and of the gather. Filling the pipeline, bringing q and taking rows are turns of one
 * loop, since short calls wait longer for instructions than for anything else. */
template <class Accumulators, class Gatherer, class Shared>
FM_DEVICE void run_half(const job &work, Shared &shared, fm_warpgroup group) {
  const int half = group.index - 1;
  int query = fm_uniform(shared.range.first_query); /* of the next piece */
  Gatherer ahead = {query, fm_uniform(shared.range.last_query)};
  shared.factors_free.arrive();

  Accumulators acc;
  int own_query = -1, partial = -1;
  int steps = -STAGES; /* that the piece has left; negative while the pipeline first fills */
  uint32_t piece_parity = 0;
#pragma unroll 1
  for (fm_pipeline_state<STAGES> pipeline = {0, 1};; pipeline.advance()) {
    if (steps > 0) {
      shared.probs_ready.wait(pipeline.step_parity());
      acc.scale(shared.corrections);
      acc.await_turn(half);
      shared.factors_free.arrive();
      acc.issue_pv(probs_in(shared, pipeline.stage), values_in(shared, pipeline.stage, half));
    }
    ahead.locate(work, shared.range);
    acc.await_pv();

    if (steps > 0) {
      leave_stage(group, pipeline.stage);
      steps--;
    } else if (steps < 0) {
      steps++;
    } else {
      /* The output leaves through the stage that the next q has left, so that piece runs
       * meanwhile. */
      const bool is_last = query > ahead.last_query;
      if (own_query >= 0) {
        shared.final_factors_ready.wait(piece_parity);
        piece_parity ^= 1;
        acc.scale(shared.final_factors);
      }
      if (!is_last) {
        shared.probs_ready.wait(pipeline.step_parity());
        shared.factors_free.arrive();
      }
      if (own_query >= 0)
        acc.store(fm_destination(work.p, work.split, own_query, partial), half,
                  shared.stages[pipeline.stage][half * HALF_PANELS]);
      if (is_last)
        return;
      const fm_piece piece = piece_of(work, shared.range, query);
      acc = {};
      steps = piece.end_step - piece.step;
      partial = piece.partial;
      own_query = query;
      query = query_after(work, query);
    }
    ahead.refill(work, shared, half, pipeline.stage);
    ahead.deliver(shared, half, stage_before(pipeline.stage));
  }
}

template <class QkGroup, int HEADS>
FM_DEVICE void store_final_factors(const job &work, typename QkGroup::shared_type &shared,
                                   QkGroup &qk_group, const fm_piece &piece) {
  float factors[2];
  qk_group.reduce_rows(shared, factors);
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
       query = query_after(work, query)) {
    const fm_piece piece = piece_of(work, shared.range, query);
    shared.full[pipeline.stage].wait(pipeline.parity);
    QkGroup qk_group(shared, pipeline.stage);
    QkGroup::sync();
    shared.factors_free.wait(pipeline.step_parity());
    shared.probs_ready.arrive();
    pipeline.advance();

    /* This loop's latency bounds the kernel. If the next rows have come, one fence serves for them
     * and for P. */
    bool is_ready = false;
    for (int steps = piece.end_step - piece.step; steps > 0; steps--) {
      if (!is_ready) {
        shared.full[pipeline.stage].wait(pipeline.parity);
        if (QkGroup::USES_WGMMA)
          fm_fence_async_proxy();
      }
      float corrections[2] = {1, 1};
      qk_group.compute_probs(work, shared, pipeline.stage, corrections);
      const uint32_t parity = pipeline.step_parity();
      pipeline.advance();
      const bool has_come = shared.full[pipeline.stage].test(pipeline.parity);
      shared.factors_free.wait(parity);
      if (qk_group.stores_factors())
        store_for_rows(&shared.corrections[qk_group.first_head()], corrections);
      is_ready = !fm_warp_any(!has_come) && steps > 1;
      if (QkGroup::FEEDS_WGMMA)
        fm_fence_async_proxy();
      shared.probs_ready.arrive();
      qk_group.pace_halves(is_ready);
    }
    store_final_factors<QkGroup, HEADS>(work, shared, qk_group, piece);
    shared.final_factors_ready.arrive();
  }
}

template <int DIM, int HEADS, row_source SOURCE>
using shared_of = typename qk_group_of<DIM, HEADS, SOURCE>::shared_type;

/* For that many threads that gather, and as many that accumulate P V. */
template <class QkGroup, int THREAD_COUNT = 2 * FM_WARPGROUP> FM_DEVICE void init_barriers() {
  auto &shared = fm_shared<typename QkGroup::shared_type>();
  static_assert(sizeof shared <= FM_SM90_SHARED_BYTES);
  if (threadIdx.x != 0)
    return;
  for (int stage = 0; stage < STAGES; stage++) {
    shared.full[stage].init(THREAD_COUNT);
    shared.empty[stage].init(FM_WARPGROUP);
  }
  shared.probs_ready.init(QkGroup::SIZE);
  shared.final_factors_ready.init(QkGroup::SIZE);
  shared.factors_free.init(THREAD_COUNT);
}

template <int DIM, int HEADS, row_source SOURCE> FM_DEVICE void run_cta(const job &work) {
  using qk_group = qk_group_of<DIM, HEADS, SOURCE>;
  using accumulators = accumulators_of<HEADS>;
  using producer = gatherer<DIM, HEADS, SOURCE>;
  auto &shared = fm_shared<shared_of<DIM, HEADS, SOURCE>>();
  fm_find_cta_range<THREADS>(work.p, work.split, shared.range, shared.warp_steps);
  const fm_warpgroup group = {fm_warpgroup_index()};
  if (group.index == 0) {
    fm_reg_alloc<qk_group::REGISTERS>();
    run_qk_softmax<qk_group, HEADS>(work, shared);
  } else {
    fm_reg_dealloc<accumulators::REGISTERS>();
    run_half<accumulators, producer>(work, shared, group);
  }
}

inline bool widens(const fm_sparse_problem &p) {
  return p.lists[0].cache.codes || p.lists[1].cache.codes;
}

/* Whether a call of few heads takes the narrow MMAs. They leave more time for widening, and
 * batch-invariant bits must not depend on the format. */
inline bool may_be_narrow(const fm_sparse_problem &p) { return widens(p) || p.batch_invariant; }

inline int choose_tile(const fm_sparse_problem &p) {
  return p.heads <= 8 ? 8 : p.heads <= 16 ? 16 : p.heads <= 32 && may_be_narrow(p) ? 32 : 64;
}

inline job plan_job(const fm_sparse_problem &p, int tile_heads, const fm_exec *exec,
                    fm_arena *arena) {
  const fm_sparse_list &list = p.lists[0];
  job work = {};
  work.p = p;
  work.split = fm_plan_split_kv(p, tile_heads, exec->num_sms, FM_BF16, arena);
  work.rereads_rows = (int64_t)p.queries * list.entries >= REREADS * list.cache.slots;
  /* The second of two passes knows only the steps' maxima when it chooses the shifts. */
  work.most_headroom = p.batch_invariant ? LEAST_HEADROOM : MOST_HEADROOM;
  return work;
}

} // namespace

#endif
