/* Ending a CPU call early. Kernels hold no locks and no memory, so a thread leaves by longjmp from
 * its next checkpoint, and no kernel has to pass the news on. */
#ifndef FM_CORE_INTERRUPT_H
#define FM_CORE_INTERRUPT_H

#include "core/exec.h"

FM_BEGIN_C

/* For any loop that can take long. It costs a few nanoseconds, and may not return. */
void fm_checkpoint(void);

/* The same, for step `i` of a loop whose steps are short. */
static inline void fm_checkpoint_at(int64_t i) {
  if (i % 1024 == 1023)
    fm_checkpoint();
}

/* Runs a CPU kernel, under a watch if the context has `interrupted`. */
fm_status fm_run_watched(fm_status (*run)(const void *, const fm_exec *), const void *problem,
                         const fm_exec *exec);

typedef struct fm_watch fm_watch;

/* That of the call which this thread is in, or NULL. */
fm_watch *fm_current_watch(void);

/* Runs `body` until it ends or the watch stops it. Only the calling thread of a call `asks`. */
void fm_run_under(fm_watch *watch, bool asks, void (*body)(void *), void *argument);

/* For the calling thread while it waits for others. It asks when that is due, and always returns.
 */
void fm_keep_watch(fm_watch *watch);

/* Of a clock that never goes back. */
int64_t fm_host_nanoseconds(void);

FM_END_C

#endif
