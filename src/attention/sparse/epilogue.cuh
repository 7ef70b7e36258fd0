/* The end of a row of sparse attention on a GPU. */
#ifndef FM_ATTENTION_SPARSE_EPILOGUE_CUH
#define FM_ATTENTION_SPARSE_EPILOGUE_CUH

#include "attention/softmax.cuh"
#include "attention/sparse/schedule.cuh"

/* Stores the statistics if `stores`, and returns the factor from the accumulators to the output. */
FM_DEVICE float fm_sparse_finalize(const fm_sparse_problem &p, int query, int head,
                                   fm_row_stats row, bool stores) {
  const float lse = fm_rounded_product(row.shift + log2f(row.row_sum), FM_LN_2);
  if (p.lse.data && stores)
    *(float *)fm_at(&p.lse, query, head) = lse;
  if (p.max_logits.data && stores)
    *(float *)fm_at(&p.max_logits, query, head) = isnan(lse) ? lse : row.true_max * FM_LN_2;
  return row.row_sum == 0 ? 0 : fm_sink_gate(&p.sink, head, lse) / row.row_sum;
}

/* The same at the end of a piece, whole or not, for head `own_head` of the CTA's tile. */
FM_DEVICE float fm_finish_piece(const fm_sparse_problem &p, const fm_split_kv &split, int query,
                                int partial, int own_head, fm_row_stats row, bool stores) {
  const int head = (int)blockIdx.y * split.tile_heads + own_head;
  if (head >= fm_query_heads(p, split, query))
    return 0;
  if (partial < 0)
    return fm_sparse_finalize(p, query, head, row, stores);
  if (stores)
    split.stats[partial * split.tile_heads + own_head] = row;
  return 1;
}

/* For a head that four lanes share. */
FM_DEVICE float fm_finish_piece(const fm_sparse_problem &p, const fm_split_kv &split, int query,
                                int partial, int own_head, const fm_online_softmax<> &softmax,
                                float row_sum) {
  return fm_finish_piece(p, split, query, partial, own_head,
                         {fm_row_max(softmax.true_max), softmax.row_max, row_sum},
                         fm_lane() % fm_quad_row::LANES == 0);
}

#endif
