/* Sparse attention, as the harness sees it. */
#include "fixture.h"

typedef fm_sparse_attention_args type;

static bool sm90_takes(const void *any) {
  const type *args = any;
  const int64_t dim = args->q.shape[args->q.ndim - 1];
  return args->q.dtype == FM_BF16 && (dim == 512 || dim == 576) &&
         args->out.shape[args->out.ndim - 1] == 512 && rows_are_aligned(&args->q, 16) &&
         rows_are_aligned(&args->out, 16) && cache_rows_are_aligned(&args->kv, 16) &&
         cache_rows_are_aligned(&args->extra_kv, 16);
}

static void *example(void) {
  const sparse_caches caches = {576, 2, {{ROWS_V32_ANY, 16}, {ROWS_BF16, 5}}};
  type args = cached_args((cached_shape){caches, 7, 3, {70, 20}}, 50);
  add_masks_and_sink(&args);
  args.max_logits = TENSOR(FM_F32, 7, 3);
  set(&args.lengths, 6, 69);
  return scope_copy(&args, sizeof args);
}

WRAP_ENTRY_POINTS(fm_sparse_attention)
const operation sparse_attention_op = {
    ENTRY_POINTS(fm_sparse_attention),
    .first_args_size = offsetof(type, extra_kv),
    .sm90_takes = sm90_takes,
    .example = example,
    .fields = {FIELD(type, q, DENSE_ROWS), FIELD(type, kv, KV_CACHE | DENSE_ROWS | OWN_ROWS),
               FIELD(type, indices, 0), FIELD(type, lengths, OPTIONAL), FIELD(type, sink, OPTIONAL),
               FIELD(type, out, OUTPUT | DENSE_ROWS), FIELD(type, lse, OUTPUT | OPTIONAL),
               /* Neither of these two may be left out alone. */
               FIELD(type, extra_kv, KV_CACHE | DENSE_ROWS | OWN_ROWS),
               FIELD(type, extra_indices, 0), FIELD(type, extra_lengths, OPTIONAL),
               FIELD(type, max_logits, OUTPUT | OPTIONAL)},
};
