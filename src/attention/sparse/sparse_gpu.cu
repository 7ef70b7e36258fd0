/* Sparse attention on any GPU, for every shape. A CTA has a tile of up to 64 heads, and takes each
 * query's rows 16 at a time. For Q K^T, warps divide the heads and the dimensions, with Q in
 * registers; for P V, they divide V's columns. Meanwhile the next rows are in flight, and the next
 * step's are looked up. Bound by operand reads from shared memory, and by the softmax between the
 * two products. */
#include "attention/sparse/epilogue.cuh"
#include "gpu/launch.cuh"
#include "gpu/tile.cuh"
#include "kv_cache/cache.cuh"

namespace {

constexpr int KEYS = FM_TILE, PER_STEP = FM_STEP / KEYS;
constexpr int MANY_WARPS = FM_SHORT_OF_REGISTERS ? 16 : 8;

template <bool E4M3_, int HEADS_, int DIMS, int VALUE_DIMS, int STAGES_, int WARPS> struct tiling {
  static constexpr bool E4M3 =
      E4M3_; /* the caches; as a branch it would cost the others up to 10% */
  static constexpr int HEADS = HEADS_, STAGES = STAGES_;
  static constexpr int THREADS = WARPS * FM_WARP_SIZE, ROW_THREADS = THREADS / KEYS;
  static constexpr int HEAD_TILES = HEADS / FM_TILE;
  static constexpr int DIM_PARTS = HEAD_TILES > 1 ? 4 : WARPS, HEAD_PARTS = WARPS / DIM_PARTS;
  /* A warp's. */
  static constexpr int Q_TILES = HEAD_TILES / HEAD_PARTS, DIM_TILES = DIMS / DIM_PARTS / FM_TILE;
  static constexpr int VALUE_TILES = VALUE_DIMS / WARPS / FM_TILE;
  static constexpr int PITCH = DIMS + FM_TILE_PADDING;
  static constexpr int PROB_PITCH = KEYS + FM_TILE_PADDING;
  using fetched_row = fm_fetched_kv_row<DIMS, ROW_THREADS>;

  struct alignas(16) shared_layout {
    uint16_t rows[STAGES][KEYS * PITCH];
    uint16_t probs[HEADS * PROB_PITCH];
    float scores[DIM_PARTS][HEADS][KEYS]; /* by score_column */
    float factors[HEADS];
    int present[2][FM_STEP]; /* these two are of a step and the next */
    fm_kv_row located[2][FM_STEP];
    fm_cta_range range;
    float logit_scale; /* in base 2, if E4M3 */
    int warp_steps[WARPS];
  };
  static_assert(sizeof(shared_layout) <= FM_PORTABLE_SHARED_BYTES);
};

template <bool E4M3> using model_tiling = tiling<E4M3, 64, 576, 512, 2, MANY_WARPS>;
template <bool E4M3> using few_heads_tiling = tiling<E4M3, 16, 640, 512, 2, 8>;
template <bool E4M3>
using wide_tiling = tiling<E4M3, 16, FM_KV_MAX_DIM, FM_KV_MAX_DIM, 1, MANY_WARPS>;

template <class T> struct cta_state {
  fm_mma_fragment q[T::Q_TILES][T::DIM_TILES];
  fm_mma_accumulator out[T::HEAD_TILES][T::VALUE_TILES];
  fm_online_softmax<> softmax;
};

template <class T> FM_DEVICE int own_head_tile(int i) {
  return fm_warp_index() % T::HEAD_PARTS * T::Q_TILES + i;
}
template <class T> FM_DEVICE int own_dim_part() { return fm_warp_index() / T::HEAD_PARTS; }
template <class T> FM_DEVICE int own_dim(int tile) {
  return (own_dim_part<T>() * T::DIM_TILES + tile) * FM_TILE;
}
template <class T> FM_DEVICE int own_column(int tile) {
  return (fm_warp_index() * T::VALUE_TILES + tile) * FM_TILE;
}

template <class T> FM_DEVICE int own_row() { return (int)(threadIdx.x / T::ROW_THREADS); }

template <class T>
FM_DEVICE void load_q(const fm_sparse_problem &p, typename T::shared_layout &shared, int query,
                      cta_state<T> &state) {
#pragma unroll 1
  for (int tile = 0; tile < T::HEAD_TILES; tile++) {
    const int head = (int)blockIdx.y * T::HEADS + tile * FM_TILE + own_row<T>();
    typename T::fetched_row row;
    const void *from = head < p.heads ? fm_at(&p.q, query, head) : nullptr;
    if (T::E4M3 && p.q.dtype == FM_E4M3) {
      row.fetch_e4m3(from, p.dim);
      row.widen_e4m3();
    } else {
      row.template fetch<false>(from, p.dim);
    }
    row.deposit(&shared.rows[0][own_row<T>() * T::PITCH]);
    __syncthreads();
#pragma unroll
    for (int h = 0; h < T::Q_TILES; h++)
      if (tile == own_head_tile<T>(h))
#pragma unroll
        for (int i = 0; i < T::DIM_TILES; i++)
          state.q[h][i] = fm_tile_load_left(&shared.rows[0][own_dim<T>(i)], T::PITCH);
    __syncthreads();
  }
}

/* Brings this thread's row of one tile of keys after another. `plain` says that all rows are bf16
 * in aligned packets. */
template <class T> struct gatherer {
  const fm_sparse_problem &p;
  const fm_piece &piece;
  const bool plain;
  typename T::shared_layout &shared;
  fm_pending_index next_slot = slot_in(piece.step);
  typename T::fetched_row row = {};

  __device__ __forceinline__ const fm_kv_cache &cache_in(int step) const {
    return p.lists[fm_step_start(piece.lengths, step).list].cache;
  }

  __device__ __forceinline__ fm_pending_index slot_in(int step) const {
    const fm_step_start start(piece.lengths, step);
    return fm_sparse_entry(&p.lists[start.list], piece.query, start.entry + (int)threadIdx.x,
                           step < piece.end_step && threadIdx.x < FM_STEP ? start.length : 0);
  }

  /* For each step in turn, a barrier ahead of its first fetch. */
  __device__ __forceinline__ void locate(int step) {
    if (threadIdx.x >= FM_STEP)
      return;
    const int32_t slot = fm_settle_index(next_slot);
    const bool present = fm_kv_has_slot(&cache_in(step), slot);
    shared.present[step % 2][threadIdx.x] = present;
    shared.located[step % 2][threadIdx.x] =
        present ? fm_kv_locate(&cache_in(step), slot) : fm_kv_row{};
    next_slot = slot_in(step + 1);
  }

  __device__ __forceinline__ fm_kv_row row_in(unsigned tile) const {
    return shared.located[tile / PER_STEP % 2][tile % PER_STEP * KEYS + own_row<T>()];
  }

  __device__ __forceinline__ void fetch(int step, fm_kv_row from) {
    if constexpr (T::E4M3)
      row.fetch_e4m3(from.data, p.dim);
    else
      row.fetch(cache_in(step), from);
  }

  /* Puts the tile, which has been fetched, in its stage, and fetches the next. */
  __device__ __forceinline__ void deliver(unsigned tile) {
    const fm_kv_row next = row_in(tile + 1);
    uint16_t *to = &shared.rows[tile % T::STAGES][own_row<T>() * T::PITCH];
    if (!T::E4M3 && plain) {
      row.deposit(to);
      row.template fetch<true>(next.data, p.dim);
      return;
    }
    if constexpr (T::E4M3)
      row.widen_e4m3();
    else
      row.widen(cache_in(tile / PER_STEP));
    row.deposit(to);
    fetch((tile + 1) / PER_STEP, next);
  }
};

/* Swapping the halves of every other two heads spreads a tile's stores over the banks. */
FM_DEVICE int score_column(int head, int key) { return key ^ (head & 2) * 4; }

template <class T>
FM_DEVICE void multiply_qk(typename T::shared_layout &shared, int stage,
                           const cta_state<T> &state) {
  fm_mma_accumulator scores[T::Q_TILES] = {};
#pragma unroll
  for (int i = 0; i < T::DIM_TILES; i++) {
    const fm_mma_fragment keys = fm_tile_load_right(&shared.rows[stage][own_dim<T>(i)], T::PITCH);
#pragma unroll
    for (int h = 0; h < T::Q_TILES; h++)
      fm_mma<FM_BF16>(scores[h], state.q[h][i], keys);
  }
#pragma unroll
  for (int h = 0; h < T::Q_TILES; h++)
#pragma unroll
    for (int v = 0; v < FM_TILE_VALUES; v += 2)
      *(float2 *)&shared.scores[own_dim_part<T>()][own_head_tile<T>(h) * FM_TILE + fm_tile_row(v)]
                               [score_column(fm_tile_row(v), fm_tile_column(v))] = {
          scores[h].value[v], scores[h].value[v + 1]};
}

/* Four keys' logits for one head. */
template <class T> struct own_logits {
  static_assert(KEYS == 4 * fm_quad_row::LANES);
  float values[4];

  FM_DEVICE int head() { return (int)(threadIdx.x / fm_quad_row::LANES); }
  FM_DEVICE int first() { return (int)(threadIdx.x % fm_quad_row::LANES) * 4; }

  FM_DEVICE own_logits read(const fm_sparse_problem &p, const typename T::shared_layout &shared,
                            unsigned tile) {
    float4 scores = *(const float4 *)&shared.scores[0][head()][score_column(head(), first())];
#pragma unroll
    for (int dim_part = 1; dim_part < T::DIM_PARTS; dim_part++) {
      const float4 more =
          *(const float4 *)&shared.scores[dim_part][head()][score_column(head(), first())];
      scores = {scores.x + more.x, scores.y + more.y, scores.z + more.z, scores.w + more.w};
    }
    const int4 present =
        *(const int4 *)&shared.present[tile / PER_STEP % 2][tile % PER_STEP * KEYS + first()];
    const float scale = T::E4M3 ? shared.logit_scale : p.scale * FM_LOG2_E;
    const auto logit = [&](int exists, float score) {
      return exists ? fm_rounded_product(score, scale) : -INFINITY;
    };
    return {{logit(present.x, scores.x), logit(present.y, scores.y), logit(present.z, scores.z),
             logit(present.w, scores.w)}};
  }

  /* Returns whether the head's accumulators have to be rescaled. */
  __device__ __forceinline__ bool softmax_step(typename T::shared_layout &shared,
                                               fm_online_softmax<> &softmax) {
    const float lane_max = fmaxf(fmaxf(values[0], values[1]), fmaxf(values[2], values[3]));
    const float correction = softmax.advance(fm_row_max(softmax.hide_if_minor(lane_max)));
    if (first() == 0)
      shared.factors[head()] = correction;
#pragma unroll
    for (float &value : values)
      value = softmax.probability(value);
    *(uint2 *)&shared.probs[head() * T::PROB_PITCH + first()] =
        make_uint2(fm_pack_bf16(values[0], values[1]), fm_pack_bf16(values[2], values[3]));
    return correction != 1;
  }
};

template <class T>
FM_DEVICE void scale_output(const typename T::shared_layout &shared, cta_state<T> &state) {
#pragma unroll
  for (int h = 0; h < T::HEAD_TILES; h++)
#pragma unroll
    for (int v = 0; v < FM_TILE_VALUES; v++) {
      const float factor = shared.factors[h * FM_TILE + fm_tile_row(v)];
#pragma unroll
      for (int i = 0; i < T::VALUE_TILES; i++)
        state.out[h][i].value[v] *= factor;
    }
}

template <class T>
FM_DEVICE void multiply_pv(const typename T::shared_layout &shared, int stage,
                           cta_state<T> &state) {
  fm_mma_fragment probs[T::HEAD_TILES];
#pragma unroll
  for (int h = 0; h < T::HEAD_TILES; h++)
    probs[h] = fm_tile_load_left(&shared.probs[h * FM_TILE * T::PROB_PITCH], T::PROB_PITCH);
#pragma unroll
  for (int i = 0; i < T::VALUE_TILES; i++) {
    const fm_mma_fragment values =
        fm_tile_load_right_transposed(&shared.rows[stage][own_column<T>(i)], T::PITCH);
#pragma unroll
    for (int h = 0; h < T::HEAD_TILES; h++)
      fm_mma<FM_BF16>(state.out[h][i], probs[h], values);
  }
}

template <class T>
FM_DEVICE void store_output(const fm_sparse_problem &p, const fm_split_kv &split,
                            const fm_piece &piece, const cta_state<T> &state) {
  const fm_destination to(p, split, piece.query, piece.partial);
#pragma unroll
  for (int h = 0; h < T::HEAD_TILES; h++)
#pragma unroll
    for (int v = 0; v < FM_TILE_VALUES; v += 2) {
      const int head = h * FM_TILE + fm_tile_row(v);
      char *row = to.first + head * to.pitch;
#pragma unroll
      for (int i = 0; i < T::VALUE_TILES; i++) {
        const int column = own_column<T>(i) + fm_tile_column(v);
        const int count = head < to.heads ? p.value_dim - column : 0;
        const float *pair = &state.out[h][i].value[v];
        if (piece.partial < 0)
          fm_packet<1, uint16_t>{{fm_pack_bf16(pair[0], pair[1])}}.store((uint16_t *)row + column,
                                                                         count);
        else if (count > 0) /* a partial's rows are whole lines */
          *(float2 *)((float *)row + column) = {pair[0], pair[1]};
      }
    }
}

template <class T>
FM_DEVICE void attend_piece(const fm_sparse_problem &p, const fm_split_kv &split,
                            const fm_piece &piece, bool plain, typename T::shared_layout &shared) {
  const int thread = (int)threadIdx.x;
  constexpr int SOFTMAX_THREADS = T::HEADS * fm_quad_row::LANES;
  const bool runs_softmax = SOFTMAX_THREADS == T::THREADS || thread < SOFTMAX_THREADS;
  cta_state<T> state = {};
  gatherer<T> rows = {p, piece, plain, shared};
  rows.locate(piece.step);
  load_q(p, shared, piece.query, state);
  const unsigned first_tile = piece.step * PER_STEP, end_tile = piece.end_step * PER_STEP;
  rows.fetch(piece.step, rows.row_in(first_tile));
  rows.deliver(first_tile);
  __syncthreads();

#pragma unroll 1
  for (unsigned tile = first_tile; tile < end_tile; tile++) {
    const int stage = (int)(tile % T::STAGES);
    multiply_qk(shared, stage, state);
    __syncthreads();
    own_logits<T> logits = runs_softmax ? own_logits<T>::read(p, shared, tile) : own_logits<T>{};
    if constexpr (T::STAGES == 2)
      rows.deliver(tile + 1);
    const bool rescales = runs_softmax && logits.softmax_step(shared, state.softmax);
    if (tile % PER_STEP == 0)
      rows.locate((int)(tile / PER_STEP) + 1);
    if (__syncthreads_or(rescales))
      scale_output(shared, state);
    multiply_pv(shared, stage, state);
    if constexpr (T::STAGES == 1) {
      __syncthreads();
      rows.deliver(tile + 1);
      __syncthreads();
    }
  }

  __syncthreads();
  if (runs_softmax) {
    const int head = thread / fm_quad_row::LANES;
    const float factor = fm_finish_piece(p, split, piece.query, piece.partial, head, state.softmax,
                                         state.softmax.reduce_sum());
    if (thread % fm_quad_row::LANES == 0)
      shared.factors[head] = T::E4M3 ? factor * fm_sparse_value_scale(&p) : factor;
  }
  __syncthreads();
  scale_output(shared, state);
  store_output(p, split, piece, state);
}

template <class T>
__global__ __launch_bounds__(T::THREADS) void attend(const __grid_constant__ fm_sparse_problem p,
                                                     const __grid_constant__ fm_split_kv split,
                                                     const bool plain) {
  auto &shared = fm_shared<typename T::shared_layout>();
  if (T::E4M3 && threadIdx.x == 0)
    shared.logit_scale = fm_sparse_logit_scale(&p) * FM_LOG2_E;
  fm_find_cta_range<T::THREADS>(p, split, shared.range, shared.warp_steps);
  for (int query = shared.range.first_query; query <= shared.range.last_query;
       query = fm_next_query(split, query))
    attend_piece<T>(p, split, fm_piece(p, split, shared.range, query), plain, shared);
}

struct variant {
  void (*kernel)(fm_sparse_problem, fm_split_kv, bool);
  int threads, heads;
  size_t shared_bytes;
};

template <class T> variant variant_of() {
  return {attend<T>, T::THREADS, T::HEADS, sizeof(typename T::shared_layout)};
}

template <bool E4M3> variant choose_tiling(const fm_sparse_problem &p) {
  if (p.dim > 576 || p.value_dim > 512)
    return variant_of<wide_tiling<E4M3>>();
  return p.heads <= 32 ? variant_of<few_heads_tiling<E4M3>>() : variant_of<model_tiling<E4M3>>();
}

variant choose(const fm_sparse_problem &p) {
  return fm_kv_is_e4m3(&p.lists[0].cache) ? choose_tiling<true>(p) : choose_tiling<false>(p);
}

bool is_plain(const fm_sparse_list &list) {
  const fm_kv_cache &cache = list.cache;
  return !cache.codes && cache.dim % FM_KV_PACKET == 0 && fm_kv_rows_aligned(&cache, 16);
}

size_t workspace(const void *problem, const fm_exec *exec) {
  const fm_sparse_problem &p = *(const fm_sparse_problem *)problem;
  return fm_split_kv_workspace(p, choose(p).heads, exec->num_sms, FM_F32);
}

fm_status launch(const fm_sparse_problem &p, const fm_exec *exec) {
  const variant chosen = choose(p);
  fm_arena arena = fm_arena_of(exec);
  fm_split_kv split = fm_plan_split_kv(p, chosen.heads, exec->num_sms, FM_F32, &arena);
  if (!split.splits_kv)
    split.ctas = p.queries; /* the GPU then balances uneven lists itself */
  FM_TRY(fm_launch(chosen.kernel, {split.grid(p), chosen.threads, chosen.shared_bytes}, exec, p,
                   split, is_plain(p.lists[0]) && is_plain(p.lists[1])));
  return fm_combine_splits(p, split, exec);
}

fm_status run(const void *problem, const fm_exec *exec) {
  return fm_for_each_launch(*(const fm_sparse_problem *)problem,
                            [&](const fm_sparse_problem &p) { return launch(p, exec); });
}

} // namespace

FM_HOST_DATA const fm_kernel fm_sparse_attention_gpu = {"sparse_attention.gpu", FM_BACKEND_GPU,
                                                        nullptr, workspace, run};
