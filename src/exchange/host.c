#include "exchange/host.h"

#include "cpu/parallel.h"

/* A step that writes more than STREAM_BYTES would only push its own rows out of the caches. */
enum { TASK_BYTES = 1 << 18, STREAM_BYTES = 4 << 20 };

static const fm_exchange *exchange_of(const fm_host_job *job) { return job->problem; }

fm_status fm_host_run(const void *problem, const fm_exec *exec, const fm_row_kernels *kernels) {
  static const fm_host_plan *const plans[] = {[FM_EXCHANGE_ALL_TO_ALL] = &fm_all_to_all_plan,
                                              [FM_EXCHANGE_DISPATCH] = &fm_dispatch_plan,
                                              [FM_EXCHANGE_COMBINE] = &fm_combine_plan};
  const fm_exchange *e = problem;
  const fm_host_plan *plan = plans[e->kind];
  fm_host_job job = {.problem = problem, .kernels = kernels, .exec = exec};
  const fm_mail *mail = &e->round.mail;
  fm_progress *progress = fm_progress_of(mail);
  job.round = e->phases & FM_PHASE_SEND ? ++progress->round : progress->round;
  if (e->phases & FM_PHASE_SEND) {
    for (int32_t peer = 0; !progress->failure && peer < mail->ranks; peer++)
      if (mail->peers[peer].staged)
        fm_notice_to(mail, job.round, peer)->rows = 0;
    if (!progress->failure && !plan->send(&job))
      progress->failure = fm_failure_of(FM_FAILED_SENDING, mail->rank);
    fm_host_post(e, job.round, job.checksum);
  }
  if (e->phases == FM_PHASE_SEND)
    return FM_OK;
  fm_host_await(e, job.round);
  if (!progress->failure && !plan->receive(&job))
    progress->failure = fm_failure_of(FM_FAILED_RECEIVING, mail->rank);
  if (progress->failure)
    plan->blank(&job);
  return FM_OK;
}

typedef struct loop {
  const fm_host_job *job;
  fm_host_item *run;
  int64_t items, all, each; /* in a part, in all parts, and in a task */
} loop;

static void run_task(const void *given, int64_t task, int64_t worker) {
  (void)worker;
  const loop *l = given;
  for (int64_t i = task * l->each; i < fm_min((task + 1) * l->each, l->all); i++)
    l->run(l->job, i / l->items, i % l->items);
  if (l->job->streams)
    l->job->kernels->fence();
}

void fm_host_for(fm_host_job *job, int64_t parts, int64_t items, int64_t bytes, fm_host_item *run) {
  const int64_t all = parts * items;
  if (all == 0)
    return;
  job->streams = job->kernels->stream && bytes > STREAM_BYTES;
  const int64_t tasks = job->kernels->threaded ? fm_max(bytes / TASK_BYTES, 1) : 1;
  const loop l = {job, run, items, all, fm_ceil_div(all, tasks)};
  fm_parallel_for(job->exec, fm_ceil_div(all, l.each), run_task, &l);
}

bool fm_host_reserve(const fm_host_job *job, int64_t peer, int64_t slot) {
  const fm_round *round = &exchange_of(job)->round;
  const fm_peer *to = &round->mail.peers[peer];
  if (!to->staged)
    return true;
  fm_notice *notice = fm_notice_to(&round->mail, job->round, peer);
  if (notice->rows == round->most_packed)
    return false;
  fm_places_in(round, to->out)[slot] = notice->rows++;
  return true;
}

void fm_host_copy(const fm_host_job *job, void *to, const void *from, int64_t bytes) {
  if (job->streams)
    job->kernels->stream(to, from, (size_t)bytes);
  else
    memcpy(to, from, (size_t)bytes);
}

fm_host_row fm_host_row_of(const fm_view *values, const fm_view *scales, int last, int64_t i,
                           int64_t j) {
  return (fm_host_row){fm_at(values, i, j), scales->data ? fm_at(scales, i, j) : NULL,
                       scales->element_size, scales->stride[last] * scales->element_size};
}

static void copy_scales(char *to, int64_t to_step, const char *from, int64_t from_step,
                        int64_t size, int64_t count) {
  if (to_step == size && from_step == size) {
    memcpy(to, from, (size_t)(count * size));
    return;
  }
  for (int64_t s = 0; s < count; s++)
    if (size == 1)
      to[s * to_step] = from[s * from_step];
    else
      memcpy(to + s * to_step, from + s * from_step, sizeof(float));
}

void fm_host_pack(const fm_host_job *job, char *slot, fm_host_row from) {
  const fm_exchange *e = exchange_of(job);
  fm_host_copy(job, slot, from.values, e->round.value_bytes);
  if (from.scales)
    copy_scales(slot + e->round.scales_at, from.scale_size, from.scales, from.scale_step,
                from.scale_size, e->scales);
}

void fm_host_unpack(const fm_host_job *job, fm_host_row to, const char *slot) {
  const fm_exchange *e = exchange_of(job);
  fm_host_copy(job, to.values, slot, e->round.value_bytes);
  if (to.scales)
    copy_scales(to.scales, to.scale_step, slot + e->round.scales_at, to.scale_size, to.scale_size,
                e->scales);
}
