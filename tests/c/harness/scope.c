#include "scope.h"

#include "test.h"

#include <stdlib.h>
#include <string.h>

static struct {
  void (*release)(void *);
  void *resource;
} deferred[1 << 16];
static size_t deferred_count;

scope scope_begin(void) { return deferred_count; }

void scope_end(scope begun) {
  while (deferred_count > begun) {
    deferred_count--;
    deferred[deferred_count].release(deferred[deferred_count].resource);
  }
}

void scope_defer(void (*release)(void *), void *resource) {
  if (deferred_count == COUNT(deferred))
    fail_fatally("too many resources in one test");
  deferred[deferred_count].release = release;
  deferred[deferred_count++].resource = resource;
}

void *scope_alloc(size_t bytes) {
  void *memory = calloc(bytes ? bytes : 1, 1);
  if (!memory)
    fail_fatally("could not allocate %zu bytes", bytes);
  scope_defer(free, memory);
  return memory;
}

void *scope_copy(const void *source, size_t bytes) {
  return bytes ? memcpy(scope_alloc(bytes), source, bytes) : scope_alloc(0);
}
