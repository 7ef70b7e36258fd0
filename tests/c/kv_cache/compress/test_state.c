/* Sequences that come in pieces must give the bits that they give whole. */
#include "fixture.h"

#include <string.h>

enum { SEQUENCES = 3 };

typedef struct schedule {
  int spare;       /* rows of the ring beyond W */
  int longest;     /* piece of one sequence in one call */
  bool ragged;     /* pieces of any size in any order, between padding; otherwise no `sequences` */
  bool speculates; /* a piece may end with wrong tokens, which the next takes back */
} schedule;

typedef struct progress {
  const fm_compress_args *whole; /* with its results */
  int64_t length, ratio;
  int64_t done[SEQUENCES];
} progress;

/* One call, and what it must leave. */
typedef struct pieces {
  fm_compress_args args;
  fm_tensor out, state;
  int64_t tokens;
} pieces;

static char *row_in(const fm_tensor *tensor, int64_t row) {
  return (char *)tensor->data +
         (size_t)(row * tensor->shape[tensor->ndim - 1]) * fm_dtype_size(tensor->dtype);
}

static void copy_row(char *to, const fm_tensor *from, int64_t row) {
  memcpy(to, row_in(from, row), (size_t)(row_in(from, row + 1) - row_in(from, row)));
}

/* A token of NaN, which no entry may come to depend on. Returns its row. */
static int64_t add_wrong_token(pieces *next, int64_t sequence, int64_t position) {
  const int64_t t = next->tokens++;
  set(&next->args.sequences, t, (double)sequence);
  set(&next->args.positions, t, (double)position);
  set(&next->args.slots, t, -1);
  set_row(&next->args.x, t, NAN);
  set_row(&next->args.gate, t, NAN);
  return t;
}

static void add_token(const progress *so_far, pieces *next, int64_t b, int64_t position,
                      bool right) {
  const fm_compress_args *whole = so_far->whole, *args = &next->args;
  const int64_t t = add_wrong_token(next, b, position), source = b * so_far->length + position;
  if (right) {
    const int64_t slot = (int64_t)get(&whole->slots, source);
    set(&args->slots, t, (double)slot);
    copy_row(row_in(&args->x, t), &whole->x, source);
    copy_row(row_in(&args->gate, t), &whole->gate, source);
    if ((position + 1) % so_far->ratio == 0)
      copy_row(row_in(&next->out, slot), &whole->out, slot);
  }
  const int64_t ring = args->state.shape[1];
  char *saved = row_in(&next->state, b * ring + position % ring);
  copy_row(saved, &args->x, t);
  copy_row(saved + (row_in(&args->x, 1) - row_in(&args->x, 0)), &args->gate, t);
}

static void add_piece(progress *so_far, schedule plan, pieces *next, int64_t b) {
  const int64_t size = plan.ragged ? random_between(0, plan.longest) : plan.longest;
  const int64_t start = so_far->done[b], real = min(size, so_far->length - start);
  const int64_t wrong = plan.speculates ? min(random_between(0, real), plan.spare + 1) : 0;
  for (int64_t i = 0; i < real; i++)
    add_token(so_far, next, b, start + i, i < real - wrong);
  for (int64_t i = real; i < size; i++)
    add_wrong_token(next, b, -1);
  if (plan.ragged && random_between(0, 1))
    add_wrong_token(next, SEQUENCES, start + real);
  so_far->done[b] += real - wrong;
}

static bool check_next_call(progress *so_far, schedule plan, const fm_tensor *state, int number) {
  const scope begun = scope_begin();
  const fm_compress_args *whole = so_far->whole;
  const int64_t most = SEQUENCES * (plan.longest + 1);
  pieces next = {*whole, tensor_copy(&whole->out), tensor_copy(state), 0};
  fm_compress_args *args = &next.args;
  fm_tensor *per_token[] = {&args->x, &args->gate, &args->positions, &args->sequences,
                            &args->slots};
  for (int i = 0; i < COUNT(per_token); i++) {
    per_token[i]->shape[0] = most;
    *per_token[i] = tensor_new(per_token[i]->dtype, per_token[i]->ndim, per_token[i]->shape);
  }
  args->state = *state;
  args->out = tensor_copy(&whole->out);
  memset(next.out.data, OUTPUT_POISON, byte_count(&next.out));
  for (int64_t i = 0; i < SEQUENCES; i++)
    add_piece(so_far, plan, &next, (i + (plan.ragged ? number : 0)) % SEQUENCES);
  for (int i = 0; i < COUNT(per_token); i++)
    per_token[i]->shape[0] = next.tokens;
  if (!plan.ragged)
    args->sequences = (fm_tensor){0};

  const call_options options = {.layout = (layout)(number % (REVERSED + 1)), .shifted = number % 2};
  describe_variant("call %d, %s", number, layout_name(options.layout));
  const bool right = run_on_state(args, options) &&
                     expect_same_bits("out", &args->out, &next.out) &&
                     expect_same_bits("state", state, &next.state);
  scope_end(begun);
  return right;
}

static bool is_finished(const progress *so_far) {
  for (int b = 0; b < SEQUENCES; b++)
    if (so_far->done[b] < so_far->length)
      return false;
  return true;
}

static void check_schedule(compressor kind, int64_t length, schedule plan) {
  const scope begun = scope_begin();
  fm_compress_args whole = whole_sequence(kind, SEQUENCES * length);
  cut_into_sequences(&whole, SEQUENCES);
  const fm_tensor state =
      TENSOR(kind.rows, SEQUENCES, span_of(kind) + plan.spare, 2 * whole.x.shape[1]);
  describe_compressor(kind, plan.ragged ? "ragged" : "even");
  FOR_EACH_BACKEND(element_count(&whole.x) * 10) {
    progress so_far = {.whole = &whole, .length = length, .ratio = kind.ratio};
    memset(state.data, 0xff, byte_count(&state)); /* NaN */
    bool right = run_once(&compress_op, &whole, (call_options){0});
    for (int number = 0; right && !is_finished(&so_far); number++)
      right = check_next_call(&so_far, plan, &state, number);
  }
  scope_end(begun);
}

static const compressor small_hca = {FM_BF16, FM_F32, 20, 48, false, 4};
static const compressor odd = {FM_F16, FM_BF16, 7, 3, true, 2};

TEST(compress_decodes_token_by_token, QUICK) {
  const schedule single = {.longest = 1};
  check_schedule(csa, 13, single);
  check_schedule(odd, 20, single);
  check_schedule(small_hca, 100, single);
  check_schedule((compressor){FM_F32, FM_F32, 8, 1, false, 2}, 3, single);
}

/* A piece longer than the ring overwrites the rows that its first entries need. */
TEST(compress_resumes_a_prefill_in_any_pieces, QUICK) {
  check_schedule(csa_indexer, 70, (schedule){.longest = 21, .ragged = true});
  check_schedule(csa_indexer, 30, (schedule){.longest = 2});
  check_schedule(odd, 90, (schedule){.spare = 1, .longest = 17, .ragged = true});
  check_schedule(small_hca, 300, (schedule){.longest = 110, .ragged = true});
  check_schedule(small_hca, 200, (schedule){.longest = 70});
}

TEST(compress_resumes_the_models_long_windows, 0) {
  check_schedule(hca, 260, (schedule){.longest = 100});
}

TEST(compress_takes_speculative_tokens_back, 0) {
  check_schedule(csa_indexer, 40, (schedule){.spare = 2, .longest = 4, .speculates = true});
  check_schedule(csa_indexer, 40, (schedule){.spare = 3, .longest = 4, .speculates = true});
  check_schedule(odd, 60, (schedule){0, 5, true, true});
  check_schedule(small_hca, 150, (schedule){20, 9, true, true});
}
