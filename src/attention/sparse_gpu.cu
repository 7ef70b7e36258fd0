/* Sparse attention on any GPU, for every shape. A block of eight waves takes one query and up to
 * 64 heads, and gathers the listed rows a few at a time. For the logits, waves divide the heads
 * and the dimensions, with q in registers; for the output, they divide the value's columns.
 * Bound by the gather, which nothing overlaps. */
#include "attention/softmax.cuh"
#include "gpu/launch.cuh"
#include "gpu/stage.cuh"

namespace {

constexpr int WAVES = 8;
constexpr int THREADS = WAVES * FM_WAVE;

template <int HEADS_, int KEYS_, int DIMS_, int VALUE_DIMS> struct tiling {
  static constexpr int HEADS = HEADS_, KEYS = KEYS_, DIMS = DIMS_;
  static constexpr int HEAD_TILES = HEADS / FM_TILE;
  static constexpr int DIM_PARTS = WAVES / HEAD_TILES;
  static constexpr int DIM_TILES = DIMS / DIM_PARTS / FM_TILE; /* a wave's */
  static constexpr int VALUE_TILES = VALUE_DIMS / WAVES / FM_TILE;
  static constexpr int PITCH = DIMS + FM_TILE_PADDING;
  static constexpr int WEIGHT_PITCH = KEYS + FM_TILE_PADDING;

  struct shared_layout {
    uint16_t rows[KEYS * PITCH];
    uint16_t weights[HEADS * WEIGHT_PITCH];
    float dots[DIM_PARTS][HEADS][KEYS + 4];
    float factors[HEADS];
    int32_t kv_rows[2][KEYS];
  };
  static_assert(sizeof(shared_layout) <= FM_PORTABLE_SHARED_BYTES);
};

using model_tiling = tiling<64, 32, 576, 512>;
using wide_tiling = tiling<16, 16, FM_SPARSE_MAX_DIM, FM_SPARSE_MAX_DIM>;

template <class T> struct block_state {
  fm_tile_operand q[T::DIM_TILES];
  fm_tile_sum out[T::HEAD_TILES][T::VALUE_TILES];
  fm_online_softmax softmax;
};

template <class T> FM_DEVICE int own_head_tile() { return fm_wave_index() % T::HEAD_TILES; }
template <class T> FM_DEVICE int own_dim_part() { return fm_wave_index() / T::HEAD_TILES; }
template <class T> FM_DEVICE int own_dim(int tile) {
  return (own_dim_part<T>() * T::DIM_TILES + tile) * FM_TILE;
}
template <class T> FM_DEVICE int own_column(int tile) {
  return (fm_wave_index() * T::VALUE_TILES + tile) * FM_TILE;
}

template <class T>
FM_DEVICE void load_q(const fm_sparse_problem &p, typename T::shared_layout &shared, int query,
                      int first_head, block_state<T> &state) {
  for (int staged = 0; staged < T::HEADS; staged += T::KEYS) {
    fm_stage_rows<FM_BF16, THREADS, T::KEYS, T::DIMS>(shared.rows, p.dim, [&](int row) {
      const int head = first_head + staged + row;
      return head < p.heads ? fm_at(&p.q, query, head) : nullptr;
    });
    __syncthreads();
    const int row = own_head_tile<T>() * FM_TILE - staged;
    if (0 <= row && row < T::KEYS)
#pragma unroll
      for (int i = 0; i < T::DIM_TILES; i++)
        state.q[i] = fm_tile_load_left(&shared.rows[row * T::PITCH + own_dim<T>(i)], T::PITCH);
    __syncthreads();
  }
}

template <class T>
FM_DEVICE void multiply_keys(typename T::shared_layout &shared, const block_state<T> &state) {
#pragma unroll 1
  for (int key = 0; key < T::KEYS; key += FM_TILE) {
    fm_tile_sum dots = {};
#pragma unroll
    for (int i = 0; i < T::DIM_TILES; i++)
      fm_tile_multiply<FM_BF16>(
          dots, state.q[i],
          fm_tile_load_right(&shared.rows[key * T::PITCH + own_dim<T>(i)], T::PITCH));
#pragma unroll
    for (int v = 0; v < FM_TILE_VALUES; v++)
      shared.dots[own_dim_part<T>()][own_head_tile<T>() * FM_TILE + fm_tile_row(v)]
                 [key + fm_tile_column(v)] = dots.value[v];
  }
}

template <class T>
FM_DEVICE void weigh_keys(const fm_sparse_problem &p, typename T::shared_layout &shared,
                          const int32_t *kv_rows, fm_online_softmax &softmax) {
  constexpr int OWN = T::KEYS / FM_SOFTMAX_LANES;
  const int head = (int)threadIdx.x / FM_SOFTMAX_LANES;
  const int first = (int)threadIdx.x % FM_SOFTMAX_LANES;
  float logits[OWN];
  float largest = -INFINITY;
#pragma unroll
  for (int i = 0; i < OWN; i++) {
    const int key = first + i * FM_SOFTMAX_LANES;
    float dot = 0;
#pragma unroll
    for (int part = 0; part < T::DIM_PARTS; part++)
      dot += shared.dots[part][head][key];
    logits[i] = kv_rows[key] < 0 ? -INFINITY : fm_rounded_product(dot, p.scale * FM_LOG2_E);
    largest = fmaxf(largest, logits[i]);
  }
  const float correction = softmax.advance(largest);
  if (first == 0)
    shared.factors[head] = correction;
#pragma unroll
  for (int i = 0; i < OWN; i++)
    shared.weights[head * T::WEIGHT_PITCH + first + i * FM_SOFTMAX_LANES] =
        (uint16_t)fm_pack_bf16(softmax.weigh(logits[i]), 0);
}

template <class T>
FM_DEVICE void scale_output(const typename T::shared_layout &shared, block_state<T> &state) {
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
FM_DEVICE void multiply_values(const typename T::shared_layout &shared, block_state<T> &state) {
#pragma unroll 1
  for (int key = 0; key < T::KEYS; key += FM_TILE) {
    fm_tile_operand weights[T::HEAD_TILES];
#pragma unroll
    for (int h = 0; h < T::HEAD_TILES; h++)
      weights[h] =
          fm_tile_load_left(&shared.weights[h * FM_TILE * T::WEIGHT_PITCH + key], T::WEIGHT_PITCH);
#pragma unroll
    for (int i = 0; i < T::VALUE_TILES; i++) {
      const fm_tile_operand values =
          fm_tile_load_right_transposed(&shared.rows[key * T::PITCH + own_column<T>(i)], T::PITCH);
#pragma unroll
      for (int h = 0; h < T::HEAD_TILES; h++)
        fm_tile_multiply<FM_BF16>(state.out[h][i], weights[h], values);
    }
  }
}

template <class T>
FM_DEVICE void store_output(const fm_sparse_problem &p, int query, int first_head,
                            const block_state<T> &state) {
#pragma unroll
  for (int h = 0; h < T::HEAD_TILES; h++)
#pragma unroll
    for (int v = 0; v < FM_TILE_VALUES; v++) {
      const int head = first_head + h * FM_TILE + fm_tile_row(v);
      uint16_t *row = (uint16_t *)fm_at(&p.out, query, head);
#pragma unroll
      for (int i = 0; i < T::VALUE_TILES; i++) {
        const int column = own_column<T>(i) + fm_tile_column(v);
        if (head < p.heads && column < p.value_dim)
          row[column] = (uint16_t)fm_pack_bf16(state.out[h][i].value[v], 0);
      }
    }
}

template <class T> __global__ __launch_bounds__(THREADS) void attend(const fm_sparse_problem p) {
  auto &shared = fm_shared<typename T::shared_layout>();
  const int thread = (int)threadIdx.x;
  const int query = (int)blockIdx.x;
  const int first_head = (int)blockIdx.y * T::HEADS;
  const int length = fm_sparse_length(&p, query);
  const bool weighs = thread < T::HEADS * FM_SOFTMAX_LANES;
  block_state<T> state = {};
  if (thread < T::KEYS)
    shared.kv_rows[0][thread] = fm_sparse_row(&p, query, thread, length);
  load_q(p, shared, query, first_head, state);

  for (int first = 0, turn = 0; first < length; first += T::KEYS, turn ^= 1) {
    const int32_t *kv_rows = shared.kv_rows[turn];
    if (thread < T::KEYS)
      shared.kv_rows[turn ^ 1][thread] = fm_sparse_row(&p, query, first + T::KEYS + thread, length);
    fm_stage_rows<FM_BF16, THREADS, T::KEYS, T::DIMS>(shared.rows, p.dim, [&](int row) {
      return kv_rows[row] < 0 ? nullptr : fm_at(&p.kv, kv_rows[row], 0);
    });
    __syncthreads();
    multiply_keys(shared, state);
    __syncthreads();
    if (weighs)
      weigh_keys<T>(p, shared, kv_rows, state.softmax);
    __syncthreads();
    scale_output(shared, state);
    multiply_values(shared, state);
    __syncthreads();
  }

  if (weighs) {
    const int head = thread / FM_SOFTMAX_LANES;
    const float factor = state.softmax.finish(p, query, first_head + head);
    if (thread % FM_SOFTMAX_LANES == 0)
      shared.factors[head] = factor;
  }
  __syncthreads();
  scale_output(shared, state);
  store_output(p, query, first_head, state);
}

template <class T> fm_status launch(const fm_sparse_problem &p, const fm_exec *exec) {
  const dim3 blocks(p.queries, (unsigned)fm_ceil_div(p.heads, T::HEADS));
  return fm_launch(attend<T>, {blocks, THREADS, sizeof(typename T::shared_layout)}, exec, p);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_sparse_problem &p = *(const fm_sparse_problem *)problem;
  return p.dim <= 576 && p.value_dim <= 512 ? launch<model_tiling>(p, exec)
                                            : launch<wide_tiling>(p, exec);
}

} // namespace

const fm_kernel fm_sparse_attention_gpu = {"sparse_attention.gpu", FM_BACKEND_GPU, nullptr, nullptr,
                                           run};
