#define _GNU_SOURCE
#include "cpu/fork.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static bool is_forked;

/* Only the thread that came through the fork uses it. */
static struct {
  bool exists;
  sem_t asked, done;
  void (*body)(void *);
  void *argument;
} deputy;

/* The ninth field of a process's stat holds its flags, among them PF_FORKNOEXEC. */
static bool kernel_says_forked(void) {
  enum { FLAGS_AFTER_NAME = 7, FORKED_WITHOUT_EXEC = 0x40 };
  char line[512] = "";
  FILE *file = fopen("/proc/self/stat", "re");
  const char *at = file && fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
  if (file)
    (void)fclose(file);
  for (int field = 0; at && field < FLAGS_AFTER_NAME; field++)
    at = strchr(at + 1, ' ');
  const unsigned long flags = at ? strtoul(at, NULL, 10) : 0;
  /* A sandbox may keep no flags, and the deputy is safe in any process. */
  return flags == 0 || flags & FORKED_WITHOUT_EXEC;
}

static void note_fork(void) {
  is_forked = true;
  deputy.exists = false;
  deputy.body = NULL;
}

__attribute__((constructor)) static void watch_for_forks(void) {
  is_forked = kernel_says_forked();
  pthread_atfork(NULL, NULL, note_fork);
}

bool fm_came_through_fork(void) { return is_forked && syscall(SYS_gettid) == getpid(); }

static void *serve(void *unused) {
  (void)unused;
  for (;;)
    if (sem_wait(&deputy.asked) == 0) {
      deputy.body(deputy.argument);
      sem_post(&deputy.done);
    }
  return NULL;
}

static bool start_deputy(void) {
  pthread_t thread;
  return sem_init(&deputy.asked, 0, 0) == 0 && sem_init(&deputy.done, 0, 0) == 0 &&
         pthread_create(&thread, NULL, serve, NULL) == 0 && pthread_detach(thread) == 0;
}

static bool is_done_soon(void) {
  enum { SECOND = 1000000000 };
  struct timespec until;
  clock_gettime(CLOCK_REALTIME, &until);
  until.tv_nsec += SECOND / 20;
  until.tv_sec += until.tv_nsec / SECOND;
  until.tv_nsec %= SECOND;
  return sem_timedwait(&deputy.done, &until) == 0;
}

void fm_run_on_deputy(void (*body)(void *), void *argument, fm_watch *watch) {
  deputy.exists = deputy.exists || start_deputy();
  if (!deputy.exists || deputy.body) /* the watch's function may have made this call */
    return;
  deputy.body = body;
  deputy.argument = argument;
  sem_post(&deputy.asked);
  while (!is_done_soon())
    fm_keep_watch(watch);
  deputy.body = NULL;
}
