/* What one call of the compressor writes. */
#include "fixture.h"

#include <float.h>
#include <fulmen/kv_cache.h>
#include <string.h>

static const fm_dtype wide[] = {FM_F32, FM_BF16, FM_F16};

static void check_whole_sequence(compressor kind, int64_t tokens, layout arrangement) {
  const scope begun = scope_begin();
  const fm_compress_args args = whole_sequence(kind, tokens);
  describe_compressor(kind, "");
  check_entries(&args, arrangement);
  scope_end(begun);
}

TEST(compress_follows_the_formula_at_the_models_sizes, QUICK) {
  const compressor kinds[] = {csa, csa_indexer, hca};
  for (int k = 0; k < COUNT(kinds); k++)
    for (int i = 0; i < COUNT(wide); i++) {
      compressor kind = kinds[k];
      kind.rows = wide[i];
      check_whole_sequence(kind, 2 * span_of(kind) + 3, DENSE);
    }
}

/* V4.1's two compressors, and GLM's k-pool. */
TEST(compress_without_a_gate_a_bias_or_the_norm, QUICK) {
  const compressor kinds[] = {{FM_BF16, FM_F32, 512, 1, false, 64},
                              {FM_F32, FM_BF16, 13, 1, false, 4},
                              {FM_BF16, FM_F32, 512, 2, false, 64},
                              {FM_F16, FM_F32, 7, 2, true, 0},
                              {FM_BF16, FM_F32, 128, 16, false, 0}};
  for (int k = 0; k < COUNT(kinds); k++) {
    fm_compress_args args = whole_sequence(kinds[k], 2 * span_of(kinds[k]) + 3);
    args.ratio = kinds[k].ratio;
    args.skip_norm = args.ratio == 16;
    *(args.skip_norm ? &args.norm_weight : &args.bias) = (fm_tensor){0};
    if (args.ratio == 1)
      args.gate = (fm_tensor){0};
    describe_compressor(kinds[k], "");
    check_entries(&args, k % 2 ? UNALIGNED : DENSE);
  }
}

TEST(compress_takes_any_size_and_layout, 0) {
  const int sizes[][3] = {{1, 1, 0},   {2, 5, 2},    {7, 3, 6},   {33, 17, 10}, {36, 1, 36},
                          {130, 9, 2}, {260, 40, 0}, {5, 512, 4}, {1023, 2, 8}, {1024, 24, 1024}};
  for (int i = 0; i < 2 * COUNT(sizes); i++) {
    const int *size = sizes[i / 2];
    const compressor kind = {wide[i % 3], wide[i / 3 % 3], size[0], size[1], i % 2, size[2]};
    check_whole_sequence(kind, 3 * kind.ratio + i % 2, (layout)(i % (REVERSED + 1)));
  }
}

/* Enough for a GPU's blocks to take several tokens each, and for many tasks on a CPU. */
TEST(compress_takes_long_batches, 0) {
  const int ratios[] = {1, 4, 37};
  for (int i = 0; i < COUNT(ratios); i++) {
    const compressor kind = {FM_BF16, FM_F32, 4, ratios[i], true, 2};
    fm_compress_args args = whole_sequence(kind, 390 * 113);
    cut_into_sequences(&args, 390);
    describe_compressor(kind, "390 sequences");
    check_entries(&args, DENSE);
  }
}

TEST(compress_accepts_no_tokens_and_no_slots, 0) {
  fm_compress_args args = whole_sequence(csa_indexer, 0);
  check_entries(&args, DENSE);
  args = whole_sequence(csa_indexer, 9);
  args.out = TENSOR(FM_F32, 0, csa_indexer.dim);
  args.slots = TENSOR(FM_I32, 9);
  check_entries(&args, DENSE);
}

TEST(compress_has_defaults_and_an_epsilon, 0) {
  fm_compress_args args = whole_sequence((compressor){FM_F32, FM_F32, 24, 4, false, 0}, 16);
  args.norm_weight = (fm_tensor){0};
  fill_uniform(&args.x, -2e-3, 2e-3);
  check_entries(&args, DENSE);
  args.epsilon = 1e-4;
  check_entries(&args, DENSE);
}

TEST(compress_survives_extreme_gates, QUICK) {
  const double gates[] = {-INFINITY, -FLT_MAX, -1e30, -200, 0, 200, 1e30, FLT_MAX};
  for (int overlap = 0; overlap < 2; overlap++) {
    const compressor kind = {FM_F32, FM_F32, 64, overlap ? 4 : 64, overlap, 8};
    const fm_compress_args args = whole_sequence(kind, 5 * kind.ratio);
    /* Channel c draws from the lowest 1 + c % 8, so that some are -inf throughout. */
    for (int64_t i = 0; i < element_count(&args.gate); i++)
      set(&args.gate, i, gates[random_between(0, i % COUNT(gates))]);
    for (int64_t t = 0; t < kind.ratio; t++)
      set_row(&args.gate, t, -INFINITY);
    describe_compressor(kind, "");
    check_entries(&args, DENSE);
  }
}

TEST(compress_keeps_a_nan_to_its_entries, 0) {
  const fm_compress_args args = whole_sequence(csa_indexer, 28);
  const int64_t columns = args.x.shape[1];
  set(&args.x, 5 * columns + 3, NAN);            /* in entry 2, as the window before it */
  set(&args.gate, 17 * columns + 200, NAN);      /* in entry 4 */
  set(&args.gate, 26 * columns + 100, INFINITY); /* in an entry that is not closed */
  check_entries(&args, DENSE);
}

TEST(compress_masks_padding_slots_and_angles, QUICK) {
  enum { LENGTH = 24 };
  const double no_position[] = {-1, INT32_MIN, (1 << 30) + 3, INT32_MAX};
  fm_compress_args args = whole_sequence(csa_indexer, 6 * LENGTH);
  cut_into_sequences(&args, 6);
  args.cos.shape[0] = args.sin.shape[0] = 17; /* the last entry of each becomes NaN */
  /* Sequence b loses its first 2 b tokens, which leaves windows short, and its last b. */
  for (int64_t t = 0; t < args.x.shape[0]; t++) {
    const int64_t b = t / LENGTH, position = t % LENGTH;
    if (position >= 2 * b && position < LENGTH - b)
      continue;
    if (b % 2)
      set(&args.positions, t, no_position[random_between(0, COUNT(no_position) - 1)]);
    else
      set(&args.sequences, t, -1);
    set_row(&args.x, t, NAN);
    set_row(&args.gate, t, NAN);
  }
  set(&args.slots, 3, -1);
  set(&args.slots, 7, (double)args.out.shape[0]);
  set(&args.slots, 11, INT32_MAX);
  check_entries(&args, PADDED);
}

TEST(compress_reaches_the_last_position, 0) {
  fm_compress_args args = whole_sequence((compressor){FM_F32, FM_F32, 8, 4, true, 0}, 12);
  cut_into_sequences(&args, 1);
  for (int64_t t = 0; t < 12; t++)
    set(&args.positions, t, (double)((1 << 30) - 8 + t));
  check_entries(&args, DENSE);
}

TEST(compress_takes_sequences_from_a_split_shape, 0) {
  fm_compress_args named = whole_sequence(csa_indexer, 3 * 10);
  cut_into_sequences(&named, 3);
  fm_compress_args *split = with_own_outputs(&compress_op, &named);
  split->positions = split->sequences = (fm_tensor){0};
  tensor_split_rows(&split->x, 3);
  FOR_EACH_BACKEND(0)
    if (run(&compress_op, &named, DENSE) && run(&compress_op, split, DENSE))
      expect_same_outputs(&compress_op, split, &named, "against named sequences");
}

/* Entry e goes to slot 2 e + 1, and all else must keep its poison. */
static void check_cache(compressor kind, fm_tensor cache, int64_t format, layout arrangement) {
  enum { ENTRIES = 4 };
  const fm_compress_args plain = whole_sequence(kind, ENTRIES * kind.ratio);
  fm_compress_args cached = plain;
  cached.out = cache;
  cached.format = format;
  cached.slots = TENSOR(FM_I32, plain.x.shape[0]);
  const fm_kv_append_args append = {.struct_size = sizeof append,
                                    .x = plain.out,
                                    .slots = TENSOR(FM_I32, ENTRIES + 1),
                                    .cache = tensor_copy(&cache),
                                    .format = format};
  fill(&append.slots, -1);
  for (int64_t e = 0; e < ENTRIES; e++) {
    set(&append.slots, e, (double)(2 * e + 1));
    set(&cached.slots, (e + 1) * kind.ratio - 1, (double)(2 * e + 1));
  }
  describe_compressor(kind, layout_name(arrangement));
  FOR_EACH_BACKEND(0) {
    if (!run(&compress_op, &plain, DENSE) || !run(&compress_op, &cached, arrangement))
      continue;
    memset(append.cache.data, OUTPUT_POISON, byte_count(&cache));
    EXPECT_OK(fm_kv_append(&append, NULL));
    expect_same_bits("out", &cache, &append.cache);
  }
}

TEST(compress_fills_a_cache_as_append_would, QUICK) {
  for (layout arrangement = DENSE; arrangement <= UNALIGNED; arrangement++) {
    check_cache(csa, TENSOR(FM_U8, 3, 3, 528), FM_KV_V41, arrangement);
    check_cache(csa, TENSOR(FM_U8, 3, 3, 288), FM_KV_V41_FP4_PLANAR, arrangement);
    check_cache(csa, TENSOR(FM_U8, 3, 3, 584), FM_KV_AUTO, arrangement);
    check_cache((compressor){FM_BF16, FM_F32, 512, 64, false, 64}, TENSOR(FM_U8, 2, 4, 584),
                FM_KV_AUTO, arrangement);
    check_cache((compressor){FM_F16, FM_F32, 576, 2, true, 64}, TENSOR(FM_U8, 2, 5, 656),
                FM_KV_AUTO, arrangement);
    check_cache(csa_indexer, TENSOR(FM_BF16, 3, 2, 128), FM_KV_AUTO, arrangement);
    check_cache((compressor){FM_F32, FM_BF16, 13, 3, false, 4}, TENSOR(FM_BF16, 9, 13), FM_KV_AUTO,
                arrangement);
  }
}
