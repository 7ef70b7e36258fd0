/* The steps that every exchange takes on a GPU.
 *
 * A send is one kernel. Its warps write rows into the peers' memory, and the last CTA to finish
 * posts the notices. If any peer is staged, a small kernel comes first, in which the rows claim
 * their places. A receive is two kernels: a small one waits, so that a waiting rank leaves the GPU
 * to other streams, and a large one moves the rows. */
#ifndef FM_EXCHANGE_GPU_ROUND_CUH
#define FM_EXCHANGE_GPU_ROUND_CUH

#include "exchange/gpu/nccl.cuh"
#include "gpu/lanes.cuh"
#include "gpu/signal.cuh"
#include "moe/block.cuh"

/* Each CTA of a send ends with a fence, so the grid is at most one wave. */
constexpr int FM_SEND_CTAS_PER_SM = 4;

/* The round that a kernel is part of, and whether the rank had failed before it. The kernel may
 * fail meanwhile, so a whole warp finds that together. */
struct fm_turn {
  uint64_t n;
  bool failed;

  FM_DEVICE fm_turn of_receive(const fm_mail &mail) {
    const fm_progress *progress = fm_progress_of(&mail);
    return {progress->round, fm_warp_any(progress->failure != 0)};
  }

  FM_DEVICE fm_turn of_send(const fm_mail &mail) {
    const fm_turn last = of_receive(mail);
    return {last.n + 1, last.failed};
  }
};

FM_DEVICE void fm_raise_own(const fm_mail &mail, const fm_desk &desk, int cause) {
  fm_raise(mail, desk, fm_failure_of(cause, mail.rank));
}

FM_DEVICE void fm_check_capacity(const fm_exchange &exchange, const fm_desk &desk) {
  if (exchange.tokens > exchange.capacity && blockIdx.x == 0 && threadIdx.x == 0)
    fm_raise_own(exchange.round.mail, desk, FM_FAILED_SENDING);
}

/* With what this kernel has raised, if a barrier or fm_is_last_cta came between. */
FM_DEVICE fm_failure fm_failure_now(const fm_mail &mail) {
  return *(const volatile fm_failure *)&fm_progress_of(&mail)->failure;
}

/* True in the last CTA to arrive, which then sees what all of them wrote. */
FM_DEVICE bool fm_is_last_cta(const fm_desk &desk) {
  __syncthreads();
  const bool last = threadIdx.x == 0 && fm_arrive(desk.arrived) == gridDim.x - 1;
  if (last)
    *desk.arrived = 0;
  return __syncthreads_or(last);
}

FM_DEVICE void fm_claim_place(const fm_round &round, const fm_desk &desk, int peer, int slot) {
  const fm_peer to = round.mail.peers[peer];
  if (!to.staged)
    return;
  const int place = atomicAdd(desk.packed + peer, 1);
  fm_places_in(&round, to.out)[slot] = place;
  if (place >= round.most_packed)
    fm_raise_own(round.mail, desk, FM_FAILED_SENDING);
}

/* Ends a send. Only a combine sets HAS_CHECKSUM. */
template <bool HAS_CHECKSUM = false, class Count>
FM_DEVICE void fm_post_notices(const fm_round &round, const fm_desk &desk, uint64_t n,
                               Count count_for) {
  if (!fm_is_last_cta(desk))
    return;
  const fm_failure failure = fm_failure_now(round.mail);
  const uint32_t checksum = HAS_CHECKSUM ? *(volatile uint32_t *)desk.checksum : 0;
  if (threadIdx.x == 0)
    fm_progress_of(&round.mail)->round = n;
  for (int peer = (int)threadIdx.x; peer < round.mail.ranks; peer += FM_PIECE_THREADS) {
    fm_notice *notice = fm_notice_to(&round.mail, n, peer);
    notice->rows = min(desk.packed[peer], round.most_packed);
    notice->signature = round.signature;
    notice->failure = failure;
    notice->count = count_for(peer);
    notice->checksum = checksum;
    desk.packed[peer] = 0;
    fm_release(&notice->round, n);
  }
  if (!HAS_CHECKSUM)
    return;
  __syncthreads();
  if (threadIdx.x == 0)
    *desk.checksum = 0;
}

/* One warp's wait for every peer. It raises what the lowest one reports, or else its silence, which
 * may follow from another's failure. */
FM_DEVICE void fm_wait_for_peers(const fm_round &round, const fm_desk &desk, uint64_t n) {
  const fm_mail &mail = round.mail;
  uint32_t checksum = 0;
  for (int peer = fm_lane(); peer - fm_lane() < mail.ranks; peer += FM_WARP_SIZE) {
    const bool exists = peer < mail.ranks;
    const fm_notice *notice = fm_notice_from(&mail, n, exists ? peer : 0);
    const bool came =
        !exists || fm_wait_until([&] { return fm_acquire(&notice->round) >= n; }, mail.timeout_ns);
    const fm_failure told = exists && came ? fm_notice_failure(&round, notice, peer) : 0;
    checksum += exists && came ? notice->checksum : 0;
    const int lowest = fm_first_lane(fm_ballot(fm_warp_any(told) ? told != 0 : !came));
    if (lowest == fm_lane())
      fm_raise(mail, desk, told ? told : fm_failure_of(FM_FAILED_SILENT, peer));
    if (lowest >= 0)
      return;
  }
  if (fm_warp_reduce(checksum, fm_plus{}) && fm_lane() == 0)
    fm_raise(mail, desk, fm_failure_of(FM_FAILED_CHECKSUM, FM_UNKNOWN_RANK));
}

/* Starts a receive, and returns its round once the notices are in or the rank has failed.
 *
 * If the next round's are all in already, this skips the PDL wait for the previous kernel. The
 * rank's own notice is among them, so its send has ended, and with it every earlier use of the
 * desk. Only the desk and the mail may be touched until fm_end_wait. */
template <bool MAY_COMBINE>
FM_DEVICE uint64_t fm_await_notices(const fm_round &round, const fm_desk &desk) {
  const fm_mail &mail = round.mail;
  const uint64_t next = *(const volatile uint64_t *)desk.awaited + 1;
  bool are_in = !fm_failure_now(mail);
  uint32_t checksum = 0;
  for (int peer = (int)threadIdx.x; peer < mail.ranks; peer += (int)blockDim.x) {
    const fm_notice *notice = fm_notice_from(&mail, next, peer);
    are_in &= fm_acquire(&notice->round) == next && !fm_notice_failure(&round, notice, peer);
    checksum += notice->checksum;
  }
  if (MAY_COMBINE) /* and then the CTA is one warp */
    are_in &= fm_warp_reduce(checksum, fm_plus{}) == 0;
  if (__syncthreads_and(are_in))
    return next;
  fm_grid_dependency_wait();
  const fm_turn turn = fm_turn::of_receive(mail);
  if (fm_warp_index() == 0 && !turn.failed)
    fm_wait_for_peers(round, desk, turn.n);
  __syncthreads();
  return turn.n;
}

/* One CTA calls this, when the others have ended or are about to. */
FM_DEVICE void fm_end_wait(const fm_desk &desk, uint64_t n) {
  if (threadIdx.x == 0) {
    *(volatile uint64_t *)desk.awaited = n;
    __threadfence();
  }
  __syncthreads();
  fm_grid_dependency_sync();
}

/* A kernel that only waits. */
fm_status fm_launch_wait(const fm_exchange &exchange, const fm_exec *exec);

/* Whether this lane's `key`, that of choice `first` + lane, is not -1 and is no earlier choice's.
 */
template <class Key> FM_DEVICE bool fm_is_first_with(int key, int first, Key key_of) {
  bool is_first = fm_lanes_before(fm_lanes_with(key)) == 0 && key >= 0;
#pragma unroll 1
  for (int choice = 0; choice < first; choice++)
    is_first &= key_of(choice) != key;
  return is_first;
}

/* Rows are cut into pieces, each for one warp. */
struct fm_cut {
  int rows, pieces; /* of each, and at least 1 */

  __host__ __device__ int64_t total() const { return (int64_t)rows * pieces; }

  /* The grids have at least one CTA, and use PDL. */
  fm_grid grid() const { return fm_piece_grid(fm_max(total(), 1)); }

  /* Calls `function` with the row and the piece of each of this warp's grid-stride steps. */
  template <class Function>
  __device__ __forceinline__ void for_each(Function function,
                                           int64_t first = fm_first_piece()) const {
    for (int64_t i = first; i < total(); i += fm_piece_step()) {
      const int row = (int)fm_quotient(i, pieces);
      function(row, (int)(i - (int64_t)row * pieces));
    }
  }
};

/* Launches a send, which has work for `warps` warps, and starts the staged messages on their
 * way. */
template <class Problem>
static fm_status fm_send(void (*claim)(Problem, fm_desk, fm_cut),
                         void (*send)(Problem, fm_desk, fm_cut), const Problem &p, fm_cut cut,
                         int64_t warps, const fm_exec *exec) {
  const fm_gpu_rank &rank = fm_gpu_rank_of(p.exchange.group);
  if (rank.nccl) {
    FM_TRY(fm_nccl_admit(p.exchange.group, exec));
    const fm_cut whole_rows = {cut.rows, 1};
    FM_TRY(fm_launch(claim, whole_rows.grid(), exec, p, rank.desk, whole_rows));
  }
  const int64_t most_ctas = (int64_t)FM_SEND_CTAS_PER_SM * exec->num_sms;
  FM_TRY(fm_launch(send, fm_piece_grid(fm_max(warps, 1), most_ctas), exec, p, rank.desk, cut));
  return rank.nccl ? fm_nccl_carry(p.exchange.group, p.exchange.round, exec) : FM_OK;
}

#endif
