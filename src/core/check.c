#include "core/check.h"

#include "core/device.h"
#include "core/status.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

/* No machine addresses more, and offsets below it cannot overflow. */
#define MAX_SPAN_BYTES 0x1p56

typedef struct text {
  char chars[200];
} text;

__attribute__((format(printf, 2, 3))) static void append(text *to, const char *format, ...) {
  const size_t used = strlen(to->chars);
  va_list values;
  va_start(values, format);
  (void)vsnprintf(to->chars + used, sizeof to->chars - used, format, values);
  va_end(values);
}

static text list_text(const int64_t *values, int count) {
  text list = {"["};
  for (int d = 0; d < count; d++)
    append(&list, "%s%" PRId64, d ? ", " : "", values[d]);
  append(&list, "]");
  return list;
}

static fm_status check_dtype(const fm_tensor *tensor, const fm_tensor_rule *rule) {
  const char *name = fm_dtype_name(tensor->dtype);
  if (name && rule->dtypes & FM_TYPE(tensor->dtype))
    return FM_OK;
  text expected = {""};
  for (fm_dtype dtype = 0; fm_dtype_name(dtype); dtype++)
    if (rule->dtypes & FM_TYPE(dtype))
      append(&expected, "%s%s", expected.chars[0] ? " or " : "", fm_dtype_name(dtype));
  if (!name)
    return fm_fail(FM_INVALID_ARGUMENT, "expected dtype %s, got %d", expected.chars, tensor->dtype);
  return fm_fail(FM_INVALID_ARGUMENT, "expected dtype %s, got %s", expected.chars, name);
}

static fm_status refuse_shape(const fm_tensor *tensor, const fm_tensor_rule *rule, int ndim,
                              const fm_dim *culprit) {
  text expected = {"["};
  for (int d = 0; d < ndim; d++)
    append(&expected, "%s%s", d ? ", " : "", rule->dims[d]->name);
  append(&expected, "]");
  if (culprit)
    append(&expected, " with %s = %" PRId64 " from %s", culprit->name, culprit->size,
           culprit->source);
  if (tensor->ndim < 0 || tensor->ndim > FM_MAX_DIMS)
    return fm_fail(FM_INVALID_ARGUMENT, "expected shape %s, got ndim %d", expected.chars,
                   tensor->ndim);
  return fm_fail(FM_INVALID_ARGUMENT, "expected shape %s, got %s", expected.chars,
                 list_text(tensor->shape, tensor->ndim).chars);
}

static int ndim_of(const fm_tensor_rule *rule) {
  int ndim = 0;
  while (ndim < FM_VIEW_DIMS && rule->dims[ndim])
    ndim++;
  return ndim;
}

/* Messages quote `given`, the tensor before its rows were folded. */
static fm_status check_shape(const fm_tensor *tensor, const fm_tensor *given,
                             const fm_tensor_rule *rule) {
  const int ndim = ndim_of(rule);
  if (tensor->ndim != ndim)
    return refuse_shape(given, rule, ndim, NULL);
  for (int d = 0; d < ndim; d++) {
    fm_dim *dim = rule->dims[d];
    const int64_t size = tensor->shape[d];
    if (dim->source) {
      if (size != dim->size)
        return refuse_shape(given, rule, ndim, dim);
      continue;
    }
    if (size < dim->least || size > dim->most)
      return fm_fail(size < dim->least ? FM_INVALID_ARGUMENT : FM_UNSUPPORTED,
                     "expected %s from %" PRId64 " to %" PRId64 ", got shape %s", dim->name,
                     dim->least, dim->most, list_text(given->shape, given->ndim).chars);
    dim->size = size;
    dim->source = rule->name;
  }
  return FM_OK;
}

static bool has_strides(const fm_tensor *tensor) {
  bool given = tensor->flags & FM_TENSOR_EXACT_STRIDES;
  for (int d = 0; d < tensor->ndim; d++)
    given |= tensor->strides[d] != 0;
  return given;
}

static bool is_empty(const fm_tensor *tensor) {
  for (int d = 0; d < tensor->ndim; d++)
    if (tensor->shape[d] == 0)
      return true;
  return false;
}

fm_status fm_fold_rows(fm_tensor *tensor, const char *name, fm_dim *rows) {
  const int64_t groups = tensor->shape[0];
  const int64_t each = tensor->shape[1];
  if (groups < 0 || each < 0)
    return fm_fail(FM_INVALID_ARGUMENT, "expected sizes of 0 or more, got shape %s",
                   list_text(tensor->shape, tensor->ndim).chars);
  if (rows->groups_source && groups != rows->groups)
    return fm_fail(FM_INVALID_ARGUMENT, "expected %s in %" PRId64 " groups as in %s, got shape %s",
                   rows->name, rows->groups, rows->groups_source,
                   list_text(tensor->shape, tensor->ndim).chars);
  int64_t group_stride = 0;
  if (groups > 1 && each > 1 && !is_empty(tensor) &&
      (__builtin_mul_overflow(each, tensor->strides[1], &group_stride) ||
       group_stride != tensor->strides[0]))
    return fm_fail(FM_INVALID_ARGUMENT,
                   "expected two first dimensions that step as one, got shape %s with strides %s",
                   list_text(tensor->shape, tensor->ndim).chars,
                   list_text(tensor->strides, tensor->ndim).chars);
  if (!rows->groups_source) {
    rows->groups = groups;
    rows->groups_source = name;
  }
  if (has_strides(tensor))
    tensor->flags |= FM_TENSOR_EXACT_STRIDES;
  if (__builtin_mul_overflow(groups, each, &tensor->shape[0]))
    tensor->shape[0] = INT64_MAX;
  tensor->strides[0] = tensor->strides[each == 1 ? 0 : 1];
  tensor->ndim--;
  for (int d = 1; d < tensor->ndim; d++) {
    tensor->shape[d] = tensor->shape[d + 1];
    tensor->strides[d] = tensor->strides[d + 1];
  }
  return FM_OK;
}

/* Fills in `strides` and refuses a tensor that no address space could hold. */
static fm_status resolve_strides(const fm_tensor *tensor, int64_t *strides) {
  const bool given = has_strides(tensor);
  const double size = (double)fm_dtype_size(tensor->dtype);
  double elements = 1;
  double reach = 1;
  int64_t dense_stride = 1;
  for (int d = tensor->ndim - 1; d >= 0; d--) {
    if (tensor->shape[d] == 1)
      continue;
    strides[d] = given ? tensor->strides[d] : dense_stride;
    elements *= (double)tensor->shape[d];
    reach += fabs((double)strides[d]) * (double)(tensor->shape[d] - 1);
    if (elements > MAX_SPAN_BYTES || reach * size > MAX_SPAN_BYTES)
      return fm_fail(FM_UNSUPPORTED, "expected at most 2^56 bytes, got shape %s with strides %s",
                     list_text(tensor->shape, tensor->ndim).chars,
                     list_text(tensor->strides, tensor->ndim).chars);
    dense_stride *= tensor->shape[d];
  }
  return FM_OK;
}

/* Elements are distinct if each stride steps past all that the smaller strides reach. */
static bool may_overlap_itself(const fm_tensor *tensor, const int64_t *strides) {
  for (int d = 0; d < tensor->ndim; d++) {
    int64_t reach = 0;
    for (int e = 0; e < tensor->ndim; e++)
      if (e != d && llabs(strides[e]) <= llabs(strides[d]))
        reach += llabs(strides[e]) * (tensor->shape[e] - 1);
    if (tensor->shape[d] > 1 && llabs(strides[d]) <= reach)
      return true;
  }
  return false;
}

static void find_span(const fm_tensor *tensor, const fm_tensor_rule *rule, const int64_t *strides,
                      fm_span *span) {
  span->name = rule->name;
  span->written = rule->flags & FM_OUTPUT;
  span->run_bytes = (int64_t)fm_dtype_size(tensor->dtype);
  span->begin = (uintptr_t)tensor->data;
  span->end = span->begin + (uintptr_t)span->run_bytes;
  span->step_count = tensor->ndim;
  for (int d = 0; d < tensor->ndim; d++) {
    const int64_t bytes = strides[d] * span->run_bytes;
    const int64_t most = tensor->shape[d] - 1;
    span->begin += (uintptr_t)fm_min(bytes * most, 0);
    span->end += (uintptr_t)fm_max(bytes * most, 0);
    span->steps[d].bytes = llabs(bytes);
    span->steps[d].most = most;
  }
}

static fm_status check_layout(fm_checker *checker, const fm_tensor *tensor,
                              const fm_tensor_rule *rule, int64_t *strides) {
  if (is_empty(tensor))
    return FM_OK;
  const int size = (int)fm_dtype_size(tensor->dtype);
  if (!tensor->data && checker->needs_data)
    return fm_fail(FM_INVALID_ARGUMENT, "expected data, got NULL");
  if ((uintptr_t)tensor->data % size)
    return fm_fail(FM_INVALID_ARGUMENT, "expected data aligned to %d bytes, got address %p", size,
                   tensor->data);
  FM_TRY(resolve_strides(tensor, strides));
  const int last = (int)fm_max(tensor->ndim - 1, 0);
  if (rule->flags & FM_DENSE_ROWS && tensor->shape[last] > 1 && strides[last] != 1)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "expected a contiguous last dimension (stride 1), got strides %s",
                   list_text(tensor->strides, tensor->ndim).chars);
  if (rule->flags & FM_OUTPUT && may_overlap_itself(tensor, strides))
    return fm_fail(FM_INVALID_ARGUMENT,
                   "expected an output that does not overlap itself, got shape %s with strides %s",
                   list_text(tensor->shape, tensor->ndim).chars,
                   list_text(tensor->strides, tensor->ndim).chars);
  find_span(tensor, rule, strides, &checker->spans[checker->count++]);
  return FM_OK;
}

static fm_status check_kind(const fm_tensor_rule *rule) {
  const fm_tensor *tensor = rule->tensor;
  if (!fm_is_given(tensor))
    return rule->flags & FM_OPTIONAL ? FM_OK
                                     : fm_fail(FM_INVALID_ARGUMENT, "expected a tensor, got none");
  if (tensor->flags & ~(uint64_t)FM_TENSOR_EXACT_STRIDES)
    return fm_fail(FM_UNSUPPORTED, "expected FM_TENSOR_ flags, got %#" PRIx64, tensor->flags);
  return check_dtype(tensor, rule);
}

static fm_status check_tensor(fm_checker *checker, const fm_tensor_rule *rule) {
  const fm_tensor *tensor = rule->tensor;
  fm_view *view = rule->view;
  *view = (fm_view){.dtype = tensor->dtype, .element_size = (int32_t)fm_dtype_size(tensor->dtype)};
  FM_TRY(check_kind(rule));
  if (!fm_is_given(tensor))
    return FM_OK;
  fm_tensor folded;
  if (rule->flags & FM_SPLIT_ROWS && tensor->ndim == ndim_of(rule) + 1) {
    folded = *tensor;
    FM_TRY(fm_fold_rows(&folded, rule->name, rule->dims[0]));
    tensor = &folded;
  } else if (rule->flags & FM_MAY_BE_SCALAR && tensor->ndim == 0) {
    folded = (fm_tensor){.data = tensor->data, .dtype = tensor->dtype, .ndim = 1, .shape = {1}};
    tensor = &folded;
  }
  FM_TRY(check_shape(tensor, rule->tensor, rule));
  view->data = is_empty(tensor) ? NULL : tensor->data;
  return check_layout(checker, tensor, rule, view->stride);
}

fm_status fm_check_tensors(fm_checker *checker, const fm_tensor_rule *rules, size_t count) {
  for (size_t i = 0; i < count; i++)
    FM_TRY(fm_blame(check_tensor(checker, &rules[i]), rules[i].name));
  return FM_OK;
}

static fm_status check_any_shape(fm_checker *checker, const fm_tensor_rule *rule,
                                 fm_tensor *checked) {
  const fm_tensor *tensor = rule->tensor;
  *checked = (fm_tensor){.dtype = tensor->dtype, .ndim = tensor->ndim};
  FM_TRY(check_kind(rule));
  if (!fm_is_given(tensor))
    return FM_OK;
  const int least = rule->flags & FM_MAY_BE_SCALAR ? 0 : 1;
  if (tensor->ndim < least || tensor->ndim > FM_MAX_DIMS)
    return fm_fail(FM_INVALID_ARGUMENT, "expected %d to %d dimensions, got %d", least, FM_MAX_DIMS,
                   tensor->ndim);
  for (int d = 0; d < tensor->ndim; d++) {
    checked->shape[d] = tensor->shape[d];
    if (tensor->shape[d] < 0)
      return fm_fail(FM_INVALID_ARGUMENT, "expected sizes of 0 or more, got shape %s",
                     list_text(tensor->shape, tensor->ndim).chars);
  }
  checked->data = is_empty(tensor) ? NULL : tensor->data;
  return check_layout(checker, tensor, rule, checked->strides);
}

fm_status fm_check_any_shape(fm_checker *checker, const char *name, const fm_tensor *tensor,
                             uint32_t dtypes, uint32_t flags, fm_tensor *checked) {
  const fm_tensor_rule rule = {.name = name, .tensor = tensor, .dtypes = dtypes, .flags = flags};
  return fm_blame(check_any_shape(checker, &rule, checked), name);
}

bool fm_same_shape(const fm_tensor *a, const fm_tensor *b) {
  return a->ndim == b->ndim && memcmp(a->shape, b->shape, a->ndim * sizeof *a->shape) == 0;
}

fm_status fm_refuse_shape(const char *name, const char *what, const fm_tensor *like,
                          const fm_tensor *got) {
  return fm_fail(FM_INVALID_ARGUMENT, "%s: expected %s %s, got %s", name, what,
                 list_text(like->shape, like->ndim).chars, list_text(got->shape, got->ndim).chars);
}

static fm_status check_workspace(fm_checker *checker, const fm_context *context, size_t bytes) {
  if (bytes == 0)
    return FM_OK;
  const uintptr_t base = (uintptr_t)context->workspace;
  if (!base || context->workspace_bytes < bytes)
    return fm_fail(FM_WORKSPACE_TOO_SMALL, "workspace: expected at least %zu bytes, got %zu", bytes,
                   base ? context->workspace_bytes : 0);
  if (base % FM_WORKSPACE_ALIGNMENT)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "workspace: expected it aligned to %d bytes, got address %p",
                   FM_WORKSPACE_ALIGNMENT, context->workspace);
  checker->spans[checker->count++] =
      (fm_span){.name = "workspace", .begin = base, .end = base + bytes, .written = true};
  return FM_OK;
}

static bool collide(const fm_span *a, const fm_span *b) {
  return (a->written || b->written) && fm_spans_meet(a, b);
}

fm_status fm_check_memory(fm_checker *checker, const fm_exec *exec, size_t workspace_bytes) {
  FM_TRY(check_workspace(checker, &exec->context, workspace_bytes));
  for (int i = 0; i < checker->count; i++)
    for (int j = 0; j < i; j++)
      if (collide(&checker->spans[i], &checker->spans[j]))
        return fm_fail(FM_INVALID_ARGUMENT, "%s: expected memory of its own, but it overlaps %s",
                       checker->spans[i].name, checker->spans[j].name);
  return fm_gpu_check_locations(exec, checker->spans, checker->count);
}
