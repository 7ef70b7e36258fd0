/* Devices, and where memory lives. */
#include "core/device.h"
#include "gpu/launch.cuh"
#include "gpu/runtime.cuh"

fm_device_type fm_gpu_type(void) {
#ifdef FM_WITH_HIP
  return FM_DEVICE_HIP;
#else
  return FM_DEVICE_CUDA;
#endif
}

int fm_gpu_count(void) {
  int count = 0;
  return fm_handled(cudaGetDeviceCount(&count)) == cudaSuccess ? count : 0;
}

fm_status fm_gpu_describe(fm_exec *exec) {
  const int device = exec->context.device_index;
  int count = 0;
  const cudaError_t error = fm_handled(cudaGetDeviceCount(&count));
  if (error != cudaSuccess)
    return fm_fail(FM_UNSUPPORTED, "context.device_type: found no " FM_RUNTIME " device: %s",
                   cudaGetErrorString(error));
  if (device < 0 || device >= count)
    return fm_fail(FM_INVALID_ARGUMENT, "context.device_index: expected 0 to %d, got %d", count - 1,
                   device);
  FM_TRY(
      fm_cuda_status(cudaDeviceGetAttribute(&exec->num_sms, cudaDevAttrMultiProcessorCount, device),
                     "describe the device"));
  return fm_gpu_find_backends(device, &exec->backends);
}

fm_status fm_gpu_check_locations(const fm_exec *exec, const fm_span *spans, int count) {
  const fm_context &context = exec->context;
  const int wanted = context.device_type == FM_DEVICE_CPU ? FM_ON_THE_CPU : context.device_index;
  for (int i = 0; i < count; i++) {
    const int found = fm_gpu_holding(spans[i].begin, exec);
    if (found == FM_UNTOLD)
      break;
    if (found == wanted || found == FM_ON_BOTH)
      continue;
    const char *name = spans[i].name;
    if (wanted == FM_ON_THE_CPU)
      return fm_fail(FM_INVALID_ARGUMENT,
                     "%s: expected memory on the CPU, got " FM_RUNTIME " device %d", name, found);
    if (found == FM_ON_THE_CPU)
      return fm_fail(FM_INVALID_ARGUMENT,
                     "%s: expected memory on " FM_RUNTIME " device %d, got the CPU", name, wanted);
    return fm_fail(FM_INVALID_ARGUMENT,
                   "%s: expected memory on " FM_RUNTIME " device %d, got device %d", name, wanted,
                   found);
  }
  return FM_OK;
}

fm_status fm_gpu_run_on_device(fm_status (*run)(const void *, const fm_exec *), const void *problem,
                               const fm_exec *exec) {
  fm_gpu_binding previous = {};
  FM_TRY(fm_gpu_bind(exec->context.device_index, &previous));
  const fm_status status = run(problem, exec);
  if (previous.was_changed)
    FM_TRY(fm_gpu_restore(previous));
  return status;
}

fm_status fm_load_kernel(const void *kernel) {
  cudaFuncAttributes attributes;
  return fm_cuda_status(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
}
