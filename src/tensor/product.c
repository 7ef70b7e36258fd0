#include "tensor/product.h"

#include <float.h>
#include <stdlib.h>

enum { MOST_FILTER = 1 << 27 };

void fm_begin_product(fm_dtype left, fm_dtype right, fm_tensor_product *p) {
  const uint32_t types = FM_TYPE(left) | FM_TYPE(right);
  *p = (fm_tensor_product){.type = types & FM_TYPE(FM_F16) ? FM_F16 : FM_BF16};
  if (types & FM_TYPE(FM_F32) || types == (FM_TYPE(FM_BF16) | FM_TYPE(FM_F16)))
    p->type = FM_F32;
}

fm_status fm_check_broadcast(fm_checker *checker, const char *name, const fm_tensor *x,
                             const fm_tensor *like, const int *mode_of, fm_strided *strided) {
  fm_tensor checked;
  FM_TRY(fm_check_any_shape(checker, name, x, FM_ELEMENT_TYPES, FM_OPTIONAL | FM_MAY_BE_SCALAR,
                            &checked));
  bool fits = checked.ndim <= like->ndim;
  for (int d = 1; fits && d <= checked.ndim; d++)
    fits = checked.shape[checked.ndim - d] == 1 ||
           checked.shape[checked.ndim - d] == like->shape[like->ndim - d];
  if (!fits)
    return fm_refuse_shape(name, "a shape that broadcasts to", like, x);
  *strided = fm_strided_from(&checked, mode_of, like->ndim);
  return FM_OK;
}

static fm_status check_factor(const char *name, double given, float *factor) {
  if (given != 0 && !(fabs(given) >= FLT_MIN && fabs(given) <= FLT_MAX))
    return fm_fail(FM_INVALID_ARGUMENT, "%s: expected a finite fp32 number, got %g", name, given);
  *factor = given == 0 ? 1 : (float)given;
  return FM_OK;
}

static fm_status check_activation(const fm_epilogue *e, fm_activator *f) {
  *f = (fm_activator){e->activation, (float)e->alpha, (float)e->beta};
  if (f->kind < FM_ACTIVATION_NONE || f->kind > FM_ACTIVATION_POWER)
    return fm_fail(FM_INVALID_ARGUMENT, "activation: expected an FM_ACTIVATION_ value, got %d",
                   f->kind);
  if (f->kind == FM_ACTIVATION_CLIP ? !(f->alpha <= f->beta) : !isfinite(f->alpha))
    return fm_fail(FM_INVALID_ARGUMENT,
                   "alpha: expected a finite number, or for a clip one of at most beta, got %g",
                   e->alpha);
  return FM_OK;
}

fm_status fm_check_epilogue(fm_checker *checker, const char *const *names,
                            const fm_epilogue *epilogue, const fm_tensor *out, const int *mode_of,
                            fm_tensor_product *p) {
  const fm_tensor *const given[] = {&epilogue->input_scale, &epilogue->weight_scale,
                                    &epilogue->addend,      &epilogue->bias,
                                    &epilogue->multiplier,  &epilogue->out_scale};
  p->tensors[FM_OUT] = fm_strided_from(out, mode_of, out->ndim);
  for (size_t i = 0; i < FM_COUNT(given); i++)
    FM_TRY(fm_check_broadcast(checker, names[i], given[i], out, mode_of,
                              &p->tensors[FM_INPUT_SCALE + i]));
  p->invert_scales = epilogue->invert_scales != 0;
  FM_TRY(check_factor("scale", epilogue->scale, &p->scale));
  FM_TRY(check_factor("addend_scale", epilogue->addend_scale, &p->addend_scale));
  return check_activation(epilogue, &p->activator);
}

static double result_size(const fm_modes *modes) {
  return (double)fm_group_size(modes, FM_BATCH) * (double)fm_group_size(modes, FM_ROWS) *
         (double)fm_group_size(modes, FM_COLUMNS);
}

fm_status fm_finish_product(fm_tensor_product *p) {
  static const char *const names[] = {"the batch", "M", "N", "K"};
  static const char *const window_names[] = {"groups", "out's positions", "K", "a filter"};
  for (int group = 0; group < FM_MODE_GROUPS; group++)
    if (fm_group_size(&p->modes, group) > FM_MAX_ROWS)
      return fm_fail(FM_UNSUPPORTED, "expected at most 2^30 elements in %s, got %g",
                     (p->window.exists ? window_names : names)[group],
                     (double)fm_group_size(&p->modes, group));
  /* A GPU pads each tap's channels to eight. */
  if (p->window.exists && fm_group_size(&p->modes, FM_DEPTH) > MOST_FILTER)
    return fm_fail(FM_UNSUPPORTED, "weight: expected at most 2^27 elements in a filter");
  if (result_size(&p->modes) > 0x1p36)
    return fm_fail(FM_UNSUPPORTED, "out: expected at most 2^36 elements, got %g",
                   result_size(&p->modes));
  /* The depth keeps its order, and with it the bits. */
  for (int group = 0; !p->window.exists && group < FM_MODE_GROUPS; group++)
    fm_simplify_group(&p->modes, group, group == FM_DEPTH ? NULL : &p->tensors[FM_OUT], p->tensors,
                      FM_PRODUCT_TENSORS);
  return FM_OK;
}

bool fm_locate_tap(const fm_tensor_product *p, int64_t row, int64_t tap, int64_t *offset) {
  const fm_window *window = &p->window;
  bool inside = true;
  *offset = 0;
  for (int d = 2; d >= 0; d--) {
    const int64_t positions = p->modes.size[FM_POSITION_MODE + d];
    const int64_t taps = p->modes.size[FM_TAP_MODE + d];
    const int64_t outer_row = fm_quotient(row, positions);
    const int64_t outer_tap = fm_quotient(tap, taps);
    const int64_t at = ((row - outer_row * positions) * window->stride[d] +
                        (tap - outer_tap * taps) * window->dilation[d] - window->padding[d]);
    inside &= 0 <= at && at < window->size[d];
    *offset += at * window->pitch[d];
    row = outer_row;
    tap = outer_tap;
  }
  return inside;
}

const fm_kernel *const fm_tensor_product_kernels[] = {
    FM_IF_SM90(fm_tensor_product_sm90)    //
        FM_IF_GPU(fm_tensor_product_gpu)  //
        FM_CPU_KERNELS(fm_tensor_product) //
        & fm_tensor_product_reference,
    NULL,
};

const char *fm_product_sm90_cannot_implement(const void *problem) {
  const fm_tensor_product *p = problem;
  if (p->depthwise)
    return "more than one channel in a group";
  return p->type == FM_F32 ? "products in bf16 or f16" : NULL;
}

size_t fm_product_workspace(const void *problem, const fm_exec *exec) {
  const fm_kernel *kernel = fm_choose_kernel(fm_tensor_product_kernels, problem, exec);
  const bool has_work = result_size(&((const fm_tensor_product *)problem)->modes) > 0;
  return has_work && kernel->workspace ? kernel->workspace(problem, exec) : 0;
}

fm_status fm_run_product(const void *problem, const fm_exec *exec) {
  if (result_size(&((const fm_tensor_product *)problem)->modes) == 0)
    return FM_OK;
  return fm_choose_kernel(fm_tensor_product_kernels, problem, exec)->run(problem, exec);
}
