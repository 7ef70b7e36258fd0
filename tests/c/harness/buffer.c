#include "buffer.h"

#include "gpu.h"
#include "scope.h"
#include "test.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SLACK_BYTE = 0xff, GPU_SHIFT = 16 };

typedef struct mapping {
  char *base;
  size_t bytes;
} mapping;

static void unmap(void *resource) {
  const mapping *pages = resource;
  munmap(pages->base, pages->bytes);
}

/* Pages that are never touched cost nothing, so `bytes` may exceed the machine's memory. */
static char *map_between_guards(size_t bytes, size_t page) {
  mapping *pages = scope_alloc(sizeof *pages);
  pages->bytes = bytes + 2 * page;
  pages->base =
      mmap(NULL, pages->bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages->base == MAP_FAILED || mprotect(pages->base + page, bytes, PROT_READ | PROT_WRITE))
    fail_fatally("could not map %zu bytes", bytes);
  madvise(pages->base, pages->bytes, MADV_NOHUGEPAGE);
  scope_defer(unmap, pages);
  return pages->base + page;
}

void *unreadable_page(void) { return map_between_guards(0, (size_t)sysconf(_SC_PAGESIZE)); }

static void fill_bytes(bool on_gpu, char *memory, int byte, size_t bytes) {
  if (!bytes)
    return;
  if (on_gpu)
    gpu_fill(memory, byte, bytes);
  else
    memset(memory, byte, bytes);
}

static void copy_bytes(bool on_gpu, void *to, const void *from, size_t bytes) {
  if (!bytes)
    return;
  if (on_gpu)
    gpu_copy(to, from, bytes);
  else
    memcpy(to, from, bytes);
}

buffer buffer_new(size_t bytes, size_t alignment, bool on_gpu, bool shifted) {
  buffer memory = {.bytes = bytes, .on_gpu = on_gpu};
  if (on_gpu) {
    memory.slack_before = shifted ? GPU_SHIFT : 0;
    memory.data = (char *)gpu_alloc(memory.slack_before + bytes) + memory.slack_before;
  } else {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    const size_t slack = (page - bytes % page) % page;
    memory.slack_before = shifted ? slack - slack % alignment : 0;
    memory.slack_after = slack - memory.slack_before;
    memory.data = map_between_guards(bytes + slack, page) + memory.slack_before;
  }
  fill_bytes(on_gpu, memory.data - memory.slack_before, SLACK_BYTE, memory.slack_before);
  fill_bytes(on_gpu, memory.data + bytes, SLACK_BYTE, memory.slack_after);
  return memory;
}

void buffer_fill(const buffer *memory, int byte) {
  fill_bytes(memory->on_gpu, memory->data, byte, memory->bytes);
}

void buffer_write(const buffer *memory, size_t offset, const void *from, size_t bytes) {
  copy_bytes(memory->on_gpu, memory->data + offset, from, bytes);
}

void buffer_read(const buffer *memory, size_t offset, void *to, size_t bytes) {
  copy_bytes(memory->on_gpu, to, memory->data + offset, bytes);
}

static bool is_slack(const buffer *memory, const char *begin, size_t bytes) {
  uint8_t *found = scope_alloc(bytes);
  copy_bytes(memory->on_gpu, found, begin, bytes);
  for (size_t i = 0; i < bytes; i++)
    if (found[i] != SLACK_BYTE)
      return false;
  return true;
}

void buffer_expect_slack_untouched(const buffer *memory, const char *name) {
  if (!memory->data)
    return;
  if (!is_slack(memory, memory->data - memory->slack_before, memory->slack_before))
    fail("%s: bytes before it were written", name);
  if (!is_slack(memory, memory->data + memory->bytes, memory->slack_after))
    fail("%s: bytes after it were written", name);
}
