/* The persistent, warp-specialized kernel and its launch. One producer warpgroup fills a pipeline
 * of stages by TMA, and the consumer warpgroups run wgmma. A tiling T has the
 * arithmetic: T::mainloop adds a tile's stages to a thread's T::accumulators, and T::epilogue
 * stores them, given any extra kernel arguments. For another epilogue, derive a tiling that hides
 * `epilogue`, and clear the plan's use_tma_store. */
#ifndef FM_GEMM_SM90_KERNEL_CUH
#define FM_GEMM_SM90_KERNEL_CUH

#include "core/status.h"
#include "gemm/sm90/plan.cuh"
#include "gemm/sm90/producer.cuh"
#include "gpu/launch.cuh"

namespace fm_gemm_on_sm90 {

/* Registers per thread at launch, with three warpgroups. Consumers may grow to T::REGISTERS. */
constexpr int EVEN_REGISTERS = 168;

template <class T, class... Extras>
FM_DEVICE void consume(const call &c, typename T::shared_layout &shared, int warp,
                       const Extras &...extras) {
  consumer_state<T::STAGES> at;
  typename T::accumulators acc = {};
  shared.full[0].wait(0);
  for (;; at.tiles++) {
    const tile &t = shared.tiles[at.tiles % T::QUEUE];
    if (fm_uniform(t.group) == NO_GROUP)
      break;
    T::mainloop(c, acc, shared, at, t, warp);
    if constexpr (is_tall(T::ROWS))
      T::epilogue(c, acc, shared, t, warp, at.last_stage);
    else if (!T::CAN_PAIR || !c.plan.use_tma_store)
      T::epilogue(c, acc, shared, t, warp, extras...);
  }
  /* Shared memory must outlive TMA's and the other CTAs' use of it. */
  if constexpr (T::CAN_PAIR)
    T::store_pending(c, acc, shared, at, warp);
  if constexpr (T::ROWS >= LEAST_TMA_STORE_ROWS)
    fm_tma_store_wait();
  if (c.plan.pair * c.plan.splits > 1)
    fm_cluster_sync_relaxed();
}

/* Prefetch the first tiles of b into L2, about 1 us before the producer warps issue their TMA
 * loads. L2 is coherent, so this may precede the PDL wait. */
template <class T> FM_DEVICE void prefetch_weights(const b_prefetch &b) {
  constexpr uint32_t BOXES = T::PIECES == 1 ? 4 : 2;
  const uint32_t row = fm_cluster_index() * T::COLUMNS + threadIdx.x / BOXES;
  const uint32_t box = fm_cluster_rank() * b.split_boxes + threadIdx.x % BOXES;
  if (threadIdx.x < BOXES * T::COLUMNS && row < b.rows && box < b.boxes)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(b.data + row / PIECE * b.piece_pitch +
                                                  row % PIECE * b.row_pitch +
                                                  (uint64_t)box * b.box_pitch));
}

template <class T, class... Extras>
static __global__ __launch_bounds__(T::THREADS, 1) void multiply(b_prefetch first,
                                                                 const __grid_constant__ call c,
                                                                 Extras... extras) {
  auto &shared = fm_shared<typename T::shared_layout>();
  const int warp = fm_uniform(fm_warp_index());
  prefetch_weights<T>(first);
  if (warp == 1 && fm_elect_one()) {
    fm_prefetch_tma_desc(c.desc_b);
    fm_prefetch_tma_desc(c.desc_a);
  }
  if (warp < T::STAGES && fm_elect_one()) {
    shared.full[warp].init(1 + FM_WARP_SIZE); /* for the values, and for each lane's scales */
    if (T::CAN_PAIR)
      shared.empty[warp].init(T::WARPS * c.plan.pair);
    fm_fence_async_proxy();
  }
  if (T::CAN_PAIR)
    fm_cluster_sync();
  else
    __syncthreads();
  if (warp < MOST_STAGES) {
    if constexpr (T::REGISTERS > 0)
      fm_reg_dealloc<3 * EVEN_REGISTERS - 2 * T::REGISTERS>();
    fm_grid_dependency_sync();
    if (warp < T::STAGES)
      produce<T>(c, shared, warp);
  } else {
    if constexpr (T::REGISTERS > 0)
      fm_reg_alloc<T::REGISTERS>();
    fm_grid_dependency_sync();
    consume<T>(c, shared, warp - MOST_STAGES, extras...);
  }
}

template <class T>
constexpr tile_shape SHAPE = {T::ROWS, T::COLUMNS, T::BLOCKS, T::CAN_PAIR, T::CAN_SPLIT};

template <class T, class... Extras>
static fm_status launch(const fm_gemm_problem &p, const plan &plan, const fm_exec *exec,
                        const Extras &...extras) {
  call c = {{}, {}, {}, plan, p};
  FM_TRY(make_tma_descs(&c, T::B_WIDTH));
  const int cluster = plan.pair * plan.splits;
  const fm_grid grid = {plan.clusters * cluster, T::THREADS, sizeof(typename T::shared_layout),
                        true, cluster};
  return fm_launch(multiply<T, Extras...>, grid, exec, b_prefetch_of(p, plan, T::B_BYTES), c,
                   extras...);
}

template <class T> constexpr candidate timed(float block_time, float store_time) {
  return {SHAPE<T>, launch<T>, block_time, store_time};
}

} // namespace fm_gemm_on_sm90

#endif
