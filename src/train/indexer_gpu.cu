/* The indexer's part in the portable backward pass (chunks.cuh). A CTA takes 64 heads and 64 keys
 * of one query, recomputes z = q k^T, and stores the factor a and a partial of grad_weights. A
 * second kernel combines the partials in a fixed order. */
#include "gpu/convert.cuh"
#include "train/chunks.cuh"
#include "train/gradients.h"

namespace {

constexpr int SUM_THREADS = 256;

struct plan {
  fm_chunk_plan chunks;
  float *partials; /* [square, query, head] */
  float *carried;  /* [query, head], from one slab to the next */
};

__global__ __launch_bounds__(FM_SQUARE_THREADS, 4) void make_factors(const fm_indexer_gradients p,
                                                                     const fm_chunk chunk,
                                                                     float *partials) {
  __shared__ fm_square_shared shared;
  __shared__ float grads[FM_SQUARE], weights[FM_SQUARE], totals[FM_SQUARE];
  const fm_factor_cta cta = {p.base, chunk};
  const int own = (int)threadIdx.x;
  const bool has_head = own < FM_SQUARE && cta.first_head + own < p.base.heads;
  float *partial =
      &partials[(blockIdx.x * gridDim.y + blockIdx.y) * p.base.heads + cta.first_head + own];
  if (!cta.find_keys(shared)) {
    if (has_head)
      *partial = 0;
    return;
  }
  if (own < FM_SQUARE) {
    grads[own] = shared.keys[own] < 0 ? 0 : fm_grad_score(&p, cta.t, cta.first_column + own);
    weights[own] = fm_head_weight(&p, cta.t, cta.first_head + own);
  }
  fm_square square = cta.dots(shared, p.base.q, p.base.dim);
  fm_mma_accumulator grad_weights = {};
  square.for_each([&](int tile, int i, float &z) {
    const int j = fm_square::column(tile, i);
    grad_weights.value[i] += shared.keys[j] < 0 ? 0 : grads[j] * fm_relu(z);
    z = z > 0 ? grads[j] * weights[fm_square::row(i)] : 0;
  });
  fm_tile_store_row_sums(grad_weights, &totals[fm_warp_index() * FM_TILE]);
  cta.store(shared, 0, square);
  if (has_head)
    *partial = totals[own];
}

__global__ __launch_bounds__(SUM_THREADS) void sum_partials(const fm_indexer_gradients p,
                                                            const fm_chunk chunk, const plan work) {
  const int count = chunk.queries * p.base.heads;
  const int at = (int)(blockIdx.x * SUM_THREADS + threadIdx.x);
  if (at >= count)
    return;
  float sum = 0;
#pragma unroll 16
  for (int square = 0; square < chunk.columns / FM_SQUARE; square++)
    sum += work.partials[square * count + at];
  sum += chunk.first_column ? work.carried[at] : 0;
  work.carried[at] = sum;
  if (chunk.is_last_slab)
    fm_store_one(fm_at(&p.grad_weights, chunk.first_query + at / p.base.heads, at % p.base.heads),
                 p.grad_weights.dtype, sum);
}

plan plan_of(const fm_gradients &p, fm_arena *arena) {
  const fm_chunk_plan chunks = fm_plan_chunks(p, arena);
  const int64_t rows = (int64_t)chunks.largest.queries * p.heads;
  float *partials =
      (float *)fm_arena_take(arena, rows * (chunks.largest.pitch / FM_SQUARE), sizeof(float));
  return {chunks, partials, (float *)fm_arena_take(arena, rows, sizeof(float))};
}

size_t workspace(const void *problem, const fm_exec *) {
  fm_arena arena = {};
  plan_of(*(const fm_gradients *)problem, &arena);
  return fm_arena_bytes(&arena);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_indexer_gradients &p = *(const fm_indexer_gradients *)problem;
  fm_arena arena = fm_arena_of(exec);
  const plan work = plan_of(p.base, &arena);
  return fm_run_chunks(p.base, work.chunks, exec, [&](const fm_chunk &chunk) {
    FM_TRY(fm_launch(make_factors, chunk.factor_grid(p.base), exec, p, chunk, work.partials));
    const int64_t ctas = fm_ceil_div((int64_t)chunk.queries * p.base.heads, SUM_THREADS);
    return fm_launch(sum_partials, {(unsigned)ctas, SUM_THREADS, 0}, exec, p, chunk, work);
  });
}

} // namespace

FM_HOST_DATA const fm_kernel fm_indexer_backward_gpu = {"indexer_backward.gpu", FM_BACKEND_GPU,
                                                        nullptr, workspace, run};
