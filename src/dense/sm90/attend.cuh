/* A warpgroup that multiplies: 64 rows of a task, against each of its tiles in turn. */
#ifndef FM_DENSE_SM90_ATTEND_CUH
#define FM_DENSE_SM90_ATTEND_CUH

#include "attention/softmax.cuh"
#include "dense/sm90/tiles.cuh"
#include "gpu/pairs.cuh"

#include <float.h>

namespace {

constexpr int VALUES = 64; /* of a thread, in the logits and in the output */
/* Past this, the rounding of the largest logit could make its own weight overflow. */
constexpr float HUGE_LOGIT = 0x1p20f;
constexpr float LEAST_UNIT = 0x1p-120f;

FM_DEVICE int own_group() { return fm_warpgroup_index() - 1; }

/* Of a task's rows, this lane's number r of two. */
FM_DEVICE uint32_t own_row(const task &own, int r) {
  return own.first_row + (fm_unhoisted(fm_wave_index()) - 4) * FM_TILE + fm_tile_row(2 * r);
}

FM_DEVICE int column_of(int i) { return i / 4 * 8 + i % 2; } /* from this lane's first */

FM_DEVICE void mask(float (&dots)[VALUES], const job &work, const task &own, int tile,
                    uint4 present) {
  const int first = fm_lane() % 4 * 2;
  const uint32_t words[] = {present.x, present.y, present.z, present.w};
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const fm_key_range seen =
        fm_dense_visible(&work.p, &own.sequence, (int)(own_row(own, r) / work.group));
#pragma unroll
    for (int word = 0; word < KEYS / 32; word++) {
      const int start = tile * KEYS + 32 * word;
      const auto below = [&](int key) { return __funnelshift_lc(~0u, 0, max(key - start, 0)); };
      const uint32_t bits = (words[word] & below(seen.end) & ~below(seen.begin)) >> first;
#pragma unroll
      for (int i = 0; i < 16; i++)
        if (i / 2 % 2 == r && !(bits >> column_of(i) & 1))
          dots[16 * word + i] = -INFINITY;
    }
  }
}

FM_DEVICE void apply_page_scales(float (&dots)[VALUES], const float *scales) {
#pragma unroll
  for (int i = 0; i < VALUES; i += 4) {
    const float2 scale = *(const float2 *)&scales[column_of(i) + fm_lane() % 4 * 2];
#pragma unroll
    for (int j = 0; j < 4; j++)
      dots[i + j] = fm_rounded_product(dots[i + j], j % 2 ? scale.y : scale.x);
  }
}

/* Makes each dot product the tanh of itself times `factor`. */
FM_DEVICE void cap(float (&dots)[VALUES], float factor) {
#pragma unroll
  for (float &dot : dots)
    dot = tanhf(dot * factor);
}

/* What a warpgroup has of its rows so far. */
struct row_sums {
  fm_online_softmax softmax[2];
  float out[VALUES] = {};
  float unit[2] = {1, 1}; /* that `out` counts in */
};

FM_DEVICE void find_largest(const float (&values)[VALUES], float (&lane_largest)[2]) {
  float largest[4] = {values[0], values[1], values[2], values[3]};
#pragma unroll
  for (int i = 4; i < VALUES; i++)
    largest[i % 4] = fmaxf(largest[i % 4], values[i]);
#pragma unroll
  for (int r = 0; r < 2; r++)
    lane_largest[r] = fmaxf(largest[2 * r], largest[2 * r + 1]);
}

FM_DEVICE void scale_rows(float (&values)[VALUES], const float (&factors)[2]) {
  if (fm_wave_any(factors[0] != 1 || factors[1] != 1))
#pragma unroll
    for (int i = 0; i < VALUES; i++)
      values[i] = fm_rounded_product(values[i], factors[i / 2 % 2]);
}

/* Takes in dot products, whose logits in base 2 are `scale` times them, and finds the factors for
 * the earlier sums. */
FM_DEVICE void advance(const float (&dots)[VALUES], float scale, fm_online_softmax (&softmax)[2],
                       float (&corrections)[2]) {
  float largest[2];
  find_largest(dots, largest);
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const float logit = fm_rounded_product(largest[r], scale);
    corrections[r] = softmax[r].advance(fm_row_largest(softmax[r].hide_if_minor(logit)));
  }
}

/* Then turns them into weights. */
FM_DEVICE void weigh(float (&dots)[VALUES], float scale, fm_online_softmax (&softmax)[2]) {
  const bool huge[] = {fabsf(softmax[0].shift()) > HUGE_LOGIT,
                       fabsf(softmax[1].shift()) > HUGE_LOGIT};
  scale_rows(dots, {huge[0] ? scale : 1, huge[1] ? scale : 1});
#pragma unroll
  for (int i = 0; i < VALUES; i++) {
    fm_online_softmax &row = softmax[i / 2 % 2];
    dots[i] = fm_exp2(fmaf(dots[i], huge[i / 2 % 2] ? 1 : scale, -row.shift()));
    row.lane_total += dots[i];
  }
}

/* Multiplies weights by their values' scales, in units of the row's largest such product so far,
 * which bf16 then holds exactly. Turns `corrections` into those for sums in the new units. */
FM_DEVICE void fold_value_scales(float (&weights)[VALUES], const float *scales, float (&unit)[2],
                                 float (&corrections)[2]) {
  apply_page_scales(weights, scales);
  float largest[2];
  find_largest(weights, largest);
  float per_unit[2];
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const float before = unit[r] * corrections[r];
    unit[r] = fmaxf(fmaxf(before, fm_row_largest(largest[r])), LEAST_UNIT);
    per_unit[r] = __fdividef(1, unit[r]);
    corrections[r] = before == unit[r] ? 1 : before * per_unit[r];
  }
#pragma unroll
  for (int i = 0; i < VALUES; i++)
    weights[i] *= per_unit[i / 2 % 2];
}

FM_DEVICE void store_rows(const job &work, const task &own, fm_dtype type, const row_sums &sums) {
  const auto &[softmax, out, unit] = sums;
  const fm_dense_problem &p = work.p;
  const bool odd = fm_lane() % 2;
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const uint32_t row = own_row(own, r);
    const int query = (int)(row / work.group);
    const int head = (own.kv_head - query) * work.group + (int)row;
    const bool exists = query < own.sequence.queries;
    const float total = softmax[r].row_total();
    const float lse = (softmax[r].largest + log2f(total)) * FM_LN_2;
    const float factor = total == 0 ? 0 : fm_sink_gate(&p.sink, head, lse) / total * unit[r];
    if (exists && p.lse.data && fm_lane() % 4 == 0)
      *(float *)fm_at(&p.lse, own.sequence.first_query + query, head) = lse;
    char *to = (char *)fm_at(&p.out, own.sequence.first_query + query, head) + odd * 16 +
               fm_lane() / 2 % 2 * 8;
#pragma unroll
    for (int i = 2 * r; i < VALUES; i += 8) {
      /* A row that sees nothing is zero even beside a value that is not finite. */
      const uint32_t low =
          total == 0 ? 0 : fm_narrow_pair(type, out[i] * factor, out[i + 1] * factor);
      const uint32_t high =
          total == 0 ? 0 : fm_narrow_pair(type, out[i + 4] * factor, out[i + 5] * factor);
      /* Neighbours trade, so that each lane has four columns in a row. */
      const uint32_t traded = fm_from_lane_xor(odd ? low : high, 1);
      if (exists)
        __stcs((uint2 *)&to[i / 8 * 32], odd ? uint2{traded, high} : uint2{low, traded});
    }
  }
}

template <class T> struct attender {
  const job &work;
  shared_layout &shared;
  const int group = own_group();
  fm_ring<SLOTS> ring = {};

  __device__ __forceinline__ void release(fm_mbarrier &barrier) const {
    __syncwarp();
    if (fm_elect())
      barrier.arrive();
  }

  __device__ __forceinline__ void start_logits(float (&dots)[VALUES]) const {
    const fm_matrix<WIDTH> q(fm_shared_address(shared.q[0]) + group * GROUP_ROWS * WIDTH);
    const fm_matrix<WIDTH> keys(fm_shared_address(shared.tiles[ring.slot][0]));
    fm_wgmma_begin();
#pragma unroll
    for (int i = 0; i < 4 * T::Q_PANELS; i++)
      fm_wgmma_n128<T::Q>(dots, q.at(i / 4 * Q_PANEL_BYTES + i % 4 * 32),
                          keys.at(i / 4 * PANEL_BYTES + i % 4 * 32), i > 0);
    fm_wgmma_commit();
  }

  __device__ __forceinline__ void start_values(float (&weights)[VALUES], float (&corrections)[2],
                                               row_sums &sums) const {
    /* A total is never negative, but ptxas cannot know, and so does not put off the additions
     * until the weights no longer fit in registers. */
    const uint32_t zero =
        (fm_bits_of(sums.softmax[0].lane_total) | fm_bits_of(sums.softmax[1].lane_total)) >> 31;
    await_tile({ring.slot, ring.parity + zero});
    if (T::FP8_CACHE)
      fold_value_scales(weights, shared.scales[ring.slot], sums.unit, corrections);
    fm_tile_operand packed[KEYS / FM_TILE];
#pragma unroll
    for (int i = 0; i < VALUES; i += 2) {
      uint32_t &pair = packed[i / 8].pairs[i / 2 % 4];
      pair = fm_narrow_pair(T::VALUE, weights[i], weights[i + 1]);
      asm volatile("" : "+r"(pair));
    }
    if (T::FP8_CACHE)
      scale_rows(sums.out, corrections);
    fm_pin(sums.out);
    const fm_matrix<WIDTH> values(fm_shared_address(shared.tiles[ring.slot][0]), PANEL_BYTES);
    fm_wgmma_begin();
#pragma unroll
    for (int i = 0; i < KEYS / FM_TILE; i++)
      fm_wgmma_n128_transposed<T::VALUE>(sums.out, packed[i], values.at(i * FM_TILE * WIDTH));
    fm_wgmma_commit();
  }

  __device__ __forceinline__ void await_tile(fm_ring<SLOTS> at) const {
    shared.full[at.slot].wait(at.parity);
    fm_fence_async_proxy();
  }

  __device__ __forceinline__ void attend(const task &own, float scale) {
    const fm_dense_problem &p = work.p;
    const int end_tile = fm_uniform(own.end_tile);
    const int first_whole = fm_uniform(own.first_whole);
    const int end_whole = fm_uniform(own.end_whole);
    const float to_logit = fmaxf((p.soft_cap != 0 ? p.soft_cap : scale) * FM_LOG2_E, FLT_MIN);
    row_sums sums;
    if (T::FP8_CACHE)
      sums.unit[0] = sums.unit[1] = LEAST_UNIT;
    await_tile(ring);
#pragma unroll 1
    for (int tile = fm_uniform(own.first_tile); tile < end_tile; tile++) {
      float dots[VALUES];
      start_logits(dots);
      const uint4 present = *(const uint4 *)shared.present[ring.slot];
      fm_wgmma_wait(dots);
      if (T::FP8_CACHE)
        apply_page_scales(dots, shared.scales[ring.slot]);
      release(shared.empty[ring.slot]);
      if (tile + 1 == end_tile)
        release(shared.q_empty);
      ring.advance();

      if (p.soft_cap != 0)
        cap(dots, scale / p.soft_cap);
      if (tile < first_whole || tile >= end_whole ||
          (present.x & present.y & present.z & present.w) != ~0u)
        mask(dots, work, own, tile, present);
      float corrections[2];
      advance(dots, to_logit, sums.softmax, corrections);
      if (!T::FP8_CACHE)
        scale_rows(sums.out, corrections);
      weigh(dots, to_logit, sums.softmax);

      start_values(dots, corrections, sums);
      const int slot = ring.slot;
      ring.advance();
      if (tile + 1 < end_tile)
        await_tile(ring);
      fm_wgmma_wait(sums.out);
      release(shared.empty[slot]);
    }
    store_rows(work, own, T::Q == FM_E4M3 ? p.out.dtype : T::Q, sums);
  }

  __device__ __forceinline__ void run() {
    const float scale = work.p.scale * fm_f32_or(&work.p.q_scale, 0, 0, 1);
    for (int count = 0;; count++) {
      shared.q_full.wait(count & 1);
      const task &own = shared.tasks[count % TASKS];
      if (fm_uniform(own.end_tile) == 0)
        return;
      attend(own, scale);
    }
  }
};

} // namespace

#endif
