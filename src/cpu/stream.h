/* Copies by non-temporal stores, on the instruction sets that define FM_CAN_STREAM. */
#ifndef FM_CPU_STREAM_H
#define FM_CPU_STREAM_H

#include "cpu/vec.h"

#if FM_LANES >= 8
#define FM_CAN_STREAM

/* Only whole lines are streamed, since memory would have to merge a partial one. */
static inline void fm_stream_copy(void *to, const void *from, size_t bytes) {
  enum { LINE = 64 };
  const size_t head = (size_t)fm_min((int64_t)((0 - (uintptr_t)to) % LINE), (int64_t)bytes);
  const size_t end = bytes - (bytes - head) % LINE;
  memcpy(to, from, head);
  for (size_t i = head; i < end; i += sizeof(fm_vec)) {
    fm_vec x;
    memcpy(&x, (const char *)from + i, sizeof x);
#if FM_LANES == 16
    _mm512_stream_ps((float *)((char *)to + i), x);
#else
    _mm256_stream_ps((float *)((char *)to + i), x);
#endif
  }
  memcpy((char *)to + end, (const char *)from + end, bytes - end);
}

/* Orders this thread's streamed copies before its later stores. */
static inline void fm_stream_fence(void) { _mm_sfence(); }
#endif

#endif
