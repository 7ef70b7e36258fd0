/* The combine for Hopper's dense attention. The planner has dealt its warps to the sequences. */
#include "attention/dense/combine.cuh"
#include "attention/dense/sm90/plan.cuh"
#include "gpu/launch.cuh"

namespace {

/* A CTA fills an SM. Smaller ones would crowd onto the first SMs that fall idle. */
constexpr int WARPS = 20, THREADS = WARPS * FM_WARP_SIZE;

/* Partials that a warp has read in whole lines need not be written back. */
template <fm_dtype TYPE>
FM_DEVICE void discard_partials(const fm_dense_problem &p, const fm_dense_plan &plan,
                                fm_dense_share share, int row, fm_dense_columns own) {
  constexpr int SIZE = TYPE == FM_F32 ? 4 : 2;
  const int row_bytes = p.value_dim * SIZE;
  const int warp_bytes = FM_WARP_SIZE * FM_COMBINED_COLUMNS * SIZE >> share.ways_log2;
  __syncwarp();
  if (!own.exist || (row_bytes | warp_bytes | own.first * SIZE) % FM_LINE_BYTES)
    return;
  char *first =
      (char *)plan.partials + (int64_t)(share.first_partial + row) * row_bytes + own.first * SIZE;
#pragma unroll 1
  for (int split = (fm_lane() << share.ways_log2) / FM_WARP_SIZE; split < share.splits;
       split += 1 << share.ways_log2)
    fm_discard_line(first + (int64_t)(split * share.rows) * row_bytes);
}

template <fm_dtype TYPE>
__global__ __launch_bounds__(THREADS,
                             1) void combine_tasks(const __grid_constant__ fm_dense_problem p,
                                                   const __grid_constant__ fm_dense_plan plan,
                                                   const fm_divisor32 lanes_across,
                                                   const fm_divisor32 heads) {
  const int total = __ldcg(&plan.warps_before[fm_dense_sequence_count(&p)]);
#pragma unroll 1
  for (int warp = fm_warp_index() * (int)gridDim.x + (int)blockIdx.x; warp < total;
       warp += (int)gridDim.x * WARPS) {
    const int b = fm_dense_sequence_of(p, plan.warps_before, warp);
    const fm_dense_share share = plan.shares[b];
    const int width = FM_WARP_SIZE >> share.ways_log2;
    const int lane = (warp - plan.warps_before[b]) * width + (fm_lane() & (width - 1));
    const int row = lanes_across.quotient(lane);
    const fm_dense_columns own = {share.first_query + heads.quotient(row), heads.remainder(row),
                                  lanes_across.remainder(lane) * FM_COMBINED_COLUMNS,
                                  row < share.rows};
    fm_grid_dependency_wait();
    fm_launch_dependents();
    fm_combine_dense_columns<TYPE, FM_COMBINED_COLUMNS, fm_combined_batch(TYPE)>(
        p, own, share.ways_log2, {0, share.splits - 1}, plan.partials, plan.stats,
        [&](int split, bool) { return share.first_partial + split * share.rows + row; });
    discard_partials<TYPE>(p, plan, share, row, own);
  }
  if (blockIdx.x == 0)
    fm_grid_dependency_wait(); /* the next kernel waits for this one alone */
}

} // namespace

fm_status fm_combine_dense_tasks(const fm_dense_problem &p, const fm_dense_plan &plan,
                                 const fm_exec *exec) {
  if (!plan.partial_room)
    return FM_OK;
  const int across = p.value_dim / FM_COMBINED_COLUMNS;
  const int64_t ctas =
      fm_min(fm_ceil_div((int64_t)plan.partial_room * across, FM_WARP_SIZE), plan.ctas);
  return fm_launch(plan.tiling.partial_type == FM_F32 ? combine_tasks<FM_F32>
                                                      : combine_tasks<FM_BF16>,
                   {dim3((unsigned)ctas), THREADS, 0, true}, exec, p, plan,
                   fm_divisor32::of(across), fm_divisor32::of(p.heads));
}
