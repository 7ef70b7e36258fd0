/* Running or planning any operation. Both take (operation, backend, threads, *fields). An output
 * field is None if it is not wanted, or else (the caller's array or None, fm_dtype, shape), and
 * then True if a new array must start as zeros. */
#ifndef FM_PYTHON_CALL_H
#define FM_PYTHON_CALL_H

#include "arrays.h"

/* True for FM_OK; otherwise it raises the library's message. */
bool call_check_status(fm_status status);

/* Returns the outputs: a tuple, unless there is only one. */
PyObject *call_run(PyObject *module, PyObject *const *values, Py_ssize_t count);

/* Returns (kernel, workspace bytes), and allocates nothing. */
PyObject *call_plan(PyObject *module, PyObject *const *values, Py_ssize_t count);

/* The process's budget of SMs, which every call puts in its context. */
extern _Atomic int64_t call_max_sms;

#endif
