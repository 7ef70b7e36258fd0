/* Checking an operation's tensors. */
#ifndef FM_CORE_CHECK_H
#define FM_CORE_CHECK_H

#include "core/exec.h"
#include "core/overlap.h"
#include "core/view.h"

FM_BEGIN_C

/* A named size. The first tensor that has it sets it, and later ones must agree. */
typedef struct fm_dim {
  const char *name;
  int64_t least, most;
  int64_t size;
  const char *source; /* what set `size`; NULL until then */
  /* Under FM_SPLIT_ROWS, the first of the two sizes that it came as, and the first tensor to do so.
   */
  int64_t groups;
  const char *groups_source;
} fm_dim;

#define FM_DIM(name_, least_, most_) ((fm_dim){.name = (name_), .least = (least_), .most = (most_)})

enum {
  FM_OPTIONAL = 1,
  FM_OUTPUT = 2,
  FM_DENSE_ROWS = 4,    /* the last dimension has stride 1 */
  FM_SPLIT_ROWS = 8,    /* the first dimension may come as two that step through memory as one */
  FM_MAY_BE_SCALAR = 16 /* it may have no dimensions; a rule takes that for [1] */
};

#define FM_TYPE(dtype) (1u << ((dtype) & 31))
#define FM_INDICES (FM_TYPE(FM_I32) | FM_TYPE(FM_I64))
#define FM_HALVES (FM_TYPE(FM_BF16) | FM_TYPE(FM_F16))
#define FM_WIDE_FLOATS (FM_TYPE(FM_F32) | FM_HALVES)

typedef struct fm_tensor_rule {
  const char *name;
  const fm_tensor *tensor;
  fm_view *view;   /* receives the checked tensor */
  uint32_t dtypes; /* FM_TYPE bits */
  uint32_t flags;
  fm_dim *dims[FM_VIEW_DIMS]; /* as many as the tensor has */
} fm_tensor_rule;

/* The arguments checked so far. */
typedef struct fm_checker {
  bool needs_data; /* false for a query */
  int count;
  fm_span spans[24];
} fm_checker;

static inline bool fm_is_given(const fm_tensor *tensor) {
  return tensor->dtype != FM_DTYPE_NONE || tensor->data || tensor->ndim;
}

fm_status fm_check_tensors(fm_checker *checker, const fm_tensor_rule *rules, size_t count);

/* For a tensor of up to FM_MAX_DIMS dimensions, whose sizes the caller checks. `checked` has the
 * data and strides that a view would have. */
fm_status fm_check_any_shape(fm_checker *checker, const char *name, const fm_tensor *tensor,
                             uint32_t dtypes, uint32_t flags, fm_tensor *checked);

/* Makes one dimension, `rows`, of the first two, as FM_SPLIT_ROWS does. */
fm_status fm_fold_rows(fm_tensor *tensor, const char *name, fm_dim *rows);

bool fm_same_shape(const fm_tensor *a, const fm_tensor *b);

/* "`name`: expected `what` [like's shape], got [its own]". */
fm_status fm_refuse_shape(const char *name, const char *what, const fm_tensor *like,
                          const fm_tensor *got);

/* Checks the workspace, then that all memory is on the device and no output overlaps anything. */
fm_status fm_check_memory(fm_checker *checker, const fm_exec *exec, size_t workspace_bytes);

FM_END_C

#endif
