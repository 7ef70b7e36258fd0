/* gpu/warp.cuh on AMD's GPUs. The general permute takes an address and a trip through the shared
 * memory's crossbar. DPP, within a row of 16 lanes, and permlanex16, between two rows, take
 * neither, and ds_swizzle takes only the trip. */
#ifndef FM_GPU_AMD_WARP_CUH
#define FM_GPU_AMD_WARP_CUH

namespace fm_amd {

constexpr int ROW = 16;

/* DPP's controls. */
enum {
  QUAD_XOR_1 = 0xb1,
  QUAD_XOR_2 = 0x4e,
  QUAD_XOR_3 = 0x1b,
  ROW_SHIFT_RIGHT = 0x110,
  ROW_ROTATE_RIGHT = 0x120,
  ROW_MIRROR = 0x140,
  ROW_HALF_MIRROR = 0x141,
  ROW_XOR = 0x160 /* with waves of 32 */
};

/* Gives 0 to a lane whose source is outside its row. */
template <int CONTROL> FM_DEVICE int dpp(int word) {
  return __builtin_amdgcn_update_dpp(0, word, CONTROL, 0xf, 0xf, true);
}

template <int MASK> FM_DEVICE int word_from_lane_xor(int word) {
#if FM_HIP_WAVE == 32
  constexpr uint32_t WITHIN = MASK % ROW * 0x11111111u;
  if constexpr (MASK < ROW)
    return dpp<ROW_XOR + MASK>(word);
  else
    return (int)__builtin_amdgcn_permlanex16(0, word, 0x76543210 ^ WITHIN, 0xfedcba98 ^ WITHIN,
                                             false, true);
#else
  constexpr int CONTROL = MASK == 1    ? QUAD_XOR_1
                          : MASK == 2  ? QUAD_XOR_2
                          : MASK == 3  ? QUAD_XOR_3
                          : MASK == 7  ? ROW_HALF_MIRROR
                          : MASK == 8  ? ROW_ROTATE_RIGHT + 8
                          : MASK == 15 ? ROW_MIRROR
                                       : 0;
  if constexpr (CONTROL != 0)
    return dpp<CONTROL>(word);
  else
    return __builtin_amdgcn_ds_swizzle(word, MASK << 10 | 0x1f);
#endif
}

/* Those instructions hold their pattern, so they serve only a mask that the compiler knows. */
template <int... MASKS> FM_DEVICE int word_from_lane_xor(int word, int mask) {
  if (FM_IS_CONSTANT(mask) &&
      ((mask == MASKS && (word = word_from_lane_xor<MASKS>(word), true)) || ...))
    return word;
  return __builtin_amdgcn_ds_bpermute(4 * (fm_lane() ^ mask), word);
}

template <class T, class Move> FM_DEVICE T by_words(T value, Move move) {
  static_assert(sizeof value % 4 == 0);
  int words[sizeof value / 4];
  __builtin_memcpy(words, &value, sizeof value);
#pragma unroll
  for (int &word : words)
    word = move(word);
  __builtin_memcpy(&value, words, sizeof value);
  return value;
}

/* Tells the compiler that all lanes agree, which moves what follows to scalar registers. */
template <class T, class Combine> FM_DEVICE T reduce_to_scalar(T value, Combine combine) {
  return (T)__builtin_amdgcn_readfirstlane((int)fm_warp_reduce(value, combine));
}

} // namespace fm_amd

FM_DEVICE int fm_warp_index() {
#ifdef __HIP_DEVICE_COMPILE__ /* which would not see that it is a scalar */
  return __builtin_amdgcn_readfirstlane((int)(threadIdx.x / FM_WARP_SIZE));
#else
  return (int)(threadIdx.x / FM_WARP_SIZE);
#endif
}

template <class T> FM_DEVICE T fm_warp_uniform(T value) {
  return fm_amd::by_words(value, [](int word) { return __builtin_amdgcn_readfirstlane(word); });
}

template <class T> FM_DEVICE T fm_shuffle(T value, int lane) {
  return fm_amd::by_words(value, [lane](int word) -> int {
    return FM_IS_CONSTANT(lane) ? __builtin_amdgcn_readlane(word, lane)
                                : __builtin_amdgcn_ds_bpermute(4 * lane, word);
  });
}

template <class T> FM_DEVICE T fm_shuffle_xor(T value, int mask) {
  return fm_amd::by_words(value, [mask](int word) {
    return fm_amd::word_from_lane_xor<1, 2, 3, 4, 7, 8, 15, 16, 31>(word, mask);
  });
}

FM_DEVICE void fm_warp_sync() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

FM_DEVICE fm_lane_mask fm_ballot(bool condition) {
#if FM_HIP_WAVE == 32
  return __builtin_amdgcn_ballot_w32(condition);
#else
  return __builtin_amdgcn_ballot_w64(condition);
#endif
}

FM_DEVICE bool fm_warp_any(bool condition) { return fm_ballot(condition) != 0; }

/* One iteration for each value that some lane has. */
FM_DEVICE fm_lane_mask fm_lanes_with(int value) {
  fm_lane_mask own = 0;
  for (fm_lane_mask left = fm_ballot(true); left;) {
    const bool matches = value == (int)__builtin_amdgcn_readlane(value, __builtin_ctzll(left));
    const fm_lane_mask alike = fm_ballot(matches);
    own = matches ? alike : own;
    left &= ~alike;
  }
  return own;
}

FM_DEVICE int fm_warp_sum(int value) { return fm_amd::reduce_to_scalar(value, fm_plus{}); }
FM_DEVICE uint32_t fm_warp_min(uint32_t value) {
  return fm_amd::reduce_to_scalar(value, fm_minimum{});
}
FM_DEVICE uint32_t fm_warp_max(uint32_t value) {
  return fm_amd::reduce_to_scalar(value, fm_maximum{});
}

FM_DEVICE int fm_warp_scan(int value) {
  using namespace fm_amd;
  value += dpp<ROW_SHIFT_RIGHT + 1>(value);
  value += dpp<ROW_SHIFT_RIGHT + 2>(value);
  value += dpp<ROW_SHIFT_RIGHT + 4>(value);
  value += dpp<ROW_SHIFT_RIGHT + 8>(value);
  int earlier_rows = 0;
#pragma unroll
  for (int last = ROW - 1; last < FM_WARP_SIZE - 1; last += ROW) {
    const int row = __builtin_amdgcn_readlane(value, last);
    earlier_rows += fm_lane() > last ? row : 0;
  }
  return value + earlier_rows;
}

#endif
