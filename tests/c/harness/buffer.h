/* Memory on a device, arranged so that an access outside it is noticed. On the CPU one end touches
 * a guard page. On a GPU the allocation ends where the buffer does, for compute-sanitizer. */
#ifndef BUFFER_H
#define BUFFER_H

#include <stdbool.h>
#include <stddef.h>

typedef struct buffer {
  char *data;
  size_t bytes;
  bool on_gpu;
  size_t slack_before, slack_after; /* accessible bytes around it, which must not change */
} buffer;

/* An unshifted buffer starts its allocation. A shifted one ends it, and is no better aligned than
 * it has to be: to `alignment` on the CPU and to 16 bytes on a GPU. */
buffer buffer_new(size_t bytes, size_t alignment, bool on_gpu, bool shifted);

void buffer_fill(const buffer *memory, int byte);
void buffer_write(const buffer *memory, size_t offset, const void *from, size_t bytes);
void buffer_read(const buffer *memory, size_t offset, void *to, size_t bytes);
void buffer_expect_slack_untouched(const buffer *memory, const char *name);

/* Host memory that faults when touched. */
void *unreadable_page(void);

#endif
