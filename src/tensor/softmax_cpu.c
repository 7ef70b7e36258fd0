/* A row is cut into blocks that fit in L1. A row of one block is read once, and its exponentials
 * are kept for the output. A longer one takes an online softmax over its blocks, and is read again,
 * unless an fp32 output can hold the exponentials until they are rescaled.
 * A task is a few rows, or a block if there are fewer rows than threads; blocks are combined in the
 * same order either way. Bound by memory bandwidth, or in cache by exp2. */
#include "cpu/convert.h"
#include "cpu/parallel.h"
#include "tensor/softmax.h"

enum { BLOCK = 4096, RUN = 16 * FM_LANES, TASK_ELEMENTS = 4 * BLOCK, WORTH_SPLITTING = 16 * BLOCK };
enum { MOST_KEPT_BLOCKS = 1024 }; /* whose maxima are on the stack */

typedef struct summary {
  double row_max, row_sum; /* the sum is of exp(x - row_max) */
} summary;

typedef struct block {
  const void *x;
  void *out;
  int64_t length, width; /* how many of its elements count, and how many it has */
} block;

static block block_at(const fm_softmax_problem *p, int64_t row, int64_t first) {
  const int64_t width = fm_min(p->width - first, BLOCK);
  return (block){fm_at(&p->x, row, first), fm_at(&p->out, row, first),
                 fm_clamp(fm_softmax_length(p, row) - first, 0, width), width};
}

static bool keeps_numerators(const fm_softmax_problem *p) {
  return !p->log && p->out.dtype == FM_F32 && p->width <= (int64_t)MOST_KEPT_BLOCKS * BLOCK;
}

/* `otherwise` in the lanes past the block's length. */
FM_FORCE_INLINE fm_vec within(block b, int64_t i, fm_vec x, float otherwise) {
  if (i + FM_LANES <= b.length)
    return x;
  return fm_vec_select(fm_ivec_iota() < (int32_t)(b.length - i), x, fm_vec_splat(otherwise));
}

FM_FORCE_INLINE float widen_as(fm_dtype dtype, block b, fm_vec *values) {
  fm_vec row_max = fm_vec_splat(FM_SOFTMAX_FLOOR);
  for (int64_t i = 0; i < b.length; i += FM_LANES, values++) {
    *values = within(b, i, fm_vec_load_as(dtype, b.x, i, b.length - i), -INFINITY);
    row_max = fm_vec_max(*values, row_max);
  }
  return fm_vec_reduce_max(row_max);
}

/* Fills whole vectors, padded with -inf, and returns the largest element that is not NaN. */
static float widen(const fm_softmax_problem *p, block b, fm_vec *values) {
  if (p->x.dtype == FM_F32)
    return widen_as(FM_F32, b, values);
  return p->x.dtype == FM_BF16 ? widen_as(FM_BF16, b, values) : widen_as(FM_F16, b, values);
}

/* exp(shifted), but 0 under 2^-100, since subnormal numbers would slow the multiplications
 * tenfold. */
FM_FORCE_INLINE fm_vec exp_of(fm_vec shifted) {
  const fm_vec exponent = shifted * 1.4426950408889634f;
  return fm_vec_exp2(fm_vec_select(exponent < -100, fm_vec_splat(-127), exponent));
}

/* Leaves in `values` exp(x - row_max), or for a logarithm x - row_max. Memory would idle under the
 * exponentials, so they prefetch what follows the block. Not the output: a new one is unmapped, and
 * each prefetch would walk the page tables. */
static summary summarize(const fm_softmax_problem *p, block b, fm_vec *values) {
  const int64_t x_size = p->x.element_size;
  const int64_t lead = p->width <= BLOCK ? p->x.stride[0] : BLOCK;
  const float row_max = widen(p, b, values);
  const bool keep_shifted = p->log;
  fm_vec sums = {0};
  for (int64_t first = 0; first < b.length; first += RUN) {
    fm_vec run = {0}; /* short sums keep the rounding errors small */
    for (int64_t i = first; i < fm_min(first + RUN, b.length); i += FM_LANES, values++) {
      __builtin_prefetch((const char *)b.x + (lead + i) * x_size, 0, 2);
      const fm_vec shifted = *values - row_max;
      const fm_vec numerator = exp_of(shifted);
      *values = keep_shifted ? shifted : numerator;
      run += numerator;
    }
    sums += run;
  }
  return (summary){row_max, fm_vec_reduce_sum(sums)};
}

static summary combine(summary a, summary b) {
  const double row_max = fmax(a.row_max, b.row_max);
  return (summary){row_max,
                   a.row_sum * exp(a.row_max - row_max) + b.row_sum * exp(b.row_max - row_max)};
}

FM_FORCE_INLINE void write_as(fm_dtype dtype, const fm_softmax_problem *p, block b,
                              const fm_vec *values, float row_sum) {
  const float masked = fm_softmax_masked(p);
  const float factor = p->log ? 1 : 1 / row_sum;
  const float shift = p->log ? logf(row_sum) : 0;
  int64_t i = 0;
  for (; i < b.length; i += FM_LANES, values++)
    fm_vec_store_strided(dtype, b.out, 1, i, b.width - i,
                         within(b, i, *values * factor - shift, masked));
  for (; i < b.width; i += FM_LANES)
    fm_vec_store_strided(dtype, b.out, 1, i, b.width - i, fm_vec_splat(masked));
}

/* `values` are as `summarize` leaves them, with the whole row's maximum. */
static void write_block(const fm_softmax_problem *p, block b, const fm_vec *values, summary row) {
  const float row_sum = row.row_sum == 0 ? 1 : (float)row.row_sum;
  if (p->out.dtype == FM_F32)
    write_as(FM_F32, p, b, values, row_sum);
  else if (p->out.dtype == FM_BF16)
    write_as(FM_BF16, p, b, values, row_sum);
  else
    write_as(FM_F16, p, b, values, row_sum);
}

static void reread_block(const fm_softmax_problem *p, block b, fm_vec *values, summary row) {
  widen(p, b, values);
  for (int64_t i = 0; i * FM_LANES < b.length; i++) {
    const fm_vec shifted = values[i] - (float)row.row_max;
    values[i] = p->log ? shifted : exp_of(shifted);
  }
  write_block(p, b, values, row);
}

static summary begin_block(const fm_softmax_problem *p, block b, fm_vec *values) {
  const summary own = summarize(p, b, values);
  if (keeps_numerators(p))
    write_as(FM_F32, p, b, values, 1);
  return own;
}

/* Turns exp(x - block_max) into probabilities, with the same cutoff as exp_of. */
static void rescale_block(block b, double block_max, summary row) {
  const double ratio = exp(block_max - row.row_max);
  const bool vanishes = ratio < 0x1p-100;
  const float least = vanishes ? 2 : (float)(0x1p-100 / ratio);
  const float factor = (float)((vanishes ? 0 : ratio) / (row.row_sum == 0 ? 1 : row.row_sum));
  for (int64_t i = 0; i < b.length; i += FM_LANES) {
    const fm_vec x = fm_vec_load_as(FM_F32, b.out, i, b.length - i);
    fm_vec_store_strided(FM_F32, b.out, 1, i, b.length - i,
                         fm_vec_select(x < least, (fm_vec){0}, x) * factor);
  }
}

static void finish_block(const fm_softmax_problem *p, block b, fm_vec *values, double block_max,
                         summary row) {
  if (keeps_numerators(p))
    rescale_block(b, block_max, row);
  else
    reread_block(p, b, values, row);
}

static void softmax_row(const fm_softmax_problem *p, int64_t row) {
  fm_vec values[BLOCK / FM_LANES];
  if (p->width <= BLOCK) {
    const block all = block_at(p, row, 0);
    write_block(p, all, values, summarize(p, all, values));
    return;
  }
  const int64_t blocks = fm_ceil_div(p->width, BLOCK);
  float maxima[MOST_KEPT_BLOCKS];
  summary whole = {0};
  for (int64_t i = 0; i < blocks; i++, fm_checkpoint()) {
    const summary own = begin_block(p, block_at(p, row, i * BLOCK), values);
    maxima[i % MOST_KEPT_BLOCKS] = (float)own.row_max;
    whole = i ? combine(whole, own) : own;
  }
  for (int64_t i = 0; i < blocks; i++, fm_checkpoint())
    finish_block(p, block_at(p, row, i * BLOCK), values, maxima[i % MOST_KEPT_BLOCKS], whole);
}

static int64_t rows_per_task(const fm_softmax_problem *p) {
  return fm_ceil_div(TASK_ELEMENTS, fm_round_up(p->width, 4 * FM_LANES));
}

static void rows_task(const void *problem, int64_t task, int64_t worker) {
  (void)worker;
  const fm_softmax_problem *p = problem;
  const int64_t first = task * rows_per_task(p);
  for (int64_t row = first; row < fm_min(first + rows_per_task(p), p->rows); row++)
    softmax_row(p, row);
}

typedef struct split {
  const fm_softmax_problem *p;
  int64_t blocks;     /* in a row */
  summary *summaries; /* [R, blocks] */
  summary *wholes;    /* [R] */
} split;

static bool splits_rows(const fm_softmax_problem *p, const fm_exec *exec) {
  return p->rows < exec->context.threads && p->width >= WORTH_SPLITTING;
}

static split split_of(const fm_softmax_problem *p, fm_arena *arena) {
  const int64_t blocks = fm_ceil_div(p->width, BLOCK);
  summary *summaries = fm_arena_take(arena, p->rows * blocks, sizeof(summary));
  return (split){p, blocks, summaries, fm_arena_take(arena, p->rows, sizeof(summary))};
}

static block block_of(const split *s, int64_t task) {
  return block_at(s->p, task / s->blocks, task % s->blocks * BLOCK);
}

static void summarize_task(const void *job, int64_t task, int64_t worker) {
  (void)worker;
  const split *s = job;
  fm_vec values[BLOCK / FM_LANES];
  s->summaries[task] = begin_block(s->p, block_of(s, task), values);
}

static void finish_task(const void *job, int64_t task, int64_t worker) {
  (void)worker;
  const split *s = job;
  fm_vec values[BLOCK / FM_LANES];
  finish_block(s->p, block_of(s, task), values, s->summaries[task].row_max,
               s->wholes[task / s->blocks]);
}

static size_t workspace(const void *problem, const fm_exec *exec) {
  fm_arena arena = {0};
  if (splits_rows(problem, exec))
    split_of(problem, &arena);
  return fm_arena_bytes(&arena);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_softmax_problem *p = problem;
  if (!splits_rows(p, exec)) {
    fm_parallel_for(exec, fm_ceil_div(p->rows, rows_per_task(p)), rows_task, p);
    return FM_OK;
  }
  fm_arena arena = fm_arena_of(exec);
  const split s = split_of(p, &arena);
  fm_parallel_for(exec, p->rows * s.blocks, summarize_task, &s);
  for (int64_t i = 0; i < p->rows * s.blocks; i++) {
    summary *whole = &s.wholes[i / s.blocks];
    *whole = i % s.blocks ? combine(*whole, s.summaries[i]) : s.summaries[i];
  }
  fm_parallel_for(exec, p->rows * s.blocks, finish_task, &s);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_softmax) = {.name = FM_ISA_KERNEL_NAME("softmax"),
                                             .backend = FM_ISA_BACKEND,
                                             .workspace = workspace,
                                             .run = run};
