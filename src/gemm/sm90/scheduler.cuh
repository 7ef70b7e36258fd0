/* The persistent tile scheduler. Group sizes are read here, on the device, by whole warps. */
#ifndef FM_GEMM_SM90_SCHEDULER_CUH
#define FM_GEMM_SM90_SCHEDULER_CUH

#include "gemm/gpu/chunks.cuh"
#include "gemm/sm90/tiling.cuh"

namespace fm_gemm_on_sm90 {

/* The rows of a tile that take one group. Lane i holds word i of the mask. */
struct tile_rows {
  int group, first;
  uint32_t mask;
  bool more = false; /* other rows take a later group */

  /* The same rows, in a tile that starts earlier. All SMs together zero-fill only some 6 rows a
   * nanosecond, so no tile may reach past the end of a. */
  __device__ __forceinline__ void move_up(int by) {
    const int lane = fm_lane() - by / FM_WARP_SIZE + FM_WARP_SIZE; /* the last lanes hold 0 */
    mask = __funnelshift_l(fm_shuffle(mask, (lane - 1) % FM_WARP_SIZE),
                           fm_shuffle(mask, lane % FM_WARP_SIZE), by);
    first -= by;
  }
};

FM_DEVICE int table_entry(const fm_gemm_problem &p, int i) {
  return fm_index_at(&p.group_table, i, 0);
}

FM_DEVICE uint32_t mask_of_first(int rows) {
  return __funnelshift_lc(~0u, 0, max(rows - fm_lane() * FM_WARP_SIZE, 0));
}

/* With ends or counts, each group starts a new row tile. The cursor finds a tile's group by moving
 * a window of one group for each lane. */
struct group_cursor {
  uint32_t height; /* of a tile */
  int first_group = 0;
  int tiles_before = 0, rows_before = 0;
  bool ends_fall = false;

  struct extent {
    int first, count;
    __device__ __forceinline__ int window_end() const {
      return fm_shuffle(first + count, FM_WARP_SIZE - 1);
    }
  };

  __device__ __forceinline__ int tiles_of(extent rows) const {
    return (int)((rows.count + height - 1) / height);
  }

  /* Past the table, the last entry. */
  FM_DEVICE int entry_of(const fm_gemm_problem &p, int group) {
    return table_entry(p, min(group, p.groups - 1));
  }

  /* Of a whole window, from each lane's entry. A group starts at the largest end before it. */
  __device__ __forceinline__ extent extent_of(const fm_gemm_problem &p, int group, int entry) {
    int end = min(entry, p.m);
    if (p.grouping != FM_GEMM_GROUP_ENDS)
      return {0, group < p.groups ? max(end, 0) : 0};
#pragma unroll 1
    for (;;) {
      const int previous = __shfl_up_sync(~0u, end, 1);
      const int first = fm_lane() ? previous : rows_before;
      if (!fm_warp_any(end < first))
        return {first, end - first};
      end = max(end, first);
      ends_fall = true;
    }
  }

  __device__ __forceinline__ int count_tiles(const fm_gemm_problem &p) {
    constexpr int AT_ONCE = 4;
    int tiles = 0;
#pragma unroll 1
    for (int window = 0; window < p.groups; window += AT_ONCE * FM_WARP_SIZE) {
      int entries[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++)
        entries[i] = entry_of(p, window + i * FM_WARP_SIZE + fm_lane());
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const extent rows = extent_of(p, window + i * FM_WARP_SIZE + fm_lane(), entries[i]);
        tiles += tiles_of(rows);
        rows_before = rows.window_end();
      }
    }
    rows_before = 0;
    return fm_warp_sum(tiles);
  }

  __device__ __forceinline__ tile_rows find(const fm_gemm_problem &p, int row_tile) {
    extent rows;
    for (;;) {
      /* Only if the ends rise does the entry before a window say where it starts. */
      if (row_tile < tiles_before && ends_fall)
        first_group = tiles_before = rows_before = 0;
      const bool back = row_tile < tiles_before;
      if (back) {
        first_group -= FM_WARP_SIZE;
        rows_before = first_group ? min(max(table_entry(p, first_group - 1), 0), p.m) : 0;
      }
      rows = extent_of(p, first_group + fm_lane(), entry_of(p, first_group + fm_lane()));
      const int window = fm_warp_sum(tiles_of(rows));
      tiles_before -= back ? window : 0;
      if (row_tile >= tiles_before + window) {
        first_group += FM_WARP_SIZE;
        tiles_before += window;
        rows_before = rows.window_end();
      } else if (row_tile >= tiles_before) {
        break;
      }
    }
    const int through = tiles_before + fm_warp_scan(tiles_of(rows));
    const int lane = fm_warp_count(through <= row_tile);
    const int skipped = (row_tile - (through - tiles_of(rows))) * height;
    return {first_group + lane, fm_shuffle(rows.first + skipped, lane),
            mask_of_first(min(fm_shuffle(rows.count - skipped, lane), (int)height))};
  }
};

/* With an id for each row, a tile is multiplied once for each group in it, in ascending order. */
template <int ROWS>
FM_DEVICE tile_rows next_listed_group(const fm_gemm_problem &p, int first_row, int count,
                                      int after) {
  constexpr int WORDS = (ROWS + FM_WARP_SIZE - 1) / FM_WARP_SIZE;
  int ids[WORDS];
  int least = NO_GROUP, greatest = -1;
#pragma unroll
  for (int i = 0; i < WORDS; i++) {
    const int row = i * FM_WARP_SIZE + fm_lane();
    ids[i] = row < count ? table_entry(p, first_row + row) : -1;
    if (ids[i] > after && ids[i] < p.groups) {
      least = min(least, ids[i]);
      greatest = max(greatest, ids[i]);
    }
  }
  tile_rows rows = {(int)fm_warp_min(least), first_row, 0};
  rows.more = fm_warp_any(greatest > rows.group);
#pragma unroll
  for (int i = 0; i < WORDS; i++) {
    const uint32_t word = fm_ballot(ids[i] == rows.group);
    rows.mask = fm_lane() == i ? word : rows.mask;
  }
  /* A tall tile multiplies from its top to its last row. */
  constexpr int HALF = least_height(ROWS) / FM_WARP_SIZE;
  if (is_tall(ROWS) && !fm_warp_any(fm_lane() < HALF && rows.mask)) {
    rows.first += least_height(ROWS);
    rows.mask = __shfl_down_sync(~0u, rows.mask, HALF);
  }
  return rows;
}

/* Tiles are rasterized in bands of rows, so that a wave of clusters covers a square of the result.
 * The CTAs of a pair run in lockstep: one with no work repeats the other's tile, and stores no
 * row. */
template <class T> struct tile_scheduler {
  tile_rows rows = {NO_GROUP, 0, 0};
  int column_tile = 0;
  bool shares_b = false;

  int index;
  int row_tiles;
  int own_done = -1, other_done = -1; /* the groups that the tiles at `index` have had */
  group_cursor cursor;

  FM_DEVICE int rows_in_tile(const plan &plan) { return T::IS_FLEXIBLE ? plan.tile_rows : T::ROWS; }

  __device__ __forceinline__ explicit tile_scheduler(const call &c)
      : index(fm_cluster_index()), row_tiles(c.plan.row_tiles),
        cursor{(uint32_t)rows_in_tile(c.plan)} {
    if (c.p.grouping >= FM_GEMM_GROUP_ENDS)
      row_tiles = cursor.count_tiles(c.p);
  }

  __device__ __forceinline__ tile_rows rows_of(const call &c, int row_tile, int done) {
    const fm_gemm_problem &p = c.p;
    const int first_row = row_tile * rows_in_tile(c.plan);
    const int count = min(p.m - first_row, rows_in_tile(c.plan));
    if (row_tile >= row_tiles)
      return {NO_GROUP, 0, 0};
    if (p.grouping == FM_GEMM_UNGROUPED)
      return {0, first_row, mask_of_first(count)};
    if (p.grouping == FM_GEMM_ROW_GROUPS)
      return next_listed_group<T::ROWS>(p, first_row, count, done);
    return cursor.find(p, row_tile);
  }

  /* Sets the column tile, and returns the cluster's index along M. */
  __device__ __forceinline__ int locate(const plan &plan, int height) {
    if (height == 1) {
      column_tile = index;
      return 0;
    }
    const uint32_t band_tiles = plan.band * plan.column_tiles;
    const int top = (int)(index / band_tiles) * plan.band;
    const uint32_t within = index % band_tiles;
    const uint32_t band = min(plan.band, height - top);
    column_tile = (int)(within / band);
    return top + (int)(within % band);
  }

  __device__ __forceinline__ bool advance(const call &c) {
    const bool paired = T::CAN_PAIR && c.plan.pair == 2;
    const int height = paired ? (row_tiles + 1) / 2 : row_tiles;
    while (index < height * c.plan.column_tiles) {
      int place = locate(c.plan, height) + c.plan.first_place;
      place -= place >= height ? height : 0;
      const int row_tile = paired ? 2 * place + fm_cluster_rank() : place;
      rows = rows_of(c, row_tile, own_done);
      const tile_rows other = paired ? rows_of(c, row_tile ^ 1, other_done) : rows;
      own_done = rows.group;
      other_done = other.group;
      if (!rows.more && !other.more) {
        index += c.plan.clusters;
        own_done = other_done = -1;
      }
      if (rows.group == NO_GROUP)
        rows = {other.group, other.first, 0};
      shares_b = paired && (other.group == rows.group || other.group == NO_GROUP);
      if (rows.group == NO_GROUP)
        continue;
      if (__builtin_expect(c.p.chunks.signals != nullptr, 0)) {
        fm_await_rows(c.p, rows.group, rows.first, rows_in_tile(c.plan));
        asm volatile("fence.proxy.async.global;" ::: "memory"); /* TMA reads them */
      }
      rows.move_up(max(rows.first + c.plan.box_rows - c.p.m, 0));
      return true;
    }
    return false;
  }
};

} // namespace fm_gemm_on_sm90

#endif
