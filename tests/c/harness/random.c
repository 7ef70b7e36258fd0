#include "random.h"

static uint64_t current_seed;
static int64_t drawn;

void random_seed(uint64_t seed) {
  current_seed = seed;
  drawn = 0;
}

void random_seed_with_text(const char *text) {
  uint64_t seed = 0;
  for (; *text; text++)
    seed = random_bits_at(seed, *text);
  random_seed(seed);
}

/* SplitMix64. */
uint64_t random_bits_at(uint64_t seed, int64_t position) {
  uint64_t bits = seed + ((uint64_t)position + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

uint64_t random_bits(void) { return random_bits_at(current_seed, drawn++); }

int64_t random_between(int64_t least, int64_t most) {
  return least + (int64_t)(random_bits() % (uint64_t)(most - least + 1));
}

double uniform_from(uint64_t bits) { return (double)(bits >> 11) * 0x1p-53; }

/* A sum of four uniform numbers, whose variance is 1/3. */
double normal_from(uint64_t bits) {
  const uint64_t sum =
      (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
  return ((double)sum * 0x1p-16 - 2) * 1.7320508075688772;
}
