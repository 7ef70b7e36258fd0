/* Append and gather against the words of kv_cache.h. */
#include "fixture.h"

#include <string.h>

static void write_row(const double *x, stored_row row) {
  const int64_t codes = row.codes.shape[0], blocks = row.scales.shape[0];
  for (int64_t block = 0; block < blocks; block++) {
    const int64_t begin = block * codes / blocks, end = begin + codes / blocks;
    double least_scale = 1e-4;
    for (int64_t d = begin; d < end; d++)
      if (isfinite(x[d]))
        least_scale = fmax(least_scale, fabs(x[d]) / 448);
    const double exponent = ceil(log2(least_scale)), scale = exp2(exponent);
    set(&row.scales, block, row.scales.dtype == FM_F32 ? scale : exponent + 127);
    for (int64_t d = begin; d < end; d++)
      set(&row.codes, d, x[d] / scale);
  }
  for (int64_t d = 0; d < row.tail.shape[0]; d++)
    set(&row.tail, d, isfinite(x[codes + d]) ? x[codes + d] : NAN);
}

static void append(const fm_kv_append_args *args) {
  const int64_t front = args->x.shape[1], back = args->tail.shape[1];
  double *row = scope_alloc((size_t)(front + back) * sizeof *row);
  for (int64_t t = 0; t < args->x.shape[0]; t++) {
    for (int64_t d = 0; d < front + back; d++)
      row[d] = d < front ? get(&args->x, t * front + d) : get(&args->tail, t * back + d - front);
    const int64_t slot = (int64_t)get(&args->slots, t);
    if (slot >= 0 && slot < slots_in(&args->cache))
      write_row(row, row_at(&args->cache, slot));
  }
}

static void expect_from_every_backend(const operation *op, const void *expected,
                                      layout arrangement) {
  const void *args = with_own_outputs(op, expected);
  FOR_EACH_BACKEND(0)
    if (run(op, args, arrangement))
      expect_same_outputs(op, args, expected, "against the header");
}

static int64_t page_size_of(const fm_tensor *cache) {
  return cache->ndim == 3 ? cache->shape[1] : 0;
}

void check_append(const fm_kv_append_args *args, layout arrangement) {
  const scope begun = scope_begin();
  describe_case("%s to %s T=%" PRId64 " D=%" PRId64 "+%" PRId64 " page_size=%" PRId64 " %s",
                fm_dtype_name(args->x.dtype), encoding_name(&args->cache), args->x.shape[0],
                args->x.shape[1], args->tail.shape[1], page_size_of(&args->cache),
                layout_name(arrangement));
  append(args);
  expect_from_every_backend(&kv_append_op, args, arrangement);
  scope_end(begun);
}

void check_gather(const fm_kv_gather_args *args, layout arrangement) {
  const scope begun = scope_begin();
  const int64_t dim = args->out.shape[1];
  describe_case("%s N=%" PRId64 " D=%" PRId64 " page_size=%" PRId64 " %s",
                encoding_name(&args->cache), args->out.shape[0], dim, page_size_of(&args->cache),
                layout_name(arrangement));
  const fm_tensor rows = decoded_rows(&args->cache);
  for (int64_t i = 0; i < args->out.shape[0]; i++) {
    const int64_t slot = (int64_t)get(&args->slots, i);
    if (slot >= 0 && slot < rows.shape[0])
      memcpy((uint16_t *)args->out.data + i * dim, (uint16_t *)rows.data + slot * dim,
             (size_t)dim * sizeof(uint16_t));
  }
  expect_from_every_backend(&kv_gather_op, args, arrangement);
  scope_end(begun);
}
