#include "tensor/reduce.h"

#include <inttypes.h>
#include <stdlib.h>

void fm_store_summary(const fm_reduce_problem *p, int64_t result, fm_summary summary) {
  float values[FM_SOURCE];
  fm_summary_values(p, summary, values);
  for (int i = 0; i < FM_SOURCE; i++)
    if (p->tensors[i].data)
      ((float *)p->tensors[i].data)[fm_offset_in(&p->modes, FM_KEPT, &p->tensors[i], result)] =
          values[i];
}

bool fm_wants_reductions(const fm_reductions *out) {
  return fm_is_given(&out->sum) || fm_is_given(&out->mean) || fm_is_given(&out->max) ||
         fm_is_given(&out->min) || fm_is_given(&out->squares);
}

static bool is_denser_along_terms(const fm_reduce_problem *p) {
  const fm_strided *x = &p->tensors[FM_SOURCE];
  const int64_t terms = llabs(fm_inner_stride(&p->modes, FM_REDUCED, x));
  const int64_t results = llabs(fm_inner_stride(&p->modes, FM_KEPT, x));
  return p->results == 1 || (terms && (!results || terms < results));
}

fm_status fm_check_reductions(fm_checker *checker, const char *const *names,
                              const fm_reductions *out, const fm_tensor *x, int64_t axes,
                              fm_reduce_problem *p) {
  *p = (fm_reduce_problem){0};
  fm_tensor reduced = *x;
  int mode_of[FM_MAX_DIMS] = {0};
  for (int group = FM_KEPT; group <= FM_REDUCED; group++)
    for (int d = 0; d < x->ndim; d++)
      if ((axes >> d & 1) == group) {
        mode_of[d] = fm_add_mode(&p->modes, group, x->shape[d]);
        reduced.shape[d] = group == FM_KEPT ? x->shape[d] : 1;
      }
  const fm_tensor *const given[] = {&out->sum, &out->mean, &out->max, &out->min, &out->squares};
  for (int i = 0; i < FM_SOURCE; i++) {
    fm_tensor checked;
    FM_TRY(fm_check_any_shape(checker, names[i], given[i], FM_TYPE(FM_F32), FM_OUTPUT | FM_OPTIONAL,
                              &checked));
    if (fm_is_given(given[i]) && !fm_same_shape(&checked, &reduced))
      return fm_blame(fm_refuse_shape(names[i], "shape", &reduced, &checked), names[FM_SOURCE]);
    p->tensors[i] = fm_strided_from(&checked, mode_of, x->ndim);
  }
  p->tensors[FM_SOURCE] = fm_strided_from(x, mode_of, x->ndim);
  for (int group = FM_KEPT; group <= FM_REDUCED; group++)
    fm_simplify_group(&p->modes, group, &p->tensors[FM_SOURCE], p->tensors, FM_REDUCE_TENSORS);
  p->results = fm_group_size(&p->modes, FM_KEPT);
  p->terms = fm_group_size(&p->modes, FM_REDUCED);
  if (p->results > (int64_t)1 << 30)
    return fm_fail(FM_UNSUPPORTED, "expected at most 2^30 results, got %" PRId64, p->results);
  p->along_terms = is_denser_along_terms(p);
  return FM_OK;
}

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  static const char *const names[] = {"out.sum", "out.mean",    "out.max",
                                      "out.min", "out.squares", "reducing x"};
  fm_reduce_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args, FM_SIZE_THROUGH(fm_reduce_args, axes)));
  fm_tensor x;
  FM_TRY(fm_check_any_shape(checker, "x", &args.x, FM_WIDE_FLOATS, 0, &x));
  if ((uint64_t)args.axes >> x.ndim)
    return fm_fail(FM_INVALID_ARGUMENT, "axes: expected bits of x's %d dimensions, got %#" PRIx64,
                   x.ndim, (uint64_t)args.axes);
  if (!fm_wants_reductions(&args.out))
    return fm_fail(FM_INVALID_ARGUMENT, "out: expected at least one tensor, got none");
  return fm_check_reductions(checker, names, &args.out, &x, args.axes, problem);
}

const fm_kernel *const fm_reduce_kernels[] = {
    FM_IF_GPU(fm_reduce_gpu)      //
        FM_CPU_KERNELS(fm_reduce) //
        & fm_reduce_reference,
    NULL,
};
static const fm_operation reduce = {"fm_reduce", check, fm_reduce_kernels};

fm_status fm_reduce(const fm_reduce_args *args, const fm_context *context) {
  fm_reduce_problem problem;
  return fm_dispatch_run(&reduce, args, context, &problem);
}

fm_status fm_reduce_workspace(const fm_reduce_args *args, const fm_context *context,
                              size_t *bytes) {
  fm_reduce_problem problem;
  return fm_dispatch_workspace(&reduce, args, context, &problem, bytes);
}

fm_status fm_reduce_kernel(const fm_reduce_args *args, const fm_context *context,
                           const char **name) {
  fm_reduce_problem problem;
  return fm_dispatch_kernel(&reduce, args, context, &problem, name);
}
