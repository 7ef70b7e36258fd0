/* The indexer's scores against the formula in double. */
#include "fixture.h"

static void check(const indexer_inputs *in, layout arrangement, bool exact) {
  const scope begun = scope_begin();
  const fm_indexer_scores_args args = scores_args(in);
  const score_formula formula = {.map = map_of(in),
                                 .q = as_doubles(&in->q),
                                 .k = as_doubles(&in->k),
                                 .dim = in->q.shape[2],
                                 .weights = in->weights,
                                 .q_scale = in->q_scale,
                                 .k_scale = in->k_scale,
                                 .q_dtype = in->q.dtype,
                                 .keep_outside = in->keep_outside};
  describe_inputs(in, layout_name(arrangement));
  check_formula(&formula, (score_call){&indexer_scores_op, &args, args.scores, indexer_work(in),
                                       arrangement, exact});
  scope_end(begun);
}

void check_scores(const indexer_inputs *in, layout arrangement) { check(in, arrangement, false); }

void check_exact_scores(const indexer_inputs *in, layout arrangement) {
  check(in, arrangement, true);
}
