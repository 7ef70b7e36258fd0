/* The CPU scan over candidate blocks, for a pass of queries at a time. Each query is a sequence of
 * its own, so keys are packed once for each. Bound by that and by the FMA units. */
#include "cpu/parallel.h"
#include "indexer/candidates.h"
#include "indexer/scan_cpu.h"
#include "topk/heap.h"

enum { PASS_BLOCKS = 1 << 20 };

typedef struct pass {
  fm_indexer_problem listed; /* first, where the scan's calls find it; its keys are the lists' */
  fm_view q_block_scales;
  const fm_candidate_problem *p;
  fm_block_lists lists;
  uint64_t *room; /* n for each worker, to sort in */
} pass;

static void list_blocks(const void *given, int64_t row, int64_t worker) {
  const pass *job = given;
  const fm_candidate_problem *p = job->p;
  const fm_candidate_query query = fm_candidate_query_at(p, job->lists.first + (int32_t)row);
  fm_heap found = {job->room + worker * p->count, 0};
  bool ascends = true;
  for (int32_t j = 0; j < p->count; j++) {
    const int32_t block = fm_candidate_at(p, query, j);
    if (block == FM_NO_BLOCK)
      continue;
    ascends &= found.size == 0 || fm_rank_position(found.ranks[found.size - 1]) <= block;
    found.ranks[found.size++] = fm_rank(0, block);
  }
  if (!ascends)
    fm_heap_sort(found, false);
  int32_t count = 0;
  for (int64_t i = 0; i < found.size; i++)
    if (i == 0 || found.ranks[i] != found.ranks[i - 1])
      fm_listed_blocks(p, &job->lists, query.t)[count++] = fm_rank_position(found.ranks[i]);
  job->lists.lengths[row] =
      count ? fm_list_length(p, query, count, fm_rank_position(found.ranks[found.size - 1])) : 0;
}

static int32_t own_sequence(const fm_indexer_problem *listed, int32_t row) {
  (void)listed;
  return row;
}

/* The tile ends where pages that exist meet pages that do not. */
static void locate(const fm_indexer_problem *listed, int32_t row, fm_key_tile *tile) {
  const pass *job = (const pass *)listed;
  const fm_candidate_query query = fm_candidate_query_at(job->p, job->lists.first + row);
  for (int32_t i = 0; i < tile->keys.end - tile->keys.start; i++) {
    const int32_t position = fm_listed_position(job->p, &job->lists, query, tile->keys.start + i);
    const fm_key_address at = fm_candidate_key(job->p, query, position);
    if (i > 0 && !at.key != tile->masked) {
      tile->keys.end = tile->keys.start + i;
      return;
    }
    tile->masked = !at.key;
    tile->at[i] = at.key;
    tile->scales_at[i] = at.scale;
    __builtin_prefetch(at.scale, 0, 2); /* the matmul prefetches only the keys */
  }
}

static void renumber(const fm_indexer_problem *listed, int32_t row) {
  const pass *job = (const pass *)listed;
  const fm_candidate_query query = fm_candidate_query_at(job->p, job->lists.first + row);
  int32_t *indices = fm_at(&listed->indices, row, 0);
  for (int32_t i = 0; i < listed->topk && indices[i] >= 0; i++)
    indices[i] = fm_listed_index(job->p, &job->lists, query, indices[i]);
}

static int32_t planned_rows(const fm_candidate_problem *p) {
  return (int32_t)fm_min(p->all.indexer.queries, PASS_BLOCKS / fm_max(p->count, 1));
}

static pass pass_from(const fm_candidate_problem *p, int32_t first, const fm_exec *exec,
                      fm_arena *arena) {
  const fm_indexer_problem *all = &p->all.indexer;
  pass job = {*all, fm_view_from(p->all.q_block_scales, first), p,
              fm_take_block_lists(p, planned_rows(p), arena), NULL};
  job.room = fm_arena_take(arena, fm_workers(exec, job.lists.rows) * p->count, sizeof *job.room);
  job.lists.first = first;
  job.lists.rows = (int32_t)fm_min(job.lists.rows, all->queries - first);
  fm_indexer_problem *listed = &job.listed;
  fm_view *const of_queries[] = {&listed->q, &listed->weights, &listed->q_scale, &listed->indices,
                                 &listed->values};
  for (size_t i = 0; i < FM_COUNT(of_queries); i++)
    *of_queries[i] = fm_view_from(*of_queries[i], first);
  listed->starts = (fm_view){0};
  listed->ends = (fm_view){job.lists.lengths, {1}, FM_I32, sizeof(int32_t)};
  listed->queries = job.lists.rows;
  listed->keys = fm_longest_list(p);
  return job;
}

static fm_scan scan_of(const pass *job) {
  const fm_paged_indexer_problem *all = &job->p->all;
  const bool is_fp4 = all->cache.format == FM_KEYS_FP4;
  const bool has_scales = fm_keys_are_paged(job->p) ? all->cache.format == FM_KEYS_FP8
                                                    : all->indexer.k_scale.dtype != FM_DTYPE_NONE;
  return (fm_scan){.p = &job->listed,
                   .q_block_scales = &job->q_block_scales,
                   .key_dtype = is_fp4 ? FM_U8 : all->indexer.q.dtype,
                   .has_key_scales = has_scales && !is_fp4,
                   .group = 1,
                   .sequence_of = own_sequence,
                   .locate = locate,
                   .renumber = renumber};
}

static size_t pass_bytes(const fm_candidate_problem *p, int32_t first, const fm_exec *exec) {
  fm_arena arena = {0};
  const pass job = pass_from(p, first, exec, &arena);
  return fm_arena_bytes(&arena) + fm_scan_workspace(scan_of(&job), exec);
}

/* A short last pass may split its queries into more parts than a whole one. */
static size_t workspace(const void *problem, const fm_exec *exec) {
  const fm_candidate_problem *p = problem;
  const int32_t last = (p->all.indexer.queries - 1) / planned_rows(p) * planned_rows(p);
  return (size_t)fm_max((int64_t)pass_bytes(p, 0, exec), (int64_t)pass_bytes(p, last, exec));
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_candidate_problem *p = problem;
  for (int32_t first = 0; first < p->all.indexer.queries; first += planned_rows(p)) {
    fm_arena arena = fm_arena_of(exec);
    const pass job = pass_from(p, first, exec, &arena);
    fm_exec rest = *exec;
    rest.context.workspace = fm_arena_take(&arena, 0, 1);
    fm_parallel_for(exec, job.lists.rows, list_blocks, &job);
    FM_TRY(fm_scan_run(scan_of(&job), &rest));
  }
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_candidate_topk) = FM_SCAN_KERNEL("candidate_topk", workspace, run);
