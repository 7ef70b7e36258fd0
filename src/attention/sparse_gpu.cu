/* Sparse attention on any GPU, for every shape. A block of eight waves has a tile of up to 64
 * heads, and gathers each query's rows a few at a time. For the logits, waves divide the heads
 * and the dimensions, with q in registers; for the output, they divide the value's columns.
 * Bound by the gather, which nothing overlaps. */
#include "attention/cache.cuh"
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
    fm_kv_row kv_rows[2][KEYS]; /* NULL if masked */
    fm_stretch stretch;
    int wave_steps[WAVES];
  };
  static_assert(sizeof(shared_layout) <= FM_PORTABLE_SHARED_BYTES);
};

using model_tiling = tiling<64, 32, 576, 512>;
using few_heads_tiling = tiling<16, 32, 640, 512>;
using wide_tiling = tiling<16, 16, FM_KV_MAX_DIM, FM_KV_MAX_DIM>;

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

/* This thread's row in the piece's tile of keys number `tile`. */
template <class T>
FM_DEVICE fm_kv_row locate_row(const fm_sparse_problem &p, const fm_piece &piece, int tile) {
  constexpr int PER_STEP = FM_STEP / T::KEYS;
  const fm_step_start start(piece.lengths, tile / PER_STEP);
  const fm_sparse_list &list = start.list ? p.lists[1] : p.lists[0];
  const int entry = start.entry + tile % PER_STEP * T::KEYS + (int)threadIdx.x;
  const int32_t slot = fm_sparse_slot(&list, piece.query, entry, start.length);
  return slot < 0 ? fm_kv_row{} : fm_kv_locate(&list.cache, slot);
}

template <class T>
FM_DEVICE void stage_keys(const fm_kv_cache &cache, const fm_kv_row *kv_rows, uint16_t *to) {
  if (cache.format == FM_KV_BF16)
    return fm_stage_rows<FM_BF16, THREADS, T::KEYS, T::DIMS>(
        to, cache.dim, [&](int row) { return kv_rows[row].data; });
#pragma unroll 3
  for (int at = (int)threadIdx.x * FM_KV_PACKET; at < T::KEYS * T::DIMS;
       at += THREADS * FM_KV_PACKET) {
    const fm_kv_row row = kv_rows[at / T::DIMS];
    *(fm_kv_packet *)&to[at + at / T::DIMS * FM_TILE_PADDING] =
        row.data ? fm_kv_load_packet(cache, row, at % T::DIMS) : fm_kv_packet{};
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
                          const fm_kv_row *kv_rows, fm_online_softmax &softmax) {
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
    logits[i] = kv_rows[key].data ? fm_rounded_product(dot, p.scale * FM_LOG2_E) : -INFINITY;
    largest = fmaxf(largest, logits[i]);
  }
  const float correction = softmax.advance(fm_row_largest(largest));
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
FM_DEVICE void store_output(const fm_sparse_problem &p, const fm_split &split,
                            const fm_piece &piece, const block_state<T> &state) {
  const fm_destination to(p, split, piece.query, piece.part);
#pragma unroll
  for (int h = 0; h < T::HEAD_TILES; h++)
#pragma unroll
    for (int v = 0; v < FM_TILE_VALUES; v++) {
      const int head = h * FM_TILE + fm_tile_row(v);
      char *row = to.first + head * to.pitch;
#pragma unroll
      for (int i = 0; i < T::VALUE_TILES; i++) {
        const int column = own_column<T>(i) + fm_tile_column(v);
        const float value = state.out[h][i].value[v];
        if (head >= to.heads || column >= p.value_dim)
          continue;
        if (piece.part < 0)
          ((uint16_t *)row)[column] = (uint16_t)fm_pack_bf16(value, 0);
        else
          ((float *)row)[column] = value;
      }
    }
}

template <class T>
FM_DEVICE void attend_piece(const fm_sparse_problem &p, const fm_split &split,
                            const fm_piece &piece, typename T::shared_layout &shared) {
  constexpr int PER_STEP = FM_STEP / T::KEYS;
  const int thread = (int)threadIdx.x;
  const bool weighs = thread < T::HEADS * FM_SOFTMAX_LANES;
  block_state<T> state = {};
  if (thread < T::KEYS)
    shared.kv_rows[0][thread] = locate_row<T>(p, piece, piece.step * PER_STEP);
  load_q(p, shared, piece.query, (int)blockIdx.y * T::HEADS, state);

  for (int tile = piece.step * PER_STEP; tile < piece.end_step * PER_STEP; tile++) {
    const fm_kv_row *kv_rows = shared.kv_rows[tile % 2];
    if (thread < T::KEYS)
      shared.kv_rows[1 - tile % 2][thread] = locate_row<T>(p, piece, tile + 1);
    const bool is_extra = fm_step_start(piece.lengths, tile / PER_STEP).list;
    stage_keys<T>(is_extra ? p.lists[1].cache : p.lists[0].cache, kv_rows, shared.rows);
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
    const float factor =
        state.softmax.finish(p, split, piece.query, piece.part, head, state.softmax.row_total());
    if (thread % FM_SOFTMAX_LANES == 0)
      shared.factors[head] = factor;
  }
  __syncthreads();
  scale_output(shared, state);
  store_output(p, split, piece, state);
}

template <class T>
__global__ __launch_bounds__(THREADS) void attend(const fm_sparse_problem p, const fm_split split) {
  auto &shared = fm_shared<typename T::shared_layout>();
  fm_find_stretch<THREADS>(p, split, shared.stretch, shared.wave_steps);
  for (int query = shared.stretch.first_query; query <= shared.stretch.last_query;
       query = fm_next_query(split, query))
    attend_piece<T>(p, split, fm_piece(p, split, shared.stretch, query), shared);
}

struct variant {
  void (*kernel)(fm_sparse_problem, fm_split);
  int heads;
  size_t shared_bytes;
};

template <class T> variant variant_of() {
  return {attend<T>, T::HEADS, sizeof(typename T::shared_layout)};
}

variant choose(const fm_sparse_problem &p) {
  if (p.dim > 576 || p.value_dim > 512)
    return variant_of<wide_tiling>();
  return p.heads <= 32 ? variant_of<few_heads_tiling>() : variant_of<model_tiling>();
}

size_t workspace(const void *problem, const fm_exec *exec) {
  const fm_sparse_problem &p = *(const fm_sparse_problem *)problem;
  fm_arena arena = {};
  fm_plan_split(p, choose(p).heads, exec->gpu_processors, FM_F32, &arena);
  return fm_arena_bytes(&arena);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_sparse_problem &p = *(const fm_sparse_problem *)problem;
  const variant chosen = choose(p);
  fm_arena arena = fm_arena_of(exec);
  fm_split split = fm_plan_split(p, chosen.heads, exec->gpu_processors, FM_F32, &arena);
  if (!split.cuts_queries)
    split.workers = p.queries; /* the GPU then balances uneven lists itself */
  FM_TRY(fm_launch(chosen.kernel, {split.grid(p), THREADS, chosen.shared_bytes}, exec, p, split));
  return fm_merge_parts(p, split, exec);
}

} // namespace

const fm_kernel fm_sparse_attention_gpu = {"sparse_attention.gpu", FM_BACKEND_GPU, nullptr,
                                           workspace, run};
