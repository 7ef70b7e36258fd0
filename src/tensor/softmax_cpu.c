/* A row is cut into blocks that fit in L1. A row of one block is read once, and its exponentials
 * are kept for the output. A longer one folds its blocks into a running maximum and sum, and is
 * read again. A task is a few rows, or a block if there are fewer rows than threads; blocks are
 * folded in the same order either way. Bound by memory bandwidth, or in cache by exp2. */
#include "cpu/parallel.h"
#include "cpu/run.h"
#include "tensor/softmax.h"

enum { BLOCK = 4096, RUN = 16 * FM_LANES, TASK_ELEMENTS = 4 * BLOCK, WORTH_SPLITTING = 16 * BLOCK };

typedef struct summary {
  double largest, total; /* the sum is of exp(x - largest) */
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

/* `otherwise` in the lanes past the block's length. */
FM_FORCE_INLINE fm_vec within(block b, int64_t i, fm_vec x, float otherwise) {
  if (i + FM_LANES <= b.length)
    return x;
  return fm_vec_select(fm_ivec_iota() < (int32_t)(b.length - i), x, fm_vec_splat(otherwise));
}

FM_FORCE_INLINE float widen_as(fm_dtype dtype, block b, fm_vec *values) {
  fm_vec largest = fm_vec_splat(FM_SOFTMAX_FLOOR);
  for (int64_t i = 0; i < b.length; i += FM_LANES, values++) {
    *values = within(b, i, fm_vec_load_as(dtype, b.x, i, b.length - i), -INFINITY);
    largest = fm_vec_max(*values, largest);
  }
  return fm_vec_largest(largest);
}

/* Fills whole vectors, padded with -inf, and returns the largest element that is not NaN. */
static float widen(const fm_softmax_problem *p, block b, fm_vec *values) {
  if (p->x.dtype == FM_F32)
    return widen_as(FM_F32, b, values);
  return p->x.dtype == FM_BF16 ? widen_as(FM_BF16, b, values) : widen_as(FM_F16, b, values);
}

/* exp(gap), but 0 under 2^-100, since subnormal numbers would slow the multiplications tenfold. */
FM_FORCE_INLINE fm_vec weight_of(fm_vec gap) {
  const fm_vec exponent = gap * 1.4426950408889634f;
  return fm_vec_exp2(fm_vec_select(exponent < -100, fm_vec_splat(-127), exponent));
}

/* Leaves in `values` each element's weight, or for a logarithm its gap to the largest. */
static summary summarize(const fm_softmax_problem *p, block b, fm_vec *values) {
  const float largest = widen(p, b, values);
  const bool keep_gaps = p->log;
  fm_vec sums = {0};
  for (int64_t first = 0; first < b.length; first += RUN) {
    fm_vec run = {0}; /* short sums keep the rounding errors small */
    for (int64_t i = first; i < fm_min(first + RUN, b.length); i += FM_LANES, values++) {
      const fm_vec gap = *values - largest;
      const fm_vec weight = weight_of(gap);
      *values = keep_gaps ? gap : weight;
      run += weight;
    }
    sums += run;
  }
  return (summary){largest, fm_vec_total(sums)};
}

static summary join(summary a, summary b) {
  const double largest = fmax(a.largest, b.largest);
  return (summary){largest,
                   a.total * exp(a.largest - largest) + b.total * exp(b.largest - largest)};
}

FM_FORCE_INLINE void write_as(fm_dtype dtype, const fm_softmax_problem *p, block b,
                              const fm_vec *values, float total) {
  const float masked = fm_softmax_masked(p);
  const float factor = p->log ? 1 : 1 / total;
  const float shift = p->log ? logf(total) : 0;
  int64_t i = 0;
  for (; i < b.length; i += FM_LANES, values++)
    fm_run_store(dtype, b.out, 1, i, b.width - i, within(b, i, *values * factor - shift, masked));
  for (; i < b.width; i += FM_LANES)
    fm_run_store(dtype, b.out, 1, i, b.width - i, fm_vec_splat(masked));
}

/* `values` are weights or gaps, relative to the row's largest element. */
static void write_block(const fm_softmax_problem *p, block b, const fm_vec *values, summary row) {
  const float total = row.total == 0 ? 1 : (float)row.total;
  if (p->out.dtype == FM_F32)
    write_as(FM_F32, p, b, values, total);
  else if (p->out.dtype == FM_BF16)
    write_as(FM_BF16, p, b, values, total);
  else
    write_as(FM_F16, p, b, values, total);
}

static void reread_block(const fm_softmax_problem *p, block b, fm_vec *values, summary row) {
  widen(p, b, values);
  for (int64_t i = 0; i * FM_LANES < b.length; i++) {
    const fm_vec gap = values[i] - (float)row.largest;
    values[i] = p->log ? gap : weight_of(gap);
  }
  write_block(p, b, values, row);
}

static void softmax_row(const fm_softmax_problem *p, int64_t row) {
  fm_vec values[BLOCK / FM_LANES];
  const block head = block_at(p, row, 0);
  summary whole = summarize(p, head, values);
  if (p->width <= BLOCK) {
    write_block(p, head, values, whole);
    return;
  }
  for (int64_t first = BLOCK; first < p->width; first += BLOCK, fm_checkpoint())
    whole = join(whole, summarize(p, block_at(p, row, first), values));
  for (int64_t first = 0; first < p->width; first += BLOCK, fm_checkpoint())
    reread_block(p, block_at(p, row, first), values, whole);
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
  summary *summaries; /* [R, blocks], if rows are split. A row's first ends up as that of all. */
} split;

static bool splits_rows(const fm_softmax_problem *p, const fm_exec *exec) {
  return p->rows < exec->context.threads && p->width >= WORTH_SPLITTING;
}

static split split_of(const fm_softmax_problem *p, fm_arena *arena) {
  const int64_t blocks = fm_ceil_div(p->width, BLOCK);
  return (split){p, blocks, fm_arena_take(arena, p->rows * blocks, sizeof(summary))};
}

static block block_of(const split *s, int64_t task) {
  return block_at(s->p, task / s->blocks, task % s->blocks * BLOCK);
}

static void summarize_task(const void *job, int64_t task, int64_t worker) {
  (void)worker;
  const split *s = job;
  fm_vec values[BLOCK / FM_LANES];
  s->summaries[task] = summarize(s->p, block_of(s, task), values);
}

static void reread_task(const void *job, int64_t task, int64_t worker) {
  (void)worker;
  const split *s = job;
  fm_vec values[BLOCK / FM_LANES];
  reread_block(s->p, block_of(s, task), values, s->summaries[task - task % s->blocks]);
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
  for (int64_t first = 0; first < p->rows * s.blocks; first += s.blocks)
    for (int64_t i = 1; i < s.blocks; i++)
      s.summaries[first] = join(s.summaries[first], s.summaries[first + i]);
  fm_parallel_for(exec, p->rows * s.blocks, reread_task, &s);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_softmax) = {.name = FM_ISA_KERNEL_NAME("softmax"),
                                             .backend = FM_ISA_BACKEND,
                                             .workspace = workspace,
                                             .run = run};
