/* One launch of the Hopper scorer. */
#ifndef FM_INDEXER_SM90_JOB_CUH
#define FM_INDEXER_SM90_JOB_CUH

#include "gpu/index_readers.cuh"
#include "indexer/lists.cuh"
#include "indexer/paged.h"

/* A score is written at its key's place in a row, unless there is a `room`. Then the rows are
 * packed by their lengths, and if that is too much they are filtered into lists. */
struct fm_scorer_job {
  /* All that is by query counts from first_query. */
  fm_index_reader starts, ends, sequences;
  int32_t first_query, queries;
  int32_t unscored; /* a range up to this long is skipped */
  fm_table_reader table;
  struct {
    int32_t *data; /* if given, takes the results of those ranges */
    int64_t pitch;
    bool slots, relative;
  } indices;

  uint32_t *rows;
  int64_t pitch;
  uint32_t masked; /* what a masked key leaves */
  bool fills_outside;
  bool is_relative; /* a row starts with its range */

  bool is_packed;
  int32_t room;     /* in scores */
  int32_t *offsets; /* of each scored range in `rows`, or -1 if it is in lists */

  fm_candidate *entries; /* [list][capacity] */
  int32_t *counts;
  int32_t capacity;
  int32_t list_ctas; /* every further CTA needs a list for each query of a group */
  fm_list_directory directory;

  fm_key_cache cache; /* if the table is given */

  /* If given, takes the largest score in each block of 8 keys of a range, and how many of those
   * precede the last. */
  struct {
    float *data;
    int32_t *counts;
    int64_t pitch;
  } maxima;
};

/* The most queries in a launch, and in a group, which shares the loads of its keys. */
int32_t fm_scorer_max_queries(const fm_indexer_problem &p);
int32_t fm_scorer_group_queries(const fm_indexer_problem &p);

/* What it needs and the problem lacks, or NULL. */
const char *fm_scorer_cannot_implement(const fm_indexer_problem &p);
bool fm_scorer_can_read(const fm_key_cache &cache);
bool fm_scorer_can_keep_maxima(const fm_indexer_problem &p);

/* k_scale is in f32. */
fm_status fm_launch_scorer(const fm_indexer_problem &p, const fm_scorer_job &job,
                           const fm_exec *exec);

/* Scores a pass, in as many launches as that takes. If the problem is `relative`, so are the rows.
 */
fm_status fm_score_rows(const fm_paged_indexer_problem &paged, const struct fm_paged_pass &whole,
                        const fm_exec *exec);

#endif
