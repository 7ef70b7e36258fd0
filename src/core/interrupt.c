#define _GNU_SOURCE
#include "core/interrupt.h"

#include "core/status.h"

#include <setjmp.h>
#include <time.h>

enum { PERIOD_NS = 100000000 };

struct fm_watch {
  int32_t (*interrupted)(void *user);
  void *user;
  int64_t due;
  _Atomic bool stopped;
};

typedef struct frame {
  fm_watch *watch;
  bool asks;
  jmp_buf exit;
} frame;

static _Thread_local frame *current;

static int64_t read_clock(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

int64_t fm_host_nanoseconds(void) { return read_clock(CLOCK_MONOTONIC); }

fm_watch *fm_current_watch(void) { return current ? current->watch : NULL; }

void fm_keep_watch(fm_watch *watch) {
  if (!watch || watch->stopped || read_clock(CLOCK_MONOTONIC_COARSE) < watch->due)
    return;
  frame *own = current;
  current = NULL; /* the caller's function may make calls of its own */
  watch->stopped = watch->interrupted(watch->user) != 0;
  current = own;
  watch->due = read_clock(CLOCK_MONOTONIC_COARSE) + PERIOD_NS;
}

void fm_checkpoint(void) {
  frame *own = current;
  if (!own)
    return;
  if (own->asks)
    fm_keep_watch(own->watch);
  if (own->watch->stopped)
    _longjmp(own->exit, 1);
}

void fm_run_under(fm_watch *watch, bool asks, void (*body)(void *), void *argument) {
  frame *const outer = current;
  frame own;
  own.watch = watch;
  own.asks = asks;
  current = watch ? &own : NULL;
  if (!_setjmp(own.exit))
    body(argument);
  current = outer;
}

typedef struct errand {
  fm_status (*run)(const void *, const fm_exec *);
  const void *problem;
  const fm_exec *exec;
  fm_status status;
} errand;

static void run_errand(void *given) {
  errand *e = given;
  e->status = e->run(e->problem, e->exec);
}

fm_status fm_run_watched(fm_status (*run)(const void *, const fm_exec *), const void *problem,
                         const fm_exec *exec) {
  if (!exec->context.interrupted || current) /* a step of a call that is watched already */
    return run(problem, exec);
  fm_watch watch = {exec->context.interrupted, exec->context.user,
                    read_clock(CLOCK_MONOTONIC_COARSE) + PERIOD_NS, false};
  errand e = {run, problem, exec, FM_OK};
  fm_run_under(&watch, true, run_errand, &e);
  return watch.stopped ? fm_fail(FM_INTERRUPTED, "interrupted") : e.status;
}
