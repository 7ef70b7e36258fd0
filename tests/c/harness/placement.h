/* Lays a test's tensor out on a device, with poison in every gap, and reads it back. */
#ifndef PLACEMENT_H
#define PLACEMENT_H

#include "buffer.h"
#include "operation.h"

/* What an output holds before a call: -4.3e8 as f32 or bf16, and no valid index. */
enum { OUTPUT_POISON = 0xcd };

typedef enum layout {
  DENSE,      /* row-major, with the strides left zero unless pages need padding */
  PADDED,     /* gaps in every dimension that allows them; rows on 16-byte boundaries */
  UNALIGNED,  /* one element of padding, and a start that is aligned to an element only */
  TRANSPOSED, /* the dimensions that allow it in the opposite order */
  REVERSED,   /* negative strides */
  BROADCAST,  /* a first stride of 0 for an input whose rows are all equal */
  FAR,        /* rows so far apart that offsets pass 2^32 elements */
} layout;

const char *layout_name(layout arrangement);

typedef struct placement {
  const field *of;
  fm_tensor view; /* what the call is given */
  buffer memory;
  /* The host's image of the memory. FAR rows are pieces, `pitch` bytes apart on the device. */
  char *image;
  size_t pieces, piece_bytes, pitch;
  int64_t origin, strides[FM_MAX_DIMS]; /* within the image, in elements */
} placement;

placement place(const fm_tensor *host, const field *of, layout arrangement, bool on_gpu,
                bool shifted);

/* Copies an input's elements to the device, or poisons an output. */
void placement_store(const placement *placed, const fm_tensor *host);

/* Copies an output's elements to `host`, unless that is NULL. Fails if any other byte changed. */
void placement_load(const placement *placed, const fm_tensor *host);

bool rows_are_aligned(const fm_tensor *view, int64_t bytes);
bool cache_rows_are_aligned(const fm_tensor *cache, int64_t bytes); /* of a KV_CACHE */

#endif
