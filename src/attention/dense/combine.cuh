/* Dense attention's split-KV combine. A warp has a slice of one row, and when partials are many,
 * several lanes divide those of the same columns. Bound by the latency of L2. */
#ifndef FM_ATTENTION_DENSE_COMBINE_CUH
#define FM_ATTENTION_DENSE_COMBINE_CUH

#include "attention/dense/schedule.cuh"

/* The more partials there are, the narrower a slice, so that a lane waits for only one batch of
 * loads. */
template <fm_dtype TYPE> struct fm_dense_slices {
  static constexpr int COLUMNS = TYPE == FM_F32 ? 4 : 8; /* a lane's */
  static constexpr int BATCH = 8;                        /* partials in flight */
  int ways = 1; /* neighbouring lanes that share their columns */
  int width, across;

  __device__ __forceinline__ fm_dense_slices(const fm_dense_problem &p, int partials) {
    while (ways < FM_WARP_SIZE && ways * BATCH < partials)
      ways *= 2;
    width = FM_WARP_SIZE / ways * COLUMNS;
    across = (p.value_dim + width - 1) >> (__ffs(width) - 1);
  }

  /* row_of(cta, begins) is where a partial lies in `partials` and `stats`. */
  template <class RowOf>
  __device__ __forceinline__ void combine(const fm_dense_problem &p, int query, int head, int slice,
                                          fm_cta_span span, const void *partials,
                                          const fm_row_stats *stats, RowOf row_of) const {
    using combiner = fm_combiner<TYPE, COLUMNS, FM_BASE_E>;
    using codes = typename combiner::codes;
    const int way = fm_lane() & (ways - 1);
    const int column = slice * width + fm_lane() / ways * COLUMNS;
    combiner combined;
    combined.template add<BATCH>(span, way, ways, column < p.value_dim, [&](int cta, bool begins) {
      const int64_t at = row_of(cta, begins);
      const auto *row = (const typename codes::element *)partials + at * p.value_dim;
      return
          typename combiner::partial{stats[at], codes::template load<true>(row, column, COLUMNS)};
    });
    for (int mask = 1; mask < ways; mask *= 2)
      combined.add_lane_xor(mask);
    if (way > 0 || column >= p.value_dim)
      return;
    combined.scale(fm_dense_finalize(p, query, head, combined.stats(), column == 0));
    (p.out.dtype == FM_BF16 ? fm_narrow<FM_BF16>(combined.acc) : fm_narrow<FM_F16>(combined.acc))
        .store((uint16_t *)fm_at(&p.out, query, head) + column, COLUMNS);
  }
};

#endif
