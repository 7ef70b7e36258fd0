/* The thread loop, and scratch memory for its workers. */
#ifndef FM_CPU_PARALLEL_H
#define FM_CPU_PARALLEL_H

#include "core/arena.h"
#include "core/interrupt.h"

/* `worker` is below fm_workers(), and no two tasks have the same one at the same time. */
typedef void fm_task(const void *job, int64_t task, int64_t worker);

static inline int64_t fm_workers(const fm_exec *exec, int64_t tasks) {
  return fm_min(exec->context.threads, tasks);
}

/* Runs tasks 0 to tasks - 1, handing them out in order as threads come free. OpenMP may grant
 * fewer threads than the context asks for, so a task must never wait for another. */
void fm_parallel_for(const fm_exec *exec, int64_t tasks, fm_task *run, const void *job);

/* Equal pieces of a workspace, one for each worker or task. */
typedef struct fm_shares {
  char *base;
  size_t bytes_each;
} fm_shares;

/* Takes `count` shares, each of which holds what the counting arena `one` has taken. */
static inline fm_shares fm_take_shares(fm_arena *arena, int64_t count, const fm_arena *one) {
  return (fm_shares){fm_arena_take(arena, count, one->used), one->used};
}

/* Only for a running call, whose arena has memory. */
static inline fm_arena fm_share(fm_shares shares, int64_t index) {
  char *base = shares.base + (size_t)index * shares.bytes_each;
  if (!base)
    __builtin_unreachable();
  return (fm_arena){base, 0};
}

#endif
