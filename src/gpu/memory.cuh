/* The ways to reach memory, and to order those, that GPUs spell differently. */
#ifndef FM_GPU_MEMORY_CUH
#define FM_GPU_MEMORY_CUH

#include "gpu/warp.cuh"

constexpr int FM_LINE_BYTES = 128;

/* The block's dynamic shared memory, aligned for any swizzle in a kernel that has no other. */
template <class Layout> FM_DEVICE Layout &fm_shared();

/* A kernel's first argument, where it lies. AMD's compiler may otherwise copy it for each thread.
 */
template <class T> FM_DEVICE const T &fm_in_place(const T &first_argument);

/* Sets bits of a word in shared memory if `wanted`. */
FM_DEVICE void fm_set_bits_if(bool wanted, uint32_t *word, uint32_t bits);

/* Global addresses as integers, without the compiler's losing sight of which memory they are in. */
FM_DEVICE size_t fm_global_address(const void *pointer);
FM_DEVICE void *fm_global_pointer(size_t address);

/* Of global memory that the kernel does not write. The second takes no room in L1. */
FM_DEVICE uint4 fm_read_only(const uint4 *from);
FM_DEVICE uint4 fm_read_once(const uint4 *from);

/* Hints: that some block will soon read a line, and that a line need not be written back. */
FM_DEVICE void fm_prefetch(const void *address);
FM_DEVICE void fm_discard_line(void *line);

/* Lets an early starter behind this kernel start, and if this is one, waits until the kernel ahead
 * of it has ended. Comes before any access to what that one touches. */
FM_DEVICE void fm_grid_dependency_sync();

/* The same without letting the next kernel start, for a kernel that will wait: that one's idle
 * blocks could fill the GPU, and keep out whatever is to send the signal. */
FM_DEVICE void fm_grid_dependency_wait();

#ifdef FM_WITH_HIP
#include "gpu/amd/memory.cuh"
#else
#include "gpu/nvidia/memory.cuh"
#endif

#endif
