/* How Hopper's kernels read candidate blocks and find their keys. */
#ifndef FM_INDEXER_SM90_CANDIDATES_CUH
#define FM_INDEXER_SM90_CANDIDATES_CUH

#include "gpu/index_readers.cuh"
#include "indexer/candidates.h"

constexpr int FM_BLOCK_KEYS = 8;

/* Rows count from query `first`. A flat block's page is its first key. */
struct fm_candidate_reader {
  fm_index_reader starts, ends, sequences, along_row;
  int64_t pitch;
  fm_table_reader table;
  int32_t first, count;
  bool slots, relative;

  static fm_candidate_reader of(const fm_candidate_problem &p, int32_t first) {
    const fm_indexer_problem &in = p.all.indexer;
    fm_view row = fm_view_from(p.candidates, first);
    row.stride[0] = row.stride[1];
    return {fm_index_reader::of(in.starts, first, in.keys),
            fm_index_reader::of(in.ends, first, in.keys),
            fm_index_reader::of(p.all.table.sequences, first, INT32_MAX),
            fm_index_reader::of(row, 0, FM_MAX_ROWS / FM_BLOCK_KEYS),
            p.candidates.stride[0] * p.candidates.element_size,
            fm_table_reader::of(p.all.table),
            first,
            p.count,
            p.all.slots,
            in.relative};
  }

  struct pending_query {
    fm_pending_index start, end, sequence;
  };

  __device__ __forceinline__ pending_query request_query(int row) const {
    return {starts.request(row, 0), ends.request(row, ends.limit),
            sequences.request(row, table.sequence_queries.quotient(first + row))};
  }

  __device__ __forceinline__ fm_candidate_query settle_query(int row, pending_query given) const {
    const int sequence = table.is_given ? sequences.settle(given.sequence) : 0;
    const int start = max(starts.settle(given.start), 0);
    const bool sees = !table.is_given || table.has_sequence(sequence);
    return {row, sequence, start, sees ? max(ends.settle(given.end) - start, 0) : 0};
  }

  __device__ __forceinline__ fm_pending_index request_block(int row, int j) const {
    fm_index_reader own = along_row;
    own.data += row * pitch;
    return own.request(min(j, count - 1), 0);
  }

  /* Negative unless it is one of the query's. */
  __device__ __forceinline__ int settle_block(fm_candidate_query query, int j,
                                              fm_pending_index given) const {
    const int block = along_row.settle(given);
    return j < count && block * FM_BLOCK_KEYS < query.length ? block : -1;
  }

  __device__ __forceinline__ fm_pending_index request_page(fm_candidate_query query,
                                                           int block) const {
    return table.request(query.sequence, block * FM_BLOCK_KEYS, table.is_given && block >= 0);
  }

  /* Negative if there is no such block, or it is masked. */
  __device__ __forceinline__ int settle_page(fm_candidate_query query, int block,
                                             fm_pending_index given) const {
    if (table.is_given)
      return table.exists(given) ? given.low : -1;
    return block < 0 ? -1 : query.start + block * FM_BLOCK_KEYS;
  }

  __device__ __forceinline__ int page_offset(int block) const {
    return table.page_size.remainder(block * FM_BLOCK_KEYS);
  }

  /* What the result has for a block's first key. */
  __device__ __forceinline__ int number(fm_candidate_query query, int block, int page) const {
    return slots ? page * table.page_size.value + page_offset(block)
                 : block * FM_BLOCK_KEYS + (relative ? 0 : query.start);
  }
};

/* Keys or their scales. */
struct fm_paged_bytes {
  const char *data;
  int64_t page_pitch, key_pitch;

  static fm_paged_bytes of_flat(const fm_view &view) {
    const int64_t pitch = view.stride[0] * view.element_size;
    return {(const char *)view.data, pitch, pitch};
  }
  static fm_paged_bytes of_keys(const fm_candidate_problem &p) {
    const fm_key_cache &cache = p.all.cache;
    if (!fm_keys_are_paged(&p))
      return of_flat(p.all.indexer.k);
    return {(const char *)cache.data, cache.page_bytes, cache.key_bytes};
  }
  static fm_paged_bytes of_scales(const fm_candidate_problem &p) {
    const fm_key_cache &cache = p.all.cache;
    if (!fm_keys_are_paged(&p))
      return of_flat(p.all.indexer.k_scale);
    return {(const char *)fm_cached_scale(&cache, 0, 0), cache.page_bytes, cache.scale_bytes};
  }

  bool is_aligned(int bytes) const {
    return ((uintptr_t)data | page_pitch | key_pitch) % bytes == 0;
  }

  __device__ __forceinline__ const char *at(int page, int key) const {
    return data + (uint32_t)page * page_pitch + (uint32_t)key * key_pitch;
  }
};

/* A pass of queries leaves these for the top-k. A list has a query's blocks, ascending, by what the
 * result has for their first keys, or -1 if those are masked. Its scores follow that order. */
struct fm_listed_scores {
  fm_block_lists lists;
  float *scores;
  int32_t pitch;
};

/* In one launch, which reads keys once for each query. */
fm_status fm_score_each_list(const fm_candidate_problem &p, const fm_listed_scores &out,
                             const fm_exec *exec);

#endif
