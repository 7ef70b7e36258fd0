/* Resources that are released together, so that tests need no clean-up code. Each test, and each
 * pass of FOR_EACH_BACKEND, is a scope. Not thread-safe. */
#ifndef SCOPE_H
#define SCOPE_H

#include <stddef.h>

typedef size_t scope;

scope scope_begin(void);
void scope_end(scope begun);

/* Calls release(resource) when the innermost scope ends. */
void scope_defer(void (*release)(void *), void *resource);

/* Zeroed host memory, never NULL. */
void *scope_alloc(size_t bytes);
void *scope_copy(const void *source, size_t bytes);

#endif
