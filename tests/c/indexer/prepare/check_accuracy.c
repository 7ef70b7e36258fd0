/* Prepared vectors against the header's steps in double. */
#include "fixture.h"

#include <string.h>

enum { MAX_DIM = 256 };
#define FP32_ERROR 2e-6 /* of a vector's largest element */

static void normalize(const prepare_inputs *in, double *x, int64_t dim) {
  double mean = 0;
  for (int64_t d = 0; d < dim && in->norm == FM_NORM_LAYER; d++)
    mean += x[d] / (double)dim;
  for (int64_t d = 0; d < dim; d++)
    x[d] -= mean;
  const double spread = sqrt(dot(x, x, dim) / (double)dim + (in->epsilon ? in->epsilon : 1e-6));
  for (int64_t d = 0; d < dim; d++)
    x[d] = x[d] / spread * get_or(&in->norm_weight, d, 1) + get_or(&in->norm_bias, d, 0);
}

static void rotate(const prepare_inputs *in, int64_t position, double *x, int64_t dim) {
  const int64_t pairs = in->cos.shape[1];
  const bool interleaved = in->flags & FM_PREPARE_ROPE_INTERLEAVED;
  double *rotated = in->flags & FM_PREPARE_ROPE_TRAILING ? x + dim - 2 * pairs : x;
  for (int64_t i = 0; i < pairs; i++) {
    double *a = &rotated[interleaved ? 2 * i : i],
           *b = &rotated[interleaved ? 2 * i + 1 : i + pairs];
    const double c = get(&in->cos, position * pairs + i), s = get(&in->sin, position * pairs + i);
    const double new_a = *a * c - *b * s;
    *b = *b * c + *a * s;
    *a = new_a;
  }
}

/* As a product with Sylvester's matrix. */
static void hadamard(double *x, int64_t dim) {
  double product[MAX_DIM] = {0};
  for (unsigned i = 0; i < dim; i++) {
    for (unsigned j = 0; j < dim; j++)
      product[i] += (1 - 2 * __builtin_parity(i & j)) * x[j];
    product[i] /= sqrt((double)dim);
  }
  memcpy(x, product, (size_t)dim * sizeof *x);
}

static void true_vector(const prepare_inputs *in, int64_t vector, double *x, int64_t dim) {
  const int64_t t = in->x.ndim == 3 ? vector / in->x.shape[1] : vector;
  const int64_t position = (int64_t)get_or(&in->positions, t, (double)t);
  if (is_present(&in->cos) && (position < 0 || position >= in->cos.shape[0])) {
    for (int64_t d = 0; d < dim; d++)
      x[d] = position < 0 ? 0 : NAN;
    return;
  }
  for (int64_t d = 0; d < dim; d++)
    x[d] = get(&in->x, vector * dim + d);
  if (in->norm != FM_NORM_NONE)
    normalize(in, x, dim);
  rotate(in, position, x, dim);
  if (in->flags & FM_PREPARE_HADAMARD)
    hadamard(x, dim);
}

static double largest_finite(const double *x, int64_t count) {
  double largest = 0;
  for (int64_t i = 0; i < count; i++)
    largest = isfinite(x[i]) ? fmax(largest, fabs(x[i])) : largest;
  return largest;
}

/* The most that rounding moves a number of this magnitude. */
static double half_step(format kind, double magnitude) {
  const int fraction_bits[] = {3, 1, 7};
  const double least_normal[] = {0x1p-6, 1, 0x1p-126};
  return ldexp(0.5, ilogb(fmax(magnitude, least_normal[kind])) - fraction_bits[kind]);
}

/* The elements that share a scale. */
typedef struct group {
  const vectors *got;
  int64_t first, count;
  const double *truth;
  double error; /* that fp32 may have made in each */
} group;

/* Fills in the group's scale, and returns whether it is the right one. */
static bool read_scale(const prepare_inputs *in, group g, double *scale) {
  const format kind = format_of(g.got);
  const double stored = get_or(&g.got->scales, g.first / g.count, 1);
  *scale = kind == FP4 ? ldexp(1, (int)stored - UE8M0_ONE) : stored;
  if (kind == BF16)
    return true;
  const bool rounded_up = kind == FP4 || in->flags & FM_PREPARE_POWER_OF_TWO;
  const double largest = fmax(largest_finite(g.truth, g.count), 1e-4);
  const double covered = *scale * (kind == FP4 ? 6 : 448), slack = g.error + FP32_ERROR * largest;
  return covered >= largest - slack && covered <= (largest + slack) * (rounded_up ? 2 : 1) &&
         (!rounded_up || *scale == ldexp(1, ilogb(*scale)));
}

static bool is_nan_block(group g) {
  bool zeros = true;
  for (int64_t i = 0; i < g.count / 2; i++)
    zeros &= get(&g.got->elements, g.first / 2 + i) == 0;
  return zeros && get(&g.got->scales, g.first / g.count) == UE8M0_NAN;
}

static bool expect_group(const prepare_inputs *in, group g) {
  const format kind = format_of(g.got);
  for (int64_t i = 0; i < g.count && kind == FP4; i++)
    if (!isfinite(g.truth[i]))
      return EXPECT(is_nan_block(g));
  double scale = 1;
  if (!read_scale(in, g, &scale))
    return fail("the scale at element %" PRId64 " is %g, for numbers up to %g", g.first, scale,
                largest_finite(g.truth, g.count));
  for (int64_t i = 0; i < g.count; i++) {
    const double got = unscaled_element(g.got, g.first + i) * scale, x = g.truth[i];
    const bool right = isfinite(x)
                           ? fabs(got - x) <= half_step(kind, fabs(x) / scale) * scale + g.error
                       : kind == BF16 && isinf(x) ? got == x
                                                  : isnan(got);
    if (!right)
      return fail("element %" PRId64 " is %.9g, expected %.9g", g.first + i, got, x);
  }
  return true;
}

void expect_prepared_accurately(const prepare_inputs *in) {
  const vectors got = {in->out, in->scales};
  const int64_t dim = dim_of(&got), size = format_of(&got) == FP4 ? FP4_BLOCK : dim;
  for (int64_t vector = 0; vector < element_count(&in->x) / dim; vector++) {
    double x[MAX_DIM] = {0};
    true_vector(in, vector, x, dim);
    for (int64_t d = 0; d < dim; d += size)
      if (!expect_group(in, (group){&got, vector * dim + d, size, x + d,
                                    FP32_ERROR * largest_finite(x, dim)}))
        return;
  }
}
