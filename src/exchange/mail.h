/* How rows travel, on every device and transport.
 *
 * In a round, a rank gives each peer, itself included, some rows, then a table, and last a notice.
 * Each row has a slot, a number that both sides know:
 *
 *   round        slot of a row                                table, in 4-byte words
 *   all-to-all   its place in the run                         counts [n], none negative
 *   dispatch     its token t                                  ids, weights, scatter, each [C, k]
 *   combine      t * k + j; if pre-reduced, the first such j  none
 *
 * A peer on this machine is written to directly, in its block:
 *
 *   fm_progress | notices [2][R] | tables [2][R] | rows [2][max(R, k) * max_tokens]
 *
 * Round n, counted from 1, uses half n % 2. That half is free: to send n a rank has received n - 1,
 * which each peer sent after it had received n - 2. A rank that has failed stops waiting, and so it
 * writes only notices from then on.
 *
 * A peer on another machine is staged. It gets one message, which a transport carries from `out`
 * here to `in` there. Its rows are packed in any order, and places[slot] says where each is:
 *
 *   notice | table | places | rows */
#ifndef FM_EXCHANGE_MAIL_H
#define FM_EXCHANGE_MAIL_H

#include "core/base.h"

enum { FM_MAIL_LINE = 128, FM_SCALES_ALIGNMENT = 16, FM_MAX_RANKS = 1024, FM_MAX_CHOICES = 256 };

/* 0, or a cause and the rank at fault, in one word so that the first can be kept atomically. */
typedef uint32_t fm_failure;
enum {
  FM_FAILED_SILENT = 1, /* FM_TIMEOUT */
  FM_FAILED_SENDING,    /* FM_OVERFLOW: more rows than the capacity, or than x has */
  FM_FAILED_RECEIVING,  /* FM_OVERFLOW: a row outside out */
  FM_FAILED_SIGNATURE,  /* FM_MISMATCH */
  FM_FAILED_CHECKSUM,   /* FM_MISMATCH: see fm_notice */
  FM_FAILED_INTERRUPTED /* FM_TIMEOUT */
};

enum { FM_UNKNOWN_RANK = 0xffff }; /* for FM_FAILED_SILENT and FM_FAILED_CHECKSUM */

FM_INLINE fm_failure fm_failure_of(int cause, int64_t rank) {
  return (fm_failure)cause << 16 | (fm_failure)rank;
}

/* Kept on the device, so that a replayed graph goes on counting. It has a line to itself. */
typedef struct fm_progress {
  uint64_t round; /* the latest that was sent */
  fm_failure failure;
} fm_progress;

typedef struct __attribute__((aligned(FM_MAIL_LINE))) fm_notice {
  uint64_t round; /* the signal: stored last with release, and awaited with acquire until >= n */
  uint64_t signature;
  fm_failure failure; /* the sender's; if set, nothing else counts */
  int32_t count;      /* a dispatch's T; an all-to-all's run */
  int32_t rows;       /* in a staged message */
  /* In a combine, a hash of the rows that the sender gives less one of those that it expects. All
   * ranks' add up to 0 if they go by one dispatch. */
  uint32_t checksum;
} fm_notice;

typedef struct fm_peer {
  char *out; /* its block as mapped here, or if staged the message to it */
  char *in;  /* if staged, the message from it */
  bool staged;
} fm_peer;

/* What stays the same for a group. */
typedef struct fm_mail {
  char *block;
  const fm_peer *peers;           /* [R], on the device */
  int64_t tables_at, table_bytes; /* in a block; of one table */
  int64_t rows_at, half_bytes;    /* in a block; of one half's rows */
  int64_t timeout_ns;
  int32_t rank, ranks, local_experts; /* R and G */
} fm_mail;

/* What a call adds. A row is its values, then its scales at scales_at, with no gaps between them.
 */
typedef struct fm_round {
  fm_mail mail;
  uint64_t signature;             /* of all that the ranks must agree on; never 0 */
  int64_t value_bytes, scales_at; /* the latter a multiple of 16 */
  int64_t pitch;                  /* of rows, a multiple of FM_MAIL_LINE */
  int64_t places_at, packed_at;   /* in a message */
  int32_t most_packed;            /* the rows that a message has room for; at least 1 */
  int32_t source_slots; /* C; or 0 in a combine, where no two sources have the same slot */
} fm_round;

FM_INLINE fm_progress *fm_progress_of(const fm_mail *mail) { return (fm_progress *)mail->block; }

/* The next three find what `source` wrote for round n in `box`: a block, or if staged a message. */
FM_INLINE fm_notice *fm_notice_in(const fm_mail *mail, char *box, bool staged, uint64_t n,
                                  int64_t source) {
  return (fm_notice *)box + (staged ? 0 : 1 + (int64_t)(n % 2) * mail->ranks + source);
}

FM_INLINE int32_t *fm_table_in(const fm_mail *mail, char *box, bool staged, uint64_t n,
                               int64_t source) {
  const int64_t table = (int64_t)(n % 2) * mail->ranks + source;
  return (int32_t *)(box + (staged ? (int64_t)sizeof(fm_notice)
                                   : mail->tables_at + table * mail->table_bytes));
}

FM_INLINE char *fm_slot_in(const fm_round *round, char *block, uint64_t n, int64_t source,
                           int64_t slot) {
  return block + round->mail.rows_at + (int64_t)(n % 2) * round->mail.half_bytes +
         (source * round->source_slots + slot) * round->pitch;
}

FM_INLINE int32_t *fm_places_in(const fm_round *round, char *message) {
  return (int32_t *)(message + round->places_at);
}

/* A place that was never written, or that overflowed, is still in bounds. */
FM_INLINE char *fm_packed_in(const fm_round *round, char *message, int64_t place) {
  return message + round->packed_at + fm_clamp(place, 0, round->most_packed - 1) * round->pitch;
}

FM_INLINE int64_t fm_message_bytes(const fm_round *round, int64_t rows) {
  return round->packed_at + rows * round->pitch;
}

FM_INLINE fm_notice *fm_notice_to(const fm_mail *mail, uint64_t n, int64_t peer) {
  return fm_notice_in(mail, mail->peers[peer].out, mail->peers[peer].staged, n, mail->rank);
}

FM_INLINE int32_t *fm_table_to(const fm_mail *mail, uint64_t n, int64_t peer) {
  return fm_table_in(mail, mail->peers[peer].out, mail->peers[peer].staged, n, mail->rank);
}

/* For a staged peer, the slot's place must have been written. */
FM_INLINE char *fm_row_to(const fm_round *round, uint64_t n, int64_t peer, int64_t slot) {
  const fm_peer to = round->mail.peers[peer];
  return to.staged ? fm_packed_in(round, to.out, fm_places_in(round, to.out)[slot])
                   : fm_slot_in(round, to.out, n, round->mail.rank, slot);
}

FM_INLINE const fm_notice *fm_notice_from(const fm_mail *mail, uint64_t n, int64_t peer) {
  const fm_peer from = mail->peers[peer];
  return fm_notice_in(mail, from.staged ? from.in : mail->block, from.staged, n, peer);
}

FM_INLINE const int32_t *fm_table_from(const fm_mail *mail, uint64_t n, int64_t peer) {
  const fm_peer from = mail->peers[peer];
  return fm_table_in(mail, from.staged ? from.in : mail->block, from.staged, n, peer);
}

FM_INLINE const char *fm_row_from(const fm_round *round, uint64_t n, int64_t peer, int64_t slot) {
  const fm_peer from = round->mail.peers[peer];
  return from.staged ? fm_packed_in(round, from.in, fm_places_in(round, from.in)[slot])
                     : fm_slot_in(round, round->mail.block, n, peer, slot);
}

/* What a notice that has arrived means for its receiver. */
FM_INLINE fm_failure fm_notice_failure(const fm_round *round, const fm_notice *notice,
                                       int64_t peer) {
  if (notice->failure)
    return notice->failure;
  return notice->signature == round->signature ? 0 : fm_failure_of(FM_FAILED_SIGNATURE, peer);
}

#endif
