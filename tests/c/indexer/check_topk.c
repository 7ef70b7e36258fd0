/* The fused top-k against a stable sort of the same back end's scores. */
#include "fixture.h"

enum { SORTED = 1, RELATIVE = 2, VALUES = 4, EVERY_OPTION = 7 };

static void check_option_set(const indexer_inputs *in, topk_case options, int set_of_options,
                             const selection *best) {
  const scope begun = scope_begin();
  fm_indexer_topk_args args = topk_args(in, options.topk, set_of_options & VALUES);
  args.sorted = (set_of_options & SORTED) != 0;
  args.relative = (set_of_options & RELATIVE) != 0;
  describe_variant("k=%d sorted=%d relative=%d values=%d %s", options.topk, args.sorted,
                   args.relative, is_present(&args.values), layout_name(options.layout));
  if (run(&indexer_topk_op, &args, options.layout))
    expect_selection((topk_result){args.indices, args.values, args.sorted,
                                   args.relative ? FROM_START : AS_POSITIONS},
                     best);
  scope_end(begun);
}

void check_topk(const indexer_inputs *in, topk_case options) {
  describe_inputs(in, options.note);
  FOR_EACH_BACKEND(indexer_work(in) * (options.every_option ? 9 : 3)) {
    const selection best = sample_rows(map_of(in), in->q.shape[0], in->k.shape[0], options.topk);
    const indexer_inputs sample = take_queries(in, best.rows, best.count);
    const fm_indexer_scores_args args = scores_args(&sample);
    describe_variant("scores for the sort");
    if (run(&indexer_scores_op, &args, DENSE))
      select_by_sorting(&best, &args.scores);
    for (int set_of_options = 0; set_of_options <= EVERY_OPTION;
         set_of_options += options.every_option ? 1 : EVERY_OPTION)
      check_option_set(in, options, set_of_options, &best);
  }
}
