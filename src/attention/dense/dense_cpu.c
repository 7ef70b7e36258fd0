/* A row is a query and one of the heads that share a key head. A task is a block of a sequence's
 * rows, which lie along the lanes of a few panels. Keys and values are packed a tile at a time for
 * the whole block, and are the broadcast operand of both products, S^T = K Q^T and O^T += V^T P^T,
 * which prefetch the next tile. Bound by the multiply-add units.
 *
 * Tiles start at fixed positions and an unseen key adds an exact zero, so a row's bits do not
 * depend on its block. Unless the call is batch-invariant, a sequence with few rows takes the
 * narrow products; and when panels are few, tasks split their keys (split-KV) and a second pass
 * combines the partials. The shapes decide both, and the thread count neither. The accumulators
 * restart at each epoch of keys, and the epochs are merged, which bounds the rounding error.
 *
 * The narrow products are bound by memory. Where a key's heads lie side by side, one task takes a
 * bundle of key heads, tile by tile, so that it prefetches long runs and not one row in every few.
 */
#include "attention/dense/hidden_cpu.h"
#include "attention/dense/probs_cpu.h"
#include "cpu/convert.h"
#include "cpu/parallel.h"

#ifdef FM_TILES
#include "attention/dense/narrow_tiles_cpu.h"
#else
#include "attention/dense/narrow_cpu.h"
#endif

enum {
  MAX_PANELS = FM_LANES == 16 ? 4 : 8, /* whose Q and accumulators fit in L2 beside a tile */
  TASKS_WANTED = 64,
  MAX_BUNDLE = 8,
  BUNDLES_PER_THREAD = 4,
  EPOCH = FM_LONGEST_CHAIN * FM_KEY_TILE,
  SPLIT_TILES = 480 / FM_KEY_TILE /* enough work to hide a merge */
};

typedef struct dense_job {
  const fm_dense_problem *p;
  int64_t group;         /* query heads of a key head */
  int64_t panels;        /* in a block; 1 with splits */
  int64_t splits;        /* tasks in a block */
  int64_t bundle;        /* key heads that go together if their rows are narrow */
  int64_t blocks;        /* of one key head; until they are counted, a bound */
  int64_t *first_blocks; /* of each sequence */
  int32_t *q_offsets;
  fm_shares scratch;  /* one for each worker and head of a bundle */
  fm_shares partials; /* with splits, one for each task */
} dense_job;

/* Consecutive rows of a sequence, whose row r is head r % group of query r / group. */
typedef struct block {
  fm_dense_sequence sequence;
  int64_t kv_head, group;
  int64_t first_row, rows;
} block;

typedef struct panel {
  block of;
  fm_word *q;
  fm_panel_state *state;
  fm_panel_state *earlier;                              /* of the epochs before the state's */
  int32_t begins[FM_PANEL_WIDTH], ends[FM_PANEL_WIDTH]; /* the keys that each row sees */
} panel;

/* Of one key head. */
typedef struct scratch {
  block rows;
  fm_key_tile *tiles; /* this one and the next, in turns */
  panel panels[MAX_PANELS];
  fm_packed_keys packed;
  float *scores; /* a panel of FM_KEY_TILE rows */
  fm_narrow *narrow;
  fm_set_aside *aside;
} scratch;

static size_t state_bytes(const fm_dense_problem *p) {
  return sizeof(fm_panel_state) +
         fm_round_up(p->value_dim, FM_LANES) * sizeof(float[FM_PANEL_WIDTH]);
}

static fm_panel_state *take_state(const fm_dense_problem *p, fm_arena *arena) {
  return fm_arena_take(arena, 1, state_bytes(p));
}

static void take_scratch(const dense_job *job, fm_arena *arena, scratch *s) {
  const fm_dense_problem *p = job->p;
  for (int64_t i = 0; i < job->panels; i++) {
    s->panels[i].q = fm_arena_take(arena, fm_panel_words(p->dim), sizeof(fm_word));
    s->panels[i].state = job->splits > 1 ? NULL : take_state(p, arena);
    s->panels[i].earlier = fm_dense_most_keys(p) > EPOCH ? take_state(p, arena) : NULL;
  }
  fm_packed_keys *packed = &s->packed;
  packed->k_stride = fm_packed_stride(fm_words_for(p->dim));
  packed->v_stride = fm_packed_stride(fm_round_up(p->value_dim, FM_VECTOR_TERMS));
  packed->k = fm_arena_take(arena, FM_KEY_TILE * packed->k_stride, sizeof(fm_word));
  packed->v = fm_arena_take(arena, fm_words_for(FM_KEY_TILE) * packed->v_stride, sizeof(fm_word));
  s->tiles = fm_arena_take(arena, 2, sizeof *s->tiles);
  s->scores = fm_arena_take(arena, FM_KEY_TILE, sizeof(float[FM_PANEL_WIDTH]));
  s->narrow = fm_arena_take(arena, 1, sizeof *s->narrow);
  s->aside = fm_arena_take(arena, 1, sizeof *s->aside);
}

static int64_t parts_for(int64_t tiles, int64_t most) {
  return fm_max(fm_min(tiles / SPLIT_TILES, most), 1);
}

static int64_t choose_bundle(const dense_job *job, const fm_exec *exec) {
  const fm_dense_problem *p = job->p;
  const int64_t batch = fm_min(p->sequences, p->queries);
  /* Only worth the workspace if a sequence with the mean number of queries is narrow. */
  if (p->batch_invariant || p->queries * job->group > FM_NARROW_ROWS * batch ||
      p->k.stride[2] != p->dim)
    return 1;
  const int64_t tasks = batch * p->kv_heads * job->splits;
  int64_t bundle = fm_clamp(tasks / BUNDLES_PER_THREAD / exec->context.threads, 1, MAX_BUNDLE);
  while (p->kv_heads % bundle)
    bundle--;
  return bundle;
}

static dense_job plan(const fm_dense_problem *p, const fm_exec *exec, fm_arena *arena) {
  dense_job job = {.p = p, .group = p->heads / p->kv_heads};
  const int64_t rows = p->queries * job.group;
  const int64_t likely_panels =
      fm_max(fm_ceil_div(rows, FM_PANEL_WIDTH), fm_min(p->sequences, p->queries)) * p->kv_heads;
  const int64_t most_keys = fm_min(fm_dense_most_keys(p), p->window);
  job.splits =
      p->batch_invariant ? 1 : parts_for(most_keys / FM_KEY_TILE, TASKS_WANTED / likely_panels);
  job.panels =
      job.splits > 1 ? 1 : fm_clamp(likely_panels / 4 / exec->context.threads, 1, MAX_PANELS);
  job.blocks =
      rows / (job.panels * FM_PANEL_WIDTH) + fm_min(fm_dense_sequence_count(p), p->queries);
  job.bundle = choose_bundle(&job, exec);
  job.first_blocks = fm_arena_take(arena, fm_dense_sequence_count(p), sizeof(int64_t));
  job.q_offsets = fm_arena_take(arena, fm_dense_sequence_count(p), sizeof(int32_t));

  const int64_t tasks = job.blocks * p->kv_heads * job.splits;
  fm_arena one = {0};
  take_scratch(&job, &one, &(scratch){0});
  job.scratch = fm_take_shares(arena, fm_workers(exec, tasks) * job.bundle, &one);
  if (job.splits > 1) {
    one = (fm_arena){0};
    take_state(p, &one);
    job.partials = fm_take_shares(arena, tasks, &one);
  }
  return job;
}

static fm_dense_problem with_ordered_offsets(const fm_dense_problem *p, int32_t *copy) {
  for (int32_t b = 0, highest = 0; p->q_offsets.data && b <= p->sequences; b++)
    copy[b] = highest = (int32_t)fm_max(highest, fm_length_or(&p->q_offsets, b, p->queries, 0));
  fm_dense_problem ordered = *p;
  ordered.q_offsets = fm_dense_ordered_offsets(p, copy);
  return ordered;
}

static void count_blocks(dense_job *job) {
  int64_t blocks = 0;
  for (int32_t b = 0; b < fm_dense_sequence_count(job->p); b++) {
    const int64_t rows = fm_dense_queries_of(job->p, b).queries * job->group;
    job->first_blocks[b] = blocks;
    blocks += fm_ceil_div(rows, job->panels * FM_PANEL_WIDTH);
  }
  job->blocks = blocks;
}

/* A key head's blocks go from last to first, so that the short causal ones even out the threads. */
static block block_at(const dense_job *job, int64_t number) {
  const int64_t wanted = job->blocks - 1 - number % job->blocks;
  int32_t low = 0;
  for (int32_t high = fm_dense_sequence_count(job->p); high - low > 1;) {
    const int32_t middle = low + (high - low) / 2;
    if (job->first_blocks[middle] <= wanted)
      low = middle;
    else
      high = middle;
  }
  const int64_t most_rows = job->panels * FM_PANEL_WIDTH;
  block found = {fm_dense_sequence_at(job->p, low), number / job->blocks, job->group,
                 (wanted - job->first_blocks[low]) * most_rows, 0};
  found.rows = fm_min(found.sequence.queries * job->group - found.first_row, most_rows);
  return found;
}

typedef struct row_place {
  int64_t t, h;
} row_place;

static row_place place_of(const block *rows, int64_t i) {
  const int64_t query = fm_quotient(rows->first_row + i, rows->group);
  return (row_place){rows->sequence.first_query + query,
                     (rows->kv_head - query) * rows->group + rows->first_row + i};
}

static fm_key_range seen_by(const fm_dense_problem *p, const block *rows, int64_t i) {
  return fm_dense_visible(p, &rows->sequence,
                          (int32_t)fm_quotient(rows->first_row + i, rows->group));
}

/* The keys that any of a block's rows sees, and how its tasks share them. */
typedef struct key_shares {
  fm_key_range keys;
  int64_t first_tile, tiles, parts;
} key_shares;

static key_shares share_keys(const dense_job *job, const block *rows) {
  const fm_key_range keys = {seen_by(job->p, rows, 0).begin,
                             seen_by(job->p, rows, rows->rows - 1).end};
  const int64_t first_tile = keys.begin / FM_KEY_TILE;
  const int64_t tiles = keys.end > keys.begin ? fm_ceil_div(keys.end, FM_KEY_TILE) - first_tile : 0;
  return (key_shares){keys, first_tile, tiles, parts_for(tiles, job->splits)};
}

/* As fm_pack_panel would, were f16 among its types. */
static void pack_queries(const fm_dense_problem *p, const panel *part, int64_t lane) {
  const int64_t count = fm_min(part->of.rows - lane, FM_LANES);
  const void *rows[FM_LANES];
  for (int64_t i = 0; i < count; i++) {
    const row_place at = place_of(&part->of, lane + i);
    rows[i] = fm_at(&p->q, at.t, at.h);
  }
  for (int64_t word = 0; word < fm_words_for(p->dim); word += FM_LANES) {
    fm_vec square[FM_LANES];
    for (int64_t i = 0; i < FM_LANES; i++)
      square[i] = i < count ? fm_words_load(p->q.dtype, rows[i], word * FM_WORD_DEPTH,
                                            p->dim - word * FM_WORD_DEPTH)
                            : (fm_vec){0};
    fm_vec_transpose(square);
    for (int64_t i = 0; i < FM_LANES; i++)
      fm_vec_store(part->q + (word + i) * FM_PANEL_WIDTH + lane, square[i]);
  }
}

static bool is_narrow(const fm_dense_problem *p, const block *rows) {
  return !p->batch_invariant && rows->sequence.queries * rows->group <= FM_NARROW_ROWS;
}

static void start_panel(const fm_dense_problem *p, const block *rows, int64_t number, panel *part) {
  part->of = *rows;
  part->of.first_row += number * FM_PANEL_WIDTH;
  part->of.rows = fm_min(rows->rows - number * FM_PANEL_WIDTH, FM_PANEL_WIDTH);
  for (int64_t i = 0; i < fm_round_up(part->of.rows, FM_LANES); i++) {
    const fm_key_range seen = seen_by(p, &part->of, fm_min(i, part->of.rows - 1));
    part->begins[i] = seen.begin;
    part->ends[i] = seen.end;
  }
  for (int64_t lane = 0; !is_narrow(p, rows) && lane < part->of.rows; lane += FM_LANES)
    pack_queries(p, part, lane);
  fm_clear_state(p, part->state, part->of.rows);
}

/* Turns the scores of the panel's rows at `lane` into probabilities, and stores the rescale
 * factors. */
static void softmax_step(const fm_dense_problem *p, const scratch *s, const panel *part,
                         const fm_key_tile *tile, int64_t keys, int64_t lane, float *carry) {
  const bool masked = tile->has_gaps || tile->first < part->begins[part->of.rows - 1] ||
                      tile->first + keys > part->ends[0];
  const fm_score_column column = {s->scores + lane, keys, masked, fm_ivec_load(part->begins + lane),
                                  fm_ivec_load(part->ends + lane)};
  fm_vec_store(carry + lane, fm_find_probs(p, tile, column, part->state, lane));
}

static void attend_tile(const fm_dense_problem *p, const scratch *s, const panel *part,
                        const fm_key_tile *tile, fm_rows next_k, fm_rows next_v) {
  const int64_t last = part->of.rows - 1;
  const int64_t keys = fm_min(part->ends[last] - tile->first, tile->count);
  if (keys <= 0 || tile->first + keys <= part->begins[0])
    return;
  const int64_t vectors = fm_ceil_div(part->of.rows, FM_LANES);
  fm_matmul(&(fm_product){.c = s->scores,
                          .a = s->packed.k,
                          .b = part->q,
                          .a_row_stride = s->packed.k_stride,
                          .a_depth_stride = 1,
                          .rows = keys,
                          .vectors = vectors,
                          .depth = fm_words_for(p->dim),
                          .upcoming = next_k});
  float carry[FM_PANEL_WIDTH];
  for (int64_t lane = 0; lane <= last; lane += FM_LANES) {
    softmax_step(p, s, part, tile, keys, lane, carry);
    if (FM_WORD_DEPTH > 1)
      fm_probs_to_words(s->scores + lane, keys);
  }
  fm_matmul(&(fm_product){.c = part->state->acc,
                          .a = s->packed.v,
                          .b = s->scores,
                          .a_row_stride = 1,
                          .a_depth_stride = s->packed.v_stride,
                          .rows = p->value_dim,
                          .vectors = vectors,
                          .depth = fm_words_for(keys),
                          .carry = carry,
                          .upcoming = next_v});
}

static void attend_wide(const fm_dense_problem *p, const scratch *s, const block *rows,
                        const fm_key_tile *tile, const fm_key_tile *next) {
  const int64_t panels = fm_ceil_div(rows->rows, FM_PANEL_WIDTH);
  const fm_rows k = {next->k, next->count, p->dim, p->k.dtype, NULL};
  const fm_rows v = {next->v, next->count, p->value_dim, p->v.dtype, NULL};
  fm_pack_keys(p, tile, s->packed);
  for (int64_t i = 0; i < panels; i++)
    attend_tile(p, s, &s->panels[i], tile, fm_rows_share(k, i, panels),
                fm_rows_share(v, i, panels));
}

static void start_narrow(const fm_dense_problem *p, const scratch *s) {
  const void *at[FM_NARROW_ROWS];
  for (int64_t i = 0; i < s->rows.rows; i++) {
    const row_place place = place_of(&s->rows, i);
    at[i] = fm_at(&p->q, place.t, place.h);
  }
  fm_start_narrow(p, s->narrow, (fm_rows){at, s->rows.rows, p->dim, p->q.dtype, NULL},
                  s->panels[0].q, s->packed);
}

/* Head `head` of the bundle prefetches all the heads' rows, for its share of the next tile's keys.
 */
static void attend_narrow(const fm_dense_problem *p, const scratch *bundle, int64_t heads,
                          int64_t head, int turn) {
  const scratch *s = &bundle[head];
  const fm_key_tile *tile = &s->tiles[turn];
  const int64_t keys = s->tiles[turn ^ 1].count;
  const void *k[FM_KEY_TILE + MAX_BUNDLE];
  const void *v[FM_KEY_TILE + MAX_BUNDLE];
  int64_t count = 0;
  for (int64_t key = keys * head / heads; key < keys * (head + 1) / heads; key++)
    for (int64_t h = 0; h < heads; h++, count++) {
      k[count] = bundle[h].tiles[turn ^ 1].k[key];
      v[count] = bundle[h].tiles[turn ^ 1].v[key];
    }
  float carry[FM_LANES];
  fm_narrow_scores(p, s->narrow, tile, (fm_rows){k, count, p->dim, p->k.dtype, NULL}, s->scores);
  const panel *part = s->panels;
  fm_vec_store(carry, fm_find_row_probs(p, tile, s->scores, part->of.rows, part->begins, part->ends,
                                        part->state));
  fm_narrow_pv(p, s->narrow, tile, s->scores, carry,
               (fm_rows){v, count, p->value_dim, p->v.dtype, NULL});
}

static void add_set_aside(const fm_dense_problem *p, const scratch *s, const block *rows) {
  for (int64_t i = 0; s->aside->count && i < rows->rows; i++)
    if (is_narrow(p, rows))
      fm_add_set_aside(p, s->aside, seen_by(p, rows, i), s->narrow->acc[i], 1);
    else
      fm_add_set_aside(p, s->aside, seen_by(p, rows, i),
                       s->panels[i / FM_PANEL_WIDTH].state->acc + i % FM_PANEL_WIDTH,
                       FM_PANEL_WIDTH);
}

static void locate_keys(const fm_dense_problem *p, const scratch *bundle, int64_t heads,
                        fm_key_range keys, int32_t first, int turn) {
  for (const scratch *s = bundle; s < bundle + heads; s++)
    fm_locate_keys(p, &s->rows.sequence, s->rows.kv_head, keys, first, &s->tiles[turn]);
}

/* `first` is where the tile that holds the first of the keys starts. */
static void attend_keys(const fm_dense_problem *p, const scratch *bundle, int64_t heads,
                        fm_key_range keys, int32_t first) {
  const block *rows = &bundle->rows;
  const bool narrow = is_narrow(p, rows);
  for (int64_t h = 0; narrow && h < heads; h++)
    start_narrow(p, &bundle[h]);
  const fm_key_range seen_by_all = {seen_by(p, rows, rows->rows - 1).begin,
                                    seen_by(p, rows, 0).end};
  locate_keys(p, bundle, heads, keys, first, 0);
  for (int turn = 0; bundle->tiles[turn].count > 0; turn ^= 1) {
    locate_keys(p, bundle, heads, keys, bundle->tiles[turn].first + FM_KEY_TILE, turn ^ 1);
    fm_checkpoint();
    for (const scratch *s = bundle; s < bundle + heads; s++) {
      fm_set_values_aside(p, seen_by_all, &s->tiles[turn], s->aside);
      if (narrow)
        attend_narrow(p, bundle, heads, s - bundle, turn);
      else
        attend_wide(p, s, rows, &s->tiles[turn], &s->tiles[turn ^ 1]);
      add_set_aside(p, s, rows);
    }
  }
  for (const scratch *s = bundle; narrow && s < bundle + heads; s++)
    for (int64_t i = 0; i < rows->rows; i++)
      for (int64_t d = 0; d < p->value_dim; d++)
        s->panels[0].state->acc[d * FM_PANEL_WIDTH + i] = s->narrow->acc[i][d];
}

/* As attend_keys, an epoch at a time. */
static void attend_epochs(const fm_dense_problem *p, const scratch *bundle, int64_t heads,
                          fm_key_range keys, int32_t first) {
  const int64_t panels = fm_ceil_div(bundle->rows.rows, FM_PANEL_WIDTH);
  for (bool resumes = false;; resumes = true) {
    const int32_t end = (int32_t)fm_min((first / EPOCH + 1) * (int64_t)EPOCH, keys.end);
    attend_keys(p, bundle, heads, (fm_key_range){keys.begin, end}, first);
    for (int64_t i = 0; i < heads * panels; i++) {
      const panel *part = &bundle[i / panels].panels[i % panels];
      if (resumes)
        fm_merge_states(p, part->state, part->earlier, part->of.rows);
      if (end < keys.end) {
        memcpy(part->earlier, part->state, state_bytes(p));
        fm_clear_state(p, part->state, part->of.rows);
      }
    }
    if (end == keys.end)
      return;
    first = end;
  }
}

/* Writes a row's lse, and returns the factor that turns its accumulators into its output. */
static float finish_row(const fm_dense_problem *p, row_place at, const fm_panel_state *state,
                        int64_t lane) {
  const float row_sum = state->softmax.row_sum[lane];
  const float lse =
      row_sum == 0 ? -INFINITY : state->softmax.row_max[lane] * fm_score_unit(p) + logf(row_sum);
  if (p->lse.data)
    *(float *)fm_at(&p->lse, at.t, at.h) = lse;
  if (row_sum == 0)
    return 0;
  if (!p->sink.data)
    return state->unit[lane] / row_sum;
  /* An lse past fp32's range is not the equal of an infinite sink. */
  const float excess =
      fm_float_or(&p->sink, at.h, 0, 0) - (isinf(lse) ? copysignf(FLT_MAX, lse) : lse);
  return state->unit[lane] / (row_sum * (1 + expf(excess)));
}

static void finish_vector(const fm_dense_problem *p, const block *rows, const fm_panel_state *state,
                          int64_t lane) {
  const int64_t count = fm_min(rows->rows - lane, FM_LANES);
  float factors[FM_LANES];
  uint16_t *out[FM_LANES];
  for (int64_t i = 0; i < count; i++) {
    const row_place at = place_of(rows, lane + i);
    factors[i] = finish_row(p, at, state, lane + i);
    out[i] = fm_at(&p->out, at.t, at.h);
  }
  for (int64_t d = 0; d < p->value_dim; d += FM_LANES) {
    fm_vec acc[FM_LANES];
    fm_vec_load_columns(acc, state->acc + d * FM_PANEL_WIDTH + lane, FM_PANEL_WIDTH);
    for (int64_t i = 0; i < count; i++) {
      /* Unseen values would set a zero's sign. */
      const fm_vec result = factors[i] == 0 ? (fm_vec){0} : acc[i] * factors[i] + 0.0f;
      if (p->out.dtype == FM_F16)
        fm_vec_store_strided(FM_F16, out[i], 1, d, p->value_dim - d, result);
      else
        fm_vec_store_bf16(out[i] + d, result, p->value_dim - d);
    }
  }
}

static void finish_panel(const fm_dense_problem *p, const block *rows,
                         const fm_panel_state *state) {
  for (int64_t lane = 0; lane < rows->rows; lane += FM_LANES)
    finish_vector(p, rows, state, lane);
}

static fm_panel_state *partial_of(const dense_job *job, int64_t task) {
  fm_arena arena = fm_share(job->partials, task);
  return take_state(job->p, &arena);
}

static void attend_task(const void *given, int64_t task, int64_t worker) {
  const dense_job *job = given;
  const fm_dense_problem *p = job->p;
  const block rows = block_at(job, task / job->splits);
  const key_shares all = share_keys(job, &rows);
  const int64_t split = task % job->splits;
  const int64_t heads = is_narrow(p, &rows) ? job->bundle : 1;
  if (split >= all.parts || rows.kv_head % heads)
    return;
  const int64_t panels = fm_ceil_div(rows.rows, FM_PANEL_WIDTH);
  scratch bundle[MAX_BUNDLE];
  for (int64_t h = 0; h < heads; h++) {
    scratch *s = &bundle[h];
    fm_arena arena = fm_share(job->scratch, worker * job->bundle + h);
    take_scratch(job, &arena, s);
    s->scores = bundle->scores; /* these stay in L1 */
    s->packed = bundle->packed;
    s->rows = rows;
    s->rows.kv_head += h;
    if (job->splits > 1)
      s->panels[0].state = partial_of(job, task + h * job->blocks * job->splits);
    for (int64_t i = 0; i < panels; i++)
      start_panel(p, &s->rows, i, &s->panels[i]);
  }
  const int64_t first = (all.first_tile + all.tiles * split / all.parts) * FM_KEY_TILE;
  const int64_t end = (all.first_tile + all.tiles * (split + 1) / all.parts) * FM_KEY_TILE;
  attend_epochs(p, bundle, heads,
                (fm_key_range){all.keys.begin, (int32_t)fm_min(all.keys.end, end)}, (int32_t)first);
  for (int64_t i = 0; all.parts == 1 && i < heads * panels; i++) {
    const panel *part = &bundle[i / panels].panels[i % panels];
    finish_panel(p, &part->of, part->state);
  }
}

static void combine_task(const void *given, int64_t task, int64_t worker) {
  (void)worker;
  const dense_job *job = given;
  const block rows = block_at(job, task);
  const int64_t parts = share_keys(job, &rows).parts;
  if (parts == 1)
    return;
  fm_panel_state *merged = partial_of(job, task * job->splits);
  for (int64_t split = 1; split < parts; split++)
    fm_merge_states(job->p, merged, partial_of(job, task * job->splits + split), rows.rows);
  finish_panel(job->p, &rows, merged);
}

static bool needs_f32_words(const fm_dense_problem *p) { return p->q.dtype == FM_F16; }

static size_t workspace(const void *problem, const fm_exec *exec) {
  fm_arena arena = {0};
  plan(problem, exec, &arena);
  return fm_arena_bytes(&arena);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  fm_arena arena = fm_arena_of(exec);
  if (!arena.base) /* the dispatcher has checked the workspace */
    __builtin_unreachable();
  dense_job job = plan(problem, exec, &arena);
  const fm_dense_problem ordered = with_ordered_offsets(problem, job.q_offsets);
  job.p = &ordered;
  count_blocks(&job);
  const int64_t blocks = job.blocks * job.p->kv_heads;
  fm_parallel_for(exec, blocks * job.splits, attend_task, &job);
  if (job.splits > 1)
    fm_parallel_for(exec, blocks, combine_task, &job);
  return FM_OK;
}

FM_MATMUL_KERNEL(fm_paged_attention, "paged_attention", needs_f32_words, workspace, run);
