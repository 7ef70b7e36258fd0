/* HIP 5.2's headers use a macro that Clang dropped, and a function that the device libraries did.
 */
#pragma clang system_header

#ifdef FM_HIP_WAVE
#define __AMDGCN_WAVEFRONT_SIZE FM_HIP_WAVE
#else /* CMake's test of the compiler */
#define __AMDGCN_WAVEFRONT_SIZE 64
#endif

#include <hip/hip_runtime.h>

extern "C" inline __device__ __attribute__((always_inline)) void
__atomic_work_item_fence(__cl_mem_fence_flags, __memory_order, __memory_scope scope) {
  if (scope == __memory_scope_work_group)
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup");
  else if (scope == __memory_scope_device)
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent");
  else
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "");
}
