/* NCCL, if it is installed. It takes several ranks on one GPU if each seems to be on a host of its
 * own, and then they talk over the loopback interface. */
#include "ranks.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct unique_id {
  char bytes[128];
} unique_id;

static void *find(const char *name) {
  void *library =
      dlopen(fm_gpu_type() == FM_DEVICE_HIP ? "librccl.so.1" : "libnccl.so.2", RTLD_LAZY);
  return library ? dlsym(library, name) : NULL;
}

void *nccl_communicator(void) {
  char host[32];
  (void)snprintf(host, sizeof host, "fulmen-rank-%d", own_rank);
  setenv("NCCL_HOSTID", host, 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_NET", "Socket", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
  setenv("NCCL_RAS_ENABLE", "0", 1); /* which listens on a port that every job shares */
  int (*make_id)(unique_id *) = (int (*)(unique_id *))find("ncclGetUniqueId");
  int (*join)(void **, int, unique_id, int) =
      (int (*)(void **, int, unique_id, int))find("ncclCommInitRank");
  if (!make_id || !join)
    return NULL;
  unique_id id = {{0}}, ids[RANKS];
  REQUIRE(own_rank != 0 || make_id(&id) == 0);
  gather(&id, ids, sizeof id);
  void *communicator = NULL;
  REQUIRE(join(&communicator, RANKS, ids[0], own_rank) == 0);
  return communicator;
}
