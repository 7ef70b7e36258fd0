/* gpu/signal.cuh on NVIDIA's GPUs. */
#ifndef FM_GPU_NVIDIA_SIGNAL_CUH
#define FM_GPU_NVIDIA_SIGNAL_CUH

FM_DEVICE uint64_t fm_acquire(const uint64_t *word) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

FM_DEVICE int32_t fm_acquire(const int32_t *word) {
  int32_t value;
  asm volatile("ld.acquire.sys.global.s32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

FM_DEVICE void fm_release(uint64_t *word, uint64_t value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

FM_DEVICE uint32_t fm_arrive(uint32_t *count) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;"
               : "=r"(before)
               : "l"(count)
               : "memory");
  return before;
}

FM_DEVICE uint64_t fm_nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

FM_DEVICE void fm_pause() { __nanosleep(64); }

#endif
