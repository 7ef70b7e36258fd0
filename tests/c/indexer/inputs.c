/* Builds the indexer's arguments. */
#include "fixture.h"

static indexer_inputs zero_inputs(indexer_shape shape) {
  return (indexer_inputs){.struct_size = sizeof(indexer_inputs),
                          .q = TENSOR(shape.dtype, shape.queries, shape.heads, shape.dim),
                          .k = TENSOR(shape.dtype, shape.keys, shape.dim),
                          .weights = TENSOR(FM_F32, shape.queries, shape.heads),
                          .k_scale = TENSOR(FM_F32, shape.keys)};
}

indexer_inputs normal_inputs(indexer_shape shape) {
  indexer_inputs in = zero_inputs(shape);
  fill_normal(&in.q);
  fill_normal(&in.k);
  fill_normal(&in.weights);
  fill_uniform(&in.k_scale, 0.5, 1.5);
  return in;
}

indexer_inputs integer_inputs(indexer_shape shape) {
  indexer_inputs in = zero_inputs(shape);
  fill_integers(&in.q, -2, 2);
  fill_integers(&in.k, -2, 2);
  fill_integers(&in.weights, -3, 3);
  fill_integers(&in.k_scale, -2, 5);
  return in;
}

indexer_inputs steered_inputs(indexer_shape shape, const distribution *scores) {
  indexer_inputs in = zero_inputs(shape);
  for (int64_t t = 0; t < shape.queries; t++) {
    const int64_t head = t * shape.heads + t % shape.heads;
    set(&in.q, head * shape.dim, 1);
    set(&in.weights, head, t % 4 == 3 ? -1 : 1);
  }
  for (int64_t s = 0; s < shape.keys; s++) {
    set(&in.k, s * shape.dim, 1);
    set(&in.k_scale, s, scores->score(s, shape.keys));
  }
  return in;
}

void set_range(indexer_inputs *in, int64_t query, int64_t start, int64_t end) {
  if (!is_present(&in->starts)) {
    in->starts = TENSOR(FM_I32, in->q.shape[0]);
    in->ends = TENSOR(FM_I32, in->q.shape[0]);
    fill(&in->ends, (double)in->k.shape[0]);
  }
  set(&in->starts, query, (double)start);
  set(&in->ends, query, (double)end);
}

void add_ragged_ranges(indexer_inputs *in) {
  const int64_t keys = in->k.shape[0];
  const int64_t middle = random_between(0, keys);
  const range edges[] = {{0, keys},
                         {random_between(0, keys / 4), keys - random_between(0, keys / 4)},
                         {middle, middle},
                         {INT32_MIN, INT32_MAX},
                         {middle, middle + 1},
                         {0, keys / 7},
                         {keys - keys / 7, keys + 1},
                         {INT32_MAX, INT32_MIN},
                         {keys, keys + 9},
                         {-9, -1}};
  for (int64_t t = 0; t < in->q.shape[0]; t++) {
    const int64_t a = random_between(0, keys);
    const int64_t b = random_between(0, keys);
    const range chosen = t < COUNT(edges) ? edges[t] : (range){min(a, b), max(a, b)};
    set_range(in, t, chosen.start, chosen.end);
  }
}

void add_causal_ranges(indexer_inputs *in) {
  for (int64_t t = 0; t < in->q.shape[0]; t++)
    set_range(in, t, 0, in->k.shape[0] - in->q.shape[0] + t + 1);
}

range range_of(const indexer_inputs *in, int64_t query) {
  const int64_t keys = in->k.shape[0];
  const int64_t start = clamp((int64_t)get_or(&in->starts, query, 0), 0, keys);
  return (range){start, clamp((int64_t)get_or(&in->ends, query, (double)keys), start, keys)};
}

static range mapped_range(const void *in, int64_t query) { return range_of(in, query); }

key_map map_of(const indexer_inputs *in) { return (key_map){in, mapped_range, NULL}; }

indexer_inputs take_queries(const indexer_inputs *in, const int64_t *queries, int64_t count) {
  indexer_inputs taken = *in;
  fm_tensor *per_query[] = {&taken.q, &taken.weights, &taken.q_scale, &taken.starts, &taken.ends};
  for (int i = 0; i < COUNT(per_query); i++)
    *per_query[i] = tensor_take_rows(per_query[i], queries, count);
  return taken;
}

fm_indexer_scores_args scores_args(const indexer_inputs *in) {
  fm_indexer_scores_args args = *in;
  args.scores = TENSOR(FM_F32, in->q.shape[0], in->k.shape[0]);
  return args;
}

fm_indexer_topk_args topk_args(const indexer_inputs *in, int64_t topk, bool with_values) {
  return (fm_indexer_topk_args){.struct_size = sizeof(fm_indexer_topk_args),
                                .q = in->q,
                                .k = in->k,
                                .weights = in->weights,
                                .q_scale = in->q_scale,
                                .k_scale = in->k_scale,
                                .starts = in->starts,
                                .ends = in->ends,
                                .indices = TENSOR(FM_I32, in->q.shape[0], topk),
                                .values = with_values ? TENSOR(FM_F32, in->q.shape[0], topk)
                                                      : (fm_tensor){0}};
}

double indexer_work(const indexer_inputs *in) {
  return (double)element_count(&in->q) * (double)in->k.shape[0];
}

void describe_inputs(const indexer_inputs *in, const char *note) {
  describe_case("%s T=%" PRId64 " S=%" PRId64 " H=%" PRId64 " D=%" PRId64 " %s",
                fm_dtype_name(in->q.dtype), in->q.shape[0], in->k.shape[0], in->q.shape[1],
                in->q.shape[2], note ? note : "");
}
