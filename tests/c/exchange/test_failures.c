/* How a group fails: every rank returns, and names the one at fault. */
#include "fixture.h"

#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define BRIEFLY 0.02 /* seconds */
/* Past the runner's own limit, so that a rank which waits fails the test. */
#define FOREVER 1e5

static void expect_no_rows(const fm_moe_dispatch_args *args) {
  expect_all("group_counts", &args->group_counts, 0);
  expect_all("rows", &args->rows, -1);
  if (is_present(&args->group_ends))
    expect_all("group_ends", &args->group_ends, 0);
}

static void expect_all_blame(const team *t, fm_status status, int32_t culprit) {
  for (int64_t r = 0; r < t->shape.ranks; r++)
    expect_failure(t, r, status, culprit);
}

TEST(exchange_names_a_rank_that_never_calls, QUICK) {
  for (int64_t per_machine = 0; per_machine < 2; per_machine++) {
    const team_shape shape = {3, 2, 4, 2, .per_machine = per_machine, .timeout = BRIEFLY};
    const fm_moe_dispatch_args *args =
        dispatch_inputs(shape, (dispatch_case){{4, 4, 3}, .width = 16});
    FOR_EACH_BACKEND(0) {
      team *t = team_new(shape);
      if (!team_prepare(t, &dispatch_op, args, DENSE))
        continue;
      rank_launch(t, 0, FM_PHASE_SEND);
      rank_launch(t, 2, 0);
      rank_launch(t, 0, FM_PHASE_RECEIVE);
      for (int64_t r = 0; r < 3; r += 2) {
        expect_failure(t, r, FM_TIMEOUT, 1);
        call_collect(t->calls[r], &args[r]);
        expect_no_rows(&args[r]);
      }
    }
  }
}

TEST(exchange_fails_a_combine_of_different_dispatches, QUICK) {
  for (int i = 0; i < 4; i++) {
    const team_shape shape = {2, 2, 4, 2, .per_machine = i / 2, .timeout = FOREVER};
    fm_moe_combine_args *back[2];
    for (int j = 0; j < 2; j++) {
      const dispatch_case c = {{4, 4}, .width = 16, .weights = true, .distinct = true};
      back[j] = combine_inputs(shape, exact_dispatch(shape, dispatch_inputs(shape, c)), FM_BF16,
                               FM_F32, i % 2);
    }
    back[0][1] = back[1][1];
    FOR_EACH_BACKEND(0) {
      team *t = team_new(shape);
      if (!team_run(t, &combine_op, back[0], DENSE))
        continue;
      for (int64_t r = 0; r < shape.ranks; r++) {
        expect_failure(t, r, FM_MISMATCH, -1);
        expect_all("out", &back[0][r].out, NAN);
      }
    }
  }
}

TEST(exchange_names_a_rank_that_leaves_before_the_combine, QUICK) {
  const team_shape shape = {2, 2, 4, 2, .timeout = BRIEFLY};
  const fm_moe_dispatch_args *args = dispatch_inputs(shape, (dispatch_case){{4, 4}, .width = 16});
  const fm_moe_combine_args *back =
      combine_inputs(shape, exact_dispatch(shape, args), FM_BF16, FM_BF16, false);
  FOR_EACH_BACKEND(0) {
    team *t = team_new(shape);
    if (!team_run(t, &dispatch_op, args, DENSE) || !team_prepare(t, &combine_op, back, DENSE))
      continue;
    fm_group_destroy(t->groups[0]);
    t->groups[0] = NULL;
    for (int again = 0; again < 2; again++) {
      call_store(t->calls[1], &back[1]);
      rank_launch(t, 1, 0);
      expect_failure(t, 1, FM_TIMEOUT, 0);
      call_collect(t->calls[1], &back[1]);
      expect_all("out", &back[1].out, NAN);
    }
  }
}

TEST(exchange_does_not_wait_for_a_rank_that_the_messenger_lost, CPU_ONLY) {
  const team_shape shape = {2, 1, 2, 1, .per_machine = 1, .timeout = FOREVER};
  FOR_EACH_BACKEND(0) {
    team *t = team_new(shape);
    team_prepare(t, &dispatch_op, dispatch_inputs(shape, (dispatch_case){{2, 2}, .width = 4}),
                 DENSE);
    cut_off(t, 1);
    rank_launch(t, 0, 0);
    expect_failure(t, 0, FM_TIMEOUT, 1);
  }
}

static bool join(team *t, int64_t rank, int line) {
  const fm_group_args args = group_args(t->shape, rank);
  fm_group_address addresses[2];
  const ssize_t size = sizeof *addresses;
  return fm_group_create(&args, &t->context, &t->groups[rank], &addresses[rank]) == FM_OK &&
         write(line, &addresses[rank], size) == size &&
         recv(line, &addresses[1 - rank], size, MSG_WAITALL) == size &&
         fm_group_connect(t->groups[rank], addresses) == FM_OK;
}

/* The second rank is a child process, which is killed after a round and a half. */
TEST(exchange_names_a_process_that_was_killed, CPU_ONLY) {
  team t = {.shape = {2, 2, 4, 2, .timeout = 1}, .context = {sizeof t.context, .threads = 1}};
  fm_moe_dispatch_args *args = dispatch_inputs(t.shape, (dispatch_case){{4, 3}, .width = 16});
  const fm_moe_dispatch_args *expected = exact_dispatch(t.shape, args);
  int lines[2];
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, lines) != 0)
    fail_fatally("no socket pair");
  const pid_t child = fork();
  if (child < 0)
    fail_fatally("no child process");
  const int rank = child == 0;
  close(lines[1 - rank]);
  const bool joined = join(&t, rank, lines[rank]);
  args[rank].group = t.groups[rank];
  const fm_status first = fm_moe_dispatch(&args[rank], &t.context);
  if (child == 0) {
    args[1].phases = FM_PHASE_SEND;
    fm_moe_dispatch(&args[1], &t.context);
    raise(SIGKILL);
  }
  int ending = 0;
  EXPECT(waitpid(child, &ending, 0) == child && WIFSIGNALED(ending));
  close(lines[0]);
  if (EXPECT(joined) && EXPECT_OK(first)) {
    fill_with_poison(&args[0].out);
    EXPECT_OK(fm_moe_dispatch(&args[0], &t.context));
    expect_same_outputs(&dispatch_op, &args[0], &expected[0], "with the killed rank's last rows");
    EXPECT(fm_moe_dispatch(&args[0], &t.context) == FM_TIMEOUT);
    expect_failure(&t, 0, FM_TIMEOUT, 1);
  }
  fm_group_destroy(t.groups[0]);
}

TEST(exchange_fails_all_ranks_if_one_has_too_many_tokens, QUICK) {
  for (int64_t per_machine = 0; per_machine < 3; per_machine++) {
    const team_shape shape = {3, 2, 4, 2, .per_machine = per_machine, .timeout = FOREVER};
    const fm_moe_dispatch_args *args =
        dispatch_inputs(shape, (dispatch_case){{4, 5, 1}, .width = 16, .low_latency = true});
    FOR_EACH_BACKEND(0) {
      team *t = team_new(shape);
      if (!team_run(t, &dispatch_op, args, DENSE))
        continue;
      expect_all_blame(t, FM_OVERFLOW, 1);
      for (int64_t r = 0; r < shape.ranks; r++)
        expect_no_rows(&args[r]);
      rank_launch(t, 0, 0); /* alone, and without waiting */
      expect_failure(t, 0, FM_OVERFLOW, 1);
    }
  }
}

TEST(exchange_passes_on_the_overflow_of_a_receiver, QUICK) {
  const char *const causes[] = {"out", "out[g]", "padding", "scatter", "negative scatter"};
  for (int i = 0; i < COUNT(causes); i++) {
    describe_case("%s", causes[i]);
    const team_shape shape = {2, 2, 3, 1, .per_machine = i % 2, .timeout = FOREVER};
    const dispatch_case c = {{3, 3},
                             .width = 16,
                             .room = i < 2 ? 5 : 7,
                             .alignment = i == 2 ? 4 : 0,
                             .low_latency = i == 1};
    fm_moe_dispatch_args *args = dispatch_inputs(shape, c);
    for (int64_t r = 0; r < 2; r++) {
      fill(&args[r].ids, 2);
      if (i < 3)
        continue;
      args[r].scatter = TENSOR(FM_I32, 3, 1);
      fill(&args[r].scatter, i == 3 ? 7 : -1);
    }
    FOR_EACH_BACKEND(0) {
      team *t = team_new(shape);
      if (!team_run(t, &dispatch_op, args, DENSE))
        continue;
      EXPECT_OK(fm_group_status(t->groups[0], &t->context, NULL));
      expect_failure(t, 1, FM_OVERFLOW, 1);
      expect_no_rows(&args[1]);
      const fm_moe_combine_args *back = combine_inputs(shape, args, FM_BF16, FM_F32, false);
      team_run(t, &combine_op, back, DENSE);
      expect_all_blame(t, FM_OVERFLOW, 1);
      expect_all("out", &back[0].out, NAN);
    }
  }
}

TEST(exchange_combine_fails_on_a_row_past_x, QUICK) {
  const team_shape shape = {2, 2, 3, 2, .timeout = FOREVER};
  const fm_moe_dispatch_args *args = dispatch_inputs(shape, (dispatch_case){{3, 3}, .width = 16});
  const fm_moe_combine_args *back =
      combine_inputs(shape, exact_dispatch(shape, args), FM_BF16, FM_BF16, false);
  set(&back[1].rows, 0, (double)back[1].x.shape[0]);
  FOR_EACH_BACKEND(0) {
    team *t = team_new(shape);
    if (team_run(t, &combine_op, back, DENSE))
      expect_all_blame(t, FM_OVERFLOW, 1);
  }
}

TEST(exchange_combine_fails_if_repeated_ids_outgrow_a_message, CPU_ONLY) {
  const team_shape shape = {2, 1, 2, 2, .per_machine = 1, .timeout = FOREVER};
  const fm_moe_dispatch_args *args = dispatch_inputs(shape, (dispatch_case){{2, 0}, .width = 16});
  fill(&args[0].ids, 1);
  const fm_moe_combine_args *back =
      combine_inputs(shape, exact_dispatch(shape, args), FM_BF16, FM_BF16, false);
  FOR_EACH_BACKEND(0) {
    team *t = team_new(shape);
    team_run(t, &combine_op, back, DENSE);
    expect_all_blame(t, FM_OVERFLOW, 1);
  }
}

TEST(exchange_all_to_all_fails_on_runs_that_do_not_fit, QUICK) {
  const char *const causes[] = {"C", "2^32 rows", "T", "M"};
  const team_shape shape = {2, 3, 6, .timeout = FOREVER};
  for (int i = 0; i < COUNT(causes); i++) {
    describe_case("%s", causes[i]);
    const fm_tensor counts[] = {integer_tensor(TENSOR(FM_I32, 2, 3), 2, 2),
                                integer_tensor(TENSOR(FM_I32, 2, 3), 2, 2)};
    fm_all_to_all_args *args = all_to_all_inputs(shape, counts, 16);
    if (i < 2) {
      set(&counts[1], 0, i ? INT32_MAX : 3);
      set(&counts[1], 1, i ? INT32_MAX : 2);
      set(&counts[1], 5, 0);
    }
    args[1].x.shape[0] = args[1].x_scales.shape[0] = 12 - (i == 2);
    args[1].out.shape[0] = args[1].out_scales.shape[0] = 12 - (i == 3);
    FOR_EACH_BACKEND(0) {
      team *t = team_new(shape);
      if (!team_run(t, &all_to_all_op, args, DENSE))
        continue;
      expect_all("out_counts", &args[1].out_counts, 0);
      team_run(t, &all_to_all_op, args, DENSE);
      expect_all_blame(t, FM_OVERFLOW, 1);
    }
  }
}

TEST(exchange_fails_ranks_that_make_different_calls, QUICK) {
  const dispatch_case usual = {{2, 2}, .width = 16};
  const dispatch_case others[] = {{{2, 2}, .width = 8},
                                  {{2, 2}, 3, .width = 16},
                                  {{2, 2}, .width = 16, .dtype = FM_F16},
                                  {{2, 2}, .width = 16, .weights = true}};
  for (int i = 0; i < COUNT(others); i++) {
    describe_case("case %d", i);
    const team_shape shape = {2, 1, 4, 1, .per_machine = i % 2, .timeout = FOREVER};
    fm_moe_dispatch_args *args = dispatch_inputs(shape, usual);
    args[1] = dispatch_inputs(shape, others[i])[1];
    FOR_EACH_BACKEND(0) {
      team *t = team_new(shape);
      if (!team_run(t, &dispatch_op, args, DENSE))
        continue;
      for (int32_t r = 0; r < 2; r++) {
        expect_failure(t, r, FM_MISMATCH, 1 - r);
        expect_no_rows(&args[r]);
      }
    }
  }
}
