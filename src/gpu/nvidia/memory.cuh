/* gpu/memory.cuh on NVIDIA's GPUs. */
#ifndef FM_GPU_NVIDIA_MEMORY_CUH
#define FM_GPU_NVIDIA_MEMORY_CUH

template <class Layout> FM_DEVICE Layout &fm_shared() {
  extern __shared__ __align__(1024) unsigned char fm_shared_bytes[];
  return *(Layout *)fm_shared_bytes;
}

template <class T> FM_DEVICE const T &fm_in_place(const T &first_argument) {
  return first_argument;
}

/* The compiler would branch around an atomic. */
FM_DEVICE void fm_set_bits_if(bool wanted, uint32_t *word, uint32_t bits) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p red.shared.or.b32 [%1], %2; }" ::"r"(
                   (uint32_t)wanted),
               "r"((uint32_t)__cvta_generic_to_shared(word)), "r"(bits)
               : "memory");
}

FM_DEVICE size_t fm_global_address(const void *pointer) {
  return __cvta_generic_to_global(pointer);
}
FM_DEVICE void *fm_global_pointer(size_t address) { return __cvta_global_to_generic(address); }

FM_DEVICE uint4 fm_read_only(const uint4 *from) { return __ldg(from); }

FM_DEVICE uint4 fm_read_once(const uint4 *from) {
  uint4 x;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "l"(from));
  return x;
}

FM_DEVICE void fm_prefetch(const void *address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

FM_DEVICE void fm_discard_line(void *line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

FM_DEVICE void fm_grid_dependency_sync() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

FM_DEVICE void fm_grid_dependency_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#endif
