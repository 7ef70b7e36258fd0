/* The last step of a paged top-k that chooses blocks, with a CTA for each query. Bound by latency.
 */
#include "gpu/launch.cuh"
#include "indexer/choice.h"

namespace {

constexpr int THREADS = 256;

__global__
__launch_bounds__(THREADS) void finish_rows(const __grid_constant__ fm_paged_indexer_problem p) {
  const int t = (int)blockIdx.x;
  fm_grid_dependency_sync();
  bool has_masked = false;
  for (int place = (int)threadIdx.x; place < p.indexer.topk; place += THREADS)
    has_masked |= fm_selected_masked(&p, t, place);
  if (__syncthreads_or(has_masked) && threadIdx.x == 0)
    fm_select_without_masked(&p, t);
  __syncthreads();
  int32_t *row = (int32_t *)fm_at(&p.indexer.indices, t, 0);
  for (int place = (int)threadIdx.x; p.slots && place < p.indexer.topk; place += THREADS)
    if (row[place] >= 0)
      row[place] = fm_slot_of(&p.table, fm_sequence_of(&p.table, t), row[place]);
}

} // namespace

fm_status fm_finish_choice_on_gpu(const fm_paged_indexer_problem *pass, const fm_exec *exec) {
  return fm_launch(finish_rows, {dim3((unsigned)pass->indexer.queries), THREADS, 0, true}, exec,
                   *pass);
}
