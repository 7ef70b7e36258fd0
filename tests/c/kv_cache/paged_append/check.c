/* What the header says that an append leaves, worked out page by page. */
#include "fixture.h"

#include "harness/gpu.h"

#include <float.h>
#include <string.h>

static const operation *operation_of(const fm_paged_append_args *args) {
  return args->fixed_scales ? &paged_append_fixed_op : &paged_append_op;
}

/* Gives an output contents, while the harness goes on expecting its gaps to stay as they are. */
static void preload(const placement *output, const fm_tensor *host) {
  if (!output->image)
    return;
  const field input = {output->of->name, output->of->offset, output->of->flags & ~OUTPUT};
  const fm_tensor poisoned = tensor_copy(host);
  memset(poisoned.data, OUTPUT_POISON, byte_count(host));
  placement as_input = *output;
  as_input.of = &input;
  placement_store(&as_input, &poisoned);
  as_input.image = scope_alloc(output->pieces * output->piece_bytes);
  placement_store(&as_input, host);
}

bool append_in_place(const fm_paged_append_args *args, call_options options) {
  const operation *op = operation_of(args);
  const scope begun = scope_begin();
  const call *prepared = call_prepare(op, args, options);
  FOR_EACH_FIELD(f, op)
    if (prepared && f->flags & OUTPUT)
      preload(&prepared->tensors[f - op->fields], tensor_in(args, f));
  if (backend_is_gpu())
    gpu_wait();
  const bool ran = prepared && expect_ok(call_launch(prepared), op->name);
  if (ran)
    call_collect(prepared, args);
  scope_end(begun);
  return ran;
}

/* One head of k or v in one page. */
typedef struct sheet {
  const fm_tensor *x, *cache;
  const int64_t *tokens; /* of each of its rows, or -1 */
  int64_t page, rows, head;
} sheet;

static int64_t row_start(const sheet *s, int64_t row) {
  return (row * s->x->shape[1] + s->head) * s->x->shape[2];
}

static void store_row(const sheet *s, int64_t row, const fm_tensor *from, int64_t from_row,
                      float factor) {
  const fm_dtype dtype = s->cache->dtype;
  const double limit = dtype == FM_E4M3   ? 448
                       : dtype == FM_E5M2 ? 57344
                       : dtype == FM_F16  ? 65504
                                          : 0x1.fep127;
  for (int64_t d = 0; d < s->x->shape[2]; d++) {
    const float x = (float)get(from, row_start(s, from_row) + d);
    const int64_t at = row_start(s, s->page * s->rows + row) + d;
    if (isfinite(x))
      set(s->cache, at, fmin(fmax(x * factor, -limit), limit));
    else if (dtype == FM_E4M3 || dtype == FM_E5M2)
      ((uint8_t *)s->cache->data)[at] = 0x7f;
    else
      ((uint16_t *)s->cache->data)[at] = 0x7fff;
  }
}

/* Doubles `scale` until it holds a row of x times `factor`. */
static double to_hold(const sheet *s, const fm_tensor *x, int64_t row, double factor,
                      double scale) {
  for (int64_t d = 0; d < s->x->shape[2]; d++) {
    const double magnitude = fabs(get(x, row_start(s, row) + d));
    while (isfinite(magnitude) && (float)fmin(magnitude * factor, FLT_MAX) > 448 * scale)
      scale *= 2;
  }
  return scale;
}

/* Returns the page's new scale. */
static double rescale(const sheet *s, int64_t live, double old) {
  double for_new = 0x1p-100, for_kept = 0x1p-100;
  bool keeps_all = live > 0;
  for (int64_t row = 0; row < s->rows; row++)
    if (s->tokens[row] >= 0) {
      for_new = to_hold(s, s->x, s->tokens[row], 1, for_new);
      keeps_all &= row >= live;
    } else if (row < live) {
      for_kept = to_hold(s, s->cache, s->page * s->rows + row, old, for_kept);
    }
  const double scale = fmax(for_new, keeps_all ? old : fmin(for_kept, old));
  for (int64_t row = 0; scale != old && row < live; row++)
    store_row(s, row, s->cache, s->page * s->rows + row, (float)fmin(old / scale, FLT_MAX));
  return scale;
}

static void append_to_sheet(const fm_paged_append_args *args, const sheet *s, int64_t scale_index) {
  int64_t first_row = 0;
  while (first_row < s->rows && s->tokens[first_row] < 0)
    first_row++;
  if (first_row == s->rows)
    return;
  double scale = fmin(fmax(get_or(&args->kv_scales, scale_index, 1), 0x1p-100), 0x1p120);
  if (is_present(&args->kv_scales) && !args->fixed_scales) {
    scale = rescale(s, clamp((int64_t)get_or(&args->live_rows, s->page, 0), 0, s->rows), scale);
    set(&args->kv_scales, scale_index, scale);
  }
  for (int64_t row = first_row; row < s->rows; row++)
    if (s->tokens[row] >= 0)
      store_row(s, row, s->x, s->tokens[row], 1 / (float)scale);
}

static void append_by_definition(const fm_paged_append_args *args) {
  const int64_t pages = args->k_cache.shape[0];
  const int64_t rows = args->k_cache.ndim == 4 ? args->k_cache.shape[1] : 1;
  const int64_t heads = args->k.shape[1];
  const size_t bytes = (size_t)(pages * rows) * sizeof(int64_t);
  int64_t *tokens = memset(scope_alloc(bytes), 0xff, bytes);
  for (int64_t t = 0; t < args->slots.shape[0]; t++) {
    const int64_t slot = (int64_t)get(&args->slots, t);
    if (slot >= 0 && slot < pages * rows)
      tokens[slot] = t;
  }
  for (int64_t i = 0; i < pages * heads * 2; i++) {
    const int64_t page = i / 2 / heads;
    const sheet s = {i % 2 ? &args->v : &args->k,
                     i % 2 ? &args->v_cache : &args->k_cache,
                     tokens + page * rows,
                     page,
                     rows,
                     i / 2 % heads};
    append_to_sheet(args, &s, i);
  }
}

void check_paged_append(const fm_paged_append_args *args, layout arrangement) {
  const operation *op = operation_of(args);
  const scope begun = scope_begin();
  const fm_paged_append_args *expected = with_own_outputs(op, args);
  append_by_definition(expected);
  describe_case("%s [%" PRId64 ", %" PRId64 ", %" PRId64 "] to %" PRId64
                " pages of %s, %s scales, %s",
                fm_dtype_name(args->k.dtype), args->k.shape[0], args->k.shape[1], args->k.shape[2],
                args->k_cache.shape[0], fm_dtype_name(args->k_cache.dtype),
                !is_present(&args->kv_scales) ? "no"
                : args->fixed_scales          ? "fixed"
                                              : "maintained",
                layout_name(arrangement));
  FOR_EACH_BACKEND(0)
    for (int shifted = 0; shifted < 2; shifted++) {
      const fm_paged_append_args *got = with_own_outputs(op, args);
      if (append_in_place(got, (call_options){.layout = arrangement, .shifted = shifted}))
        expect_same_outputs(op, got, expected, "against the definition");
    }
  scope_end(begun);
}
