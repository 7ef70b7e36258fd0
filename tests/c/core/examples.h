/* Tests of the rules in fulmen/core.h, which run on each operation's example. */
#ifndef CORE_EXAMPLES_H
#define CORE_EXAMPLES_H

#include "harness/harness.h"

/* Calls `check` on every back end that has a kernel for the operation. */
void check_example(const operation *op, void (*check)(const operation *op, const void *args));
void check_every_example(void (*check)(const operation *op, const void *args));

/* A prepared example; never NULL. */
call *prepare_example(const operation *op, const void *args, call_options options);

/* A call that was launched must have given the bits that a plain run of `args` gives. */
void expect_plain_result(const call *launched, const void *args, const char *what);

/* The same call on the same memory, with arguments and a context that a test may spoil. */
call *call_variant(const call *prepared);

/* The call must give `status`, mention `culprit` in its message, and write nothing. */
void expect_refusal(const call *spoiled, fm_status status, const char *culprit);

/* The same for the call `prepared` with one member changed. `type` is its argument struct. */
#define EXPECT_REFUSAL_WITH(type, member, value, status, culprit) \
  do {                                                            \
    const call *spoiled = call_variant(prepared);                 \
    describe_variant("%s = %s", #member, #value);                 \
    ((type *)spoiled->args)->member = value;                      \
    expect_refusal(spoiled, status, culprit);                     \
  } while (0)

#endif
