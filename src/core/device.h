/* The GPU runtime, as host C code sees it. */
#ifndef FM_CORE_DEVICE_H
#define FM_CORE_DEVICE_H

#include "core/check.h"

FM_BEGIN_C

int fm_gpu_count(void);

/* Fills in the back ends and SM count of the context's GPU. */
fm_status fm_gpu_describe(fm_exec *exec);

/* Refuses memory that the context's device, GPU or CPU, cannot reach. */
fm_status fm_gpu_check_locations(const fm_exec *exec, const fm_span *spans, int count);

/* Calls `run` with the context's GPU current, then restores the thread's own. */
fm_status fm_gpu_run_on_device(fm_status (*run)(const void *, const fm_exec *), const void *problem,
                               const fm_exec *exec);

FM_END_C

#endif
