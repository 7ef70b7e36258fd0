/* Dense attention's split-KV combine. A warp has a slice of one row, and when partials are many,
 * several lanes divide those of the same columns. Bound by the latency of L2. */
#include "attention/dense/schedule.cuh"
#include "gpu/launch.cuh"

namespace {

constexpr int WARPS = 4, THREADS = WARPS * FM_WARP_SIZE;
constexpr int COLUMNS = 4; /* a lane's */
constexpr int BATCH = 8;   /* partials in flight */

/* `ways` neighbouring lanes, a power of two, share the columns and divide the partials. */
FM_DEVICE void combine_columns(const fm_dense_problem &p, const fm_dense_work &work,
                               const fm_dense_span &span, int ways, int row, int column) {
  using combiner = fm_combiner<FM_F32, COLUMNS, FM_BASE_E>;
  const int way = fm_lane() & (ways - 1);
  combiner combined;
  combined.add<BATCH>(span.ctas, way, ways, column < p.value_dim, [&](int cta, bool begins) {
    const int64_t at = work.partial_row(cta, begins, row);
    return combiner::partial{
        work.stats[at],
        combiner::codes::load<true>(work.partials + at * p.value_dim, column, COLUMNS)};
  });
  for (int mask = 1; mask < ways; mask *= 2)
    combined.add_lane_xor(mask);
  if (way > 0 || column >= p.value_dim)
    return;
  const int query = work.query_of(span.rows, row);
  const int head = work.head_of(span.rows, row);
  combined.scale(fm_dense_finalize(p, query, head, combined.stats(), column == 0));
  (p.out.dtype == FM_BF16 ? fm_narrow<FM_BF16>(combined.acc) : fm_narrow<FM_F16>(combined.acc))
      .store((uint16_t *)fm_at(&p.out, query, head) + column, COLUMNS);
}

/* Runs on the attention kernel's grid, with a third dimension for many rows. A tile's slices of
 * rows are shared by all of its CTAs but the last. The more partials it has, the narrower a slice,
 * so that a lane waits for only one batch of loads. */
__global__ __launch_bounds__(THREADS) void combine_splits(const fm_dense_problem p,
                                                          const fm_dense_work work) {
  fm_grid_dependency_sync();
  const fm_dense_span span = work.spans[work.cta()];
  const int sharers = span.ctas.last - span.ctas.first;
  int ways = 1;
  while (ways < FM_WARP_SIZE && ways * BATCH <= sharers)
    ways *= 2;
  const int width = FM_WARP_SIZE / ways * COLUMNS;
  const int across = (p.value_dim + width - 1) / width;
  const int block = (work.cta() - span.ctas.first) * (int)gridDim.z + (int)blockIdx.z;
  for (int slice = block * WARPS + fm_warp_index(); slice < span.rows.count * across;
       slice += sharers * (int)gridDim.z * WARPS)
    combine_columns(p, work, span, ways, slice / across,
                    slice % across * width + fm_lane() / ways * COLUMNS);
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
