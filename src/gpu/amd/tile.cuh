/* gpu/tile.cuh by MFMA on waves of 64, and by WMMA on waves of 32. Lane l has row l % 16 of an
 * operand, and the run of terms that l / 16 names. The instructions leave a lane part of a column
 * of the product, so they are given its transpose, and then accumulators are laid out as left
 * operands are. */
#ifndef FM_GPU_AMD_TILE_CUH
#define FM_GPU_AMD_TILE_CUH

constexpr int FM_TILE_OWN_ROWS = 1;
constexpr bool FM_SHORT_OF_REGISTERS = FM_WARP_SIZE == 32;

namespace fm_amd {

template <class Element, int N> struct vector_of {
  typedef Element type __attribute__((vector_size(N * sizeof(Element))));
};

template <class Element, class From> FM_DEVICE auto as_vector(const From &from) {
  return __builtin_bit_cast(typename vector_of<Element, sizeof from / sizeof(Element)>::type, from);
}

FM_DEVICE int first_term() { return fm_lane() / FM_TILE * FM_TILE_VALUES; }

/* gfx11 deals a product's lines to the two halves of the wave in turn. With the right operand's
 * columns shuffled to match, each half still gets a run of them. */
FM_DEVICE int right_column() {
#ifdef __GFX11__
  return fm_lane() % 2 * 8 + fm_lane() % FM_TILE / 2;
#else
  return fm_lane() % FM_TILE;
#endif
}

FM_DEVICE fm_mma_fragment load_along(const uint16_t *line) {
  struct alignas(sizeof(fm_mma_fragment)) aligned : fm_mma_fragment {};
  return *(const aligned *)(line + first_term());
}

FM_DEVICE fm_mma_fragment load_across(const uint16_t *line, int pitch) {
  const uint16_t *terms = line + first_term() * pitch;
  fm_mma_fragment operand;
#pragma unroll
  for (int i = 0; i < FM_TILE_VALUES; i += 2)
    operand.pairs[i / 2] = terms[i * pitch] | (uint32_t)terms[(i + 1) * pitch] << 16;
  return operand;
}

#ifdef __GFX11__
/* gfx11 wants all 16 terms in both halves of the wave. Held so, q would not fit the registers. */
struct whole_row {
  uint32_t pairs[8];
};

FM_DEVICE whole_row with_other_half(const fm_mma_fragment &own) {
  whole_row row;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const uint32_t other = fm_shuffle_xor(own.pairs[i], FM_TILE);
    row.pairs[i] = first_term() ? other : own.pairs[i];
    row.pairs[i + 4] = first_term() ? own.pairs[i] : other;
  }
  return row;
}
#endif

template <fm_dtype TYPE, class Accumulator>
FM_DEVICE Accumulator multiply(const fm_mma_fragment &a, const fm_mma_fragment &b, Accumulator c) {
  using element = std::conditional_t<TYPE == FM_BF16, short, _Float16>;
#if FM_HIP_WAVE == 64
  const auto x = as_vector<element>(a), y = as_vector<element>(b);
  if constexpr (TYPE == FM_BF16)
    return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(x, y, c, 0, 0, 0);
  else
    return __builtin_amdgcn_mfma_f32_16x16x16f16(x, y, c, 0, 0, 0);
#elif defined(__GFX11__)
  const auto x = as_vector<element>(with_other_half(a)), y = as_vector<element>(with_other_half(b));
  if constexpr (TYPE == FM_BF16)
    return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(x, y, c);
  else
    return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(x, y, c);
#elif defined(__GFX12__)
  const auto x = as_vector<element>(a), y = as_vector<element>(b);
  if constexpr (TYPE == FM_BF16)
    return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(x, y, c);
  else
    return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(x, y, c);
#else /* the host's pass, whose compiler may know neither */
  return (void)as_vector<element>(a), (void)b, c;
#endif
}

} // namespace fm_amd

FM_DEVICE int fm_tile_row(int) { return fm_lane() % FM_TILE; }
FM_DEVICE int fm_tile_column(int i) { return fm_amd::first_term() + i; }
FM_DEVICE int fm_tile_owner(int) { return 0; }
FM_DEVICE int fm_tile_own_row(int) { return fm_tile_row(0); }
FM_DEVICE int fm_tile_seat() { return fm_lane() / FM_TILE; }

FM_DEVICE float fm_tile_lane_sum(const fm_mma_accumulator &tile, int) {
  float sum = tile.value[0] + tile.value[1];
#pragma unroll
  for (int i = 2; i < FM_TILE_VALUES; i += 2)
    sum += tile.value[i] + tile.value[i + 1];
  return sum;
}

template <class Combine> FM_DEVICE float fm_tile_row_reduce(float value, Combine combine) {
#pragma unroll
  for (int mask = FM_TILE; mask < FM_WARP_SIZE; mask *= 2)
    value = combine(value, fm_shuffle_xor(value, mask));
  return value;
}

FM_DEVICE fm_mma_fragment fm_tile_load_left(const uint16_t *corner, int pitch) {
  return fm_amd::load_along(corner + fm_tile_row(0) * pitch);
}
FM_DEVICE fm_mma_fragment fm_tile_load_left_transposed(const uint16_t *corner, int pitch) {
  return fm_amd::load_across(corner + fm_tile_row(0), pitch);
}
FM_DEVICE fm_mma_fragment fm_tile_load_right(const uint16_t *corner, int pitch) {
  return fm_amd::load_along(corner + fm_amd::right_column() * pitch);
}
FM_DEVICE fm_mma_fragment fm_tile_load_right_transposed(const uint16_t *corner, int pitch) {
  return fm_amd::load_across(corner + fm_amd::right_column(), pitch);
}

template <fm_dtype TYPE>
FM_DEVICE void fm_mma(fm_mma_accumulator &acc, const fm_mma_fragment &left,
                      const fm_mma_fragment &right) {
  acc = __builtin_bit_cast(fm_mma_accumulator,
                           fm_amd::multiply<TYPE>(right, left, fm_amd::as_vector<float>(acc)));
  if constexpr (FM_SHORT_OF_REGISTERS) /* or all later operands would be loaded first */
    __builtin_amdgcn_sched_barrier(0);
}

#endif
