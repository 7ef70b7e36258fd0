/* The Hopper indexer guesses thresholds from a sample of the keys. These scores are high just where
 * it looks, so that it has to notice and score again, with lists that overflow on the way. */
#include "../../../src/topk/sample.h"
#include "fixture.h"

#include <math.h>

static double high_where_sampled(int64_t s, int64_t keys) {
  const double noise = normal_from(random_bits_at((uint64_t)keys, s));
  for (int bits = 8; 1 << bits <= FM_MAX_SAMPLES; bits++) {
    const uint32_t part = (uint32_t)((s << bits) / keys);
    if (fm_sample_offset((int32_t)keys, bits, part) == s)
      return 50 + noise;
  }
  return rint(4 * noise);
}

static void check_fooled(indexer_shape shape) {
  const scope begun = scope_begin();
  const distribution scores = {"high where sampled", high_where_sampled, false};
  const indexer_inputs in = steered_inputs(shape, &scores);
  check_topk(&in, (topk_case){.topk = 2048, .note = scores.name});
  scope_end(begun);
}

/* A group of queries for each of 132 SMs, so that a CTA samples all the keys and not a split of
 * them. A sorted result always comes from lists. */
TEST(topk_survives_a_wrong_guess, GPU_ONLY) {
  check_fooled((indexer_shape){FM_E4M3, 1056, 32768, 64, 128});
  check_fooled((indexer_shape){FM_E4M3, 2112, 16384, 32, 128});
  check_fooled((indexer_shape){FM_E4M3, 2112, 65536, 32, 32});
  check_fooled((indexer_shape){FM_BF16, 528, 16384, 128, 128});
}
