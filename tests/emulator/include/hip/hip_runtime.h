/* HIP's kernel language, for a C++ compiler. A thread of the host runs one block at a time. */
#ifndef EMULATOR_HIP_RUNTIME_H
#define EMULATOR_HIP_RUNTIME_H

#include "hip_runtime_api.h"
#include "instructions.h"

#include <initializer_list>
#include <math.h>
#include <stdlib.h>
#include <type_traits>
#include <utility>

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __shared__ static thread_local
#define HIP_DYNAMIC_SHARED(type, name) auto *const name = (type *)emulator::dynamic_shared();

#define FM_IS_CONSTANT(value) true
#define FM_GLOBAL_MEMORY
#define FM_AT_MOST_THREADS(threads)
#define FM_KERNEL_HANDLE(function) emulator::kernel(function).handle()

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned first = 1, unsigned second = 1, unsigned third = 1)
      : x(first), y(second), z(third) {}
};
inline thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

template <class T> struct alignas(2 * sizeof(T)) two {
  T x, y;
};
template <class T> struct alignas(4 * sizeof(T)) four {
  T x, y, z, w;
};

/* What a launch needs to know of a kernel's type. */
struct kernel {
  void (*function)();
  void (*call)(void (*function)(), void *const *arguments);
  size_t sizes[8]; /* of the arguments, and then zeros */

  template <class... Arguments>
  explicit kernel(void (*typed)(Arguments...))
      : function((void (*)())typed), call([](void (*untyped)(), void *const *arguments) {
          spread((void (*)(Arguments...))untyped, arguments,
                 std::index_sequence_for<Arguments...>{});
        }),
        sizes{sizeof(Arguments)..., 0} {
    static_assert((sizeof(Arguments) + ...) <= 4096);
  }

  const void *handle() const { return this; }

  template <class... Arguments, size_t... I>
  static void spread(void (*typed)(Arguments...), void *const *from, std::index_sequence<I...>) {
    typed(*(const Arguments *)from[I]...);
  }
};

void *dynamic_shared();

/* Returns how many of the block's threads came with each vote. */
two<int> barrier(bool vote);

/* HIP takes mixed types as int, where CUDA takes the wider one. */
template <class A, class B>
using alike = std::enable_if_t<std::is_same_v<decltype(+A{}), decltype(+B{})>, decltype(+A{})>;

} // namespace emulator

using int2 = emulator::two<int>;
using uint2 = emulator::two<unsigned>;
using float2 = emulator::two<float>;
using int4 = emulator::four<int>;
using uint4 = emulator::four<unsigned>;
using float4 = emulator::four<float>;
inline int2 make_int2(int x, int y) { return {x, y}; }
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

hipError_t hipLaunchKernel(const void *handle, dim3 blocks, dim3 threads, void **arguments,
                           size_t shared_bytes, hipStream_t stream);

inline void __syncthreads() { emulator::barrier(false); }
inline int __syncthreads_or(int vote) { return emulator::barrier(vote).y > 0; }
inline int __syncthreads_and(int vote) { return emulator::barrier(vote).x == 0; }
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

template <class A, class B> emulator::alike<A, B> min(A a, B b) { return a < b ? a : b; }
template <class A, class B> emulator::alike<A, B> max(A a, B b) { return a > b ? a : b; }
template <> inline float min(float a, float b) { return fminf(a, b); }
template <> inline float max(float a, float b) { return fmaxf(a, b); }

template <class T> T atomicAdd(T *to, std::decay_t<T> x) { return std::exchange(*to, *to + x); }
template <class T> T atomicOr(T *to, std::decay_t<T> x) { return std::exchange(*to, *to | x); }
template <class T> T atomicExch(T *to, std::decay_t<T> x) { return std::exchange(*to, x); }
template <class T> T atomicMin(T *to, T x) { return std::exchange(*to, min(*to, x)); }
template <class T> T atomicMax(T *to, T x) { return std::exchange(*to, max(*to, x)); }
template <class T> T atomicCAS(T *to, std::decay_t<T> expected, std::decay_t<T> x) {
  return std::exchange(*to, *to == expected ? x : *to);
}

/* HIP's counts are unsigned, where CUDA's are int. */
inline unsigned __popc(unsigned x) { return __builtin_popcount(x); }
inline unsigned __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline unsigned __ffs(int x) { return __builtin_ffs(x); }
inline unsigned __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (uint64_t)a * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return (__uint128_t)a * b >> 64; }

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return ((uint64_t)high << 32 | low) << shift % 32 >> 32;
}

inline unsigned __brev(unsigned x) {
  unsigned reversed = 0;
  for (int bit = 0; bit < 32; bit++)
    reversed = reversed << 1 | (x >> bit & 1);
  return reversed;
}
// NOLINTEND(bugprone-reserved-identifier)

#endif
