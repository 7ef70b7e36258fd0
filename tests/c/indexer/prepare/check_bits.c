/* Every back end's preparation against the reference's bits. */
#include "fixture.h"

static void describe(const prepare_inputs *in, int64_t page_size, layout arrangement) {
  const vectors out = {in->out, in->scales};
  describe_case("%s to %s T=%" PRId64 " H=%" PRId64 " D=%" PRId64 " R=%" PRId64
                " norm=%d flags=%u page_size=%" PRId64 " %s",
                fm_dtype_name(in->x.dtype), format_name(format_of(&out)), in->x.shape[0],
                in->x.ndim == 3 ? in->x.shape[1] : 0, dim_of(&out), 2 * in->cos.shape[1], in->norm,
                in->flags, page_size, layout_name(arrangement));
}

void prepare_by_reference(const prepare_inputs *in) {
  const fm_context context = {.struct_size = sizeof context, .backend = FM_BACKEND_REFERENCE};
  const fm_indexer_prepare_q_args q = prepare_q_args(in);
  EXPECT_OK(in->x.ndim == 3 ? fm_indexer_prepare_q(&q, &context)
                            : fm_indexer_prepare_k(in, &context));
}

static void expect_from_every_backend(const operation *op, const void *expected, const fm_tensor *x,
                                      layout arrangement) {
  const void *args = with_own_outputs(op, expected);
  FOR_EACH_BACKEND(element_count(x) * 50)
    if (run(op, args, arrangement))
      expect_same_outputs(op, args, expected, "against the reference");
}

void check_prepared_bits(const prepare_inputs *in, layout arrangement) {
  const scope begun = scope_begin();
  const fm_indexer_prepare_q_args q = prepare_q_args(in);
  describe(in, 0, arrangement);
  prepare_by_reference(in);
  if (in->x.ndim == 3)
    expect_from_every_backend(&prepare_q_op, &q, &in->x, arrangement);
  else
    expect_from_every_backend(&prepare_k_op, in, &in->x, arrangement);
  scope_end(begun);
}

/* All that no token names must keep its poison. */
void check_cached_bits(const prepare_inputs *in, int64_t page_size, layout arrangement) {
  const scope begun = scope_begin();
  const prepare_inputs expected = into_cache(in, page_size);
  describe(in, page_size, arrangement);
  prepare_by_reference(in);
  for (int64_t t = 0; t < in->x.shape[0]; t++) {
    const int64_t slot = (int64_t)get(&expected.slots, t);
    if (slot >= 0 && slot < expected.cache.shape[0] * page_size)
      cache_put(&expected.cache, slot, &(vectors){in->out, in->scales}, t);
  }
  expect_from_every_backend(&prepare_cache_op, &expected, &in->x, arrangement);
  scope_end(begun);
}
