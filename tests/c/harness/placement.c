#include "placement.h"

#include "scope.h"
#include "tensor.h"
#include "test.h"

#include <string.h>

enum { INPUT_POISON = 0xff }; /* NaN in every floating type */

const char *layout_name(layout arrangement) {
  static const char *const names[] = {"dense",    "padded",    "unaligned", "transposed",
                                      "reversed", "broadcast", "far"};
  return names[arrangement];
}

static int64_t round_up(int64_t x, int64_t step) { return (x + step - 1) / step * step; }

static bool rows_are_equal(const fm_tensor *host) {
  const size_t row_bytes = byte_count(host) / (size_t)host->shape[0];
  return memcmp(host->data, (char *)host->data + row_bytes, byte_count(host) - row_bytes) == 0;
}

/* In elements: what the start of the tensor, and of each row that can move, is a multiple of. */
static int64_t alignment_of(const field *of, const fm_tensor *host) {
  const bool fp8_cache = of->flags & KV_CACHE && host->dtype == FM_U8;
  return of->flags & PAGES || fp8_cache ? 4 / (int64_t)fm_dtype_size(host->dtype) : 1;
}

static bool may_be_planar(const fm_tensor *cache) {
  return cache->dtype == FM_U8 && cache->shape[cache->ndim - 1] != 656;
}

/* Sets the strides and the origin within the image, and returns its size in elements. */
static int64_t arrange(placement *placed, const fm_tensor *host, layout arrangement) {
  const int64_t per_16_bytes = 16 / (int64_t)fm_dtype_size(host->dtype);
  const int64_t alignment = alignment_of(placed->of, host);
  const int flags = placed->of->flags;
  const bool dense_rows =
      flags & (DENSE_ROWS | KV_CACHE) || (flags & DENSE_IF_U8 && host->dtype == FM_U8);
  const bool dense_pages = flags & PAGES || (flags & KV_CACHE && may_be_planar(host));
  const int movable = dense_pages ? 1 : host->ndim - dense_rows;
  int64_t extent = 1;
  for (int i = host->ndim - 1; i >= 0; i--) {
    const int d = arrangement == TRANSPOSED && i < movable ? movable - 1 - i : i;
    if (d < movable && arrangement == PADDED)
      extent = d == host->ndim - 1 ? 3 : round_up(extent + 1, per_16_bytes);
    if (d < movable && arrangement == UNALIGNED)
      extent++;
    if (d < movable)
      extent = round_up(extent, alignment);
    placed->strides[d] = extent;
    extent *= host->shape[d];
    if (d < movable && arrangement == REVERSED) {
      placed->origin += extent - placed->strides[d];
      placed->strides[d] *= -1;
    }
  }
  if (arrangement == BROADCAST && !(placed->of->flags & OUTPUT) && rows_are_equal(host))
    placed->strides[0] = 0;
  const int64_t margin =
      arrangement == PADDED ? 16 * per_16_bytes : (arrangement == UNALIGNED) * alignment;
  placed->origin += margin;
  return extent + 2 * margin;
}

placement place(const fm_tensor *host, const field *of, layout arrangement, bool on_gpu,
                bool shifted) {
  placement placed = {.of = of, .view = *host};
  placed.view.data = NULL;
  if (element_count(host) == 0)
    return placed;

  const size_t size = fm_dtype_size(host->dtype);
  const size_t image_bytes = (size_t)arrange(&placed, host, arrangement) * size;
  placed.image = scope_alloc(image_bytes);
  placed.pieces = arrangement == FAR ? (size_t)host->shape[0] : 1;
  placed.piece_bytes = image_bytes / placed.pieces;
  if (arrangement != DENSE || image_bytes != byte_count(host)) {
    memcpy(placed.view.strides, placed.strides, sizeof placed.strides);
    placed.view.flags = FM_TENSOR_EXACT_STRIDES;
  }
  if (placed.pieces > 1) {
    placed.view.strides[0] = round_up(((int64_t)9 << 29) / (host->shape[0] - 1), 16);
    placed.pitch = (size_t)placed.view.strides[0] * size;
  }
  placed.memory = buffer_new((placed.pieces - 1) * placed.pitch + placed.piece_bytes,
                             size * (size_t)alignment_of(of, host), on_gpu, shifted);
  placed.view.data = placed.memory.data + (size_t)placed.origin * size;
  placement_store(&placed, host);
  return placed;
}

/* Copies the elements from `host` to `image`; or the other way, leaving poison in their place. */
static void transfer(const placement *placed, char *image, const fm_tensor *host, bool to_image) {
  const size_t size = fm_dtype_size(host->dtype);
  const int last = host->ndim - 1;
  const int64_t run = placed->strides[last] == 1 ? host->shape[last] : 1;
  const int64_t count = element_count(host);
  for (int64_t index = 0; index < count; index += run) {
    int64_t offset = placed->origin;
    int64_t rest = index;
    for (int d = last; d >= 0; rest /= host->shape[d--])
      offset += rest % host->shape[d] * placed->strides[d];
    char *there = image + (size_t)offset * size;
    char *here = (char *)host->data + (size_t)index * size;
    memcpy(to_image ? there : here, to_image ? here : there, (size_t)run * size);
    if (!to_image)
      memset(there, OUTPUT_POISON, (size_t)run * size);
  }
}

void placement_store(const placement *placed, const fm_tensor *host) {
  if (!placed->image)
    return;
  const bool output = placed->of->flags & OUTPUT;
  memset(placed->image, output ? OUTPUT_POISON : INPUT_POISON,
         placed->pieces * placed->piece_bytes);
  if (!output)
    transfer(placed, placed->image, host, true);
  for (size_t i = 0; i < placed->pieces; i++)
    buffer_write(&placed->memory, i * placed->pitch, placed->image + i * placed->piece_bytes,
                 placed->piece_bytes);
}

void placement_load(const placement *placed, const fm_tensor *host) {
  if (!placed->image)
    return;
  const scope begun = scope_begin();
  const size_t bytes = placed->pieces * placed->piece_bytes;
  char *found = scope_alloc(bytes);
  for (size_t i = 0; i < placed->pieces; i++)
    buffer_read(&placed->memory, i * placed->pitch, found + i * placed->piece_bytes,
                placed->piece_bytes);
  if (host && placed->of->flags & OUTPUT)
    transfer(placed, found, host, false);
  if (memcmp(found, placed->image, bytes) != 0) {
    size_t first = 0;
    while (found[first] == placed->image[first])
      first++;
    fail("%s: wrote where it must not, first at element offset %" PRId64 " (first stride %" PRId64
         ")",
         placed->of->name, (int64_t)(first / fm_dtype_size(placed->view.dtype)) - placed->origin,
         placed->strides[0]);
  }
  buffer_expect_slack_untouched(&placed->memory, placed->of->name);
  scope_end(begun);
}

bool rows_are_aligned(const fm_tensor *view, int64_t bytes) {
  if (element_count(view) == 0)
    return true;
  const int64_t size = (int64_t)fm_dtype_size(view->dtype);
  bool aligned = (uintptr_t)view->data % (uintptr_t)bytes == 0;
  int64_t dense_stride = 1;
  for (int d = view->ndim - 2; d >= 0; d--) {
    dense_stride *= view->shape[d + 1];
    const int64_t stride = view->flags & FM_TENSOR_EXACT_STRIDES ? view->strides[d] : dense_stride;
    aligned &= view->shape[d] == 1 || stride * size % bytes == 0;
  }
  return aligned;
}

bool cache_rows_are_aligned(const fm_tensor *cache, int64_t bytes) {
  fm_tensor view = *cache;
  if (view.ndim == 3 && may_be_planar(&view)) { /* then the second stride is not that of its rows */
    view.ndim = 2;
    view.shape[1] *= view.shape[2];
  }
  return rows_are_aligned(&view, bytes);
}
