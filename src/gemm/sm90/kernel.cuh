/* The persistent main loop, and its launch. One warpgroup feeds a pipeline of stages, and the
 * others multiply. A tiling T, wide or narrow, brings the arithmetic: T::multiply takes a tile's
 * stages into a thread's T::sums, and T::finish stores them, given any further arguments of the
 * kernel. So another epilogue is a tiling that hides `finish`, with a plan that does not store
 * boxes. */
#ifndef FM_GEMM_SM90_KERNEL_CUH
#define FM_GEMM_SM90_KERNEL_CUH

#include "core/status.h"
#include "gemm/sm90/plan.cuh"
#include "gemm/sm90/producer.cuh"
#include "gpu/launch.cuh"

namespace fm_gemm_on_sm90 {

/* What each of three warpgroups starts with. A tiling may ask T::REGISTERS for two of them. */
constexpr int EVEN_REGISTERS = 168;

template <class T, class... Extras>
FM_DEVICE void consume(const call &c, typename T::shared_layout &shared, int warp,
                       const Extras &...extras) {
  progress<T::STAGES> at;
  typename T::sums total = {};
  shared.full[0].wait(0);
  for (;; at.tiles++) {
    const tile &t = shared.tiles[at.tiles % T::QUEUE];
    if (fm_uniform(t.group) == NO_GROUP)
      break;
    T::multiply(c, total, shared, at, t, warp);
    if (!T::CAN_PAIR || !c.plan.stores_boxes)
      T::finish(c, total, shared, t, warp, extras...);
  }
  /* Shared memory must outlive TMA's and the other blocks' use of it. */
  if constexpr (T::CAN_PAIR) {
    T::settle(c, total, shared, at, warp);
    fm_tma_store_wait();
  }
  if (c.plan.pair * c.plan.splits > 1)
    fm_cluster_sync_relaxed();
}

/* Starts memory on the first weights, a microsecond before the producers are ready to. L2 is
 * coherent, so this need not wait for the kernel ahead. */
template <class T> FM_DEVICE void prefetch_weights(const first_boxes &b) {
  constexpr uint32_t BOXES = T::PIECES == 1 ? 4 : 2;
  const uint32_t row = fm_cluster_index() * T::COLUMNS + threadIdx.x / BOXES;
  const uint32_t box = fm_cluster_rank() * b.split_boxes + threadIdx.x % BOXES;
  if (threadIdx.x < BOXES * T::COLUMNS && row < b.rows && box < b.boxes)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(b.data + row / PIECE * b.piece_pitch +
                                                  row % PIECE * b.row_pitch +
                                                  (uint64_t)box * b.box_pitch));
}

template <class T, class... Extras>
static __global__ __launch_bounds__(T::THREADS, 1) void multiply(first_boxes first,
                                                                 const __grid_constant__ call c,
                                                                 Extras... extras) {
  auto &shared = fm_shared<typename T::shared_layout>();
  const int warp = fm_uniform(fm_warp_index());
  prefetch_weights<T>(first);
  if (warp == 1 && fm_elect_one()) {
    fm_prefetch_tma_desc(c.b);
    fm_prefetch_tma_desc(c.a);
  }
  if (warp < T::STAGES && fm_elect_one()) {
    shared.full[warp].init(1 + FM_WARP_SIZE); /* for the values, and for each lane's scales */
    shared.empty[warp].init(T::CAN_PAIR ? T::WARPS * c.plan.pair : T::WARPS * FM_WARP_SIZE);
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
  FM_TRY(map_operands(&c));
  const int cluster = plan.pair * plan.splits;
  const fm_grid grid = {plan.clusters * cluster, T::THREADS, sizeof(typename T::shared_layout),
                        true, cluster};
  return fm_launch(multiply<T, Extras...>, grid, exec, first_boxes_of(p, plan, T::B_BOXES), c,
                   extras...);
}

} // namespace fm_gemm_on_sm90

#endif
