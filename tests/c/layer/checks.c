#include "fixture.h"

#include "harness/gpu.h"

#include <string.h>

static fm_tensor as_matrix(const fm_tensor *tensor) {
  const int64_t width = tensor->shape[tensor->ndim - 1];
  return (fm_tensor){.data = tensor->data,
                     .dtype = tensor->dtype,
                     .ndim = 2,
                     .shape = {element_count(tensor) / width, width}};
}

void expect_quantized(const fm_tensor *plain, const fm_tensor *out, const fm_tensor *scales,
                      int64_t block_size, bool power_of_two) {
  const fm_tensor values = tensor_new(FM_E4M3, out->ndim, out->shape);
  const fm_tensor their_scales = tensor_new(scales->dtype, scales->ndim, scales->shape);
  const fm_quantize_operand_args args = {
      .struct_size = sizeof args,
      .x = as_matrix(plain),
      .out = {as_matrix(&values), as_matrix(&their_scales), 1, block_size, FM_LAYOUT_PLAIN},
      .power_of_two = power_of_two};
  const fm_context context = {.struct_size = sizeof context, .backend = FM_BACKEND_REFERENCE};
  EXPECT_OK(fm_quantize_operand(&args, &context));
  expect_same_bits("out", out, &values);
  expect_same_bits("scales", scales, &their_scales);
}

static field *field_named(operation *op, const char *name) {
  for (field *f = op->fields; f->name; f++)
    if (strcmp(f->name, name) == 0)
      return f;
  fail_fatally("%s has no field %s", op->name, name);
}

/* The harness expects an output's elements to have been poison, so it is told that they were. */
static void treat_as_output(const placement *placed, field *f, const fm_tensor *host) {
  const void *contents = scope_copy(placed->image, placed->piece_bytes);
  const fm_tensor poison = tensor_copy(host);
  memset(poison.data, OUTPUT_POISON, byte_count(&poison));
  placement_store(placed, &poison);
  buffer_write(&placed->memory, 0, contents, placed->piece_bytes);
  f->flags |= OUTPUT;
}

void expect_same_in_place(const operation *op, const void *args, layout arrangement,
                          const char *const *pairs) {
  operation *changed = scope_copy(op, sizeof *op);
  void *got = with_own_outputs(op, args);
  call *prepared = call_prepare(changed, args, (call_options){.layout = arrangement});
  if (!prepared)
    return;
  for (const char *const *pair = pairs; *pair; pair += 2) {
    field *input = field_named(changed, pair[0]), *output = field_named(changed, pair[1]);
    *tensor_in(prepared->args, output) = *tensor_in(prepared->args, input);
    *tensor_in(got, input) = *tensor_in(got, output);
    treat_as_output(&prepared->tensors[input - changed->fields], input, tensor_in(args, input));
    output->flags &= ~OUTPUT;
  }
  if (backend_is_gpu()) /* the call's stream does not wait for those copies */
    gpu_wait();
  EXPECT_OK(call_launch(prepared));
  call_collect(prepared, got);
  FOR_EACH_FIELD(f, op)
    if (f->flags & OUTPUT)
      expect_same_values(f->name, tensor_in(got, f), tensor_in(args, f));
}

void expect_same_alone(const operation *op, const void *args, int64_t rows, int64_t row) {
  void *expected = scope_copy(args, op->args_size);
  FOR_EACH_FIELD(f, op)
    if (tensor_in(args, f)->shape[0] == rows)
      *tensor_in(expected, f) = tensor_take_rows(tensor_in(args, f), &row, 1);
  const void *got = with_own_outputs(op, expected);
  for (layout arrangement = DENSE; arrangement <= UNALIGNED; arrangement += UNALIGNED)
    if (run_once(op, got, (call_options){.layout = arrangement}))
      expect_same_outputs(op, got, expected, "alone against in a batch");
}
