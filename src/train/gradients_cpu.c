/* Each thread takes one query and a slab of its columns at a time, with the heads along the SIMD
 * lanes. It accumulates grad_q privately, and leaves each key's term of grad_k in a buffer. Then
 * the threads divide the keys among them and add those terms in order, so that no thread needs a
 * copy of grad_k and the result is deterministic. Bound by the matmuls. */
#include "train/gradients_cpu.h"

#include "cpu/convert.h"
#include "cpu/parallel.h"
#include "cpu/totals.h"
#include "train/key_sums.h"

enum { WIDTH = FM_PANEL_WIDTH, SLAB = 2 * FM_BLOCK_KEYS, CHAIN_COLUMNS = 64 * SLAB };

/* q or grad_out, with what it makes of a block of keys. */
typedef struct side {
  const fm_view *source;
  int64_t dim;
  fm_word *by_head, *by_dim; /* panels, whose lanes are heads or dimensions */
  float *dots;               /* a panel with a row for each key */
  fm_word *factors;          /* a or p, in a row for each key */
} side;

/* One query's memory. */
typedef struct scratch {
  side sides[2];
  const void **heads_at;
  fm_head_state *state;
  fm_word *key_rows, *key_columns, *joined;
  float *grad_q;        /* panels of heads, with a row for each dimension */
  float *grad_q_totals; /* likewise, if there are more than CHAIN_COLUMNS */
  float *terms;         /* panels of dimensions, with SLAB rows */
  int32_t *term_keys, *term_count;
} scratch;

typedef struct job {
  const fm_gradients *p;
  const fm_gradient_steps *steps;
  fm_key_sums sums;
  fm_shares shares;
  int64_t workers;
  int64_t first_query, queries, first_column; /* of the batch */
  int64_t uncarried_terms;
  float ones[WIDTH];
} job;

static int64_t panels_for(int64_t lanes) { return fm_ceil_div(lanes, WIDTH); }
static int64_t stride_for(int64_t terms) { return fm_packed_stride(fm_words_for(terms)); }
static int64_t factor_stride(const fm_gradients *p) {
  return stride_for(panels_for(p->heads) * WIDTH);
}
static int64_t by_dim_words(const fm_gradients *p) { return fm_words_for(p->heads) * WIDTH; }
static int side_count(const fm_gradients *p) { return p->value_dim ? 2 : 1; }

static int64_t grad_q_floats(const fm_gradients *p) {
  return panels_for(p->heads) * fm_round_up(p->dim, FM_LANES) * WIDTH;
}
static bool has_long_rows(const fm_gradients *p) { return p->lists.columns > CHAIN_COLUMNS; }

static float *take_floats(fm_arena *arena, int64_t count) {
  return fm_arena_take(arena, count, sizeof(float));
}

static scratch take_scratch(const fm_gradients *p, fm_arena *arena) {
  const int64_t head_panels = panels_for(p->heads);
  scratch s = {
      .sides = {{.source = &p->q, .dim = p->dim}, {.source = &p->grad_out, .dim = p->value_dim}}};
  for (side *x = s.sides; x < s.sides + side_count(p); x++) {
    x->by_head = take_floats(arena, head_panels * fm_panel_words(x->dim));
    x->by_dim = take_floats(arena, panels_for(x->dim) * by_dim_words(p));
    x->dots = take_floats(arena, (int64_t)FM_BLOCK_KEYS * WIDTH);
    x->factors = take_floats(arena, FM_BLOCK_KEYS * factor_stride(p));
  }
  s.heads_at = (const void **)fm_arena_take(arena, p->heads, sizeof(void *));
  s.state = fm_arena_take(arena, head_panels * FM_PANEL_VECTORS, sizeof(fm_head_state));
  s.key_rows = take_floats(arena, FM_BLOCK_KEYS * stride_for(p->dim));
  s.key_columns = take_floats(arena, fm_words_for(FM_BLOCK_KEYS) * fm_packed_stride(p->dim));
  s.joined = take_floats(arena, fm_words_for(FM_BLOCK_KEYS) * WIDTH);
  s.grad_q = take_floats(arena, grad_q_floats(p));
  s.grad_q_totals = take_floats(arena, has_long_rows(p) ? grad_q_floats(p) : 0);
  s.terms = take_floats(arena, panels_for(p->dim) * SLAB * WIDTH);
  s.term_keys = fm_arena_take(arena, SLAB, sizeof(int32_t));
  s.term_count = fm_arena_take(arena, 1, sizeof(int32_t));
  return s;
}

static scratch scratch_of(const job *work, int64_t index) {
  fm_arena share = fm_share(work->shares, index);
  return take_scratch(work->p, &share);
}

static float *grad_q_panel(const fm_gradients *p, const scratch *s, int64_t panel) {
  return s->grad_q + panel * fm_round_up(p->dim, FM_LANES) * WIDTH;
}

static void begin_query(const void *any, int64_t task, int64_t worker) {
  (void)worker;
  const job *work = any;
  const fm_gradients *p = work->p;
  const scratch s = scratch_of(work, task);
  const int64_t t = work->first_query + task;
  const int64_t head_panels = panels_for(p->heads);
  for (const side *x = s.sides; x < s.sides + side_count(p); x++) {
    const fm_rows heads = fm_rows_of_heads(x->source, t, p->heads, 0, x->dim, s.heads_at);
    for (int64_t panel = 0; panel < head_panels; panel++)
      fm_pack_panel(x->by_head + panel * fm_panel_words(x->dim), fm_rows_of_panel(heads, panel));
    for (int64_t d = 0; d < x->dim; d += WIDTH)
      fm_pack_columns(
          x->by_dim + d / WIDTH * by_dim_words(p), WIDTH,
          fm_rows_of_heads(x->source, t, p->heads, d, fm_min(x->dim - d, WIDTH), s.heads_at));
  }
  memset(s.grad_q, 0, grad_q_floats(p) * sizeof(float));
  if (has_long_rows(p))
    memset(s.grad_q_totals, 0, grad_q_floats(p) * sizeof(float));
  memset(s.state, 0, head_panels * FM_PANEL_VECTORS * sizeof *s.state);
  work->steps->begin(p, t, s.state);
}

/* Rounds one vector of heads' factors into both layouts that the matmuls need. */
static void keep_factors(const fm_gradients *p, const side *x, int64_t keys, int64_t first_head,
                         fm_word *joined) {
  const int64_t lane = first_head % WIDTH;
  const int64_t stride = factor_stride(p);
  for (int64_t j = 0; j < keys; j += FM_WORD_DEPTH) {
    fm_vec terms[FM_WORD_DEPTH] = {0};
    FM_UNROLL
    for (int64_t i = 0; i < FM_WORD_DEPTH; i++)
      if (j + i < keys) {
        terms[i] = fm_words_round(fm_vec_load(x->dots + (j + i) * WIDTH + lane));
        fm_words_store_terms(x->factors + (j + i) * stride, first_head, terms[i]);
      }
    if (joined)
      fm_vec_store(joined + j / FM_WORD_DEPTH * WIDTH + lane, fm_words_join(terms));
  }
}

static void add_to_grad_q(const job *work, const scratch *s, int64_t t, const fm_key_block *block,
                          int64_t panel) {
  const fm_gradients *p = work->p;
  const int64_t vectors = fm_panel_vectors(p->heads, panel);
  for (const side *x = s->sides; x < s->sides + side_count(p); x++)
    fm_matmul(&(fm_product){.c = x->dots,
                            .a = s->key_rows,
                            .b = x->by_head + panel * fm_panel_words(x->dim),
                            .a_row_stride = stride_for(p->dim),
                            .a_depth_stride = 1,
                            .rows = block->count,
                            .vectors = vectors,
                            .depth = fm_words_for(x->dim)});
  for (int64_t lane = 0; lane < vectors * FM_LANES; lane += FM_LANES) {
    const int64_t head = panel * WIDTH + lane;
    float *const dots[] = {s->sides[0].dots + lane, s->sides[side_count(p) - 1].dots + lane};
    work->steps->make_factors(p, t, block, &s->state[head / FM_LANES], dots);
    for (int i = 0; i < side_count(p); i++)
      keep_factors(p, &s->sides[i], block->count, head, i ? NULL : s->joined);
  }
  fm_matmul(&(fm_product){.c = grad_q_panel(p, s, panel),
                          .a = s->key_columns,
                          .b = s->joined,
                          .a_row_stride = 1,
                          .a_depth_stride = fm_packed_stride(p->dim),
                          .rows = p->dim,
                          .vectors = vectors,
                          .depth = fm_words_for(block->count),
                          .carry = work->ones});
}

static void make_terms(const job *work, const scratch *s, const fm_key_block *block) {
  const fm_gradients *p = work->p;
  for (int64_t panel = 0; panel < panels_for(p->dim); panel++)
    for (const side *x = s->sides; x < s->sides + 2 && panel * WIDTH < x->dim; x++)
      fm_matmul(&(fm_product){.c = s->terms + (panel * SLAB + *s->term_count) * WIDTH,
                              .a = x->factors,
                              .b = x->by_dim + panel * by_dim_words(p),
                              .a_row_stride = factor_stride(p),
                              .a_depth_stride = 1,
                              .rows = block->count,
                              .vectors = fm_panel_vectors(x->dim, panel),
                              .depth = fm_words_for(p->heads),
                              .carry = x == s->sides ? NULL : work->ones});
  memcpy(s->term_keys + *s->term_count, block->keys, block->count * sizeof(int32_t));
  *s->term_count += block->count;
}

static void walk_slab(const void *any, int64_t task, int64_t worker) {
  (void)worker;
  const job *work = any;
  const fm_gradients *p = work->p;
  const scratch s = scratch_of(work, task);
  const int64_t t = work->first_query + task;
  const fm_query_keys own = fm_keys_of(&p->lists, t);
  int64_t column = work->first_column;
  *s.term_count = 0;
  for (fm_key_block block;
       fm_next_key_block(&p->lists, own, &column, work->first_column + SLAB, &block);) {
    const void *at[FM_BLOCK_KEYS];
    const fm_rows keys = fm_rows_of_keys(&block, &p->k, 0, p->dim, at);
    fm_pack_rows(s.key_rows, stride_for(p->dim), keys);
    fm_pack_columns(s.key_columns, fm_packed_stride(p->dim), keys);
    for (int64_t panel = 0; panel < panels_for(p->heads); panel++)
      add_to_grad_q(work, &s, t, &block, panel);
    make_terms(work, &s, &block);
  }
  if (work->first_column && work->first_column % CHAIN_COLUMNS == 0)
    fm_carry_each(s.grad_q_totals, s.grad_q, grad_q_floats(p));
}

static void add_term(float *sums, const float *term, int64_t dim) {
  for (int64_t d = 0; d < dim; d += FM_LANES) {
    const fm_vec sum = fm_vec_load_as(FM_F32, sums, d, dim - d) +
                       fm_vec_load(term + d / WIDTH * SLAB * WIDTH + d % WIDTH);
    fm_vec_store_strided(FM_F32, sums, 1, d, dim - d, sum);
  }
}

static void add_own_terms(const void *any, int64_t task, int64_t worker) {
  (void)worker;
  enum { RUN = 8 }; /* of neighbouring keys with one owner */
  const job *work = any;
  for (int64_t query = 0; query < work->queries; query++) {
    const scratch s = scratch_of(work, query);
    for (int64_t j = 0; j < *s.term_count; j++)
      if ((uint32_t)s.term_keys[j] / RUN % (uint32_t)work->workers == task)
        add_term(fm_sums_of_key(&work->sums, s.term_keys[j]), s.terms + j * WIDTH, work->p->dim);
  }
}

static void store_grad_q(const void *any, int64_t task, int64_t worker) {
  (void)worker;
  const job *work = any;
  const fm_gradients *p = work->p;
  const scratch s = scratch_of(work, task);
  for (int64_t i = 0; has_long_rows(p) && i < grad_q_floats(p); i++)
    s.grad_q[i] += s.grad_q_totals[i];
  for (int64_t head = 0; head < p->heads; head += FM_LANES)
    for (int64_t d = 0; d < p->dim; d += FM_LANES) {
      fm_vec rows[FM_LANES];
      fm_vec_load_columns(rows, grad_q_panel(p, &s, head / WIDTH) + d * WIDTH + head % WIDTH,
                          WIDTH);
      for (int64_t i = 0; i < fm_min(FM_LANES, p->heads - head); i++)
        fm_vec_store_strided(p->grad_q.dtype, fm_at(&p->grad_q, work->first_query + task, head + i),
                             1, d, p->dim - d, rows[i]);
    }
}

/* Duplicates in lists make a long sum of few queries. Carrying for them costs little once there
 * have been several terms for each key. */
static void count_terms(job *work, const fm_exec *exec) {
  for (int64_t i = 0; i < work->queries; i++)
    work->uncarried_terms += *scratch_of(work, i).term_count;
  if (work->uncarried_terms < fm_max(FM_KEY_SUM_CHAIN, 64 * (int64_t)work->sums.keys))
    return;
  work->uncarried_terms = 0;
  fm_carry_key_sums(&work->sums, exec);
}

static void run_batch(job *work, const fm_exec *exec) {
  const fm_key_lists *lists = &work->p->lists;
  int64_t first = lists->columns;
  int64_t end = 0;
  for (int64_t i = 0; i < work->queries; i++) {
    const fm_query_keys own = fm_keys_of(lists, work->first_query + i);
    first = fm_min(first, own.first_column);
    end = fm_max(end, own.end_column);
  }
  fm_parallel_for(exec, work->queries, begin_query, work);
  for (work->first_column = first / SLAB * SLAB; work->first_column < end;
       work->first_column += SLAB) {
    fm_parallel_for(exec, work->queries, walk_slab, work);
    fm_parallel_for(exec, work->workers, add_own_terms, work);
    if (work->sums.totals && lists->listed)
      count_terms(work, exec);
  }
  fm_parallel_for(exec, work->queries, store_grad_q, work);
  for (int64_t i = 0; i < work->queries; i++)
    work->steps->end(work->p, work->first_query + i, scratch_of(work, i).state);
}

static job plan(const fm_gradients *p, const fm_exec *exec, fm_arena *arena) {
  job work = {
      .p = p, .sums = fm_plan_key_sums(p, arena), .workers = fm_workers(exec, p->lists.queries)};
  fm_arena one = {0};
  take_scratch(p, &one);
  work.shares = fm_take_shares(arena, work.workers, &one);
  return work;
}

size_t fm_gradients_workspace(const void *problem, const fm_exec *exec) {
  fm_arena arena = {0};
  plan(problem, exec, &arena);
  return fm_arena_bytes(&arena);
}

void fm_run_gradients(const void *problem, const fm_gradient_steps *steps, const fm_exec *exec) {
  const fm_gradients *p = problem;
  fm_arena arena = fm_arena_of(exec);
  job work = plan(p, exec, &arena);
  work.steps = steps;
  for (int i = 0; i < WIDTH; i++)
    work.ones[i] = 1;
  fm_start_key_sums(&work.sums, p->accumulate, exec);
  for (; p->heads && work.first_query < p->lists.queries; work.first_query += work.workers) {
    work.queries = fm_min(work.workers, p->lists.queries - work.first_query);
    run_batch(&work, exec);
    fm_carry_key_sums_if_due(&work.sums, work.first_query, work.first_query + work.queries, exec);
  }
  fm_finish_key_sums(&work.sums, exec);
}
