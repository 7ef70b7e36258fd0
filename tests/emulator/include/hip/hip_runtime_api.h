/* As much of HIP's host interface as Fulmen uses, for one GPU that is this process's CPU. A launch
 * runs at once on the calling thread, unless its stream is being captured. */
#ifndef EMULATOR_HIP_RUNTIME_API_H
#define EMULATOR_HIP_RUNTIME_API_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum hipError_t {
  hipSuccess,
  hipErrorInvalidValue,
  hipErrorOutOfMemory,
  hipErrorNotReady,
  hipErrorNotSupported,
  hipErrorPeerAccessAlreadyEnabled
} hipError_t;

typedef enum hipMemoryType { hipMemoryTypeHost, hipMemoryTypeDevice } hipMemoryType;
typedef enum hipStreamCaptureStatus {
  hipStreamCaptureStatusNone,
  hipStreamCaptureStatusActive
} hipStreamCaptureStatus;

enum { hipDeviceAttributeMultiprocessorCount, hipDeviceAttributeMaxSharedMemoryPerBlock };

/* Flags and choices that make no difference here. */
enum {
  hipDeviceMallocFinegrained,
  hipEventDisableTiming,
  hipHostMallocCoherent,
  hipHostMallocMapped,
  hipIpcMemLazyEnablePeerAccess,
  hipMemcpyDefault,
  hipMemcpyHostToDevice,
  hipStreamCaptureModeGlobal,
  hipStreamNonBlocking
};

typedef struct emulated_stream *hipStream_t;
typedef struct emulated_graph *hipGraph_t, *hipGraphExec_t;
typedef struct emulated_event *hipEvent_t;

typedef struct hipDeviceProp_t {
  const char *gcnArchName;
} hipDeviceProp_t;

typedef struct hipPointerAttribute_t {
  hipMemoryType type;
  int device, isManaged;
} hipPointerAttribute_t;

typedef struct hipFuncAttributes {
  int unused;
} hipFuncAttributes;

typedef struct hipIpcMemHandle_t {
  char unused[64];
} hipIpcMemHandle_t;

const char *hipGetErrorString(hipError_t error);
hipError_t hipGetDeviceCount(int *count);
hipError_t hipGetDevice(int *device);
hipError_t hipSetDevice(int device);
hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device);
hipError_t hipDeviceGetAttribute(int *value, int attribute, int device);

hipError_t hipMalloc(void **memory, size_t bytes);
hipError_t hipHostMalloc(void **memory, size_t bytes, unsigned flags);
hipError_t hipFree(void *memory);
hipError_t hipMemcpy(void *to, const void *from, size_t bytes, int direction);
hipError_t hipMemset(void *memory, int byte, size_t bytes);
hipError_t hipPointerGetAttributes(hipPointerAttribute_t *attributes, const void *address);
#define hipExtMallocWithFlags(memory, bytes, flags) hipMalloc(memory, bytes)
#define hipHostFree hipFree

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags);
hipError_t hipStreamDestroy(hipStream_t stream);
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *status);
hipError_t hipStreamBeginCapture(hipStream_t stream, int mode);
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t *graph);
hipError_t hipGraphInstantiate(hipGraphExec_t *copy, hipGraph_t graph, void *, char *, size_t);
hipError_t hipGraphLaunch(hipGraphExec_t graph, hipStream_t stream);
hipError_t hipGraphDestroy(hipGraph_t graph);
#define hipGraphExecDestroy hipGraphDestroy

/* Returns its first argument, for the calls that have nothing to do. */
hipError_t emulated_answer(hipError_t answer, ...);

#define hipGetLastError() emulated_answer(hipSuccess)
#define hipDeviceSynchronize() emulated_answer(hipSuccess)
#define hipStreamSynchronize(...) emulated_answer(hipSuccess, __VA_ARGS__)
#define hipStreamQuery(...) emulated_answer(hipSuccess, __VA_ARGS__)
#define hipFuncGetAttributes(...) emulated_answer(hipSuccess, __VA_ARGS__)

/* These serve other processes and RCCL, which are not emulated. */
#define hipDeviceEnablePeerAccess(...) emulated_answer(hipErrorNotSupported, __VA_ARGS__)
#define hipDeviceGetStreamPriorityRange(...) emulated_answer(hipErrorNotSupported, __VA_ARGS__)
#define hipEventCreateWithFlags(...) emulated_answer(hipErrorNotSupported, __VA_ARGS__)
#define hipEventDestroy(...) emulated_answer(hipErrorNotSupported, __VA_ARGS__)
#define hipEventRecord(...) emulated_answer(hipErrorNotSupported, __VA_ARGS__)
#define hipIpcCloseMemHandle(...) emulated_answer(hipErrorNotSupported, __VA_ARGS__)
#define hipIpcGetMemHandle(...) emulated_answer(hipErrorNotSupported, __VA_ARGS__)
#define hipIpcOpenMemHandle(...) emulated_answer(hipErrorNotSupported, __VA_ARGS__)
#define hipStreamCreateWithPriority(...) emulated_answer(hipErrorNotSupported, __VA_ARGS__)
#define hipStreamWaitEvent(...) emulated_answer(hipErrorNotSupported, __VA_ARGS__)

#ifdef __cplusplus
}

template <class T> hipError_t hipMalloc(T **memory, size_t bytes) {
  return hipMalloc((void **)memory, bytes);
}
#endif

#endif
