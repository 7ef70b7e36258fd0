#include "gemm/matmul.h"

#include <fulmen/basic.h>
#include <stdlib.h>

static fm_view transposed(fm_view view) {
  const int64_t first = view.stride[0];
  view.stride[0] = view.stride[1];
  view.stride[1] = first;
  return view;
}

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_plain_matmul_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_plain_matmul_args, batch_invariant)));
  fm_dim m = FM_DIM("M", 0, FM_MAX_ROWS);
  fm_dim n = FM_DIM("N", 0, FM_MAX_ROWS);
  fm_dim k = FM_DIM("K", 0, FM_MAX_ROWS);
  fm_view a;
  fm_view b;
  fm_view out;
  const uint32_t same = FM_TYPE(args.a.dtype);
  const fm_tensor_rule rules[] = {
      {"a", &args.a, &a, FM_WIDE_FLOATS, 0, {&m, &k}},
      {"b", &args.b, &b, same, 0, {&k, &n}},
      {"out", &args.out, &out, same | FM_TYPE(FM_F32), FM_OUTPUT, {&m, &n}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  const bool swap = n.size == 1 || (m.size > 1 && llabs(out.stride[0]) < llabs(out.stride[1]));
  *(fm_matmul_problem *)problem = (fm_matmul_problem){.left = swap ? transposed(b) : a,
                                                      .right = swap ? a : transposed(b),
                                                      .out = swap ? transposed(out) : out,
                                                      .rows = (int32_t)(swap ? n : m).size,
                                                      .columns = (int32_t)(swap ? m : n).size,
                                                      .depth = (int32_t)k.size,
                                                      .batch_invariant = args.batch_invariant != 0};
  return FM_OK;
}

#define OWN_KERNELS \
  FM_IF_GPU(fm_plain_matmul_gpu) FM_CPU_KERNELS(fm_plain_matmul) & fm_plain_matmul_reference, NULL

static const fm_operation *matmul_for(const fm_context *context) {
  static const fm_kernel *const own_kernels[] = {OWN_KERNELS};
  static const fm_kernel *const all_kernels[] = {FM_IF_GPU(fm_plain_matmul_cublaslt) OWN_KERNELS};
  static const fm_operation forced = {"fm_plain_matmul", check, own_kernels};
  static const fm_operation automatic = {"fm_plain_matmul", check, all_kernels};
  return fm_forces_backend(context) ? &forced : &automatic;
}

fm_status fm_plain_matmul(const fm_plain_matmul_args *args, const fm_context *context) {
  fm_matmul_problem problem;
  return fm_dispatch_run(matmul_for(context), args, context, &problem);
}

fm_status fm_plain_matmul_workspace(const fm_plain_matmul_args *args, const fm_context *context,
                                    size_t *bytes) {
  fm_matmul_problem problem;
  return fm_dispatch_workspace(matmul_for(context), args, context, &problem, bytes);
}

fm_status fm_plain_matmul_kernel(const fm_plain_matmul_args *args, const fm_context *context,
                                 const char **name) {
  fm_matmul_problem problem;
  return fm_dispatch_kernel(matmul_for(context), args, context, &problem, name);
}
