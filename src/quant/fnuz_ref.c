/* The definition of conversion to and from FNUZ. */
#include "quant/fnuz.h"

static bool is_fnuz(fm_dtype dtype) { return dtype == FM_E4M3_FNUZ || dtype == FM_E5M2_FNUZ; }

static float value_of(fm_dtype dtype, uint8_t code) {
  if (!is_fnuz(dtype))
    return dtype == FM_E4M3 ? fm_e4m3_to_float(code) : fm_e5m2_to_float(code);
  const int fraction_bits = dtype == FM_E4M3_FNUZ ? 3 : 2;
  const int bias = dtype == FM_E4M3_FNUZ ? 8 : 16;
  const int exponent = (int)fm_max((code & 0x7f) >> fraction_bits, 1);
  const int steps = (code & 0x7f) - ((exponent - 1) << fraction_bits);
  const float magnitude = ldexpf((float)steps, exponent - bias - fraction_bits);
  return code == FM_FNUZ_NAN ? NAN : code & 0x80 ? -magnitude : magnitude;
}

static uint8_t convert(const fm_fnuz_problem *p, uint8_t code) {
  const fm_dtype to = p->out.dtype;
  const float factor = p->keeps_bits ? 0.5f : 1;
  const float magnitude = fabsf(value_of(p->x.dtype, code)) * factor;
  uint8_t nearest = 0;
  float largest = 0;
  for (uint8_t next = 1; next < 0x80 && isfinite(value_of(to, next)); next++) {
    const float halfway = (largest + value_of(to, next)) / 2;
    if (magnitude > halfway || (magnitude == halfway && next % 2 == 0))
      nearest = next;
    largest = value_of(to, next);
  }
  if (!isfinite(magnitude) || (magnitude > largest && !p->saturates))
    return is_fnuz(to) ? FM_FNUZ_NAN : FM_FP8_NAN;
  return nearest || !is_fnuz(to) ? (code & 0x80) | nearest : 0;
}

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_fnuz_problem *p = problem;
  uint8_t table[256];
  for (int code = 0; code < 256; code++)
    table[code] = convert(p, (uint8_t)code);
  for (int64_t row = 0; row < p->rows.count; row++, fm_checkpoint_at(row)) {
    const uint8_t *x = fm_row_at(&p->rows, &p->x, row);
    uint8_t *out = fm_row_at(&p->rows, &p->out, row);
    for (int64_t d = 0; d < p->rows.width; d++)
      out[d] = table[x[d]];
  }
  for (int64_t row = 0; row < p->scale_rows.count; row++)
    fm_fnuz_scales(p, row, 0, p->scale_rows.width);
  return FM_OK;
}

const fm_kernel fm_fnuz_reference = {
    .name = "convert_fp8.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
