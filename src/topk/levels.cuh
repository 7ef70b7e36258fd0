/* Top-k on a GPU runs in levels. A level cuts each row into slices and keeps the best of each, in
 * order of position, as the next level's row. The level that has one slice writes the result.
 *
 * Levels work on keys: fm_score_key of the element, or of its negative for the smallest, with NaN
 * raised to 1 so that 0 can mean a blank, which is never selected. */
#ifndef FM_TOPK_LEVELS_CUH
#define FM_TOPK_LEVELS_CUH

#include "core/arena.h"
#include "core/pages.h"
#include "gpu/launch.cuh"
#include "gpu/numeric.cuh"
#include "topk/topk.h"

/* As fm_score_key, in fewer instructions. Adding +0 leaves only one zero. */
FM_DEVICE uint32_t fm_level_key(float x, float sign) {
  const uint32_t bits = fm_bits_of(fmaf(x, sign, 0.0f));
  return isnan(x) ? 1 : bits >> 31 ? 0 - bits : bits | 0x80000000;
}

FM_DEVICE float fm_level_score(uint32_t key) { return fm_key_score(key == 1 ? 0 : key); }

/* The sum of exp((x - largest) / temperature) over some logits. */
struct fm_exp_sum {
  float largest, sum;
};

struct fm_topk_job {
  fm_topk_problem p;    /* an x of FM_I32 holds keys, and its values are their f32 scores */
  int32_t planned_rows; /* at least p.rows; fixes the levels, and so the workspace */
  bool writes_slots;    /* through `table`, whose query first_query is row 0 */
  int32_t first_query;
  fm_page_table table;
};

/* For other families too. Without `launches` it only takes its workspace from the arena. */
fm_status fm_run_levels(const fm_topk_job &job, const fm_exec *exec, fm_arena *arena,
                        bool launches);

/* Candidates between levels, [row][width]. */
struct fm_level_rows {
  uint32_t *keys; /* NULL for x before the first level, and for the result after the last */
  int32_t *positions;
  int32_t width;
};

struct fm_level {
  fm_level_rows in, out;
  int32_t slice, slices; /* a block's x is row * slices + its slice */
  int32_t keep;          /* of each slice; at least 1 */
  int32_t sums_per_row;
  fm_exp_sum *sums; /* of the first level's slices, for log-probabilities */
};

constexpr int FM_BITONIC_KEEP = 32;
constexpr int FM_BITONIC_SLICE = 1024;
constexpr int FM_RADIX_SLICE = 32768; /* longer ones are read several times */
constexpr int FM_RADIX_SORTED = 2048; /* the most that it can put in order of rank */

fm_status fm_launch_bitonic_level(const fm_topk_job &job, const fm_level &level,
                                  const fm_exec *exec);
fm_status fm_launch_radix_level(const fm_topk_job &job, const fm_level &level, const fm_exec *exec);
/* Sorts level.in whole and writes the result. */
fm_status fm_run_sort(const fm_topk_job &job, const fm_level &level, const fm_exec *exec,
                      fm_arena *arena, bool launches);

/* One row of a level. */
struct fm_level_row {
  const fm_topk_job &job;
  const fm_level &level;
  int row;

  __device__ __forceinline__ int length() const {
    return level.in.keys ? level.in.width : fm_topk_length(&job.p, row);
  }

  /* keys[i] becomes that of element first + i * STEP, or a blank from `end` on. Only the first
   * `count`, a multiple of 4, are set. */
  template <int STEP, int N>
  __device__ __forceinline__ void load(uint32_t (&keys)[N], int first, int end,
                                       int count = N) const {
    const fm_dtype dtype = level.in.keys ? (fm_dtype)FM_I32 : job.p.x.dtype;
    const void *data =
        level.in.keys ? level.in.keys + (int64_t)row * level.in.width : fm_at(&job.p.x, row, 0);
    const float sign = job.p.smallest ? -1.0f : 1.0f;
    const auto each = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < N; i++)
        if (i / 4 * 4 < count)
          visit(keys[i], i * STEP, i * STEP < end - first);
    };
    if (dtype == FM_F32 || dtype == FM_I32)
      each([&](uint32_t &key, int at, bool inside) {
        key = inside ? ((const uint32_t *)data + first)[at] : 0;
      });
    else
      each([&](uint32_t &key, int at, bool inside) {
        key = inside ? ((const uint16_t *)data + first)[at] : 0;
      });
    if (dtype == FM_BF16)
      each([](uint32_t &key, int, bool) { key <<= 16; });
    if (dtype == FM_F16)
      each([](uint32_t &key, int, bool) { key = fm_bits_of(fm_widen_f16((uint16_t)key)); });
    if (dtype != FM_I32)
      each([&](uint32_t &key, int, bool inside) {
        key = inside ? fm_level_key(fm_float_of(key), sign) : 0;
      });
  }

  __device__ __forceinline__ uint32_t key(int index) const {
    uint32_t keys[1];
    load<1>(keys, index, index + 1);
    return keys[0];
  }

  __device__ __forceinline__ int position(int index) const {
    return level.in.keys && index >= 0 ? level.in.positions[(int64_t)row * level.in.width + index]
                                       : index;
  }
};

/* Orders as selection does, within one row of a level. A blank's is 0. */
FM_DEVICE uint64_t fm_level_rank(uint32_t key, int index) {
  return key ? (uint64_t)key << 32 | ~(uint32_t)index : 0;
}

/* x - largest over the temperature, where equal infinities differ by 0. */
FM_DEVICE float fm_logit_gap(float x, float largest, float per_temperature) {
  return x == largest ? 0 : (x * 0.5f - largest * 0.5f) * (2 * per_temperature);
}

/* Every lane gets the wave's total. */
FM_DEVICE fm_exp_sum fm_wave_exp_sum(fm_exp_sum own, float per_temperature) {
  const float largest = fm_wave_reduce(own.largest, fm_larger{});
  return {largest,
          fm_wave_reduce(own.sum * expf(fm_logit_gap(own.largest, largest, per_temperature)),
                         fm_add{})};
}

FM_DEVICE fm_exp_sum fm_merge_exp_sums(fm_exp_sum a, fm_exp_sum b, float per_temperature) {
  const float largest = fmaxf(a.largest, b.largest);
  return {largest, a.sum * expf(fm_logit_gap(a.largest, largest, per_temperature)) +
                       b.sum * expf(fm_logit_gap(b.largest, largest, per_temperature))};
}

/* Writes what a level keeps of a slice. Whole waves construct it. */
struct fm_level_writer {
  fm_level_row from;
  int slice;
  float per_temperature = 1, largest = 0, log_sum = 0;

  __device__ __forceinline__ fm_level_writer(fm_level_row row, int slice_)
      : from(row), slice(slice_) {
    const fm_level &level = from.level;
    if (!level.sums || level.out.keys)
      return;
    per_temperature = 1.0f / fm_topk_temperature(&from.job.p, from.row);
    fm_exp_sum total = {-INFINITY, 0};
    for (int i = fm_lane(); i < level.sums_per_row; i += FM_WAVE)
      total = fm_merge_exp_sums(total, level.sums[(int64_t)from.row * level.sums_per_row + i],
                                per_temperature);
    total = fm_wave_exp_sum(total, per_temperature);
    largest = total.largest;
    log_sum = largest == -INFINITY ? INFINITY : logf(total.sum);
  }

  /* How many the level writes for the slice, blanks included. */
  __device__ __forceinline__ int slots() const {
    return from.level.out.keys ? from.level.keep : from.job.p.k;
  }

  /* `index` is in the level's row, or -1 for a blank. */
  __device__ __forceinline__ void write(int slot, int index) const {
    const fm_level_rows &out = from.level.out;
    if (out.keys) {
      const int64_t at = (int64_t)from.row * out.width + slice * from.level.keep + slot;
      out.keys[at] = index < 0 ? 0 : from.key(index);
      out.positions[at] = from.position(index);
      return;
    }
    const fm_topk_job &job = from.job;
    int position = from.position(index);
    if (job.p.values.data)
      write_value(slot, position);
    if (job.writes_slots && position >= 0)
      position =
          fm_slot_of(&job.table, fm_sequence_of(&job.table, job.first_query + from.row), position);
    ((int32_t *)fm_at(&job.p.indices, from.row, 0))[slot] = position;
  }

  /* Blanks from `count` on, and the row's lse, shared among `threads`. */
  __device__ __forceinline__ void finish(int count, int thread, int threads) const {
#pragma unroll 1
    for (int slot = count + thread; slot < slots(); slot += threads)
      write(slot, -1);
    if (thread == 0 && from.job.p.lse.data && !from.level.out.keys)
      *(float *)fm_at(&from.job.p.lse, from.row, 0) =
          largest == -INFINITY ? largest : largest * per_temperature + log_sum;
  }

  /* Read again from x, because a key forgets the sign of a zero and the payload of a NaN. */
  __device__ __forceinline__ void write_value(int slot, int position) const {
    const fm_topk_problem &p = from.job.p;
    const void *x = fm_at(&p.x, from.row, 0);
    void *values = fm_at(&p.values, from.row, 0);
    if (p.values.dtype != FM_F32) {
      const uint16_t padding =
          (p.values.dtype == FM_BF16 ? 0x7f80 : 0x7c00) | (p.smallest ? 0 : 0x8000);
      ((uint16_t *)values)[slot] = position < 0 ? padding : ((const uint16_t *)x)[position];
      return;
    }
    float value = p.smallest ? INFINITY : -INFINITY;
    if (position >= 0) {
      value = fm_load_float(x, p.x.dtype, position);
      if (p.x.dtype == FM_I32)
        value = fm_level_score(fm_bits_of(value));
      if (p.logprobs)
        value = fm_logit_gap(value, largest, per_temperature) - log_sum;
    }
    ((float *)values)[slot] = value;
  }
};

#endif
