#include "tensor/add.h"

#include <fulmen/basic.h>
#include <stdlib.h>

/* The dimension with out's least stride above `stride`, or -1. Out does not overlap itself, so its
 * strides all differ; those of an empty tensor and of a size of 1 are 0. */
static int next_dimension(const fm_view *out, int64_t stride) {
  int next = -1;
  for (int d = 0; d < FM_VIEW_DIMS; d++)
    if (llabs(out->stride[d]) > llabs(stride) &&
        (next < 0 || llabs(out->stride[d]) < llabs(out->stride[next])))
      next = d;
  return next;
}

/* Whether dimension d of `given` goes on where the problem's dimension `inner` ends. */
static bool continues(const fm_add_problem *p, int inner, const fm_add_problem *given, int d) {
  const int64_t size = p->shape[inner];
  return given->a.stride[d] == p->a.stride[inner] * size &&
         given->b.stride[d] == p->b.stride[inner] * size &&
         given->out.stride[d] == p->out.stride[inner] * size;
}

static void simplify(fm_add_problem *p) {
  const fm_add_problem given = *p;
  for (int d = 0; d < FM_VIEW_DIMS; d++)
    p->shape[d] = 1;
  int last = -1;
  for (int d = next_dimension(&given.out, 0); d >= 0;
       d = next_dimension(&given.out, given.out.stride[d])) {
    if (last < 0 || !continues(p, last, &given, d)) {
      last++;
      p->a.stride[last] = given.a.stride[d];
      p->b.stride[last] = given.b.stride[d];
      p->out.stride[last] = given.out.stride[d];
    }
    p->shape[last] *= given.shape[d];
  }
}

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_add_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args, FM_SIZE_THROUGH(fm_add_args, out)));
  if (args.a.ndim > FM_VIEW_DIMS)
    return fm_fail(FM_UNSUPPORTED, "a: expected 1 to 4 dimensions, got %d", args.a.ndim);
  fm_add_problem *p = problem;
  fm_dim dims[] = {FM_DIM("D0", 0, INT64_MAX), FM_DIM("D1", 0, INT64_MAX),
                   FM_DIM("D2", 0, INT64_MAX), FM_DIM("D3", 0, INT64_MAX)};
  fm_tensor_rule rules[] = {
      {"a", &args.a, &p->a, FM_WIDE_FLOATS, 0, {0}},
      {"b", &args.b, &p->b, FM_TYPE(args.a.dtype), 0, {0}},
      {"out", &args.out, &p->out, FM_TYPE(args.a.dtype), FM_OUTPUT, {0}},
  };
  for (int d = 0; d < fm_max(args.a.ndim, 1); d++)
    rules[0].dims[d] = rules[1].dims[d] = rules[2].dims[d] = &dims[d];
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  for (int d = 0; d < FM_VIEW_DIMS; d++)
    p->shape[d] = dims[d].size;
  simplify(p);
  return FM_OK;
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_add_gpu)      //
        FM_CPU_KERNELS(fm_add) //
        & fm_add_reference,
    NULL,
};
static const fm_operation add = {"fm_add", check, kernels};

fm_status fm_add(const fm_add_args *args, const fm_context *context) {
  fm_add_problem problem;
  return fm_dispatch_run(&add, args, context, &problem);
}

fm_status fm_add_workspace(const fm_add_args *args, const fm_context *context, size_t *bytes) {
  fm_add_problem problem;
  return fm_dispatch_workspace(&add, args, context, &problem, bytes);
}

fm_status fm_add_kernel(const fm_add_args *args, const fm_context *context, const char **name) {
  fm_add_problem problem;
  return fm_dispatch_kernel(&add, args, context, &problem, name);
}
