#include "exchange/host.h"

/* Where each rank's run starts, and last where all end. */
typedef struct runs {
  fm_host_job job;
  int64_t starts[FM_MAX_RANKS + 1];
} runs;

static int32_t *count_at(const fm_view *counts, int64_t rank, int64_t i) {
  return fm_at(counts, rank, i);
}

static void send_row(const fm_host_job *job, int64_t peer, int64_t slot) {
  const fm_all_to_all_problem *p = job->problem;
  const int64_t *starts = ((const runs *)job)->starts;
  if (slot < starts[peer + 1] - starts[peer])
    fm_host_pack(job, fm_row_to(&p->exchange.round, job->round, peer, slot),
                 fm_host_row_of(&p->x, &p->x_scales, 1, starts[peer] + slot, 0));
}

static void receive_row(const fm_host_job *job, int64_t peer, int64_t slot) {
  const fm_all_to_all_problem *p = job->problem;
  const int64_t *starts = ((const runs *)job)->starts;
  if (slot < starts[peer + 1] - starts[peer])
    fm_host_unpack(job, fm_host_row_of(&p->out, &p->out_scales, 1, starts[peer] + slot, 0),
                   fm_row_from(&p->exchange.round, job->round, peer, slot));
}

/* False if the runs have more than `room` rows. */
static bool move_rows(runs *all, int64_t room, fm_host_item *move) {
  const fm_round *round = &((const fm_exchange *)all->job.problem)->round;
  const int64_t rows = all->starts[round->mail.ranks];
  if (rows > room)
    return false;
  int64_t longest = 0;
  for (int32_t peer = 0; peer < round->mail.ranks; peer++)
    longest = fm_max(longest, all->starts[peer + 1] - all->starts[peer]);
  fm_host_for(&all->job, round->mail.ranks, longest, rows * round->value_bytes, move);
  return true;
}

static bool send(fm_host_job *job) {
  const fm_all_to_all_problem *p = job->problem;
  const fm_exchange *e = &p->exchange;
  const fm_mail *mail = &e->round.mail;
  runs all = {.job = *job};
  for (int32_t peer = 0; peer < mail->ranks; peer++) {
    int32_t *table = fm_table_to(mail, job->round, peer);
    int64_t run = 0;
    for (int32_t i = 0; i < e->choices; i++)
      run += table[i] = (int32_t)fm_max(fm_index_at(&p->counts, peer, i), 0);
    if (run > e->capacity)
      return false;
    for (int64_t slot = 0; slot < run; slot++)
      fm_host_reserve(job, peer, slot);
    fm_notice_to(mail, job->round, peer)->count = (int32_t)run;
    all.starts[peer + 1] = all.starts[peer] + run;
  }
  return move_rows(&all, e->tokens, send_row);
}

static bool receive(fm_host_job *job) {
  const fm_all_to_all_problem *p = job->problem;
  const fm_exchange *e = &p->exchange;
  const fm_mail *mail = &e->round.mail;
  runs all = {.job = *job};
  for (int32_t peer = 0; peer < mail->ranks; peer++) {
    const int32_t *table = fm_table_from(mail, job->round, peer);
    for (int32_t i = 0; i < e->choices; i++)
      *count_at(&p->out_counts, peer, i) = table[i];
    const int32_t run = fm_notice_from(mail, job->round, peer)->count;
    all.starts[peer + 1] = all.starts[peer] + fm_clamp(run, 0, e->capacity);
  }
  return move_rows(&all, p->out_rows, receive_row);
}

static void blank(const fm_host_job *job) {
  const fm_all_to_all_problem *p = job->problem;
  for (int32_t peer = 0; peer < p->exchange.round.mail.ranks; peer++)
    for (int32_t i = 0; i < p->exchange.choices; i++)
      *count_at(&p->out_counts, peer, i) = 0;
}

const fm_host_plan fm_all_to_all_plan = {send, receive, blank};
