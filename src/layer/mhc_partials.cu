/* mHC's projection on any GPU's tensor cores. A CTA has 128 tokens and a range of stages, and a
 * warp 16 of the tokens. Threads prefetch the next stage into registers while the warps multiply
 * this one from shared memory. On the way there fn is split into two bf16, the squares are summed,
 * and the streams are collapsed if their weights are known. Bound by memory bandwidth, or for a few
 * tokens by the latency of reading fn. */
#include "layer/mhc_partials.cuh"

#include "gpu/tile.cuh"
#include "layer/runs.cuh"

namespace {

constexpr int TOKENS = 128, COLUMNS = FM_MHC_MAX_COLUMNS;
constexpr int THREADS = TOKENS / FM_TILE * FM_WARP_SIZE;
constexpr int ROW_THREADS = FM_MHC_STAGE / FM_RUN;
constexpr int ROWS_AT_ONCE = THREADS / ROW_THREADS;
constexpr int RUNS = TOKENS / ROWS_AT_ONCE;
constexpr int PITCH = FM_MHC_STAGE + FM_TILE_PADDING;
constexpr int TILES = COLUMNS / FM_TILE;

/* An element is the sum of its high and its low part. A bf16 has no low one. */
template <bool USUAL> struct stage_tiles {
  alignas(16) uint16_t x[USUAL ? 1 : 2][TOKENS * PITCH], fn[2][COLUMNS * PITCH];
};

FM_DEVICE void store_parts(const fm_run_floats &x, uint16_t *high, uint16_t *low) {
  const auto rounded = fm_run<true>::rounding(x, FM_BF16);
  fm_run_floats rest = x;
  fm_add_multiple(rest, -1, rounded.widen());
  rounded.store(high, FM_BF16, 0, FM_RUN);
  fm_run<true>::rounding(rest, FM_BF16).store(low, FM_BF16, 0, FM_RUN);
}

template <bool USUAL>
FM_DEVICE void multiply(const stage_tiles<USUAL> &tiles, bool has_low_x, int columns,
                        fm_mma_accumulator (&acc)[TILES]) {
#pragma unroll
  for (int k = 0; k < FM_MHC_STAGE; k += FM_TILE) {
    const int own = fm_warp_index() * FM_TILE * PITCH + k;
    const fm_mma_fragment x = fm_tile_load_left(tiles.x[0] + own, PITCH);
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
      if (tile * FM_TILE >= columns)
        break;
      const int at = tile * FM_TILE * PITCH + k;
      const fm_mma_fragment high = fm_tile_load_right(tiles.fn[0] + at, PITCH);
      fm_mma<FM_BF16>(acc[tile], x, fm_tile_load_right(tiles.fn[1] + at, PITCH));
      if constexpr (!USUAL)
        if (has_low_x)
          fm_mma<FM_BF16>(acc[tile], fm_tile_load_left(tiles.x[1] + own, PITCH), high);
      fm_mma<FM_BF16>(acc[tile], x, high);
    }
  }
}

/* A thread's share of a stage is a run of one row of fn, and the same run of a few tokens. */
FM_DEVICE int row(int r) { return (int)threadIdx.x / ROW_THREADS + r * ROWS_AT_ONCE; }
FM_DEVICE int token(int r) { return (int)blockIdx.x * TOKENS + row(r); }
FM_DEVICE int offset() { return (int)threadIdx.x % ROW_THREADS * FM_RUN; }

template <bool USUAL> struct stage_runs {
  fm_run<USUAL> x[RUNS];
  fm_run_floats fn;
  float weights[RUNS]; /* from previous_pre */
  int stream, first;

  __device__ __forceinline__ void move_to(const fm_mhc_problem &p, int stage) {
    stream = stage % p.count;
    first = stage / p.count * FM_MHC_STAGE + offset();
  }

  /* NULL if this thread has none. */
  __device__ __forceinline__ const void *fn_run(const fm_mhc_problem &p) const {
    return row(0) < p.columns && first < p.dim ? fm_at(&p.fn, row(0), stream * p.dim + first)
                                               : nullptr;
  }

  __device__ __forceinline__ void load(const fm_mhc_problem &p) {
    fn = {};
    if (const void *from = fn_run(p))
      fn = fm_lane_codes<FM_F32, FM_RUN>::load<USUAL>(from, 0, p.dim - first).widen();
#pragma unroll
    for (int r = 0; r < RUNS; r++) {
      const bool exists = token(r) < p.tokens;
      x[r] = fm_run<USUAL>::load(fm_at(&p.streams, token(r), stream), p.streams.dtype, first,
                                 exists ? p.dim - first : 0);
      weights[r] =
          exists && p.previous_pre.data ? *fm_gate_at(&p.previous_pre, token(r), stream, 0) : 0;
    }
  }

  __device__ __forceinline__ void store(stage_tiles<USUAL> &tiles) const {
    const auto at = [](int r) { return row(r) * PITCH + offset(); };
    if (row(0) < COLUMNS)
      store_parts(fn, tiles.fn[0] + at(0), tiles.fn[1] + at(0));
#pragma unroll
    for (int r = 0; r < RUNS; r++)
      if constexpr (USUAL)
        x[r].store(tiles.x[0], FM_BF16, at(r), FM_RUN);
      else
        store_parts(x[r].widen(), tiles.x[0] + at(r), tiles.x[1] + at(r));
  }

  /* Adds this stream, and after the last one writes the sums and clears them. */
  __device__ __forceinline__ void collapse(const fm_mhc_problem &p,
                                           fm_run_floats (&sums)[RUNS]) const {
#pragma unroll
    for (int r = 0; r < RUNS; r++) {
      fm_add_multiple(sums[r], weights[r], x[r].widen());
      if (stream == p.count - 1) {
        fm_run<USUAL>::rounding(sums[r], p.out.dtype)
            .store(fm_at(&p.out, token(r), 0), p.out.dtype, first,
                   token(r) < p.tokens ? p.dim - first : 0);
        sums[r] = {};
      }
    }
  }
};

template <bool USUAL> struct shared_memory {
  stage_tiles<USUAL> tiles;
  float totals[TOKENS][FM_MHC_SUMS]; /* of the CTA's finished parts, which registers cannot hold */
};
static_assert(sizeof(shared_memory<false>) <= FM_PORTABLE_SHARED_BYTES);

struct part_sums {
  fm_mma_accumulator products[TILES];
  float squares[RUNS];

  __device__ __forceinline__ void add_to(float (&totals)[TOKENS][FM_MHC_SUMS]) const {
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
#pragma unroll
      for (int i = 0; i < FM_TILE_VALUES; i++)
        totals[fm_warp_index() * FM_TILE + fm_tile_row(i)][tile * FM_TILE + fm_tile_column(i)] +=
            products[tile].value[i];
#pragma unroll
    for (int r = 0; r < RUNS; r++) {
      const float sum = fm_warp_reduce(squares[r], fm_plus{}, ROW_THREADS);
      if (offset() == 0)
        totals[row(r)][COLUMNS] += sum;
    }
  }
};

template <bool USUAL>
__global__ __launch_bounds__(THREADS, USUAL ? 2 : 1) void project(const fm_mhc_problem p,
                                                                  const fm_mhc_partials partials) {
  auto &[tiles, totals] = fm_shared<shared_memory<USUAL>>();
  const int split = (int)blockIdx.y;
  const int begin = split * partials.cta_parts * partials.part_stages;
  const int end = min(begin + partials.cta_parts * partials.part_stages, partials.stages);
  const int warp_token = (int)blockIdx.x * TOKENS + fm_warp_index() * FM_TILE;
  stage_runs<USUAL> mine;
#pragma unroll 1
  for (int stage = begin; stage < min(begin + partials.part_stages, end); stage++) {
    mine.move_to(p, stage);
    if (const void *from = mine.fn_run(p))
      fm_prefetch(from);
  }
  for (int i = (int)threadIdx.x; i < TOKENS * FM_MHC_SUMS; i += THREADS)
    totals[i / FM_MHC_SUMS][i % FM_MHC_SUMS] = 0;
  fm_grid_dependency_sync();

  part_sums sums = {};
  fm_run_floats collapsed[RUNS] = {};
  mine.move_to(p, begin);
  mine.load(p);
#pragma unroll 1
  for (int next = begin + 1; next <= end; next++) {
    mine.store(tiles);
#pragma unroll
    for (int r = 0; r < RUNS; r++)
      sums.squares[r] = fm_add_squares(sums.squares[r], mine.x[r].widen());
    if (p.previous_pre.data)
      mine.collapse(p, collapsed);
    if (next < end) {
      mine.move_to(p, next);
      mine.load(p);
    }
    __syncthreads();
    if (warp_token < p.tokens)
      multiply(tiles, p.streams.dtype != FM_BF16, p.columns, sums.products);
    if (next == end || next % partials.part_stages == 0) {
      sums.add_to(totals);
      sums = {};
    }
    __syncthreads();
  }

  for (int i = (int)threadIdx.x; i < TOKENS * FM_MHC_SUMS; i += THREADS) {
    const int own = i / FM_MHC_SUMS, column = i % FM_MHC_SUMS;
    const int t = (int)blockIdx.x * TOKENS + own;
    if (t < p.tokens && column <= p.columns)
      partials.of(t, split)[column] = totals[own][column < p.columns ? column : COLUMNS];
  }
}

} // namespace

fm_mhc_partials fm_plan_mhc_partials(const fm_mhc_problem &p, const fm_exec *exec,
                                     fm_arena *arena) {
  fm_mhc_partials partials;
  partials.stages = (int)fm_ceil_div(p.dim, FM_MHC_STAGE) * p.count;
  partials.part_stages = FM_MHC_MAX_STREAMS / p.count * p.count;
  const int64_t parts = fm_ceil_div(partials.stages, partials.part_stages);
  const int64_t group_ctas = fm_ceil_div(p.tokens, TOKENS) * fm_ceil_div(parts, FM_MHC_GROUP);
  partials.cta_parts = group_ctas >= exec->num_sms ? FM_MHC_GROUP : 1;
  partials.splits = (int)fm_ceil_div(parts, partials.cta_parts);
  partials.sums = (float *)fm_arena_take(arena, (int64_t)p.tokens * partials.splits * FM_MHC_SUMS,
                                         sizeof(float));
  return partials;
}

fm_status fm_launch_mhc_partials(const fm_mhc_problem &p, const fm_mhc_partials &partials,
                                 const fm_exec *exec) {
  const bool usual = fm_are_usual(p.dim, 2, {&p.streams}) && fm_are_usual(p.dim, 1, {&p.out}) &&
                     fm_rows_aligned(&p.fn, 1, 16);
  const dim3 ctas((unsigned)fm_ceil_div(p.tokens, TOKENS), partials.splits);
  const size_t bytes = usual ? sizeof(shared_memory<true>) : sizeof(shared_memory<false>);
  return fm_launch(usual ? project<true> : project<false>, {ctas, THREADS, bytes, true}, exec, p,
                   partials);
}
