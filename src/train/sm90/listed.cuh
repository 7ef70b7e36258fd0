/* What Hopper's two backward passes over lists share. A CTA has 64 heads of one query, takes its
 * keys 64 at a time, and scatters their terms of grad_k to the key sums. */
#ifndef FM_TRAIN_SM90_LISTED_CUH
#define FM_TRAIN_SM90_LISTED_CUH

#include "gpu/launch.cuh"
#include "sm90/cp_async.cuh"
#include "sm90/wgmma.cuh"
#include "train/key_sums.cuh"

namespace {

constexpr int ROWS = 64;   /* heads of a CTA, and keys of a step */
constexpr int WIDTH = 128; /* bytes in a row of a swizzled panel */

using panel = uint8_t[ROWS * WIDTH];
using accumulator = float[ROWS / 2];

FM_DEVICE int own_row() { return fm_warp_index() % 4 * FM_TILE + fm_lane() / 4; }

/* This lane's ldmatrix or stmatrix offset for a warp's 16 x 16 piece of a panel. */
FM_DEVICE int piece_offset(int piece) {
  return (int)fm_swizzle<WIDTH>((fm_warp_index() % 4 * FM_TILE + fm_lane() % 16) * WIDTH +
                                fm_lane() / 16 * 16) ^
         piece * 32;
}

FM_DEVICE void store_piece(panel &to, int piece, const float *values) {
  fm_stmatrix(fm_shared_address(to) + piece_offset(piece), fm_pack_fragment(values));
}

/* A transposed operand is MN-major: it has a row for each k. */
template <bool TRANSPOSED_LEFT, bool TRANSPOSED_RIGHT>
FM_DEVICE void multiply(accumulator &acc, const panel &left, const panel &right, bool accumulate) {
  const fm_smem_desc<WIDTH> a(fm_shared_address(left));
  const fm_smem_desc<WIDTH> b(fm_shared_address(right));
#pragma unroll
  for (int k = 0; k < ROWS; k += FM_TILE)
    fm_wgmma_n64<TRANSPOSED_LEFT, TRANSPOSED_RIGHT>(acc, a.at(k * (TRANSPOSED_LEFT ? WIDTH : 2)),
                                                    b.at(k * (TRANSPOSED_RIGHT ? WIDTH : 2)),
                                                    accumulate || k);
}

template <int PANELS>
FM_DEVICE void find_dots(accumulator &acc, const panel *heads, const panel *kv) {
  fm_wgmma_fence();
#pragma unroll
  for (int i = 0; i < PANELS; i++)
    multiply<false, false>(acc, heads[i], kv[i], i > 0);
  fm_wgmma_commit();
  fm_wgmma_wait(acc);
}

/* row_at(i) may be NULL for zeros. */
template <int PANELS, class RowAt>
FM_DEVICE void copy_rows(panel *to, const void *any_row, RowAt row_at) {
  const int thread = (int)threadIdx.x % FM_WARPGROUP;
#pragma unroll 1
  for (int i = thread / 8; i < ROWS; i += FM_WARPGROUP / 8) {
    const char *row = (const char *)row_at(i);
    const char *from = (row ? row : (const char *)any_row) + thread % 8 * 16;
    const uint32_t line = fm_swizzle<WIDTH>(fm_shared_address(to) + i * WIDTH + thread % 8 * 16);
#pragma unroll
    for (int j = 0; j < PANELS; j++)
      fm_cp_async_16(line + j * sizeof(panel), from + j * WIDTH, row);
  }
}

/* The CTAs of a launch, and where their terms go. */
struct term_sink {
  fm_key_sums sums;
  fm_key_rows rows; /* if deterministic: `row_pitch` for each CTA */
  int row_pitch, head_tiles;
  int64_t first_cta, ctas, ctas_per_launch;

  /* The struct must start zeroed. `row_bytes` is the workspace budget for `rows`. */
  void plan(const fm_gradients &p, int64_t row_bytes, const fm_exec *exec, fm_arena *arena) {
    sums = fm_plan_key_sums(&p, arena);
    head_tiles = (int)fm_ceil_div(p.heads, ROWS);
    ctas = (int64_t)p.lists.queries * head_tiles;
    ctas_per_launch = FM_KEY_SUM_CHAIN * fm_max(head_tiles, 1);
    if (!p.deterministic)
      return;
    row_pitch = (int)fm_round_up(fm_max(p.lists.columns, 1), ROWS);
    ctas_per_launch =
        fm_clamp(fm_key_rows_that_fit(row_bytes, p.dim) / row_pitch, 1, ctas_per_launch);
    if (ctas_per_launch > exec->num_sms)
      ctas_per_launch -= ctas_per_launch % exec->num_sms;
    rows = fm_plan_key_rows(fm_min(ctas_per_launch, ctas) * row_pitch, p.dim, arena);
  }
};

/* A Job is a term_sink with a problem `p`. */
template <class Job>
fm_status launch_ctas(void (*kernel)(Job), int threads, size_t shared_bytes, Job work,
                      const fm_exec *exec) {
  FM_TRY(fm_start_key_sums(&work.sums, work.p.base.accumulate, exec));
  for (; work.first_cta < work.ctas; work.first_cta += work.ctas_per_launch) {
    const int64_t count = fm_min(work.ctas_per_launch, work.ctas - work.first_cta);
    FM_TRY(fm_launch(kernel, {(unsigned)count, threads, shared_bytes}, exec, work));
    if (work.p.base.deterministic)
      FM_TRY(fm_add_key_rows(work.sums, work.rows, count * work.row_pitch, exec));
    FM_TRY(fm_carry_key_sums_if_due(&work.sums, work.first_cta / work.head_tiles,
                                    (work.first_cta + count) / work.head_tiles, exec));
  }
  return fm_finish_key_sums(&work.sums, exec);
}

struct head_tile {
  int t, first_head;

  __device__ __forceinline__ explicit head_tile(const term_sink &work)
      : t((int)fm_quotient(work.first_cta + blockIdx.x, work.head_tiles)),
        first_head((int)(work.first_cta + blockIdx.x - (int64_t)t * work.head_tiles) * ROWS) {}
};

/* One panel of the terms of the keys at `place` and on. Neighbouring lanes exchange pairs, so that
 * each can write a float4. */
template <bool DETERMINISTIC>
FM_DEVICE void scatter_terms(const term_sink &work, const int32_t *keys, int place, int index,
                             const accumulator &terms) {
  const bool odd = fm_lane() % 2;
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int entry = place + own_row() + 8 * r;
    const int32_t key = keys[own_row() + 8 * r];
    float *row = DETERMINISTIC ? work.rows.row((int64_t)blockIdx.x * work.row_pitch + entry)
                               : fm_sums_of_key(&work.sums, key);
    row += index * ROWS + (odd ? 8 : 0) + fm_lane() % 4 / 2 * 4;
#pragma unroll
    for (int piece = 0; piece < ROWS / FM_TILE; piece++) {
      const float *own = &terms[8 * piece + 2 * r];
      const float x = fm_shuffle_xor(odd ? own[0] : own[4], 1);
      const float y = fm_shuffle_xor(odd ? own[1] : own[5], 1);
      const float4 run = {odd ? x : own[0], odd ? y : own[1], odd ? own[4] : x, odd ? own[5] : y};
      if (DETERMINISTIC)
        __stcs((float4 *)(row + piece * FM_TILE), run);
      else if (key >= 0)
        fm_accumulate(row + piece * FM_TILE, run);
    }
  }
}

} // namespace

#endif
