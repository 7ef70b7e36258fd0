/* Dense attention, as the harness sees it. */
#include "fixture.h"

static bool sm90_takes(const void *any) {
  const dense_args *args = any;
  const int64_t dim = args->q.shape[args->q.ndim - 1], value_dim = args->v.shape[args->v.ndim - 1];
  const bool is_mla = is_latent(args) && args->k.dtype == FM_BF16 && args->soft_cap == 0;
  return (is_mla || max(dim, value_dim) <= 256) &&
         (!is_fp8(args->k.dtype) || (dim % 16 == 0 && value_dim % 16 == 0)) &&
         rows_are_aligned(&args->q, 16) && rows_are_aligned(&args->k, 16) &&
         rows_are_aligned(&args->v, 16) && rows_are_aligned(&args->out, 16);
}

static void *example(dense_types types, dense_paging paging, int page_size) {
  enum { ROOM = 600 };
  const int first = (int)random_between(0, 4);
  const dense_args args = dense_inputs((dense_case){
      .types = types,
      .paging = paging,
      .page_size = page_size,
      .kv_heads = 2,
      .group = 2,
      .sequences = 2,
      .of = {{first, (int)random_between(0, 70)}, {5 - first, ROOM - first * first * 30}},
      .room = ROOM,
      .rows_after = 1,
      .causal = true,
      .sink = true});
  return scope_copy(&args, sizeof args);
}

static void *table_example(void) { return example(BF16_OVER_FP8, BY_TABLE, 16); }
static void *lists_example(void) { return example(ALL_F16, BY_LISTS, 7); }

#define COMMON_FIELDS                                                                 \
  FIELD(dense_args, q, DENSE_ROWS), FIELD(dense_args, k, DENSE_ROWS),                 \
      FIELD(dense_args, v, DENSE_ROWS), FIELD(dense_args, q_offsets, OPTIONAL),       \
      FIELD(dense_args, sink, OPTIONAL), FIELD(dense_args, out, OUTPUT | DENSE_ROWS), \
      FIELD(dense_args, lse, OUTPUT | OPTIONAL)
#define TABLE_FIELDS                                                          \
  FIELD(dense_args, block_table, OPTIONAL), FIELD(dense_args, kv_lengths, 0), \
      FIELD(dense_args, kv_scales, OPTIONAL)
#define LIST_FIELDS                                                             \
  FIELD(dense_args, page_indptr, 0), FIELD(dense_args, page_indices, OWN_ROWS), \
      FIELD(dense_args, last_page_lengths, 0)

WRAP_ENTRY_POINTS(fm_paged_attention)

static dense_args with_views(const void *any) {
  dense_args args = *(const dense_args *)any;
  if (is_latent(&args)) {
    args.v = args.k;
    args.v.shape[args.v.ndim - 1] = 512;
    args.v.flags = FM_TENSOR_EXACT_STRIDES;
    for (int64_t d = args.k.ndim - 1, step = 1; d >= 0 && !args.k.flags; step *= args.k.shape[d--])
      args.v.strides[d] = step;
  }
  return args;
}

static fm_status run_with_views(const void *any, const fm_context *context) {
  const dense_args args = with_views(any);
  return fm_paged_attention(&args, context);
}

static fm_status workspace_with_views(const void *any, const fm_context *context, size_t *bytes) {
  const dense_args args = with_views(any);
  return fm_paged_attention_workspace(&args, context, bytes);
}

const operation dense_op = {
    .name = "fm_paged_attention",
    .args_size = sizeof(dense_args),
    .run = run_with_views,
    .workspace = workspace_with_views,
    .kernel = fm_paged_attention_kernel_any,
    .sm90_takes = sm90_takes,
    .fields = {COMMON_FIELDS, TABLE_FIELDS, LIST_FIELDS, FIELD(dense_args, kv_offsets, OPTIONAL),
               FIELD(dense_args, q_scale, OPTIONAL)},
};

const operation dense_table_op = {
    ENTRY_POINTS(fm_paged_attention),
    .sm90_takes = sm90_takes,
    .example = table_example,
    .first_args_size = offsetof(dense_args, fp8_probabilities),
    .fields = {COMMON_FIELDS, TABLE_FIELDS},
};

const operation dense_lists_op = {
    ENTRY_POINTS(fm_paged_attention),
    .sm90_takes = sm90_takes,
    .example = lists_example,
    .first_args_size = offsetof(dense_args, fp8_probabilities),
    .fields = {COMMON_FIELDS, LIST_FIELDS},
};
