/* Runs an operation on the current back end, given arguments whose tensors are the test's own. */
#ifndef CALL_H
#define CALL_H

#include "placement.h"

typedef struct call_options {
  layout layout;
  const char *only; /* if set, the one tensor that has that layout; the others are dense */
  int32_t threads;
  bool shifted; /* see buffer_new; such a call also gets its indices as i64 */
} call_options;

/* Runs it twice, at different addresses, with both widths of index, and with different bytes in a
 * workspace of the exact size, and fills the outputs in `args`. Fails if the runs differ or wrote
 * anything else. Returns whether there are outputs to check: not after an error, nor after a
 * refusal that the header promises. */
bool run_with(const operation *op, const void *args, call_options options);
bool run(const operation *op, const void *args, layout arrangement);
/* Only the first of those runs, for a test that knows every bit of the result. */
bool run_once(const operation *op, const void *args, call_options options);

/* The steps of one run, for the tests that come between them. */
typedef struct call {
  const operation *op;
  void *args; /* with tensors on the device */
  fm_context context;
  placement tensors[MAX_FIELDS];
  buffer workspace;
} call;

/* NULL if the back end does not take the call. */
call *call_prepare(const operation *op, const void *args, call_options options);
void call_store(const call *prepared, const void *args); /* new contents of the same shapes */
fm_status call_launch(const call *prepared);             /* thread-safe */
/* Waits, and fills the outputs in `args`. With NULL, fails if anything at all was written. */
void call_collect(const call *prepared, const void *args);

/* A copy of `args` that shares its inputs and has a copy of each output. */
void *with_own_outputs(const operation *op, const void *args);
void expect_same_outputs(const operation *op, const void *got, const void *expected,
                         const char *what);

#endif
