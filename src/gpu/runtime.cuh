/* The GPU runtime under CUDA's names, and what gpu/device.cu needs of each vendor's. */
#ifndef FM_GPU_RUNTIME_CUH
#define FM_GPU_RUNTIME_CUH

#include "core/exec.h"
#include "core/status.h"

#ifdef FM_WITH_HIP
#define FM_RUNTIME "HIP"
#else
#define FM_RUNTIME "CUDA"
#endif

/* Every result of the runtime passes through here. HIP keeps the last error until it is read, so
 * one that is ours to handle would surface in the caller's next check. */
static inline cudaError_t fm_handled(cudaError_t error) {
  if (error != cudaSuccess && error != cudaErrorNotReady)
    (void)cudaGetLastError();
  return error;
}

static inline fm_status fm_cuda_status(cudaError_t error, const char *action) {
  if (fm_handled(error) == cudaSuccess)
    return FM_OK;
  return fm_fail(FM_DEVICE_ERROR, FM_RUNTIME " could not %s: %s", action,
                 cudaGetErrorString(error));
}

/* Sets the back ends that a device can run, or refuses it. */
fm_status fm_gpu_find_backends(int device, uint32_t *backends);

/* What a thread had current before a call. */
struct fm_gpu_binding {
  bool was_changed;
  void *context; /* CUDA's */
  int device;    /* HIP's */
};

/* Makes the device current, unless the thread is on it already; and undoes that. */
fm_status fm_gpu_bind(int device, fm_gpu_binding *previous);
fm_status fm_gpu_restore(const fm_gpu_binding &previous);

/* The GPU whose own memory has this address, or one of these. */
enum { FM_ON_THE_CPU = -1, FM_ON_BOTH = -2, FM_UNTOLD = -3 /* of any address, just now */ };
int fm_gpu_holding(uintptr_t address, const fm_exec *exec);

/* Device memory that other GPUs may write while this one's kernels read it. */
cudaError_t fm_gpu_allocate_for_peers(char **memory, size_t bytes);

#endif
