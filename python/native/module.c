/* fulmen._native; _native.pyi lists what it holds. */
#include "call.h"
#include "group.h"
#include "operations.h"
#include "xla.h"

static PyObject *version(PyObject *module, PyObject *unused) {
  (void)module, (void)unused;
  return PyUnicode_FromString(fm_version());
}

static PyObject *device_count(PyObject *module, PyObject *values) {
  (void)module;
  fm_device_type type = FM_DEVICE_CPU;
  return PyArg_ParseTuple(values, "i", &type) ? PyLong_FromLong(fm_device_count(type)) : NULL;
}

static PyObject *objection(PyObject *module, PyObject *values) {
  (void)module;
  fm_context context = {.struct_size = sizeof context};
  if (!PyArg_ParseTuple(values, "iii", &context.device_type, &context.device_index,
                        &context.backend))
    return NULL;
  return Py_BuildValue("z", fm_context_check(&context) == FM_OK ? NULL : fm_last_error());
}

static PyObject *get_max_sms(PyObject *module, PyObject *unused) {
  (void)module, (void)unused;
  return PyLong_FromLongLong(call_max_sms);
}

static PyObject *set_max_sms(PyObject *module, PyObject *values) {
  (void)module;
  long long count = 0;
  if (!PyArg_ParseTuple(values, "L", &count))
    return NULL;
  call_max_sms = count;
  return Py_NewRef(Py_None);
}

static const char *operation_name(int32_t index) {
  return index < operation_count ? operations[index].name : NULL;
}

static PyObject *fields(PyObject *module, PyObject *values) {
  static const char *const kinds[] = {[FIELD_INPUT] = "input",   [FIELD_OUTPUT] = "output",
                                      [FIELD_INT32] = "integer", [FIELD_INT64] = "integer",
                                      [FIELD_DOUBLE] = "real",   [FIELD_GROUP] = "group",
                                      [FIELD_TEXT] = "text"};
  (void)module;
  int index = 0;
  if (!PyArg_ParseTuple(values, "i", &index))
    return NULL;
  if (index < 0 || index >= operation_count)
    return PyErr_Format(PyExc_ValueError, "expected an operation, got %d", index);
  PyObject *pairs = PyList_New(0);
  for (const field *f = operations[index].fields; pairs && f->name; f++) {
    PyObject *pair = Py_BuildValue("ss", f->name, kinds[f->kind]);
    if (!pair || PyList_Append(pairs, pair) < 0)
      Py_CLEAR(pairs);
    Py_XDECREF(pair);
  }
  return pairs;
}

/* Adds a dictionary from each name to its number. */
static bool add_numbering(PyObject *module, const char *title, const char *(*name_of)(int32_t)) {
  PyObject *numbers = PyDict_New();
  bool ok = numbers != NULL;
  for (int32_t i = 0; ok && name_of(i); i++) {
    PyObject *number = PyLong_FromLong(i);
    ok = number && PyDict_SetItemString(numbers, name_of(i), number) == 0;
    Py_XDECREF(number);
  }
  ok = ok && PyModule_AddObjectRef(module, title, numbers) == 0;
  Py_XDECREF(numbers);
  return ok;
}

static PyMethodDef methods[] = {
    {"run", (PyCFunction)(void (*)(void))call_run, METH_FASTCALL, NULL},
    {"plan", (PyCFunction)(void (*)(void))call_plan, METH_FASTCALL, NULL},
    {"fields", fields, METH_VARARGS, NULL},
    {"version", version, METH_NOARGS, NULL},
    {"device_count", device_count, METH_VARARGS, NULL},
    {"objection", objection, METH_VARARGS, NULL},
    {"get_max_sms", get_max_sms, METH_NOARGS, NULL},
    {"set_max_sms", set_max_sms, METH_VARARGS, NULL},
    {"group_create", group_create, METH_VARARGS, NULL},
    {"group_connect", group_connect, METH_VARARGS, NULL},
    {"group_failure", group_failure, METH_VARARGS, NULL},
    {"group_destroy", group_destroy, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "fulmen._native", .m_size = -1,
                                 .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
  /* A build for no GPU gives its reasons as one for CUDA's would. */
  const fm_device_type gpu = fm_gpu_type() == FM_DEVICE_HIP ? FM_DEVICE_HIP : FM_DEVICE_CUDA;
  PyObject *module = PyModule_Create(&definition);
  if (module && !(arrays_init() && xla_add_handlers(module) &&
                  add_numbering(module, "BACKENDS", fm_backend_name) &&
                  add_numbering(module, "DTYPES", fm_dtype_name) &&
                  add_numbering(module, "OPERATIONS", operation_name) &&
                  PyModule_AddIntConstant(module, "CPU", FM_DEVICE_CPU) == 0 &&
                  PyModule_AddIntConstant(module, "GPU", gpu) == 0))
    Py_CLEAR(module);
  return module;
}
