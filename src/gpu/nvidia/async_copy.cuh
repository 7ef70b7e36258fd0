/* gpu/async_copy.cuh by cp.async. */
#ifndef FM_GPU_NVIDIA_ASYNC_COPY_CUH
#define FM_GPU_NVIDIA_ASYNC_COPY_CUH

#include "gpu/runtime.cuh"

constexpr size_t FM_LEAST_SHARED_BYTES = 99 << 10;

template <int N> class fm_copy_group {
public:
  __device__ __forceinline__ void start(int, void *to, const void *from, bool wanted) {
    asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %2, 0;"
                 "cp.async.cg.shared.global [%0], [%1], 16, skip; }" ::"r"(
                     (uint32_t)__cvta_generic_to_shared(to)),
                 "l"(from), "r"((uint32_t)wanted)
                 : "memory");
  }

  __device__ __forceinline__ void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
  __device__ __forceinline__ void commit_e4m3() { commit(); }
};

template <int MOST> FM_DEVICE void fm_wait_for_copies_up_to(int pending) {
  if (MOST == 0 || pending >= MOST)
    asm volatile("cp.async.wait_group %0;" ::"n"(MOST) : "memory");
  else if constexpr (MOST > 0)
    fm_wait_for_copies_up_to<MOST - 1>(pending);
}

FM_DEVICE void fm_wait_for_copies(int pending) {
  fm_wait_for_copies_up_to<FM_MOST_PENDING_COPIES>(pending);
}

static inline size_t fm_shared_bytes_for(const fm_exec *exec, int ctas) {
  constexpr int RESERVED = 1 << 10; /* by CUDA, for each CTA */
  int bytes = FM_LEAST_SHARED_BYTES + RESERVED;
  (void)fm_handled(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor,
                                          exec->context.device_index));
  return bytes / ctas - RESERVED;
}

#endif
