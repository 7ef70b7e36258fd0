/* One thread writes the tables and numbers the rows, which is little beside copying them. An item
 * is then a token, which is read once and copied from the cache to all its places. */
#include "exchange/host.h"

#include "moe/permute.h"

static int32_t id_of(const fm_dispatch_problem *p, int64_t token, int64_t choice) {
  return fm_index_at(&p->ids, token, choice);
}

/* Lists the ranks that a token goes to, each once. */
static int32_t list_peers(const fm_dispatch_problem *p, int64_t token, int32_t *peers) {
  int32_t count = 0;
  for (int32_t j = 0; j < p->exchange.choices; j++) {
    peers[count] = fm_rank_of_expert(&p->exchange.round.mail, id_of(p, token, j));
    count += peers[count] >= 0 && fm_host_find(peers, peers[count]) == count;
  }
  return count;
}

static void send_token(const fm_host_job *job, int64_t part, int64_t token) {
  (void)part;
  const fm_dispatch_problem *p = job->problem;
  const fm_round *round = &p->exchange.round;
  int32_t peers[FM_MAX_CHOICES];
  const int32_t count = list_peers(p, token, peers);
  fm_host_row row = fm_host_row_of(&p->x, &p->x_scales, 1, token, 0);
  for (int32_t i = 0; i < count; i++) {
    char *slot = fm_row_to(round, job->round, peers[i], token);
    if (i > 0 || !p->quantizes) {
      fm_host_pack(job, slot, row);
      continue;
    }
    row = (fm_host_row){slot, slot + round->scales_at, sizeof(float), sizeof(float)};
    job->kernels->quantize(fm_at(&p->x, token, 0), p->x.dtype, p->exchange.width, p->power_of_two,
                           (uint8_t *)row.values, (float *)row.scales);
  }
}

static void write_table(const fm_exchange *e, const fm_view *from, int32_t *to) {
  for (int64_t t = 0; t < e->tokens; t++)
    for (int64_t j = 0; j < e->choices; j++)
      *to++ = FM_TYPE(from->dtype) & FM_INDICES ? fm_index_at(from, t, j)
                                                : (int32_t)fm_bits_of(fm_float_or(from, t, j, 0));
}

static bool send(fm_host_job *job) {
  const fm_dispatch_problem *p = job->problem;
  const fm_exchange *e = &p->exchange;
  const fm_mail *mail = &e->round.mail;
  if (e->tokens > e->capacity)
    return false;
  for (int32_t peer = 0; peer < mail->ranks; peer++) {
    int32_t *table = fm_table_to(mail, job->round, peer);
    write_table(e, &p->ids, table);
    if (p->weights_at)
      write_table(e, &p->weights, table + p->weights_at);
    if (p->scatter_at)
      write_table(e, &p->scatter, table + p->scatter_at);
    fm_notice_to(mail, job->round, peer)->count = e->tokens;
  }
  int64_t rows = 0;
  for (int64_t t = 0; t < e->tokens; t++) {
    int32_t peers[FM_MAX_CHOICES];
    const int32_t count = list_peers(p, t, peers);
    for (int32_t i = 0; i < count; i++)
      fm_host_reserve(job, peers[i], t);
    rows += count;
  }
  fm_host_for(job, 1, e->tokens, rows * e->round.value_bytes, send_token);
  return true;
}

/* How many of a peer's ids count. */
static int64_t choices_from(const fm_host_job *job, int32_t peer) {
  const fm_exchange *e = job->problem;
  const int32_t tokens = fm_notice_from(&e->round.mail, job->round, peer)->count;
  return fm_clamp(tokens, 0, e->capacity) * e->choices;
}

/* Turns each expert's count into its first row. False if the rows do not fit. */
static bool place_experts(const fm_dispatch_problem *p, int64_t *next) {
  int64_t end = 0;
  bool fits = true;
  for (int64_t g = 0; g < p->exchange.round.mail.local_experts; g++) {
    const int64_t count = next[g];
    next[g] = p->low_latency ? g * p->out_rows : end;
    end += fm_round_up(count, p->alignment);
    fits &= (p->low_latency ? count : end) <= p->out_rows;
    *(int32_t *)fm_at(&p->group_counts, g, 0) = (int32_t)count;
    if (p->group_ends.data)
      *(int32_t *)fm_at(&p->group_ends, g, 0) = (int32_t)fm_min(end, INT32_MAX);
  }
  return fits;
}

static void write_choice(const fm_dispatch_problem *p, int64_t peer, int64_t t, int64_t j,
                         int32_t row, const int32_t *weight) {
  *(int32_t *)fm_at3(&p->rows, peer, t, j) = row;
  if (p->out_weights.data)
    memcpy(fm_at3(&p->out_weights, peer, t, j), weight ? weight : &(int32_t){0}, sizeof(float));
}

/* False if a scattered row is outside out. */
static bool number_rows(const fm_host_job *job, int32_t peer, int64_t *next) {
  const fm_dispatch_problem *p = job->problem;
  const fm_exchange *e = &p->exchange;
  const fm_mail *mail = &e->round.mail;
  const int64_t room = (int64_t)p->out_rows * (p->low_latency ? mail->local_experts : 1);
  const int32_t *table = fm_table_from(mail, job->round, peer);
  const int64_t choices = choices_from(job, peer);
  for (int64_t t = 0, i = 0; t < e->capacity; t++)
    for (int64_t j = 0; j < e->choices; j++, i++) {
      const int32_t g = i < choices ? fm_local_expert(mail, table[i]) : -1;
      if (g < 0) {
        write_choice(p, peer, t, j, -1, NULL);
        continue;
      }
      const int64_t row = p->scatter_at ? table[p->scatter_at + i] : next[g]++;
      if (row < 0 || row >= room)
        return false;
      write_choice(p, peer, t, j, (int32_t)row, &table[p->weights_at + i]);
    }
  return true;
}

static void receive_token(const fm_host_job *job, int64_t peer, int64_t token) {
  const fm_dispatch_problem *p = job->problem;
  for (int32_t j = 0; j < p->exchange.choices; j++) {
    const int32_t row = *(const int32_t *)fm_at3(&p->rows, peer, token, j);
    if (row >= 0)
      fm_host_unpack(
          job, fm_host_row_of(&p->out, &p->out_scales, 2, row / p->out_rows, row % p->out_rows),
          fm_row_from(&p->exchange.round, job->round, peer, token));
  }
}

static bool receive(fm_host_job *job) {
  const fm_dispatch_problem *p = job->problem;
  const fm_exchange *e = &p->exchange;
  const fm_mail *mail = &e->round.mail;
  int64_t next[FM_PERMUTE_MAX_GROUPS];
  memset(next, 0, (size_t)mail->local_experts * sizeof *next);
  int64_t rows = 0;
  int64_t tokens = 0; /* the most that a peer has */
  for (int32_t peer = 0; peer < mail->ranks; peer++) {
    const int32_t *ids = fm_table_from(mail, job->round, peer);
    const int64_t choices = choices_from(job, peer);
    tokens = fm_max(tokens, choices / e->choices);
    for (int64_t i = 0; i < choices; i++) {
      const int32_t g = fm_local_expert(mail, ids[i]);
      if (g >= 0)
        next[g]++, rows++;
    }
  }
  const bool fits = place_experts(p, next);
  fm_write_ticket(p, job->round);
  if (!(e->phases & FM_PHASE_RECEIVE))
    return true;
  if (!fits)
    return false;
  for (int32_t peer = 0; peer < mail->ranks; peer++)
    if (!number_rows(job, peer, next))
      return false;
  fm_host_for(job, mail->ranks, tokens, rows * e->round.value_bytes, receive_token);
  return true;
}

static void blank(const fm_host_job *job) {
  const fm_dispatch_problem *p = job->problem;
  const fm_exchange *e = &p->exchange;
  int64_t none[FM_PERMUTE_MAX_GROUPS] = {0};
  place_experts(p, none);
  fm_write_ticket(p, job->round);
  for (int32_t peer = 0; e->phases & FM_PHASE_RECEIVE && peer < e->round.mail.ranks; peer++)
    for (int64_t t = 0; t < e->capacity; t++)
      for (int64_t j = 0; j < e->choices; j++)
        write_choice(p, peer, t, j, -1, NULL);
}

const fm_host_plan fm_dispatch_plan = {send, receive, blank};
