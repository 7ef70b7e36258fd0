/* With few heads, a row costs more to move than to multiply. So neighbouring queries fill one tile
 * of 64 heads and gather the union of their lists once, each masking what it does not list. Whether
 * that pays depends on the lists, so one kernel finds the unions, and the next runs the whole call
 * in groups if it does, or leaves it to the kernel for single queries. */
#define FM_USUAL_TYPES /* the unions have them, whatever the call's */
#include "attention/sparse/grouped.cuh"
#include "attention/sparse/sm90/attend.cuh"
#include "gpu/launch.cuh"

namespace {

constexpr int TILE = 64;
/* A CTA's steps from which finding the unions costs little, and from which it pays if the slots are
 * so few that the lists must overlap. */
constexpr int64_t LEAST_STEPS = 56, LEAST_OVERLAPPING_STEPS = 40;
constexpr int64_t MOST_ENTRIES = 1 << 27; /* which bounds the workspace */

/* In tenths of a step of the tile of 64 heads. */
constexpr int TOGETHER_STEP = 10, TOGETHER_QUERY = 15;
constexpr int FEW_STEP = 6, HALF_TILE_STEP = 9, APART_QUERY = 9;

struct grouped_job {
  job together;
  fm_unions unions;
  int32_t apart_step;
  int32_t *chosen;
};

/* The same answer in every CTA. */
FM_DEVICE bool grouping_pays(const fm_unions &unions, int apart_step) {
  int gain = 0;
  bool fails = false;
#pragma unroll 4
  for (int group = (int)threadIdx.x; group < unions.groups; group += THREADS) {
    const fm_group_steps steps = unions.steps[group];
    gain += steps.apart * apart_step + unions.group_size * APART_QUERY -
            steps.together * TOGETHER_STEP - TOGETHER_QUERY;
    fails |= steps.together == FM_NO_UNION;
  }
  int *partials = &fm_shared<int>(); /* the first stage, which is not yet in use */
  fm_group_scan(fm_cta<THREADS>{}, gain, partials);
  const int total = fm_group_total(fm_cta<THREADS>{}, partials); /* by all of a warp's lanes */
  return !__syncthreads_or(fails || total <= 0);
}

template <int DIM>
__global__ __launch_bounds__(THREADS, 1) void attend(const __grid_constant__ grouped_job work) {
  init_barriers<qk_group_of<DIM, TILE, UNION_ROWS>>();
  fm_grid_dependency_sync();
  const bool pays = grouping_pays(work.unions, work.apart_step);
  if (blockIdx.x == 0 && threadIdx.x == 0)
    *work.chosen = pays;
  if (fm_uniform(pays))
    run_cta<DIM, TILE, UNION_ROWS>(work.together);
}

/* Whether heads are evenly spaced across queries too. */
bool can_regroup(const fm_view &view, int heads) {
  return heads == 1 || view.stride[0] == heads * view.stride[1];
}

/* The problem whose queries are p's groups. */
fm_sparse_problem regroup(fm_sparse_problem p, const fm_unions &unions) {
  for (fm_view *view : {&p.q, &p.out, &p.lse, &p.max_logits}) {
    view->stride[1] = view->stride[0] / p.heads;
    view->stride[0] *= unions.group_size;
  }
  p.queries = unions.groups;
  p.heads *= unions.group_size;
  if (p.sink.data)
    p.sink = {unions.sink, {1}, FM_F32, sizeof(float)};
  fm_sparse_list &list = p.lists[0];
  list.entries = unions.masks.steps * FM_STEP;
  list.indices = {unions.slots, {list.entries, 1}, FM_I32, sizeof(int32_t)};
  list.lengths = {unions.lengths, {1}, FM_I32, sizeof(int32_t)};
  p.lists[1] = {};
  return p;
}

grouped_job plan(const fm_sparse_problem &p, const fm_exec *exec, fm_arena *arena) {
  grouped_job work = {};
  work.unions = fm_plan_unions(p, (int)fm_min(TILE / p.heads, FM_MAX_GROUP), arena);
  work.chosen = (int32_t *)fm_arena_take(arena, 1, sizeof(int32_t));
  work.together = plan_job(regroup(p, work.unions), TILE, exec, arena);
  work.apart_step = p.heads <= FM_TILE ? FEW_STEP : HALF_TILE_STEP;
  work.together.masks = work.unions.masks;
  work.together.split.absent_heads =
      (work.unions.groups * work.unions.group_size - p.queries) * p.heads;
  return work;
}

} // namespace

bool fm_might_group(const fm_sparse_problem &p, const fm_exec *exec) {
  const fm_sparse_list &list = p.lists[0];
  if (p.batch_invariant || 2 * p.heads > TILE || list.cache.codes || p.lists[1].entries)
    return false;
  for (const fm_view *view : {&p.q, &p.out, &p.lse, &p.max_logits})
    if (!can_regroup(*view, p.heads))
      return false;
  const int64_t steps = fm_ceil_div(fm_min(list.entries, list.cache.slots), FM_STEP);
  const int64_t least = list.cache.slots <= list.entries ? LEAST_OVERLAPPING_STEPS : LEAST_STEPS;
  return p.queries * steps >= least * exec->num_sms && list.entries <= FM_MAX_UNION &&
         p.queries * fm_round_up(list.entries, FM_STEP) <= MOST_ENTRIES;
}

void fm_reserve_for_groups(const fm_sparse_problem &p, const fm_exec *exec, fm_arena *arena) {
  plan(p, exec, arena);
}

fm_status fm_attend_if_grouping_pays(const fm_sparse_problem &p, const fm_exec *exec,
                                     fm_arena *arena, fm_grouping *grouping) {
  grouped_job work = plan(p, exec, arena);
  *grouping = {{work.together.p, work.together.split}, work.chosen};
  FM_TRY(fm_find_unions(p, work.unions, exec));
  return fm_launch(p.dim == 576 ? attend<576> : attend<512>,
                   {work.together.split.ctas, THREADS, FM_SM90_SHARED_BYTES, true}, exec, work);
}
