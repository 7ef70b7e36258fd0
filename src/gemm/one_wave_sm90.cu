/* An FP8 product in one wave of CTAs, each with a single tile: 64 rows of a for each of one or two
 * consumer warpgroups, by 32 to 192 rows of b. Two more warps fill a deep pipeline. The CTAs
 * of a cluster may share b, or split K and add their partials in a fixed order. Unsplit, the bits
 * are those of the persistent kernel. Bound by the bytes that each SM must take in, and by latency.
 */
#include "gemm/gpu/chunks.cuh"
#include "gemm/sm90/cost.cuh"
#include "gemm/sm90/one_wave.cuh"
#include "gemm/sm90/plan.cuh"
#include "gpu/launch.cuh"
#include "sm90/wgmma_widths.cuh"

namespace fm_gemm_on_sm90 {
namespace {

constexpr int GROUP_ROWS = 64, MOST_ROWS = 2 * GROUP_ROWS;
constexpr int LEAST_STAGES = 3, DEEPEST = 16;
constexpr int PREFETCHED = 2; /* blocks */
constexpr int LARGEST_CLUSTER = 4;
constexpr int MOST_WAVES = 3;
constexpr float LATER_START = 0.15f; /* than the persistent kernel's */
constexpr float RESTART = 1.9f;      /* for a further wave */
constexpr int STAGES_READ = 1;       /* a named barrier */
constexpr int PIPELINE_BYTES = 208 << 10;
constexpr int SCALE_ROWS = 2 * PIECE; /* of b, that share a scale */

struct job {
  const uint8_t *a, *b;
  int64_t a_pitch, b_pitch;
  int32_t m, n;
  int32_t tile_rows, box_rows; /* of a, and of one load of b */
  int32_t blocks, split_blocks, stages, stage_bytes;
  int32_t sixteens;     /* of columns, that a CTA stores */
  int32_t tiles_across; /* as in `plan` */
  bool reads_b_once, is_paired;
  char *out;
  int64_t out_pitch;
  scale_layout a_scales, b_scales;
  fm_gemm_chunks chunks;
  CUtensorMap desc_a, desc_b;
};

struct shared_layout {
  /* A stage has the rows of a that exist, and then those of b. Split-K's partials follow the last.
   */
  uint8_t values[PIPELINE_BYTES + GROUP_ROWS * FM_BOX_BYTES];
  float a_scales[DEEPEST][MOST_ROWS];
  float2 b_scales[DEEPEST]; /* a tile's columns have at most two */
  fm_mbarrier full[DEEPEST], empty[DEEPEST];
  fm_mbarrier has_sums;
};
static_assert(sizeof(shared_layout) <= FM_SM90_SHARED_BYTES);

struct place {
  int first_row, first_column, first_block, blocks;
  int split;
};

/* A position in the pipeline, whose depth the host chooses. */
struct cursor {
  int stage = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ void advance(int stages) {
    parity ^= ++stage == stages;
    stage = stage == stages ? 0 : stage;
  }
};

FM_DEVICE int consumers() { return (int)blockDim.x - FM_WARPGROUP; }

FM_DEVICE const char *scale_of_row(const scale_layout &layout, int row) {
  return layout.data + (uint32_t)(row >> layout.row_shift) * layout.row_pitch;
}

/* Calls fill(block, stage) for each of the CTA's blocks, once that stage is empty. */
template <class Fill>
FM_DEVICE void produce(const job &work, shared_layout &shared, place own, Fill fill) {
  cursor at;
#pragma unroll 1
  for (int i = 0; i < own.blocks; i++, at.advance(work.stages)) {
    shared.empty[at.stage].wait(at.parity ^ 1);
    fill(own.first_block + i, at.stage);
  }
}

FM_DEVICE void produce_values(const job &work, shared_layout &shared, place own, int columns) {
  const uint64_t policy = fm_cache_policy(work.reads_b_once);
  const bool is_plain = !work.tiles_across;
  const auto coord_in_b = [&](int column, int block) -> fm_tma_coord {
    const uint32_t row = own.first_column + column;
    if (is_plain)
      return {0, (int)row, block * FM_BOX_BYTES};
    return {0, (int)((row / PIECE * work.tiles_across + block) * PIECE + row % PIECE), 0};
  };
  if (!fm_elect_one())
    return;
  produce(work, shared, own, [&](int block, int stage) {
    fm_mbarrier &full = shared.full[stage];
    uint8_t *to = &shared.values[stage * work.stage_bytes];
    full.arrive_expect_tx(work.stage_bytes);
    if (work.is_paired) {
#pragma unroll 1
      for (int i = (int)blockIdx.x * columns / 2, end = i + columns / 2; i < end;
           i += work.box_rows)
        fm_tma_load_multicast(to + (work.tile_rows + i) * FM_BOX_BYTES, work.desc_b,
                              coord_in_b(i, block), full, policy);
    } else if (is_plain)
      fm_tma_load(to + work.tile_rows * FM_BOX_BYTES, work.desc_b, coord_in_b(0, block), full,
                  policy);
    else
#pragma unroll 1
      for (int i = 0; i < columns; i += work.box_rows)
        fm_tma_load(to + (work.tile_rows + i) * FM_BOX_BYTES, work.desc_b, coord_in_b(i, block),
                    full, policy);
    fm_tma_load(to, work.desc_a, {0, own.first_row, block * FM_BOX_BYTES}, full,
                fm_cache_policy(false));
  });
}

FM_DEVICE void produce_scales(const job &work, shared_layout &shared, place own) {
  const char *of_rows[MOST_ROWS / FM_WARP_SIZE];
#pragma unroll
  for (int i = 0; i < MOST_ROWS / FM_WARP_SIZE; i++) {
    of_rows[i] =
        scale_of_row(work.a_scales, min(own.first_row + i * FM_WARP_SIZE + fm_lane(), work.m - 1));
    asm volatile("" : "+l"(of_rows[i])); /* or it is computed again for each stage */
  }
  const char *of_columns =
      scale_of_row(work.b_scales, min(own.first_column + fm_lane() * SCALE_ROWS, work.n - 1));
  produce(work, shared, own, [&](int block, int stage) {
    const int64_t offset = (uint32_t)(block >> work.a_scales.k_shift) * work.a_scales.k_pitch;
#pragma unroll
    for (int i = 0; i < MOST_ROWS / FM_WARP_SIZE; i++)
      if (const int row = i * FM_WARP_SIZE + fm_lane(); row < work.tile_rows)
        fm_cp_async_4(fm_shared_address(&shared.a_scales[stage][row]), of_rows[i] + offset);
    if (fm_lane() < 2)
      fm_cp_async_4(fm_shared_address(&shared.b_scales[stage].x + fm_lane()),
                    of_columns +
                        (uint32_t)(block >> work.b_scales.k_shift) * work.b_scales.k_pitch);
    shared.full[stage].cp_async_arrive();
  });
  fm_cp_async_wait_all();
}

/* A stage whose wgmmas are in flight. */
template <int VALUES> struct issued_block {
  float partial[VALUES];
  int stage;

  __device__ __forceinline__ void issue(const job &work, shared_layout &shared, cursor &at,
                                        bool has_landed, int warp) {
    fm_smem_desc<FM_BOX_BYTES> a(fm_shared_address(shared.values));
    a.low += at.stage * (work.stage_bytes >> 4);
    fm_smem_desc<FM_BOX_BYTES> b = a;
    a.low += (warp >> 2) * (GROUP_ROWS * FM_BOX_BYTES >> 4);
    b.low += work.tile_rows * (FM_BOX_BYTES >> 4);
    stage = at.stage;
    if (!has_landed)
      shared.full[stage].wait(at.parity);
    fm_wgmma_fence();
#pragma unroll
    for (int k = 0; k < BLOCK_K; k += 32)
      fm_wgmma_e4m3(partial, a.at(k), b.at(k), k > 0);
    fm_wgmma_commit();
    at.advance(work.stages);
  }

  /* `first_scaled` of the columns have b's first scale. A stage that will not be filled again
   * is released to `readers` = 0 CTAs, since the other of a pair may have exited. */
  template <bool IS_LATEST>
  __device__ __forceinline__ void promote(shared_layout &shared, int row, int first_scaled,
                                          int readers, float (&acc)[VALUES]) {
    const float2 of_columns = shared.b_scales[stage];
    const float of_rows[] = {shared.a_scales[stage][row], shared.a_scales[stage][row + 8]};
    IS_LATEST ? fm_wgmma_wait(partial) : fm_wgmma_wait_for_older(partial);
    if (fm_lane() < readers)
      fm_arrive_in_cta(shared.empty[stage], (int)blockIdx.x ^ fm_lane());
#pragma unroll
    for (int i = 0; i < VALUES; i++) {
      const bool is_first = SCALE_ROWS % (2 * VALUES) == 0 || i / 8 * 16 < first_scaled;
      acc[i] =
          fmaf(partial[i], of_rows[i / 2 % 2] * (is_first ? of_columns.x : of_columns.y), acc[i]);
    }
    fm_fence_operand(acc);
  }
};

/* A warpgroup's time is latency, so it takes two blocks at once if the registers hold them. */
template <int VALUES>
FM_DEVICE void multiply(const job &work, shared_layout &shared, place own, int warp,
                        float (&acc)[VALUES]) {
  const int row = warp * WARP_ROWS + fm_lane() / 4;
  const int first_scaled = SCALE_ROWS - (own.first_column & (SCALE_ROWS - 1));
  cursor at;
  bool has_landed = false;
  int left = own.blocks;
  const auto readers = [&](int later) {
    return left - later > work.stages ? 1 + work.is_paired : 0;
  };
  if constexpr (VALUES <= 64) {
#pragma unroll 1
    for (; left > 1; left -= 2) {
      issued_block<VALUES> first, second;
      first.issue(work, shared, at, has_landed, warp);
      second.issue(work, shared, at, false, warp);
      has_landed = shared.full[at.stage].test(at.parity);
      first.template promote<false>(shared, row, first_scaled, readers(0), acc);
      second.template promote<true>(shared, row, first_scaled, readers(1), acc);
    }
  }
#pragma unroll 1
  for (; left > 0; left--) {
    issued_block<VALUES> only;
    only.issue(work, shared, at, has_landed, warp);
    has_landed = shared.full[at.stage].test(at.parity);
    only.template promote<true>(shared, row, first_scaled, readers(0), acc);
  }
}

/* Under split-K each CTA stores some of the tile's sixteens of columns. It gets the others' sums of
 * those as they lie in their registers, and adds them to its own in a fixed order. */
template <int VALUES>
FM_DEVICE void combine_split_k(const job &work, shared_layout &shared, float (&acc)[VALUES]) {
  const int splits = (int)gridDim.x, rank = (int)blockIdx.x;
  const int first = rank * work.sixteens;
  const int count = max(min(work.sixteens, VALUES / 8 - first), 0);
  float4 *inbox = (float4 *)&shared.values[work.stages * work.stage_bytes] + threadIdx.x;
  const auto slot = [&](int sender, int sixteen, int half) -> float4 & {
    return inbox[((sender * work.sixteens + sixteen) * 2 + half) * consumers()];
  };
  if (threadIdx.x == 0)
    shared.has_sums.arrive_expect_tx((splits - 1) * count * 2 * consumers() * (int)sizeof(float4));
  fm_cluster_wait(); /* for the others' barriers */
  int owner = 0, sixteen = 0;
#pragma unroll
  for (int i = 0; i < VALUES; i += 8) {
    if (owner != rank) {
#pragma unroll
      for (int j = i; j < i + 8; j += 4)
        fm_store_to_cta(slot(rank - (rank > owner), sixteen, j % 8 / 4),
                        {acc[j], acc[j + 1], acc[j + 2], acc[j + 3]}, shared.has_sums, owner);
    }
    owner += ++sixteen == work.sixteens;
    sixteen = sixteen == work.sixteens ? 0 : sixteen;
  }
  shared.has_sums.wait(0);
#pragma unroll 1
  for (int sender = 0; sender < splits - 1; sender++)
#pragma unroll
    for (int i = 0; i < VALUES; i += 4)
      if ((uint32_t)(i / 8 - first) < (uint32_t)count) {
        const float4 sums = slot(sender, i / 8 - first, i % 8 / 4);
#pragma unroll
        for (int j = 0; j < 4; j++)
          acc[i + j] += (&sums.x)[j];
      }
}

/* A warp stages its rows in the pipeline, so that it can store whole lines. */
template <int COLUMNS>
FM_DEVICE void store(const job &work, shared_layout &shared, place own, int warp,
                     const float (&acc)[COLUMNS / 2]) {
  constexpr int ACROSS = COLUMNS / 8; /* packets */
  uint4(*staged)[ACROSS + 1] = (uint4(*)[ACROSS + 1]) shared.values + warp * WARP_ROWS;
  fm_named_barrier_sync(STAGES_READ, consumers());
#pragma unroll
  for (int i = 0; i < ACROSS; i += 2)
    fm_stmatrix(fm_shared_address(&staged[fm_lane() % 16][i + fm_lane() / 16]),
                fm_pack_fragment(&acc[4 * i]));
  __syncwarp();
  const int rows = min(work.tile_rows, work.m - own.first_row) - warp * WARP_ROWS;
  const int first = 2 * own.split * work.sixteens;
  const uint32_t count = max(min(2 * work.sixteens, (work.n - own.first_column) / 8 - first), 0);
  char *to = work.out + (own.first_row + warp * WARP_ROWS) * work.out_pitch + 2 * own.first_column;
  uint4 packets[ACROSS / 2];
  const auto row = [](int i) { return (uint32_t)(i * FM_WARP_SIZE + fm_lane()) / ACROSS; };
  const auto packet = [](int i) { return (uint32_t)(i * FM_WARP_SIZE + fm_lane()) % ACROSS; };
#pragma unroll
  for (int i = 0; i < ACROSS / 2; i++)
    packets[i] = staged[row(i)][packet(i)];
#pragma unroll
  for (int i = 0; i < ACROSS / 2; i++)
    if ((int)row(i) < rows && packet(i) - first < count)
      *(uint4 *)(to + row(i) * work.out_pitch + packet(i) * 16) = packets[i];
}

/* The first blocks into L2, while TMA's descriptors load. L2 is coherent, so this may precede the
 * PDL wait. */
FM_DEVICE void prefetch(const job &work, place own, int columns) {
#pragma unroll 1
  for (int i = (int)threadIdx.x; i < columns + work.tile_rows; i += consumers()) {
    const bool is_b = i < columns;
    const uint32_t row = is_b ? own.first_column + i : own.first_row + i - columns;
    const bool tiled = is_b && work.tiles_across;
    const uint8_t *from = !is_b   ? work.a + row * work.a_pitch
                          : tiled ? work.b + row / PIECE * work.b_pitch + row % PIECE * FM_BOX_BYTES
                                  : work.b + row * work.b_pitch;
#pragma unroll 1
    for (int block = 0; block < min(own.blocks, PREFETCHED) && (int)row < (is_b ? work.n : work.m);
         block++)
      fm_prefetch(from + (own.first_block + block) * (tiled ? FM_GEMM_TILE_BYTES : FM_BOX_BYTES));
  }
}

template <int COLUMNS>
__global__ __launch_bounds__(3 * FM_WARPGROUP,
                             1) void multiply_tile(const __grid_constant__ job work) {
  auto &shared = fm_shared_once<shared_layout>();
  const int warp = fm_uniform(fm_warp_index());
  const int role = warp - consumers() / FM_WARP_SIZE; /* among the producers */
  const int split = work.is_paired ? 0 : (int)blockIdx.x;
  const int first_block = split * work.split_blocks;
  /* The last of a pair may repeat rows, since TMA is slow to fill in those that do not exist. */
  const int first_row = work.is_paired ? min((int)(2 * blockIdx.y + blockIdx.x) * work.tile_rows,
                                             work.m - work.tile_rows)
                                       : (int)blockIdx.y * work.tile_rows;
  const place own = {first_row, (int)blockIdx.z * COLUMNS, first_block,
                     min(work.split_blocks, work.blocks - first_block), split};
  if (role == 0 && fm_elect_one()) {
    fm_prefetch_tma_desc(work.desc_b);
    fm_prefetch_tma_desc(work.desc_a);
    shared.has_sums.init(1);
    fm_fence_barrier_init();
  }
  /* Lanes that initialize a barrier each would take turns, with a fence for every one. */
  if (role >= 2 && fm_elect_one()) {
#pragma unroll
    for (int i = 0; i < DEEPEST; i++)
      (role == 2 ? shared.full : shared.empty)[i].init(
          role == 2 ? 1 + FM_WARP_SIZE : consumers() / FM_WARP_SIZE << work.is_paired);
    fm_fence_barrier_init();
  }
  __syncthreads();
  if (gridDim.x > 1)
    fm_cluster_arrive_relaxed();
  if (role < 0)
    prefetch(work, own, COLUMNS);
  if (work.is_paired)
    fm_cluster_wait();
  fm_grid_dependency_sync();
  if (role >= 0) {
    fm_reg_dealloc<40>();
    if (__builtin_expect(work.chunks.signals != nullptr, 0)) {
      fm_await_chunks(work.chunks, own.first_row, min(own.first_row + work.tile_rows, work.m));
      asm volatile("fence.proxy.async.global;" ::: "memory"); /* TMA reads them */
    }
    if (role == 0)
      produce_values(work, shared, own, COLUMNS);
    else if (role == 1)
      produce_scales(work, shared, own);
  } else {
    fm_reg_alloc<232>();
    float acc[COLUMNS / 2] = {};
    multiply(work, shared, own, warp, acc);
    if (gridDim.x > 1 && !work.is_paired)
      combine_split_k(work, shared, acc);
    store<COLUMNS>(work, shared, own, warp, acc);
  }
}

struct width {
  int columns;
  void (*kernel)(job);
};

template <int COLUMNS> constexpr width of_width() {
  static_assert(SCALE_ROWS - (COLUMNS & -COLUMNS) + COLUMNS <= 2 * SCALE_ROWS);
  return {COLUMNS, multiply_tile<COLUMNS>};
}

constexpr width WIDTHS[] = {of_width<32>(),  of_width<48>(),  of_width<64>(),
                            of_width<80>(),  of_width<96>(),  of_width<112>(),
                            of_width<128>(), of_width<160>(), of_width<192>()};

bool can_take(const fm_gemm_problem &p) {
  return p.grouping == FM_GEMM_UNGROUPED && family_of(p) == WHOLE_BLOCKS &&
         p.a.format == FM_FORMAT_E4M3 && p.b.format == FM_FORMAT_E4M3 &&
         p.a.scale_dtype == FM_F32 && p.b.scale_dtype == FM_F32 && p.b.block_rows >= SCALE_ROWS &&
         p.out.dtype == FM_BF16 && !p.bias.data && !p.accumulate && p.n % 8 == 0 &&
         fm_rows_aligned(&p.out, 2, 16);
}

/* How a shape divides the problem. */
struct division {
  int row_tiles;
  int tile_rows; /* equal tiles, of whole swizzle atoms */
  int blocks, split_blocks, splits;
  int sixteens, stage_bytes, stages;

  division(const fm_gemm_problem &p, wave_shape shape)
      : row_tiles(ceil_div(p.m, shape.warpgroups * GROUP_ROWS << shape.is_paired)
                  << shape.is_paired),
        tile_rows(8 * ceil_div(p.m, 8 * row_tiles)), blocks(ceil_div(p.k, BLOCK_K)),
        split_blocks(ceil_div(blocks, shape.splits)), splits(ceil_div(blocks, split_blocks)),
        sixteens(ceil_div(shape.columns / 16, splits)),
        stage_bytes((tile_rows + shape.columns) * FM_BOX_BYTES) {
    const int partials = (splits - 1) * sixteens * shape.warpgroups * GROUP_ROWS * 16;
    stages = (int)fm_min((PIPELINE_BYTES - partials * (int)sizeof(float)) / stage_bytes, DEEPEST);
  }

  static int ceil_div(int a, int b) { return (a + b - 1) / b; }
};

float time_of(const fm_gemm_problem &p, wave_shape shape, int num_sms) {
  const division d(p, shape);
  const int64_t tiles = d.row_tiles * fm_ceil_div(p.n, shape.columns);
  const bool has_clusters = shape.splits > 1 || shape.is_paired;
  const int64_t room = ctas_in_a_wave(shape.splits, num_sms) * (has_clusters ? 1 : MOST_WAVES);
  const bool adds_tall_tiles = shape.warpgroups > 1 && d.row_tiles > fm_ceil_div(p.m, MOST_ROWS);
  if (tiles * shape.splits > room || adds_tall_tiles || d.splits < shape.splits ||
      d.stages < LEAST_STAGES)
    return INFINITY;
  const int loaded = d.stage_bytes - (shape.is_paired ? shape.columns * FM_BOX_BYTES * 7 / 8 : 0);
  const auto width = (float)(shape.columns * shape.warpgroups);
  const float multiplying = 0.075f + 9.6e-4f * width + (shape.columns > 128 ? 0.044f : 0);
  const float block = under_both(multiplying, 1.27f * load_time(loaded, tiles * d.splits, num_sms));
  const float each = (float)d.split_blocks * block + 1e-4f * (float)(d.tile_rows * shape.columns) +
                     (d.splits > 1 ? 6.7e-3f * width + 0.29f * (float)(d.splits - 2) : 0) +
                     (shape.is_paired ? 0.68f + 0.034f * (float)d.blocks : 0);
  const auto waves = (float)fm_ceil_div(tiles * d.splits, num_sms);
  return LATER_START + under_both(waves * each + (waves - 1) * RESTART, memory_time(p, 1, p.m));
}

} // namespace

wave_shape best_wave_shape(const fm_gemm_problem &p, int num_sms) {
  wave_shape best = {0, 0, 0, false, INFINITY};
  if (!can_take(p) || p.m > MOST_WAVES * num_sms * MOST_ROWS)
    return best;
  const int most_splits = p.batch_invariant ? 1 : LARGEST_CLUSTER;
  for (int warpgroups = 1; warpgroups <= 1 + (p.m > GROUP_ROWS); warpgroups++)
    for (const width &each : WIDTHS)
      for (int splits = p.m > warpgroups * GROUP_ROWS ? 0 : 1; splits <= most_splits; splits++) {
        wave_shape shape = {warpgroups, each.columns, splits ? splits : 1, splits == 0, 0};
        shape.time = time_of(p, shape, num_sms);
        best = shape.time < best.time ? shape : best;
      }
  return best;
}

fm_status launch_one_wave(const fm_gemm_problem &p, wave_shape shape, const fm_exec *exec) {
  const division d(p, shape);
  job work = {};
  work.a = p.a.values;
  work.b = p.b.values;
  work.a_pitch = p.a.row_stride;
  work.b_pitch = p.b.row_stride;
  work.m = p.m;
  work.n = p.n;
  work.tile_rows = d.tile_rows;
  const int own_columns = shape.columns >> shape.is_paired; /* to load */
  work.box_rows = p.b.tiled ? (int32_t)fm_min(own_columns & -own_columns, PIECE) : own_columns;
  work.is_paired = shape.is_paired;
  work.blocks = d.blocks;
  work.split_blocks = d.split_blocks;
  work.stage_bytes = d.stage_bytes;
  work.sixteens = d.sixteens;
  work.stages = d.stages;
  work.tiles_across = p.b.tiled ? work.blocks : 0;
  work.reads_b_once = d.row_tiles >> shape.is_paired == 1;
  work.out = (char *)p.out.data;
  work.out_pitch = p.out.stride[1] * p.out.element_size;
  work.chunks = p.chunks;
  work.a_scales = layout_of_scales(p.a);
  work.b_scales = layout_of_scales(p.b);
  FM_TRY(fm_make_tma_desc_3d(stack_of_a(p), work.tile_rows, &work.desc_a));
  FM_TRY(fm_make_tma_desc_3d(stack_of_b(p), work.box_rows, &work.desc_b));
  const dim3 ctas(d.splits << shape.is_paired, d.row_tiles >> shape.is_paired,
                  (unsigned)fm_ceil_div(p.n, shape.columns));
  const width *chosen = WIDTHS;
  while (chosen->columns < shape.columns)
    chosen++;
  return fm_launch(chosen->kernel,
                   {ctas, shape.warpgroups * FM_WARPGROUP + FM_WARPGROUP, sizeof(shared_layout),
                    true, (int)ctas.x},
                   exec, work);
}

} // namespace fm_gemm_on_sm90
