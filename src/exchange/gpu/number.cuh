/* Numbering a dispatch's rows: a counting sort of the choices that arrived.
 *
 * Each source's choices are cut into runs, one for each warp. A warp counts its run into a cell for
 * each expert, which gives every choice a ticket: its cell, and how many came before it there. The
 * last CTA to finish takes a prefix sum of the cells, which are in the order of the rows. Bound by
 * the latency of about eight trips to L2. */
#ifndef FM_EXCHANGE_GPU_NUMBER_CUH
#define FM_EXCHANGE_GPU_NUMBER_CUH

#include "exchange/gpu/round.cuh"

class fm_numbering {
  using problem = fm_dispatch_problem;
  using cta = fm_cta<FM_PIECE_THREADS>;
  static constexpr int IN_FLIGHT = 8;
  static constexpr int BATCH = IN_FLIGHT * FM_WARP_SIZE;
  static_assert(FM_CELL_PADDING == 4 * cta::size);

  int choices;   /* of each source: C * k */
  int runs_each; /* likewise */
  int runs, run_length;

public:
  explicit fm_numbering(const fm_exchange &exchange)
      : choices(exchange.capacity * exchange.choices) {
    const int ranks = exchange.round.mail.ranks;
    runs_each = (int)fm_max(fm_min(fm_ceil_div(choices, BATCH), FM_MOST_RUNS / ranks), 1);
    runs = runs_each * ranks;
    run_length = (int)fm_round_up(fm_ceil_div(choices, runs_each), BATCH);
  }

  fm_grid grid() const { return fm_piece_grid(runs); }

  /* A choice that is not served here has the cell -1. With `scatter`, a ticket has its row. */
  __device__ __forceinline__ void count_run(const problem &p, const fm_desk &desk,
                                            uint64_t n) const {
    const fm_mail &mail = p.exchange.round.mail;
    const int run = (int)fm_first_piece();
    if (run >= runs)
      return;
    const int source = run / runs_each;
    const int32_t *table = fm_table_from(&mail, n, source);
    const int tokens =
        (int)fm_clamp(fm_notice_from(&mail, n, source)->count, 0, p.exchange.capacity);
    for (int g = fm_lane(); g < mail.local_experts; g += FM_WARP_SIZE)
      desk.cells[g * runs + run] = 0;
    const int begin = run % runs_each * run_length;
    const int end = min(begin + run_length, choices);
    for (int first = begin + fm_lane(); first - fm_lane() < end; first += BATCH) {
      int2 tickets[IN_FLIGHT];
      fm_lane_mask alike[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++)
        tickets[i] = {first + i * FM_WARP_SIZE < end ? table[first + i * FM_WARP_SIZE] : -1, 0};
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) {
        const bool sent = first + i * FM_WARP_SIZE < tokens * p.exchange.choices;
        const int g = sent ? fm_local_expert(&mail, tickets[i].x) : -1;
        tickets[i].x = g < 0 ? -1 : g * runs + run;
        alike[i] = fm_lanes_with(g);
        fm_warp_sync();
        if (g >= 0 && fm_lanes_before(alike[i]) == 0)
          tickets[i].y = atomicAdd(desk.cells + tickets[i].x, fm_count_lanes(alike[i]));
      }
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) {
        tickets[i].y =
            fm_shuffle(tickets[i].y, fm_first_lane(alike[i])) + fm_lanes_before(alike[i]);
        if (first + i * FM_WARP_SIZE < end)
          desk.tickets[source * choices + first + i * FM_WARP_SIZE] = tickets[i];
      }
    }
    if (p.scatter_at && p.exchange.phases & FM_PHASE_RECEIVE)
      take_given_rows(p, desk, table, source, begin, end);
  }

  /* The last CTA's part. It also writes the counts and the ends. */
  __device__ __forceinline__ void place_groups(const problem &p, const fm_desk &desk,
                                               uint64_t n) const {
    __shared__ int partials[FM_MAX_GROUP_WARPS];
    const fm_mail &mail = p.exchange.round.mail;
    scan_cells(desk, mail.local_experts * runs, partials);
    const int each = (mail.local_experts + cta::size - 1) / cta::size;
    const int first = (int)threadIdx.x * each;
    const int last = min(first + each, mail.local_experts);
    const auto count_of = [&](int g) { return desk.cells[(g + 1) * runs] - desk.cells[g * runs]; };
    const auto blocks_of = [&](int count) { /* of `alignment` rows */
                                            return (int)((uint32_t)(count + (p.alignment - 1)) /
                                                         (uint32_t)p.alignment);
    };
    int blocks = 0;
    int most = 0;
#pragma unroll 1
    for (int g = first; g < last; g++) {
      blocks += blocks_of(count_of(g));
      most = max(most, count_of(g));
    }
    int64_t end = (int64_t)fm_group_scan(cta{}, blocks, partials) * p.alignment;
    const int64_t needed = p.low_latency ? most : end + (int64_t)blocks * p.alignment;
    const bool overflows = p.exchange.phases & FM_PHASE_RECEIVE && needed > p.out_rows;
    fm_end_wait(desk, n);
    const bool failed = __syncthreads_or(fm_failure_now(mail) || overflows);
    if (overflows)
      fm_raise_own(mail, desk, FM_FAILED_RECEIVING);
#pragma unroll 1
    for (int g = first; g < last; g++) {
      const int count = failed ? 0 : count_of(g);
      desk.starts[g] = (p.low_latency ? g * p.out_rows : (int)end) - desk.cells[g * runs];
      end += (int64_t)blocks_of(count) * p.alignment;
      if (p.group_counts.data)
        *(int32_t *)fm_at(&p.group_counts, g, 0) = count;
      if (p.group_ends.data)
        *(int32_t *)fm_at(&p.group_ends, g, 0) = failed ? 0 : (int32_t)fm_min(end, INT32_MAX);
    }
  }

  /* In a later kernel. */
  __device__ __forceinline__ int row_of(const problem &p, const fm_desk &desk, int2 ticket) const {
    if (ticket.x < 0)
      return -1;
    return p.scatter_at ? ticket.y : desk.starts[ticket.x / runs] + desk.cells[ticket.x] + ticket.y;
  }

private:
  __device__ __forceinline__ void take_given_rows(const problem &p, const fm_desk &desk,
                                                  const int32_t *table, int source, int begin,
                                                  int end) const {
    const fm_mail &mail = p.exchange.round.mail;
    const int rows = p.out_rows * (p.low_latency ? mail.local_experts : 1);
    for (int choice = begin + fm_lane(); choice < end; choice += FM_WARP_SIZE) {
      int2 &ticket = desk.tickets[source * choices + choice];
      ticket.y = table[p.scatter_at + choice];
      if (ticket.x >= 0 && (ticket.y < 0 || ticket.y >= rows))
        fm_raise_own(mail, desk, FM_FAILED_RECEIVING);
    }
  }

  /* An exclusive prefix sum in place, with the total after the last cell. */
  FM_DEVICE void scan_cells(const fm_desk &desk, int cells, int *partials) {
    const int each = cells / FM_CELL_PADDING + 1;
    const int first = (int)threadIdx.x * each;
    const auto four_at = [&](int i) {
      const int4 four = ((const int4 *)desk.cells)[i];
      return int4{4 * i < cells ? four.x : 0, 4 * i + 1 < cells ? four.y : 0,
                  4 * i + 2 < cells ? four.z : 0, 4 * i + 3 < cells ? four.w : 0};
    };
    int sum = 0;
#pragma unroll 4
    for (int i = first; i < first + each; i++) {
      const int4 four = four_at(i);
      sum += four.x + four.y + four.z + four.w;
    }
    sum = fm_group_scan(cta{}, sum, partials);
#pragma unroll 1
    for (int i = first; i < first + each; i++) {
      const int4 four = four_at(i);
      const int half = sum + four.x + four.y;
      ((int4 *)desk.cells)[i] = {sum, sum + four.x, half, half + four.z};
      sum = half + four.z + four.w;
    }
    __syncthreads();
  }
};

#endif
