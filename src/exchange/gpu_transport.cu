/* A GPU rank's memory, and how its peers on the machine reach it: directly in one process, and by
 * CUDA IPC between processes. */
#include "core/arena.h"
#include "core/device.h"
#include "exchange/gpu/nccl.cuh"
#include "exchange/lease.h"

#include <chrono>
#include <mutex>
#include <string.h>
#include <thread>

namespace {

struct handle {
  uint64_t serial; /* of the block, in its process */
  fm_lease lease;
  cudaIpcMemHandle_t exported;
  cudaError_t export_error; /* which matters only to another process */
};
static_assert(sizeof(handle) <= FM_GROUP_HANDLE_BYTES);

/* A block lives until the last rank of this process that may write to it is destroyed, and no other
 * process maps it. */
struct shared_block {
  shared_block *next;
  uint64_t serial;
  char *memory;
  int users;
  fm_lease lease;
};

std::mutex blocks_lock;
shared_block *blocks;
uint64_t last_serial;

fm_status out_of_memory() {
  return fm_fail(FM_UNSUPPORTED, "expected a little host memory, but there is none left");
}

/* Frees the blocks that nobody uses, and returns whether the one of that memory is still there only
 * for other processes. */
bool free_unused_blocks(const char *memory) {
  const std::lock_guard<std::mutex> locked(blocks_lock);
  bool lingers = false;
  for (shared_block **link = &blocks; *link;) {
    shared_block *block = *link;
    if (block->users || !fm_end_lease(block->lease)) {
      lingers |= block->memory == memory && !block->users;
      link = &block->next;
      continue;
    }
    *link = block->next;
    (void)fm_handled(cudaFree(block->memory));
    free(block);
  }
  return lingers;
}

fm_status make_block(fm_group *group) {
  free_unused_blocks(nullptr);
  shared_block *block = (shared_block *)calloc(1, sizeof *block);
  if (!block)
    return out_of_memory();
  const cudaError_t error = fm_gpu_allocate_for_peers(&block->memory, group->block_bytes);
  if (error != cudaSuccess) {
    free(block);
    return fm_cuda_status(error, "allocate the group's memory");
  }
  group->mail.block = group->peers[group->mail.rank].out = block->memory;
  fm_gpu_rank_of(group).shares[group->mail.rank] = true;
  handle made;
  memset(&made, 0, sizeof made);
  made.export_error = fm_handled(cudaIpcGetMemHandle(&made.exported, block->memory));
  made.lease = fm_offer_lease();
  const std::lock_guard<std::mutex> locked(blocks_lock);
  made.serial = ++last_serial;
  *block = {blocks, made.serial, block->memory, 1, made.lease};
  blocks = block;
  memcpy(group->address.handle, &made, sizeof made);
  return FM_OK;
}

/* NULL if its rank and all other users are gone. */
char *share_block(uint64_t serial) {
  const std::lock_guard<std::mutex> locked(blocks_lock);
  for (shared_block *block = blocks; block; block = block->next)
    if (block->serial == serial && block->users) {
      block->users++;
      return block->memory;
    }
  return nullptr;
}

void leave_block(const char *memory) {
  const std::lock_guard<std::mutex> locked(blocks_lock);
  for (shared_block *block = blocks; block; block = block->next)
    block->users -= block->memory == memory;
}

fm_status reach_device(const fm_group *group, int device) {
  if (device == group->exec.context.device_index)
    return FM_OK;
  const cudaError_t error = fm_handled(cudaDeviceEnablePeerAccess(device, 0));
  return fm_cuda_status(error == cudaErrorPeerAccessAlreadyEnabled ? cudaSuccess : error,
                        "write to a peer's device");
}

fm_status map_block(fm_group *group, const fm_address &address) {
  fm_gpu_rank &rank = fm_gpu_rank_of(group);
  char *&out = group->peers[address.rank].out;
  handle theirs;
  memcpy(&theirs, address.handle, sizeof theirs);
  if (address.process == group->address.process) {
    out = share_block(theirs.serial);
    rank.shares[address.rank] = out != nullptr;
    return out ? reach_device(group, address.device_index)
               : fm_fail(FM_TIMEOUT, "rank %d is gone", address.rank);
  }
  const int lease = rank.leases[address.rank] = fm_take_lease(address.process, theirs.lease);
  cudaError_t error = theirs.export_error;
  if (error == cudaSuccess && lease >= 0)
    error = fm_handled(
        cudaIpcOpenMemHandle((void **)&out, theirs.exported, cudaIpcMemLazyEnablePeerAccess));
  rank.imports[address.rank] = error == cudaSuccess && lease >= 0;
  if (rank.imports[address.rank])
    return FM_OK;
  if (lease >= 0)
    fm_return_lease(lease);
  return fm_fail(
      FM_DEVICE_ERROR,
      FM_RUNTIME " could not map the memory of rank %d: %s. If it cannot be shared, give each "
                 "rank its own `machine`, and `nccl`",
      address.rank, lease < 0 ? "its process is gone or out of reach" : cudaGetErrorString(error));
}

/* The default stream does not order the user's, so the host waits. */
fm_status settle(cudaError_t error) {
  return fm_cuda_status(error == cudaSuccess ? cudaStreamSynchronize(nullptr) : error,
                        "set up the group's memory");
}

fm_status open_rank(fm_group *group) {
  group->own = calloc(1, sizeof(fm_gpu_rank));
  if (!group->own)
    return out_of_memory();
  fm_failure *&failure = fm_gpu_rank_of(group).desk.host_failure;
  FM_TRY(fm_cuda_status(cudaHostAlloc(&failure, sizeof *failure, cudaHostAllocMapped),
                        "allocate host memory"));
  *failure = 0;
  group->failure = failure;
  for (const auto load : {fm_load_round_kernels, fm_load_all_to_all_kernels,
                          fm_load_dispatch_kernels, fm_load_combine_kernels})
    FM_TRY(load());
  if (!group->mail.block)
    FM_TRY(make_block(group));
  return settle(cudaMemset(group->mail.block, 0, group->mail.tables_at));
}

void lay_out_scratch(fm_group *group, fm_arena *arena) {
  const auto take = [&](auto *&piece, int64_t count) {
    const int64_t bytes = fm_round_up(count * (int64_t)sizeof *piece, FM_MAIL_LINE);
    piece = (std::remove_reference_t<decltype(piece)>)fm_arena_take(arena, bytes, 1);
  };
  fm_mail &mail = group->mail;
  fm_desk &desk = fm_gpu_rank_of(group).desk;
  take(mail.peers, mail.ranks);
  take(desk.awaited, 1);
  take(desk.arrived, 1);
  take(desk.checksum, 1);
  take(desk.packed, mail.ranks);
  take(desk.starts, mail.local_experts);
  take(desk.cells, mail.local_experts * fm_max(FM_MOST_RUNS, mail.ranks) + FM_CELL_PADDING);
  take(desk.tickets, mail.ranks * group->args.max_tokens * group->args.max_choices);
  for (fm_peer *peer = group->peers; peer < group->peers + mail.ranks; peer++)
    if (peer->staged) {
      take(peer->out, (int64_t)group->message_bytes);
      take(peer->in, (int64_t)group->message_bytes);
    }
}

fm_status connect_rank(fm_group *group, const fm_address *addresses) {
  const int ranks = group->mail.ranks;
  for (int r = 0; r < ranks; r++)
    if (!group->peers[r].staged && !group->peers[r].out)
      FM_TRY(map_block(group, addresses[r]));
  fm_arena arena = {};
  lay_out_scratch(group, &arena);
  const size_t bytes = arena.used;
  char *&scratch = fm_gpu_rank_of(group).scratch;
  FM_TRY(fm_cuda_status(cudaMalloc(&scratch, bytes), "allocate the group's memory"));
  arena = {scratch, 0};
  lay_out_scratch(group, &arena);
  FM_TRY(settle(cudaMemset(scratch, 0, bytes)));
  FM_TRY(settle(cudaMemcpy((void *)group->mail.peers, group->peers, ranks * sizeof(fm_peer),
                           cudaMemcpyHostToDevice)));
  return group->staged ? fm_nccl_open(group) : FM_OK;
}

fm_status finish(fm_group *group, const fm_exec *exec) {
  cudaStream_t stream = (cudaStream_t)exec->context.stream;
  if (group->connected && group->staged)
    return fm_nccl_watch(group, stream);
  return fm_cuda_status(cudaStreamSynchronize(stream), "finish the stream's work");
}

fm_status release(const void *given, const fm_exec *) {
  fm_group *group = *(fm_group *const *)given;
  fm_gpu_rank &rank = fm_gpu_rank_of(group);
  if (rank.nccl && !fm_nccl_close(group))
    return FM_OK;
  (void)fm_handled(cudaDeviceSynchronize()); /* the rank's kernels may be queued on any stream */
  for (int r = 0; r < group->mail.ranks; r++)
    if (rank.imports[r]) {
      (void)fm_handled(cudaIpcCloseMemHandle(group->peers[r].out));
      fm_return_lease(rank.leases[r]);
    } else if (rank.shares[r]) {
      leave_block(group->peers[r].out);
    }
  (void)fm_handled(cudaFree(rank.scratch));
  (void)fm_handled(cudaFreeHost(rank.desk.host_failure));
  /* Peers usually leave at about the same time. If not, a later group frees the block. */
  const int64_t patience_ns = fm_min(group->mail.timeout_ns, 1000000000);
  const int64_t start = fm_host_nanoseconds();
  while (free_unused_blocks(group->mail.block) && fm_host_nanoseconds() - start < patience_ns)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return FM_OK;
}

void close_rank(fm_group *group) {
  if (group->own)
    fm_gpu_run_on_device(release, (const void *)&group, &group->exec);
  free(group->own);
}

} // namespace

FM_HOST_DATA const fm_transport fm_gpu_transport = {open_rank, connect_rank, finish, close_rank};
