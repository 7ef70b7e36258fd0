#include "attention/dense/combine.cuh"
#include "gpu/launch.cuh"

namespace {

constexpr int WARPS = 4, THREADS = WARPS * FM_WARP_SIZE;

/* Runs on the attention kernel's grid, with a third dimension for many rows. A tile's slices of
 * rows are shared by all of its CTAs but the last. */
__global__ __launch_bounds__(THREADS) void combine_splits(const fm_dense_problem p,
                                                          const fm_dense_work work) {
  fm_grid_dependency_sync();
  const fm_dense_span span = work.spans[work.cta()];
  const int sharers = span.ctas.last - span.ctas.first;
  const fm_dense_slices<FM_F32> slices(p, sharers + 1);
  const int block = (work.cta() - span.ctas.first) * (int)gridDim.z + (int)blockIdx.z;
  for (int slice = block * WARPS + fm_warp_index(); slice < span.rows.count * slices.across;
       slice += sharers * (int)gridDim.z * WARPS) {
    const int row = slice / slices.across;
    slices.combine(p, work.query_of(span.rows, row), work.head_of(span.rows, row),
                   slice % slices.across, span.ctas, work.partials, work.stats,
                   [&](int cta, bool begins) { return work.partial_row(cta, begins, row); });
  }
}

} // namespace

fm_status fm_combine_dense_splits(const fm_dense_problem &p, const fm_dense_work &work,
                                  const fm_exec *exec) {
  if (!work.splits)
    return FM_OK;
  dim3 blocks = work.grid(p);
  blocks.z = (unsigned)fm_ceil_div(fm_min(fm_dense_usual_rows(p), work.tile_rows), WARPS);
  return fm_launch(combine_splits, {blocks, THREADS, 0, true}, exec, p, work);
}
