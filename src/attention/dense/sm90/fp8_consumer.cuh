/* Attending with FP8 probabilities. Each tile's weights are exp2(exponent - largest + 8), so that
 * they fill e4m3's range with no multiply, whatever the tiles before it held. Its product with the
 * values starts from zero, and is then added to the row's sums in fp32. */
#ifndef FM_ATTENTION_DENSE_SM90_FP8_CONSUMER_CUH
#define FM_ATTENTION_DENSE_SM90_FP8_CONSUMER_CUH

#include "attention/dense/sm90/consumer.cuh"
#include "attention/dense/sm90/fp8_producer.cuh"

namespace {

constexpr float TOP_EXPONENT = 8;
constexpr float SLACK = 8; /* by which a tile's shift may pass the row's before sums are rescaled */

/* A lane's value i stands for its key number i / 4 * 2 + i % 2 in row i / 2 % 2. */
FM_DEVICE constexpr int value_of(int key, int r) { return key / 2 * 4 + 2 * r + key % 2; }

FM_DEVICE void mask_dealt(float (&dots)[VALUES], const job &work, const task &own,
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
        dots[value_of(key, r)] = -INFINITY;
  }
}

/* What to subtract from a tile's exponents; -inf if the row sees none of it. */
FM_DEVICE float shift_for(float lane_largest) {
  return __fadd_ru(fm_row_largest(lane_largest), -TOP_EXPONENT);
}

FM_DEVICE float finite_shift(float shift) { return fmaxf(shift, -FLT_MAX); }

/* Of this lane's two rows of a tile. */
struct tile_weights {
  float shift[2];
  float lane_total[2] = {}; /* without the values' scales */
};

/* Turns dot products into weights, where every key has scales of its own. It is made while the dot
 * products are on their way, and `tame` comes first in a tile that IS_IMMODEST. */
struct scales_by_key {
  static constexpr bool ADVANCES_EARLY = false; /* before the product with the values starts */
  const key_facts &facts;
  const uint32_t zero; /* but ptxas cannot know */
  const float4 first_factors, first_offsets;

  __device__ __forceinline__ scales_by_key(const key_facts &of_tile, uint32_t flags)
      : facts(of_tile), zero(flags >> 31), first_factors(four_of(facts.factors, 0)),
        first_offsets(four_of(facts.offsets, 0)) {}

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

  __device__ __forceinline__ void tame(float (&dots)[VALUES], bool capped) const {
    if (capped)
      visit_all<0, 4>(
          dots, [](float &dot, int, float slope) { dot = tanhf(dot * slope); }, facts.slopes);
  }

  __device__ __forceinline__ tile_weights weigh(float (&dots)[VALUES]) const {
    const auto to_exponent = [](float &dot, int, float factor, float offset) {
      dot = fmaf(dot, factor, offset);
    };
    visit_four(dots, 0, to_exponent, first_factors, first_offsets);
    visit_all<4, 16>(dots, to_exponent, facts.factors, facts.offsets);
    float largest[2];
    find_largest(dots, largest);
    tile_weights tile = {{shift_for(largest[0]), shift_for(largest[1])}};
    const auto to_weight = [&](float &exponent, int r, float inverse) {
      exponent = fm_exp2(exponent - finite_shift(tile.shift[r]));
      tile.lane_total[r] = fmaf(exponent, inverse, tile.lane_total[r]);
    };
    visit_all<0, 24>(dots, to_weight, facts.inverses);
    return tile;
  }
};

/* The same with no soft cap, where each run of RUN keys has the scales of its first. One
 * multiply-add then takes a dot product to its shifted exponent. */
struct scales_by_run {
  static constexpr bool ADVANCES_EARLY = true;
  static constexpr int RUN = 16;
  static constexpr int RUNS = LANE_KEYS / RUN;
  float factors[RUNS], offsets[RUNS], inverses[RUNS];

  __device__ __forceinline__ scales_by_run(const key_facts &facts, uint32_t) {
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      factors[run] = *facts.factors.of_lane(run * RUN);
      offsets[run] = *facts.offsets.of_lane(run * RUN);
      inverses[run] = *facts.inverses.of_lane(run * RUN);
    }
  }

  __device__ __forceinline__ void tame(float (&dots)[VALUES], bool) {
#pragma unroll
    for (int i = 0; i < VALUES; i++)
      dots[i] = fmaf(dots[i], factors[i / (2 * RUN)], offsets[i / (2 * RUN)]);
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      factors[run] = 1;
      offsets[run] = 0;
    }
  }

  __device__ __forceinline__ float largest_exponent(const float (&dots)[VALUES], int r) const {
    float largest = -INFINITY;
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      float dot = dots[value_of(run * RUN, r)];
#pragma unroll
      for (int key = 1; key < RUN; key++)
        dot = fmaxf(dot, dots[value_of(run * RUN + key, r)]);
      const float exponent = fmaf(dot, factors[run], offsets[run]);
      largest = run ? fmaxf(largest, exponent) : exponent;
    }
    return largest;
  }

  __device__ __forceinline__ tile_weights weigh(float (&dots)[VALUES]) const {
    tile_weights tile;
#pragma unroll
    for (int r = 0; r < 2; r++) {
      tile.shift[r] = shift_for(largest_exponent(dots, r));
#pragma unroll
      for (int run = 0; run < RUNS; run++) {
        const float offset = offsets[run] - finite_shift(tile.shift[r]);
        float total = 0;
#pragma unroll
        for (int key = 0; key < RUN; key++) {
          float &dot = dots[value_of(run * RUN + key, r)];
          dot = fm_exp2(fmaf(dot, factors[run], offset));
          total = key ? total + dot : dot;
        }
        tile.lane_total[r] = fmaf(total, inverses[run], tile.lane_total[r]);
      }
    }
    return tile;
  }
};

/* Of the neighbouring lane, or this one, that keeps row r's books. */
FM_DEVICE float from_keeper(float value, int r) { return __shfl_sync(~0u, value, r, 2); }

/* What a warpgroup has of its rows so far, for weights of exp2(exponent - shift). Registers are
 * short, so even lanes keep the shift and a pair's total for one row, and odd lanes for the other.
 */
struct promoted_sums {
  float shift = -INFINITY;
  float pair_total = 0;
  float out[VALUES] = {};

  /* Takes in a tile's totals, and finds the factors for its product. */
  __device__ __forceinline__ void advance(const tile_weights &tile, float (&factors)[2]) {
    const bool odd = fm_unhoisted(fm_lane()) % 2;
    const float tile_shift = odd ? tile.shift[1] : tile.shift[0];
    const float tile_total = (odd ? tile.lane_total[1] : tile.lane_total[0]) +
                             fm_shuffle_xor(odd ? tile.lane_total[0] : tile.lane_total[1], 1);
    if (fm_warp_any(tile_shift - shift > SLACK)) {
      const bool leads = tile_shift - shift > SLACK;
      const float correction = leads ? fm_exp2(shift - tile_shift) : 1;
      shift = leads ? tile_shift : shift;
      pair_total *= correction;
#pragma unroll
      for (int r = 0; r < 2; r++) {
        const float own = from_keeper(correction, r);
#pragma unroll
        for (int key = 0; key < LANE_KEYS; key++)
          out[value_of(key, r)] *= own;
      }
    }
    const float factor = fm_exp2(tile_shift - finite_shift(shift));
    pair_total = fmaf(tile_total, factor, pair_total);
#pragma unroll
    for (int r = 0; r < 2; r++)
      factors[r] = from_keeper(factor, r);
  }

  __device__ __forceinline__ row_end end_of(int r) const {
    return {from_keeper(shift, r), from_keeper(pair_total + fm_shuffle_xor(pair_total, 2), r), 1};
  }
};

FM_DEVICE void pack_weights(const float (&weights)[VALUES], fm_mma_fragment (&packed)[KEYS / 32]) {
#pragma unroll
  for (int i = 0; i < LANE_KEYS / 2; i++) {
    const float *first = &weights[value_of(i / 2 * 4, i % 2)];
    asm volatile("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; "
                 "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
                 : "=r"(packed[i / 4].pairs[i % 4])
                 : "f"(first[0]), "f"(first[1]), "f"(first[4]), "f"(first[5]));
  }
}

template <class Scales> struct fp8_attender {
  const job &work;
  fp8_layout &shared;
  uint32_t count = 0; /* of tiles */

  __device__ __forceinline__ void await_tile() const {
    shared.full[count % STAGES].wait(count / STAGES & 1);
  }

  __device__ __forceinline__ void attend(assignment given) {
    promoted_sums sums;
    await_tile();
    uint32_t flags;
    do {
      const uint32_t stage = count++ % STAGES;
      const key_facts &facts = shared.facts[stage];
      float dots[VALUES];
      start_dots<fp8_queue>(dots, given.q_address, shared.keys[stage]);
      flags = facts.note.flags();
      Scales scales(facts, flags);
      fm_wgmma_wait(dots);
      if (flags) {
        if (flags & IS_LAST)
          given.q_done.arrive();
        if (flags & IS_IMMODEST)
          scales.tame(dots, work.p.soft_cap != 0);
        if (flags & IS_MASKED)
          mask_dealt(dots, work, given.own, facts.note);
      }
      const tile_weights weights = scales.weigh(dots);
      fm_mma_fragment packed[KEYS / 32];
      pack_weights(dots, packed);

      float factors[2];
      if (Scales::ADVANCES_EARLY)
        sums.advance(weights, factors);
      float product[VALUES];
      const fm_smem_desc<WIDTH> values(fm_shared_address(shared.values[stage]));
      fm_wgmma_fence();
#pragma unroll
      for (int i = 0; i < KEYS / 32; i++)
        fm_wgmma_rs<FM_E4M3>(product, packed[i], values.at(i * 32), i > 0);
      fm_wgmma_commit();
      if (!Scales::ADVANCES_EARLY)
        sums.advance(weights, factors);
      if (!(flags & IS_LAST))
        await_tile();
      fm_wgmma_wait(product);
      shared.empty[stage].arrive();
#pragma unroll
      for (int i = 0; i < VALUES; i++)
        sums.out[i] = fmaf(product[i], factors[i / 2 % 2], sums.out[i]);
    } while (!(flags & IS_LAST));
    finish_task<true>(work, given.own, work.p.out.dtype, sums.out,
                      [&](int r) { return sums.end_of(r); });
  }
};

} // namespace

#endif
