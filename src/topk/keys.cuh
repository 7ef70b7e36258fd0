/* Unsigned sort keys, which order as the elements do, or their negatives for the smallest. NaN's
 * key is 1. Key 0 is a blank: padding, which is never selected. */
#ifndef FM_TOPK_KEYS_CUH
#define FM_TOPK_KEYS_CUH

#include "core/convert.h"
#include "gpu/memory.cuh"
#include "gpu/numeric.cuh"

/* NaN, at the top before the addition, wraps round to 1. */
FM_DEVICE uint32_t fm_sort_key(float x, float sign) {
  const uint32_t bits = fm_canonical_bits(x, sign);
  return (bits ^ ((uint32_t)((int32_t)bits >> 31) | 0x80000000)) + 2;
}

/* NaN for a blank too. */
FM_DEVICE float fm_sort_key_score(uint32_t key) {
  return fm_float_of(key - 2 >= 0x80000000 ? key - 2 - 0x80000000 : 1 - key);
}

/* Keys above `key` are kept, and the first `ties` of those equal to it. */
struct fm_cutoff {
  uint32_t key;
  int ties;
};

/* Which of a thread's run of keys are kept, and how many before them and in all. */
struct fm_kept_bits {
  uint32_t bits;
  int before, total;
};

/* From each thread's bits for the keys above the cutoff and equal to it, the threads' runs being in
 * order. Uses up the ties. */
template <class Group>
FM_DEVICE fm_kept_bits fm_count_kept(Group group, uint32_t above, uint32_t tied, int &ties,
                                     int *partials) {
  const uint32_t counts = __popc(above) | __popc(tied) << 16; /* one scan serves both */
  const uint32_t before = fm_group_scan(group, (int)counts, partials);
  const uint32_t totals = fm_group_total(group, partials);
  const int ties_before = min((int)(before >> 16), ties);
  if (ties_before == ties)
    tied = 0;
  while ((int)__popc(tied) > ties - ties_before)
    tied ^= 0x80000000 >> __clz((int)tied);
  const int taken = min((int)(totals >> 16), ties);
  ties -= taken;
  return {above | tied, (int)(before & 0xffff) + ties_before, (int)(totals & 0xffff) + taken};
}

/* The CTA discards dead keys from L2, which saves their write-back. */
FM_DEVICE void fm_discard_keys(const uint32_t *keys, int count) {
  constexpr int LINE = FM_LINE_BYTES / sizeof *keys;
  const int skipped = (int)((0 - (uintptr_t)keys) % FM_LINE_BYTES / sizeof *keys);
#pragma unroll 1
  for (int i = skipped + (int)threadIdx.x * LINE; i + LINE <= count; i += (int)blockDim.x * LINE)
    fm_discard_line((void *)(keys + i));
}

#endif
