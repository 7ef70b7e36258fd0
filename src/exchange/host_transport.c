/* How CPU ranks reach each other. A block that the caller did not give is a file in memory with no
 * name, which a peer opens through /proc: so a killed rank leaves nothing behind, and a block lasts
 * while any rank has it mapped. Staged messages go by the caller's messenger. */
#define _GNU_SOURCE
#include "exchange/host.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

typedef struct handle {
  uint64_t descriptor, inode;
} handle;

/* Of the messages to and from a staged peer. */
typedef enum transfer { IDLE, UNDER_WAY, BROKEN } transfer;

typedef struct host {
  int descriptor;
  bool all_know; /* of the failure, so there is nothing more to post */
  transfer transfers[];
} host;

static fm_status refuse(const char *what, size_t bytes, int32_t rank) {
  return fm_fail(FM_UNSUPPORTED, "cannot %s %zu bytes for rank %d: %s", what, bytes, rank,
                 strerror(errno));
}

/* Private memory if `descriptor` is -1. Only the pages that rows reach are ever backed. */
static char *map(int descriptor, size_t bytes) {
  const int flags = descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
  void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  return memory == MAP_FAILED ? NULL : memory;
}

static fm_status open_host(fm_group *group) {
  fm_mail *mail = &group->mail;
  host *own = group->own = calloc(1, sizeof *own + (size_t)mail->ranks * sizeof(transfer));
  if (!own)
    return refuse("allocate", sizeof *own, mail->rank);
  own->descriptor = -1;
  if (!mail->block) {
    struct stat file;
    own->descriptor = memfd_create("fulmen-group", MFD_CLOEXEC);
    if (own->descriptor >= 0 && ftruncate(own->descriptor, (off_t)group->block_bytes) == 0 &&
        fstat(own->descriptor, &file) == 0)
      mail->block = group->peers[mail->rank].out = map(own->descriptor, group->block_bytes);
    if (!mail->block)
      return refuse("allocate", group->block_bytes, mail->rank);
    const handle ours = {(uint64_t)own->descriptor, file.st_ino};
    memcpy(group->address.handle, &ours, sizeof ours);
  }
  memset(mail->block, 0, (size_t)mail->tables_at);
  group->failure = &fm_progress_of(mail)->failure;
  return FM_OK;
}

/* A peer that is gone may have had its descriptor, or its process id, reused. */
static char *map_block(const fm_address *address, size_t bytes) {
  handle theirs;
  memcpy(&theirs, address->handle, sizeof theirs);
  char path[64];
  (void)snprintf(path, sizeof path, "/proc/%d/fd/%d", (int)address->process,
                 (int)theirs.descriptor);
  struct stat file;
  if (stat(path, &file) != 0)
    return NULL;
  errno = ESTALE;
  if (file.st_ino != theirs.inode || (size_t)file.st_size != bytes)
    return NULL;
  const int descriptor = open(path, O_RDWR | O_CLOEXEC);
  if (descriptor < 0)
    return NULL;
  char *block = map(descriptor, bytes);
  close(descriptor);
  return block;
}

static fm_status connect_host(fm_group *group, const fm_address *addresses) {
  for (int32_t r = 0; r < group->mail.ranks; r++) {
    fm_peer *peer = &group->peers[r];
    if (peer->staged) {
      peer->out = map(-1, 2 * group->message_bytes);
      if (!peer->out)
        return refuse("allocate", 2 * group->message_bytes, r);
      peer->in = peer->out + group->message_bytes;
    } else if (!peer->out) {
      peer->out = map_block(&addresses[r], group->block_bytes);
      if (!peer->out)
        return refuse("map", group->block_bytes, r);
    }
  }
  group->mail.peers = group->peers;
  return FM_OK;
}

static void close_host(fm_group *group) {
  const fm_messenger *messenger = &group->args.messenger;
  host *own = group->own;
  if (!own)
    return;
  const bool released = messenger->close && messenger->close(messenger->user) >= 0;
  for (int32_t r = 0; r < group->mail.ranks; r++) {
    const fm_peer *peer = &group->peers[r];
    if (peer->out &&
        (peer->staged ? released || own->transfers[r] == IDLE : group->address.own_memory))
      munmap(peer->out, peer->staged ? 2 * group->message_bytes : group->block_bytes);
  }
  if (own->descriptor >= 0)
    close(own->descriptor);
  free(own);
}

const fm_transport fm_host_transport = {
    .open = open_host, .connect = connect_host, .close = close_host};

void fm_host_post(const fm_exchange *exchange, uint64_t round, uint32_t checksum) {
  const fm_mail *mail = &exchange->round.mail;
  const fm_messenger *messenger = &exchange->group->args.messenger;
  host *own = exchange->group->own;
  const fm_failure failure = fm_progress_of(mail)->failure;
  /* Each rank starts after itself, so that no peer is the last for all. */
  for (int32_t i = 1; i <= mail->ranks; i++) {
    const int32_t r = (mail->rank + i) % mail->ranks;
    const fm_peer *peer = &mail->peers[r];
    if (peer->staged && (own->all_know || own->transfers[r] != IDLE))
      continue;
    fm_notice *notice = fm_notice_to(mail, round, r);
    if (failure) {
      __atomic_store_n(&notice->failure, failure, __ATOMIC_RELAXED);
    } else {
      notice->signature = exchange->round.signature;
      notice->checksum = checksum;
    }
    __atomic_store_n(&notice->round, round, __ATOMIC_RELEASE);
    if (!peer->staged)
      continue;
    const size_t bytes =
        failure ? sizeof *notice : (size_t)fm_message_bytes(&exchange->round, notice->rows);
    const int32_t posted = messenger->post(messenger->user, r, peer->out, bytes, peer->in,
                                           exchange->group->message_bytes);
    own->transfers[r] = posted < 0 ? BROKEN : UNDER_WAY;
  }
  own->all_know |= failure != 0;
}

static bool has_arrived(const fm_group *group, uint64_t round, int32_t r) {
  const host *own = group->own;
  return own->transfers[r] == IDLE &&
         __atomic_load_n(&fm_notice_from(&group->mail, round, r)->round, __ATOMIC_ACQUIRE) >= round;
}

/* A failed rank waits only to see its messages through, which may need the messenger's polls. */
static bool must_wait(fm_group *group, uint64_t round) {
  const fm_messenger *messenger = &group->args.messenger;
  host *own = group->own;
  bool waits = false;
  for (int32_t r = 0; r < group->mail.ranks; r++) {
    if (own->transfers[r] == UNDER_WAY) {
      const int32_t done = messenger->poll(messenger->user, r);
      own->transfers[r] = done < 0 ? BROKEN : done ? IDLE : UNDER_WAY;
    }
    waits |= group->peers[r].staged ? own->transfers[r] == UNDER_WAY
                                    : !*group->failure && !has_arrived(group, round, r);
  }
  return waits;
}

/* Yields, since ranks may outnumber cores. A long wait sleeps for a small share of its length,
 * unless a messenger needs this thread. */
static void pause_after(int64_t waited_ns, bool staged) {
  if (staged || waited_ns < 4000000)
    sched_yield();
  else
    nanosleep(&(struct timespec){.tv_nsec = fm_min(waited_ns / 64, 1000000)}, NULL);
}

void fm_host_await(const fm_exchange *exchange, uint64_t round) {
  fm_group *group = exchange->group;
  host *own = group->own;
  const fm_mail *mail = &group->mail;
  fm_progress *progress = fm_progress_of(mail);
  const int64_t start = fm_host_nanoseconds();
  /* The clock is read before the last look, in case this thread was the one that stood still. */
  for (int64_t waited = 0; must_wait(group, round) && waited <= mail->timeout_ns;) {
    pause_after(waited, group->staged);
    fm_checkpoint();
    waited = fm_host_nanoseconds() - start;
  }
  /* A peer's own report says more than another's silence, which may follow from it. */
  fm_failure reported = 0;
  fm_failure silent = 0;
  uint32_t checksum = 0;
  for (int32_t r = mail->ranks - 1; r >= 0; r--) {
    if (!has_arrived(group, round, r)) {
      silent = fm_failure_of(FM_FAILED_SILENT, r);
      if (own->transfers[r] == UNDER_WAY)
        own->transfers[r] = BROKEN;
      continue;
    }
    const fm_failure failure =
        fm_notice_failure(&exchange->round, fm_notice_from(mail, round, r), r);
    reported = failure ? failure : reported;
    checksum += fm_notice_from(mail, round, r)->checksum;
  }
  if (!reported && !silent && checksum)
    reported = fm_failure_of(FM_FAILED_CHECKSUM, FM_UNKNOWN_RANK);
  own->all_know |= reported != 0;
  if (!progress->failure)
    progress->failure = reported ? reported : silent;
}
