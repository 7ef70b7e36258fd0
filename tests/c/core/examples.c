#include "examples.h"

#include <string.h>

void check_example(const operation *op, void (*check)(const operation *op, const void *args)) {
  const void *args = op->example();
  describe_case("%s", op->name);
  FOR_EACH_BACKEND(0)
    if (backend_context().backend != FM_BACKEND_SM90 || op->sm90_takes)
      check(op, args);
}

void check_every_example(void (*check)(const operation *op, const void *args)) {
  for (const operation *const *op = operations; *op; op++)
    check_example(*op, check);
}

call *prepare_example(const operation *op, const void *args, call_options options) {
  call *prepared = call_prepare(op, args, options);
  if (!prepared)
    fail_fatally("the example was refused");
  return prepared;
}

void expect_plain_result(const call *launched, const void *args, const char *what) {
  const void *got = with_own_outputs(launched->op, args);
  call_collect(launched, got);
  if (run(launched->op, args, DENSE))
    expect_same_outputs(launched->op, got, args, what);
}

call *call_variant(const call *prepared) {
  call *variant = scope_copy(prepared, sizeof *prepared);
  variant->args = scope_copy(prepared->args, prepared->op->args_size);
  return variant;
}

static bool is_word_character(char c) { return c == '_' || (c >= 'a' && c <= 'z'); }

static bool mentions(const char *message, const char *word) {
  for (const char *at = strstr(message, word); at; at = strstr(at + 1, word))
    if ((at == message || !is_word_character(at[-1])) && !is_word_character(at[strlen(word)]))
      return true;
  return false;
}

void expect_refusal(const call *spoiled, fm_status status, const char *culprit) {
  const fm_status got = call_launch(spoiled);
  if (got != status || !mentions(fm_last_error(), spoiled->op->name) ||
      !mentions(fm_last_error(), culprit))
    fail("expected \"%s\" naming %s, got \"%s\": %s", fm_status_name(status), culprit,
         fm_status_name(got), got == FM_OK ? "" : fm_last_error());
  call_collect(spoiled, NULL);
}
