/* cp.async from global to shared memory, and L2 cache policies. */
#ifndef FM_SM90_CP_ASYNC_CUH
#define FM_SM90_CP_ASYNC_CUH

#include "sm90/sync.cuh"

/* Copies 16 aligned bytes, or writes zeros without reading if `wanted` is false. */
FM_DEVICE void fm_cp_async_16(uint32_t to, const void *from, bool wanted) {
  asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], "
               "16, skip; }" ::"r"(to),
               "l"(from), "r"((uint32_t)wanted)
               : "memory");
}

/* An L2 policy. What is read once should not push out what will be read again. */
FM_DEVICE uint64_t fm_cache_policy(bool read_once) {
  uint64_t first;
  uint64_t normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return read_once ? first : normal;
}

/* For what will be read many times. */
FM_DEVICE uint64_t fm_evict_last_policy() {
  uint64_t last;
  asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(last));
  return last;
}

/* fm_cp_async_16 under a policy. In any copy with a policy, ptxas 13.0 miscompiles a `to` that it
 * can split into a uniform register and a lane's own, so swizzle the whole address. */
FM_DEVICE void fm_cp_async_16_hinted(uint32_t to, const void *from, bool wanted, uint64_t policy) {
  asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %2, 0; "
               "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, skip, %3; }" ::"r"(to),
               "l"(from), "r"((uint32_t)wanted), "l"(policy)
               : "memory");
}

/* fm_cp_async_16 for 4 or 8 bytes. */
template <int BYTES> FM_DEVICE void fm_cp_async_small(uint32_t to, const void *from, bool wanted) {
  asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %2, 0; "
               "cp.async.ca.shared.global [%0], [%1], %3, skip; }" ::"r"(to),
               "l"(from), "r"((uint32_t)wanted), "n"(BYTES)
               : "memory");
}

/* Copies for memory that is read in long runs: L2 fetches 256 bytes at a time. */
FM_DEVICE void fm_cp_async_stream_16(uint32_t to, const void *from, uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2;" ::"r"(to),
               "l"(from), "l"(policy)
               : "memory");
}
FM_DEVICE void fm_cp_async_stream_4(uint32_t to, const void *from, uint64_t policy) {
  asm volatile("cp.async.ca.shared.global.L2::cache_hint.L2::256B [%0], [%1], 4, %2;" ::"r"(to),
               "l"(from), "l"(policy)
               : "memory");
}

FM_DEVICE void fm_cp_async_4(uint32_t to, const void *from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

FM_DEVICE void fm_cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/* Waits for all of this thread's committed groups but the latest PENDING. */
template <int PENDING> FM_DEVICE void fm_cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

FM_DEVICE void fm_cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#endif
