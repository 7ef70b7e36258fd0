#include "fixture.h"

#include "core/examples.h"
#include "harness/gpu.h"

#include <string.h>

static const int page_sizes[] = {1, 3, 4, 16, 64, 100, 256};
static const int head_counts[] = {1, 16, 32, 33, 64, 128, 130};

static void check_integers(paged_shape shape, layout arrangement) {
  const scope begun = scope_begin();
  const paged_inputs in = make_ragged(paged_integers(shape));
  check_exact_paged_scores(&in, arrangement);
  scope_end(begun);
}

static void check_normal(paged_shape shape) {
  const scope begun = scope_begin();
  const paged_inputs in = make_ragged(paged_normal(shape));
  check_paged_scores(&in, DENSE);
  scope_end(begun);
}

TEST(paged_scores_of_a_small_case, QUICK) {
  for (int i = 0; i < PAIRINGS; i++) {
    check_integers((paged_shape){pairings[i], 3, 2, 64, 128, 64, 300}, DENSE);
    check_normal((paged_shape){pairings[i], 2, 3, 8, 64, 3, 100});
  }
}

/* Every head count at the Hopper kernel's width, and at one other. */
TEST(paged_scores_at_every_shape, 0) {
  const int other_dims[] = {32, 64, 160};
  for (int i = 0; i < PAIRINGS; i++)
    for (int h = 0; h < COUNT(head_counts); h++)
      for (int other = 0; other < 2; other++) {
        const int dim = other ? other_dims[(i + h) % COUNT(other_dims)] : 128;
        const int page_size = page_sizes[random_between(0, COUNT(page_sizes) - 1)];
        const paged_shape shape = {
            pairings[i], 2,         (int)random_between(1, 5),  head_counts[h],
            dim,         page_size, (int)random_between(1, 200)};
        check_integers(shape, DENSE);
        check_normal(shape);
      }
}

TEST(paged_scores_at_the_limits_of_heads_and_width, 0) {
  for (int i = 0; i < PAIRINGS; i++) {
    check_integers((paged_shape){pairings[i], 1, 2, 4096, 32, 16, 40}, DENSE);
    check_integers((paged_shape){pairings[i], 1, 2, 3, 4096, 16, 40}, DENSE);
  }
}

/* Unaligned pages are on 4-byte boundaries; q stays aligned, so that the Hopper kernel runs. */
TEST(paged_scores_at_every_page_size_and_stride, 0) {
  for (int i = 0; i < PAIRINGS; i++)
    for (int p = 0; p < COUNT(page_sizes); p++) {
      const scope begun = scope_begin();
      const paged_inputs in =
          make_ragged(paged_integers((paged_shape){pairings[i], 2, 2, 2, 128, page_sizes[p], 270}));
      const fm_paged_indexer_scores_args args = paged_scores_args(&in);
      const void *moved = with_own_outputs(&paged_scores_op, &args);
      check_exact_paged_scores(&in, PADDED);
      FOR_EACH_BACKEND(paged_work(&in) * 99)
        if (run(&paged_scores_op, &args, DENSE) &&
            run_with(&paged_scores_op, moved, (call_options){.layout = UNALIGNED, .only = "cache"}))
          expect_same_outputs(&paged_scores_op, moved, &args, "unaligned pages against dense ones");
      scope_end(begun);
    }
}

TEST(paged_scores_in_every_layout, 0) {
  for (layout arrangement = PADDED; arrangement <= REVERSED; arrangement++)
    for (int i = 0; i < PAIRINGS; i++)
      for (int dim = 32; dim <= 128; dim *= 4) {
        paged_inputs in = paged_integers((paged_shape){pairings[i], 3, 3, 5, dim, 7, 150});
        scramble_sequences(&in);
        check_exact_paged_scores(&in, arrangement);
      }
}

TEST(paged_scores_of_a_broadcast_table, 0) {
  paged_inputs in = paged_integers((paged_shape){{FP8, FP8}, 5, 1, 8, 128, 16, 200});
  in.block_table = tensor_take_rows(&in.block_table, (int64_t[5]){0}, 5);
  check_exact_paged_scores(&in, BROADCAST);
}

TEST(paged_scores_with_each_type_of_weights_and_q_scale, 0) {
  const fm_dtype weight_types[] = {FM_BF16, FM_F16};
  for (int i = 0; i < PAIRINGS; i++) {
    paged_inputs in = paged_normal((paged_shape){pairings[i], 2, 2, 16, 128, 64, 130});
    in.weights = TENSOR(weight_types[i % 2], 4, 16);
    fill_normal(&in.weights);
    if (pairings[i].q == FP8)
      in.q.scales = (fm_tensor){0};
    if (pairings[i].q == BF16) {
      in.q.scales = TENSOR(FM_F32, 4, 16);
      fill_normal(&in.q.scales);
    }
    check_paged_scores(&in, DENSE);
  }
}

TEST(paged_scores_for_every_next_n_and_long_chunks, 0) {
  const int chunks[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 67};
  for (int n = 0; n < COUNT(chunks); n++)
    for (int heads = 32; heads <= 64; heads *= 2)
      check_integers(
          (paged_shape){pairings[(n + heads / 32) % PAIRINGS], 2, chunks[n], heads, 128, 64, 190},
          DENSE);
}

TEST(paged_scores_of_very_ragged_lengths, 0) {
  for (int i = 0; i < PAIRINGS; i++)
    check_integers((paged_shape){pairings[i], 14, 1 + i % 2, 3, 128, 16, 520}, DENSE);
}

/* The last key that each query sees is NaN for the next one, which shares its tiles. */
TEST(paged_scores_around_tile_edges, 0) {
  const int edges[] = {1, 16, 64, 96, 128, 192, 256, 512, 1024};
  for (int i = 0; i < PAIRINGS; i++)
    for (int e = 0; e < COUNT(edges); e++) {
      const scope begun = scope_begin();
      const paged_inputs in =
          paged_integers((paged_shape){pairings[i], 1, 4, 2, 128, 64, edges[e] + 2});
      set_sequence_length(&in, 0, edges[e] + 1);
      poison_unused(&in);
      set(&in.lengths, 3, edges[e] + 2);
      set(&in.lengths, 2, edges[e] + 1);
      check_exact_paged_scores(&in, DENSE);
      scope_end(begun);
    }
}

TEST(paged_scores_follow_sequences, 0) {
  for (int i = 0; i < PAIRINGS; i++) {
    paged_inputs in =
        paged_integers((paged_shape){pairings[i], 4, 11, i % 2 ? 8 : 33, 128, 16, 200});
    scramble_sequences(&in);
    const paged_inputs odd = take_paged_queries(&in, (int64_t[]){9, 3, 4, 30, 0, 1, 2}, 7);
    poison_unused(&in);
    check_exact_paged_scores(&in, DENSE);
    check_exact_paged_scores(&odd, DENSE);
  }
}

/* Masked keys are inside the length, so they become -inf even where the outside is kept. */
TEST(paged_scores_mask_what_does_not_exist, QUICK) {
  for (int i = 0; i < PAIRINGS; i++)
    for (int keep = 0; keep < 2; keep++) {
      paged_inputs in =
          paged_integers((paged_shape){pairings[i], 3, 3, 4, 128, page_sizes[i + keep], 300});
      in.keep_outside = keep;
      scramble_sequences(&in);
      invalidate_pages(&in);
      poison_unused(&in);
      check_exact_paged_scores(&in, DENSE);
    }
}

TEST(paged_scores_narrower_and_wider_than_the_table, 0) {
  const int widths[] = {0, 1, 63, 130, 255, 257, 5000};
  for (int w = 0; w < COUNT(widths); w++)
    for (int keep = 0; keep < 2; keep++) {
      paged_inputs in =
          make_ragged(paged_integers((paged_shape){pairings[w % PAIRINGS], 5, 2, 4, 128, 64, 256}));
      in.columns = widths[w];
      in.keep_outside = keep;
      check_exact_paged_scores(&in, keep ? PADDED : DENSE);
    }
}

TEST(paged_scores_and_topk_of_empty_tensors, QUICK) {
  paged_inputs whole = paged_integers((paged_shape){{FP8, FP8}, 2, 3, 4, 128, 16, 40});
  for (int empty = 0; empty < 4; empty++) {
    paged_inputs in = empty == 0 ? take_paged_queries(&whole, NULL, 0) : whole;
    if (empty == 1)
      in.keys = vectors_new(FP8, 0, 0, 128);
    if (empty == 2)
      in.block_table.shape[1] = 0;
    if (empty == 3) {
      in.sequences = TENSOR(FM_I32, 6);
      in.block_table.shape[0] = 0;
    }
    check_exact_paged_scores(&in, DENSE);
    check_paged_topk(&in, (topk_case){.topk = 5});
  }
}

TEST(paged_scores_ignore_nan_in_unused_slots_and_page_0, 0) {
  for (int i = 0; i < PAIRINGS; i++) {
    const paged_inputs in = paged_integers((paged_shape){pairings[i], 1, 1, 64, 128, 4, 64});
    set_sequence_length(&in, 0, 13);
    poison_unused(&in);
    check_exact_paged_scores(&in, DENSE);
  }
}

/* In FP4 only a scale can be NaN, and it is so even over zero codes. */
static void spoil_vector(const vectors *v, int64_t vector, bool in_scale) {
  const int64_t dim = dim_of(v);
  if (format_of(v) == FP4) {
    set(&v->scales, (vector + 1) * dim / FP4_BLOCK - 1, UE8M0_NAN);
    if (in_scale)
      memset((char *)v->elements.data + vector * dim / 2, 0, (size_t)dim / 2);
  } else if (in_scale && format_of(v) == FP8) {
    set(&v->scales, vector, NAN);
  } else {
    set(&v->elements, vector * dim + 77, NAN);
  }
}

TEST(paged_scores_are_nan_where_an_operand_is, 0) {
  for (int i = 0; i < PAIRINGS; i++) {
    const paged_inputs in = paged_integers((paged_shape){pairings[i], 2, 4, 7, 128, 16, 100});
    for (int in_scale = 0; in_scale < 2; in_scale++) {
      spoil_vector(&in.q, 7 * (1 + 5 * in_scale) + 3, in_scale);
      spoil_vector(&in.keys, 20 + 77 * in_scale, in_scale);
    }
    set(&in.weights, 3 * 7, NAN);
    check_exact_paged_scores(&in, DENSE);
  }
}

TEST(paged_scores_are_zero_where_every_product_is_negative, 0) {
  for (int i = 0; i < 2; i++) {
    const paged_inputs in = paged_normal((paged_shape){pairings[i], 1, 2, 64, 128, 64, 200});
    fill_uniform(&in.q.elements, 0.1, 3);
    fill_uniform(&in.keys.elements, -3, -0.1);
    check_exact_paged_scores(&in, DENSE);
  }
}

/* Zeroes all but the elements from `first` to `last` of one vector. FP4 keeps whole bytes. */
static void keep_only(const vectors *v, int64_t vector, int64_t first, int64_t last) {
  const int64_t width = v->elements.shape[v->elements.ndim - 1], per_item = dim_of(v) / width;
  for (int64_t i = 0; i < width; i++)
    if (i < first / per_item || i > last / per_item)
      set(&v->elements, vector * width + i, 0);
}

/* A query reads one block, so its score is exact however large the key's other blocks are. */
TEST(paged_scores_keep_fp4_blocks_of_every_magnitude, 0) {
  for (int i = 0; i < PAIRINGS; i++) {
    if (pairings[i].keys != FP4)
      continue;
    const paged_inputs in = paged_integers((paged_shape){pairings[i], 2, 4, 1, 128, 64, 200});
    fill_integers(&in.keys.scales, UE8M0_ONE - 60, UE8M0_ONE + 60);
    if (pairings[i].q == FP4)
      fill_integers(&in.q.scales, UE8M0_ONE - 30, UE8M0_ONE + 30);
    fill(&in.weights, 1);
    for (int64_t t = 0; t < 8; t++)
      keep_only(&in.q, t, t % 4 * FP4_BLOCK, t % 4 * FP4_BLOCK + FP4_BLOCK - 1);
    check_exact_paged_scores(&in, DENSE);
  }
}

/* q's exponents undo the keys', so every block counts alike. */
TEST(paged_scores_add_fp4_blocks_whose_exponents_are_far_apart, 0) {
  const int shifts[] = {-40, 25, 0, 60};
  const paged_inputs in = paged_integers((paged_shape){{FP4, FP4}, 2, 2, 32, 128, 64, 200});
  for (int64_t i = 0; i < element_count(&in.keys.scales); i++)
    set(&in.keys.scales, i, get(&in.keys.scales, i) + shifts[i % 4]);
  for (int64_t i = 0; i < element_count(&in.q.scales); i++)
    set(&in.q.scales, i, get(&in.q.scales, i) - shifts[i % 4]);
  check_exact_paged_scores(&in, DENSE);
}

/* Each query reads one byte of random codes, so that every code meets every other in each place. */
TEST(paged_scores_decode_every_fp4_code, 0) {
  const paged_inputs in = paged_integers((paged_shape){{FP4, FP4}, 1, 256, 1, 128, 64, 256});
  fill_integers(&in.keys.elements, 0, 255);
  for (int64_t t = 0; t < 256; t++) {
    set_row(&in.q.elements, t, (double)t);
    keep_only(&in.q, t, t % 61 * 2 + t / 64 * 2, t % 61 * 2 + t / 64 * 2);
  }
  check_exact_paged_scores(&in, DENSE);
}

TEST(paged_scores_do_not_depend_on_the_batch, 0) {
  const int64_t rows[] = {39, 33, 34, 0, 21};
  for (int i = 0; i < PAIRINGS; i++) {
    const paged_inputs in =
        make_ragged(paged_normal((paged_shape){pairings[i], 8, 5, 32, 128, 64, 300}));
    const fm_paged_indexer_scores_args batch = paged_scores_args(&in);
    describe_paged(&in, NULL);
    FOR_EACH_BACKEND(paged_work(&in)) {
      run(&paged_scores_op, &batch, DENSE);
      for (int count = 1; count <= COUNT(rows); count += 4) {
        const paged_inputs few = take_paged_queries(&in, rows, count);
        const fm_paged_indexer_scores_args alone = paged_scores_args(&few);
        const fm_tensor expected = tensor_take_rows(&batch.scores, rows, count);
        if (run_with(&paged_scores_op, &alone, (call_options){.threads = 7}))
          expect_same_bits("scores of a few queries", &alone.scores, &expected);
      }
    }
  }
}

/* A shifted table ends at a guard page, and its shape claims entries beyond that. */
TEST(paged_scores_read_no_entry_past_a_length, CPU_ONLY) {
  const paged_inputs in = paged_integers((paged_shape){{FP8, FP8}, 1, 2, 2, 32, 16, 2048});
  const fm_paged_indexer_topk_args args = paged_topk_args(&in, 100, true);
  FOR_EACH_BACKEND(0) {
    const call *prepared = prepare_example(&paged_topk_op, &args, (call_options){.shifted = true});
    ((fm_paged_indexer_topk_args *)prepared->args)->block_table.shape[1] += 100;
    EXPECT_OK(call_launch(prepared));
    expect_plain_result(prepared, &args, "against a table of the true size");
  }
}

/* The page's offset is past 2^31 bytes. */
TEST(paged_scores_of_a_distant_page, 0) {
  const int32_t page = 2143;
  const int64_t stride = 1002240;
  const paged_inputs in = paged_integers((paged_shape){{FP8, FP8}, 1, 1, 64, 128, 64, 64});
  const fm_paged_indexer_scores_args args = paged_scores_args(&in);
  const size_t page_bytes = byte_count(&args.cache) / 2;
  FOR_EACH_BACKEND(0) {
    fm_paged_indexer_scores_args renumbered = args;
    renumbered.block_table = tensor_copy(&args.block_table);
    fill(&renumbered.block_table, page);
    const call *prepared = prepare_example(&paged_scores_op, &renumbered, (call_options){0});
    const buffer pages =
        buffer_new((size_t)(page * stride) + page_bytes, 4, backend_is_gpu(), false);
    buffer_write(&pages, (size_t)(page * stride), (char *)args.cache.data + page_bytes, page_bytes);
    if (backend_is_gpu())
      gpu_wait();
    ((fm_paged_indexer_scores_args *)prepared->args)->cache =
        (fm_tensor){.data = pages.data,
                    .dtype = FM_U8,
                    .ndim = 3,
                    .shape = {page + 1, 64, 132},
                    .strides = {stride, 132, 1}};
    EXPECT_OK(call_launch(prepared));
    expect_plain_result(prepared, &args, "against the same keys in page 1");
  }
}

TEST(paged_scores_of_large_batches, GPU_ONLY) {
  for (int i = 0; i < PAIRINGS; i++)
    check_integers((paged_shape){pairings[i], 9, 1 + i, 64, 128, 64, 2500}, DENSE);
  check_normal((paged_shape){{FP8, FP8}, 2, 150, 64, 128, 64, 900});
  check_integers((paged_shape){{FP8, FP8}, 3000, 1, 8, 128, 16, 400}, DENSE);
  check_integers((paged_shape){{FP4, FP4}, 70000, 1, 1, 128, 4, 20}, DENSE);
  check_integers((paged_shape){{FP8, FP8}, 2, 1, 16, 128, 256, 200000}, DENSE);
  paged_inputs in = paged_integers((paged_shape){{FP8, FP8}, 50, 90, 8, 128, 64, 700});
  scramble_sequences(&in);
  invalidate_pages(&in);
  check_exact_paged_scores(&in, DENSE);
}
