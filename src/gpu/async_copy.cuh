/* Pipelining copies from global to shared memory, and how much of that a GPU has for the stages. */
#ifndef FM_GPU_ASYNC_COPY_CUH
#define FM_GPU_ASYNC_COPY_CUH

#include "gpu/launch.cuh"
#include "gpu/vector.cuh"

constexpr int FM_COPY_BYTES = 16;
constexpr int FM_MOST_PENDING_COPIES = 3; /* groups */

/* A thread's next N copies: by cp.async on NVIDIA, and through registers on AMD. Start them, do
 * other work, and commit. They may write at any time from their start to the wait. */
template <int N> class fm_copy_group;

/* Its members are
 *
 *   start(i, to, from, wanted)   copy i is FM_COPY_BYTES, aligned; or unless `wanted`, zeros and
 *                                no read
 *   commit()                     ends the group, which may be empty
 *   commit_e4m3()                the same of codes for fm_mma_e4m3, which it recodes if need be */

/* Waits for all of this thread's groups but the latest `pending`. A barrier then shows them to the
 * other threads. */
FM_DEVICE void fm_wait_for_copies(int pending);

/* The dynamic shared memory that a CTA can have if `ctas` of them are to share an SM. For one it is
 * at least FM_LEAST_SHARED_BYTES, which the vendor's file defines. */
static inline size_t fm_shared_bytes_for(const fm_exec *exec, int ctas);

#ifdef FM_WITH_HIP
#include "gpu/amd/async_copy.cuh"
#else
#include "gpu/nvidia/async_copy.cuh"
#endif

#endif
