/* Sparse attention, as the harness sees it. */
#include "fixture.h"

typedef fm_sparse_attention_args type;

static bool is_v4(const fm_tensor *cache) {
  return cache->dtype == FM_U8 && cache->shape[cache->ndim - 1] == 584;
}

static bool sm90_takes(const void *any) {
  const type *args = any;
  const int64_t dim = args->q.shape[args->q.ndim - 1];
  const bool is_named = args->format != FM_KV_AUTO || args->extra_format != FM_KV_AUTO;
  const bool has_v4 = is_v4(&args->kv) || is_v4(&args->extra_kv);
  const bool has_kernel =
      !(is_named && has_v4) && (args->q.dtype == FM_E4M3) == (args->kv.dtype == FM_E4M3);
  return has_kernel && args->q.dtype != FM_F32 && (dim == 512 || dim == 576) &&
         args->out.shape[args->out.ndim - 1] == 512 && rows_are_aligned(&args->q, 16) &&
         rows_are_aligned(&args->out, 16) && cache_rows_are_aligned(&args->kv, 16) &&
         cache_rows_are_aligned(&args->extra_kv, 16);
}

static void *example(row_format first, row_format extra) {
  const sparse_caches caches = {576, 2, {{first, 16}, {extra, 5}}};
  type args = cached_args((cached_shape){caches, 7, 3, {70, 20}}, 50);
  add_masks_and_sink(&args);
  args.max_logits = TENSOR(FM_F32, 7, 3);
  set(&args.lengths, 6, 69);
  return scope_copy(&args, sizeof args);
}

static void *bf16_example(void) { return example(ROWS_V32_ANY, ROWS_BF16); }
static void *e4m3_example(void) { return example(ROWS_E4M3, ROWS_E4M3); }

/* Neither extra_kv nor extra_indices may be left out alone. */
#define COMMON_FIELDS                                                                         \
  FIELD(type, q, DENSE_ROWS), FIELD(type, kv, KV_CACHE | DENSE_ROWS | OWN_ROWS),              \
      FIELD(type, indices, 0), FIELD(type, lengths, OPTIONAL), FIELD(type, sink, OPTIONAL),   \
      FIELD(type, out, OUTPUT | DENSE_ROWS), FIELD(type, lse, OUTPUT | OPTIONAL),             \
      FIELD(type, extra_kv, KV_CACHE | DENSE_ROWS | OWN_ROWS), FIELD(type, extra_indices, 0), \
      FIELD(type, extra_lengths, OPTIONAL), FIELD(type, max_logits, OUTPUT | OPTIONAL)

WRAP_ENTRY_POINTS(fm_sparse_attention)

const operation sparse_attention_op = {
    ENTRY_POINTS(fm_sparse_attention), .first_args_size = offsetof(type, extra_kv),
    .sm90_takes = sm90_takes,          .example = bf16_example,
    .fields = {COMMON_FIELDS},
};

const operation sparse_e4m3_op = {
    ENTRY_POINTS(fm_sparse_attention),
    .first_args_size = offsetof(type, extra_kv),
    .sm90_takes = sm90_takes,
    .example = e4m3_example,
    .fields = {COMMON_FIELDS, FIELD(type, q_scale, OPTIONAL), FIELD(type, kv_scale, OPTIONAL)},
};
