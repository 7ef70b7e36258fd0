#include "compare.h"

#include "placement.h"
#include "scope.h"
#include "tensor.h"
#include "test.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

enum { SAMPLES = 4, EXTRA_TYPICAL_ELEMENTS = 8 };

/* The wrong elements of one tensor. */
typedef struct mismatches {
  const fm_tensor *tensor;
  int64_t count;
  int64_t least[FM_MAX_DIMS], most[FM_MAX_DIMS]; /* the box that holds them all */
  char samples[600];
} mismatches;

#define APPEND(text, ...) snprintf((text) + strlen(text), sizeof(text) - strlen(text), __VA_ARGS__)

static bool is_poison(const fm_tensor *tensor, int64_t index) {
  const size_t size = fm_dtype_size(tensor->dtype);
  const uint8_t *bytes = (uint8_t *)tensor->data + (size_t)index * size;
  for (size_t i = 0; i < size; i++)
    if (bytes[i] != OUTPUT_POISON)
      return false;
  return true;
}

static void note(mismatches *wrong, int64_t index, double expected) {
  const fm_tensor *tensor = wrong->tensor;
  int64_t at[FM_MAX_DIMS] = {0};
  int64_t rest = index;
  for (int d = tensor->ndim - 1; d >= 0; rest /= tensor->shape[d--]) {
    at[d] = rest % tensor->shape[d];
    wrong->least[d] = wrong->count ? min(wrong->least[d], at[d]) : at[d];
    wrong->most[d] = max(wrong->most[d], at[d]);
  }
  if (wrong->count++ >= SAMPLES)
    return;
  APPEND(wrong->samples, "\n       ");
  for (int d = 0; d < tensor->ndim; d++)
    APPEND(wrong->samples, "[%" PRId64 "]", at[d]);
  APPEND(wrong->samples, " got %.10g%s, expected %.10g", get(tensor, index),
         is_poison(tensor, index) ? " (poison)" : "", expected);
}

static bool report(const mismatches *wrong, const char *name, const char *what) {
  if (!wrong->count)
    return true;
  char box[200] = "";
  for (int d = 0; d < wrong->tensor->ndim; d++)
    APPEND(box, "[%" PRId64 "..%" PRId64 " of %" PRId64 "]", wrong->least[d], wrong->most[d],
           wrong->tensor->shape[d]);
  return fail("%s: %" PRId64 " %s, within %s%s", name, wrong->count, what, box, wrong->samples);
}

static bool expect_same(const char *name, const fm_tensor *got, const fm_tensor *expected,
                        bool any_nan) {
  const int64_t count = element_count(got);
  if (count == 0 || memcmp(got->data, expected->data, byte_count(got)) == 0)
    return true;
  const size_t size = fm_dtype_size(got->dtype);
  mismatches wrong = {.tensor = got};
  for (int64_t i = 0; i < count; i++)
    if (memcmp((char *)got->data + i * size, (char *)expected->data + i * size, size) != 0 &&
        !(any_nan && isnan(get(got, i)) && isnan(get(expected, i))))
      note(&wrong, i, get(expected, i));
  return report(&wrong, name, "elements differ");
}

bool expect_same_bits(const char *name, const fm_tensor *got, const fm_tensor *expected) {
  return expect_same(name, got, expected, false);
}

bool expect_same_values(const char *name, const fm_tensor *got, const fm_tensor *expected) {
  return expect_same(name, got, expected, true);
}

double poisoned_f32(void) {
  float poison;
  memset(&poison, OUTPUT_POISON, sizeof poison);
  return poison;
}

static int64_t run_count(const fm_tensor *tensor) {
  return element_count(tensor) / max(tensor->shape[tensor->ndim - 1], 1);
}

truth truth_for(const fm_tensor *tensor) {
  return (truth){scope_alloc((size_t)element_count(tensor) * sizeof(double)),
                 scope_alloc((size_t)run_count(tensor) * sizeof(double))};
}

/* 0 or infinity where only one value will do. */
static double distance(double got, double expected) {
  if (got == expected || (isnan(got) && isnan(expected)))
    return 0;
  const bool measurable = isfinite(got) && isfinite(expected) && expected != poisoned_f32();
  return measurable ? fabs(got - expected) : INFINITY;
}

/* The relative error of one run, and in `worst` the index that adds most to it. */
static double run_error(const fm_tensor *got, truth expected, int64_t run, int64_t *worst) {
  const int64_t width = got->shape[got->ndim - 1];
  if (expected.typical[run] == NOT_SAMPLED) {
    for (*worst = run * width; *worst < (run + 1) * width; ++*worst)
      if (!isfinite(get(got, *worst)) || is_poison(got, *worst))
        return INFINITY;
    return 0;
  }
  double norm = EXTRA_TYPICAL_ELEMENTS * expected.typical[run] * expected.typical[run];
  double error = 0, largest = 0;
  for (int64_t i = run * width; i < (run + 1) * width; i++) {
    const double value = expected.values[i];
    const double off = distance(get(got, i), value);
    if (isfinite(value) && value != poisoned_f32())
      norm += value * value;
    if (off > FLT_MIN) /* a result may underflow */
      error += off * off;
    if (off > largest) {
      largest = off;
      *worst = i;
    }
  }
  return error == 0 ? 0 : sqrt(error / norm);
}

bool expect_close_rows(const char *name, const fm_tensor *got, truth expected, double tolerance) {
  mismatches wrong = {.tensor = got};
  double largest = 0;
  for (int64_t run = 0; run < run_count(got); run++) {
    int64_t worst = 0;
    const double error = run_error(got, expected, run, &worst);
    largest = fmax(largest, error);
    if (!(error <= tolerance))
      note(&wrong, worst, expected.values[worst]);
  }
  char what[120];
  snprintf(what, sizeof what,
           "rows have a relative error over %g, up to %.3g; their worst elements", tolerance,
           largest);
  return report(&wrong, name, what);
}

bool expect_close_elements(const char *name, const fm_tensor *got, const double *expected,
                           double tolerance) {
  mismatches wrong = {.tensor = got};
  for (int64_t i = 0; i < element_count(got); i++) {
    const double off = distance(get(got, i), expected[i]);
    if (isinf(off) || off > tolerance * fmax(1, fabs(expected[i])))
      note(&wrong, i, expected[i]);
  }
  return report(&wrong, name, "elements are too far off");
}
