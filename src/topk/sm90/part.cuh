/* A CTA's part of a row, how it is read, and the CTA's shared memory. */
#ifndef FM_TOPK_SM90_PART_CUH
#define FM_TOPK_SM90_PART_CUH

#include "sm90/cluster.cuh"
#include "sm90/tma.cuh"
#include "topk/keys.cuh"
#include "topk/sieve.cuh"

namespace fm_topk_sm90_steps {

constexpr int MAX_K = 2048;
constexpr int MAX_PARTS = 16;
constexpr int CHUNK = 8; /* elements that a thread reads side by side */
constexpr int UNIT = 16; /* and that it classifies */

/* Where the k-th falls. Bin 0 is for what cannot be taken. */
struct alignas(16) cut {
  int bin;
  int above, inside;
};

/* A CTA selects among up to CAPACITY neighbouring elements, or LIST of them anywhere. */
template <int THREADS_, int CAPACITY_, int CTAS_PER_SM_> struct tiling {
  static constexpr int THREADS = THREADS_, CAPACITY = CAPACITY_, CTAS_PER_SM = CTAS_PER_SM_;
  static constexpr int WARPS = THREADS / FM_WARP_SIZE;
  static constexpr int LIST = CAPACITY / 3 / UNIT * UNIT;
  /* The most elements of the k-th's bin that are ranked one by one. */
  static constexpr int BOUNDARY = THREADS < 256 ? THREADS : 256;
  static constexpr int BINS = 4 * BOUNDARY, BIN_WARPS = BOUNDARY / FM_WARP_SIZE;

  /* Maps scores to bins 1 to BINS - 1, in order. The end bins are open, and NaN goes low. */
  struct alignas(8) binning {
    static constexpr uint32_t ZERO = 0x4b000000; /* 2^23, above which the mantissa counts */
    float scale, bias;

    /* Plus ZERO. */
    __device__ __forceinline__ uint32_t operator()(float x) const {
      return fm_bits_of(fmaf(__saturatef(fmaf(x, scale, bias)), BINS - 2, fm_float_of(ZERO + 1)));
    }
  };

  struct shared_layout {
    alignas(16) int histogram[BINS];
    uint64_t boundary[BOUNDARY];
    uint16_t own_boundary[BOUNDARY]; /* indices */
    int partials[FM_MAX_GROUP_WARPS];
    cut found;
    binning bin_of;
    float tied; /* a score that most of the row has, or NaN */
    uint64_t kth;
    int own_inside, own_above;
    int32_t warmed[FM_WARP_SIZE];
    unsigned long long least, most;

    /* For a cluster. The parts send each other sums of bins, and then what is inside the cut. */
    alignas(16) int bin_sums[BIN_WARPS][MAX_PARTS];
    int above[MAX_PARTS];
    fm_mbarrier has_sums, has_boundary;
    uint32_t sums_parity, boundary_parity;
    int inside_earlier, taken_earlier; /* of the boundary, in earlier parts */

    alignas(16) uint16_t taken[CAPACITY / UNIT]; /* a bit for each index */
    /* A launch reserves only what its rows can use. */
    union alignas(16) {
      uint16_t bins[CAPACITY];
      int32_t staged[MAX_K]; /* offsets of the result */
      struct {
        uint16_t passing[LIST]; /* a bit for each element of a window */
        int32_t offsets[LIST];
      } list;
    };
  };
  static_assert(CAPACITY <= 1 << 16 && LIST >= 2 * MAX_K);
};

template <class T> using shared_of = typename T::shared_layout;

/* Offsets count from `base`, which is aligned to a chunk. Those from `begin` to `end` are its own.
 */
struct part {
  const float *base;
  int origin; /* base's position in the row */
  int begin, end;
  float sign;
  bool is_scratch;

  __device__ __forceinline__ bool is_masked(float x) const {
    return is_scratch && fm_bits_of(x) == FM_MASKED_SCORE;
  }

  /* The larger wins, and no two are equal. The high half is 0 for a masked key. */
  __device__ __forceinline__ uint64_t rank_of(float x, int offset) const {
    return (uint64_t)(is_masked(x) ? 0 : fm_sort_key(x, sign)) << 32 | ~(uint32_t)(origin + offset);
  }

  /* A warp looks after the elements that no whole chunk holds, and the rest of the last unit. The
   * lane's offset, or -1. */
  __device__ __forceinline__ int edge_offset() const {
    if (fm_lane() < CHUNK)
      return begin > 0 && end >= CHUNK ? fm_lane() : -1;
    const int offset = (end & -CHUNK) + fm_lane() - CHUNK;
    return offset < ((end + UNIT - 1) & -UNIT) ? offset : -1;
  }
  __device__ __forceinline__ bool has(int offset) const { return begin <= offset && offset < end; }
};

/* Reads the whole chunks from `first` to `end`, with DEPTH in flight for each thread. */
template <int THREADS> struct chunk_reader {
  static constexpr int DEPTH = 4;
  const float4 *quads; /* the thread's next */
  int left;            /* chunks from there on */
  float4 loaded[DEPTH][2] = {};

  /* Starts the first loads. */
  __device__ __forceinline__ chunk_reader(const float *base, int first, int end)
      : quads((const float4 *)base + 2 * (first + threadIdx.x)),
        left(end - first - (int)threadIdx.x) {
#pragma unroll
    for (int i = 0; i < DEPTH; i++)
      load(i, i);
  }

  /* visit(the chunk's distance from the thread's first, its elements) */
  template <class Visit> __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll 1
    for (int done = 0;; done += DEPTH * THREADS) {
#pragma unroll
      for (int i = 0; i < DEPTH; i++) {
        if (left <= i * THREADS)
          return;
        const auto &[low, high] = loaded[i];
        visit(done + i * THREADS, {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w});
        load(i, DEPTH + i);
      }
      quads += 2 * DEPTH * THREADS;
      left -= DEPTH * THREADS;
    }
  }

private:
  __device__ __forceinline__ void load(int to, int ahead) {
    if (left > ahead * THREADS) {
      loaded[to][0] = __ldca(quads + 2 * ahead * THREADS);
      loaded[to][1] = __ldca(quads + 2 * ahead * THREADS + 1);
    }
  }
};

/* If `bits` has any of `mask`, at an address in shared memory, which it advances. */
FM_DEVICE void append_if(uint32_t bits, uint32_t mask, uint32_t &address, int value) {
  asm volatile("{ .reg .pred p; .reg .b32 set; and.b32 set, %1, %2; setp.ne.u32 p, set, 0; "
               "@p st.shared.b32 [%0], %3; @p add.u32 %0, %0, 4; }"
               : "+r"(address)
               : "r"(bits), "r"(mask), "r"(value)
               : "memory");
}

/* The CTA puts `first_index` plus the index of each set bit in `to`, in order, if there are at most
 * `most`. Returns their number. Nothing is put before every thread is here. Ends with a barrier. */
template <class T>
FM_DEVICE int expand_bits(shared_of<T> &shared, const uint16_t *bits, int count, int most,
                          int first_index, int32_t *to) {
  const int units = (int)((uint32_t)(count + UNIT - 1) / UNIT);
  const int each = (int)((uint32_t)(units + T::THREADS - 1) / T::THREADS);
  const int first = (int)threadIdx.x * each;
  const auto unit = [&](int i) -> uint32_t {
    return i < each && first + i < units ? bits[first + i] : 0;
  };
  int own = __popc(unit(0));
#pragma unroll 1
  for (int i = 1; i < each; i++)
    own += __popc(unit(i));
  const int before = fm_group_scan(fm_cta<T::THREADS>{}, own, shared.partials);
  const int total = fm_group_total(fm_cta<T::THREADS>{}, shared.partials);
  uint32_t next = fm_shared_address(to + before);
  /* No lane leaves these loops alone. */
  const int turns = fm_uniform(total <= most && own ? each : 0);
  const bool is_dense = fm_warp_any(6 * total > count);
#pragma unroll 1
  for (int i = 0; i < turns; i++) {
    uint32_t left = unit(i); /* not a turn ahead: ptxas 13.0 then reads it before it has arrived */
    const int index = first_index + (first + i) * UNIT;
    if (is_dense) {
#pragma unroll
      for (int bit = 0; bit < UNIT; bit++)
        append_if(left, 1 << bit, next, index + bit);
    } else {
#pragma unroll 1
      for (; fm_warp_any(left); left &= left - 1)
        append_if(left, ~0u, next, index + __popc(~left & (left - 1)));
    }
  }
  __syncthreads();
  return total;
}

} // namespace fm_topk_sm90_steps

#endif
