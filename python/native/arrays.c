#include "arrays.h"

/* fulmen._core.frameworks.BY_TYPE and .find, fetched on first use because that module imports us.
 */
static PyObject *frameworks_by_type;
static PyObject *find_framework;

static PyObject *empty_name, *exchange_api_name, *is_neg_name, *mark_written_name,
    *requires_grad_name, *zeros_name;

bool arrays_init(void) {
  empty_name = PyUnicode_InternFromString("empty");
  exchange_api_name = PyUnicode_InternFromString("exchange_api");
  is_neg_name = PyUnicode_InternFromString("is_neg");
  mark_written_name = PyUnicode_InternFromString("mark_written");
  requires_grad_name = PyUnicode_InternFromString("requires_grad");
  zeros_name = PyUnicode_InternFromString("zeros");
  return empty_name && exchange_api_name && is_neg_name && mark_written_name &&
         requires_grad_name && zeros_name;
}

/* Drops a call's result, and says whether there was one. */
static bool succeeded(PyObject *result) {
  Py_XDECREF(result);
  return result != NULL;
}

static bool is_false(PyObject *result) {
  const bool answer = result == Py_False;
  Py_XDECREF(result);
  return answer;
}

static bool import_frameworks(void) {
  PyObject *module = PyImport_ImportModule("fulmen._core.frameworks");
  if (!module)
    return false;
  find_framework = PyObject_GetAttrString(module, "find");
  frameworks_by_type = find_framework ? PyObject_GetAttrString(module, "BY_TYPE") : NULL;
  Py_DECREF(module);
  return frameworks_by_type != NULL;
}

static PyObject *framework_of(const char *name, PyObject *array) {
  if (!frameworks_by_type && !import_frameworks())
    return NULL;
  PyObject *framework = PyDict_GetItem(frameworks_by_type, (PyObject *)Py_TYPE(array));
  if (framework)
    return framework;
  framework = PyObject_CallFunction(find_framework, "sO", name, array);
  return succeeded(framework) ? framework : NULL;
}

static bool settle_in(array_home *home, const char *name, PyObject *array, PyObject *framework) {
  *home = (array_home){.first_name = name, .first = array, .framework = framework};
  PyObject *capsule = PyObject_GetAttr(framework, exchange_api_name);
  if (capsule && capsule != Py_None)
    home->exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
  Py_XDECREF(capsule);
  if (home->exchange && (home->exchange->header.version.major != DLPACK_MAJOR_VERSION ||
                         !home->exchange->dltensor_from_py_object_no_sync))
    PyErr_Format(PyExc_TypeError, "%s: expected DLPack %d's exchange API, which this %S lacks",
                 name, DLPACK_MAJOR_VERSION, framework);
  return !PyErr_Occurred();
}

static bool check_ndim(const char *name, Py_ssize_t ndim) {
  if (ndim > FM_MAX_DIMS)
    PyErr_Format(PyExc_ValueError, "%s: expected at most %d dimensions, got %zd", name, FM_MAX_DIMS,
                 ndim);
  return ndim <= FM_MAX_DIMS;
}

static bool read_integers(const char *name, PyObject *tuple, int32_t count, int64_t *values) {
  for (int32_t d = 0; d < count; d++) {
    PyObject *item = PyTuple_GetItem(tuple, d);
    /* Sizes are tensors under torch.jit.trace, which would record our allocations but no work. */
    if (item && !PyLong_Check(item))
      PyErr_Format(PyExc_TypeError, "%s: got a traced shape, but Fulmen cannot be traced", name);
    values[d] = item && PyLong_Check(item) ? PyLong_AsLongLong(item) : -1;
    if (values[d] == -1 && PyErr_Occurred())
      return false;
  }
  return true;
}

bool array_read_shape(const char *name, PyObject *shape, fm_tensor *view) {
  const Py_ssize_t ndim = PyTuple_Size(shape);
  if (ndim < 0 || !check_ndim(name, ndim))
    return false;
  view->ndim = (int32_t)ndim;
  return read_integers(name, shape, view->ndim, view->shape);
}

static bool view_by_description(const array_home *home, const char *name, PyObject *array,
                                bool written, fm_tensor *view) {
  PyObject *description = PyObject_CallMethod(home->framework, "describe", "sOO", name, array,
                                              written ? Py_True : Py_False);
  PyObject *address = NULL;
  PyObject *shape = NULL;
  PyObject *strides = NULL;
  const bool ok = description &&
                  PyArg_ParseTuple(description, "OiOO", &address, &view->dtype, &shape, &strides) &&
                  array_read_shape(name, shape, view) &&
                  read_integers(name, strides, view->ndim, view->strides);
  if (ok)
    view->data = PyLong_AsVoidPtr(address);
  Py_XDECREF(description);
  return ok;
}

static fm_dtype dtype_of(DLDataType type) {
  static const uint8_t codes[] = {[FM_F32] = kDLFloat,
                                  [FM_BF16] = kDLBfloat,
                                  [FM_F16] = kDLFloat,
                                  [FM_E4M3] = kDLFloat8_e4m3fn,
                                  [FM_I32] = kDLInt,
                                  [FM_U8] = kDLUInt,
                                  [FM_E5M2] = kDLFloat8_e5m2,
                                  [FM_E4M3_FNUZ] = kDLFloat8_e4m3fnuz,
                                  [FM_E5M2_FNUZ] = kDLFloat8_e5m2fnuz,
                                  [FM_I8] = kDLInt,
                                  [FM_I64] = kDLInt};
  /* The library takes ue8m0 scales and pairs of FP4 as bytes. */
  if ((type.code == kDLFloat8_e8m0fnu && type.lanes == 1) ||
      (type.code == kDLFloat4_e2m1fn && type.lanes == 2))
    return FM_U8;
  for (fm_dtype dtype = FM_F32; (size_t)dtype < sizeof codes; dtype++)
    if (type.code == codes[dtype] && type.lanes == 1 && type.bits == 8 * fm_dtype_size(dtype))
      return dtype;
  return FM_DTYPE_NONE;
}

static bool is_gpu(DLDevice device) {
  return device.device_type == kDLCUDA || device.device_type == kDLROCM;
}

static bool check_device(array_home *home, const char *name, PyObject *array, DLDevice device) {
  const fm_device_type type = !is_gpu(device)                 ? FM_DEVICE_CPU
                              : device.device_type == kDLROCM ? FM_DEVICE_HIP
                                                              : FM_DEVICE_CUDA;
  const int32_t index = is_gpu(device) ? device.device_id : 0;
  if (array == home->first) {
    home->device_type = type;
    home->device_index = index;
  }
  if (type == home->device_type && index == home->device_index)
    return true;
  return succeeded(PyObject_CallMethod(home->framework, "refuse_device", "sOsO", name, array,
                                       home->first_name, home->first));
}

/* The exchange ignores both gradients and lazy negation. */
static bool check_plain(const array_home *home, const char *name, PyObject *array) {
  const bool plain = is_false(PyObject_GetAttr(array, requires_grad_name)) &&
                     is_false(PyObject_CallMethodObjArgs(array, is_neg_name, NULL));
  return plain || (!PyErr_Occurred() &&
                   succeeded(PyObject_CallMethod(home->framework, "check", "sO", name, array)));
}

static bool view_by_exchange(array_home *home, const char *name, PyObject *array, fm_tensor *view) {
  DLTensor tensor;
  if (home->exchange->dltensor_from_py_object_no_sync(array, &tensor) == 0 &&
      (tensor.device.device_type == kDLCPU || is_gpu(tensor.device)))
    view->dtype = dtype_of(tensor.dtype);
  if (view->dtype == FM_DTYPE_NONE) {
    PyErr_Clear(); /* PyTorch's own message is a C++ backtrace */
    return succeeded(PyObject_CallMethod(home->framework, "refuse", "sO", name, array));
  }
  if (!check_ndim(name, tensor.ndim))
    return false;
  view->data = tensor.data ? (char *)tensor.data + tensor.byte_offset : NULL;
  view->ndim = tensor.ndim;
  for (int d = 0; d < tensor.ndim; d++) {
    view->shape[d] = tensor.shape[d];
    view->strides[d] = tensor.strides[d];
  }
  return check_device(home, name, array, tensor.device);
}

static bool view_array(array_home *home, const char *name, PyObject *array, bool written,
                       bool is_new, fm_tensor *view) {
  PyObject *framework = framework_of(name, array);
  if (!framework || (!home->first && !settle_in(home, name, array, framework)))
    return false;
  if (framework != home->framework) {
    PyErr_Format(PyExc_TypeError, "%s: expected a %S like %s, got a %S", name, home->framework,
                 home->first_name, framework);
    return false;
  }
  /* Without the flag, a broadcast scalar's zero strides would mean row-major. */
  *view = (fm_tensor){.flags = FM_TENSOR_EXACT_STRIDES};
  if (!home->exchange)
    return view_by_description(home, name, array, written, view);
  return (is_new || check_plain(home, name, array)) && view_by_exchange(home, name, array, view);
}

bool array_view(array_home *home, const char *name, PyObject *array, bool written,
                fm_tensor *view) {
  return view_array(home, name, array, written, false, view);
}

/* DLPack's allocator is faster, but record_stream silently ignores the tensors that it gives. */
PyObject *array_allocate(array_home *home, const char *name, PyObject *dtype, PyObject *shape,
                         bool zeroed, fm_tensor *view) {
  PyObject *method = zeroed ? zeros_name : empty_name;
  PyObject *array =
      PyObject_CallMethodObjArgs(home->framework, method, home->first, dtype, shape, NULL);
  if (array && !view_array(home, name, array, true, true, view))
    Py_CLEAR(array);
  return array;
}

bool array_mark_written(const array_home *home, PyObject *array) {
  return succeeded(PyObject_CallMethodObjArgs(home->framework, mark_written_name, array, NULL));
}

bool array_fill_context(const array_home *home, fm_context *context) {
  context->device_type = home->device_type;
  context->device_index = home->device_index;
  const DLDeviceType gpu = home->device_type == FM_DEVICE_HIP ? kDLROCM : kDLCUDA;
  return home->device_type == FM_DEVICE_CPU ||
         home->exchange->current_work_stream(gpu, home->device_index, &context->stream) == 0;
}
