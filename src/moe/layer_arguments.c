#include "core/numbers.h"
#include "moe/layer.h"
#include "moe/permute.h"
#include "quant/operand.h"

/* The steps then see only [T, ...]. */
static fm_status fold_batch(fm_moe_layer_args *args) {
  fm_dim t = FM_DIM("T", 0, FM_MAX_ROWS);
  const char *const names[] = {"x", "x_scales", "ids", "weights", "addend", "out"};
  fm_tensor *const tensors[] = {&args->x,       &args->x_scales, &args->ids,
                                &args->weights, &args->addend,   &args->out};
  for (size_t i = 0; i < FM_COUNT(tensors); i++)
    if (tensors[i]->ndim == 3)
      FM_TRY(fm_blame(fm_fold_rows(tensors[i], names[i], &t), names[i]));
  return FM_OK;
}

static fm_status check_tokens(fm_checker *checker, fm_layer_problem *p, fm_dim *h) {
  const fm_moe_layer_args *args = &p->args;
  fm_dim t = FM_DIM("T", 0, FM_MAX_ROWS);
  fm_dim k = FM_DIM("k", 0, FM_MAX_ROWS);
  fm_view unused;
  const fm_tensor_rule rules[] = {
      {"x", &args->x, &unused, FM_HALVES | FM_TYPE(FM_E4M3), FM_DENSE_ROWS, {&t, h}},
      {"ids", &args->ids, &unused, FM_INDICES, 0, {&t, &k}},
      {"weights", &args->weights, &unused, FM_WIDE_FLOATS, 0, {&t, &k}},
      {"addend", &args->addend, &unused, FM_WIDE_FLOATS, FM_DENSE_ROWS | FM_OPTIONAL, {&t, h}},
      {"out", &args->out, &unused, FM_WIDE_FLOATS, FM_DENSE_ROWS | FM_OUTPUT, {&t, h}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  p->tokens = t.size;
  p->choices = k.size;
  p->hidden = h->size;
  if (t.size * k.size > FM_MAX_ROWS)
    return fm_fail(FM_UNSUPPORTED, "ids: expected at most 2^30, got %" PRId64, t.size * k.size);
  if (args->x.dtype != FM_E4M3)
    return fm_is_given(&args->x_scales)
               ? fm_fail(FM_INVALID_ARGUMENT, "x_scales: expected none, as x is %s",
                         fm_dtype_name(args->x.dtype))
               : FM_OK;
  fm_dim blocks = fm_activation_blocks(h);
  const fm_tensor_rule scales = {
      "x_scales", &args->x_scales, &unused, FM_TYPE(FM_F32) | FM_TYPE(FM_U8), 0, {&t, &blocks}};
  return fm_check_tensors(checker, &scales, 1);
}

static fm_status check_experts(fm_checker *checker, fm_layer_problem *p, fm_dim *h) {
  const fm_moe_layer_args *args = &p->args;
  FM_TRY(fm_check_count("intermediate", args->intermediate, 0, FM_MAX_ROWS / 2));
  if (!args->intermediate && args->gate_up.layout == FM_LAYOUT_TILES_1)
    return fm_fail(FM_INVALID_ARGUMENT, "intermediate: expected I, as gate_up is packed, got 0");
  fm_dim g = FM_DIM("G", 1, FM_PERMUTE_MAX_GROUPS);
  fm_dim both = FM_DIM("2 I", 2, FM_MAX_ROWS);
  if (args->intermediate) {
    both.size = 2 * args->intermediate;
    both.source = "intermediate";
  }
  fm_operand_view unused;
  const fm_operand_rule gate_up = {
      FM_OPERAND_OF(args, gate_up), &unused, FM_GEMM_B_TYPES, 0, &g, &both, h};
  FM_TRY(fm_check_operand(checker, &gate_up));
  FM_TRY(
      fm_check_zero_points(checker, &gate_up, "gate_up_zero_points", &args->gate_up_zero_points));
  if (both.size % 2)
    return fm_fail(FM_INVALID_ARGUMENT, "gate_up.values: expected 2 I rows, got %" PRId64,
                   both.size);
  fm_dim i = {.name = "I", .size = both.size / 2, .source = both.source};
  const fm_operand_rule down = {FM_OPERAND_OF(args, down), &unused, FM_GEMM_B_TYPES, 0, &g, h, &i};
  FM_TRY(fm_check_operand(checker, &down));
  FM_TRY(fm_check_zero_points(checker, &down, "down_zero_points", &args->down_zero_points));
  p->groups = g.size;
  p->intermediate = i.size;

  fm_view view;
  FM_TRY(fm_check_global_scale(checker, &gate_up, "gate_up_global_scale",
                               &args->gate_up_global_scale, &view));
  FM_TRY(
      fm_check_global_scale(checker, &down, "down_global_scale", &args->down_global_scale, &view));
  const fm_tensor_rule biases[] = {
      {"gate_up_bias", &args->gate_up_bias, &view, FM_WIDE_FLOATS, FM_OPTIONAL, {&g, &both}},
      {"down_bias", &args->down_bias, &view, FM_WIDE_FLOATS, FM_OPTIONAL, {&g, h}},
  };
  return fm_check_tensors(checker, biases, FM_COUNT(biases));
}

static fm_status choose_activations(fm_layer_problem *p) {
  const fm_moe_layer_args *args = &p->args;
  const fm_dtype weights = args->gate_up.values.dtype;
  const fm_dtype own = args->x.dtype;
  const fm_dtype usual = weights == FM_E4M3 || weights == FM_E5M2 ? FM_E4M3 : own;
  const int64_t wanted = args->activations ? args->activations : usual;
  if (wanted != FM_E4M3 && wanted != own)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "activations: expected FM_E4M3 or the dtype of x, which is %s, got %" PRId64,
                   fm_dtype_name(own), wanted);
  p->activations = (fm_dtype)wanted;
  return FM_OK;
}

fm_status fm_check_layer(const fm_moe_layer_args *given, fm_checker *checker, fm_layer_problem *p) {
  FM_TRY(fm_read_struct("args", given, &p->args, sizeof p->args,
                        FM_SIZE_THROUGH(fm_moe_layer_args, batch_invariant)));
  fm_dim h = FM_DIM("H", 1, FM_MAX_ROWS);
  FM_TRY(fold_batch(&p->args));
  FM_TRY(check_tokens(checker, p, &h));
  FM_TRY(check_experts(checker, p, &h));
  return choose_activations(p);
}
