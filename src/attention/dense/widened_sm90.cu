/* Hopper's dense attention over an FP8 cache, with probabilities in f16. A bf16 q becomes f16 too,
 * each row with a scale of its own. That is exact for every element within 2^31 of its row's
 * largest, and far cheaper than widening each key to bf16. */
#include "attention/dense/sm90/widening_producer.cuh"

namespace fm_dense_sm90 {

/* A row's largest probability so far stays between these powers of two, high in f16's range. */
constexpr float LEAST_TOP = 7, MOST_TOP = 15;
constexpr int Q_TOP = 14;

/* Converts this lane's row r in place, with the three lanes that share it, and returns its scale.
 */
template <class Queue> FM_DEVICE float convert_q_row(uint32_t q_address, int r) {
  const uint32_t thread = fm_unhoisted((int)threadIdx.x) % FM_WARPGROUP;
  const uint32_t row = thread / FM_WARP_SIZE * FM_TILE + thread % FM_WARP_SIZE / 4 + 8 * r;
  const auto packet = [&](int i) -> fm_eight_wide & {
    return *(fm_eight_wide *)__cvta_shared_to_generic(q_address + i / 2 * Queue::Q_PANEL_BYTES +
                                                      row * WIDTH + (thread % 8 ^ i % 2 * 4) * 16);
  };
  fm_eight_wide packets[2 * Queue::PANELS];
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < 2 * Queue::PANELS; i++) {
    packets[i] = packet(i);
#pragma unroll
    for (const uint32_t pair : packets[i].word)
      largest = fm_larger_in_pairs<FM_BF16>(largest, pair);
  }
  const uint32_t own = max(max(largest >> 7 & 0xff, largest >> 23 & 0xff), Q_TOP + 1);
  const uint32_t exponent = fm_warp_reduce(own, fm_maximum{}, 4) - Q_TOP;
  const float factor = fm_float_of((254 - exponent) << 23);
#pragma unroll
  for (int i = 0; i < 2 * Queue::PANELS; i++) {
#pragma unroll
    for (uint32_t &pair : packets[i].word)
      pair = fm_pack_f16(fm_float_of(pair << 16) * factor, fm_float_of(pair & 0xffff0000) * factor);
    packet(i) = packets[i];
  }
  return fm_float_of(exponent << 23);
}

/* A run of keys takes one multiply-add from a score to its shifted exponent. Tiles whose keys each
 * have their own scales are prescaled. */
template <class T> struct scaled_softmax {
  using layout = widening_layout<T>;
  const job &work;
  layout &shared;
  float q_units[2] = {1, 1};
  float shifts[2] = {-INFINITY, -INFINITY};
  float sums[2] = {}; /* of this lane, without the values' scales */
  const key_scales *scales = nullptr;
  float factors[2][RUNS], offsets[RUNS];

  __device__ __forceinline__ scaled_softmax(const job &of_call, layout &memory, assignment given)
      : work(of_call), shared(memory) {
    if (T::Q != FM_E4M3 && work.p.q.dtype == FM_BF16) {
#pragma unroll
      for (int r = 0; r < 2; r++)
        q_units[r] = convert_q_row<typename T::queue>(given.q_address, r);
      fm_fence_async_proxy();
      fm_warpgroup{fm_warpgroup_index()}.sync();
    }
  }

  FM_DEVICE fm_dtype out_type(const job &work) { return work.p.out.dtype; }

  __device__ __forceinline__ void expect(uint32_t tile) {
    scales = &shared.scales_of(tile);
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
#pragma unroll
      for (int r = 0; r < 2; r++) /* never 0, so that a masked score stays -inf */
        factors[r][run] = fm_max_or_nan(*scales->factors.of_lane(run * RUN) * q_units[r], FLT_MIN);
      offsets[run] = *scales->offsets.of_lane(run * RUN);
    }
  }

  __device__ __forceinline__ void prescale(float (&scores)[VALUES], uint32_t flags) {
    const key_visitor keys = {flags >> 31};
    if (work.p.soft_cap != 0) {
      const float cap = work.p.soft_cap * FM_LOG2_E;
      keys.visit_all<0, 4>(
          scores,
          [&](float &score, int r, float factor, float offset) {
            score = fmaf(tanhf(score * q_units[r] * factor), cap, offset);
          },
          scales->factors, scales->offsets);
    } else {
      keys.visit_all<0, 8>(
          scores,
          [&](float &score, int r, float factor, float offset) {
            score = fmaf(score * q_units[r], factor, offset);
          },
          scales->factors, scales->offsets);
    }
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      factors[0][run] = factors[1][run] = 1;
      offsets[run] = 0;
    }
  }

  FM_DEVICE void mask(float (&scores)[VALUES], const job &work, const task &own,
                      const tile_note &note) {
    mask_dealt(scores, work, own, note);
  }

  /* Moves the shift of a row that has passed its top. */
  template <int N>
  __device__ __forceinline__ void advance(const float (&lane_max)[2], float (&acc)[N]) {
    float corrections[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const float row_max = fm_row_max(lane_max[r]);
      const bool leads = row_max - shifts[r] > MOST_TOP;
      const float shift = leads ? __fadd_ru(row_max, -LEAST_TOP) : shifts[r];
      corrections[r] = leads ? fm_exp2(shifts[r] - shift) : 1;
      shifts[r] = shift;
      sums[r] = fm_rounded_product(sums[r], corrections[r]);
    }
#pragma unroll
    for (int i = 0; i < N; i++)
      acc[i] = fm_rounded_product(acc[i], corrections[i / 2 % 2]);
  }

  /* A huge shift is subtracted on its own, from exponents rounded as their maximum was. */
  __device__ __forceinline__ void shift_exponents(float (&scores)[VALUES]) const {
    float late[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const float shift = shifts[r] == -INFINITY ? 0 : shifts[r];
      late[r] = fabsf(shift) > HUGE_LOGIT ? shift : 0;
#pragma unroll
      for (int key = 0; key < LANE_KEYS; key++) {
        float &score = scores[value_of(key, r)];
        score = fmaf(score, factors[r][key / RUN], offsets[key / RUN] - (shift - late[r]));
      }
    }
    if (__builtin_expect(fm_warp_any(late[0] != 0 || late[1] != 0), 0))
#pragma unroll
      for (int i = 0; i < VALUES; i++)
        scores[i] -= late[i / 2 % 2];
  }

  template <int N, class Pack>
  __device__ __forceinline__ void to_probs(float (&scores)[VALUES], float (&acc)[N], uint32_t flags,
                                           Pack pack) {
    float lane_max[2];
#pragma unroll
    for (int r = 0; r < 2; r++)
      lane_max[r] = max_exponent(scores, r, factors[r], offsets);
    if (fm_warp_any(fmaxf(lane_max[0] - shifts[0], lane_max[1] - shifts[1]) > MOST_TOP))
      advance(lane_max, acc);
    shift_exponents(scores);
    if (flags & NEEDS_PRESCALE) {
      const auto to_prob = [&](float &exponent, int r, float offset) {
        exponent = fm_exp2(exponent);
        /* fminf keeps a hidden key's NaN out. */
        sums[r] = fmaf(exponent, fm_exp2(fminf(-offset, MOST_OFFSET)), sums[r]);
      };
      uint32_t delay = 0; /* see visit_all */
#pragma unroll
      for (int first = 0; first < LANE_KEYS; first += 4) {
        const float4 four = key_visitor::four_of(scales->offsets, first, delay);
        delay = (fm_bits_of(sums[0]) | fm_bits_of(sums[1])) >> 31 << 4;
        key_visitor::visit_four(scores, first, to_prob, four);
      }
      return pack(sums[0], sums[1]);
    }
#pragma unroll
    for (int key = 0; key < LANE_KEYS; key++)
#pragma unroll
      for (int r = 0; r < 2; r++) {
        float &exponent = scores[value_of(key, r)];
        exponent = fm_exp2(exponent);
        sums[r] = fmaf(exponent, fm_exp2(-offsets[key / RUN]), sums[r]);
      }
    pack(sums[0], sums[1]);
  }

  __device__ __forceinline__ row_end end_of(int r) const {
    if (work.saw_nonfinite && isnan(sums[r]))
      *work.saw_nonfinite = 1;
    return {shifts[r], fm_quad_row::reduce(sums[r], fm_plus{}), 1};
  }
};

template <fm_dtype Q, int DIM> static variant widened() {
  using T = wide_shape<Q, FM_F16, DIM>;
  return variant_of<widening_layout<T>, widening_producer<T>,
                    wide_consumer<T, scaled_softmax<T>>>();
}

template <fm_dtype Q> static variant widened_by_dim(const fm_dense_problem &p) {
  const int dim = tiled_dim(p);
  return dim == 64    ? widened<Q, 64>()
         : dim == 128 ? widened<Q, 128>()
         : dim == 192 ? widened<Q, 192>()
                      : widened<Q, 256>();
}

variant for_widened_cache(const fm_dense_problem &p) {
  return p.q.dtype == FM_E4M3 ? widened_by_dim<FM_E4M3>(p) : widened_by_dim<FM_F16>(p);
}

} // namespace fm_dense_sm90
