/* Runs the tests in a worker process. A crash, a hang or a GPU fault ends the worker, and the next
 * one resumes the same test without the back ends that failed it. */
#include "runner.h"

#include "random.h"
#include "scope.h"

#include <omp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define MOST_REFERENCE_WORK 7e6

progress *now;
static options settings;
static uint32_t eligible; /* the back ends that the current test visits */
static double most_work;  /* of its cases, or 0 */
static scope pass_scope;
static uint64_t pass_seed;

static bool is_gpu(fm_backend backend) {
  return backend == FM_BACKEND_GPU || backend == FM_BACKEND_SM90;
}

fm_device_type gpu_type(void) {
  return fm_gpu_type() == FM_DEVICE_CPU ? FM_DEVICE_CUDA : fm_gpu_type();
}

static fm_context context_of(fm_backend backend) {
  return (fm_context){.struct_size = sizeof(fm_context),
                      .device_type = is_gpu(backend) ? gpu_type() : FM_DEVICE_CPU,
                      .backend = backend,
                      .max_sms = settings.max_sms};
}

fm_context backend_context(void) { return context_of(now->backend); }
bool backend_is_gpu(void) { return is_gpu(now->backend); }

bool next_backend(double work) {
  alarm(settings.timeout);
  now->variant_text[0] = '\0';
  /* Every pass, and what follows the loop, draws the same numbers whichever back ends run. */
  if (now->backend == NO_BACKEND)
    pass_seed = random_bits();
  else
    scope_end(pass_scope);
  random_seed(pass_seed);

  if (most_work && work > most_work) {
    now->too_large++;
    return false;
  }
  for (now->backend++; fm_backend_name(now->backend); now->backend++) {
    const bool too_slow = now->backend == FM_BACKEND_REFERENCE && work > MOST_REFERENCE_WORK;
    if (eligible >> now->backend & 1 && !too_slow) {
      now->outcomes[now->backend].ran = true;
      pass_scope = scope_begin();
      return true;
    }
  }
  now->backend = NO_BACKEND;
  return false;
}

static void probe_backends(void) {
  for (fm_backend backend = FM_BACKEND_REFERENCE; fm_backend_name(backend); backend++) {
    const fm_context context = context_of(backend);
    if ((settings.backends && !(settings.backends >> backend & 1)) ||
        (settings.gpu_only && !is_gpu(backend)))
      continue;
    if (fm_context_check(&context) == FM_OK) {
      now->present |= 1u << backend;
      continue;
    }
    printf("%s back end %s: %s\n", settings.backends ? "FAIL: missing" : "skipping",
           fm_backend_name(backend), fm_last_error());
    now->failed += settings.backends != 0;
  }
  now->probed = true;
}

static void run_test(const test *current) {
  eligible = 0;
  for (fm_backend backend = FM_BACKEND_REFERENCE; fm_backend_name(backend); backend++)
    if (!(current->flags & (is_gpu(backend) ? CPU_ONLY : GPU_ONLY)) &&
        !now->outcomes[backend].failures)
      eligible |= now->present & 1u << backend;

  most_work = current->flags & QUICK ? 0 : settings.most_work;
  now->too_large = most_work && current->flags & GPU_ONLY;
  if (now->too_large)
    eligible = 0;

  const double start = omp_get_wtime();
  report_begin(current);
  if (eligible && !now->outcomes[NO_BACKEND].failures) {
    const scope test_scope = scope_begin();
    now->outcomes[NO_BACKEND].ran = true;
    alarm(settings.timeout);
    random_seed_with_text(current->name);
    current->body();
    scope_end(test_scope);
  }
  report_end(current, omp_get_wtime() - start);
}

static void work(const test *tests, int count) {
  if (!now->probed)
    probe_backends();
  for (; now->test < count; now->test++)
    run_test(&tests[now->test]);
}

/* This process must never start OpenMP or CUDA, since neither survives a fork. */
static void supervise(const test *tests, int count) {
  while (now->test < count) {
    const pid_t worker = fork();
    if (worker == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      work(tests, count);
      exit(0);
    }
    int status = 0;
    if (worker < 0 || waitpid(worker, &status, 0) < 0 || !now->probed)
      fail_fatally("could not start a worker");
    if (WIFSIGNALED(status))
      fail("%s", WTERMSIG(status) == SIGALRM ? "timed out" : strsignal(WTERMSIG(status)));
    else if (WEXITSTATUS(status))
      fail("the worker exited with status %d", WEXITSTATUS(status));
  }
  now->failed += now->outcomes[NO_BACKEND].failures; /* at exit: a leak, for one */
}

int run_tests(const test *tests, int count, options chosen) {
  now = mmap(NULL, sizeof *now, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (now == MAP_FAILED)
    abort();
  settings = chosen;
  if (chosen.in_process) {
    settings.timeout = 0;
    work(tests, count);
  } else {
    supervise(tests, count);
  }
  printf("%d passed, %d failed, %d skipped\n", now->passed, now->failed, now->skipped);
  return now->failed || !now->passed || !now->present;
}
