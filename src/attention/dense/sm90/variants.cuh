/* The kernel that joins a producer and its consumers, and the choice among its builds. */
#ifndef FM_ATTENTION_DENSE_SM90_VARIANTS_CUH
#define FM_ATTENTION_DENSE_SM90_VARIANTS_CUH

#include "attention/dense/sm90/consumer.cuh"
#include "attention/dense/sm90/producer.cuh"
#include "gpu/launch.cuh"

namespace fm_dense_sm90 {

template <class Layout, class Producer, class Consumer, int GROUPS>
static __global__ __launch_bounds__((1 + GROUPS) * FM_WARPGROUP,
                                    1) void attend(const __grid_constant__ job work) {
  static_assert(sizeof(Layout) <= FM_SM90_SHARED_BYTES);
  auto &shared = fm_shared<Layout>();
  if (threadIdx.x == 0) {
    for (size_t stage = 0; stage < FM_COUNT(shared.full); stage++) {
      shared.full[stage].init(FM_WARPGROUP);
      shared.empty[stage].init(GROUPS * FM_WARPGROUP);
    }
    shared.init_own_barriers();
    shared.queue.init();
    fm_fence_async_proxy();
  }
  if (threadIdx.x / 2 == FM_WARP_SIZE && work.box_keys)
    fm_prefetch_tma_desc(work.tma_descs[threadIdx.x % 2]);
  __syncthreads();
  fm_grid_dependency_wait();
  fm_launch_dependents();
  if (fm_warpgroup_index() == 0) {
    fm_reg_dealloc<GROUPS == 3 ? 32 : 40>();
    produce_tasks(work, shared.queue, Producer{work, shared});
  } else {
    fm_reg_alloc<GROUPS == 3 ? 160 : 232>();
    consume_tasks(shared.queue, Consumer{work, shared});
  }
}

struct variant {
  void (*kernel)(job);
  int groups;
  size_t shared_bytes;
};

template <class Layout, class Producer, class Consumer> variant variant_of() {
  constexpr int GROUPS = decltype(Layout::queue)::GROUPS;
  return {attend<Layout, Producer, Consumer, GROUPS>, GROUPS, sizeof(Layout)};
}

/* Narrower heads are padded with zeros. */
static inline int tiled_dim(const fm_dense_problem &p) {
  return (int)fm_round_up(fm_max(p.dim, p.value_dim), 64);
}

/* Whether a sequence's keys, taken `keys` at a time, never straddle two pages. */
static inline bool pages_hold_runs_of(const fm_dense_problem &p, int keys) {
  return p.most_pages == 1 || (p.paging != FM_PAGES_BY_OFFSETS && p.page_size % keys == 0);
}

/* Whether the softmax may take one pair of scales for each RUN keys. A batch-invariant call's bits
 * cannot depend on its pages. */
constexpr int RUN = 16;
static inline bool has_scales_by_run(const fm_dense_problem &p) {
  return (p.kv_scales.stride[0] == 0 || pages_hold_runs_of(p, RUN)) && p.soft_cap == 0 &&
         !p.batch_invariant;
}

variant for_16_bit_cache(const fm_dense_problem &p);
variant for_widened_cache(const fm_dense_problem &p);
variant for_fp8_probabilities(const fm_dense_problem &p);

} // namespace fm_dense_sm90

#endif
