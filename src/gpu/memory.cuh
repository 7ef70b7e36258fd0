/* Memory accesses, hints and ordering that differ between vendors. */
#ifndef FM_GPU_MEMORY_CUH
#define FM_GPU_MEMORY_CUH

#include "gpu/warp.cuh"

constexpr int FM_LINE_BYTES = 128;

/* The CTA's dynamic shared memory, aligned for any swizzle in a kernel that has no other. */
template <class Layout> FM_DEVICE Layout &fm_shared();

/* A kernel's first argument, where it lies. AMD's compiler may otherwise copy it for each thread.
 */
template <class T> FM_DEVICE const T &fm_in_place(const T &first_argument);

/* Sets bits of a word in shared memory if `wanted`. */
FM_DEVICE void fm_set_bits_if(bool wanted, uint32_t *word, uint32_t bits);

/* Global addresses as integers, without the compiler losing track of their address space. */
FM_DEVICE size_t fm_global_address(const void *pointer);
FM_DEVICE void *fm_global_pointer(size_t address);

/* Of global memory that the kernel does not write. The second takes no room in L1. */
FM_DEVICE uint4 fm_read_only(const uint4 *from);
FM_DEVICE uint4 fm_read_once(const uint4 *from);

/* Hints: that some CTA will soon read a line, and that a line need not be written back. */
FM_DEVICE void fm_prefetch(const void *address);
FM_DEVICE void fm_discard_line(void *line);

/* Programmatic dependent launch (PDL): let the next kernel launch early, then wait for the previous
 * one to finish. Call it before touching that one's data. A no-op on AMD and before sm_90. */
FM_DEVICE void fm_grid_dependency_sync();

/* Only the wait, for a kernel that will spin on a signal: the next kernel's idle CTAs could fill
 * the GPU, and keep out whatever is to send it. */
FM_DEVICE void fm_grid_dependency_wait();

#ifdef FM_WITH_HIP
#include "gpu/amd/memory.cuh"
#else
#include "gpu/nvidia/memory.cuh"
#endif

#endif
