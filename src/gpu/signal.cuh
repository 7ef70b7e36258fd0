/* Flags by which a kernel synchronizes with other GPUs, other processes and the host while it
 * runs. */
#ifndef FM_GPU_SIGNAL_CUH
#define FM_GPU_SIGNAL_CUH

#include "gpu/memory.cuh"

/* What its writer wrote before releasing this value is visible to later reads, and after a barrier
 * to the CTA's. */
FM_DEVICE uint64_t fm_acquire(const uint64_t *word);
FM_DEVICE int32_t fm_acquire(const int32_t *word);
FM_DEVICE void fm_release(uint64_t *word, uint64_t value);

/* Counts a CTA in, after its barrier, and returns how many of this GPU's came before. What those
 * wrote is covered by this CTA's next fm_release. */
FM_DEVICE uint32_t fm_arrive(uint32_t *count);

FM_DEVICE uint64_t fm_nanoseconds();
FM_DEVICE void fm_pause(); /* for some tens of them */

#ifdef FM_WITH_HIP
#include "gpu/amd/signal.cuh"
#else
#include "gpu/nvidia/signal.cuh"
#endif

/* False if `done` did not become true in time. It is always asked once more after the clock, so
 * time that the GPU gave to another process cannot fake a timeout. */
template <class Done> FM_DEVICE bool fm_wait_until(Done done, uint64_t timeout_ns) {
  if (done())
    return true;
  const uint64_t start = fm_nanoseconds();
  for (;;) {
    fm_pause();
    const bool late = (int64_t)(fm_nanoseconds() - start) > (int64_t)timeout_ns;
    if (done())
      return true;
    if (late)
      return false;
  }
}

#endif
