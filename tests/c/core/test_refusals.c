/* What every operation refuses. */
#include "examples.h"

#include <string.h>

static void wrong_dtype(fm_tensor *tensor) {
  tensor->dtype = tensor->dtype == FM_I32 ? FM_F32 : FM_I32;
}
static void unknown_dtype(fm_tensor *tensor) { tensor->dtype = 99; }
static void negative_ndim(fm_tensor *tensor) { tensor->ndim = -1; }
static void negative_size(fm_tensor *tensor) { tensor->shape[0] = -1; }
static void one_row_fewer(fm_tensor *tensor) { tensor->shape[0]--; }
static void null_data(fm_tensor *tensor) { tensor->data = NULL; }
static void absent(fm_tensor *tensor) { *tensor = (fm_tensor){0}; }
static void unknown_flag(fm_tensor *tensor) { tensor->flags = 1 << 20; }
static void odd_address(fm_tensor *tensor) { tensor->data = (char *)tensor->data + 1; }
static void zero_first_stride(fm_tensor *tensor) { tensor->strides[0] = 0; }
static void huge_first_stride(fm_tensor *tensor) { tensor->strides[0] = INT64_MIN; }
static void spread_last_dimension(fm_tensor *tensor) { tensor->strides[tensor->ndim - 1] = 2; }

#define EXPECT_REFUSAL_OF(spoil, status)           \
  do {                                             \
    const call *spoiled = call_variant(prepared);  \
    describe_variant("%s of %s", #spoil, f->name); \
    spoil(tensor_in(spoiled->args, f));            \
    expect_refusal(spoiled, status, f->name);      \
  } while (0)

static void check_wrong_tensors(const operation *op, const void *args) {
  const call *prepared = prepare_example(op, args, (call_options){.layout = PADDED});
  FOR_EACH_FIELD(f, op) {
    EXPECT_REFUSAL_OF(wrong_dtype, FM_INVALID_ARGUMENT);
    EXPECT_REFUSAL_OF(unknown_dtype, FM_INVALID_ARGUMENT);
    EXPECT_REFUSAL_OF(negative_ndim, FM_INVALID_ARGUMENT);
    EXPECT_REFUSAL_OF(negative_size, FM_INVALID_ARGUMENT);
    EXPECT_REFUSAL_OF(null_data, FM_INVALID_ARGUMENT);
    EXPECT_REFUSAL_OF(unknown_flag, FM_UNSUPPORTED);
    if (element_count(tensor_in(args, f)) > 1) /* or else no stride is used */
      EXPECT_REFUSAL_OF(huge_first_stride, FM_UNSUPPORTED);
    if (!(f->flags & OWN_ROWS))
      EXPECT_REFUSAL_OF(one_row_fewer, FM_INVALID_ARGUMENT);
    if (!(f->flags & OPTIONAL))
      EXPECT_REFUSAL_OF(absent, FM_INVALID_ARGUMENT);
    if (fm_dtype_size(tensor_in(args, f)->dtype) > 1)
      EXPECT_REFUSAL_OF(odd_address, FM_INVALID_ARGUMENT);
    if (f->flags & OUTPUT)
      EXPECT_REFUSAL_OF(zero_first_stride, FM_INVALID_ARGUMENT);
    if (f->flags & DENSE_ROWS)
      EXPECT_REFUSAL_OF(spread_last_dimension, FM_INVALID_ARGUMENT);
  }
}

TEST(refuses_a_wrong_tensor, 0) { check_every_example(check_wrong_tensors); }

static void check_overlap(const operation *op, const void *args) {
  const call *prepared = prepare_example(op, args, (call_options){0});
  FOR_EACH_FIELD(other, op) {
    char *inside = (char *)tensor_in(prepared->args, other)->data;
    inside += byte_count(tensor_in(args, other)) > 16 ? 16 : 0;
    FOR_EACH_FIELD(f, op) {
      if (!(f->flags & OUTPUT) || f == other)
        continue;
      const call *spoiled = call_variant(prepared);
      describe_variant("%s inside %s", f->name, other->name);
      tensor_in(spoiled->args, f)->data = inside;
      expect_refusal(spoiled, FM_INVALID_ARGUMENT, "overlaps");
    }
    call *spoiled = call_variant(prepared);
    describe_variant("the workspace inside %s", other->name);
    spoiled->context.workspace = inside;
    if (prepared->context.workspace)
      expect_refusal(spoiled, FM_INVALID_ARGUMENT, "workspace");
  }
}

TEST(refuses_overlapping_memory, 0) { check_every_example(check_overlap); }

static void check_wrong_workspace(const operation *op, const void *args) {
  const call *prepared = prepare_example(op, args, (call_options){0});
  if (!prepared->context.workspace)
    return;
  call *spoiled = call_variant(prepared);
  spoiled->context.workspace_bytes--;
  expect_refusal(spoiled, FM_WORKSPACE_TOO_SMALL, "workspace");
  spoiled = call_variant(prepared);
  spoiled->context.workspace = NULL;
  expect_refusal(spoiled, FM_WORKSPACE_TOO_SMALL, "workspace");
  spoiled->context.workspace = prepared->workspace.data + FM_WORKSPACE_ALIGNMENT / 2;
  expect_refusal(spoiled, FM_INVALID_ARGUMENT, "workspace");
}

TEST(refuses_a_wrong_workspace, 0) { check_every_example(check_wrong_workspace); }

#define EXPECT_REFUSAL_OF_CONTEXT(member, value, status) \
  do {                                                   \
    call *spoiled = call_variant(prepared);              \
    describe_variant("%s = %s", #member, #value);        \
    spoiled->context.member = value;                     \
    expect_refusal(spoiled, status, "context." #member); \
  } while (0)

static void check_wrong_context(const operation *op, const void *args) {
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_OF_CONTEXT(struct_size, 0, FM_INVALID_ARGUMENT);
  EXPECT_REFUSAL_OF_CONTEXT(device_type, 99, FM_INVALID_ARGUMENT);
  EXPECT_REFUSAL_OF_CONTEXT(device_index, -1, FM_INVALID_ARGUMENT);
  EXPECT_REFUSAL_OF_CONTEXT(device_index, 999, FM_INVALID_ARGUMENT);
  EXPECT_REFUSAL_OF_CONTEXT(threads, -1, FM_INVALID_ARGUMENT);
  EXPECT_REFUSAL_OF_CONTEXT(threads, 1025, FM_INVALID_ARGUMENT);
  EXPECT_REFUSAL_OF_CONTEXT(max_sms, -1, FM_INVALID_ARGUMENT);
  EXPECT_REFUSAL_OF_CONTEXT(max_sms, 1, FM_INVALID_ARGUMENT);
  EXPECT_REFUSAL_OF_CONTEXT(backend, 99, FM_INVALID_ARGUMENT);
  EXPECT_REFUSAL_OF_CONTEXT(backend, backend_is_gpu() ? FM_BACKEND_GENERIC : FM_BACKEND_GPU,
                            FM_UNSUPPORTED);
}

TEST(refuses_a_wrong_context, 0) { check_every_example(check_wrong_context); }

static void check_wrong_device(const operation *op, const void *args) {
  const call *prepared = prepare_example(op, args, (call_options){0});
  call *spoiled = call_variant(prepared);
  spoiled->context.workspace = scope_alloc(prepared->context.workspace_bytes);
  if (prepared->context.workspace)
    expect_refusal(spoiled, FM_INVALID_ARGUMENT, "workspace");

  fm_context cpu = {.struct_size = sizeof cpu};
  EXPECT_OK(op->workspace(args, &cpu, &cpu.workspace_bytes));
  cpu.workspace = scope_alloc(cpu.workspace_bytes);
  FOR_EACH_FIELD(f, op) {
    describe_variant("%s on the host", f->name);
    spoiled = call_variant(prepared);
    *tensor_in(spoiled->args, f) = *tensor_in(args, f);
    expect_refusal(spoiled, FM_INVALID_ARGUMENT, f->name);

    describe_variant("%s on the GPU, in a CPU context", f->name);
    spoiled->context = cpu;
    spoiled->args = with_own_outputs(op, args);
    *tensor_in(spoiled->args, f) = *tensor_in(prepared->args, f);
    expect_refusal(spoiled, FM_INVALID_ARGUMENT, f->name);
  }
}

TEST(refuses_memory_on_the_wrong_device, GPU_ONLY) { check_every_example(check_wrong_device); }

static void check_null_pointers(const operation *op, const void *args) {
  call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT(op->workspace(prepared->args, &prepared->context, NULL) == FM_INVALID_ARGUMENT);
  EXPECT(op->kernel(prepared->args, &prepared->context, NULL) == FM_INVALID_ARGUMENT);
  prepared->args = NULL;
  expect_refusal(prepared, FM_INVALID_ARGUMENT, "args");
}

TEST(refuses_null_pointers, 0) { check_every_example(check_null_pointers); }

/* As a program built against a later release would pass them. */
static void check_struct_sizes(const operation *op, const void *args) {
  call *prepared = prepare_example(op, args, (call_options){0});
  const size_t longer = op->args_size + 16;
  prepared->args = memcpy(scope_alloc(longer), prepared->args, op->args_size);
  size_t *struct_size = prepared->args;
  char *unknown_field = (char *)prepared->args + longer - 1;

  *struct_size = (op->first_args_size ? op->first_args_size : op->args_size) - 8;
  expect_refusal(prepared, FM_INVALID_ARGUMENT, "args.struct_size");
  *struct_size = longer;
  *unknown_field = 1;
  expect_refusal(prepared, FM_UNSUPPORTED, "args");
  *unknown_field = 0;
  EXPECT_OK(call_launch(prepared));
  expect_plain_result(prepared, args, "with a longer struct");
}

TEST(refuses_a_short_struct_and_unknown_fields, 0) { check_every_example(check_struct_sizes); }
