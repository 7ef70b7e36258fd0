/* gpu/runtime.cuh and launches, on HIP. */
#include "gpu/launch.cuh"
#include "gpu/runtime.cuh"

#include <atomic>
#include <stdio.h>
#include <string.h>

/* A bit for each device that was found fit, since asking takes long. */
static std::atomic<uint64_t> accepted;

fm_status fm_gpu_find_backends(int device, uint32_t *backends) {
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  *backends = 1u << FM_BACKEND_GPU;
  if (accepted & bit)
    return FM_OK;
  hipDeviceProp_t properties;
  FM_TRY(fm_cuda_status(hipGetDeviceProperties(&properties, device), "describe the device"));
  const char *name = properties.gcnArchName; /* such as gfx90a:sramecc+:xnack- */
  char word[32];
  snprintf(word, sizeof word, " %.*s ", (int)fm_min(strcspn(name, ":"), 16), name);
  if (!strstr(" " FM_HIP_TARGETS " ", word))
    return fm_fail(FM_UNSUPPORTED,
                   "context.device_index: expected a GPU that this build of Fulmen has code for, "
                   "%s, got %s",
                   FM_HIP_TARGETS, name);
  accepted |= bit;
  return FM_OK;
}

fm_status fm_gpu_bind(int device, fm_gpu_binding *previous) {
  FM_TRY(fm_cuda_status(hipGetDevice(&previous->device), "find the current device"));
  previous->was_changed = previous->device != device;
  return previous->was_changed ? fm_cuda_status(hipSetDevice(device), "select the device") : FM_OK;
}

fm_status fm_gpu_restore(const fm_gpu_binding &previous) {
  return fm_cuda_status(hipSetDevice(previous.device), "restore the current device");
}

/* A CPU call must not be the one to start HIP, which would break a later fork. */
int fm_gpu_holding(uintptr_t address, const fm_exec *exec) {
  if (exec->context.device_type == FM_DEVICE_CPU && !accepted)
    return FM_UNTOLD;
  hipPointerAttribute_t attributes = {};
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const hipError_t error = hipPointerGetAttributes(&attributes, (const void *)address);
  if (fm_handled(error) != hipSuccess)
    return error == hipErrorInvalidValue ? FM_ON_THE_CPU : FM_UNTOLD;
  const auto type = *(const hipMemoryType *)&attributes; /* ROCm 6 renamed this first member */
  if (attributes.isManaged || type == hipMemoryTypeHost)
    return FM_ON_BOTH;
  return type == hipMemoryTypeDevice ? attributes.device : FM_ON_THE_CPU;
}

/* Plain device memory is coherent with other GPUs only between kernels. */
hipError_t fm_gpu_allocate_for_peers(char **memory, size_t bytes) {
  return hipExtMallocWithFlags((void **)memory, bytes, hipDeviceMallocFinegrained);
}

fm_status fm_launch_untyped(const void *kernel, fm_grid grid, const fm_exec *exec,
                            const void **arguments) {
  const uint64_t threads = (uint64_t)grid.blocks.x * grid.threads;
  if (threads > UINT32_MAX)
    return fm_fail(FM_UNSUPPORTED,
                   "expected a call of under 2^32 threads, which is all that an AMD GPU takes, "
                   "got %llu",
                   (unsigned long long)threads);
  return fm_cuda_status(hipLaunchKernel(kernel, grid.blocks, dim3(grid.threads), (void **)arguments,
                                        grid.shared_bytes, (hipStream_t)exec->context.stream),
                        "launch a kernel");
}
