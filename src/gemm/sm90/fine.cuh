/* Swapped tiles for FP8 rows of a where a scale may span as few as 32 of K, as in MXFP8. Every
 * wgmma's sum is promoted by itself, while the next one runs. With few rows it is bound by memory
 * bandwidth, and with many by those multiply-adds. */
#ifndef FM_GEMM_SM90_FINE_CUH
#define FM_GEMM_SM90_FINE_CUH

#include "gemm/sm90/mxfp4.cuh"
#include "gemm/sm90/swapped.cuh"

namespace fm_gemm_on_sm90 {

/* Of ROWS rows of either operand, for each of STEPS times 32 of K. A lane has one step of every
 * ROWS_AT_ONCE-th row. Steps past the end of K get 0. A row stands for 2^SHIFT of the operand's. */
template <int ROWS, int STEPS, int SHIFT = 0> struct step_scales {
  static constexpr int ROWS_AT_ONCE = FM_WARP_SIZE / STEPS, EACH = ROWS / ROWS_AT_ONCE;
  static constexpr int PITCH = ROWS + ROWS_AT_ONCE; /* avoids bank conflicts */
  const char *first;
  int first_row, last_row; /* of this lane, and of the matrix */
  uint32_t bits[EACH];

  FM_DEVICE int step() { return fm_lane() % STEPS; }

  __device__ __forceinline__ step_scales(const row_scale_layout &layout, int group, int row,
                                         int rows)
      : first(layout.data + group * layout.group_pitch), first_row(row + fm_lane() / STEPS),
        last_row(rows - 1) {}

  template <class Bits>
  __device__ __forceinline__ void fetch_as(const row_scale_layout &layout, int scale) {
    const char *column = first + offset_of_scale(layout, scale);
    const int from = fm_unhoisted(first_row);
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      const uint32_t row = min(from + i * ROWS_AT_ONCE, last_row) << SHIFT >> layout.row_shift;
      bits[i] = *(const Bits *)(column + row / PIECE * layout.piece_pitch +
                                row % PIECE * layout.row_pitch);
    }
  }

  __device__ __forceinline__ void fetch(const row_scale_layout &layout, int first_block, int k) {
    const int scale =
        min(first_block * BLOCK_K + step() * FM_GEMM_BLOCK_STEP, k - 1) >> layout.k_shift;
    if (layout.size == 1)
      fetch_as<uint8_t>(layout, scale);
    else if (layout.size == 4)
      fetch_as<uint32_t>(layout, scale);
    else if (layout.size == 2)
      fetch_as<uint16_t>(layout, scale);
  }

  __device__ __forceinline__ void store(fm_dtype dtype, int first_block, int k, float unit,
                                        float (&to)[STEPS][PITCH]) const {
    const bool exists = first_block * BLOCK_K + step() * FM_GEMM_BLOCK_STEP < k;
    const auto put = [&](auto widen) {
#pragma unroll
      for (int i = 0; i < EACH; i++)
        to[step()][i * ROWS_AT_ONCE + fm_lane() / STEPS] = exists ? widen(bits[i]) * unit : 0;
    };
    if (dtype == FM_U8)
      put(widen_ue8m0);
    else
      put([&](uint32_t code) { return widen_scale(dtype, code); });
  }
};

/* If ALIKE, a warp's rows of b share their scales. */
template <fm_format B, int ROWS, int COLUMNS, int STEPS, bool ALIKE> struct fine_scales {
  static constexpr int SHIFT = ALIKE ? 5 : 0;
  step_scales<ROWS, STEPS> a;
  step_scales<ALIKE ? 8 : COLUMNS, STEPS, SHIFT> b;
  struct of_stage {
    alignas(16) float a[STEPS][decltype(fine_scales::a)::PITCH];
    float b[STEPS][decltype(fine_scales::b)::PITCH];
  };

  __device__ __forceinline__ fine_scales(const call &c, int group, int first_row, int first_column)
      : a(c.plan.rows_of_a, group, first_row, c.p.m),
        b(c.plan.rows, group, first_column >> SHIFT, ((c.p.n - 1) >> SHIFT) + 1) {}

  __device__ __forceinline__ void fetch(const call &c, int first_block) {
    a.fetch(c.plan.rows_of_a, first_block, c.p.k);
    b.fetch(c.plan.rows, first_block, c.p.k);
  }

  __device__ __forceinline__ void store(const call &c, int first_block, of_stage &to) const {
    a.store(c.p.a.scale_dtype, first_block, c.p.k, 1, to.a);
    b.store(c.p.b.scale_dtype, first_block, c.p.k, B == FM_FORMAT_FP4 ? E4M3_UNIT : 1, to.b);
  }
};

template <fm_format A, fm_format B, int ROWS, int CONSUMERS, int BLOCKS, bool ALIKE>
struct fine : swapped<fine<A, B, ROWS, CONSUMERS, BLOCKS, ALIKE>, A, B, ROWS, CONSUMERS, BLOCKS,
                      fine_scales<B, ROWS, CONSUMERS * PIECE, BLOCKS * BLOCK_CODES, ALIKE>> {
  using base = typename fine::swapped;
  using typename base::accumulators, typename base::shared_layout, typename base::stage_values;
  static constexpr int STEPS = BLOCKS * BLOCK_CODES;
  static constexpr int REGISTERS = ROWS == 128 ? 224 : 0;

  FM_DEVICE void issue(accumulators &partial, const stage_values &values, int warp, int step) {
    const int byte = step % BLOCK_CODES * 32;
    const uint64_t a = fm_smem_desc<FM_BOX_BYTES>(fm_shared_address(values.a))
                           .at(step / BLOCK_CODES * sizeof values.a[0] + byte);
    if constexpr (B == FM_FORMAT_FP4) {
      fm_mma_fragment weights[1];
#pragma unroll
      for (int r = 0; r < 2; r++)
        widen_to_e4m3(codes_at<fine>(values, base::column_of(warp), step) + 8 * r * fine::B_WIDTH,
                      0, true, r, weights[0]);
      fence_fragments(weights);
      fm_wgmma_rs_any_width<FM_E4M3>(partial, weights[0], a, false);
    } else {
      const fm_smem_desc<FM_BOX_BYTES> b(fm_shared_address(values.b) +
                                         warp / 4 * PIECE * FM_BOX_BYTES);
      fm_wgmma_fence();
      fm_wgmma_e4m3<FM_E4M3, FP8_TYPE<A>>(
          partial, b.at(step / BLOCK_CODES * sizeof values.b[0] + byte), a, false);
    }
    fm_wgmma_commit();
  }

  FM_DEVICE void multiply_stage(const call &, accumulators &acc, const shared_layout &shared,
                                int stage, int warp) {
    const auto &scales = shared.scales[stage];
    accumulators partials[2];
    issue(partials[0], shared.values[stage], warp, 0);
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      const float *of_columns = &scales.b[step][ALIKE ? warp / 2 : base::column_of(warp)];
      const float factors[] = {of_columns[0], of_columns[ALIKE ? 0 : 8]};
      if (step + 1 < STEPS) {
        issue(partials[(step + 1) % 2], shared.values[stage], warp, step + 1);
        fm_wgmma_wait_for_older(partials[step % 2]);
      } else {
        fm_wgmma_wait(partials[step % 2]);
      }
      base::template promote<ALIKE>(acc, partials[step % 2], scales.a[step], factors);
      fm_fence_operand(acc);
    }
  }
};

} // namespace fm_gemm_on_sm90

#endif
