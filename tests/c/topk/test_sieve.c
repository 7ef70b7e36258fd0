/* The shapes of the Hopper top-k, which guesses a threshold from a sample of a long row. */
#include "../../../src/topk/sample.h"
#include "fixture.h"

#include <math.h>

static bool is_sampled(int64_t s, int64_t keys) {
  const int bits = fm_sieve_sample_bits((int32_t)keys);
  const uint32_t part = (uint32_t)((s << bits) / keys);
  return fm_sample_offset((int32_t)keys, bits, part) == s;
}

static double coarse_noise(int64_t s, int64_t keys) {
  return rint(64 * normal_from(random_bits_at((uint64_t)keys, s)));
}

/* Too few pass the guess, and too many. */
static double high_where_sampled(int64_t s, int64_t keys) {
  return coarse_noise(s, keys) + 1000 * is_sampled(s, keys);
}
static double low_where_sampled(int64_t s, int64_t keys) {
  return coarse_noise(s, keys) - 1000 * is_sampled(s, keys);
}

/* Rows too long for a CTA, and for a cluster. */
TEST(select_survives_a_wrong_guess, GPU_ONLY) {
  const distribution fooling[] = {{"high where sampled", high_where_sampled, false},
                                  {"low where sampled", low_where_sampled, false}};
  const int shapes[][2] = {{140, 190000}, {20, 1 << 20}};
  for (int i = 0; i < COUNT(fooling); i++)
    for (int j = 0; j < COUNT(shapes); j++) {
      const scope begun = scope_begin();
      const matrix in = matrix_of(&fooling[i], FM_F32, shapes[j][0], shapes[j][1]);
      check_select(&in, (request){.k = 2048, .bare = i});
      scope_end(begun);
    }
}

/* Equal ranks at the k-th would leave a selection among samples with too many. */
TEST(select_samples_no_element_twice, QUICK | CPU_ONLY) {
  for (int32_t length = 12289; length <= 1 << 20; length += length / 7) {
    const int bits = fm_sieve_sample_bits(length);
    int32_t previous = -1;
    for (uint32_t i = 0; i < 1u << bits; i++) {
      const int32_t offset = fm_sample_offset(length, bits, i);
      EXPECT(previous < offset && offset < length);
      previous = offset;
    }
  }
}

static void check_unsorted(int64_t rows, int64_t width, bool ragged) {
  const scope begun = scope_begin();
  matrix in = mixed_matrix(FM_F32, rows, width);
  if (ragged)
    add_ragged_lengths(&in);
  check_select(&in, (request){.k = 2048, .bare = ragged});
  check_select(&in, (request){.k = (int)random_between(1, 600), .smallest = true});
  scope_end(begun);
}

TEST(select_of_unsorted_rows_in_small_cases, QUICK) {
  check_unsorted(3, 8193, true);
  check_unsorted(2, 70001, false);
}

/* The number of rows sets the size of a cluster and of its CTAs. */
TEST(select_of_unsorted_rows_in_every_cluster, GPU_ONLY) {
  const int shapes[][2] = {{19, 8192},   {19, 16385},  {9, 131072}, {19, 65537},  {50, 40000},
                           {50, 140001}, {100, 66000}, {132, 9000}, {300, 70001}, {5, 1 << 20},
                           {19, 524289}, {70, 262144}, {600, 5001}, {600, 23040}, {600, 49153}};
  for (int i = 0; i < COUNT(shapes); i++)
    for (int ragged = 0; ragged < 2; ragged++)
      check_unsorted(shapes[i][0], shapes[i][1], ragged);
}
