/* What the kernels of a top-k among candidate blocks share, for flat and paged keys.
 *
 * The tuned ones first list a query's blocks in ascending order, each once. Laid end to end, those
 * are a short sequence, whose top-k has the right order and ties, and only needs renumbering. */
#ifndef FM_INDEXER_CANDIDATES_H
#define FM_INDEXER_CANDIDATES_H

#include "core/arena.h"
#include "indexer/paged.h"

FM_BEGIN_C

#define FM_MAX_CANDIDATES 8192
#define FM_NO_BLOCK INT32_MAX /* which sorts last */

typedef struct fm_candidate_problem {
  /* Of all keys. Flat ones have no table, and of the cache only a format, if that is FP4. */
  fm_paged_indexer_problem all;
  fm_view candidates;
  int32_t count, size; /* n and candidate_size */
} fm_candidate_problem;

/* Of the queries from `first` on. */
typedef struct fm_block_lists {
  int32_t *blocks;  /* [rows, n] */
  int32_t *lengths; /* [rows], in keys */
  int32_t first, rows;
} fm_block_lists;

static inline fm_block_lists fm_take_block_lists(const fm_candidate_problem *p, int32_t rows,
                                                 fm_arena *arena) {
  fm_block_lists lists = {NULL, NULL, 0, rows};
  lists.blocks = (int32_t *)fm_arena_take(arena, (int64_t)rows * p->count, sizeof(int32_t));
  lists.lengths = (int32_t *)fm_arena_take(arena, rows, sizeof(int32_t));
  return lists;
}

FM_INLINE bool fm_keys_are_paged(const fm_candidate_problem *p) { return p->all.cache.page_size; }

/* The most keys that a list can have. */
FM_INLINE int32_t fm_longest_list(const fm_candidate_problem *p) {
  return (int32_t)fm_min(p->count * p->size, p->all.indexer.keys);
}

/* A query, and where its keys are. */
typedef struct fm_candidate_query {
  int32_t t, sequence;
  int32_t start, length; /* of its range, which is empty in a masked sequence */
} fm_candidate_query;

FM_INLINE fm_candidate_query fm_candidate_query_at(const fm_candidate_problem *p, int32_t t) {
  const fm_range range = fm_indexer_range(&p->all.indexer, t);
  const int32_t sequence = fm_keys_are_paged(p) ? fm_sequence_of(&p->all.table, t) : 0;
  const fm_candidate_query query = {t, sequence, range.start,
                                    sequence < 0 ? 0 : range.end - range.start};
  return query;
}

/* Candidate j, or FM_NO_BLOCK if it is none of the query's blocks. */
FM_INLINE int32_t fm_candidate_at(const fm_candidate_problem *p, fm_candidate_query query,
                                  int32_t j) {
  const int32_t block = fm_index_at(&p->candidates, query.t, j);
  return block >= 0 && (int64_t)block * p->size < query.length ? block : FM_NO_BLOCK;
}

/* The keys in a list of `count` blocks, of which only the last can be partial. */
FM_INLINE int32_t fm_list_length(const fm_candidate_problem *p, fm_candidate_query query,
                                 int32_t count, int32_t last) {
  return (count - 1) * p->size + (int32_t)fm_min(p->size, query.length - last * p->size);
}

FM_INLINE int32_t *fm_listed_blocks(const fm_candidate_problem *p, const fm_block_lists *lists,
                                    int32_t t) {
  return lists->blocks + (int64_t)(t - lists->first) * p->count;
}

/* The position of key i of a query's list. */
FM_INLINE int32_t fm_listed_position(const fm_candidate_problem *p, const fm_block_lists *lists,
                                     fm_candidate_query query, int32_t i) {
  return query.start + fm_listed_blocks(p, lists, query.t)[i / p->size] * p->size + i % p->size;
}

/* What the result has for it. */
FM_INLINE int32_t fm_listed_index(const fm_candidate_problem *p, const fm_block_lists *lists,
                                  fm_candidate_query query, int32_t i) {
  const int32_t position = fm_listed_position(p, lists, query, i);
  return p->all.slots ? fm_slot_of(&p->all.table, query.sequence, position)
                      : position - (p->all.indexer.relative ? query.start : 0);
}

typedef struct fm_key_address {
  const uint8_t *key;   /* NULL if it is masked */
  const uint8_t *scale; /* an element of k_scale, a page's f32, or FP4's scales */
} fm_key_address;

FM_INLINE fm_key_address fm_candidate_key(const fm_candidate_problem *p, fm_candidate_query query,
                                          int32_t position) {
  const fm_indexer_problem *flat = &p->all.indexer;
  const fm_key_cache *cache = &p->all.cache;
  fm_key_address at = {NULL, NULL};
  if (!fm_keys_are_paged(p)) {
    at.key = (const uint8_t *)fm_at(&flat->k, position, 0);
    at.scale = flat->k_scale.data ? (const uint8_t *)fm_at(&flat->k_scale, position, 0) : NULL;
    return at;
  }
  const int32_t page = fm_table_entry(&p->all.table, query.sequence, position / cache->page_size);
  if (fm_page_exists(&p->all.table, page)) {
    at.key = fm_cached_key(cache, page, position % cache->page_size);
    at.scale = fm_cached_scale(cache, page, position % cache->page_size);
  }
  return at;
}

typedef struct fm_query_tensors {
  const fm_tensor *q, *weights, *q_scale;
} fm_query_tensors;

/* Checks queries in any format, and sets T, H and D. `flags` are those of a tensor rule. */
fm_status fm_check_queries(fm_query_tensors in, uint32_t flags, fm_checker *checker,
                           fm_paged_indexer_problem *paged, fm_dim *t);

/* Checks `candidate_size`, and `candidates` or `blocks`, either of which becomes p's `candidates`.
 * `flags` are those of a tensor rule. */
fm_status fm_check_candidates(fm_checker *checker, const fm_tensor *candidates,
                              const fm_tensor *blocks, int64_t size, fm_dim *t, uint32_t flags,
                              fm_candidate_problem *p);

/* Whether the caller's struct has that tensor. It may be absent, or older than the field. */
#define FM_HAS_TENSOR(type, args, field) \
  ((args) && (args)->struct_size >= FM_SIZE_THROUGH(type, field) && fm_is_given(&(args)->field))

extern const fm_kernel *const fm_candidate_topk_kernels[];
extern const fm_kernel fm_candidate_topk_reference, fm_candidate_topk_gpu, fm_candidate_topk_sm90;
FM_DECLARE_CPU_KERNELS(fm_candidate_topk);

FM_END_C

#endif
