/* What the kernels for FP8 caches share. A tile's keys are dealt so that the 32 scores that a lane
 * holds of a row are of consecutive keys, which mostly share their scales. A key's exponent is its
 * logit in base 2 plus the logarithm of its value's scale, so that scale costs no multiply. */
#ifndef FM_ATTENTION_DENSE_SM90_DEALT_CUH
#define FM_ATTENTION_DENSE_SM90_DEALT_CUH

#include "attention/dense/sm90/variants.cuh"

namespace fm_dense_sm90 {

constexpr int LANE_KEYS = 32, RUNS = LANE_KEYS / RUN;

/* The key that a producer thread finds. Eight neighbouring lanes find eight neighbouring keys. */
FM_DEVICE int dealt_key() {
  return fm_lane() / 8 * LANE_KEYS + fm_warp_index() * 8 + fm_lane() % 8;
}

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

/* Starts to copy the scales of this thread's key and value. */
FM_DEVICE void request_scales(const job &work, key_table &of_keys, key_table &of_values, int page,
                              bool present, int head) {
  /* A scale that all pages share stands for its neighbours' even if this page is masked. */
  const bool exists = work.scales.data && (present || work.scales.page_step == 0);
#pragma unroll
  for (int which = 0; which < 2; which++) {
    float &to = (which ? of_values : of_keys).of_thread();
    const char *from = work.scales.at({page, which}, head);
    if (exists && work.p.kv_scales.dtype == FM_F32)
      fm_cp_async_4(fm_shared_address(&to), from);
    else
      to = exists ? fm_load_wide(from, work.p.kv_scales.dtype, 0) : 1;
  }
}

/* A lane's value i stands for its key number i / 4 * 2 + i % 2 in row i / 2 % 2. */
FM_DEVICE constexpr int value_of(int key, int r) { return key / 2 * 4 + 2 * r + key % 2; }

FM_DEVICE void mask_dealt(float (&scores)[VALUES], const job &work, const task &own,
                          const tile_note &note) {
  const uint4 present = note.present;
  const uint32_t own_bytes = 0x40 + fm_lane() % 4 * 0x11;
  const uint32_t own_present = __byte_perm(__byte_perm(present.x, present.y, own_bytes),
                                           __byte_perm(present.z, present.w, own_bytes), 0x5410);
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const uint32_t bits = own_present & bits_within(seen_by(work, own, r),
                                                    note.tile * KEYS + fm_lane() % 4 * LANE_KEYS);
#pragma unroll
    for (int key = 0; key < LANE_KEYS; key++)
      if (!(bits >> key & 1))
        scores[value_of(key, r)] = -INFINITY;
  }
}

/* Walks a lane's values beside tables. */
struct key_visitor {
  const uint32_t zero; /* but ptxas cannot know */

  FM_DEVICE float4 four_of(const key_table &table, int first, uint32_t delay = 0) {
    return *(const float4 *)((const char *)table.of_lane(first) + delay);
  }

  /* Calls visit(value, row, numbers...) for the values of four keys. */
  template <class Visit, class... Fours>
  FM_DEVICE void visit_four(float (&values)[VALUES], int first, Visit visit, Fours... fours) {
#pragma unroll
    for (int i = 0; i < 8; i++)
      visit(values[value_of(first + i / 2, i % 2)], i % 2, (&fours.x)[i / 2]...);
  }

  /* The same for the keys from FIRST on, with their numbers in each table. Loads wait for the value
   * AHEAD keys back, or ptxas would start more of them than there are registers for. */
  template <int FIRST, int AHEAD, class Visit, class... Tables>
  __device__ __forceinline__ void visit_all(float (&values)[VALUES], Visit visit,
                                            const Tables &...tables) const {
#pragma unroll
    for (int first = FIRST; first < LANE_KEYS; first += 4) {
      const uint32_t delay =
          first < AHEAD ? 0 : fm_bits_of(values[value_of(first - AHEAD, 0)]) & zero;
      visit_four(values, first, visit, four_of(tables, first, delay)...);
    }
  }
};

/* Of this lane's row r, where each run's exponents are its scores times a factor, plus an offset.
 */
FM_DEVICE float max_exponent(const float (&scores)[VALUES], int r, const float (&factors)[RUNS],
                             const float (&offsets)[RUNS]) {
  float lane_max = -INFINITY;
#pragma unroll
  for (int run = 0; run < RUNS; run++) {
    float score = scores[value_of(run * RUN, r)];
#pragma unroll
    for (int key = 1; key < RUN; key++)
      score = fmaxf(score, scores[value_of(run * RUN + key, r)]);
    const float exponent = fmaf(score, factors[run], offsets[run]);
    lane_max = run ? fmaxf(lane_max, exponent) : exponent;
  }
  return lane_max;
}

} // namespace fm_dense_sm90

#endif
