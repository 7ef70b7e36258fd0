/* Sparse attention over each cache format, alone and in pairs. */
#include "fixture.h"

#include "core/examples.h"
#include "harness/gpu.h"

typedef fm_sparse_attention_args type;

/* Each size of head tile with each format, in whole and in split lists. */
TEST(attention_over_small_caches, QUICK) {
  for (int heads = 8; heads <= 64; heads *= 2) {
    check_masked_caches((cached_shape){cache_pairs[1], 2, heads, {200, 30}}, DENSE);
    check_masked_caches((cached_shape){cache_pairs[2], 2, heads, {30, 200}}, DENSE);
  }
  check_masked_caches((cached_shape){cache_pairs[6], 1, 8, {200, 30}}, DENSE);
  check_masked_caches((cached_shape){cache_pairs[7], 1, 32, {200, 30}}, DENSE);
  check_masked_caches((cached_shape){lone_caches[0], 1, 128, {130}}, DENSE);
  check_masked_caches((cached_shape){cache_pairs[0], 1, 65, {70, 70}}, DENSE);
  check_masked_caches((cached_shape){cache_pairs[3], 1, 9, {70, 70}}, UNALIGNED);
  check_masked_caches((cached_shape){cache_pairs[4], 1, 9, {70, 70}}, UNALIGNED);
}

TEST(attention_over_caches_at_every_head_count, 0) {
  const int head_counts[] = {1, 8, 9, 16, 17, 32, 33, 64, 96, 128, 192};
  for (int i = 0; i < COUNT(head_counts); i++) {
    const int heads = head_counts[i];
    check_masked_caches((cached_shape){lone_caches[i % 2 ? 0 : 3], 2, heads, {140}}, DENSE);
    check_masked_caches((cached_shape){lone_caches[1], 2, heads, {140}}, DENSE);
    check_masked_caches((cached_shape){cache_pairs[i % CACHE_PAIRS], 3, heads, {70, 40}}, DENSE);
  }
}

/* Padded, pages and rows are on 16-byte boundaries; unaligned, FP8 ones are on 4-byte ones. */
TEST(attention_at_every_page_size, 0) {
  const int page_sizes[] = {0, 1, 2, 3, 4, 16, 37, 64, 256};
  for (int i = 0; i < COUNT(page_sizes); i++)
    for (int format = 0; format < LONE_CACHES; format++) {
      const scope begun = scope_begin();
      sparse_caches caches = lone_caches[format];
      caches.of[0].page_size = page_sizes[i];
      const int keys = page_sizes[i] * 2 + 20;
      type args = cached_args((cached_shape){caches, 2, 3, {90}}, keys);
      add_masks_and_sink(&args);
      check_attention(&args, PADDED);
      check_attention(&args, (i + format) % 2 ? DENSE : UNALIGNED);
      scope_end(begun);
    }
}

/* The first five queries have both lists, either, neither, and one entry of each. */
TEST(attention_over_two_caches_in_every_layout, 0) {
  for (int pair = 0; pair < CACHE_PAIRS; pair++) {
    const type args = masked_cached_args((cached_shape){cache_pairs[pair], 7, 3, {100, 67}});
    for (layout arrangement = DENSE; arrangement <= REVERSED; arrangement++)
      check_attention(&args, arrangement);
  }
}

TEST(attention_over_two_caches_without_optional_tensors, 0) {
  for (int given = 0; given < 4; given++) {
    type args = masked_cached_args((cached_shape){cache_pairs[given], 6, 9, {65, 63}});
    args.lengths = given & 1 ? args.lengths : (fm_tensor){0};
    args.extra_lengths = given & 2 ? args.extra_lengths : (fm_tensor){0};
    *(given % 3 ? &args.sink : &args.lse) = (fm_tensor){0};
    check_attention(&args, DENSE);
  }
}

TEST(attention_over_two_caches_of_any_width, 0) {
  const int widths[][2] = {{1, 1}, {45, 21}, {192, 128}, {1024, 1024}};
  for (int i = 0; i < COUNT(widths); i++) {
    const sparse_caches caches = {widths[i][0], 2, {{ROWS_BF16, 4}, {ROWS_BF16, 3}}};
    type args = masked_cached_args((cached_shape){caches, 6, 5, {200, 70}});
    args.out = TENSOR(FM_BF16, 6, 5, widths[i][1]);
    check_attention(&args, PADDED);
  }
}

TEST(attention_over_fp8_caches_at_any_value_width, 0) {
  const int widths[] = {1, 100, 448, 449, 576};
  for (int i = 0; i < COUNT(widths); i++)
    for (int pair = 0; pair <= 3; pair += 3) {
      type args = cached_args((cached_shape){cache_pairs[pair], 3, 5, {130, 20}}, 40);
      add_masks_and_sink(&args);
      args.out = TENSOR(FM_BF16, 3, 5, min(widths[i], args.q.shape[2]));
      check_attention(&args, DENSE);
    }
}

/* A bit of `empty` for each list. */
TEST(attention_with_either_list_or_cache_empty, 0) {
  for (int pair = 0; pair < 2; pair++)
    for (int empty = 1; empty <= 3; empty++) {
      check_masked_caches(
          (cached_shape){cache_pairs[pair], 3, 5, {empty & 1 ? 0 : 130, empty & 2 ? 0 : 130}},
          DENSE);
      type args = masked_cached_args((cached_shape){cache_pairs[pair], 3, 5, {130, 130}});
      for (int which = 0; which < 2; which++)
        if (empty >> which & 1)
          list_in(&args, which).kv->shape[0] = 0;
      check_attention(&args, DENSE);
    }
  check_masked_caches((cached_shape){cache_pairs[0], 0, 5, {70, 70}}, DENSE);
  check_masked_caches((cached_shape){cache_pairs[0], 3, 0, {70, 70}}, DENSE);
}

/* Every finite code, under scales from the least that keeps products normal to the greatest that
 * keeps them finite. */
static void fill_with_every_code(const fm_tensor *cache, row_format format) {
  for (int64_t slot = 0; slot < slots_in(cache); slot++) {
    const stored_row row = row_at(cache, FM_KV_AUTO, slot);
    for (int64_t d = 0; d < row.codes.shape[0]; d++) {
      const int64_t code = (d + slot * 65) % 254;
      ((uint8_t *)row.codes.data)[d] = (uint8_t)(code + (code >= 0x7f));
    }
    for (int64_t block = 0; block < row.scales.shape[0]; block++) {
      const int exponent = (int)((slot * row.scales.shape[0] + block) % 235) - 116;
      const double fraction = format == ROWS_V32_ANY ? 1 + uniform_from(random_bits()) : 1;
      set(&row.scales, block, format == ROWS_V4 ? exponent + 127 : ldexp(fraction, exponent));
    }
    if (format != ROWS_V4 && slot % 5 == 0)
      set(&row.scales, slot % 4, slot % 2 ? 0 : -0.3);
  }
}

/* With q = 0 and one entry, the output is that row. */
TEST(attention_rounds_each_code_times_its_scale_to_bf16, 0) {
  enum { ROWS = 128 };
  for (row_format format = ROWS_V32; format <= ROWS_V4; format++) {
    const sparse_caches caches = {format == ROWS_V4 ? 512 : 576, 1, {{format, 16}}};
    const type args = cached_args((cached_shape){caches, ROWS, 1, {1}}, ROWS);
    fill(&args.q, 0);
    fill_with_every_code(&args.kv, format);
    const fm_tensor rows = decoded_rows(&args.kv, args.format);
    const truth expected = truth_for(&args.out);
    for (int64_t t = 0; t < ROWS; t++) {
      set(&args.indices, t, (double)t);
      for (int64_t d = 0; d < 512; d++)
        expected.values[t * 512 + d] = get(&rows, t * caches.dim + d);
    }
    describe_attention(&args, DENSE);
    FOR_EACH_BACKEND(0)
      if (run(&sparse_attention_op, &args, DENSE))
        expect_close_elements("out", &args.out, expected.values, 0);
  }
}

/* Slots 1 to 5 get one NaN each: in a code of either sign, in the first and last scales, and in the
 * last element. */
static void plant_nans(const fm_tensor *cache) {
  for (int64_t slot = 1; slot <= 5; slot++) {
    const stored_row row = row_at(cache, FM_KV_AUTO, slot);
    if (cache->dtype == FM_BF16 || slot == 5)
      set(&row.tail, slot == 5 ? row.tail.shape[0] - 1 : slot * 100, NAN);
    else if (slot <= 2)
      ((uint8_t *)row.codes.data)[slot == 1 ? 6 : 445] = slot == 1 ? 0x7f : 0xff;
    else
      set(&row.scales, slot == 3 ? 0 : row.scales.shape[0] - 1,
          row.scales.dtype == FM_U8 ? 255 : NAN);
  }
}

/* Odd queries name one such row, and the last names nothing else. Even queries stay finite. */
TEST(attention_to_a_nan_code_or_scale_is_nan, 0) {
  for (int pair = 0; pair < 4; pair++)
    for (int which = 0; which < 2; which++) {
      type args = cached_args((cached_shape){cache_pairs[pair], 12, 1 + 8 * pair, {70, 70}}, 60);
      const sparse_list list = list_in(&args, which);
      plant_nans(list.kv);
      fill_integers(list.indices, 6, 39);
      set_row(&args.indices, 11, -1);
      set_row(&args.extra_indices, 11, -1);
      for (int64_t t = 1; t < 12; t += 2)
        set(list.indices, t * 70 + t * 23 % 70, (double)(1 + t % 5));
      if (which)
        add_sink(&args);
      check_attention(&args, DENSE);
    }
}

/* Thirteen tokens in pages of four. Page 0 is unused, and the list points there past its length. */
TEST(attention_ignores_nan_in_unused_slots_and_scales, 0) {
  const int pages[] = {5, 2, 7, 3};
  for (int format = 0; format < LONE_CACHES; format++) {
    sparse_caches caches = lone_caches[format];
    caches.of[0].page_size = 4;
    type args = cached_args((cached_shape){caches, 2, 16, {64}}, 32);
    set_lengths(&args, ALL_WHOLE);
    set(&args.lengths, 0, 13);
    for (int j = 0; j < 64; j++) {
      const int slot = j < 16 ? pages[j / 4] * 4 + j % 4 : 0;
      set(&args.indices, j, slot);
      set(&args.indices, 64 + j, j < 13 ? slot : -1);
    }
    poison_unnamed_slots(&args);
    check_attention(&args, PADDED);
  }
  for (int pair = 0; pair < CACHE_PAIRS; pair++) {
    const type args = masked_cached_args((cached_shape){cache_pairs[pair], 6, 4, {21, 13}});
    poison_unnamed_slots(&args);
    check_attention(&args, DENSE);
  }
}

/* The harness ends each tensor at a guard page. The lists end with the cache's last slot. */
TEST(attention_reads_nothing_past_a_list_or_a_cache, 0) {
  for (int format = 0; format < LONE_CACHES; format++)
    for (int entries = 2047; entries <= 2048; entries++) {
      sparse_caches caches = lone_caches[format];
      caches.of[0].page_size = 16;
      type args = cached_args((cached_shape){caches, 1, 1, {entries}}, 64);
      add_lengths(&args);
      set(&args.lengths, 0, 2048);
      set(&args.indices, entries - 1, 63);
      check_attention(&args, DENSE);
    }
}

/* Prepares the call with page p of one list's indices renumbered as pages[p]. */
static call *with_page_numbers(const type *args, int which, const int64_t *pages) {
  type renumbered = *args;
  const sparse_list list = list_in(&renumbered, which);
  const int64_t page_size = list.kv->shape[1];
  *list.indices = tensor_copy(list.indices);
  for (int64_t i = 0; i < element_count(list.indices); i++) {
    const int64_t slot = (int64_t)get(list.indices, i);
    const int64_t moved = pages[slot / page_size] * page_size + slot % page_size;
    set(list.indices, i, (double)moved);
  }
  return prepare_example(&sparse_attention_op, &renumbered, (call_options){0});
}

static void set_page_stride(fm_tensor *cache, int64_t pages, int64_t bytes) {
  cache->shape[0] = pages;
  cache->strides[0] = bytes / (int64_t)fm_dtype_size(cache->dtype);
  cache->strides[1] = cache->shape[2];
  cache->strides[2] = 1;
}

/* The pages start past 2^31 and 2^32 bytes. */
static void check_distant_pages(const type *args, int which) {
  const int64_t pages[] = {1, 131073, 262145}, stride = 16384;
  const fm_tensor *near = list_in(args, which).kv;
  const size_t page_bytes = byte_count(near) / COUNT(pages);
  const call *prepared = with_page_numbers(args, which, pages);
  const buffer far =
      buffer_new((size_t)(pages[2] * stride) + page_bytes, 16, backend_is_gpu(), false);
  for (int i = 0; i < COUNT(pages); i++)
    buffer_write(&far, (size_t)(pages[i] * stride), (char *)near->data + i * page_bytes,
                 page_bytes);
  if (backend_is_gpu())
    gpu_wait();
  fm_tensor *cache = list_in(prepared->args, which).kv;
  cache->data = far.data;
  set_page_stride(cache, pages[2] + 1, stride);
  EXPECT_OK(call_launch(prepared));
  expect_plain_result(prepared, args, "against the same rows in pages 0 to 2");
}

TEST(attention_over_distant_pages, 0) {
  for (int pair = 0; pair < 3; pair++)
    for (int which = 0; which < 2; which++) {
      sparse_caches caches = cache_pairs[pair];
      caches.of[which].page_size = 14;
      const type args = cached_args((cached_shape){caches, 2, 4, {70, 70}}, which ? 63 : 42);
      describe_attention(&args, DENSE);
      FOR_EACH_BACKEND(0)
        check_distant_pages(&args, which);
    }
}

/* With a page stride of 0, one page of memory stands for 2^30 slots. */
TEST(attention_finds_the_row_of_the_highest_slots, 0) {
  const int page_sizes[] = {7, 64, 641};
  for (int i = 0; i < COUNT(page_sizes); i++)
    for (int format = 0; format < 3; format++) {
      sparse_caches caches = lone_caches[format];
      caches.of[0].page_size = page_sizes[i];
      const type args = cached_args((cached_shape){caches, 2, 2, {70}}, page_sizes[i]);
      const int64_t last_page = (1 << 30) / page_sizes[i] - 1;
      set(&args.indices, 0, page_sizes[i] - 1);
      set(&args.indices, 1, 0);
      describe_attention(&args, DENSE);
      FOR_EACH_BACKEND(0) {
        const call *prepared = with_page_numbers(&args, 0, &last_page);
        set_page_stride(list_in(prepared->args, 0).kv, last_page + 1, 0);
        EXPECT_OK(call_launch(prepared));
        expect_plain_result(prepared, &args, "against the same rows in page 0");
      }
    }
}
