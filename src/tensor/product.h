/* The one problem that convolutions and contractions become: a batch of matrix products, whose
 * rows, columns and depth are groups of modes. */
#ifndef FM_TENSOR_PRODUCT_H
#define FM_TENSOR_PRODUCT_H

#include "tensor/activation.h"
#include "tensor/modes.h"

#define FM_ELEMENT_TYPES (FM_WIDE_FLOATS | FM_TYPE(FM_E4M3) | FM_TYPE(FM_E5M2) | FM_TYPE(FM_I8))

FM_BEGIN_C

enum { FM_BATCH, FM_ROWS, FM_COLUMNS, FM_DEPTH };

/* The tensors. Each operand is followed by its addend and its multiplier. */
enum {
  FM_LEFT = 0,
  FM_RIGHT = 3,
  FM_OUT = 6,
  FM_INPUT_SCALE,
  FM_WEIGHT_SCALE,
  FM_ADDEND,
  FM_BIAS,
  FM_MULTIPLIER,
  FM_OUT_SCALE,
  FM_PRODUCT_TENSORS
};

/* A convolution's modes. There are three each of positions and of taps. */
enum {
  FM_GROUP_MODE,
  FM_IMAGE_MODE,
  FM_POSITION_MODE,
  FM_FILTER_MODE = FM_POSITION_MODE + 3,
  FM_TAP_MODE,
  FM_CHANNEL_MODE = FM_TAP_MODE + 3
};

/* Where one exists, the modes are those. A filter of one tap without padding needs none. */
typedef struct fm_window {
  bool exists;
  int32_t size[3], stride[3], padding[3], dilation[3];
  /* x's own, which stand in for the left operand's strides of the positions and taps. */
  int64_t pitch[3];
} fm_window;

typedef struct fm_tensor_product {
  fm_modes modes;
  fm_strided tensors[FM_PRODUCT_TENSORS];
  fm_window window;
  fm_dtype type; /* of the products: f32, bf16 or f16 */
  float scale, addend_scale;
  fm_activator activator;
  bool invert_scales;
  /* The left operand has the columns too: each meets only its own channel. There is a window. */
  bool depthwise;
} fm_tensor_product;

/* Where in x a row's filter tap is, or false if it is in the padding. */
bool fm_locate_tap(const fm_tensor_product *p, int64_t row, int64_t tap, int64_t *offset);

/* An element's offset in out, or in one of the epilogue's tensors. */
FM_INLINE int64_t fm_result_offset(const fm_modes *modes, const fm_strided *x, int64_t batch,
                                   int64_t row, int64_t column) {
  return fm_offset_in(modes, FM_BATCH, x, batch) + fm_offset_in(modes, FM_ROWS, x, row) +
         fm_offset_in(modes, FM_COLUMNS, x, column);
}

/* What one of the epilogue's tensors does: y + factor * x, or else y / x or y * x. The activation
 * comes before FM_MULTIPLIER. */
typedef struct fm_epilogue_step {
  bool adds, divides;
  float factor;
} fm_epilogue_step;

FM_INLINE fm_epilogue_step fm_step_for(const fm_tensor_product *p, int tensor) {
  const fm_epilogue_step step = {tensor == FM_ADDEND || tensor == FM_BIAS,
                                 p->invert_scales && tensor != FM_MULTIPLIER,
                                 tensor == FM_ADDEND ? p->addend_scale : 1};
  return step;
}

/* Starts a problem afresh, given checked operands. */
void fm_begin_product(fm_dtype left, fm_dtype right, fm_tensor_product *p);

/* Checks an optional tensor that is broadcast to `like`, whose dimensions are the modes `mode_of`.
 */
fm_status fm_check_broadcast(fm_checker *checker, const char *name, const fm_tensor *x,
                             const fm_tensor *like, const int *mode_of, fm_strided *strided);

#define FM_EPILOGUE_NAMES(of)                                                             \
  ((const char *const[]){of ".input_scale", of ".weight_scale", of ".addend", of ".bias", \
                         of ".multiplier", of ".out_scale"})

/* Takes in a checked `out`, and its epilogue. */
fm_status fm_check_epilogue(fm_checker *checker, const char *const *names,
                            const fm_epilogue *epilogue, const fm_tensor *out, const int *mode_of,
                            fm_tensor_product *p);

/* Once all modes and tensors are in: checks the limits, and simplifies. */
fm_status fm_finish_product(fm_tensor_product *p);

/* Each takes a problem with at least one element of out. */
extern const fm_kernel fm_tensor_product_reference, fm_tensor_product_gpu, fm_tensor_product_sm90;
FM_DECLARE_CPU_KERNELS(fm_tensor_product);
extern const fm_kernel *const fm_tensor_product_kernels[];

/* By the kernel that `exec` chooses, and nothing if out is empty. */
size_t fm_product_workspace(const void *problem, const fm_exec *exec);
fm_status fm_run_product(const void *problem, const fm_exec *exec);
const char *fm_product_sm90_cannot_implement(const void *problem);

FM_END_C

#endif
