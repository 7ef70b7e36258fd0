/* Dequantization on any GPU. A thread writes 16 bytes of each of four neighbouring rows, whose
 * column-major scales are neighbours too, and its loads are all in flight together. Bound by memory
 * bandwidth. Rows that do not come in such aligned pieces go an element at a time. */
#include "gpu/convert.cuh"
#include "gpu/divisor.cuh"
#include "gpu/launch.cuh"
#include "gpu/numeric.cuh"
#include "quant/dequantize.h"

namespace {

constexpr int THREADS = 256;
constexpr int ROWS = 4;

struct tiling {
  fm_divisor columns, bands; /* of threads, in a matrix */
  fm_divisor block_rows, block_k;
};

/* N elements as stored. */
template <fm_format FORMAT, int N> struct values {
  static constexpr int BITS = FORMAT == FM_FORMAT_BF16 || FORMAT == FM_FORMAT_F16 ? 16
                              : FORMAT <= FM_FORMAT_E5M2                          ? 8
                                                                                  : 4;
  using packet = fm_packet<(N * BITS + 31) / 32, uint8_t>;
  packet codes;

  FM_DEVICE values load(const uint8_t *row, uint32_t k) {
    const uint8_t *from = row + (uint64_t)k * BITS / 8;
    if constexpr (N * BITS <= 8)
      return {{{(uint32_t)*from >> k * BITS % 8}}};
    else if constexpr (N * BITS == 16)
      return {{{*(const uint16_t *)from}}};
    else
      return {packet::template load<true>(from, 0)};
  }

  __device__ __forceinline__ float operator[](int i) const {
    const uint32_t word = codes.word[i * BITS / 32];
    const int shift = i * BITS % 32;
    if constexpr (FORMAT == FM_FORMAT_E4M3)
      return fm_widen_f16((uint16_t)(fm_widen_pair(word >> (shift & 16)) >> i % 2 * 16));
    else if constexpr (FORMAT == FM_FORMAT_E5M2)
      return fm_widen_f16((uint16_t)(word >> shift << 8));
    else if constexpr (FORMAT == FM_FORMAT_BF16)
      return fm_float_of(word >> shift << 16);
    else if constexpr (FORMAT == FM_FORMAT_F16)
      return fm_widen_f16((uint16_t)(word >> shift));
    else if constexpr (FORMAT == FM_FORMAT_FP4) /* in f32's fields it is 2^-126 of its value */
      return fm_float_of((uint32_t)((int32_t)(word << (28 - shift)) >> 6) & 0x81c00000) * 0x1p126f;
    else
      return fm_float_of((word >> shift & 15) | fm_bits_of(0x1p23f)) - (0x1p23f + 8);
  }
};

/* Branches on the dtype once, so that no load waits for another. */
template <fm_format FORMAT>
FM_DEVICE fm_lane_floats<ROWS> load_scales(const fm_operand_view &x,
                                           const int64_t (&offsets)[ROWS]) {
  const auto each = [&](auto load) {
    fm_lane_floats<ROWS> scales;
#pragma unroll
    for (int i = 0; i < ROWS; i++)
      scales.at[i] = load(offsets[i]);
    return scales;
  };
  if (FORMAT == FM_FORMAT_FP4 && x.scale_dtype == FM_E4M3)
    return each([&](int64_t at) {
      return fm_widen_f16((uint16_t)fm_widen_pair(((const uint8_t *)x.scales)[at]));
    });
  switch (x.scale_dtype) {
  case FM_F32:
    return each([&](int64_t at) { return ((const float *)x.scales)[at]; });
  case FM_BF16:
    return each([&](int64_t at) { return fm_bf16_to_float(((const uint16_t *)x.scales)[at]); });
  case FM_F16:
    return each([&](int64_t at) { return fm_widen_f16(((const uint16_t *)x.scales)[at]); });
  case FM_U8: /* 255 makes an infinity, and 0 a zero where 2^-127 should be */
    return each([&](int64_t at) {
      const uint32_t bits = ((const uint8_t *)x.scales)[at] << 23;
      return fm_finite_or_nan(fm_float_of(max(bits, 0x400000u)));
    });
  default:
    return each([](int64_t) { return 1.0f; });
  }
}

/* Four f32, eight of a 16-bit type, or one of any. */
template <int N, class Element> FM_DEVICE void store(fm_dtype dtype, void *to, Element element) {
  if constexpr (N == 1) {
    if (dtype == FM_F32)
      *(uint32_t *)to = fm_result_bits(element(0));
    else
      *(uint16_t *)to = (uint16_t)fm_narrow_pair(dtype, element(0), 0);
  } else {
    fm_packet<4, uint8_t> words;
#pragma unroll
    for (int j = 0; j < 4; j++)
      if constexpr (N == 4)
        words.word[j] = fm_result_bits(element(j));
      else
        words.word[j] = fm_narrow_pair(dtype, element(2 * j), element(2 * j + 1));
    words.store<true>((uint8_t *)to, 0);
  }
}

template <fm_format FORMAT, int N>
__global__ __launch_bounds__(THREADS) void dequantize(const fm_dequantize_problem p,
                                                      const tiling t) {
  int64_t group = (int64_t)blockIdx.x * THREADS + threadIdx.x;
  const int k = (int)t.columns.split(group) * N;
  const int first_row = (int)t.bands.split(group) * ROWS;
  if (group >= p.groups)
    return;
  const uint8_t *matrix = p.x.values + group * p.x.group_stride;
  const int block = (int)t.block_k.quotient(k);
  const int64_t first_scale = group * p.x.scale_group_stride + block * p.x.scale_k_stride;
  values<FORMAT, N> pieces[ROWS];
  int64_t offsets[ROWS];
  float global_scales[ROWS], shifts[ROWS];
#pragma unroll
  for (int i = 0; i < ROWS; i++) {
    const uint32_t row = min(first_row + i, (int)p.rows - 1);
    pieces[i] = values<FORMAT, N>::load(matrix + row * p.x.row_stride, k);
    offsets[i] = first_scale + (uint32_t)t.block_rows.quotient(row) * p.x.scale_row_stride;
    global_scales[i] = FORMAT == FM_FORMAT_FP4 ? fm_float_or(&p.global_scale, group, row, 1) : 1;
    shifts[i] = FORMAT == FM_FORMAT_INT4 ? (float)(8 - fm_zero_point(&p.x, group, row, block)) : 0;
  }
  const fm_lane_floats<ROWS> scales = load_scales<FORMAT>(p.x, offsets);

  char *to = (char *)fm_at(&p.out, group, first_row) + (int64_t)k * p.out.element_size;
  const int64_t step = p.out.stride[1] * p.out.element_size;
  const auto store_as = [&](fm_dtype dtype) {
#pragma unroll
    for (int i = 0; i < ROWS; i++)
      if (first_row + i < p.rows)
        store<N>(dtype, to + i * step, [&](int j) {
          const float value = FORMAT == FM_FORMAT_INT4 ? pieces[i][j] + shifts[i] : pieces[i][j];
          const float x = fm_rounded_product(value, scales.at[i]);
          return FORMAT == FM_FORMAT_FP4 ? fm_rounded_product(x, global_scales[i]) : x;
        });
  };
  if (N == 4 || (N == 1 && p.out.dtype == FM_F32))
    store_as(FM_F32);
  else if (p.out.dtype == FM_F16)
    store_as(FM_F16);
  else
    store_as(FM_BF16);
}

template <int N> auto kernel_for(fm_format format) {
  switch (format) {
  case FM_FORMAT_E4M3:
    return dequantize<FM_FORMAT_E4M3, N>;
  case FM_FORMAT_E5M2:
    return dequantize<FM_FORMAT_E5M2, N>;
  case FM_FORMAT_BF16:
    return dequantize<FM_FORMAT_BF16, N>;
  case FM_FORMAT_F16:
    return dequantize<FM_FORMAT_F16, N>;
  case FM_FORMAT_FP4:
    return dequantize<FM_FORMAT_FP4, N>;
  default:
    return dequantize<FM_FORMAT_INT4, N>;
  }
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_dequantize_problem &p = *(const fm_dequantize_problem *)problem;
  const int n = 16 / p.out.element_size;
  const uint64_t starts = (uintptr_t)p.x.values | p.x.group_stride | p.x.row_stride;
  const bool in_pieces = p.width % n == 0 && fm_rows_aligned(&p.out, 2, 16) &&
                         starts % fm_format_bytes(p.x.format, n) == 0;
  const tiling t = {fm_divisor::of(in_pieces ? p.width / n : p.width),
                    fm_divisor::of(fm_ceil_div(p.rows, ROWS)), fm_divisor::of(p.x.block_rows),
                    fm_divisor::of(p.x.block_k)};
  const auto kernel = !in_pieces ? kernel_for<1>(p.x.format)
                      : n == 4   ? kernel_for<4>(p.x.format)
                                 : kernel_for<8>(p.x.format);
  const int64_t ctas = fm_ceil_div(p.groups * t.bands.value * t.columns.value, THREADS);
  return fm_launch(kernel, {dim3((unsigned)ctas), THREADS, 0}, exec, p, t);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_dequantize_gpu = {"dequantize.gpu", FM_BACKEND_GPU, nullptr,
                                                  nullptr, run};
