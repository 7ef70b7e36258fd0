/* What the exchange kernels share. A kernel does the problem's phases in order, with the
 * transport's part in them. It runs even if there are no rows, or the group has failed. */
#ifndef FM_EXCHANGE_EXCHANGE_H
#define FM_EXCHANGE_EXCHANGE_H

#include "exchange/group.h"

FM_BEGIN_C

enum { FM_EXCHANGE_ALL_TO_ALL, FM_EXCHANGE_DISPATCH, FM_EXCHANGE_COMBINE };

/* The first member of each problem. */
typedef struct fm_exchange {
  fm_round round;
  fm_group *group;          /* for the host */
  int32_t kind;             /* FM_EXCHANGE_* */
  int32_t phases;           /* FM_PHASE_*; never 0, nor COUNT with RECEIVE */
  int32_t tokens, capacity; /* T, which may be more than C, and C */
  int32_t choices;          /* k, or an all-to-all's n */
  int32_t width, scales;    /* D, and S or 0 */
} fm_exchange;

typedef struct fm_all_to_all_problem {
  fm_exchange exchange;
  fm_view x, x_scales, counts, out, out_scales, out_counts;
  int32_t out_rows; /* M */
} fm_all_to_all_problem;

/* out and out_scales are [G, M, ...] in both modes: normal mode has one such group. */
typedef struct fm_dispatch_problem {
  fm_exchange exchange;
  fm_view x, x_scales, ids, weights, scatter;
  fm_view out, out_scales, out_weights, rows, group_counts, group_ends, ticket;
  int32_t out_rows, alignment; /* M */
  /* Where they start in a table, in words, or 0 without them. A view cannot tell if T is 0. */
  int32_t weights_at, scatter_at;
  bool low_latency, quantizes, power_of_two;
} fm_dispatch_problem;

typedef struct fm_combine_problem {
  fm_exchange exchange;
  fm_view x, rows, row_weights, ids, weights, addend, out, ticket;
  int32_t x_rows; /* M */
  bool prereduces;
} fm_combine_problem;

/* The rank that serves an id, or -1. */
FM_INLINE int32_t fm_rank_of_expert(const fm_mail *mail, int32_t id) {
  const uint32_t rank = (uint32_t)id / (uint32_t)mail->local_experts;
  return rank < (uint32_t)mail->ranks ? (int32_t)rank : -1;
}

/* The expert's number on this rank, or -1. */
FM_INLINE int32_t fm_local_expert(const fm_mail *mail, int32_t id) {
  const uint32_t local = (uint32_t)id - (uint32_t)(mail->rank * mail->local_experts);
  return local < (uint32_t)mail->local_experts ? (int32_t)local : -1;
}

/* The address of element [i, j, l]. */
FM_INLINE void *fm_at3(const fm_view *view, int64_t i, int64_t j, int64_t l) {
  return (char *)fm_at(view, i, j) + l * view->stride[2] * view->element_size;
}

FM_INLINE int32_t fm_combined_row(const fm_combine_problem *p, int64_t peer, int64_t token,
                                  int64_t choice) {
  return fm_load_index(fm_at3(&p->rows, peer, token, choice), p->rows.dtype, 0);
}

FM_INLINE float fm_row_weight(const fm_combine_problem *p, int64_t peer, int64_t token,
                              int64_t choice) {
  const fm_view *weights = &p->row_weights;
  return weights->data ? fm_load_wide(fm_at3(weights, peer, token, choice), weights->dtype, 0) : 1;
}

/* Of a slot on its way between two ranks, or of a rank's ticket. */
FM_INLINE uint32_t fm_checksum_term(int64_t from, int64_t to, uint32_t number) {
  const uint64_t hash = fm_hash(fm_hash(0, (from * FM_MAX_RANKS + to) << 32 | number), 0);
  return (uint32_t)(hash >> 32);
}

/* What choice j of token t of a peer adds to this rank's checksum. For the rank's own tokens, that
 * includes what it expects. */
FM_INLINE uint32_t fm_checksum_of_choice(const fm_combine_problem *p, int32_t peer, int32_t t,
                                         int32_t j) {
  const fm_mail *mail = &p->exchange.round.mail;
  const uint32_t slot = (uint32_t)(t * p->exchange.choices + j);
  const bool is_own = peer == mail->rank && t < p->exchange.tokens;
  const int32_t id = is_own ? fm_index_at(&p->ids, t, j) : -1;
  const bool gives = fm_combined_row(p, peer, t, j) >= 0;
  const int32_t server = fm_rank_of_expert(mail, id);
  return (gives ? fm_checksum_term(mail->rank, peer, slot) : 0) -
         (server >= 0 ? fm_checksum_term(server, peer, slot) : 0);
}

/* Each rank gives its ticket to the next, and expects the same from the one before. */
FM_INLINE uint32_t fm_checksum_of_ticket(const fm_combine_problem *p) {
  const fm_mail *mail = &p->exchange.round.mail;
  const uint32_t ticket = p->ticket.data ? (uint32_t)fm_index_at(&p->ticket, 0, 0) : 0;
  return fm_checksum_term(FM_MAX_RANKS, (mail->rank + 1) % mail->ranks, ticket) -
         fm_checksum_term(FM_MAX_RANKS, mail->rank, ticket);
}

FM_INLINE void fm_write_ticket(const fm_dispatch_problem *p, uint64_t round) {
  if (p->ticket.data)
    *(int32_t *)p->ticket.data = (int32_t)(round & INT32_MAX);
}

extern const fm_kernel fm_all_to_all_reference, fm_all_to_all_gpu;
extern const fm_kernel fm_moe_dispatch_reference, fm_moe_dispatch_gpu;
extern const fm_kernel fm_moe_combine_reference, fm_moe_combine_gpu;
FM_DECLARE_CPU_KERNELS(fm_all_to_all);
FM_DECLARE_CPU_KERNELS(fm_moe_dispatch);
FM_DECLARE_CPU_KERNELS(fm_moe_combine);

FM_END_C

#endif
