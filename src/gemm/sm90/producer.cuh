/* The producer warps, one per stage. Each issues the TMA loads of the values, and loads the scales
 * itself. */
#ifndef FM_GEMM_SM90_PRODUCER_CUH
#define FM_GEMM_SM90_PRODUCER_CUH

#include "gemm/sm90/scales.cuh"
#include "gemm/sm90/scheduler.cuh"

namespace fm_gemm_on_sm90 {

/* One tile's TMA loads. In the tiled layout, a matrix of b is its tiles one below the other. */
template <class T> struct tile_loads {
  int group, slab, first_row;
  bool shares_b;
  int rows_of_b[T::PIECES];

  __device__ __forceinline__ tile_loads(const call &c, const tile_rows &rows, int first_column,
                                        bool shares_b)
      : group(rows.group), slab(c.p.grouping == FM_GEMM_GROUP_COUNTS ? rows.group : 0),
        first_row(rows.first), shares_b(shares_b) {
#pragma unroll
    for (int i = 0; i < T::PIECES; i++)
      rows_of_b[i] = first_row_of_piece(c, first_column, i) * max(c.plan.tiles_across, 1);
  }

  __device__ __forceinline__ fm_tma_coord coord_in_b(const plan &plan, int piece, int box) const {
    if (!plan.tiles_across)
      return {group, rows_of_b[piece], box * T::B_WIDTH};
    if (T::B_WIDTH < FM_BOX_BYTES)
      return {group, rows_of_b[piece] + box / 2 * PIECE, box % 2 * T::B_WIDTH};
    const bool exists = T::B_BOXES == 1 || box < plan.tiles_across;
    return {group, rows_of_b[piece] + box * PIECE, exists ? 0 : FM_BOX_BYTES};
  }

  __device__ __forceinline__ void issue(const call &c, int step, typename T::stage_values &to,
                                        fm_mbarrier &full) const {
    const uint64_t policy = fm_cache_policy(c.plan.reads_b_once);
    const auto place = [&](int piece, int box) { return &to.b[box][piece * PIECE * T::B_WIDTH]; };
    const auto load_multicast = [&](int rank) {
#pragma unroll
      for (int piece = rank; piece < T::PIECES; piece += 2)
        fm_tma_load_multicast(place(piece, 0), c.desc_b, coord_in_b(c.plan, piece, step), full,
                              policy);
    };
    full.arrive_expect_tx(sizeof to.b + T::A_BOXES * FM_BOX_BYTES * c.plan.box_rows);
    if (!T::CAN_PAIR || !shares_b) {
#pragma unroll
      for (int piece = 0; piece < T::PIECES; piece++)
#pragma unroll
        for (int box = 0; box < T::B_BOXES; box++)
          fm_tma_load(place(piece, box), c.desc_b,
                      coord_in_b(c.plan, piece, step * T::B_BOXES + box), full, policy);
    } else if (fm_cluster_rank() == 0) {
      load_multicast(0);
    } else {
      load_multicast(1);
    }
#pragma unroll
    for (int box = 0; box < T::A_BOXES; box++)
      fm_tma_load(to.a[box], c.desc_a, {slab, first_row, (step * T::A_BOXES + box) * FM_BOX_BYTES},
                  full, fm_cache_policy(false));
  }
};

FM_DEVICE void publish_tile(const tile_rows &rows, int slab, int first_column, tile &to) {
  if (fm_lane() < (int)FM_COUNT(to.row_mask))
    to.row_mask[fm_lane()] = rows.mask;
  if (fm_lane() == 0) {
    to.group = rows.group;
    to.slab = slab;
    to.first_row = rows.first;
    to.first_column = first_column;
  }
}

/* If all stages' first loads are issued at once, all land late, and memory then idles until a stage
 * is free. */
constexpr uint32_t STAGGER_CYCLES = 200;

FM_DEVICE void wait_cycles(uint32_t cycles) {
  for (const auto start = (uint32_t)clock(); (uint32_t)clock() - start < cycles;)
    continue;
}

/* Returns once the consumers have read the stage's last fill. */
template <class T>
FM_DEVICE void await_empty(typename T::shared_layout &shared, int stage, uint32_t fills) {
  if (T::CAN_PAIR)
    shared.empty[stage].wait_long((fills - 1) % 2);
  else if (fills > 0)
    fm_named_barrier_sync(T::FIRST_EMPTY + stage, T::EMPTY_THREADS);
}

/* The warp with a tile's first step publishes the tile to the consumers, or that none is left. */
template <class T>
FM_DEVICE void produce(const call &c, typename T::shared_layout &shared, int stage) {
  tile_scheduler<T> tiles(c);
  fm_mbarrier &full = shared.full[stage];
  const int steps = T::CAN_PAIR ? c.plan.steps : c.plan.own_steps();
  uint32_t fills = 0;
  int step = stage;
  uint32_t count = 0;
  for (; tiles.advance(c); count++, step -= steps) {
    const tile_rows rows = {fm_uniform(tiles.rows.group), fm_uniform(tiles.rows.first),
                            tiles.rows.mask};
    const int first_column = fm_uniform(tiles.column_tile * c.plan.column_pitch);
    const tile_loads<T> loads(c, rows, first_column, fm_uniform(tiles.shares_b));
    const int first_step = T::CAN_PAIR ? 0 : c.plan.first_step();
    if (step == 0)
      publish_tile(rows, loads.slab, first_column, shared.tiles[count % T::QUEUE]);
    typename T::scale_loader scales(c, rows.group, rows.first, first_column);
    const auto fill_stages = [&](auto before, auto after) {
#pragma unroll 1
      for (; step < steps; step += T::STAGES, fills++) {
        const int first_block = (first_step + step) * T::BLOCKS;
        before(first_block);
        await_empty<T>(shared, stage, fills);
        if (fills == 0)
          wait_cycles(stage * STAGGER_CYCLES);
        if (fm_elect_one())
          loads.issue(c, first_step + step, shared.values[stage], full);
        after(first_block);
      }
    };
    if constexpr (CAN_COPY<typename T::scale_loader>)
      if (__builtin_expect(c.plan.copies_scales, 1)) {
        fm_warp_sync(); /* one lane's arrival releases the tile */
        fill_stages([](int) {},
                    [&](int first_block) {
                      scales.copy(c, first_block, shared.scales[stage]);
                      full.cp_async_arrive();
                    });
        continue;
      }
    fill_stages([&](int first_block) { scales.fetch(c, first_block); },
                [&](int first_block) {
                  scales.store(c, first_block, shared.scales[stage]);
                  full.arrive();
                });
  }
  if (step == 0 || !T::CAN_PAIR)
    await_empty<T>(shared, stage, fills);
  if (step == 0) {
    if (fm_elect_one()) {
      shared.tiles[count % T::QUEUE].group = NO_GROUP;
      full.arrive();
    }
    full.arrive();
  }
  fm_cp_async_wait_all();
}

} // namespace fm_gemm_on_sm90

#endif
