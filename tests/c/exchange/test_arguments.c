#include "core/examples.h"
#include "fixture.h"

#include <string.h>

static const team_shape pair = {2, 2, 4, 2, .row_bytes = 64};

static void expect_message(fm_status got, fm_status status, const char *text) {
  if (got != status || !strstr(fm_last_error(), text))
    fail("expected %s with \"%s\", got %s: %s", fm_status_name(status), text, fm_status_name(got),
         fm_last_error());
}

static void destroy(void *group) { fm_group_destroy(group); }

static fm_group *create(const fm_group_args *args, fm_group_address *address) {
  const fm_context context = backend_context();
  fm_group *group = NULL;
  fm_group_create(args, &context, &group, address);
  scope_defer(destroy, group);
  return group;
}

/* One of a group's numbers, set to a bad value. */
typedef struct change {
  const char *name;
  size_t offset;
  int64_t value;
  fm_status status;
} change;
#define CHANGE(name, value, status) {#name, offsetof(fm_group_args, name), value, status}

static fm_group_args changed(change c) {
  describe_variant("%s = %" PRId64, c.name, c.value);
  fm_group_args args = group_args(pair, 1);
  memcpy((char *)&args + c.offset, &c.value, sizeof c.value);
  return args;
}

TEST(exchange_group_refuses_bad_sizes, QUICK) {
  const change changes[] = {
      CHANGE(rank, 2, FM_INVALID_ARGUMENT),       CHANGE(rank, -1, FM_INVALID_ARGUMENT),
      CHANGE(ranks, 0, FM_INVALID_ARGUMENT),      CHANGE(ranks, 1025, FM_UNSUPPORTED),
      CHANGE(experts, 3, FM_INVALID_ARGUMENT),    CHANGE(experts, 8194, FM_UNSUPPORTED),
      CHANGE(max_tokens, 0, FM_INVALID_ARGUMENT), CHANGE(max_tokens, INT64_MAX, FM_UNSUPPORTED),
      CHANGE(max_choices, 257, FM_UNSUPPORTED),   CHANGE(max_row_bytes, 0, FM_INVALID_ARGUMENT),
      CHANGE(timeout, -1, FM_INVALID_ARGUMENT) /* the bits of a NaN */};
  for (int i = 0; i < COUNT(changes); i++) {
    const fm_group_args args = changed(changes[i]);
    fm_group *group = NULL;
    fm_group_address address;
    size_t bytes = 0;
    expect_message(fm_group_create(&args, NULL, &group, &address), changes[i].status,
                   changes[i].name);
    expect_message(fm_group_bytes(&args, &bytes), changes[i].status, changes[i].name);
    EXPECT(!group);
  }
}

TEST(exchange_group_refuses_ranks_that_disagree, QUICK) {
  const change changes[] = {CHANGE(experts, 6, 0), CHANGE(max_tokens, 5, 0),
                            CHANGE(max_choices, 1, 0), CHANGE(max_row_bytes, 128, 0),
                            CHANGE(synchronize, 1, 0)};
  FOR_EACH_BACKEND(0) {
    const fm_group_args args = group_args(pair, 0);
    fm_group_address addresses[2];
    fm_group *first = create(&args, &addresses[0]);
    for (int i = 0; i < COUNT(changes); i++) {
      const fm_group_args other = changed(changes[i]);
      fm_group *second = create(&other, &addresses[1]);
      expect_message(fm_group_connect(first, addresses), FM_INVALID_ARGUMENT, "on rank 1");
      expect_message(fm_group_connect(second, addresses), FM_INVALID_ARGUMENT, changes[i].name);
    }
    const fm_group_args apart = changed((change)CHANGE(machine, 1, 0));
    create(&apart, &addresses[1]);
    expect_message(fm_group_connect(first, addresses), FM_INVALID_ARGUMENT, "another machine");
    EXPECT(!create(NULL, &addresses[1]));
    expect_message(fm_group_connect(first, addresses), FM_INVALID_ARGUMENT, "rank 1");
    addresses[1] = addresses[0];
    expect_message(fm_group_connect(first, addresses), FM_INVALID_ARGUMENT, "rank 1");
  }
}

TEST(exchange_group_works_in_the_callers_memory, QUICK) {
  const fm_moe_dispatch_args *args = dispatch_inputs(pair, (dispatch_case){{4, 4}, .width = 32});
  FOR_EACH_BACKEND(0) {
    team t = {.shape = pair, .context = backend_context()};
    fm_group_args each[] = {group_args(pair, 0), group_args(pair, 1)};
    size_t bytes = 0;
    EXPECT_OK(fm_group_bytes(each, &bytes));
    buffer blocks[2];
    void *memory[2];
    for (int r = 0; r < 2; r++) {
      blocks[r] = buffer_new(bytes, 128, backend_is_gpu(), false);
      buffer_fill(&blocks[r], 0xff);
      memory[r] = blocks[r].data;
    }
    fm_group_address addresses[2];
    for (int r = 0; r < 2; r++) {
      each[r].memory = memory;
      t.groups[r] = create(&each[r], &addresses[r]);
    }
    if (!EXPECT_OK(fm_group_connect(t.groups[0], addresses)) ||
        !EXPECT_OK(fm_group_connect(t.groups[1], addresses)))
      continue;
    expect_message(fm_group_connect(t.groups[0], addresses), FM_INVALID_ARGUMENT, "is connected");
    for (int round = 0; round < 2; round++)
      if (team_run(&t, &dispatch_op, args, DENSE))
        expect_dispatched(pair, args);
    buffer_expect_slack_untouched(&blocks[0], "memory");
  }
}

static void expect_dispatch_refusals(const call *prepared) {
  typedef fm_moe_dispatch_args args;
  const args *given = prepared->args;
  EXPECT_REFUSAL_WITH(args, group, NULL, FM_INVALID_ARGUMENT, "group");
  EXPECT_REFUSAL_WITH(args, struct_size, 8, FM_INVALID_ARGUMENT, "struct_size");
  EXPECT_REFUSAL_WITH(args, phases, FM_PHASE_EXPERTS, FM_INVALID_ARGUMENT, "phases");
  EXPECT_REFUSAL_WITH(args, phases, FM_PHASE_RECEIVE, FM_INVALID_ARGUMENT, "phases");
  EXPECT_REFUSAL_WITH(args, capacity, 5, FM_INVALID_ARGUMENT, "capacity");
  EXPECT_REFUSAL_WITH(args, capacity, 3, FM_INVALID_ARGUMENT, "rows");
  EXPECT_REFUSAL_WITH(args, alignment, -1, FM_INVALID_ARGUMENT, "alignment");
  EXPECT_REFUSAL_WITH(args, quantize, 1, FM_INVALID_ARGUMENT, "out");
  EXPECT_REFUSAL_WITH(args, out, (fm_tensor){0}, FM_INVALID_ARGUMENT, "out");
  EXPECT_REFUSAL_WITH(args, out.data, given->x.data, FM_INVALID_ARGUMENT, "out");
  EXPECT_REFUSAL_WITH(args, weights, (fm_tensor){0}, FM_INVALID_ARGUMENT, "weights");
  EXPECT_REFUSAL_WITH(args, x_scales, given->weights, FM_INVALID_ARGUMENT, "out_scales");
  EXPECT_REFUSAL_WITH(args, ids.shape[1], 3, FM_UNSUPPORTED, "ids");
  EXPECT_REFUSAL_WITH(args, group_counts.shape[0], 1, FM_INVALID_ARGUMENT, "group_counts");
  const call *wide = call_variant(prepared);
  ((args *)wide->args)->x.shape[1] = ((args *)wide->args)->out.shape[1] = 33;
  expect_refusal(wide, FM_INVALID_ARGUMENT, "max_row_bytes");
}

static void expect_combine_refusals(const call *prepared) {
  typedef fm_moe_combine_args args;
  EXPECT_REFUSAL_WITH(args, phases, 0, FM_INVALID_ARGUMENT, "phases");
  EXPECT_REFUSAL_WITH(args, phases, FM_PHASE_RECEIVE, FM_INVALID_ARGUMENT, "phases");
  EXPECT_REFUSAL_WITH(args, prereduce, 1, FM_INVALID_ARGUMENT, "weights");
  EXPECT_REFUSAL_WITH(args, rows.shape[1], 5, FM_UNSUPPORTED, "rows");
  EXPECT_REFUSAL_WITH(args, x.dtype, FM_E4M3, FM_INVALID_ARGUMENT, "x");
}

TEST(exchange_refusals_take_no_part_in_a_round, QUICK) {
  const fm_moe_dispatch_args *args =
      dispatch_inputs(pair, (dispatch_case){{4, 4}, .width = 32, .weights = true});
  const fm_moe_combine_args *back =
      combine_inputs(pair, exact_dispatch(pair, args), FM_BF16, FM_BF16, false);
  FOR_EACH_BACKEND(0) {
    team *t = team_new(pair);
    team other = *t;
    if (!team_prepare(t, &dispatch_op, args, DENSE) ||
        !team_prepare(&other, &combine_op, back, DENSE))
      continue;
    expect_dispatch_refusals(t->calls[0]);
    team_launch(t, FM_PHASE_SEND);
    expect_combine_refusals(other.calls[0]); /* while the dispatch is open */
    team_launch(t, FM_PHASE_RECEIVE);
    team_collect(t, args);
    expect_dispatched(pair, args);
    expect_healthy(t);
  }
}
