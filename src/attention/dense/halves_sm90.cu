/* Hopper's dense attention over a cache of bf16 or f16. */
#include "attention/dense/sm90/wide_producer.cuh"

namespace fm_dense_sm90 {

template <class T> struct plain_softmax {
  using layout = wide_layout<T>;
  const layout &shared;
  const float scale; /* from a score to its logit in base 2 */
  fm_online_softmax<> rows[2];

  __device__ __forceinline__ plain_softmax(const job &work, const layout &memory, assignment)
      : shared(memory),
        scale(fm_float_of(fm_uniform((int)fm_bits_of(fmaxf(
            work.p.soft_cap != 0 ? work.p.soft_cap * FM_LOG2_E : memory.queue.factor, FLT_MIN))))) {
  }

  FM_DEVICE fm_dtype out_type(const job &) { return T::Q; }
  FM_DEVICE void expect(uint32_t) {}

  /* The soft cap's tanh. Each waits for an earlier one, or ptxas would spill to start them all. */
  __device__ __forceinline__ void prescale(float (&scores)[VALUES], uint32_t flags) const {
    constexpr int AT_ONCE = 8;
    const uint32_t zero = flags >> 31;
    uint32_t factor = fm_bits_of(shared.queue.factor);
#pragma unroll
    for (int i = 0; i < VALUES; i++) {
      scores[i] = tanhf(scores[i] * fm_float_of(factor));
      if (i % AT_ONCE == AT_ONCE - 1)
        factor |= fm_bits_of(scores[i]) & zero;
    }
  }

  FM_DEVICE void mask(float (&scores)[VALUES], const job &work, const task &own,
                      const tile_note &note) {
    const uint32_t words[] = {note.present.x, note.present.y, note.present.z, note.present.w};
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const fm_key_range seen = seen_by(work, own, r);
#pragma unroll
      for (int word = 0; word < KEYS / 32; word++) {
        const uint32_t bits =
            (words[word] & bits_within(seen, note.tile * KEYS + 32 * word)) >> fm_lane() % 4 * 2;
#pragma unroll
        for (int i = 0; i < 16; i++)
          if (i / 2 % 2 == r && !(bits >> column_of(i) & 1))
            scores[16 * word + i] = -INFINITY;
      }
    }
  }

  template <int N, class Pack>
  __device__ __forceinline__ void to_probs(float (&scores)[VALUES], float (&acc)[N], uint32_t,
                                           Pack pack) {
    float lane_max[2], corrections[2];
    find_lane_max(scores, lane_max);
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const float logit = fm_rounded_product(lane_max[r], scale);
      corrections[r] = rows[r].advance(fm_row_max(rows[r].hide_if_minor(logit)));
    }
    scale_rows(acc, corrections);
    const bool huge[] = {fabsf(rows[0].shift()) > HUGE_LOGIT, fabsf(rows[1].shift()) > HUGE_LOGIT};
    scale_rows(scores, {huge[0] ? scale : 1, huge[1] ? scale : 1});
#pragma unroll
    for (int i = 0; i < VALUES; i++) {
      fm_online_softmax<> &row = rows[i / 2 % 2];
      scores[i] = fm_exp2(fmaf(scores[i], huge[i / 2 % 2] ? 1 : scale, -row.shift()));
      row.lane_sum += scores[i];
    }
    pack(rows[0].lane_sum, rows[1].lane_sum);
  }

  __device__ __forceinline__ row_end end_of(int r) const {
    return {rows[r].row_max, rows[r].reduce_sum(), 1};
  }
};

template <fm_dtype TYPE, int DIM, int VALUE_DIM = DIM> static variant plain() {
  using T = wide_shape<TYPE, TYPE, DIM, VALUE_DIM>;
  return variant_of<wide_layout<T>, wide_producer<T>, wide_consumer<T, plain_softmax<T>>>();
}

template <fm_dtype TYPE> static variant plain_by_dim(const fm_dense_problem &p) {
  const int dim = tiled_dim(p);
  return dim == 64            ? plain<TYPE, 64>()
         : dim == 128         ? plain<TYPE, 128>()
         : dim == 256         ? plain<TYPE, 256>()
         : p.value_dim <= 128 ? plain<TYPE, 192, 128>()
                              : plain<TYPE, 192>();
}

variant for_16_bit_cache(const fm_dense_problem &p) {
  return p.q.dtype == FM_F16 ? plain_by_dim<FM_F16>(p) : plain_by_dim<FM_BF16>(p);
}

} // namespace fm_dense_sm90
