/* One handler runs every operation. A call's attributes are
 *
 *   operation     its name
 *   first_rank    the rank of its first input, before which every buffer has the batch dimensions
 *   each field    a number's value, or which of the call's arguments or results a tensor is
 *
 * An input's batch dimension of size 1 is broadcast. Fields go by name so that a stored program
 * keeps its meaning when an operation gains more. */
#include "xla.h"

#ifdef FM_WITH_XLA

#include "call.h"
#include "operations.h"

#include <stdlib.h>
#include <string.h>
#include <xla/ffi/api/c_api.h>

typedef struct xla_call {
  const XLA_FFI_CallFrame *frame;
  const operation *operation;
  any_args args;
  const XLA_FFI_Buffer *buffers[MAX_FIELDS]; /* of the fields that are tensors */
  int64_t batch_rank;
  fm_context context;
} xla_call;

static XLA_FFI_Error *error_of(const XLA_FFI_CallFrame *frame, XLA_FFI_Error_Code code,
                               const char *message) {
  return frame->api->XLA_FFI_Error_Create(
      &(XLA_FFI_Error_Create_Args){XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL, message, code});
}

static XLA_FFI_Error *error_if(const XLA_FFI_CallFrame *frame, fm_status status) {
  if (status == FM_OK)
    return NULL;
  const bool refused = status == FM_INVALID_ARGUMENT || status == FM_UNSUPPORTED;
  return error_of(frame,
                  refused ? XLA_FFI_Error_Code_INVALID_ARGUMENT : XLA_FFI_Error_Code_INTERNAL,
                  fm_last_error());
}

static bool spells(const XLA_FFI_ByteSpan *text, const char *name) {
  return text && text->len == strlen(name) && memcmp(text->ptr, name, text->len) == 0;
}

static const void *attribute(const XLA_FFI_CallFrame *frame, const char *name,
                             XLA_FFI_AttrType type) {
  for (int64_t i = 0; i < frame->attrs.size; i++)
    if (frame->attrs.types[i] == type && spells(frame->attrs.names[i], name))
      return frame->attrs.attrs[i];
  return NULL;
}

static const void *number(const XLA_FFI_CallFrame *frame, const char *name,
                          XLA_FFI_DataType dtype) {
  const XLA_FFI_Scalar *scalar = attribute(frame, name, XLA_FFI_AttrType_SCALAR);
  return scalar && scalar->dtype == dtype ? scalar->value : NULL;
}

static fm_dtype dtype_of(const XLA_FFI_Buffer *buffer) {
  switch (buffer->dtype) {
  case XLA_FFI_DataType_F32:
    return FM_F32;
  case XLA_FFI_DataType_BF16:
    return FM_BF16;
  case XLA_FFI_DataType_F16:
    return FM_F16;
  case XLA_FFI_DataType_F8E4M3FN:
    return FM_E4M3;
  case XLA_FFI_DataType_S32:
    return FM_I32;
  case XLA_FFI_DataType_S64:
    return FM_I64;
  case XLA_FFI_DataType_U8:
    return FM_U8;
  default:
    return FM_DTYPE_NONE;
  }
}

static bool read_field(xla_call *c, const field *f) {
  const bool is_real = f->kind == FIELD_DOUBLE;
  const void *value =
      number(c->frame, f->name, is_real ? XLA_FFI_DataType_F64 : XLA_FFI_DataType_S64);
  void *member = (char *)&c->args + f->offset;
  if (!value)
    return true;
  if (is_real || f->kind == FIELD_INT64)
    return memcpy(member, value, sizeof(int64_t));
  const int64_t integer = *(const int64_t *)value;
  if (f->kind == FIELD_INT32) {
    *(int32_t *)member = (int32_t)integer;
    return true;
  }
  const bool is_input = f->kind == FIELD_INPUT;
  if ((!is_input && f->kind != FIELD_OUTPUT) || integer < 0 ||
      integer >= (is_input ? c->frame->args.size : c->frame->rets.size))
    return false;
  c->buffers[f - c->operation->fields] =
      (is_input ? c->frame->args.args : c->frame->rets.rets)[integer];
  return true;
}

static const int64_t *batch_shape(const xla_call *c) {
  return ((const XLA_FFI_Buffer *)c->frame->rets.rets[0])->dims;
}

static bool fits_batch(const xla_call *c, const XLA_FFI_Buffer *buffer) {
  bool fits = buffer->rank >= c->batch_rank && buffer->rank - c->batch_rank <= FM_MAX_DIMS &&
              dtype_of(buffer) != FM_DTYPE_NONE;
  for (int64_t d = 0; fits && d < c->batch_rank; d++)
    fits = buffer->dims[d] == 1 || buffer->dims[d] == batch_shape(c)[d];
  return fits;
}

static bool read_call(xla_call *c) {
  const XLA_FFI_ByteSpan *name = attribute(c->frame, "operation", XLA_FFI_AttrType_STRING);
  const int64_t *first_rank = number(c->frame, "first_rank", XLA_FFI_DataType_S64);
  for (int i = 0; i < operation_count; i++)
    if (spells(name, operations[i].name))
      c->operation = &operations[i];
  if (!c->operation || !first_rank || !c->frame->args.size || !c->frame->rets.size)
    return false;
  memset(&c->args, 0, sizeof c->args);
  c->args.struct_size = c->operation->struct_size;
  c->batch_rank = ((const XLA_FFI_Buffer *)c->frame->args.args[0])->rank - *first_rank;
  bool ok = c->batch_rank >= 0 && fits_batch(c, c->frame->rets.rets[0]);
  for (int i = 0; ok && c->operation->fields[i].name; i++)
    ok =
        read_field(c, &c->operation->fields[i]) && (!c->buffers[i] || fits_batch(c, c->buffers[i]));
  return ok;
}

/* Element `index` of the batch. */
static fm_tensor slice_of(const xla_call *c, const XLA_FFI_Buffer *buffer, int64_t index) {
  fm_tensor view = {.data = buffer->data,
                    .dtype = dtype_of(buffer),
                    .ndim = (int32_t)(buffer->rank - c->batch_rank)};
  int64_t bytes = (int64_t)fm_dtype_size(view.dtype);
  for (int32_t d = 0; d < view.ndim; d++) {
    view.shape[d] = buffer->dims[c->batch_rank + d];
    bytes *= view.shape[d];
  }
  for (int64_t d = c->batch_rank - 1; bytes && d >= 0; d--) {
    view.data = (char *)view.data + index % buffer->dims[d] * bytes;
    bytes *= buffer->dims[d];
    index /= batch_shape(c)[d];
  }
  return view;
}

/* XLA's allocator, like PyTorch's, reuses a GPU's memory in the order of the stream. */
static XLA_FFI_Error *free_workspace(xla_call *c) {
  XLA_FFI_DeviceMemory_Free_Args block = {XLA_FFI_DeviceMemory_Free_Args_STRUCT_SIZE, NULL,
                                          c->frame->ctx, c->context.workspace_bytes,
                                          c->context.workspace};
  c->context.workspace = NULL;
  if (c->context.device_type != FM_DEVICE_CPU)
    return block.data ? c->frame->api->XLA_FFI_DeviceMemory_Free(&block) : NULL;
  free(block.data);
  return NULL;
}

static XLA_FFI_Error *allocate_workspace(xla_call *c, size_t bytes) {
  XLA_FFI_DeviceMemory_Allocate_Args block = {XLA_FFI_DeviceMemory_Allocate_Args_STRUCT_SIZE,
                                              NULL,
                                              c->frame->ctx,
                                              bytes,
                                              FM_WORKSPACE_ALIGNMENT,
                                              NULL};
  XLA_FFI_Error *error = free_workspace(c);
  if (c->context.device_type == FM_DEVICE_CPU)
    block.data = malloc(bytes);
  else if (!error)
    error = c->frame->api->XLA_FFI_DeviceMemory_Allocate(&block);
  c->context.workspace = block.data;
  c->context.workspace_bytes = bytes;
  if (error || block.data)
    return error;
  return error_of(c->frame, XLA_FFI_Error_Code_RESOURCE_EXHAUSTED,
                  "fulmen: no memory for the workspace");
}

static XLA_FFI_Error *run_slice(xla_call *c, int64_t index) {
  for (int i = 0; i < MAX_FIELDS; i++)
    if (c->buffers[i])
      *(fm_tensor *)((char *)&c->args + c->operation->fields[i].offset) =
          slice_of(c, c->buffers[i], index);
  size_t bytes = 0;
  XLA_FFI_Error *error = error_if(c->frame, c->operation->workspace(&c->args, &c->context, &bytes));
  if (!error && bytes > c->context.workspace_bytes)
    error = allocate_workspace(c, bytes);
  return error ? error : error_if(c->frame, c->operation->run(&c->args, &c->context));
}

static XLA_FFI_Error *find_gpu(xla_call *c) {
  XLA_FFI_Stream_Get_Args stream = {XLA_FFI_Stream_Get_Args_STRUCT_SIZE, NULL, c->frame->ctx, NULL};
  XLA_FFI_DeviceOrdinal_Get_Args device = {XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, NULL,
                                           c->frame->ctx, 0};
  XLA_FFI_Error *error = c->frame->api->XLA_FFI_Stream_Get(&stream);
  if (!error)
    error = c->frame->api->XLA_FFI_DeviceOrdinal_Get(&device);
  c->context.stream = stream.stream;
  c->context.device_index = device.device_ordinal;
  return error;
}

static XLA_FFI_Error *handle(const XLA_FFI_CallFrame *frame, fm_device_type device) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)frame->extension_start)->metadata;
    metadata->api_version = (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL,
                                                  XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    return NULL;
  }
  xla_call c = {
      .frame = frame,
      .context = {.struct_size = sizeof c.context, .device_type = device, .max_sms = call_max_sms}};
  if (!read_call(&c))
    return error_of(frame, XLA_FFI_Error_Code_INVALID_ARGUMENT,
                    "fulmen: expected a call as fulmen.jax makes it");
  int64_t slices = 1;
  for (int64_t d = 0; d < c.batch_rank; d++)
    slices *= batch_shape(&c)[d];
  XLA_FFI_Error *error = device == FM_DEVICE_CPU ? NULL : find_gpu(&c);
  for (int64_t index = 0; !error && index < slices; index++)
    error = run_slice(&c, index);
  XLA_FFI_Error *unfreed = free_workspace(&c);
  return error ? error : unfreed;
}

static XLA_FFI_Error *on_cpu(XLA_FFI_CallFrame *frame) { return handle(frame, FM_DEVICE_CPU); }
static XLA_FFI_Error *on_cuda(XLA_FFI_CallFrame *frame) { return handle(frame, FM_DEVICE_CUDA); }
static XLA_FFI_Error *on_rocm(XLA_FFI_CallFrame *frame) { return handle(frame, FM_DEVICE_HIP); }

static PyObject *capsule_of(XLA_FFI_Handler *handler) {
  return PyCapsule_New(__extension__(void *) handler, NULL, NULL);
}

static PyObject *handlers(void) {
  const bool amd = fm_gpu_type() == FM_DEVICE_HIP;
  return Py_BuildValue("{sNsN}", "cpu", capsule_of(on_cpu), amd ? "ROCM" : "CUDA",
                       capsule_of(amd ? on_rocm : on_cuda));
}

#else

static PyObject *handlers(void) { return PyDict_New(); }

#endif

bool xla_add_handlers(PyObject *module) {
  PyObject *all = handlers();
  const bool added = all && PyModule_AddObjectRef(module, "XLA_HANDLERS", all) == 0;
  Py_XDECREF(all);
  return added;
}
