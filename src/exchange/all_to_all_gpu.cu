/* The all-to-all on any GPU. Every CTA takes its own prefix sum of the ranks' run lengths, and then
 * a warp copies a piece of a row. Bound by memory bandwidth. */
#include "exchange/gpu/piece.cuh"

namespace {

using problem = fm_all_to_all_problem;

constexpr int RANKS_EACH = FM_MAX_RANKS / FM_PIECE_THREADS;

/* Where each rank's run of rows starts. */
struct runs {
  int starts[FM_MAX_RANKS + 1];
  int partials[FM_MAX_GROUP_WARPS];

  /* The whole CTA calls this with the lengths in `starts`. False if they do not fit. */
  __device__ __forceinline__ bool scan(const fm_exchange &exchange, int room) {
    const int ranks = exchange.round.mail.ranks;
    const int first = (int)threadIdx.x * RANKS_EACH;
    const int last = min(first + RANKS_EACH, ranks);
    __syncthreads();
    int rows = 0;
    bool too_long = false;
    for (int rank = first; rank < last; rank++) {
      rows += starts[rank];
      too_long |= starts[rank] > exchange.capacity;
    }
    int end = fm_group_scan(fm_cta<FM_PIECE_THREADS>{}, rows, partials);
    for (int rank = first; rank < last; rank++) {
      const int length = starts[rank];
      starts[rank] = end;
      end += length;
    }
    if (first < ranks && last == ranks)
      starts[ranks] = end;
    return !__syncthreads_or(too_long || end > room);
  }

  __device__ __forceinline__ int rank_of(int row, int ranks) const {
    int low = 0;
    for (int high = ranks - 1; low < high;) {
      const int middle = (low + high) / 2;
      if (starts[middle + 1] > row)
        high = middle;
      else
        low = middle + 1;
    }
    return low;
  }
};

FM_DEVICE int count_of(const problem &p, int rank, int i) {
  return max(fm_index_at(&p.counts, rank, i), 0);
}

/* Returns how many rows go out, which is 0 after a failure. */
FM_DEVICE int measure_runs(const problem &p, const fm_desk &desk, fm_turn turn, runs &to) {
  const fm_exchange &exchange = p.exchange;
  const fm_mail &mail = exchange.round.mail;
  for (int rank = fm_warp_index(); rank < mail.ranks; rank += FM_PIECE_WARPS) {
    int64_t length = 0;
    for (int i = fm_lane(); i < exchange.choices; i += FM_WARP_SIZE)
      length += count_of(p, rank, i);
    length = fm_warp_reduce(length, fm_plus{});
    if (fm_lane() == 0)
      to.starts[rank] = (int)fm_min(length, exchange.capacity + 1);
  }
  const bool fits = to.scan(exchange, exchange.tokens);
  if (!fits && threadIdx.x == 0)
    fm_raise_own(mail, desk, FM_FAILED_SENDING);
  return fits && !turn.failed ? to.starts[mail.ranks] : 0;
}

/* Calls `function` with each table's rank and each of its words, spread over the grid. */
template <class Function>
FM_DEVICE void for_each_count(const fm_exchange &exchange, Function function) {
  for (int64_t rank = fm_first_piece(); rank < exchange.round.mail.ranks; rank += fm_piece_step())
    for (int i = fm_lane(); i < exchange.choices; i += FM_WARP_SIZE)
      function((int)rank, i);
}

__global__ __launch_bounds__(FM_PIECE_THREADS) void claim(const problem p, const fm_desk desk,
                                                          const fm_cut cut) {
  __shared__ runs sent;
  fm_grid_dependency_sync();
  const fm_round &round = p.exchange.round;
  const int rows = measure_runs(p, desk, fm_turn::of_send(round.mail), sent);
  fm_cut{rows, cut.pieces}.for_each([&](int row, int) {
    const int peer = sent.rank_of(row, round.mail.ranks);
    if (fm_lane() == 0)
      fm_claim_place(round, desk, peer, row - sent.starts[peer]);
  });
}

template <bool WHOLE>
__global__ __launch_bounds__(FM_PIECE_THREADS, FM_SEND_CTAS_PER_SM) void send(const problem p,
                                                                              const fm_desk desk,
                                                                              const fm_cut cut) {
  __shared__ runs sent;
  fm_grid_dependency_sync();
  const fm_round &round = p.exchange.round;
  const fm_turn turn = fm_turn::of_send(round.mail);
  const int rows = measure_runs(p, desk, turn, sent);
  if (!turn.failed)
    for_each_count(p.exchange, [&](int peer, int i) {
      fm_table_to(&round.mail, turn.n, peer)[i] = count_of(p, peer, i);
    });
  fm_cut{rows, cut.pieces}.for_each([&](int row, int index) {
    const fm_piece<WHOLE> piece(p.exchange, fm_row_place::in_matrix(p.x, p.x_scales, row), index,
                                p.x_scales.dtype);
    const int peer = sent.rank_of(row, round.mail.ranks);
    const char *to = fm_row_to(&round, turn.n, peer, row - sent.starts[peer]);
    piece.store(fm_row_place::in_mail(round, to, p.x_scales.element_size));
  });
  fm_post_notices(round, desk, turn.n,
                  [&](int peer) { return sent.starts[peer + 1] - sent.starts[peer]; });
}

template <bool WHOLE>
__global__ __launch_bounds__(FM_PIECE_THREADS) void receive(const problem p, const fm_desk desk,
                                                            const fm_cut cut) {
  __shared__ runs received;
  fm_grid_dependency_sync();
  const fm_round &round = p.exchange.round;
  const fm_mail &mail = round.mail;
  const fm_turn turn = fm_turn::of_receive(mail);
  for (int rank = (int)threadIdx.x; rank < mail.ranks; rank += FM_PIECE_THREADS)
    received.starts[rank] =
        (int)fm_clamp(fm_notice_from(&mail, turn.n, rank)->count, 0, p.exchange.capacity);
  const bool fits = received.scan(p.exchange, p.out_rows);
  if (!fits && threadIdx.x == 0)
    fm_raise_own(mail, desk, FM_FAILED_RECEIVING);
  const bool failed = turn.failed || !fits;
  for_each_count(p.exchange, [&](int peer, int i) {
    *(int32_t *)fm_at(&p.out_counts, peer, i) = failed ? 0 : fm_table_from(&mail, turn.n, peer)[i];
  });
  const int rows = failed ? 0 : received.starts[mail.ranks];
  fm_cut{rows, cut.pieces}.for_each([&](int row, int index) {
    const int peer = received.rank_of(row, mail.ranks);
    const char *from = fm_row_from(&round, turn.n, peer, row - received.starts[peer]);
    fm_piece<WHOLE>(p.exchange, fm_row_place::in_mail(round, from, p.out_scales.element_size),
                    index, p.out_scales.dtype)
        .store(fm_row_place::in_matrix(p.out, p.out_scales, row));
  });
}

fm_status run(const void *any, const fm_exec *exec) {
  const problem &p = *(const problem *)any;
  const fm_exchange &exchange = p.exchange;
  const int64_t most_rows = (int64_t)exchange.round.mail.ranks * exchange.capacity;
  if (exchange.phases & FM_PHASE_SEND) {
    const fm_cut cut = fm_cut_for_copies(exchange, fm_min(exchange.tokens, most_rows));
    FM_TRY(fm_send(claim, fm_has_whole_packets(exchange, p.x, 1) ? send<true> : send<false>, p, cut,
                   cut.total(), exec));
  }
  if (!(exchange.phases & FM_PHASE_RECEIVE))
    return FM_OK;
  FM_TRY(fm_launch_wait(exchange, exec));
  const fm_cut cut = fm_cut_for_copies(exchange, fm_min(p.out_rows, most_rows));
  const int64_t most_ctas = (int64_t)FM_SEND_CTAS_PER_SM * exec->num_sms;
  return fm_launch(fm_has_whole_packets(exchange, p.out, 1) ? receive<true> : receive<false>,
                   fm_piece_grid(fm_max(cut.total(), 1), most_ctas), exec, p,
                   fm_gpu_rank_of(exchange.group).desk, cut);
}

} // namespace

fm_status fm_load_all_to_all_kernels() {
  return fm_load_kernels(claim, send<true>, send<false>, receive<true>, receive<false>);
}

FM_HOST_DATA const fm_kernel fm_all_to_all_gpu = {"all_to_all.gpu", FM_BACKEND_GPU, nullptr,
                                                  nullptr, run};
