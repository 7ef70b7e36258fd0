/* Batches whose lists a kernel cuts into pieces, spreads over the device and merges again. */
#include "fixture.h"

#include "core/examples.h"
#include "harness/gpu.h"

typedef fm_sparse_attention_args type;

/* With slots enough that a kernel expects long lists. */
static type long_args(cached_shape shape) {
  type args = cached_args(shape, 1000);
  add_masks_and_sink(&args);
  return args;
}

static void check_lengths(cached_shape shape, length_pattern pattern) {
  const scope begun = scope_begin();
  type args = long_args(shape);
  set_lengths(&args, pattern);
  check_attention(&args, DENSE);
  scope_end(begun);
}

/* More steps than a GPU has blocks, so that a block ends one query and begins another. */
TEST(attention_splits_a_small_batch, QUICK) {
  check_lengths((cached_shape){cache_pairs[0], 70, 2, {130, 70}}, RAGGED);
  check_lengths((cached_shape){lone_caches[0], 5, 2, {400}}, ONE_LONG);
}

TEST(attention_of_more_queries_than_blocks, QUICK | GPU_ONLY) {
  check_lengths((cached_shape){lone_caches[0], 161, 33, {70}}, MOSTLY_FEW);
  check_lengths((cached_shape){lone_caches[4], 161, 17, {70}}, MOSTLY_FEW);
}

TEST(attention_splits_the_lists_of_few_queries, 0) {
  const int head_counts[] = {8, 16, 17, 64, 9, 65};
  for (int i = 0; i < COUNT(head_counts); i++) {
    const int queries = 1 + i % 3, heads = head_counts[i];
    check_lengths((cached_shape){lone_caches[i % LONE_CACHES], queries, heads, {1000}}, RAGGED);
    check_lengths((cached_shape){cache_pairs[i], queries, heads, {128, 512}}, RAGGED);
  }
  check_lengths((cached_shape){lone_caches[0], 1, 3, {133 * 64 + 1}}, ALL_WHOLE);
  check_lengths((cached_shape){cache_pairs[0], 2, 3, {128, 20000}}, RAGGED);
}

TEST(attention_splits_among_empty_lists, 0) {
  const int batches[] = {2, 70, 140, 400, 1100};
  for (int i = 0; i < COUNT(batches); i++) {
    check_lengths((cached_shape){cache_pairs[i], batches[i], 1, {700, 130}}, ONE_LONG);
    check_lengths((cached_shape){lone_caches[i], batches[i], 1, {600}}, MOSTLY_FEW);
  }
  check_lengths((cached_shape){cache_pairs[0], 3, 1, {600, 70}}, ALL_EMPTY);
  check_lengths((cached_shape){cache_pairs[1], 140, 1, {600, 70}}, ALL_EMPTY);
}

TEST(attention_splits_ragged_batches, GPU_ONLY) {
  const int shapes[][2] = {{1, 128}, {2, 192},  {3, 96},   {3, 64},   {70, 8},
                           {70, 32}, {70, 16},  {70, 65},  {140, 16}, {140, 33},
                           {400, 9}, {400, 17}, {1100, 4}, {1100, 8}};
  for (int i = 0; i < COUNT(shapes); i++) {
    const int queries = shapes[i][0], heads = shapes[i][1], entries = queries > 70 ? 650 : 2048;
    const cached_shape lone = {lone_caches[i / 2 % LONE_CACHES], queries, heads, {entries}};
    const cached_shape pair = {cache_pairs[i / 2], queries, heads, {128, entries}};
    check_lengths(i % 2 ? pair : lone, RAGGED);
  }
  check_lengths((cached_shape){cache_pairs[0], 20, 128, {128, 9000}}, ONE_LONG);
  check_lengths((cached_shape){cache_pairs[1], 140, 64, {650, 128}}, MOSTLY_FEW);
}

/* Around the number of blocks, and around the batch at which splitting stops. */
TEST(attention_splits_batches_of_equal_lists, GPU_ONLY) {
  const int batches[] = {33, 66, 131, 132, 133, 264, 265, 1056, 1057};
  for (int i = 0; i < COUNT(batches); i++)
    check_lengths((cached_shape){lone_caches[i % LONE_CACHES], batches[i], 1, {640}}, ALL_WHOLE);
}

/* Bit s of `kept` keeps the entries of step s; the last two steps are the extra list's. */
static void mask_steps(const type *args, int64_t query, unsigned kept) {
  for (int which = 0; which < 2; which++) {
    const fm_tensor *indices = list_in(args, which).indices;
    for (int64_t j = 0; j < indices->shape[1]; j++)
      if (!(kept >> (which * 10 + j / 64) & 1))
        set(indices, query * indices->shape[1] + j, -1);
  }
}

/* The first piece is masked, then all, then all but the last, the first, or every other one. */
TEST(attention_merges_wholly_masked_pieces, 0) {
  const unsigned kept[] = {0xffe, 0, 0x800, 0x001, 0xaaa, 0xf00, 0x0ff, 0x020};
  const int head_counts[] = {3, 16, 20, 40};
  for (int i = 0; i < COUNT(head_counts); i++) {
    const cached_shape shape = {cache_pairs[i], 2, head_counts[i], {640, 128}};
    for (int first = 0; first < COUNT(kept); first += 2) {
      const scope begun = scope_begin();
      type args = cached_args(shape, 100);
      mask_steps(&args, 0, kept[first]);
      mask_steps(&args, 1, kept[first + 1]);
      if (first == 0 || (first / 2 + i) % 2)
        add_sink(&args);
      check_attention(&args, DENSE);
      scope_end(begun);
    }
  }
}

/* Entry j names slot j / 16, whose last element is its number. Heads weigh that by 1, -1, 0 and
 * 1/8 in turn and see nothing else, so that rows of one tile disagree on when to rescale. */
static type sloped_args(sparse_caches caches, int queries, int heads) {
  enum { ENTRIES = 448, SLOTS = ENTRIES / 16 };
  const double slopes[] = {1, -1, 0, 0.125};
  const type args = cached_args((cached_shape){caches, queries, heads, {ENTRIES}}, SLOTS);
  fill(&args.q, 0);
  for (int64_t head = 0; head < (int64_t)queries * heads; head++)
    set(&args.q, (head + 1) * caches.dim - 1, slopes[(head + head / heads) % COUNT(slopes)]);
  for (int64_t slot = 0; slot < SLOTS; slot++) {
    const fm_tensor tail = row_at(&args.kv, args.format, slot).tail;
    set(&tail, tail.shape[0] - 1, (double)slot / 16);
  }
  for (int64_t i = 0; i < element_count(&args.indices); i++)
    set(&args.indices, i, floor((double)(i % ENTRIES) / 16));
  return args;
}

/* The rise over 64 entries: from less than a lazy kernel waits for, by way of a factor of 8, to
 * more than fp32 spans. */
TEST(attention_over_caches_with_steep_logits, 0) {
  const double rises[] = {log(8), 5, 6, 30, 100, 400};
  const int head_counts[] = {4, 12, 20, 36};
  for (int i = 0; i < COUNT(head_counts); i++) {
    type args = sloped_args(lone_caches[i], 1, head_counts[i]);
    for (int r = 0; r < COUNT(rises); r++) {
      args.scale = rises[r] * 4;
      check_attention(&args, DENSE);
    }
  }
}

TEST(attention_splits_batches_with_steep_logits, GPU_ONLY) {
  for (int i = 0; i < 4; i++) {
    type args = sloped_args(lone_caches[i], 45, i < 3 ? 2 + 8 * i : 33);
    add_sink(&args);
    for (int rise = 3; rise <= 300; rise *= 10) {
      args.scale = rise * 4;
      check_attention(&args, DENSE);
    }
  }
}

/* A few rows take nearly all the weight, so the rounding of their probabilities does not average
 * out. */
TEST(attention_with_a_peaked_softmax, 0) {
  for (int i = 0; i < 2; i++) {
    type args = cached_args((cached_shape){lone_caches[i], 2, 16 << 2 * i, {256}}, 300);
    args.scale *= 6;
    check_attention(&args, DENSE);
  }
}

static void check_replays(type args) {
  const call *prepared = prepare_example(&sparse_e4m3_op, &args, (call_options){0});
  gpu_capture_begin(prepared->context.stream);
  EXPECT_OK(call_launch(prepared));
  void *graph = gpu_capture_end(prepared->context.stream);
  for (int replay = 0; replay < LENGTH_PATTERNS + 2; replay++) {
    describe_variant("replay %d", replay);
    set_lengths(&args, replay % LENGTH_PATTERNS);
    call_store(prepared, &args);
    gpu_replay(graph, prepared->context.stream);
    expect_plain_result(prepared, &args, "replayed from a graph");
  }
}

TEST(attention_replays_from_a_graph_as_lengths_change, GPU_ONLY) {
  const int shapes[][2] = {{1, 128}, {3, 16}, {70, 17}, {140, 4}};
  for (int i = 0; i < COUNT(shapes); i++) {
    const type args =
        long_args((cached_shape){cache_pairs[i], shapes[i][0], shapes[i][1], {900, 128}});
    describe_attention(&args, DENSE);
    FOR_EACH_BACKEND(0)
      check_replays(args);
  }
}

TEST(attention_in_e4m3_replays_from_a_graph, GPU_ONLY) {
  const int shapes[][2] = {{1, 128}, {3, 16}, {70, 17}, {140, 4}};
  for (int i = 0; i < COUNT(shapes); i++) {
    const cached_shape shape = {e4m3_caches[i], shapes[i][0], shapes[i][1], {900, 128}};
    type args = long_args(shape);
    args.fp8_probabilities = i / 2;
    describe_attention(&args, DENSE);
    FOR_EACH_BACKEND(0)
      check_replays(args);
  }
}
