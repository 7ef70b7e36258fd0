/* Hopper's planning kernel for dense attention: one CTA, bound by the latency of its instructions.
 *
 * A CTA's share is the call's estimated time over their number. Keys are cut into long ranges,
 * which each take a whole share, and a rest. The rests are listed from the longest to the shortest,
 * and one that would start too late for its length is cut into short ranges, as in guided
 * self-scheduling. Ranges depend only on the lengths. Their order and their partials' places depend
 * on atomics too, but those change no result. */
#include "attention/dense/count.cuh"
#include "attention/dense/sm90/plan.cuh"
#include "gpu/launch.cuh"

/* All that the planner knows of a sequence. Lengths are in tiles of keys, and times in
 * microseconds. */
struct fm_dense_allotment {
  fm_dense_sequence sequence;
  int row_tiles; /* of a key head */
  float length;  /* of its longest tile */
  float fill;    /* the mean length over that */
  float step_time;
  float partial_time; /* for one task's to be written */
  int longs, shorts;
  float long_length, short_length;
  int short_class;
  int long_place, short_place; /* in their classes */
  int first_partial;
  int entries_before;
};

namespace {

using allotment = fm_dense_allotment;

constexpr int THREADS = FM_COUNT_THREADS, WARPS = THREADS / FM_WARP_SIZE;
constexpr int CLASSES = FM_WARP_SIZE; /* of tasks, by falling time; the long ones are class 0 */
constexpr int PARTIAL_WAVES = 4;      /* of whole tiles that may leave partials */
constexpr int SPLIT_WAVES = 8;        /* of tasks that splitting may add */
constexpr float TASK_TIME = 2;        /* to start and to end one */
constexpr float COMBINE_TIME = 1.5;
constexpr float WRITTEN_PER_TIME = 40e3, COMBINED_PER_TIME = 22e3; /* bytes, by one SM */
/* A short range takes a CTA's part of so much of the later work and of its own, but at least
 * LEAST_RANGE times its overhead. */
constexpr float LATER_WEIGHT = 0.8f, OWN_WEIGHT = 0.3f, LEAST_RANGE = 3;
constexpr float WORK_UNITS = 0x1p24f;    /* in a call, so that atomics can add them exactly */
constexpr float CACHED_BYTES = 16e6;     /* of keys and values that stay in L2 */
constexpr int COMBINING_LANES = 1 << 14; /* that a sequence should keep busy */

struct planner_job {
  fm_dense_plan plan;
  fm_divisor32 tile_rows, tile_keys;
  int phase_mask; /* 0 if epochs must end at fixed keys, so that a row's bits are its own */
  int batch_log2; /* of the combine */
  float per_cta, per_key;
  float row_time;    /* to write a row of a partial */
  float cached_keys; /* of a sequence, in all heads */
};

struct class_sums {
  int tasks[CLASSES], work[CLASSES]; /* before rests are cut */
  int entries[CLASSES];
  int partials;
};

struct shared_layout {
  allotment allotments[THREADS];
  float2 of_warps[WARPS];
  class_sums sums;
};

FM_DEVICE float ratio(float a, float b) { return a * fm_fast_reciprocal(b); }
FM_DEVICE float root(float x) { return x * rsqrtf(fmaxf(x, 1e-9f)); }

struct planner {
  const fm_dense_problem &p;
  const planner_job &job;
  const fm_dense_plan &plan = job.plan;
  shared_layout &shared = fm_shared<shared_layout>();
  const int count = fm_dense_sequence_count(&p);
  allotment *const allotments = count <= THREADS ? shared.allotments : plan.allotments;
  float share = 0, work_unit = 0;
  int entries = 0;

  __device__ __forceinline__ float tasks_of(const allotment &own) const {
    return (float)(own.row_tiles * p.kv_heads);
  }
  __device__ __forceinline__ int entries_of(const allotment &own) const {
    return own.row_tiles * p.kv_heads >> plan.section_log2;
  }
  __device__ __forceinline__ float work_of(const allotment &own, float length) const {
    return tasks_of(own) * (length * own.fill * own.step_time + TASK_TIME);
  }
  /* What one more range adds to every CTA's time. */
  __device__ __forceinline__ float split_time(const allotment &own) const {
    return (TASK_TIME + own.partial_time * (1 + WRITTEN_PER_TIME / COMBINED_PER_TIME)) *
           tasks_of(own) * job.per_cta;
  }
  __device__ __forceinline__ int class_of(float time) const {
    return CLASSES - 1 - (int)fminf((CLASSES - 2) * root(ratio(time, share)), CLASSES - 2);
  }

  __device__ __forceinline__ void measure(allotment &own, fm_dense_sequence sequence) const {
    const int rows = sequence.queries * plan.group.value;
    const int tile_rows = min(rows, plan.tiling.rows);
    const float keys = (float)sequence.keys;
    const float tile_queries = (float)min(plan.group.quotient(tile_rows) + 1, sequence.queries);
    const float unseen = p.causal ? fminf((float)sequence.queries - tile_queries, keys) / 2 : 0;
    const float reach = (float)p.window + (float)p.window_after + tile_queries;
    /* Rows come by warpgroups, and fewer of those hide less of each other's latency. */
    const float busy =
        0.25f + 0.75f * ratio((float)(tile_rows + 63 & -64), (float)plan.tiling.rows);
    own.sequence = sequence;
    own.row_tiles = job.tile_rows.quotient(rows + plan.tiling.rows - 1);
    own.length = fmaxf(ceilf(fminf(keys, reach) * job.per_key), 1);
    own.fill = fminf(ratio(ceilf((keys - unseen) * job.per_key), own.length), 1);
    own.step_time = fmaxf(plan.tiling.step_time * busy, plan.tiling.least_step_time);
    own.partial_time = (float)tile_rows * job.row_time;
  }

  /* Returns false if q_offsets falls somewhere. */
  __device__ __forceinline__ bool find_share() {
    bool falls = false;
    float work = 0, partials = 0; /* the time of those if shares were of 1 */
#pragma unroll 1
    for (int b = (int)threadIdx.x; b < count; b += THREADS) {
      allotment own;
      const fm_dense_sequence sequence = fm_dense_sequence_at(&p, b);
      falls |= b < p.sequences &&
               fm_length_or(&p.q_offsets, b + 1, p.queries, p.queries) < sequence.first_query;
      measure(own, sequence);
      memcpy(&allotments[b], &own, offsetof(allotment, longs));
      work += work_of(own, own.length);
      partials += work_of(own, own.length) * own.partial_time;
    }
    shared.of_warps[fm_warp_index()] = {fm_warp_reduce(work, fm_plus{}),
                                        fm_warp_reduce(partials, fm_plus{})};
    if (__syncthreads_or(falls))
      return false;
    work = partials = 0;
#pragma unroll
    for (const float2 of_warp : shared.of_warps) {
      work += of_warp.x;
      partials += of_warp.y;
    }
    /* In a small call, the best share takes as long as the combine. */
    share = fmaxf(work * job.per_cta,
                  root(partials * job.per_cta * (WRITTEN_PER_TIME / COMBINED_PER_TIME)));
    work_unit = work / WORK_UNITS;
    return true;
  }

  /* Leaves each rest as one short range. */
  __device__ __forceinline__ void cut_long_ranges(float reluctance) const {
#pragma unroll 1
    for (int b = (int)threadIdx.x; b < count; b += THREADS) {
      allotment own = allotments[b];
      const bool is_whole =
          !(own.length * own.step_time > share + COMBINE_TIME + 2 * split_time(own) * reluctance);
      own.long_length = ceilf(ratio(share, own.step_time));
      own.longs = is_whole ? 0 : (int)ratio(own.length + 0.5f, own.long_length);
      const float rest = fmaxf(own.length - (float)own.longs * own.long_length, 0);
      allotments[b].longs = own.longs;
      allotments[b].long_length = own.long_length;
      allotments[b].short_length = rest;
      const int rest_class = allotments[b].short_class = class_of(rest * own.step_time);
      const int tasks = own.row_tiles * p.kv_heads;
      if (own.longs)
        atomicAdd(&shared.sums.tasks[0], tasks * own.longs);
      if (rest > 0) {
        atomicAdd(&shared.sums.tasks[rest_class], tasks);
        atomicAdd(&shared.sums.work[rest_class], (int)ratio(work_of(own, rest), work_unit));
      }
    }
    __syncthreads();
  }

  /* How many ranges sequence b's rest should become. Its class and those before it have `tasks`,
   * and those after it have `work`. Within a class, it pretends that sequences go by number. */
  __device__ __forceinline__ int count_shorts(const allotment &own, int b, int tasks, int work,
                                              float reluctance) const {
    const class_sums &sums = shared.sums;
    const float later = ratio((float)(count - 1 - b), (float)count);
    const float own_work = work_of(own, own.short_length);
    const float rank = (float)tasks - later * ((float)sums.tasks[own.short_class] - tasks_of(own));
    const float after = (float)work * work_unit +
                        later * ((float)sums.work[own.short_class] * work_unit - own_work);
    const float guided = ratio(LATER_WEIGHT * after + OWN_WEIGHT * own_work,
                               (float)max(plan.ctas - sums.tasks[0], 1));
    const float time = own.short_length * own.step_time;
    const float wanted =
        ceilf(ratio(time, fmaxf(guided, LEAST_RANGE * (TASK_TIME + own.partial_time))));
    /* Under a causal mask, the tiles that come last are short already. */
    const float worthwhile = root(ratio(time * (2 * own.fill - 1), split_time(own) * reluctance));
    return rank > (float)plan.ctas
               ? max((int)fminf(fminf(wanted, own.short_length), fmaxf(worthwhile, 1)), 1)
               : 1;
  }

  /* Also gives out the partials. Returns false if there is not room for all. */
  __device__ __forceinline__ bool cut_rests(float reluctance) {
    class_sums &sums = shared.sums;
    const int tasks_through = fm_warp_scan(sums.tasks[fm_lane()]);
    const int work_after = fm_warp_sum(sums.work[fm_lane()]) - fm_warp_scan(sums.work[fm_lane()]);
    bool overflows = false;
    int64_t done = 0; /* the combine's warps, above the entries */
#pragma unroll 1
    for (int b = (int)threadIdx.x; b - (int)threadIdx.x < count; b += THREADS) {
      allotment own = allotments[min(b, count - 1)];
      const int tasks = fm_shuffle(tasks_through, own.short_class);
      const int work = fm_shuffle(work_after, own.short_class);
      own.shorts = own.short_length > 0 ? count_shorts(own, b, tasks, work, reluctance) : 0;
      const int splits = own.longs + own.shorts;
      const int rows = splits > 1 ? own.sequence.queries * p.heads : 0;
      const int lanes = min(rows, plan.partial_room) * (p.value_dim / FM_COMBINED_COLUMNS);
      const int ways_log2 = min(min(32 - __clz((splits - 1) >> job.batch_log2), 5),
                                max(__clz(lanes) - __clz(COMBINING_LANES), 0));
      const int64_t warps = ((lanes << ways_log2) + FM_WARP_SIZE - 1) / FM_WARP_SIZE;
      const auto [before, total] =
          fm_scan_cta(b < count ? (warps << 32) + entries_of(own) * splits : 0, fm_plus{});
      if (b < count) {
        allotment &to = allotments[b];
        own.first_partial = rows ? atomicAdd(&sums.partials, rows * splits) : 0;
        overflows |= own.first_partial + (int64_t)rows * splits > plan.partial_room;
        to.first_partial = own.first_partial;
        to.shorts = own.shorts;
        to.short_length = own.short_length = ratio(own.short_length, (float)max(own.shorts, 1));
        to.short_class = own.short_class = class_of(own.short_length * own.step_time);
        to.long_place = own.longs ? atomicAdd(&sums.entries[0], entries_of(own) * own.longs) : 0;
        to.short_place = atomicAdd(&sums.entries[own.short_class], entries_of(own) * own.shorts);
        to.entries_before = (int)(done + before);
        plan.warps_before[b] = (int)((done + before) >> 32);
        plan.shares[b] = {own.sequence.first_query, rows, own.first_partial, (int16_t)splits,
                          (int16_t)ways_log2};
      }
      done += total;
    }
    entries = (int)done;
    if (threadIdx.x == 0)
      plan.warps_before[count] = (int)(done >> 32);
    return !__syncthreads_or(overflows) && entries <= plan.task_room;
  }

  /* The task of a tile of rows and a range, for the first key head of a section. */
  __device__ __forceinline__ fm_dense_task task_of(const allotment &own, int section, int range,
                                                   int row_tile) const {
    const fm_dense_sequence &sequence = own.sequence;
    const int splits = own.longs + own.shorts;
    const int first_row = row_tile * plan.tiling.rows;
    const int rows = min(plan.tiling.rows, sequence.queries * plan.group.value - first_row);
    const int first_query = plan.group.quotient(first_row);
    const fm_key_range first = fm_dense_visible(&p, &sequence, first_query);
    const fm_key_range last =
        fm_dense_visible(&p, &sequence, plan.group.quotient(first_row + rows - 1));
    const auto tiles_to = [&](int key) {
      return job.tile_keys.quotient(key + plan.tiling.keys - 1);
    };
    const int begin = job.tile_keys.quotient(first.begin);
    const int length = max(tiles_to(last.end) - begin, 0);
    /* A shorter tile's ranges shrink with it. */
    const auto start_of = [&](int number) {
      const float start = fmaf((float)min(number, own.longs), own.long_length,
                               (float)max(number - own.longs, 0) * own.short_length);
      const int scaled = __float2int_rn(start * ratio((float)length, own.length));
      return begin + (number == splits ? length : min(scaled, length));
    };
    const int from = start_of(range), to = start_of(range + 1);
    const int first_tile = to > from ? from : tiles_to(sequence.keys); /* past the keys */
    const int end_tile = first_tile + max(to - from, 1);
    return {sequence,
            section << plan.section_log2,
            first_query,
            first_row - first_query * plan.group.value,
            (int16_t)rows,
            0,
            first_tile,
            end_tile,
            end_tile,
            tiles_to(last.begin),
            job.tile_keys.quotient(first.end),
            splits > 1 ? own.first_partial + range * sequence.queries * p.heads : -1,
            entries <= plan.ctas >> plan.section_log2,
            (int16_t)(first_tile & job.phase_mask)};
  }

  /* Within a range, tasks go from the last rows to the first, so that the shortest come last. If
   * L2 cannot hold all heads' keys, the sections take turns. */
  __device__ __forceinline__ void list_tasks() const {
    const int of_class = shared.sums.entries[fm_lane()];
    const int class_start = fm_warp_scan(of_class) - of_class;
    const int sections = p.kv_heads >> plan.section_log2;
#pragma unroll 1
    for (int entry = (int)threadIdx.x; entry - fm_lane() < entries; entry += THREADS) {
      int b = 0;
#pragma unroll 1
      for (int step = 1 << (31 - __clz(count)); step > 0; step >>= 1)
        b += b + step < count && allotments[b + step].entries_before <= entry ? step : 0;
      const allotment own = allotments[b];
      const int short_start = fm_shuffle(class_start, own.short_class);
      if (entry >= entries)
        break;
      const uint32_t number = entry - own.entries_before;
      const int turn = (int)(number / own.row_tiles), tile = (int)(number % own.row_tiles);
      const int range = sections == 1 ? turn : (int)((uint32_t)turn / sections);
      const int section = turn - range * sections;
      const bool is_long = range < own.longs;
      const int in_kind = (is_long ? range : range - own.longs) * own.row_tiles + tile;
      const int place =
          own.row_tiles == 1 || (float)own.sequence.keys < job.cached_keys
              ? in_kind * sections + section
              : in_kind + section * (is_long ? own.longs : own.shorts) * own.row_tiles;
      plan.tasks[(is_long ? own.long_place : short_start + own.short_place) + place] =
          task_of(own, section, range, own.row_tiles - 1 - tile);
    }
  }
};

/* A CTA claims one task too many, or gets none at all. */
constexpr __host__ __device__ int ending_entries(const fm_dense_plan &plan) {
  return (plan.ctas >> plan.section_log2) + 2;
}

__global__ __launch_bounds__(THREADS, 1) void plan_tasks(fm_dense_problem p,
                                                         const __grid_constant__ planner_job job,
                                                         const fm_dense_work fixup) {
  fm_prefetch_lengths(p);
  fm_grid_dependency_sync();
  if (blockIdx.x) {
    fm_order_offsets(p, fixup.q_offsets);
    return fm_count_dense_units(p, fixup);
  }
  /* Loads that wait for one another would each go to L2. */
  for (const fm_view &view : {p.key_lengths, p.key_offsets})
    if (view.data && (int)threadIdx.x < p.sequences)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(fm_at(&view, threadIdx.x, 0)));

  const fm_dense_plan &plan = job.plan;
  planner own = {p, job};
  const auto clear_sums = [&] {
    if (threadIdx.x < sizeof(class_sums) / sizeof(int))
      ((int *)&own.shared.sums)[threadIdx.x] = 0;
  };
  clear_sums();
  while (__builtin_expect(!own.find_share(), 0))
    fm_order_offsets(p, plan.q_offsets);
  for (float reluctance = plan.partial_room ? 1 : INFINITY;; reluctance *= 3) {
    own.cut_long_ranges(reluctance);
    if (__builtin_expect(own.cut_rests(reluctance), 1))
      break;
    clear_sums();
    __syncthreads();
  }
  own.list_tasks();
#pragma unroll 1
  for (int i = THREADS - 1 - (int)threadIdx.x; i < ending_entries(plan); i += THREADS)
    plan.tasks[own.entries + i] = {};
  if (threadIdx.x == 0)
    *plan.next_task = plan.ctas;
}

} // namespace

fm_dense_plan fm_reserve_dense_plan(const fm_dense_problem &p, fm_dense_tiling tiling,
                                    const fm_exec *exec, fm_arena *arena) {
  const int64_t count = fm_dense_sequence_count(&p);
  const int64_t rows = (int64_t)p.queries * p.heads;
  const int64_t most_splits =
      fm_min(fm_ceil_div(fm_dense_most_keys(&p), tiling.keys), 2 * exec->num_sms);
  fm_dense_plan plan = {};
  plan.tiling = tiling;
  plan.group = fm_divisor32::of(p.heads / p.kv_heads);
  plan.section_log2 = __builtin_ctz(p.kv_heads | 4);
  plan.ctas = exec->num_sms;
  if (!p.batch_invariant && most_splits > 1)
    plan.partial_room =
        (int32_t)fm_min(rows * most_splits, PARTIAL_WAVES * plan.ctas * tiling.rows);
  const int64_t tiles = fm_min(rows / tiling.rows + count * p.kv_heads, rows);
  plan.task_room = (int32_t)((tiles + SPLIT_WAVES * plan.ctas) >> plan.section_log2);
  const auto take = [&](auto *&array, int64_t size) {
    array = (std::remove_reference_t<decltype(array)>)fm_arena_take(arena, size, sizeof *array);
  };
  take(plan.next_task, 1);
  take(plan.tasks, plan.task_room + ending_entries(plan));
  take(plan.shares, count);
  take(plan.warps_before, count + 1);
  take(plan.allotments, count > THREADS ? count : 0);
  take(plan.q_offsets, count);
  take(plan.stats, plan.partial_room);
  char *partials =
      (char *)fm_arena_take(arena, (int64_t)plan.partial_room * p.value_dim + FM_LINE_BYTES,
                            fm_dtype_size(tiling.partial_type));
  plan.partials =
      partials + (0 - (uintptr_t)partials) % FM_LINE_BYTES; /* the combine discards lines */
  return plan;
}

fm_status fm_plan_dense_tasks(const fm_dense_problem &p, const fm_dense_plan &plan,
                              const fm_dense_work &fixup, const fm_exec *exec) {
  const fm_dense_tiling &tiling = plan.tiling;
  const planner_job job = {
      plan,
      fm_divisor32::of(tiling.rows),
      fm_divisor32::of(tiling.keys),
      p.batch_invariant ? 0 : FM_DENSE_EPOCH / tiling.keys - 1,
      fm_bits_to_hold(fm_combined_batch(tiling.partial_type)),
      1 / (float)plan.ctas,
      1 / (float)tiling.keys,
      (float)(p.value_dim * fm_dtype_size(tiling.partial_type)) / WRITTEN_PER_TIME,
      CACHED_BYTES / (float)(p.kv_heads * (p.dim + p.value_dim) * p.k.element_size)};
  return fm_launch(plan_tasks, {dim3(fixup.starts ? 2 : 1), THREADS, sizeof(shared_layout), true},
                   exec, p, job, fixup);
}
