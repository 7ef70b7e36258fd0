/* What the portable kernels of sparse attention share. A CTA has a tile of up to 64 heads, and
 * takes each query's rows 16 at a time. For Q K^T, warps divide the heads and the dimensions, with
 * Q in registers, and their partial scores meet in shared memory; for P V, they divide V's columns.
 */
#ifndef FM_ATTENTION_SPARSE_TILES_CUH
#define FM_ATTENTION_SPARSE_TILES_CUH

#include "attention/sparse/epilogue.cuh"
#include "gpu/launch.cuh"
#include "gpu/tile.cuh"
#include "kv_cache/cache.cuh"

namespace fm_sparse_tiles {

constexpr int KEYS = FM_TILE, PER_STEP = FM_STEP / KEYS;
constexpr int MODEL_HEADS = 64, MODEL_DIMS = 576, MODEL_VALUE_DIMS = 512;

template <int HEADS_, int DIMS, int VALUE_DIMS, int WARPS_> struct warp_tiling {
  static constexpr int HEADS = HEADS_, WARPS = WARPS_;
  static constexpr int THREADS = WARPS * FM_WARP_SIZE, ROW_THREADS = THREADS / KEYS;
  static constexpr int HEAD_TILES = HEADS / FM_TILE;
  static constexpr int DIM_PARTS = HEAD_TILES > 1 ? 4 : WARPS, HEAD_PARTS = WARPS / DIM_PARTS;
  /* A warp's. */
  static constexpr int Q_TILES = HEAD_TILES / HEAD_PARTS, DIM_TILES = DIMS / DIM_PARTS / FM_TILE;
  static constexpr int VALUE_TILES = VALUE_DIMS / WARPS / FM_TILE;
  static constexpr int PITCH = DIMS + FM_TILE_PADDING;
  static constexpr int PROB_PITCH = KEYS + FM_TILE_PADDING;

  using key_tile = uint16_t[KEYS * PITCH];
  using score_parts = float[DIM_PARTS][HEADS][KEYS]; /* by score_column */
  struct alignas(16) probabilities {
    uint16_t values[HEADS * PROB_PITCH];
    float factors[HEADS]; /* for the accumulators so far */
  };
};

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

/* Takes the warp's part of tile `tile` of the heads. */
template <class T>
FM_DEVICE void take_q(const typename T::key_tile &heads, int tile, cta_state<T> &state) {
#pragma unroll
  for (int h = 0; h < T::Q_TILES; h++)
    if (tile == own_head_tile<T>(h))
#pragma unroll
      for (int i = 0; i < T::DIM_TILES; i++)
        state.q[h][i] = fm_tile_load_left(&heads[own_dim<T>(i)], T::PITCH);
}

/* Looks up the rows of a piece's steps, a thread for each. */
struct locator {
  const fm_sparse_problem &p;
  const fm_piece &piece;
  fm_pending_index next_slot = slot_in(piece.step);

  __device__ __forceinline__ const fm_kv_cache &cache_in(int step) const {
    return p.lists[fm_step_start(piece.lengths, step).list].cache;
  }

  __device__ __forceinline__ fm_pending_index slot_in(int step) const {
    const fm_step_start start(piece.lengths, step);
    return fm_sparse_entry(&p.lists[start.list], piece.query, start.entry + (int)threadIdx.x,
                           step < piece.end_step && threadIdx.x < FM_STEP ? start.length : 0);
  }

  /* For each step in turn. A masked entry has no row. */
  __device__ __forceinline__ fm_kv_row locate(int step) {
    const int32_t slot = fm_settle_index(next_slot);
    next_slot = slot_in(step + 1);
    return fm_kv_has_slot(&cache_in(step), slot) ? fm_kv_locate(&cache_in(step), slot)
                                                 : fm_kv_row{};
  }
};

/* Swapping the halves of every other two heads spreads a tile's stores over the banks. */
FM_DEVICE int score_column(int head, int key) { return key ^ (head & 2) * 4; }

/* Q K^T over the warp's dimensions. */
template <class T> struct own_scores {
  fm_mma_accumulator tiles[T::Q_TILES] = {};

  __device__ __forceinline__ own_scores(const typename T::key_tile &rows,
                                        const cta_state<T> &state) {
#pragma unroll
    for (int i = 0; i < T::DIM_TILES; i++) {
      const fm_mma_fragment keys = fm_tile_load_right(&rows[own_dim<T>(i)], T::PITCH);
#pragma unroll
      for (int h = 0; h < T::Q_TILES; h++)
        fm_mma<FM_BF16>(tiles[h], state.q[h][i], keys);
    }
  }

  __device__ __forceinline__ void store(typename T::score_parts &to) const {
#pragma unroll
    for (int h = 0; h < T::Q_TILES; h++)
#pragma unroll
      for (int v = 0; v < FM_TILE_VALUES; v += 2)
        *(float2 *)&to[own_dim_part<T>()][own_head_tile<T>(h) * FM_TILE + fm_tile_row(v)]
                      [score_column(fm_tile_row(v), fm_tile_column(v))] = {tiles[h].value[v],
                                                                           tiles[h].value[v + 1]};
  }
};

template <class T> FM_DEVICE bool runs_softmax() {
  constexpr int THREADS = T::HEADS * fm_quad_row::LANES;
  return THREADS == T::THREADS || threadIdx.x < THREADS;
}

/* Four keys' logits for one head, and then their probabilities. */
template <class T> struct own_logits {
  static_assert(KEYS == 4 * fm_quad_row::LANES);
  float values[4];
  float correction;

  FM_DEVICE int head() { return (int)(threadIdx.x / fm_quad_row::LANES); }
  FM_DEVICE int first() { return (int)(threadIdx.x % fm_quad_row::LANES) * 4; }

  /* `scale` is in base 2. */
  FM_DEVICE own_logits read(const typename T::score_parts &parts, const bool *present,
                            float scale) {
    float4 scores = *(const float4 *)&parts[0][head()][score_column(head(), first())];
#pragma unroll
    for (int dim_part = 1; dim_part < T::DIM_PARTS; dim_part++) {
      const float4 more = *(const float4 *)&parts[dim_part][head()][score_column(head(), first())];
      scores = {scores.x + more.x, scores.y + more.y, scores.z + more.z, scores.w + more.w};
    }
    const uint32_t flags =
        fm_packet<1, uint8_t>::load<true>((const uint8_t *)present + first(), 4).word[0];
    const auto logit = [&](int i, float score) {
      return flags >> 8 * i & 1 ? fm_rounded_product(score, scale) : -INFINITY;
    };
    return {{logit(0, scores.x), logit(1, scores.y), logit(2, scores.z), logit(3, scores.w)}, 1};
  }

  __device__ __forceinline__ void softmax_step(fm_online_softmax<> &softmax) {
    const float lane_max = fmaxf(fmaxf(values[0], values[1]), fmaxf(values[2], values[3]));
    correction = softmax.advance(fm_row_max(softmax.hide_if_minor(lane_max)));
#pragma unroll
    for (float &value : values)
      value = softmax.probability(value);
  }

  /* Returns whether the head's accumulators have to be rescaled. */
  __device__ __forceinline__ bool store(typename T::probabilities &to) const {
    if (first() == 0)
      to.factors[head()] = correction;
    *(uint2 *)&to.values[head() * T::PROB_PITCH + first()] =
        make_uint2(fm_pack_bf16(values[0], values[1]), fm_pack_bf16(values[2], values[3]));
    return correction != 1;
  }
};

template <class T> FM_DEVICE void scale_output(const float *factors, cta_state<T> &state) {
#pragma unroll
  for (int h = 0; h < T::HEAD_TILES; h++)
#pragma unroll
    for (int v = 0; v < FM_TILE_VALUES; v++) {
      const float factor = factors[h * FM_TILE + fm_tile_row(v)];
#pragma unroll
      for (int i = 0; i < T::VALUE_TILES; i++)
        state.out[h][i].value[v] *= factor;
    }
}

template <class T>
FM_DEVICE void multiply_pv(const typename T::probabilities &from, const typename T::key_tile &rows,
                           cta_state<T> &state) {
  fm_mma_fragment probs[T::HEAD_TILES];
#pragma unroll
  for (int h = 0; h < T::HEAD_TILES; h++)
    probs[h] = fm_tile_load_left(&from.values[h * FM_TILE * T::PROB_PITCH], T::PROB_PITCH);
#pragma unroll
  for (int i = 0; i < T::VALUE_TILES; i++) {
    const fm_mma_fragment values = fm_tile_load_right_transposed(&rows[own_column<T>(i)], T::PITCH);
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

/* Normalizes and stores the result. No thread may still be reading `factors`. */
template <class T>
FM_DEVICE void finish_piece(const fm_sparse_problem &p, const fm_split_kv &split,
                            const fm_piece &piece, float value_scale, float *factors,
                            cta_state<T> &state) {
  if (runs_softmax<T>()) {
    const int head = own_logits<T>::head();
    const float factor = fm_finish_piece(p, split, piece.query, piece.partial, head, state.softmax,
                                         state.softmax.reduce_sum());
    if (own_logits<T>::first() == 0)
      factors[head] = factor * value_scale;
  }
  __syncthreads();
  scale_output(factors, state);
  store_output(p, split, piece, state);
}

struct variant {
  void (*kernel)(fm_sparse_problem, fm_split_kv, int); /* the last is `setting` */
  int threads, heads;
  size_t shared_bytes;
  int setting;
};

/* For many heads of the models' sizes and plain rows. It has no kernel if the GPU lacks the room.
 */
variant pipelined_variant(const fm_exec *exec);

} // namespace fm_sparse_tiles

#endif
