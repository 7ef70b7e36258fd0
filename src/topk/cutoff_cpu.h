/* The k-th largest of a list of keys. */
#ifndef FM_TOPK_CUTOFF_CPU_H
#define FM_TOPK_CUTOFF_CPU_H

#include "topk/keys.h"

#define fm_find_cutoff FM_ISA_SYMBOL(fm_find_cutoff)

typedef struct fm_cutoff {
  int32_t key;
  int32_t ties; /* how many of the best k equal it */
} fm_cutoff;

/* For k from 1 to count. Pads `keys`. `spare` has the same room, and may be `keys` itself. */
fm_cutoff fm_find_cutoff(int32_t *keys, int64_t count, int64_t k, int32_t *spare);

#endif
