/* Packing weights on any GPU. The CTAs with one blockIdx.x take a row of tiles and its scales, and
 * a thread moves 16 bytes at a time. Bound by memory bandwidth. */
#include "gemm/pack.h"
#include "gpu/launch.cuh"
#include "gpu/vector.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int PIECE = 16;
constexpr int ROW_PIECES = FM_GEMM_TILE_ROW_BYTES / PIECE;
constexpr int TILE_PIECES = FM_GEMM_TILE_BYTES / PIECE;
constexpr int MOST_CTAS_ACROSS = 1024;

using piece = fm_packet<PIECE / 4, uint8_t>;

/* WHOLE rows consist of whole pieces, and both operands' start on 16-byte boundaries. */
template <bool WHOLE> __global__ __launch_bounds__(THREADS) void pack(const fm_pack_problem p) {
  const int64_t group = blockIdx.x / (uint32_t)p.tiles_down;
  const int64_t tile_row = blockIdx.x % (uint32_t)p.tiles_down;
  const int64_t first = blockIdx.y * THREADS + threadIdx.x;
  const int64_t step = (int64_t)gridDim.y * THREADS;
  for (int64_t i = first; i < p.tiles_across * TILE_PIECES; i += step) {
    const int64_t row = tile_row * FM_GEMM_TILE_ROWS + i % TILE_PIECES / ROW_PIECES;
    const int64_t byte = i / TILE_PIECES * FM_GEMM_TILE_ROW_BYTES + i % ROW_PIECES * PIECE;
    piece bytes = {};
    if (row < p.rows && byte < p.row_bytes)
      bytes = piece::load<WHOLE>(fm_operand_values_at(&p.from, group, row, byte),
                                 (int)fm_min(p.row_bytes - byte, PIECE));
    bytes.store<WHOLE>(fm_pack_values_at(&p, group, row, byte), PIECE);
  }
  for (int64_t index = first; index < p.scale_count; index += step)
    fm_pack_scale(&p, group, tile_row, index);
}

uint64_t address_bits(const fm_operand_view &x) {
  return (uintptr_t)x.values | (uint64_t)x.group_stride | (uint64_t)x.row_stride;
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_pack_problem &p = *(const fm_pack_problem *)problem;
  const bool whole =
      (address_bits(p.from) | address_bits(p.to) | (uint64_t)p.row_bytes) % PIECE == 0;
  const dim3 ctas((unsigned)(p.groups * p.tiles_down),
                  (unsigned)fm_min(p.tiles_across, MOST_CTAS_ACROSS));
  return fm_launch(whole ? pack<true> : pack<false>, {ctas, THREADS, 0}, exec, p);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_gemm_pack_gpu = {"gemm_pack.gpu", FM_BACKEND_GPU, nullptr, nullptr,
                                                 run};
