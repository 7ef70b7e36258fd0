/* Sparse attention on any GPU, for every shape. A block has a tile of up to 64
 * heads, and takes each query's rows 16 at a time. For the logits, waves divide the heads and the
 * dimensions, with q in registers; for the output, they divide the value's columns. Meanwhile the
 * next rows are in flight, and the entries after those. Bound by reading operands from shared
 * memory, and by the softmax between the two products. */
#include "attention/cache.cuh"
#include "attention/softmax.cuh"
#include "gpu/launch.cuh"
#include "gpu/tile.cuh"

namespace {

constexpr int KEYS = FM_TILE;
constexpr int MANY_WAVES = FM_SHORT_OF_REGISTERS ? 16 : 8;

template <int HEADS_, int DIMS, int VALUE_DIMS, int STAGES_, int WAVES> struct tiling {
  static constexpr int HEADS = HEADS_, STAGES = STAGES_;
  static constexpr int THREADS = WAVES * FM_WAVE, ROW_THREADS = THREADS / KEYS;
  static constexpr int HEAD_TILES = HEADS / FM_TILE;
  static constexpr int DIM_PARTS = WAVES / HEAD_TILES;
  static constexpr int DIM_TILES = DIMS / DIM_PARTS / FM_TILE; /* a wave's */
  static constexpr int VALUE_TILES = VALUE_DIMS / WAVES / FM_TILE;
  static constexpr int PITCH = DIMS + FM_TILE_PADDING;
  static constexpr int WEIGHT_PITCH = KEYS + FM_TILE_PADDING;
  using fetched_row = fm_fetched_kv_row<DIMS, ROW_THREADS>;

  struct alignas(16) shared_layout {
    uint16_t rows[STAGES][KEYS * PITCH];
    uint16_t weights[HEADS * WEIGHT_PITCH];
    float dots[DIM_PARTS][HEADS][KEYS + 4];
    float factors[HEADS];
    int present[STAGES][KEYS];
    fm_stretch stretch;
    int wave_steps[WAVES];
  };
  static_assert(sizeof(shared_layout) <= FM_PORTABLE_SHARED_BYTES);
};

using model_tiling = tiling<64, 576, 512, 2, MANY_WAVES>;
using few_heads_tiling = tiling<16, 640, 512, 2, 8>;
using wide_tiling = tiling<16, FM_KV_MAX_DIM, FM_KV_MAX_DIM, 1, MANY_WAVES>;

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

template <class T> FM_DEVICE int own_row() { return (int)(threadIdx.x / T::ROW_THREADS); }

template <class T>
FM_DEVICE void load_q(const fm_sparse_problem &p, typename T::shared_layout &shared, int query,
                      block_state<T> &state) {
#pragma unroll 1
  for (int tile = 0; tile < T::HEAD_TILES; tile++) {
    const int head = (int)blockIdx.y * T::HEADS + tile * FM_TILE + own_row<T>();
    typename T::fetched_row row;
    row.fetch(head < p.heads ? (const uint16_t *)fm_at(&p.q, query, head) : nullptr, p.dim);
    row.deposit(&shared.rows[0][own_row<T>() * T::PITCH]);
    __syncthreads();
    if (tile == own_head_tile<T>())
#pragma unroll
      for (int i = 0; i < T::DIM_TILES; i++)
        state.q[i] = fm_tile_load_left(&shared.rows[0][own_dim<T>(i)], T::PITCH);
    __syncthreads();
  }
}

/* Brings this thread's row of one tile of keys after another. */
template <class T> class gatherer {
  static constexpr int PER_STEP = FM_STEP / KEYS;

  const fm_sparse_problem &p;
  const fm_piece &piece;
  int32_t next_slot;
  bool present = false;
  typename T::fetched_row row;

  __device__ __forceinline__ const fm_kv_cache &cache_of(int tile) const {
    return p.lists[fm_step_start(piece.lengths, tile / PER_STEP).list].cache;
  }

  __device__ __forceinline__ int32_t slot_in(int tile) const {
    const fm_step_start start(piece.lengths, tile / PER_STEP);
    return fm_sparse_entry(&p.lists[start.list], piece.query,
                           start.entry + tile % PER_STEP * KEYS + own_row<T>(),
                           tile < end() ? start.length : 0);
  }

  __device__ __forceinline__ void fetch(int tile) {
    present = fm_kv_has_slot(&cache_of(tile), next_slot);
    row.fetch(cache_of(tile), next_slot);
    next_slot = slot_in(tile + 1);
  }

public:
  __device__ __forceinline__ gatherer(const fm_sparse_problem &problem, const fm_piece &of)
      : p(problem), piece(of), next_slot(slot_in(begin())) {
    fetch(begin());
  }

  __device__ __forceinline__ int begin() const { return piece.step * PER_STEP; }
  __device__ __forceinline__ int end() const { return piece.end_step * PER_STEP; }

  /* Puts the tile in its stage, and asks for the next. */
  __device__ __forceinline__ void deliver(int tile, typename T::shared_layout &shared) {
    const int stage = tile & (T::STAGES - 1);
    row.deposit(cache_of(tile), &shared.rows[stage][own_row<T>() * T::PITCH]);
    if (threadIdx.x % T::ROW_THREADS == 0)
      shared.present[stage][own_row<T>()] = present;
    fetch(tile + 1);
  }
};

template <class T>
FM_DEVICE void multiply_keys(typename T::shared_layout &shared, int stage,
                             const block_state<T> &state) {
  fm_tile_sum dots = {};
#pragma unroll
  for (int i = 0; i < T::DIM_TILES; i++)
    fm_tile_multiply<FM_BF16>(dots, state.q[i],
                              fm_tile_load_right(&shared.rows[stage][own_dim<T>(i)], T::PITCH));
#pragma unroll
  for (int v = 0; v < FM_TILE_VALUES; v++)
    shared
        .dots[own_dim_part<T>()][own_head_tile<T>() * FM_TILE + fm_tile_row(v)][fm_tile_column(v)] =
        dots.value[v];
}

/* Returns whether the head's earlier sums have to be scaled. */
template <class T>
FM_DEVICE bool weigh_keys(const fm_sparse_problem &p, typename T::shared_layout &shared, int stage,
                          fm_online_softmax &softmax) {
  static_assert(KEYS == 4 * FM_SOFTMAX_LANES);
  const int head = (int)(threadIdx.x / FM_SOFTMAX_LANES);
  const int first = (int)(threadIdx.x % FM_SOFTMAX_LANES) * 4;
  float4 dots = {};
#pragma unroll
  for (int part = 0; part < T::DIM_PARTS; part++) {
    const float4 more = *(const float4 *)&shared.dots[part][head][first];
    dots = {dots.x + more.x, dots.y + more.y, dots.z + more.z, dots.w + more.w};
  }
  const int4 present = *(const int4 *)&shared.present[stage][first];
  const auto logit = [&](int exists, float dot) {
    return exists ? fm_rounded_product(dot, p.scale * FM_LOG2_E) : -INFINITY;
  };
  float values[] = {logit(present.x, dots.x), logit(present.y, dots.y), logit(present.z, dots.z),
                    logit(present.w, dots.w)};
  const float largest = fmaxf(fmaxf(values[0], values[1]), fmaxf(values[2], values[3]));
  const float correction = softmax.advance(fm_row_largest(softmax.hide_if_minor(largest)));
  if (first == 0)
    shared.factors[head] = correction;
#pragma unroll
  for (float &value : values)
    value = softmax.weigh(value);
  *(uint2 *)&shared.weights[head * T::WEIGHT_PITCH + first] =
      make_uint2(fm_pack_bf16(values[0], values[1]), fm_pack_bf16(values[2], values[3]));
  return correction != 1;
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
FM_DEVICE void multiply_values(const typename T::shared_layout &shared, int stage,
                               block_state<T> &state) {
  fm_tile_operand weights[T::HEAD_TILES];
#pragma unroll
  for (int h = 0; h < T::HEAD_TILES; h++)
    weights[h] = fm_tile_load_left(&shared.weights[h * FM_TILE * T::WEIGHT_PITCH], T::WEIGHT_PITCH);
#pragma unroll
  for (int i = 0; i < T::VALUE_TILES; i++) {
    const fm_tile_operand values =
        fm_tile_load_right_transposed(&shared.rows[stage][own_column<T>(i)], T::PITCH);
#pragma unroll
    for (int h = 0; h < T::HEAD_TILES; h++)
      fm_tile_multiply<FM_BF16>(state.out[h][i], weights[h], values);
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
  const int thread = (int)threadIdx.x;
  const bool weighs = thread < T::HEADS * FM_SOFTMAX_LANES;
  block_state<T> state = {};
  gatherer<T> rows(p, piece);
  load_q(p, shared, piece.query, state);
  rows.deliver(rows.begin(), shared);
  __syncthreads();

#pragma unroll 1
  for (int tile = rows.begin(); tile < rows.end(); tile++) {
    const int stage = tile & (T::STAGES - 1);
    multiply_keys(shared, stage, state);
    __syncthreads();
    const bool rescales = weighs && weigh_keys<T>(p, shared, stage, state.softmax);
    if constexpr (T::STAGES == 2)
      rows.deliver(tile + 1, shared);
    if (__syncthreads_or(rescales))
      scale_output(shared, state);
    multiply_values(shared, stage, state);
    if constexpr (T::STAGES == 1) {
      __syncthreads();
      rows.deliver(tile + 1, shared);
      __syncthreads();
    }
  }

  __syncthreads();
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
__global__ __launch_bounds__(T::THREADS) void attend(const __grid_constant__ fm_sparse_problem p,
                                                     const __grid_constant__ fm_split split) {
  auto &shared = fm_shared<typename T::shared_layout>();
  fm_find_stretch<T::THREADS>(p, split, shared.stretch, shared.wave_steps);
  for (int query = shared.stretch.first_query; query <= shared.stretch.last_query;
       query = fm_next_query(split, query))
    attend_piece<T>(p, split, fm_piece(p, split, shared.stretch, query), shared);
}

struct variant {
  void (*kernel)(fm_sparse_problem, fm_split);
  int threads, heads;
  size_t shared_bytes;
};

template <class T> variant variant_of() {
  return {attend<T>, T::THREADS, T::HEADS, sizeof(typename T::shared_layout)};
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
  FM_TRY(fm_launch(chosen.kernel, {split.grid(p), chosen.threads, chosen.shared_bytes}, exec, p,
                   split));
  return fm_merge_parts(p, split, exec);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_sparse_attention_gpu = {"sparse_attention.gpu", FM_BACKEND_GPU,
                                                        nullptr, workspace, run};
