/* A group: the R ranks that exchange rows (exchange.h), and the memory that the rows pass through.
 *
 *   fm_group_create    on each rank, which gets an address
 *   (the caller gathers all R addresses on every rank, by any means)
 *   fm_group_connect   on each rank
 *
 * Ranks on one machine, in one process or several, write into each other's memory. Between machines
 * GPU ranks use the caller's communicator of NCCL 2.18 or later, and CPU ranks the caller's
 * messenger; group_mpi.h makes a whole group from an MPI communicator. The library links to neither
 * NCCL nor MPI.
 *
 * Unlike an operation, these functions allocate and may synchronize the device. One thread at a
 * time uses a rank's fm_group, and on a GPU its calls must be ordered, as on one stream. */
#ifndef FULMEN_GROUP_H
#define FULMEN_GROUP_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* More values of fm_status: the ways in which a group fails. See fm_group_status. */
enum {
  FM_TIMEOUT = 5,  /* a rank did not send in time, or cannot be reached any more */
  FM_OVERFLOW = 6, /* a rank had more rows than there was room for */
  FM_MISMATCH = 7  /* a rank made another call, gave other sizes, or combined another dispatch */
};

typedef struct fm_group fm_group;

/* Plain bytes, to be copied between ranks. */
typedef struct fm_group_address {
  uint8_t bytes[256];
} fm_group_address;

/* Carries CPU ranks' messages between machines, on the thread that called Fulmen. No function may
 * wait for a peer, and each returns a negative number if it fails. */
typedef struct fm_messenger {
  void *user;
  /* Starts to send a message to a peer, and to receive that peer's next one, which fits `room`.
   * Both sizes are multiples of 128. */
  int32_t (*post)(void *user, int32_t peer, const void *message, size_t bytes, void *reply,
                  size_t room);
  /* 1 once both are done, and until then 0. Only after 1 is there another post to that peer. */
  int32_t (*poll)(void *user, int32_t peer);
  /* Optional; fm_group_destroy calls it once. Unless it succeeds, which says that no message will
   * be touched again, those still under way are never freed. */
  int32_t (*close)(void *user);
} fm_messenger;

/* All ranks give the same values from `ranks` to `synchronize`. Expert e lives on rank e / G, where
 * G = E / R. A rank's memory is about 2 * max(R, max_choices) * max_tokens * max_row_bytes, plus
 * 2 * min(G, max_choices) * max_tokens * max_row_bytes for each peer on another machine.
 *
 * Limits: R at most 1024, G at most 4096, max_choices at most 256, max_row_bytes and
 * R * max_tokens * max_choices at most 2^30, and 2^46 bytes in all. */
typedef struct fm_group_args {
  size_t struct_size;
  int64_t rank;          /* from 0 to R - 1 */
  int64_t ranks;         /* R */
  int64_t experts;       /* E, a multiple of R; only fm_all_to_all works with 0 */
  int64_t max_tokens;    /* the largest capacity of any call */
  int64_t max_choices;   /* the largest k; 0 means 1 */
  int64_t max_row_bytes; /* the widest row with its scales: 2 H for a layer */
  /* NCCL must be told sizes on the host. By default it carries a call's whole capacity. Nonzero has
   * each send wait for its stream and exchange counts first, so that only real rows travel, and
   * then no graph can capture it. Other transports always carry only real rows. */
  int64_t synchronize;
  double timeout; /* of each wait, in seconds, at most 10^6; 0 means 60 */
  /* Ranks that give different numbers count as on different machines, even if they are not. */
  int64_t machine;
  /* Optional memory of the caller's, such as an MPI shared window, from all ranks or none. Entry r
   * is rank r's fm_group_bytes as mapped here, 128-byte aligned, or NULL if r is on another
   * machine. It needs no clearing, and must outlast every rank that writes to it. */
  void *const *memory;
  void *nccl;             /* for GPU ranks on several machines: an ncclComm_t of the same ranks */
  fm_messenger messenger; /* for CPU ranks on several machines */
} fm_group_args;

/* The size of an entry of `memory`. */
FM_API fm_status fm_group_bytes(const fm_group_args *args, size_t *bytes);

/* Makes one rank, on the context's device. If that fails, *group is NULL, and the address is one
 * that makes the peers' fm_group_connect fail too. */
FM_API fm_status fm_group_create(const fm_group_args *args, const fm_context *context,
                                 fm_group **group, fm_group_address *address);

/* Takes all R addresses in the order of the ranks, and refuses ranks that disagree. It waits for no
 * peer, except that NCCL sets up its connections here, within the timeout. The peers must not be
 * destroyed yet. */
FM_API fm_status fm_group_connect(fm_group *group, const fm_group_address *addresses);

/* FM_OK, or how the group first failed, and then *rank (optional) and fm_last_error() name the rank
 * at fault; otherwise *rank is -1. With a context, it first waits for that context's stream, which
 * is the bounded way to do so under NCCL. With NULL, it tells what is known by now.
 * NCCL has no timeout of its own: when the group's has passed, this revokes the communicator. Under
 * an NCCL without ncclCommRevoke, the group splits off a communicator of its own, and aborts that.
 * If NCCL was missing several peers' messages, as it is once a connection breaks, *rank is -1, as
 * it is if ranks combined different dispatches.
 *
 * A failure is final. The call that meets it, and each later one, gives counts of 0, rows of -1 and
 * sums of NaN, and passes the failure on, so that the peers do not wait. On the CPU those calls
 * return it too. On a GPU only calls made after the device met it can, so ask here. */
FM_API fm_status fm_group_status(fm_group *group, const fm_context *context, int32_t *rank);

/* Takes NULL, and a group in any state. On the CPU it waits for no peer. On a GPU it waits for the
 * device, as fm_group_status does. Memory that a peer process still maps after a second is freed
 * later, when this process next makes or destroys a group. */
FM_API void fm_group_destroy(fm_group *group);

#ifdef __cplusplus
}
#endif

#endif
