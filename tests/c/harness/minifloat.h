/* bf16, f16 and e4m3 from their definitions, sharing no code with the library's conversions. */
#ifndef MINIFLOAT_H
#define MINIFLOAT_H

#include <fulmen.h>

/* Rounds to nearest, ties to even. e4m3 saturates, and has NaN in place of the infinities. */
uint32_t minifloat_encode(fm_dtype dtype, double value);
double minifloat_decode(fm_dtype dtype, uint32_t code);

#endif
