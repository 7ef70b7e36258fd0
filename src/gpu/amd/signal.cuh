/* gpu/signal.cuh on AMD's GPUs, where an atomic without a scope has the whole system's. */
#ifndef FM_GPU_AMD_SIGNAL_CUH
#define FM_GPU_AMD_SIGNAL_CUH

FM_DEVICE uint64_t fm_acquire(const uint64_t *word) {
  return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}
FM_DEVICE int32_t fm_acquire(const int32_t *word) {
  return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

FM_DEVICE void fm_release(uint64_t *word, uint64_t value) {
  __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

FM_DEVICE uint32_t fm_arrive(uint32_t *count) {
  return __atomic_fetch_add(count, 1, __ATOMIC_ACQ_REL);
}

/* The steady clock runs at 25 MHz on gfx90a, and at 100 MHz on the others. */
FM_DEVICE uint64_t fm_nanoseconds() {
#if FM_HIP_WAVE == 32
  constexpr unsigned GET_REALTIME = 0x83;
  return 10 * __builtin_amdgcn_s_sendmsg_rtnl(GET_REALTIME);
#elif defined(__gfx90a__)
  return 40 * __builtin_amdgcn_s_memrealtime();
#else
  return 10 * __builtin_amdgcn_s_memrealtime();
#endif
}

FM_DEVICE void fm_pause() { __builtin_amdgcn_s_sleep(2); }

#endif
