/* Threads in a forked process. libgomp keeps a pool for each thread that starts teams, and the one
 * thread that survives a fork would wait forever for its pool, whichever library had used it. A new
 * thread has none yet. */
#ifndef FM_CPU_FORK_H
#define FM_CPU_FORK_H

#include "core/interrupt.h"

/* Whether this thread came through a fork, even before the library was loaded. */
bool fm_came_through_fork(void);

/* Has another thread run `body`, and waits for it; or does nothing if there is none to be had. */
void fm_run_on_deputy(void (*body)(void *), void *argument, fm_watch *watch);

#endif
