/* How the GPU kernels that move activations divide them: a warp takes a piece of one row, and a
 * lane some neighbouring elements of that. */
#ifndef FM_MOE_BLOCK_CUH
#define FM_MOE_BLOCK_CUH

#include "gpu/convert.cuh"
#include "gpu/launch.cuh"
#include "moe/swiglu.h"
#include "quant/quantize.h"

constexpr int FM_PIECE_THREADS = 256;
constexpr int FM_PIECE_WARPS = FM_PIECE_THREADS / FM_WARP_SIZE;

/* A warp for each piece, up to `most` CTAs, launched with PDL. */
static inline fm_grid fm_piece_grid(int64_t pieces, int64_t most = 1 << 22) {
  return {dim3((unsigned)fm_min(fm_ceil_div(pieces, FM_PIECE_WARPS), most)), FM_PIECE_THREADS, 0,
          true};
}

FM_DEVICE int64_t fm_first_piece() { return blockIdx.x * FM_PIECE_WARPS + fm_warp_index(); }
FM_DEVICE int64_t fm_piece_step() { return gridDim.x * FM_PIECE_WARPS; }

/* A lane's share of a block that is quantized. */
constexpr int FM_LANE_ACTIVATIONS = 16;

struct fm_lane_block {
  fm_packet<FM_LANE_ACTIVATIONS / 4, uint8_t> codes;
  float scale;

  /* The whole warp calls this, with zeros past the row's end. */
  FM_DEVICE fm_lane_block encode(const fm_lane_floats<FM_LANE_ACTIVATIONS> &x, bool power_of_two) {
    const float amax =
        fm_warp_reduce(x.largest_finite(), fm_maximum{}, FM_ACTIVATION_BLOCK / FM_LANE_ACTIVATIONS);
    const float scale = fm_quantize_scale(amax, power_of_two);
    return {x.to_e4m3(1.0f / scale), scale};
  }

  /* As elements `first` and on of a row of `width`, whose scales lie `step` apart. */
  __device__ __forceinline__ void store(void *row, void *scales, int64_t step, int first,
                                        int width) const {
    codes.store((uint8_t *)row + first, width - first);
    if (first % FM_ACTIVATION_BLOCK == 0 && first < width)
      ((float *)scales)[first / FM_ACTIVATION_BLOCK * step] = scale;
  }
};

#endif
