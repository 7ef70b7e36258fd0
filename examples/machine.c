#include "machine.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static _Noreturn void die(const char *why) {
  fprintf(stderr, "error: %s\n", why);
  exit(EXIT_FAILURE);
}

#ifdef WITH_GPU
#include <cuda_runtime_api.h>
static void require_cuda(cudaError_t error) {
  if (error != cudaSuccess)
    die(cudaGetErrorString(error));
}
#define CUDA(call) require_cuda(call)
#else
#define CUDA(call) die("this example was built for no GPU")
#endif

static bool use_gpu;
static void *stream;

static struct allocation {
  void *memory;
  bool on_gpu;
} allocations[256];
static size_t allocation_count;

void require(fm_status status) {
  if (status != FM_OK)
    die(fm_last_error());
}

fm_device_type choose_device(void) {
  const fm_context gpu = {.struct_size = sizeof gpu, .device_type = fm_gpu_type()};
  if (gpu.device_type == FM_DEVICE_CPU)
    return FM_DEVICE_CPU;
  use_gpu = fm_context_check(&gpu) == FM_OK;
  if (!use_gpu && fm_device_count(gpu.device_type) > 0)
    printf("Not using the GPU: %s\n", fm_last_error());
  return use_gpu ? gpu.device_type : FM_DEVICE_CPU;
}

double milliseconds_when_idle(void) {
  if (use_gpu)
    CUDA(cudaDeviceSynchronize());
  struct timespec now;
  timespec_get(&now, TIME_UTC);
  return (double)now.tv_sec * 1e3 + (double)now.tv_nsec * 1e-6;
}

void *device_stream(void) {
  if (use_gpu && !stream)
    CUDA(cudaStreamCreate((cudaStream_t *)&stream));
  return stream;
}

recording record(void (*work)(const void *data), const void *data) {
  recording recorded = {work, data, NULL};
#ifdef WITH_GPU
  if (use_gpu) {
    cudaGraph_t graph = NULL;
    cudaGraphExec_t executable = NULL;
    CUDA(cudaStreamBeginCapture(device_stream(), cudaStreamCaptureModeGlobal));
    work(data);
    CUDA(cudaStreamEndCapture(device_stream(), &graph));
    CUDA(cudaGraphInstantiate(&executable, graph, 0));
    CUDA(cudaGraphDestroy(graph));
    recorded.graph = executable;
  }
#endif
  return recorded;
}

void replay(recording recorded) {
  if (recorded.graph)
    CUDA(cudaGraphLaunch(recorded.graph, device_stream()));
  else
    recorded.work(recorded.data);
}

void forget(recording recorded) {
  if (recorded.graph)
    CUDA(cudaGraphExecDestroy(recorded.graph));
}

static void *allocate(size_t bytes, bool on_gpu) {
  if (bytes == 0)
    return NULL;
  void *memory = NULL;
  if (on_gpu)
    CUDA(cudaMalloc(&memory, bytes));
  else
    memory = aligned_alloc(64, (bytes + 63) / 64 * 64);
  if (!memory || allocation_count == sizeof allocations / sizeof *allocations)
    die("out of memory");
  allocations[allocation_count++] = (struct allocation){memory, on_gpu};
  return memory;
}

void *device_alloc(size_t bytes) { return allocate(bytes, use_gpu); }

void free_everything(void) {
  while (allocation_count) {
    const struct allocation last = allocations[--allocation_count];
    if (last.on_gpu)
      CUDA(cudaFree(last.memory));
    else
      free(last.memory);
  }
}

size_t tensor_bytes(fm_tensor tensor) {
  size_t bytes = fm_dtype_size(tensor.dtype);
  for (int d = 0; d < tensor.ndim; d++)
    bytes *= (size_t)tensor.shape[d];
  return bytes;
}

static fm_tensor new_tensor(fm_dtype dtype, int ndim, const int64_t *shape, bool on_gpu) {
  fm_tensor tensor = {.dtype = dtype, .ndim = ndim};
  memcpy(tensor.shape, shape, (size_t)ndim * sizeof *shape);
  tensor.data = allocate(tensor_bytes(tensor), on_gpu);
  if (!tensor.data)
    die("expected a tensor that is not empty");
  return tensor;
}

fm_tensor device_tensor(fm_dtype dtype, int ndim, const int64_t *shape) {
  return new_tensor(dtype, ndim, shape, use_gpu);
}

fm_tensor host_tensor(fm_dtype dtype, int ndim, const int64_t *shape) {
  return new_tensor(dtype, ndim, shape, false);
}

fm_tensor filled(fm_tensor tensor, const void *values) {
  if (use_gpu)
    CUDA(cudaMemcpy(tensor.data, values, tensor_bytes(tensor), cudaMemcpyDefault));
  else
    memcpy(tensor.data, values, tensor_bytes(tensor));
  return tensor;
}

fm_tensor randomized(fm_tensor tensor) {
  static uint64_t state = 1;
  const size_t count = tensor_bytes(tensor) / sizeof(uint16_t);
  uint16_t *values = calloc(count, sizeof *values);
  if (!values)
    die("out of memory");
  for (size_t i = 0; i < count; i++) {
    state = state * 6364136223846793005 + 1442695040888963407;
    const float value = ((float)(int32_t)(state >> 40) * 0x1p-23f - 1) * 1.732f;
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    values[i] = (uint16_t)(bits >> 16);
  }
  filled(tensor, values);
  free(values);
  return tensor;
}

fm_tensor counting_from(int64_t first, fm_tensor tensor) {
  const fm_tensor host = host_tensor(FM_I32, 1, tensor.shape);
  for (int64_t i = 0; i < host.shape[0]; i++)
    ((int32_t *)host.data)[i] = (int32_t)(first + i);
  return filled(tensor, host.data);
}

fm_tensor to_host(fm_tensor tensor) {
  return filled(host_tensor(tensor.dtype, tensor.ndim, tensor.shape), tensor.data);
}

fm_tensor row_to_host(fm_tensor tensor, int64_t row) {
  tensor.shape[0] = 1;
  tensor.data = (char *)tensor.data + (size_t)row * tensor_bytes(tensor);
  return to_host(tensor);
}
