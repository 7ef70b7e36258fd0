/* The primitives of tiles_model.h for AMX. GCC's intrinsics do not say that they touch memory. */
#ifndef FM_CPU_TILES_AMX_H
#define FM_CPU_TILES_AMX_H

#include "cpu/words.h"

FM_INLINE void fm_tiles_begin(void) {
  static const struct {
    _Alignas(64) uint8_t palette[16];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } shapes = {{1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  __asm__ volatile("ldtilecfg %0" ::"m"(shapes));
}

FM_INLINE void fm_tiles_end(void) { __asm__ volatile("tilerelease"); }

#define FM_TILE_ZERO(tile) __asm__ volatile("tilezero %tmm" #tile)
#define FM_TILE_LOAD(tile, from, stride)               \
  __asm__ volatile("tileloadd (%0,%1,4), %%tmm" #tile  \
                   : /* no outputs */                  \
                   : "r"(from), "r"((int64_t)(stride)) \
                   : "memory")
#define FM_TILE_STORE(tile, to, stride)                                                     \
  __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,4)" ::"r"(to), "r"((int64_t)(stride)) \
                   : "memory")
#define FM_TILE_DOT(c, a, b) __asm__ volatile("tdpbf16ps %tmm" #b ", %tmm" #a ", %tmm" #c)

#endif
