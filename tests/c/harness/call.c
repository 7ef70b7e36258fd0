#include "call.h"

#include "compare.h"
#include "gpu.h"
#include "scope.h"
#include "tensor.h"
#include "test.h"

#include <stdio.h>
#include <string.h>

/* Checks that the back end takes exactly the calls that the header says. */
static bool size_workspace(const call *prepared, size_t *bytes) {
  const operation *op = prepared->op;
  const fm_status status = op->workspace(prepared->args, &prepared->context, bytes);
  if (prepared->context.backend != FM_BACKEND_SM90 ||
      (op->sm90_takes && op->sm90_takes(prepared->args)))
    return expect_ok(status, "the workspace query");
  if (status != FM_UNSUPPORTED || call_launch(prepared) != FM_UNSUPPORTED)
    fail("%s: took a call outside the shapes that its header lists", op->name);
  return false;
}

/* The other i32 inputs are int4 values, rows in transit, and signals. */
static bool holds_indices(const field *f, const fm_tensor *tensor) {
  return tensor->dtype == FM_I32 && !(f->flags & (OUTPUT | DENSE_ROWS | PAGES | ONLY_I32));
}

/* The extremes of i32 go past it, to numbers that would wrap around to 1. */
static fm_tensor with_wide_indices(const fm_tensor *narrow) {
  const fm_tensor wide = tensor_new(FM_I64, narrow->ndim, narrow->shape);
  for (int64_t i = 0, count = element_count(narrow); i < count; i++) {
    const int64_t index = ((const int32_t *)narrow->data)[i];
    ((int64_t *)wide.data)[i] = index == INT32_MAX   ? ((int64_t)1 << 32) + 1
                                : index == INT32_MIN ? 1 - ((int64_t)1 << 32)
                                                     : index;
  }
  return wide;
}

call *call_prepare(const operation *op, const void *args, call_options options) {
  call *prepared = scope_alloc(sizeof *prepared);
  *prepared =
      (call){.op = op, .args = scope_copy(args, op->args_size), .context = backend_context()};
  prepared->context.threads = options.threads;
  FOR_EACH_FIELD(f, op) {
    const bool chosen = !options.only || strcmp(options.only, f->name) == 0;
    placement *placed = &prepared->tensors[f - op->fields];
    fm_tensor host = *tensor_in(args, f);
    if (options.shifted && holds_indices(f, &host))
      host = with_wide_indices(&host);
    *placed = place(&host, f, chosen ? options.layout : DENSE, backend_is_gpu(), options.shifted);
    *tensor_in(prepared->args, f) = placed->view;
  }

  size_t bytes = 0;
  if (!size_workspace(prepared, &bytes))
    return NULL;
  if (bytes) {
    prepared->workspace =
        buffer_new(bytes, FM_WORKSPACE_ALIGNMENT, backend_is_gpu(), options.shifted);
    buffer_fill(&prepared->workspace, options.shifted ? 0x5a : 0xff);
    prepared->context.workspace = prepared->workspace.data;
    prepared->context.workspace_bytes = bytes;
  }
  if (backend_is_gpu()) {
    prepared->context.stream = options.shifted ? NULL : gpu_stream();
    gpu_wait();
  }
  return prepared;
}

void call_store(const call *prepared, const void *args) {
  FOR_EACH_FIELD(f, prepared->op) {
    const placement *placed = &prepared->tensors[f - prepared->op->fields];
    const fm_tensor *host = tensor_in(args, f);
    const fm_tensor given = placed->view.dtype == host->dtype ? *host : with_wide_indices(host);
    placement_store(placed, &given);
  }
  if (backend_is_gpu())
    gpu_wait();
}

fm_status call_launch(const call *prepared) {
  return prepared->op->run(prepared->args, &prepared->context);
}

void call_collect(const call *prepared, const void *args) {
  if (backend_is_gpu())
    gpu_wait();
  FOR_EACH_FIELD(f, prepared->op)
    placement_load(&prepared->tensors[f - prepared->op->fields], args ? tensor_in(args, f) : NULL);
  buffer_expect_slack_untouched(&prepared->workspace, "workspace");
}

void *with_own_outputs(const operation *op, const void *args) {
  void *copy = scope_copy(args, op->args_size);
  FOR_EACH_FIELD(f, op)
    if (f->flags & OUTPUT)
      *tensor_in(copy, f) = tensor_copy(tensor_in(args, f));
  return copy;
}

void expect_same_outputs(const operation *op, const void *got, const void *expected,
                         const char *what) {
  FOR_EACH_FIELD(f, op) {
    char name[100];
    snprintf(name, sizeof name, "%s of %s, %s", f->name, op->name, what);
    if (f->flags & OUTPUT)
      expect_same_bits(name, tensor_in(got, f), tensor_in(expected, f));
  }
}

bool run_once(const operation *op, const void *args, call_options options) {
  const scope begun = scope_begin();
  const call *prepared = call_prepare(op, args, options);
  const bool ran = prepared && expect_ok(call_launch(prepared), op->name);
  if (ran)
    call_collect(prepared, args);
  scope_end(begun);
  return ran;
}

bool run_with(const operation *op, const void *args, call_options options) {
  const scope begun = scope_begin();
  const void *again = with_own_outputs(op, args);
  call_options moved = options;
  moved.shifted = !options.shifted;
  const bool ran = run_once(op, args, options) && run_once(op, again, moved);
  if (ran)
    expect_same_outputs(op, again, args, "second run against first");
  scope_end(begun);
  return ran;
}

bool run(const operation *op, const void *args, layout arrangement) {
  return run_with(op, args, (call_options){.layout = arrangement});
}
