/* The command line. */
#include "runner.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "usage: fulmen_tests [OPTION...] [PREFIX...]\n"
    "Runs the tests whose names start with a PREFIX, or all, on every back end present.\n"
    "  --backend NAME     only this back end, which must be present; may be repeated\n"
    "  --gpu              only the GPU back ends, of which one must be present\n"
    "  --quick            only the small tests, for slow tools such as racecheck\n"
    "  --most-work COUNT  of the other tests, only the cases of up to so many multiply-adds\n"
    "  --max-sms COUNT    give every call this budget of SMs\n"
    "  --except PREFIX    not these tests; may be repeated\n"
    "  --shard I N        only every Nth of them from the Ith on, for N processes side by side\n"
    "  --list             print the tests' names and run nothing\n"
    "  --timeout SECONDS  fail a case that hangs for this long (default 120)\n"
    "  --in-process       no worker process and no timeout, for debuggers and compute-sanitizer\n";

static test tests[MAX_TESTS];
static int test_count;

void test_register(const char *name, void (*body)(void), int flags) {
  if (test_count == MAX_TESTS)
    abort();
  tests[test_count++] = (test){name, body, flags};
}

static int by_name(const void *a, const void *b) {
  return strcmp(((const test *)a)->name, ((const test *)b)->name);
}

static _Noreturn void refuse(const char *what, const char *argument) {
  fprintf(stderr, "fulmen_tests: %s: %s\n%s", what, argument, usage);
  exit(2);
}

static fm_backend backend_named(const char *name) {
  for (fm_backend backend = FM_BACKEND_REFERENCE; fm_backend_name(backend); backend++)
    if (strcmp(name, fm_backend_name(backend)) == 0)
      return backend;
  refuse("unknown back end", name);
}

static void mark_matches(const char *prefix, bool *matched) {
  bool any = false;
  for (int i = 0; i < test_count; i++)
    if (strncmp(tests[i].name, prefix, strlen(prefix)) == 0)
      any = matched[i] = true;
  if (!any)
    refuse("no such option or test", prefix);
}

int main(int argc, char **argv) {
  setvbuf(stdout, NULL, _IOLBF, 0);
  qsort(tests, (size_t)test_count, sizeof *tests, by_name);

  options chosen = {.timeout = 120};
  bool matched[MAX_TESTS] = {false}, excepted[MAX_TESTS] = {false};
  bool filtered = false, quick = false, list = false;
  long shard = 1, shards = 1;
  for (int i = 1; i < argc; i++) {
    if (strcmp(argv[i], "--help") == 0)
      return fputs(usage, stdout) == EOF;
    if (strcmp(argv[i], "--backend") == 0 && i + 1 < argc)
      chosen.backends |= 1u << backend_named(argv[++i]);
    else if (strcmp(argv[i], "--timeout") == 0 && i + 1 < argc)
      chosen.timeout = (unsigned)strtoul(argv[++i], NULL, 10);
    else if (strcmp(argv[i], "--most-work") == 0 && i + 1 < argc)
      chosen.most_work = strtod(argv[++i], NULL);
    else if (strcmp(argv[i], "--max-sms") == 0 && i + 1 < argc)
      chosen.max_sms = strtol(argv[++i], NULL, 10);
    else if (strcmp(argv[i], "--except") == 0 && i + 1 < argc)
      mark_matches(argv[++i], excepted);
    else if (strcmp(argv[i], "--shard") == 0 && i + 2 < argc) {
      shard = strtol(argv[++i], NULL, 10);
      shards = strtol(argv[++i], NULL, 10);
      if (shard < 1 || shard > shards)
        refuse("no such shard", argv[i - 1]);
    } else if (strcmp(argv[i], "--in-process") == 0)
      chosen.in_process = true;
    else if (strcmp(argv[i], "--gpu") == 0)
      chosen.gpu_only = true;
    else if (strcmp(argv[i], "--quick") == 0)
      quick = true;
    else if (strcmp(argv[i], "--list") == 0)
      list = true;
    else {
      mark_matches(argv[i], matched);
      filtered = true;
    }
  }

  int count = 0;
  for (int i = 0; i < test_count; i++)
    if (i % shards == shard - 1 && (matched[i] || !filtered) && !excepted[i] &&
        (tests[i].flags & QUICK || !quick))
      tests[count++] = tests[i];
  if (!list)
    return run_tests(tests, count, chosen);
  for (int i = 0; i < count; i++)
    puts(tests[i].name);
  return 0;
}
