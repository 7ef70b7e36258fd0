/* The kernel for one query at a time, and what the builds for different rows share on the host. */
#ifndef FM_ATTENTION_SPARSE_SM90_LAUNCH_CUH
#define FM_ATTENTION_SPARSE_SM90_LAUNCH_CUH

#include "attention/sparse/sm90/alignment.cuh"
#include "attention/sparse/sm90/attend.cuh"
#include "gpu/launch.cuh"

namespace {

FM_DEVICE bool is_done(const job &work) { return work.is_done && fm_uniform(*work.is_done); }

template <int DIM, int HEADS, row_source SOURCE>
__global__ __launch_bounds__(THREADS, 1) void attend(const __grid_constant__ job work) {
  init_barriers<qk_group_of<DIM, HEADS, SOURCE>>();
  fm_grid_dependency_sync();
  if (!is_done(work))
    run_cta<DIM, HEADS, SOURCE>(work);
}

template <int DIM, int HEADS, row_source SOURCE>
fm_status launch(const job &work, const fm_exec *exec) {
  return fm_launch(attend<DIM, HEADS, SOURCE>,
                   {work.split.grid(work.p), THREADS, sizeof(shared_of<DIM, HEADS, SOURCE>), true},
                   exec, work);
}

template <class Launch>
fm_status run_in_one_pass(const fm_sparse_problem &whole, const fm_exec *exec, Launch launch_job) {
  return fm_for_each_launch(whole, [&](const fm_sparse_problem &p) {
    fm_arena arena = fm_arena_of(exec);
    const job work = plan_job(p, choose_tile(p), exec, &arena);
    FM_TRY(launch_job(work, exec));
    return fm_combine_splits(p, work.split, exec);
  });
}

} // namespace

#endif
