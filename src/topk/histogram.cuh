/* Finding the k-th largest in a histogram, by a group of threads. */
#ifndef FM_TOPK_HISTOGRAM_CUH
#define FM_TOPK_HISTOGRAM_CUH

#include "gpu/warp.cuh"

struct fm_bin {
  int index;
  int above, inside; /* the count of all higher bins, and its own */
};

/* Shared memory. */
struct fm_bin_search {
  int partials[FM_MAX_GROUP_WARPS];
  fm_bin found;
};

/* The bins hold at least k. Begins with a barrier, so they may just have been counted. */
template <class Group, int BINS>
FM_DEVICE fm_bin fm_find_bin(Group group, const int (&bins)[BINS], int k, fm_bin_search &search) {
  constexpr int ITEMS = BINS / Group::size;
  const int top = BINS - 1 - group.thread() * ITEMS;
  group.sync();
  int counts[ITEMS];
  int total = 0;
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    counts[i] = bins[top - i];
    total += counts[i];
  }
  int above = fm_group_scan(group, total, search.partials);
  if (above < k && k <= above + total)
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      if (above < k)
        search.found = {top - i, above, counts[i]};
      above += counts[i];
    }
  group.sync();
  return search.found;
}

#endif
