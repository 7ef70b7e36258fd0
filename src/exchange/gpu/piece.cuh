/* A warp's piece of a row and of its scales, between a read and the writes. */
#ifndef FM_EXCHANGE_GPU_PIECE_CUH
#define FM_EXCHANGE_GPU_PIECE_CUH

#include "exchange/gpu/round.cuh"
#include "moe/permute.h"

/* Where a row is, in a tensor or in the mail. */
struct fm_row_place {
  char *values, *scales;
  int64_t scale_step; /* in bytes */

  FM_DEVICE fm_row_place unscaled(void *row) { return {(char *)row, (char *)row, 0}; }

  FM_DEVICE fm_row_place in_mail(const fm_round &round, const char *row, int scale_size) {
    return {(char *)row, (char *)row + round.scales_at, scale_size};
  }

  FM_DEVICE fm_row_place in_matrix(const fm_view &values, const fm_view &scales, int row) {
    return {(char *)fm_at(&values, row, 0), (char *)fm_at(&scales, row, 0),
            scales.stride[1] * scales.element_size};
  }
};

constexpr int FM_PIECE_PACKETS = 4; /* of each lane */
constexpr int FM_PACKET_BYTES = 16;
constexpr int FM_PIECE_BYTES = FM_PIECE_PACKETS * FM_WARP_SIZE * FM_PACKET_BYTES;

static inline fm_cut fm_cut_for_copies(const fm_exchange &exchange, int64_t rows) {
  const int64_t pieces = fm_max(fm_ceil_div(exchange.round.value_bytes, FM_PIECE_BYTES),
                                fm_ceil_div(exchange.scales, FM_WARP_SIZE));
  return {(int)rows, (int)fm_max(pieces, 1)};
}

static inline bool fm_has_whole_packets(const fm_exchange &exchange, const fm_view &rows,
                                        int outer_dims) {
  return exchange.round.value_bytes % FM_PACKET_BYTES == 0 &&
         fm_rows_aligned(&rows, outer_dims, FM_PACKET_BYTES);
}

/* WHOLE requires fm_has_whole_packets. Otherwise bytes move one at a time. */
template <bool WHOLE> class fm_piece {
  using packet = std::conditional_t<WHOLE, uint4, uint8_t>;
  static constexpr int STEP = FM_WARP_SIZE * sizeof(packet);
  static constexpr int HELD = WHOLE ? FM_PIECE_PACKETS : 0;

  const char *from;
  int first, end; /* in bytes: this lane's, and the piece's */
  int scale_index;
  fm_dtype scale_dtype;
  uint4 packets[FM_PIECE_PACKETS];
  float scale = 0; /* or a byte */

public:
  __device__ __forceinline__ fm_piece(const fm_exchange &exchange, fm_row_place row, int piece,
                                      fm_dtype dtype_of_scales)
      : from(row.values), scale_index(piece * FM_WARP_SIZE + fm_lane()),
        scale_dtype(dtype_of_scales) {
    const int64_t bytes = exchange.round.value_bytes;
    const int start = (int)fm_min((int64_t)piece * FM_PIECE_BYTES, bytes);
    first = start + fm_lane() * (int)sizeof(packet);
    end = min(start + FM_PIECE_BYTES, (int)bytes);
#pragma unroll
    for (int i = 0; i < HELD; i++)
      if (first + i * STEP < end)
        packets[i] = *(const uint4 *)(from + first + i * STEP);
    if (scale_index < exchange.scales)
      fm_permute_copy_scale(&scale, row.scales + scale_index * row.scale_step, scale_dtype);
    else
      scale_index = -1;
  }

  __device__ __forceinline__ void store(fm_row_place row) const {
#pragma unroll
    for (int i = 0; i < HELD; i++)
      if (first + i * STEP < end)
        *(uint4 *)(row.values + first + i * STEP) = packets[i];
    for (int at = first; !WHOLE && at < end; at += STEP)
      row.values[at] = from[at];
    if (scale_index >= 0)
      fm_permute_copy_scale(row.scales + scale_index * row.scale_step, &scale, scale_dtype);
  }
};

#endif
