/* Builds the training operations' arguments. */
#include "fixture.h"

#include "attention/sparse/fixture.h"

static fm_tensor eighths(fm_tensor tensor) {
  fill_normal(&tensor);
  for (int64_t i = 0; i < element_count(&tensor); i++)
    set(&tensor, i, round(8 * get(&tensor, i)) / 8);
  return tensor;
}

static fm_tensor normal(fm_tensor tensor) {
  fill_normal(&tensor);
  return tensor;
}

static void add_ranges(fm_indexer_backward_args *args, train_shape s, range_pattern ranges) {
  args->starts = TENSOR(FM_I32, s.queries);
  args->ends = TENSOR(FM_I32, s.queries);
  const int64_t edges[][2] = {{INT32_MIN, INT32_MAX}, {5, 5}, {9, 2}, {s.keys - 1, s.keys + 1}};
  for (int t = 0; t < s.queries; t++) {
    const int64_t start = t < COUNT(edges) ? edges[t][0] : random_between(-2, s.keys / 2);
    const int64_t end = t < COUNT(edges) ? edges[t][1] : random_between(s.keys / 3, s.keys + 2);
    set(&args->starts, t, ranges == CAUSAL ? 0 : (double)start);
    set(&args->ends, t, (double)(ranges == CAUSAL ? s.keys - s.queries + t + 1 : end));
  }
}

fm_indexer_backward_args backward_args(train_shape s, range_pattern ranges) {
  const int columns = s.listed == NO_LIST ? s.keys : s.listed;
  fm_indexer_backward_args args = {.struct_size = sizeof args,
                                   .q = eighths(TENSOR(FM_BF16, s.queries, s.heads, s.dim)),
                                   .k = eighths(TENSOR(FM_BF16, s.keys, s.dim)),
                                   .weights = normal(TENSOR(FM_F32, s.queries, s.heads)),
                                   .grad_scores = normal(TENSOR(FM_F32, s.queries, columns)),
                                   .grad_q = TENSOR(FM_BF16, s.queries, s.heads, s.dim),
                                   .grad_k = TENSOR(FM_BF16, s.keys, s.dim),
                                   .grad_weights = TENSOR(FM_F32, s.queries, s.heads),
                                   .deterministic = 1};
  if (ranges != NO_RANGES)
    add_ranges(&args, s, ranges);
  if (s.listed != NO_LIST) {
    args.indices = TENSOR(FM_I32, s.queries, s.listed);
    fill_integers(&args.indices, -1 - s.keys / 16, s.keys + s.keys / 16);
    /* Duplicates agree in sign, as in training. Otherwise nothing but rounding might be left. */
    for (int64_t i = 0; i < element_count(&args.indices); i++)
      set(&args.grad_scores, i,
          fabs(get(&args.grad_scores, i)) *
              (((int64_t)get(&args.indices, i) + i / s.listed) % 2 ? 1 : -1));
  }
  return args;
}

fm_indexer_selected_args selected_args(const fm_indexer_backward_args *of) {
  return (fm_indexer_selected_args){sizeof(fm_indexer_selected_args),
                                    of->q,
                                    of->k,
                                    of->weights,
                                    of->starts,
                                    of->ends,
                                    of->indices,
                                    tensor_new(FM_F32, 2, of->indices.shape)};
}

fm_indexer_loss_args loss_args(train_shape s, range_pattern ranges, teacher_shape teacher) {
  const fm_indexer_backward_args b = backward_args(s, ranges);
  for (int64_t i = 0; i < element_count(&b.weights); i++)
    set(&b.weights, i, get(&b.weights, i) / sqrt(s.heads * s.dim));
  const fm_indexer_loss_args args = {
      sizeof args,
      b.q,
      b.k,
      b.weights,
      b.starts,
      b.ends,
      b.indices,
      .attention_q = normal(TENSOR(FM_BF16, s.queries, teacher.heads, teacher.dim)),
      .attention_k = normal(teacher.groups ? TENSOR(FM_BF16, s.keys, teacher.groups, teacher.dim)
                                           : TENSOR(FM_BF16, s.keys, teacher.dim)),
      .attention_lse = TENSOR(FM_F32, s.queries, teacher.heads),
      .grad_loss = normal(TENSOR(FM_F32, s.queries)),
      .loss = TENSOR(FM_F32, s.queries),
      .grad_q = b.grad_q,
      .grad_k = b.grad_k,
      .grad_weights = b.grad_weights,
      .attention_scale = 1.5 / sqrt(teacher.dim),
      .deterministic = 1};
  fill_uniform(&args.attention_lse, 2, 5);
  for (int64_t i = 3; i < element_count(&args.attention_lse); i += 11)
    set(&args.attention_lse, i, -INFINITY);
  return args;
}

fm_attention_mass_args mass_args(const fm_indexer_loss_args *of) {
  const int64_t columns = is_present(&of->indices) ? of->indices.shape[1] : of->k.shape[0];
  return (fm_attention_mass_args){sizeof(fm_attention_mass_args),
                                  of->attention_q,
                                  of->attention_k,
                                  of->attention_lse,
                                  of->starts,
                                  of->ends,
                                  of->indices,
                                  TENSOR(FM_F32, of->q.shape[0], columns),
                                  of->attention_scale};
}

void run_forward(const fm_sparse_attention_backward_args *args) {
  const fm_sparse_attention_args forward = {sizeof forward, args->q,       args->kv,
                                            args->indices,  args->lengths, args->sink,
                                            args->out,      args->lse,     .scale = args->scale};
  fm_context context = {.struct_size = sizeof context};
  EXPECT_OK(fm_sparse_attention_workspace(&forward, &context, &context.workspace_bytes));
  context.workspace = scope_alloc(context.workspace_bytes);
  EXPECT_OK(fm_sparse_attention(&forward, &context));
}

fm_sparse_attention_backward_args attention_backward_args(train_shape s, int value_dim) {
  fm_sparse_attention_args f =
      sparse_args((sparse_shape){s.queries, s.keys, s.heads, s.dim, value_dim, s.listed});
  add_masks_and_sink(&f);
  const fm_sparse_attention_backward_args args = {sizeof args,
                                                  f.q,
                                                  f.kv,
                                                  f.indices,
                                                  f.lengths,
                                                  f.sink,
                                                  f.out,
                                                  f.lse,
                                                  .grad_out = normal(tensor_copy(&f.out)),
                                                  .grad_lse = normal(tensor_copy(&f.lse)),
                                                  .grad_q = tensor_copy(&f.q),
                                                  .grad_kv = tensor_copy(&f.kv),
                                                  .grad_sink = tensor_copy(&f.sink),
                                                  .scale = f.scale,
                                                  .deterministic = 1};
  run_forward(&args);
  return args;
}

int64_t key_in(const fm_indexer_backward_args *args, int64_t t, int64_t column) {
  const double keys = (double)args->k.shape[0];
  const double s = get_or(&args->indices, t * args->indices.shape[1] + column, (double)column);
  const bool counts =
      s >= fmax(get_or(&args->starts, t, 0), 0) && s < fmin(get_or(&args->ends, t, keys), keys);
  return counts ? (int64_t)s : -1;
}

void add_to_run(truth sums, int64_t run, int64_t width, double factor, const double *row,
                int64_t length) {
  for (int64_t d = 0; d < length; d++)
    sums.values[run * width + d] += factor * row[d];
  sums.typical[run] = sqrt(sums.typical[run] * sums.typical[run] + factor * factor);
}
