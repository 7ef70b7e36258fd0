#include "gpu.h"
#include "scope.h"
#include "test.h"

#include <cuda_runtime_api.h>

#define CHECK(call) check(call, #call)
static void check(cudaError_t error, const char *call) {
  if (error != cudaSuccess)
    fail_fatally("%s: %s", call, cudaGetErrorString(error));
}

static void free_memory(void *memory) { CHECK(cudaFree(memory)); }
static void free_stream(void *stream) { CHECK(cudaStreamDestroy(stream)); }
static void free_graph(void *graph) { CHECK(cudaGraphExecDestroy(graph)); }

void *gpu_alloc(size_t bytes) {
  void *memory = NULL;
  CHECK(cudaMalloc(&memory, bytes));
  scope_defer(free_memory, memory);
  return memory;
}

void gpu_fill(void *memory, int byte, size_t bytes) { CHECK(cudaMemset(memory, byte, bytes)); }

void gpu_copy(void *to, const void *from, size_t bytes) {
  CHECK(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
}

void gpu_wait(void) { CHECK(cudaDeviceSynchronize()); }

void *gpu_stream(void) {
  cudaStream_t stream = NULL;
  CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  scope_defer(free_stream, stream);
  return stream;
}

void gpu_capture_begin(void *stream) {
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
}

void *gpu_capture_end(void *stream) {
  cudaGraph_t graph = NULL;
  cudaGraphExec_t executable = NULL;
  CHECK(cudaStreamEndCapture(stream, &graph));
  CHECK(cudaGraphInstantiate(&executable, graph, 0));
  CHECK(cudaGraphDestroy(graph));
  scope_defer(free_graph, executable);
  return executable;
}

void gpu_replay(void *graph, void *stream) { CHECK(cudaGraphLaunch(graph, stream)); }
