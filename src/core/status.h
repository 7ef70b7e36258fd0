/* Reporting a failure. */
#ifndef FM_CORE_STATUS_H
#define FM_CORE_STATUS_H

#include "core/base.h"

FM_BEGIN_C

/* Sets the thread's error text and returns `status`. */
fm_status fm_fail(fm_status status, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Puts "`where`: " before the thread's error text unless `status` is FM_OK; returns `status`. */
fm_status fm_blame(fm_status status, const char *where);

FM_END_C

#define FM_TRY(call)                       \
  do {                                     \
    const fm_status tried_status = (call); \
    if (tried_status != FM_OK)             \
      return tried_status;                 \
  } while (0)

#endif
