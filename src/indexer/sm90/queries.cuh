/* A warpgroup's queries as the N side of wgmma. */
#ifndef FM_INDEXER_SM90_QUERIES_CUH
#define FM_INDEXER_SM90_QUERIES_CUH

#include "indexer/sm90/tiling.cuh"
#include "sm90/cp_async.cuh"
#include "sm90/wgmma.cuh"

namespace fm_indexer_sm90 {

/* How many neighbouring lanes share a query's heads. */
static inline int lanes_for(int heads) {
  return heads <= LANE_HEADS ? 1 : heads <= 2 * LANE_HEADS ? 2 : 4;
}

/* Starts to load q, and stores the weights. Column 8i + 2j + c belongs to lane j of each quad, as
 * its head 2i + c. */
template <int DIM, int ROW_BYTES, int LANES, class Arguments, int PANEL_BYTES>
FM_DEVICE void load_query_columns(const Arguments &args, int first_query, int queries,
                                  uint8_t (*q)[PANEL_BYTES], float *weights) {
  constexpr int WIDTH = PANEL_BYTES / COLUMNS, PIECES = ROW_BYTES / 16;
  const int thread = (int)(threadIdx.x % FM_WARPGROUP);
  constexpr int STEP = FM_WARPGROUP / PIECES; /* columns */
  const int column = thread / PIECES;
  const int byte = thread % PIECES * 16;
  const int owner = column % 8 / 2;
  const int first_head = owner % LANES * LANE_HEADS + column / 8 * 2 + column % 2;
  const int heads = owner / LANES < queries ? args.heads - first_head : 0;
  const int64_t head_pitch = args.q.stride[1] * (ROW_BYTES / DIM);
  const char *from = (const char *)args.q.data + first_head * head_pitch + byte +
                     (first_query + owner / LANES) * args.q.stride[0] * (ROW_BYTES / DIM);
  const uint32_t to =
      fm_shared_address(q[byte / WIDTH]) + fm_swizzle<WIDTH>(column * WIDTH + byte % WIDTH);
#pragma unroll
  for (int i = 0; i < PIECES; i++, from += STEP / 4 * head_pitch)
    fm_cp_async_16(to + i * STEP * WIDTH, from, i * STEP / 4 < heads);
  const int query = thread / (LANES * LANE_HEADS);
  const int head = thread % (LANES * LANE_HEADS);
  weights[thread] = query < queries && head < args.heads
                        ? fm_float_or(&args.weights, first_query + query, head, 1) *
                              fm_float_or(&args.q_scale, first_query + query, head, 1)
                        : 0;
}

} // namespace fm_indexer_sm90

#endif
