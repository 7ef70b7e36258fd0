/* The indexer on Hopper. A CTA's four warpgroups share a 4-stage TMA pipeline of keys, which are
 * the M side of wgmma, 64 at a time. Each warpgroup keeps 128 heads of its own queries in shared
 * memory as the N side, and runs its epilogue (ReLU and weighted sum) while the others multiply.
 * Heads are ordered so that a lane's 32 columns are 32 heads of one query, which leaves little or
 * nothing to reduce across lanes. The warpgroups take turns as the producer, because a dedicated
 * producer warp would cost every thread 16 registers. Bound by the tensor cores and by power.
 *
 * For top-k, a CTA first scores a sample of its keys and guesses thresholds that pass a little more
 * than topk. A guess that proves too high costs a second pass over the keys, never a wrong
 * result. With few queries, the keys are split over so many CTAs that their lists would hold most
 * of the scores. Then all the scores are written, and the top-k kernel selects among them. */
#include "core/arena.h"
#include "indexer/sm90/filter.cuh"
#include "indexer/sm90/pipeline.cuh"
#include "topk/sieve.cuh"

namespace {

using namespace fm_indexer_sm90;

template <class T>
FM_DEVICE sample<T> set_up(const fm_indexer_problem &p, const fm_indexer_pass &pass,
                           typename T::shared_layout &shared) {
  const int thread = (int)threadIdx.x;
  const int first_query = fm_cta_first_query(pass, T::QUERIES);
  const fm_warpgroup group = {fm_warpgroup_index()};
  load_q<T>(p, shared, group, first_query + group.index * T::WARPGROUP_QUERIES, pass.end_query);
  const fm_range range = fm_pass_range(p, pass, first_query + thread % T::QUERIES);
  typename T::key_walk walk;
  walk.start(range);
  const sample<T> drawn(walk, fm_indexer_max_selected(&p));
  load_sample<T>(p, shared, drawn);

  const int query = first_query + thread / (T::LANES * LANE_HEADS);
  const int head = thread % (T::LANES * LANE_HEADS);
  shared.weights[thread] =
      query < pass.end_query && head < p.heads ? fm_indexer_weight(&p, query, head) : 0;
  for (int i = thread; !p.k_scale.data && i < STAGES * T::STAGE_KEYS; i += THREADS)
    shared.k_scales[i / T::STAGE_KEYS][i % T::STAGE_KEYS] = 1.0f;
  if (thread < T::QUERIES) {
    shared.ranges[thread] = range;
    shared.thresholds[thread] = 0;
    shared.counts[thread] = 0;
  }
  if (thread == 0)
    shared.producer.walk = walk;
  if (!T::SELECTS && !p.keep_outside)
    fm_fill_outside(p, first_query, T::QUERIES);
  fm_cp_async_wait_all();
  fm_fence_async_proxy();
  __syncthreads();
  return drawn;
}

/* The main loop. Scores the current stage, which is full, and those after it until one is the last
 * or asks for compaction; returns that one's stage_info. Compaction needs the registers, so all
 * that the loop keeps in them is reloaded here. */
template <class T>
FM_DEVICE stage_info score_stages(const CUtensorMap &k_desc, const fm_indexer_problem &p,
                                  const fm_indexer_pass &pass, typename T::shared_layout &shared,
                                  fm_pipeline_state<STAGES> &pipeline, stage_info stage) {
  const scorer<T> lane(shared);
  const int first_query = fm_cta_first_query(pass, T::QUERIES);
  const uint32_t own_rows = ((1 << T::WARPGROUP_QUERIES) - 1)
                            << lane.warp / 4 * T::WARPGROUP_QUERIES;
  do {
    if (stage.flags & own_rows) {
      /* With narrower rows, unrolling lets ptxas overlap two tiles, which spills. */
      const lane_scores<T> scores =
          lane.template score<T::ROW_BYTES == 128>(shared, pipeline.stage);
      const fm_range range = lane.is_duplicate() ? fm_range{0, 0} : shared.ranges[lane.row];
      const int key = stage.first_key + lane.first_key;
      if constexpr (T::SELECTS)
        append<T>(scores, key, range, fm_score_filter(shared.thresholds[lane.row], stage.first_key),
                  fm_list_of(pass, first_query), lane.row * pass.splits * pass.capacity,
                  &shared.counts[lane.row]);
      else
#pragma unroll
        for (int i = 0; i < scores.COUNT; i++)
          if (fm_in_range(range, key + scores.offset(i)))
            ((float *)p.scores.data + (first_query + lane.row) * p.scores.stride[0] +
             key)[scores.offset(i)] = scores.at[i];
    }
    consumer_release<T>(shared, k_desc, p, pass.capacity, pipeline, lane.warp);
    pipeline.advance();
    stage = consumer_wait<T>(shared, pipeline);
  } while (stage.first_key >= 0 && !(stage.flags & COMPACT_FIRST));
  return stage;
}

template <class T>
__global__ __launch_bounds__(THREADS, 1) void score(const __grid_constant__ CUtensorMap k_desc,
                                                    const __grid_constant__ fm_indexer_problem p,
                                                    const __grid_constant__ fm_indexer_pass pass) {
  auto &shared = fm_shared<typename T::shared_layout>();
  fm_grid_dependency_sync();
  if (p.topk) {
    const int own = fm_cta_first_query(pass, T::QUERIES) + fm_lane() % T::QUERIES;
    if (!fm_warp_any(fm_pass_range(p, pass, own).end > 0))
      return;
  }
  const sample<T> drawn = set_up<T>(p, pass, shared);
  if (drawn.count) {
    score_sample<T>(pass, shared, drawn);
    __syncthreads();
  }
  const int warp = fm_uniform(fm_warp_index());
  if (warp == THREADS / FM_WARP_SIZE - 1)
    start_pipeline<T>(k_desc, p, pass, shared, false);
  const int query = fm_cta_first_query(pass, T::QUERIES) + warp;
  if (drawn.count && warp < T::QUERIES && query < pass.end_query) {
    const int wanted = fm_samples_to_pass(fm_indexer_max_selected(&p), drawn.count, drawn.length);
    const uint64_t guess = fm_guess_threshold(fm_list_of(pass, query), drawn.count, wanted);
    if (fm_lane() == 0)
      shared.thresholds[warp] = guess;
  }

  for (;;) {
    __syncthreads();
    fm_pipeline_state<STAGES> pipeline;
    for (stage_info stage = consumer_wait<T>(shared, pipeline); stage.first_key >= 0;) {
      if (T::SELECTS && stage.flags & COMPACT_FIRST)
        compact_lists<T>(p, pass, shared, {fm_warpgroup_index()});
      stage = score_stages<T>(k_desc, p, pass, shared, pipeline, stage);
    }
    if (!T::SELECTS || !reset_wrong_guesses<T>(p, shared))
      break;
    if (fm_uniform(fm_warp_index()) == 0)
      start_pipeline<T>(k_desc, p, pass, shared, true);
  }
  const int own_query = fm_cta_first_query(pass, T::QUERIES) + (int)threadIdx.x;
  if (T::SELECTS && threadIdx.x < T::QUERIES && own_query < pass.end_query)
    pass.counts[fm_list_index(pass, own_query)] = shared.counts[threadIdx.x];
}

template <class T>
fm_status launch(const fm_indexer_problem &p, const fm_indexer_pass &pass, dim3 grid,
                 const fm_exec *exec) {
  CUtensorMap k_desc = {};
  if (p.keys > 0)
    FM_TRY(fm_make_tma_desc_2d(p.k, p.keys, T::ROW_BYTES, T::STAGE_KEYS, T::WIDTH, &k_desc));
  return fm_launch(score<T>, {grid, THREADS, sizeof(typename T::shared_layout)}, exec, k_desc, p,
                   pass);
}

template <class T> constexpr fm_indexer_tiling TILING = {T::QUERIES, 1, launch<T>};

template <bool SELECTS, fm_dtype TYPE, int DIM> fm_indexer_tiling tiling_by_heads(int heads) {
  if (heads <= LANE_HEADS)
    return TILING<tiling<TYPE, DIM, 1, SELECTS>>;
  if (heads <= 2 * LANE_HEADS)
    return TILING<tiling<TYPE, DIM, 2, SELECTS>>;
  return TILING<tiling<TYPE, DIM, 4, SELECTS>>;
}

template <bool SELECTS, fm_dtype TYPE>
fm_indexer_tiling tiling_by_dim(const fm_indexer_problem &p) {
  if (p.dim == 32)
    return tiling_by_heads<SELECTS, TYPE, 32>(p.heads);
  if (p.dim == 64)
    return tiling_by_heads<SELECTS, TYPE, 64>(p.heads);
  return tiling_by_heads<SELECTS, TYPE, 128>(p.heads);
}

template <bool SELECTS> fm_indexer_tiling tiling_for(const fm_indexer_problem &p) {
  return p.q.dtype == FM_E4M3 ? tiling_by_dim<SELECTS, FM_E4M3>(p)
                              : tiling_by_dim<SELECTS, FM_BF16>(p);
}

const char *cannot_implement(const void *problem) {
  const fm_indexer_problem &p = *(const fm_indexer_problem *)problem;
  if (p.dim != 32 && p.dim != 64 && p.dim != 128)
    return "D of 32, 64 or 128";
  if (p.heads > 4 * LANE_HEADS)
    return "H of at most 128";
  if (!fm_rows_aligned(&p.q, 2, 16))
    return "the rows of q aligned to 16 bytes";
  return fm_tma_can_address(p.k) ? nullptr
                                 : "the rows of k aligned to 16 bytes, in ascending order";
}

/* cp.async cannot convert, so 16-bit scales are first widened into the workspace. */
bool has_narrow_scales(const fm_indexer_problem &p) { return p.k_scale.element_size == 2; }

__global__ __launch_bounds__(THREADS) void widen(const fm_view scales, const int keys, float *to) {
  if (const int key = (int)(blockIdx.x * THREADS + threadIdx.x); key < keys)
    to[key] = fm_float_or(&scales, key, 0, 1);
}

template <bool SELECTS> size_t own_bytes(const fm_indexer_problem &p, const fm_exec *exec) {
  const size_t bytes = SELECTS ? fm_indexer_topk_bytes(p, tiling_for<true>(p), exec) : 0;
  return (size_t)fm_round_up((int64_t)bytes, FM_WORKSPACE_ALIGNMENT);
}

template <bool SELECTS> size_t workspace(const void *problem, const fm_exec *exec) {
  const fm_indexer_problem &p = *(const fm_indexer_problem *)problem;
  return own_bytes<SELECTS>(p, exec) + (has_narrow_scales(p) ? p.keys * sizeof(float) : 0);
}

/* Top-k over all the scores, in the lists' workspace. Its x has no data if that is not the way. */
fm_topk_problem selection_among_scores(const fm_indexer_problem &p, const fm_exec *exec) {
  fm_topk_problem selection = {};
  selection.starts = p.starts;
  selection.ends = p.ends;
  selection.indices = p.indices;
  selection.rows = p.queries;
  selection.width = selection.longest = p.keys;
  selection.k = p.topk;
  selection.sorted = p.sorted;
  selection.relative = p.relative;
  const int64_t pitch = fm_round_up(p.keys, FM_LINE_BYTES / sizeof(float));
  const bool splits_keys = 2 * fm_ceil_div(p.queries, tiling_for<true>(p).queries) <= exec->num_sms;
  /* Values would show a NaN's payload, which the lists drop. */
  if (!splits_keys || p.values.data || fm_sieve_cannot_implement(selection))
    return selection;
  fm_arena arena = fm_arena_of(exec);
  void *scores = fm_arena_take(&arena, p.queries * pitch, sizeof(float));
  if (fm_arena_bytes(&arena) <= own_bytes<true>(p, exec))
    selection.x = {scores, {pitch, 1}, FM_F32, sizeof(float)};
  return selection;
}

fm_status run_topk(fm_indexer_problem p, const fm_exec *exec) {
  const fm_topk_problem selection = selection_among_scores(p, exec);
  if (!selection.x.data)
    return fm_indexer_run_topk(p, tiling_for<true>(p), exec);
  p.scores = selection.x;
  p.keep_outside = true;
  FM_TRY(fm_indexer_run_scores(p, tiling_for<false>(p), exec));
  return fm_launch_sieve({selection, 0, p.keys, fm_indexer_unscored(&p), p.keys, false}, exec);
}

template <bool SELECTS> fm_status run(const void *problem, const fm_exec *exec) {
  fm_indexer_problem p = *(const fm_indexer_problem *)problem;
  if (has_narrow_scales(p) && p.keys) {
    float *scales = (float *)((char *)exec->context.workspace + own_bytes<SELECTS>(p, exec));
    const dim3 grid((unsigned)fm_ceil_div(p.keys, THREADS));
    FM_TRY(fm_launch(widen, {grid, THREADS, 0}, exec, p.k_scale, p.keys, scales));
    p.k_scale = {scales, {1}, FM_F32, sizeof(float)};
  }
  return SELECTS ? run_topk(p, exec) : fm_indexer_run_scores(p, tiling_for<false>(p), exec);
}

} // namespace

const fm_kernel fm_indexer_scores_sm90 = {"indexer_scores.sm90", FM_BACKEND_SM90, cannot_implement,
                                          workspace<false>, run<false>};
const fm_kernel fm_indexer_topk_sm90 = {"indexer_topk.sm90", FM_BACKEND_SM90, cannot_implement,
                                        workspace<true>, run<true>};
