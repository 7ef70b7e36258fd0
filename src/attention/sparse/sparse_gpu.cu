/* Sparse attention on any GPU, for every shape and format, tiled as in tiles.cuh. While a tile of
 * rows is multiplied the next is in flight, and the next step's are looked up. Bound by operand
 * reads from shared memory, and by the softmax between the two products. */
#include "attention/sparse/tiles.cuh"

namespace {

using namespace fm_sparse_tiles;

constexpr int MANY_WARPS = FM_SHORT_OF_REGISTERS ? 16 : 8;

template <bool E4M3_, int HEADS, int DIMS, int VALUE_DIMS, int STAGES_, int WARPS>
struct tiling : warp_tiling<HEADS, DIMS, VALUE_DIMS, WARPS> {
  /* The caches; as a branch it would cost the others up to 10%. */
  static constexpr bool E4M3 = E4M3_;
  static constexpr int STAGES = STAGES_;
  using fetched_row = fm_fetched_kv_row<DIMS, tiling::ROW_THREADS>;

  struct alignas(16) shared_layout {
    typename tiling::key_tile rows[STAGES];
    typename tiling::probabilities probs;
    typename tiling::score_parts scores;
    bool present[2][FM_STEP]; /* these two are of a step and the next */
    fm_kv_row located[2][FM_STEP];
    fm_cta_range range;
    float logit_scale; /* in base 2, if E4M3 */
    int warp_steps[WARPS];
  };
  static_assert(sizeof(shared_layout) <= FM_PORTABLE_SHARED_BYTES);
};

template <bool E4M3>
using model_tiling = tiling<E4M3, MODEL_HEADS, MODEL_DIMS, MODEL_VALUE_DIMS, 2, MANY_WARPS>;
template <bool E4M3> using few_heads_tiling = tiling<E4M3, 16, 640, MODEL_VALUE_DIMS, 2, 8>;
template <bool E4M3>
using wide_tiling = tiling<E4M3, 16, FM_KV_MAX_DIM, FM_KV_MAX_DIM, 1, MANY_WARPS>;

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
    take_q(shared.rows[0], tile, state);
    __syncthreads();
  }
}

/* Brings this thread's row of one tile of keys after another. `plain` says that all rows are bf16
 * in aligned packets. */
template <class T> struct gatherer : locator {
  const bool plain;
  typename T::shared_layout &shared;
  typename T::fetched_row row = {};

  /* For each step in turn, a barrier ahead of its first fetch. */
  __device__ __forceinline__ void look_up(int step) {
    if (threadIdx.x >= FM_STEP)
      return;
    const fm_kv_row found = locate(step);
    shared.present[step % 2][threadIdx.x] = found.data;
    shared.located[step % 2][threadIdx.x] = found;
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

template <class T>
FM_DEVICE void attend_piece(const fm_sparse_problem &p, const fm_split_kv &split,
                            const fm_piece &piece, bool plain, typename T::shared_layout &shared) {
  cta_state<T> state = {};
  gatherer<T> rows = {{p, piece}, plain, shared};
  rows.look_up(piece.step);
  load_q(p, shared, piece.query, state);
  const unsigned first_tile = piece.step * PER_STEP, end_tile = piece.end_step * PER_STEP;
  rows.fetch(piece.step, rows.row_in(first_tile));
  rows.deliver(first_tile);
  __syncthreads();

#pragma unroll 1
  for (unsigned tile = first_tile; tile < end_tile; tile++) {
    const int stage = (int)(tile % T::STAGES);
    own_scores<T>(shared.rows[stage], state).store(shared.scores);
    __syncthreads();
    own_logits<T> logits = {};
    if (runs_softmax<T>())
      logits = own_logits<T>::read(shared.scores,
                                   &shared.present[tile / PER_STEP % 2][tile % PER_STEP * KEYS],
                                   T::E4M3 ? shared.logit_scale : p.scale * FM_LOG2_E);
    if constexpr (T::STAGES == 2)
      rows.deliver(tile + 1);
    bool rescales = false;
    if (runs_softmax<T>()) {
      logits.softmax_step(state.softmax);
      rescales = logits.store(shared.probs);
    }
    if (tile % PER_STEP == 0)
      rows.look_up((int)(tile / PER_STEP) + 1);
    if (__syncthreads_or(rescales))
      scale_output(shared.probs.factors, state);
    multiply_pv(shared.probs, shared.rows[stage], state);
    if constexpr (T::STAGES == 1) {
      __syncthreads();
      rows.deliver(tile + 1);
      __syncthreads();
    }
  }

  __syncthreads();
  finish_piece(p, split, piece, T::E4M3 ? fm_sparse_value_scale(&p) : 1, shared.probs.factors,
               state);
}

template <class T>
__global__ __launch_bounds__(T::THREADS) void attend(const __grid_constant__ fm_sparse_problem p,
                                                     const __grid_constant__ fm_split_kv split,
                                                     const int plain) {
  auto &shared = fm_shared<typename T::shared_layout>();
  if (T::E4M3 && threadIdx.x == 0)
    shared.logit_scale = fm_sparse_logit_scale(&p) * FM_LOG2_E;
  fm_find_cta_range<T::THREADS>(p, split, shared.range, shared.warp_steps);
  for (int query = shared.range.first_query; query <= shared.range.last_query;
       query = fm_next_query(split, query))
    attend_piece<T>(p, split, fm_piece(p, split, shared.range, query), plain, shared);
}

bool is_plain(const fm_sparse_list &list) {
  const fm_kv_cache &cache = list.cache;
  return !cache.codes && cache.dim % FM_KV_PACKET == 0 && fm_kv_rows_aligned(&cache, 16);
}

template <class T> variant variant_of(bool plain) {
  return {attend<T>, T::THREADS, T::HEADS, sizeof(typename T::shared_layout), plain};
}

template <bool E4M3> variant choose_tiling(const fm_sparse_problem &p, const fm_exec *exec) {
  const bool plain = is_plain(p.lists[0]) && is_plain(p.lists[1]);
  if (p.dim > MODEL_DIMS || p.value_dim > MODEL_VALUE_DIMS)
    return variant_of<wide_tiling<E4M3>>(plain);
  if (p.heads <= MODEL_HEADS / 2)
    return variant_of<few_heads_tiling<E4M3>>(plain);
  if (plain && p.q.dtype == FM_BF16 && fm_rows_aligned(&p.q, 2, 16))
    if (const variant pipelined = pipelined_variant(exec); pipelined.kernel)
      return pipelined;
  return variant_of<model_tiling<E4M3>>(plain);
}

variant choose(const fm_sparse_problem &p, const fm_exec *exec) {
  return (fm_kv_is_e4m3(&p.lists[0].cache) ? choose_tiling<true> : choose_tiling<false>)(p, exec);
}

size_t workspace(const void *problem, const fm_exec *exec) {
  const fm_sparse_problem &p = *(const fm_sparse_problem *)problem;
  return fm_split_kv_workspace(p, choose(p, exec).heads, exec->num_sms, FM_F32);
}

fm_status launch(const fm_sparse_problem &p, const fm_exec *exec) {
  const variant chosen = choose(p, exec);
  fm_arena arena = fm_arena_of(exec);
  fm_split_kv split = fm_plan_split_kv(p, chosen.heads, exec->num_sms, FM_F32, &arena);
  if (!split.splits_kv)
    split.ctas = p.queries; /* the GPU then balances uneven lists itself */
  FM_TRY(fm_launch(chosen.kernel, {split.grid(p), chosen.threads, chosen.shared_bytes}, exec, p,
                   split, chosen.setting));
  return fm_combine_splits(p, split, exec);
}

fm_status run(const void *problem, const fm_exec *exec) {
  return fm_for_each_launch(*(const fm_sparse_problem *)problem,
                            [&](const fm_sparse_problem &p) { return launch(p, exec); });
}

} // namespace

FM_HOST_DATA const fm_kernel fm_sparse_attention_gpu = {"sparse_attention.gpu", FM_BACKEND_GPU,
                                                        nullptr, workspace, run};
