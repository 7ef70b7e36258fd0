#include "fixture.h"

#include "indexer/fixture.h"
#include "indexer/paged/fixture.h"
#include "quant/fixture.h"

#include <float.h>

enum { EVERY_FLAG = 15 };
static const fm_dtype dtypes[] = {FM_F32, FM_BF16, FM_F16};

static void check(const prepare_inputs *in, layout arrangement) {
  check_prepared_bits(in, arrangement);
  expect_prepared_accurately(in);
}

static void check_normal(prepare_case spec, layout arrangement) {
  const scope begun = scope_begin();
  const prepare_inputs in = prepare_normal(spec);
  check(&in, arrangement);
  scope_end(begun);
}

/* DeepSeek-V3.2's keys. */
static prepare_case usual_case(format output, int tokens, int heads) {
  return (prepare_case){FM_BF16, output, tokens,        heads,
                        128,     64,     FM_NORM_LAYER, FM_PREPARE_HADAMARD};
}

TEST(prepare_a_small_case, QUICK) {
  for (format output = FP8; output < FORMAT_COUNT; output++)
    for (int tokens = 0; tokens <= 11; tokens += 11) {
      const prepare_inputs keys = prepare_normal(usual_case(output, tokens, 0));
      check_normal(usual_case(output, tokens, 3), DENSE);
      check(&keys, DENSE);
      check_cached_bits(&keys, 4, DENSE);
    }
}

TEST(prepare_with_every_option, 0) {
  for (fm_norm norm = FM_NORM_NONE; norm <= FM_NORM_RMS; norm++)
    for (uint32_t flags = 0; flags <= EVERY_FLAG; flags++)
      for (format output = FP8; output < FORMAT_COUNT; output++)
        check_normal((prepare_case){dtypes[random_between(0, 2)], output, 5,
                                    (int)random_between(0, 2), 128, 64, norm, flags},
                     DENSE);
}

/* Each R with both pairings at both ends, and an R of 0 for none. */
TEST(prepare_at_every_width, 0) {
  for (int dim = 32; dim <= 256; dim *= 2)
    for (int rope_dim = 0; rope_dim <= dim; rope_dim = rope_dim ? 2 * rope_dim : 16)
      for (uint32_t rope_flags = 0; rope_flags < 4; rope_flags++)
        for (format output = FP8; output < FORMAT_COUNT; output++)
          check_normal((prepare_case){dtypes[(output + rope_flags) % 3], output, 4,
                                      (int)random_between(0, 1) * 3, dim, rope_dim,
                                      (fm_norm)random_between(0, 2),
                                      rope_flags | (uint32_t)random_between(0, 3) << 2},
                       DENSE);
}

TEST(prepare_in_every_layout, 0) {
  for (layout arrangement = PADDED; arrangement <= REVERSED; arrangement++)
    for (format output = FP8; output < FORMAT_COUNT; output++)
      for (int i = 0; i < COUNT(dtypes); i++)
        for (int heads = 0; heads <= 3; heads += 3) {
          prepare_case spec = usual_case(output, 7, heads);
          spec.dtype = dtypes[i];
          spec.dim = 64 << i;
          check_normal(spec, arrangement);
        }
}

/* Without positions, the tokens past the tables' last row are masked. */
TEST(prepare_with_each_set_of_optional_tensors, 0) {
  for (int absent = 0; absent < 16; absent++) {
    prepare_inputs in = prepare_normal(usual_case((format)(absent % 3), 23, absent % 2));
    fm_tensor *optional[] = {&in.norm_weight, &in.norm_bias, &in.positions};
    for (int i = 0; i < COUNT(optional); i++)
      if (absent >> i & 1)
        *optional[i] = (fm_tensor){0};
    in.epsilon = absent < 8 ? 0.5 : 0;
    check(&in, DENSE);
  }
}

TEST(prepare_zeroes_padding_and_spoils_tokens_past_the_tables, 0) {
  for (format output = FP8; output < FORMAT_COUNT; output++) {
    prepare_inputs in = prepare_normal(usual_case(output, 5, 2));
    set_row(&in.x, 1, NAN);
    set(&in.positions, 1, -1);
    set(&in.positions, 2, (double)in.cos.shape[0]);
    check(&in, DENSE);
    in.cos.shape[0] = in.sin.shape[0] = 0;
    check(&in, DENSE);
  }
}

/* A quarter turn of a one-hot vector moves it to the other element of its pair. */
TEST(prepare_pairs_elements_as_the_flags_say, 0) {
  const int partners[] = {17, 0, 49, 32}; /* for each set of the two flags */
  for (uint32_t flags = 0; flags < 4; flags++) {
    const prepare_inputs in =
        prepare_normal((prepare_case){FM_F32, BF16, 1, 0, 64, 32, FM_NORM_NONE, flags});
    fill(&in.x, 0);
    fill(&in.cos, 0);
    fill(&in.sin, 1);
    set(&in.x, flags & FM_PREPARE_ROPE_TRAILING ? 33 : 1, 1);
    check(&in, DENSE);
    EXPECT(get(&in.out, partners[flags]) == (flags & FM_PREPARE_ROPE_INTERLEAVED ? -1 : 1));
  }
}

/* Each value once among ordinary numbers, and once as a whole vector. */
static prepare_inputs special_inputs(prepare_case spec, const double *values, int count) {
  spec.tokens = count;
  spec.heads = 2;
  const prepare_inputs in = prepare_normal(spec);
  fill(&in.positions, 3);
  for (int64_t t = 0; t < count; t++) {
    set(&in.x, 2 * t * spec.dim + 40, values[t]);
    for (int64_t d = 0; d < spec.dim; d++)
      set(&in.x, (2 * t + 1) * spec.dim + d, values[t]);
  }
  return in;
}

/* Extremes overflow and underflow in fp32, where only the reference says what comes of them. */
TEST(prepare_special_values, 0) {
  const double special[] = {0, -0.0, NAN, INFINITY, -INFINITY};
  const double extreme[] = {FLT_MAX, -1e30, 1e-22, FLT_MIN, FLT_TRUE_MIN, 1e-4, 65504};
  for (format output = FP8; output < FORMAT_COUNT; output++)
    for (fm_norm norm = FM_NORM_NONE; norm <= FM_NORM_RMS; norm++)
      for (int steps = 0; steps < 3; steps++) {
        prepare_case spec = {dtypes[(norm + steps) % 3], output, 0, 0, 128, steps ? 64 : 0, norm,
                             steps == 2 ? EVERY_FLAG : 0};
        prepare_inputs in = special_inputs(spec, special, COUNT(special));
        check(&in, DENSE);
        spec.dtype = FM_F32;
        in = special_inputs(spec, extreme, COUNT(extreme));
        check_prepared_bits(&in, DENSE);
      }
}

/* With no step before it, each code meets the output's rounding among its neighbours. */
TEST(prepare_every_16_bit_code, 0) {
  for (int i = 1; i < COUNT(dtypes); i++)
    for (format output = FP8; output < FORMAT_COUNT; output++) {
      const prepare_inputs in =
          prepare_normal((prepare_case){dtypes[i], output, 1024, 0, 64, 0, FM_NORM_NONE, 0});
      for (int64_t code = 0; code < 65536; code++)
        ((uint16_t *)in.x.data)[code] = (uint16_t)code;
      check(&in, DENSE);
    }
}

TEST(prepare_rounds_fp4_ties_to_even, 0) {
  const double ties[] = {0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6};
  const double rounded[] = {0, 1, 1, 2, 2, 4, 4, 6};
  const prepare_inputs in =
      prepare_normal((prepare_case){FM_F32, FP4, 1, 0, 32, 0, FM_NORM_NONE, 0});
  for (int d = 0; d < 32; d++)
    set(&in.x, d, ties[d % 8] * (d < 16 ? 8 : -8));
  check(&in, DENSE);
  EXPECT(get(&in.scales, 0) == UE8M0_ONE + 3);
  for (int d = 0; d < 32; d++)
    EXPECT(fabs(unscaled_element(&(vectors){in.out, in.scales}, d)) == rounded[d % 8]);
}

TEST(prepare_quantizes_as_fm_quantize_does, 0) {
  for (int power_of_two = 0; power_of_two < 2; power_of_two++) {
    const prepare_inputs in = prepare_normal((prepare_case){
        FM_F32, FP8, 20, 5, 128, 0, FM_NORM_NONE, power_of_two ? FM_PREPARE_POWER_OF_TWO : 0});
    fm_quantize_args plain = quantize_args(&in.x, 0);
    plain.power_of_two = power_of_two;
    set(&in.x, 700, INFINITY);
    EXPECT_OK(fm_quantize(&plain, NULL));
    check(&in, DENSE);
    expect_same_bits("out", &in.out, &plain.out);
    expect_same_bits("scales", &in.scales, &plain.scales);
  }
}

TEST(prepare_into_pages_of_every_size_and_stride, 0) {
  const int page_sizes[] = {1, 3, 4, 16, 64, 100, 256};
  const layout arrangements[] = {DENSE, PADDED, UNALIGNED, REVERSED};
  for (format output = FP8; output < FORMAT_COUNT; output++)
    for (int p = 0; p < COUNT(page_sizes); p++)
      for (int i = 0; i < COUNT(arrangements); i++) {
        const scope begun = scope_begin();
        const prepare_inputs in = prepare_normal((prepare_case){
            dtypes[p % 3], output, 19, 0, 32 << (p + i) % 4, 32, FM_NORM_RMS, EVERY_FLAG});
        check_cached_bits(&in, page_sizes[p], arrangements[i]);
        scope_end(begun);
      }
}

TEST(prepare_many_tokens_and_heads, 0) {
  for (format output = FP8; output < FORMAT_COUNT; output++) {
    const prepare_inputs keys = prepare_normal(usual_case(output, 2500, 0));
    const prepare_inputs q =
        prepare_normal(usual_case(output, output == FP8 ? 1 : 37, output == FP8 ? 4096 : 33));
    check_cached_bits(&keys, 64, DENSE);
    check_prepared_bits(&q, DENSE);
  }
}

TEST(prepare_more_vectors_than_a_grid_has_threads, GPU_ONLY) {
  const prepare_inputs q =
      prepare_normal((prepare_case){FM_BF16, FP8, 2100, 64, 32, 16, FM_NORM_NONE, EVERY_FLAG});
  const prepare_inputs keys =
      prepare_normal((prepare_case){FM_BF16, FP4, 70001, 0, 32, 32, FM_NORM_LAYER, 0});
  check_prepared_bits(&q, DENSE);
  check_cached_bits(&keys, 64, DENSE);
}

/* The contiguous indexer has no FP4, so it gets those values as bf16, which holds them exactly. */
static vectors without_fp4(const fm_tensor *x, vectors v) {
  if (format_of(&v) != FP4)
    return v;
  const double *values = vectors_as_doubles(&v);
  const vectors wide = {.elements = tensor_new(FM_BF16, x->ndim, x->shape)};
  for (int64_t i = 0; i < element_count(x); i++)
    set(&wide.elements, i, values[i]);
  return wide;
}

TEST(prepare_feeds_both_indexers_alike, 0) {
  enum { QUERIES = 3, HEADS = 32, KEYS = 192, PAGE_SIZE = 16 };
  for (format kind = FP8; kind < FORMAT_COUNT; kind++) {
    const prepare_inputs q = prepare_normal(usual_case(kind, QUERIES, HEADS));
    const prepare_inputs k = prepare_normal(usual_case(kind, KEYS, 0));
    const paged_inputs in =
        paged_normal((paged_shape){{kind, kind}, 1, QUERIES, HEADS, 128, PAGE_SIZE, KEYS});
    fm_paged_indexer_scores_args paged = paged_scores_args(&in);
    prepare_inputs append = into_cache(&k, PAGE_SIZE);
    for (int64_t s = 0; s < KEYS; s++)
      set(&append.slots, s, (double)slot_in(paged_map(&in), 0, s));
    prepare_by_reference(&q);
    prepare_by_reference(&k);
    paged.q = q.out;
    paged.q_scale = q.scales;
    paged.cache = append.cache;

    const vectors plain_q = without_fp4(&q.x, (vectors){q.out, q.scales});
    const vectors plain_k = without_fp4(&k.x, (vectors){k.out, k.scales});
    const fm_indexer_scores_args plain = scores_args(&(indexer_inputs){.struct_size = sizeof plain,
                                                                       .q = plain_q.elements,
                                                                       .k = plain_k.elements,
                                                                       .weights = in.weights,
                                                                       .q_scale = plain_q.scales,
                                                                       .k_scale = plain_k.scales});
    describe_case("%s", format_name(kind));
    FOR_EACH_BACKEND(0) {
      EXPECT_OK(fm_indexer_prepare_k(&append, NULL));
      run(&prepare_cache_op, &append, DENSE); /* where this back end has the kernel */
      if (!run(&paged_scores_op, &paged, DENSE) || !run(&indexer_scores_op, &plain, DENSE))
        continue;
      truth expected = truth_for(&plain.scores);
      expected.values = as_doubles(&plain.scores);
      expect_close_rows("scores", &paged.scores, expected, backend_is_gpu() ? 6e-4 : 0);
    }
  }
}
