/* The dispatch on any GPU. To send, a warp reads a piece of a token once, quantizes it if asked to,
 * and writes it to each rank that wants it. To receive, gpu/number.cuh gives the choices their
 * rows, and then a warp reads a piece of a token that came, and writes it to each of those rows.
 * Bound by memory bandwidth, and with few tokens by the latency of three launches. */
#include "exchange/gpu/number.cuh"
#include "exchange/gpu/piece.cuh"

namespace {

using problem = fm_dispatch_problem;

template <bool WHOLE> struct copied_piece : fm_piece<WHOLE> {
  __device__ __forceinline__ copied_piece(const problem &p, int token, int index)
      : fm_piece<WHOLE>(p.exchange, fm_row_place::in_matrix(p.x, p.x_scales, token), index,
                        p.x_scales.dtype) {}

  __device__ __forceinline__ void prepare(const problem &) {}

  __device__ __forceinline__ void send(const problem &p, const char *row) const {
    this->store(fm_row_place::in_mail(p.exchange.round, row, p.x_scales.element_size));
  }
};

constexpr int QUANTIZED_STEPS = 2;
constexpr int QUANTIZED_STEP = FM_WARP_SIZE * FM_LANE_ACTIVATIONS;

template <fm_dtype TYPE, bool WHOLE> class quantized_piece {
  using wide = fm_lane_codes<TYPE, FM_LANE_ACTIVATIONS>;
  int first;
  wide x[QUANTIZED_STEPS] = {};
  fm_lane_block blocks[QUANTIZED_STEPS];

public:
  __device__ __forceinline__ quantized_piece(const problem &p, int token, int index)
      : first(index * QUANTIZED_STEPS * QUANTIZED_STEP + fm_lane() * FM_LANE_ACTIVATIONS) {
#pragma unroll
    for (int i = 0, at = first; i < QUANTIZED_STEPS; i++, at += QUANTIZED_STEP)
      if (at < p.exchange.width)
        x[i] = wide::template load<WHOLE>(fm_at(&p.x, token, 0), at, p.exchange.width - at);
  }

  __device__ __forceinline__ void prepare(const problem &p) {
#pragma unroll
    for (int i = 0; i < QUANTIZED_STEPS; i++)
      blocks[i] = fm_lane_block::encode(x[i].widen(), p.power_of_two);
  }

  /* The mail has room for a whole last packet. */
  __device__ __forceinline__ void send(const problem &p, char *row) const {
    float *scales = (float *)(row + p.exchange.round.scales_at);
#pragma unroll
    for (int i = 0, at = first; i < QUANTIZED_STEPS; i++, at += QUANTIZED_STEP)
      if (at < p.exchange.width) {
        blocks[i].codes.template store<true>((uint8_t *)row + at, FM_LANE_ACTIVATIONS);
        if ((uint32_t)at % FM_ACTIVATION_BLOCK == 0)
          scales[(uint32_t)at / FM_ACTIVATION_BLOCK] = blocks[i].scale;
      }
  }
};

/* The rank that this lane's choice, `first` + lane, sends the token to: -1 if none, or if an
 * earlier choice does. */
FM_DEVICE int destination(const problem &p, int token, int first) {
  const auto rank_of = [&](int choice) {
    const int32_t id = choice < p.exchange.choices ? fm_index_at(&p.ids, token, choice) : -1;
    return fm_rank_of_expert(&p.exchange.round.mail, id);
  };
  const int rank = rank_of(first + fm_lane());
  return fm_is_first_with(rank, first, rank_of) ? rank : -1;
}

__global__ __launch_bounds__(FM_PIECE_THREADS) void claim(const problem p, const fm_desk desk,
                                                          const fm_cut cut) {
  fm_grid_dependency_sync();
  cut.for_each([&](int token, int) {
    for (int first = 0; first < p.exchange.choices; first += FM_WARP_SIZE)
      if (const int peer = destination(p, token, first); peer >= 0)
        fm_claim_place(p.exchange.round, desk, peer, token);
  });
}

/* A warp takes FM_WARP_SIZE choices for TABLE_PEERS peers. */
constexpr int TABLE_PEERS = 8;

__host__ __device__ fm_cut cut_tables(const fm_exchange &exchange, int tokens) {
  return {(tokens * exchange.choices + FM_WARP_SIZE - 1) / FM_WARP_SIZE,
          (exchange.round.mail.ranks + TABLE_PEERS - 1) / TABLE_PEERS};
}

/* The grid's last warps start on this, since they have the fewest rows. */
FM_DEVICE void send_tables(const problem &p, int tokens, uint64_t n) {
  const fm_mail &mail = p.exchange.round.mail;
  const auto send_part = [&](int stretch, int team) {
    const int at = stretch * FM_WARP_SIZE + fm_lane();
    const int token = at / p.exchange.choices;
    const int choice = at % p.exchange.choices;
    const int loaded = min(token, tokens - 1);
    const float weight = fm_float_or(&p.weights, loaded, choice, 0);
    const int32_t row = p.scatter.data ? fm_index_at(&p.scatter, loaded, choice) : 0;
    const int32_t id = fm_index_at(&p.ids, loaded, choice);
    const int peers = min(mail.ranks - team * TABLE_PEERS, TABLE_PEERS);
    int32_t *own =
        fm_lane() < peers ? fm_table_to(&mail, n, team * TABLE_PEERS + fm_lane()) : nullptr;
#pragma unroll 1
    for (int i = 0; i < peers; i++) {
      int32_t *word = fm_shuffle_pointer(own, i) + at;
      if (token < tokens)
        word[0] = id;
      if (token < tokens && p.weights_at)
        word[p.weights_at] = (int32_t)fm_bits_of(weight);
      if (token < tokens && p.scatter_at)
        word[p.scatter_at] = row;
    }
  };
  cut_tables(p.exchange, tokens).for_each(send_part, fm_piece_step() - 1 - fm_first_piece());
}

template <class Piece>
__global__ __launch_bounds__(FM_PIECE_THREADS, FM_SEND_CTAS_PER_SM) void send(const problem p,
                                                                              const fm_desk desk,
                                                                              const fm_cut cut) {
  fm_grid_dependency_sync();
  const fm_round &round = p.exchange.round;
  const fm_turn turn = fm_turn::of_send(round.mail);
  fm_check_capacity(p.exchange, desk);
  send_tables(p, turn.failed ? 0 : cut.rows, turn.n);
  cut.for_each([&](int token, int index) {
    const auto own_row = [&](int first) {
      const int peer = destination(p, token, first);
      return peer >= 0 && !turn.failed ? fm_row_to(&round, turn.n, peer, token) : nullptr;
    };
    Piece piece(p, token, index);
    char *row = own_row(0);
    piece.prepare(p);
    for (int first = FM_WARP_SIZE;; row = own_row(first), first += FM_WARP_SIZE) {
      for (fm_lane_mask left = fm_ballot(row); left; left &= left - 1)
        piece.send(p, fm_shuffle_pointer(row, fm_first_lane(left)));
      if (first >= p.exchange.choices)
        break;
    }
  });
  fm_post_notices(round, desk, turn.n, [&](int) { return cut.rows; });
}

__global__ __launch_bounds__(FM_PIECE_THREADS) void number(const problem p, const fm_desk desk,
                                                           const fm_numbering numbering) {
  const uint64_t n = fm_await_notices<false>(p.exchange.round, desk);
  numbering.count_run(p, desk, n);
  if (!fm_is_last_cta(desk))
    return;
  numbering.place_groups(p, desk, n);
  if (threadIdx.x == 0)
    fm_write_ticket(&p, n);
}

FM_DEVICE fm_row_place place_in_out(const problem &p, int row) {
  const int g = p.low_latency && row > 0 ? (uint32_t)row / (uint32_t)p.out_rows : 0;
  const int within = row - g * p.out_rows;
  return {(char *)fm_at(&p.out, g, within), (char *)fm_at(&p.out_scales, g, within),
          p.out_scales.stride[2] * p.out_scales.element_size};
}

FM_DEVICE void note_row(const problem &p, uint64_t n, int source, int token, int choice, int row) {
  *(int32_t *)fm_at3(&p.rows, source, token, choice) = row;
  if (!p.weights_at)
    return;
  const int32_t *weights = fm_table_from(&p.exchange.round.mail, n, source) + p.weights_at;
  *(int32_t *)fm_at3(&p.out_weights, source, token, choice) =
      row < 0 ? 0 : weights[token * p.exchange.choices + choice];
}

constexpr int RECEIVE_CTAS_PER_SM = 5;

template <bool WHOLE>
__global__ __launch_bounds__(FM_PIECE_THREADS,
                             RECEIVE_CTAS_PER_SM) void receive(const problem p, const fm_desk desk,
                                                               const fm_numbering numbering,
                                                               const fm_cut cut) {
  fm_grid_dependency_sync();
  const fm_exchange &exchange = p.exchange;
  const fm_turn turn = fm_turn::of_receive(exchange.round.mail);
  cut.for_each([&](int slot, int index) {
    const int source = slot / exchange.capacity;
    const int token = slot % exchange.capacity;
    for (int choice = fm_lane(); choice - fm_lane() < exchange.choices; choice += FM_WARP_SIZE) {
      int2 ticket =
          choice < exchange.choices ? desk.tickets[slot * exchange.choices + choice] : int2{-1, 0};
      ticket.x = turn.failed ? -1 : ticket.x;
      const char *from = fm_row_from(&exchange.round, turn.n, source, token);
      const int row = numbering.row_of(p, desk, ticket);
      if (fm_lane_mask left = fm_ballot(ticket.x >= 0)) {
        const fm_piece<WHOLE> piece(
            exchange, fm_row_place::in_mail(exchange.round, from, p.out_scales.element_size), index,
            p.out_scales.dtype);
        for (; left; left &= left - 1)
          piece.store(place_in_out(p, fm_shuffle(row, fm_first_lane(left))));
      }
      if (index == 0 && choice < exchange.choices)
        note_row(p, turn.n, source, token, choice, row);
    }
  });
}

template <fm_dtype TYPE> auto quantizer(bool whole) {
  return whole ? send<quantized_piece<TYPE, true>> : send<quantized_piece<TYPE, false>>;
}

fm_status run_send(const problem &p, const fm_exec *exec) {
  const fm_exchange &exchange = p.exchange;
  const int tokens = exchange.tokens > exchange.capacity ? 0 : exchange.tokens;
  const bool whole = fm_has_whole_packets(exchange, p.x, 1);
  fm_cut cut = fm_cut_for_copies(exchange, tokens);
  auto kernel = whole ? send<copied_piece<true>> : send<copied_piece<false>>;
  if (p.quantizes) {
    cut.pieces =
        (int)fm_max(fm_ceil_div(exchange.width, (int64_t)QUANTIZED_STEPS * QUANTIZED_STEP), 1);
    kernel = p.x.dtype == FM_BF16 ? quantizer<FM_BF16>(whole) : quantizer<FM_F16>(whole);
  }
  return fm_send(claim, kernel, p, cut, cut.total() + cut_tables(exchange, tokens).total(), exec);
}

/* A short receive leaves room on each SM, so that PDL can start the next kernel. */
fm_grid receive_grid(fm_cut cut, const fm_exec *exec) {
  const int64_t roomy = (int64_t)(RECEIVE_CTAS_PER_SM - 1) * exec->num_sms;
  return cut.grid().blocks.x <= 4 * roomy ? fm_piece_grid(cut.total(), roomy) : cut.grid();
}

fm_status run(const void *any, const fm_exec *exec) {
  const problem &p = *(const problem *)any;
  const fm_exchange &exchange = p.exchange;
  if (exchange.phases & FM_PHASE_SEND)
    FM_TRY(run_send(p, exec));
  if (!(exchange.phases & (FM_PHASE_COUNT | FM_PHASE_RECEIVE)))
    return FM_OK;
  const fm_desk &desk = fm_gpu_rank_of(exchange.group).desk;
  const fm_numbering numbering(exchange);
  FM_TRY(fm_nccl_join(exchange.group, exec));
  FM_TRY(fm_launch(number, numbering.grid(), exec, p, desk, numbering));
  if (!(exchange.phases & FM_PHASE_RECEIVE))
    return FM_OK;
  const fm_cut cut =
      fm_cut_for_copies(exchange, (int64_t)exchange.round.mail.ranks * exchange.capacity);
  return fm_launch(fm_has_whole_packets(exchange, p.out, 2) ? receive<true> : receive<false>,
                   receive_grid(cut, exec), exec, p, desk, numbering, cut);
}

} // namespace

fm_status fm_load_dispatch_kernels() {
  return fm_load_kernels(claim, send<copied_piece<true>>, send<copied_piece<false>>,
                         quantizer<FM_BF16>(true), quantizer<FM_BF16>(false),
                         quantizer<FM_F16>(true), quantizer<FM_F16>(false), number, receive<true>,
                         receive<false>);
}

FM_HOST_DATA const fm_kernel fm_moe_dispatch_gpu = {"moe_dispatch.gpu", FM_BACKEND_GPU, nullptr,
                                                    nullptr, run};
