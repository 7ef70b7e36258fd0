/* Prints failures and outcomes, and counts them. */
#include "runner.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { MOST_REPORTS = 4 }; /* for one test on one back end */

#define FORMAT_INTO(buffer, format)                    \
  do {                                                 \
    va_list values;                                    \
    va_start(values, format);                          \
    vsnprintf(buffer, sizeof(buffer), format, values); \
    va_end(values);                                    \
  } while (0)

void describe_case(const char *format, ...) { FORMAT_INTO(now->case_text, format); }
void describe_variant(const char *format, ...) { FORMAT_INTO(now->variant_text, format); }

static void print_failure(const char *message) {
  printf("FAIL %s [%s] %s%s%s\n     %s\n", now->test_name,
         now->backend == NO_BACKEND ? "no back end" : fm_backend_name(now->backend), now->case_text,
         now->variant_text[0] ? "; " : "", now->variant_text, message);
}

bool fail(const char *format, ...) {
  char message[1000];
  FORMAT_INTO(message, format);
  if (now->outcomes[now->backend].failures++ < MOST_REPORTS)
    print_failure(message);
  return false;
}

void fail_fatally(const char *format, ...) {
  char message[1000];
  FORMAT_INTO(message, format);
  print_failure(message);
  _exit(1);
}

bool expect_ok(fm_status status, const char *what) {
  return status == FM_OK || fail("%s gave %s: %s", what, fm_status_name(status), fm_last_error());
}

void report_begin(const test *current) {
  now->test_name = current->name;
  now->backend = NO_BACKEND;
  now->case_text[0] = now->variant_text[0] = '\0';
}

void report_end(const test *current, double seconds) {
  const int failed_before = now->failed;
  int backends = 0;
  printf("%-52s %5.2f s ", current->name, seconds);
  for (fm_backend backend = FM_BACKEND_REFERENCE; fm_backend_name(backend); backend++) {
    const struct outcome outcome = now->outcomes[backend];
    if (!outcome.ran)
      continue;
    backends++;
    printf(" %s", fm_backend_name(backend));
    if (outcome.failures)
      printf(":FAILED(%d)", outcome.failures);
    ++*(outcome.failures ? &now->failed : &now->passed);
  }
  if (now->outcomes[NO_BACKEND].failures) {
    now->failed++;
  } else if (now->too_large && !backends) {
    printf(" skipped: too large");
    now->skipped++;
  } else if (now->too_large) {
    printf("; skipped %d cases as too large", now->too_large);
  } else if (!now->outcomes[NO_BACKEND].ran && !backends) {
    printf(" skipped: needs a %s back end", current->flags & CPU_ONLY ? "CPU" : "GPU");
    now->skipped++;
  } else if (!backends) {
    now->passed++;
  }
  puts(now->failed > failed_before ? "  <- FAILED" : "");
  memset(now->outcomes, 0, sizeof now->outcomes);
}
