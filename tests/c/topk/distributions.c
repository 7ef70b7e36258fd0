#include "distributions.h"

#include "harness/harness.h"

#include <string.h>

/* Ascending neighbours among the floats, which share a radix bucket. */
static double adjacent(int64_t s, int64_t keys) {
  (void)keys;
  return 1 + (double)s * 0x1p-23;
}

static double adjacent_shuffled(int64_t s, int64_t keys) {
  return adjacent(s * 1000003 % keys, keys); /* a prime, so this permutes */
}

static double rising(int64_t s, int64_t keys) { return (double)s - (double)keys / 2; }
static double falling(int64_t s, int64_t keys) { return (double)(keys - s); }

static double all_equal(int64_t s, int64_t keys) {
  (void)s;
  return (double)keys;
}

static double noise(int64_t s, int64_t keys) {
  return normal_from(random_bits_at((uint64_t)keys, s));
}

static double heavy_ties(int64_t s, int64_t keys) { return rint(noise(s, keys)); }
static double rising_ties(int64_t s, int64_t keys) { return floor(7 * (double)s / (double)keys); }
static double clustered(int64_t s, int64_t keys) { return 100 + noise(s, keys) * 1e-4; }
static double all_negative(int64_t s, int64_t keys) { return noise(s, keys) - 5; }
static double subnormal(int64_t s, int64_t keys) { return noise(s, keys) * 0x1p-140; }
static double every_magnitude(int64_t s, int64_t keys) { return sinh(25 * noise(s, keys)); }

static double mostly_zero(int64_t s, int64_t keys) {
  return s % 82 == 0 ? 5 + noise(s, keys) : copysign(0, noise(s, keys));
}

static double high_start(int64_t s, int64_t keys) { return noise(s, keys) + (s < 1500 ? 50 : 0); }

static double high_stretch(int64_t s, int64_t keys) {
  return noise(s, keys) + (s * 5 / keys == 3 ? 50 : 0);
}

/* High just where a sample of every sixteenth tile would look. */
static double high_stripes(int64_t s, int64_t keys) {
  return noise(s, keys) + (s % 4096 < 256 ? 50 : 0);
}

static double mostly_nan(int64_t s, int64_t keys) { return s % 10 ? NAN : noise(s, keys); }

static double nan_and_infinities(int64_t s, int64_t keys) {
  return mostly_nan(s, keys) * (s % 70 ? 1 : INFINITY);
}

const distribution distributions[] = {
    {"adjacent", adjacent, false},
    {"adjacent, shuffled", adjacent_shuffled, false},
    {"rising", rising, false},
    {"falling", falling, false},
    {"all equal", all_equal, false},
    {"heavy ties", heavy_ties, false},
    {"rising ties", rising_ties, false},
    {"clustered", clustered, false},
    {"all negative", all_negative, false},
    {"subnormal", subnormal, false},
    {"every magnitude", every_magnitude, false},
    {"mostly zero", mostly_zero, false},
    {"high start", high_start, false},
    {"high stretch", high_stretch, false},
    {"high stripes", high_stripes, false},
    {"mostly NaN", mostly_nan, false},
    {"NaN and infinities", nan_and_infinities, true},
    {NULL, NULL, false},
};

const distribution *named(const char *name) {
  for (const distribution *scores = distributions; scores->name; scores++)
    if (strcmp(scores->name, name) == 0)
      return scores;
  fail_fatally("no distribution is named %s", name);
}
