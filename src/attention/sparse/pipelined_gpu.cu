/* Portable sparse attention for many heads and rows of bf16, on a GPU with 99 KiB of shared memory
 * or more. The tiling and the bits are those of sparse_gpu.cu, but rows arrive by asynchronous
 * copies, and a turn of the loop works on three tiles of them: Q K^T on the latest, the softmax on
 * the one before, and P V on the first. None of these waits for another. Bound by the latency of
 * shared memory, which two warps for each scheduler do not hide. */
#include "attention/sparse/tiles.cuh"
#include "gpu/async_copy.cuh"

namespace {

using namespace fm_sparse_tiles;
using T = warp_tiling<MODEL_HEADS, MODEL_DIMS, MODEL_VALUE_DIMS, 8>;

constexpr int LEAST_STAGES = 4, MOST_STAGES = LEAST_STAGES + 2; /* of which three are being read */
constexpr int LOCATED_TILES = 4 * PER_STEP;
constexpr int APART = T::ROW_THREADS * FM_KV_PACKET, COPIES = (MODEL_DIMS + APART - 1) / APART;
static_assert(T::HEAD_TILES <= LEAST_STAGES);

template <int BUFFERS> struct alignas(16) shared_layout {
  T::probabilities probs[2];
  T::score_parts scores[BUFFERS];
  const void *located[LOCATED_TILES][KEYS];
  bool present[LOCATED_TILES][KEYS];
  fm_cta_range range;
  int warp_steps[T::WARPS];
  alignas(16) T::key_tile stages[MOST_STAGES]; /* as many as the launch has room for */
};

/* This thread's part of a tile's row, which is zeros if NULL. */
[[maybe_unused]] FM_DEVICE fm_copy_group<COPIES> start_row(T::key_tile &tile, const void *row,
                                                           int dim) {
  const int first = (int)(threadIdx.x % T::ROW_THREADS) * FM_KV_PACKET;
  const int left = row ? dim - first : 0;
  fm_copy_group<COPIES> copies;
#pragma unroll
  for (int i = 0; i < COPIES; i++)
    if ((i + 1) * APART <= MODEL_DIMS || first + i * APART < MODEL_DIMS)
      copies.start(i, &tile[own_row<T>() * T::PITCH + first + i * APART],
                   (const uint16_t *)row + first + i * APART, i * APART < left);
  return copies;
}

template <int BUFFERS> struct pipeline : locator {
  const int stages;
  shared_layout<BUFFERS> &shared = fm_shared<shared_layout<BUFFERS>>();
  cta_state<T> state = {};

  /* For each step in turn, a barrier ahead of its first fetch. */
  __device__ __forceinline__ void look_up(unsigned step) {
    if (threadIdx.x >= FM_STEP)
      return;
    const void *row = locate((int)step).data;
    const unsigned tile = (step * PER_STEP + threadIdx.x / KEYS) % LOCATED_TILES;
    shared.present[tile][threadIdx.x % KEYS] = row;
    shared.located[tile][threadIdx.x % KEYS] = row;
  }

  __device__ __forceinline__ fm_copy_group<COPIES> fetch(unsigned tile, int stage) const {
    return start_row(shared.stages[stage], shared.located[tile % LOCATED_TILES][own_row<T>()],
                     p.dim);
  }

  /* Through the stages, while the first rows are looked up. */
  __device__ __forceinline__ void load_q() {
#pragma unroll 1
    for (int tile = 0; tile < T::HEAD_TILES; tile++) {
      const int head = (int)blockIdx.y * T::HEADS + tile * FM_TILE + own_row<T>();
      start_row(shared.stages[tile], head < p.heads ? fm_at(&p.q, piece.query, head) : nullptr,
                p.dim)
          .commit();
    }
    look_up(piece.step);
    look_up(piece.step + 1);
    fm_wait_for_copies(0);
    __syncthreads();
#pragma unroll
    for (int h = 0; h < T::Q_TILES; h++)
#pragma unroll
      for (int i = 0; i < T::DIM_TILES; i++)
        state.q[h][i] =
            fm_tile_load_left(&shared.stages[own_head_tile<T>(h)][own_dim<T>(i)], T::PITCH);
    __syncthreads();
  }

  __device__ __forceinline__ own_logits<T> logits_of(unsigned tile) const {
    return own_logits<T>::read(shared.scores[tile % BUFFERS], shared.present[tile % LOCATED_TILES],
                               p.scale * FM_LOG2_E);
  }

  __device__ __forceinline__ int after(int stage, int count) const {
    return stage + count < stages ? stage + count : stage + count - stages;
  }

  /* Leaves the first tile's probabilities and the second's scores. */
  __device__ __forceinline__ void fill(unsigned first) {
#pragma unroll 1
    for (int stage = 0; stage < stages - 1; stage++)
      fetch(first + stage, stage).commit();
#pragma unroll 1
    for (int stage = 0; stage < 2; stage++) {
      fm_wait_for_copies(stages - 3);
      __syncthreads();
      if (stage == 1 && runs_softmax<T>()) {
        own_logits<T> logits = logits_of(first);
        logits.softmax_step(state.softmax);
        logits.store(shared.probs[first % 2]);
      }
      const own_scores<T> scores(shared.stages[stage], state);
      __syncthreads();
      scores.store(shared.scores[(first + stage) % BUFFERS]);
    }
  }

  /* Tiles past the end are wholly masked. */
  __device__ __forceinline__ void run(const fm_split_kv &split) {
    const unsigned first = piece.step * PER_STEP, end = piece.end_step * PER_STEP;
    load_q();
    fill(first);
    bool rescales = false;
    int stage = 0;
#pragma unroll 1
    for (unsigned tile = first; tile < end; tile++, stage = after(stage, 1)) {
      if (tile % PER_STEP == 1)
        look_up(tile / PER_STEP + 2);
      fm_wait_for_copies(stages - LEAST_STAGES);
      if (__syncthreads_or(rescales))
        scale_output(shared.probs[tile % 2].factors, state);
      own_logits<T> logits = runs_softmax<T>() ? logits_of(tile + 1) : own_logits<T>{};
      if (BUFFERS == 1)
        __syncthreads();
      if (runs_softmax<T>())
        logits.softmax_step(state.softmax);
      multiply_pv(shared.probs[tile % 2], shared.stages[stage], state);
      fm_copy_group<COPIES> copies = fetch(tile + stages - 1, (stage ? stage : stages) - 1);
      const own_scores<T> scores(shared.stages[after(stage, 2)], state);
      rescales = runs_softmax<T>() && logits.store(shared.probs[~tile % 2]);
      scores.store(shared.scores[tile % BUFFERS]);
      copies.commit();
    }
    fm_wait_for_copies(0);
    __syncthreads();
    finish_piece(p, split, piece, 1, shared.probs[0].factors, state);
  }
};

template <int BUFFERS>
__global__ __launch_bounds__(T::THREADS) void attend(const __grid_constant__ fm_sparse_problem p,
                                                     const __grid_constant__ fm_split_kv split,
                                                     const int stages) {
  auto &shared = fm_shared<shared_layout<BUFFERS>>();
  fm_find_cta_range<T::THREADS>(p, split, shared.range, shared.warp_steps);
  for (int query = shared.range.first_query; query <= shared.range.last_query;
       query = fm_next_query(split, query)) {
    const fm_piece piece(p, split, shared.range, query);
    pipeline<BUFFERS>{{p, piece}, stages}.run(split);
  }
}

template <int BUFFERS> variant variant_of(const fm_exec *exec) {
  constexpr size_t OTHER_BYTES = offsetof(shared_layout<BUFFERS>, stages);
  const int stages =
      (int)fm_min((fm_shared_bytes_for(exec, 1) - OTHER_BYTES) / sizeof(T::key_tile), MOST_STAGES);
  if constexpr (!FM_SHORT_OF_REGISTERS) /* those GPUs are short of shared memory too */
    if (stages >= LEAST_STAGES)
      return {attend<BUFFERS>, T::THREADS, T::HEADS, OTHER_BYTES + stages * sizeof(T::key_tile),
              stages};
  return {};
}

} // namespace

variant fm_sparse_tiles::pipelined_variant(const fm_exec *exec) {
  const variant roomy = variant_of<2>(exec); /* a second buffer of scores spares a barrier */
  return roomy.kernel ? roomy : variant_of<1>(exec);
}
