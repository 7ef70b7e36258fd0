/* A product of two 16-bit matrices without scales is a plain one, which cuBLASLt does best. */
#include "gemm/gemm.h"
#include "gemm/matmul.h"

#ifdef FM_WITH_CUDA

static fm_view matrix_of(const fm_operand_view *x) {
  const fm_dtype dtype = x->format == FM_FORMAT_BF16 ? FM_BF16 : FM_F16;
  return (fm_view){(void *)x->values, {x->row_stride / 2, 1}, dtype, 2};
}

static fm_matmul_problem as_plain(const fm_gemm_problem *p) {
  const fm_view out = {p->out.data, {p->out.stride[1], 1}, p->out.dtype, p->out.element_size};
  return (fm_matmul_problem){matrix_of(&p->a),  matrix_of(&p->b), out, p->m, p->n, p->k,
                             p->batch_invariant};
}

static bool is_plain(const fm_operand_view *x) {
  return (x->format == FM_FORMAT_BF16 || x->format == FM_FORMAT_F16) && !x->tiled &&
         x->scale_dtype == FM_DTYPE_NONE;
}

static const char *cannot_implement(const void *problem) {
  const fm_gemm_problem *p = problem;
  const fm_matmul_problem plain = as_plain(p);
  const bool suits = is_plain(&p->a) && is_plain(&p->b) && p->grouping == FM_GEMM_UNGROUPED &&
                     p->bias.dtype == FM_DTYPE_NONE && !p->accumulate && !p->chunks.signals &&
                     (p->out.dtype == FM_F32 || p->out.dtype == plain.left.dtype);
  return suits ? fm_plain_matmul_cublaslt.cannot_implement(&plain) : "a plain product";
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_matmul_problem plain = as_plain(problem);
  bool has_kernel = false;
  FM_TRY(fm_try_cublaslt(&plain, 0, exec, &has_kernel));
  return has_kernel ? FM_OK : fm_gemm_gpu.run(problem, exec);
}

static size_t workspace(const void *problem, const fm_exec *exec) {
  return fm_gemm_gpu.workspace(problem, exec);
}

const fm_kernel fm_gemm_cublaslt = {"gemm.cublaslt", FM_BACKEND_GPU, cannot_implement, workspace,
                                    run};

#else

static const char *cannot_implement(const void *problem) {
  (void)problem;
  return "a build with CUDA";
}

const fm_kernel fm_gemm_cublaslt = {"gemm.cublaslt", FM_BACKEND_GPU, cannot_implement, NULL, NULL};

#endif
