/* Dense attention on any GPU. A wave owns 16 rows, whose logits and sums stay in its registers, and
 * the block passes a step's keys and then its values through one buffer of shared memory. While the
 * one is multiplied the other is in flight, and pages are looked up two steps ahead.
 *
 * For prefill a block is four waves, bound by reading operands from shared memory. For decode it is
 * one wave, so that a processor's many blocks wait independently, bound by memory bandwidth,
 * and with e4m3 nearly by the instructions of a step.
 *
 * Steps start at multiples of their size, and one that a row does not see leaves it as it was. So
 * unless keys are split, a row's bits do not depend on its tile. */
#include "dense/decode.h"
#include "dense/fetch.cuh"
#include "dense/work.cuh"
#include "gpu/launch.cuh"
#include "gpu/tile.cuh"

#include <float.h>

namespace {

/* What goes into f16 is scaled to reach 2^14, which leaves the most room beneath. */
constexpr int F16_TOP = 14;
constexpr float F16_UNIT = 1.0f / (1 << F16_TOP);
constexpr float MASKED = -INFINITY;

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
  paged_bytes k, v, k_scales, v_scales;
  bool q_aligned, caches_aligned; /* whether all rows can be read 16 bytes at a time */
};

/* bf16 and f16 share a kernel, unless the branch between them would cost registers. */
enum cache_type { EITHER_WIDE, ONLY_BF16, ONLY_F16, E4M3 };

/* SCALED is for e4m3 caches, which are multiplied as f16. */
template <cache_type CACHE, int DIM_, bool DECODE> struct tiling {
  static constexpr bool SCALED = CACHE == E4M3;
  static constexpr int DIM = DIM_, VALUE_DIM = DIM == 192 ? 128 : DIM;
  static constexpr int ROWS = DECODE ? FM_DECODE_ROWS : 64;
  static constexpr int THREADS = ROWS / FM_TILE * FM_WAVE;
  static constexpr bool SHORT_STEPS = DECODE || (FM_SHORT_OF_REGISTERS && DIM == 256);
  static constexpr int KEYS = DIM == 64 ? 64 : (DIM == 256 ? 16 : 32) * (SHORT_STEPS ? 1 : 2);
  /* Blocks on a processor. e4m3 rows are shorter, so more of them have to be in flight. */
  static constexpr int RESIDENT = !DECODE ? 2 : SCALED && DIM <= 128 ? 12 : 8;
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
  };
  static_assert(sizeof(shared_layout) <= FM_PORTABLE_SHARED_BYTES);

  FM_DEVICE bool multiplies_f16(const fm_dense_problem &p) {
    return CACHE == EITHER_WIDE ? p.k.dtype == FM_F16 : CACHE != ONLY_BF16;
  }
};

/* Of one of a lane's rows. */
struct row_state {
  int first_key;
  uint32_t keys;    /* that it sees */
  float q_unit = 1; /* what 1 stands for in its q */
  float unit;       /* the same in its weights, and so in its sums */
  float largest = -INFINITY;
  float lane_total = 0;
};

template <class T> struct wave_state {
  row_state rows[FM_TILE_OWN_ROWS];
  fm_tile_sum out[T::VALUE_TILES] = {};
};

FM_DEVICE int block_row(int own) { return fm_wave_index() * FM_TILE + fm_tile_own_row(own); }

/* A thread's share of finding keys. What it asks for in one step it first uses in the next. */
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

  __device__ __forceinline__ void ask_places(const fm_dense_problem &p, int first_key) {
    for_own_keys(
        [&](int i, int key) { places[i] = fm_dense_place(&p, &sequence, first_key + key); });
  }

  __device__ __forceinline__ void ask_scales(const fm_dense_problem &p, const addressing &memory) {
    for_own_keys([&](int i, int) {
      const bool present = fm_dense_is_present(&p, places[i]);
      k_scales[i] = present ? 1 : MASKED;
      v_scales[i] = present ? 1 : 0;
      if (T::SCALED && present && memory.k_scales.data) {
        k_scales[i] = *(const float *)memory.k_scales.at({places[i].page, 0}, kv_head);
        v_scales[i] = *(const float *)memory.v_scales.at({places[i].page, 0}, kv_head);
      }
    });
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
      factors[key] = {k_scales[i] == MASKED ? MASKED : k_scales[i] * q_scale * p.scale,
                      v_scales[i]};
    });
  }
};

/* Turns rows of bf16 into f16, each in a unit of its own. That is exact for every element within
 * 2^31 of its row's largest, and far cheaper than widening each key to bf16. */
template <class T> FM_DEVICE void convert_q(typename T::shared_layout &shared) {
  constexpr int LANES = T::THREADS / T::ROWS;
  constexpr int PAIRS = T::DIM / 2 / LANES;
  const int row = (int)threadIdx.x / LANES;
  uint32_t *pairs = (uint32_t *)&shared.q[row * T::keys::PITCH] + threadIdx.x % LANES;
  uint32_t exponent = F16_TOP + 1;
#pragma unroll 4
  for (int i = 0; i < PAIRS * LANES; i += LANES)
    exponent = max(exponent, max(pairs[i] >> 7 & 0xff, pairs[i] >> 23 & 0xff));
  exponent = fm_wave_reduce(exponent, fm_larger{}, LANES) - F16_TOP;
  const float factor = fm_float_of((254 - exponent) << 23);
#pragma unroll 4
  for (int i = 0; i < PAIRS * LANES; i += LANES)
    pairs[i] = fm_narrow_pair(FM_F16, fm_float_of(pairs[i] << 16) * factor,
                              fm_float_of(pairs[i] & 0xffff0000) * factor);
  if (threadIdx.x % LANES == 0)
    shared.q_units[row] = fm_float_of(exponent << 23);
}

template <class T, bool IS_E4M3>
FM_DEVICE void stage_q(typename T::shared_layout &shared, bool aligned) {
  fm_fetched_rows<IS_E4M3, T::THREADS, T::ROWS, T::DIM> q;
  q.fetch(shared.q_rows, aligned);
  q.deposit(shared.q, shared.q_rows, aligned);
}

template <class T>
FM_DEVICE void begin_rows(const fm_dense_problem &p, const fm_dense_work &work,
                          const fm_dense_piece &piece, bool aligned,
                          typename T::shared_layout &shared, wave_state<T> &state) {
  const int thread = (int)threadIdx.x;
  if (thread < T::ROWS)
    shared.q_rows[thread] = thread < piece.rows.count
                                ? (const char *)fm_at(&p.q, work.query_of(piece.rows, thread),
                                                      work.head_of(piece.rows, thread))
                                : fm_zero_row();
  __syncthreads();
  if (T::SCALED && p.q.dtype == FM_E4M3)
    stage_q<T, T::SCALED>(shared, aligned);
  else
    stage_q<T, false>(shared, aligned);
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
    const fm_key_range seen = block_row(own) < piece.rows.count
                                  ? piece.visible(p, work, block_row(own))
                                  : fm_key_range{0, INT32_MAX};
    row.first_key = seen.begin;
    row.keys = max(seen.end - seen.begin, 0);
    row.q_unit = converts ? shared.q_units[block_row(own)] : 1;
    row.unit = T::SCALED ? FLT_MIN : T::multiplies_f16(p) ? F16_UNIT : 1;
  }
}

/* Calls visit(value, own row, key of the step) for each of the lane's values. */
template <int TILES, class Visit>
FM_DEVICE void for_values(fm_tile_sum (&tiles)[TILES], Visit visit) {
#pragma unroll
  for (int tile = 0; tile < TILES; tile++)
#pragma unroll
    for (int i = 0; i < FM_TILE_VALUES; i++)
      visit(tiles[tile].value[i], fm_tile_owner(i), tile * FM_TILE + fm_tile_column(i));
}

template <class T, fm_dtype TYPE>
FM_DEVICE void multiply_keys(const typename T::shared_layout &shared,
                             fm_tile_sum (&logits)[T::KEY_TILES]) {
  constexpr int PITCH = T::keys::PITCH;
#pragma unroll
  for (int d = 0; d < T::DIM; d += FM_TILE) {
    const fm_tile_operand q =
        fm_tile_load_left(&shared.q[fm_wave_index() * FM_TILE * PITCH + d], PITCH);
#pragma unroll
    for (int tile = 0; tile < T::KEY_TILES; tile++)
      fm_tile_multiply<TYPE>(logits[tile], q,
                             fm_tile_load_right(&shared.rows[tile * FM_TILE * PITCH + d], PITCH));
  }
}

/* Whether a key of the step is absent, or hidden from a row of the wave. */
template <class T>
FM_DEVICE bool needs_mask(const typename T::shared_layout &shared, const wave_state<T> &state,
                          int first_key) {
  bool hides = false;
#pragma unroll
  for (const row_state &row : state.rows)
    hides |=
        first_key < row.first_key || (uint32_t)(first_key + T::KEYS - row.first_key) > row.keys;
#pragma unroll
  for (int key = 0; key < T::KEYS; key += FM_WAVE)
    hides |= shared.factors[(key + fm_lane()) % T::KEYS].logit == MASKED;
  return fm_wave_any(hides);
}

template <class T>
FM_DEVICE void find_logits(const fm_dense_problem &p, const typename T::shared_layout &shared,
                           const wave_state<T> &state, int first_key,
                           fm_tile_sum (&logits)[T::KEY_TILES]) {
  if (T::multiplies_f16(p))
    multiply_keys<T, FM_F16>(shared, logits);
  else
    multiply_keys<T, FM_BF16>(shared, logits);
  for_values(logits, [&](float &logit, int own, int key) {
    logit =
        T::SCALED ? logit * state.rows[own].q_unit * shared.factors[key].logit : logit * p.scale;
  });
  if (p.soft_cap > 0) {
    const float inverse = 1 / p.soft_cap;
    for_values(logits,
               [&](float &logit, int, int) { logit = p.soft_cap * tanhf(logit * inverse); });
  }
  if (needs_mask(shared, state, first_key))
    for_values(logits, [&](float &logit, int own, int key) {
      const row_state &row = state.rows[own];
      const bool present = shared.factors[key].logit != MASKED;
      const bool seen = (uint32_t)(first_key + key - row.first_key) < row.keys;
      logit = present && seen ? logit : -INFINITY;
    });
}

/* Gives each row the largest of its values and of what `peaks` held. */
template <int TILES>
FM_DEVICE void find_peaks(fm_tile_sum (&tiles)[TILES], float (&peaks)[FM_TILE_OWN_ROWS]) {
  for_values(tiles, [&](float &value, int own, int) { peaks[own] = fmaxf(peaks[own], value); });
#pragma unroll
  for (float &peak : peaks)
    peak = fm_tile_row_reduce(peak, fm_larger{});
}

/* Multiplies probabilities by their values' scales, which no fixed unit could then hold in f16. So
 * a row's unit follows its largest product so far, as the softmax follows its largest logit. */
template <class T>
FM_DEVICE void apply_value_scales(const typename T::shared_layout &shared, wave_state<T> &state,
                                  fm_tile_sum (&weights)[T::KEY_TILES],
                                  float (&kept)[FM_TILE_OWN_ROWS]) {
  for_values(weights, [&](float &weight, int, int key) { weight *= shared.factors[key].value; });
  float peaks[FM_TILE_OWN_ROWS] = {};
  find_peaks(weights, peaks);
  float inverses[FM_TILE_OWN_ROWS];
#pragma unroll
  for (int own = 0; own < FM_TILE_OWN_ROWS; own++) {
    float &unit = state.rows[own].unit;
    const float carried = unit * kept[own];
    unit = fmaxf(carried, fmaxf(peaks[own] * F16_UNIT, FLT_MIN));
    inverses[own] = 1 / unit;
    kept[own] = carried == unit ? 1 : carried * inverses[own];
  }
  for_values(weights, [&](float &weight, int own, int) { weight *= inverses[own]; });
}

/* One step of the online softmax: turns logits into weights, and corrects the earlier sums. */
template <class T>
FM_DEVICE void weigh(const typename T::shared_layout &shared, wave_state<T> &state,
                     fm_tile_sum (&tiles)[T::KEY_TILES]) {
  float shifts[FM_TILE_OWN_ROWS];
  float kept[FM_TILE_OWN_ROWS];
#pragma unroll
  for (int own = 0; own < FM_TILE_OWN_ROWS; own++)
    shifts[own] = state.rows[own].largest;
  find_peaks(tiles, shifts);
#pragma unroll
  for (int own = 0; own < FM_TILE_OWN_ROWS; own++) {
    row_state &row = state.rows[own];
    kept[own] = shifts[own] > row.largest ? fm_exp2((row.largest - shifts[own]) * FM_LOG2_E) : 1;
    row.lane_total = fm_rounded_product(row.lane_total, kept[own]);
    row.largest = shifts[own];
    shifts[own] = fmaxf(shifts[own], -FLT_MAX); /* so that a masked stretch gives 0 and not NaN */
  }
  for_values(tiles, [&](float &value, int own, int) {
    value = fm_exp2((value - shifts[own]) * FM_LOG2_E);
    state.rows[own].lane_total += value;
  });
  if constexpr (T::SCALED)
    apply_value_scales(shared, state, tiles, kept);
  bool changes = false;
#pragma unroll
  for (const float factor : kept)
    changes |= factor != 1;
  if (fm_wave_any(changes))
    for_values(state.out, [&](float &sum, int own, int) { sum *= kept[own]; });
}

template <class T, fm_dtype TYPE>
FM_DEVICE void round_weights(fm_tile_sum (&tiles)[T::KEY_TILES],
                             fm_tile_operand (&weights)[T::KEY_TILES]) {
  if constexpr (TYPE == FM_F16 && !T::SCALED)
    for_values(tiles, [](float &weight, int, int) { weight *= 1 / F16_UNIT; });
#pragma unroll
  for (int tile = 0; tile < T::KEY_TILES; tile++)
    weights[tile] = fm_tile_as_left<TYPE>(tiles[tile]);
}

template <class T, fm_dtype TYPE>
FM_DEVICE void add_values(const typename T::shared_layout &shared, wave_state<T> &state,
                          const fm_tile_operand (&weights)[T::KEY_TILES]) {
  constexpr int PITCH = T::values::PITCH;
#pragma unroll
  for (int tile = 0; tile < T::KEY_TILES; tile++)
#pragma unroll
    for (int i = 0; i < T::VALUE_TILES; i++)
      fm_tile_multiply<TYPE>(
          state.out[i], weights[tile],
          fm_tile_load_right_transposed(&shared.rows[(tile * PITCH + i) * FM_TILE], PITCH));
}

template <class T>
FM_DEVICE void store_rows(const fm_dense_problem &p, const fm_dense_work &work,
                          const fm_dense_piece &piece, wave_state<T> &state) {
#pragma unroll
  for (int own = 0; own < FM_TILE_OWN_ROWS; own++) {
    const row_state &row = state.rows[own];
    const fm_dense_stats stats = {row.largest, fm_tile_row_reduce(row.lane_total, fm_plus{})};
    if (block_row(own) >= piece.rows.count)
      continue;
    /* A row that saw nothing is zero even if another's values were not finite. */
    const auto for_outputs = [&](float factor, auto store) {
      for_values(state.out, [&](float &sum, int owner, int column) {
        if (owner == own)
          store(column, stats.total == 0 ? 0 : fmaf(sum * factor, row.unit, 0));
      });
    };
    if (piece.is_whole()) {
      const int query = work.query_of(piece.rows, block_row(own));
      const int head = work.head_of(piece.rows, block_row(own));
      uint16_t *to = (uint16_t *)fm_at(&p.out, query, head);
      for_outputs(
          fm_dense_conclude(p, query, head, stats, fm_tile_leads_rows()),
          [&](int column, float x) { to[column] = (uint16_t)fm_narrow_pair(p.out.dtype, x, 0); });
    } else {
      const int64_t at = work.part_row(work.worker(), piece.units_before == 0, block_row(own));
      float *to = work.parts + at * T::VALUE_DIM;
      for_outputs(1 / stats.total, [&](int column, float x) { to[column] = x; });
      if (fm_tile_leads_rows())
        work.stats[at] = stats;
    }
  }
}

template <class T>
FM_DEVICE void attend_piece(const fm_dense_problem &p, const fm_dense_work &work,
                            const fm_dense_piece &piece, const addressing &memory) {
  auto &shared = fm_shared<typename T::shared_layout>();
  const float q_scale = T::SCALED ? fm_f32_or(&p.q_scale, 0, 0, 1) : 1;
  key_finder<T> finder = {piece.sequence, work.kv_head(), {}, {}, {}};
  finder.sequence.keys = piece.keys.end;
  finder.ask_places(p, piece.keys.begin);
  wave_state<T> state;
  begin_rows(p, work, piece, memory.q_aligned, shared, state);
  finder.share_rows(p, memory, shared.k_rows[0], shared.v_rows[0]);
  finder.ask_scales(p, memory);
  finder.ask_places(p, piece.keys.begin + T::KEYS);
  __syncthreads();
  typename T::keys keys;
  keys.fetch(shared.k_rows[0], memory.caches_aligned);

#pragma unroll 1
  for (int key = piece.keys.begin, now = 0; key < piece.keys.end; key += T::KEYS, now ^= 1) {
    finder.share_factors(p, q_scale, shared.factors);
    finder.share_rows(p, memory, shared.k_rows[now ^ 1], shared.v_rows[now ^ 1]);
    __syncthreads();
    keys.deposit(shared.rows, shared.k_rows[now], memory.caches_aligned);
    typename T::values values;
    values.fetch(shared.v_rows[now], memory.caches_aligned);
    finder.ask_scales(p, memory);
    finder.ask_places(p, key + 2 * T::KEYS);
    __syncthreads();

    fm_tile_sum tiles[T::KEY_TILES] = {};
    find_logits(p, shared, state, key, tiles);
    weigh(shared, state, tiles);
    fm_tile_operand weights[T::KEY_TILES];
    if (T::multiplies_f16(p))
      round_weights<T, FM_F16>(tiles, weights);
    else
      round_weights<T, FM_BF16>(tiles, weights);
    __syncthreads();

    values.deposit(shared.rows, shared.v_rows[now], memory.caches_aligned);
    keys.fetch(shared.k_rows[now ^ 1], memory.caches_aligned);
    __syncthreads();
    if (T::multiplies_f16(p))
      add_values<T, FM_F16>(shared, state, weights);
    else
      add_values<T, FM_BF16>(shared, state, weights);
  }
  store_rows(p, work, piece, state);
}

template <class T>
__global__ __launch_bounds__(T::THREADS, T::RESIDENT) void attend(const fm_dense_problem p,
                                                                  const fm_dense_work work,
                                                                  const addressing memory) {
  fm_await_predecessor();
  const int64_t stretch = *work.stretch;
  const int64_t end =
      fm_min((work.worker() + 1) * stretch, work.starts[fm_dense_sequence_count(&p)]);
  const bool records = work.splits && work.kv_head() == 0 && threadIdx.x == 0;
  if (records)
    work.spans[work.worker()] = {};
  for (int64_t unit = work.worker() * stretch; unit < end;) {
    const fm_dense_piece piece(p, work, unit, end);
    if (records && piece.units_after > 0)
      work.spans[work.worker()] = {piece.rows,
                                   (int32_t)fm_quotient(unit - piece.units_before, stretch),
                                   (int32_t)fm_quotient(end + piece.units_after - 1, stretch)};
    unit += piece.units;
    attend_piece<T>(p, work, piece, memory);
  }
}

struct variant {
  void (*kernel)(fm_dense_problem, fm_dense_work, addressing);
  int threads, rows, keys, resident;
  size_t shared_bytes;

  fm_dense_work plan(const fm_dense_problem &p, const fm_exec *exec, fm_arena *arena) const {
    return fm_plan_dense_work(p, rows, keys, resident * exec->gpu_processors, arena);
  }
};

template <class T> variant variant_of() {
  return {attend<T>, T::THREADS, T::ROWS, T::KEYS, T::RESIDENT, sizeof(typename T::shared_layout)};
}

template <cache_type CACHE, bool DECODE> variant choose_by_size(int dim) {
  return dim == 64    ? variant_of<tiling<CACHE, 64, DECODE>>()
         : dim == 128 ? variant_of<tiling<CACHE, 128, DECODE>>()
         : dim == 192 ? variant_of<tiling<CACHE, 192, DECODE>>()
                      : variant_of<tiling<CACHE, 256, DECODE>>();
}

template <bool DECODE> variant choose_by_type(const fm_dense_problem &p) {
  if (p.k.dtype == FM_E4M3)
    return choose_by_size<E4M3, DECODE>(p.dim);
  if constexpr (FM_SHORT_OF_REGISTERS)
    return p.k.dtype == FM_F16 ? choose_by_size<ONLY_F16, DECODE>(p.dim)
                               : choose_by_size<ONLY_BF16, DECODE>(p.dim);
  else
    return choose_by_size<EITHER_WIDE, DECODE>(p.dim);
}

variant choose(const fm_dense_problem &p) {
  return fm_dense_is_decode(&p) ? choose_by_type<true>(p) : choose_by_type<false>(p);
}

size_t workspace(const void *problem, const fm_exec *exec) {
  const fm_dense_problem &p = *(const fm_dense_problem *)problem;
  fm_arena arena = {};
  choose(p).plan(p, exec, &arena);
  return fm_arena_bytes(&arena);
}

addressing addressing_of(const fm_dense_problem &p) {
  const auto cache = [](const fm_view &view) {
    const int64_t size = view.element_size;
    return paged_bytes{(const char *)view.data, view.stride[0] * size, view.stride[1] * size,
                       view.stride[2] * size};
  };
  const auto scales = [&view = p.kv_scales](int which) {
    const int64_t size = view.element_size;
    return paged_bytes{(const char *)view.data + which * view.stride[2] * size,
                       view.stride[0] * size, 0, view.stride[1] * size};
  };
  return {cache(p.k),
          cache(p.v),
          scales(0),
          scales(1),
          fm_rows_aligned(&p.q, 2, 16),
          fm_rows_aligned(&p.k, 3, 16) && fm_rows_aligned(&p.v, 3, 16)};
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_dense_problem &p = *(const fm_dense_problem *)problem;
  const variant chosen = choose(p);
  fm_arena arena = fm_arena_of(exec);
  const fm_dense_work work = chosen.plan(p, exec, &arena);
  FM_TRY(fm_count_dense_work(p, work, exec));
  FM_TRY(fm_launch(chosen.kernel, {work.grid(p), chosen.threads, chosen.shared_bytes, true}, exec,
                   p, work, addressing_of(p)));
  return fm_merge_dense_parts(p, work, exec);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_paged_attention_gpu = {"paged_attention.gpu", FM_BACKEND_GPU,
                                                       nullptr, workspace, run};
