/* Plans the levels of top-k, top-k with log-probabilities and argsort on any GPU. */
#include "topk/levels.cuh"

namespace {

constexpr int MIN_SLICE = 8192;

/* Few long rows are cut so that this level's slices and the next level's row are about as long. */
int choose_slice(const fm_topk_job &job, const fm_level &level, const fm_exec *exec) {
  const int64_t width = level.in.width;
  if (level.keep == 1 && !job.p.logprobs)
    return (int)fm_min(width, MIN_SLICE);
  if (width <= FM_RADIX_SLICE || level.keep > FM_RADIX_STAGED)
    return (int)width;
  /* The softmax denominator must not depend on the batch size. */
  if (!job.p.logprobs && job.planned_rows * width >= (int64_t)exec->num_sms * FM_RADIX_SLICE / 2)
    return FM_RADIX_SLICE;
  int64_t slice = MIN_SLICE;
  while (slice < FM_RADIX_SLICE && slice * slice < width * level.keep)
    slice *= 2;
  return (int)slice;
}

fm_level_rows take_rows(fm_arena *arena, int64_t rows, int64_t width) {
  char *keys = (char *)fm_arena_take(arena, rows * width, sizeof(uint32_t));
  char *positions = (char *)fm_arena_take(arena, rows * width, sizeof(int32_t));
  return {keys, positions, 4 * width, 4 * width, FM_I32, (int32_t)width};
}

int64_t pitch_of(const fm_view &view) { return view.stride[0] * view.element_size; }

void make_last(const fm_topk_problem &p, fm_level &level) {
  level.last = true;
  level.slots = p.k;
  level.out = {(char *)p.values.data, (char *)p.indices.data, pitch_of(p.values),
               pitch_of(p.indices),   p.values.dtype,         p.k};
}

size_t workspace(const void *problem, const fm_exec *exec) {
  const fm_topk_problem &p = *(const fm_topk_problem *)problem;
  fm_arena arena = {};
  fm_run_levels({p, p.rows, false}, exec, &arena, false);
  return fm_arena_bytes(&arena);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_topk_problem &p = *(const fm_topk_problem *)problem;
  fm_arena arena = fm_arena_of(exec);
  return fm_run_levels({p, p.rows, false}, exec, &arena, true);
}

} // namespace

fm_status fm_run_levels(const fm_topk_job &job, const fm_exec *exec, fm_arena *arena,
                        bool launches) {
  const fm_topk_problem &p = job.p;
  fm_level level = {};
  level.in = {(char *)p.x.data, nullptr, pitch_of(p.x), 0, p.x.dtype, p.width};
  level.keep = level.slots = (int32_t)fm_max(fm_min(p.k, p.width), 1);
  level.use_pdl = job.first_uses_pdl;
  for (level.first = true; !level.last; level.first = false) {
    const bool needs_partials = p.logprobs && level.first;
    if (p.sorted && !needs_partials && level.in.width == level.keep &&
        level.keep > FM_BITONIC_KEEP) {
      make_last(p, level);
      return fm_run_sort(job, level, exec, arena, launches);
    }
    level.slice = (int32_t)fm_max(choose_slice(job, level, exec), 1);
    level.slices = (int32_t)fm_max(fm_ceil_div(level.in.width, level.slice), 1);
    if (level.slices == 1 && (!p.sorted || level.keep <= FM_RADIX_SORTED))
      make_last(p, level);
    else
      level.out = take_rows(arena, job.planned_rows, (int64_t)level.slices * level.keep);
    if (needs_partials) {
      level.partials_per_row = level.slices;
      level.partials = (fm_exp_sum *)fm_arena_take(arena, (int64_t)job.planned_rows * level.slices,
                                                   sizeof(fm_exp_sum));
    }
    const bool is_short =
        level.keep == 1 || (level.keep <= FM_BITONIC_KEEP && level.slice <= FM_BITONIC_SLICE);
    if (launches)
      FM_TRY((is_short && !needs_partials ? fm_launch_bitonic_level
                                          : fm_launch_radix_level)(job, level, exec));
    level.in = level.out;
    level.use_pdl = true;
  }
  return FM_OK;
}

FM_HOST_DATA const fm_kernel fm_topk_gpu = {"topk.gpu", FM_BACKEND_GPU, nullptr, workspace, run};
FM_HOST_DATA const fm_kernel fm_topk_logprobs_gpu = {"topk_logprobs.gpu", FM_BACKEND_GPU, nullptr,
                                                     workspace, run};
FM_HOST_DATA const fm_kernel fm_argsort_gpu = {"argsort.gpu", FM_BACKEND_GPU, nullptr, workspace,
                                               run};
