#include "exchange/host.h"

static void add_term(fm_terms *terms, const void *row, float weight) {
  terms->rows[terms->count] = row;
  terms->weights[terms->count++] = weight;
}

static void send_rows(const fm_host_job *job, int64_t peer, int64_t token) {
  const fm_combine_problem *p = job->problem;
  const fm_exchange *e = &p->exchange;
  for (int32_t j = 0; j < e->choices; j++)
    if (fm_combined_row(p, peer, token, j) >= 0)
      fm_host_copy(job, fm_row_to(&e->round, job->round, peer, token * e->choices + j),
                   fm_at(&p->x, fm_combined_row(p, peer, token, j), 0), e->round.value_bytes);
}

static void send_sum(const fm_host_job *job, int64_t peer, int64_t token) {
  const fm_combine_problem *p = job->problem;
  const fm_exchange *e = &p->exchange;
  fm_terms terms;
  fm_terms_begin(&terms, p->x.dtype);
  int64_t slot = 0;
  for (int32_t j = 0; j < e->choices; j++) {
    if (fm_combined_row(p, peer, token, j) < 0)
      continue;
    slot = terms.count ? slot : token * e->choices + j;
    add_term(&terms, fm_at(&p->x, fm_combined_row(p, peer, token, j), 0),
             fm_row_weight(p, peer, token, j));
  }
  if (terms.count)
    job->kernels->sum(&terms, e->width, p->x.dtype, fm_row_to(&e->round, job->round, peer, slot));
}

static bool send(fm_host_job *job) {
  const fm_combine_problem *p = job->problem;
  const fm_exchange *e = &p->exchange;
  if (e->tokens > e->capacity)
    return false;
  job->checksum = fm_checksum_of_ticket(p);
  int64_t rows = 0;
  int64_t tokens = 0; /* up to the last that has a row */
  for (int32_t peer = 0; peer < e->round.mail.ranks; peer++)
    for (int32_t t = 0; t < e->capacity; t++)
      for (int32_t j = 0, found = 0; j < e->choices; j++) {
        const int32_t row = fm_combined_row(p, peer, t, j);
        job->checksum += fm_checksum_of_choice(p, peer, t, j);
        if (row < 0)
          continue;
        const bool travels = !p->prereduces || found++ == 0;
        if (row >= p->x_rows || (travels && !fm_host_reserve(job, peer, t * e->choices + j)))
          return false;
        rows++;
        tokens = fm_max(tokens, t + 1);
      }
  fm_host_for(job, e->round.mail.ranks, tokens, rows * e->round.value_bytes,
              p->prereduces ? send_sum : send_rows);
  return true;
}

static void sum_token(const fm_host_job *job, int64_t part, int64_t token) {
  (void)part;
  const fm_combine_problem *p = job->problem;
  const fm_exchange *e = &p->exchange;
  fm_terms terms;
  fm_terms_begin(&terms, p->x.dtype);
  int32_t peers[FM_MAX_CHOICES];
  for (int32_t j = 0; j < e->choices; j++) {
    peers[j] = fm_rank_of_expert(&e->round.mail, fm_index_at(&p->ids, token, j));
    if (peers[j] >= 0 && (!p->prereduces || fm_host_find(peers, peers[j]) == j))
      add_term(&terms, fm_row_from(&e->round, job->round, peers[j], token * e->choices + j),
               fm_float_or(&p->weights, token, j, 1));
  }
  if (p->addend.data) {
    terms.addend = fm_at(&p->addend, token, 0);
    terms.addend_dtype = p->addend.dtype;
  }
  job->kernels->sum(&terms, e->width, p->out.dtype, fm_at(&p->out, token, 0));
}

static bool receive(fm_host_job *job) {
  const fm_exchange *e = job->problem;
  if (e->tokens > e->capacity) /* the send had other ids */
    return false;
  fm_host_for(job, 1, e->tokens, e->round.value_bytes * e->tokens * e->choices, sum_token);
  return true;
}

/* All bits set is a NaN in every dtype. */
static void blank(const fm_host_job *job) {
  const fm_combine_problem *p = job->problem;
  for (int64_t t = 0; t < p->exchange.tokens; t++)
    memset(fm_at(&p->out, t, 0), 0xff, (size_t)p->exchange.width * p->out.element_size);
}

const fm_host_plan fm_combine_plan = {send, receive, blank};
