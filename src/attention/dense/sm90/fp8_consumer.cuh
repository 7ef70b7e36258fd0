/* The consumer for FP8 probabilities. A tile's P is exp2(exponent - tile max + 8), which fills
 * e4m3's range with no multiply, whatever earlier tiles held. Each tile's P V starts from zero, and
 * is then promoted: added to the row's accumulators in fp32. */
#ifndef FM_ATTENTION_DENSE_SM90_FP8_CONSUMER_CUH
#define FM_ATTENTION_DENSE_SM90_FP8_CONSUMER_CUH

#include "attention/dense/sm90/fp8_producer.cuh"

namespace fm_dense_sm90 {

constexpr float TOP_EXPONENT = 8;
constexpr float SLACK = 8; /* a tile's shift may pass the row's by this without a rescale */

/* What to subtract from a tile's exponents; -inf if the row sees none of it. */
FM_DEVICE float shift_for(float lane_max) { return __fadd_ru(fm_row_max(lane_max), -TOP_EXPONENT); }

FM_DEVICE float finite_shift(float shift) { return fmaxf(shift, -FLT_MAX); }

/* Of this lane's two rows of a tile. */
struct tile_stats {
  float shift[2];
  float lane_sum[2] = {}; /* without the values' scales */
};

/* Turns scores into probabilities, where every key has its own scales. It is constructed while Q
 * K^T is in flight, and `prescale` comes first in a tile that NEEDS_PRESCALE. */
struct scales_by_key : key_visitor {
  static constexpr bool ADVANCES_EARLY = false; /* before P V is issued */
  const key_facts &facts;
  const float4 first_factors, first_offsets;

  __device__ __forceinline__ scales_by_key(const key_facts &of_tile, uint32_t flags)
      : key_visitor{flags >> 31}, facts(of_tile), first_factors(four_of(facts.factors, 0)),
        first_offsets(four_of(facts.offsets, 0)) {}

  __device__ __forceinline__ void prescale(float (&scores)[VALUES], bool capped) const {
    if (capped)
      visit_all<0, 4>(
          scores, [](float &score, int, float slope) { score = tanhf(score * slope); },
          facts.slopes);
  }

  __device__ __forceinline__ tile_stats to_probs(float (&scores)[VALUES]) const {
    const auto to_exponent = [](float &score, int, float factor, float offset) {
      score = fmaf(score, factor, offset);
    };
    visit_four(scores, 0, to_exponent, first_factors, first_offsets);
    visit_all<4, 16>(scores, to_exponent, facts.factors, facts.offsets);
    float lane_max[2];
    find_lane_max(scores, lane_max);
    tile_stats tile = {{shift_for(lane_max[0]), shift_for(lane_max[1])}};
    const auto to_prob = [&](float &exponent, int r, float inverse) {
      exponent = fm_exp2(exponent - finite_shift(tile.shift[r]));
      tile.lane_sum[r] = fmaf(exponent, inverse, tile.lane_sum[r]);
    };
    visit_all<0, 24>(scores, to_prob, facts.inverses);
    return tile;
  }
};

/* The same with no soft cap, where each run of RUN keys has the scales of its first. One
 * multiply-add then takes a score to its shifted exponent. */
struct scales_by_run {
  static constexpr bool ADVANCES_EARLY = true;
  float factors[RUNS], offsets[RUNS], inverses[RUNS];

  __device__ __forceinline__ scales_by_run(const key_facts &facts, uint32_t) {
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      factors[run] = *facts.factors.of_lane(run * RUN);
      offsets[run] = *facts.offsets.of_lane(run * RUN);
      inverses[run] = *facts.inverses.of_lane(run * RUN);
    }
  }

  __device__ __forceinline__ void prescale(float (&scores)[VALUES], bool) {
#pragma unroll
    for (int i = 0; i < VALUES; i++)
      scores[i] = fmaf(scores[i], factors[i / (2 * RUN)], offsets[i / (2 * RUN)]);
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      factors[run] = 1;
      offsets[run] = 0;
    }
  }

  __device__ __forceinline__ tile_stats to_probs(float (&scores)[VALUES]) const {
    tile_stats tile;
#pragma unroll
    for (int r = 0; r < 2; r++) {
      tile.shift[r] = shift_for(max_exponent(scores, r, factors, offsets));
#pragma unroll
      for (int run = 0; run < RUNS; run++) {
        const float offset = offsets[run] - finite_shift(tile.shift[r]);
        float run_sum = 0;
#pragma unroll
        for (int key = 0; key < RUN; key++) {
          float &score = scores[value_of(run * RUN + key, r)];
          score = fm_exp2(fmaf(score, factors[run], offset));
          run_sum = key ? run_sum + score : score;
        }
        tile.lane_sum[r] = fmaf(run_sum, inverses[run], tile.lane_sum[r]);
      }
    }
    return tile;
  }
};

/* From the lane of this pair that holds row r's statistics. */
FM_DEVICE float from_keeper(float value, int r) { return __shfl_sync(~0u, value, r, 2); }

/* A warpgroup's accumulators, for probabilities of exp2(exponent - shift). Registers are short, so
 * even lanes keep the shift and a lane pair's sum for one row, and odd lanes for the other. */
template <int DIM> struct promoted_accumulators {
  float shift = -INFINITY;
  float pair_sum = 0;
  float out[DIM / 2] = {};

  /* Folds in a tile's statistics, and finds the factors for its P V. */
  __device__ __forceinline__ void advance(const tile_stats &tile, float (&factors)[2]) {
    const bool odd = fm_unhoisted(fm_lane()) % 2;
    const float tile_shift = odd ? tile.shift[1] : tile.shift[0];
    const float tile_sum = (odd ? tile.lane_sum[1] : tile.lane_sum[0]) +
                           fm_shuffle_xor(odd ? tile.lane_sum[0] : tile.lane_sum[1], 1);
    if (fm_warp_any(tile_shift - shift > SLACK)) {
      const bool leads = tile_shift - shift > SLACK;
      const float correction = leads ? fm_exp2(shift - tile_shift) : 1;
      shift = leads ? tile_shift : shift;
      pair_sum *= correction;
#pragma unroll
      for (int r = 0; r < 2; r++) {
        const float own = from_keeper(correction, r);
#pragma unroll
        for (int column = 0; column < DIM / 4; column++)
          out[value_of(column, r)] *= own;
      }
    }
    const float factor = fm_exp2(tile_shift - finite_shift(shift));
    pair_sum = fmaf(tile_sum, factor, pair_sum);
#pragma unroll
    for (int r = 0; r < 2; r++)
      factors[r] = from_keeper(factor, r);
  }

  __device__ __forceinline__ row_end end_of(int r) const {
    return {from_keeper(shift, r), from_keeper(pair_sum + fm_shuffle_xor(pair_sum, 2), r), 1};
  }
};

FM_DEVICE void pack_probs(const float (&probs)[VALUES], fm_mma_fragment (&packed)[KEYS / 32]) {
#pragma unroll
  for (int i = 0; i < LANE_KEYS / 2; i++) {
    const float *first = &probs[value_of(i / 2 * 4, i % 2)];
    asm volatile("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; "
                 "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
                 : "=r"(packed[i / 4].pairs[i % 4])
                 : "f"(first[0]), "f"(first[1]), "f"(first[4]), "f"(first[5]));
  }
}

template <class T, class Scales> struct fp8_consumer {
  static constexpr int FRONT = T::DIM < 128 ? T::DIM : 128; /* columns of the first P V */
  const job &work;
  fp8_layout<T> &shared;
  uint32_t count = 0; /* of tiles */

  __device__ __forceinline__ void await_tile() const {
    shared.full[count % T::STAGES].wait(count / T::STAGES & 1);
  }

  __device__ __forceinline__ void release_keys() const {
    if (T::KEY_STAGES < T::STAGES)
      shared.keys_empty[count % T::KEY_STAGES].arrive();
  }

  __device__ __forceinline__ void skip_tile() {
    shared.full[count % T::STAGES].wait_long(count / T::STAGES & 1);
    release_keys();
    shared.empty[count++ % T::STAGES].arrive();
  }

  template <int N>
  __device__ __forceinline__ void issue_pv(float (&product)[N], const fm_mma_fragment *probs,
                                           uint32_t stage, int first_column) const {
    const fm_smem_desc<BLOCK> values(fm_shared_address(shared.values[stage]));
    fm_wgmma_fence();
#pragma unroll
    for (int i = 0; i < KEYS / BLOCK; i++)
      fm_wgmma_rs<FM_E4M3>(product, probs[i], values.at((i * T::DIM + first_column) * BLOCK),
                           i > 0);
    fm_wgmma_commit();
  }

  template <int N>
  FM_DEVICE void promote(float *out, const float (&product)[N], const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < N; i++)
      out[i] = fmaf(product[i], factors[i / 2 % 2], out[i]);
  }

  __device__ __forceinline__ void attend(assignment given) {
    promoted_accumulators<T::DIM> acc;
    await_tile();
    uint32_t flags;
    do {
      const uint32_t stage = count % T::STAGES;
      const key_facts &facts = shared.facts[stage];
      float scores[VALUES];
      const fm_smem_desc<T::KEY_WIDTH> keys(fm_shared_address(shared.keys[count % T::KEY_STAGES]));
      issue_qk<typename T::queue>(scores, given.q_address, [&](int byte) {
        return keys.at(byte / T::KEY_WIDTH * KEYS * T::KEY_WIDTH + byte % T::KEY_WIDTH);
      });
      flags = facts.note.flags();
      Scales scales(facts, flags);
      fm_wgmma_wait(scores);
      release_keys();
      count++;
      if (flags) {
        if (flags & IS_LAST)
          given.q_done.arrive();
        if (flags & NEEDS_PRESCALE)
          scales.prescale(scores, work.p.soft_cap != 0);
        if (flags & IS_MASKED)
          mask_dealt(scores, work, given.own, facts.note);
      }
      const tile_stats stats = scales.to_probs(scores);
      fm_mma_fragment packed[KEYS / 32];
      pack_probs(scores, packed);

      float factors[2];
      if (Scales::ADVANCES_EARLY)
        acc.advance(stats, factors);
      float product[FRONT / 2];
      issue_pv(product, packed, stage, 0);
      if (!Scales::ADVANCES_EARLY)
        acc.advance(stats, factors);
      const auto end_with = [&](auto &last, int first_column) {
        if (T::STAGES > T::LAG + 2 && !(flags & IS_LAST))
          await_tile();
        fm_wgmma_wait(last);
        shared.empty[stage].arrive();
        promote(&acc.out[first_column / 2], last, factors);
        if (T::STAGES <= T::LAG + 2 && !(flags & IS_LAST))
          await_tile();
      };
      if constexpr (T::DIM > FRONT) {
        fm_wgmma_wait(product);
        promote(acc.out, product, factors);
        fm_fence_operand(acc.out);
        float rest[(T::DIM - FRONT) / 2];
        issue_pv(rest, packed, stage, FRONT);
        end_with(rest, FRONT);
      } else {
        end_with(product, 0);
      }
    } while (!(flags & IS_LAST));
    finish_task<true>(work, given.own, work.p.out.dtype, acc.out,
                      [&](int r) { return acc.end_of(r); });
  }
};

} // namespace fm_dense_sm90

#endif
