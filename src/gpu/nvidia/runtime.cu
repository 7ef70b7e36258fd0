/* gpu/runtime.cuh and launches, on CUDA. */
#include "gpu/launch.cuh"
#include "gpu/runtime.cuh"

#include <cuda.h>
#include <dlfcn.h>
#include <link.h>
#include <string.h>

fm_status fm_gpu_find_backends(int device, uint32_t *backends) {
  int major = 0;
  FM_TRY(fm_cuda_status(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device),
                        "describe the device"));
  if (major < 8)
    return fm_fail(FM_UNSUPPORTED,
                   "context.device_index: expected compute capability 8.0 or later, got %d.x",
                   major);
  *backends = 1u << FM_BACKEND_GPU | (major == 9 ? 1u << FM_BACKEND_SM90 : 0);
  return FM_OK;
}

typedef decltype(&cuPointerGetAttributes) pointer_query;

static int is_driver(dl_phdr_info *library, size_t, void *) {
  return strstr(library->dlpi_name, "/libcuda.so") != nullptr;
}

/* Asks only a driver that the process has loaded already: without one no memory is on a GPU, and
 * a CPU call must not start CUDA, which would break a later fork. */
static pointer_query find_pointer_query() {
  static void *found;
  void *query = __atomic_load_n(&found, __ATOMIC_RELAXED);
  if (!query && dl_iterate_phdr(is_driver, nullptr)) {
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    query = driver ? dlsym(driver, "cuPointerGetAttributes") : nullptr;
    __atomic_store_n(&found, query, __ATOMIC_RELAXED);
  }
  return (pointer_query)query;
}

int fm_gpu_holding(uintptr_t address, const fm_exec *) {
  unsigned type = 0; /* stays 0 for memory that CUDA does not know */
  unsigned managed = 0;
  int owner = 0;
  CUpointer_attribute wanted[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                  CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  void *answers[] = {&type, &managed, &owner};
  const pointer_query query = find_pointer_query();
  if (!query || query(FM_COUNT(wanted), wanted, answers, address) != CUDA_SUCCESS)
    return FM_UNTOLD; /* the driver is not running */
  if (managed || type == CU_MEMORYTYPE_HOST)
    return FM_ON_BOTH;
  return type == CU_MEMORYTYPE_DEVICE ? owner : FM_ON_THE_CPU;
}

/* The runtime cannot tell a thread without a context from one on device 0, and cudaSetDevice
 * replaces any context, such as a green one, by the primary. So the driver is asked. */
struct context_calls {
  void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD); /* the runtime has started it */
  decltype(&cuCtxGetCurrent) get = (decltype(get))dlsym(driver, "cuCtxGetCurrent");
  decltype(&cuCtxSetCurrent) set = (decltype(set))dlsym(driver, "cuCtxSetCurrent");
  CUresult (*device)(CUdevice *) = (decltype(device))dlsym(driver, "cuCtxGetDevice");
};

static const context_calls &contexts() {
  static const context_calls found;
  return found;
}

fm_status fm_gpu_bind(int device, fm_gpu_binding *previous) {
  CUcontext context = nullptr;
  CUdevice current = -1;
  if (!contexts().driver || contexts().get(&context) != CUDA_SUCCESS)
    return fm_fail(FM_DEVICE_ERROR, "CUDA could not find the current context");
  if (context && contexts().device(&current) == CUDA_SUCCESS && current == device)
    return FM_OK;
  *previous = {true, context, 0};
  return fm_cuda_status(cudaSetDevice(device), "select the device");
}

fm_status fm_gpu_restore(const fm_gpu_binding &previous) {
  if (contexts().set((CUcontext)previous.context) == CUDA_SUCCESS)
    return FM_OK;
  return fm_fail(FM_DEVICE_ERROR, "CUDA could not restore the current context");
}

cudaError_t fm_gpu_allocate_for_peers(char **memory, size_t bytes) {
  return cudaMalloc(memory, bytes);
}

fm_status fm_launch_untyped(const void *kernel, fm_grid grid, const fm_exec *exec,
                            const void **arguments) {
  if (grid.shared_bytes > 48 << 10)
    FM_TRY(fm_cuda_status(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                               (int)grid.shared_bytes),
                          "reserve shared memory"));
  if (grid.cluster_size > 8)
    FM_TRY(fm_cuda_status(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
        "allow a large cluster"));
  cudaFuncAttributes built = {};
  if (grid.use_pdl)
    FM_TRY(fm_cuda_status(cudaFuncGetAttributes(&built, kernel), "describe a kernel"));
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (built.ptxVersion >= 90) { /* older code lacks the instruction that waits */
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster_size > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {(unsigned)grid.cluster_size, 1, 1};
  }
  const cudaLaunchConfig_t config = {grid.blocks,       dim3(grid.threads),
                                     grid.shared_bytes, (cudaStream_t)exec->context.stream,
                                     attributes,        count};
  return fm_cuda_status(cudaLaunchKernelExC(&config, kernel, (void **)arguments),
                        "launch a kernel");
}
