/* A task is one query and a group of its heads, which lie along the lanes throughout: the online
 * softmax needs no shuffles, and no head's bits depend on its group. The valid rows of both lists
 * are packed a tile at a time, and are the broadcast operand of both products, S^T = KV Q^T and O^T
 * += KV^T P^T, and the second prefetches the next tile. Bound by the multiply-add units.
 *
 * The tiles form segments, which depend only on the number of valid rows. Each has a softmax of its
 * own, and they are merged in order. When queries are few, a task takes one segment (split-KV) and
 * a second pass combines them. The arithmetic is the same either way, so every call is
 * batch-invariant. */
#include "attention/softmax_cpu.h"
#include "attention/sparse/sparse.h"
#include "cpu/parallel.h"
#include "kv_cache/load_cpu.h"

#include <float.h>

enum {
  /* Its probabilities stay in L1 beside the values, which the second product reads by columns. */
  KEY_TILE = 48 * FM_WORD_DEPTH,  /* a multiple of FM_TILE_ROWS */
  SEGMENT_TILES = 288 / KEY_TILE, /* enough work to hide a merge */
  MAX_SEGMENTS = 16,              /* bounds the workspace; past it they grow, up to a chain */
  MAX_GROUP = 64,                 /* heads whose Q and accumulators fit in L2 beside a tile */
  MAX_PANELS = MAX_GROUP / FM_PANEL_WIDTH
};

/* One panel of heads over some rows. A score is sign(scale) * q . kv. */
typedef struct partial {
  bool empty; /* then `acc` is undefined */
  fm_panel_softmax softmax;
  /* row_sum of the probabilities as words hold them, so that their rounding cancels in out. */
  float divisor[FM_PANEL_WIDTH];
  _Alignas(FM_ARENA_ALIGNMENT) float acc[]; /* a row for each of the V outputs */
} partial;

typedef struct sparse_job {
  const fm_sparse_problem *p;
  int64_t group;  /* heads in a task */
  int64_t groups; /* in a query */
  int64_t splits; /* tasks in a group: 1, or one for each segment that the lists have room for */
  int64_t tasks;
  fm_shares scratch;  /* one for each worker */
  fm_shares partials; /* with splits, one for each panel of each task */
} sparse_job;

typedef struct panel {
  int64_t first_head, heads;
  fm_word *q;
  partial *merged, *latest;
} panel;

typedef struct scratch {
  panel panels[MAX_PANELS];
  int64_t panel_count;
  fm_word *keys;   /* as from fm_pack_rows */
  fm_word *values; /* from fm_pack_columns; the keys again where that gives the same */
  float *logits;   /* a panel of KEY_TILE rows, which then become words of probabilities */
} scratch;

/* A place in a query's lists, taken as one. */
typedef struct cursor {
  const fm_sparse_list *list, *end;
  int64_t t;
  int32_t entry, length;
} cursor;

typedef struct tile {
  int64_t count;
  const fm_kv_cache *caches[KEY_TILE];
  fm_kv_row rows[KEY_TILE];
  const void *starts[KEY_TILE];
} tile;

static int64_t key_stride(const fm_sparse_problem *p) {
  return fm_packed_stride(fm_words_for(p->dim));
}

static int64_t value_stride(const fm_sparse_problem *p) {
  return FM_WORD_DEPTH == 1 ? key_stride(p) : fm_packed_stride(p->value_dim);
}

static partial *take_partial(const fm_sparse_problem *p, fm_arena *arena) {
  const int64_t acc = fm_round_up(p->value_dim, FM_LANES) * FM_PANEL_WIDTH;
  return fm_arena_take(arena, 1, sizeof(partial) + acc * sizeof(float));
}

static int64_t group_panels(const sparse_job *job) {
  return fm_ceil_div(job->group, FM_PANEL_WIDTH);
}

static scratch take_scratch(const sparse_job *job, fm_arena *arena) {
  const fm_sparse_problem *p = job->p;
  scratch s = {0};
  for (int64_t i = 0; i < group_panels(job); i++) {
    s.panels[i].q = fm_arena_take(arena, fm_panel_words(p->dim), sizeof(fm_word));
    if (job->splits == 1) {
      s.panels[i].merged = take_partial(p, arena);
      s.panels[i].latest = take_partial(p, arena);
    }
  }
  s.keys = fm_arena_take(arena, KEY_TILE * key_stride(p), sizeof(fm_word));
  s.values = FM_WORD_DEPTH == 1
                 ? s.keys
                 : fm_arena_take(arena, fm_words_for(KEY_TILE) * value_stride(p), sizeof(fm_word));
  s.logits = fm_arena_take(arena, KEY_TILE, sizeof(float[FM_PANEL_WIDTH]));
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
  const bool few = threads > 1 && p->queries * fm_ceil_div(p->heads, MAX_GROUP) < 2 * threads;
  const int64_t segments = segments_for(fm_ceil_div(entries, KEY_TILE));
  sparse_job job = {.p = p, .splits = few && segments <= MAX_SEGMENTS ? segments : 1};
  const int64_t groups_wanted = fm_ceil_div(threads, p->queries * job.splits);
  const int64_t vectors = fm_ceil_div(p->heads, FM_LANES) / groups_wanted;
  job.group = fm_clamp(vectors * FM_LANES, FM_LANES, MAX_GROUP);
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

static partial *partial_of(const sparse_job *job, int64_t task, int64_t panel_number) {
  fm_arena arena = fm_share(job->partials, task * group_panels(job) + panel_number);
  return take_partial(job->p, &arena);
}

static cursor first_entry(const fm_sparse_problem *p, int64_t t) {
  return (cursor){p->lists, p->lists + FM_SPARSE_LISTS, t, 0, fm_sparse_length(p->lists, t)};
}

/* The next valid slot, which is of at->list, or -1 at the end. */
FM_FORCE_INLINE int32_t next_slot(cursor *at) {
  while (true) {
    while (at->entry < at->length) {
      const int32_t slot = fm_sparse_slot(at->list, at->t, at->entry++, at->length);
      if (slot >= 0)
        return slot;
    }
    if (at->list + 1 == at->end)
      return -1;
    at->entry = 0;
    at->length = fm_sparse_length(++at->list, at->t);
  }
}

/* Passes up to `most` valid rows, and returns their number. */
static int64_t skip_rows(cursor *at, int64_t most) {
  int64_t count = 0;
  while (count < most && next_slot(at) >= 0)
    fm_checkpoint_at(count++);
  return count;
}

static void locate_tile(cursor *at, tile *next) {
  for (next->count = 0; next->count < KEY_TILE; next->count++) {
    const int32_t slot = next_slot(at);
    if (slot < 0)
      return;
    const fm_kv_cache *cache = &at->list->cache;
    const fm_kv_row row = fm_kv_locate(cache, slot);
    next->caches[next->count] = cache;
    next->rows[next->count] = row;
    next->starts[next->count] = row.data;
    if (cache->encoding.planar_scale_bytes)
      __builtin_prefetch(row.scales, 0, 2);
  }
}

/* What to prefetch. In a tile that straddles the lists, the first row's size is near enough. */
static fm_rows bytes_of(const tile *next) {
  if (next->count == 0)
    return (fm_rows){next->starts, 0, 0, FM_E4M3, NULL};
  return (fm_rows){next->starts, next->count, next->caches[0]->encoding.bytes, FM_E4M3, NULL};
}

static void pack_tile(const fm_sparse_problem *p, const scratch *s, const tile *next) {
  const void *packed[KEY_TILE];
  for (int64_t i = 0; i < next->count; i++) {
    fm_word *row = s->keys + i * key_stride(p);
    fm_kv_load_words(next->caches[i], next->rows[i], row);
    packed[i] = row;
  }
  if (FM_WORD_DEPTH > 1) /* then the keys are rows of bf16 */
    fm_pack_columns(s->values, value_stride(p),
                    (fm_rows){packed, next->count, p->value_dim, FM_BF16, NULL});
}

static void pack_queries(const fm_sparse_problem *p, int64_t t, int64_t first_head, int64_t heads,
                         scratch *s) {
  s->panel_count = fm_ceil_div(heads, FM_PANEL_WIDTH);
  for (int64_t i = 0; i < s->panel_count; i++) {
    panel *part = &s->panels[i];
    part->first_head = first_head + i * FM_PANEL_WIDTH;
    part->heads = fm_min(FM_PANEL_WIDTH, heads - i * FM_PANEL_WIDTH);
    const void *at[FM_PANEL_WIDTH];
    for (int64_t h = 0; h < part->heads; h++)
      at[h] = fm_at(&p->q, t, part->first_head + h);
    fm_pack_panel(part->q, (fm_rows){at, part->heads, p->dim, p->q.dtype, NULL});
  }
}

static void clear(partial *state) {
  state->empty = true;
  for (int64_t lane = 0; lane < FM_PANEL_WIDTH; lane += FM_LANES) {
    fm_softmax_clear(&state->softmax, lane);
    fm_vec_store(state->divisor + lane, (fm_vec){0});
  }
}

/* Turns the vector of heads at `lane` from dot products into probabilities, and returns the factor
 * that brings their accumulators to the new maximum. */
static fm_vec update_softmax(float scale, partial *state, int64_t lane, float *logits,
                             int64_t keys) {
  float *column = logits + lane;
  const float sign = copysignf(1, scale);
  fm_vec row_max = fm_vec_load(state->softmax.row_max + lane);
  for (int64_t i = 0; i < keys; i++) {
    const fm_vec held = fm_saturate_score(fm_vec_load(column + i * FM_PANEL_WIDTH) * sign);
    fm_vec_store(column + i * FM_PANEL_WIDTH, held);
    row_max = fm_vec_max(held, row_max);
  }

  const float to_log2 = fabsf(scale) * FM_LOG2_E;
  fm_vec tile_sum = {0};
  fm_vec divisor = {0};
  for (int64_t word = 0; word < fm_words_for(keys); word++) {
    fm_vec terms[FM_WORD_DEPTH] = {0};
    FM_UNROLL
    for (int j = 0; j < FM_WORD_DEPTH; j++) {
      const int64_t i = word * FM_WORD_DEPTH + j;
      if (i >= keys)
        continue;
      const fm_vec prob =
          fm_vec_exp2((fm_vec_load(column + i * FM_PANEL_WIDTH) - row_max) * to_log2);
      terms[j] = fm_words_round(prob);
      tile_sum += prob;
      divisor += terms[j];
    }
    fm_vec_store(column + word * FM_PANEL_WIDTH, fm_words_join(terms));
  }

  const fm_vec carry = fm_softmax_advance(&state->softmax, lane, to_log2, row_max, tile_sum);
  fm_vec_store(state->divisor + lane,
               fm_vec_fma(fm_vec_load(state->divisor + lane), carry, divisor));
  return carry;
}

static void attend_tile(const fm_sparse_problem *p, const scratch *s, const panel *part,
                        partial *state, int64_t keys, fm_rows upcoming) {
  const int64_t vectors = fm_ceil_div(part->heads, FM_LANES);
  fm_matmul(&(fm_product){.c = s->logits,
                          .a = s->keys,
                          .b = part->q,
                          .a_row_stride = key_stride(p),
                          .a_depth_stride = 1,
                          .rows = keys,
                          .vectors = vectors,
                          .depth = fm_words_for(p->dim)});
  float carry[FM_PANEL_WIDTH];
  for (int64_t lane = 0; lane < part->heads; lane += FM_LANES)
    fm_vec_store(carry + lane, update_softmax(p->scale, state, lane, s->logits, keys));
  fm_matmul(&(fm_product){.c = state->acc,
                          .a = s->values,
                          .b = s->logits,
                          .a_row_stride = 1,
                          .a_depth_stride = value_stride(p),
                          .rows = p->value_dim,
                          .vectors = vectors,
                          .depth = fm_words_for(keys),
                          .carry = state->empty ? NULL : carry,
                          .upcoming = upcoming});
  state->empty = false;
}

/* Adds a later segment, for the heads at lanes `begin` to `end` - 1. Neither is empty. */
static void merge(const fm_sparse_problem *p, partial *into, const partial *from, int64_t begin,
                  int64_t end) {
  const float to_log2 = fabsf(p->scale) * FM_LOG2_E;
  for (int64_t lane = begin; lane < end; lane += FM_LANES) {
    const fm_merge_factors factors =
        fm_softmax_merge(&into->softmax, &from->softmax, lane, to_log2);
    fm_merge_vectors(into->divisor + lane, from->divisor + lane, 1, factors);
    fm_merge_vectors(into->acc + lane, from->acc + lane, p->value_dim, factors);
  }
}

/* Writes head h's lse, and returns the factor that turns its accumulators into its output. */
static float finish_head(const fm_sparse_problem *p, int64_t t, int64_t h, const partial *state,
                         int64_t lane) {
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
                          const partial *state, int64_t lane) {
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
      fm_vec_load_columns(acc, state->acc + d * FM_PANEL_WIDTH + lane, FM_PANEL_WIDTH);
    for (int64_t i = 0; i < heads; i++)
      fm_vec_store_bf16(out[i] + d, acc[i] * factors[i], p->value_dim - d);
  }
}

/* Takes segments `begin` to `end` - 1 of a query with that many tiles into each panel's `merged`.
 */
static void attend_segments(const fm_sparse_problem *p, int64_t t, const scratch *s, int64_t tiles,
                            int64_t begin, int64_t end) {
  const int64_t segments = segments_for(tiles);
  int64_t number = tiles * begin / segments;
  cursor at = first_entry(p, t);
  skip_rows(&at, number * KEY_TILE);
  tile next;
  locate_tile(&at, &next);
  for (int64_t segment = begin; segment < end; segment++) {
    const bool later = segment > begin;
    for (int64_t i = 0; later && i < s->panel_count; i++)
      clear(s->panels[i].latest);
    for (; number < tiles * (segment + 1) / segments; number++) {
      const int64_t keys = next.count;
      pack_tile(p, s, &next);
      next.count = 0;
      if (number + 1 < tiles * end / segments)
        locate_tile(&at, &next);
      for (int64_t i = 0; i < s->panel_count; i++) {
        const panel *part = &s->panels[i];
        attend_tile(p, s, part, later ? part->latest : part->merged, keys,
                    fm_rows_share(bytes_of(&next), i, s->panel_count));
      }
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
  cursor all = first_entry(p, t);
  const int64_t tiles = fm_ceil_div(skip_rows(&all, INT64_MAX), KEY_TILE);
  if (split >= segments_for(tiles))
    return;
  pack_queries(p, t, first_head, fm_min(job->group, p->heads - first_head), &s);
  attend_segments(p, t, &s, tiles, split, whole ? segments_for(tiles) : split + 1);
  for (const panel *part = s.panels; whole && part < s.panels + s.panel_count; part++)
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
  partial *merged = partial_of(job, first_task, panel_number);
  for (int64_t split = 1; split < job->splits; split++) {
    const partial *later = partial_of(job, first_task + split, panel_number);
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
