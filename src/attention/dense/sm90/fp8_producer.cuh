/* The producer for FP8 probabilities. FP8 wgmma needs V K-major, so each warp transposes the values
 * that it copied. A tile's keys are permuted so that the 32 scores that a lane holds of a row are
 * of consecutive keys, which mostly share their scales. */
#ifndef FM_ATTENTION_DENSE_SM90_FP8_PRODUCER_CUH
#define FM_ATTENTION_DENSE_SM90_FP8_PRODUCER_CUH

#include "attention/dense/sm90/producer.cuh"

#include <float.h>

namespace {

constexpr int FP8_DIM = 128;
using fp8_queue = task_queue<FM_E4M3, FP8_DIM, 3>;
constexpr int FP8_STAGES = 4;
constexpr int LANE_KEYS = 32;
constexpr float LEAST_VALUE_SCALE = 0x1p-64f;
/* Up to this, exponents stay under 2^23, where their rounding cannot make a probability
 * overflow. */
constexpr float MAX_FUSED_FACTOR = 0.25f;

/* A number for each key, laid out so that neighbouring lanes read neighbouring fours. */
struct alignas(16) key_table {
  float fours[LANE_KEYS / 4][4][4];

  /* Of this producer thread's key. */
  __device__ __forceinline__ float &of_thread() {
    const uint32_t thread = fm_unhoisted((int)threadIdx.x);
    return fours[thread / 32 * 2 + thread / 4 % 2][thread / 8 % 4][thread % 4];
  }
  /* Of this lane's keys from `first`, a multiple of 4, on. */
  __device__ __forceinline__ const float *of_lane(int first) const {
    return fours[first / 4][fm_lane() % 4];
  }
};

/* A key's exponent is its score times `factors`, plus `offsets`: its logit in base 2, plus the
 * logarithm of its value's scale. `inverses` takes that scale out of a probability again. Under a
 * soft cap, a score first becomes tanh(score * `slopes`). */
struct key_facts {
  key_table factors, offsets, inverses, slopes;
  tile_note note;
};

struct fp8_layout {
  uint8_t keys[FP8_STAGES][PANEL_BYTES];
  uint8_t values[FP8_STAGES][PANEL_BYTES]; /* transposed */
  uint8_t arriving[2][PANEL_BYTES];        /* values as the cache has them */
  fp8_queue queue;
  key_facts facts[FP8_STAGES];
  fm_mbarrier full[FP8_STAGES], empty[FP8_STAGES];
};

/* The warp's 32 rows become 32 bytes of each row of `to`, in the order in which a lane's
 * probabilities pack into an A fragment. Of each 16 rows of `to`, the first 8 are v's even
 * columns. */
FM_DEVICE void transpose_rows(const uint8_t *from, uint8_t *to) {
  const uint32_t thread = fm_unhoisted((int)threadIdx.x);
  const uint32_t source = fm_swizzle<WIDTH>(thread * WIDTH);
  const uint32_t target = fm_swizzle<WIDTH>(thread % 16 * WIDTH + thread / 16 * 16);
  constexpr int AHEAD = 2;
  constexpr int STEPS = FP8_DIM / 16;
  fm_mma_fragment loaded[STEPS];
#pragma unroll
  for (int step = -AHEAD; step < STEPS; step++) {
    if (step + AHEAD < STEPS)
      loaded[step + AHEAD] = fm_load_matrices<true>(&from[source ^ (step + AHEAD) * 16]);
    if (step < 0)
      continue;
    const uint32_t *in = loaded[step].pairs;
    fm_stmatrix(fm_shared_address(to) + target + step * 16 * WIDTH,
                {{__byte_perm(in[0], in[1], 0x6420), __byte_perm(in[0], in[1], 0x7531),
                  __byte_perm(in[2], in[3], 0x6420), __byte_perm(in[2], in[3], 0x7531)}});
  }
}

struct fp8_producer {
  const job &work;
  fp8_layout &shared;
  uint32_t count = 0;  /* of tiles requested */
  bool erases = false; /* its latest value, whose scale counts as 0 */

  /* Eight neighbouring lanes find eight neighbouring keys. */
  FM_DEVICE int key() { return fm_lane() / 8 * LANE_KEYS + fm_warp_index() * 8 + fm_lane() % 8; }

  /* Where the key of this thread's neighbour number i of eight lies in a tile. */
  FM_DEVICE uint32_t row_of(uint32_t thread, uint32_t i) {
    return (thread & 96) + i / 2 * 8 + (thread >> 2 & 6) + i % 2;
  }

  __device__ __forceinline__ void copy(fm_key_place place, bool present, int head) const {
    const uint32_t thread = fm_unhoisted((int)threadIdx.x);
    const uint32_t byte = thread % 8 * 16;
    const uint32_t first_row = fm_swizzle<WIDTH>(row_of(thread, 0) * WIDTH + byte);
    const auto copy_row = [&](int i, const char *key_row, const char *value_row, bool wanted) {
      const uint32_t to = (i % 2 ? first_row ^ (WIDTH + 16) : first_row);
      fm_cp_async_16(fm_shared_address(shared.keys[count % FP8_STAGES]) + to + i / 2 * 8 * WIDTH,
                     key_row, wanted);
      fm_cp_async_16(fm_shared_address(shared.arriving[count % 2]) + to + i / 2 * 8 * WIDTH,
                     value_row, wanted);
    };
    const char *keys = work.arrays[0].at({}, head) + byte;
    const char *values = work.arrays[1].at({}, head) + byte;
    asm("" : "+l"(keys), "+l"(values)); /* so that each row then costs one multiply-add */
    if (work.arrays[0].unit == 0) {
#pragma unroll 1
      for (int i = 0; i < 8; i++) {
        const fm_key_place from = {__shfl_sync(~0u, place.page, i, 8),
                                   __shfl_sync(~0u, place.number, i, 8)};
        copy_row(i, keys + work.arrays[0].offset(from), values + work.arrays[1].offset(from),
                 fm_dense_is_present(&work.p, from));
      }
      return;
    }
    const uint32_t own =
        present ? place.page * work.page_units + place.number * work.key_units : ~0u;
    uint32_t offsets[8];
#pragma unroll
    for (int i = 0; i < 8; i++)
      offsets[i] = __shfl_sync(~0u, own, i, 8);
#pragma unroll
    for (int i = 0; i < 8; i++)
      copy_row(i, keys + (uint64_t)offsets[i] * work.arrays[0].unit,
               values + (uint64_t)offsets[i] * work.arrays[1].unit, offsets[i] != ~0u);
  }

  /* Returns the scales of this thread's key and value. */
  __device__ __forceinline__ float2 request(key_cursor &cursor, int head, bool present) const {
    const uint32_t stage = count % FP8_STAGES;
    const fm_key_place place = cursor.place;
    shared.empty[stage].wait(~(count / FP8_STAGES) & 1);
    copy(place, present, head);
    float2 scales = {1, 1};
    /* A scale that all pages share stands for its neighbours' even if this page is masked. */
    if (work.scales.data && (present || work.scales.page_step == 0)) {
      const char *first = work.scales.at({place.page, 0}, head);
      scales = work.paired_scales
                   ? __ldg((const float2 *)first)
                   : float2{fm_load_wide(first, work.p.kv_scales.dtype, 0),
                            fm_load_wide(first + work.scales.key_step, work.p.kv_scales.dtype, 0)};
    }
    cursor.advance(work);
    return scales;
  }

  /* Finishes the tile before the one that is being requested. */
  __device__ __forceinline__ void flush() const {
    fm_cp_async_commit();
    if (count == 0)
      return;
    const uint32_t stage = (count - 1) % FP8_STAGES;
    uint8_t *values = shared.arriving[(count - 1) % 2];
    fm_cp_async_wait<1>();
    __syncwarp();
    if (erases)
#pragma unroll 1
      for (int byte = 0; byte < WIDTH; byte += 16)
        *(uint4 *)&values[row_of(fm_unhoisted((int)threadIdx.x), threadIdx.x % 8) * WIDTH + byte] =
            {};
    __syncwarp();
    transpose_rows(values, shared.values[stage]);
    fm_fence_async_proxy();
    shared.full[stage].arrive();
    __syncwarp(); /* before the next request overwrites these values */
  }

  __device__ __forceinline__ void begin(key_cursor &cursor, int head, const task &own, int tile) {
    const bool present = fm_dense_is_present(&work.p, cursor.place);
    const auto [key_scale, given_scale] = request(cursor, fm_unhoisted(head), present);
    flush();
    key_facts &facts = shared.facts[count++ % FP8_STAGES];
    erases = given_scale < LEAST_VALUE_SCALE;
    const float value_scale = erases ? LEAST_VALUE_SCALE : given_scale;
    facts.offsets.of_thread() = __log2f(value_scale);
    facts.inverses.of_thread() = __fdividef(1, value_scale);
    /* Never 0, so that a masked score stays -inf. */
    const float factor = fmaxf(key_scale * own.factor, FLT_MIN);
    const bool capped = work.p.soft_cap != 0;
    facts.factors.of_thread() = capped ? work.p.soft_cap * FM_LOG2_E : factor;
    if (capped)
      facts.slopes.of_thread() = factor;
    facts.note.write(own, tile, fm_ballot(present),
                     fm_warp_any(capped || factor > MAX_FUSED_FACTOR));
  }
  FM_DEVICE void end(key_cursor &, int, const task &, int) {}
};

} // namespace

#endif
