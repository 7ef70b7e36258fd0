/* The path that every operation takes: check, choose a kernel, launch. */
#ifndef FM_CORE_DISPATCH_H
#define FM_CORE_DISPATCH_H

#include "core/check.h"
#include "core/interrupt.h"
#include "core/status.h"

FM_BEGIN_C

/* One implementation of an operation. `problem` is that operation's checked arguments. */
typedef struct fm_kernel {
  const char *name;
  fm_backend backend;
  /* What the kernel needs and this problem lacks, or NULL. A NULL member takes everything. */
  const char *(*cannot_implement)(const void *problem);
  /* A NULL member needs none. */
  size_t (*workspace)(const void *problem, const fm_exec *exec);
  /* Not called for a problem with no output elements. */
  fm_status (*run)(const void *problem, const fm_exec *exec);
} fm_kernel;

typedef struct fm_operation {
  const char *name;
  /* Reads and checks the caller's struct and fills in the problem. */
  fm_status (*check)(const void *args, fm_checker *checker, void *problem);
  const fm_kernel *const *kernels; /* fastest first, then NULL */
} fm_operation;

/* The three public functions of an operation. `problem` is room for its checked arguments. */
fm_status fm_dispatch_run(const fm_operation *operation, const void *args,
                          const fm_context *context, void *problem);
fm_status fm_dispatch_workspace(const fm_operation *operation, const void *args,
                                const fm_context *context, void *problem, size_t *bytes);
fm_status fm_dispatch_kernel(const fm_operation *operation, const void *args,
                             const fm_context *context, void *problem, const char **name);

/* The first that `exec` can run and that can implement the problem; or NULL, with the error set. */
const fm_kernel *fm_choose_kernel(const fm_kernel *const *kernels, const void *problem,
                                  const fm_exec *exec);

FM_END_C

/* The kernel table of an operation whose steps choose their own kernels. */
#define FM_COMPOSED_KERNEL(name, backend, cannot_implement, workspace, run) \
  (&(const fm_kernel){name, backend, cannot_implement, workspace, run})
#define FM_COMPOSED_KERNELS(stem, sm90_cannot_implement, ...)                             \
  {FM_COMPOSED_KERNEL(stem ".sm90", FM_BACKEND_SM90, sm90_cannot_implement, __VA_ARGS__), \
   FM_COMPOSED_KERNEL(stem ".gpu", FM_BACKEND_GPU, NULL, __VA_ARGS__),                    \
   FM_COMPOSED_KERNEL(stem ".neon_bf16", FM_BACKEND_NEON_BF16, NULL, __VA_ARGS__),        \
   FM_COMPOSED_KERNEL(stem ".neon", FM_BACKEND_NEON, NULL, __VA_ARGS__),                  \
   FM_COMPOSED_KERNEL(stem ".amx", FM_BACKEND_AMX, NULL, __VA_ARGS__),                    \
   FM_COMPOSED_KERNEL(stem ".avx512_bf16", FM_BACKEND_AVX512_BF16, NULL, __VA_ARGS__),    \
   FM_COMPOSED_KERNEL(stem ".avx512", FM_BACKEND_AVX512, NULL, __VA_ARGS__),              \
   FM_COMPOSED_KERNEL(stem ".avx2", FM_BACKEND_AVX2, NULL, __VA_ARGS__),                  \
   FM_COMPOSED_KERNEL(stem ".generic", FM_BACKEND_GENERIC, NULL, __VA_ARGS__),            \
   FM_COMPOSED_KERNEL(stem ".reference", FM_BACKEND_REFERENCE, NULL, __VA_ARGS__),        \
   NULL}

/* The names that an operation's kernels may have, slowest first on each device. */
#define FM_KERNEL_NAMES(stem)                                                                  \
  {stem ".reference", stem ".generic", stem ".avx2",      stem ".avx512", stem ".avx512_bf16", \
   stem ".amx",       stem ".neon",    stem ".neon_bf16", stem ".gpu",    stem ".sm90"}

/* Entries of a kernel table that only some builds have. */
#if defined(FM_WITH_CUDA) || defined(FM_WITH_HIP)
#define FM_IF_GPU(kernel) &(kernel),
#else
#define FM_IF_GPU(kernel)
#endif
#ifdef FM_WITH_CUDA
#define FM_IF_SM90(kernel) &(kernel),
#else
#define FM_IF_SM90(kernel)
#endif

/* A *_cpu.c file is compiled once for each instruction set, which suffixes its kernels. */
#define FM_DECLARE_CPU_KERNELS(stem)                                                    \
  extern const fm_kernel stem##_neon_bf16, stem##_neon, stem##_amx, stem##_avx512_bf16, \
      stem##_avx512, stem##_avx2, stem##_generic
#ifdef __x86_64__
#define FM_CPU_KERNELS(stem) \
  &stem##_amx, &stem##_avx512_bf16, &stem##_avx512, &stem##_avx2, &stem##_generic,
#elif defined(__aarch64__)
#define FM_CPU_KERNELS(stem) &stem##_neon_bf16, &stem##_neon, &stem##_generic,
#else
#define FM_CPU_KERNELS(stem) &stem##_generic,
#endif

#endif
