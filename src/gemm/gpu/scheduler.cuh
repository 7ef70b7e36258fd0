/* The tile scheduler: finds a CTA's next tile of out from group sizes that only the device knows.
 *
 * The rows form segments: one per group if they come by ends or counts, and otherwise one of all M.
 * Tiles are numbered segment by segment, and every warp finds the same one for itself. */
#ifndef FM_GEMM_GPU_SCHEDULER_CUH
#define FM_GEMM_GPU_SCHEDULER_CUH

#include "gemm/gpu/chunks.cuh"
#include "gpu/product.cuh"

FM_INLINE int fm_gemm_segments(const fm_gemm_problem &p) {
  return p.grouping == FM_GEMM_GROUP_ENDS || p.grouping == FM_GEMM_GROUP_COUNTS ? p.groups : 1;
}

struct fm_gemm_tile {
  int segment;
  int first_row, rows;
  int first_column, columns;

  /* The first group from `least` on that any of its rows takes, or -1. */
  __device__ __forceinline__ int group_from(const fm_gemm_problem &p, int least) const {
    if (p.grouping != FM_GEMM_ROW_GROUPS)
      return segment >= least ? segment : -1;
    uint32_t first = UINT32_MAX;
    for (int row = fm_lane(); row < rows; row += FM_WARP_SIZE) {
      const int group = fm_gemm_group_of(&p, 0, first_row + row);
      if (group >= least)
        first = min(first, (uint32_t)group);
    }
    return (int)fm_warp_min(first);
  }

  __device__ __forceinline__ bool takes(const fm_gemm_problem &p, int row, int group) const {
    return row < rows &&
           (p.grouping != FM_GEMM_ROW_GROUPS || fm_gemm_group_of(&p, 0, first_row + row) == group);
  }
};

template <class Block> struct fm_gemm_scheduler {
  int first_segment = 0; /* of those that the lanes look at */
  int rows_before = 0;   /* of tiles, in earlier ones */
  int end_before = 0;    /* with ends, the largest of theirs */

  __host__ __device__ static int across(const fm_gemm_problem &p) {
    return (p.n + Block::COLUMNS - 1) / Block::COLUMNS;
  }

  __host__ __device__ static int64_t most_tiles(const fm_gemm_problem &p) {
    const int partial = p.grouping == FM_GEMM_GROUP_ENDS ? p.groups - 1 : 0;
    return (int64_t)(fm_gemm_slabs(&p) * down(p.m) + partial) * across(p);
  }

  /* False if there is no tile of that number, which must not decrease from call to call. Waits for
   * the tile's rows of a. */
  __device__ __forceinline__ bool find(const fm_gemm_problem &p, int64_t number,
                                       fm_gemm_tile &tile) {
    if (number >= most_tiles(p))
      return false;
    const int tile_row = (int)fm_quotient(number, across(p));
    for (; first_segment < fm_gemm_segments(p); first_segment += FM_WARP_SIZE) {
      const int2 own = rows_of(p, first_segment + fm_lane());
      const int through = rows_before + fm_warp_scan(down(own.y));
      const int lane = fm_warp_count(through <= tile_row);
      if (lane < FM_WARP_SIZE) {
        const int rows = fm_shuffle(own.y, lane);
        const int64_t skipped = (int64_t)(fm_shuffle(through, lane) - down(rows)) * across(p);
        fm_tile_origin<Block> corner((unsigned)(number - skipped), down(rows), across(p));
        if (p.chunks.first_row) {
          const int pivot = fm_first_run(&p.chunks, Block::ROWS, down(rows));
          corner.row = (corner.row / Block::ROWS + pivot) % down(rows) * Block::ROWS;
        }
        tile = {first_segment + lane, fm_shuffle(own.x, lane) + corner.row,
                min(rows - corner.row, Block::ROWS), corner.column,
                min(p.n - corner.column, Block::COLUMNS)};
        tile = fm_warp_uniform(tile);
        if (p.chunks.signals)
          fm_await_rows(p, tile.segment, tile.first_row, tile.rows);
        return true;
      }
      rows_before = fm_warp_uniform(fm_shuffle(through, FM_WARP_SIZE - 1));
      end_before = fm_warp_uniform(fm_shuffle(own.x + own.y, FM_WARP_SIZE - 1));
    }
    return false;
  }

private:
  __host__ __device__ static int down(int rows) { return (rows + Block::ROWS - 1) / Block::ROWS; }

  /* A segment's first row, and how many it has. */
  __device__ __forceinline__ int2 rows_of(const fm_gemm_problem &p, int segment) const {
    const bool exists = segment < fm_gemm_segments(p);
    if (p.grouping == FM_GEMM_UNGROUPED || p.grouping == FM_GEMM_ROW_GROUPS)
      return {0, exists ? p.m : 0};
    const int limit = exists ? fm_gemm_group_limit(&p, segment) : 0;
    const int first = p.grouping == FM_GEMM_GROUP_ENDS ? fm_largest_before(limit, end_before) : 0;
    return {first, max(limit - first, 0)};
  }
};

#endif
