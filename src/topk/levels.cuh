/* Top-k on a GPU runs in levels. A level cuts each row into slices and keeps the best of each, in
 * order of position, as the next level's row. The level that has one slice writes the result.
 * Levels work on the sort keys of keys.cuh. */
#ifndef FM_TOPK_LEVELS_CUH
#define FM_TOPK_LEVELS_CUH

#include "core/arena.h"
#include "gpu/launch.cuh"
#include "topk/keys.cuh"
#include "topk/numbering.cuh"

#include <type_traits>

/* Online softmax state: row_sum is the sum of exp((x - row_max) / temperature) over some logits. */
struct fm_exp_sum {
  float row_max, row_sum;
};

struct fm_topk_job {
  fm_topk_problem p;    /* an x of FM_I32 is scratch that holds keys; values are their f32 scores */
  int32_t planned_rows; /* at least p.rows; fixes the levels, and so the workspace */
  bool first_uses_pdl;  /* the previous kernel makes x, and calls fm_grid_dependency_sync */
};

/* For other families too. Without `launches` it only reserves its workspace in the arena. */
fm_status fm_run_levels(const fm_topk_job &job, const fm_exec *exec, fm_arena *arena,
                        bool launches);

/* Rows that a level reads or writes. */
struct fm_level_rows {
  char *elements;                        /* x, the result's values (NULL if unwanted), or keys */
  char *positions;                       /* NULL for x, whose indices are its positions */
  int64_t element_pitch, position_pitch; /* in bytes */
  fm_dtype dtype;                        /* FM_I32 for keys */
  int32_t width;
};

struct fm_level {
  fm_level_rows in, out;
  bool first, last;
  bool use_pdl;
  int32_t slice, slices; /* blockIdx.x is row * slices + its slice */
  int32_t keep;          /* of each slice; at least 1 */
  int32_t slots;         /* written for each slice, blanks included */
  int32_t partials_per_row;
  fm_exp_sum *partials; /* of the first level's slices, for log-probabilities */
};

constexpr int FM_BITONIC_KEEP = 32;
constexpr int FM_BITONIC_SLICE = 1024;
constexpr int FM_RADIX_SLICE = 32768; /* longer ones are read several times */
constexpr int FM_RADIX_STAGED = 8192; /* and so are those of which more are kept */
constexpr int FM_RADIX_SORTED = 2048; /* the most that it can put in order of rank */

fm_status fm_launch_bitonic_level(const fm_topk_job &job, const fm_level &level,
                                  const fm_exec *exec);
fm_status fm_launch_radix_level(const fm_topk_job &job, const fm_level &level, const fm_exec *exec);
/* Sorts level.in whole and writes the result. */
fm_status fm_run_sort(const fm_topk_job &job, const fm_level &level, const fm_exec *exec,
                      fm_arena *arena, bool launches);

/* Keys of the elements at row[i * STEP] that lie before row[left], and blanks for the others. */
template <fm_dtype TYPE, int STEP, int N>
FM_DEVICE void fm_load_keys(uint32_t (&keys)[N], const char *row, int first, int left, float sign) {
  using element = std::conditional_t<TYPE == FM_F32 || TYPE == FM_I32, uint32_t, uint16_t>;
  const element *own = (const element *)row + first;
  const auto key_of = [&](uint32_t code) {
    return TYPE == FM_I32
               ? code
               : fm_sort_key(TYPE == FM_F16 ? fm_widen_f16((uint16_t)code)
                                            : fm_float_of(TYPE == FM_BF16 ? code << 16 : code),
                             sign);
  };
  if (N > 8 && !fm_warp_any((N - 1) * STEP >= left)) {
#pragma unroll
    for (int i = 0; i < N; i++)
      keys[i] = key_of(own[i * STEP]);
    return;
  }
#pragma unroll
  for (int i = 0; i < N; i++)
    keys[i] = i * STEP < left ? own[i * STEP] : 0;
#pragma unroll
  for (int i = 0; i < N; i++)
    keys[i] = i * STEP < left ? key_of(keys[i]) : 0;
}

/* One row of a level. */
struct fm_level_row {
  const fm_topk_job &job;
  const fm_level &level;
  int row;
  const char *elements = level.first && job.p.starts.data && row < job.p.rows
                             ? (const char *)fm_topk_range(&job.p, row)
                             : level.in.elements + row * level.in.element_pitch;

  __device__ __forceinline__ int length() const {
    return level.first ? fm_topk_length(&job.p, row) : level.in.width;
  }

  /* keys[i] becomes that of element first + i * STEP, or a blank from `end` on. Warp-collective. */
  template <int STEP, int N>
  __device__ __forceinline__ void load(uint32_t (&keys)[N], int first, int end) const {
    const float sign = job.p.smallest ? -1.0f : 1.0f;
    if (level.in.dtype == FM_F32)
      fm_load_keys<FM_F32, STEP>(keys, elements, first, end - first, sign);
    else if (level.in.dtype == FM_I32)
      fm_load_keys<FM_I32, STEP>(keys, elements, first, end - first, sign);
    else if (level.in.dtype == FM_BF16)
      fm_load_keys<FM_BF16, STEP>(keys, elements, first, end - first, sign);
    else
      fm_load_keys<FM_F16, STEP>(keys, elements, first, end - first, sign);
  }

  __device__ __forceinline__ uint32_t key(int index) const {
    const float x =
        fm_load_float(elements, level.in.dtype == FM_I32 ? FM_F32 : level.in.dtype, index);
    return level.in.dtype == FM_I32 ? fm_bits_of(x) : fm_sort_key(x, job.p.smallest ? -1.0f : 1.0f);
  }
};

/* Orders as selection does, within one row of a level. A blank's is 0. */
FM_DEVICE uint64_t fm_level_rank(uint32_t key, int index) {
  return key ? (uint64_t)key << 32 | ~(uint32_t)index : 0;
}

/* (x - row_max) / temperature, where equal infinities differ by 0. */
FM_DEVICE float fm_logit_gap(float x, float row_max, float inv_temperature) {
  return x == row_max ? 0 : (x * 0.5f - row_max * 0.5f) * (2 * inv_temperature);
}

/* Every lane gets the warp's total. */
FM_DEVICE fm_exp_sum fm_warp_exp_sum(fm_exp_sum own, float inv_temperature) {
  const float row_max = fm_warp_reduce(own.row_max, fm_maximum{});
  return {row_max,
          fm_warp_reduce(own.row_sum * expf(fm_logit_gap(own.row_max, row_max, inv_temperature)),
                         fm_plus{})};
}

FM_DEVICE fm_exp_sum fm_combine_exp_sums(fm_exp_sum a, fm_exp_sum b, float inv_temperature) {
  const float row_max = fmaxf(a.row_max, b.row_max);
  return {row_max, a.row_sum * expf(fm_logit_gap(a.row_max, row_max, inv_temperature)) +
                       b.row_sum * expf(fm_logit_gap(b.row_max, row_max, inv_temperature))};
}

/* What turns a row's logits into log-probabilities. */
struct fm_normalizer {
  float inv_temperature, row_max, log_sum;
};

/* Combines the first level's partials. Warp-collective. */
FM_DEVICE fm_normalizer fm_normalizer_of(const fm_level_row &from) {
  const fm_level &level = from.level;
  const float inv_temperature = 1.0f / fm_topk_temperature(&from.job.p, from.row);
  fm_exp_sum total = {-INFINITY, 0};
#pragma unroll 1
  for (int i = fm_lane(); i < level.partials_per_row; i += FM_WARP_SIZE)
    total = fm_combine_exp_sums(
        total, level.partials[(int64_t)from.row * level.partials_per_row + i], inv_temperature);
  total = fm_warp_exp_sum(total, inv_temperature);
  return {inv_temperature, total.row_max,
          total.row_max == -INFINITY ? INFINITY : logf(total.row_sum)};
}

/* Whole warps write slots `begin` to `end` - 1 of what the level keeps of a slice, with a stride of
 * `threads`. index_at(slot) is in the level's row, or -1 for a blank. */
template <class IndexAt>
FM_DEVICE void fm_write_kept(const fm_level_row &from, int slice, int begin, int end, int thread,
                             int threads, IndexAt index_at) {
  const fm_topk_job &job = from.job;
  const fm_level &level = from.level;
  const int32_t *in_positions =
      (const int32_t *)(level.in.positions + from.row * level.in.position_pitch);
  int32_t *positions =
      (int32_t *)(level.out.positions + from.row * level.out.position_pitch) + slice * level.keep;
  char *values = level.out.elements + from.row * level.out.element_pitch;
  const char *x = (const char *)fm_topk_range(&job.p, from.row);
  const bool renumbers = level.last && (job.p.slots || job.p.starts.data);
  const auto write = [&](auto *to, auto value_of) {
  /* Two slots at once, so that their loads overlap. */
#pragma unroll 1
    for (int slot = begin + thread; slot < end; slot += 2 * threads) {
      int written[2];
      std::remove_reference_t<decltype(*to)> value[2];
#pragma unroll
      for (int i = 0; i < 2; i++) {
        const int index = slot + i * threads < end ? index_at(slot + i * threads) : -1;
        written[i] = !level.first && index >= 0 ? in_positions[index] : index;
        value[i] = value_of(index, written[i]);
      }
      if (renumbers)
        fm_numbering::of_row(job.p, from.row).apply(job.p, written);
#pragma unroll
      for (int i = 0; i < 2; i++)
        if (slot + i * threads < end) {
          positions[slot + i * threads] = written[i];
          if (level.out.elements)
            to[slot + i * threads] = value[i];
        }
    }
  };
  /* Values are read again from x, because a key forgets the sign of a zero and a NaN's payload. */
  const float padding = job.p.smallest ? INFINITY : -INFINITY;
  if (!level.last) {
    write((uint32_t *)values + slice * level.keep,
          [&](int index, int) { return index < 0 ? 0 : from.key(index); });
  } else if (job.p.logprobs) {
    const fm_normalizer by = fm_normalizer_of(from);
    write((float *)values, [&](int index, int) {
      return index < 0 ? padding
                       : fm_logit_gap(fm_sort_key_score(from.key(index)), by.row_max,
                                      by.inv_temperature) -
                             by.log_sum;
    });
    if (begin + thread == 0 && job.p.lse.data)
      *(float *)fm_at(&job.p.lse, from.row, 0) =
          by.row_max == -INFINITY ? by.row_max : by.row_max * by.inv_temperature + by.log_sum;
  } else if (job.p.x.element_size == 2) {
    const uint16_t padding16 =
        (job.p.x.dtype == FM_BF16 ? 0x7f80 : 0x7c00) | (job.p.smallest ? 0 : 0x8000);
    write((uint16_t *)values, [&](int, int position) {
      return position < 0 || !level.out.elements ? padding16 : ((const uint16_t *)x)[position];
    });
  } else {
    write((float *)values, [&](int, int position) {
      if (position < 0 || !level.out.elements)
        return padding;
      const float value = ((const float *)x)[position];
      return job.p.x.dtype == FM_I32 ? fm_sort_key_score(fm_bits_of(value)) : value;
    });
  }
}

#endif
