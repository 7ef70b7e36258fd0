/* How the GPU's quantizer assigns quantization blocks to teams of threads, and what a thread holds
 * of one. */
#ifndef FM_QUANT_TEAMS_CUH
#define FM_QUANT_TEAMS_CUH

#include "gpu/divisor.cuh"
#include "quant/encode.cuh"

#include <algorithm>

constexpr int FM_TEAM_MOST_BITS = 8;
constexpr int FM_TEAMS_THREADS = 1 << FM_TEAM_MOST_BITS;
constexpr int FM_LINE_RUN_BITS = 5; /* a team's first threads go along a row, up to so many */

/* A team is a rectangle of threads, each with some runs. Together these cover a chunk of a block.
 */
struct fm_teams {
  int team_bits, across_bits; /* log2 of a team's threads, and of those along a row */
  int run_rows, run_k;        /* from one of a thread's runs to the next */
  int chunk_rows, chunk_k;
  /* Teams are numbered down a band of 2^band_bits blocks, then across. */
  int band_bits;
  int64_t chunks;
  int64_t strips; /* rows of blocks, in all matrices */
  fm_divisor chunks_across, blocks_across, blocks_down;

  static fm_teams of(const fm_quantize_problem &p, int run_bits) {
    const bool runs_go_down = fm_bits_to_hold(p.block_rows) >= run_bits;
    const int high = fm_bits_to_hold(p.block_rows) - (runs_go_down ? run_bits : 0);
    const int wide =
        fm_bits_to_hold(fm_ceil_div(p.block_k, FM_QUANTIZE_RUN)) - (runs_go_down ? 0 : run_bits);
    const int down_bits = std::clamp(high, 0, FM_TEAM_MOST_BITS - std::min(wide, FM_LINE_RUN_BITS));
    fm_teams t = {};
    t.across_bits = std::clamp(wide, 0, FM_TEAM_MOST_BITS - down_bits);
    t.team_bits = down_bits + t.across_bits;
    t.chunk_rows = 1 << down_bits;
    t.chunk_k = FM_QUANTIZE_RUN << t.across_bits;
    if (runs_go_down) {
      t.run_rows = t.chunk_rows;
      t.chunk_rows <<= run_bits;
    } else {
      t.run_k = t.chunk_k;
      t.chunk_k <<= run_bits;
    }
    t.chunks_across = fm_divisor::of(fm_ceil_div(p.block_k, t.chunk_k));
    t.chunks = t.chunks_across.value * fm_ceil_div(p.block_rows, t.chunk_rows);
    t.blocks_across = fm_divisor::of(p.blocks_across);
    t.blocks_down = fm_divisor::of(p.blocks_down);
    t.strips = p.outer * p.inner * p.blocks_down;
    return t;
  }

  unsigned ctas() const {
    const int64_t teams = fm_round_up(strips, 1 << band_bits) * blocks_across.value;
    return (unsigned)fm_ceil_div(teams, FM_TEAMS_THREADS >> team_bits);
  }

  __device__ __forceinline__ int member() const {
    return (int)threadIdx.x & ((1 << team_bits) - 1);
  }

  __device__ __forceinline__ int64_t team() const {
    return ((int64_t)blockIdx.x * FM_TEAMS_THREADS + threadIdx.x) >> team_bits;
  }

  /* A spare team's block has -1 rows. */
  __device__ __forceinline__ fm_quantize_block block(const fm_quantize_problem &p) const {
    int64_t strip = team() >> band_bits;
    const int across = (int)blocks_across.split(strip);
    strip = strip << band_bits | (team() & ((1 << band_bits) - 1));
    int64_t matrix = 0;
    int64_t down = strip;
    if (strip >= p.blocks_down) {
      matrix = strip;
      down = blocks_down.split(matrix);
    }
    fm_quantize_block mine = fm_quantize_block_at(&p, matrix, down, across);
    mine.rows = strip < strips ? mine.rows : -1;
    return mine;
  }

  /* A max all-reduce of each value, over a team that fits in a warp. */
  template <int N> __device__ __forceinline__ void reduce_in_warp(uint32_t (&amaxes)[N]) const {
#pragma unroll 1
    for (int mask = (1 << team_bits) >> 1; mask; mask >>= 1)
#pragma unroll
      for (uint32_t &amax_bits : amaxes)
        amax_bits = max(amax_bits, fm_shuffle_xor(amax_bits, mask));
  }

  /* The same for a team of any size. */
  __device__ __forceinline__ uint32_t reduce_max(uint32_t amax_bits) const {
    const int warps = (1 << team_bits) / FM_WARP_SIZE;
    if (warps <= 1) {
      uint32_t amaxes[] = {amax_bits};
      reduce_in_warp(amaxes);
      return amaxes[0];
    }
    __shared__ uint32_t of_warps[FM_TEAMS_THREADS / FM_WARP_SIZE];
    amax_bits = fm_warp_max(amax_bits);
    if (fm_lane() == 0)
      of_warps[fm_warp_index()] = amax_bits;
    __syncthreads();
    return fm_warp_max(of_warps[fm_warp_index() ^ (fm_lane() & (warps - 1))]);
  }
};

/* A thread's runs of one chunk. Several runs are each aligned, and all inside the block or all
 * outside; a single one may be anything. */
template <fm_dtype TYPE, int RUNS> struct fm_held_runs {
  using codes = fm_lane_codes<TYPE, FM_QUANTIZE_RUN>;
  const fm_quantize_problem &p;
  const fm_teams &t;
  fm_quantize_block block;
  codes runs[RUNS] = {};
  int row = 0, k = 0; /* of the first, within the block */

  __device__ __forceinline__ int length(int run) const {
    return row + run * t.run_rows < block.rows ? block.width - (k + run * t.run_k) : 0;
  }

  __device__ __forceinline__ void load(int64_t chunk) {
    row = t.member() >> t.across_bits;
    k = (t.member() & ((1 << t.across_bits) - 1)) * FM_QUANTIZE_RUN;
    if (chunk) {
      k += (int)t.chunks_across.split(chunk) * t.chunk_k;
      row += (int)chunk * t.chunk_rows;
    }
    const auto *from = (const typename codes::element *)block.x + row * p.x.stride[2] + k;
#pragma unroll
    for (int i = 0; i < RUNS; i++, from += t.run_rows * p.x.stride[2] + t.run_k) {
      runs[i] = {};
      if (length(i) > 0)
        runs[i] = codes::template load<(RUNS > 1)>(from, 0, length(i));
    }
  }

  /* Encodes each run i that has elements, multiplied by factor_of(i). */
  template <class Factor> __device__ __forceinline__ void store(Factor factor_of) const {
    const int packing = fm_format_bits(p.format) == 4;
    uint8_t *to = block.out + row * p.out.stride[2] + (k >> packing);
#pragma unroll
    for (int i = 0; i < RUNS; i++, to += t.run_rows * p.out.stride[2] + (t.run_k >> packing))
      if (length(i) > 0)
        fm_encode_run<(RUNS > 1)>(p.format, runs[i].widen(), factor_of(i), to, length(i));
  }
};

#endif
