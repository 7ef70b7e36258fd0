/* Builds the arguments of preparation. */
#include "fixture.h"

enum { TABLE_ROWS = 23 };

static void add_rope(prepare_inputs *in, int rope_dim) {
  const int64_t outside[] = {-1, TABLE_ROWS, INT32_MAX, INT32_MIN};
  in->cos = TENSOR(FM_F32, TABLE_ROWS, rope_dim / 2);
  in->sin = TENSOR(FM_F32, TABLE_ROWS, rope_dim / 2);
  for (int64_t i = 0; i < element_count(&in->cos); i++) {
    const double angle = 7 * uniform_from(random_bits());
    set(&in->cos, i, cos(angle));
    set(&in->sin, i, sin(angle));
  }
  in->positions = TENSOR(FM_I32, in->x.shape[0]);
  fill_integers(&in->positions, 0, TABLE_ROWS - 1);
  for (int64_t t = 1; t < in->x.shape[0]; t += 9)
    set(&in->positions, t, (double)outside[random_between(0, COUNT(outside) - 1)]);
}

prepare_inputs prepare_normal(prepare_case spec) {
  const vectors out = vectors_new(spec.output, spec.tokens, spec.heads, spec.dim);
  prepare_inputs in = {.struct_size = sizeof in,
                       .x = spec.heads ? TENSOR(spec.dtype, spec.tokens, spec.heads, spec.dim)
                                       : TENSOR(spec.dtype, spec.tokens, spec.dim),
                       .out = out.elements,
                       .scales = out.scales,
                       .norm = spec.norm,
                       .flags = spec.flags};
  fill_normal(&in.x);
  for (int64_t i = 0, count = element_count(&in.x); i < count; i += 13)
    set(&in.x, i, get(&in.x, i) + 3);
  if (spec.norm != FM_NORM_NONE) {
    in.norm_weight = TENSOR(spec.dtype, spec.dim);
    in.norm_bias = TENSOR(spec.dtype == FM_F32 ? FM_BF16 : FM_F32, spec.dim);
    fill_normal(&in.norm_weight);
    fill_normal(&in.norm_bias);
  }
  if (spec.rope_dim)
    add_rope(&in, spec.rope_dim);
  return in;
}

fm_indexer_prepare_q_args prepare_q_args(const prepare_inputs *in) {
  fm_indexer_prepare_q_args args = {
      .struct_size = sizeof args, .epsilon = in->epsilon, .norm = in->norm, .flags = in->flags};
  for (int i = 0; prepare_q_op.fields[i].name; i++)
    *tensor_in(&args, &prepare_q_op.fields[i]) = *tensor_in(in, &prepare_k_op.fields[i]);
  return args;
}

prepare_inputs into_cache(const prepare_inputs *in, int64_t page_size) {
  const int64_t tokens = in->x.shape[0], pages = tokens / page_size + 2, room = pages * page_size;
  const int64_t outside[] = {-1, room, INT32_MAX, INT32_MIN, -page_size};
  prepare_inputs args = *in;
  args.out = args.scales = (fm_tensor){0};
  args.cache = cache_new(&(vectors){in->out, in->scales}, pages, page_size, OUTPUT_POISON);
  args.slots = TENSOR(FM_I32, tokens);
  for (int64_t t = 0; t < tokens; t++) {
    const int64_t slot = room - 1 - t * 1000003 % room; /* a prime, so none repeats */
    set(&args.slots, t,
        (double)(t % 4 == 2 ? outside[random_between(0, COUNT(outside) - 1)] : slot));
  }
  return args;
}
