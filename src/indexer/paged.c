#include "indexer/paged.h"

#include "core/batch.h"
#include "indexer/choice.h"

#include <fulmen/paged_indexer.h>

typedef struct inputs {
  const fm_tensor *q, *cache, *weights, *q_scale, *block_table, *lengths, *sequences;
} inputs;

#define INPUTS_OF(args)                                                                      \
  ((inputs){&(args).q, &(args).cache, &(args).weights, &(args).q_scale, &(args).block_table, \
            &(args).lengths, &(args).sequences})

fm_status fm_check_queries(fm_query_tensors in, uint32_t flags, fm_checker *checker,
                           fm_paged_indexer_problem *paged, fm_dim *t) {
  fm_indexer_problem *p = &paged->indexer;
  const bool fp4 = in.q->dtype == FM_U8;
  const uint32_t dense = flags | FM_DENSE_ROWS;
  const uint32_t q_types = FM_TYPE(FM_E4M3) | FM_TYPE(FM_BF16) | FM_TYPE(FM_U8);
  fm_dim h = FM_DIM("H", 1, 4096);
  fm_dim width = fp4 ? FM_DIM("D / 2", 1, 2048) : FM_DIM("D", 1, 4096);
  const fm_tensor_rule rules[] = {
      {"q", in.q, &p->q, q_types, dense, {t, &h, &width}},
      {"weights", in.weights, &p->weights, FM_WIDE_FLOATS, flags, {t, &h}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  p->queries = (int32_t)t->size;
  p->heads = (int32_t)h.size;
  p->dim = (int32_t)(fp4 ? 2 * width.size : width.size);
  if (p->dim % FM_FP4_BLOCK)
    return fm_fail(FM_INVALID_ARGUMENT, "q: expected D a multiple of 32, got %d", p->dim);

  fm_dim blocks = {.name = "D / 32", .size = p->dim / FM_FP4_BLOCK, .source = "q"};
  const fm_tensor_rule head_scales = {"q_scale",      in.q_scale,          &p->q_scale,
                                      FM_WIDE_FLOATS, flags | FM_OPTIONAL, {t, &h}};
  const fm_tensor_rule block_scales = {"q_scale",      in.q_scale, &paged->q_block_scales,
                                       FM_TYPE(FM_U8), dense,      {t, &h, &blocks}};
  return fm_check_tensors(checker, fp4 ? &block_scales : &head_scales, 1);
}

static fm_status check_pairing(fm_dtype q, fm_key_format keys) {
  if (keys == FM_KEYS_FP4)
    return FM_OK;
  const fm_dtype expected = keys == FM_KEYS_FP8 ? FM_E4M3 : FM_BF16;
  if (q == expected)
    return FM_OK;
  return fm_fail(FM_INVALID_ARGUMENT, "q: expected dtype %s as the keys in cache have, got %s",
                 fm_dtype_name(expected), fm_dtype_name(q));
}

static fm_status check_table(inputs in, fm_checker *checker, fm_paged_indexer_problem *p,
                             fm_dim *t) {
  fm_page_table *table = &p->table;
  fm_dim b = FM_DIM("B", 0, FM_MAX_ROWS);
  fm_dim max_pages = FM_DIM("max_pages", 0, FM_MAX_ROWS / p->cache.page_size);
  const fm_tensor_rule rules[] = {
      {"block_table", in.block_table, &table->table, FM_INDICES, 0, {&b, &max_pages}},
      {"lengths", in.lengths, &p->indexer.ends, FM_INDICES, FM_SPLIT_ROWS, {t}},
      {"sequences", in.sequences, &table->sequences, FM_INDICES, FM_SPLIT_ROWS | FM_OPTIONAL, {t}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  table->sequence_count = (int32_t)b.size;
  table->pages = p->cache.pages;
  table->page_size = p->cache.page_size;
  p->indexer.keys = (int32_t)(max_pages.size * table->page_size);
  return FM_OK;
}

/* Also sets T, which the outputs must match. */
static fm_status check_inputs(inputs in, fm_checker *checker, fm_paged_indexer_problem *p,
                              fm_dim *t) {
  *t = FM_DIM("T", 0, FM_MAX_ROWS);
  *p = (fm_paged_indexer_problem){0};
  FM_TRY(fm_check_queries((fm_query_tensors){in.q, in.weights, in.q_scale}, FM_SPLIT_ROWS, checker,
                          p, t));
  FM_TRY(fm_check_key_cache(checker, in.cache, 0, p->indexer.dim, &p->cache));
  FM_TRY(check_pairing(in.q->dtype, p->cache.format));
  return check_table(in, checker, p, t);
}

static fm_status check_scores(const void *given, fm_checker *checker, void *problem) {
  fm_paged_indexer_scores_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_paged_indexer_scores_args, keep_outside)));
  fm_paged_indexer_problem *p = problem;
  fm_dim t;
  fm_dim s = FM_DIM("S", 0, FM_MAX_ROWS);
  FM_TRY(check_inputs(INPUTS_OF(args), checker, p, &t));
  const uint32_t flags = FM_OUTPUT | FM_DENSE_ROWS | FM_SPLIT_ROWS;
  const fm_tensor_rule scores = {"scores",        &args.scores, &p->indexer.scores,
                                 FM_TYPE(FM_F32), flags,        {&t, &s}};
  FM_TRY(fm_check_tensors(checker, &scores, 1));
  p->score_columns = (int32_t)s.size;
  p->indexer.keys = (int32_t)fm_min(p->indexer.keys, s.size);
  p->indexer.keep_outside = args.keep_outside != 0;
  return fm_check_grouping("block_table", p->table.sequence_count, &t, &p->table);
}

static fm_status check_topk(const void *given, fm_checker *checker, void *problem) {
  fm_paged_indexer_topk_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_paged_indexer_topk_args, slots)));
  fm_candidate_problem *whole = problem;
  fm_paged_indexer_problem *p = &whole->all;
  fm_dim t;
  FM_TRY(check_inputs(INPUTS_OF(args), checker, p, &t));
  FM_TRY(fm_indexer_check_selection(checker, &args.indices, &args.values, &t, FM_SPLIT_ROWS,
                                    &p->indexer));
  p->indexer.sorted = args.sorted != 0;
  p->slots = args.slots != 0;
  FM_TRY(fm_check_candidates(checker, &args.candidates, &args.blocks, args.candidate_size, &t,
                             FM_SPLIT_ROWS, whole));
  return fm_check_grouping("block_table", p->table.sequence_count, &t, &p->table);
}

const fm_kernel *const fm_paged_indexer_scores_kernels[] = {
    FM_IF_SM90(fm_paged_indexer_scores_sm90_tma)       //
        FM_IF_SM90(fm_paged_indexer_scores_sm90_usual) //
        FM_IF_SM90(fm_paged_indexer_scores_sm90)       //
        FM_IF_GPU(fm_paged_indexer_scores_gpu)         //
        FM_CPU_KERNELS(fm_paged_indexer_scores)        //
        & fm_paged_indexer_scores_reference,
    NULL,
};
static const fm_kernel *const topk_kernels[] = {
    FM_IF_SM90(fm_paged_indexer_topk_sm90_tma)       //
        FM_IF_SM90(fm_paged_indexer_topk_sm90_usual) //
        FM_IF_SM90(fm_paged_indexer_topk_sm90)       //
        FM_IF_GPU(fm_paged_indexer_topk_gpu)         //
        FM_CPU_KERNELS(fm_paged_indexer_topk)        //
        & fm_paged_indexer_topk_reference,
    NULL,
};
static const fm_operation scores = {"fm_paged_indexer_scores", check_scores,
                                    fm_paged_indexer_scores_kernels};
static const fm_operation topk = {"fm_paged_indexer_topk", check_topk, topk_kernels};

fm_status fm_paged_indexer_scores(const fm_paged_indexer_scores_args *args,
                                  const fm_context *context) {
  fm_paged_indexer_problem problem;
  return fm_dispatch_run(&scores, args, context, &problem);
}

fm_status fm_paged_indexer_scores_workspace(const fm_paged_indexer_scores_args *args,
                                            const fm_context *context, size_t *bytes) {
  fm_paged_indexer_problem problem;
  return fm_dispatch_workspace(&scores, args, context, &problem, bytes);
}

fm_status fm_paged_indexer_scores_kernel(const fm_paged_indexer_scores_args *args,
                                         const fm_context *context, const char **name) {
  fm_paged_indexer_problem problem;
  return fm_dispatch_kernel(&scores, args, context, &problem, name);
}

static const fm_operation *topk_for(const fm_paged_indexer_topk_args *args) {
  static const fm_operation of_candidates = {"fm_paged_indexer_topk", check_topk,
                                             fm_candidate_topk_kernels};
  static const fm_operation choosing = {"fm_paged_indexer_topk", check_topk,
                                        fm_choosing_topk_kernels};
  return FM_HAS_TENSOR(fm_paged_indexer_topk_args, args, candidates) ? &of_candidates
         : FM_HAS_TENSOR(fm_paged_indexer_topk_args, args, blocks)   ? &choosing
                                                                     : &topk;
}

fm_status fm_paged_indexer_topk(const fm_paged_indexer_topk_args *args, const fm_context *context) {
  fm_candidate_problem problem;
  return fm_dispatch_run(topk_for(args), args, context, &problem);
}

fm_status fm_paged_indexer_topk_workspace(const fm_paged_indexer_topk_args *args,
                                          const fm_context *context, size_t *bytes) {
  fm_candidate_problem problem;
  return fm_dispatch_workspace(topk_for(args), args, context, &problem, bytes);
}

fm_status fm_paged_indexer_topk_kernel(const fm_paged_indexer_topk_args *args,
                                       const fm_context *context, const char **name) {
  fm_candidate_problem problem;
  return fm_dispatch_kernel(topk_for(args), args, context, &problem, name);
}
