#include "attention/step/step.h"
#include "kv_cache/cache.h"

#include <inttypes.h>

#define MAX_TOPK ((int64_t)1 << 24)
#define MAX_LIST_ELEMENTS ((int64_t)1 << 40)

/* What the checks of one call share. */
typedef struct sizes {
  fm_dim t, b, d;
  fm_view sequences;
} sizes;

static fm_dim any_size(const char *name) { return FM_DIM(name, 0, INT64_MAX); }

static fm_status check_queries(fm_checker *checker, fm_step_problem *p, sizes *s) {
  const fm_sparse_step_args *args = &p->args;
  const uint32_t bf16 = FM_TYPE(FM_BF16);
  const uint32_t f32 = FM_TYPE(FM_F32);
  const uint32_t optional = FM_SPLIT_ROWS | FM_OPTIONAL;
  fm_dim h = any_size("H");
  fm_dim v = any_size("V");
  fm_dim one = {.name = "1", .size = 1, .source = "its one scale"};
  fm_view unused;
  const fm_tensor_rule rules[] = {
      {"q", &args->q, &unused, bf16, FM_SPLIT_ROWS, {&s->t, &h, &s->d}},
      {"positions", &args->positions, &p->slots.positions, FM_INDICES, FM_SPLIT_ROWS, {&s->t}},
      {"sequences", &args->sequences, &s->sequences, FM_INDICES, optional, {&s->t}},
      {"sink", &args->sink, &unused, FM_WIDE_FLOATS, FM_OPTIONAL, {&h}},
      {"kv_scale",
       &args->kv_scale,
       &unused,
       FM_WIDE_FLOATS,
       FM_OPTIONAL | FM_MAY_BE_SCALAR,
       {&one}},
      {"out", &args->out, &unused, bf16, FM_SPLIT_ROWS | FM_OUTPUT, {&s->t, &h, &v}},
      {"lse", &args->lse, &unused, f32, optional | FM_OUTPUT, {&s->t, &h}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  p->slots.tokens = (int32_t)s->t.size;
  return FM_OK;
}

static fm_status check_list_size(const char *name, const sizes *s, int64_t width) {
  if (s->t.size * width <= MAX_LIST_ELEMENTS)
    return FM_OK;
  return fm_fail(FM_UNSUPPORTED,
                 "%s: expected a list of at most 2^40 elements, got %" PRId64 " rows of %" PRId64,
                 name, s->t.size, width);
}

/* The indexer's slots must be those of kv, which has `pages` of `page_size`. */
static fm_status check_indexer(fm_checker *checker, const fm_sparse_step_args *args, sizes *s,
                               int32_t pages, int32_t page_size) {
  FM_TRY(fm_check_count("topk", args->topk, 1, MAX_TOPK));
  const bool fp4 = args->index_q.dtype == FM_U8;
  const uint32_t keys = FM_TYPE(FM_BF16) | FM_TYPE(FM_U8);
  const uint32_t optional = FM_SPLIT_ROWS | FM_OPTIONAL;
  fm_dim *t = &s->t;
  fm_dim h = any_size("H");
  fm_dim d = any_size(fp4 ? "D / 2" : "D");
  fm_dim blocks = any_size("D / 32");
  fm_dim width = any_size("width");
  fm_dim listed = any_size("n");
  fm_dim count = {.name = "pages", .size = pages, .source = "kv"};
  fm_dim size = {.name = "page_size", .size = page_size, .source = "kv"};
  fm_dim topk = {.name = "n", .size = args->topk, .source = "topk"};
  fm_view unused;
  const fm_tensor_rule rules[] = {
      {"index_q", &args->index_q, &unused, keys | FM_TYPE(FM_E4M3), FM_SPLIT_ROWS, {t, &h, &d}},
      {"index_q_scale",
       &args->index_q_scale,
       &unused,
       fp4 ? FM_TYPE(FM_U8) : FM_WIDE_FLOATS,
       optional,
       {t, &h, fp4 ? &blocks : NULL}},
      {"index_weights", &args->index_weights, &unused, FM_WIDE_FLOATS, FM_SPLIT_ROWS, {t, &h}},
      {"index_cache", &args->index_cache, &unused, keys, 0, {&count, &size, &width}},
      {"candidates", &args->candidates, &unused, FM_INDICES, optional, {t, &listed}},
      {"indices", &args->indices, &unused, FM_TYPE(FM_I32), optional | FM_OUTPUT, {t, &topk}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  return check_list_size("topk", s, args->topk);
}

static fm_status check_kv(fm_checker *checker, fm_step_problem *p, sizes *s, fm_slot_list *list) {
  const fm_sparse_step_args *args = &p->args;
  fm_kv_cache cache;
  int32_t page_size;
  const fm_kv_argument kv = {"kv", &args->kv, "format", args->format};
  FM_TRY(fm_check_kv_cache(checker, kv, 0, &s->d, &cache, &page_size));
  FM_TRY(fm_check_block_table(checker, "block_table", &args->block_table, &s->b, page_size,
                              &list->table, &list->capacity));
  FM_TRY(fm_check_count("ratio", args->ratio, 0, FM_MAX_ROWS));
  list->ratio = (int32_t)fm_max(args->ratio, 1);
  if (p->has_indexer)
    return check_indexer(checker, args, s, cache.slots / page_size, page_size);
  list->reach = (int32_t)FM_MAX_ROWS;
  list->width = list->capacity;
  return check_list_size("block_table", s, list->width);
}

static fm_status check_window(fm_checker *checker, const fm_sparse_step_args *args, sizes *s,
                              fm_slot_list *list) {
  fm_kv_cache cache;
  int32_t page_size;
  const fm_kv_argument kv = {"window_kv", &args->window_kv, "window_format", args->window_format};
  FM_TRY(fm_check_kv_cache(checker, kv, 0, &s->d, &cache, &page_size));
  FM_TRY(fm_check_block_table(checker, "window_block_table", &args->window_block_table, &s->b,
                              page_size, &list->table, &list->capacity));
  FM_TRY(fm_check_count("window", args->window, 1, FM_MAX_ROWS));
  list->ratio = 1;
  list->reach = list->width = (int32_t)args->window;
  return check_list_size("window", s, list->width);
}

fm_status fm_check_step(const fm_sparse_step_args *given, fm_checker *checker, fm_step_problem *p) {
  const fm_sparse_step_args *args = &p->args;
  FM_TRY(fm_read_struct("args", given, &p->args, sizeof p->args,
                        FM_SIZE_THROUGH(fm_sparse_step_args, batch_invariant)));
  /* Any argument of a part calls for all the others, so that none is silently ignored. */
  p->has_indexer = args->topk || fm_is_given(&args->index_q) || fm_is_given(&args->index_q_scale) ||
                   fm_is_given(&args->index_weights) || fm_is_given(&args->index_cache) ||
                   fm_is_given(&args->indices) || fm_is_given(&args->candidates) ||
                   args->candidate_size;
  const bool has_window = args->window || args->window_format || fm_is_given(&args->window_kv) ||
                          fm_is_given(&args->window_block_table);
  const bool has_kv = !has_window || p->has_indexer || (args->ratio != 0 && args->ratio != 1) ||
                      args->format || fm_is_given(&args->kv) || fm_is_given(&args->block_table);
  p->slots = (fm_slots_problem){.list_count = has_kv + has_window};
  sizes s = {.t = FM_DIM("T", 0, FM_MAX_ROWS),
             .b = FM_DIM("B", 0, FM_MAX_ROWS),
             .d = FM_DIM("D", 1, FM_KV_MAX_DIM)};
  FM_TRY(check_queries(checker, p, &s));
  if (has_kv)
    FM_TRY(check_kv(checker, p, &s, &p->slots.lists[0]));
  if (has_window)
    FM_TRY(check_window(checker, args, &s, &p->slots.lists[has_kv]));
  for (int32_t i = 0; i < p->slots.list_count; i++) {
    fm_page_table *table = &p->slots.lists[i].table;
    table->sequences = s.sequences;
    FM_TRY(fm_check_grouping(s.b.source, s.b.size, &s.t, table));
  }
  return FM_OK;
}
