/* What batch_invariant promises. */
#include "fixture.h"

enum { LONG_QUERIES = 150, LONG_KEYS = 1200, SHORT = 70 };

/* Runs `check` on causal prefills of two sequences, whose outputs are filled. */
static void check_prefills(void (*check)(const dense_args *args)) {
  const dense_case shapes[] = {
      {ALL_BF16, .page_size = 16, .group = 4},
      {FP8_TO_BF16, .page_size = 7, .group = 1, .sink = true},
      {FP8_TO_F16, .page_size = 16, .group = 2, .window = 500, .fp8_probabilities = true},
      {BF16_OVER_FP8, .page_size = 128, .group = 3, .window = 300},
      {ALL_F16, .dim = 64, .page_size = 1, .group = 2, .window = 100, .soft_cap = 5},
  };
  for (int i = 0; i < COUNT(shapes); i++) {
    dense_case shape = shapes[i];
    shape.kv_heads = 1;
    shape.sequences = 2;
    shape.of[0] = (dense_extent){LONG_QUERIES, LONG_KEYS};
    shape.of[1] = (dense_extent){SHORT, SHORT};
    shape.causal = true;
    dense_args args = dense_inputs(shape);
    args.batch_invariant = 1;
    describe_dense(&args, DENSE);
    FOR_EACH_BACKEND(INFINITY) /* the reference has no batches to depend on */
      if (run_once(&dense_op, &args, (call_options){0}))
        check(&args);
  }
}

/* A run of `changed` must give the bits that its outputs hold now. */
static void expect_same_run(const dense_args *changed, int32_t threads, const char *what) {
  const void *again = with_own_outputs(&dense_op, changed);
  if (run_once(&dense_op, again, (call_options){.threads = threads}))
    expect_same_outputs(&dense_op, again, changed, what);
}

/* Rows of one sequence, which become a sequence of their own that ends with the last of them. */
typedef struct piece {
  int64_t first_row, rows;
} piece;

static void check_pieces(const dense_args *args, const piece *pieces, int64_t count) {
  int64_t rows[LONG_QUERIES + SHORT], sequences[LONG_QUERIES + SHORT], taken = 0;
  dense_args batch = *args;
  batch.q_offsets = TENSOR(FM_I32, count + 1);
  batch.kv_lengths = TENSOR(FM_I32, count);
  for (int64_t b = 0; b < count; b++) {
    const int64_t end = pieces[b].first_row + pieces[b].rows;
    sequences[b] = end > LONG_QUERIES;
    for (int64_t row = pieces[b].first_row; row < end; row++)
      rows[taken++] = row;
    set(&batch.q_offsets, b + 1, (double)taken);
    set(&batch.kv_lengths, b, (double)(end - LONG_QUERIES + (sequences[b] ? 0 : LONG_KEYS)));
  }
  batch.block_table = tensor_take_rows(&args->block_table, sequences, count);
  batch.q = tensor_take_rows(&args->q, rows, taken);
  batch.out = tensor_take_rows(&args->out, rows, taken);
  batch.lse = tensor_take_rows(&args->lse, rows, taken);
  if (count == taken)
    batch.q_offsets = (fm_tensor){0};
  describe_variant("%d rows in %d pieces, from row %d", (int)taken, (int)count, (int)rows[0]);
  expect_same_run(&batch, 0, "in another batch");
}

static void check_other_batches(const dense_args *args) {
  check_pieces(args, &(piece){LONG_QUERIES, SHORT}, 1);
  check_pieces(args, &(piece){LONG_QUERIES - 1, 1}, 1);
  check_pieces(args, (piece[]){{LONG_QUERIES + 3, 2}, {37, 90}, {5, 1}}, 3);
  piece decodes[(LONG_QUERIES + SHORT) / 5];
  for (int64_t i = 0; i < COUNT(decodes); i++)
    decodes[i] = (piece){5 * i, 1};
  check_pieces(args, decodes, COUNT(decodes));
}

TEST(dense_is_invariant_alone_in_batches_and_by_decode, 0) { check_prefills(check_other_batches); }

/* The same keys and scales, as pages of one that lie in order. */
static void check_other_paging(const dense_args *args) {
  int64_t slots[LONG_KEYS + SHORT], pages[LONG_KEYS + SHORT], taken = 0;
  dense_args flat = *args;
  flat.block_table = flat.kv_lengths = (fm_tensor){0};
  flat.kv_offsets = TENSOR(FM_I32, 3);
  for (int64_t b = 0; b < 2; b++) {
    const dense_sequence sequence = dense_sequence_of(args, b);
    for (int64_t s = 0; s < sequence.keys; s++, taken++) {
      slots[taken] = sequence.slots[s];
      pages[taken] = sequence.slots[s] / dense_page_size(args);
    }
    set(&flat.kv_offsets, b + 1, (double)taken);
  }
  fm_tensor *caches[] = {&flat.k, &flat.v};
  for (int i = 0; i < COUNT(caches); i++) {
    caches[i]->shape[0] *= caches[i]->shape[1];
    caches[i]->shape[1] = 1;
    *caches[i] = tensor_take_rows(caches[i], slots, taken);
  }
  flat.kv_scales = tensor_take_rows(&args->kv_scales, pages, taken);
  expect_same_run(&flat, 0, "in pages of one");
}

TEST(dense_is_invariant_to_paging, 0) { check_prefills(check_other_paging); }

static void check_other_threads(const dense_args *args) {
  expect_same_run(args, 1, "on one thread");
  expect_same_run(args, 13, "on 13 threads");
}

TEST(dense_is_invariant_to_the_thread_count, CPU_ONLY) { check_prefills(check_other_threads); }
