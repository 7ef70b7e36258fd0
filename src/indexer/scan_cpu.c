/* A task is a piece of the schedule: up to 4 queries, and all or part of their keys. It packs a
 * tile of 96 keys once for its queries of one sequence and multiplies it by each query's heads,
 * which lie along the SIMD lanes; so a score is computed the same way wherever its key falls. For
 * top-k it streams each tile's scores into a selection, and merges the parts of a split block
 * afterwards. Bound by the FMA units. */
#include "indexer/scan_cpu.h"

#include "cpu/parallel.h"
#include "indexer/schedule.h"
#include "topk/select_cpu.h"

enum {
  MAX_BLOCK = 4,
  BLOCK_BYTES = 1 << 19, /* of packed queries and selections, to stay in L2 */
  TASKS_PER_THREAD = 4   /* so that unequal ranges and unequal cores even out */
};

typedef struct indexer_job {
  const fm_scan *scan;
  const fm_indexer_problem *p;
  bool selects;
  int64_t panels; /* of heads, in a query */
  fm_schedule schedule;
  int64_t workers;
  fm_shares scratch;    /* one for each worker */
  fm_shares selections; /* a block's for each split piece, then for each whole one in progress */
} indexer_job;

typedef struct scratch {
  fm_word *q;        /* [block, panels] panels */
  float *weights;    /* [block, panels, FM_PANEL_WIDTH] */
  fm_word *keys;     /* [FM_KEY_TILE] packed rows */
  float *dots;       /* a panel of FM_KEY_TILE rows */
  float *sums;       /* [FM_KEY_TILE, FM_LANES], whose lanes add up to a key's unscaled score */
  float *key_scales; /* [FM_KEY_TILE] */
} scratch;

/* One query's share of a task. */
typedef struct query {
  int32_t t, sequence;
  fm_range range;
  fm_word *q;
  float *weights;
  fm_selection *selection; /* NULL if the scores are the output */
} query;

static int64_t key_stride(const fm_indexer_problem *p) {
  return fm_packed_stride(fm_words_for(p->dim));
}

static scratch take_scratch(const indexer_job *job, fm_arena *arena) {
  const int64_t panels = job->schedule.block * job->panels;
  scratch s;
  s.q = fm_arena_take(arena, panels * fm_panel_words(job->p->dim), sizeof(fm_word));
  s.weights = fm_arena_take(arena, panels, sizeof(float[FM_PANEL_WIDTH]));
  s.keys = fm_arena_take(arena, FM_KEY_TILE * key_stride(job->p), sizeof(fm_word));
  s.dots = fm_arena_take(arena, FM_KEY_TILE, sizeof(float[FM_PANEL_WIDTH]));
  s.sums = fm_arena_take(arena, FM_KEY_TILE, sizeof(fm_vec));
  s.key_scales = fm_arena_take(arena, FM_KEY_TILE, sizeof(float));
  return s;
}

/* The selection's struct comes first, where the merge finds it again. */
static fm_selection *take_selection(const fm_indexer_problem *p, fm_arena *arena) {
  fm_selection *selection = fm_arena_take(arena, 1, sizeof *selection);
  const fm_selection empty = fm_selection_take(arena, fm_indexer_max_selected(p));
  if (selection)
    *selection = empty;
  return selection;
}

/* Ranges stay out of the plan, since the workspace query reads no data. */
static indexer_job plan(const fm_scan *scan, const fm_exec *exec, fm_arena *arena) {
  const fm_indexer_problem *p = scan->p;
  indexer_job job = {.scan = scan,
                     .p = p,
                     .selects = p->indices.dtype != FM_DTYPE_NONE,
                     .panels = fm_ceil_div(p->heads, FM_PANEL_WIDTH)};
  fm_arena one_selection = {0};
  if (job.selects)
    take_selection(p, &one_selection);
  const int64_t query_bytes =
      job.panels * fm_panel_words(p->dim) * (int64_t)sizeof(fm_word) + (int64_t)one_selection.used;
  const int64_t fitting = fm_max(BLOCK_BYTES / query_bytes, 1);

  /* Every part needs a selection, so large ones get fewer parts. */
  const int64_t threads = exec->context.threads;
  const int64_t shares = threads == 1 ? 1 : threads * fm_min(fitting, TASKS_PER_THREAD);
  job.schedule = fm_schedule_take(arena, p, scan->group, fm_min(fitting, MAX_BLOCK), shares);

  job.workers = fm_workers(exec, job.schedule.max_split + job.schedule.blocks);
  fm_arena one_scratch = {0};
  take_scratch(&job, &one_scratch);
  job.scratch = fm_take_shares(arena, job.workers, &one_scratch);
  const int64_t slot_count = job.schedule.max_split + fm_min(job.workers, job.schedule.blocks);
  job.selections = fm_take_shares(arena, slot_count * job.schedule.block, &one_selection);
  return job;
}

/* Parts are whole tiles, so that queries with similar ranges still share theirs. */
static fm_range part_of(fm_range range, fm_piece piece) {
  const int64_t size = fm_round_up(fm_ceil_div(range.end - range.start, piece.parts), FM_KEY_TILE);
  return (fm_range){(int32_t)fm_min(range.start + piece.part * size, range.end),
                    (int32_t)fm_min(range.start + (piece.part + 1) * size, range.end)};
}

static void pack_query(const indexer_job *job, const query *row) {
  const fm_indexer_problem *p = job->p;
  for (int64_t panel = 0; panel < job->panels; panel++) {
    const int64_t first = panel * FM_PANEL_WIDTH;
    const int64_t count = fm_min(FM_PANEL_WIDTH, p->heads - first);
    const void *heads[FM_PANEL_WIDTH];
    const void *scales[FM_PANEL_WIDTH];
    for (int64_t i = 0; i < count; i++) {
      heads[i] = fm_at(&p->q, row->t, first + i);
      scales[i] = p->q.dtype == FM_U8 ? fm_at(job->scan->q_block_scales, row->t, first + i) : NULL;
    }
    fm_pack_panel(row->q + panel * fm_panel_words(p->dim),
                  (fm_rows){heads, count, p->dim, p->q.dtype, p->q.dtype == FM_U8 ? scales : NULL});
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
  return (fm_range){(int32_t)start, (int32_t)fm_min(end, start + FM_KEY_TILE)};
}

static void locate_tile(const fm_scan *scan, const query *rows, int64_t count, int32_t from,
                        fm_key_tile *tile) {
  tile->keys = next_tile(rows, count, from);
  tile->masked = false;
  if (tile->keys.start < tile->keys.end)
    scan->locate(scan->p, rows->sequence, tile);
}

static fm_rows rows_of(const fm_scan *scan, const fm_key_tile *tile) {
  return (fm_rows){tile->at, tile->masked ? 0 : tile->keys.end - tile->keys.start, scan->p->dim,
                   scan->key_dtype, scan->key_dtype == FM_U8 ? tile->scales_at : NULL};
}

static void pack_keys(const fm_scan *scan, const scratch *s, const fm_key_tile *tile) {
  const fm_rows keys = rows_of(scan, tile);
  fm_pack_rows(s->keys, key_stride(scan->p), keys);
  for (int64_t i = 0; i < keys.count; i++)
    s->key_scales[i] =
        scan->has_key_scales ? fm_load_wide(tile->scales_at[i], scan->p->k_scale.dtype, 0) : 1.0f;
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
static void finish_scores(float *sums, const float *key_scales, int64_t count, float *scores) {
  memcpy(scores, key_scales, (size_t)count * sizeof *scores);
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

static void fill_minus_infinity(const fm_indexer_problem *p, int64_t t, int64_t start,
                                int64_t end) {
  float *scores = fm_at(&p->scores, t, 0);
  for (int64_t s = start; s < end; s++)
    scores[s] = -INFINITY;
}

/* Scores the keys of a packed tile that are in the query's range, and passes them on. */
static void score_tile(const indexer_job *job, const scratch *s, const query *row,
                       const fm_key_tile *tile, fm_rows upcoming) {
  const fm_indexer_problem *p = job->p;
  const fm_range keys = {(int32_t)fm_max(tile->keys.start, row->range.start),
                         (int32_t)fm_min(tile->keys.end, row->range.end)};
  const int64_t count = keys.end - keys.start;
  const int64_t skipped = keys.start - tile->keys.start;
  if (tile->masked && !row->selection)
    fill_minus_infinity(p, row->t, keys.start, keys.end);
  if (tile->masked || count <= 0)
    return;
  for (int64_t panel = 0; panel < job->panels; panel++) {
    const int64_t vectors = fm_panel_vectors(p->heads, panel);
    fm_matmul(&(fm_product){.c = s->dots,
                            .a = s->keys + skipped * key_stride(p),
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
  float scores[FM_KEY_TILE];
  finish_scores(s->sums, s->key_scales + skipped, count, scores);
  if (row->selection)
    fm_selection_offer(row->selection, scores, count, keys.start);
  else
    memcpy((float *)fm_at(&p->scores, row->t, 0) + keys.start, scores, count * sizeof *scores);
}

/* The queries are of one sequence. The next tile is prefetched during the matmuls of this one. */
static void score_ranges(const indexer_job *job, const scratch *s, const query *rows,
                         int64_t count) {
  fm_key_tile tiles[2];
  locate_tile(job->scan, rows, count, 0, &tiles[0]);
  for (int now = 0; tiles[now].keys.start < tiles[now].keys.end; now ^= 1) {
    pack_keys(job->scan, s, &tiles[now]);
    locate_tile(job->scan, rows, count, tiles[now].keys.end, &tiles[now ^ 1]);
    const fm_rows upcoming = rows_of(job->scan, &tiles[now ^ 1]);
    for (int64_t i = 0; i < count; i++)
      score_tile(job, s, &rows[i], &tiles[now], fm_rows_share(upcoming, i, count));
  }
}

static void score_block(const indexer_job *job, const scratch *s, const query *rows,
                        int64_t count) {
  for (int64_t first = 0, end = 1; first < count; end++)
    if (end == count || rows[end].sequence != rows[first].sequence) {
      score_ranges(job, s, rows + first, end - first);
      first = end;
    }
}

/* Sets to -inf what lies outside the range in one part of a row of scores. */
static void fill_outside(const indexer_job *job, int64_t t, fm_piece piece) {
  const fm_range range = fm_indexer_range(job->p, t);
  const fm_range share = part_of((fm_range){0, job->scan->columns}, piece);
  fill_minus_infinity(job->p, t, share.start, fm_min(share.end, range.start));
  fill_minus_infinity(job->p, t, fm_max(share.start, range.end), share.end);
}

static void emit_selection(const fm_scan *scan, int32_t t, fm_selection *selection) {
  const fm_indexer_problem *p = scan->p;
  fm_selection_trim(selection);
  if (p->sorted)
    fm_selection_sort(selection);
  const int32_t start = fm_indexer_range(p, t).start;
  for (int64_t slot = 0; slot < p->topk; slot++)
    fm_indexer_emit(p, t, start, slot, fm_selection_rank(selection, slot));
  if (scan->renumber)
    scan->renumber(p, t);
}

/* Which selections a task uses. Unsplit blocks reuse their worker's if they outnumber the
 * workers. */
static int64_t selection_slot(const indexer_job *job, int64_t task, int64_t worker) {
  const fm_schedule *schedule = &job->schedule;
  if (task < schedule->split_count)
    return task;
  return schedule->max_split +
         (schedule->blocks > job->workers ? worker : task - schedule->split_count);
}

static fm_arena selection_room(const indexer_job *job, int64_t slot_index, int64_t i) {
  return fm_share(job->selections, slot_index * job->schedule.block + i);
}

static void score_task(const void *given, int64_t task, int64_t worker) {
  const indexer_job *job = given;
  const fm_indexer_problem *p = job->p;
  fm_arena arena = fm_share(job->scratch, worker);
  const scratch s = take_scratch(job, &arena);
  const fm_piece piece = fm_schedule_task(&job->schedule, task);
  const int64_t slot_index = selection_slot(job, task, worker);

  query rows[MAX_BLOCK] = {0};
  for (int32_t i = 0; i < piece.count; i++) {
    const int32_t t = piece.first + i;
    rows[i] = (query){.t = t,
                      .sequence = job->scan->sequence_of ? job->scan->sequence_of(p, t) : 0,
                      .range = part_of(fm_indexer_range(p, t), piece),
                      .q = s.q + i * job->panels * fm_panel_words(p->dim),
                      .weights = s.weights + i * job->panels * FM_PANEL_WIDTH};
    if (rows[i].range.start < rows[i].range.end)
      pack_query(job, &rows[i]);
    if (job->selects) {
      fm_arena room = selection_room(job, slot_index, i);
      rows[i].selection = take_selection(p, &room);
    } else if (!p->keep_outside) {
      fill_outside(job, t, piece);
    }
  }
  score_block(job, &s, rows, piece.count);
  for (int64_t i = 0; job->selects && i < piece.count; i++)
    if (piece.parts > 1)
      fm_selection_trim(rows[i].selection); /* leaves less for the merge, which is serial */
    else
      emit_selection(job->scan, rows[i].t, rows[i].selection);
}

static fm_selection *selection_of(const indexer_job *job, int64_t piece, int64_t i) {
  fm_arena room = selection_room(job, piece, i);
  return fm_arena_take(&room, 1, sizeof(fm_selection));
}

/* There is a task for each selection of the split pieces, and those of first parts do the work. */
static void merge_task(const void *given, int64_t task, int64_t worker) {
  (void)worker;
  const indexer_job *job = given;
  const int64_t first = task / job->schedule.block;
  const int32_t i = (int32_t)(task % job->schedule.block);
  const fm_piece piece = job->schedule.split[first];
  if (piece.part > 0 || i >= piece.count)
    return;
  fm_selection *best = selection_of(job, first, i);
  for (int64_t part = 1; part < piece.parts; part++)
    fm_selection_merge(best, selection_of(job, first + part, i));
  emit_selection(job->scan, piece.first + i, best);
}

size_t fm_scan_workspace(fm_scan scan, const fm_exec *exec) {
  fm_arena arena = {0};
  plan(&scan, exec, &arena);
  return fm_arena_bytes(&arena);
}

fm_status fm_scan_run(fm_scan scan, const fm_exec *exec) {
  fm_arena arena = fm_arena_of(exec);
  indexer_job job = plan(&scan, exec, &arena);
  fm_parallel_for(exec, fm_schedule_split(&job.schedule), score_task, &job);
  if (job.selects)
    fm_parallel_for(exec, job.schedule.split_count * job.schedule.block, merge_task, &job);
  return FM_OK;
}
