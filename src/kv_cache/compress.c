#include "kv_cache/compress.h"

#include "core/numbers.h"
#include "core/rope.h"

#include <float.h>
#include <fulmen/compress.h>
#include <inttypes.h>

static fm_status check_rows(const fm_compress_args *args, fm_checker *checker,
                            fm_compress_problem *p, fm_dim *t) {
  const int32_t windows = args->overlap ? 2 : 1;
  const uint32_t rows = FM_SPLIT_ROWS | FM_DENSE_ROWS;
  fm_dim c = FM_DIM("C", 1, windows * FM_KV_MAX_DIM);
  fm_dim ratio = FM_DIM("ratio", 1, FM_COMPRESS_MAX_RATIO);
  const bool has_bias = fm_is_given(&args->bias);
  if (!has_bias && !args->ratio)
    return fm_fail(FM_INVALID_ARGUMENT, "bias: expected a tensor, or else a ratio");
  FM_TRY(fm_check_count("ratio", args->ratio, 0, FM_COMPRESS_MAX_RATIO));
  if (args->ratio) {
    ratio.size = args->ratio;
    ratio.source = "ratio";
  }
  const bool pools = args->ratio != 1 || args->overlap || has_bias || fm_is_given(&args->state);
  const fm_tensor_rule rules[] = {
      {"x", &args->x, &p->x, FM_WIDE_FLOATS, rows, {t, &c}},
      {"gate",
       &args->gate,
       &p->gate,
       FM_TYPE(args->x.dtype),
       rows | (pools ? 0 : FM_OPTIONAL),
       {t, &c}},
      {"bias", &args->bias, &p->bias, FM_WIDE_FLOATS, FM_DENSE_ROWS | FM_OPTIONAL, {&ratio, &c}},
      {"positions", &args->positions, &p->positions, FM_INDICES, FM_SPLIT_ROWS | FM_OPTIONAL, {t}},
      {"sequences",
       &args->sequences,
       &p->batch.sequences,
       FM_INDICES,
       FM_SPLIT_ROWS | FM_OPTIONAL,
       {t}},
      {"slots", &args->slots, &p->slots, FM_INDICES, FM_SPLIT_ROWS | FM_OPTIONAL, {t}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  if (c.size % windows)
    return fm_fail(FM_INVALID_ARGUMENT, "x: expected an even C with overlap, got %" PRId64, c.size);
  p->has_gate = fm_is_given(&args->gate);
  if (!p->has_gate)
    p->gate = p->x;
  p->tokens = (int32_t)t->size;
  p->columns = (int32_t)c.size;
  p->dim = p->columns / windows;
  p->ratio = (int32_t)ratio.size;
  p->span = windows * p->ratio;
  return FM_OK;
}

static fm_status check_sequences(const fm_compress_args *args, fm_checker *checker,
                                 fm_compress_problem *p, const fm_dim *t, uint32_t output) {
  const bool named = fm_is_given(&args->sequences);
  if (named && !fm_is_given(&args->positions))
    return fm_fail(FM_INVALID_ARGUMENT, "positions: expected a tensor with sequences, got none");
  fm_dim b = FM_DIM("B", 0, FM_MAX_ROWS);
  fm_dim ring = FM_DIM("ring", p->span, FM_MAX_ROWS);
  fm_dim width = {.name = "2 C", .size = 2 * p->columns, .source = "x"};
  const fm_tensor_rule state = {"state",
                                &args->state,
                                &p->state,
                                FM_TYPE(p->x.dtype),
                                output | FM_OPTIONAL | FM_DENSE_ROWS,
                                {&b, &ring, &width}};
  FM_TRY(fm_check_tensors(checker, &state, 1));
  p->ring = (int32_t)ring.size;
  if (!b.source)
    b.size = named ? INT32_MAX : t->groups_source ? t->groups : 1;
  FM_TRY(fm_check_grouping("state", b.size, t, &p->batch));
  if ((named || b.size > 1) && !fm_is_given(&args->slots))
    return fm_fail(FM_INVALID_ARGUMENT,
                   "slots: expected a tensor when there may be several sequences, got none");
  return FM_OK;
}

/* How many entries each sequence makes, if the shapes tell, and otherwise 0. */
static int32_t known_entries(const fm_compress_problem *p) {
  const bool known = p->tokens > 0 && p->positions.dtype == FM_DTYPE_NONE;
  return known ? p->batch.queries_per_sequence / p->ratio : 0;
}

static fm_status check_rope(const fm_compress_args *args, fm_checker *checker,
                            fm_compress_problem *p) {
  if (!fm_is_given(&args->cos) && !fm_is_given(&args->sin))
    return FM_OK;
  const fm_rope_rule tables = {&args->cos, &args->sin,     p->dim,      &p->cos,
                               &p->sin,    &p->table_rows, &p->rope_dim};
  FM_TRY(fm_check_rope_tables(checker, &tables));
  const int32_t last_row = (known_entries(p) - 1) * p->ratio;
  if (last_row >= p->table_rows)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "cos: expected a row for position %d, where the last window starts, got %d rows",
                   last_row, p->table_rows);
  return FM_OK;
}

static fm_status check_out(const fm_compress_args *args, fm_checker *checker,
                           fm_compress_problem *p, fm_dim *d, uint32_t output) {
  const fm_tensor *out = &args->out;
  if (out->dtype == FM_BF16 || out->dtype == FM_U8)
    return fm_check_kv_cache(checker, (fm_kv_argument){"out", out, "format", args->format}, output,
                             d, &p->cache, NULL);
  fm_dim s = FM_DIM("S", 0, FM_MAX_ROWS);
  const uint32_t types = FM_TYPE(FM_F32) | FM_TYPE(FM_BF16) | FM_TYPE(FM_U8);
  const fm_tensor_rule matrix = {"out", out, &p->matrix, types, output | FM_DENSE_ROWS, {&s, d}};
  FM_TRY(fm_check_tensors(checker, &matrix, 1));
  if (args->format != FM_KV_AUTO)
    return fm_fail(FM_INVALID_ARGUMENT, "format: expected none with an f32 out");
  p->cache.slots = (int32_t)s.size;
  return FM_OK;
}

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_compress_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_compress_args, overlap)));
  if (!(args.epsilon >= 0 && args.epsilon <= FLT_MAX))
    return fm_fail(FM_INVALID_ARGUMENT, "epsilon: expected 0 or more, finite in fp32, got %g",
                   args.epsilon);
  fm_compress_problem *p = problem;
  *p = (fm_compress_problem){.epsilon = args.epsilon == 0 ? 1e-6f : (float)args.epsilon,
                             .skips_norm = args.skip_norm != 0};
  fm_dim t = FM_DIM("T", 0, FM_MAX_ROWS);
  FM_TRY(check_rows(&args, checker, p, &t));
  /* With no tokens nothing is an output, so that no kernel runs. */
  const uint32_t output = p->tokens ? FM_OUTPUT : 0;
  FM_TRY(check_sequences(&args, checker, p, &t, output));
  fm_dim d = {.name = "D", .size = p->dim, .source = args.overlap ? "x and overlap" : "x"};
  const fm_tensor_rule weight = {"norm_weight",  &args.norm_weight, &p->norm_weight,
                                 FM_WIDE_FLOATS, FM_OPTIONAL,       {&d}};
  FM_TRY(fm_check_tensors(checker, &weight, 1));
  FM_TRY(check_rope(&args, checker, p));
  FM_TRY(check_out(&args, checker, p, &d, output));
  if (!fm_is_given(&args.slots) && known_entries(p) > p->cache.slots)
    return fm_fail(FM_INVALID_ARGUMENT, "out: expected room for %d entries, got %d",
                   known_entries(p), p->cache.slots);
  return FM_OK;
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_compress_gpu)      //
        FM_CPU_KERNELS(fm_compress) //
        & fm_compress_reference,
    NULL,
};
static const fm_operation compress = {"fm_compress", check, kernels};

fm_status fm_compress(const fm_compress_args *args, const fm_context *context) {
  fm_compress_problem problem;
  return fm_dispatch_run(&compress, args, context, &problem);
}

fm_status fm_compress_workspace(const fm_compress_args *args, const fm_context *context,
                                size_t *bytes) {
  fm_compress_problem problem;
  return fm_dispatch_workspace(&compress, args, context, &problem, bytes);
}

fm_status fm_compress_kernel(const fm_compress_args *args, const fm_context *context,
                             const char **name) {
  fm_compress_problem problem;
  return fm_dispatch_kernel(&compress, args, context, &problem, name);
}
