/* Builds the compressor's arguments, and runs it. */
#include "fixture.h"

#include "harness/gpu.h"

const compressor csa = {FM_F32, FM_F32, 512, 4, true, 64};
const compressor csa_indexer = {FM_F32, FM_F32, 128, 4, true, 64};
const compressor hca = {FM_F32, FM_F32, 512, 128, false, 64};

fm_compress_args whole_sequence(compressor kind, int64_t tokens) {
  const int64_t columns = kind.dim * (1 + kind.overlap);
  fm_compress_args args = {.struct_size = sizeof args,
                           .x = TENSOR(kind.rows, tokens, columns),
                           .gate = TENSOR(kind.rows, tokens, columns),
                           .bias = TENSOR(kind.parameters, kind.ratio, columns),
                           .norm_weight = TENSOR(kind.parameters, kind.dim),
                           .out = TENSOR(FM_F32, tokens / kind.ratio + 1, kind.dim),
                           .overlap = kind.overlap};
  if (kind.rope_dim) {
    args.cos = TENSOR(FM_F32, tokens, kind.rope_dim / 2);
    args.sin = TENSOR(FM_F32, tokens, kind.rope_dim / 2);
  }
  const fm_tensor *inputs[] = {&args.x, &args.gate, &args.bias, &args.cos, &args.sin};
  for (int i = 0; i < COUNT(inputs); i++)
    fill_normal(inputs[i]);
  fill_uniform(&args.norm_weight, 0.5, 2);
  return args;
}

void cut_into_sequences(fm_compress_args *args, int64_t sequences) {
  const int64_t tokens = args->x.shape[0], length = tokens / sequences, ratio = args->bias.shape[0];
  args->positions = TENSOR(FM_I32, tokens);
  args->sequences = TENSOR(FM_I32, tokens);
  args->slots = TENSOR(FM_I32, tokens);
  for (int64_t t = 0; t < tokens; t++) {
    ((int32_t *)args->sequences.data)[t] = (int32_t)(t / length);
    ((int32_t *)args->positions.data)[t] = (int32_t)(t % length);
    ((int32_t *)args->slots.data)[t] =
        (int32_t)(t / length * (length / ratio) + t % length / ratio);
  }
}

void describe_compressor(compressor kind, const char *note) {
  describe_case("%s rows, %s parameters, D=%d ratio=%d overlap=%d R=%d %s",
                fm_dtype_name(kind.rows), fm_dtype_name(kind.parameters), kind.dim, kind.ratio,
                kind.overlap, kind.rope_dim, note);
}

static void store_state(const placement *placed, const fm_tensor *state) {
  const size_t size = fm_dtype_size(state->dtype), row_bytes = (size_t)state->shape[2] * size;
  for (int64_t row = 0; row < state->shape[0] * state->shape[1]; row++) {
    const int64_t offset = placed->origin + row / state->shape[1] * placed->strides[0] +
                           row % state->shape[1] * placed->strides[1];
    buffer_write(&placed->memory, (size_t)offset * size, (char *)state->data + row * row_bytes,
                 row_bytes);
  }
  if (backend_is_gpu())
    gpu_wait();
}

bool run_on_state(const fm_compress_args *args, call_options options) {
  const scope begun = scope_begin();
  const call *prepared = call_prepare(&compress_op, args, options);
  FOR_EACH_FIELD(f, &compress_op)
    if (prepared && tensor_in(args, f) == &args->state)
      store_state(&prepared->tensors[f - compress_op.fields], &args->state);
  const bool ran = prepared && EXPECT_OK(call_launch(prepared));
  if (ran)
    call_collect(prepared, args);
  scope_end(begun);
  return ran;
}

/* Its sequences start at 0, so that a second run on the same state gives the same. */
static void *example(void) {
  fm_compress_args args = whole_sequence((compressor){FM_BF16, FM_F32, 512, 4, true, 64}, 45);
  cut_into_sequences(&args, 3);
  args.state = TENSOR(FM_BF16, 3, 9, 2048);
  args.out = TENSOR(FM_U8, 3, 4, 584);
  set(&args.positions, 15 * random_between(1, 3) - 1, -1);
  return scope_copy(&args, sizeof args);
}

typedef fm_compress_args type;

WRAP_ENTRY_POINTS(fm_compress)
const operation compress_op = {
    ENTRY_POINTS(fm_compress),
    .first_args_size = offsetof(type, format),
    .example = example,
    .fields = {FIELD(type, x, DENSE_ROWS), FIELD(type, gate, DENSE_ROWS),
               FIELD(type, bias, DENSE_ROWS | OWN_ROWS), FIELD(type, norm_weight, OPTIONAL),
               FIELD(type, cos, DENSE_ROWS), FIELD(type, sin, DENSE_ROWS),
               FIELD(type, positions, 0), FIELD(type, sequences, OPTIONAL),
               FIELD(type, state, OUTPUT | OPTIONAL | DENSE_ROWS | OWN_ROWS), FIELD(type, slots, 0),
               FIELD(type, out, OUTPUT | KV_CACHE | DENSE_ROWS | OWN_ROWS)},
};
