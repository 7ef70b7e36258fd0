/* A GPU rank's private state, which unlike its mail no peer writes. */
#ifndef FM_EXCHANGE_GPU_DESK_CUH
#define FM_EXCHANGE_GPU_DESK_CUH

#include "exchange/exchange.h"
#include "gpu/launch.cuh"
#include "gpu/runtime.cuh"

/* A dispatch numbers its choices in at most this many runs, or one for each rank. */
constexpr int FM_MOST_RUNS = 256;
constexpr int FM_CELL_PADDING = 1024; /* the cells are read in whole shares */

/* Scratch on the device. The counters are 0 between kernels. */
struct fm_desk {
  uint64_t *awaited;        /* the latest round that a receive has waited for */
  uint32_t *arrived;        /* counts a kernel's finished CTAs */
  uint32_t *checksum;       /* of a send, so far */
  int32_t *packed;          /* [R]: counts the rows of each staged message */
  int32_t *cells;           /* [G, runs], and FM_CELL_PADDING more */
  int32_t *starts;          /* [G] */
  int2 *tickets;            /* [R, C, k] */
  fm_failure *host_failure; /* in the host's memory */
};

struct fm_nccl;

/* A group's `own`. */
struct fm_gpu_rank {
  fm_desk desk;
  char *scratch; /* the desk, mail.peers and the staged messages */
  /* Whose memory blocks this rank holds: as one of their users in this process, or by CUDA IPC. */
  bool shares[FM_MAX_RANKS], imports[FM_MAX_RANKS];
  int leases[FM_MAX_RANKS]; /* of the imported ones */
  fm_nccl *nccl;            /* if any peer is staged */
};

static inline fm_gpu_rank &fm_gpu_rank_of(const fm_group *group) {
  return *(fm_gpu_rank *)group->own;
}

/* A running kernel could be waiting for this rank, so a group loads its kernels when it is made. */
fm_status fm_load_round_kernels();
fm_status fm_load_all_to_all_kernels();
fm_status fm_load_dispatch_kernels();
fm_status fm_load_combine_kernels();

/* Keeps the rank's first failure. */
FM_DEVICE void fm_raise(const fm_mail &mail, const fm_desk &desk, fm_failure failure) {
  if (atomicCAS(&fm_progress_of(&mail)->failure, 0, failure) == 0)
    *(volatile fm_failure *)desk.host_failure = failure;
}

#endif
