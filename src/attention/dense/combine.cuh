/* Dense attention's split-KV combine. A lane has some columns of one row, and when partials are
 * many, several lanes divide those of the same columns. Bound by the latency of L2. */
#ifndef FM_ATTENTION_DENSE_COMBINE_CUH
#define FM_ATTENTION_DENSE_COMBINE_CUH

#include "attention/dense/schedule.cuh"

/* A lane's columns of the output. */
struct fm_dense_columns {
  int query, head, first;
  bool exist;
};

/* The warp is cut into 2^ways_log2 parts that have the same columns, and a lane has BATCH partials
 * in flight. The whole warp has one span. row_of(cta, begins) is where a partial lies in `partials`
 * and `stats`. */
template <fm_dtype TYPE, int COLUMNS, int BATCH, class RowOf>
FM_DEVICE void fm_combine_dense_columns(const fm_dense_problem &p, fm_dense_columns own,
                                        int ways_log2, fm_cta_span span, const void *partials,
                                        const fm_row_stats *stats, RowOf row_of) {
  using combiner = fm_combiner<TYPE, COLUMNS, FM_BASE_E>;
  using codes = typename combiner::codes;
  const int ways = 1 << ways_log2, way = (fm_lane() << ways_log2) / FM_WARP_SIZE;
  combiner combined;
  combined.template add<BATCH>(span, way, ways, own.exist, [&](int cta, bool begins) {
    const int64_t at = row_of(cta, begins);
    const auto *row = (const typename codes::element *)partials + at * p.value_dim;
    return
        typename combiner::partial{stats[at], codes::template load<true>(row, own.first, COLUMNS)};
  });
  for (int mask = FM_WARP_SIZE >> ways_log2; mask < FM_WARP_SIZE; mask *= 2)
    combined.add_lane_xor(mask);
  if (way > 0 || !own.exist)
    return;
  combined.scale(fm_dense_finalize(p, own.query, own.head, combined.stats(), own.first == 0));
  (p.out.dtype == FM_BF16 ? fm_narrow<FM_BF16>(combined.acc) : fm_narrow<FM_F16>(combined.acc))
      .store((uint16_t *)fm_at(&p.out, own.query, own.head) + own.first, COLUMNS);
}

#endif
