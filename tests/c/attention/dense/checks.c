/* Dense attention against its oracle. */
#include "fixture.h"

#define OUT_TOLERANCE 4e-3
#define FP8_PROBABILITIES_TOLERANCE 0x1p-4 /* half a step of e4m3 */

void expect_dense_outputs(const dense_args *args, dense_truth expected) {
  for (int64_t row = 0; row < element_count(&args->lse); row++) {
    const double got = get(&args->lse, row);
    if (expected.out.typical[row] == NOT_SAMPLED)
      expected.lse[row] = got < INFINITY && got != poisoned_f32() ? got : 0;
  }
  /* Tensor cores add FP8 products with fewer bits than fp32 has, and GPUs approximate tanh. */
  const bool coarse = args->q.dtype == FM_E4M3 || args->soft_cap != 0;
  expect_close_elements("lse", &args->lse, expected.lse, coarse ? 1e-3 : 1e-4);
  const bool rounds = args->fp8_probabilities && backend_context().backend == FM_BACKEND_SM90;
  expect_close_rows("out", &args->out, expected.out,
                    rounds ? FP8_PROBABILITIES_TOLERANCE : OUT_TOLERANCE);
}

void describe_dense(const dense_args *args, layout arrangement) {
  const char *paging = is_present(&args->block_table)   ? "table"
                       : is_present(&args->page_indptr) ? "lists"
                       : is_present(&args->kv_offsets)  ? "offsets"
                                                        : "in order";
  describe_case(
      "%s/%s/%s T=%d B=%d H=%d/%d D=%d %s %dx%d causal=%d window=%d cap=%g scale=%g "
      "sink=%d scales=%d %s",
      fm_dtype_name(args->q.dtype), fm_dtype_name(args->k.dtype), fm_dtype_name(args->out.dtype),
      (int)args->q.shape[0], (int)dense_sequence_count(args), (int)args->q.shape[1],
      (int)args->k.shape[args->k.ndim - 2], (int)args->q.shape[2], paging, (int)args->k.shape[0],
      (int)dense_page_size(args), args->causal, (int)args->window, args->soft_cap, args->scale,
      is_present(&args->sink), is_present(&args->kv_scales), layout_name(arrangement));
}

static void check_fp8_probabilities(const dense_args *args, layout arrangement,
                                    dense_truth expected) {
  dense_args rounding = *args;
  rounding.fp8_probabilities = 1;
  for (rounding.batch_invariant = 0; rounding.batch_invariant < 2; rounding.batch_invariant++) {
    describe_variant("fp8_probabilities, batch_invariant=%d", rounding.batch_invariant);
    if (run_once(&dense_op, &rounding, (call_options){.layout = arrangement}))
      expect_dense_outputs(&rounding, expected);
  }
}

void check_dense(const dense_args *args, layout arrangement) {
  const scope begun = scope_begin();
  poison_unused_keys(args);
  const dense_truth expected = dense_oracle(args);
  dense_args invariant = *args;
  invariant.batch_invariant = 1;
  describe_dense(args, arrangement);
  FOR_EACH_BACKEND(expected.work) {
    if (!run_once(&dense_op, args, (call_options){.layout = arrangement, .shifted = true}))
      continue;
    expect_dense_outputs(args, expected);
    describe_variant("batch_invariant");
    if (backend_context().backend != FM_BACKEND_REFERENCE &&
        run_once(&dense_op, &invariant, (call_options){.layout = arrangement}))
      expect_dense_outputs(&invariant, expected);
    if (args->q.dtype == FM_E4M3 && backend_is_gpu())
      check_fp8_probabilities(args, arrangement, expected);
  }
  scope_end(begun);
}

void check_dense_case(dense_case shape, layout arrangement) {
  const scope begun = scope_begin();
  const dense_args args = dense_inputs(shape);
  check_dense(&args, arrangement);
  scope_end(begun);
}
