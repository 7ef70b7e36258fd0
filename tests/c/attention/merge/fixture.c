#include "fixture.h"

fm_merge_attention_args merge_args(merge_shape s) {
  const fm_merge_attention_args args = {
      .struct_size = sizeof args,
      .parts = TENSOR(s.from, s.parts, s.queries, s.heads, s.value_dim),
      .parts_lse = TENSOR(FM_F32, s.parts, s.queries, s.heads),
      .sink = TENSOR(FM_F32, s.heads),
      .out = TENSOR(s.to, s.queries, s.heads, s.value_dim),
      .lse = TENSOR(FM_F32, s.queries, s.heads)};
  fill_normal(&args.parts);
  fill_uniform(&args.parts_lse, -2, 4);
  fill_uniform(&args.sink, -2, 4);
  return args;
}

void add_empty_parts(const fm_merge_attention_args *args) {
  const int64_t width = args->parts.shape[3];
  for (int64_t row = 0; row < element_count(&args->parts_lse); row++) {
    if (random_between(0, 2))
      continue;
    set(&args->parts_lse, row, random_between(0, 1) ? INFINITY : -INFINITY);
    for (int64_t d = 0; d < width; d++)
      set(&args->parts, row * width + d, d % 2 ? INFINITY : NAN);
  }
}

/* Fills one head's output, and returns its lse. */
static double merge_head(const fm_merge_attention_args *args, int64_t head, truth out) {
  const int64_t rows = element_count(&args->parts_lse), width = args->out.shape[2];
  const int64_t all_heads = args->out.shape[0] * args->out.shape[1];
  double largest = -INFINITY;
  for (int64_t row = head; row < rows; row += all_heads)
    if (!isinf(get(&args->parts_lse, row)))
      largest = fmax(largest, get(&args->parts_lse, row));
  double total = 0;
  for (int64_t row = head; row < rows; row += all_heads)
    if (!isinf(get(&args->parts_lse, row)))
      total += exp(get(&args->parts_lse, row) - largest);

  const double sink = exp(get_or(&args->sink, head % args->out.shape[1], -INFINITY) - largest);
  for (int64_t row = head; row < rows; row += all_heads) {
    if (isinf(get(&args->parts_lse, row)))
      continue;
    const double weight = exp(get(&args->parts_lse, row) - largest) / (total + sink);
    out.typical[head] = fmax(out.typical[head], weight);
    for (int64_t d = 0; d < width; d++)
      out.values[head * width + d] += weight * get(&args->parts, row * width + d);
  }
  return largest + log(total);
}

void check_merge(const fm_merge_attention_args *args, layout arrangement) {
  const scope begun = scope_begin();
  const int64_t *shape = args->parts.shape;
  const truth out = truth_for(&args->out);
  double *lse = scope_alloc((size_t)(shape[1] * shape[2]) * sizeof *lse);
  for (int64_t head = 0; head < shape[1] * shape[2]; head++)
    lse[head] = merge_head(args, head, out);
  describe_case("%s to %s P=%" PRId64 " T=%" PRId64 " H=%" PRId64 " V=%" PRId64 " sink=%d %s",
                fm_dtype_name(args->parts.dtype), fm_dtype_name(args->out.dtype), shape[0],
                shape[1], shape[2], shape[3], is_present(&args->sink), layout_name(arrangement));
  FOR_EACH_BACKEND(element_count(&args->parts) * 20) {
    if (!run(&merge_attention_op, args, arrangement))
      continue;
    expect_close_elements("lse", &args->lse, lse, 2e-6);
    expect_close_rows("out", &args->out, out, args->out.dtype == FM_F32 ? 3e-6 : 4e-3);
  }
  scope_end(begun);
}

static void *example(void) {
  const fm_merge_attention_args args = merge_args((merge_shape){FM_BF16, FM_BF16, 3, 9, 8, 256});
  add_empty_parts(&args);
  return scope_copy(&args, sizeof args);
}

WRAP_ENTRY_POINTS(fm_merge_attention)
const operation merge_attention_op = {
    ENTRY_POINTS(fm_merge_attention),
    .example = example,
    .fields = {FIELD(fm_merge_attention_args, parts, DENSE_ROWS),
               FIELD(fm_merge_attention_args, parts_lse, 0),
               FIELD(fm_merge_attention_args, sink, OPTIONAL),
               FIELD(fm_merge_attention_args, out, OUTPUT | DENSE_ROWS),
               FIELD(fm_merge_attention_args, lse, OUTPUT | OPTIONAL)},
};
