/* The fused top-k against a stable sort of the same back end's scores. */
#include "fixture.h"

#include <stdlib.h>
#include <string.h>

enum { SORTED = 1, RELATIVE = 2, VALUES = 4, EVERY_OPTION = 7 };
enum { MOST_SORTED_SCORES = 1 << 20, LEAST_SAMPLED_ROWS = 12 };

typedef struct entry {
  float score;
  int32_t position;
} entry;

static int by_position(const void *a, const void *b) {
  return ((const entry *)a)->position - ((const entry *)b)->position;
}

static int by_rank(const void *a, const void *b) {
  const float x = ((const entry *)a)->score;
  const float y = ((const entry *)b)->score;
  if (!isnan(x) != !isnan(y))
    return isnan(x) ? 1 : -1;
  return x > y ? -1 : x < y ? 1 : by_position(a, b);
}

/* The rows that are compared, and for each the best entries, [count, topk] in both orders. */
typedef struct selection {
  int64_t count, *rows;
  entry *ranked, *ascending;
} selection;

static selection sample_rows(const indexer_inputs *in, int64_t topk) {
  const int64_t queries = in->q.shape[0];
  const int64_t affordable = max(MOST_SORTED_SCORES / max(in->k.shape[0], 1), LEAST_SAMPLED_ROWS);
  const int64_t count = min(queries, affordable);
  const selection best = {count, scope_alloc((size_t)count * sizeof(int64_t)),
                          scope_alloc((size_t)(count * topk) * sizeof(entry)),
                          scope_alloc((size_t)(count * topk) * sizeof(entry))};
  for (int64_t i = 1; i < count; i++)
    best.rows[i] = i == count - 1
                       ? queries - 1
                       : random_between(i * queries / count, (i + 1) * queries / count - 1);
  return best;
}

static void select_by_sorting(const indexer_inputs *in, int64_t topk, const selection *best) {
  const int64_t keys = in->k.shape[0];
  const indexer_inputs sample = take_queries(in, best->rows, best->count);
  const fm_indexer_scores_args args = scores_args(&sample);
  if (!run(&indexer_scores_op, &args, DENSE))
    return;
  entry *entries = scope_alloc((size_t)(best->count * keys) * sizeof(entry));
#pragma omp parallel for schedule(dynamic) if (best->count * keys > 50000)
  for (int64_t i = 0; i < best->count; i++) {
    const range seen = range_of(&sample, i);
    entry *row = entries + i * keys;
    for (int64_t s = seen.start; s < seen.end; s++)
      row[s - seen.start] = (entry){(float)get(&args.scores, i * keys + s), (int32_t)s};
    const size_t kept = (size_t)min(topk, seen.end - seen.start);
    qsort(row, (size_t)(seen.end - seen.start), sizeof *row, by_rank);
    memcpy(best->ranked + i * topk, row, kept * sizeof *row);
    qsort(row, kept, sizeof *row, by_position);
    memcpy(best->ascending + i * topk, row, kept * sizeof *row);
  }
}

static void expect_well_formed(const indexer_inputs *in, const fm_indexer_topk_args *got) {
  const int64_t topk = got->indices.shape[1];
  for (int64_t t = 0; t < in->q.shape[0]; t++) {
    const range seen = range_of(in, t);
    const int32_t *row = (const int32_t *)got->indices.data + t * topk;
    const int64_t origin = got->relative ? seen.start : 0;
    for (int64_t i = 0; i < topk; i++) {
      const bool in_range = seen.start <= row[i] + origin && row[i] + origin < seen.end;
      const bool in_order = i == 0 || got->sorted || row[i - 1] < row[i];
      if (i < seen.end - seen.start ? in_range && in_order : row[i] == -1)
        continue;
      fail("indices[%" PRId64 "][%" PRId64 "] is %d, after %d, for keys %" PRId64 " to %" PRId64, t,
           i, row[i], i ? row[i - 1] : -1, seen.start, seen.end);
      return;
    }
  }
}

static void expect_selection(const indexer_inputs *in, const fm_indexer_topk_args *got,
                             const selection *best) {
  const int64_t topk = got->indices.shape[1];
  const fm_indexer_topk_args *expected = with_own_outputs(&indexer_topk_op, got);
  for (int64_t i = 0; i < best->count; i++) {
    const range seen = range_of(in, best->rows[i]);
    const entry *row = (got->sorted ? best->ranked : best->ascending) + i * topk;
    const int64_t origin = got->relative ? seen.start : 0;
    for (int64_t j = 0; j < topk; j++) {
      const bool padding = j >= seen.end - seen.start;
      const int64_t index = best->rows[i] * topk + j;
      set(&expected->indices, index, padding ? -1 : (double)(row[j].position - origin));
      if (is_present(&got->values))
        set(&expected->values, index, padding ? -INFINITY : row[j].score);
    }
  }
  if (expect_same_bits("indices", &got->indices, &expected->indices)) {
    expect_same_values("values", &got->values, &expected->values);
    expect_well_formed(in, got);
  }
}

static void check_option_set(const indexer_inputs *in, topk_case options, int set_of_options,
                             const selection *best) {
  const scope begun = scope_begin();
  fm_indexer_topk_args args = topk_args(in, options.topk, set_of_options & VALUES);
  args.sorted = (set_of_options & SORTED) != 0;
  args.relative = (set_of_options & RELATIVE) != 0;
  describe_variant("k=%d sorted=%d relative=%d values=%d %s", options.topk, args.sorted,
                   args.relative, is_present(&args.values), layout_name(options.layout));
  if (run(&indexer_topk_op, &args, options.layout))
    expect_selection(in, &args, best);
  scope_end(begun);
}

void check_topk(const indexer_inputs *in, topk_case options) {
  describe_inputs(in, options.note);
  FOR_EACH_BACKEND(indexer_work(in) * (options.every_option ? 9 : 3)) {
    const selection best = sample_rows(in, options.topk);
    describe_variant("scores for the sort");
    select_by_sorting(in, options.topk, &best);
    for (int set_of_options = 0; set_of_options <= EVERY_OPTION;
         set_of_options += options.every_option ? 1 : EVERY_OPTION)
      check_option_set(in, options, set_of_options, &best);
  }
}
