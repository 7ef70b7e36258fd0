/* One rank of a group on the host, and what a kind of device does for it. */
#ifndef FM_EXCHANGE_GROUP_H
#define FM_EXCHANGE_GROUP_H

#include "core/dispatch.h"
#include "exchange/mail.h"

#include <fulmen/exchange.h>

FM_BEGIN_C

enum { FM_GROUP_AGREED = 7, FM_GROUP_HANDLE_BYTES = 128 };

/* What an fm_group_address holds. */
typedef struct fm_address {
  uint32_t format; /* 0 if the rank could not be made */
  int32_t rank;
  int64_t agreed[FM_GROUP_AGREED];
  uint64_t machine; /* equal for ranks that can share memory */
  uint64_t process; /* on one machine, equal for the ranks of one process */
  int32_t device_type, device_index;
  bool own_memory;                       /* the caller gave none */
  bool reaches_out;                      /* it has NCCL or a messenger */
  uint8_t handle[FM_GROUP_HANDLE_BYTES]; /* the transport's: how to map the block */
} fm_address;

/* On a GPU, each function but `close` is called with the group's device current. */
typedef struct fm_transport {
  /* Allocates mail.block unless the caller gave it, and clears its first mail.tables_at bytes. Sets
   * `failure`, and fills in address.handle. */
  fm_status (*open)(fm_group *group);
  /* The addresses agree, and each of `peers` says if it is staged. Fills in their other fields that
   * are still NULL, by mapping blocks and allocating messages, and then sets mail.peers. */
  fm_status (*connect)(fm_group *group, const fm_address *addresses);
  /* Waits for the stream, within bounds. NULL on the CPU. */
  fm_status (*finish)(fm_group *group, const fm_exec *exec);
  /* Follows any `open`, even one that failed. */
  void (*close)(fm_group *group);
} fm_transport;

struct fm_group {
  fm_group_args args; /* with the defaults filled in; `memory` went into `peers` */
  fm_exec exec;       /* of its creation */
  fm_address address;
  fm_mail mail;
  size_t block_bytes, message_bytes; /* the latter for the largest round */
  fm_peer *peers;                    /* [R], on the host */
  bool spent, connected; /* whether the transport has tried to connect, and has done so */
  bool staged;           /* whether any peer is */
  uint64_t open_round;   /* the signature that was sent and not yet received, or 0 */
  /* Where the host can read fm_progress.failure, or a copy of it, without waiting. */
  const volatile fm_failure *failure;
  const fm_transport *transport;
  void *own; /* the transport's */
};

FM_INLINE uint64_t fm_hash(uint64_t hash, int64_t value) {
  hash = (hash ^ (uint64_t)value) * 0x9e3779b97f4a7c15u + 1;
  return hash ^ hash >> 29;
}

fm_status fm_group_check_device(const fm_group *group, const fm_exec *exec);

/* The status for what is known of the group's failure. `culprit` is optional. */
fm_status fm_group_report(const fm_group *group, int32_t *culprit);

extern const fm_transport fm_host_transport, fm_gpu_transport;

FM_END_C

#endif
