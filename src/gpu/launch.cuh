/* Launching kernels. */
#ifndef FM_GPU_LAUNCH_CUH
#define FM_GPU_LAUNCH_CUH

#include "core/exec.h"
#include "core/status.h"
#include "gpu/memory.cuh"

#include <initializer_list>

#ifndef FM_KERNEL_HANDLE
#define FM_KERNEL_HANDLE(kernel) ((const void *)(kernel))
#endif

/* All that a portable kernel may use: AMD's 64 KiB, less what __syncthreads_or takes there. */
constexpr size_t FM_PORTABLE_SHARED_BYTES = 63 << 10;

struct fm_grid {
  dim3 blocks;
  int threads;
  size_t shared_bytes; /* must be the same in every launch of a kernel, if over 48 KiB */
  /* Programmatic dependent launch. The kernel must call fm_grid_dependency_sync. */
  bool use_pdl = false;
  int cluster_size = 1; /* along x; more only for Hopper kernels */
};

fm_status fm_launch_untyped(const void *kernel, fm_grid grid, const fm_exec *exec,
                            const void **arguments);

/* Enqueues the kernel on the context's stream. */
template <class... Arguments>
static fm_status fm_launch(void (*kernel)(Arguments...), fm_grid grid, const fm_exec *exec,
                           const Arguments &...arguments) {
  const void *addresses[] = {&arguments...};
  return fm_launch_untyped(FM_KERNEL_HANDLE(kernel), grid, exec, addresses);
}

fm_status fm_load_kernel(const void *kernel);

/* Lazy loading loads a kernel at its first launch, which may wait for the running ones. So preload
 * those that follow a kernel that waits for the host, or for a later launch. */
template <class... Kernels> static fm_status fm_load_kernels(Kernels... kernels) {
  for (const void *kernel : {FM_KERNEL_HANDLE(kernels)...})
    FM_TRY(fm_load_kernel(kernel));
  return FM_OK;
}

#endif
