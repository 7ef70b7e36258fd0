/* Starts the ranks and judges how they end. This process never starts CUDA, which does not survive
 * a fork. */
#include "ranks.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SKIPPED = 77, MOST_SECONDS = 120 };

static struct {
  pthread_barrier_t barrier;
  fm_group_address slots[RANKS];
  volatile pid_t victim;
} *shared;

int own_rank;
const char *scenario = "start";

void require(bool holds, const char *condition, const char *file, int line) {
  if (holds)
    return;
  printf("FAIL %s, rank %d: %s:%d: %s (last error: %s)\n", scenario, own_rank, file, line,
         condition, fm_last_error());
  _exit(1);
}

void meet(void) { pthread_barrier_wait(&shared->barrier); }

void gather(const void *own, void *all, size_t bytes) {
  REQUIRE(bytes <= sizeof *shared->slots);
  memcpy(&shared->slots[own_rank], own, bytes);
  meet();
  for (size_t r = 0; r < RANKS; r++)
    memcpy((char *)all + r * bytes, &shared->slots[r], bytes);
  meet();
}

void be_killed(void) {
  shared->victim = getpid();
  (void)raise(SIGKILL);
}

static int run_rank(void) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  alarm(MOST_SECONDS);
  const fm_context gpu = {sizeof gpu, .device_type = fm_gpu_type()};
  if (fm_context_check(&gpu) != FM_OK) {
    if (own_rank == 0)
      printf("skipping the processes on a GPU: %s\n", fm_last_error());
    return SKIPPED;
  }
  run_scenarios();
  return 0;
}

int main(void) {
  (void)setvbuf(stdout, NULL, _IOLBF, 0);
  shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  REQUIRE(shared != MAP_FAILED);
  pthread_barrierattr_t attributes;
  pthread_barrierattr_init(&attributes);
  pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  REQUIRE(pthread_barrier_init(&shared->barrier, &attributes, RANKS) == 0);
  for (own_rank = 0; own_rank < RANKS; own_rank++) {
    const pid_t child = fork();
    REQUIRE(child >= 0);
    if (child == 0)
      _exit(run_rank());
  }
  int result = 0;
  for (int ended = 0; ended < RANKS; ended++) {
    int status = 0;
    const pid_t child = wait(&status);
    if (child == shared->victim)
      continue;
    if (WIFSIGNALED(status))
      printf("FAIL: a rank ended with the signal \"%s\"\n", strsignal(WTERMSIG(status)));
    result = WIFSIGNALED(status) ? 1 : WEXITSTATUS(status);
    if (result != 0 && result != SKIPPED)
      break;
  }
  return result;
}
