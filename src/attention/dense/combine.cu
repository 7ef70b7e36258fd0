#include "attention/dense/combine.cuh"
#include "gpu/launch.cuh"

namespace {

constexpr int WARPS = 4, THREADS = WARPS * FM_WARP_SIZE;
constexpr int COLUMNS = 4, BATCH = 8; /* a lane's, and its partials in flight */

/* A warp has a slice of one row. The more partials there are, the narrower it is, so that a lane
 * waits for only one batch of loads. */
struct row_slices {
  int ways_log2 = 0; /* see fm_combine_dense_columns */
  int width, across;

  __device__ __forceinline__ row_slices(const fm_dense_problem &p, int partials) {
    while (1 << ways_log2 < FM_WARP_SIZE && BATCH << ways_log2 < partials)
      ways_log2++;
    width = FM_WARP_SIZE * COLUMNS >> ways_log2;
    across = (p.value_dim + width - 1) >> (__ffs(width) - 1);
  }
};

/* Runs on the attention kernel's grid, with a third dimension for many rows. A tile's slices of
 * rows are shared by all of its CTAs but the last. */
__global__ __launch_bounds__(THREADS) void combine_splits(const fm_dense_problem p,
                                                          const fm_dense_work work) {
  fm_grid_dependency_sync();
  const fm_dense_span span = work.spans[work.cta()];
  const int sharers = span.ctas.last - span.ctas.first;
  const row_slices slices(p, sharers + 1);
  const int block = (work.cta() - span.ctas.first) * (int)gridDim.z + (int)blockIdx.z;
  for (int slice = block * WARPS + fm_warp_index(); slice < span.rows.count * slices.across;
       slice += sharers * (int)gridDim.z * WARPS) {
    const int row = slice / slices.across;
    const int column =
        slice % slices.across * slices.width + (fm_lane() * COLUMNS & (slices.width - 1));
    fm_combine_dense_columns<FM_F32, COLUMNS, BATCH>(
        p,
        {work.query_of(span.rows, row), work.head_of(span.rows, row), column, column < p.value_dim},
        slices.ways_log2, span.ctas, work.partials, work.stats,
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
