/* A level for any k, by radix select. A CTA holds its slice's keys in registers, up to 32 a thread,
 * and finds the threshold 11 bits at a time with shared-memory histograms, which costs the same on
 * any distribution. Ballots then turn the comparisons into bitmaps, from which the best come out in
 * order of position. A slice too long for the registers is read again for each step. Bound by
 * instruction issue. */
#include "gpu/vector.cuh"
#include "topk/histogram.cuh"
#include "topk/levels.cuh"
#include "topk/sort.cuh"

namespace {

constexpr int WORD = 32; /* bits of a bitmap that a thread takes */
constexpr int DIGITS = 3;
constexpr int BINS = 1 << 11;

/* Each thread holds ITEMS keys. A STREAMED slice has more than the CTA holds. */
template <int THREADS_, int ITEMS_, bool STREAMED_ = false> struct tiling {
  static constexpr int THREADS = THREADS_, ITEMS = ITEMS_, CHUNK = THREADS * ITEMS;
  static constexpr bool STREAMED = STREAMED_;
  static constexpr int CTAS_PER_SM = 1024 / THREADS;
  using cta = fm_cta<THREADS>;

  struct shared_layout {
    union {
      struct alignas(16) {
        int bins[BINS];
        int overflow[4]; /* counts the keys that earlier digits have ruled out */
      } digits[DIGITS];
      struct alignas(16) {
        int32_t indices[FM_RADIX_STAGED];
        uint32_t above[THREADS], tied[THREADS]; /* bitmaps */
      };
    };
    fm_bin_search search;
    fm_exp_sum warp_partials[THREADS / FM_WARP_SIZE];
  };
};

/* A warp-striped layout: each warp holds a contiguous range, with its lanes interleaved. */
template <class T> struct slice_reader {
  const fm_level_row &row;
  int begin, end;
  uint32_t keys[T::ITEMS];

  __device__ __forceinline__ void load(int first) {
    row.load<FM_WARP_SIZE>(keys, first + fm_warp_index() * T::ITEMS * FM_WARP_SIZE + fm_lane(),
                           end);
  }

  /* Calls visit(first element) with each chunk in `keys`, in order. */
  template <class Visit> __device__ __forceinline__ void for_each_chunk(Visit visit) {
    if constexpr (T::STREAMED)
      for (int first = begin; first < end; first += T::CHUNK) {
        load(first);
        visit(first);
      }
    else
      visit(begin);
  }
};

template <class T>
FM_DEVICE void sum_exponentials(slice_reader<T> &reader, typename T::shared_layout &shared) {
  const float inv_temperature = 1.0f / fm_topk_temperature(&reader.row.job.p, reader.row.row);
  fm_exp_sum total = {-INFINITY, 0};
  reader.for_each_chunk([&](int) {
    uint32_t best = fm_sort_key(-INFINITY, 1);
#pragma unroll
    for (const uint32_t key : reader.keys)
      best = max(best, key);
    fm_exp_sum own = {fm_sort_key_score(best), 0};
#pragma unroll
    for (const uint32_t key : reader.keys) /* fmaxf drops the NaN of a NaN or a blank */
      own.row_sum += fmaxf(
          fm_exp2(fm_logit_gap(fm_sort_key_score(key), own.row_max, inv_temperature * FM_LOG2_E)),
          0);
    total = T::STREAMED ? fm_combine_exp_sums(total, own, inv_temperature) : own;
  });
  total = fm_warp_exp_sum(total, inv_temperature);
  if (fm_lane() == 0)
    shared.warp_partials[fm_warp_index()] = total;
  __syncthreads();
  if (fm_warp_index() > 0)
    return;
  total = fm_lane() < T::THREADS / FM_WARP_SIZE ? shared.warp_partials[fm_lane()]
                                                : fm_exp_sum{-INFINITY, 0};
  total = fm_warp_exp_sum(total, inv_temperature);
  if (fm_lane() == 0)
    reader.row.level.partials[blockIdx.x] = total;
}

/* How far the nearest key at or above `floor` is from it. */
template <int N> FM_DEVICE uint32_t nearest_above(const uint32_t (&keys)[N], uint32_t floor) {
  uint32_t nearest = ~0u;
#pragma unroll
  for (const uint32_t key : keys)
    nearest = min(nearest, key - floor);
  return nearest;
}

template <class T>
FM_DEVICE fm_cutoff find_cutoff(slice_reader<T> &reader, typename T::shared_layout &shared,
                                int keep) {
  if (reader.end - reader.begin <= keep)
    return {0, 0};
  uint32_t prefix = 0;
  /* Not unrolled: a CTA runs this once, so fetching the code costs as much as running it. */
#pragma unroll 1
  for (int digit = 0; digit < DIGITS; digit++) {
    const int shift = 22 - 11 * digit;
    const uint32_t first_bin = prefix >> shift;
    int *bins = (int *)&shared.digits[digit];
    reader.for_each_chunk([&](int) {
      if (digit == DIGITS - 1 && !fm_warp_any(nearest_above(reader.keys, prefix) < BINS))
        return;
#pragma unroll
      for (const uint32_t key : reader.keys)
        atomicAdd(&bins[min((key >> shift) - first_bin, (uint32_t)BINS)], 1);
    });
    const fm_bin bin =
        fm_find_bin(typename T::cta{}, shared.digits[digit].bins, keep, shared.search);
    prefix += (uint32_t)bin.index << shift;
    keep -= bin.above;
    if (bin.inside == keep)
      return {max(prefix, 1u) - 1, 0};
  }
  return {prefix, prefix ? keep : 0};
}

/* Each thread gets the bits of the 32 elements from 32 * thread on. Uses up the cutoff's ties. */
template <class T>
FM_DEVICE fm_kept_bits mark_kept(const uint32_t (&keys)[T::ITEMS],
                                 typename T::shared_layout &shared, fm_cutoff &cutoff) {
  const int thread = (int)threadIdx.x;
  const auto mark = [&](uint32_t *bitmap, auto test) {
    struct alignas(16) four_masks {
      fm_lane_mask at[4];
    };
#pragma unroll
    for (int i = 0; i < T::ITEMS; i += 4) {
      const four_masks masks = {{fm_ballot(test(keys[i])), fm_ballot(test(keys[i + 1])),
                                 fm_ballot(test(keys[i + 2])), fm_ballot(test(keys[i + 3]))}};
      if (fm_lane() == 0)
        ((four_masks *)bitmap)[fm_warp_index() * (T::ITEMS / 4) + i / 4] = masks;
    }
  };
  mark(shared.above, [&](uint32_t key) { return key > cutoff.key; });
  if (cutoff.ties)
    mark(shared.tied, [&](uint32_t key) { return key == cutoff.key; });
  __syncthreads();
  const bool has_word = thread < T::CHUNK / WORD;
  const uint32_t above = has_word ? shared.above[thread] : 0;
  const uint32_t tied = has_word && cutoff.ties ? shared.tied[thread] : 0;
  return fm_count_kept(typename T::cta{}, above, tied, cutoff.ties, shared.search.partials);
}

/* Lists the kept elements of the chunk that starts at `first`. Ends with a barrier. */
FM_DEVICE void stage_indices(fm_kept_bits kept, int first, int32_t *indices) {
  int32_t *to = indices + kept.before + __popc(kept.bits);
  while (kept.bits) {
    const int bit = 31 - __clz((int)kept.bits);
    kept.bits ^= 1u << bit;
    *--to = first + (int)threadIdx.x * WORD + bit;
  }
  __syncthreads();
}

/* Reorders the staged indices by rank. */
template <class T>
FM_DEVICE void order_by_rank(const fm_level_row &row, typename T::shared_layout &shared,
                             int count) {
  uint64_t *ranks = (uint64_t *)&shared.indices[FM_RADIX_SORTED];
  static_assert(FM_RADIX_STAGED >= 3 * FM_RADIX_SORTED);
#pragma unroll 1
  for (int slot = (int)threadIdx.x; slot < count; slot += T::THREADS)
    ranks[slot] = fm_level_rank(row.key(shared.indices[slot]), shared.indices[slot]);
  __syncthreads();
  fm_sort_descending(typename T::cta{}, ranks, count);
#pragma unroll 1
  for (int slot = (int)threadIdx.x; slot < count; slot += T::THREADS)
    shared.indices[slot] = fm_rank_position(ranks[slot]);
  __syncthreads();
}

/* Prefetches into L2 the slice of the CTA that follows this one, a wave later. */
template <class T>
FM_DEVICE void prefetch_next_wave(const fm_topk_job &job, const fm_level &level, int resident) {
  const int task = (int)blockIdx.x + resident;
  if (task >= (int)gridDim.x)
    return;
  const int row = level.slices == 1 ? task : task / level.slices;
  const int element = (task - row * level.slices) * level.slice + (int)threadIdx.x * T::ITEMS;
  if (level.first && element < fm_topk_length(&job.p, row))
    fm_prefetch((const char *)fm_topk_range(&job.p, row) + (int64_t)element * job.p.x.element_size);
}

template <class T>
__global__ __launch_bounds__(T::THREADS,
                             T::CTAS_PER_SM) void keep_best(const __grid_constant__ fm_topk_job job,
                                                            const __grid_constant__ fm_level level,
                                                            const int resident) {
  __shared__ typename T::shared_layout shared;
  const int thread = (int)threadIdx.x;
  const fm_level_row row = {job, level,
                            level.slices == 1 ? (int)blockIdx.x : (int)blockIdx.x / level.slices};
  const int slice = (int)blockIdx.x - row.row * level.slices;
  const int begin = slice * level.slice;
  /* Safe before the PDL wait: only this call's kernels can still be running, and none writes the
   * lengths. */
  slice_reader<T> reader = {row, begin, max(min(row.length(), begin + level.slice), begin), {}};
  fm_grid_dependency_sync();
  if constexpr (!T::STREAMED) {
    reader.load(begin);
    prefetch_next_wave<T>(job, level, resident);
  }
#pragma unroll
  for (int bin = 0; bin < DIGITS * BINS; bin += 4 * T::THREADS)
    if (const int own = bin + 4 * thread; own < DIGITS * BINS)
      *(int4 *)&shared.digits[own / BINS].bins[own % BINS] = {};
  if (job.p.logprobs && level.first)
    sum_exponentials(reader, shared);
  __syncthreads();

  fm_cutoff cutoff = find_cutoff(reader, shared, level.keep);
  const bool by_rank = job.p.sorted && level.last;
  int count = 0;
  int written = 0; /* slots before the staged ones */
  const auto write = [&](int end) {
    fm_write_kept(row, slice, written, end, thread, T::THREADS,
                  [&](int slot) { return slot < count ? shared.indices[slot - written] : -1; });
  };
  reader.for_each_chunk([&](int first) {
    const fm_kept_bits kept = mark_kept<T>(reader.keys, shared, cutoff);
    if (T::STREAMED && count + kept.total - written > FM_RADIX_STAGED) {
      write(count);
      written = count;
      __syncthreads();
    }
    stage_indices(kept, first, &shared.indices[count - written]);
    count += kept.total;
  });
  if (!T::STREAMED && by_rank)
    order_by_rank<T>(row, shared, count);
  write(level.slots);
  /* The last level reads any values from x. */
  if (level.first && job.p.x.dtype == FM_I32 && (level.last || !job.p.values.data)) {
    __syncthreads();
    fm_discard_keys((const uint32_t *)row.elements + begin, reader.end - begin);
  }
}

template <class T>
fm_status launch(const fm_topk_job &job, const fm_level &level, const fm_exec *exec) {
  const dim3 grid((unsigned)((int64_t)job.p.rows * level.slices));
  return fm_launch(keep_best<T>, {grid, T::THREADS, 0, level.use_pdl}, exec, job, level,
                   exec->num_sms * T::CTAS_PER_SM);
}

} // namespace

fm_status fm_launch_radix_level(const fm_topk_job &job, const fm_level &level,
                                const fm_exec *exec) {
  /* The softmax denominator must not depend on the batch size. */
  const bool few = !job.p.logprobs && (int64_t)job.p.rows * level.slices <= exec->num_sms;
  if (level.slice <= 1024)
    return launch<tiling<256, 4>>(job, level, exec);
  if (level.slice <= 4096)
    return launch<tiling<256, 16>>(job, level, exec);
  if (level.slice <= 8192)
    return (few ? launch<tiling<512, 16>> : launch<tiling<256, 32>>)(job, level, exec);
  if (level.keep > FM_RADIX_STAGED || level.slice > FM_RADIX_SLICE)
    return launch<tiling<1024, FM_RADIX_STAGED / 1024, true>>(job, level, exec);
  if (level.slice <= 16384)
    return (few ? launch<tiling<1024, 16>> : launch<tiling<512, 32>>)(job, level, exec);
  return launch<tiling<1024, 32>>(job, level, exec);
}
