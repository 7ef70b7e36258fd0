/* gpu/async_copy.cuh through registers, which a commit stores. */
#ifndef FM_GPU_AMD_ASYNC_COPY_CUH
#define FM_GPU_AMD_ASYNC_COPY_CUH

#include "gpu/runtime.cuh"
#include "gpu/tile_e4m3.cuh"

constexpr size_t FM_LEAST_SHARED_BYTES = FM_PORTABLE_SHARED_BYTES;

template <int N> class fm_copy_group {
  using packet = fm_packet<4, uint8_t>;
  packet held[N];
  packet *places[N] = {};

public:
  __device__ __forceinline__ void start(int i, void *to, const void *from, bool wanted) {
    places[i] = (packet *)to;
    held[i] = {};
    if (wanted)
      held[i] = *(const packet *)fm_global_pointer(fm_global_address(from));
  }

  __device__ __forceinline__ void commit() {
#pragma unroll
    for (int i = 0; i < N; i++)
      if (places[i])
        *places[i] = held[i];
  }

  __device__ __forceinline__ void commit_e4m3() {
#pragma unroll
    for (int i = 0; i < N; i++)
      if (places[i])
        fm_store_mma_codes(places[i], held[i]);
  }
};

FM_DEVICE void fm_wait_for_copies(int) {}

/* 64 KiB, or 160 on gfx950. __syncthreads_or takes a little of it. */
static inline size_t fm_shared_bytes_for(const fm_exec *exec, int ctas) {
  constexpr int RESERVED = 1 << 10;
  int bytes = FM_LEAST_SHARED_BYTES + RESERVED;
  (void)fm_handled(hipDeviceGetAttribute(&bytes, hipDeviceAttributeMaxSharedMemoryPerBlock,
                                         exec->context.device_index));
  return bytes / ctas - RESERVED;
}

#endif
