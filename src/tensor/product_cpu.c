/* The right operand is packed into panels once, some of the batch at a time. A task is then a block
 * of out, whose accumulators stay in L2 while it packs its rows of the left operand a slice at a
 * time. It packs the right one's slice too if whole panels would be large, and mostly empty or used
 * once. Bound by the FMA units, or where columns are few by the packing. Depthwise, a task is some
 * rows, with channels as lanes. */
#include "cpu/matmul.h"
#include "cpu/parallel.h"
#include "cpu/totals.h"
#include "tensor/epilogue_cpu.h"

enum {
  TURN_WORDS = 1 << 22,
  BLOCK_ROWS = 16 * FM_TILE_ROWS,
  BLOCK_PANELS = 512 / FM_PANEL_WIDTH,
  VECTOR_TERMS = FM_LANES * FM_WORD_DEPTH,
  LINE = FM_MATMUL_SLICE + 2 * VECTOR_TERMS /* room for a slice of one row */
};

typedef struct job {
  const fm_tensor_product *p;
  int64_t batch, rows, columns, depth;
  int64_t panels, row_blocks, column_blocks;
  int64_t turn, first_batch; /* so much of the batch is packed at a time */
  fm_word *right;            /* [turn, panels], or depthwise floats of [taps, columns] */
  bool packs_slices;         /* and then there is no `right` */
  fm_shares shares;
} job;

static void widen_window(float *to, const fm_tensor_product *p, const fm_stretch_of_group *terms,
                         int64_t row, int64_t base) {
  const fm_strided *x = &p->tensors[FM_LEFT];
  const int64_t channels = fm_inner_size(&p->modes, FM_DEPTH);
  const int64_t step = fm_inner_stride(&p->modes, FM_DEPTH, x);
  int64_t tap = fm_quotient(terms->first, channels);
  int64_t channel = terms->first - tap * channels;
  for (int64_t done = 0; done < terms->count; tap++, channel = 0) {
    const int64_t length = fm_min(channels - channel, terms->count - done);
    int64_t offset = 0;
    if (fm_locate_tap(p, row, tap, &offset))
      fm_widen_run(to + done, x->dtype, x->data, base + offset + channel * step, step, length);
    else
      memset(to + done, 0, length * sizeof *to);
    done += length;
  }
}

static fm_vec rounded(fm_dtype type, fm_vec x) {
  fm_spare spare;
  fm_vec_store_whole(type, &spare, x);
  return fm_vec_load_as(type, &spare, 0, FM_LANES);
}

/* Packs terms k and on of a row of the left operand, or of a column of the right one. */
static void pack_line(fm_word *to, const job *work, int operand, int64_t batch, int64_t line,
                      int64_t k) {
  const fm_tensor_product *p = work->p;
  const fm_stretch_of_group terms = {&p->modes, FM_DEPTH, k,
                                     fm_min(work->depth - k, FM_MATMUL_SLICE)};
  const fm_strided *x = &p->tensors[operand];
  float parts[3][LINE];
  for (int i = 0; i < 3; i++) {
    if (i && !x[i].data)
      continue;
    const int64_t base =
        fm_offset_in(&p->modes, FM_BATCH, &x[i], batch) +
        fm_offset_in(&p->modes, operand == FM_LEFT ? FM_ROWS : FM_COLUMNS, &x[i], line);
    if (operand == FM_LEFT && p->window.exists)
      widen_window(parts[i], p, &terms, line, base);
    else
      fm_widen_stretch(parts[i], &terms, &x[i], base);
    memset(parts[i] + terms.count, 0, VECTOR_TERMS * sizeof(float));
  }
  for (int64_t i = 0; i < fm_round_up(terms.count, VECTOR_TERMS); i += FM_LANES) {
    fm_vec value = fm_vec_load(parts[0] + i);
    if (x[1].data)
      value += fm_vec_load(parts[1] + i);
    if (x[2].data)
      value *= fm_vec_load(parts[2] + i);
    fm_words_store_terms(to, i, x[1].data || x[2].data ? rounded(p->type, value) : value);
  }
}

static fm_word *panel_of(const job *work, int64_t batch, int64_t panel, int64_t k) {
  return work->right +
         ((batch - work->first_batch) * work->panels + panel) * fm_panel_words(work->depth) +
         k / FM_WORD_DEPTH * FM_PANEL_WIDTH;
}

static void pack_right_slice(fm_word *to, const job *work, int64_t batch, int64_t panel,
                             int64_t k) {
  enum { WORDS = FM_MATMUL_SLICE / FM_WORD_DEPTH };
  for (int64_t lane = 0; lane < fm_panel_vectors(work->columns, panel) * FM_LANES;
       lane += FM_LANES) {
    fm_word lines[FM_LANES][WORDS];
    for (int64_t i = 0; i < FM_LANES; i++)
      if (panel * FM_PANEL_WIDTH + lane + i < work->columns)
        pack_line(lines[i], work, FM_RIGHT, batch, panel * FM_PANEL_WIDTH + lane + i, k);
      else
        memset(lines[i], 0, sizeof lines[i]);
    for (int64_t word = 0; word < fm_words_for(fm_min(work->depth - k, FM_MATMUL_SLICE));
         word += FM_LANES) {
      fm_vec square[FM_LANES];
      fm_vec_load_columns(square, &lines[0][word], WORDS);
      for (int64_t i = 0; i < FM_LANES; i++)
        fm_vec_store(to + (word + i) * FM_PANEL_WIDTH + lane, square[i]);
    }
  }
}

static void pack_panel(const void *any, int64_t task, int64_t worker) {
  (void)worker;
  const job *work = any;
  const int64_t batch = work->first_batch + task / work->panels;
  const int64_t panel = task % work->panels;
  for (int64_t k = 0; k < work->depth; k += FM_MATMUL_SLICE)
    pack_right_slice(panel_of(work, batch, panel, k), work, batch, panel, k);
}

static int64_t left_stride(void) { return fm_packed_stride(fm_words_for(FM_MATMUL_SLICE)); }

static fm_matmul_scratch take_scratch(const job *work, fm_arena *arena) {
  return fm_take_matmul_scratch(
      arena, BLOCK_ROWS * left_stride(), work->packs_slices ? fm_panel_words(FM_MATMUL_SLICE) : 0,
      fm_min(work->panels, BLOCK_PANELS) * BLOCK_ROWS * FM_PANEL_WIDTH, work->depth);
}

typedef struct block {
  fm_blocked_product base;
  const job *work;
  int64_t batch, row, first_panel;
} block;

static void pack_left_slice(const fm_blocked_product *base, int64_t k, fm_product *product) {
  const block *b = (const block *)base;
  for (int64_t i = 0; i < base->rows; i++)
    pack_line(base->scratch.left + i * left_stride(), b->work, FM_LEFT, b->batch, b->row + i, k);
  product->a = base->scratch.left;
  product->a_row_stride = left_stride();
  product->a_depth_stride = 1;
}

static const fm_word *right_panel(const fm_blocked_product *base, int64_t k, int64_t panel) {
  const block *b = (const block *)base;
  if (!b->work->packs_slices)
    return panel_of(b->work, b->batch, b->first_panel + panel, k);
  pack_right_slice(base->scratch.right, b->work, b->batch, b->first_panel + panel, k);
  return base->scratch.right;
}

static void multiply_block(const void *any, int64_t task, int64_t worker) {
  const job *work = any;
  fm_arena share = fm_share(work->shares, worker);
  const fm_matmul_scratch s = take_scratch(work, &share);
  const int64_t row = task % work->row_blocks * BLOCK_ROWS;
  const int64_t first_panel = task / work->row_blocks % work->column_blocks * BLOCK_PANELS;
  const int64_t batch = work->first_batch + task / work->row_blocks / work->column_blocks;
  const int64_t column = first_panel * FM_PANEL_WIDTH;
  const int64_t rows = fm_min(work->rows - row, BLOCK_ROWS);
  const int64_t columns = fm_min(work->columns - column, BLOCK_PANELS * FM_PANEL_WIDTH);
  const block b = {
      {rows, columns, work->depth, s, pack_left_slice, right_panel}, work, batch, row, first_panel};
  fm_matmul_block(&b.base);
  for (int64_t i = 0; i < rows; i++)
    for (int64_t j = 0; j < columns; j += FM_PANEL_WIDTH)
      fm_row_epilogue(work->p, batch, row + i, column + j, fm_min(columns - j, FM_PANEL_WIDTH),
                      s.acc + j * rows + i * FM_PANEL_WIDTH);
}

static float *taps_of(const job *work, int64_t tap) { return work->right + tap * work->columns; }

static void pack_tap(const void *any, int64_t tap, int64_t worker) {
  (void)worker;
  const job *work = any;
  const fm_modes *modes = &work->p->modes;
  const fm_strided *weight = &work->p->tensors[FM_RIGHT];
  const int64_t first = fm_offset_in(modes, FM_DEPTH, weight, tap);
  const int64_t step = fm_inner_stride(modes, FM_COLUMNS, weight);
  for (int64_t column = 0; column < work->columns; column++)
    taps_of(work, tap)[column] =
        fm_load_element(weight->data, weight->dtype, first + column * step);
}

static void filter_channels(const job *work, int64_t row, int64_t column, int64_t count) {
  const fm_tensor_product *p = work->p;
  const fm_strided *x = &p->tensors[FM_LEFT];
  const int64_t base = fm_result_offset(&p->modes, x, 0, row, column);
  float acc[FM_EPILOGUE_COLUMNS] = {0};
  float values[FM_EPILOGUE_COLUMNS + FM_LANES] = {0};
  double totals[FM_EPILOGUE_COLUMNS];
  for (int64_t tap = 0; tap < work->depth; tap++) {
    int64_t offset = 0;
    if (fm_locate_tap(p, row, tap, &offset))
      fm_widen_run(values, x->dtype, x->data, base + offset,
                   fm_inner_stride(&p->modes, FM_COLUMNS, x), count);
    else
      memset(values, 0, count * sizeof *values);
    for (int64_t i = 0; i < count; i += FM_LANES)
      fm_vec_store(acc + i,
                   fm_vec_fma(fm_vec_load(values + i), fm_vec_load(taps_of(work, tap) + column + i),
                              fm_vec_load(acc + i)));
    if (work->depth > FM_LONGEST_CHAIN)
      fm_carry_chain(totals, acc, count, tap, work->depth);
  }
  fm_row_epilogue(p, 0, row, column, count, acc);
}

static void filter_rows(const void *any, int64_t task, int64_t worker) {
  (void)worker;
  const job *work = any;
  for (int64_t row = task * BLOCK_ROWS; row < fm_min((task + 1) * BLOCK_ROWS, work->rows); row++)
    for (int64_t column = 0; column < work->columns; column += FM_EPILOGUE_COLUMNS) {
      fm_checkpoint();
      filter_channels(work, row, column, fm_min(work->columns - column, FM_EPILOGUE_COLUMNS));
    }
}

static job plan(const fm_tensor_product *p, const fm_exec *exec, fm_arena *arena) {
  job work = {.p = p,
              .batch = fm_group_size(&p->modes, FM_BATCH),
              .rows = fm_group_size(&p->modes, FM_ROWS),
              .columns = fm_group_size(&p->modes, FM_COLUMNS),
              .depth = fm_group_size(&p->modes, FM_DEPTH)};
  work.panels = fm_ceil_div(work.columns, FM_PANEL_WIDTH);
  work.row_blocks = fm_ceil_div(work.rows, BLOCK_ROWS);
  work.column_blocks = fm_ceil_div(work.panels, BLOCK_PANELS);
  if (p->depthwise) {
    work.right = fm_arena_take(arena, work.depth * work.columns + FM_LANES, sizeof(float));
    return work;
  }
  const int64_t words = work.panels * fm_panel_words(work.depth);
  work.packs_slices = words > TURN_WORDS && (work.panels == 1 || work.row_blocks == 1);
  work.turn =
      work.packs_slices ? work.batch : fm_clamp(TURN_WORDS / fm_max(words, 1), 1, work.batch);
  work.right = fm_arena_take(arena, work.packs_slices ? 0 : work.turn * words, sizeof(fm_word));
  fm_arena one = {0};
  take_scratch(&work, &one);
  work.shares = fm_take_shares(
      arena, fm_workers(exec, work.turn * work.row_blocks * work.column_blocks), &one);
  return work;
}

static bool needs_f32_words(const fm_tensor_product *p) { return p->type != FM_BF16; }

static size_t workspace(const void *problem, const fm_exec *exec) {
  fm_arena arena = {0};
  plan(problem, exec, &arena);
  return fm_arena_bytes(&arena);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  fm_arena arena = fm_arena_of(exec);
  job work = plan(problem, exec, &arena);
  if (work.p->depthwise) {
    memset(taps_of(&work, work.depth), 0, sizeof(fm_vec));
    fm_parallel_for(exec, work.depth, pack_tap, &work);
    fm_parallel_for(exec, work.row_blocks, filter_rows, &work);
    return FM_OK;
  }
  for (; work.first_batch < work.batch; work.first_batch += work.turn) {
    const int64_t count = fm_min(work.turn, work.batch - work.first_batch);
    if (!work.packs_slices)
      fm_parallel_for(exec, count * work.panels, pack_panel, &work);
    fm_parallel_for(exec, count * work.row_blocks * work.column_blocks, multiply_block, &work);
  }
  return FM_OK;
}

FM_MATMUL_KERNEL(fm_tensor_product, "tensor_product", needs_f32_words, workspace, run);
