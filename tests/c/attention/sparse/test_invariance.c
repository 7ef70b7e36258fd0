/* What batch_invariant promises. */
#include "fixture.h"

typedef fm_sparse_attention_args type;

enum { QUERIES = 9 };

/* Runs `check` on batches of every format and size of head tile, whose outputs are filled. */
static void check_batches(void (*check)(const type *args)) {
  const cached_shape shapes[] = {
      {cache_pairs[0], QUERIES, 8, {128, 520}}, {cache_pairs[1], QUERIES, 16, {330, 70}},
      {lone_caches[0], QUERIES, 17, {300}},     {cache_pairs[2], QUERIES, 65, {70, 130}},
      {e4m3_caches[0], QUERIES, 17, {300}},     {e4m3_caches[3], QUERIES, 65, {70, 130}}};
  for (int i = 0; i < COUNT(shapes); i++) {
    type args = masked_cached_args(shapes[i]);
    args.batch_invariant = 1;
    args.fp8_probabilities = i == COUNT(shapes) - 1;
    describe_attention(&args, DENSE);
    FOR_EACH_BACKEND(INFINITY) /* the reference has no batches to depend on */
      if (run_once(&sparse_e4m3_op, &args, (call_options){0}))
        check(&args);
  }
}

/* A run of `changed` must give the bits that its outputs hold now. */
static void expect_unchanged(const type *changed, call_options options, const char *what) {
  const scope begun = scope_begin();
  const void *again = with_own_outputs(&sparse_attention_op, changed);
  if (run_once(&sparse_e4m3_op, again, options))
    expect_same_outputs(&sparse_attention_op, again, changed, what);
  scope_end(begun);
}

static void check_batch_of(const type *args, const int64_t *queries, int64_t count) {
  const scope begun = scope_begin();
  type batch = *args;
  FOR_EACH_FIELD(f, &sparse_attention_op)
    if (!(f->flags & KV_CACHE) && tensor_in(args, f) != &args->sink)
      *tensor_in(&batch, f) = tensor_take_rows(tensor_in(args, f), queries, count);
  describe_variant("%" PRId64 " queries, the first being %" PRId64, count, queries[0]);
  expect_unchanged(&batch, (call_options){0}, "in another batch");
  scope_end(begun);
}

static void check_other_batches(const type *args) {
  for (int64_t t = 0; t < QUERIES; t++)
    check_batch_of(args, &t, 1);
  check_batch_of(args, (int64_t[]){3, 0}, 2); /* beside an empty list */
  check_batch_of(args, (int64_t[]){0, 4, 8}, 3);
}

TEST(attention_is_invariant_alone_and_in_small_batches, 0) { check_batches(check_other_batches); }

static void check_large_batches(const type *args) {
  const int64_t counts[] = {70, 140, 400, 1100};
  int64_t queries[1100];
  for (int i = 0; i < COUNT(counts) && counts[i] * args->q.shape[1] < 10000; i++) {
    for (int64_t t = 0; t < counts[i]; t++)
      queries[t] = random_between(0, QUERIES - 1);
    check_batch_of(args, queries, counts[i]);
  }
}

TEST(attention_is_invariant_in_large_batches, GPU_ONLY) { check_batches(check_large_batches); }

/* Long lists in batches that a GPU divides by heads and columns in each of its ways, and in some
 * that it does not divide, or only their last queries. */
TEST(attention_is_invariant_however_a_gpu_divides_it, GPU_ONLY) {
  const int head_counts[] = {7, 16, 30, 64, 130}, counts[] = {1, 4, 8, 15, 30, 45, 66, 132, 137};
  int64_t queries[137];
  for (int i = 0; i < COUNT(head_counts); i++) {
    const scope begun = scope_begin();
    type args =
        masked_cached_args((cached_shape){cache_pairs[i], QUERIES, head_counts[i], {1900, 130}});
    args.batch_invariant = 1;
    args.scale *= 1 + i % 2 * 3;
    args.max_logits = TENSOR(FM_F32, QUERIES, head_counts[i]);
    describe_attention(&args, DENSE);
    FOR_EACH_BACKEND(INFINITY) {
      if (!run_once(&sparse_attention_op, &args, (call_options){0}))
        continue;
      for (int c = 0; c < COUNT(counts); c++) {
        for (int64_t t = 0; t < counts[c]; t++)
          queries[t] = t % QUERIES;
        check_batch_of(&args, queries, counts[c]);
      }
    }
    scope_end(begun);
  }
}

static void check_thread_counts(const type *args) {
  const int32_t counts[] = {1, 3, 40};
  for (int i = 0; i < COUNT(counts); i++) {
    describe_variant("%d threads", counts[i]);
    expect_unchanged(args, (call_options){.threads = counts[i]}, "on other threads");
  }
}

TEST(attention_is_invariant_to_the_thread_count, CPU_ONLY) { check_batches(check_thread_counts); }

static void check_padding(const type *args) {
  const int64_t spares[] = {0, 1, 700};
  for (int i = 0; i < COUNT(spares); i++) {
    type padded = *args;
    for (int which = 0; which < list_count(args); which++)
      lengthen_list(list_in(&padded, which), spares[i], false);
    describe_variant("%" PRId64 " more entries", spares[i]);
    expect_unchanged(&padded, (call_options){0}, "with -1 for lengths");
  }
}

TEST(attention_is_invariant_to_padding, 0) { check_batches(check_padding); }

static void check_formats(const type *args) {
  type plain = *args;
  for (int which = 0; which < list_count(args); which++) {
    const sparse_list list = list_in(&plain, which);
    *list.kv = decoded_rows(list.kv, *list.format);
    *list.format = FM_KV_AUTO;
    describe_variant("list %d from a bf16 matrix", which);
    expect_unchanged(&plain, (call_options){0}, "in another format");
  }
  describe_variant("other strides");
  expect_unchanged(args, (call_options){.layout = PADDED}, "padded");
  expect_unchanged(args, (call_options){.layout = UNALIGNED}, "unaligned");
}

TEST(attention_is_invariant_to_formats_and_pages, 0) { check_batches(check_formats); }
