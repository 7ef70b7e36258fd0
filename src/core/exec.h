/* A checked context, with its defaults filled in. */
#ifndef FM_CORE_EXEC_H
#define FM_CORE_EXEC_H

#include "core/base.h"

FM_BEGIN_C

typedef struct fm_exec {
  fm_context context; /* `threads` is at least 1 */
  uint32_t backends;  /* a bit for each back end that the call may use */
  int num_sms;
} fm_exec;

fm_status fm_exec_from(const fm_context *context, fm_exec *exec);

/* Copies a caller's struct that starts with its own size into ours, which is `size` bytes now and
 * was `first_size` when it was released. Fields that the caller lacks become zero; fields that we
 * lack must be zero. */
fm_status fm_read_struct(const char *name, const void *theirs, void *ours, size_t size,
                         size_t first_size);

/* The size of a struct that ends with `field`. */
#define FM_SIZE_THROUGH(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))

FM_END_C

#endif
