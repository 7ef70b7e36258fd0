/* A task scores a block of queries, or, when blocks are too few for the threads, one part of each
 * of their ranges. It packs a tile of keys once for the block and multiplies it by each query's
 * heads, which lie along the lanes; so a score is computed the same way wherever its key falls.
 * The fused kernel streams each tile's scores into a selection, and merges the parts afterwards.
 * Bound by the multiply-add units. */
#include "cpu/matmul.h"
#include "cpu/parallel.h"
#include "indexer/indexer.h"
#include "topk/select_cpu.h"

enum {
  KEY_TILE = 96, /* a multiple of FM_TILE_ROWS and of FM_LANES */
  MAX_BLOCK = 4,
  BLOCK_BYTES = 1 << 19, /* of packed queries and selections, to stay in L2 */
  TASKS_PER_THREAD = 4   /* so that unequal ranges and unequal cores even out */
};

typedef struct indexer_job {
  const fm_indexer_problem *p;
  bool selects;
  int64_t panels; /* of heads, in a query */
  int64_t block;  /* queries in a task */
  int64_t parts;  /* of a range */
  int64_t tasks;
  fm_shares scratch;    /* one for each worker */
  fm_shares selections; /* `block` for each worker, or `parts` for each query if ranges are split */
} indexer_job;

typedef struct scratch {
  fm_word *q;     /* [block, panels] panels */
  float *weights; /* [block, panels, FM_PANEL_WIDTH] */
  fm_word *keys;  /* [KEY_TILE] packed rows */
  float *dots;    /* a panel of KEY_TILE rows */
  float *sums;    /* [KEY_TILE, FM_LANES], whose lanes add up to a key's unscaled score */
} scratch;

/* One query's share of a task. */
typedef struct query {
  int64_t t;
  fm_range range;
  fm_word *q;
  float *weights;
  fm_selection *selection; /* NULL if the scores are the output */
} query;

static int64_t key_stride(const fm_indexer_problem *p) {
  return fm_packed_stride(fm_words_for(p->dim));
}

static scratch take_scratch(const indexer_job *job, fm_arena *arena) {
  const int64_t panels = job->block * job->panels;
  scratch s;
  s.q = fm_arena_take(arena, panels * fm_panel_words(job->p->dim), sizeof(fm_word));
  s.weights = fm_arena_take(arena, panels, sizeof(float[FM_PANEL_WIDTH]));
  s.keys = fm_arena_take(arena, KEY_TILE * key_stride(job->p), sizeof(fm_word));
  s.dots = fm_arena_take(arena, KEY_TILE, sizeof(float[FM_PANEL_WIDTH]));
  s.sums = fm_arena_take(arena, KEY_TILE, sizeof(fm_vec));
  return s;
}

/* The selection's struct comes first, where the merge finds it again. */
static fm_selection *take_selection(const fm_indexer_problem *p, fm_arena *arena) {
  fm_selection *selection = fm_arena_take(arena, 1, sizeof *selection);
  const fm_selection empty = fm_selection_take(arena, fm_indexer_most_selected(p));
  if (selection)
    *selection = empty;
  return selection;
}

/* Ranges stay out of the plan, since the workspace query reads no data. */
static indexer_job plan(const fm_indexer_problem *p, bool selects, const fm_exec *exec,
                        fm_arena *arena) {
  indexer_job job = {.p = p, .selects = selects, .panels = fm_ceil_div(p->heads, FM_PANEL_WIDTH)};
  fm_arena one_selection = {0};
  if (selects)
    take_selection(p, &one_selection);
  const int64_t query_bytes =
      job.panels * fm_panel_words(p->dim) * (int64_t)sizeof(fm_word) + (int64_t)one_selection.used;
  const int64_t fitting = fm_max(BLOCK_BYTES / query_bytes, 1);
  job.block = fm_min(fm_min(fitting, MAX_BLOCK), p->queries);

  /* Every part needs a selection, so large ones get fewer parts. */
  const int64_t threads = exec->context.threads;
  const int64_t blocks = fm_ceil_div(p->queries, job.block);
  job.parts = threads == 1 ? 1 : fm_ceil_div(threads * fm_min(fitting, TASKS_PER_THREAD), blocks);
  job.tasks = blocks * job.parts;

  const int64_t workers = fm_workers(exec, job.tasks);
  fm_arena one_scratch = {0};
  take_scratch(&job, &one_scratch);
  job.scratch = fm_take_shares(arena, workers, &one_scratch);
  job.selections = fm_take_shares(
      arena, job.parts > 1 ? p->queries * job.parts : workers * job.block, &one_selection);
  return job;
}

/* Parts are whole tiles, so that queries with similar ranges still share theirs. */
static fm_range part_of(fm_range range, int64_t part, int64_t parts) {
  const int64_t size = fm_round_up(fm_ceil_div(range.end - range.start, parts), KEY_TILE);
  return (fm_range){(int32_t)fm_min(range.start + part * size, range.end),
                    (int32_t)fm_min(range.start + (part + 1) * size, range.end)};
}

static void pack_query(const indexer_job *job, const query *row) {
  const fm_indexer_problem *p = job->p;
  for (int64_t panel = 0; panel < job->panels; panel++) {
    const int64_t first = panel * FM_PANEL_WIDTH;
    const int64_t count = fm_min(FM_PANEL_WIDTH, p->heads - first);
    const void *heads[FM_PANEL_WIDTH];
    for (int64_t i = 0; i < count; i++)
      heads[i] = fm_at(&p->q, row->t, first + i);
    fm_pack_panel(row->q + panel * fm_panel_words(p->dim),
                  (fm_rows){heads, count, p->dim, p->q.dtype});
  }
  for (int64_t h = 0; h < job->panels * FM_PANEL_WIDTH; h++)
    row->weights[h] = h < p->heads ? fm_indexer_weight(p, row->t, h) : 0;
}

/* The next tile from key `from` on: empty at the end, and with no key outside all the ranges. */
static fm_range next_tile(const query *rows, int64_t count, int32_t from) {
  int64_t start = INT32_MAX;
  for (int64_t i = 0; i < count; i++)
    if (fm_max(rows[i].range.start, from) < rows[i].range.end)
      start = fm_min(start, fm_max(rows[i].range.start, from));
  int64_t end = start;
  for (int64_t i = 0; i < count; i++)
    if (rows[i].range.start <= start)
      end = fm_max(end, rows[i].range.end);
  return (fm_range){(int32_t)start, (int32_t)fm_min(end, start + KEY_TILE)};
}

static fm_rows locate_keys(const fm_indexer_problem *p, fm_range tile, const void *at[KEY_TILE]) {
  const int64_t count = tile.end - tile.start;
  for (int64_t i = 0; i < count; i++)
    at[i] = fm_at(&p->k, tile.start + i, 0);
  return (fm_rows){at, count, p->dim, p->k.dtype};
}

/* Adds weights * relu(dots) to each key's sums, or starts them with it. */
FM_FORCE_INLINE void add_heads(const scratch *s, const float *weights, int64_t keys,
                               int64_t vectors, bool first) {
  const float *dots = s->dots;
  float *sums = s->sums;
  for (int64_t i = 0; i < keys; i++, dots += FM_PANEL_WIDTH, sums += FM_LANES) {
    fm_vec sum = first ? (fm_vec){0} : fm_vec_load(sums);
    for (int64_t j = 0; j < vectors * FM_LANES; j += FM_LANES)
      sum =
          fm_vec_fma(fm_vec_load(weights + j), fm_vec_max((fm_vec){0}, fm_vec_load(dots + j)), sum);
    fm_vec_store(sums, sum);
  }
}

/* Adds up each key's lanes and scales the total. Fills `scores` to a whole number of vectors. */
static void finish_scores(const fm_indexer_problem *p, float *sums, fm_range keys, float *scores) {
  const int64_t count = keys.end - keys.start;
  for (int64_t i = 0; i < count; i++)
    scores[i] = fm_f32_or(&p->k_scale, keys.start + i, 0, 1.0f);
  for (int64_t i = count; i % FM_LANES; i++) {
    scores[i] = 0;
    fm_vec_store(sums + i * FM_LANES, (fm_vec){0});
  }
  for (int64_t i = 0; i < count; i += FM_LANES) {
    fm_vec lanes[FM_LANES];
    fm_vec_load_columns(lanes, sums + i * FM_LANES, FM_LANES);
    fm_vec total = lanes[0];
    FM_UNROLL
    for (int lane = 1; lane < FM_LANES; lane++)
      total += lanes[lane];
    const fm_vec score = total * fm_vec_load(scores + i) + 0.0f; /* -0 + 0 is +0 */
    /* Which NaN survives a sum depends on the order of the operands, so give them one form. */
    fm_vec_store(scores + i, fm_vec_select(fm_vec_is_nan(score), fm_vec_splat(NAN), score));
  }
}

/* Scores the keys of a packed tile that are in the query's range, and passes them on. */
static void score_tile(const indexer_job *job, const scratch *s, const query *row, fm_range tile,
                       fm_rows upcoming) {
  const fm_indexer_problem *p = job->p;
  const fm_range keys = {(int32_t)fm_max(tile.start, row->range.start),
                         (int32_t)fm_min(tile.end, row->range.end)};
  const int64_t count = keys.end - keys.start;
  if (count <= 0)
    return;
  for (int64_t panel = 0; panel < job->panels; panel++) {
    const int64_t vectors = fm_panel_vectors(p->heads, panel);
    fm_matmul(&(fm_product){.c = s->dots,
                            .a = s->keys + (keys.start - tile.start) * key_stride(p),
                            .b = row->q + panel * fm_panel_words(p->dim),
                            .a_row_stride = key_stride(p),
                            .a_depth_stride = 1,
                            .rows = count,
                            .vectors = vectors,
                            .depth = fm_words_for(p->dim),
                            .upcoming = fm_rows_share(upcoming, panel, job->panels)});
    const float *weights = row->weights + panel * FM_PANEL_WIDTH;
    if (vectors == FM_PANEL_VECTORS)
      add_heads(s, weights, count, FM_PANEL_VECTORS, panel == 0);
    else
      add_heads(s, weights, count, vectors, panel == 0);
  }
  float scores[KEY_TILE];
  finish_scores(p, s->sums, keys, scores);
  if (row->selection)
    fm_selection_offer(row->selection, scores, count, keys.start);
  else
    memcpy((float *)fm_at(&p->scores, row->t, 0) + keys.start, scores, count * sizeof *scores);
}

static void score_ranges(const indexer_job *job, const scratch *s, const query *rows,
                         int64_t count) {
  const void *at[KEY_TILE];
  fm_range tile = next_tile(rows, count, 0);
  fm_rows keys = locate_keys(job->p, tile, at);
  while (keys.count > 0) {
    fm_pack_rows(s->keys, key_stride(job->p), keys);
    const fm_range next = next_tile(rows, count, tile.end);
    keys = locate_keys(job->p, next, at);
    for (int64_t i = 0; i < count; i++)
      score_tile(job, s, &rows[i], tile, fm_rows_share(keys, i, count));
    tile = next;
  }
}

/* Sets to -inf what lies outside the range in one part of a row of scores. */
static void fill_outside(const indexer_job *job, int64_t t, int64_t part) {
  const fm_range range = fm_indexer_range(job->p, t);
  const fm_range share = part_of((fm_range){0, job->p->keys}, part, job->parts);
  float *scores = fm_at(&job->p->scores, t, 0);
  for (int64_t s = share.start; s < fm_min(share.end, range.start); s++)
    scores[s] = -INFINITY;
  for (int64_t s = fm_max(share.start, range.end); s < share.end; s++)
    scores[s] = -INFINITY;
}

static void emit_selection(const fm_indexer_problem *p, int64_t t, fm_selection *selection) {
  fm_selection_trim(selection);
  if (p->sorted)
    fm_selection_sort(selection);
  const int32_t start = fm_indexer_range(p, t).start;
  for (int64_t slot = 0; slot < p->topk; slot++)
    fm_indexer_emit(p, t, start, slot, fm_selection_rank(selection, slot));
}

static void score_task(const void *given, int64_t task, int64_t worker) {
  const indexer_job *job = given;
  const fm_indexer_problem *p = job->p;
  fm_arena arena = fm_share(job->scratch, worker);
  const scratch s = take_scratch(job, &arena);
  /* Last block first: causal ranges grow with t, and short tasks make the better finish. */
  const int64_t first = (job->tasks - 1 - task) / job->parts * job->block;
  const int64_t count = fm_min(job->block, p->queries - first);
  const int64_t part = task % job->parts;

  query rows[MAX_BLOCK] = {0};
  for (int64_t i = 0; i < count; i++) {
    const int64_t t = first + i;
    rows[i] = (query){.t = t,
                      .range = part_of(fm_indexer_range(p, t), part, job->parts),
                      .q = s.q + i * job->panels * fm_panel_words(p->dim),
                      .weights = s.weights + i * job->panels * FM_PANEL_WIDTH};
    if (rows[i].range.start < rows[i].range.end)
      pack_query(job, &rows[i]);
    if (job->selects) {
      fm_arena share = fm_share(job->selections,
                                job->parts > 1 ? t * job->parts + part : worker * job->block + i);
      rows[i].selection = take_selection(p, &share);
    } else if (!p->keep_outside) {
      fill_outside(job, t, part);
    }
  }
  score_ranges(job, &s, rows, count);
  for (int64_t i = 0; job->selects && i < count; i++)
    if (job->parts > 1)
      fm_selection_trim(rows[i].selection); /* leaves less for the merge, which is serial */
    else
      emit_selection(p, rows[i].t, rows[i].selection);
}

static fm_selection *selection_of(const indexer_job *job, int64_t t, int64_t part) {
  fm_arena share = fm_share(job->selections, t * job->parts + part);
  return fm_arena_take(&share, 1, sizeof(fm_selection));
}

static void merge_task(const void *given, int64_t t, int64_t worker) {
  (void)worker;
  const indexer_job *job = given;
  fm_selection *best = selection_of(job, t, 0);
  for (int64_t part = 1; part < job->parts; part++)
    fm_selection_merge(best, selection_of(job, t, part));
  emit_selection(job->p, t, best);
}

static size_t workspace(const fm_indexer_problem *p, bool selects, const fm_exec *exec) {
  fm_arena arena = {0};
  plan(p, selects, exec, &arena);
  return fm_arena_bytes(&arena);
}

static fm_status run(const fm_indexer_problem *p, bool selects, const fm_exec *exec) {
  fm_arena arena = fm_arena_of(exec);
  const indexer_job job = plan(p, selects, exec, &arena);
  fm_parallel_for(exec, job.tasks, score_task, &job);
  if (selects && job.parts > 1)
    fm_parallel_for(exec, p->queries, merge_task, &job);
  return FM_OK;
}

static size_t scores_workspace(const void *p, const fm_exec *exec) {
  return workspace(p, false, exec);
}
static size_t topk_workspace(const void *p, const fm_exec *exec) {
  return workspace(p, true, exec);
}
static fm_status run_scores(const void *p, const fm_exec *exec) { return run(p, false, exec); }
static fm_status run_topk(const void *p, const fm_exec *exec) { return run(p, true, exec); }

const fm_kernel FM_ISA_SYMBOL(fm_indexer_scores) = {.name = FM_ISA_KERNEL_NAME("indexer_scores"),
                                                    .backend = FM_ISA_BACKEND,
                                                    .workspace = scores_workspace,
                                                    .run = run_scores};
const fm_kernel FM_ISA_SYMBOL(fm_indexer_topk) = {.name = FM_ISA_KERNEL_NAME("indexer_topk"),
                                                  .backend = FM_ISA_BACKEND,
                                                  .workspace = topk_workspace,
                                                  .run = run_topk};
