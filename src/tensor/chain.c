/* Two products, with what lies between them in the workspace, some of the batch or of the rows at a
 * time. */
#include "core/arena.h"
#include "tensor/product.h"

#include <fulmen/contract.h>

enum { PIECE_BYTES = 32 << 20, LEAST_ROWS = 256, ROW_ALIGNMENT = 8 };
/* Each product has one mode in each group, with the group's number. */
static const int left_modes[] = {FM_BATCH, FM_ROWS, FM_DEPTH};
static const int right_modes[] = {FM_BATCH, FM_DEPTH, FM_COLUMNS};
static const int result_modes[] = {FM_BATCH, FM_ROWS, FM_COLUMNS};

typedef struct chain {
  fm_tensor_product steps[2]; /* without the tensor between them */
} chain;

static fm_status check_step(fm_checker *checker, const fm_tensor *left, const fm_tensor *right,
                            const fm_tensor *result, const char *const *names,
                            const fm_epilogue *epilogue, fm_tensor_product *p) {
  fm_begin_product(left->dtype, right->dtype, p);
  for (int group = 0; group < FM_DEPTH; group++)
    fm_add_mode(&p->modes, group, result->shape[group]);
  fm_add_mode(&p->modes, FM_DEPTH, left->shape[2]);
  p->tensors[FM_LEFT] = fm_strided_from(left, left_modes, 3);
  p->tensors[FM_RIGHT] = fm_strided_from(right, right_modes, 3);
  FM_TRY(fm_check_epilogue(checker, names, epilogue, result, result_modes, p));
  fm_tensor_product whole = *p;
  return fm_finish_product(&whole);
}

static fm_tensor tensor_of(const fm_view *view, const fm_tensor *given) {
  fm_tensor x = *given;
  memcpy(x.strides, view->stride, sizeof view->stride);
  return x;
}

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_chained_matmul_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_chained_matmul_args, epilogue)));
  fm_dim b = FM_DIM("B", 0, FM_MAX_ROWS);
  fm_dim m = FM_DIM("M", 0, FM_MAX_ROWS);
  fm_dim k = FM_DIM("K", 0, FM_MAX_ROWS);
  fm_dim n = FM_DIM("N", 0, FM_MAX_ROWS);
  fm_dim o = FM_DIM("O", 0, FM_MAX_ROWS);
  fm_view views[4];
  const fm_tensor_rule rules[] = {
      {"a", &args.a, &views[0], FM_ELEMENT_TYPES, 0, {&b, &m, &k}},
      {"b", &args.b, &views[1], FM_ELEMENT_TYPES, 0, {&b, &k, &n}},
      {"c", &args.c, &views[2], FM_ELEMENT_TYPES, 0, {&b, &n, &o}},
      {"out", &args.out, &views[3], FM_ELEMENT_TYPES, FM_OUTPUT, {&b, &m, &o}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  fm_tensor x[FM_COUNT(rules)];
  for (size_t i = 0; i < FM_COUNT(rules); i++)
    x[i] = tensor_of(&views[i], rules[i].tensor);
  fm_tensor_product *steps = ((chain *)problem)->steps;
  fm_tensor hidden = {.ndim = 3, .shape = {b.size, m.size, n.size}};
  FM_TRY(check_step(checker, &x[0], &x[1], &hidden, FM_EPILOGUE_NAMES("hidden_epilogue"),
                    &args.hidden_epilogue, &steps[0]));
  hidden.dtype = steps[0].type;
  return check_step(checker, &hidden, &x[2], &x[3], FM_EPILOGUE_NAMES("epilogue"), &args.epilogue,
                    &steps[1]);
}

typedef struct plan {
  const chain *whole;
  int64_t size[2]; /* of a piece: its batch and its rows */
  fm_strided hidden;
  fm_exec exec; /* with the products' own workspace */
} plan;

static fm_tensor_product piece_of(const plan *call, int step, const int64_t first[2]) {
  fm_tensor_product p = call->whole->steps[step];
  for (int mode = FM_BATCH; mode <= FM_ROWS; mode++) {
    p.modes.size[mode] = fm_min(call->size[mode], p.modes.size[mode] - first[mode]);
    for (fm_strided *x = p.tensors; x < p.tensors + FM_PRODUCT_TENSORS; x++)
      if (x->data)
        x->data =
            (char *)x->data + first[mode] * x->stride[mode] * (int64_t)fm_dtype_size(x->dtype);
  }
  fm_strided *hidden = &p.tensors[step ? FM_LEFT : FM_OUT];
  *hidden = call->hidden;
  hidden->stride[step ? FM_DEPTH : FM_COLUMNS] = 1;
  return p;
}

/* A smaller piece, on the same strides, never needs more workspace. */
static plan plan_of(const chain *whole, const fm_exec *exec, fm_arena *arena) {
  const int64_t *sizes = whole->steps[0].modes.size;
  const fm_dtype dtype = whole->steps[0].type;
  const int64_t pitch = fm_round_up(fm_max(sizes[FM_COLUMNS], 1), ROW_ALIGNMENT);
  const int64_t rows =
      fm_max(PIECE_BYTES / (pitch * (int64_t)fm_dtype_size(dtype)) / LEAST_ROWS, 1) * LEAST_ROWS;
  plan call = {whole,
               {fm_clamp(rows / sizes[FM_ROWS], 1, sizes[FM_BATCH]), fm_min(rows, sizes[FM_ROWS])},
               .exec = *exec};
  call.hidden =
      (fm_strided){fm_arena_take(arena, call.size[0] * call.size[1] * pitch, fm_dtype_size(dtype)),
                   {call.size[1] * pitch, pitch},
                   dtype};
  int64_t bytes = 0;
  for (int step = 0; step < 2; step++) {
    const fm_tensor_product piece = piece_of(&call, step, (int64_t[2]){0});
    bytes = fm_max(bytes, (int64_t)fm_product_workspace(&piece, exec));
  }
  call.exec.context.workspace = fm_arena_take(arena, bytes, 1);
  return call;
}

static size_t workspace(const void *problem, const fm_exec *exec) {
  fm_arena arena = {0};
  plan_of(problem, exec, &arena);
  return fm_arena_bytes(&arena);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  fm_arena arena = fm_arena_of(exec);
  const plan call = plan_of(problem, exec, &arena);
  const int64_t *sizes = call.whole->steps[0].modes.size;
  for (int64_t batch = 0; batch < sizes[FM_BATCH]; batch += call.size[FM_BATCH])
    for (int64_t row = 0; row < sizes[FM_ROWS]; row += call.size[FM_ROWS])
      for (int step = 0; step < 2; step++) {
        const fm_tensor_product piece = piece_of(&call, step, (int64_t[]){batch, row});
        FM_TRY(fm_run_product(&piece, &call.exec));
      }
  return FM_OK;
}

/* The second product is in fp32 whenever the first is. */
static const char *sm90_cannot_implement(const void *problem) {
  return fm_product_sm90_cannot_implement(&((const chain *)problem)->steps[1]);
}

static const fm_kernel *const kernels[] =
    FM_COMPOSED_KERNELS("chained_matmul", sm90_cannot_implement, workspace, run);
static const fm_operation chained = {"fm_chained_matmul", check, kernels};

fm_status fm_chained_matmul(const fm_chained_matmul_args *args, const fm_context *context) {
  chain problem;
  return fm_dispatch_run(&chained, args, context, &problem);
}

fm_status fm_chained_matmul_workspace(const fm_chained_matmul_args *args, const fm_context *context,
                                      size_t *bytes) {
  chain problem;
  return fm_dispatch_workspace(&chained, args, context, &problem, bytes);
}

fm_status fm_chained_matmul_kernel(const fm_chained_matmul_args *args, const fm_context *context,
                                   const char **name) {
  chain problem;
  return fm_dispatch_kernel(&chained, args, context, &problem, name);
}
