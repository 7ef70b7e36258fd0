/* Sparse attention's backward on Hopper. A CTA keeps 64 heads of one query in shared memory, and
 * takes their list 64 keys at a time. A producer warpgroup gathers the keys by cp.async for three
 * consumer warpgroups. One consumer computes S = Q K^T while another computes dP = dO V^T. Then all
 * three, each with every third panel of 64 dimensions, accumulate grad_q in registers and compute
 * the keys' terms of grad_kv, while the producer gathers the next keys.
 *
 * Bound by the atomic adds of those terms. So that they hit in L2, every CTA takes its keys in
 * bands of consecutive positions, and the CTAs of a wave then work on the same few bands. */
#include "gpu/launch.cuh"
#include "train/head_factors.cuh"
#include "train/sm90/attention_producer.cuh"

namespace {

constexpr int THREADS = CONSUMER_THREADS + FM_WARPGROUP;
constexpr int OWN_PANELS = MAX_PANELS / CONSUMERS;
constexpr int BAND_KEYS = 4096, MAX_BANDS = 12;
constexpr int64_t ROW_BYTES = 640 << 20; /* lists of 2048 for a CTA on every SM */
/* Named barriers, after the warpgroups' own. */
constexpr int FACTORS_FREE = 5, SLOPES_READY = 6, FACTORS_READY = 7;

/* The two numbers that a warpgroup needs of each of this lane's heads. */
struct own_heads {
  float gate[2], shift[2]; /* lse, or in the warpgroup of dP, the offset */

  __device__ __forceinline__ own_heads(const job &work, const head_tile &heads, int group) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const int h = heads.first_head + own_row() + 8 * r;
      const fm_head_factors factors = h < work.p.base.heads
                                          ? work.factors[(int64_t)heads.t * work.p.base.heads + h]
                                          : fm_no_head_factors();
      gate[r] = factors.gate;
      shift[r] = group ? factors.offset : factors.lse;
    }
  }
};

/* Leaves the slopes a / e (see gradients.h) in shared.a. */
FM_DEVICE void make_slopes(shared_layout &shared, const own_heads &heads, float scale) {
  accumulator grad_probs;
  find_dots<VALUE_PANELS>(grad_probs, shared.grad_out, shared.kv);
#pragma unroll
  for (int i = 0; i < ROWS / 2; i++)
    grad_probs[i] = scale * fmaf(heads.gate[i / 2 % 2], grad_probs[i], heads.shift[i / 2 % 2]);
  fm_named_barrier_sync(FACTORS_FREE, CONSUMER_THREADS);
#pragma unroll
  for (int piece = 0; piece < ROWS / FM_TILE; piece++)
    store_piece(shared.a, piece, &grad_probs[8 * piece]);
  fm_named_barrier_arrive(SLOPES_READY, 2 * FM_WARPGROUP);
}

template <int PANELS>
FM_DEVICE void make_factors(shared_layout &shared, const own_heads &heads, float scale) {
  accumulator probs;
  find_dots<PANELS>(probs, shared.q, shared.kv);
  fm_named_barrier_arrive(FACTORS_FREE, CONSUMER_THREADS);
#pragma unroll
  for (int i = 0; i < ROWS / 2; i++)
    probs[i] = fm_recompute_probability(probs[i], scale, heads.shift[i / 2 % 2]);
  fm_named_barrier_sync(SLOPES_READY, 2 * FM_WARPGROUP);
#pragma unroll
  for (int piece = 0; piece < ROWS / FM_TILE; piece++) {
    fm_mma_fragment a = fm_load_matrices<false>(shared.a + piece_offset(piece));
    fm_mma_fragment p;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float *own = &probs[8 * piece + 2 * i];
      a.pairs[i] = fm_pack_bf16(own[0] * fm_float_of(a.pairs[i] << 16),
                                own[1] * fm_float_of(a.pairs[i] & 0xffff0000));
      p.pairs[i] = fm_pack_bf16(own[0] * heads.gate[i % 2], own[1] * heads.gate[i % 2]);
    }
    fm_stmatrix(fm_shared_address(shared.a) + piece_offset(piece), a);
    fm_stmatrix(fm_shared_address(shared.p) + piece_offset(piece), p);
  }
  fm_fence_async_proxy();
}

template <int PANELS, bool DETERMINISTIC>
FM_DEVICE void make_terms(const job &work, shared_layout &shared, int place, int group) {
#pragma unroll 1
  for (int index = group; index < PANELS; index += CONSUMERS) {
    accumulator terms;
    fm_wgmma_fence();
    multiply<true, true>(terms, shared.a, shared.q[index], false);
    fm_wgmma_commit();
    if (index < VALUE_PANELS) {
      fm_wgmma_wait(terms);
      fm_wgmma_fence();
      multiply<true, true>(terms, shared.p, shared.grad_out[index], true);
      fm_wgmma_commit();
    }
    fm_wgmma_wait(terms);
    scatter_terms<DETERMINISTIC>(work, &shared.key(place), place, index, terms);
  }
}

template <int PANELS>
FM_DEVICE void store_grad_q(const fm_gradients &p, const head_tile &heads, int group,
                            const accumulator (&grad_q)[OWN_PANELS]) {
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int h = heads.first_head + own_row() + 8 * r;
    uint32_t *pairs = (uint32_t *)fm_at(&p.grad_q, heads.t, h) + group * ROWS / 2 + fm_lane() % 4;
#pragma unroll
    for (int j = 0; j < OWN_PANELS; j++)
      if (h < p.heads && group + j * CONSUMERS < PANELS)
#pragma unroll
        for (int i = 0; i < ROWS / 8; i++)
          pairs[j * CONSUMERS * ROWS / 2 + 4 * i] =
              fm_pack_bf16(grad_q[j][4 * i + 2 * r], grad_q[j][4 * i + 2 * r + 1]);
  }
}

template <int PANELS, bool DETERMINISTIC>
FM_DEVICE void consume(const job &work, shared_layout &shared, int group) {
  const own_heads heads(work, head_tile(work), group);
  accumulator grad_q[OWN_PANELS] = {};
  for (int place = 0;; place += ROWS) {
    shared.kv_full.wait(place / ROWS % 2);
    if (fm_uniform(shared.key(place)) < 0)
      break;
    fm_fence_async_proxy();
    if (group == 0)
      make_factors<PANELS>(shared, heads, work.p.scale);
    else if (group == 1)
      make_slopes(shared, heads, work.p.scale);
    else
      fm_named_barrier_arrive(FACTORS_FREE, CONSUMER_THREADS);
    fm_named_barrier_sync(FACTORS_READY, CONSUMER_THREADS);
    fm_wgmma_fence();
#pragma unroll
    for (int j = 0; j < OWN_PANELS; j++) /* a panel past the last is never stored */
      multiply<false, true>(grad_q[j], shared.a, shared.kv[group + j * CONSUMERS], true);
    fm_wgmma_commit();
#pragma unroll
    for (accumulator &acc : grad_q)
      fm_wgmma_wait(acc);
    shared.kv_empty.arrive();
    make_terms<PANELS, DETERMINISTIC>(work, shared, place, group);
  }
  store_grad_q<PANELS>(work.p.base, head_tile(work), group, grad_q);
}

template <int PANELS, bool DETERMINISTIC>
__global__ __launch_bounds__(THREADS, 1) void find_gradients(const __grid_constant__ job work) {
  shared_layout &shared = fm_shared<shared_layout>();
  if (threadIdx.x == 0) {
    shared.kv_full.init(2 * FM_WARPGROUP);
    shared.kv_empty.init(CONSUMER_THREADS);
  }
  __syncthreads();
  if (const int group = fm_warpgroup_index(); group == CONSUMERS) {
    fm_reg_dealloc<32>();
    produce<PANELS>(work, shared);
  } else {
    fm_reg_alloc<160>();
    consume<PANELS, DETERMINISTIC>(work, shared, group);
  }
}

job plan(const void *problem, const fm_exec *exec, fm_arena *arena) {
  job work = {};
  work.p = *(const fm_attention_gradients *)problem;
  work.factors = fm_plan_head_factors(work.p, arena);
  work.band = (int)fm_max(BAND_KEYS, fm_ceil_div(work.p.base.lists.keys, MAX_BANDS));
  work.plan(work.p.base, ROW_BYTES, exec, arena);
  return work;
}

const char *cannot_implement(const void *problem) {
  const fm_gradients &p = *(const fm_gradients *)problem;
  if ((p.dim != 512 && p.dim != 576) || p.value_dim != VALUE_PANELS * ROWS)
    return "D of 512 or 576 and value_dim of 512";
  if (p.lists.columns > FM_SM90_MAX_COLUMNS)
    return "n of at most 2^20";
  const bool aligned = fm_rows_aligned(&p.q, 2, 16) && fm_rows_aligned(&p.k, 1, 16) &&
                       fm_rows_aligned(&p.grad_out, 2, 16) && fm_rows_aligned(&p.grad_q, 2, 16) &&
                       fm_rows_aligned(&p.grad_k, 1, 16);
  return aligned ? nullptr : "the rows of q, kv and the three gradients aligned to 16 bytes";
}

size_t workspace(const void *problem, const fm_exec *exec) {
  fm_arena arena = {};
  plan(problem, exec, &arena);
  return fm_arena_bytes(&arena);
}

template <int PANELS> auto kernel_for(bool deterministic) {
  return deterministic ? find_gradients<PANELS, true> : find_gradients<PANELS, false>;
}

fm_status run(const void *problem, const fm_exec *exec) {
  static_assert(sizeof(shared_layout) <= FM_SM90_SHARED_BYTES);
  fm_arena arena = fm_arena_of(exec);
  const job work = plan(problem, exec, &arena);
  const fm_gradients &p = work.p.base;
  const auto kernel = p.dim == 512 ? kernel_for<VALUE_PANELS>(p.deterministic)
                                   : kernel_for<MAX_PANELS>(p.deterministic);
  FM_TRY(fm_make_head_factors(work.p, work.factors, exec));
  return launch_ctas(kernel, THREADS, sizeof(shared_layout), work, exec);
}

} // namespace

const fm_kernel fm_sparse_attention_backward_sm90 = {
    "sparse_attention_backward.sm90", FM_BACKEND_SM90, cannot_implement, workspace, run};
