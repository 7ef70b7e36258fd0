/* The candidate blocks of a group of neighbouring queries, which Hopper loads once for all. */
#ifndef FM_INDEXER_SM90_UNIONS_CUH
#define FM_INDEXER_SM90_UNIONS_CUH

#include "indexer/sm90/candidates.cuh"

constexpr int FM_UNION_QUERIES = 4; /* at most */
constexpr uint16_t FM_NOT_LISTED = 0xffff;

struct alignas(16) fm_union_block {
  int32_t page; /* with flat keys, its first key */
  uint32_t page_offset : 28, keys : 4;
  uint16_t places[FM_UNION_QUERIES]; /* in each query's own list */
};

struct fm_block_unions {
  fm_block_lists lists; /* as in fm_listed_scores, without the masked blocks */
  int32_t group_queries;
  fm_union_block *blocks; /* [group, group_queries * n] */
  int32_t *counts;        /* [group] */
  /* If given, a query that lists its whole range in order stays out of its union. This then has its
   * end, if it needs scores, and otherwise 0. */
  int32_t *whole_ends;

  unsigned groups() const { return (unsigned)fm_ceil_div(lists.rows, group_queries); }
};

fm_status fm_unite_blocks(const fm_candidate_problem &p, const fm_block_unions &unions,
                          const fm_exec *exec);

#endif
