/* Dense MLA on Hopper: one key head of 576, whose first 512 elements are the value. The CTA is
 * sparse attention's for 64 heads, described in sparse/sm90/attend.cuh, but it takes the tasks of
 * sm90/plan.cuh: 64 rows, which are a sequence's queries times their heads, and a range of keys.
 * Bound by memory bandwidth up to 64 rows a sequence, and beyond that by the tensor cores. */
#include "attention/dense/sm90/plan.cuh"
#include "attention/sparse/sm90/attend.cuh"
#include "gpu/launch.cuh"

namespace {

constexpr int DIM = 576, ROWS = 64;
constexpr int EPOCH_STEPS = FM_DENSE_EPOCH / FM_STEP;
constexpr int TASKS = 4;       /* one is claimed while the three before it may still be read */
constexpr int CLAIM_STEPS = 2; /* before the gather ends a task, it claims the next */
constexpr float STEP_TIME = 2;

struct earlier_epochs {
  float sums[FM_COUNT(wide_accumulators::out)][2 * FM_WARPGROUP]; /* of each P V thread */
  float shifts[ROWS], factors[ROWS];
};

struct latent_job {
  fm_dense_problem p;
  fm_dense_plan plan;
  fm_divisor32 page_size, heads;
  earlier_epochs *earlier; /* for each CTA */
};

struct cta_memory {
  wide_qk_group<DIM>::shared_type stages;
  fm_dense_task tasks[TASKS];
  fm_mbarrier claimed[TASKS];
};
static_assert(sizeof(cta_memory) <= FM_SM90_SHARED_BYTES);

FM_DEVICE const fm_dense_task &await_task(const cta_memory &shared, uint32_t count) {
  shared.claimed[count % TASKS].wait(count / TASKS & 1);
  return shared.tasks[count % TASKS];
}

/* By one warp. */
FM_DEVICE void claim_task(const latent_job &work, cta_memory &shared, uint32_t count) {
  const uint32_t number =
      fm_claim_dense_task(work.plan, count ? &shared.tasks[(count - 1) % TASKS] : nullptr);
  if (fm_lane() < FM_DENSE_TASK_WORDS)
    fm_cp_async_4(fm_shared_address((int *)&shared.tasks[count % TASKS] + fm_lane()),
                  (const int *)&work.plan.tasks[number] + fm_lane());
  shared.claimed[count % TASKS].cp_async_arrive();
}

/* Of q and of out, whose rows are evenly spaced, and of a split's partials. */
FM_DEVICE int first_row(const latent_job &work, const fm_dense_task &task) {
  return task.first_query * work.p.heads + task.first_member;
}
FM_DEVICE char *row_in(const fm_view &view, const latent_job &work, const fm_dense_task &task,
                       int row) {
  return (char *)view.data +
         (task.sequence.first_query * work.p.heads + first_row(work, task) + row) *
             (2 * view.stride[1]);
}

/* Whether the accumulators hold an earlier epoch of the task's, when this step comes. */
FM_DEVICE bool starts_epoch(const fm_dense_task &task, int step) {
  return __builtin_expect(step % EPOCH_STEPS == fm_uniform(task.epoch_phase), 0) &&
         step != fm_uniform(task.first_tile);
}
FM_DEVICE bool has_epochs(const fm_dense_task &task) {
  return fm_uniform((task.first_tile - task.epoch_phase) ^
                    (task.end_tile - 1 - task.epoch_phase)) >= EPOCH_STEPS;
}

/* As sparse attention's gatherer. */
struct page_gatherer {
  uint32_t count = 0; /* of tasks */
  int step = 0, end_step = 0;
  int page = -1; /* of this lane's key, loaded a step ahead */
  enum { NOTHING, Q, KEYS } located = KEYS;
  step_rows rows = {};

  FM_DEVICE int lane_row() { return warp_first_row() + fm_lane() % FM_TILE; }

  __device__ __forceinline__ void locate(const latent_job &work, cta_memory &shared) {
    const fm_dense_problem &p = work.p;
    if (located == NOTHING)
      return;
    const bool brings_q = step == end_step;
    if (brings_q)
      await_task(shared, count++);
    const fm_dense_task &task = shared.tasks[(count - 1) % TASKS];
    if (brings_q) {
      step = fm_uniform(task.first_tile);
      end_step = fm_uniform(task.end_tile);
      located = end_step ? Q : NOTHING;
      if (!end_step)
        return;
      rows = {{(uint8_t *)row_in(p.q, work, task, lane_row()), nullptr},
              fm_ballot(lane_row() < task.rows)};
    } else {
      const int at = (int)fm_dense_key_offset(&p, &task.sequence, step++ * FM_STEP + lane_row());
      rows = {
          {(uint8_t *)fm_at(&p.k, (uint32_t)page, (uint32_t)work.page_size.remainder(at)), nullptr},
          fm_ballot(fm_dense_is_present(&p, {page, 0}))};
      located = KEYS;
    }
    const int key = step * FM_STEP + lane_row();
    page = step < end_step && key < task.sequence.keys
               ? fm_dense_page(
                     &p, &task.sequence,
                     work.page_size.quotient((int)fm_dense_key_offset(&p, &task.sequence, key)),
                     p.page_numbers.dtype)
               : -1;
    const int left = end_step - step;
    if (fm_uniform(fm_warp_index()) == WARPS &&
        (brings_q ? left <= CLAIM_STEPS : left == CLAIM_STEPS))
      claim_task(work, shared, count);
  }

  __device__ __forceinline__ void refill(cta_memory &shared, int half, int stage) const {
    if (located == NOTHING)
      return;
    copy_bf16<DIM, 1>(rows, fm_cache_policy(false),
                      fm_shared_address(shared.stages.stages[stage][half * HALF_PANELS]), half);
    if (half == 0 && fm_lane() == 0)
      shared.stages.present[stage][own_warp()] = (uint16_t)rows.present;
    shared.stages.full[stage].cp_async_arrive();
  }
};

/* Adds the earlier epochs, if any, to the accumulators, and may move the sums to the workspace. */
FM_DEVICE void carry(const latent_job &work, wide_accumulators &acc, bool adds, bool moves) {
  volatile earlier_epochs &earlier = work.earlier[blockIdx.x];
  const int thread = fm_unhoisted((int)threadIdx.x) - FM_WARPGROUP;
  const int row = fm_unhoisted(acc_row());
  const float factors[] = {earlier.factors[row], earlier.factors[row + 8]};
#pragma unroll
  for (int i = 0; i < (int)FM_COUNT(acc.out); i++) {
    acc.out[i] = adds ? fmaf(earlier.sums[i][thread], factors[i / 2 % 2], acc.out[i]) : acc.out[i];
    if (moves) {
      earlier.sums[i][thread] = acc.out[i];
      acc.out[i] = 0;
    }
  }
}

FM_DEVICE fm_destination destination_of(const latent_job &work, const fm_dense_task &task) {
  if (task.partial < 0)
    return {row_in(work.p.out, work, task, 0), 2 * work.p.out.stride[1], task.rows};
  return {(char *)work.plan.partials +
              (int64_t)(task.partial + first_row(work, task)) * (2 * VALUE_DIM),
          2 * VALUE_DIM, task.rows};
}

/* As sparse attention's run_half. */
FM_DEVICE void gather_and_accumulate(const latent_job &work, cta_memory &all, fm_warpgroup group) {
  auto &shared = all.stages;
  const int half = group.index - 1;
  page_gatherer ahead;
  shared.factors_free.arrive();
  wide_accumulators acc;
  uint32_t count = 0;  /* of tasks begun */
  int steps = -STAGES; /* that the task has left; negative while the pipeline first fills */
#pragma unroll 1
  for (fm_pipeline_state<STAGES> pipeline = {0, 1};; pipeline.advance()) {
    const fm_dense_task &task = all.tasks[(count - 1) % TASKS];
    if (steps > 0) {
      const int step = fm_uniform(task.end_tile) - steps;
      shared.probs_ready.wait(pipeline.step_parity());
      acc.scale(shared.corrections);
      if (starts_epoch(task, step))
        carry(work, acc, step - EPOCH_STEPS > fm_uniform(task.first_tile), true);
      fm_fence_operand(acc.out);
      acc.await_turn(half);
      shared.factors_free.arrive();
      acc.issue_pv(probs_in(shared, pipeline.stage), values_in(shared, pipeline.stage, half));
    }
    ahead.locate(work, all);
    acc.await_pv();

    if (steps > 0) {
      leave_stage(group, pipeline.stage);
      steps--;
    } else if (steps < 0) {
      steps++;
    } else {
      const fm_dense_task &next = await_task(all, count);
      const bool is_last = !fm_uniform(next.end_tile);
      if (count) {
        shared.final_factors_ready.wait(~count & 1);
        if (__builtin_expect(has_epochs(task), 0))
          carry(work, acc, true, false);
        acc.scale(shared.final_factors);
      }
      const fm_destination to = destination_of(work, task);
      if (!is_last) {
        shared.probs_ready.wait(pipeline.step_parity());
        shared.factors_free.arrive();
      }
      if (count++)
        acc.store(to, half, shared.stages[pipeline.stage][half * HALF_PANELS]);
      if (is_last)
        return;
      acc = {};
      steps = fm_uniform(next.end_tile - next.first_tile);
    }
    ahead.refill(all, half, pipeline.stage);
  }
}

/* The query, of its sequence, and the head of this lane's row r. */
FM_DEVICE int2 own_row(const latent_job &work, const fm_dense_task &task, int r) {
  const int member = task.first_member + fm_unhoisted(acc_row()) + 8 * r;
  return {task.first_query + work.heads.quotient(member), work.heads.remainder(member)};
}

/* A bit for each key of the step that the row sees, if it is present. */
FM_DEVICE uint64_t seen_keys(const latent_job &work, const fm_dense_task &task, int r, int step) {
  const fm_key_range seen = fm_dense_visible(&work.p, &task.sequence, own_row(work, task, r).x);
  const auto below = [&](int key) {
    const int count = max(key - step * FM_STEP, 0);
    return count < FM_STEP ? (1ull << count) - 1 : ~0ull;
  };
  return below(seen.end) & ~below(seen.begin);
}

/* Sets the factors from the earlier epochs' shifts to the present ones, which take their place. */
FM_DEVICE void note_shifts(const latent_job &work, const fm_online_softmax<> (&softmax)[2]) {
  if (fm_lane() % 4 >= 2)
    return;
  const int row = fm_unhoisted(acc_row()) + fm_lane() % 2 * 8;
  const float shift = fm_lane() % 2 ? softmax[1].row_max : softmax[0].row_max;
  earlier_epochs &earlier = work.earlier[blockIdx.x];
  earlier.factors[row] = earlier.shifts[row] == shift ? 1 : fm_exp2(earlier.shifts[row] - shift);
  earlier.shifts[row] = shift;
}

FM_DEVICE void store_final_factors(const latent_job &work, cta_memory &shared,
                                   const fm_dense_task &task,
                                   const fm_online_softmax<> (&softmax)[2]) {
  float factors[2];
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int row = fm_unhoisted(acc_row()) + 8 * r;
    const bool stores = row < task.rows && fm_lane() % 4 == 0;
    const float shift = softmax[r].row_max * FM_LN_2;
    const fm_row_stats stats = {shift, shift, softmax[r].reduce_sum()};
    const auto [query, head] = own_row(work, task, r);
    factors[r] = task.partial < 0 ? fm_dense_finalize(work.p, task.sequence.first_query + query,
                                                      head, stats, stores)
                                  : 1;
    if (task.partial >= 0 && stores)
      work.plan.stats[task.partial + first_row(work, task) + row] = stats;
  }
  store_for_rows(&shared.stages.final_factors[warp_first_row()], factors);
}

/* As sparse attention's run_qk_softmax. */
FM_DEVICE void make_all_probs(const latent_job &work, cta_memory &all) {
  auto &shared = all.stages;
  fm_pipeline_state<STAGES> pipeline;
  for (uint32_t count = 0;; count++) {
    const fm_dense_task &task = await_task(all, count);
    const int end_step = fm_uniform(task.end_tile);
    if (!end_step)
      return;
    shared.full[pipeline.stage].wait(pipeline.parity);
    wide_qk_group<DIM> qk(shared, pipeline.stage);
    qk.sync();
    shared.factors_free.wait(pipeline.step_parity());
    shared.probs_ready.arrive();
    pipeline.advance();

    bool is_ready = false;
    for (int step = fm_uniform(task.first_tile); step < end_step; step++) {
      if (!is_ready) {
        shared.full[pipeline.stage].wait(pipeline.parity);
        fm_fence_async_proxy();
      }
      float corrections[2] = {1, 1};
      const bool hides = fm_warp_any(step < task.first_whole || step >= task.end_whole);
      const uint64_t *present = (const uint64_t *)shared.present[pipeline.stage];
      qk.compute_probs(
          shared, pipeline.stage, corrections, work.p.scale, MOST_HEADROOM, hides,
          [&](int r) { return hides ? *present & seen_keys(work, task, r, step) : *present; });
      const uint32_t parity = pipeline.step_parity();
      pipeline.advance();
      const bool has_come = shared.full[pipeline.stage].test(pipeline.parity);
      shared.factors_free.wait(parity);
      store_for_rows(&shared.corrections[warp_first_row()], corrections);
      if (starts_epoch(task, step))
        note_shifts(work, qk.softmax);
      is_ready = !fm_warp_any(!has_come) && step + 1 < end_step;
      fm_fence_async_proxy();
      shared.probs_ready.arrive();
      qk.pace_halves(is_ready);
    }
    if (__builtin_expect(has_epochs(task), 0)) {
      shared.factors_free.wait(pipeline.step_parity()); /* the last step may have started one */
      note_shifts(work, qk.softmax);
    }
    store_final_factors(work, all, task, qk.softmax);
    shared.final_factors_ready.arrive();
  }
}

__global__ __launch_bounds__(THREADS,
                             1) void attend_latent(const __grid_constant__ latent_job work) {
  auto &shared = fm_shared<cta_memory>();
  init_barriers<wide_qk_group<DIM>>();
  if (threadIdx.x - FM_WARP_SIZE < TASKS)
    shared.claimed[fm_lane()].init(FM_WARP_SIZE);
  __syncthreads();
  fm_grid_dependency_wait();
  fm_launch_dependents();
  if (fm_uniform(fm_warp_index()) == WARPS)
    claim_task(work, shared, 0);
  const fm_warpgroup group = {fm_warpgroup_index()};
  if (group.index == 0) {
    fm_reg_alloc<wide_qk_group<DIM>::REGISTERS>();
    make_all_probs(work, shared);
  } else {
    fm_reg_dealloc<wide_accumulators::REGISTERS>();
    gather_and_accumulate(work, shared, group);
  }
}

/* With one head, a query is a row. */
fm_view as_rows(fm_view view, const fm_dense_problem &p) {
  view.stride[1] = p.heads == 1 ? view.stride[0] : view.stride[1];
  return view;
}

latent_job plan_job(const fm_dense_problem &p, const fm_exec *exec, fm_arena *arena) {
  latent_job work = {};
  work.plan = fm_reserve_dense_plan(p, {ROWS, FM_STEP, STEP_TIME, STEP_TIME, FM_BF16}, exec, arena);
  work.p = p;
  work.p.q = as_rows(p.q, p);
  work.p.out = as_rows(p.out, p);
  work.page_size = fm_divisor32::of(p.page_size);
  work.heads = fm_divisor32::of(p.heads);
  if (fm_dense_most_keys(&p) > FM_DENSE_EPOCH)
    work.earlier = (earlier_epochs *)fm_arena_take(arena, exec->num_sms, sizeof *work.earlier);
  return work;
}

const char *cannot_implement(const void *problem) {
  const fm_dense_problem &p = *(const fm_dense_problem *)problem;
  const auto is_even = [&](const fm_view &view) {
    return fm_rows_aligned(&view, 2, 16) &&
           (p.queries == 1 || view.stride[0] == p.heads * as_rows(view, p).stride[1]);
  };
  const bool values_begin_keys =
      p.v.data == p.k.data && p.v.stride[0] == p.k.stride[0] && p.v.stride[1] == p.k.stride[1];
  const bool suits = p.dim == DIM && p.value_dim == VALUE_DIM && p.kv_heads == 1 &&
                     p.k.dtype == FM_BF16 && p.soft_cap == 0 && values_begin_keys &&
                     fm_rows_aligned(&p.k, 2, 16) && is_even(p.q) && is_even(p.out) &&
                     (int64_t)p.queries * p.heads <= FM_MAX_ROWS;
  return suits ? nullptr : "MLA";
}

size_t workspace(const void *problem, const fm_exec *exec) {
  fm_arena arena = {};
  plan_job(*(const fm_dense_problem *)problem, exec, &arena);
  return fm_arena_bytes(&arena);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_dense_problem &p = *(const fm_dense_problem *)problem;
  fm_arena arena = fm_arena_of(exec);
  const latent_job work = plan_job(p, exec, &arena);
  FM_TRY(fm_plan_dense_tasks(p, work.plan, {}, exec));
  FM_TRY(fm_launch(attend_latent, {dim3(exec->num_sms), THREADS, sizeof(cta_memory), true}, exec,
                   work));
  return fm_combine_dense_tasks(p, work.plan, exec);
}

} // namespace

const fm_kernel fm_latent_attention_sm90 = {"paged_attention.sm90", FM_BACKEND_SM90,
                                            cannot_implement, workspace, run};
