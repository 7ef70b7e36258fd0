/* The scores of listed keys and the attention mass on Hopper. A CTA keeps 64 or 128 heads in shared
 * memory: those of one query, or without lists those of two small ones, which then share their
 * keys. Each of two warpgroups takes 64 columns at a time, and gathers their keys a panel of 64
 * dimensions at a time into its own 4-stage cp.async pipeline. Keys are the M side of wgmma and
 * heads the N side. Bound by that gather, and by shared-memory bandwidth. */
#include "gpu/launch.cuh"
#include "sm90/cp_async.cuh"
#include "sm90/wgmma.cuh"
#include "train/head_sum.cuh"

namespace {

constexpr int WARPGROUPS = 2, THREADS = WARPGROUPS * FM_WARPGROUP;
constexpr int ROWS = 64; /* keys of a step, and heads of a half */
constexpr int WIDTH = 128, STAGES = 4;
constexpr int PER_LINE = WIDTH / 16, ROW_STEP = FM_WARPGROUP / PER_LINE;
constexpr int SLAB = 4096; /* columns of a CTA */

template <int PANELS, int HALVES> struct shared_layout {
  uint8_t q[PANELS][HALVES * ROWS][WIDTH];
  uint8_t keys[WARPGROUPS][STAGES][ROWS][WIDTH];
  float per_head[HALVES * ROWS];
};

__host__ __device__ bool pairs_queries(const fm_head_sum_problem &p) {
  return !p.lists.listed && p.heads <= ROWS;
}

struct cta_tile {
  int t[2];      /* of each half */
  int head_step; /* from the first half to the second */
  int first_column, end_column;

  __device__ __forceinline__ cta_tile(const fm_head_sum_problem &p, int slabs) {
    /* Causal ranges are longest at the end, and should start first. */
    const int number = (int)(gridDim.x - 1 - blockIdx.x);
    t[0] = number / slabs * (pairs_queries(p) ? 2 : 1);
    t[1] = min(t[0] + pairs_queries(p), p.lists.queries - 1);
    head_step = pairs_queries(p) ? 0 : ROWS;
    first_column = number % slabs * SLAB;
    end_column = min(first_column + SLAB, p.lists.columns);
  }
};

template <int PANELS, int HALVES>
FM_DEVICE void load_heads(const fm_head_sum_problem &p, const cta_tile &at,
                          shared_layout<PANELS, HALVES> &shared) {
  const int byte = (int)threadIdx.x % PER_LINE * 16;
  for (int row = (int)threadIdx.x / PER_LINE; row < HALVES * ROWS; row += THREADS / PER_LINE) {
    const int t = row < ROWS ? at.t[0] : at.t[1];
    const int h = row % ROWS + row / ROWS * at.head_step;
    const char *from = (const char *)fm_at(&p.q, t, min(h, p.heads - 1)) + byte;
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++)
      fm_cp_async_16(fm_swizzle<WIDTH>(fm_shared_address(shared.q[panel][row]) + byte),
                     from + panel * WIDTH, h < p.heads);
    /* A head past the last adds nothing. */
    if (byte == 0)
      shared.per_head[row] = h < p.heads ? fm_per_head(&p, t, h) : p.is_mass ? -INFINITY : 0;
  }
  fm_cp_async_wait_all();
  fm_fence_async_proxy();
  __syncthreads();
}

/* Runs STAGES - 1 panels ahead of its warpgroup's wgmmas, and reads the list one step further
 * still. */
template <int PANELS> struct key_loader {
  fm_query_keys own;
  int column, panel = 0;
  int32_t keys[ROWS / ROW_STEP];
  fm_pending_index next_keys[ROWS / ROW_STEP];

  FM_DEVICE int line() { return (int)(threadIdx.x % FM_WARPGROUP / PER_LINE); }

  __device__ __forceinline__ void advance(const fm_key_lists &lists) {
#pragma unroll
    for (int i = 0; i < ROWS / ROW_STEP; i++) {
      keys[i] = fm_settle_index(next_keys[i]);
      const int64_t j = column + line() + i * ROW_STEP;
      next_keys[i] = j >= own.end_column ? fm_pending_index{-1, 0}
                     : own.list          ? fm_request_index(own.list, lists.indices.dtype,
                                                            j * lists.indices.stride[1], true)
                                         : fm_pending_index{(int32_t)j, 0};
    }
    column += WARPGROUPS * ROWS;
  }

  __device__ __forceinline__ void fill(const fm_head_sum_problem &p, const void *stage) {
    if (panel == 0)
      advance(p.lists);
    const int byte = (int)threadIdx.x % PER_LINE * 16;
    const uint32_t to = fm_swizzle<WIDTH>(fm_shared_address(stage) + line() * WIDTH + byte);
#pragma unroll
    for (int i = 0; i < ROWS / ROW_STEP; i++)
      fm_cp_async_16(to + i * ROW_STEP * WIDTH,
                     (const char *)p.k.data + 2 * p.k.stride[0] * keys[i] + panel * WIDTH + byte,
                     own.start <= keys[i] && keys[i] < own.end);
    fm_cp_async_commit();
    panel = panel + 1 < PANELS ? panel + 1 : 0;
  }
};

/* Over one half's heads, for each of this lane's two keys. */
template <bool IS_MASS>
FM_DEVICE float2 sum_half(const fm_head_sum_problem &p, const float *acc, const float *per_head) {
  float sums[2] = {};
#pragma unroll
  for (int i = 0; i < ROWS / 2; i++)
    sums[i / 2 % 2] +=
        fm_head_term<IS_MASS>(p, acc[i], per_head[i / 4 * 8 + fm_tile_column(i % 2)]);
  return make_float2(fm_warp_reduce(sums[0], fm_plus{}, 4), fm_warp_reduce(sums[1], fm_plus{}, 4));
}

template <int PANELS, int HALVES>
__global__ __launch_bounds__(THREADS,
                             1) void sum_heads(const __grid_constant__ fm_head_sum_problem p,
                                               const int slabs) {
  auto &shared = fm_shared<shared_layout<PANELS, HALVES>>();
  const cta_tile at(p, slabs);
  const fm_query_keys own[] = {fm_keys_of(&p.lists, at.t[0]), fm_keys_of(&p.lists, at.t[1])};
  const int first = fm_uniform(max(min(own[0].first_column, own[1].first_column), at.first_column));
  const int end = fm_uniform(min(max(own[0].end_column, own[1].end_column), at.end_column));
  for (int j = at.first_column + (int)threadIdx.x; j < at.end_column; j += THREADS)
    if (j < first || j >= end)
      ((float *)fm_at(&p.out, at.t[0], 0))[j] = ((float *)fm_at(&p.out, at.t[1], 0))[j] =
          fm_sum_of_no_key(&p);
  if (first >= end)
    return;
  load_heads(p, at, shared);

  const fm_warpgroup group = {fm_warpgroup_index()};
  auto &stages = shared.keys[group.index];
  const fm_query_keys either = {own[0].list, min(own[0].start, own[1].start),
                                max(own[0].end, own[1].end), first, end};
  key_loader<PANELS> ahead = {either, first + group.index * ROWS, 0, {}, {}};
  ahead.advance(p.lists);
  for (int stage = 0; stage < STAGES - 1; stage++)
    ahead.fill(p, stages[stage]);
  fm_pipeline_state<STAGES> pipeline;
  for (int step = first + group.index * ROWS; step < end; step += WARPGROUPS * ROWS) {
    /* Each of four lanes stores one of two keys for one of two halves. */
    const int column = step + fm_warp_index() % 4 * FM_TILE + fm_lane() / 4 + fm_lane() % 2 * 8;
    const bool is_second = fm_lane() & 2;
    const bool has_key = fm_key_in(&p.lists, is_second ? own[1] : own[0], column) >= 0;
    float acc[HALVES * ROWS / 2] = {};
#pragma unroll 1
    for (int panel = 0; panel < PANELS; panel++, pipeline.advance()) {
      fm_cp_async_wait<STAGES - 2>();
      fm_fence_async_proxy();
      group.sync();
      const fm_smem_desc<WIDTH> keys(fm_shared_address(stages[pipeline.stage]));
      const fm_smem_desc<WIDTH> heads(fm_shared_address(shared.q[panel]));
      fm_wgmma_fence();
#pragma unroll
      for (int byte = 0; byte < WIDTH; byte += 2 * FM_TILE)
        if constexpr (HALVES == 2)
          fm_wgmma_n128<FM_BF16>(acc, keys.at(byte), heads.at(byte), true);
        else
          fm_wgmma_n64<false, false>(acc, keys.at(byte), heads.at(byte), true);
      fm_wgmma_commit();
      ahead.fill(p, stages[pipeline.stage ? pipeline.stage - 1 : STAGES - 1]);
      fm_wgmma_wait(acc);
    }
    float sum = 0;
#pragma unroll
    for (int half = 0; half < HALVES; half++) {
      const float *half_acc = &acc[half * ROWS / 2];
      const float *per_head = &shared.per_head[half * ROWS];
      const float2 sums = p.is_mass ? sum_half<true>(p, half_acc, per_head)
                                    : sum_half<false>(p, half_acc, per_head);
      if (!pairs_queries(p) || half == is_second)
        sum += fm_lane() % 2 ? sums.y : sums.x;
    }
    if (column < end && (!is_second || at.t[1] > at.t[0]))
      ((float *)fm_at(&p.out, is_second ? at.t[1] : at.t[0], 0))[column] =
          has_key ? sum : fm_sum_of_no_key(&p);
  }
  fm_cp_async_wait_all();
}

int64_t cta_count(const fm_head_sum_problem &p) {
  return fm_ceil_div(p.lists.queries, pairs_queries(p) ? 2 : 1) *
         fm_ceil_div(p.lists.columns, SLAB);
}

template <int PANELS, int HALVES>
fm_status launch(const fm_head_sum_problem &p, const fm_exec *exec) {
  static_assert(sizeof(shared_layout<PANELS, HALVES>) <= FM_SM90_SHARED_BYTES);
  return fm_launch(sum_heads<PANELS, HALVES>,
                   {(unsigned)cta_count(p), THREADS, sizeof(shared_layout<PANELS, HALVES>)}, exec,
                   p, (int)fm_ceil_div(p.lists.columns, SLAB));
}

template <int PANELS>
fm_status launch_for_heads(const fm_head_sum_problem &p, const fm_exec *exec) {
  return p.lists.listed && p.heads <= ROWS ? launch<PANELS, 1>(p, exec)
                                           : launch<PANELS, 2>(p, exec);
}

const char *cannot_implement(const void *problem) {
  const fm_head_sum_problem &p = *(const fm_head_sum_problem *)problem;
  for (const fm_view *view : {&p.lists.starts, &p.lists.ends, &p.lists.indices})
    if (!fm_is_readable(view))
      return "the usual types";
  if (p.groups > 1 || p.heads > 2 * ROWS || (p.dim != 128 && p.dim != 512 && p.dim != 576))
    return "at most 128 heads of 128, 512 or 576 elements, on one key head";
  if (cta_count(p) > INT32_MAX)
    return "an output of under 2^42 elements";
  return fm_rows_aligned(&p.q, 2, 16) && fm_rows_aligned(&p.k, 1, 16)
             ? nullptr
             : "the rows of q and k aligned to 16 bytes";
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_head_sum_problem &p = *(const fm_head_sum_problem *)problem;
  if (p.dim == 128)
    return launch_for_heads<2>(p, exec);
  return p.dim == 512 ? launch_for_heads<8>(p, exec) : launch_for_heads<9>(p, exec);
}

} // namespace

const fm_kernel FM_TYPED_SYMBOL(fm_indexer_selected_sm90) = {
    "indexer_selected.sm90", FM_BACKEND_SM90, cannot_implement, nullptr, run};
const fm_kernel FM_TYPED_SYMBOL(fm_attention_mass_sm90) = {"attention_mass.sm90", FM_BACKEND_SM90,
                                                           cannot_implement, nullptr, run};
