/* Waiting on a GPU for rows of a that arrive while the product runs. */
#ifndef FM_GEMM_GPU_CHUNKS_CUH
#define FM_GEMM_GPU_CHUNKS_CUH

#include "gemm/gemm.h"
#include "gpu/signal.cuh"

/* The whole warp calls this, and may then read those rows, counted through all of a's matrices. */
FM_DEVICE void fm_await_chunks(const fm_gemm_chunks &chunks, uint32_t first, uint32_t end) {
  volatile int32_t *late = chunks.late;
#pragma unroll 1
  for (uint32_t chunk = first / chunks.rows; chunk * chunks.rows < end; chunk++) {
    const int32_t *signal = chunks.signals + chunk * chunks.signal_stride;
    if (!fm_wait_until([&] { return fm_acquire(signal) || *late; }, chunks.timeout_ns))
      *late = (int32_t)chunk + 1;
  }
  fm_warp_sync();
}

/* The same for `count` rows that take `group`, or fewer if a ends before. */
FM_DEVICE void fm_await_rows(const fm_gemm_problem &p, int group, int first, int count) {
  const uint32_t before = p.grouping == FM_GEMM_GROUP_COUNTS ? group * p.m : 0;
  fm_await_chunks(p.chunks, before + first, before + min(first + count, p.m));
}

/* The kernel that fills the results with NaN if a chunk was late. */
fm_status fm_load_poison_kernel();
fm_status fm_launch_poison(const fm_gemm_problem &p, const fm_exec *exec);

/* Runs `launch`, which enqueues the product, and then what its chunks need. */
template <class Launch>
fm_status fm_multiply_as_chunks_arrive(const fm_gemm_problem &p, const fm_exec *exec,
                                       Launch launch) {
  if (!p.chunks.signals)
    return launch();
  FM_TRY(fm_load_poison_kernel());
  FM_TRY(launch());
  return fm_launch_poison(p, exec);
}

#endif
