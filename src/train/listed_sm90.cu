/* The indexer's backward over lists on Hopper. A CTA is one warpgroup with 64 heads of one query.
 * It accumulates grad_q in registers, and gathers the next 64 keys by cp.async during the wgmmas on
 * the current ones. Several CTAs share an SM and hide each other's latency. Bound by the atomic
 * adds to grad_k. */
#include "gpu/convert.cuh"
#include "train/gradients.h"
#include "train/sm90/listed.cuh"

namespace {

constexpr int PANELS = 2, DIM = PANELS * ROWS;
constexpr int LISTED_STEPS = 3;          /* one in use, one being gathered, and one being read */
constexpr int64_t ROW_BYTES = 144 << 20; /* lists of 2048 for a CTA on every SM */

struct shared_layout {
  panel q[PANELS], k[2][PANELS], a;
  int32_t keys[LISTED_STEPS][ROWS];
  float grads[LISTED_STEPS][ROWS]; /* 0 where there is no key */
};

struct job : term_sink {
  fm_indexer_gradients p;
};

/* One column of a step, on its way from global memory. */
struct entry {
  fm_pending_index index = {-1, 0};
  float grad = 0;

  __device__ __forceinline__ entry(const job &work, int t, int step) {
    const fm_key_lists &lists = work.p.base.lists;
    if (const int column = step * ROWS + (int)threadIdx.x;
        threadIdx.x < ROWS && column < lists.columns) {
      index = fm_request_index_at(&lists.indices, t, column, true);
      grad = fm_grad_score(&work.p, t, column);
    }
  }

  __device__ __forceinline__ void publish(shared_layout &shared, int step, int start,
                                          int end) const {
    const int32_t key = fm_settle_index(index);
    if (const bool counts = start <= key && key < end; threadIdx.x < ROWS) {
      shared.keys[step % LISTED_STEPS][threadIdx.x] = counts ? key : -1;
      shared.grads[step % LISTED_STEPS][threadIdx.x] = counts ? grad : 0;
    }
  }
};

FM_DEVICE void gather(const fm_gradients &p, shared_layout &shared, int step) {
  const int32_t *keys = shared.keys[step % LISTED_STEPS];
  copy_rows<PANELS>(shared.k[step % 2], p.q.data,
                    [&](int j) { return keys[j] < 0 ? nullptr : fm_at(&p.k, keys[j], 0); });
}

/* This lane's two heads. */
struct head_accumulators {
  float weight[2], grad_weight[2] = {};
  accumulator grad_q[PANELS] = {};

  __device__ __forceinline__ void make_factors(shared_layout &shared, int step) {
    accumulator z;
    find_dots<PANELS>(z, shared.q, shared.k[step % 2]);
#pragma unroll
    for (int i = 0; i < ROWS / 2; i++) {
      const float g = shared.grads[step % LISTED_STEPS][i / 4 * 8 + fm_tile_column(i % 2)];
      if (g != 0)
        grad_weight[i / 2 % 2] = fmaf(g, fm_relu(z[i]), grad_weight[i / 2 % 2]);
      z[i] = z[i] > 0 ? g * weight[i / 2 % 2] : 0;
    }
#pragma unroll
    for (int piece = 0; piece < ROWS / FM_TILE; piece++)
      store_piece(shared.a, piece, &z[8 * piece]);
    fm_fence_async_proxy();
    __syncthreads();
  }

  __device__ __forceinline__ void add_keys(const shared_layout &shared, int step) {
    fm_wgmma_fence();
#pragma unroll
    for (int j = 0; j < PANELS; j++)
      multiply<false, true>(grad_q[j], shared.a, shared.k[step % 2][j], true);
    fm_wgmma_commit();
#pragma unroll
    for (accumulator &acc : grad_q)
      fm_wgmma_wait(acc);
  }

  __device__ __forceinline__ void store(const fm_indexer_gradients &p,
                                        const head_tile &heads) const {
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const int h = heads.first_head + own_row() + 8 * r;
      const float total = fm_warp_reduce(grad_weight[r], fm_plus{}, 4);
      if (h >= p.base.heads)
        continue;
      if (fm_lane() % 4 == 0)
        fm_store_one(fm_at(&p.grad_weights, heads.t, h), p.grad_weights.dtype, total);
#pragma unroll
      for (int i = 0; i < DIM / 8; i++) {
        const float *pair = &grad_q[i / 8][i % 8 * 4 + 2 * r];
        fm_store_pair(fm_at(&p.base.grad_q, heads.t, h), p.base.grad_q.dtype, 4 * i + fm_lane() % 4,
                      make_float2(pair[0], pair[1]));
      }
    }
  }
};

template <bool DETERMINISTIC>
__global__ __launch_bounds__(FM_WARPGROUP,
                             3) void find_gradients(const __grid_constant__ job work) {
  shared_layout &shared = fm_shared<shared_layout>();
  const fm_gradients &p = work.p.base;
  const head_tile heads(work);
  const fm_query_keys own = fm_keys_of(&p.lists, heads.t);
  copy_rows<PANELS>(shared.q, p.q.data, [&](int h) {
    return heads.first_head + h < p.heads ? fm_at(&p.q, heads.t, heads.first_head + h) : nullptr;
  });
  for (int step = 0; step < 2; step++)
    entry(work, heads.t, step).publish(shared, step, own.start, own.end);
  __syncthreads();
  gather(p, shared, 0);
  head_accumulators head_acc;
#pragma unroll
  for (int r = 0; r < 2; r++)
    head_acc.weight[r] = fm_head_weight(&work.p, heads.t, heads.first_head + own_row() + 8 * r);

  for (int step = 0; step * ROWS < max(p.lists.columns, 1); step++) {
    fm_cp_async_wait_all();
    fm_fence_async_proxy();
    __syncthreads();
    gather(p, shared, step + 1);
    const entry later(work, heads.t, step + 2);
    head_acc.make_factors(shared, step);
    head_acc.add_keys(shared, step);
    const int32_t *keys = shared.keys[step % LISTED_STEPS];
#pragma unroll 1
    for (int j = 0; j < PANELS; j++) {
      accumulator terms;
      fm_wgmma_fence();
      multiply<true, true>(terms, shared.a, shared.q[j], false);
      fm_wgmma_commit();
      fm_wgmma_wait(terms);
      scatter_terms<DETERMINISTIC>(work, keys, step * ROWS, j, terms);
    }
    if (DETERMINISTIC && threadIdx.x < ROWS)
      work.rows.keys[((int64_t)blockIdx.x * work.row_pitch + (int64_t)step * ROWS) + threadIdx.x] =
          keys[threadIdx.x];
    later.publish(shared, step + 2, own.start, own.end);
  }
  fm_cp_async_wait_all();
  head_acc.store(work.p, heads);
}

job plan(const void *problem, const fm_exec *exec, fm_arena *arena) {
  job work = {};
  work.p = *(const fm_indexer_gradients *)problem;
  work.plan(work.p.base, ROW_BYTES, exec, arena);
  return work;
}

const char *cannot_implement(const void *problem) {
  const fm_gradients &p = *(const fm_gradients *)problem;
  if (!p.lists.listed || p.dim != DIM)
    return "D of 128, and indices";
  if (p.lists.columns > FM_SM90_MAX_COLUMNS)
    return "n of at most 2^20";
  const bool aligned = fm_rows_aligned(&p.q, 2, 16) && fm_rows_aligned(&p.k, 1, 16) &&
                       fm_rows_aligned(&p.grad_q, 2, 16) && fm_rows_aligned(&p.grad_k, 1, 16);
  return aligned ? nullptr : "the rows of q, k and their gradients aligned to 16 bytes";
}

size_t workspace(const void *problem, const fm_exec *exec) {
  fm_arena arena = {};
  plan(problem, exec, &arena);
  return fm_arena_bytes(&arena);
}

fm_status run(const void *problem, const fm_exec *exec) {
  fm_arena arena = fm_arena_of(exec);
  const job work = plan(problem, exec, &arena);
  return launch_ctas(work.p.base.deterministic ? find_gradients<true> : find_gradients<false>,
                     FM_WARPGROUP, sizeof(shared_layout), work, exec);
}

} // namespace

const fm_kernel fm_listed_indexer_backward_sm90 = {"indexer_backward.sm90", FM_BACKEND_SM90,
                                                   cannot_implement, workspace, run};
