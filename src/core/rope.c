#include "core/rope.h"

#include "core/status.h"

#include <inttypes.h>

fm_status fm_check_rope_tables(fm_checker *checker, const fm_rope_rule *rule) {
  fm_dim rows = FM_DIM("P", 0, INT32_MAX);
  fm_dim pairs = FM_DIM("R / 2", 1, INT32_MAX);
  const fm_tensor_rule rules[] = {
      {"cos", rule->cos, rule->cos_view, FM_WIDE_FLOATS, FM_DENSE_ROWS, {&rows, &pairs}},
      {"sin", rule->sin, rule->sin_view, FM_TYPE(rule->cos->dtype), FM_DENSE_ROWS, {&rows, &pairs}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  if (2 * pairs.size > rule->dim)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "cos: expected shape [P, R / 2] with R at most D = %d, got R = %" PRId64,
                   rule->dim, 2 * pairs.size);
  *rule->table_rows = (int32_t)rows.size;
  *rule->rope_dim = 2 * (int32_t)pairs.size;
  return FM_OK;
}

fm_status fm_check_rope_positions(fm_checker *checker, const fm_tensor *positions, fm_dim *t,
                                  int32_t table_rows, fm_view *view) {
  const uint32_t flags = FM_OPTIONAL | FM_SPLIT_ROWS;
  const fm_tensor_rule rule = {"positions", positions, view, FM_INDICES, flags, {t}};
  FM_TRY(fm_check_tensors(checker, &rule, 1));
  if (!fm_is_given(positions) && t->groups > 1)
    return fm_fail(FM_INVALID_ARGUMENT, "positions: expected a tensor, as x is a batch, got none");
  if (!fm_is_given(positions) && t->size > table_rows)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "cos: expected a row for each of the %" PRId64
                   " tokens unless positions is given, got %d",
                   t->size, table_rows);
  return FM_OK;
}

void fm_rope_rotate(const fm_view *cos, const fm_view *sin, int32_t position, int32_t rope_dim,
                    bool interleaved, float sign, float *x) {
  const int32_t pairs = rope_dim / 2;
  for (int32_t i = 0; i < pairs; i++) {
    const int32_t first = interleaved ? 2 * i : i;
    const int32_t second = first + (interleaved ? 1 : pairs);
    const float cosine = fm_float_or(cos, position, i, 0);
    const float sine = sign * fm_float_or(sin, position, i, 0);
    const float a = x[first];
    const float b = x[second];
    x[first] = fmaf(a, cosine, -(b * sine));
    x[second] = fmaf(b, cosine, a * sine);
  }
}
