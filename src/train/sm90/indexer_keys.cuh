/* The pass for grad_k. A consumer warpgroup holds 64 keys, and each stage holds 64 heads of a query
 * that sees some of the CTA's keys. Split-K: several CTAs share the queries, and each writes a
 * partial. */
#ifndef FM_TRAIN_SM90_INDEXER_KEYS_CUH
#define FM_TRAIN_SM90_INDEXER_KEYS_CUH

#include "gpu/lanes.cuh"
#include "gpu/launch.cuh"
#include "train/sm90/indexer_stages.cuh"

namespace {

constexpr int CTA_KEYS = CONSUMERS * ROWS;
constexpr int CHAIN = 2048; /* stages per accumulator, as tensor cores round toward zero */

struct query_metadata {
  /* Lane l writes pair l. Those of a lane's columns of z lie together, and in banks of their
   * own. */
  alignas(16) float2 weights[4][10];
  float grads[CONSUMERS][ROWS];
  int start, end; /* an empty range ends the loop */
};

using keys_shared = pipeline_layout<query_metadata>;

FM_DEVICE int cta_first_key() { return (int)blockIdx.x * CTA_KEYS; }

FM_DEVICE void load_heads(const job &work, keys_shared &shared, int step, int t, int first_head,
                          int start, int end) {
  float2 grads[CONSUMERS];
#pragma unroll
  for (int i = 0; i < CONSUMERS; i++) {
    const int first_key = cta_first_key() + i * ROWS;
    grads[i] = load_grads(work.p, t, first_key, key_span::of(start, end, first_key));
  }
  const int h = first_head + 2 * fm_lane();
  const float2 weights =
      make_float2(fm_head_weight(&work.p, t, h), fm_head_weight(&work.p, t, h + 1));
  shared.fill(step, &work.q_desc, first_head, t, [&](query_metadata &meta) {
    meta.weights[fm_lane() % 4][fm_lane() / 4] = weights;
#pragma unroll
    for (int i = 0; i < CONSUMERS; i++)
      *(float2 *)&meta.grads[i][2 * fm_lane()] = grads[i];
    if (fm_lane() == 0) {
      meta.start = start;
      meta.end = end;
    }
  });
}

/* Every producer warp looks at all ranges, a warp's worth at a time, and so counts the same
 * steps. */
FM_DEVICE void produce_queries(const job &work, keys_shared &shared) {
  const fm_key_lists &lists = work.p.base.lists;
  const int own_turn = fm_warp_index() % PRODUCER_WARPS;
  int step = 0; /* only its low bits count */
  for (int first = (int)blockIdx.y; first < lists.queries; first += FM_WARP_SIZE * work.splits) {
    const int t = first + fm_lane() * work.splits;
    const fm_query_keys own = t < lists.queries ? fm_keys_of(&lists, t) : fm_query_keys{};
    for (fm_lane_mask left = fm_ballot(fm_may_have_keys(own, cta_first_key(), CTA_KEYS)); left;
         left &= left - 1)
      for (int h = 0; h < work.p.base.heads; h += ROWS, step = (step + 1) % (2 * STAGES))
        if (const int lane = fm_first_lane(left); step % PRODUCER_WARPS == own_turn)
          load_heads(work, shared, step, first + lane * work.splits, h, fm_shuffle(own.start, lane),
                     fm_shuffle(own.end, lane));
  }
  if (step % PRODUCER_WARPS == own_turn)
    shared.fill(step, nullptr, 0, 0, [](query_metadata &meta) {
      if (fm_lane() == 0)
        meta.start = meta.end = 0;
    });
}

/* Zeros in place of a pair's infinities and NaNs. */
FM_DEVICE uint32_t finite_part(uint32_t pair) {
  return pair & __vcmpne2(pair & 0x7f807f80, 0x7f807f80);
}

/* Accumulates up to CHAIN stages, and returns whether the queries have run out. */
FM_DEVICE bool accumulate_chain(keys_shared &shared, int group, const row_fragments &k,
                                fm_pipeline_state<STAGES> &pipeline, float (&acc)[DIM / 2]) {
  const int first_key = cta_first_key() + group * ROWS;
#pragma unroll 1
  for (int step = 0; step < CHAIN; step++, pipeline.advance()) {
    shared.full[pipeline.stage].wait(pipeline.parity);
    const query_metadata &meta = shared.metadata[pipeline.stage];
    const int end = fm_uniform(meta.end);
    if (end == 0)
      return true;
    if (const key_span span = key_span::of(fm_uniform(meta.start), end, first_key);
        !span.is_empty()) {
      const tile *q = &shared.tiles[pipeline.stage];
      if (!span.is_whole())
        q = shared.cleaned(*q, group, [](int, uint4 x) {
          return make_uint4(finite_part(x.x), finite_part(x.y), finite_part(x.z), finite_part(x.w));
        });
      add_product(acc, k, *q, [&](int r, int i) {
        const int j = own_row() + 8 * r;
        const float g = meta.grads[group][j];
        const float2 w = meta.weights[fm_lane() % 4][i];
        return fm_pack_bf16(g * w.x, g * w.y) & (span.has(j) ? ~0u : 0);
      });
    }
    shared.empty[pipeline.stage].arrive();
  }
  return false;
}

FM_DEVICE void consume_queries(const job &work, keys_shared &shared, int group) {
  const fm_gradients &p = work.p.base;
  const int first_key = cta_first_key() + group * ROWS;
  const row_fragments k([&](int j) {
    return first_key + j < p.lists.keys ? fm_at(&p.k, first_key + j, 0) : nullptr;
  });
  fm_pipeline_state<STAGES> pipeline;
#pragma unroll 1
  for (bool adds = false, ended = false; !ended; adds = true) {
    float acc[DIM / 2] = {};
    ended = accumulate_chain(shared, group, k, pipeline, acc);
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const int key = first_key + own_row() + 8 * r;
      float2 *row = (float2 *)&work.partials[((int64_t)blockIdx.y * p.lists.keys + key) * DIM];
      if (key < p.lists.keys)
#pragma unroll
        for (int i = 0; i < DIM / 8; i++) {
          float2 &total = row[4 * i + fm_lane() % 4];
          const float2 before = adds ? total : float2{};
          total = make_float2(before.x + acc[4 * i + 2 * r], before.y + acc[4 * i + 2 * r + 1]);
        }
    }
  }
}

__global__ __launch_bounds__(THREADS, 1) void find_grad_k(const __grid_constant__ job work) {
  keys_shared &shared = fm_shared<keys_shared>();
  shared.init();
  if (const int group = fm_warpgroup_index(); group == CONSUMERS) {
    fm_reg_dealloc<PRODUCER_REGISTERS>();
    produce_queries(work, shared);
  } else {
    fm_reg_alloc<CONSUMER_REGISTERS>();
    consume_queries(work, shared, group);
  }
}

} // namespace

#endif
