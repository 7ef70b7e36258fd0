/* Python arrays as fm_tensors. Only the common case is handled here: what is particular to a
 * framework, and the wording of its refusals, is in fulmen/_core/frameworks.py.
 *
 * A function that returns false or NULL has set a Python exception. */
#ifndef FM_PYTHON_ARRAYS_H
#define FM_PYTHON_ARRAYS_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <dlpack/dlpack.h>
#include <fulmen.h>
#include <stdbool.h>

/* What all the arrays of a call have in common. The first array fills in a zeroed one. */
typedef struct array_home {
  const char *first_name;
  PyObject *first;                   /* borrowed */
  PyObject *framework;               /* borrowed: frameworks are never freed */
  const DLPackExchangeAPI *exchange; /* NULL if the framework describes its arrays in Python */
  fm_device_type device_type;
  int32_t device_index;
} array_home;

bool arrays_init(void);

/* Views `array` without copying, provided that it lives in `home`. */
bool array_view(array_home *home, const char *name, PyObject *array, bool written, fm_tensor *view);

/* Sets the view's ndim and shape from a tuple of integers. */
bool array_read_shape(const char *name, PyObject *shape, fm_tensor *view);

/* A new array from the framework's allocator, and its view; `dtype` is an fm_dtype. */
PyObject *array_allocate(array_home *home, const char *name, PyObject *dtype, PyObject *shape,
                         bool zeroed, fm_tensor *view);

/* Tells the framework that an array of the caller's was modified. */
bool array_mark_written(const array_home *home, PyObject *array);

/* Sets the context's device and the framework's current stream on it. */
bool array_fill_context(const array_home *home, fm_context *context);

#endif
