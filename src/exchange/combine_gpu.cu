/* The combine on any GPU. A warp takes a piece of one token. To send, it copies the token's rows to
 * its rank, or their sum. To receive, it sums the rows that came, with several loads in flight.
 * Bound by memory bandwidth. */
#include "exchange/gpu/piece.cuh"
#include "gpu/convert.cuh"

namespace {

using problem = fm_combine_problem;

/* A piece of a weighted sum, of which a lane has STEPS packets. */
template <fm_dtype TYPE, bool WHOLE, int STEPS, int IN_FLIGHT> struct summed_piece {
  static constexpr int N = TYPE == FM_F32 ? 4 : 8;
  static constexpr int STEP = FM_WARP_SIZE * N;
  using codes = fm_lane_codes<TYPE, N>;

  int first, width;
  fm_lane_floats<N> sums[STEPS] = {};

  __device__ __forceinline__ summed_piece(const problem &p, int index)
      : first(index * STEPS * STEP + fm_lane() * N), width(p.exchange.width) {}

  /* Adds the lanes' rows in order. One that is missing counts as zeros with weight 0, which changes
   * no bit of a sum that began at +0. */
  __device__ __forceinline__ void add(const char *own_row, float own_weight) {
    for (fm_lane_mask left = fm_ballot(own_row); left;) {
      codes rows[IN_FLIGHT][STEPS] = {};
      float weights[IN_FLIGHT];
#pragma unroll
      for (int j = 0; j < IN_FLIGHT; j++, left &= left - 1) {
        const int lane = max(fm_first_lane(left), 0);
        const char *row = fm_shuffle_pointer(own_row, lane);
        const float weight = fm_shuffle(own_weight, lane);
        weights[j] = left ? weight : 0;
        each_step([&](int step, int at) {
          if (left)
            rows[j][step] = codes::template load<WHOLE>(row, at, width - at);
        });
      }
#pragma unroll
      for (int j = 0; j < IN_FLIGHT; j++)
#pragma unroll
        for (int step = 0; step < STEPS; step++)
          add_terms(step, rows[j][step].widen(), weights[j]);
    }
  }

  __device__ __forceinline__ void add_last(const void *row, fm_dtype dtype) {
    each_step([&](int step, int at) {
      add_terms(step, fm_load_floats<WHOLE, N>(row, dtype, at, width - at), 1);
    });
  }

  __device__ __forceinline__ void store(void *row, fm_dtype dtype) const {
    each_step(
        [&](int step, int at) { fm_store_floats<WHOLE>(row, dtype, at, width - at, sums[step]); });
  }

  __device__ __forceinline__ void add_terms(int step, const fm_lane_floats<N> &x, float weight) {
#pragma unroll
    for (int i = 0; i < N; i++)
      sums[step].at[i] += fm_rounded_product(weight, x.at[i]);
  }

  template <class Function> __device__ __forceinline__ void each_step(Function function) const {
#pragma unroll
    for (int step = 0; step < STEPS; step++)
      if (first + step * STEP < width)
        function(step, first + step * STEP);
  }
};

/* A rank has few of a token's rows, and the token's own rank gets them all. */
constexpr int SEND_STEPS = 2;
template <fm_dtype TYPE, bool WHOLE>
using sent_sum = summed_piece<TYPE, WHOLE, SEND_STEPS, WHOLE ? 2 : 1>;
template <fm_dtype TYPE, bool WHOLE>
using received_sum = summed_piece<TYPE, WHOLE, 1, WHOLE ? 8 : 2>;

/* One of the R * C tokens that this rank may have rows of. */
struct source_token {
  int source, token;

  __device__ __forceinline__ source_token(const problem &p, int number)
      : source(number / p.exchange.capacity), token(number % p.exchange.capacity) {}

  /* -1 if the choice has none. */
  __device__ __forceinline__ int row(const problem &p, const fm_desk &desk, int choice) const {
    const int row = choice < p.exchange.choices ? fm_combined_row(&p, source, token, choice) : -1;
    if (row < p.x_rows)
      return max(row, -1);
    fm_raise_own(p.exchange.round.mail, desk, FM_FAILED_SENDING);
    return -1;
  }

  __device__ __forceinline__ int slot(const problem &p, int choice) const {
    return token * p.exchange.choices + choice;
  }
};

__global__ __launch_bounds__(FM_PIECE_THREADS) void claim(const problem p, const fm_desk desk,
                                                          const fm_cut cut) {
  fm_grid_dependency_sync();
  cut.for_each([&](int number, int) {
    const source_token of(p, number);
    for (int choice = fm_lane(); choice - fm_lane() < p.exchange.choices; choice += FM_WARP_SIZE) {
      const bool has_row = of.row(p, desk, choice) >= 0;
      const fm_lane_mask present = fm_ballot(has_row);
      if (has_row && !(p.prereduces && fm_lanes_before(present)))
        fm_claim_place(p.exchange.round, desk, of.source, of.slot(p, choice));
      if (p.prereduces && present)
        break;
    }
  });
}

template <bool WHOLE>
FM_DEVICE void send_copies(const problem &p, const fm_desk &desk, uint64_t n, source_token of,
                           int index) {
  for (int first = 0; first < p.exchange.choices; first += FM_WARP_SIZE) {
    const int row = of.row(p, desk, first + fm_lane());
    for (fm_lane_mask left = fm_ballot(row >= 0); left; left &= left - 1) {
      const int lane = fm_first_lane(left);
      const auto from = fm_row_place::unscaled(fm_at(&p.x, fm_shuffle(row, lane), 0));
      const fm_piece<WHOLE> piece(p.exchange, from, index, FM_DTYPE_NONE);
      const int slot = of.slot(p, first + lane);
      piece.store(fm_row_place::unscaled(fm_row_to(&p.exchange.round, n, of.source, slot)));
    }
  }
}

template <fm_dtype TYPE, bool WHOLE>
FM_DEVICE void send_sum(const problem &p, const fm_desk &desk, uint64_t n, source_token of,
                        int index) {
  sent_sum<TYPE, WHOLE> piece(p, index);
  char *to = nullptr;
  for (int first = 0; first < p.exchange.choices; first += FM_WARP_SIZE) {
    const int choice = first + fm_lane();
    const float weight =
        choice < p.exchange.choices ? fm_row_weight(&p, of.source, of.token, choice) : 1;
    const int row = of.row(p, desk, choice);
    if (const fm_lane_mask present = fm_ballot(row >= 0); present && !to)
      to = fm_row_to(&p.exchange.round, n, of.source, of.slot(p, first + fm_first_lane(present)));
    piece.add(row < 0 ? nullptr : (const char *)fm_at(&p.x, row, 0), weight);
  }
  if (to)
    piece.store(to, TYPE);
}

/* The grid's last warps start on this, since they have the fewest rows. */
FM_DEVICE void add_to_checksum(const problem &p, const fm_desk &desk) {
  const int choices = p.exchange.choices;
  const int count = p.exchange.round.mail.ranks * p.exchange.capacity * choices;
  const int warp = (int)(fm_piece_step() - 1 - fm_first_piece());
  if (warp * FM_WARP_SIZE >= count)
    return;
  uint32_t checksum = warp == 0 && fm_lane() == 0 ? fm_checksum_of_ticket(&p) : 0;
#pragma unroll 1
  for (int at = warp * FM_WARP_SIZE + fm_lane(); at < count;
       at += (int)fm_piece_step() * FM_WARP_SIZE) {
    const source_token of(p, at / choices);
    checksum += fm_checksum_of_choice(&p, of.source, of.token, at % choices);
  }
  checksum = fm_warp_reduce(checksum, fm_plus{});
  if (fm_lane() == 0)
    atomicAdd(desk.checksum, checksum);
}

/* SUMS is the dtype to pre-reduce in, if any. */
template <fm_dtype SUMS, bool WHOLE>
__global__ __launch_bounds__(FM_PIECE_THREADS, FM_SEND_CTAS_PER_SM) void send(const problem p,
                                                                              const fm_desk desk,
                                                                              const fm_cut cut) {
  fm_grid_dependency_sync();
  const fm_turn turn = fm_turn::of_send(p.exchange.round.mail);
  fm_check_capacity(p.exchange, desk);
  add_to_checksum(p, desk);
  if (!turn.failed)
    cut.for_each([&](int number, int index) {
      if constexpr (SUMS == FM_DTYPE_NONE)
        send_copies<WHOLE>(p, desk, turn.n, source_token(p, number), index);
      else
        send_sum<SUMS, WHOLE>(p, desk, turn.n, source_token(p, number), index);
    });
  fm_post_notices<true>(p.exchange.round, desk, turn.n, [](int) { return 0; });
}

template <fm_dtype TYPE, bool WHOLE>
__global__ __launch_bounds__(FM_PIECE_THREADS, WHOLE ? 4 : 1) void receive(const problem p,
                                                                           const fm_desk desk,
                                                                           const fm_cut cut) {
  fm_grid_dependency_sync();
  const fm_exchange &exchange = p.exchange;
  const fm_turn turn = fm_turn::of_receive(exchange.round.mail);
  const bool failed = turn.failed || exchange.tokens > exchange.capacity;
  fm_check_capacity(exchange, desk);
  cut.for_each([&](int token, int index) {
    const auto rank_of = [&](int choice) {
      const int32_t id = choice < exchange.choices ? fm_index_at(&p.ids, token, choice) : -1;
      return fm_rank_of_expert(&exchange.round.mail, id);
    };
    received_sum<TYPE, WHOLE> piece(p, index);
#pragma unroll 1
    for (int first = 0; first < exchange.choices; first += FM_WARP_SIZE) {
      const int choice = first + fm_lane();
      const float weight =
          choice < exchange.choices ? fm_float_or(&p.weights, token, choice, 1) : 0;
      const int peer = rank_of(choice);
      const bool came = p.prereduces ? fm_is_first_with(peer, first, rank_of) : peer >= 0;
      const int slot = token * exchange.choices + choice;
      piece.add(came && !failed ? fm_row_from(&exchange.round, turn.n, peer, slot) : nullptr,
                weight);
    }
    if (p.addend.data)
      piece.add_last(fm_at(&p.addend, token, 0), p.addend.dtype);
    if (failed)
      piece.add_terms(0, {}, NAN);
    piece.store(fm_at(&p.out, token, 0), p.out.dtype);
  });
}

fm_cut cut_for_sums(const fm_exchange &exchange, int64_t rows, int steps) {
  const int64_t piece_bytes = (int64_t)steps * FM_WARP_SIZE * FM_PACKET_BYTES;
  return {(int)rows, (int)fm_max(fm_ceil_div(exchange.round.value_bytes, piece_bytes), 1)};
}

template <fm_dtype SUMS> auto sender(bool whole) {
  return whole ? send<SUMS, true> : send<SUMS, false>;
}
template <fm_dtype TYPE> auto receiver(bool whole) {
  return whole ? receive<TYPE, true> : receive<TYPE, false>;
}

fm_status run_send(const problem &p, const fm_exec *exec) {
  const int64_t source_tokens = (int64_t)p.exchange.round.mail.ranks * p.exchange.capacity;
  const bool whole = fm_has_whole_packets(p.exchange, p.x, 1);
  const fm_cut cut = p.prereduces ? cut_for_sums(p.exchange, source_tokens, SEND_STEPS)
                                  : fm_cut_for_copies(p.exchange, source_tokens);
  const auto of_sums = p.x.dtype == FM_F32    ? sender<FM_F32>(whole)
                       : p.x.dtype == FM_BF16 ? sender<FM_BF16>(whole)
                                              : sender<FM_F16>(whole);
  return fm_send(claim, p.prereduces ? of_sums : sender<FM_DTYPE_NONE>(whole), p, cut, cut.total(),
                 exec);
}

fm_status run(const void *any, const fm_exec *exec) {
  const problem &p = *(const problem *)any;
  const fm_exchange &exchange = p.exchange;
  if (exchange.phases & FM_PHASE_SEND)
    FM_TRY(run_send(p, exec));
  if (!(exchange.phases & FM_PHASE_RECEIVE))
    return FM_OK;
  FM_TRY(fm_launch_wait(exchange, exec));
  const bool whole =
      fm_has_whole_packets(exchange, p.out, 1) && fm_rows_aligned(&p.addend, 1, FM_PACKET_BYTES);
  const fm_cut cut = cut_for_sums(exchange, exchange.tokens, 1);
  const auto kernel = p.x.dtype == FM_F32    ? receiver<FM_F32>(whole)
                      : p.x.dtype == FM_BF16 ? receiver<FM_BF16>(whole)
                                             : receiver<FM_F16>(whole);
  return fm_launch(kernel, cut.grid(), exec, p, fm_gpu_rank_of(exchange.group).desk, cut);
}

} // namespace

fm_status fm_load_combine_kernels() {
  for (const bool whole : {false, true})
    FM_TRY(fm_load_kernels(sender<FM_DTYPE_NONE>(whole), sender<FM_BF16>(whole),
                           sender<FM_F16>(whole), sender<FM_F32>(whole), receiver<FM_BF16>(whole),
                           receiver<FM_F16>(whole), receiver<FM_F32>(whole)));
  return fm_load_kernels(claim);
}

FM_HOST_DATA const fm_kernel fm_moe_combine_gpu = {"moe_combine.gpu", FM_BACKEND_GPU, nullptr,
                                                   nullptr, run};
