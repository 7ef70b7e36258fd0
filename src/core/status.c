#include "core/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char last_error[512];

fm_status fm_fail(fm_status status, const char *format, ...) {
  va_list values;
  va_start(values, format);
  (void)vsnprintf(last_error, sizeof last_error, format, values);
  va_end(values);
  return status;
}

fm_status fm_blame(fm_status status, const char *where) {
  if (status == FM_OK)
    return status;
  char cause[sizeof last_error];
  memcpy(cause, last_error, sizeof cause);
  return fm_fail(status, "%s: %s", where, cause);
}

const char *fm_last_error(void) { return last_error; }

const char *fm_status_name(fm_status status) {
  static const char *const names[] = {
      "ok",      "invalid argument", "unsupported", "workspace too small", "device error",
      "timeout", "overflow",         "mismatch",    "interrupted"};
  return (size_t)status < FM_COUNT(names) ? names[status] : NULL;
}

#define TEXT(x) #x
#define VERSION_TEXT(major, minor, patch) TEXT(major) "." TEXT(minor) "." TEXT(patch)

const char *fm_version(void) {
  return VERSION_TEXT(FM_VERSION_MAJOR, FM_VERSION_MINOR, FM_VERSION_PATCH);
}
