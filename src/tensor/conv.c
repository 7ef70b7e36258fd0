/* Checks a convolution, and makes a product of it. */
#include "tensor/product.h"

#include <fulmen/conv.h>
#include <inttypes.h>

enum { MOST_STEP = 1 << 20 };

typedef struct convolution {
  fm_grouped_conv_args args; /* with checked tensors */
  int spatial;
  int64_t channels, filters; /* of a group */
  fm_window window;
  int64_t positions[3], taps[3];
} convolution;

static fm_status check_channels(convolution *c) {
  const fm_tensor *x = &c->args.x;
  const fm_tensor *weight = &c->args.weight;
  c->spatial = x->ndim - 2;
  if (c->spatial < 1 || c->spatial > 3)
    return fm_fail(
        FM_INVALID_ARGUMENT,
        "x: expected [N, spatial..., C] with 1 to 3 spatial dimensions, got %d dimensions",
        x->ndim);
  if (weight->ndim != x->ndim)
    return fm_refuse_shape("weight", "as many dimensions as x's", x, weight);
  const int64_t groups = c->args.groups = c->args.groups ? c->args.groups : 1;
  const int64_t channels = x->shape[x->ndim - 1];
  if (groups < 0 || groups > FM_MAX_ROWS || channels % groups || weight->shape[0] % groups)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "groups: expected a divisor of C = %" PRId64 " from x and K = %" PRId64
                   " from weight, got %" PRId64,
                   channels, weight->shape[0], groups);
  c->channels = channels / groups;
  c->filters = weight->shape[0] / groups;
  if (weight->shape[x->ndim - 1] != c->channels)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "weight: expected a last dimension of C / groups = %" PRId64
                   " from x, got %" PRId64,
                   c->channels, weight->shape[x->ndim - 1]);
  return FM_OK;
}

static fm_status check_step(const char *name, const int64_t *given, int spatial, int32_t least,
                            int32_t steps[3]) {
  for (int d = 0; d < 3; d++) {
    const int64_t most = d < spatial ? MOST_STEP : 0;
    if (given[d] < 0 || given[d] > most)
      return fm_fail(given[d] > 0 && most ? FM_UNSUPPORTED : FM_INVALID_ARGUMENT,
                     "%s[%d]: expected 0 to %" PRId64 ", got %" PRId64, name, d, most, given[d]);
    /* The window's dimensions are the last of three. */
    steps[(d + 3 - spatial) % 3] = (int32_t)fm_max(given[d], least);
  }
  return FM_OK;
}

static fm_status check_window(convolution *c) {
  fm_window *window = &c->window;
  FM_TRY(check_step("stride", c->args.stride, c->spatial, 1, window->stride));
  FM_TRY(check_step("padding", c->args.padding, c->spatial, 0, window->padding));
  FM_TRY(check_step("dilation", c->args.dilation, c->spatial, 1, window->dilation));
  fm_tensor expected = c->args.x;
  expected.shape[c->spatial + 1] = c->args.weight.shape[0];
  for (int d = 0; d < 3; d++) {
    const int axis = d + c->spatial - 2;
    const int64_t size = axis > 0 ? c->args.x.shape[axis] : 1;
    c->taps[d] = axis > 0 ? c->args.weight.shape[axis] : 1;
    if (size > FM_MAX_ROWS || c->taps[d] > FM_MAX_ROWS)
      return fm_fail(FM_UNSUPPORTED, "x and weight: expected spatial sizes of at most 2^30");
    const int64_t padded = size + 2 * (int64_t)window->padding[d];
    const int64_t reach = window->dilation[d] * (c->taps[d] - 1) + 1;
    if (c->taps[d] == 0 || reach > padded)
      return fm_fail(FM_INVALID_ARGUMENT,
                     "weight: expected dimension %d to span 1 to the %" PRId64
                     " that x has with its padding, got %" PRId64 " with a dilation of %d",
                     axis, padded, c->taps[d], window->dilation[d]);
    c->positions[d] = (padded - reach) / window->stride[d] + 1;
    window->size[d] = (int32_t)size;
    window->exists |= c->taps[d] > 1 || window->padding[d];
    if (axis > 0) {
      window->pitch[d] = c->args.x.strides[axis];
      expected.shape[axis] = c->positions[d];
    }
  }
  return fm_same_shape(&expected, &c->args.out)
             ? FM_OK
             : fm_refuse_shape("out", "from x and weight the shape", &expected, &c->args.out);
}

static void add_modes(const convolution *c, fm_tensor_product *p) {
  fm_add_mode(&p->modes, FM_BATCH, p->depthwise ? 1 : c->args.groups);
  fm_add_mode(&p->modes, FM_ROWS, c->args.x.shape[0]);
  for (int d = 0; d < 3; d++)
    fm_add_mode(&p->modes, FM_ROWS, c->positions[d]);
  fm_add_mode(&p->modes, FM_COLUMNS, p->depthwise ? c->args.groups : c->filters);
  for (int d = 0; d < 3; d++)
    fm_add_mode(&p->modes, FM_DEPTH, c->taps[d]);
  fm_add_mode(&p->modes, FM_DEPTH, c->channels);
}

static void name_dimensions(int spatial, int first, int three, int last, int *mode_of) {
  mode_of[0] = first;
  for (int d = 0; d < spatial; d++)
    mode_of[1 + d] = three + 3 - spatial + d;
  mode_of[spatial + 1] = last;
}

static void add_operands(const convolution *c, fm_tensor_product *p) {
  int mode_of[FM_MAX_DIMS];
  name_dimensions(c->spatial, FM_IMAGE_MODE, FM_POSITION_MODE,
                  p->depthwise ? FM_FILTER_MODE : FM_CHANNEL_MODE, mode_of);
  fm_strided *x = &p->tensors[FM_LEFT];
  *x = fm_strided_from(&c->args.x, mode_of, c->args.x.ndim);
  for (int d = 0; d < 3; d++)
    x->stride[FM_POSITION_MODE + d] *=
        p->window.exists || c->positions[d] == 1 ? 0 : p->window.stride[d];
  name_dimensions(c->spatial, FM_FILTER_MODE, FM_TAP_MODE, FM_CHANNEL_MODE, mode_of);
  p->tensors[FM_RIGHT] = fm_strided_from(&c->args.weight, mode_of, c->args.x.ndim);
}

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_grouped_conv_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_grouped_conv_args, dilation)));
  convolution c = {.args = args};
  FM_TRY(fm_check_any_shape(checker, "x", &args.x, FM_ELEMENT_TYPES, 0, &c.args.x));
  FM_TRY(fm_check_any_shape(checker, "weight", &args.weight, FM_ELEMENT_TYPES, 0, &c.args.weight));
  FM_TRY(fm_check_any_shape(checker, "out", &args.out, FM_ELEMENT_TYPES, FM_OUTPUT, &c.args.out));
  FM_TRY(check_channels(&c));
  FM_TRY(check_window(&c));

  fm_tensor_product *p = problem;
  fm_begin_product(args.x.dtype, args.weight.dtype, p);
  p->depthwise = c.channels == 1 && c.filters == 1;
  p->window = c.window;
  p->window.exists |= p->depthwise;
  add_modes(&c, p);
  add_operands(&c, p);
  int mode_of[FM_MAX_DIMS];
  name_dimensions(c.spatial, FM_IMAGE_MODE, FM_POSITION_MODE, FM_FILTER_MODE, mode_of);
  FM_TRY(fm_check_epilogue(checker, FM_EPILOGUE_NAMES("epilogue"), &args.epilogue, &c.args.out,
                           mode_of, p));
  /* So far each tensor has all its channels in one mode. */
  for (int i = 0; i < FM_PRODUCT_TENSORS && p->modes.size[FM_GROUP_MODE] > 1; i++) {
    const int mode = i == FM_LEFT ? FM_CHANNEL_MODE : FM_FILTER_MODE;
    p->tensors[i].stride[FM_GROUP_MODE] = p->tensors[i].stride[mode] * p->modes.size[mode];
  }
  return fm_finish_product(p);
}

static const fm_kernel *const kernels[] = FM_COMPOSED_KERNELS(
    "grouped_conv", fm_product_sm90_cannot_implement, fm_product_workspace, fm_run_product);
static const fm_operation conv = {"fm_grouped_conv", check, kernels};

fm_status fm_grouped_conv(const fm_grouped_conv_args *args, const fm_context *context) {
  fm_tensor_product problem;
  return fm_dispatch_run(&conv, args, context, &problem);
}

fm_status fm_grouped_conv_workspace(const fm_grouped_conv_args *args, const fm_context *context,
                                    size_t *bytes) {
  fm_tensor_product problem;
  return fm_dispatch_workspace(&conv, args, context, &problem, bytes);
}

fm_status fm_grouped_conv_kernel(const fm_grouped_conv_args *args, const fm_context *context,
                                 const char **name) {
  fm_tensor_product problem;
  return fm_dispatch_kernel(&conv, args, context, &problem, name);
}
