/* Bringing an operand of any format and layout to shared memory, with its scales. */
#ifndef FM_GEMM_GPU_LOADER_CUH
#define FM_GEMM_GPU_LOADER_CUH

#include "gemm/gemm.h"
#include "gpu/convert.cuh"

/* The terms in a slice. Blocks of scales start at a slice or at its middle. */
constexpr int FM_GEMM_SLICE = 2 * FM_GEMM_BLOCK_STEP;
constexpr int FM_GEMM_PACKET_BYTES = 16;

/* An operand with constants precomputed on the host: as kernel arguments they take no registers. A
 * run is FM_GEMM_TILE_ROW_BYTES of a row. */
struct fm_gemm_source : fm_operand_view {
  int bits;
  int lane_shift;        /* log2 of the packets in a row of a slice */
  int run_shift_of_k;    /* log2 of the terms in a run */
  int run_stride;        /* in bytes */
  int64_t packet_stride; /* in bytes, between a thread's packets */
  bool aligned;
  int scale_size;
  int64_t scale_run_stride; /* in bytes */
  uint32_t block_factor, block_shift;

  explicit fm_gemm_source(const fm_operand_view &x)
      : fm_operand_view(x), bits(fm_format_bits(format)),
        lane_shift(__builtin_ctz(FM_GEMM_SLICE * bits / 8 / FM_GEMM_PACKET_BYTES)),
        run_shift_of_k(__builtin_ctz(FM_GEMM_TILE_ROW_BYTES * 8 / bits)),
        run_stride(tiled ? FM_GEMM_TILE_BYTES : FM_GEMM_TILE_ROW_BYTES),
        packet_stride((FM_WARP_SIZE >> lane_shift) * (tiled ? FM_GEMM_TILE_ROW_BYTES : row_stride)),
        aligned(((uintptr_t)values | group_stride | row_stride) % FM_GEMM_PACKET_BYTES == 0),
        scale_size((int)fm_dtype_size(scale_dtype)), scale_run_stride(scale_k_stride * scale_size),
        block_shift(31 + 32 - __builtin_clz(block_k - 1)) {
    block_factor = (uint32_t)fm_ceil_div((int64_t)1 << block_shift, block_k);
  }

  /* k / block_k */
  __device__ __forceinline__ uint32_t block_of(int k) const {
    return (uint32_t)((uint64_t)(uint32_t)k * block_factor >> block_shift);
  }

  /* fm_operand_scale_block_offset of term k, in bytes. */
  __device__ __forceinline__ int64_t scale_offset_of(int k) const {
    const uint32_t block = block_of(k), run = block >> run_shift;
    return run * scale_run_stride + (block - (run << run_shift)) * (uint32_t)scale_size;
  }

  /* Where term k is in a row, in bytes. */
  __device__ __forceinline__ int64_t offset_of(int k) const {
    return (int64_t)(k >> run_shift_of_k) * run_stride +
           (uint32_t)k * bits / 8 % FM_GEMM_TILE_ROW_BYTES;
  }
};

/* The rows of an operand that a CTA reads. */
struct fm_gemm_rows {
  int group, first, count;
};

/* A warp has neighbouring rows of the panel, all of one tile, and holds them as packets whatever
 * the format, of up to MOST_BITS. FINE allows NVFP4 and zero points, which take more registers. */
template <fm_dtype TYPE, int MOST_BITS, bool FINE, int ROWS, int WARPS> class fm_gemm_value_loader {
  static constexpr int WARP_ROWS = ROWS / WARPS;
  static_assert(FM_GEMM_TILE_ROWS % WARP_ROWS == 0);
  template <int BITS> static constexpr int LANES = FM_GEMM_SLICE * BITS / 8 / FM_GEMM_PACKET_BYTES;
  template <int BITS>
  static constexpr int PACKETS = (WARP_ROWS * LANES<BITS> + FM_WARP_SIZE - 1) / FM_WARP_SIZE;
  static constexpr int MOST_PACKETS = PACKETS<MOST_BITS>;
  using packet = fm_packet<4, uint8_t>;

  const fm_gemm_source &x;
  const uint8_t *start; /* of this thread's first packet of the slice at k = 0 */
  int count;            /* of its packets that are in rows which exist */
  packet packets[MOST_PACKETS];
  const uint8_t *fine_start = nullptr; /* of that packet's two scales, or its zero point */
  uint32_t fine_scales[PACKETS<4>][2];
  int zero_shift = 0; /* where in a word all of its rows have their zero points */

  /* Which of a row's packets this thread has. */
  __device__ __forceinline__ int place() const { return fm_lane() & ((1 << x.lane_shift) - 1); }

  template <int BITS, class Panel, class Eight>
  __device__ __forceinline__ void widen(Panel &to, Eight eight_at) const {
    const int row = fm_lane() / LANES<BITS>;
    const int first = fm_lane() % LANES<BITS> * (FM_GEMM_SLICE / LANES<BITS>);
    if (WARP_ROWS * LANES<BITS> < FM_WARP_SIZE && row >= WARP_ROWS)
      return;
#pragma unroll
    for (int i = 0; i < PACKETS<BITS>; i++)
#pragma unroll
      for (int word = 0; word < 4; word += BITS / 4)
        to.put(fm_warp_index() * WARP_ROWS + row + i * (FM_WARP_SIZE / LANES<BITS>),
               first + word * 32 / BITS, eight_at(&packets[i].word[word], i, word));
  }

  __device__ __forceinline__ void fetch_fine_scales(int k, int end) {
    const int block = k / FM_NVFP4_BLOCK;
    const int64_t k_stride = x.tiled ? 1 : x.fine.k_stride;
    const int64_t row_stride = x.tiled ? FM_NVFP4_RUN : x.fine.row_stride;
    const uint8_t *from =
        fine_start + (x.tiled ? block / FM_NVFP4_RUN * x.fine.k_stride + block % FM_NVFP4_RUN
                              : block * k_stride);
#pragma unroll
    for (int i = 0; i < PACKETS<4>; i++, from += FM_WARP_SIZE / LANES<4> * row_stride)
#pragma unroll
      for (int j = 0; j < 2; j++)
        fine_scales[i][j] =
            i < count && (2 * place() + j) * FM_NVFP4_BLOCK < end - k ? from[j * k_stride] : 0;
  }

  /* The products have six bits, and are normal in f16. */
  __device__ __forceinline__ fm_eight_wide widen_nvfp4(uint32_t codes, int i, int word) const {
    const float scale = fm_widen_f16((uint16_t)fm_widen_pair(fine_scales[i][word / 2]));
    fm_eight_wide wide = fm_widen_e2m1<FM_F16>(codes);
#pragma unroll
    for (uint32_t &pair : wide.word)
      pair = fm_narrow_pair(TYPE, fm_widen_f16((uint16_t)pair) * scale,
                            fm_widen_f16((uint16_t)(pair >> 16)) * scale);
    return wide;
  }

  /* A packet is in one block. Its word of zero points takes the place of its first scale. */
  __device__ __forceinline__ void fetch_zero_points(int k, int end) {
    const int first = place() * FM_GEMM_BLOCK_STEP;
    const int64_t *stride = x.zero_points.stride;
    const uint32_t *from = (const uint32_t *)fine_start + x.block_of(k + first) * stride[2];
#pragma unroll
    for (int i = 0; i < PACKETS<4>; i++, from += FM_WARP_SIZE / LANES<4> / 8 * stride[1])
      fine_scales[i][0] = i < count && first < end - k ? *from : 0;
  }

  __device__ __forceinline__ fm_eight_wide widen_from_zero_point(uint32_t codes, int i) const {
    const float zero = (float)(fine_scales[i][0] >> zero_shift & 15);
    fm_eight_wide wide;
#pragma unroll
    for (int j = 0; j < 4; j++, codes >>= 8)
      wide.word[j] =
          fm_narrow_pair(TYPE, (float)(codes & 15) - zero, (float)(codes >> 4 & 15) - zero);
    return wide;
  }

public:
  __device__ __forceinline__ fm_gemm_value_loader(const fm_gemm_source &source, fm_gemm_rows rows)
      : x(source) {
    const int row = fm_warp_index() * WARP_ROWS + (fm_lane() >> x.lane_shift);
    const int end = min(rows.count, (fm_warp_index() + 1) * WARP_ROWS);
    start = fm_operand_values_at(&x, rows.group, rows.first + row, place() * FM_GEMM_PACKET_BYTES);
    count = ((max(end - row, 0) << x.lane_shift) + FM_WARP_SIZE - 1) / FM_WARP_SIZE;
    if (FINE && x.nvfp4)
      fine_start = fm_fine_scale_at(&x, rows.group, rows.first + row, 2 * place());
    if (FINE && fm_has_zero_points(&x)) {
      fine_start = (const uint8_t *)fm_at(&x.zero_points, rows.group, (rows.first + row) / 8);
      zero_shift = (rows.first + row) % 8 * 4;
    }
  }

  __device__ __forceinline__ void fetch(int k, int end) {
    if (FINE && x.nvfp4)
      fetch_fine_scales(k, end);
    else if (FINE && fm_has_zero_points(&x))
      fetch_zero_points(k, end);
    const uint8_t *from = start + x.offset_of(k);
    if (x.aligned && end - k >= FM_GEMM_SLICE) {
#pragma unroll
      for (int i = 0; i < MOST_PACKETS; i++, from += x.packet_stride) {
        packets[i] = {};
        if (i < count)
          packets[i] = packet::load<true>(from, FM_GEMM_PACKET_BYTES);
      }
    } else {
      const int bytes = min(end - k, FM_GEMM_SLICE) * x.bits / 8 - place() * FM_GEMM_PACKET_BYTES;
#pragma unroll
      for (int i = 0; i < MOST_PACKETS; i++, from += x.packet_stride)
        packets[i] = packet::load(from, i < count ? bytes : 0);
    }
  }

  /* Past the end int4 is not zero, but meets zeros since the other operand is never int4. */
  template <class Panel> __device__ __forceinline__ void deposit(Panel &to) const {
    if (FINE && x.nvfp4)
      widen<4>(to, [this](const uint32_t *codes, int i, int word) {
        return widen_nvfp4(*codes, i, word);
      });
    else if (FINE && fm_has_zero_points(&x))
      widen<4>(to, [this](const uint32_t *codes, int i, int) {
        return widen_from_zero_point(*codes, i);
      });
    else if (x.format == FM_FORMAT_E4M3)
      widen<8>(to, [](const uint32_t *codes, int, int) {
        return fm_widen_e4m3<TYPE>(codes[0], codes[1]);
      });
    else if (x.format == FM_FORMAT_FP4)
      widen<4>(to, [](const uint32_t *codes, int, int) { return fm_widen_e2m1<TYPE>(*codes); });
    else if (x.format == FM_FORMAT_INT4)
      widen<4>(to, [](const uint32_t *codes, int, int) { return fm_widen_int4<TYPE>(*codes); });
    else if (x.format == FM_FORMAT_E5M2)
      widen<8>(to, [](const uint32_t *codes, int, int) {
        return fm_widen_e5m2<TYPE>(codes[0], codes[1]);
      });
    else if constexpr (MOST_BITS == 16)
      widen<16>(to, [](const uint32_t *codes, int, int) {
        return fm_eight_wide{{codes[0], codes[1], codes[2], codes[3]}};
      });
  }
};

/* A scale whose load is in flight. Each size has a register of its own, since a load would wait for
 * an earlier one to the same register even if only one of them runs. */
struct fm_gemm_scale_code {
  uint32_t word, half, byte;

  /* Without `exists` it is finite, and without scales 1. */
  __device__ __forceinline__ void fetch(const fm_gemm_source &x, const char *row, int k,
                                        bool exists) {
    const char *at = row + x.scale_offset_of(k);
    const int size = exists ? x.scale_size : 0;
    word = size == 4 ? *(const uint32_t *)at : size == 0 ? fm_bits_of(1) : 0;
    half = size == 2 ? *(const uint16_t *)at : 0;
    byte = size == 1 ? *(const uint8_t *)at : 0;
  }

  /* ue8m0's two ends, 2^-127 and NaN, each have the first bit of the fraction set. */
  __device__ __forceinline__ float value(fm_dtype dtype) const {
    const bool at_an_end = dtype == FM_U8 && (uint8_t)(byte + 1) < 2;
    const float shifted = fm_float_of(word | half << 16 | byte << 23 | (at_an_end ? 1 << 22 : 0));
    return dtype == FM_F16 ? fm_widen_f16((uint16_t)half) : shifted;
  }
};

/* A thread has a row of the panel. It converts a scale only on deposit, so as not to wait. */
template <int ROWS> class fm_gemm_scale_loader {
  const fm_gemm_source &x;
  const bool halves, has_row;
  const char *row;
  fm_gemm_scale_code codes[2];

public:
  __device__ __forceinline__ fm_gemm_scale_loader(const fm_gemm_source &source, fm_gemm_rows rows,
                                                  bool by_halves)
      : x(source), halves(by_halves), has_row((int)threadIdx.x < rows.count),
        row((const char *)x.scales +
            fm_operand_scale_row_offset(&x, rows.group, rows.first + threadIdx.x) * x.scale_size) {}

  __device__ __forceinline__ void fetch(int k, int end) {
    codes[0].fetch(x, row, k, has_row);
    if (halves)
      codes[1].fetch(x, row, k + FM_GEMM_BLOCK_STEP, has_row && end - k > FM_GEMM_BLOCK_STEP);
  }

  template <class Panel> __device__ __forceinline__ void deposit(Panel &to) const {
    if (threadIdx.x < ROWS)
      to.scales[0][threadIdx.x] = codes[0].value(x.scale_dtype);
    if (threadIdx.x < ROWS && halves)
      to.scales[1][threadIdx.x] = codes[1].value(x.scale_dtype);
  }
};

/* A loader for gpu/product.cuh. */
template <fm_dtype TYPE, int MOST_BITS, bool FINE, int ROWS, int WARPS> class fm_gemm_loader {
  fm_gemm_value_loader<TYPE, MOST_BITS, FINE, ROWS, WARPS> values;
  fm_gemm_scale_loader<ROWS> scales;

public:
  __device__ __forceinline__ fm_gemm_loader(const fm_gemm_source &x, fm_gemm_rows rows, bool halves)
      : values(x, rows), scales(x, rows, halves) {}

  __device__ __forceinline__ void fetch(int k, int end) {
    values.fetch(k, end);
    scales.fetch(k, end);
  }

  template <class Panel> __device__ __forceinline__ void deposit(Panel &to) const {
    values.deposit(to);
    scales.deposit(to);
  }
};

#endif
