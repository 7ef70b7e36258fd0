/* Long calls with few heads, where Hopper may gather the union of neighbouring queries' lists. */
#include "fixture.h"

typedef fm_sparse_attention_args type;

/* Lists without duplicates, in no order. They overlap if the pool is not much larger than n. */
static void draw_lists(const type *args, int pool) {
  int *slots = scope_alloc((size_t)pool * sizeof *slots);
  for (int slot = 0; slot < pool; slot++)
    slots[slot] = slot;
  for (int64_t i = 0; i < element_count(&args->indices); i++) {
    const int64_t j = i % args->indices.shape[1], drawn = random_between(j, pool - 1);
    const int slot = slots[drawn];
    slots[drawn] = slots[j];
    slots[j] = slot;
    set(&args->indices, i, slot);
  }
}

static type distinct_args(sparse_caches caches, int queries, int heads, int entries, int keys) {
  const type args = cached_args((cached_shape){caches, queries, heads, {entries}}, keys);
  draw_lists(&args, keys);
  return args;
}

static const sparse_caches matrix = {512, 1, {{ROWS_BF16, 0}}}, pages = {576, 1, {{ROWS_BF16, 16}}};

/* Room to spare makes a small case look long. */
TEST(attention_groups_queries_if_that_pays, QUICK | GPU_ONLY) {
  const int pools[] = {150, 3600};
  for (int i = 0; i < COUNT(pools); i++) {
    type args = cached_args((cached_shape){pages, 139, 2, {140}}, 3600);
    draw_lists(&args, pools[i]);
    add_masks_and_sink(&args);
    lengthen_list(list_in(&args, 0), 3400, true);
    check_attention(&args, DENSE);
  }
}

TEST(attention_groups_queries_of_any_few_heads, GPU_ONLY) {
  const int head_counts[] = {1, 3, 8, 9, 12, 16, 17, 21, 22, 32};
  for (int i = 0; i < COUNT(head_counts); i++) {
    const scope begun = scope_begin();
    type args = distinct_args(i % 2 ? pages : matrix, 831 + i, head_counts[i], 520, 560);
    if (i % 3)
      add_invalid_indices(&args);
    if (i % 4 < 2)
      add_sink(&args);
    check_attention(&args, DENSE);
    scope_end(begun);
  }
}

/* From many CTAs for a group to many groups for a CTA. */
TEST(attention_groups_ragged_lists, GPU_ONLY) {
  const int shapes[][3] = {{130, 4, 3700}, {700, 16, 700}, {2501, 22, 130}};
  for (int i = 0; i < COUNT(shapes); i++) {
    const scope begun = scope_begin();
    const int entries = shapes[i][2];
    type args = distinct_args(i % 2 ? matrix : pages, shapes[i][0], shapes[i][1], entries, entries);
    add_masks_and_sink(&args);
    for (length_pattern pattern = RAGGED; pattern <= MOSTLY_FEW; pattern++) {
      set_lengths(&args, pattern);
      check_attention(&args, DENSE);
    }
    scope_end(begun);
  }
}

TEST(attention_leaves_lists_that_share_little_apart, GPU_ONLY) {
  const int shapes[][3] = {{130, 7, 3700}, {831, 16, 520}, {1101, 17, 400}};
  for (int i = 0; i < COUNT(shapes); i++) {
    const scope begun = scope_begin();
    type args = distinct_args(matrix, shapes[i][0], shapes[i][1], shapes[i][2], 30000);
    add_masks_and_sink(&args);
    check_attention(&args, DENSE);
    scope_end(begun);
  }
}

TEST(attention_counts_one_duplicate_among_shared_lists, GPU_ONLY) {
  type args = distinct_args(pages, 830, 2, 520, 528);
  args.lengths = TENSOR(FM_I32, 830);
  fill(&args.lengths, 520);
  set(&args.lengths, 829, 3);
  set(&args.indices, 829 * 520 + 2, get(&args.indices, 829 * 520));
  check_attention(&args, DENSE);
}

TEST(attention_of_shared_lists_in_other_layouts, GPU_ONLY) {
  const type args = distinct_args(matrix, 831, 5, 520, 560);
  check_attention(&args, PADDED);
}
