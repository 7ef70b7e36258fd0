/* The paged indexer against the oracles that it shares with the contiguous one. */
#include "fixture.h"

enum { SORTED = 1, SLOTS = 2, VALUES = 4, EVERY_OPTION = 7 };

/* FP4's scales are part of its values. */
static fm_tensor outer_scales(const vectors *v) {
  return format_of(v) == FP4 ? (fm_tensor){0} : v->scales;
}

static void check(const paged_inputs *in, layout arrangement, bool exact) {
  const scope begun = scope_begin();
  const fm_paged_indexer_scores_args args = paged_scores_args(in);
  const score_formula formula = {.map = paged_map(in),
                                 .q = vectors_as_doubles(&in->q),
                                 .k = vectors_as_doubles(&in->keys),
                                 .dim = dim_of(&in->q),
                                 .weights = in->weights,
                                 .q_scale = outer_scales(&in->q),
                                 .k_scale = outer_scales(&in->keys),
                                 .q_dtype = args.q.dtype,
                                 .keep_outside = in->keep_outside};
  describe_paged(in, layout_name(arrangement));
  check_formula(&formula, (score_call){&paged_scores_op, &args, args.scores, 4 * paged_work(in),
                                       arrangement, exact});
  scope_end(begun);
}

void check_paged_scores(const paged_inputs *in, layout arrangement) {
  check(in, arrangement, false);
}
void check_exact_paged_scores(const paged_inputs *in, layout arrangement) {
  check(in, arrangement, true);
}

static void check_option_set(fm_paged_indexer_topk_args args, layout arrangement, int options,
                             const selection *best) {
  const scope begun = scope_begin();
  args.sorted = (options & SORTED) != 0;
  args.slots = (options & SLOTS) != 0;
  if (!(options & VALUES))
    args.values = (fm_tensor){0};
  describe_variant("k=%" PRId64 " sorted=%d slots=%d values=%d %s", best->topk, args.sorted,
                   args.slots, is_present(&args.values), layout_name(arrangement));
  if (run(&paged_topk_op, &args, arrangement))
    expect_selection(
        (topk_result){args.indices, args.values, args.sorted, args.slots ? AS_SLOTS : AS_POSITIONS},
        best);
  scope_end(begun);
}

void check_paged_topk(const paged_inputs *in, topk_case options) {
  const scope begun = scope_begin();
  const selection best = sample_rows(paged_map(in), query_count(in), table_keys(in), options.topk);
  const paged_inputs sample = take_paged_queries(in, best.rows, best.count);
  const fm_paged_indexer_scores_args scores = paged_scores_args(&sample);
  const fm_paged_indexer_topk_args args = paged_topk_args(in, options.topk, true);
  describe_paged(in, options.note);
  FOR_EACH_BACKEND(paged_work(in) * (options.every_option ? 9 : 6)) {
    describe_variant("scores for the sort");
    if (run(&paged_scores_op, &scores, DENSE))
      select_by_sorting(&best, &scores.scores);
    for (int chosen = 0; chosen <= EVERY_OPTION; chosen += options.every_option ? 1 : EVERY_OPTION)
      check_option_set(args, options.layout, chosen, &best);
  }
  scope_end(begun);
}
