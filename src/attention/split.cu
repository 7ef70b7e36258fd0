#include "attention/softmax.cuh"
#include "gpu/launch.cuh"
#include "gpu/packet.cuh"

namespace {

constexpr int MERGE_COST = 3;     /* in steps */
constexpr int MAX_ROUNDS = 8;     /* with more queries than this for each worker, they even out */
constexpr int MAX_WORKERS = 256;  /* times MAX_STEPS fits 32 bits */
constexpr int MAX_STEPS = 1 << 23;
constexpr int OWN_COLUMNS = 4;
constexpr int THREADS = 256;
constexpr int BATCH = 4; /* parts that a lane reads at a time */

bool should_cut(const fm_sparse_problem &p, int64_t workers) {
  const int64_t steps = fm_most_steps(&p);
  const int64_t rounds = fm_ceil_div(p.queries, workers);
  if (p.batch_invariant || rounds > MAX_ROUNDS || p.queries * steps > MAX_STEPS)
    return false;
  const bool ragged = p.lists[0].lengths.dtype || p.lists[1].lengths.dtype;
  return (ragged && steps > 3 * MERGE_COST) ||
         rounds * steps > fm_ceil_div(p.queries * steps, workers) + MERGE_COST;
}

/* A few workers fewer, if equal queries then start where stretches do: that makes fewer parts. */
int64_t aligned_workers(int64_t queries, int64_t workers) {
  const int64_t rounds = fm_ceil_div(queries, workers);
  const int64_t aligned = rounds == 1            ? workers / queries * queries
                          : queries % rounds == 0 ? queries / rounds
                                                  : 0;
  return 10 * aligned >= 9 * workers ? aligned : workers;
}

/* SHARERS lanes of a wave have the same four columns of one head, and divide the parts among them. */
template <int SHARERS>
__global__ __launch_bounds__(THREADS) void merge(const fm_sparse_problem p, const fm_split split) {
  constexpr int SPAN = FM_WAVE / SHARERS;
  const int wave = (int)blockIdx.x * (THREADS / FM_WAVE) + fm_wave_index();
  const int offset = (wave * SPAN + fm_lane() % SPAN) * OWN_COLUMNS;
  const int own_head = offset / FM_PART_COLUMNS & (split.tile_heads - 1);
  const int head = (int)blockIdx.y * split.tile_heads + own_head;
  const int column =
      offset / FM_PART_COLUMNS / split.tile_heads * FM_PART_COLUMNS + offset % FM_PART_COLUMNS;
  const bool exists = head < p.heads && column < p.value_dim;
  STAMP(split, 20);
  fm_await_predecessor();
  STAMP(split, 21);
  const fm_spanning_query span = split.spanning[blockIdx.z];
  if (span.first_worker == span.last_worker)
    return;

  fm_online_softmax softmax;
  float sum[OWN_COLUMNS] = {};
  const auto move_to = [&](float largest) {
    const float kept = softmax.move_to(largest);
#pragma unroll
    for (float &value : sum)
      value *= kept;
  };
  for (int first = span.first_worker + fm_lane() / SPAN; exists && first <= span.last_worker;
       first += SHARERS * BATCH) {
    fm_part_stats stats[BATCH];
    fm_packet<OWN_COLUMNS, float> sums[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const int worker = first + i * SHARERS;
      const int part = split.part(worker, (int)blockIdx.y, worker == span.first_worker);
      stats[i] = {-INFINITY, -INFINITY, 0};
      if (worker <= span.last_worker) {
        stats[i] = split.stats[part * split.tile_heads + own_head];
        sums[i] = sums->template load<true>(split.sum_at(part, 0, 0) + offset, OWN_COLUMNS);
      }
    }
#pragma unroll
    for (const fm_part_stats &stat : stats)
      softmax.peak = fmaxf(softmax.peak, stat.peak);
    move_to(softmax.peak);
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const float weight = fm_exp2(stats[i].largest - softmax.shift());
      softmax.lane_total += weight * stats[i].total;
#pragma unroll
      for (int c = 0; c < OWN_COLUMNS; c++)
        sum[c] += weight * fm_float_of(sums[i].word[c]);
    }
  }
#pragma unroll
  for (int mask = SPAN; mask < FM_WAVE; mask *= 2) {
    softmax.peak = fmaxf(softmax.peak, fm_from_lane_xor(softmax.peak, mask));
    move_to(softmax.peak);
    softmax.lane_total += fm_from_lane_xor(softmax.lane_total, mask);
#pragma unroll
    for (float &value : sum)
      value += fm_from_lane_xor(value, mask);
  }
  STAMP(split, 22);
  if (!exists || fm_lane() >= SPAN)
    return;
  const float factor = softmax.conclude(p, span.query, head, softmax.lane_total, column == 0);
  const fm_packet<2, uint16_t> out = {{fm_pack_bf16(sum[0] * factor, sum[1] * factor),
                                       fm_pack_bf16(sum[2] * factor, sum[3] * factor)}};
  out.store((uint16_t *)fm_at(&p.out, span.query, head) + column, p.value_dim - column);
  STAMP(split, 23);
}

template <int SHARERS>
fm_status launch(const fm_sparse_problem &p, const fm_split &split, const fm_exec *exec) {
  const dim3 blocks((unsigned)fm_ceil_div(split.part_floats / OWN_COLUMNS, THREADS / SHARERS),
                    split.grid(p).y, (unsigned)fm_min(p.queries, split.workers));
  return fm_launch(merge<SHARERS>, {blocks, THREADS, 0, true}, exec, p, split);
}

} // namespace

fm_split fm_plan_split(const fm_sparse_problem &p, int tile_heads, int blocks, fm_arena *arena) {
  const int64_t tiles = fm_ceil_div(p.heads, tile_heads);
  const int64_t workers = fm_clamp(blocks / tiles, 1, MAX_WORKERS);
  fm_split split = {};
  split.tile_heads = tile_heads;
  split.workers = (int32_t)fm_min(workers, p.queries);
  split.cuts_queries = should_cut(p, workers);
  if (!split.cuts_queries)
    return split;
  split.workers =
      (int32_t)fm_min(aligned_workers(p.queries, workers), p.queries * fm_most_steps(&p));
  split.part_floats = tile_heads * (int32_t)fm_round_up(p.value_dim, FM_PART_COLUMNS);
  const int64_t parts = 2 * tiles * split.workers;
  split.sums = (float *)fm_arena_take(arena, parts * split.part_floats, sizeof(float));
  split.stats = (fm_part_stats *)fm_arena_take(arena, parts * tile_heads, sizeof(fm_part_stats));
  split.spanning =
      (fm_spanning_query *)fm_arena_take(arena, split.workers, sizeof(fm_spanning_query));
  return split;
}

fm_status fm_merge_parts(const fm_sparse_problem &p, const fm_split &split, const fm_exec *exec) {
  if (!split.cuts_queries)
    return FM_OK;
  const int64_t parts = split.workers / p.queries;
  return parts > 4 * BATCH ? launch<8>(p, split, exec)
         : parts > BATCH   ? launch<2>(p, split, exec)
                           : launch<1>(p, split, exec);
}
