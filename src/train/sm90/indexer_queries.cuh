/* The pass for grad_q and grad_weights. A consumer warpgroup holds 64 heads of one query, and each
 * stage holds 64 keys. It accumulates u = sum_s g [z > 0] k; then grad_q is weight * u and
 * grad_weights is q . u. */
#ifndef FM_TRAIN_SM90_INDEXER_QUERIES_CUH
#define FM_TRAIN_SM90_INDEXER_QUERIES_CUH

#include "gpu/convert.cuh"
#include "gpu/launch.cuh"
#include "gpu/vector.cuh"
#include "train/gradients.h"
#include "train/sm90/indexer_stages.cuh"

namespace {

/* 64 numbers in bf16, ordered so that those of a lane's columns of z lie together. */
struct column_pairs {
  alignas(16) uint32_t pairs[4][8];

  /* Lane l writes numbers 2l and 2l + 1. */
  __device__ __forceinline__ void store(float first, float second) {
    pairs[fm_lane() % 4][fm_lane() / 4] = fm_pack_bf16(first, second);
  }
  __device__ __forceinline__ uint32_t own(int i) const { return pairs[fm_lane() % 4][i]; }
};

using queries_shared = pipeline_layout<column_pairs[CONSUMERS]>;

/* A warpgroup's share of the CTA's work, whose range is empty past the last query. */
struct head_tile {
  int t = 0, first_head = 0, start = 0, end = 0;
  bool exists;

  __device__ __forceinline__ head_tile(const job &work, int group) {
    /* Causal ranges are longest at the end, and should start first. */
    const int64_t number = (int64_t)(gridDim.x - 1 - blockIdx.x) * CONSUMERS + group;
    const int64_t query = fm_quotient(number, work.head_tiles);
    exists = query < work.p.base.lists.queries;
    if (!exists)
      return;
    const fm_query_keys own = fm_keys_of(&work.p.base.lists, query);
    t = (int)query;
    first_head = (int)(number - query * work.head_tiles) * ROWS;
    start = own.start;
    end = own.end;
  }
};

/* The steps that cover the ranges of all consumers. */
struct key_walk {
  int first_key = INT32_MAX, steps;

  __device__ __forceinline__ explicit key_walk(const job &work) {
    int end = 0;
#pragma unroll
    for (int group = 0; group < CONSUMERS; group++)
      if (const head_tile heads(work, group); heads.start < heads.end) {
        first_key = min(first_key, heads.start);
        end = max(end, heads.end);
      }
    first_key = fm_uniform(first_key);
    steps = fm_uniform(end ? (end - first_key + ROWS - 1) / ROWS : 0);
  }
};

FM_DEVICE void produce_keys(const job &work, queries_shared &shared, key_walk walk) {
  const head_tile heads[] = {{work, 0}, {work, 1}, {work, 2}};
  for (int step = fm_warp_index() % PRODUCER_WARPS; step < walk.steps; step += PRODUCER_WARPS) {
    const int first_key = walk.first_key + step * ROWS;
    float2 grads[CONSUMERS];
#pragma unroll
    for (int i = 0; i < CONSUMERS; i++)
      grads[i] = load_grads(work.p, heads[i].t, first_key,
                            key_span::of(heads[i].start, heads[i].end, first_key));
    shared.fill(step, &work.k_desc, first_key, 0, [&](column_pairs *meta) {
#pragma unroll
      for (int i = 0; i < CONSUMERS; i++)
        meta[i].store(grads[i].x, grads[i].y);
    });
  }
}

FM_DEVICE void store_head(const fm_indexer_gradients &p, const head_tile &heads, row_fragments &q,
                          const float (&u)[DIM / 2], int r) {
  const int h = heads.first_head + own_row() + 8 * r;
  const bool has_keys = heads.start < heads.end;
  float dot = 0;
#pragma unroll
  for (int i = 0; i < DIM / 8; i++) {
    dot = fmaf(fm_float_of(q.pair(r, i) << 16), u[4 * i + 2 * r], dot);
    dot = fmaf(fm_float_of(q.pair(r, i) & 0xffff0000), u[4 * i + 2 * r + 1], dot);
  }
  dot = fm_warp_reduce(dot, fm_plus{}, 4);
  if (!heads.exists || h >= p.base.heads)
    return;
  if (fm_lane() % 4 == 0)
    fm_store_one(fm_at(&p.grad_weights, heads.t, h), p.grad_weights.dtype, has_keys ? dot : 0);
  const float weight = has_keys ? fm_head_weight(&p, heads.t, h) : 0;
#pragma unroll
  for (int i = 0; i < DIM / 8; i++)
    fm_store_pair(fm_at(&p.base.grad_q, heads.t, h), p.base.grad_q.dtype, 4 * i + fm_lane() % 4,
                  make_float2(weight * u[4 * i + 2 * r], weight * u[4 * i + 2 * r + 1]));
}

FM_DEVICE void consume_keys(const job &work, queries_shared &shared, key_walk walk, int group) {
  const fm_gradients &p = work.p.base;
  const head_tile heads(work, group);
  row_fragments q([&](int h) {
    return heads.exists && heads.first_head + h < p.heads
               ? fm_at(&p.q, heads.t, heads.first_head + h)
               : nullptr;
  });
  const int start = fm_uniform(heads.start);
  const int end = fm_uniform(heads.end);
  float u[DIM / 2] = {};
  fm_pipeline_state<STAGES> pipeline;
  for (int step = 0; step < walk.steps; step++, pipeline.advance()) {
    shared.full[pipeline.stage].wait(pipeline.parity);
    if (const key_span span = key_span::of(start, end, walk.first_key + step * ROWS);
        !span.is_empty()) {
      const tile *keys = &shared.tiles[pipeline.stage];
      if (!span.is_whole())
        keys =
            shared.cleaned(*keys, group, [&](int j, uint4 x) { return span.has(j) ? x : uint4{}; });
      const column_pairs &grads = shared.metadata[pipeline.stage][group];
      add_product(u, q, *keys, [&](int, int i) { return grads.own(i); });
    }
    shared.empty[pipeline.stage].arrive();
  }
  store_head(work.p, heads, q, u, 0);
  store_head(work.p, heads, q, u, 1);
}

__global__ __launch_bounds__(THREADS, 1) void find_grad_q(const __grid_constant__ job work) {
  queries_shared &shared = fm_shared<queries_shared>();
  shared.init();
  const key_walk walk(work);
  if (const int group = fm_warpgroup_index(); group == CONSUMERS) {
    fm_reg_dealloc<PRODUCER_REGISTERS>();
    produce_keys(work, shared, walk);
  } else {
    fm_reg_alloc<CONSUMER_REGISTERS>();
    consume_keys(work, shared, walk, group);
  }
}

} // namespace

#endif
