/* The matrix product that CPU kernels share, and the packing of its operands.
 *
 * The right operand and the result are panels: rows of FM_PANEL_WIDTH lanes, of which a product
 * may use the first few vectors. The left operand is broadcast word by word, so it can lie in
 * either order and never needs a transpose. */
#ifndef FM_CPU_MATMUL_H
#define FM_CPU_MATMUL_H

#include "core/arena.h"
#include "cpu/totals.h"
#include "cpu/words.h"

#define fm_matmul FM_ISA_SYMBOL(fm_matmul)
#define fm_matmul_block FM_ISA_SYMBOL(fm_matmul_block)
#define fm_pack_rows FM_ISA_SYMBOL(fm_pack_rows)
#define fm_pack_panel FM_ISA_SYMBOL(fm_pack_panel)
#define fm_pack_columns FM_ISA_SYMBOL(fm_pack_columns)

enum {
#ifdef FM_TILES
  FM_TILE_ROWS = FM_LANES,
#else
  FM_TILE_ROWS = 6,
#endif
/* The microkernel's accumulators: 24 of 32 registers, 12 of 16, or 4 tiles. */
#if FM_LANES == 16 || defined(FM_NEON) || defined(FM_TILES)
  FM_PANEL_VECTORS = 4,
#else
  FM_PANEL_VECTORS = 2,
#endif
  FM_PANEL_WIDTH = FM_PANEL_VECTORS * FM_LANES,
  FM_MATMUL_SLICE = 192 * FM_WORD_DEPTH /* the terms that a block packs at a time */
};

/* Rows of bf16, e4m3 or FP4 (as FM_U8, in whole blocks), anywhere in memory. */
typedef struct fm_rows {
  const void *const *at;
  int64_t count;
  int64_t length; /* elements in each */
  fm_dtype dtype;
  const void *const *scales_at; /* FP4's ue8m0 scales; NULL for the other types */
} fm_rows;

FM_INLINE int64_t fm_row_bytes(fm_rows rows) {
  return rows.dtype == FM_U8 ? rows.length / 2 : rows.length * fm_float_size(rows.dtype);
}

/* Share `part` of `parts` nearly equal ones. */
FM_INLINE fm_rows fm_rows_share(fm_rows rows, int64_t part, int64_t parts) {
  const int64_t first = rows.count * part / parts;
  rows.at += first;
  if (rows.scales_at)
    rows.scales_at += first;
  rows.count = rows.count * (part + 1) / parts - first;
  return rows;
}

/* Words from one packed row to the next: an odd number of cache lines, so that a walk down a
 * column uses every set of the cache. */
FM_INLINE int64_t fm_packed_stride(int64_t words) { return (fm_ceil_div(words, 16) | 1) * 16; }

/* Words in a panel that fm_pack_panel fills from rows of `length` elements. */
FM_INLINE int64_t fm_panel_words(int64_t length) {
  return fm_round_up(fm_words_for(length), FM_LANES) * FM_PANEL_WIDTH;
}

/* The vectors that panel number `panel` has, when `columns` are dealt to panels in order. */
FM_INLINE int64_t fm_panel_vectors(int64_t columns, int64_t panel) {
  return fm_min(fm_ceil_div(columns - panel * FM_PANEL_WIDTH, FM_LANES), FM_PANEL_VECTORS);
}

/* A left operand for sums along the rows: word k of row i goes to `to[i * stride + k]`. */
void fm_pack_rows(fm_word *to, int64_t stride, fm_rows rows);

/* A left operand for sums across the rows: word k of column i goes to `to[k * stride + i]`. With
 * an FM_WORD_DEPTH of 1 that is what fm_pack_rows writes. The rows are bf16. */
void fm_pack_columns(fm_word *to, int64_t stride, fm_rows rows);

/* A right operand with a lane for each of up to FM_PANEL_WIDTH rows. The rest of the last vector
 * is zeros. */
void fm_pack_panel(fm_word *panel, fm_rows rows);

/* c[i, j] = c[i, j] * carry[j] + sum_k a[i, k] . b[k, j]
 *
 * Terms are added in an order that k alone sets, so an element's bits depend on its own operands
 * alone. Their sum starts from zero, so that c rounds once however deep the product is. */
typedef struct fm_product {
  float *c;         /* panel of `rows` rows */
  const fm_word *a; /* [i, k] is at i * a_row_stride + k * a_depth_stride */
  const fm_word *b; /* panel of `depth` rows */
  int64_t a_row_stride, a_depth_stride;
  int64_t rows, vectors, depth; /* each at least 1 */
  const float *carry;           /* NULL overwrites c without reading it */
  fm_rows upcoming;             /* optional: prefetched at an even pace during the product */
} fm_product;

void fm_matmul(const fm_product *product);

/* A worker's room for one block of a GEMM: packed slices of its operands, and its result. */
typedef struct fm_matmul_scratch {
  fm_word *left, *right;
  float *acc;
  double *totals; /* NULL unless K is long */
} fm_matmul_scratch;

/* For blocks of up to `elements`, in whole panels. */
static inline fm_matmul_scratch fm_take_matmul_scratch(fm_arena *arena, int64_t left_words,
                                                       int64_t right_words, int64_t elements,
                                                       int64_t depth) {
  fm_matmul_scratch s;
  s.left = fm_arena_take(arena, left_words, sizeof(fm_word));
  s.right = fm_arena_take(arena, right_words, sizeof(fm_word));
  s.acc = fm_arena_take(arena, elements, sizeof(float));
  s.totals = fm_take_totals(arena, elements, fm_ceil_div(depth, FM_MATMUL_SLICE));
  return s;
}

/* A block of a GEMM, whose accumulators stay in L2 while it walks K a slice at a time. Callers
 * embed it as the first member of a struct that says how to pack. */
typedef struct fm_blocked_product {
  int64_t rows, columns, depth;
  fm_matmul_scratch scratch;
  /* Packs the slice from term k on, and sets the product's `a` with its strides. */
  void (*pack_slice)(const struct fm_blocked_product *block, int64_t k, fm_product *product);
  /* Returns one of that slice's panels of the right operand. */
  const fm_word *(*right_panel)(const struct fm_blocked_product *block, int64_t k, int64_t panel);
} fm_blocked_product;

/* Leaves the result in scratch.acc, as one panel of `rows` rows after another. */
void fm_matmul_block(const fm_blocked_product *block);

#ifdef FM_BF16_WORDS
#define FM_WITH_F32_WORDS(stem) FM_ISA_EXPAND(stem, FM_BF16_WORDS)
#else
#define FM_WITH_F32_WORDS(stem) FM_ISA_SYMBOL(stem)
#endif

/* Defines this instruction set's kernel of an operation that multiplies words. Words of two bf16
 * cannot hold f16 or f32, so a problem that `needs_f32_words` takes the kernel of plain floats. */
#define FM_MATMUL_KERNEL(stem, operation, needs_f32_words, own_workspace, own_run)              \
  static size_t workspace_of_either(const void *p, const fm_exec *exec) {                       \
    return FM_WORD_DEPTH > 1 && needs_f32_words(p) ? FM_WITH_F32_WORDS(stem).workspace(p, exec) \
                                                   : own_workspace(p, exec);                    \
  }                                                                                             \
  static fm_status run_either(const void *p, const fm_exec *exec) {                             \
    return FM_WORD_DEPTH > 1 && needs_f32_words(p) ? FM_WITH_F32_WORDS(stem).run(p, exec)       \
                                                   : own_run(p, exec);                          \
  }                                                                                             \
  const fm_kernel FM_ISA_SYMBOL(stem) = {FM_ISA_KERNEL_NAME(operation), FM_ISA_BACKEND, NULL,   \
                                         workspace_of_either, run_either}

#endif
