/* What main.c, runner.c and report.c share. Tests do not include it. */
#ifndef RUNNER_H
#define RUNNER_H

#include "test.h"

enum { MAX_TESTS = 1024, MAX_BACKENDS = 32 };

/* Where outcomes go that belong to no back end. */
enum { NO_BACKEND = FM_BACKEND_AUTO };

typedef struct test {
  const char *name;
  void (*body)(void);
  int flags;
} test;

typedef struct options {
  uint32_t backends; /* a bit for each one asked for; 0 is all that are present */
  unsigned timeout;  /* seconds that one back end may spend on one case; 0 is no limit */
  double most_work;  /* of a case, unless its test is QUICK; 0 is no limit */
  int64_t max_sms;   /* for every context */
  bool gpu_only, in_process;
} options;

/* Lives in shared memory, so that it outlasts a worker that crashes. */
typedef struct progress {
  bool probed;
  uint32_t present; /* a bit for each chosen back end that this machine runs */
  int test;
  const char *test_name;
  fm_backend backend;
  char case_text[200], variant_text[200];
  struct outcome {
    bool ran;
    int failures;
  } outcomes[MAX_BACKENDS]; /* of the current test */
  int too_large;            /* its cases that were left out */
  int passed, failed, skipped;
} progress;

extern progress *now;

/* Returns the process's exit status. */
int run_tests(const test *tests, int count, options chosen);

void report_begin(const test *current);
void report_end(const test *current, double seconds);

#endif
