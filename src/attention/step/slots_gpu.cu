/* Listing slots on any GPU. A token has a CTA, or several while tokens are few and lists long, and
 * a thread looks up one slot at a time. In decode this costs little more than its launch. */
#include "attention/step/slots.h"
#include "gpu/launch.cuh"

namespace {

constexpr int THREADS = 128;
constexpr int CTAS_PER_SM = 8;

FM_DEVICE void write_list(const fm_view &positions, const fm_slot_list &list, int t) {
  const fm_sight sight = fm_sight_of(&positions, &list, t);
  const int first = (int)(blockIdx.y * THREADS + threadIdx.x);
  for (int j = first; j < fm_list_extent(&list, sight); j += (int)gridDim.y * THREADS)
    ((int32_t *)list.indices.data)[t * list.indices.stride[0] + j] =
        fm_list_element(&list, sight, j);
  if (first == 0)
    fm_write_length_and_slot(&list, sight, t);
}

__global__ __launch_bounds__(THREADS) void list_slots(const fm_slots_problem p) {
  if (threadIdx.x == 0)
    fm_prefetch(fm_at(&p.positions, blockIdx.x, 0));
  fm_grid_dependency_sync();
  /* Unrolled, as a variable index would move the arguments to local memory. */
#pragma unroll
  for (int i = 0; i < FM_MAX_SLOT_LISTS; i++)
    if (i == (int)blockIdx.z)
      write_list(p.positions, p.lists[i], (int)blockIdx.x);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_slots_problem &p = *(const fm_slots_problem *)problem;
  int64_t widest = 1;
  for (int i = 0; i < p.list_count; i++)
    widest = fm_max(widest, p.lists[i].width);
  const int64_t pieces =
      fm_min(fm_ceil_div(widest, THREADS), fm_ceil_div(CTAS_PER_SM * exec->num_sms, p.tokens));
  const dim3 blocks((unsigned)p.tokens, (unsigned)pieces, (unsigned)p.list_count);
  return fm_launch(list_slots, {blocks, THREADS, 0, true}, exec, p);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_recent_slots_gpu = {"recent_slots.gpu", FM_BACKEND_GPU, nullptr,
                                                    nullptr, run};
