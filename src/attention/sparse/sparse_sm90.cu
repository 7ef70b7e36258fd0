/* Sparse attention on Hopper: the kernels for one query at a time, and the choice of a kernel. */
#include "attention/sparse/grouped.cuh"
#include "attention/sparse/sm90/attend_few.cuh"
#include "attention/sparse/sm90/launch.cuh"
#include "attention/sparse/two_pass.cuh"

namespace {

template <int DIM, int HEADS>
__global__ __launch_bounds__(FEW_THREADS, 1) void attend_few(const __grid_constant__ job work) {
  init_barriers<few_qk_group<DIM, HEADS>, FM_WARPGROUP>();
  fm_grid_dependency_sync();
  if (!is_done(work))
    run_few_cta<DIM, HEADS>(work);
}

template <int DIM, int HEADS> fm_status launch_few(const job &work, const fm_exec *exec) {
  constexpr size_t BYTES = sizeof(typename few_qk_group<DIM, HEADS>::shared_type);
  return may_be_narrow(work.p)
             ? launch<DIM, HEADS, ANY_ROWS>(work, exec)
             : fm_launch(attend_few<DIM, HEADS>,
                         {work.split.grid(work.p), FEW_THREADS, BYTES, true}, exec, work);
}

template <int DIM> fm_status launch_for_heads(const job &work, const fm_exec *exec) {
  switch (work.split.tile_heads) {
  case 8:
    return launch_few<DIM, 8>(work, exec);
  case 16:
    return launch_few<DIM, 16>(work, exec);
  case 32:
    return launch<DIM, 32, ANY_ROWS>(work, exec);
  default:
    return widens(work.p) ? launch<DIM, 64, ANY_ROWS>(work, exec)
                          : launch<DIM, 64, BF16_ROWS>(work, exec);
  }
}

fm_status launch_for_shape(const job &work, const fm_exec *exec) {
  return work.p.dim == 576 ? launch_for_heads<576>(work, exec) : launch_for_heads<512>(work, exec);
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
  for (const fm_sparse_list &list : p.lists)
    if (const int format = list.cache.encoding.format;
        list.cache.codes && format != FM_KV_V32 && format != FM_KV_V4)
      return "caches with scales, and v4 beside no other format but bf16";
  return fm_sparse_misalignment(p);
}

size_t workspace(const void *problem, const fm_exec *exec) {
  const fm_sparse_problem &p = *(const fm_sparse_problem *)problem;
  if (fm_might_group(p, exec)) {
    fm_arena arena = {};
    plan_job(p, choose_tile(p), exec, &arena);
    fm_reserve_for_groups(p, exec, &arena);
    return fm_arena_bytes(&arena);
  }
  if (const int32_t rest = fm_two_pass_queries(p, exec))
    return fm_two_pass_workspace(fm_queries_from(p, p.queries - rest));
  return fm_split_kv_workspace(p, choose_tile(p), exec->num_sms, FM_BF16);
}

fm_status run_grouped_or_not(const fm_sparse_problem &p, const fm_exec *exec) {
  fm_arena arena = fm_arena_of(exec);
  job work = plan_job(p, choose_tile(p), exec, &arena);
  fm_grouping grouping;
  FM_TRY(fm_attend_if_grouping_pays(p, exec, &arena, &grouping));
  work.is_done = grouping.chosen;
  FM_TRY(launch_for_shape(work, exec));
  return fm_combine_chosen_splits({p, work.split}, grouping.way, grouping.chosen, exec);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_sparse_problem &p = *(const fm_sparse_problem *)problem;
  if (fm_might_group(p, exec))
    return run_grouped_or_not(p, exec);
  fm_sparse_problem first = p;
  first.queries -= fm_two_pass_queries(p, exec);
  if (first.queries)
    FM_TRY(run_in_one_pass(first, exec, launch_for_shape));
  return first.queries == p.queries
             ? FM_OK
             : fm_attend_in_two_passes(fm_queries_from(p, first.queries), exec);
}

} // namespace

const fm_kernel FM_TYPED_SYMBOL(fm_sparse_attention_sm90) = {
    "sparse_attention.sm90", FM_BACKEND_SM90, cannot_implement, workspace, run};
