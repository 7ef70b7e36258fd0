#include "attention/softmax.cuh"
#include "gpu/launch.cuh"
#include "gpu/packet.cuh"

namespace {

constexpr int MERGE_COST = 3;     /* in steps */
constexpr int MAX_ROUNDS = 8;     /* with more queries than this for each worker, they even out */
constexpr int MAX_WORKERS = 256;  /* times MAX_STEPS fits 32 bits */
constexpr int MAX_STEPS = 1 << 23;
constexpr int OWN_COLUMNS = 4;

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

/* A thread has four columns of one head, and reads BATCH parts at a time. */
template <int THREADS, int BATCH>
__global__ __launch_bounds__(THREADS) void merge(const fm_sparse_problem p, const fm_split split) {
  fm_await_predecessor();
  const fm_spanning_query span = split.spanning[blockIdx.z];
  const int offset = (int)(blockIdx.x * THREADS + threadIdx.x) * OWN_COLUMNS;
  const int own_head = offset / FM_PART_COLUMNS % split.tile_heads;
  const int head = (int)blockIdx.y * split.tile_heads + own_head;
  const int column =
      offset / FM_PART_COLUMNS / split.tile_heads * FM_PART_COLUMNS + offset % FM_PART_COLUMNS;
  if (span.first_worker == span.last_worker || head >= p.heads || column >= p.value_dim)
    return;

  fm_online_softmax softmax;
  float4 sum = {};
  for (int first = span.first_worker; first <= span.last_worker; first += BATCH) {
    float2 stats[BATCH];
    float4 sums[BATCH];
    float largest = softmax.largest;
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const int part = split.part(first + i, (int)blockIdx.y, first + i == span.first_worker);
      stats[i] = {-INFINITY, 0};
      sums[i] = {};
      if (first + i <= span.last_worker) {
        stats[i] = split.stats[part * split.tile_heads + own_head];
        sums[i] = *(const float4 *)(split.sum_at(part, 0, 0) + offset);
      }
    }
#pragma unroll
    for (const float2 &stat : stats)
      largest = fmaxf(largest, stat.x);
    const float kept = softmax.move_to(largest);
    sum = {sum.x * kept, sum.y * kept, sum.z * kept, sum.w * kept};
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const float weight = fm_exp2(stats[i].x - softmax.shift());
      softmax.lane_total += weight * stats[i].y;
      sum = {sum.x + weight * sums[i].x, sum.y + weight * sums[i].y, sum.z + weight * sums[i].z,
             sum.w + weight * sums[i].w};
    }
  }
  const float factor = softmax.conclude(p, span.query, head, softmax.lane_total, column == 0);
  const fm_packet<2, uint16_t> out = {
      {fm_pack_bf16(sum.x * factor, sum.y * factor), fm_pack_bf16(sum.z * factor, sum.w * factor)}};
  out.store((uint16_t *)fm_at(&p.out, span.query, head) + column, p.value_dim - column);
}

template <int THREADS, int BATCH>
fm_status launch(const fm_sparse_problem &p, const fm_split &split, const fm_exec *exec) {
  const dim3 blocks((unsigned)fm_ceil_div(split.part_floats / OWN_COLUMNS, THREADS),
                    split.grid(p).y, (unsigned)fm_min(p.queries, split.workers));
  return fm_launch(merge<THREADS, BATCH>, {blocks, THREADS, 0, true}, exec, p, split);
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
  split.stats = (float2 *)fm_arena_take(arena, parts * tile_heads, sizeof(float2));
  split.spanning =
      (fm_spanning_query *)fm_arena_take(arena, split.workers, sizeof(fm_spanning_query));
  return split;
}

fm_status fm_merge_parts(const fm_sparse_problem &p, const fm_split &split, const fm_exec *exec) {
  if (!split.cuts_queries)
    return FM_OK;
  return split.workers > 8 * p.queries ? launch<64, 32>(p, split, exec)
                                       : launch<256, 4>(p, split, exec);
}
