/* The functions of fulmen/group.h. A group travels as its address, which
 * fulmen/_ops/exchange/group.py owns. */
#ifndef FM_PYTHON_GROUP_H
#define FM_PYTHON_GROUP_H

#include "arrays.h"

PyObject *group_create(PyObject *module, PyObject *values);
PyObject *group_connect(PyObject *module, PyObject *values);
PyObject *group_failure(PyObject *module, PyObject *values);
PyObject *group_destroy(PyObject *module, PyObject *values);

#endif
