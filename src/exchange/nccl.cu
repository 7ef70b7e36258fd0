/* NCCL is found in the running process, since the caller's communicator came from there.
 *
 * Its kernels wait without a limit. So a small kernel before and after each transfer advances a
 * heartbeat in the host's memory, and whenever the host waits, it watches that. If a transfer
 * outlasts the timeout, the host fails the group and revokes the communicator, which ends NCCL's
 * kernels. An NCCL that cannot revoke can only abort, which frees the communicator, so there the
 * group splits off one of its own. Its host calls wait without a limit too, when they connect or
 * abort, so those run on a thread that can be left behind. */
#include "exchange/gpu/nccl.cuh"

#include <atomic>
#include <chrono>
#include <dlfcn.h>
#include <new>
#include <pthread.h>
#include <string.h>
#include <thread>

namespace {

/* RCCL has the same functions, under the same names. */
#ifdef FM_WITH_HIP
constexpr char NCCL_FILE[] = "librccl.so.1";
#else
constexpr char NCCL_FILE[] = "libnccl.so.2";
#endif

/* From nccl.h, where they have not changed since version 2.18. */
enum {
  NCCL_SUCCESS = 0,
  NCCL_CUDA_ERROR = 1,
  NCCL_SYSTEM_ERROR = 2,
  NCCL_IN_PROGRESS = 7,
  NCCL_BYTES = 1
};

struct library {
  int (*count)(void *comm, int *ranks);
  int (*user_rank)(void *comm, int *rank);
  int (*device)(void *comm, int *device);
  int (*group_start)();
  int (*group_end)();
  int (*send)(const void *from, size_t count, int type, int peer, void *comm, cudaStream_t);
  int (*recv)(void *to, size_t count, int type, int peer, void *comm, cudaStream_t);
  int (*async_error)(void *comm, int *result);
  const char *(*error_string)(int result);
  int (*split)(void *comm, int color, int key, void **part, void *config);
  int (*abort)(void *comm);
  int (*revoke)(void *comm, int flags); /* NULL before version 2.28 */
};

/* The rows in the messages to and from a peer: -1 if both sides know that they are of no use. */
struct traffic {
  int32_t sent, received;
};

/* In the host's memory, where the device reaches it too. */
struct heartbeat {
  volatile uint64_t beats; /* odd during a transfer */
  volatile bool stopped;
  traffic with[FM_MAX_RANKS];
};

using steady = std::chrono::steady_clock;

} // namespace

struct fm_nccl {
  library calls;
  cudaStream_t transfer_stream, watchdog_stream;
  cudaEvent_t packed, landed;
  heartbeat *shared;
  /* Copies, which outlive the group if a thread is left behind. */
  int rank, ranks;
  int64_t timeout_ns;
  fm_peer peers[FM_MAX_RANKS];
  void *comm;          /* the caller's, or else a split of it */
  bool has_ended;      /* by a revocation or an abort */
  bool is_left_behind; /* a thread may still be using all this, and the messages */
};

namespace {

/* Names a peer only if the messages single one out. NCCL stops all traffic once a connection
 * breaks, so then those of healthy peers are missing too. */
__device__ void blame(const fm_mail &mail, const fm_desk &desk) {
  const uint64_t n = fm_progress_of(&mail)->round;
  int staged = 0, missing = 0, suspect = 0;
  for (int peer = 0; peer < mail.ranks; peer++) {
    if (!mail.peers[peer].staged)
      continue;
    staged++;
    const bool is_missing = fm_notice_from(&mail, n, peer)->round != n;
    missing += is_missing;
    suspect = is_missing || !missing ? peer : suspect;
  }
  fm_raise(
      mail, desk,
      fm_failure_of(FM_FAILED_SILENT, missing == 1 || staged == 1 ? suspect : FM_UNKNOWN_RANK));
}

__global__ void find_culprit(const fm_mail mail, const fm_desk desk) { blame(mail, desk); }

/* Whatever a stopped transfer left in the messages, no receive will take it for rows. */
__global__ void beat(const fm_mail mail, const fm_desk desk, heartbeat *shared) {
  if (shared->stopped)
    blame(mail, desk);
  shared->beats = shared->beats + 1;
}

__global__ void report_traffic(const fm_mail mail, heartbeat *shared) {
  const uint64_t n = fm_progress_of(&mail)->round;
  const int peer = (int)threadIdx.x;
  if (!mail.peers[peer].staged)
    return;
  const fm_notice *to = fm_notice_to(&mail, n, peer);
  const fm_notice *from = fm_notice_from(&mail, n, peer);
  const bool agreed = !to->failure && !from->failure && to->signature == from->signature;
  shared->with[peer] = agreed ? traffic{to->rows, from->rows} : traffic{-1, -1};
}

fm_nccl &nccl_of(const fm_group *group) { return *fm_gpu_rank_of(group).nccl; }

fm_exec on_stream(const fm_group *group, cudaStream_t stream) {
  fm_exec exec = group->exec;
  exec.context.stream = stream;
  return exec;
}

fm_status find_library(library &calls) {
  void *loaded = dlopen(NCCL_FILE, RTLD_LAZY | RTLD_NOLOAD);
  const auto find = [&](auto &function, const char *name) {
    function =
        (std::remove_reference_t<decltype(function)>)dlsym(loaded ? loaded : RTLD_DEFAULT, name);
    return function != nullptr;
  };
  find(calls.revoke, "ncclCommRevoke");
  if (find(calls.count, "ncclCommCount") && find(calls.user_rank, "ncclCommUserRank") &&
      find(calls.device, "ncclCommCuDevice") && find(calls.group_start, "ncclGroupStart") &&
      find(calls.group_end, "ncclGroupEnd") && find(calls.send, "ncclSend") &&
      find(calls.recv, "ncclRecv") && find(calls.async_error, "ncclCommGetAsyncError") &&
      find(calls.error_string, "ncclGetErrorString") && find(calls.split, "ncclCommSplit") &&
      find(calls.abort, "ncclCommAbort"))
    return FM_OK;
  return fm_fail(FM_UNSUPPORTED, "nccl: expected %s, 2.18 or later, to be loaded in this process",
                 NCCL_FILE);
}

fm_status nccl_status(const library &calls, int result, const char *action) {
  if (result == NCCL_SUCCESS)
    return FM_OK;
  return fm_fail(FM_DEVICE_ERROR, "NCCL could not %s: %s", action, calls.error_string(result));
}

fm_status check_communicator(const fm_group *group, const library &calls) {
  void *comm = group->args.nccl;
  int ranks = 0, rank = 0, device = 0;
  const char *action = "describe the communicator";
  FM_TRY(nccl_status(calls, calls.count(comm, &ranks), action));
  FM_TRY(nccl_status(calls, calls.user_rank(comm, &rank), action));
  FM_TRY(nccl_status(calls, calls.device(comm, &device), action));
  const fm_mail &mail = group->mail;
  const int own_device = group->exec.context.device_index;
  if (ranks == mail.ranks && rank == mail.rank && device == own_device)
    return FM_OK;
  return fm_fail(FM_INVALID_ARGUMENT,
                 "nccl: expected rank %d of %d on device %d, got rank %d of %d on device %d",
                 mail.rank, mail.ranks, own_device, rank, ranks, device);
}

/* Polls for at most the group's timeout. */
template <class Done> bool poll_until(const fm_group *group, Done done) {
  const steady::time_point start = steady::now();
  for (;;) {
    const steady::duration waited = steady::now() - start;
    if (done())
      return true;
    if (waited > std::chrono::nanoseconds(group->mail.timeout_ns))
      return false;
    if (waited > std::chrono::milliseconds(1))
      std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

bool is_busy(cudaStream_t stream) {
  return fm_handled(cudaStreamQuery(stream)) == cudaErrorNotReady;
}

/* Runs `call` on a thread of its own, and gives NCCL_IN_PROGRESS if that outlasts the timeout. It
 * must hold copies of all that it uses, apart from the fm_nccl. */
template <class Call> int within_timeout(const fm_group *group, Call call) {
  struct errand {
    Call call;
    int device;
    std::atomic<int> result{NCCL_IN_PROGRESS};
  };
  errand *shared = new (std::nothrow) errand{call, group->exec.context.device_index};
  const auto serve = [](void *given) -> void * {
    errand &own = *(errand *)given;
    own.result = cudaSetDevice(own.device) == cudaSuccess ? own.call() : NCCL_CUDA_ERROR;
    return nullptr;
  };
  pthread_t thread;
  if (!shared || pthread_create(&thread, nullptr, serve, shared) != 0) {
    delete shared;
    return NCCL_SYSTEM_ERROR;
  }
  if (!poll_until(group, [&] { return shared->result != NCCL_IN_PROGRESS; })) {
    pthread_detach(thread);
    nccl_of(group).is_left_behind = true;
    return NCCL_IN_PROGRESS;
  }
  pthread_join(thread, nullptr);
  const int result = shared->result;
  delete shared;
  return result;
}

/* Ends the communicator's kernels, and it for good. */
void end_communicator(const fm_group *group) {
  fm_nccl &nccl = nccl_of(group);
  if (nccl.has_ended || !nccl.comm)
    return;
  nccl.has_ended = true;
  within_timeout(group, [&nccl] {
    (void)(nccl.calls.revoke ? nccl.calls.revoke(nccl.comm, 0) : nccl.calls.abort(nccl.comm));
    return (int)NCCL_SUCCESS;
  });
}

/* Names the culprit first, from messages that are still as NCCL's kernels left them. */
fm_status stop(const fm_group *group) {
  fm_nccl &nccl = nccl_of(group);
  const fm_exec exec = on_stream(group, nccl.watchdog_stream);
  nccl.shared->stopped = true;
  FM_TRY(fm_launch(find_culprit, {dim3(1), 1, 0}, &exec, group->mail, fm_gpu_rank_of(group).desk));
  poll_until(group, [&] { return *group->failure; });
  end_communicator(group);
  return FM_OK;
}

/* A run of bytes of each message, from `first` to where `ends_with(peer)` says. */
struct ends {
  int64_t sent, received;
};

/* A communicator that does not block has yet to do what `result` is of. */
int outcome(const fm_nccl &nccl, void *comm, int result) {
  const steady::time_point start = steady::now();
  while (result == NCCL_IN_PROGRESS && nccl.calls.async_error(comm, &result) == NCCL_SUCCESS)
    if (steady::now() - start > std::chrono::nanoseconds(nccl.timeout_ns))
      break;
  return result == NCCL_IN_PROGRESS ? NCCL_SYSTEM_ERROR : result;
}

template <class Ends> int enqueue(const fm_nccl &nccl, int64_t first, Ends ends_with) {
  int result = nccl.calls.group_start();
  const auto note = [&](int next) {
    result = result == NCCL_SUCCESS || result == NCCL_IN_PROGRESS ? next : result;
  };
  for (int peer = 0; peer < nccl.ranks; peer++) {
    const fm_peer &with = nccl.peers[peer];
    const ends end = with.staged ? ends_with(peer) : ends{};
    if (end.sent > first)
      note(nccl.calls.send(with.out + first, end.sent - first, NCCL_BYTES, peer, nccl.comm,
                           nccl.transfer_stream));
    if (end.received > first)
      note(nccl.calls.recv(with.in + first, end.received - first, NCCL_BYTES, peer, nccl.comm,
                           nccl.transfer_stream));
  }
  note(nccl.calls.group_end());
  return outcome(nccl, nccl.comm, result);
}

/* If NCCL refuses, as it does once it has lost a peer, the group fails on the device. */
template <class Ends> fm_status transfer(const fm_group *group, int64_t first, Ends ends_with) {
  const fm_nccl &nccl = nccl_of(group);
  const fm_exec exec = on_stream(group, nccl.transfer_stream);
  const auto count_beat = [&] {
    return fm_launch(beat, {dim3(1), 1, 0}, &exec, group->mail, fm_gpu_rank_of(group).desk,
                     nccl.shared);
  };
  FM_TRY(count_beat());
  if (!nccl.shared->stopped && enqueue(nccl, first, ends_with) != NCCL_SUCCESS)
    nccl.shared->stopped = true;
  return count_beat();
}

constexpr int64_t NOTICE_BYTES = sizeof(fm_notice);
ends notices_only(int) { return {NOTICE_BYTES, NOTICE_BYTES}; }

/* NCCL connects to a peer, and allocates, on first use. */
int connect(fm_nccl &nccl, void *callers) {
  if (!nccl.comm) {
    const int result =
        outcome(nccl, callers, nccl.calls.split(callers, 0, nccl.rank, &nccl.comm, nullptr));
    if (result != NCCL_SUCCESS)
      return result;
  }
  return enqueue(nccl, 0, notices_only);
}

fm_status transfer_real_rows(const fm_group *group, const fm_round &round) {
  const fm_nccl &nccl = nccl_of(group);
  const fm_exec exec = on_stream(group, nccl.transfer_stream);
  FM_TRY(transfer(group, 0, notices_only));
  FM_TRY(
      fm_launch(report_traffic, {dim3(1), group->mail.ranks, 0}, &exec, group->mail, nccl.shared));
  FM_TRY(fm_nccl_watch(group, nccl.transfer_stream));
  const auto end_of = [&](int32_t rows) {
    return rows < 0 ? 0 : fm_message_bytes(&round, fm_min(rows, round.most_packed));
  };
  return transfer(group, NOTICE_BYTES, [&](int peer) {
    return ends{end_of(nccl.shared->with[peer].sent), end_of(nccl.shared->with[peer].received)};
  });
}

} // namespace

fm_status fm_nccl_open(fm_group *group) {
  library calls;
  FM_TRY(find_library(calls));
  FM_TRY(check_communicator(group, calls));
  FM_TRY(fm_load_kernels(find_culprit, beat, report_traffic));
  fm_nccl *nccl = (fm_nccl *)calloc(1, sizeof *nccl);
  if (!nccl)
    return fm_fail(FM_UNSUPPORTED, "out of memory");
  fm_gpu_rank_of(group).nccl = nccl;
  nccl->calls = calls;
  nccl->rank = group->mail.rank;
  nccl->ranks = group->mail.ranks;
  nccl->timeout_ns = group->mail.timeout_ns;
  memcpy(nccl->peers, group->peers, nccl->ranks * sizeof(fm_peer));
  nccl->comm = calls.revoke ? group->args.nccl : nullptr;
  const char *action = "prepare for NCCL";
  FM_TRY(
      fm_cuda_status(cudaHostAlloc(&nccl->shared, sizeof(heartbeat), cudaHostAllocMapped), action));
  nccl->shared->beats = 0;
  nccl->shared->stopped = false;
  int least = 0, greatest = 0;
  FM_TRY(fm_cuda_status(cudaDeviceGetStreamPriorityRange(&least, &greatest), action));
  for (cudaStream_t *stream : {&nccl->transfer_stream, &nccl->watchdog_stream})
    FM_TRY(fm_cuda_status(cudaStreamCreateWithPriority(stream, cudaStreamNonBlocking, greatest),
                          action));
  for (cudaEvent_t *event : {&nccl->packed, &nccl->landed})
    FM_TRY(fm_cuda_status(cudaEventCreateWithFlags(event, cudaEventDisableTiming), action));
  const int result =
      within_timeout(group, [nccl, callers = group->args.nccl] { return connect(*nccl, callers); });
  if (result != NCCL_IN_PROGRESS) {
    FM_TRY(nccl_status(calls, result, "connect"));
    if (poll_until(group, [&] { return !is_busy(nccl->transfer_stream); }))
      return FM_OK;
  }
  /* An abort would free the communicator under the thread. */
  if (calls.revoke || !nccl->is_left_behind)
    FM_TRY(stop(group));
  return fm_fail(FM_TIMEOUT, "nccl: a rank on another machine did not connect in time");
}

fm_status fm_nccl_admit(const fm_group *group, const fm_exec *exec) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  if (group->args.synchronize)
    FM_TRY(fm_cuda_status(cudaStreamIsCapturing((cudaStream_t)exec->context.stream, &capture),
                          "ask about the stream"));
  if (capture == cudaStreamCaptureStatusNone)
    return FM_OK;
  return fm_fail(FM_UNSUPPORTED,
                 "context.stream: a graph cannot capture a group that has synchronize");
}

fm_status fm_nccl_carry(const fm_group *group, const fm_round &round, const fm_exec *exec) {
  const fm_nccl &nccl = nccl_of(group);
  const char *action = "order NCCL's stream";
  FM_TRY(fm_cuda_status(cudaEventRecord(nccl.packed, (cudaStream_t)exec->context.stream), action));
  FM_TRY(fm_cuda_status(cudaStreamWaitEvent(nccl.transfer_stream, nccl.packed), action));
  const int64_t whole = fm_message_bytes(&round, round.most_packed);
  FM_TRY(group->args.synchronize ? transfer_real_rows(group, round)
                                 : transfer(group, 0, [&](int) { return ends{whole, whole}; }));
  return fm_cuda_status(cudaEventRecord(nccl.landed, nccl.transfer_stream), action);
}

fm_status fm_nccl_join(const fm_group *group, const fm_exec *exec) {
  if (!fm_gpu_rank_of(group).nccl)
    return FM_OK;
  return fm_cuda_status(
      cudaStreamWaitEvent((cudaStream_t)exec->context.stream, nccl_of(group).landed),
      "wait for NCCL's stream");
}

fm_status fm_nccl_watch(const fm_group *group, cudaStream_t stream) {
  const fm_nccl &nccl = nccl_of(group);
  for (bool has_stopped = false; is_busy(stream);) {
    const uint64_t beats = nccl.shared->beats;
    const auto has_moved = [&] { return nccl.shared->beats != beats || !is_busy(stream); };
    if (poll_until(group, has_moved) || beats % 2 == 0)
      continue;
    FM_TRY(stop(group));
    if (has_stopped)
      return *group->failure ? FM_OK : fm_fail(FM_TIMEOUT, "nccl: a transfer did not end in time");
    has_stopped = true;
  }
  return fm_cuda_status(cudaStreamSynchronize(stream), "finish the stream's work");
}

bool fm_nccl_close(fm_group *group) {
  fm_nccl &nccl = nccl_of(group);
  const auto is_idle = [&] {
    return nccl.shared->beats % 2 == 0 && !is_busy(nccl.transfer_stream);
  };
  if (nccl.is_left_behind || (nccl.landed && !poll_until(group, is_idle) &&
                              (stop(group) != FM_OK || !poll_until(group, is_idle))))
    return false;
  if (!nccl.calls.revoke)
    end_communicator(group);
  if (nccl.is_left_behind)
    return false;
  for (cudaEvent_t event : {nccl.packed, nccl.landed})
    if (event)
      (void)fm_handled(cudaEventDestroy(event));
  for (cudaStream_t stream : {nccl.transfer_stream, nccl.watchdog_stream})
    if (stream)
      (void)fm_handled(cudaStreamDestroy(stream));
  (void)fm_handled(cudaFreeHost(nccl.shared));
  free(&nccl);
  return true;
}
