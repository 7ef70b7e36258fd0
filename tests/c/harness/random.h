/* Seeded random numbers. Each test starts from a seed made of its name. */
#ifndef RANDOM_H
#define RANDOM_H

#include <stdint.h>

void random_seed(uint64_t seed);
void random_seed_with_text(const char *text);

uint64_t random_bits(void);
int64_t random_between(int64_t least, int64_t most);

/* The bits at `position` of the stream that `seed` names: for drawing in parallel. */
uint64_t random_bits_at(uint64_t seed, int64_t position);

/* Turn 64 random bits into a number in [0, 1), and into a nearly standard normal one. */
double uniform_from(uint64_t bits);
double normal_from(uint64_t bits);

#endif
