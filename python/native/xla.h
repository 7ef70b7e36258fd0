/* XLA's foreign function interface, for fulmen.jax. */
#ifndef FM_PYTHON_XLA_H
#define FM_PYTHON_XLA_H

#include <Python.h>
#include <stdbool.h>

/* Adds XLA_HANDLERS, a dictionary from each platform to its handler. It is empty in a build without
 * XLA's header. */
bool xla_add_handlers(PyObject *module);

#endif
