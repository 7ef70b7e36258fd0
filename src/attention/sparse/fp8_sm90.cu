/* Sparse attention on e4m3 q and kv on Hopper. A persistent CTA has a tile of 16 to 64 heads, and
 * takes its queries' lists 64 rows at a time. One warpgroup gathers them, one computes Q K^T and
 * the softmax, and two more each accumulate P V for half of the output's columns, in e4m3 or in
 * f16. Q arrives as a step of the same pipeline. Bound by the latencies in the softmax's
 * warpgroup. */
#include "attention/sparse/sm90/alignment.cuh"
#include "attention/sparse/sm90/fp8_producer.cuh"
#include "attention/sparse/sm90/fp8_softmax.cuh"
#include "attention/sparse/sm90/fp8_values.cuh"
#include "gpu/launch.cuh"

namespace {

constexpr int SPLIT_COST = 10; /* in steps */

template <int REGISTERS> FM_DEVICE void set_registers() {
  if constexpr (REGISTERS > (64 << 10) / THREADS)
    fm_reg_alloc<REGISTERS>();
  else
    fm_reg_dealloc<REGISTERS>();
}

template <class T>
__global__ __launch_bounds__(THREADS, 1) void attend(const __grid_constant__ job work) {
  /* Hidden from ptxas, which would derive the address anew at each use. */
  auto &shared = *(shared_layout<T> *)__cvta_shared_to_generic(
      (uint32_t)fm_uniform((int)fm_shared_address(&fm_shared<shared_layout<T>>())));
  if (threadIdx.x < T::STAGES) {
    shared.full[threadIdx.x].init(FM_WARPGROUP + WARPS);
    shared.empty[threadIdx.x].init(3 * FM_WARPGROUP);
  }
  if (threadIdx.x < PROB_SLOTS) {
    shared.probs_full[threadIdx.x].init(FM_WARPGROUP);
    shared.probs_empty[threadIdx.x].init(2 * FM_WARPGROUP);
  }
  if (threadIdx.x == 0)
    shared.zeros = {};
  fm_grid_dependency_sync();
  fm_find_cta_range<THREADS>(work.p, work.split, shared.range, shared.warp_steps);
  const int group = fm_warpgroup_index();
  if (group < 2) {
    set_registers<T::PV_REGISTERS>();
    run_values<T>(work, shared);
  } else if (group == 2) {
    set_registers<T::QK_REGISTERS>();
    softmax_role<T>{work, shared}.run();
  } else {
    set_registers<T::PRODUCER_REGISTERS>();
    producer<T>{work, shared}.run();
  }
}

template <class T> fm_status launch(const job &work, const fm_exec *exec) {
  static_assert(sizeof(shared_layout<T>) <= FM_SM90_SHARED_BYTES);
  return fm_launch(attend<T>, {work.split.grid(work.p), THREADS, sizeof(shared_layout<T>), true},
                   exec, work);
}

template <int DIM, int HEADS> fm_status launch_for_mode(const job &work, const fm_exec *exec) {
  return work.p.fp8_probabilities ? launch<tiling<DIM, HEADS, true>>(work, exec)
                                  : launch<tiling<DIM, HEADS, false>>(work, exec);
}

template <int DIM> fm_status launch_for_heads(const job &work, const fm_exec *exec) {
  switch (work.split.tile_heads) {
  case 16:
    return launch_for_mode<DIM, 16>(work, exec);
  case 32:
    return launch_for_mode<DIM, 32>(work, exec);
  default:
    return launch_for_mode<DIM, 64>(work, exec);
  }
}

int choose_tile(int heads) { return heads <= 16 ? 16 : heads <= 32 ? 32 : 64; }

/* Steps are short here, so split-KV pays only where whole lists would leave many SMs idle. No list
 * is likely to be longer than its cache. */
bool splitting_pays(const fm_sparse_problem &p, int num_sms) {
  const auto longest = [&](int i) { return min(p.lists[i].entries, p.lists[i].cache.slots); };
  const int64_t steps = fm_steps_of(longest(0), longest(1));
  const int64_t ctas = fm_max(num_sms / fm_ceil_div(p.heads, choose_tile(p.heads)), 1);
  return fm_ceil_div(p.queries, ctas) * steps > fm_ceil_div(p.queries * steps, ctas) + SPLIT_COST;
}

/* The planner does not split an invariant call. */
fm_sparse_problem for_planner(const void *problem, const fm_exec *exec) {
  fm_sparse_problem p = *(const fm_sparse_problem *)problem;
  p.batch_invariant |= !splitting_pays(p, exec->num_sms);
  return p;
}

job plan(const fm_sparse_problem &p, const fm_exec *exec, fm_arena *arena) {
  return {p, fm_plan_split_kv(p, choose_tile(p.heads), exec->num_sms, FM_BF16, arena)};
}

const char *cannot_implement(const void *problem) {
  const fm_sparse_problem &p = *(const fm_sparse_problem *)problem;
  if ((p.dim != 512 && p.dim != 576) || p.value_dim != VALUE_DIM)
    return "D of 512 or 576 and value_dim of 512";
  return fm_sparse_misalignment(p);
}

size_t workspace(const void *problem, const fm_exec *exec) {
  const fm_sparse_problem p = for_planner(problem, exec);
  return fm_split_kv_workspace(p, choose_tile(p.heads), exec->num_sms, FM_BF16);
}

fm_status run(const void *problem, const fm_exec *exec) {
  return fm_for_each_launch(for_planner(problem, exec), [&](const fm_sparse_problem &p) {
    fm_arena arena = fm_arena_of(exec);
    const job work = plan(p, exec, &arena);
    FM_TRY(p.dim == 576 ? launch_for_heads<576>(work, exec) : launch_for_heads<512>(work, exec));
    return fm_combine_splits(p, work.split, exec);
  });
}

} // namespace

const fm_kernel fm_sparse_attention_fp8_sm90 = {"sparse_attention.sm90", FM_BACKEND_SM90,
                                                cannot_implement, workspace, run};
