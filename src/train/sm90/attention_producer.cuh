/* The shared memory of Hopper's attention backward, and its producer warpgroup. */
#ifndef FM_TRAIN_SM90_ATTENTION_PRODUCER_CUH
#define FM_TRAIN_SM90_ATTENTION_PRODUCER_CUH

#include "gpu/lanes.cuh"
#include "train/sm90/listed.cuh"

namespace {

constexpr int CONSUMERS = 3; /* warpgroups */
constexpr int CONSUMER_THREADS = CONSUMERS * FM_WARPGROUP;
constexpr int VALUE_PANELS = 8;
constexpr int MAX_PANELS = 9;
constexpr int SCAN_DEPTH = 8; /* entries for each lane at a time */
/* The keys of two steps are in use while those of the next are listed. */
constexpr int QUEUE = 512;
static_assert(QUEUE >= 3 * ROWS + SCAN_DEPTH * FM_WARP_SIZE + ROWS);

struct shared_layout {
  panel q[MAX_PANELS], grad_out[VALUE_PANELS], kv[MAX_PANELS];
  panel a, p;           /* [head, key] */
  int32_t queue[QUEUE]; /* -1 pads the last step, and a step that starts with it ends the loop */
  fm_mbarrier kv_full, kv_empty;

  __device__ __forceinline__ int32_t &key(int place) { return queue[place % QUEUE]; }
};

struct job : term_sink {
  fm_attention_gradients p;
  fm_head_factors *factors;
  int band; /* keys in a band */
};

/* One warp, which reads the list once for each band and queues that band's keys. */
struct list_scanner {
  fm_query_keys own;
  int column = 0, queued = 0;

  __device__ __forceinline__ list_scanner(const job &work, int t)
      : own(fm_keys_of(&work.p.base.lists, t)) {
    own.end = min(work.band, own.end);
  }

  __device__ __forceinline__ void queue_up_to(int wanted, const job &work, shared_layout &shared) {
    const fm_key_lists &lists = work.p.base.lists;
    while (queued < wanted && own.start < own.end) {
      int32_t keys[SCAN_DEPTH];
#pragma unroll
      for (int i = 0; i < SCAN_DEPTH; i++)
        keys[i] = fm_key_in(&lists, own, column + i * FM_WARP_SIZE + fm_lane());
#pragma unroll
      for (const int32_t key : keys) {
        const fm_lane_mask found = fm_ballot(key >= 0);
        if (key >= 0)
          shared.key(queued + fm_lanes_before(found)) = key;
        queued += fm_count_lanes(found);
      }
      column += SCAN_DEPTH * FM_WARP_SIZE;
      if (column >= own.end_column) {
        column = 0;
        own.start = own.end;
        own.end += min(work.band, lists.keys - own.end);
      }
    }
    for (int place = queued + fm_lane(); place < wanted; place += FM_WARP_SIZE)
      shared.key(place) = -1;
    queued = max(queued, wanted);
  }
};

template <int PANELS> FM_DEVICE void produce(const job &work, shared_layout &shared) {
  const fm_gradients &p = work.p.base;
  const head_tile heads(work);
  const auto head_of = [&](const fm_view &x, int h) {
    return heads.first_head + h < p.heads ? fm_at(&x, heads.t, heads.first_head + h) : nullptr;
  };
  copy_rows<PANELS>(shared.q, p.q.data, [&](int h) { return head_of(p.q, h); });
  copy_rows<VALUE_PANELS>(shared.grad_out, p.q.data, [&](int h) { return head_of(p.grad_out, h); });
  const fm_warpgroup group = {CONSUMERS};
  int32_t *row_keys = work.rows.keys + (int64_t)blockIdx.x * work.row_pitch;
  list_scanner list(work, heads.t);
  int place = 0;
  for (;; place += ROWS) {
    if (group.thread() < FM_WARP_SIZE)
      list.queue_up_to(place + ROWS, work, shared);
    group.sync();
    shared.kv_empty.wait((place / ROWS + 1) % 2);
    const bool has_keys = shared.key(place) >= 0;
    if (has_keys)
      copy_rows<PANELS>(shared.kv, p.q.data, [&](int j) {
        return shared.key(place + j) < 0 ? nullptr : fm_at(&p.k, shared.key(place + j), 0);
      });
    shared.kv_full.cp_async_arrive();
    shared.kv_full.arrive(); /* which publishes the queue */
    if (!has_keys)
      break;
    if (work.rows.keys && group.thread() < ROWS)
      row_keys[place + group.thread()] = shared.key(place + group.thread());
  }
  for (place += group.thread(); place < work.row_pitch; place += FM_WARPGROUP)
    row_keys[place] = -1;
  fm_cp_async_wait_all();
}

} // namespace

#endif
