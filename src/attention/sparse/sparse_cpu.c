/* A task is one query and a group of its heads, which lie along the lanes throughout: the online
 * softmax needs no shuffles, and no head's bits depend on its group. The valid rows of both lists
 * are packed a tile at a time, for the two products.
 *
 * The tiles form segments, which depend only on the number of valid rows. Each has a softmax of its
 * own, and they are merged in order. When queries are few, a task takes one segment (split-KV) and
 * a second pass combines them. The arithmetic is the same either way, so every call is
 * batch-invariant. */
#ifdef FM_TILES
#include "attention/sparse/products_tiles_cpu.h"
#else
#include "attention/sparse/products_cpu.h"
#endif
#include "cpu/parallel.h"

#include <float.h>

enum {
  SEGMENT_TILES = 288 / FM_SPARSE_TILE, /* enough work to hide a merge */
  MAX_SEGMENTS = 16,                    /* bounds the workspace; past it they grow, up to a chain */
  MAX_PANELS = FM_SPARSE_GROUP / FM_PANEL_WIDTH
};

typedef struct sparse_job {
  const fm_sparse_problem *p;
  int64_t group;  /* heads in a task */
  int64_t groups; /* in a query */
  int64_t splits; /* tasks in a group: 1, or one for each segment that the lists have room for */
  int64_t tasks;
  fm_shares scratch;  /* one for each worker */
  fm_shares partials; /* with splits, one for each panel of each task */
} sparse_job;

typedef struct scratch {
  fm_head_panel panels[MAX_PANELS];
  int64_t panel_count;
  fm_packed_tile packed;
} scratch;

static fm_sparse_partial *take_partial(const fm_sparse_problem *p, fm_arena *arena) {
  return fm_arena_take(arena, 1, sizeof(fm_sparse_partial) + fm_partial_floats(p) * sizeof(float));
}

static int64_t group_panels(const sparse_job *job) {
  return fm_ceil_div(job->group, FM_PANEL_WIDTH);
}

static scratch take_scratch(const sparse_job *job, fm_arena *arena) {
  const fm_sparse_problem *p = job->p;
  scratch s = {0};
  for (int64_t i = 0; i < group_panels(job); i++) {
    s.panels[i].q = fm_arena_take(arena, fm_panel_words(p->dim), sizeof(fm_word));
    s.panels[i].logits = fm_arena_take(arena, FM_SPARSE_TILE, sizeof(float[FM_PANEL_WIDTH]));
    if (job->splits == 1) {
      s.panels[i].merged = take_partial(p, arena);
      s.panels[i].latest = take_partial(p, arena);
    }
  }
  s.packed = fm_take_packed_tile(p, arena);
  return s;
}

static int64_t segments_for(int64_t tiles) {
  const int64_t usual = fm_clamp(fm_ceil_div(tiles, SEGMENT_TILES), 1, MAX_SEGMENTS);
  return fm_max(usual, fm_ceil_div(tiles, FM_LONGEST_CHAIN));
}

/* To give every thread work, lists are split first. Only then do groups shrink, down to one vector
 * of heads, because each group packs the rows again. */
static sparse_job plan(const fm_sparse_problem *p, const fm_exec *exec, fm_arena *arena) {
  const int64_t threads = exec->context.threads;
  const int64_t entries = (int64_t)p->lists[0].entries + p->lists[1].entries;
  const bool few = threads > 1 && p->queries * fm_ceil_div(p->heads, FM_SPARSE_GROUP) < 2 * threads;
  const int64_t segments = segments_for(fm_ceil_div(entries, FM_SPARSE_TILE));
  sparse_job job = {.p = p, .splits = few && segments <= MAX_SEGMENTS ? segments : 1};
  const int64_t groups_wanted = fm_ceil_div(threads, p->queries * job.splits);
  const int64_t vectors = fm_ceil_div(p->heads, FM_LANES) / groups_wanted;
  job.group = fm_clamp(vectors * FM_LANES, FM_LANES, FM_SPARSE_GROUP);
  job.groups = fm_ceil_div(p->heads, job.group);
  job.tasks = p->queries * job.groups * job.splits;
  fm_arena one = {0};
  take_scratch(&job, &one);
  job.scratch = fm_take_shares(arena, fm_workers(exec, job.tasks), &one);
  if (job.splits > 1) {
    one = (fm_arena){0};
    take_partial(p, &one);
    job.partials = fm_take_shares(arena, job.tasks * group_panels(&job), &one);
  }
  return job;
}

static fm_sparse_partial *partial_of(const sparse_job *job, int64_t task, int64_t panel_number) {
  fm_arena arena = fm_share(job->partials, task * group_panels(job) + panel_number);
  return take_partial(job->p, &arena);
}

static void pack_queries(const fm_sparse_problem *p, int64_t t, int64_t first_head, int64_t heads,
                         scratch *s) {
  s->panel_count = fm_ceil_div(heads, FM_PANEL_WIDTH);
  for (int64_t i = 0; i < s->panel_count; i++) {
    fm_head_panel *part = &s->panels[i];
    part->first_head = first_head + i * FM_PANEL_WIDTH;
    part->heads = fm_min(FM_PANEL_WIDTH, heads - i * FM_PANEL_WIDTH);
    const void *at[FM_PANEL_WIDTH];
    for (int64_t h = 0; h < part->heads; h++)
      at[h] = fm_at(&p->q, t, part->first_head + h);
    fm_pack_panel(part->q, (fm_rows){at, part->heads, p->dim, p->q.dtype, NULL});
  }
}

static void clear(fm_sparse_partial *state) {
  state->empty = true;
  for (int64_t lane = 0; lane < FM_PANEL_WIDTH; lane += FM_LANES) {
    fm_softmax_clear(&state->softmax, lane);
    fm_vec_store(state->divisor + lane, (fm_vec){0});
  }
}

/* Adds a later segment, for the heads at lanes `begin` to `end` - 1. Neither is empty. */
static void merge(const fm_sparse_problem *p, fm_sparse_partial *into,
                  const fm_sparse_partial *from, int64_t begin, int64_t end) {
  const float to_log2 = fabsf(p->scale) * FM_LOG2_E;
  for (int64_t lane = begin; lane < end; lane += FM_LANES) {
    const fm_merge_factors factors =
        fm_softmax_merge(&into->softmax, &from->softmax, lane, to_log2);
    fm_merge_vectors(into->divisor + lane, from->divisor + lane, 1, factors);
    fm_merge_acc(p, into, from, lane, factors);
  }
}

/* Writes head h's lse, and returns the factor that turns its accumulators into its output. */
static float finish_head(const fm_sparse_problem *p, int64_t t, int64_t h,
                         const fm_sparse_partial *state, int64_t lane) {
  const float lse = state->empty ? -INFINITY
                                 : state->softmax.row_max[lane] * fabsf(p->scale) +
                                       logf(state->softmax.row_sum[lane]);
  if (p->lse.data)
    *(float *)fm_at(&p->lse, t, h) = lse;
  if (p->max_logits.data)
    *(float *)fm_at(&p->max_logits, t, h) =
        isfinite(lse) ? state->softmax.row_max[lane] * fabsf(p->scale) : lse;
  if (state->empty)
    return 0;
  /* An lse past fp32's range is neither an empty list nor the equal of an infinite sink. */
  return fm_sink_gate(&p->sink, h, isinf(lse) ? copysignf(FLT_MAX, lse) : lse) /
         state->divisor[lane] * fm_sparse_value_scale(p);
}

/* Writes the results of the vector of heads at `lane`, of which `first_head` is the first. */
static void finish_vector(const fm_sparse_problem *p, int64_t t, int64_t first_head,
                          const fm_sparse_partial *state, int64_t lane) {
  const int64_t heads = fm_min(FM_LANES, p->heads - first_head);
  float factors[FM_LANES];
  uint16_t *out[FM_LANES];
  for (int64_t i = 0; i < heads; i++) {
    factors[i] = finish_head(p, t, first_head + i, state, lane + i);
    out[i] = fm_at(&p->out, t, first_head + i);
  }
  for (int64_t d = 0; d < p->value_dim; d += FM_LANES) {
    fm_vec acc[FM_LANES];
    if (state->empty)
      memset(acc, 0, sizeof acc);
    else
      fm_load_acc(p, state, lane, d, acc);
    for (int64_t i = 0; i < heads; i++)
      fm_vec_store_bf16(out[i] + d, acc[i] * factors[i], p->value_dim - d);
  }
}

/* Takes segments `begin` to `end` - 1 of a query with that many tiles into each panel's `merged`.
 */
static void attend_segments(const fm_sparse_problem *p, int64_t t, scratch *s, int64_t tiles,
                            int64_t begin, int64_t end) {
  const int64_t segments = segments_for(tiles);
  int64_t number = tiles * begin / segments;
  fm_list_cursor at = fm_first_entry(p, t);
  fm_skip_rows(&at, number * FM_SPARSE_TILE);
  fm_sparse_tile turns[2];
  fm_locate_tile(&at, &turns[number % 2]);
  for (int64_t segment = begin; segment < end; segment++) {
    const bool later = segment > begin;
    for (fm_head_panel *part = s->panels; part < s->panels + s->panel_count; part++) {
      part->state = later ? part->latest : part->merged;
      clear(part->state);
    }
    for (; number < tiles * (segment + 1) / segments; number++) {
      fm_sparse_tile *next = &turns[(number + 1) % 2];
      next->count = 0;
      if (number + 1 < tiles * end / segments)
        fm_locate_tile(&at, next);
      fm_attend_tile(p, s->packed, s->panels, s->panel_count, &turns[number % 2],
                     fm_bytes_of_tile(next));
    }
    for (int64_t i = 0; later && i < s->panel_count; i++)
      merge(p, s->panels[i].merged, s->panels[i].latest, 0, s->panels[i].heads);
  }
}

static void attend_task(const void *given, int64_t task, int64_t worker) {
  const sparse_job *job = given;
  const fm_sparse_problem *p = job->p;
  fm_arena arena = fm_share(job->scratch, worker);
  scratch s = take_scratch(job, &arena);
  const bool whole = job->splits == 1;
  for (int64_t i = 0; i < group_panels(job); i++) {
    if (!whole)
      s.panels[i].merged = partial_of(job, task, i);
    clear(s.panels[i].merged);
  }
  const int64_t split = task % job->splits;
  const int64_t t = task / job->splits / job->groups;
  const int64_t first_head = task / job->splits % job->groups * job->group;
  fm_list_cursor all = fm_first_entry(p, t);
  const int64_t tiles = fm_ceil_div(fm_skip_rows(&all, INT64_MAX), FM_SPARSE_TILE);
  if (split >= segments_for(tiles))
    return;
  pack_queries(p, t, first_head, fm_min(job->group, p->heads - first_head), &s);
  attend_segments(p, t, &s, tiles, split, whole ? segments_for(tiles) : split + 1);
  for (const fm_head_panel *part = s.panels; whole && part < s.panels + s.panel_count; part++)
    for (int64_t lane = 0; lane < part->heads; lane += FM_LANES)
      finish_vector(p, t, part->first_head + lane, part->merged, lane);
}

/* The second pass, for one vector of a query's heads. */
static void combine_task(const void *given, int64_t task, int64_t worker) {
  (void)worker;
  const sparse_job *job = given;
  const int64_t vectors = fm_ceil_div(job->p->heads, FM_LANES);
  const int64_t t = task / vectors;
  const int64_t first_head = task % vectors * FM_LANES;
  const int64_t first_task = (t * job->groups + first_head / job->group) * job->splits;
  const int64_t panel_number = first_head % job->group / FM_PANEL_WIDTH;
  const int64_t lane = first_head % job->group % FM_PANEL_WIDTH;
  fm_sparse_partial *merged = partial_of(job, first_task, panel_number);
  for (int64_t split = 1; split < job->splits; split++) {
    const fm_sparse_partial *later = partial_of(job, first_task + split, panel_number);
    if (!later->empty)
      merge(job->p, merged, later, lane, lane + FM_LANES);
  }
  finish_vector(job->p, t, first_head, merged, lane);
}

static size_t workspace(const void *problem, const fm_exec *exec) {
  fm_arena arena = {0};
  plan(problem, exec, &arena);
  return fm_arena_bytes(&arena);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  fm_sparse_problem scaled = *(const fm_sparse_problem *)problem;
  scaled.scale = fm_sparse_logit_scale(&scaled);
  const fm_sparse_problem *p = &scaled;
  fm_arena arena = fm_arena_of(exec);
  const sparse_job job = plan(p, exec, &arena);
  fm_parallel_for(exec, job.tasks, attend_task, &job);
  if (job.splits > 1)
    fm_parallel_for(exec, p->queries * fm_ceil_div(p->heads, FM_LANES), combine_task, &job);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_sparse_attention) = {
    .name = FM_ISA_KERNEL_NAME("sparse_attention"),
    .backend = FM_ISA_BACKEND,
    .workspace = workspace,
    .run = run};
