#include "core/exec.h"

#include "core/device.h"
#include "core/machine.h"
#include "core/status.h"

#include <inttypes.h>
#include <string.h>

enum { MAX_THREADS = 1024, MAX_STRUCT_SIZE = 1 << 14 };

fm_status fm_read_struct(const char *name, const void *theirs, void *ours, size_t size,
                         size_t first_size) {
  if (!theirs)
    return fm_fail(FM_INVALID_ARGUMENT, "%s: expected a struct, got NULL", name);
  const size_t their_size = *(const size_t *)theirs;
  if (their_size < first_size || their_size > MAX_STRUCT_SIZE)
    return fm_fail(FM_INVALID_ARGUMENT, "%s.struct_size: expected the struct's size, %zu, got %zu",
                   name, size, their_size);
  for (size_t i = size; i < their_size; i++)
    if (((const char *)theirs)[i])
      return fm_fail(FM_UNSUPPORTED, "%s: sets a field at byte %zu that Fulmen %s does not have",
                     name, i, fm_version());
  memset(ours, 0, size);
  memcpy(ours, theirs, their_size < size ? their_size : size);
  return FM_OK;
}

const char *fm_backend_name(fm_backend backend) {
  static const char *const names[] = {"auto",   "reference",   "generic",  "avx2",
                                      "avx512", "avx512_bf16", "gpu",      "sm90",
                                      "amx",    "neon",        "neon_bf16"};
  return (size_t)backend < FM_COUNT(names) ? names[backend] : NULL;
}

int32_t fm_device_count(fm_device_type type) {
  if (type == FM_DEVICE_CPU)
    return 1;
  return type == fm_gpu_type() ? fm_gpu_count() : 0;
}

static fm_status open_gpu(fm_exec *exec) {
  const fm_device_type type = exec->context.device_type;
  if (type != fm_gpu_type())
    return fm_fail(FM_UNSUPPORTED, "context.device_type: this build of Fulmen has no %s",
                   type == FM_DEVICE_HIP ? "HIP code; build it again with FULMEN_HIP=ON"
                                         : "CUDA code; build it again with nvcc on the PATH");
  FM_TRY(fm_gpu_describe(exec));
  if (exec->context.max_sms)
    exec->num_sms = (int)fm_min(exec->num_sms, exec->context.max_sms);
  return FM_OK;
}

static fm_status open_device(fm_exec *exec) {
  fm_context *context = &exec->context;
  if (context->device_type == FM_DEVICE_CUDA || context->device_type == FM_DEVICE_HIP)
    return open_gpu(exec);
  if (context->device_type != FM_DEVICE_CPU)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "context.device_type: expected FM_DEVICE_CPU, _CUDA or _HIP, got %d",
                   context->device_type);
  if (context->device_index != 0)
    return fm_fail(FM_INVALID_ARGUMENT, "context.device_index: expected 0 on the CPU, got %d",
                   context->device_index);
  exec->backends = 1u << FM_BACKEND_REFERENCE | fm_cpu_backends();
  return FM_OK;
}

fm_status fm_exec_from(const fm_context *context, fm_exec *exec) {
  *exec = (fm_exec){0};
  fm_context *ours = &exec->context;
  if (context)
    FM_TRY(fm_read_struct("context", context, ours, sizeof *ours,
                          FM_SIZE_THROUGH(fm_context, workspace_bytes)));
  if (ours->threads < 0 || ours->threads > MAX_THREADS)
    return fm_fail(FM_INVALID_ARGUMENT, "context.threads: expected 0 to %d, got %d", MAX_THREADS,
                   ours->threads);
  if (ours->max_sms < 0 || ours->max_sms == 1) /* a GEMM's CTAs work in pairs */
    return fm_fail(FM_INVALID_ARGUMENT, "context.max_sms: expected 0, or at least 2, got %" PRId64,
                   ours->max_sms);
  if (!fm_backend_name(ours->backend))
    return fm_fail(FM_INVALID_ARGUMENT, "context.backend: expected an FM_BACKEND_ value, got %d",
                   ours->backend);
  if (ours->threads == 0)
    ours->threads = (int32_t)fm_min(fm_cpu_default_threads(), MAX_THREADS);
  FM_TRY(open_device(exec));
  if (ours->backend != FM_BACKEND_AUTO)
    exec->backends &= 1u << ours->backend;
  if (!exec->backends)
    return fm_fail(FM_UNSUPPORTED, "context.backend: this %s cannot run back end %s",
                   ours->device_type == FM_DEVICE_CPU ? "CPU" : "GPU",
                   fm_backend_name(ours->backend));
  return FM_OK;
}

fm_status fm_context_check(const fm_context *context) {
  fm_exec exec;
  return fm_exec_from(context, &exec);
}
