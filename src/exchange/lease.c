#define _GNU_SOURCE
#include "exchange/lease.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static uint64_t inode_of(int descriptor) {
  struct stat file;
  return fstat(descriptor, &file) == 0 ? file.st_ino : 0;
}

fm_lease fm_offer_lease(void) {
  const int descriptor = memfd_create("fulmen-lease", MFD_CLOEXEC);
  return (fm_lease){descriptor, descriptor < 0 ? 0 : inode_of(descriptor)};
}

/* An ended offer has a size, for whoever opened it just before. */
static bool has_ended(int descriptor) { return lseek(descriptor, 0, SEEK_END) != 0; }

int fm_take_lease(uint64_t process, fm_lease lease) {
  char path[64];
  (void)snprintf(path, sizeof path, "/proc/%" PRIu64 "/fd/%" PRId64, process, lease.descriptor);
  const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
  if (descriptor < 0)
    return -1;
  if (inode_of(descriptor) == lease.inode && flock(descriptor, LOCK_SH | LOCK_NB) == 0 &&
      !has_ended(descriptor))
    return descriptor;
  close(descriptor);
  return -1;
}

/* A forked child may share the descriptor, so closing it would not be enough. */
void fm_return_lease(int descriptor) {
  flock(descriptor, LOCK_UN);
  close(descriptor);
}

bool fm_end_lease(fm_lease lease) {
  const int descriptor = (int)lease.descriptor;
  if (descriptor < 0)
    return true;
  if (flock(descriptor, LOCK_EX | LOCK_NB) != 0 || ftruncate(descriptor, 1) != 0)
    return false;
  close(descriptor);
  return true;
}
