/* HIP's host interface: memory, streams and graphs. */
#include "core/base.h"
#include "fibers.h"

#include <map>
#include <memory>
#include <mutex>
#include <string.h>
#include <sys/mman.h>
#include <vector>

using namespace emulator;

namespace {

constexpr int PROCESSORS = 6;
constexpr size_t PAGE = 4096;

struct allocation {
  size_t bytes;
  hipMemoryType type;
};

std::mutex allocations_lock;
std::map<const char *, allocation, std::greater<>> allocations;

hipError_t allocate(void **memory, size_t bytes, hipMemoryType type) {
  char *made = map_guarded(bytes);
  if (!made)
    return hipErrorOutOfMemory;
  memset(made, 0xff, bytes < 1 << 20 ? bytes : 0); /* a large one may be mostly gaps */
  const std::lock_guard locked(allocations_lock);
  allocations[made] = {bytes, type};
  *memory = made;
  return hipSuccess;
}

struct launch {
  kernel code;
  dim3 blocks;
  int threads;
  size_t shared_bytes;
  std::vector<std::vector<uint4>> arguments;

  void run() {
    std::vector<void *> addresses;
    addresses.reserve(arguments.size());
    for (std::vector<uint4> &argument : arguments)
      addresses.push_back(argument.data());
    run_grid(code, addresses.data(), blocks, threads, shared_bytes);
  }
};

} // namespace

struct emulated_graph {
  std::vector<launch> launches;
};

struct emulated_stream {
  std::unique_ptr<emulated_graph> capture;
};

char *emulator::map_guarded(size_t bytes) {
  const size_t usable = fm_round_up(bytes, PAGE);
  char *pages = (char *)mmap(nullptr, usable + 2 * PAGE, PROT_NONE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED || mprotect(pages + PAGE, usable, PROT_READ | PROT_WRITE))
    return nullptr;
  return pages + PAGE + usable - fm_round_up(bytes, 16);
}

void emulator::unmap_guarded(char *memory, size_t bytes) {
  munmap(memory - (uintptr_t)memory % PAGE - PAGE, fm_round_up(bytes, PAGE) + 2 * PAGE);
}

hipError_t emulated_answer(hipError_t answer, ...) { return answer; }

const char *hipGetErrorString(hipError_t error) {
  return error == hipErrorOutOfMemory    ? "out of memory"
         : error == hipErrorNotSupported ? "not emulated"
                                         : "invalid value";
}

hipError_t hipGetDeviceCount(int *count) { return *count = 1, hipSuccess; }
hipError_t hipGetDevice(int *device) { return *device = 0, hipSuccess; }
hipError_t hipSetDevice(int device) { return device ? hipErrorInvalidValue : hipSuccess; }

hipError_t hipDeviceGetAttribute(int *value, int attribute, int) {
  *value = attribute == hipDeviceAttributeMultiprocessorCount ? PROCESSORS : MOST_SHARED_BYTES;
  return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int) {
  properties->gcnArchName = FM_HIP_TARGETS ":xnack-";
  return hipSuccess;
}

hipError_t hipMalloc(void **memory, size_t bytes) {
  return allocate(memory, bytes, hipMemoryTypeDevice);
}

hipError_t hipHostMalloc(void **memory, size_t bytes, unsigned) {
  return allocate(memory, bytes, hipMemoryTypeHost);
}

hipError_t hipFree(void *memory) {
  const std::lock_guard locked(allocations_lock);
  const auto found = allocations.extract((char *)memory);
  if (found)
    unmap_guarded((char *)memory, found.mapped().bytes);
  return found || !memory ? hipSuccess : hipErrorInvalidValue;
}

hipError_t hipMemcpy(void *to, const void *from, size_t bytes, int) {
  return memcpy(to, from, bytes), hipSuccess;
}

hipError_t hipMemset(void *memory, int byte, size_t bytes) {
  return memset(memory, byte, bytes), hipSuccess;
}

hipError_t hipPointerGetAttributes(hipPointerAttribute_t *attributes, const void *address) {
  const std::lock_guard locked(allocations_lock);
  const auto below = allocations.lower_bound((const char *)address);
  if (below == allocations.end() || address >= below->first + below->second.bytes)
    return hipErrorInvalidValue;
  *attributes = {below->second.type, 0, false};
  return hipSuccess;
}

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned) {
  return *stream = new emulated_stream, hipSuccess;
}

hipError_t hipStreamDestroy(hipStream_t stream) { return delete stream, hipSuccess; }

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *status) {
  *status = stream && stream->capture ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
  return hipSuccess;
}

hipError_t hipStreamBeginCapture(hipStream_t stream, int) {
  return stream->capture = std::make_unique<emulated_graph>(), hipSuccess;
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t *graph) {
  return *graph = stream->capture.release(), hipSuccess;
}

hipError_t hipGraphInstantiate(hipGraphExec_t *copy, hipGraph_t graph, void *, char *, size_t) {
  return *copy = new emulated_graph(*graph), hipSuccess;
}

hipError_t hipGraphLaunch(hipGraphExec_t graph, hipStream_t) {
  for (launch &recorded : graph->launches)
    recorded.run();
  return hipSuccess;
}

hipError_t hipGraphDestroy(hipGraph_t graph) { return delete graph, hipSuccess; }

hipError_t hipLaunchKernel(const void *handle, dim3 blocks, dim3 threads, void **arguments,
                           size_t shared_bytes, hipStream_t stream) {
  if (!blocks.x || !blocks.y || !blocks.z || max(blocks.y, blocks.z) > 65535 || !threads.x ||
      threads.x > MOST_THREADS || shared_bytes > MOST_SHARED_BYTES)
    return hipErrorInvalidValue;
  launch made = {*(const kernel *)handle, blocks, (int)threads.x, shared_bytes, {}};
  for (const size_t *size = made.code.sizes; *size; size++)
    memcpy(made.arguments.emplace_back(*size / sizeof(uint4) + 1).data(), *arguments++, *size);
  if (stream && stream->capture)
    stream->capture->launches.push_back(made);
  else
    made.run();
  return hipSuccess;
}
