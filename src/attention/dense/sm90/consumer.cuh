/* What every consumer warpgroup does with its 64 rows of a task. */
#ifndef FM_ATTENTION_DENSE_SM90_CONSUMER_CUH
#define FM_ATTENTION_DENSE_SM90_CONSUMER_CUH

#include "attention/dense/sm90/tasks.cuh"
#include "attention/softmax.cuh"
#include "gpu/numeric.cuh"

#include <float.h>

namespace fm_dense_sm90 {

constexpr int VALUES = 64; /* of a thread, in a tile's scores */

/* Of a task's rows, this lane's number r of two. */
FM_DEVICE row_place own_row(const job &work, const task &own, int r) {
  return {work, own,
          (uint32_t)((fm_unhoisted(fm_warp_index()) - 4) * FM_TILE + fm_tile_row(2 * r))};
}

FM_DEVICE int column_of(int i) { return i / 4 * 8 + i % 2; } /* from this lane's first */

/* fm_dense_visible in 32 bits, where keys past the length are masked anyway. */
FM_DEVICE fm_key_range seen_by(const job &work, const task &own, int r) {
  const int later = own.sequence.queries - 1 - own_row(work, own, r).query;
  const int through = own.sequence.keys - max(later, 0);
  return {max(through, work.p.window) - work.p.window,
          max(own.sequence.keys - max(max(later, 0) - work.p.window_after, 0), 0)};
}

/* A bit for each of the 32 keys from `start` on. */
FM_DEVICE uint32_t bits_within(fm_key_range seen, int start) {
  const auto below = [&](int key) { return __funnelshift_lc(~0u, 0, max(key - start, 0)); };
  return below(seen.end) & ~below(seen.begin);
}

/* keys_at(byte) is the descriptor of the keys' 32 bytes from there on. */
template <class Queue, class KeysAt>
FM_DEVICE void issue_qk(float (&scores)[VALUES], uint32_t q_address, KeysAt keys_at) {
  const fm_smem_desc<WIDTH> q(q_address);
  fm_wgmma_fence();
#pragma unroll
  for (int byte = 0; byte < Queue::ROW_BYTES; byte += 32)
    fm_wgmma_n128<Queue::Q>(scores, q.at(byte / WIDTH * Queue::Q_PANEL_BYTES + byte % WIDTH),
                            keys_at(byte), byte > 0);
  fm_wgmma_commit();
}

FM_DEVICE void find_lane_max(const float (&values)[VALUES], float (&lane_max)[2]) {
  float maxima[4] = {values[0], values[1], values[2], values[3]};
#pragma unroll
  for (int i = 4; i < VALUES; i++)
    maxima[i % 4] = fmaxf(maxima[i % 4], values[i]);
#pragma unroll
  for (int r = 0; r < 2; r++)
    lane_max[r] = fmaxf(maxima[2 * r], maxima[2 * r + 1]);
}

template <int N> FM_DEVICE void scale_rows(float (&values)[N], const float (&factors)[2]) {
  if (fm_warp_any(factors[0] != 1 || factors[1] != 1))
#pragma unroll
    for (int i = 0; i < N; i++)
      values[i] = fm_rounded_product(values[i], factors[i / 2 % 2]);
}

using row_end = fm_dense_acc_scale; /* in base 2 */

/* With INTERLEAVED, the accumulators' columns are the even ones of each 16 of the output and then
 * the odd ones, which leaves each lane four in a row. Otherwise neighbouring lanes swap to the same
 * end. */
template <bool INTERLEAVED, fm_dtype TYPE, int N>
FM_DEVICE void store_values(char *row, int r, const float (&out)[N], float factor, bool sees,
                            int bytes) {
  const auto pair = [&](int i, int j) {
    return fm_narrow_pair(TYPE, out[i] * factor, out[j] * factor) & -(uint32_t)sees;
  };
  const int lane = fm_unhoisted(fm_lane());
  const bool odd = lane & 1;
  const int first = INTERLEAVED ? (lane & 3) * 8 : odd * 16 + (lane & 2) * 4;
  char *to = row + first;
#pragma unroll
  for (int i = 2 * r; i < N; i += 8) {
    uint2 four = INTERLEAVED ? uint2{pair(i, i + 4), pair(i + 1, i + 5)}
                             : uint2{pair(i, i + 1), pair(i + 4, i + 5)};
    if (!INTERLEAVED) {
      const uint32_t traded = fm_shuffle_xor(odd ? four.x : four.y, 1);
      four = odd ? uint2{traded, four.y} : uint2{four.x, traded};
    }
    /* Under an `if`, each store would get a branch. */
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.cs.v2.u32 [%0], {%1, %2}; }" ::"l"(
            &to[i / 8 * 32]),
        "r"(four.x), "r"(four.y), "r"((uint32_t)(i / 8 * 32 < bytes - first)));
  }
}

template <bool INTERLEAVED, int N>
FM_DEVICE void store_partial(const job &work, int number, int r, row_end end,
                             const float (&out)[N]) {
  const int first = (fm_unhoisted(fm_lane()) & 3) * (INTERLEAVED ? 4 : 2);
  const float shift = end.row_sum == 0 ? -INFINITY : end.shift * FM_LN_2;
  if (first == 0)
    work.plan.stats[number] = {shift, shift, end.row_sum};
  float *to = (float *)work.plan.partials + (int64_t)number * work.p.value_dim + first;
  const auto value = [&](int i) { return end.row_sum == 0 ? 0 : out[i] * end.unit; };
#pragma unroll
  for (int i = 2 * r; i < N; i += INTERLEAVED ? 8 : 4)
    if (i / 4 * 8 < work.p.value_dim) {
      if constexpr (INTERLEAVED)
        *(float4 *)&to[i / 4 * 8] = {value(i), value(i + 4), value(i + 1), value(i + 5)};
      else
        *(float2 *)&to[i / 4 * 8] = {value(i), value(i + 1)};
    }
}

/* Stores this lane's row r. */
template <bool INTERLEAVED, int N>
FM_DEVICE void store_row(const job &work, const task &own, fm_dtype type, int r, row_end end,
                         const float (&out)[N]) {
  const fm_dense_problem &p = work.p;
  const auto [query, head] = own_row(work, own, r);
  const bool exists = query < own.sequence.queries;
  if (fm_uniform(own.partial) >= 0) {
    if (exists)
      store_partial<INTERLEAVED>(work, own.partial + query * p.heads + head, r, end, out);
    return;
  }
  const int bytes = exists ? 2 * p.value_dim : 0;
  const float lse = (end.shift + __log2f(end.row_sum)) * FM_LN_2;
  const float factor = __fdividef(fm_sink_gate(&p.sink, head, lse), end.row_sum) * end.unit;
  if (exists && p.lse.data && fm_lane() % 4 == 0)
    *(float *)fm_at(&p.lse, own.sequence.first_query + query, head) = lse;
  char *row = (char *)fm_at(&p.out, own.sequence.first_query + query, head);
  if (type == FM_BF16)
    store_values<INTERLEAVED, FM_BF16>(row, r, out, factor, end.row_sum != 0, bytes);
  else
    store_values<INTERLEAVED, FM_F16>(row, r, out, factor, end.row_sum != 0, bytes);
}

constexpr int EARLIER_THREADS = 3 * FM_WARPGROUP;
constexpr __host__ __device__ int earlier_floats(int values) { return values + 8; }

/* Merges the earlier epochs into a row's accumulators, and saves those for the next. */
template <int N>
FM_DEVICE void carry_row(const job &work, const task &own, int r, row_end &end, float (&out)[N]) {
  volatile float *earlier = work.earlier + blockIdx.x * (EARLIER_THREADS * earlier_floats(N)) +
                            (fm_unhoisted((int)threadIdx.x) - FM_WARPGROUP);
  const auto at = [&](int i)->volatile float & { return earlier[i * EARLIER_THREADS]; };
  const int scale = N + 4 * r;
  if (own.resumes) {
    const float2 factors = end.join({at(scale), at(scale + 1), at(scale + 2)}, 1);
#pragma unroll
    for (int i = 0; i < N; i++)
      if (i / 2 % 2 == r)
        out[i] = fmaf(at(i), factors.y, out[i] * factors.x);
  }
  if (own.end_tile == own.final_tile)
    return;
  at(scale) = end.shift;
  at(scale + 1) = end.row_sum;
  at(scale + 2) = end.unit;
#pragma unroll
  for (int i = 0; i < N; i++)
    if (i / 2 % 2 == r)
      at(i) = out[i];
}

/* The epilogue. end_of(r) gives the scale of the accumulators of this lane's row r. */
template <bool INTERLEAVED, int N, class EndOf>
FM_DEVICE void finish_task(const job &work, const task &own, fm_dtype type, float (&out)[N],
                           EndOf end_of) {
  /* A value that is not finite spoils its column in every row, so one row tells. */
  float zero = 0;
#pragma unroll
  for (int i = 0; i < N; i += 4)
    zero = fmaf(out[i], 0, fmaf(out[i + 1], 0, zero));
  if (work.saw_nonfinite && zero != 0)
    *work.saw_nonfinite = 1;
  const bool goes_on = own.end_tile < own.final_tile;
#pragma unroll
  for (int r = 0; r < 2; r++) {
    row_end end = end_of(r);
    if (__builtin_expect(goes_on || own.resumes, 0))
      carry_row(work, own, r, end, out);
    if (!goes_on)
      store_row<INTERLEAVED>(work, own, type, r, end, out);
  }
}

/* A task, as a consumer gets it. */
struct assignment {
  const task &own;
  uint32_t q_address;
  fm_mbarrier &q_done;
};

template <class Consumer, class Queue>
FM_DEVICE void consume_tasks(Queue &queue, Consumer consumer) {
  const int offset = (fm_warpgroup_index() - 1) * GROUP_ROWS * WIDTH;
  for (uint32_t count = 0;; count++) {
    const uint32_t buffer = count % Queue::BUFFERS;
    queue.full[buffer].wait(count / Queue::BUFFERS & 1);
    fm_fence_async_proxy();
    const task &own = queue.tasks[count % Queue::TASKS];
    if (fm_uniform(own.end_tile) == 0)
      return;
    if (fm_uniform(own.rows) * WIDTH > offset) {
      consumer.attend({own, fm_shared_address(queue.q[buffer]) + offset, queue.empty[buffer]});
      continue;
    }
    const int tiles = fm_uniform(own.end_tile - own.first_tile);
    queue.empty[buffer].arrive();
#pragma unroll 1
    for (int left = tiles; left > 0; left--)
      consumer.skip_tile();
  }
}

} // namespace fm_dense_sm90

#endif
