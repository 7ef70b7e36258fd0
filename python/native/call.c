#include "call.h"

#include "operations.h"

#include <string.h>

enum { LEADING_VALUES = 3 };

typedef struct output {
  const char *name;
  fm_tensor *view;
  PyObject *given, *dtype, *shape, *zeroed; /* borrowed */
} output;

typedef struct call {
  const operation *operation;
  any_args args;
  fm_context context;
  array_home home;
  output outputs[MAX_FIELDS];
  int output_count;
} call;

_Atomic int64_t call_max_sms;

bool call_check_status(fm_status status) {
  if (status == FM_OK)
    return true;
  const bool refused = status == FM_INVALID_ARGUMENT || status == FM_UNSUPPORTED;
  PyErr_SetString(refused ? PyExc_ValueError : PyExc_RuntimeError, fm_last_error());
  return false;
}

/* An output that is yet to be allocated has no data, which the library's queries accept. */
static bool read_output(call *c, const char *name, PyObject *request, fm_tensor *view) {
  output *out = &c->outputs[c->output_count++];
  *out = (output){.name = name, .view = view};
  if (!PyArg_UnpackTuple(request, name, 3, 4, &out->given, &out->dtype, &out->shape,
                         &out->zeroed) ||
      !array_read_shape(name, out->shape, view))
    return false;
  view->dtype = (fm_dtype)PyLong_AsLong(out->dtype);
  return out->given == Py_None || array_view(&c->home, name, out->given, true, view);
}

/* The library takes sizes such as topk from its outputs, so it cannot see the two disagree. */
static bool check_given_shape(const output *out) {
  fm_tensor wanted = {0};
  if (out->given == Py_None)
    return true;
  if (!array_read_shape(out->name, out->shape, &wanted))
    return false;
  if (memcmp(out->view->shape, wanted.shape, sizeof wanted.shape) == 0)
    return true;
  PyObject *shape = PyObject_GetAttrString(out->given, "shape");
  if (shape)
    PyErr_Format(PyExc_ValueError, "out: expected %s of shape %S, got %S", out->name, out->shape,
                 shape);
  Py_XDECREF(shape);
  return false;
}

static bool read_field(call *c, const field *f, PyObject *value) {
  if (value == Py_None && c->home.first)
    return true;
  void *member = (char *)&c->args + f->offset;
  switch (f->kind) {
  case FIELD_INPUT:
    return array_view(&c->home, f->name, value, false, member);
  case FIELD_OUTPUT:
    return read_output(c, f->name, value, member);
  case FIELD_INT32:
    return PyArg_Parse(value, "i", (int *)member);
  case FIELD_INT64:
    *(int64_t *)member = PyLong_AsLongLong(value);
    break;
  case FIELD_DOUBLE:
    *(double *)member = PyFloat_AsDouble(value);
    break;
  case FIELD_TEXT:
    return PyArg_Parse(value, "s", (const char **)member);
  case FIELD_GROUP:
    *(fm_group **)member = PyLong_AsVoidPtr(value);
    break;
  }
  return !PyErr_Occurred();
}

static const operation *find_operation(PyObject *const *values, Py_ssize_t count) {
  const Py_ssize_t fields = count - LEADING_VALUES;
  const long index = fields > 0 && fields <= MAX_FIELDS ? PyLong_AsLong(values[0]) : -1;
  if (index >= 0 && index < operation_count && operations[index].fields[fields - 1].name &&
      !operations[index].fields[fields].name)
    return &operations[index];
  PyErr_SetString(PyExc_TypeError, "expected an operation and a value for each of its fields");
  return NULL;
}

/* Has the library check everything before any memory is allocated. */
static bool prepare(call *c, PyObject *const *values, Py_ssize_t count) {
  c->operation = find_operation(values, count);
  if (!c->operation)
    return false;
  memset(&c->args, 0, c->operation->struct_size);
  c->args.struct_size = c->operation->struct_size;
  c->context = (fm_context){.struct_size = sizeof c->context, .max_sms = call_max_sms};
  c->home = (array_home){0};
  c->output_count = 0;
  if (!PyArg_Parse(values[1], "i", &c->context.backend) ||
      !PyArg_Parse(values[2], "i", &c->context.threads))
    return false;
  for (Py_ssize_t i = LEADING_VALUES; i < count; i++)
    if (!read_field(c, &c->operation->fields[i - LEADING_VALUES], values[i]))
      return false;
  if (!array_fill_context(&c->home, &c->context) ||
      !call_check_status(
          c->operation->workspace(&c->args, &c->context, &c->context.workspace_bytes)))
    return false;
  for (int i = 0; i < c->output_count; i++)
    if (!check_given_shape(&c->outputs[i]))
      return false;
  return true;
}

static PyObject *allocate(call *c, const output *out) {
  return array_allocate(&c->home, out->name, out->dtype, out->shape, out->zeroed == Py_True,
                        out->view);
}

static PyObject *gather_outputs(call *c) {
  PyObject *results = PyTuple_New(c->output_count);
  for (int i = 0; results && i < c->output_count; i++) {
    const output *out = &c->outputs[i];
    PyObject *array = out->given == Py_None ? allocate(c, out) : Py_NewRef(out->given);
    if (!array || PyTuple_SetItem(results, i, array) < 0)
      Py_CLEAR(results);
  }
  return results;
}

/* Returns the array that owns the context's workspace, or None if it needs none. */
static PyObject *allocate_workspace(call *c) {
  if (c->context.workspace_bytes == 0)
    return Py_NewRef(Py_None);
  const size_t words = (c->context.workspace_bytes + sizeof(int32_t) - 1) / sizeof(int32_t);
  fm_tensor view = {0};
  const output scratch = {.name = "workspace",
                          .view = &view,
                          .dtype = PyLong_FromLong(FM_I32),
                          .shape = Py_BuildValue("(n)", (Py_ssize_t)words)};
  PyObject *array = scratch.dtype && scratch.shape ? allocate(c, &scratch) : NULL;
  Py_XDECREF(scratch.dtype);
  Py_XDECREF(scratch.shape);
  c->context.workspace = view.data;
  return array;
}

/* Runs Python's signal handlers, and stops the call if one raises, as Ctrl-C's does. */
static int32_t is_interrupted(void *thread) {
  PyEval_RestoreThread(*(PyThreadState **)thread);
  const bool raised = PyErr_CheckSignals() < 0;
  *(PyThreadState **)thread = PyEval_SaveThread();
  return raised;
}

static bool execute(call *c) {
  PyObject *workspace = allocate_workspace(c);
  if (!workspace)
    return false;
  PyThreadState *thread = PyEval_SaveThread();
  c->context.interrupted = is_interrupted;
  c->context.user = (void *)&thread;
  const fm_status status = c->operation->run(&c->args, &c->context);
  PyEval_RestoreThread(thread);
  /* The GPU may still be using it, but PyTorch reuses a block only on the stream it came from. */
  Py_DECREF(workspace);
  if (status == FM_INTERRUPTED || !call_check_status(status))
    return false;
  for (int i = 0; i < c->output_count; i++)
    if (c->outputs[i].given != Py_None && !array_mark_written(&c->home, c->outputs[i].given))
      return false;
  return true;
}

PyObject *call_run(PyObject *module, PyObject *const *values, Py_ssize_t count) {
  (void)module;
  call c;
  PyObject *results = prepare(&c, values, count) ? gather_outputs(&c) : NULL;
  if (!results)
    return NULL;
  PyObject *result = NULL;
  if (execute(&c))
    result = Py_NewRef(c.output_count == 1 ? PyTuple_GetItem(results, 0) : results);
  Py_DECREF(results);
  return result;
}

PyObject *call_plan(PyObject *module, PyObject *const *values, Py_ssize_t count) {
  (void)module;
  call c;
  const char *kernel = NULL;
  if (!prepare(&c, values, count) ||
      !call_check_status(c.operation->kernel(&c.args, &c.context, &kernel)))
    return NULL;
  return Py_BuildValue("sn", kernel, (Py_ssize_t)c.context.workspace_bytes);
}
