/* Builds sparse attention's arguments, and describes the operation to the harness. */
#include "fixture.h"

fm_sparse_attention_args sparse_args(sparse_shape shape) {
  const fm_sparse_attention_args args = {
      .struct_size = sizeof args,
      .q = TENSOR(FM_BF16, shape.queries, shape.heads, shape.dim),
      .kv = TENSOR(FM_BF16, shape.keys, shape.dim),
      .indices = TENSOR(FM_I32, shape.queries, shape.list_length),
      .out = TENSOR(FM_BF16, shape.queries, shape.heads, shape.value_dim),
      .lse = TENSOR(FM_F32, shape.queries, shape.heads),
      .scale = 1 / sqrt(shape.dim)};
  fill_normal(&args.q);
  fill_normal(&args.kv);
  fill_integers(&args.indices, 0, shape.keys - 1);
  return args;
}

void add_invalid_indices(const fm_sparse_attention_args *args) {
  const double invalid[] = {-1, -2, (double)args->kv.shape[0], INT32_MAX, INT32_MIN};
  for (int64_t i = 0; i < element_count(&args->indices); i++)
    if (random_between(0, 4) == 0)
      set(&args->indices, i, invalid[random_between(0, COUNT(invalid) - 1)]);
}

void add_lengths(fm_sparse_attention_args *args) {
  const int64_t most = args->indices.shape[1];
  const int64_t edges[] = {most, INT32_MAX, 0, INT32_MIN, 1};
  args->lengths = TENSOR(FM_I32, args->q.shape[0]);
  for (int64_t t = 0; t < args->q.shape[0]; t++)
    set(&args->lengths, t, (double)(t < COUNT(edges) ? edges[t] : random_between(0, most)));
}

void add_sink(fm_sparse_attention_args *args) {
  args->sink = TENSOR(FM_F32, args->q.shape[1]);
  fill_uniform(&args->sink, -2, 8);
}

int64_t named_row(const fm_sparse_attention_args *args, int64_t query, int64_t j) {
  const int64_t row = (int64_t)get(&args->indices, query * args->indices.shape[1] + j);
  const bool listed = (double)j < get_or(&args->lengths, query, INFINITY);
  return listed && row >= 0 && row < args->kv.shape[0] ? row : -1;
}

static bool sm90_takes(const void *any) {
  const fm_sparse_attention_args *args = any;
  const int64_t dim = args->q.shape[2];
  return (dim == 512 || dim == 576) && args->out.shape[2] == 512 &&
         rows_are_aligned(&args->q, 16) && rows_are_aligned(&args->kv, 16) &&
         rows_are_aligned(&args->out, 16);
}

static void *example(void) {
  fm_sparse_attention_args args = sparse_args((sparse_shape){7, 50, 3, 576, 512, 70});
  add_invalid_indices(&args);
  add_lengths(&args);
  set(&args.lengths, 6, 69);
  add_sink(&args);
  return scope_copy(&args, sizeof args);
}

WRAP_ENTRY_POINTS(fm_sparse_attention)
const operation sparse_attention_op = {
    ENTRY_POINTS(fm_sparse_attention),
    .sm90_takes = sm90_takes,
    .example = example,
    .fields = {FIELD(fm_sparse_attention_args, q, DENSE_ROWS),
               FIELD(fm_sparse_attention_args, kv, DENSE_ROWS | OWN_ROWS),
               FIELD(fm_sparse_attention_args, indices, 0),
               FIELD(fm_sparse_attention_args, lengths, OPTIONAL),
               FIELD(fm_sparse_attention_args, sink, OPTIONAL),
               FIELD(fm_sparse_attention_args, out, OUTPUT | DENSE_ROWS),
               FIELD(fm_sparse_attention_args, lse, OUTPUT | OPTIONAL)},
};
