#include "train/mass.h"

#include "attention/scale.h"

#include <fulmen/indexer_loss.h>

fm_status fm_check_mass_inputs(fm_checker *checker, const fm_mass_inputs *in, fm_dim *t, fm_dim *s,
                               fm_mass_problem *p) {
  fm_dim a = FM_DIM("A", 0, 4096);
  fm_dim g = FM_DIM("G", 1, 4096);
  fm_dim e = FM_DIM("E", 1, FM_MASS_MAX_DIM);
  const uint32_t bf16 = FM_TYPE(FM_BF16);
  const bool grouped = in->k->ndim != 2;
  const fm_tensor_rule rules[] = {
      {in->q_name, in->q, &p->q, bf16, FM_DENSE_ROWS, {t, &a, &e}},
      {in->k_name, in->k, &p->k, bf16, FM_DENSE_ROWS, {s, grouped ? &g : &e, grouped ? &e : NULL}},
      {in->lse_name, in->lse, &p->lse, FM_TYPE(FM_F32), 0, {t, &a}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  p->queries = (int32_t)t->size;
  p->keys = (int32_t)s->size;
  p->heads = (int32_t)a.size;
  p->groups = grouped ? (int32_t)g.size : 1;
  p->dim = (int32_t)e.size;
  if (p->heads % p->groups)
    return fm_fail(FM_INVALID_ARGUMENT, "%s: expected a G that divides A = %d from %s, got %d",
                   in->k_name, p->heads, in->q_name, p->groups);
  return fm_check_logit_scale(in->scale_name, in->scale, &p->scale);
}

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_attention_mass_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_attention_mass_args, scale)));
  fm_mass_problem *p = problem;
  *p = (fm_mass_problem){.listed = fm_is_given(&args.indices)};
  fm_dim t = FM_DIM("T", 0, FM_MAX_ROWS);
  fm_dim s = FM_DIM("S", 0, FM_MAX_ROWS);
  fm_dim n = FM_DIM("n", 0, FM_MAX_ROWS);
  const fm_mass_inputs in = {"q", "k", "lse", "scale", &args.q, &args.k, &args.lse, args.scale};
  FM_TRY(fm_check_mass_inputs(checker, &in, &t, &s, p));
  fm_dim *columns = p->listed ? &n : &s;
  const uint32_t i32 = FM_TYPE(FM_I32);
  const fm_tensor_rule rules[] = {
      {"starts", &args.starts, &p->starts, i32, FM_OPTIONAL, {&t}},
      {"ends", &args.ends, &p->ends, i32, FM_OPTIONAL, {&t}},
      {"indices", &args.indices, &p->indices, i32, FM_OPTIONAL, {&t, &n}},
      {"mass", &args.mass, &p->mass, FM_TYPE(FM_F32), FM_OUTPUT | FM_DENSE_ROWS, {&t, columns}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  p->columns = (int32_t)columns->size;
  return FM_OK;
}

const fm_kernel *const fm_attention_mass_kernels[] = {
    &fm_attention_mass_reference,
    NULL,
};
static const fm_operation mass = {"fm_attention_mass", check, fm_attention_mass_kernels};

fm_status fm_attention_mass(const fm_attention_mass_args *args, const fm_context *context) {
  fm_mass_problem problem;
  return fm_dispatch_run(&mass, args, context, &problem);
}

fm_status fm_attention_mass_workspace(const fm_attention_mass_args *args, const fm_context *context,
                                      size_t *bytes) {
  fm_mass_problem problem;
  return fm_dispatch_workspace(&mass, args, context, &problem, bytes);
}

fm_status fm_attention_mass_kernel(const fm_attention_mass_args *args, const fm_context *context,
                                   const char **name) {
  fm_mass_problem problem;
  return fm_dispatch_kernel(&mass, args, context, &problem, name);
}
