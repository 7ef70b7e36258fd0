#define _POSIX_C_SOURCE 200809L
#include "cpu/parallel.h"

#include "cpu/fork.h"

#include <omp.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

typedef struct loop {
  int64_t tasks, workers;
  fm_task *run;
  const void *job;
  int threads;
  fm_watch *watch;
  bool on_caller; /* whether the team's first thread is the one that made the call */
  _Atomic int64_t next;
  _Atomic int finished; /* threads */
} loop;

static void take_tasks(void *given) {
  loop *l = given;
  const int64_t worker = omp_get_thread_num();
  if (worker < l->workers)
    for (int64_t task = l->next++; task < l->tasks; task = l->next++) {
      fm_checkpoint();
      l->run(l->job, task, worker);
    }
}

/* In place of OpenMP's barrier, at which the caller could not poll for an interrupt. A long wait
 * sleeps for a small share of its length. */
static void await_team(loop *l, int size) {
  enum { SPIN_NS = 20000, YIELD_NS = 10000000 };
  const int64_t start = fm_host_nanoseconds();
  while (l->finished < size) {
    const int64_t waited = fm_host_nanoseconds() - start;
    if (waited > YIELD_NS)
      nanosleep(&(struct timespec){.tv_nsec = fm_min(waited / 128, YIELD_NS)}, NULL);
    else if (waited > SPIN_NS)
      sched_yield();
    fm_keep_watch(l->watch);
  }
}

static void run_team(void *given) {
  loop *l = given;
  /* The whole team even for a few tasks: libgomp ends the threads that a smaller team leaves out,
   * and the next call would have to start them again. */
#pragma omp parallel num_threads(l->threads)
  {
    const bool asks = l->watch && l->on_caller && omp_get_thread_num() == 0;
    fm_run_under(l->watch, asks, take_tasks, l);
    l->finished++;
    if (asks)
      await_team(l, omp_get_num_threads());
  }
}

void fm_parallel_for(const fm_exec *exec, int64_t tasks, fm_task *run, const void *job) {
  loop l = {.tasks = tasks,
            .workers = fm_workers(exec, tasks),
            .run = run,
            .job = job,
            .threads = exec->context.threads,
            .watch = fm_current_watch()};
  if (l.workers > 1) {
    l.on_caller = !fm_came_through_fork();
    if (l.on_caller)
      run_team(&l);
    else
      fm_run_on_deputy(run_team, &l, l.watch);
    fm_checkpoint();
  }
  /* With one worker, or if there was no thread to be had. */
  for (int64_t task = l.next; task < tasks; task++) {
    fm_checkpoint();
    run(job, task, 0);
  }
}
