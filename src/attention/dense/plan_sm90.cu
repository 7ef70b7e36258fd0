/* Hopper's planning and combine kernels for dense attention. The planner estimates the time for 32
 * limits on a task's keys, one in each lane, and takes the best. Both are bound by latency. */
#include "attention/dense/combine.cuh"
#include "attention/dense/count.cuh"
#include "attention/dense/sm90/plan.cuh"
#include "gpu/launch.cuh"
#include "sm90/sync.cuh"

namespace {

constexpr int THREADS = FM_COUNT_THREADS, WARPS = THREADS / FM_WARP_SIZE;
constexpr int LISTING_CTAS = 4; /* each finds the same plan, and lists a share of its tasks */
constexpr int SECTION = 4;
constexpr int MOST_WAVES = 4;                  /* of whole tiles that may leave partials */
constexpr float TASK_TIME = 1.5;               /* microseconds to start and to end one */
constexpr float PARTIAL_BYTES_PER_TIME = 12e3; /* for an SM to write, and to read back */
constexpr float COMBINE_TIME = 1;

/* A sequence's work, if it is not split. */
struct alignas(16) demand {
  float tasks, rows;
  float longest, mean; /* of its tasks, in tiles of keys */

  __device__ __forceinline__ int splits(float limit) const {
    return max(__float2int_ru(longest * __frcp_rd(limit)), 1);
  }
};

FM_DEVICE int row_tiles(const fm_dense_plan &plan, const fm_dense_sequence &sequence) {
  return (int)((uint32_t)(sequence.queries * plan.group + plan.tiling.rows - 1) / plan.tiling.rows);
}

FM_DEVICE demand demand_of(const fm_dense_problem &p, const fm_dense_plan &plan,
                           const fm_dense_sequence &sequence) {
  const float tile_queries = (float)min(plan.tiling.rows / plan.group + 1, sequence.queries);
  const float per_key = 1 / (float)plan.tiling.keys;
  const float keys = (float)sequence.keys;
  const float unseen = p.causal ? fminf((float)sequence.queries - tile_queries, keys) / 2 : 0;
  const float reach = (float)p.window + (float)p.window_after + tile_queries;
  const float longest = sequence.queries ? ceilf(fminf(keys, reach) * per_key) : 0;
  return {(float)(row_tiles(plan, sequence) * p.kv_heads), (float)(sequence.queries * p.heads),
          longest, fminf(longest, ceilf((keys - unseen) * per_key))};
}

/* What one limit leads to. */
struct alignas(16) outcome {
  float tasks, partials;
  float longest, mean; /* the largest of any sequence */

  __device__ __forceinline__ void add(outcome more) {
    *this = {tasks + more.tasks, partials + more.partials, fmaxf(longest, more.longest),
             fmaxf(mean, more.mean)};
  }
};

struct shared_layout {
  demand demands[THREADS];
  outcome outcomes[WARPS][FM_WARP_SIZE];
  fm_dense_share shares[THREADS]; /* the plan's own, if they all fit */
  int32_t tasks_before[THREADS];
};

/* In tiles of keys. Lane 0 splits nothing, and the others step round an equal share. */
FM_DEVICE float choose_limit(const fm_dense_problem &p, const fm_dense_plan &plan, float work) {
  auto &shared = fm_shared<shared_layout>();
  const int count = fm_dense_sequence_count(&p);
  const float ctas = (float)plan.ctas;
  const float rank = (float)(20 - fm_lane());
  const float limit = fm_lane() ? fmaxf(ceilf(work / ctas * exp2f(rank / (rank > 0 ? 14 : 5))),
                                        fmaxf(ceilf(rank / 3), 1))
                                : 0x1p30f;
  outcome own = {};
#pragma unroll 1
  for (int first = 0; first < count; first += THREADS) {
    if (count > THREADS) {
      __syncthreads();
      if (const int b = first + (int)threadIdx.x; b < count)
        shared.demands[threadIdx.x] = demand_of(p, plan, plan.shares[b].sequence);
      __syncthreads();
    }
#pragma unroll 2
    for (int i = fm_warp_index(); i < min(count - first, THREADS); i += WARPS) {
      const demand whole = shared.demands[i];
      const float splits = (float)whole.splits(limit);
      own.add({whole.tasks * splits, splits > 1 ? whole.rows * splits : 0,
               ceilf(__fdividef(whole.longest, splits) - 0.01f), __fdividef(whole.mean, splits)});
    }
  }
  shared.outcomes[fm_warp_index()][fm_lane()] = own;
  __syncthreads();
  own = {};
#pragma unroll
  for (const auto &of_warp : shared.outcomes)
    own.add(of_warp[fm_lane()]);

  const float step = plan.tiling.step_time;
  const float longest = own.longest * step + TASK_TIME;
  const float waves = ceilf(own.tasks / ctas) * longest;
  const float spread = (work * step + own.tasks * TASK_TIME) / ctas + own.mean * step / 2;
  const float row_bytes = (float)(p.value_dim * (plan.tiling.partial_type == FM_F32 ? 4 : 2));
  const float time =
      fmaxf(longest, fminf(waves, spread)) + (own.partials > 0 ? COMBINE_TIME : 0) +
      own.partials * row_bytes / (PARTIAL_BYTES_PER_TIME * fminf(own.tasks + 1, ctas));
  /* Sums this small are exact. */
  const uint32_t best = fm_warp_min(
      own.partials <= (float)plan.partial_room ? (fm_bits_of(time) & ~31u) | fm_lane() : ~0u);
  return fm_shuffle(limit, (int)(best % 32));
}

FM_DEVICE void list_tasks(const fm_dense_problem &p, fm_dense_plan plan, int total) {
  if (fm_dense_sequence_count(&p) <= THREADS) {
    plan.shares = fm_shared<shared_layout>().shares;
    plan.tasks_before = fm_shared<shared_layout>().tasks_before;
  }
#pragma unroll 1
  for (int number = (int)(threadIdx.x * gridDim.x + blockIdx.x); number < total;
       number += THREADS * (int)gridDim.x) {
    int b = 0;
#pragma unroll 1
    for (int end = fm_dense_sequence_count(&p); end - b > 1;) {
      const int middle = b + (end - b) / 2;
      (plan.tasks_before[middle] <= number ? b : end) = middle;
    }
    plan.tasks[number] = fm_dense_task_at(p, plan, plan.tiling.rows, plan.tiling.keys, b, number);
  }
  if (threadIdx.x == 0)
    plan.tasks[total].end_tile = 0;
}

__global__ __launch_bounds__(THREADS) void plan_tasks(fm_dense_problem p, const fm_dense_plan plan,
                                                      const fm_dense_work fixup) {
  fm_prefetch_lengths(p);
  fm_grid_dependency_sync();
  const bool is_for_fixup = blockIdx.y;
  fm_order_offsets(p, is_for_fixup ? fixup.q_offsets : plan.q_offsets);
  if (is_for_fixup)
    return fm_count_dense_units(p, fixup);

  const int count = fm_dense_sequence_count(&p);
  const int thread = (int)threadIdx.x;
  auto &shared = fm_shared<shared_layout>();
  fm_dense_sequence sequence = {};
  demand own = {};
  float work = 0;
#pragma unroll 1
  for (int b = thread; b < count; b += THREADS) {
    plan.shares[b].sequence = sequence = fm_dense_sequence_at(&p, b);
    shared.demands[thread] = own = demand_of(p, plan, sequence);
    work += own.tasks * own.mean;
  }
  work = fm_scan_cta(work, fm_plus{}).total;
  const float limit = choose_limit(p, plan, work);

  int64_t sums[2] = {}; /* the tasks; and the combine's slices above their partials */
#pragma unroll 1
  for (int b = thread; b - thread < count; b += THREADS) {
    if (count > THREADS) {
      sequence = b < count ? plan.shares[b].sequence : fm_dense_sequence{};
      own = demand_of(p, plan, sequence);
    }
    const int splits = own.splits(limit);
    const int64_t rows = splits > 1 ? sequence.queries * p.heads : 0;
    const int across = plan.tiling.partial_type == FM_F32
                           ? fm_dense_slices<FM_F32>(p, splits).across
                           : fm_dense_slices<FM_BF16>(p, splits).across;
    int64_t before[2];
#pragma unroll 1
    for (int i = 0; i < 2; i++) {
      const auto scanned = fm_scan_cta<int64_t>(i ? (rows * across << 32) + rows * splits
                                                  : row_tiles(plan, sequence) * p.kv_heads * splits,
                                                fm_plus{});
      (i ? before[1] : before[0]) = (i ? sums[1] : sums[0]) + scanned.before;
      (i ? sums[1] : sums[0]) += scanned.total;
    }
    if (b < count) {
      plan.shares[b].splits = splits;
      plan.shares[b].first_partial = (int32_t)before[1];
      plan.tasks_before[b] = (int32_t)before[0];
      plan.slices_before[b] = (int32_t)(before[1] >> 32);
      shared.shares[thread] = {sequence, splits, (int32_t)before[1]};
      shared.tasks_before[thread] = (int32_t)before[0];
    }
  }
  __syncthreads();
  if (thread == 0) {
    plan.tasks_before[count] = (int32_t)sums[0];
    plan.slices_before[count] = (int32_t)(sums[1] >> 32);
    *plan.next_task = plan.ctas;
  }
  if (plan.tasks)
    list_tasks(p, plan, (int)sums[0]);
}

template <fm_dtype TYPE>
__global__ __launch_bounds__(THREADS,
                             3) void combine_tasks(const __grid_constant__ fm_dense_problem p,
                                                   const __grid_constant__ fm_dense_plan plan) {
  fm_launch_dependents();
  const int total = __ldcg(&plan.slices_before[fm_dense_sequence_count(&p)]);
#pragma unroll 1
  for (int number = fm_warp_index() * (int)gridDim.x + (int)blockIdx.x; number < total;
       number += (int)gridDim.x * WARPS) {
    const int b = fm_dense_sequence_of(p, plan.slices_before, number);
    const fm_dense_share share = plan.shares[b];
    const fm_dense_slices<TYPE> slices(p, share.splits);
    const uint32_t own = number - plan.slices_before[b];
    const uint32_t row = own / slices.across;
    const int query = share.sequence.first_query + (int)(row / p.heads),
              head = (int)(row % p.heads);
    const int first = share.first_partial + (int)row, apart = share.sequence.queries * p.heads;
    fm_grid_dependency_wait();
    slices.combine(p, query, head, (int)(own % slices.across), {0, share.splits - 1}, plan.partials,
                   plan.stats, [&](int split, bool) { return first + split * apart; });
  }
  fm_grid_dependency_wait(); /* the next kernel waits for this one alone */
}

} // namespace

fm_dense_plan fm_reserve_dense_plan(const fm_dense_problem &p, fm_dense_tiling tiling,
                                    const fm_exec *exec, fm_arena *arena) {
  const int64_t count = fm_dense_sequence_count(&p);
  const int64_t rows = (int64_t)p.queries * p.heads;
  const int64_t splits = fm_min(fm_ceil_div(fm_dense_most_keys(&p), tiling.keys), exec->num_sms);
  fm_dense_plan plan = {};
  plan.tiling = tiling;
  plan.group = p.heads / p.kv_heads;
  plan.section = p.kv_heads % SECTION ? p.kv_heads : SECTION;
  plan.ctas = exec->num_sms;
  if (!p.batch_invariant && splits > 1)
    plan.partial_room = (int32_t)fm_min(rows * splits, MOST_WAVES * plan.ctas * tiling.rows);
  const auto take = [&](auto *&array, int64_t size) {
    array = (std::remove_reference_t<decltype(array)>)fm_arena_take(arena, size, sizeof *array);
  };
  take(plan.next_task, 1);
  take(plan.q_offsets, count);
  take(plan.shares, count);
  take(plan.tasks_before, count + 1);
  take(plan.slices_before, count + 1);
  take(plan.stats, plan.partial_room);
  plan.partials = fm_arena_take(arena, (int64_t)plan.partial_room * p.value_dim,
                                fm_dtype_size(tiling.partial_type));
  if (tiling.lists_tasks) /* a split task has at least a query's rows, or one tile's */
    take(plan.tasks, rows / tiling.rows + count * p.kv_heads + 1 +
                         2 * plan.partial_room / fm_min(plan.group, tiling.rows));
  return plan;
}

fm_status fm_plan_dense_tasks(const fm_dense_problem &p, const fm_dense_plan &plan,
                              const fm_dense_work &fixup, const fm_exec *exec) {
  return fm_launch(plan_tasks,
                   {dim3(plan.tasks ? LISTING_CTAS : 1, fixup.starts ? 2 : 1), THREADS,
                    sizeof(shared_layout), true},
                   exec, p, plan, fixup);
}

fm_status fm_combine_dense_tasks(const fm_dense_problem &p, const fm_dense_plan &plan,
                                 const fm_exec *exec) {
  if (!plan.partial_room)
    return FM_OK;
  const int64_t ctas = fm_min(fm_ceil_div(plan.partial_room, WARPS), 3 * plan.ctas);
  return fm_launch(plan.tiling.partial_type == FM_F32 ? combine_tasks<FM_F32>
                                                      : combine_tasks<FM_BF16>,
                   {dim3((unsigned)ctas), THREADS, 0, true}, exec, p, plan);
}
