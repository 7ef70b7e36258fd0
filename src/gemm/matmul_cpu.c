/* A task is a block of out, whose fp32 accumulators stay in L2 while it walks K. Each step packs a
 * slice of both operands, read in the order that they lie in memory, and multiplies panel by panel.
 * Terms are added in the order of k whatever the blocks are. Bound by the FMA units. */
#include "cpu/convert.h"
#include "cpu/matmul.h"
#include "cpu/parallel.h"
#include "gemm/matmul.h"

enum {
  BLOCK_ROWS = 40 * FM_TILE_ROWS,
  BLOCK_COLUMNS = 256,
  VECTOR_TERMS = FM_LANES * FM_WORD_DEPTH,
  AHEAD = 16,              /* runs of a slice, which are too short for the hardware prefetcher */
  WORTH_A_THREAD = 1 << 20 /* multiply-adds */
};

/* Part of an operand: `lines` of its rows, and `depth` terms of each. */
typedef struct slice {
  fm_view view;
  int64_t lines, depth;
} slice;

static slice slice_of(fm_view view, int64_t lines, int64_t k, int64_t depth) {
  view.data = fm_at(&view, 0, k);
  return (slice){view, lines, depth};
}

static bool runs_along_k(const fm_view *view) { return view->stride[1] == 1; }

/* Words of one line, from term k on. */
FM_FORCE_INLINE fm_vec words_along(fm_dtype dtype, const slice *s, int64_t line, int64_t k) {
  if (line + AHEAD < s->lines)
    __builtin_prefetch(fm_at(&s->view, line + AHEAD, k), 0, 2);
  return fm_words_load(dtype, fm_at(&s->view, line, 0), k, s->depth - k);
}

/* The word that starts at term k, of each line from `line` on. */
FM_FORCE_INLINE fm_vec words_across(fm_dtype dtype, const slice *s, int64_t line, int64_t k) {
  fm_vec terms[FM_WORD_DEPTH] = {0};
  FM_UNROLL
  for (int i = 0; i < FM_WORD_DEPTH; i++) {
    if (k + i + AHEAD < s->depth)
      __builtin_prefetch(fm_at(&s->view, line, k + i + AHEAD), 0, 2);
    if (k + i < s->depth)
      terms[i] = fm_vec_load_strided(dtype, fm_at(&s->view, 0, k + i), s->view.stride[0], line,
                                     s->lines - line);
  }
  return fm_words_join(terms);
}

/* Fills `to` and describes it in the product. */
FM_FORCE_INLINE void pack_left(fm_dtype dtype, slice s, fm_word *to, fm_product *product) {
  product->a = to;
  product->a_row_stride = product->a_depth_stride = 1;
  if (runs_along_k(&s.view)) {
    const int64_t stride = product->a_row_stride = fm_packed_stride(fm_words_for(s.depth));
    for (int64_t line = 0; line < s.lines; line++, to += stride)
      for (int64_t k = 0; k < s.depth; k += VECTOR_TERMS)
        fm_vec_store(to + k / FM_WORD_DEPTH, words_along(dtype, &s, line, k));
  } else {
    const int64_t stride = product->a_depth_stride = fm_packed_stride(s.lines);
    for (int64_t k = 0; k < s.depth; k += FM_WORD_DEPTH, to += stride)
      for (int64_t line = 0; line < s.lines; line += FM_LANES)
        fm_vec_store(to + line, words_across(dtype, &s, line, k));
  }
}

/* Where panels of `size` words keep the start of a line. */
static int64_t in_panels(int64_t line, int64_t size) {
  return line / FM_PANEL_WIDTH * size + line % FM_PANEL_WIDTH;
}

FM_FORCE_INLINE void pack_square(fm_dtype dtype, const slice *s, int64_t line, int64_t k,
                                 fm_word *to) {
  fm_vec square[FM_LANES];
  for (int i = 0; i < FM_LANES; i++)
    square[i] = line + i < s->lines ? words_along(dtype, s, line + i, k) : (fm_vec){0};
  fm_vec_transpose(square);
  for (int64_t i = 0; i < FM_LANES; i++)
    fm_vec_store(to + i * FM_PANEL_WIDTH, square[i]);
}

FM_FORCE_INLINE void pack_right(fm_dtype dtype, slice s, fm_word *panels) {
  const int64_t size = fm_panel_words(s.depth);
  if (runs_along_k(&s.view))
    for (int64_t line = 0; line < s.lines; line += FM_LANES)
      for (int64_t k = 0; k < s.depth; k += VECTOR_TERMS)
        pack_square(dtype, &s, line, k,
                    panels + in_panels(line, size) + k / FM_WORD_DEPTH * FM_PANEL_WIDTH);
  else
    for (int64_t k = 0; k < s.depth; k += FM_WORD_DEPTH, panels += FM_PANEL_WIDTH)
      for (int64_t line = 0; line < s.lines; line += FM_LANES)
        fm_vec_store(panels + in_panels(line, size), words_across(dtype, &s, line, k));
}

typedef struct job {
  const fm_matmul_problem *p;
  int64_t rows, columns; /* of a block */
  int64_t tasks;
  fm_shares shares;
} job;

typedef struct block {
  fm_blocked_product base;
  fm_view left, right; /* from the block's first row and column on */
} block;

static fm_matmul_scratch take_scratch(const job *j, fm_arena *arena) {
  const int64_t depth = fm_min(j->p->depth, FM_MATMUL_SLICE);
  const int64_t words = fm_words_for(depth);
  const int64_t left = fm_max(j->rows * fm_packed_stride(words), words * fm_packed_stride(j->rows));
  return fm_take_matmul_scratch(arena, left, j->columns / FM_PANEL_WIDTH * fm_panel_words(depth),
                                j->rows * j->columns, j->p->depth);
}

FM_FORCE_INLINE void pack_as(fm_dtype dtype, const block *b, int64_t k, fm_product *to) {
  const int64_t depth = fm_min(b->base.depth - k, FM_MATMUL_SLICE);
  pack_left(dtype, slice_of(b->left, b->base.rows, k, depth), b->base.scratch.left, to);
  pack_right(dtype, slice_of(b->right, b->base.columns, k, depth), b->base.scratch.right);
}

static void pack_slice(const fm_blocked_product *base, int64_t k, fm_product *product) {
  const block *b = (const block *)base;
  if (FM_WORD_DEPTH > 1 || b->left.dtype == FM_BF16)
    pack_as(FM_BF16, b, k, product);
  else if (b->left.dtype == FM_F32)
    pack_as(FM_F32, b, k, product);
  else
    pack_as(FM_F16, b, k, product);
}

static const fm_word *right_panel(const fm_blocked_product *base, int64_t k, int64_t panel) {
  return base->scratch.right + panel * fm_panel_words(fm_min(base->depth - k, FM_MATMUL_SLICE));
}

FM_FORCE_INLINE void store_as(fm_dtype dtype, fm_view out, const float *acc, int64_t rows,
                              int64_t columns) {
  for (int64_t i = 0; i < rows; i++, acc += FM_PANEL_WIDTH)
    for (int64_t j = 0; j < columns; j += FM_LANES)
      fm_vec_store_strided(dtype, fm_at(&out, i, 0), out.stride[1], j, columns - j,
                           fm_vec_load(acc + in_panels(j, rows * FM_PANEL_WIDTH)));
}

static void block_task(const void *any, int64_t task, int64_t worker) {
  const job *j = any;
  const fm_matmul_problem *p = j->p;
  fm_arena arena = fm_share(j->shares, worker);
  const fm_matmul_scratch s = take_scratch(j, &arena);
  const int64_t blocks_down = fm_ceil_div(p->rows, j->rows);
  const int64_t row = task % blocks_down * j->rows;
  const int64_t column = task / blocks_down * j->columns;
  const int64_t rows = fm_min(p->rows - row, j->rows);
  const int64_t columns = fm_min(p->columns - column, j->columns);

  block b = {{rows, columns, p->depth, s, pack_slice, right_panel}, p->left, p->right};
  if (p->depth > 0) {
    b.left.data = fm_at(&p->left, row, 0);
    b.right.data = fm_at(&p->right, column, 0);
  }
  fm_matmul_block(&b.base);

  fm_view out = p->out;
  out.data = fm_at(&out, row, column);
  if (out.dtype == FM_F32)
    store_as(FM_F32, out, s.acc, rows, columns);
  else if (out.dtype == FM_BF16)
    store_as(FM_BF16, out, s.acc, rows, columns);
  else
    store_as(FM_F16, out, s.acc, rows, columns);
}

/* The size of equal blocks of at most `most`, in multiples of `unit`. */
static int64_t even_size(int64_t total, int64_t most, int64_t unit) {
  return fm_round_up(fm_ceil_div(total, fm_ceil_div(total, most)), unit);
}

/* Blocks shrink until every thread has one. */
static job plan(const fm_matmul_problem *p, const fm_exec *exec, fm_arena *arena) {
  job j = {.p = p, .rows = BLOCK_ROWS, .columns = BLOCK_COLUMNS};
  for (;;) {
    j.rows = even_size(p->rows, j.rows, FM_TILE_ROWS);
    j.columns = even_size(p->columns, j.columns, FM_PANEL_WIDTH);
    j.tasks = fm_ceil_div(p->rows, j.rows) * fm_ceil_div(p->columns, j.columns);
    const bool narrowest = j.columns == FM_PANEL_WIDTH;
    if (j.tasks >= exec->context.threads || j.rows * j.columns * p->depth < 2 * WORTH_A_THREAD ||
        (narrowest && j.rows == FM_TILE_ROWS))
      break;
    if (narrowest || j.rows > j.columns)
      j.rows /= 2;
    else
      j.columns /= 2;
  }
  fm_arena one = {0};
  take_scratch(&j, &one);
  j.shares = fm_take_shares(arena, fm_workers(exec, j.tasks), &one);
  return j;
}

static bool needs_f32_words(const fm_matmul_problem *p) { return p->left.dtype != FM_BF16; }

static size_t workspace(const void *problem, const fm_exec *exec) {
  fm_arena arena = {0};
  plan(problem, exec, &arena);
  return fm_arena_bytes(&arena);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  fm_arena arena = fm_arena_of(exec);
  const job j = plan(problem, exec, &arena);
  fm_parallel_for(exec, j.tasks, block_task, &j);
  return FM_OK;
}

FM_MATMUL_KERNEL(fm_plain_matmul, "plain_matmul", needs_f32_words, workspace, run);
