/* Append and gather against the words of kv_cache.h. */
#include "fixture.h"

#include <string.h>

static void write_fp8_block(const double *x, int64_t block, int64_t size, stored_row row,
                            double least_scale) {
  for (int64_t d = block * size; d < (block + 1) * size; d++)
    if (isfinite(x[d]))
      least_scale = fmax(least_scale, fabs(x[d]) / 448);
  const double exponent = ceil(log2(least_scale)), scale = exp2(exponent);
  set(&row.scales, block, row.scales.dtype == FM_F32 ? scale : exponent + 127);
  for (int64_t d = block * size; d < (block + 1) * size; d++)
    set_code(&row, d, x[d] / scale);
}

static void write_fp4_block(const double *x, int64_t block, int64_t size, stored_row row) {
  float amax = 0;
  bool finite = true;
  for (int64_t d = block * size; d < (block + 1) * size; d++) {
    amax = fmaxf(amax, fabsf((float)x[d]));
    finite &= isfinite(x[d]) != 0;
  }
  set(&row.scales, block, finite ? fmin(fmax(amax * (1.0f / 6), 0x1p-9), 448) : NAN);
  const float scale = (float)get(&row.scales, block);
  for (int64_t d = block * size; d < (block + 1) * size; d++)
    set_code(&row, d, finite ? (float)x[d] / scale : 0);
}

static void write_row(const fm_kv_append_args *args, const double *x, stored_row row) {
  const int64_t codes = code_count(&row), blocks = row.scales.shape[0];
  const bool v41 = args->format == FM_KV_V41 || args->format == FM_KV_V41_PLANAR;
  for (int64_t block = 0; block < blocks; block++)
    if (row.scales.dtype == FM_E4M3)
      write_fp4_block(x, block, codes / blocks, row);
    else
      write_fp8_block(x, block, codes / blocks, row, v41 ? 1e-4 / 448 : 1e-4);
  for (int64_t d = 0; d < row.tail.shape[0]; d++) {
    const float value = (float)x[codes + d] / (float)get_or(&args->scale, 0, 1);
    set(&row.tail, d, isfinite(value) ? value : NAN);
  }
}

static void append(const fm_kv_append_args *args) {
  const int64_t front = args->x.shape[1], back = args->tail.shape[1];
  double *row = scope_alloc((size_t)(front + back) * sizeof *row);
  for (int64_t t = 0; t < args->x.shape[0]; t++) {
    for (int64_t d = 0; d < front + back; d++)
      row[d] = d < front ? get(&args->x, t * front + d) : get(&args->tail, t * back + d - front);
    const int64_t slot = (int64_t)get(&args->slots, t);
    if (slot >= 0 && slot < slots_in(&args->cache))
      write_row(args, row, row_at(&args->cache, args->format, slot));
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
                fm_dtype_name(args->x.dtype), encoding_name(&args->cache, args->format),
                args->x.shape[0], args->x.shape[1], args->tail.shape[1], page_size_of(&args->cache),
                layout_name(arrangement));
  append(args);
  expect_from_every_backend(&e4m3_append_op, args, arrangement);
  scope_end(begun);
}

void check_gather(const fm_kv_gather_args *args, layout arrangement) {
  const scope begun = scope_begin();
  const int64_t dim = args->out.shape[1];
  describe_case("%s N=%" PRId64 " D=%" PRId64 " page_size=%" PRId64 " %s",
                encoding_name(&args->cache, args->format), args->out.shape[0], dim,
                page_size_of(&args->cache), layout_name(arrangement));
  const fm_tensor rows = decoded_rows(&args->cache, args->format);
  for (int64_t i = 0; i < args->out.shape[0]; i++) {
    const int64_t slot = (int64_t)get(&args->slots, i);
    if (slot < 0 || slot >= slots_in(&rows))
      continue;
    if (rows.dtype == FM_BF16)
      memcpy((uint16_t *)args->out.data + i * dim, (uint16_t *)rows.data + slot * dim,
             (size_t)dim * sizeof(uint16_t));
    else
      for (int64_t d = 0; d < dim; d++)
        set(&args->out, i * dim + d, (float)(get(&rows, slot * dim + d) * get(&args->scale, 0)));
  }
  expect_from_every_backend(&e4m3_gather_op, args, arrangement);
  scope_end(begun);
}
