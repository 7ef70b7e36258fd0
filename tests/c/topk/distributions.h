/* Scores that have broken selection kernels, or that defeat a guessed threshold. */
#ifndef TOPK_DISTRIBUTIONS_H
#define TOPK_DISTRIBUTIONS_H

#include <stdbool.h>
#include <stdint.h>

typedef struct distribution {
  const char *name;
  double (*score)(int64_t position, int64_t keys);
  bool has_infinities;
} distribution;

extern const distribution distributions[]; /* ends with a NULL name */
const distribution *named(const char *name);

#endif
