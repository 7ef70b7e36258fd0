/* Dense attention on any GPU. A warp owns 16 rows, whose scores and accumulators stay in registers.
 * The CTA passes a step's K tile and then its V tile through one shared-memory buffer: while one is
 * multiplied the other is in flight, and pages are looked up two steps ahead.
 *
 * For prefill a CTA is four warps, bound by operand reads from shared memory. For decode it is one
 * warp, so that an SM's many CTAs stall independently; it is bound by memory bandwidth, and with
 * e4m3 nearly by the instructions of a step.
 *
 * Other head sizes than the usual four are padded with zeros, and values wider than a tiling's take
 * a launch for each slice of them.
 *
 * Steps start at multiples of their size, and a fully masked step leaves a row unchanged. So
 * without split-KV, a row's bits do not depend on its tile. */
#include "attention/dense/decode.h"
#include "attention/dense/fetch.cuh"
#include "attention/dense/schedule.cuh"
#include "attention/softmax.cuh"
#include "gpu/divisor.cuh"
#include "gpu/launch.cuh"
#include "gpu/tile.cuh"

#include <float.h>

namespace {

/* What goes into f16 is scaled to reach 2^14, which leaves the most room beneath. */
constexpr int F16_TOP = 14;
constexpr float F16_UNIT = 1.0f / (1 << F16_TOP);
constexpr float MASKED = -INFINITY;
constexpr int WIDEST = 640; /* the least that holds any head and that the lanes can share */

struct alignas(8) key_factors {
  float logit; /* MASKED for a key that is absent */
  float value;
};

/* A tensor of pages with its strides in bytes, which takes a third of fm_at's instructions. */
struct paged_bytes {
  const char *data;
  int64_t page, key, head;

  __device__ __forceinline__ const char *at(fm_key_place place, uint32_t kv_head) const {
    return data + kv_head * head + (uint32_t)place.page * page + (uint32_t)place.number * key;
  }
};

struct addressing {
  paged_bytes k, v, scales;
  int64_t to_v_scale; /* from that of k */
  fm_divisor page_size;
  bool q_aligned, caches_aligned; /* whether all rows can be read 16 bytes at a time */
  bool has_usual_types;           /* i32 page numbers and f32 scales */
};

/* Where a run of keys stands among those of its piece. */
struct epoch {
  bool resumes, goes_on;
};

/* What the epilogue needs. It waits in shared memory, to spare registers in the main loop. */
struct bookmark {
  fm_dense_piece piece; /* cut down to the epoch's keys */
  epoch now;
  int64_t next_unit;
};

/* bf16 and f16 share a kernel, unless the branch between them would cost registers. */
enum cache_type { EITHER_WIDE, ONLY_BF16, ONLY_F16, FP8 };

/* SCALED is for FP8 caches, which are multiplied as f16. */
template <cache_type CACHE, int DIM_, bool DECODE_, bool PADDED_ = false> struct tiling {
  static constexpr bool PADDED = PADDED_;
  static constexpr bool DECODE = DECODE_;
  static constexpr bool SCALED = CACHE == FP8;
  static constexpr int DIM = DIM_, VALUE_DIM = DIM == 192 ? 128 : DIM == WIDEST ? 256 : DIM;
  static constexpr int ROWS = DECODE ? FM_DECODE_ROWS : DIM == WIDEST ? 32 : 64;
  static constexpr int THREADS = ROWS / FM_TILE * FM_WARP_SIZE;
  static constexpr bool SHORT_STEPS =
      DECODE || DIM == WIDEST || (FM_SHORT_OF_REGISTERS && (DIM == 256 || SCALED));
  static constexpr int KEYS = DIM == 64 ? 64 : (DIM >= 256 ? 16 : 32) * (SHORT_STEPS ? 1 : 2);
  /* e4m3 rows are shorter, so more of them have to be in flight. */
  static constexpr int CTAS_PER_SM = !DECODE ? 2 + (DIM == 64 && !FM_SHORT_OF_REGISTERS)
                                     : SCALED && DIM <= 128 ? 12
                                                            : 8;
  static constexpr int KEY_TILES = KEYS / FM_TILE, VALUE_TILES = VALUE_DIM / FM_TILE;
  using keys = fm_fetched_rows<SCALED, THREADS, KEYS, DIM, DECODE>;
  using values = fm_fetched_rows<SCALED, THREADS, KEYS, VALUE_DIM, DECODE>;

  struct shared_layout {
    uint16_t q[ROWS * keys::PITCH];
    uint16_t rows[KEYS * keys::PITCH];
    const char *q_rows[ROWS];
    const char *k_rows[2][KEYS], *v_rows[2][KEYS]; /* of this step and the next */
    key_factors factors[KEYS];
    float q_units[ROWS];
    fm_key_range seen_by_all;
    bookmark mark;
  };
  static_assert(sizeof(shared_layout) <= FM_PORTABLE_SHARED_BYTES);

  FM_DEVICE int dim(const fm_dense_problem &p) { return PADDED ? p.dim : DIM; }
  FM_DEVICE int value_dim(const fm_dense_problem &p) { return PADDED ? p.value_dim : VALUE_DIM; }
  FM_DEVICE bool has_column(const fm_dense_problem &p, int column) {
    return !PADDED || column < p.value_dim;
  }

  FM_DEVICE bool multiplies_f16(const fm_dense_problem &p) {
    return CACHE == EITHER_WIDE ? p.k.dtype == FM_F16 : CACHE != ONLY_BF16;
  }
};

/* A row of an MMA tile, in whichever lanes the vendor keeps it. */
struct mma_row {
  template <class Combine> FM_DEVICE float reduce(float value, Combine combine) {
    return fm_tile_row_reduce(value, combine);
  }
};

/* Of one of a lane's rows. */
struct row_state {
  int first_key;
  uint32_t keys;    /* how many it sees */
  float q_unit = 1; /* the scale of its row of Q */
  float unit;       /* the scale of its probabilities, and so of its accumulators */
  fm_online_softmax<mma_row, FM_BASE_E> softmax;
};

template <class T> struct warp_state {
  row_state rows[FM_TILE_OWN_ROWS];
  fm_mma_accumulator out[T::VALUE_TILES] = {};
};

FM_DEVICE int cta_row(int own) { return fm_warp_index() * FM_TILE + fm_tile_own_row(own); }

/* A thread's share of the page lookups. Each load is issued a step before it is used. */
template <class T> struct key_finder {
  static constexpr int OWN = (T::KEYS + T::THREADS - 1) / T::THREADS;
  fm_dense_sequence sequence; /* cut off at the piece's last key */
  int kv_head;
  fm_key_place places[OWN];
  float k_scales[OWN], v_scales[OWN];

  template <class Visit> FM_DEVICE void for_own_keys(Visit visit) {
#pragma unroll
    for (int i = 0; i < OWN; i++)
      if (T::KEYS % T::THREADS == 0 || i * T::THREADS + (int)threadIdx.x < T::KEYS)
        visit(i, i * T::THREADS + (int)threadIdx.x);
  }

  __device__ __forceinline__ void ask_places(const fm_dense_problem &p, const addressing &memory,
                                             int first_key, fm_dtype dtype) {
    for_own_keys([&](int i, int key) {
      const uint32_t at = fm_dense_key_offset(&p, &sequence, first_key + key);
      const int entry = (int)memory.page_size.quotient(at);
      places[i] = {first_key + key < sequence.keys ? fm_dense_page(&p, &sequence, entry, dtype)
                                                   : -1,
                   (int)at - entry * p.page_size};
    });
  }

  __device__ __forceinline__ void ask_scales(const fm_dense_problem &p, const addressing &memory,
                                             fm_dtype dtype) {
    for_own_keys([&](int i, int) {
      const bool present = fm_dense_is_present(&p, places[i]);
      k_scales[i] = present ? 1 : MASKED;
      v_scales[i] = present ? 1 : 0;
      if (T::SCALED && present && memory.scales.data) {
        const char *pair = memory.scales.at({places[i].page, 0}, kv_head);
        k_scales[i] = fm_load_wide(pair, dtype, 0);
        v_scales[i] = fm_load_wide(pair + memory.to_v_scale, dtype, 0);
      }
    });
  }

  /* Loads the scales of the keys already located, and the pages of those from `first_key` on. Types
   * that need converting stall on their loads, so the usual ones have a branch to themselves. */
  __device__ __forceinline__ void ask(const fm_dense_problem &p, const addressing &memory,
                                      int first_key) {
    if (__builtin_expect(memory.has_usual_types, 1)) {
      ask_scales(p, memory, FM_F32);
      ask_places(p, memory, first_key, FM_I32);
    } else {
      ask_scales(p, memory, p.kv_scales.dtype);
      ask_places(p, memory, first_key, p.page_numbers.dtype);
    }
  }

  __device__ __forceinline__ void share_rows(const fm_dense_problem &p, const addressing &memory,
                                             const char **k_rows, const char **v_rows) const {
    for_own_keys([&](int i, int key) {
      const bool present = fm_dense_is_present(&p, places[i]);
      k_rows[key] = present ? memory.k.at(places[i], kv_head) : fm_zero_row();
      v_rows[key] = present ? memory.v.at(places[i], kv_head) : fm_zero_row();
    });
  }

  __device__ __forceinline__ void share_factors(const fm_dense_problem &p, float q_scale,
                                                key_factors *factors) const {
    for_own_keys([&](int i, int key) {
      const float of_k = k_scales[i], of_v = v_scales[i];
      /* A bad scale of v spoils the logit, which a mask can hide, and not the probability. */
      factors[key] = T::SCALED && !isfinite(of_v)
                         ? key_factors{NAN, 0}
                         : key_factors{of_k == MASKED ? MASKED : of_k * q_scale * p.scale, of_v};
    });
  }
};

/* Turns rows of bf16 into f16, each with a scale of its own. That is exact for every element within
 * 2^31 of its row's largest, and far cheaper than widening each key to bf16. */
template <class T> FM_DEVICE void convert_q(typename T::shared_layout &shared) {
  constexpr int LANES = T::THREADS / T::ROWS;
  constexpr int PAIRS = T::DIM / 2 / LANES;
  const unsigned thread = fm_unhoisted((int)threadIdx.x);
  const int row = (int)(thread / LANES);
  uint32_t *pairs = (uint32_t *)&shared.q[row * T::keys::PITCH] + thread % LANES;
  uint32_t exponent = F16_TOP + 1;
#pragma unroll 4
  for (int i = 0; i < PAIRS * LANES; i += LANES)
    exponent = max(exponent, max(pairs[i] >> 7 & 0xff, pairs[i] >> 23 & 0xff));
  exponent = fm_warp_reduce(exponent, fm_maximum{}, LANES) - F16_TOP;
  const float factor = fm_float_of((254 - exponent) << 23);
#pragma unroll 4
  for (int i = 0; i < PAIRS * LANES; i += LANES)
    pairs[i] = fm_narrow_pair(FM_F16, fm_float_of(pairs[i] << 16) * factor,
                              fm_float_of(pairs[i] & 0xffff0000) * factor);
  if (thread % LANES == 0)
    shared.q_units[row] = fm_float_of(exponent << 23);
}

template <class T, bool IS_E4M3>
FM_DEVICE void stage_q(const fm_dense_problem &p, typename T::shared_layout &shared, bool aligned) {
  fm_fetched_rows<IS_E4M3, T::THREADS, T::ROWS, T::DIM> q;
  q.fetch(shared.q_rows, aligned, T::dim(p));
  q.deposit(shared.q, shared.q_rows, aligned, T::dim(p), FM_E4M3);
}

template <class T>
FM_DEVICE void begin_rows(const fm_dense_problem &p, const fm_dense_work &work,
                          const fm_dense_piece &piece, bool aligned,
                          typename T::shared_layout &shared, warp_state<T> &state) {
  const int thread = (int)threadIdx.x;
  if (thread < T::ROWS)
    shared.q_rows[thread] = thread < piece.rows.count
                                ? (const char *)fm_at(&p.q, work.query_of(piece.rows, thread),
                                                      work.head_of(piece.rows, thread))
                                : fm_zero_row();
  if (thread == 0) {
    const int end = piece.visible(p, work, 0).end; /* keys past the piece are zeros */
    shared.seen_by_all = {piece.visible(p, work, piece.rows.count - 1).begin,
                          end < piece.keys.end ? end : INT32_MAX};
  }
  __syncthreads();
  if (T::SCALED && p.q.dtype == FM_E4M3)
    stage_q<T, T::SCALED>(p, shared, aligned);
  else
    stage_q<T, false>(p, shared, aligned);
  __syncthreads();
  const bool converts = T::SCALED && p.q.dtype == FM_BF16;
  if (converts) {
    convert_q<T>(shared);
    __syncthreads();
  }
#pragma unroll
  for (int own = 0; own < FM_TILE_OWN_ROWS; own++) {
    row_state &row = state.rows[own];
    /* A missing row is never stored, so it need not make a step one that is masked. */
    const fm_key_range seen = cta_row(own) < piece.rows.count ? piece.visible(p, work, cta_row(own))
                                                              : fm_key_range{0, INT32_MAX};
    row.first_key = seen.begin;
    row.keys = max(seen.end - seen.begin, 0);
    row.q_unit = converts ? shared.q_units[cta_row(own)] : 1;
    row.unit = T::SCALED ? FLT_MIN : T::multiplies_f16(p) ? F16_UNIT : 1;
  }
}

/* Calls visit(value, own row, key of the step) for each value of the lane's first OWN rows. */
template <int OWN = FM_TILE_OWN_ROWS, int TILES, class Visit>
FM_DEVICE void for_values(fm_mma_accumulator (&tiles)[TILES], Visit visit) {
#pragma unroll
  for (int tile = 0; tile < TILES; tile++)
#pragma unroll
    for (int i = 0; i < FM_TILE_VALUES; i++)
      if (fm_tile_owner(i) < OWN)
        visit(tiles[tile].value[i], fm_tile_owner(i), tile * FM_TILE + fm_tile_column(i));
}

template <class T, fm_dtype TYPE>
FM_DEVICE void multiply_qk(const typename T::shared_layout &shared,
                           fm_mma_accumulator (&logits)[T::KEY_TILES]) {
  constexpr int PITCH = T::keys::PITCH;
#pragma unroll
  for (int d = 0; d < T::DIM; d += FM_TILE) {
    const fm_mma_fragment q =
        fm_tile_load_left(&shared.q[fm_warp_index() * FM_TILE * PITCH + d], PITCH);
#pragma unroll
    for (int tile = 0; tile < T::KEY_TILES; tile++)
      fm_mma<TYPE>(logits[tile], q,
                   fm_tile_load_right(&shared.rows[tile * FM_TILE * PITCH + d], PITCH));
  }
}

/* Whether a key of the step is absent, or hidden from a row of the warp. */
template <class T>
FM_DEVICE bool needs_mask(const typename T::shared_layout &shared, const warp_state<T> &state,
                          int first_key) {
  bool hides = false;
#pragma unroll
  for (const row_state &row : state.rows)
    hides |=
        first_key < row.first_key || (uint32_t)(first_key + T::KEYS - row.first_key) > row.keys;
#pragma unroll
  for (int key = 0; key < T::KEYS; key += FM_WARP_SIZE)
    hides |= shared.factors[(key + fm_lane()) % T::KEYS].logit == MASKED;
  return fm_warp_any(hides);
}

/* Scales, caps and masks the scores. */
template <class T, int OWN>
FM_DEVICE void find_logits(const fm_dense_problem &p, const typename T::shared_layout &shared,
                           const warp_state<T> &state, int first_key,
                           fm_mma_accumulator (&logits)[T::KEY_TILES]) {
  if (T::SCALED && (T::DECODE || p.q.dtype == FM_BF16))
    for_values<OWN>(logits, [&](float &logit, int own, int) { logit *= state.rows[own].q_unit; });
  for_values<OWN>(logits, [&](float &logit, int, int key) {
    logit *= T::SCALED ? shared.factors[key].logit : p.scale;
  });
  if (p.soft_cap > 0) {
    const float inverse = 1 / p.soft_cap;
    for_values<OWN>(logits,
                    [&](float &logit, int, int) { logit = p.soft_cap * tanhf(logit * inverse); });
  }
  if (needs_mask(shared, state, first_key))
    for_values<OWN>(logits, [&](float &logit, int own, int key) {
      const row_state &row = state.rows[own];
      const bool present = shared.factors[key].logit != MASKED;
      const bool seen = (uint32_t)(first_key + key - row.first_key) < row.keys;
      logit = present && seen ? logit : -INFINITY;
    });
}

/* Folds each row's values into its entry of `maxima`. */
template <int OWN, int TILES>
FM_DEVICE void reduce_row_max(fm_mma_accumulator (&tiles)[TILES], float (&maxima)[OWN]) {
  for_values<OWN>(tiles,
                  [&](float &value, int own, int) { maxima[own] = fmaxf(maxima[own], value); });
#pragma unroll
  for (float &maximum : maxima)
    maximum = fm_tile_row_reduce(maximum, fm_maximum{});
}

/* Multiplies probabilities by their values' scales, after which no fixed scale keeps them in f16's
 * range. So a row's `unit` tracks its largest product so far, as row_max tracks its logits. */
template <class T, int OWN>
FM_DEVICE void apply_value_scales(const typename T::shared_layout &shared, warp_state<T> &state,
                                  fm_mma_accumulator (&probs)[T::KEY_TILES],
                                  float (&corrections)[OWN]) {
  for_values<OWN>(probs, [&](float &prob, int, int key) { prob *= shared.factors[key].value; });
  float maxima[OWN] = {};
  reduce_row_max(probs, maxima);
  float inverses[OWN];
#pragma unroll
  for (int own = 0; own < OWN; own++) {
    float &unit = state.rows[own].unit;
    const float carried = unit * corrections[own];
    unit = fmaxf(carried, fmaxf(maxima[own] * F16_UNIT, FLT_MIN));
    inverses[own] = 1 / unit;
    corrections[own] = carried == unit ? 1 : carried * inverses[own];
  }
  for_values<OWN>(probs, [&](float &prob, int own, int) { prob *= inverses[own]; });
}

/* One step of the online softmax: turns logits into probabilities, and rescales the
 * accumulators. */
template <class T, int OWN>
FM_DEVICE void softmax_step(const typename T::shared_layout &shared, warp_state<T> &state,
                            fm_mma_accumulator (&tiles)[T::KEY_TILES]) {
  float maxima[OWN];
  float corrections[OWN];
#pragma unroll
  for (int own = 0; own < OWN; own++)
    maxima[own] = state.rows[own].softmax.row_max;
  reduce_row_max(tiles, maxima);
#pragma unroll
  for (int own = 0; own < OWN; own++)
    corrections[own] = state.rows[own].softmax.advance(maxima[own]);
  for_values<OWN>(tiles, [&](float &value, int own, int) {
    value = state.rows[own].softmax.probability(value);
  });
  if constexpr (T::SCALED)
    apply_value_scales<T, OWN>(shared, state, tiles, corrections);
  bool changes = false;
#pragma unroll
  for (const float factor : corrections)
    changes |= factor != 1;
  if (fm_warp_any(changes))
    for_values<OWN>(state.out, [&](float &acc, int own, int) { acc *= corrections[own]; });
}

template <class T, fm_dtype TYPE>
FM_DEVICE void round_probs(fm_mma_accumulator (&tiles)[T::KEY_TILES],
                           fm_mma_fragment (&probs)[T::KEY_TILES]) {
  if constexpr (TYPE == FM_F16 && !T::SCALED)
    for_values(tiles, [](float &prob, int, int) { prob *= 1 / F16_UNIT; });
#pragma unroll
  for (int tile = 0; tile < T::KEY_TILES; tile++)
    probs[tile] = fm_tile_as_left<TYPE>(tiles[tile]);
}

/* Keeps the compiler from hoisting a cold loop's loads, which would take registers. */
FM_DEVICE void keep_order() { asm volatile("" ::: "memory"); }

/* Has the top bit of each 16-bit code set that is not finite. */
FM_DEVICE uint32_t not_finite(bool f16, uint32_t pair) {
  const uint32_t exponents = f16 ? 0x7c007c00 : 0x7f807f80;
  return ((pair & exponents) + (0x80008000 - exponents)) & 0x80008000;
}

/* 0 * inf is NaN, so a probability of 0 does not mask a non-finite value. In a step with masked
 * keys, such values are added directly to the rows that see them, and zeroed in the V tile. */
template <class T>
FM_DEVICE void set_values_aside(const fm_dense_problem &p, typename T::shared_layout &shared,
                                warp_state<T> &state, int first_key) {
  constexpr int PITCH = T::values::PITCH;
  const bool f16 = T::multiplies_f16(p);
  const int thread = fm_unhoisted((int)threadIdx.x);
  uint32_t found = 0;
  __syncthreads();
#pragma unroll 1
  for (int at = thread * 8; at < T::KEYS * T::VALUE_DIM; at += T::THREADS * 8) {
    const uint4 x = *(const uint4 *)&shared.rows[at / T::VALUE_DIM * PITCH + at % T::VALUE_DIM];
    found |=
        not_finite(f16, x.x) | not_finite(f16, x.y) | not_finite(f16, x.z) | not_finite(f16, x.w);
  }
  if (!__syncthreads_or((int)found))
    return;
#pragma unroll 1
  for (int key = 0; key < T::KEYS; key++)
    for_values(state.out, [&](float &acc, int own, int column) {
      const row_state &row = state.rows[own];
      const uint16_t code = shared.rows[key * PITCH + column];
      const float value = f16 ? fm_widen_f16(code) : fm_bf16_to_float(code);
      const bool is_seen = (uint32_t)(first_key + key - row.first_key) < row.keys;
      acc = is_seen && !isfinite(value) ? acc + value : acc;
      keep_order();
    });
  __syncthreads();
#pragma unroll 1
  for (int at = thread; at < T::KEYS * PITCH; at += T::THREADS)
    if (not_finite(f16, shared.rows[at]))
      shared.rows[at] = 0;
}

template <class T, fm_dtype TYPE>
FM_DEVICE void multiply_pv(const typename T::shared_layout &shared, warp_state<T> &state,
                           const fm_mma_fragment (&probs)[T::KEY_TILES]) {
  constexpr int PITCH = T::values::PITCH;
#pragma unroll
  for (int tile = 0; tile < T::KEY_TILES; tile++)
#pragma unroll
    for (int i = 0; i < T::VALUE_TILES; i++)
      fm_mma<TYPE>(
          state.out[i], probs[tile],
          fm_tile_load_right_transposed(&shared.rows[(tile * PITCH + i) * FM_TILE], PITCH));
}

/* Merges the earlier epochs into a row's accumulators, and saves those for the next. */
template <class T>
FM_DEVICE void carry_row(const fm_dense_problem &p, const fm_dense_work &work, epoch now,
                         bool exists, int own, fm_dense_acc_scale &scale, warp_state<T> &state) {
  float *earlier = work.earlier_row(cta_row(own), T::value_dim(p));
  auto &earlier_scale = *(fm_dense_acc_scale *)&earlier[T::value_dim(p)];
  const float2 factors = exists && now.resumes ? scale.join(earlier_scale, FM_LOG2_E) : float2{};
  fm_warp_sync();
  if (!exists)
    return;
  for_values(state.out, [&](float &acc, int owner, int column) {
    if (owner == own && now.resumes && T::has_column(p, column))
      acc = fmaf(earlier[column], factors.y, acc * factors.x);
    if (owner == own && now.goes_on && T::has_column(p, column))
      earlier[column] = acc;
    keep_order();
  });
  if (now.goes_on && fm_tile_leads_rows())
    earlier_scale = scale;
}

template <class T>
FM_DEVICE void store_rows(const fm_dense_problem &p, const fm_dense_work &work,
                          const fm_dense_piece &piece, epoch now, warp_state<T> &state) {
#pragma unroll
  for (int own = 0; own < FM_TILE_OWN_ROWS; own++) {
    const row_state &row = state.rows[own];
    const bool exists = cta_row(own) < piece.rows.count;
    fm_dense_acc_scale scale = {row.softmax.row_max, row.softmax.reduce_sum(), row.unit};
    if (now.resumes || now.goes_on)
      carry_row(p, work, now, exists, own, scale, state);
    if (!exists || now.goes_on)
      continue;
    const fm_row_stats stats = {scale.shift, scale.shift, scale.row_sum};
    const auto for_outputs = [&](float factor, auto store) {
      for_values(state.out, [&](float &acc, int owner, int column) {
        if (owner == own && T::has_column(p, column))
          store(column, stats.row_sum == 0 ? 0 : fmaf(acc * factor, scale.unit, 0));
      });
    };
    if (piece.is_whole()) {
      const int query = work.query_of(piece.rows, cta_row(own));
      const int head = work.head_of(piece.rows, cta_row(own));
      const bool is_fixup = !T::DECODE && work.is_fixup;
      const bool keeps_lse = is_fixup && p.lse.data && !isnan(*(float *)fm_at(&p.lse, query, head));
      uint16_t *to = (uint16_t *)fm_at(&p.out, query, head);
      const float factor =
          fm_dense_finalize(p, query, head, stats, !keeps_lse && fm_tile_leads_rows());
      for_outputs(factor, [&](int column, float x) {
        if (!is_fixup || not_finite(p.out.dtype == FM_F16, to[column]))
          to[column] = (uint16_t)fm_narrow_pair(p.out.dtype, x, 0);
        keep_order();
      });
    } else {
      const int64_t at = work.partial_row(work.cta(), piece.units_before == 0, cta_row(own));
      float *to = work.partials + at * T::value_dim(p);
      for_outputs(1, [&](int column, float x) { to[column] = x; });
      if (fm_tile_leads_rows())
        work.stats[at] = stats;
    }
  }
}

template <class T>
FM_DEVICE void attend_piece(const fm_dense_problem &p, const fm_dense_work &work,
                            const fm_dense_piece &piece, const addressing &memory) {
  auto &shared = fm_shared<typename T::shared_layout>();
  const float q_scale = T::SCALED ? fm_warp_uniform(fm_float_or(&p.q_scale, 0, 0, 1)) : 1;
  key_finder<T> finder = {piece.sequence, work.kv_head(), {}, {}, {}};
  finder.sequence.keys = piece.keys.end;
  finder.ask_places(p, memory, piece.keys.begin, p.page_numbers.dtype);
  warp_state<T> state;
  begin_rows(p, work, piece, memory.q_aligned, shared, state);
  finder.share_rows(p, memory, shared.k_rows[0], shared.v_rows[0]);
  finder.ask(p, memory, piece.keys.begin + T::KEYS);
  __syncthreads();
  /* A decode tile often has few rows, and the softmax of the others is then left out. */
  constexpr int HALF = (FM_TILE_OWN_ROWS + 1) / 2;
  const bool is_half_empty = T::DECODE && T::SCALED && HALF < FM_TILE_OWN_ROWS &&
                             !fm_warp_any(cta_row(HALF) < piece.rows.count);
  typename T::keys keys;
  keys.fetch(shared.k_rows[0], memory.caches_aligned, T::dim(p));

#pragma unroll 1
  for (int key = piece.keys.begin, now = 0; key < piece.keys.end; key += T::KEYS, now ^= 1) {
    finder.share_factors(p, q_scale, shared.factors);
    finder.share_rows(p, memory, shared.k_rows[now ^ 1], shared.v_rows[now ^ 1]);
    __syncthreads();
    keys.deposit(shared.rows, shared.k_rows[now], memory.caches_aligned, T::dim(p), p.k.dtype);
    typename T::values values;
    values.fetch(shared.v_rows[now], memory.caches_aligned, T::value_dim(p));
    finder.ask(p, memory, key + 2 * T::KEYS);
    __syncthreads();

    fm_mma_accumulator tiles[T::KEY_TILES] = {};
    if (T::multiplies_f16(p))
      multiply_qk<T, FM_F16>(shared, tiles);
    else
      multiply_qk<T, FM_BF16>(shared, tiles);
    if (is_half_empty) {
      find_logits<T, HALF>(p, shared, state, key, tiles);
      softmax_step<T, HALF>(shared, state, tiles);
    } else {
      find_logits<T, FM_TILE_OWN_ROWS>(p, shared, state, key, tiles);
      softmax_step<T, FM_TILE_OWN_ROWS>(shared, state, tiles);
    }
    fm_mma_fragment probs[T::KEY_TILES];
    if (T::multiplies_f16(p))
      round_probs<T, FM_F16>(tiles, probs);
    else
      round_probs<T, FM_BF16>(tiles, probs);
    const fm_key_range seen_by_all = fm_warp_uniform(shared.seen_by_all);
    __syncthreads();

    values.deposit(shared.rows, shared.v_rows[now], memory.caches_aligned, T::value_dim(p),
                   p.k.dtype);
    if (key < seen_by_all.begin || key + T::KEYS > seen_by_all.end)
      set_values_aside(p, shared, state, key); /* while the next keys take no registers */
    keys.fetch(shared.k_rows[now ^ 1], memory.caches_aligned, T::dim(p));
    __syncthreads();
    if (T::multiplies_f16(p))
      multiply_pv<T, FM_F16>(shared, state, probs);
    else
      multiply_pv<T, FM_BF16>(shared, state, probs);
  }
  const bookmark mark = fm_warp_uniform(shared.mark);
  store_rows(p, work, mark.piece, mark.now, state);
}

template <class T>
FM_DEVICE bool needs_fixup(const fm_dense_problem &p, const fm_dense_work &work,
                           fm_dense_rows rows) {
  uint32_t found = 0;
#pragma unroll 1
  for (int at = (int)threadIdx.x; at < rows.count * T::value_dim(p); at += T::THREADS) {
    const int row = at / T::value_dim(p);
    const void *out = fm_at(&p.out, work.query_of(rows, row), work.head_of(rows, row));
    found |= not_finite(p.out.dtype == FM_F16, ((const uint16_t *)out)[at % T::value_dim(p)]);
  }
  return __syncthreads_or((int)found);
}

template <class T>
__global__ __launch_bounds__(T::THREADS, T::CTAS_PER_SM) void attend(const fm_dense_problem p,
                                                                     const fm_dense_work work,
                                                                     const addressing memory) {
  const bool is_fixup = !T::DECODE && work.is_fixup;
  if (is_fixup && work.counter_is_final && !*(volatile unsigned long long *)work.counter) {
    if (blockIdx.x == 0 && blockIdx.y == 0)
      fm_grid_dependency_sync(); /* the next kernel waits for this one alone */
    return;
  }
  fm_grid_dependency_sync();
  if (is_fixup && !*work.counter)
    return;
  bookmark &mark = fm_shared<typename T::shared_layout>().mark;
  const auto records = [&] { return work.splits && work.kv_head() == 0 && threadIdx.x == 0; };
  if (records())
    work.spans[work.cta()] = {};
  int resumed = 0; /* the key at which the piece's next epoch starts, once it is past its first */
  for (int64_t unit = work.cta() * *work.units_per_cta;;) {
    const int64_t units_per_cta = *work.units_per_cta;
    const int64_t end =
        fm_min((work.cta() + 1) * units_per_cta, work.starts[fm_dense_sequence_count(&p)]);
    if (unit >= end)
      return;
    fm_dense_piece piece(p, work, unit, end);
    if (records() && piece.units_after > 0)
      work.spans[work.cta()] = {piece.rows,
                                {(int32_t)fm_quotient(unit - piece.units_before, units_per_cta),
                                 (int32_t)fm_quotient(end + piece.units_after - 1, units_per_cta)}};
    const bool skips = is_fixup && !resumed && !needs_fixup<T>(p, work, piece.rows);
    const int begin = max(piece.keys.begin, resumed);
    /* Without split-KV, epochs end at fixed keys, so that a row's bits are its own. */
    const int epoch_end = (work.splits ? begin : begin & -FM_DENSE_EPOCH) + FM_DENSE_EPOCH;
    const epoch now = {resumed > 0, !skips && epoch_end < piece.keys.end};
    piece.keys = {begin, min(piece.keys.end, epoch_end)};
    unit += now.goes_on ? 0 : piece.units;
    if (skips)
      continue;
    __syncthreads();
    if (threadIdx.x == 0)
      mark = {piece, now, unit};
    attend_piece<T>(p, work, fm_warp_uniform(piece), memory);
    unit = fm_warp_uniform(mark.next_unit);
    resumed = fm_warp_uniform(mark.now.goes_on ? mark.piece.keys.end : 0);
  }
}

struct variant {
  void (*kernel)(fm_dense_problem, fm_dense_work, addressing);
  int threads, rows, keys, value_dim, resident;
  size_t shared_bytes;

  fm_dense_work plan(const fm_dense_problem &p, const fm_exec *exec, bool is_fixup,
                     fm_arena *arena) const {
    return fm_plan_dense_work(p, rows, keys, resident * exec->num_sms, is_fixup, arena);
  }
};

template <class T> variant variant_of() {
  return {attend<T>,
          T::THREADS,
          T::ROWS,
          T::KEYS,
          T::VALUE_DIM,
          T::CTAS_PER_SM,
          sizeof(typename T::shared_layout)};
}

template <cache_type CACHE, bool DECODE> variant choose_by_size(const fm_dense_problem &p) {
  const int dim = p.dim;
  if (!fm_dense_has_usual_sizes(&p))
    return dim <= 128 ? variant_of<tiling<CACHE, 128, DECODE, true>>()
                      : variant_of<tiling<CACHE, WIDEST, false, true>>();
  return dim == 64    ? variant_of<tiling<CACHE, 64, DECODE>>()
         : dim == 128 ? variant_of<tiling<CACHE, 128, DECODE>>()
         : dim == 192 ? variant_of<tiling<CACHE, 192, DECODE>>()
                      : variant_of<tiling<CACHE, 256, DECODE>>();
}

template <bool DECODE> variant choose_by_type(const fm_dense_problem &p) {
  if (fm_is_fp8(p.k.dtype))
    return choose_by_size<FP8, DECODE>(p);
  if constexpr (FM_SHORT_OF_REGISTERS)
    return p.k.dtype == FM_F16 ? choose_by_size<ONLY_F16, DECODE>(p)
                               : choose_by_size<ONLY_BF16, DECODE>(p);
  else
    return choose_by_size<EITHER_WIDE, DECODE>(p);
}

variant choose(const fm_dense_problem &p) {
  return fm_dense_is_decode(&p) ? choose_by_type<true>(p) : choose_by_type<false>(p);
}

/* The problem for the slice of the values that a launch takes from column `first` on. */
fm_dense_problem values_from(fm_dense_problem p, int first, const variant &chosen) {
  for (fm_view *view : {&p.v, &p.out})
    view->data = view->data ? (char *)view->data + first * view->element_size : nullptr;
  p.value_dim = (int32_t)fm_min(p.value_dim - first, chosen.value_dim);
  return p;
}

bool has_whole_packets(const fm_view &view, int outer_dims, int width) {
  return fm_rows_aligned(&view, outer_dims, 16) && width * view.element_size % 16 == 0;
}

size_t workspace(const void *problem, const fm_exec *exec) {
  const fm_dense_problem &p = *(const fm_dense_problem *)problem;
  fm_arena arena = {};
  const variant chosen = choose(p);
  chosen.plan(values_from(p, 0, chosen), exec, false, &arena);
  return fm_arena_bytes(&arena);
}

addressing addressing_of(const fm_dense_problem &p) {
  const auto cache = [](const fm_view &view) {
    const int64_t size = view.element_size;
    return paged_bytes{(const char *)view.data, view.stride[0] * size, view.stride[1] * size,
                       view.stride[2] * size};
  };
  const fm_view &scales = p.kv_scales;
  const int64_t size = scales.element_size;
  return {cache(p.k),
          cache(p.v),
          {(const char *)scales.data, scales.stride[0] * size, 0, scales.stride[1] * size},
          scales.stride[2] * size,
          fm_divisor::of(fm_max(p.page_size, 1)),
          has_whole_packets(p.q, 2, p.dim),
          has_whole_packets(p.k, 3, p.dim) && has_whole_packets(p.v, 3, p.value_dim),
          p.page_numbers.dtype != FM_I64 && p.kv_scales.element_size != 2};
}

fm_status launch(const variant &chosen, const fm_dense_problem &p, const fm_dense_work &work,
                 const fm_exec *exec) {
  return fm_launch(chosen.kernel, {work.grid(p), chosen.threads, chosen.shared_bytes, true}, exec,
                   work.ordered(p), work, addressing_of(p));
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_dense_problem &whole = *(const fm_dense_problem *)problem;
  const variant chosen = choose(whole);
  for (int first = 0; first < whole.value_dim; first += chosen.value_dim) {
    const fm_dense_problem p = values_from(whole, first, chosen);
    fm_arena arena = fm_arena_of(exec);
    const fm_dense_work work = chosen.plan(p, exec, false, &arena);
    FM_TRY(fm_count_dense_work(p, work, exec));
    FM_TRY(launch(chosen, p, work, exec));
    FM_TRY(fm_combine_dense_splits(p, work, exec));
  }
  return FM_OK;
}

} // namespace

fm_dense_work fm_plan_dense_fixup(const fm_dense_problem &p, const fm_exec *exec, fm_arena *arena) {
  return choose_by_type<false>(p).plan(p, exec, true, arena);
}

fm_status fm_fix_up_dense(const fm_dense_problem &p, const fm_dense_work &work,
                          const fm_exec *exec) {
  return launch(choose_by_type<false>(p), p, work, exec);
}

FM_HOST_DATA const fm_kernel fm_paged_attention_gpu = {"paged_attention.gpu", FM_BACKEND_GPU,
                                                       nullptr, workspace, run};
