/* A level for any k, by radix selection. A block holds its slice's keys in registers, 32 a thread,
 * and settles the threshold 11 bits at a time, which costs the same on any distribution. Ballots
 * then turn the comparisons into bitmaps, from which the best come out in order of position. A
 * slice too long for the registers is read again for each step. Bound by the instruction rate. */
#include "gpu/packet.cuh"
#include "topk/histogram.cuh"
#include "topk/levels.cuh"
#include "topk/sort.cuh"

namespace {

constexpr int OWN = 32;
constexpr int DIGIT_BITS = 11;
constexpr int BINS = 1 << DIGIT_BITS;
constexpr int DIGITS = 3;
constexpr int STAGED = 2 * FM_RADIX_SORTED;

template <int THREADS> struct shared_layout {
  union {
    int bins[DIGITS][BINS];
    struct {
      int32_t indices[STAGED];
      uint32_t above[THREADS], tied[THREADS]; /* bitmaps */
    };
    uint64_t ranks[FM_RADIX_SORTED];
  };
  fm_bin_search search;
  fm_exp_sum wave_sums[THREADS / FM_WAVE];
  uint32_t totals;
};

/* What the registers hold. Each wave has a stretch of its own, with its lanes interleaved. */
template <int THREADS> struct chunk {
  uint32_t keys[OWN];
  int rounds; /* keys in use, a multiple of 4 */

  __device__ __forceinline__ void load(const fm_level_row &row, int first, int end) {
    rounds = min((end - first + 4 * THREADS - 1) / (4 * THREADS) * 4, OWN);
    row.load<FM_WAVE>(keys, first + fm_wave_index() * rounds * FM_WAVE + fm_lane(), end, rounds);
  }

  template <class Visit> __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < OWN; i++) {
      if (i % 4 == 0 && i >= rounds)
        break;
      visit(keys[i], i);
    }
  }
};

template <int THREADS, bool STREAMED> struct slice_reader {
  const fm_level_row &row;
  int begin, end;
  chunk<THREADS> held = {};

  /* visit(chunk, its first element), in order. */
  template <class Visit> __device__ __forceinline__ void for_each_chunk(Visit visit) {
    if constexpr (STREAMED)
      for (int first = begin; first < end; first += OWN * THREADS) {
        held.load(row, first, end);
        visit(held, first);
      }
    else
      visit(held, begin);
  }
};

template <int THREADS, class Reader>
FM_DEVICE void sum_exponentials(Reader &reader, shared_layout<THREADS> &shared) {
  const float per_temperature = 1.0f / fm_topk_temperature(&reader.row.job.p, reader.row.row);
  fm_exp_sum total = {-INFINITY, 0};
  reader.for_each_chunk([&](const chunk<THREADS> &held, int) {
    uint32_t best = fm_score_key(-INFINITY);
    held.for_each([&](uint32_t key, int) { best = max(best, key); });
    fm_exp_sum own = {fm_key_score(best), 0};
    held.for_each([&](uint32_t key, int) {
      own.sum +=
          key > 1
              ? fm_exp2(fm_logit_gap(fm_key_score(key), own.largest, per_temperature * FM_LOG2_E))
              : 0;
    });
    total = fm_merge_exp_sums(total, own, per_temperature);
  });
  total = fm_wave_exp_sum(total, per_temperature);
  if (fm_lane() == 0)
    shared.wave_sums[fm_wave_index()] = total;
  __syncthreads();
  if (fm_wave_index() > 0)
    return;
  total = fm_lane() < THREADS / FM_WAVE ? shared.wave_sums[fm_lane()] : fm_exp_sum{-INFINITY, 0};
  total = fm_wave_exp_sum(total, per_temperature);
  if (fm_lane() == 0)
    reader.row.level.sums[blockIdx.x] = total;
}

/* Keys above `key` are kept, and the first `ties` of those equal to it. */
struct threshold {
  uint32_t key;
  int ties;
};

template <int THREADS, class Reader>
FM_DEVICE threshold find_threshold(Reader &reader, shared_layout<THREADS> &shared, int keep) {
  if (reader.end - reader.begin <= keep)
    return {0, 0};
  uint32_t prefix = 0;
#pragma unroll
  for (int digit = 0; digit < DIGITS; digit++) {
    const int unknown_bits = 32 - digit * DIGIT_BITS;
    const int shift = max(unknown_bits - DIGIT_BITS, 0);
    int *bins = shared.bins[digit];
    reader.for_each_chunk([&](const chunk<THREADS> &held, int) {
      held.for_each([&](uint32_t key, int) {
        fm_count_if(digit == 0 || key - prefix < 1ull << unknown_bits,
                    &bins[(key - prefix) >> shift]);
      });
    });
    const fm_bin bin = fm_find_bin(fm_block<THREADS>{}, shared.bins[digit], keep, shared.search);
    prefix += (uint32_t)bin.index << shift;
    keep -= bin.above;
    if (bin.inside == keep)
      return {max(prefix, 1u) - 1, 0};
  }
  return {prefix, prefix ? keep : 0};
}

/* Which of the 32 elements from 32 * thread on are kept, and how many before them and in all. */
struct kept_bits {
  uint32_t bits;
  int before, total;
};

/* Uses up the threshold's ties. */
template <int THREADS>
FM_DEVICE kept_bits mark_kept(const chunk<THREADS> &held, shared_layout<THREADS> &shared,
                              threshold &bar) {
  const int thread = (int)threadIdx.x;
  const auto mark = [&](uint32_t *bitmap, auto test) {
    fm_lane_mask *own = (fm_lane_mask *)bitmap + fm_wave_index() * held.rounds;
    held.for_each([&](uint32_t key, int i) {
      const fm_lane_mask lanes = fm_ballot(test(key));
      if (fm_lane() == 0)
        own[i] = lanes;
    });
  };
  mark(shared.above, [&](uint32_t key) { return key > bar.key; });
  if (bar.ties)
    mark(shared.tied, [&](uint32_t key) { return key == bar.key; });
  __syncthreads();
  const bool has_word = thread < held.rounds * THREADS / OWN;
  const uint32_t above = has_word ? shared.above[thread] : 0;
  uint32_t tied = has_word && bar.ties ? shared.tied[thread] : 0;
  const uint32_t counts = __popc(above) | __popc(tied) << 16; /* one scan serves both */
  const uint32_t before = fm_group_scan(fm_block<THREADS>{}, (int)counts, shared.search.partials);
  if (thread == THREADS - 1)
    shared.totals = before + counts;
  __syncthreads();
  const int ties_before = min((int)(before >> 16), bar.ties);
  if (ties_before == bar.ties)
    tied = 0;
  while (__popc(tied) > bar.ties - ties_before)
    tied ^= 0x80000000 >> __clz((int)tied);
  const int ties = min((int)(shared.totals >> 16), bar.ties);
  bar.ties -= ties;
  return {above | tied, (int)(before & 0xffff) + ties_before, (int)(shared.totals & 0xffff) + ties};
}

/* Reorders the staged indices by rank. */
template <int THREADS>
FM_DEVICE void write_by_rank(const fm_level_writer &writer, shared_layout<THREADS> &shared,
                             int count) {
  constexpr int SHARE = FM_RADIX_SORTED / THREADS;
  uint64_t ranks[SHARE];
#pragma unroll
  for (int i = 0; i < SHARE; i++) {
    const int slot = i * THREADS + (int)threadIdx.x;
    ranks[i] = slot < count
                   ? fm_level_rank(writer.from.key(shared.indices[slot]), shared.indices[slot])
                   : 0;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < SHARE; i++)
    shared.ranks[i * THREADS + threadIdx.x] = ranks[i];
  __syncthreads();
  fm_sort_descending(fm_block<THREADS>{}, shared.ranks, count);
  for (int slot = (int)threadIdx.x; slot < min(count, writer.slots()); slot += THREADS)
    writer.write(slot, fm_rank_position(shared.ranks[slot]));
}

/* The block that takes this one's place finds its slice in L2. */
template <int THREADS>
FM_DEVICE void prefetch_successor(const fm_topk_job &job, const fm_level &level, int resident) {
  const int task = (int)blockIdx.x + resident;
  if (level.in.keys || job.p.lengths.data || task >= (int)gridDim.x)
    return;
  const int element = task % level.slices * level.slice + (int)threadIdx.x * OWN;
  if ((int)threadIdx.x * OWN < level.slice && element < job.p.width)
    fm_prefetch((const char *)fm_at(&job.p.x, task / level.slices, 0) +
                (int64_t)element * job.p.x.element_size);
}

template <int THREADS, bool STREAMED>
__global__ __launch_bounds__(THREADS,
                             1024 / THREADS) void keep_best(const __grid_constant__ fm_topk_job job,
                                                            const __grid_constant__ fm_level level,
                                                            const int resident) {
  __shared__ shared_layout<THREADS> shared;
  const int thread = (int)threadIdx.x;
  const fm_level_row row = {job, level,
                            level.slices == 1 ? (int)blockIdx.x : (int)blockIdx.x / level.slices};
  const int slice = (int)blockIdx.x - row.row * level.slices;
  const int begin = slice * level.slice;
  slice_reader<THREADS, STREAMED> reader = {row, begin,
                                            max(min(row.length(), begin + level.slice), begin)};
#pragma unroll
  for (int bin = 0; bin < DIGITS * BINS; bin += THREADS)
    shared.bins[bin / BINS][bin % BINS + thread] = 0;
  if constexpr (!STREAMED) {
    reader.held.load(row, begin, reader.end);
    prefetch_successor<THREADS>(job, level, resident);
  }
  if (level.sums && !level.in.keys)
    sum_exponentials(reader, shared);
  __syncthreads();

  threshold bar = find_threshold(reader, shared, level.keep);
  const bool by_rank = job.p.sorted && !level.out.keys;
  int count = 0;
  reader.for_each_chunk([&](const chunk<THREADS> &held, int first) {
    const kept_bits kept = mark_kept(held, shared, bar);
    const fm_level_writer writer(row, slice);
    /* Staged, so that neighbouring threads write neighbouring slots. */
    for (int base = 0; base < kept.total; base += STAGED) {
      int at = kept.before - base + (by_rank ? count : 0);
      for (uint32_t bits = kept.bits; bits; bits &= bits - 1, at++)
        if ((uint32_t)at < STAGED)
          shared.indices[at] = first + thread * OWN + __ffs((int)bits) - 1;
      __syncthreads();
      const int staged = min(min(kept.total, writer.slots() - count) - base, STAGED);
#pragma unroll 2
      for (int i = thread; !by_rank && i < staged; i += THREADS)
        writer.write(count + base + i, shared.indices[i]);
      if (STREAMED || base + STAGED < kept.total)
        __syncthreads();
    }
    count += kept.total;
  });
  const fm_level_writer writer(row, slice);
  if (by_rank)
    write_by_rank(writer, shared, count);
  writer.finish(count, thread, THREADS);
}

template <int THREADS, bool STREAMED>
fm_status launch(const fm_topk_job &job, const fm_level &level, const fm_exec *exec) {
  const dim3 blocks((unsigned)((int64_t)job.p.rows * level.slices));
  return fm_launch(keep_best<THREADS, STREAMED>, {blocks, THREADS, 0}, exec, job, level,
                   exec->gpu_processors * (1024 / THREADS));
}

} // namespace

fm_status fm_launch_radix_level(const fm_topk_job &job, const fm_level &level,
                                const fm_exec *exec) {
  static_assert(FM_RADIX_SLICE == 1024 * OWN);
  if (level.slice > FM_RADIX_SLICE)
    return launch<1024, true>(job, level, exec);
  /* Sums of exponentials must not depend on the batch. */
  const bool few = !job.p.logprobs && (int64_t)job.p.rows * level.slices <= exec->gpu_processors;
  return level.slice > (few ? 2048 : 256 * OWN) ? launch<1024, false>(job, level, exec)
                                                : launch<256, false>(job, level, exec);
}
