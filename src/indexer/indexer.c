#include "indexer/indexer.h"

#include "indexer/choice.h"

#include <fulmen/indexer.h>

typedef struct inputs {
  const fm_tensor *q, *k, *weights, *q_scale, *k_scale, *starts, *ends;
} inputs;

#define INPUTS_OF(args)                                                              \
  ((inputs){&(args).q, &(args).k, &(args).weights, &(args).q_scale, &(args).k_scale, \
            &(args).starts, &(args).ends})

static fm_status check_ranges(inputs in, fm_checker *checker, fm_indexer_problem *p, fm_dim *t) {
  const fm_tensor_rule rules[] = {
      {"starts", in.starts, &p->starts, FM_INDICES, FM_OPTIONAL, {t}},
      {"ends", in.ends, &p->ends, FM_INDICES, FM_OPTIONAL, {t}},
  };
  return fm_check_tensors(checker, rules, FM_COUNT(rules));
}

/* Also sets T and S, which the outputs must match. */
static fm_status check_inputs(inputs in, fm_checker *checker, fm_indexer_problem *p, fm_dim *t,
                              fm_dim *s) {
  *t = FM_DIM("T", 0, FM_MAX_ROWS);
  *s = FM_DIM("S", 0, FM_MAX_ROWS);
  fm_dim h = FM_DIM("H", 1, 4096);
  fm_dim d = FM_DIM("D", 1, 4096);
  *p = (fm_indexer_problem){0};
  const fm_tensor_rule rules[] = {
      {"q", in.q, &p->q, FM_TYPE(FM_E4M3) | FM_TYPE(FM_BF16), FM_DENSE_ROWS, {t, &h, &d}},
      {"k", in.k, &p->k, FM_TYPE(in.q->dtype), FM_DENSE_ROWS, {s, &d}},
      {"weights", in.weights, &p->weights, FM_WIDE_FLOATS, 0, {t, &h}},
      {"q_scale", in.q_scale, &p->q_scale, FM_WIDE_FLOATS, FM_OPTIONAL, {t, &h}},
      {"k_scale", in.k_scale, &p->k_scale, FM_WIDE_FLOATS, FM_OPTIONAL, {s}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  p->queries = (int32_t)t->size;
  p->keys = (int32_t)s->size;
  p->heads = (int32_t)h.size;
  p->dim = (int32_t)d.size;
  return check_ranges(in, checker, p, t);
}

static fm_status check_fp4_inputs(inputs in, fm_checker *checker, fm_paged_indexer_problem *all,
                                  fm_dim *t) {
  fm_indexer_problem *p = &all->indexer;
  *t = FM_DIM("T", 0, FM_MAX_ROWS);
  FM_TRY(fm_check_queries((fm_query_tensors){in.q, in.weights, in.q_scale}, 0, checker, all, t));
  fm_dim s = FM_DIM("S", 0, FM_MAX_ROWS);
  fm_dim width = {.name = "D / 2", .size = p->dim / 2, .source = "q"};
  fm_dim blocks = {.name = "D / 32", .size = p->dim / FM_FP4_BLOCK, .source = "q"};
  const fm_tensor_rule rules[] = {
      {"k", in.k, &p->k, FM_TYPE(FM_U8), FM_DENSE_ROWS, {&s, &width}},
      {"k_scale", in.k_scale, &p->k_scale, FM_TYPE(FM_U8), FM_DENSE_ROWS, {&s, &blocks}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  p->keys = (int32_t)s.size;
  all->cache.format = FM_KEYS_FP4;
  return check_ranges(in, checker, p, t);
}

static fm_status check_scores(const void *given, fm_checker *checker, void *problem) {
  fm_indexer_scores_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_indexer_scores_args, keep_outside)));
  fm_indexer_problem *p = problem;
  fm_dim t;
  fm_dim s;
  FM_TRY(check_inputs(INPUTS_OF(args), checker, p, &t, &s));
  p->keep_outside = args.keep_outside != 0;
  const fm_tensor_rule rules[] = {
      {"scores", &args.scores, &p->scores, FM_TYPE(FM_F32), FM_OUTPUT | FM_DENSE_ROWS, {&t, &s}},
  };
  return fm_check_tensors(checker, rules, FM_COUNT(rules));
}

fm_status fm_indexer_check_selection(fm_checker *checker, const fm_tensor *indices,
                                     const fm_tensor *values, fm_dim *t, uint32_t flags,
                                     fm_indexer_problem *p) {
  fm_dim topk = FM_DIM("topk", 0, 1 << 24);
  flags |= FM_OUTPUT | FM_DENSE_ROWS;
  const fm_tensor_rule rules[] = {
      {"indices", indices, &p->indices, FM_TYPE(FM_I32), flags, {t, &topk}},
      {"values", values, &p->values, FM_TYPE(FM_F32), flags | FM_OPTIONAL, {t, &topk}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  p->topk = (int32_t)topk.size;
  return FM_OK;
}

static fm_status check_topk(const void *given, fm_checker *checker, void *problem) {
  fm_indexer_topk_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_indexer_topk_args, relative)));
  fm_candidate_problem *whole = problem;
  *whole = (fm_candidate_problem){0};
  fm_indexer_problem *p = &whole->all.indexer;
  fm_dim t;
  fm_dim s;
  FM_TRY(args.k.dtype == FM_U8 && fm_is_given(&args.candidates)
             ? check_fp4_inputs(INPUTS_OF(args), checker, &whole->all, &t)
             : check_inputs(INPUTS_OF(args), checker, p, &t, &s));
  FM_TRY(fm_indexer_check_selection(checker, &args.indices, &args.values, &t, 0, p));
  p->sorted = args.sorted != 0;
  p->relative = args.relative != 0;
  return fm_check_candidates(checker, &args.candidates, &args.blocks, args.candidate_size, &t, 0,
                             whole);
}

const fm_kernel *const fm_indexer_scores_kernels[] = {
    FM_IF_SM90(fm_indexer_scores_sm90)    //
        FM_IF_GPU(fm_indexer_scores_gpu)  //
        FM_CPU_KERNELS(fm_indexer_scores) //
        & fm_indexer_scores_reference,
    NULL,
};
static const fm_kernel *const topk_kernels[] = {
    FM_IF_SM90(fm_indexer_topk_sm90)    //
        FM_IF_GPU(fm_indexer_topk_gpu)  //
        FM_CPU_KERNELS(fm_indexer_topk) //
        & fm_indexer_topk_reference,
    NULL,
};
static const fm_operation scores = {"fm_indexer_scores", check_scores, fm_indexer_scores_kernels};
static const fm_operation topk = {"fm_indexer_topk", check_topk, topk_kernels};

fm_status fm_indexer_scores(const fm_indexer_scores_args *args, const fm_context *context) {
  fm_indexer_problem problem;
  return fm_dispatch_run(&scores, args, context, &problem);
}

fm_status fm_indexer_scores_workspace(const fm_indexer_scores_args *args, const fm_context *context,
                                      size_t *bytes) {
  fm_indexer_problem problem;
  return fm_dispatch_workspace(&scores, args, context, &problem, bytes);
}

fm_status fm_indexer_scores_kernel(const fm_indexer_scores_args *args, const fm_context *context,
                                   const char **name) {
  fm_indexer_problem problem;
  return fm_dispatch_kernel(&scores, args, context, &problem, name);
}

static const fm_operation *topk_for(const fm_indexer_topk_args *args) {
  static const fm_operation of_candidates = {"fm_indexer_topk", check_topk,
                                             fm_candidate_topk_kernels};
  static const fm_operation choosing = {"fm_indexer_topk", check_topk, fm_choosing_topk_kernels};
  return FM_HAS_TENSOR(fm_indexer_topk_args, args, candidates) ? &of_candidates
         : FM_HAS_TENSOR(fm_indexer_topk_args, args, blocks)   ? &choosing
                                                               : &topk;
}

fm_status fm_indexer_topk(const fm_indexer_topk_args *args, const fm_context *context) {
  fm_candidate_problem problem;
  return fm_dispatch_run(topk_for(args), args, context, &problem);
}

fm_status fm_indexer_topk_workspace(const fm_indexer_topk_args *args, const fm_context *context,
                                    size_t *bytes) {
  fm_candidate_problem problem;
  return fm_dispatch_workspace(topk_for(args), args, context, &problem, bytes);
}

fm_status fm_indexer_topk_kernel(const fm_indexer_topk_args *args, const fm_context *context,
                                 const char **name) {
  fm_candidate_problem problem;
  return fm_dispatch_kernel(topk_for(args), args, context, &problem, name);
}
