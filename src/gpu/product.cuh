/* The main loop of every portable matrix product, and the ways to cut one into blocks.
 *
 * A product is put together from
 *
 *   two loaders   fetch(k, end) starts to read an operand's slice from term k on, slice after
 *                 slice, and deposit(panel) puts it in shared memory, with zeros from `end` on
 *   a block       add(stage) adds the product of a stage's panels, DEPTH terms, to its accumulators
 *   an epilogue   store(row, column, run), which the block's drain calls for each run of them */
#ifndef FM_GPU_PRODUCT_CUH
#define FM_GPU_PRODUCT_CUH

#include "gpu/split_k.cuh"

template <class Block> union fm_product_shared {
  typename Block::stage stages[2];
  typename Block::epilogue_smem epilogue_smem;
};

/* Double-buffered: an iteration fetches one slice and multiplies the one before, so the first only
 * fetches. The CTA must sync before it uses `shared` for another product. */
template <class Block, class Left, class Right, class Store>
FM_DEVICE void fm_multiply_block(fm_product_shared<Block> &shared, Block &block, Left &left,
                                 Right &right, int first, int end, Store store) {
#pragma unroll 1
  for (int k = first, stage = 0; k < end + Block::DEPTH; k += Block::DEPTH, stage ^= 1) {
    if (k < end) {
      left.fetch(k, end);
      right.fetch(k, end);
    }
    if (k > first)
      block.add(shared.stages[stage ^ 1]);
    if (k < end) {
      left.deposit(shared.stages[stage].left);
      right.deposit(shared.stages[stage].right);
    }
    __syncthreads();
  }
  block.drain(shared.epilogue_smem, store);
}

/* Where block `number` of `down` x `across` starts. The order is swizzled, column by column through
 * bands of rows, so that the CTAs of a wave share slices in L2. */
template <class Block> struct fm_tile_origin {
  int row, column;

  __device__ __forceinline__ fm_tile_origin(unsigned number, unsigned down, unsigned across) {
    constexpr unsigned BAND = 1024 / Block::ROWS;
    const unsigned top = number / (BAND * across) * BAND;
    const unsigned height = min(down - top, BAND);
    const unsigned in_band = number - top * across;
    row = (int)(top + in_band % height) * Block::ROWS;
    column = (int)(in_band / height) * Block::COLUMNS;
  }
};

#endif
