#include "fixture.h"

static void check_dispatch(team_shape shape, const fm_moe_dispatch_args *args, layout arrangement) {
  FOR_EACH_BACKEND(0) {
    team *t = team_new(shape);
    if (team_run(t, &dispatch_op, args, arrangement))
      expect_dispatched(shape, args);
    expect_healthy(t);
  }
}

static void check_combine(team_shape shape, const fm_moe_combine_args *args, layout arrangement) {
  FOR_EACH_BACKEND(0) {
    team *t = team_new(shape);
    if (team_run(t, &combine_op, args, arrangement))
      expect_combined(shape, args);
    expect_healthy(t);
  }
}

static const struct {
  team_shape shape;
  dispatch_case c;
  layout arrangement;
} cases[] = {
    {{1, 1, 1, .k = 1}, {{1}, .width = 1}, DENSE},
    {{1, 5, 9, .k = 3}, {{9}, .width = 40, .weights = true}, DENSE},
    {{2, 3, 7, .k = 4}, {{0, 0}, .width = 8, .weights = true}, DENSE},
    {{8, 4, 6, .k = 8}, {{6, 0, 1, 5, 6, 2, 6, 3}, .width = 136, .weights = true}, DENSE},
    {{8, 2, 5, .k = 3},
     {{4, 4, 0, 1, 2, 3, 4, 4},
      4,
      256,
      .low_latency = true,
      .quantize = true,
      .weights = true,
      .distinct = true},
     PADDED},
    {{3, 2, 9, .k = 2},
     {{9, 4, 7}, .width = 259, .alignment = 4, .quantize = true, .power_of_two = true},
     UNALIGNED},
    {{4, 3, 5, .k = 3},
     {{5, 3, 0, 5}, .width = 261, .dtype = FM_E4M3, .scales = FM_F32, .low_latency = true},
     TRANSPOSED},
    {{2, 2, 6, .k = 5},
     {{6, 5}, .width = 300, .dtype = FM_U8, .scales = FM_U8, .weights = true},
     REVERSED},
    {{2, 300, 300, .k = 6},
     {{300, 257}, .width = 3, .dtype = FM_F32, .alignment = 2, .weights = true},
     DENSE},
    {{2, 20, 3, .k = 40}, {{3, 2}, .width = 16, .weights = true, .distinct = true}, DENSE},
    {{2, 2, 2, .k = 2},
     {{2, 2}, .width = 130, .quantize = true, .weights = true, .distinct = true},
     FAR},
    {{4, 2, 7, 3, .per_machine = 1},
     {{7, 0, 3, 6}, .width = 200, .quantize = true, .weights = true, .distinct = true},
     DENSE},
    {{6, 4, 7, 4, .per_machine = 2}, {{5, 5, 0, 1, 5, 4}, 5, 33, .weights = true}, UNALIGNED},
};

/* On a GPU, each tensor of the FAR layout takes gigabytes of real memory. */
static layout affordable(layout arrangement) {
  return arrangement == FAR && fm_device_count(gpu_type()) ? PADDED : arrangement;
}

TEST(exchange_dispatch_orders_rows_by_expert_source_and_token, QUICK) {
  for (int i = 0; i < COUNT(cases); i++) {
    describe_case("case %d", i);
    check_dispatch(cases[i].shape, dispatch_inputs(cases[i].shape, cases[i].c),
                   affordable(cases[i].arrangement));
  }
}

TEST(exchange_combine_sums_in_the_order_of_the_choices, QUICK) {
  for (int i = 0; i < 2 * COUNT(cases); i++) {
    const int n = i / 2;
    const bool prereduce = i % 2;
    describe_case("case %d%s", n, prereduce ? ", pre-reduced" : "");
    const team_shape shape = cases[n].shape;
    const fm_moe_dispatch_args *rows = exact_dispatch(shape, dispatch_inputs(shape, cases[n].c));
    fm_moe_combine_args *args = combine_inputs(shape, rows, n % 3 == 2 ? FM_F32 : FM_BF16,
                                               n % 2 ? FM_F32 : FM_BF16, prereduce);
    for (int64_t r = 0; r < shape.ranks; r += 2)
      args[r].addend = normal_tensor(tensor_new(r % 4 ? FM_F32 : FM_BF16, 2, args[r].out.shape));
    /* A combine's [G, M, D] must step as one. */
    check_combine(shape, args, cases[n].c.low_latency ? DENSE : affordable(cases[n].arrangement));
  }
}

/* Enough bytes for the CPU to use its threads and to copy past its caches. */
TEST(exchange_moves_rows_of_a_real_width, 0) {
  const team_shape shape = {2, 4, 160, 2, .row_bytes = 14336};
  fm_moe_dispatch_args *args = dispatch_inputs(
      shape, (dispatch_case){{160, 150}, .width = 7168, .room = 400, .distinct = true});
  for (int64_t i = 0; i < 4 * 150; i++) /* both ranks, each time */
    set(&args[i % 2].ids, i / 2, (double)(i / 2 % 2 * 4 + i / 4 % 4));
  const fm_moe_dispatch_args *expected = exact_dispatch(shape, args);
  fm_moe_combine_args *back = combine_inputs(shape, expected, FM_BF16, FM_BF16, false);
  const fm_tensor sums = exact_combine(shape, back, 1);
  FOR_EACH_BACKEND(0) {
    team *t = team_new(shape);
    if (!team_run(t, &dispatch_op, args, UNALIGNED) || !team_run(t, &combine_op, back, DENSE))
      continue;
    expect_same_outputs(&dispatch_op, &args[0], &expected[0], "against the oracle");
    expect_same_bits("out", &back[1].out, &sums);
  }
}

TEST(exchange_dispatch_scatters_to_the_senders_rows, QUICK) {
  for (int low_latency = 0; low_latency < 2; low_latency++) {
    const team_shape shape = {3, 2, 5, 2, .per_machine = 2};
    fm_moe_dispatch_args *args = dispatch_inputs(
        shape, (dispatch_case){
                   {5, 4, 5}, .width = 24, .low_latency = low_latency, .weights = !low_latency});
    for (int64_t r = 0; r < shape.ranks; r++) {
      args[r].scatter = tensor_copy(&args[r].ids);
      for (int64_t i = 0; i < element_count(&args[r].ids); i++) {
        const bool goes = get(&args[r].ids, i) >= 0 && get(&args[r].ids, i) < 6;
        set(&args[r].scatter, i, goes ? (double)((29 - 3 * i - r) * (1 + low_latency)) : -7);
      }
    }
    check_dispatch(shape, args, DENSE);
  }
}

TEST(exchange_dispatch_counts_before_it_has_an_output, QUICK) {
  const team_shape shape = {3, 4, 9, 3, .per_machine = 2};
  FOR_EACH_BACKEND(0) {
    fm_moe_dispatch_args *args =
        dispatch_inputs(shape, (dispatch_case){{9, 2, 7}, .width = 20, .alignment = 2});
    fm_moe_dispatch_args *counting = scope_copy(args, MOST_RANKS * sizeof *args);
    for (int64_t r = 0; r < shape.ranks; r++) {
      counting[r].phases = FM_PHASE_SEND;
      counting[r].out = counting[r].rows = (fm_tensor){0};
    }
    team *t = team_new(shape);
    if (!team_prepare(t, &dispatch_op, counting, DENSE))
      continue;
    team_launch(t, FM_PHASE_SEND);
    team_launch(t, FM_PHASE_COUNT);
    team_collect(t, counting);
    for (int64_t r = 0; r < shape.ranks; r++)
      args[r].out = TENSOR(FM_BF16, (int64_t)get(&args[r].group_ends, 3), 20);
    team_prepare(t, &dispatch_op, args, DENSE);
    team_launch(t, FM_PHASE_RECEIVE);
    team_collect(t, args);
    expect_healthy(t);
    expect_dispatched(shape, args);
    for (int64_t r = 0; r < shape.ranks; r++)
      EXPECT(get(&args[r].group_ends, 3) == (double)args[r].out.shape[0]);
  }
}

TEST(exchange_sends_a_token_once_to_a_rank, CPU_ONLY) {
  const team_shape shape = {2, 8, 16, 8, .per_machine = 1};
  fm_moe_dispatch_args *args = dispatch_inputs(shape, (dispatch_case){{4, 0}, .width = 2048});
  for (int64_t i = 0; i < 32; i++)
    set(&args[0].ids, i, (double)(8 + i % 8));
  const fm_moe_combine_args *back =
      combine_inputs(shape, exact_dispatch(shape, args), FM_BF16, FM_BF16, true);
  FOR_EACH_BACKEND(0) {
    team *t = team_new(shape);
    team_run(t, &dispatch_op, args, DENSE);
    EXPECT(bytes_between_machines(t) / 4096 == 4);
    team_run(t, &combine_op, back, DENSE);
    EXPECT(bytes_between_machines(t) / 4096 == 8);
  }
}

static int64_t run_of(const fm_tensor *counts, int64_t rank) {
  int64_t run = 0;
  for (int64_t i = 0; i < counts->shape[1]; i++)
    run += max((int64_t)get(counts, rank * counts->shape[1] + i), 0);
  return run;
}

static void expect_runs(team_shape shape, const fm_all_to_all_args *args, int64_t rank) {
  describe_variant("rank %" PRId64, rank);
  const fm_all_to_all_args *expected = with_own_outputs(&all_to_all_op, &args[rank]);
  fill_with_poison(&expected->out);
  fill_with_poison(&expected->out_scales);
  const int64_t n = expected->counts.shape[1];
  for (int64_t source = 0, row = 0; source < shape.ranks; source++) {
    const fm_all_to_all_args *from = &args[source];
    int64_t first = 0;
    for (int64_t r = 0; r < rank; r++)
      first += run_of(&from->counts, r);
    for (int64_t i = 0; i < run_of(&from->counts, rank); i++, row++) {
      copy_row(&expected->out, row, &from->x, first + i);
      copy_row(&expected->out_scales, row, &from->x_scales, first + i);
    }
    for (int64_t i = 0; i < n; i++)
      set(&expected->out_counts, source * n + i, fmax(get(&from->counts, rank * n + i), 0));
  }
  expect_same_outputs(&all_to_all_op, &args[rank], expected, "against the oracle");
}

TEST(exchange_all_to_all_goes_there_and_back, QUICK) {
  const team_shape shapes[] = {{1, 1, .max_tokens = 3},
                               {8, 3, .max_tokens = 9},
                               {3, 40, .max_tokens = 120},
                               {5, 2, 6, .per_machine = 2}};
  const layout layouts[] = {DENSE, PADDED, TRANSPOSED, UNALIGNED};
  for (int i = 0; i < COUNT(shapes); i++) {
    const team_shape shape = shapes[i];
    describe_case("%" PRId64 " ranks", shape.ranks);
    fm_tensor counts[MOST_RANKS];
    for (int64_t r = 0; r < shape.ranks; r++)
      counts[r] = integer_tensor(TENSOR(FM_I32, shape.ranks, shape.local_experts), i ? -1 : 3, 3);
    fm_all_to_all_args *args = all_to_all_inputs(shape, counts, 128 + 67 * i);
    for (int64_t r = 0; i == 0 && r < shape.ranks; r++)
      args[r].x_scales = args[r].out_scales = (fm_tensor){0};
    FOR_EACH_BACKEND(0) {
      team *t = team_new(shape);
      if (!team_run(t, &all_to_all_op, args, layouts[i]))
        continue;
      fm_all_to_all_args back[MOST_RANKS];
      for (int64_t r = 0; r < shape.ranks; r++) {
        expect_runs(shape, args, r);
        back[r] = *(fm_all_to_all_args *)with_own_outputs(&all_to_all_op, &args[r]);
        back[r].x = args[r].out;
        back[r].x_scales = args[r].out_scales;
        back[r].counts = args[r].out_counts;
      }
      team_run(t, &all_to_all_op, back, DENSE);
      for (int64_t r = 0; r < shape.ranks; r++) {
        fm_tensor sent = args[r].x;
        sent.shape[0] = 0;
        for (int64_t peer = 0; peer < shape.ranks; peer++)
          sent.shape[0] += run_of(&counts[r], peer);
        back[r].out.shape[0] = sent.shape[0];
        expect_same_bits("rows that came back", &back[r].out, &sent);
      }
      expect_healthy(t);
    }
  }
}
