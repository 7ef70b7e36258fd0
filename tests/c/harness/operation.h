/* What the harness knows of an operation. One listed in `operations` gets the tests in core/. */
#ifndef OPERATION_H
#define OPERATION_H

#include <fulmen.h>
#include <stdbool.h>

enum { MAX_FIELDS = 16 };

enum field_flags {
  OUTPUT = 1,
  OPTIONAL = 2,
  DENSE_ROWS = 4,   /* the last dimension must have stride 1 */
  PAGES = 8,        /* all under the first dimension is dense, and starts on a 4-byte boundary */
  OWN_ROWS = 16,    /* no other tensor shares the size of the first dimension */
  DENSE_IF_U8 = 32, /* DENSE_ROWS when it holds the scales of FP4 */
  KV_CACHE = 64,    /* in a format of kv_cache.h, whose rules it keeps in every layout */
  ONLY_I32 = 128,   /* it is not an index, which may also be i64 */
};

/* A tensor in an argument struct. */
typedef struct field {
  const char *name;
  size_t offset;
  int flags;
} field;

#define FIELD(args_type, name, flags) {#name, offsetof(args_type, name), flags}

typedef struct operation {
  const char *name;
  size_t args_size;
  size_t first_args_size; /* as first released, if the struct has grown since */
  fm_status (*run)(const void *args, const fm_context *context);
  fm_status (*workspace)(const void *args, const fm_context *context, size_t *bytes);
  fm_status (*kernel)(const void *args, const fm_context *context, const char **name);
  /* The header's rule for FM_BACKEND_SM90; NULL if the operation has no such kernel. */
  bool (*sm90_takes)(const void *args);
  /* Small arguments with every optional tensor: the same shapes each time, with new contents. */
  void *(*example)(void);
  field fields[MAX_FIELDS];
} operation;

/* Wraps an operation's three functions to take untyped arguments, for ENTRY_POINTS to name. */
#define WRAP_ENTRY_POINTS(op)                                                                     \
  static fm_status op##_run_any(const void *args, const fm_context *context) {                    \
    return op(args, context);                                                                     \
  }                                                                                               \
  static fm_status op##_workspace_any(const void *args, const fm_context *context, size_t *out) { \
    return op##_workspace(args, context, out);                                                    \
  }                                                                                               \
  static fm_status op##_kernel_any(const void *args, const fm_context *context,                   \
                                   const char **out) {                                            \
    return op##_kernel(args, context, out);                                                       \
  }

#define ENTRY_POINTS(op)                                            \
  .name = #op, .args_size = sizeof(op##_args), .run = op##_run_any, \
  .workspace = op##_workspace_any, .kernel = op##_kernel_any

// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares `f`
#define FOR_EACH_FIELD(f, op) for (const field *f = (op)->fields; (f)->name; (f)++)

static inline fm_tensor *tensor_in(const void *args, const field *f) {
  return (fm_tensor *)((const char *)args + f->offset);
}

extern const operation *const operations[]; /* ends with NULL */

#endif
