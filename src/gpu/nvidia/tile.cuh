/* gpu/tile.cuh by mma.sync. Four neighbouring lanes share two rows. */
#ifndef FM_GPU_NVIDIA_TILE_CUH
#define FM_GPU_NVIDIA_TILE_CUH

constexpr int FM_TILE_OWN_ROWS = 2;
constexpr bool FM_SHORT_OF_REGISTERS = false;

FM_DEVICE int fm_tile_owner(int i) { return i / 2 % 2; }
FM_DEVICE int fm_tile_own_row(int own) { return fm_tile_row(2 * own); }
FM_DEVICE int fm_tile_seat() { return fm_lane() % 4; }

template <class Combine> FM_DEVICE float fm_tile_row_reduce(float value, Combine combine) {
  return fm_warp_reduce(value, combine, 4);
}

FM_DEVICE float fm_tile_lane_sum(const fm_mma_accumulator &tile, int own) {
  const float *v = &tile.value[2 * own];
  return (v[0] + v[1]) + (v[4] + v[5]);
}

FM_DEVICE int fm_tile_row(int i) { return fm_lane() / 4 + (i & 2) * 4; }
FM_DEVICE int fm_tile_column(int i) { return fm_lane() % 4 * 2 + (i & 1) + (i & 4) * 2; }

template <bool TRANSPOSE> FM_DEVICE fm_mma_fragment fm_load_matrices(const void *lane_row) {
  const uint32_t address = (uint32_t)__cvta_generic_to_shared(lane_row);
  fm_mma_fragment m;
  if constexpr (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.pairs[0]), "=r"(m.pairs[1]), "=r"(m.pairs[2]), "=r"(m.pairs[3])
                 : "r"(address)
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.pairs[0]), "=r"(m.pairs[1]), "=r"(m.pairs[2]), "=r"(m.pairs[3])
                 : "r"(address)
                 : "memory");
  return m;
}

FM_DEVICE fm_mma_fragment fm_tile_load_left(const uint16_t *corner, int pitch) {
  return fm_load_matrices<false>(&corner[fm_lane() % 16 * pitch + fm_lane() / 16 * 8]);
}
FM_DEVICE fm_mma_fragment fm_tile_load_left_transposed(const uint16_t *corner, int pitch) {
  const int lane = fm_lane();
  return fm_load_matrices<true>(&corner[(lane % 8 + lane / 16 * 8) * pitch + (lane & 8)]);
}
FM_DEVICE fm_mma_fragment fm_tile_load_right(const uint16_t *corner, int pitch) {
  const int lane = fm_lane();
  return fm_load_matrices<false>(&corner[(lane % 8 + lane / 16 * 8) * pitch + (lane & 8)]);
}
FM_DEVICE fm_mma_fragment fm_tile_load_right_transposed(const uint16_t *corner, int pitch) {
  return fm_load_matrices<true>(&corner[fm_lane() % 16 * pitch + fm_lane() / 16 * 8]);
}

#define FM_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "    \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

template <fm_dtype TYPE>
FM_DEVICE void fm_mma(fm_mma_accumulator &acc, const fm_mma_fragment &left,
                      const fm_mma_fragment &right) {
#pragma unroll
  for (int half = 0; half < 2; half++) {
    float *d = &acc.value[4 * half];
    const uint32_t *a = left.pairs;
    const uint32_t *b = &right.pairs[2 * half];
    if constexpr (TYPE == FM_BF16)
      FM_MMA("bf16");
    else
      FM_MMA("f16");
  }
}

#undef FM_MMA

#endif
