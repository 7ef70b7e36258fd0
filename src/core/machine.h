/* What this CPU offers. */
#ifndef FM_CORE_MACHINE_H
#define FM_CORE_MACHINE_H

#include "core/base.h"

/* A bit for each vector back end that the processor and the operating system support. */
uint32_t fm_cpu_backends(void);

int fm_cpu_default_threads(void);

#endif
