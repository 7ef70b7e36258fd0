/* The portable product of e4m3 by e4m3. Slices of 128 terms reach shared memory as codes, through
 * two stages, and an SM has as many CTAs as it has room for. A warp has 32 columns, whose fragments
 * it keeps for a whole block of scales, and takes the rows 16 at a time, so few unscaled sums are
 * alive at once. Without FP8 instructions it widens its fragments. Bound by the tensor cores, and
 * on Hopper by issuing the other instructions.
 *
 * Every tiling sums in the same order, so a row has the same bits in any batch. */
#include "gemm/gpu/kernel.cuh"
#include "gpu/async_copy.cuh"
#include "gpu/tile_e4m3.cuh"

namespace {

using namespace fm_portable_gemm;

constexpr int SLICE = FM_GEMM_TILE_ROW_BYTES, PAIRS = SLICE / 2;
constexpr int ROW_LANES = SLICE / FM_COPY_BYTES;
constexpr int WARP_COLUMNS = 2 * FM_TILE;
[[maybe_unused]] constexpr bool KEEPS_COLUMNS = FM_HAS_E4M3_MMA || !FM_SHORT_OF_REGISTERS;

/* With the scales of a slice's BLOCKS blocks. */
template <int SIZE, int BLOCKS_> struct panel : fm_tile_panel<SIZE, PAIRS, true> {
  static constexpr int BLOCKS = BLOCKS_;
  float scales[BLOCKS][SIZE];
};

/* A warp copies neighbouring rows, all of one tile. A thread also has the scales of one row. */
template <class Panel, int WARPS> class loader {
  static constexpr int SIZE = Panel::SIZE, BLOCKS = Panel::BLOCKS;
  static constexpr int OWN_ROWS = SIZE / WARPS, APART = FM_WARP_SIZE / ROW_LANES;
  static constexpr int COPIES = OWN_ROWS / APART;
  static_assert(FM_GEMM_TILE_ROWS % OWN_ROWS == 0 && OWN_ROWS % APART == 0);
  static_assert(SIZE <= WARPS * FM_WARP_SIZE);
  using packet = fm_packet<4, uint8_t>;

  const fm_gemm_source &x;
  const uint8_t *start; /* of this thread's first packet of the slice at k = 0 */
  const char *scale_row;
  const int rows;

  FM_DEVICE int first_row() { return fm_warp_index() * OWN_ROWS + fm_lane() / ROW_LANES; }
  FM_DEVICE int place() { return fm_lane() % ROW_LANES * FM_COPY_BYTES; }
  FM_DEVICE bool has_scales() { return SIZE == WARPS * FM_WARP_SIZE || threadIdx.x < SIZE; }

  FM_DEVICE packet *own_packet(Panel &in, int i) {
    return (packet *)&in.lines[first_row() + i * APART][place() / 2];
  }

public:
  struct in_flight {
    fm_copy_group<COPIES> copies;
    fm_gemm_scale_code scales[BLOCKS];
  };

  __device__ __forceinline__ loader(const fm_gemm_source &source, fm_gemm_rows own)
      : x(source), start(fm_operand_values_at(&x, own.group, own.first + first_row(), place())),
        scale_row((const char *)x.scales +
                  fm_operand_scale_row_offset(&x, own.group, own.first + threadIdx.x) *
                      x.scale_size),
        rows(own.count) {}

  __device__ __forceinline__ void fetch(int k, int end, Panel &to, in_flight &next) const {
    const uint8_t *from = start + (uint64_t)((uint32_t)k / SLICE) * (uint32_t)x.run_stride;
    const int64_t step = x.packet_stride / (SLICE / FM_GEMM_SLICE);
    const int left = fm_unhoisted(rows) - first_row();
    if (x.aligned && end - k >= SLICE) {
#pragma unroll
      for (int i = 0; i < COPIES; i++, from += step)
        next.copies.start(i, own_packet(to, i), from, i * APART < left);
    } else {
#pragma unroll 1
      for (int i = 0; i < COPIES; i++, from += step)
        fm_store_mma_codes(own_packet(to, i),
                           packet::load(from, i * APART < left ? end - k - place() : 0));
    }
    if (has_scales())
#pragma unroll
      for (int i = 0; i < BLOCKS; i++)
        next.scales[i].fetch(x, scale_row, k + i * SLICE / BLOCKS,
                             (int)threadIdx.x < rows && (i == 0 || i * SLICE / BLOCKS < end - k));
  }

  __device__ __forceinline__ void deposit_scales(Panel &to, const in_flight &next) const {
    if (has_scales())
#pragma unroll
      for (int i = 0; i < BLOCKS; i++)
        to.scales[i][threadIdx.x] = next.scales[i].value(x.scale_dtype);
  }
};

/* SHARED_SCALE promises that a warp's columns have one scale. */
template <int ROWS, int COLUMNS, int BLOCKS, int WARPS, int CTAS, bool SHARED_SCALE = false>
struct tiling {
  using a_panel = panel<ROWS, BLOCKS>;
  using b_panel = panel<COLUMNS, BLOCKS>;
  using block = fm_tile_block<FM_F16, a_panel, b_panel, WARPS * WARP_COLUMNS / COLUMNS, WARPS>;
  using stage = typename block::stage;
  using a_loader = loader<a_panel, WARPS>;
  using b_loader = loader<b_panel, WARPS>;
  static constexpr int CTAS_PER_SM = CTAS;
  static constexpr int STEPS = SLICE / BLOCKS / FM_E4M3_TILE_DEPTH; /* in a block */
  static_assert(2 * sizeof(stage) <= FM_LEAST_SHARED_BYTES);
  static_assert(2 * sizeof(stage) >= sizeof(typename block::epilogue_smem));

  FM_DEVICE void add_block(const stage &from, int number, block &sums) {
    const int top =
        block::WARPS_ACROSS == WARPS ? 0 : fm_warp_index() / block::WARPS_ACROSS * block::HEIGHT;
    const int side = fm_warp_index() % block::WARPS_ACROSS * WARP_COLUMNS;
    const auto pair_of = [&](int step) { return (number * STEPS + step) * FM_TILE; };
    const auto load_right = [&](int first, int step, int j) {
      return fm_e4m3_operand(from.right.as_right(first + j * FM_TILE, pair_of(step)));
    };
    fm_e4m3_fragment right[STEPS][block::ACROSS];
    fm_mma_accumulator column_scales[block::ACROSS];
#pragma unroll
    for (int j = 0; j < block::ACROSS; j++) {
#pragma unroll
      for (int step = 0; step < STEPS; step++)
        right[step][j] = load_right(side, step, j);
#pragma unroll
      for (int v = 0; v < FM_TILE_VALUES; v++)
        column_scales[j].value[v] =
            from.right.scales[number][side + (SHARED_SCALE ? 0 : j * FM_TILE + fm_tile_column(v))];
    }
#pragma unroll
    for (int i = 0; i < block::DOWN; i++) {
      const int row = top + i * FM_TILE;
      fm_mma_accumulator unscaled[block::ACROSS] = {};
#pragma unroll
      for (int step = 0; step < STEPS; step++) {
        const fm_e4m3_fragment left = fm_e4m3_operand(from.left.as_left(row, pair_of(step)));
#pragma unroll
        for (int j = 0; j < block::ACROSS; j++)
          fm_mma_e4m3(unscaled[j], left,
                      KEEPS_COLUMNS ? right[step][j] : load_right(fm_unhoisted(side), step, j));
      }
#pragma unroll
      for (int j = 0; j < block::ACROSS; j++) {
#pragma unroll
        for (int v = 0; v < FM_TILE_VALUES; v++)
          sums.acc[i][j].value[v] =
              fmaf(fm_e4m3_sum(unscaled[j].value[v]),
                   from.left.scales[number][row + fm_tile_row(v)] * column_scales[j].value[v],
                   sums.acc[i][j].value[v]);
      }
#pragma unroll
      for (int j = 0; j < block::ACROSS; j++)
        fm_fence_operand(sums.acc[i][j].value); /* or all unscaled sums would wait for the end */
    }
  }

  /* An iteration multiplies the slice at k, and fetches the next. */
  template <class Store>
  FM_DEVICE void multiply(const sources &from, fm_gemm_rows a_rows, fm_gemm_rows b_rows, int first,
                          int end, Store store) {
    stage *const stages = &fm_shared<stage>();
    const a_loader a(from.a, a_rows);
    const b_loader b(from.b, b_rows);
    block sums;
#pragma unroll 1
    for (int k = first - SLICE, current = 1; k < end; k += SLICE, current ^= 1) {
      stage &filled = stages[current ^ 1];
      typename a_loader::in_flight next_a;
      typename b_loader::in_flight next_b;
      if (k + SLICE < end) {
        a.fetch(k + SLICE, end, filled.left, next_a);
        b.fetch(k + SLICE, end, filled.right, next_b);
      }
      if (k >= first)
#pragma unroll 1
        for (int number = 0; number < BLOCKS; number++)
          add_block(stages[current], number, sums);
      if (k + SLICE < end) {
        next_a.copies.commit_e4m3();
        next_b.copies.commit_e4m3();
        a.deposit_scales(filled.left, next_a);
        b.deposit_scales(filled.right, next_b);
        fm_wait_for_copies(0);
      }
      __syncthreads();
    }
    sums.drain(fm_shared<typename block::epilogue_smem>(), store);
  }

  static plan plan_of(const fm_gemm_problem &p, const fm_exec *exec, fm_arena *arena) {
    int ctas = CTAS_PER_SM;
    while (ctas > 1 && fm_shared_bytes_for(exec, ctas) < 2 * sizeof(stage))
      ctas--;
    return plan_with<tiling>(p, {ctas, 2 * sizeof(stage)}, exec, arena);
  }
};

constexpr bool ROOMY = FM_LEAST_SHARED_BYTES > FM_PORTABLE_SHARED_BYTES;
constexpr int FEW_ROWS = 32;

template <int BLOCKS>
using few_rows = tiling<FEW_ROWS, FM_SHORT_OF_REGISTERS ? 64 : 128, BLOCKS, 4, 3>;
template <int BLOCKS, bool SHARED_SCALE = false>
using many_rows = tiling<128, ROOMY ? 128 : 64, BLOCKS, ROOMY ? 4 : 8, 2, SHARED_SCALE>;

auto planner_for(const fm_gemm_problem &p) {
  constexpr int FINE = SLICE / FM_GEMM_BLOCK_STEP;
  const bool are_few = p.expected_rows <= 2 * FEW_ROWS;
  if ((p.a.block_k | p.b.block_k) % SLICE)
    return are_few ? few_rows<FINE>::plan_of : many_rows<FINE>::plan_of;
  if (are_few)
    return few_rows<1>::plan_of;
  return p.b.block_rows % WARP_COLUMNS ? many_rows<1>::plan_of : many_rows<1, true>::plan_of;
}

} // namespace

plan fm_portable_gemm::plan_fp8(const fm_gemm_problem &p, const fm_exec *exec, fm_arena *arena) {
  return planner_for(p)(p, exec, arena);
}
