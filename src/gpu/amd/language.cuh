/* CUDA's dialect on HIP. The build includes this ahead of every GPU source. */
#ifndef FM_GPU_AMD_LANGUAGE_CUH
#define FM_GPU_AMD_LANGUAGE_CUH

#include <cuda_runtime_api.h>
#include <hip/hip_runtime.h>

#ifdef __HIP_DEVICE_COMPILE__
#if defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
static_assert(FM_HIP_WAVE == 64);
#elif defined(__GFX11__) || defined(__GFX12__)
static_assert(FM_HIP_WAVE == 32);
#else
#error "expected gfx90a, gfx942, gfx950, gfx11 or gfx12"
#endif
#endif

/* What a compiler for the CPU has to define otherwise. */
#ifdef __HIP__
#define FM_IS_CONSTANT(value) __builtin_constant_p(value)
#define FM_GLOBAL_MEMORY __attribute__((address_space(1)))
#define FM_AT_MOST_THREADS(threads) __attribute__((amdgpu_flat_work_group_size(1, threads)))
#endif

// NOLINTBEGIN(bugprone-reserved-identifier)
/* Arguments are in constant memory anyway. */
#undef __grid_constant__
#define __grid_constant__

/* A call would need a stack. */
#undef __noinline__
#define __noinline__

/* HIP's second bound counts waves and not CTAs, and the registers differ too. */
#undef __launch_bounds__
#define __launch_bounds__(...) FM_AT_MOST_THREADS(fm_first_bound(__VA_ARGS__))
constexpr int fm_first_bound(int threads, int = 0) { return threads; }
// NOLINTEND(bugprone-reserved-identifier)

#endif
