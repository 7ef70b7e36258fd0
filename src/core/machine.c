#define _DEFAULT_SOURCE
#include "core/machine.h"

#include <omp.h>

#ifdef __x86_64__
#include <cpuid.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool has_tiles;

/* Linux hands out the tiles' state on request, and refuses if a signal stack is too small for it.
 */
static void request_tiles(void) {
  enum { AMX_BF16 = 1 << 22, AMX_TILE = 1 << 24, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  has_tiles = features & AMX_BF16 && features & AMX_TILE &&
              syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

static uint32_t vector_backends(void) {
  static pthread_once_t requested = PTHREAD_ONCE_INIT;
  /* Every processor with AVX2 and FMA has F16C, BMI and POPCNT too. */
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
    return 0;
  uint32_t backends = 1u << FM_BACKEND_AVX2;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return backends;
  backends |= 1u << FM_BACKEND_AVX512;
  if (!__builtin_cpu_supports("avx512bf16"))
    return backends;
  pthread_once(&requested, request_tiles);
  return backends | 1u << FM_BACKEND_AVX512_BF16 | (uint32_t)has_tiles << FM_BACKEND_AMX;
}
#elif defined(__aarch64__)
#include <sys/auxv.h>

static uint32_t vector_backends(void) {
  enum { BF16 = 1 << 14 }; /* HWCAP2_BF16, which older C libraries lack */
  return 1u << FM_BACKEND_NEON | (getauxval(AT_HWCAP2) & BF16 ? 1u << FM_BACKEND_NEON_BF16 : 0);
}
#else
static uint32_t vector_backends(void) { return 0; }
#endif

uint32_t fm_cpu_backends(void) {
  uint32_t backends = 1u << FM_BACKEND_GENERIC;
#ifdef FM_MODELS_TILES
  backends |= 1u << FM_BACKEND_AMX;
#endif
  return backends | vector_backends();
}

int fm_cpu_default_threads(void) { return omp_get_max_threads(); }
