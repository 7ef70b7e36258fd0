/* A task is a run of consecutive blocks, taken in batches that fit the cache: first all the amaxes,
 * then all the codes, so that no block waits for its own division. A few large blocks are instead
 * cut into bands of rows, and all threads make each of the two passes. Bound by the vector units
 * that encode, until enough threads share the memory bus. */
#include "cpu/convert.h"
#include "cpu/parallel.h"
#include "quant/blocks.h"

enum { TASK_ELEMENTS = 1 << 15, BATCH_ELEMENTS = 1 << 11, BATCH = 32, PIECES_PER_THREAD = 4 };

typedef struct batch {
  int64_t count;
  fm_quantize_block blocks[BATCH];
  uint32_t amaxes[BATCH];
  float factors[BATCH];
} batch;

FM_FORCE_INLINE fm_ivec counted_magnitude(fm_vec x, bool finite_only) {
  return finite_only ? fm_vec_magnitude(x) & fm_vec_is_finite(x) : fm_vec_magnitude(x);
}

FM_FORCE_INLINE uint32_t amax_bits_of(fm_dtype dtype, fm_quantize_block block, int64_t stride,
                                      bool finite_only) {
  const int64_t tail = block.width & -FM_LANES;
  fm_ivec amax_bits = {0};
  for (int64_t row = 0; row < block.rows; row++) {
    const char *x = block.x + row * stride * fm_float_size(dtype);
    for (int64_t k = 0; k < tail; k += FM_LANES)
      amax_bits = fm_ivec_max(
          amax_bits, counted_magnitude(fm_vec_load_as(dtype, x, k, FM_LANES), finite_only));
    if (tail < block.width)
      amax_bits = fm_ivec_max(
          amax_bits,
          counted_magnitude(fm_vec_load_as(dtype, x, tail, block.width - tail), finite_only));
  }
  return (uint32_t)fm_ivec_reduce_max(amax_bits);
}

FM_FORCE_INLINE void measure_as(fm_dtype dtype, const fm_quantize_problem *p, batch *b) {
  for (int64_t i = 0; i < b->count; i++) {
    b->amaxes[i] = amax_bits_of(dtype, b->blocks[i], p->x.stride[2], false);
    if (b->amaxes[i] >= FM_INFINITY_BITS && fm_format_bits(p->format) == 8)
      b->amaxes[i] = amax_bits_of(dtype, b->blocks[i], p->x.stride[2], true);
  }
}

static void measure(const fm_quantize_problem *p, batch *b) {
  if (p->x.dtype == FM_BF16)
    measure_as(FM_BF16, p, b);
  else if (p->x.dtype == FM_F16)
    measure_as(FM_F16, p, b);
  else
    measure_as(FM_F32, p, b);
}

FM_FORCE_INLINE void encode_row(fm_dtype dtype, fm_format format, const char *x, uint8_t *out,
                                int64_t width, float factor) {
  if (isnan(factor)) {
    memset(out, fm_zeros_byte(format), (size_t)fm_format_bytes(format, width));
    return;
  }
  int64_t k = 0;
  for (; k + FM_LANES <= width; k += FM_LANES) {
    /* The next batch, usually, which would otherwise be fetched while the vector units idle. */
    __builtin_prefetch(x + (k + BATCH_ELEMENTS) * fm_float_size(dtype));
    fm_vec_store_codes(format, out, k, FM_LANES, fm_vec_load_as(dtype, x, k, FM_LANES) * factor);
  }
  if (k < width)
    fm_vec_store_codes(format, out, k, width - k, fm_vec_load_as(dtype, x, k, width - k) * factor);
}

FM_FORCE_INLINE void encode_as(fm_dtype dtype, fm_format format, const fm_quantize_problem *p,
                               const batch *b) {
  for (int64_t i = 0; i < b->count; i++) {
    const fm_quantize_block block = b->blocks[i];
    for (int64_t row = 0; row < block.rows && block.width; row++)
      encode_row(dtype, format, block.x + row * p->x.stride[2] * fm_float_size(dtype),
                 block.out + row * p->out.stride[2], block.width, b->factors[i]);
  }
}

FM_FORCE_INLINE void encode_from(fm_dtype dtype, const fm_quantize_problem *p, const batch *b) {
  if (p->format == FM_FORMAT_E4M3)
    encode_as(dtype, FM_FORMAT_E4M3, p, b);
  else if (p->format == FM_FORMAT_E5M2)
    encode_as(dtype, FM_FORMAT_E5M2, p, b);
  else if (p->format == FM_FORMAT_FP4)
    encode_as(dtype, FM_FORMAT_FP4, p, b);
  else
    encode_as(dtype, FM_FORMAT_INT4, p, b);
}

static void encode(const fm_quantize_problem *p, batch *b, bool stores_scales) {
  for (int64_t i = 0; i < b->count; i++) {
    const float scale = fm_quantize_block_scale(p, b->amaxes[i]);
    if (stores_scales)
      fm_quantize_store_scale(p, b->blocks[i].scale, scale);
    b->factors[i] = 1.0f / scale;
  }
  if (p->x.dtype == FM_BF16)
    encode_from(FM_BF16, p, b);
  else if (p->x.dtype == FM_F16)
    encode_from(FM_F16, p, b);
  else
    encode_from(FM_F32, p, b);
}

typedef struct cursor {
  int64_t matrix, down, across;
} cursor;

static cursor cursor_at(const fm_quantize_problem *p, int64_t block) {
  const int64_t strip = block / p->blocks_across;
  return (cursor){strip / p->blocks_down, strip % p->blocks_down, block % p->blocks_across};
}

FM_FORCE_INLINE fm_quantize_block next_block(const fm_quantize_problem *p, cursor *at) {
  const fm_quantize_block block =
      fm_quantize_block_at(p, at->matrix, at->down, (int32_t)at->across);
  if (++at->across == p->blocks_across) {
    at->across = 0;
    at->matrix += ++at->down == p->blocks_down;
    at->down = at->down == p->blocks_down ? 0 : at->down;
  }
  return block;
}

static int64_t blocks_of(const fm_quantize_problem *p, int64_t elements) {
  return fm_ceil_div(elements, p->block_rows * p->block_k);
}

static void quantize_blocks(const void *problem, int64_t task, int64_t worker) {
  (void)worker;
  const fm_quantize_problem *p = problem;
  const int64_t each = blocks_of(p, TASK_ELEMENTS);
  const int64_t together = fm_min(blocks_of(p, BATCH_ELEMENTS), BATCH);
  cursor at = cursor_at(p, task * each);
  batch b;
  for (int64_t left = fm_min(each, fm_quantize_blocks(p) - task * each); left; left -= b.count) {
    b.count = fm_min(together, left);
    for (int64_t i = 0; i < b.count; i++)
      b.blocks[i] = next_block(p, &at);
    measure(p, &b);
    encode(p, &b, true);
  }
}

typedef struct banded_job {
  const fm_quantize_problem *p;
  int64_t pieces;
  uint32_t *amaxes; /* [blocks, pieces] */
  bool amax_only;
} banded_job;

static void quantize_band(const void *any, int64_t task, int64_t worker) {
  (void)worker;
  const banded_job *job = any;
  const fm_quantize_problem *p = job->p;
  const int64_t piece = task % job->pieces;
  cursor at = cursor_at(p, task / job->pieces);
  fm_quantize_block band = next_block(p, &at);
  const int64_t first = band.rows * piece / job->pieces;
  band.rows = (int32_t)(band.rows * (piece + 1) / job->pieces - first);
  band.x += first * p->x.stride[2] * p->x.element_size;
  band.out += first * p->out.stride[2];
  batch b;
  b.count = 1;
  b.blocks[0] = band;
  if (job->amax_only) {
    measure(p, &b);
    job->amaxes[task] = b.amaxes[0];
    return;
  }
  b.amaxes[0] = 0;
  for (int64_t i = 0; i < job->pieces; i++)
    b.amaxes[0] = (uint32_t)fm_max(b.amaxes[0], job->amaxes[task - piece + i]);
  encode(p, &b, piece == 0);
}

static banded_job plan(const fm_quantize_problem *p, const fm_exec *exec, fm_arena *arena) {
  banded_job job = {p,
                    fm_quantize_pieces(p, PIECES_PER_THREAD * exec->context.threads, p->block_rows),
                    NULL, true};
  if (job.pieces > 1)
    job.amaxes = fm_arena_take(arena, fm_quantize_blocks(p) * job.pieces, sizeof *job.amaxes);
  return job;
}

static size_t workspace(const void *problem, const fm_exec *exec) {
  fm_arena arena = {0};
  plan(problem, exec, &arena);
  return fm_arena_bytes(&arena);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_quantize_problem *p = problem;
  const int64_t blocks = fm_quantize_blocks(p);
  fm_arena arena = fm_arena_of(exec);
  banded_job job = plan(p, exec, &arena);
  if (job.pieces == 1) {
    fm_parallel_for(exec, fm_ceil_div(blocks, blocks_of(p, TASK_ELEMENTS)), quantize_blocks, p);
    return FM_OK;
  }
  fm_parallel_for(exec, blocks * job.pieces, quantize_band, &job);
  job.amax_only = false;
  fm_parallel_for(exec, blocks * job.pieces, quantize_band, &job);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_quantize) = {.name = FM_ISA_KERNEL_NAME("quantize"),
                                              .backend = FM_ISA_BACKEND,
                                              .workspace = workspace,
                                              .run = run};
