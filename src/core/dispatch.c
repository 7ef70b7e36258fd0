#include "core/dispatch.h"

#include "core/device.h"

typedef struct plan {
  fm_exec exec;
  fm_checker checker;
  const fm_kernel *kernel;
  bool writes; /* whether any output has an element */
  size_t workspace_bytes;
} plan;

const fm_kernel *fm_choose_kernel(const fm_kernel *const *kernels, const void *problem,
                                  const fm_exec *exec) {
  const char *unmet = "a kernel, and this operation has none for it";
  for (const fm_kernel *const *kernel = kernels; *kernel; kernel++) {
    if (!(exec->backends >> (*kernel)->backend & 1))
      continue;
    unmet = (*kernel)->cannot_implement ? (*kernel)->cannot_implement(problem) : NULL;
    if (!unmet)
      return *kernel;
  }
  fm_fail(FM_UNSUPPORTED, "context.backend: %s needs %s", fm_backend_name(exec->context.backend),
          unmet);
  return NULL;
}

static fm_status make_plan(const fm_operation *operation, const void *args,
                           const fm_context *context, void *problem, bool needs_data, plan *out) {
  FM_TRY(fm_exec_from(context, &out->exec));
  out->checker.needs_data = needs_data;
  out->checker.count = 0;
  FM_TRY(operation->check(args, &out->checker, problem));
  out->kernel = fm_choose_kernel(operation->kernels, problem, &out->exec);
  if (!out->kernel)
    return FM_UNSUPPORTED;
  out->writes = false;
  for (int i = 0; i < out->checker.count; i++)
    out->writes |= out->checker.spans[i].written;
  out->workspace_bytes =
      out->writes && out->kernel->workspace ? out->kernel->workspace(problem, &out->exec) : 0;
  return FM_OK;
}

static fm_status run(const fm_operation *operation, const void *args, const fm_context *context,
                     void *problem) {
  plan call;
  FM_TRY(make_plan(operation, args, context, problem, true, &call));
  if (!call.writes)
    return FM_OK;
  FM_TRY(fm_check_memory(&call.checker, &call.exec, call.workspace_bytes));
  if (call.exec.context.device_type == FM_DEVICE_CPU)
    return fm_run_watched(call.kernel->run, problem, &call.exec);
  return fm_gpu_run_on_device(call.kernel->run, problem, &call.exec);
}

fm_status fm_dispatch_run(const fm_operation *operation, const void *args,
                          const fm_context *context, void *problem) {
  return fm_blame(run(operation, args, context, problem), operation->name);
}

fm_status fm_dispatch_workspace(const fm_operation *operation, const void *args,
                                const fm_context *context, void *problem, size_t *bytes) {
  if (!bytes)
    return fm_fail(FM_INVALID_ARGUMENT, "%s: bytes: expected a pointer, got NULL", operation->name);
  plan query;
  FM_TRY(fm_blame(make_plan(operation, args, context, problem, false, &query), operation->name));
  *bytes = query.workspace_bytes;
  return FM_OK;
}

fm_status fm_dispatch_kernel(const fm_operation *operation, const void *args,
                             const fm_context *context, void *problem, const char **name) {
  if (!name)
    return fm_fail(FM_INVALID_ARGUMENT, "%s: name: expected a pointer, got NULL", operation->name);
  plan query;
  FM_TRY(fm_blame(make_plan(operation, args, context, problem, false, &query), operation->name));
  *name = query.kernel->name;
  return FM_OK;
}
