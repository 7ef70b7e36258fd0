#include "cpu/parallel.h"

#include <omp.h>
#include <stdatomic.h>

void fm_parallel_for(const fm_exec *exec, int64_t tasks, fm_task *run, const void *job) {
  const int64_t workers = fm_workers(exec, tasks);
  if (workers <= 1) {
    for (int64_t task = 0; task < tasks; task++)
      run(job, task, 0);
    return;
  }
  _Atomic int64_t next = 0;
  /* The whole team even for a few tasks: libgomp ends the threads that a smaller team leaves out,
   * and the next call would have to start them again. */
#pragma omp parallel num_threads(exec->context.threads)
  {
    const int64_t worker = omp_get_thread_num();
    if (worker < workers)
      for (int64_t task = next++; task < tasks; task = next++)
        run(job, task, worker);
  }
}
