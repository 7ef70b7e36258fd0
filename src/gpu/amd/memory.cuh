/* gpu/memory.cuh on AMD's GPUs, which have no such hints, and no PDL. */
#ifndef FM_GPU_AMD_MEMORY_CUH
#define FM_GPU_AMD_MEMORY_CUH

template <class Layout> FM_DEVICE Layout &fm_shared() {
  HIP_DYNAMIC_SHARED(uint4, fm_shared_words)
  return *(Layout *)fm_shared_words;
}

template <class T> FM_DEVICE const T &fm_in_place([[maybe_unused]] const T &first_argument) {
#ifdef __HIP_DEVICE_COMPILE__
  return *(const T *)__builtin_amdgcn_kernarg_segment_ptr();
#else
  return first_argument;
#endif
}

FM_DEVICE void fm_set_bits_if(bool wanted, uint32_t *word, uint32_t bits) {
  if (wanted)
    atomicOr(word, bits);
}

FM_DEVICE size_t fm_global_address(const void *pointer) { return (size_t)pointer; }
FM_DEVICE void *fm_global_pointer(size_t address) {
  return (void *)(FM_GLOBAL_MEMORY void *)address; // NOLINT(performance-no-int-to-ptr)
}

FM_DEVICE uint4 fm_read_only(const uint4 *from) {
  return *(const uint4 *)fm_global_pointer(fm_global_address(from));
}
FM_DEVICE uint4 fm_read_once(const uint4 *from) { return fm_read_only(from); }

FM_DEVICE void fm_prefetch(const void *) {}
FM_DEVICE void fm_discard_line(void *) {}
FM_DEVICE void fm_grid_dependency_sync() {}
FM_DEVICE void fm_grid_dependency_wait() {}

#endif
