/* The vector types of this instruction set. They are the compiler's generic vectors, so C's
 * operators work lane by lane, a comparison gives an fm_ivec of 0 and -1, and a cast between them
 * keeps the bits. */
#ifndef FM_CPU_LANES_H
#define FM_CPU_LANES_H

#include "core/convert.h"

#define FM_LANE_BITS __builtin_ctz(FM_LANES)

typedef float fm_vec __attribute__((vector_size(4 * FM_LANES)));
typedef int32_t fm_ivec __attribute__((vector_size(4 * FM_LANES)));
typedef uint32_t fm_uvec __attribute__((vector_size(4 * FM_LANES)));

/* Tables by e2m1 code. */
#define FM_E2M1_MAGNITUDES 0, 0.5f, 1, 1.5f, 2, 3, 4, 6
#define FM_E2M1_VALUES FM_E2M1_MAGNITUDES, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6

/* For functions that must see their caller's constants, or keep its vectors in registers. */
#if defined(__SANITIZE_ADDRESS__) || !defined(__OPTIMIZE__) /* the copies would take minutes */
#define FM_FORCE_INLINE static inline
#else
#define FM_FORCE_INLINE static inline __attribute__((always_inline))
#endif
/* Goes before a loop over an array of vectors, which stays in registers only if unrolled. */
#ifdef __clang__
#define FM_UNROLL _Pragma("clang loop unroll(full)")
#else
#define FM_UNROLL _Pragma("GCC unroll 16")
#endif

#endif
