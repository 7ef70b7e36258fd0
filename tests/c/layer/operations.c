/* RMSNorm, RoPE and mHC, as the harness sees them. */
#include "fixture.h"

static void *rms_norm_example(void) {
  fm_rms_norm_args args = rms_norm_args(FM_BF16, 3, (int64_t[]){5, 3, 264});
  quantize_output(&args.out, &args.scales, FM_F32, 128);
  return scope_copy(&args, sizeof args);
}

static void *rope_example(void) {
  fm_rope_args args = rope_args(FM_BF16, 5, 3, 160, 32);
  quantize_output(&args.out, &args.scales, FM_F32, 128);
  return scope_copy(&args, sizeof args);
}

static void *rope_append_example(void) {
  const fm_rope_and_append_args args =
      rope_append_args((kv_shape){ROWS_E4M3, 72, 4}, FM_BF16, 9, 3, 16);
  return scope_copy(&args, sizeof args);
}

static void *pre_example(void) {
  const fm_mhc_pre_args args = mhc_pre_args(FM_BF16, 5, 4, 72);
  return scope_copy(&args, sizeof args);
}

static void *mix_example(void) {
  const fm_mhc_mix_args args = mhc_mix_args(FM_BF16, 5, 4, 4, 72);
  return scope_copy(&args, sizeof args);
}

static void *project_example(void) {
  const fm_mhc_project_args args = mhc_project_args(FM_BF16, 9, 8, 264);
  return scope_copy(&args, sizeof args);
}

WRAP_ENTRY_POINTS(fm_rms_norm)
const operation rms_norm_op = {
    ENTRY_POINTS(fm_rms_norm),
    .example = rms_norm_example,
    .fields = {FIELD(fm_rms_norm_args, x, DENSE_ROWS), FIELD(fm_rms_norm_args, weight, OPTIONAL),
               FIELD(fm_rms_norm_args, residual, DENSE_ROWS),
               FIELD(fm_rms_norm_args, out, OUTPUT | DENSE_ROWS),
               FIELD(fm_rms_norm_args, scales, OUTPUT),
               FIELD(fm_rms_norm_args, residual_out, OUTPUT | DENSE_ROWS)},
};

WRAP_ENTRY_POINTS(fm_rope)
const operation rope_op = {
    ENTRY_POINTS(fm_rope),
    .first_args_size = offsetof(fm_rope_args, epsilon),
    .example = rope_example,
    .fields = {FIELD(fm_rope_args, x, DENSE_ROWS), FIELD(fm_rope_args, cos, DENSE_ROWS),
               FIELD(fm_rope_args, sin, DENSE_ROWS), FIELD(fm_rope_args, positions, OPTIONAL),
               FIELD(fm_rope_args, out, OUTPUT | DENSE_ROWS), FIELD(fm_rope_args, scales, OUTPUT)},
};

WRAP_ENTRY_POINTS(fm_rope_and_append)
const operation rope_append_op = {
    ENTRY_POINTS(fm_rope_and_append),
    .example = rope_append_example,
    .fields = {FIELD(fm_rope_and_append_args, q, DENSE_ROWS),
               FIELD(fm_rope_and_append_args, kv, DENSE_ROWS),
               FIELD(fm_rope_and_append_args, kv_weight, OPTIONAL),
               FIELD(fm_rope_and_append_args, cos, DENSE_ROWS),
               FIELD(fm_rope_and_append_args, sin, DENSE_ROWS),
               FIELD(fm_rope_and_append_args, positions, OPTIONAL),
               FIELD(fm_rope_and_append_args, slots, 0), FIELD(fm_rope_and_append_args, scale, 0),
               FIELD(fm_rope_and_append_args, cache, OUTPUT | KV_CACHE | DENSE_ROWS | OWN_ROWS),
               FIELD(fm_rope_and_append_args, out, OUTPUT | DENSE_ROWS)},
};

WRAP_ENTRY_POINTS(fm_mhc_pre)
const operation mhc_pre_op = {
    ENTRY_POINTS(fm_mhc_pre),
    .example = pre_example,
    .fields = {FIELD(fm_mhc_pre_args, streams, DENSE_ROWS), FIELD(fm_mhc_pre_args, fn, DENSE_ROWS),
               FIELD(fm_mhc_pre_args, scale, 0), FIELD(fm_mhc_pre_args, base, 0),
               FIELD(fm_mhc_pre_args, previous_pre, OPTIONAL),
               FIELD(fm_mhc_pre_args, out, OUTPUT | DENSE_ROWS),
               FIELD(fm_mhc_pre_args, pre, OUTPUT), FIELD(fm_mhc_pre_args, post, OUTPUT),
               FIELD(fm_mhc_pre_args, comb, OUTPUT)},
};

WRAP_ENTRY_POINTS(fm_mhc_mix)
const operation mhc_mix_op = {
    ENTRY_POINTS(fm_mhc_mix),
    .example = mix_example,
    .fields = {FIELD(fm_mhc_mix_args, streams, DENSE_ROWS), FIELD(fm_mhc_mix_args, comb, 0),
               FIELD(fm_mhc_mix_args, x, DENSE_ROWS), FIELD(fm_mhc_mix_args, post, 0),
               FIELD(fm_mhc_mix_args, out, OUTPUT | DENSE_ROWS)},
};

WRAP_ENTRY_POINTS(fm_mhc_project)
const operation mhc_project_op = {
    ENTRY_POINTS(fm_mhc_project),
    .example = project_example,
    .fields = {FIELD(fm_mhc_project_args, x, DENSE_ROWS),
               FIELD(fm_mhc_project_args, fn, DENSE_ROWS),
               FIELD(fm_mhc_project_args, out, OUTPUT | DENSE_ROWS),
               FIELD(fm_mhc_project_args, squares, OUTPUT)},
};
