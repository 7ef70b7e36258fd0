#include "indexer/candidates.h"

#include "core/numbers.h"

enum { DEFAULT_SIZE = 8, MAX_SIZE = 1 << 16 };

fm_status fm_check_candidates(fm_checker *checker, const fm_tensor *candidates,
                              const fm_tensor *blocks, int64_t size, fm_dim *t, uint32_t flags,
                              fm_candidate_problem *p) {
  const bool chooses = fm_is_given(blocks);
  if (!fm_is_given(candidates) && !chooses && !size)
    return FM_OK;
  if (fm_is_given(candidates) && chooses)
    return fm_fail(FM_INVALID_ARGUMENT, "blocks: expected none with candidates, got a tensor");
  FM_TRY(fm_check_count("candidate_size", size, 0, MAX_SIZE));
  fm_dim n = FM_DIM("n", 0, FM_MAX_CANDIDATES);
  const fm_tensor_rule rules[] = {
      {"candidates", candidates, &p->candidates, FM_INDICES, flags, {t, &n}},
      {"blocks",
       blocks,
       &p->candidates,
       FM_TYPE(FM_I32),
       flags | FM_OUTPUT | FM_DENSE_ROWS,
       {t, &n}},
  };
  FM_TRY(fm_check_tensors(checker, &rules[chooses], 1));
  p->count = (int32_t)n.size;
  p->size = size ? (int32_t)size : DEFAULT_SIZE;
  return FM_OK;
}

const fm_kernel *const fm_candidate_topk_kernels[] = {
    FM_IF_SM90(fm_candidate_topk_sm90)    //
        FM_IF_GPU(fm_candidate_topk_gpu)  //
        FM_CPU_KERNELS(fm_candidate_topk) //
        & fm_candidate_topk_reference,
    NULL,
};
