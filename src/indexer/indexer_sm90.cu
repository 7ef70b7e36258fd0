/* The indexer's operations on Hopper, as passes of the scorer over flat keys or FP8 pages.
 *
 * A top-k writes all its scores for topk/sieve.cuh if they fit in the workspace, and otherwise only
 * lists of candidates. Where that depends on the ranges, the scorer decides, and both kinds of
 * selection are launched after it. So neither time nor touched memory follows a table's width.
 * To choose candidate blocks as well, the scorer also writes each block's largest score. */
#include "indexer/choice.h"
#include "indexer/paged_passes.cuh"
#include "indexer/sm90/job.cuh"
#include "sm90/tma.cuh"
#include "topk/blocks.h"
#include "topk/sieve.cuh"

namespace {

/* Flat keys have no table. */
using problem = fm_paged_indexer_problem;

constexpr int64_t LINE = FM_LINE_BYTES / sizeof(float);
constexpr int BLOCK = 8; /* keys under one of the scorer's maxima */

fm_scorer_job job_for(const problem &paged, const fm_paged_pass &pass) {
  const fm_indexer_problem &p = paged.indexer;
  fm_scorer_job job = {};
  job.starts = fm_index_reader::of(p.starts, pass.first_query, p.keys);
  job.ends = fm_index_reader::of(p.ends, pass.first_query, p.keys);
  job.sequences = fm_index_reader::of(paged.table.sequences, pass.first_query, INT32_MAX);
  job.first_query = pass.first_query;
  job.queries = pass.end_query - pass.first_query;
  job.table = fm_table_reader::of(paged.table);
  job.cache = paged.cache;
  job.rows = pass.out;
  job.pitch = pass.pitch;
  job.masked = pass.masked;
  return job;
}

/* The size of the fewest equal passes of at most `most` queries, in whole groups if possible. */
int32_t even_pass(const fm_indexer_problem &p, int64_t most) {
  const int64_t even = fm_ceil_div(p.queries, fm_ceil_div(p.queries, most));
  return (int32_t)fm_min(fm_round_up(even, FM_WARP_SIZE), fm_min(most, p.queries));
}

/* The passes of a top-k, and their workspace, in which rows and lists overlap. */
struct topk_plan {
  int32_t queries; /* in a pass */
  int64_t pitch, room;
  uint32_t *rows;
  int32_t *offsets;
  fm_indexer_pass lists = {};
  int32_t list_ctas;
  fm_list_directory directory;
  fm_blocks_problem blocks = {};

  topk_plan(const problem &paged, bool chooses, const fm_exec *exec, fm_arena *arena) {
    const fm_indexer_problem &p = paged.indexer;
    int64_t most_queries = fm_scorer_max_queries(p);
    int64_t budget = FM_INDEXER_WORKSPACE_BUDGET;
    if (chooses) { /* the maxima get up to half */
      blocks.size = BLOCK;
      blocks.pitch = (int32_t)fm_round_up(p.keys / BLOCK + 1, LINE);
      const int64_t row_bytes = (blocks.pitch + 1) * (int64_t)sizeof(float);
      most_queries = fm_clamp(budget / 2 / row_bytes, 1, fm_min(most_queries, p.queries));
      blocks.scores = (float *)fm_arena_take(arena, most_queries * blocks.pitch, sizeof(float));
      blocks.counts = (int32_t *)fm_arena_take(arena, most_queries, sizeof *blocks.counts);
      budget -= fm_min(most_queries * row_bytes, budget / 2) + 2 * FM_ARENA_ALIGNMENT;
    }
    const int64_t k = fm_indexer_max_selected(&p);
    const int64_t group = fm_min(fm_scorer_group_queries(p), p.queries);
    lists.capacity = (int32_t)fm_round_up(fm_max(3 * k, k + FM_LIST_HEADROOM), LINE);
    const int64_t max_lists =
        fm_max(fm_indexer_max_lists(p, lists.capacity) * budget / FM_INDEXER_WORKSPACE_BUDGET, 1);
    const int64_t most = fm_max(max_lists - group * (exec->num_sms - 1), max_lists / group / 2);
    queries = lists.end_query = even_pass(p, fm_clamp(most, 1, most_queries));
    list_ctas = (int32_t)fm_min((max_lists - queries) / fm_min(group, queries) + 1, exec->num_sms);
    pitch = fm_round_up(fm_max(p.keys, 1), LINE);

    /* A flat call's workspace must not depend on S. */
    const int64_t list_scores = lists.capacity * (int64_t)(sizeof(fm_candidate) / sizeof(float));
    const auto holding = [&](int64_t keys) {
      return fm_min(fm_ceil_div(p.queries * keys, list_scores), max_lists);
    };
    const int64_t count =
        paged.table.page_size
            ? holding(pitch)
            : fm_max(holding(FM_USUAL_LONGEST), queries + fm_min(group, queries) * (list_ctas - 1));
    fm_indexer_take_lists(p, count, lists, arena);
    rows = (uint32_t *)lists.entries;
    room = fm_sieve_cannot_implement(fm_paged_selection(paged, {})) ? 0 : count * list_scores;
    offsets = (int32_t *)fm_arena_take(arena, queries, sizeof *offsets);
    directory.spans =
        (fm_list_directory::span *)fm_arena_take(arena, queries, sizeof *directory.spans);
    directory.is_used = (int32_t *)fm_arena_take(arena, 1, sizeof *directory.is_used);
    if (p.queries * pitch <= room)
      queries = even_pass(p, most_queries);
  }
};

/* From a pass's maxima, as fm_topk_blocks does. */
fm_status choose_blocks(const fm_candidate_problem &p, const fm_paged_pass &pass,
                        fm_blocks_problem blocks, const fm_exec *exec) {
  blocks.rows = fm_paged_selection(p.all, pass);
  blocks.rows.table = {};
  blocks.rows.indices = fm_view_from(p.candidates, pass.first_query);
  blocks.rows.k = p.count;
  fm_topk_problem earlier = {};
  earlier.x = {blocks.scores, {blocks.pitch, 1}, FM_F32, sizeof(float)};
  earlier.lengths = {blocks.counts, {1}, FM_I32, sizeof(int32_t)};
  earlier.indices = blocks.rows.indices;
  earlier.rows = blocks.rows.rows;
  earlier.width = earlier.longest = blocks.pitch;
  earlier.k = p.count - 1;
  const int32_t usual = (int32_t)fm_min(blocks.pitch, FM_USUAL_LONGEST / 2);
  FM_TRY(fm_launch_sieve({earlier, usual, false, nullptr, fm_is_prefill(p.all)}, exec));
  return fm_finish_blocks_on_gpu(&blocks, exec);
}

/* If there is a `choice`, `paged` is all of it. */
fm_status run_topk(const problem &paged, const fm_exec *exec,
                   const fm_candidate_problem *choice = nullptr) {
  const fm_indexer_problem &p = paged.indexer;
  fm_arena arena = fm_arena_of(exec);
  const topk_plan plan(paged, choice != nullptr, exec, &arena);
  for (int32_t first = 0, end; first < p.queries; first = end) {
    end = (int32_t)fm_min(first + plan.queries, p.queries);
    const fm_paged_pass pass = {first, end, plan.rows, plan.pitch, false, FM_MASKED_SCORE};
    fm_scorer_job job = job_for(paged, pass);
    job.unscored = choice ? 0 : fm_indexer_unscored(&p);
    job.maxima = {plan.blocks.scores, plan.blocks.counts, plan.blocks.pitch};
    if (job.unscored && plan.room && fm_is_prefill(paged))
      job.indices = {(int32_t *)fm_at(&p.indices, first, 0), p.indices.stride[0], paged.slots,
                     p.relative};
    job.is_packed = job.queries * plan.pitch > plan.room;
    if (job.is_packed) {
      job.room = (int32_t)plan.room;
      job.offsets = plan.offsets;
      job.entries = plan.lists.entries;
      job.counts = plan.lists.counts;
      job.capacity = plan.lists.capacity;
      job.list_ctas = plan.list_ctas;
      job.directory = {plan.directory.spans, plan.room ? plan.directory.is_used : nullptr};
    }
    FM_TRY(fm_launch_scorer(p, job, exec));
    if (plan.room) {
      const int32_t usual = (int32_t)fm_min(p.keys, FM_USUAL_LONGEST);
      FM_TRY(fm_launch_sieve({fm_paged_selection(paged, pass), usual, true, job.offsets,
                              fm_is_prefill(paged), job.indices.data ? job.unscored + 1 : 0},
                             exec));
    }
    fm_indexer_pass lists = plan.lists;
    lists.first_query = first;
    lists.end_query = end;
    if (job.is_packed)
      FM_TRY(
          fm_indexer_finish(p, lists, job.directory, paged.slots ? &paged.table : nullptr, exec));
    if (choice)
      FM_TRY(choose_blocks(*choice, pass, plan.blocks, exec));
  }
  return FM_OK;
}

size_t topk_bytes(const problem &paged, const fm_exec *exec, bool chooses = false) {
  fm_arena arena = {};
  topk_plan(paged, chooses, exec, &arena);
  return fm_arena_bytes(&arena);
}

namespace flat {

constexpr int THREADS = 512;

problem without_table(const fm_indexer_problem &p) {
  problem whole = {};
  whole.indexer = p;
  return whole;
}

const char *cannot_implement(const void *given) {
  const fm_indexer_problem &p = *(const fm_indexer_problem *)given;
  if (const char *lack = fm_scorer_cannot_implement(p))
    return lack;
  return fm_tma_can_address(p.k) ? nullptr
                                 : "the rows of k aligned to 16 bytes, in ascending order";
}

/* cp.async cannot convert, so 16-bit scales are first widened into the workspace. */
bool has_narrow_scales(const fm_indexer_problem &p) { return p.k_scale.element_size == 2; }

__global__ __launch_bounds__(THREADS) void widen(const fm_view scales, const int keys, float *to) {
  if (const int key = (int)(blockIdx.x * THREADS + threadIdx.x); key < keys)
    to[key] = fm_float_or(&scales, key, 0, 1);
}

template <bool SELECTS> size_t own_bytes(const fm_indexer_problem &p, const fm_exec *exec) {
  const size_t bytes = SELECTS ? topk_bytes(without_table(p), exec) : 0;
  return (size_t)fm_round_up((int64_t)bytes, FM_WORKSPACE_ALIGNMENT);
}

template <bool SELECTS> size_t workspace(const void *given, const fm_exec *exec) {
  const fm_indexer_problem &p = *(const fm_indexer_problem *)given;
  return own_bytes<SELECTS>(p, exec) + (has_narrow_scales(p) ? p.keys * sizeof(float) : 0);
}

template <bool SELECTS> fm_status run(const void *given, const fm_exec *exec) {
  fm_indexer_problem p = *(const fm_indexer_problem *)given;
  if (has_narrow_scales(p) && p.keys) {
    float *scales = (float *)((char *)exec->context.workspace + own_bytes<SELECTS>(p, exec));
    const dim3 grid((unsigned)fm_ceil_div(p.keys, THREADS));
    FM_TRY(fm_launch(widen, {grid, THREADS, 0}, exec, p.k_scale, p.keys, scales));
    p.k_scale = {scales, {1}, FM_F32, sizeof(float)};
  }
  if (SELECTS)
    return run_topk(without_table(p), exec);
  return fm_score_rows(without_table(p),
                       {0, p.queries, (uint32_t *)p.scores.data, p.scores.stride[0]}, exec);
}

} // namespace flat

namespace pages {

const char *cannot_implement(const void *given) {
  const problem &paged = *(const problem *)given;
  if (const char *lack = fm_scorer_cannot_implement(paged.indexer))
    return lack;
  if (!fm_scorer_can_read(paged.cache))
    return "aligned FP8 pages of a multiple of 16 keys";
  /* paged_sm90.cu starts sooner, and lets the top-k start beside it. It is as fast while a key
   * meets few heads, but needs more launches for rows that do not fit at the table's width. */
  const fm_indexer_problem &p = paged.indexer;
  const int64_t sequences = paged.table.sequence_count;
  const bool is_light = p.queries <= sequences ? p.queries <= 12 || p.heads <= 64
                                               : p.queries <= fm_min(2 * sequences, 12);
  const bool fits = (int64_t)p.queries * p.keys * sizeof(float) < FM_PAGED_WORKSPACE_BUDGET;
  return is_light && fits ? "more queries" : nullptr;
}

fm_status run_scores(const void *given, const fm_exec *exec) {
  return fm_paged_run_scores(*(const problem *)given, fm_score_rows, exec);
}

/* Only the sieve leaves out the masked keys of a row that needs no score. */
const char *cannot_select(const void *given) {
  const char *lack = fm_sieve_cannot_implement(fm_paged_selection(*(const problem *)given, {}));
  return lack ? lack : cannot_implement(given);
}

size_t workspace(const void *given, const fm_exec *exec) {
  return topk_bytes(*(const problem *)given, exec);
}

fm_status run(const void *given, const fm_exec *exec) {
  return run_topk(*(const problem *)given, exec);
}

} // namespace pages

namespace choosing {

const char *cannot_implement(const void *given) {
  const fm_candidate_problem &p = *(const fm_candidate_problem *)given;
  const fm_indexer_problem &in = p.all.indexer;
  fm_topk_problem larger = fm_paged_selection(p.all, {});
  larger.k = (int32_t)fm_max(in.topk, p.count - 1);
  const bool has_keys = fm_keys_are_paged(&p)
                            ? fm_scorer_can_read(p.all.cache)
                            : fm_tma_can_address(in.k) && !flat::has_narrow_scales(in);
  if (!has_keys || !fm_scorer_can_keep_maxima(in) || p.size != BLOCK || p.count < 2 || !in.topk)
    return "DeepSeek-V4.1's FP8 keys, heads and blocks";
  const char *lack = fm_scorer_cannot_implement(in);
  return lack ? lack : fm_sieve_cannot_implement(larger);
}

size_t workspace(const void *given, const fm_exec *exec) {
  return topk_bytes(((const fm_candidate_problem *)given)->all, exec, true);
}

fm_status run(const void *given, const fm_exec *exec) {
  const fm_candidate_problem *p = (const fm_candidate_problem *)given;
  return run_topk(p->all, exec, p);
}

} // namespace choosing

} // namespace

fm_status fm_score_rows(const problem &paged, const fm_paged_pass &whole, const fm_exec *exec) {
  const fm_indexer_problem &p = paged.indexer;
  const int32_t queries = even_pass(p, fm_scorer_max_queries(p));
  for (fm_paged_pass pass = whole; pass.first_query < whole.end_query;
       pass.first_query = pass.end_query) {
    pass.end_query = (int32_t)fm_min(pass.first_query + queries, whole.end_query);
    pass.out = whole.out + (pass.first_query - whole.first_query) * whole.pitch;
    fm_scorer_job job = job_for(paged, pass);
    job.fills_outside = !job.table.is_given && !p.keep_outside;
    job.is_relative = p.relative;
    FM_TRY(fm_launch_scorer(p, job, exec));
  }
  return FM_OK;
}

const fm_kernel fm_indexer_scores_sm90 = {"indexer_scores.sm90", FM_BACKEND_SM90,
                                          flat::cannot_implement, flat::workspace<false>,
                                          flat::run<false>};
const fm_kernel fm_indexer_topk_sm90 = {"indexer_topk.sm90", FM_BACKEND_SM90,
                                        flat::cannot_implement, flat::workspace<true>,
                                        flat::run<true>};
const fm_kernel fm_paged_indexer_scores_sm90_tma = {"paged_indexer_scores.sm90", FM_BACKEND_SM90,
                                                    pages::cannot_implement, nullptr,
                                                    pages::run_scores};
const fm_kernel fm_paged_indexer_topk_sm90_tma = {
    "paged_indexer_topk.sm90", FM_BACKEND_SM90, pages::cannot_select, pages::workspace, pages::run};
const fm_kernel fm_choosing_topk_sm90 = {"choosing_topk.sm90", FM_BACKEND_SM90,
                                         choosing::cannot_implement, choosing::workspace,
                                         choosing::run};
