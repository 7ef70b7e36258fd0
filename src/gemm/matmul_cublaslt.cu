/* The plain matrix product by cuBLASLt, which is opened on first use so that Fulmen loads without
 * it. Its matrices are column-major, so it is asked for out's transpose. */
#include "gemm/matmul.h"

#if defined(FM_WITH_CUDA) && __has_include(<cublasLt.h>)

#include "gpu/runtime.cuh"
#include "gpu/split_k.cuh"

#include <cublasLt.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

namespace {

constexpr int64_t LEAST_PRODUCTS = 1 << 22; /* below this, either kernel's time is its launch */
constexpr uint32_t OPERAND_ALIGNMENT = 16;  /* without which it has only slow kernels */
constexpr size_t SCRATCH_ALIGNMENT = 256;
constexpr size_t SPLIT_SCRATCH = 32 << 20; /* what NVIDIA advises for Hopper */
constexpr int MOST_DEVICES = 64;
constexpr int MOST_PIECES = 64; /* of K, each a call */

/* Descriptors are set up in place, as the header's own inline functions do, to spare the heap. */
struct library {
  void *file = open_file();
  bool complete = file != nullptr;

  // NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member
#define FUNCTION(name) decltype(&cublasLt##name) name = (decltype(name))find("cublasLt" #name)
  FUNCTION(Create);
  FUNCTION(GetStatusString);
  FUNCTION(Matmul);
  FUNCTION(MatmulAlgoGetHeuristic);
  FUNCTION(MatmulDescInit_internal);
  FUNCTION(MatmulDescSetAttribute);
  FUNCTION(MatmulPreferenceInit_internal);
  FUNCTION(MatmulPreferenceSetAttribute);
  FUNCTION(MatrixLayoutInit_internal);
#undef FUNCTION

  static void *open_file() {
    char name[32];
    snprintf(name, sizeof name, "libcublasLt.so.%d", CUBLAS_VER_MAJOR);
    return dlopen(name, RTLD_LAZY | RTLD_LOCAL);
  }

  void *find(const char *name) {
    void *function = file ? dlsym(file, name) : nullptr;
    complete = complete && function;
    return function;
  }
};

/* Looked for only once, so that a process keeps to one kernel and its bits. */
const library &lt() {
  static const library opened;
  return opened;
}

fm_status checked(cublasStatus_t status, const char *action) {
  if (status == CUBLAS_STATUS_SUCCESS)
    return FM_OK;
  return fm_fail(FM_DEVICE_ERROR, "cuBLASLt could not %s: %s", action,
                 lt().GetStatusString(status));
}

/* Handles are shared by all threads and never destroyed, since that waits for the device. */
fm_status handle_of(int device, cublasLtHandle_t *handle) {
  static cublasLtHandle_t handles[MOST_DEVICES];
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&lock);
  *handle = handles[device];
  const cublasStatus_t status = *handle ? CUBLAS_STATUS_SUCCESS : lt().Create(handle);
  if (status == CUBLAS_STATUS_SUCCESS)
    handles[device] = *handle;
  pthread_mutex_unlock(&lock);
  return checked(status, "start");
}

/* A view as `count` lines of `length` neighbouring elements. They are its rows or its columns. */
struct lines {
  const fm_view &view;
  bool are_rows;
  int64_t count, length, pitch;

  lines(const fm_view &of, int64_t rows, int64_t columns)
      : view(of), are_rows(of.stride[1] == 1), count(are_rows ? rows : columns),
        length(are_rows ? columns : rows), pitch(count == 1 ? length : of.stride[!are_rows]) {}

  bool fit() const {
    return view.stride[are_rows] == 1 && pitch >= length && pitch <= INT32_MAX &&
           fm_rows_aligned(&view, 0, OPERAND_ALIGNMENT) &&
           (pitch | length) * view.element_size % OPERAND_ALIGNMENT == 0;
  }

  fm_status describe(cublasLtMatrixLayout_t layout) const {
    const cudaDataType type = view.dtype == FM_F32    ? CUDA_R_32F
                              : view.dtype == FM_BF16 ? CUDA_R_16BF
                                                      : CUDA_R_16F;
    return checked(
        lt().MatrixLayoutInit_internal(layout, sizeof *layout, type, length, count, pitch),
        "describe a matrix");
  }
};

struct matrices {
  lines left, right, out;

  explicit matrices(const fm_matmul_problem &p)
      : left(p.left, p.rows, p.depth), right(p.right, p.columns, p.depth),
        out(p.out, p.rows, p.columns) {}
};

/* The pedantic type keeps f32 from tf32 and from emulation, whatever the environment says. */
fm_status describe_product(const matrices &m, cublasLtMatmulDesc_t product) {
  const cublasComputeType_t type =
      m.left.view.dtype == FM_F32 ? CUBLAS_COMPUTE_32F_PEDANTIC : CUBLAS_COMPUTE_32F;
  const char *action = "describe the product";
  FM_TRY(checked(lt().MatmulDescInit_internal(product, sizeof *product, type, CUDA_R_32F), action));
  const auto transpose = [&](cublasLtMatmulDescAttributes_t operand, bool wanted) {
    const int32_t operation = wanted ? CUBLAS_OP_T : CUBLAS_OP_N;
    return checked(lt().MatmulDescSetAttribute(product, operand, &operation, sizeof operation),
                   action);
  };
  FM_TRY(transpose(CUBLASLT_MATMUL_DESC_TRANSA, m.right.are_rows));
  return transpose(CUBLASLT_MATMUL_DESC_TRANSB, !m.left.are_rows);
}

/* The same wherever the data lie, so that their addresses cannot change the choice of kernel. */
fm_status describe_limits(uint64_t scratch_bytes, cublasLtMatmulPreference_t limits) {
  const char *action = "limit its choice of kernels";
  FM_TRY(checked(lt().MatmulPreferenceInit_internal(limits, sizeof *limits), action));
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t limit, auto value) {
    return checked(lt().MatmulPreferenceSetAttribute(limits, limit, &value, sizeof value), action);
  };
  FM_TRY(set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, OPERAND_ALIGNMENT));
  FM_TRY(set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, OPERAND_ALIGNMENT));
  FM_TRY(set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, OPERAND_ALIGNMENT));
  FM_TRY(set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, OPERAND_ALIGNMENT));
  FM_TRY(set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, scratch_bytes));
  /* The other schemes combine split-K partials in out's type. */
  return set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
             (uint32_t)CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
}

const char *cannot_implement(const void *problem) {
  const fm_matmul_problem &p = *(const fm_matmul_problem *)problem;
  const matrices m(p);
  if (p.batch_invariant)
    return "a call that is not batch-invariant";
  if ((double)p.rows * p.columns * p.depth < LEAST_PRODUCTS)
    return "a larger product";
  /* Only an f32 out can take the sum a piece at a time. */
  const int64_t pieces = fm_ceil_div(p.depth, fm_longest_product(p.out.dtype));
  if (pieces > (p.out.dtype == FM_F32 ? MOST_PIECES : 1))
    return "a shorter K";
  if (!m.left.fit() || !m.right.fit() || !m.out.fit() || !m.out.are_rows)
    return "contiguous rows or columns that start and end on 16-byte boundaries";
  return lt().complete ? nullptr : "cuBLASLt";
}

/* It gains from scratch memory only where our own kernel would split K too. That one's is covered,
 * since a query without data cannot rule it out. */
size_t workspace(const void *problem, const fm_exec *exec) {
  const size_t ours = fm_plain_matmul_gpu.workspace(problem, exec);
  return ours ? fm_max(ours, SPLIT_SCRATCH) + SCRATCH_ALIGNMENT : 0;
}

/* Stores the product or adds it to out, if cuBLASLt has a kernel for that. */
fm_status multiply_piece(const fm_matmul_problem &p, bool adds, size_t scratch_bytes,
                         const fm_exec *exec, bool *has_kernel) {
  const matrices m(p);
  cublasLtHandle_t handle = nullptr;
  cublasLtMatmulDescOpaque_t product;
  cublasLtMatrixLayoutOpaque_t a, b, out;
  cublasLtMatmulPreferenceOpaque_t limits;
  FM_TRY(handle_of(exec->context.device_index, &handle));
  FM_TRY(describe_product(m, &product));
  FM_TRY(m.right.describe(&a));
  FM_TRY(m.left.describe(&b));
  FM_TRY(m.out.describe(&out));
  FM_TRY(describe_limits(scratch_bytes, &limits));

  cublasLtMatmulHeuristicResult_t best = {};
  int found = 0;
  const cublasStatus_t search =
      lt().MatmulAlgoGetHeuristic(handle, &product, &a, &b, &out, &out, &limits, 1, &best, &found);
  if (search != CUBLAS_STATUS_NOT_SUPPORTED)
    FM_TRY(checked(search, "choose a kernel"));
  *has_kernel = found > 0;
  if (!*has_kernel)
    return FM_OK;

  char *scratch = scratch_bytes ? (char *)exec->context.workspace : nullptr;
  scratch += (0 - (uintptr_t)scratch) % SCRATCH_ALIGNMENT;
  const float one = 1, beta = adds ? 1 : 0;
  return checked(lt().Matmul(handle, &product, &one, p.right.data, &a, p.left.data, &b, &beta,
                             p.out.data, &out, p.out.data, &out, &best.algo, scratch, scratch_bytes,
                             (cudaStream_t)exec->context.stream),
                 "multiply");
}

fm_status multiply(const fm_matmul_problem &p, size_t scratch_bytes, const fm_exec *exec,
                   bool *has_kernel) {
  const int longest = fm_longest_product(p.out.dtype);
  for (int first = 0; *has_kernel && first < p.depth; first += longest) {
    fm_matmul_problem piece = p;
    piece.left.data = fm_at(&p.left, 0, first);
    piece.right.data = fm_at(&p.right, 0, first);
    piece.depth = (int32_t)fm_min(p.depth - first, longest);
    FM_TRY(multiply_piece(piece, first > 0, scratch_bytes, exec, has_kernel));
  }
  return FM_OK;
}

fm_status run(const void *problem, const fm_exec *exec) {
  const size_t scratch_bytes =
      fm_max(workspace(problem, exec), SCRATCH_ALIGNMENT) - SCRATCH_ALIGNMENT;
  bool has_kernel = false;
  FM_TRY(fm_try_cublaslt((const fm_matmul_problem *)problem, scratch_bytes, exec, &has_kernel));
  return has_kernel ? FM_OK : fm_plain_matmul_gpu.run(problem, exec);
}

} // namespace

/* Starting cuBLASLt may allocate, which ends a graph capture unless the capture mode is relaxed. */
fm_status fm_try_cublaslt(const fm_matmul_problem *p, size_t scratch_bytes, const fm_exec *exec,
                          bool *has_kernel) {
  *has_kernel = exec->context.device_index < MOST_DEVICES;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  FM_TRY(fm_cuda_status(cudaThreadExchangeStreamCaptureMode(&mode), "relax captures"));
  const fm_status status = multiply(*p, scratch_bytes, exec, has_kernel);
  cudaThreadExchangeStreamCaptureMode(&mode);
  return status;
}

FM_HOST_DATA const fm_kernel fm_plain_matmul_cublaslt = {"plain_matmul.cublaslt", FM_BACKEND_GPU,
                                                         cannot_implement, workspace, run};

#else

fm_status fm_try_cublaslt(const fm_matmul_problem *, size_t, const fm_exec *, bool *has_kernel) {
  *has_kernel = false;
  return FM_OK;
}

static const char *cannot_implement(const void *) { return "a build with cuBLASLt's headers"; }

FM_HOST_DATA const fm_kernel fm_plain_matmul_cublaslt = {"plain_matmul.cublaslt", FM_BACKEND_GPU,
                                                         cannot_implement, nullptr, nullptr};

#endif
