/* Checks a contraction, and makes a product and a reduction of it. */
#include "tensor/product.h"
#include "tensor/reduce.h"

#include <fulmen/contract.h>
#include <inttypes.h>
#include <stdlib.h>

enum { A, B, OUT, TERMS };

typedef struct contraction {
  fm_tensor_product product;
  fm_reduce_problem rows;
  bool reduces;
} contraction;

/* A tensor's part of the equation. */
typedef struct term {
  const char *name;
  char letters[FM_MAX_DIMS + 1];
  fm_tensor tensor;
  int mode_of[FM_MAX_DIMS];
} term;

static fm_status read_equation(const char *equation, term terms[TERMS]) {
  static const char *const ends[] = {",", "->", ""};
  const char *at = equation ? equation : "";
  for (int i = 0; i < TERMS; i++) {
    const size_t count = strspn(at, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ");
    if (!count || count > FM_MAX_DIMS ||
        strncmp(at + count, ends[i], strlen(ends[i]) + (i == OUT)) != 0)
      return fm_fail(FM_INVALID_ARGUMENT,
                     "equation: expected one like \"mk,nk->mn\", with 1 to 8 letters for each "
                     "tensor, got \"%.40s\"",
                     equation ? equation : "");
    memcpy(terms[i].letters, at, count);
    at += count + strlen(ends[i]);
  }
  return FM_OK;
}

/* A bit for each term that has the letter. */
static int holders_of(char letter, const term terms[TERMS]) {
  int holders = 0;
  for (int i = 0; i < TERMS; i++)
    holders |= (strchr(terms[i].letters, letter) != NULL) << i;
  return holders;
}

static fm_status check_letters(const term terms[TERMS], int i) {
  const term *own = &terms[i];
  for (const char *letter = own->letters; *letter; letter++)
    if (strchr(letter + 1, *letter) || holders_of(*letter, terms) == 1 << i)
      return fm_fail(
          FM_INVALID_ARGUMENT,
          "equation: expected each letter once in two or three of the tensors, got '%c' %s %s",
          *letter, strchr(letter + 1, *letter) ? "twice in" : "only in", own->name);
  if (own->tensor.ndim != (int)strlen(own->letters))
    return fm_fail(FM_INVALID_ARGUMENT, "%s: expected the dimensions \"%s\", got %d", own->name,
                   own->letters, own->tensor.ndim);
  return FM_OK;
}

static fm_status add_letter(term terms[TERMS], const term *source, int d, int group,
                            fm_modes *modes) {
  const char letter = source->letters[d];
  const int64_t size = source->tensor.shape[d];
  const int mode = fm_add_mode(modes, group, size);
  for (term *x = terms; x < terms + TERMS; x++) {
    const char *found = strchr(x->letters, letter);
    if (!found)
      continue;
    x->mode_of[found - x->letters] = mode;
    if (x->tensor.shape[found - x->letters] != size)
      return fm_fail(FM_INVALID_ARGUMENT, "%s: expected %c = %" PRId64 " as in %s, got %" PRId64,
                     x->name, letter, size, source->name, x->tensor.shape[found - x->letters]);
  }
  return FM_OK;
}

/* Kernels write along the columns, so the right operand is the one with out's densest dimension. */
static int left_term(const term terms[TERMS]) {
  const fm_tensor *out = &terms[OUT].tensor;
  int densest = out->ndim - 1;
  for (int d = 0; d < out->ndim; d++)
    if (out->strides[d] &&
        (!out->strides[densest] || llabs(out->strides[d]) < llabs(out->strides[densest])))
      densest = d;
  return strchr(terms[B].letters, terms[OUT].letters[densest]) ? A : B;
}

static fm_status add_modes(term terms[TERMS], int left, fm_modes *modes) {
  const int holders[] = {[FM_BATCH] = 1 << A | 1 << B | 1 << OUT,
                         [FM_ROWS] = 1 << left | 1 << OUT,
                         [FM_COLUMNS] = 1 << (A + B - left) | 1 << OUT,
                         [FM_DEPTH] = 1 << A | 1 << B};
  for (int group = 0; group < FM_MODE_GROUPS; group++) {
    const term *source = &terms[holders[group] & 1 << A ? A : B];
    for (int d = 0; d < source->tensor.ndim; d++)
      if (holders_of(source->letters[d], terms) == holders[group])
        FM_TRY(add_letter(terms, source, d, group, modes));
  }
  return FM_OK;
}

static fm_status check_operands(const fm_contract_args *args, fm_checker *checker,
                                const term terms[TERMS], int left, fm_tensor_product *p) {
  static const char *const names[2][2] = {{"a_addend", "a_multiplier"},
                                          {"b_addend", "b_multiplier"}};
  const fm_tensor *const extras[2][2] = {{&args->a_addend, &args->a_multiplier},
                                         {&args->b_addend, &args->b_multiplier}};
  for (int i = A; i <= B; i++) {
    const term *x = &terms[i];
    fm_strided *own = &p->tensors[i == left ? FM_LEFT : FM_RIGHT];
    own[0] = fm_strided_from(&x->tensor, x->mode_of, x->tensor.ndim);
    for (int j = 0; j < 2; j++)
      FM_TRY(fm_check_broadcast(checker, names[i][j], extras[i][j], &x->tensor, x->mode_of,
                                &own[1 + j]));
  }
  return FM_OK;
}

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_contract_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_contract_args, equation)));
  term terms[TERMS] = {{.name = "a"}, {.name = "b"}, {.name = "out"}};
  const fm_tensor *const tensors[] = {&args.a, &args.b, &args.out};
  FM_TRY(read_equation(args.equation, terms));
  for (int i = 0; i < TERMS; i++) {
    FM_TRY(fm_check_any_shape(checker, terms[i].name, tensors[i], FM_ELEMENT_TYPES,
                              i == OUT ? FM_OUTPUT : 0, &terms[i].tensor));
    FM_TRY(check_letters(terms, i));
  }
  contraction *c = problem;
  const fm_tensor *out = &terms[OUT].tensor;
  const int left = left_term(terms);
  fm_begin_product(args.a.dtype, args.b.dtype, &c->product);
  FM_TRY(add_modes(terms, left, &c->product.modes));
  FM_TRY(check_operands(&args, checker, terms, left, &c->product));
  FM_TRY(fm_check_epilogue(checker, FM_EPILOGUE_NAMES("epilogue"), &args.epilogue, out,
                           terms[OUT].mode_of, &c->product));
  FM_TRY(fm_finish_product(&c->product));
  c->reduces = fm_wants_reductions(&args.rows);
  if (!c->reduces)
    return FM_OK;
  if (!(FM_TYPE(out->dtype) & FM_WIDE_FLOATS))
    return fm_fail(FM_INVALID_ARGUMENT,
                   "out: expected f32, bf16 or f16 with row reductions, got %s",
                   fm_dtype_name(out->dtype));
  static const char *const names[] = {"rows.sum", "rows.mean",    "rows.max",
                                      "rows.min", "rows.squares", "reducing out"};
  return fm_check_reductions(checker, names, &args.rows, out, (int64_t)1 << (out->ndim - 1),
                             &c->rows);
}

static const fm_kernel *reducer(const contraction *c, const fm_exec *exec) {
  fm_exec portable = *exec;
  if (exec->context.device_type != FM_DEVICE_CPU)
    portable.backends = 1u << FM_BACKEND_GPU;
  return fm_choose_kernel(fm_reduce_kernels, &c->rows, &portable);
}

/* The product and the reduction reuse one workspace. */
static size_t workspace(const void *problem, const fm_exec *exec) {
  const contraction *c = problem;
  const size_t product = fm_product_workspace(&c->product, exec);
  const fm_kernel *rows = c->reduces ? reducer(c, exec) : NULL;
  return (size_t)fm_max((int64_t)product,
                        rows && rows->workspace ? (int64_t)rows->workspace(&c->rows, exec) : 0);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const contraction *c = problem;
  FM_TRY(fm_run_product(&c->product, exec));
  return c->reduces ? reducer(c, exec)->run(&c->rows, exec) : FM_OK;
}

static const fm_kernel *const kernels[] =
    FM_COMPOSED_KERNELS("contract", fm_product_sm90_cannot_implement, workspace, run);
static const fm_operation contract = {"fm_contract", check, kernels};

fm_status fm_contract(const fm_contract_args *args, const fm_context *context) {
  contraction problem;
  return fm_dispatch_run(&contract, args, context, &problem);
}

fm_status fm_contract_workspace(const fm_contract_args *args, const fm_context *context,
                                size_t *bytes) {
  contraction problem;
  return fm_dispatch_workspace(&contract, args, context, &problem, bytes);
}

fm_status fm_contract_kernel(const fm_contract_args *args, const fm_context *context,
                             const char **name) {
  contraction problem;
  return fm_dispatch_kernel(&contract, args, context, &problem, name);
}
