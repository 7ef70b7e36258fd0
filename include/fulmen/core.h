/* Tensors, contexts, statuses and back ends.
 *
 * An operation `fm_x` is three functions over one argument struct:
 *
 *   fm_x(args, context)                    runs it
 *   fm_x_workspace(args, context, &bytes)  sizes the scratch memory that it needs
 *   fm_x_kernel(args, context, &name)      names the kernel that would run (a static string)
 *
 * The two queries read no tensor data and accept NULL data pointers, which count as aligned.
 *
 * Fill structs with designated initializers and set `struct_size` to their sizeof. A zero field
 * is the default. Later releases only append fields, so a compiled program keeps working.
 *
 * The caller owns all memory. Calls are thread-safe and never allocate, print or abort. GPU calls
 * only enqueue work on the context's stream, and a CUDA graph can capture them. A refused call
 * writes nothing. The same call on the same back end gives the same bits every time, unless it has
 * a `deterministic` field that is not set.
 *
 * In the description of a tensor, "int" is i32 or i64, and "float" is f32, bf16 or f16. An i64 that
 * int32 cannot hold is out of range like any other value past its limit, and never wraps.
 *
 * A long sum is added up in parts, so no accuracy that is stated depends on its length. */
#ifndef FULMEN_CORE_H
#define FULMEN_CORE_H

#include <stddef.h>
#include <stdint.h>

#define FM_VERSION_MAJOR 0
#define FM_VERSION_MINOR 1
#define FM_VERSION_PATCH 0

#define FM_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* Enumerations travel as int32_t, whose size no compiler flag changes. */
typedef int32_t fm_status;
enum {
  FM_OK = 0,
  FM_INVALID_ARGUMENT = 1,    /* the call is wrong on every back end */
  FM_UNSUPPORTED = 2,         /* past a limit, or not on this build, machine or back end */
  FM_WORKSPACE_TOO_SMALL = 3, /* ask fm_x_workspace */
  FM_DEVICE_ERROR = 4,        /* the GPU runtime failed */
  FM_INTERRUPTED = 8          /* by the context's `interrupted`; group.h has those in between */
};

typedef int32_t fm_dtype;
enum {
  FM_DTYPE_NONE = 0, /* an absent tensor */
  FM_F32 = 1,
  FM_BF16 = 2,
  FM_F16 = 3,
  FM_E4M3 = 4, /* OCP FP8: no infinities, largest value 448 */
  FM_I32 = 5,
  FM_U8 = 6,        /* raw bytes: cache pages, packed FP4 and its scales */
  FM_E5M2 = 7,      /* OCP FP8: the upper byte of an f16, largest value 57344 */
  FM_E4M3_FNUZ = 8, /* AMD's FP8: one zero, one NaN, no infinities, largest value 240 */
  FM_E5M2_FNUZ = 9, /* likewise, largest value 57344 */
  FM_I8 = 10,
  FM_I64 = 11
};

#define FM_MAX_DIMS 8

enum {
  /* Take `strides` as they are even if all are zero, as those of a broadcast scalar are. */
  FM_TENSOR_EXACT_STRIDES = 1
};

/* A view of memory on the context's device. A zeroed fm_tensor is an absent optional argument.
 * `data` is aligned to the element's size, and may be NULL if the tensor is empty. Inputs may
 * have any strides unless an operation says otherwise. An output that overlaps itself, another
 * argument or the workspace is refused; views that interleave, as a cache's halves do, are not. */
typedef struct fm_tensor {
  void *data;
  fm_dtype dtype;
  int32_t ndim;
  int64_t shape[FM_MAX_DIMS];
  int64_t strides[FM_MAX_DIMS]; /* in elements; all zero means row-major with no gaps */
  uint64_t flags;               /* FM_TENSOR_* */
} fm_tensor;

typedef int32_t fm_device_type;
enum { FM_DEVICE_CPU = 0, FM_DEVICE_CUDA = 1, FM_DEVICE_HIP = 2 /* AMD's GPUs */ };

typedef int32_t fm_backend;
enum {
  FM_BACKEND_AUTO = 0,        /* the fastest one that takes the call */
  FM_BACKEND_REFERENCE = 1,   /* the definition: one thread, sums in double */
  FM_BACKEND_GENERIC = 2,     /* threaded plain C, for any CPU */
  FM_BACKEND_AVX2 = 3,        /* with FMA and F16C */
  FM_BACKEND_AVX512 = 4,      /* F, BW, DQ and VL */
  FM_BACKEND_AVX512_BF16 = 5, /* the same, with bf16 dot products */
  FM_BACKEND_GPU = 6,         /* portable tensor-core kernels: Ampere on, and AMD; every shape */
  FM_BACKEND_SM90 = 7,        /* Hopper kernels, for the shapes that each operation lists */
  FM_BACKEND_AMX = 8,         /* AVX512_BF16, with matrix products on AMX's tiles */
  FM_BACKEND_NEON = 9,        /* 64-bit Arm */
  FM_BACKEND_NEON_BF16 = 10   /* the same, with bf16 dot products */
};

#define FM_WORKSPACE_ALIGNMENT 16

/* Where and how a call runs. A NULL context is the CPU, all threads and no workspace. */
typedef struct fm_context {
  size_t struct_size;
  fm_device_type device_type;
  int32_t device_index; /* the GPU's ordinal; the thread's current device is left as it was */
  void *stream;         /* cudaStream_t or hipStream_t; NULL is the legacy default stream */
  fm_backend backend;   /* forces one; a call that it cannot take is FM_UNSUPPORTED */
  int32_t threads;      /* CPU threads, at most 1024; 0 is OpenMP's default. Sizes the workspace. */
  void *workspace;      /* on the device, FM_WORKSPACE_ALIGNMENT-aligned; needs no clearing */
  size_t workspace_bytes;
  /* Optional. A CPU call asks this about ten times a second, on the calling thread. After a nonzero
   * answer it soon returns FM_INTERRUPTED, with its outputs partly written. */
  int32_t (*interrupted)(void *user);
  void *user;
  /* 0, or at least 2: a GPU call plans for no more SMs than this, so its persistent kernels leave
   * the rest to other streams. Sizes the workspace, and may change how sums are split and rounded.
   */
  int64_t max_sms;
} fm_context;

/* The loaded library's version, as "major.minor.patch". */
FM_API const char *fm_version(void);

/* Why this thread's latest failed call failed: the argument, what was expected and what came.
 * The text is valid until the thread's next failed call. */
FM_API const char *fm_last_error(void);

/* Names such as "invalid argument", "bf16" and "avx2"; NULL for an unknown value. Back ends are
 * numbered without gaps, so the first NULL ends a walk over them. */
FM_API const char *fm_status_name(fm_status status);
FM_API const char *fm_dtype_name(fm_dtype dtype);
FM_API const char *fm_backend_name(fm_backend backend);

/* Bytes in one element; 0 for an unknown value. */
FM_API size_t fm_dtype_size(fm_dtype dtype);

/* The one kind of GPU that this build has code for, or FM_DEVICE_CPU if it has none. */
FM_API fm_device_type fm_gpu_type(void);

/* 1 for the CPU. For GPUs, 0 if the build has no code for them or the machine has no driver. */
FM_API int32_t fm_device_count(fm_device_type type);

/* FM_OK if the context's device exists and can run the context's back end. Otherwise
 * fm_last_error() says why not. */
FM_API fm_status fm_context_check(const fm_context *context);

#ifdef __cplusplus
}
#endif

#endif
