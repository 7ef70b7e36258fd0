/* Sorting by a group of threads. */
#ifndef FM_TOPK_SORT_CUH
#define FM_TOPK_SORT_CUH

#include "gpu/warp.cuh"

/* Sorts any number of keys, largest first, with a bitonic network whose comparators all point one
 * way, so that those past the end can be left out. Ends with a barrier if count > 1. */
template <class Group> FM_DEVICE void fm_sort_descending(Group group, uint64_t *keys, int count) {
  for (int run = 1; run < count; run *= 2)
    for (int distance = run; distance > 0; distance /= 2) {
      for (int pair = group.thread();; pair += Group::size) {
        const int first = pair + (pair & -distance);
        if (first >= count)
          break;
        const int second = first ^ (distance == run ? 2 * run - 1 : distance);
        if (second < count && keys[first] < keys[second]) {
          const uint64_t smaller = keys[first];
          keys[first] = keys[second];
          keys[second] = smaller;
        }
      }
      group.sync();
    }
}

#endif
