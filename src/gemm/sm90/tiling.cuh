/* Tile shapes, what the host plans, and what lies in shared memory. */
#ifndef FM_GEMM_SM90_TILING_CUH
#define FM_GEMM_SM90_TILING_CUH

#include "gemm/gemm.h"
#include "sm90/cluster.cuh"
#include "sm90/tma.cuh"

namespace fm_gemm_on_sm90 {

/* wgmma's partial sums are scaled and promoted to fp32 after each K block of this size. */
constexpr int BLOCK_K = 128;
/* A piece is this many rows of b: one TMA box, and in FP8 one scale. */
constexpr int PIECE = FM_GEMM_TILE_ROWS;
constexpr int WARP_ROWS = 16; /* of wgmma's M side */
/* A warp's rows of a piece, in bf16. */
constexpr int PIECE_BYTES = WARP_ROWS * FM_BOX_BYTES;
constexpr int MOST_STAGES = FM_WARPGROUP / FM_WARP_SIZE;
constexpr int MOST_SPLITS = 4;
constexpr int LEAST_TMA_STORE_ROWS = 64; /* of a tile */
constexpr int NO_GROUP = INT32_MAX;

/* The heights of a flexible tile with room for `most` rows. A tall one has no room for staging. */
__host__ __device__ constexpr bool is_tall(int most) { return most > 192; }
__host__ __device__ constexpr int least_height(int most) { return is_tall(most) ? 128 : 64; }
__host__ __device__ constexpr int next_height(int rows, int most) {
  return rows + (rows < 128 ? 32 : is_tall(most) && rows < 192 ? 64 : 16);
}

template <fm_format FORMAT>
constexpr fm_dtype FP8_TYPE = FORMAT == FM_FORMAT_E5M2 ? FM_E5M2 : FM_E4M3;

/* The scale of a row and a block of BLOCK_K is that of row >> row_shift and block >> k_shift. */
struct scale_layout {
  const char *data;
  int64_t group_pitch, row_pitch, k_pitch; /* in bytes */
  int row_shift, k_shift;
  fm_dtype dtype;
};

/* For blocks of any size. Scale s of a row is in run s >> run_shift, and covers 2^k_shift of K. */
struct row_scale_layout {
  const char *data;
  int64_t group_pitch, piece_pitch, row_pitch, run_pitch; /* in bytes */
  int row_shift; /* of a row's number, before those apply */
  int run_shift, k_shift;
  int size;       /* of one */
  int word_bytes; /* of all of a block's, if one load can take them; or else 0 */
};

struct plan {
  int tile_rows; /* fewer than a flexible tiling has room for, to share the rows out evenly */
  int row_tiles; /* where the device does not count them */
  int column_tiles;
  int first_place; /* the pair or tile along M that the scheduler starts at */
  /* Column tile c starts at row c * column_pitch of b, and its third piece upper_half later. */
  int column_pitch, upper_half;
  int band;     /* pairs or single tiles that are walked down before moving right */
  int clusters; /* in the grid */
  int pair;     /* 2 if a cluster is two tiles, one above the other, that share b; else 1 */
  int splits;   /* split-K: CTAs of a cluster that share one tile */
  int steps, split_steps; /* stages in all of K, and in each CTA's split but the last */
  int last_block;         /* of BLOCK_K */
  int box_rows;           /* of a: TMA is slow to zero-fill rows that do not exist */
  int tiles_across;       /* a row of b in the tiled layout; 0 in the plain one */
  float unit;             /* of the sums, where a was widened */
  bool reads_b_once;
  bool copies_scales;  /* both operands have theirs in fp32 */
  bool streams_out;    /* results would push a group's operands out of L2 */
  bool scales_columns; /* b has a scale for each row, which is applied last */
  bool stores_vectors; /* four columns can be stored at once, with at most a bias */
  bool use_tma_store;  /* the epilogue stores whole rows by TMA */
  scale_layout a, b, steps_of_a;
  row_scale_layout rows_of_a, rows; /* the same, for tilings that take smaller blocks */

  __device__ __forceinline__ int first_step() const { return fm_cluster_rank() * split_steps; }
  __device__ __forceinline__ int own_steps() const {
    return min(split_steps, steps - first_step());
  }
};

/* Where the first boxes of b lie, if cluster i starts with column tile i of the only matrix. Small
 * enough to arrive with the launch, so that a CTA can prefetch them at once. */
struct b_prefetch {
  const uint8_t *data;
  int64_t piece_pitch, row_pitch;
  uint32_t box_pitch;
  uint32_t rows; /* 0 where that does not hold */
  uint32_t boxes, split_boxes;
};

struct call {
  CUtensorMap desc_a, desc_b, desc_out;
  struct plan plan;
  fm_gemm_problem p;
};

struct alignas(16) tile {
  uint32_t row_mask[8]; /* the rows that take the group */
  int group;            /* NO_GROUP after a CTA's last tile */
  int slab;             /* the matrix of a and of out */
  int first_row, first_column;
};

/* A consumer warp's position. Its current stage is always full. */
template <int STAGES> struct consumer_state {
  fm_pipeline_state<STAGES> pipeline;
  uint32_t tiles = 0;
  int last_stage = 0;             /* of a tall tile, whose results pass through it */
  bool has_pending_store = false; /* the last tile is not all stored yet */

  template <class Shared> __device__ __forceinline__ void await_next(const Shared &shared) {
    pipeline.advance();
    shared.full[pipeline.stage].wait(pipeline.parity);
  }
};

/* A tile is ROWS of a by COLUMNS of b, and a stage holds BLOCKS K blocks. There is one producer
 * warpgroup and CONSUMERS more, each of whose warps has STAGING bytes for the epilogue. A producer
 * warp uses Scales to `fetch` a stage's scales early, and to `store` them as a Scales::of_stage. */
template <fm_format A_, fm_format B_, int ROWS_, int COLUMNS_, int BLOCKS_, int CONSUMERS_,
          int STAGING, class Scales>
struct tiling {
  static constexpr fm_format A = A_, B = B_;
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, BLOCKS = BLOCKS_, CONSUMERS = CONSUMERS_;
  /* A flexible tile has any of several heights, and multiplies only as many rows as it has. */
  static constexpr bool IS_FLEXIBLE = ROWS > 128;
  static constexpr int PIECES = COLUMNS / PIECE;
  static constexpr int WARPS = CONSUMERS * FM_WARPGROUP / FM_WARP_SIZE;
  static constexpr int THREADS = (CONSUMERS + 1) * FM_WARPGROUP;
  /* Within a CTA, named barriers tell that a stage is empty. A producer that polls an mbarrier
   * takes issue slots from the consumers. */
  static constexpr int FIRST_EMPTY = 8, EMPTY_THREADS = (WARPS + 1) * FM_WARP_SIZE;
  static constexpr int A_BOXES = A == FM_FORMAT_BF16 || A == FM_FORMAT_F16 ? 2 * BLOCKS : BLOCKS;
  static constexpr int B_BYTES = BLOCKS * BLOCK_K / (B == FM_FORMAT_E4M3 ? 1 : 2); /* of a row */
  static constexpr int B_WIDTH = B_BYTES < FM_BOX_BYTES ? B_BYTES : FM_BOX_BYTES;
  static constexpr int B_BOXES = B_BYTES / B_WIDTH;
  using scale_loader = Scales;
  using stage_scales = typename Scales::of_stage;

  struct stage_values {
    uint8_t a[A_BOXES][ROWS * FM_BOX_BYTES];
    uint8_t b[B_BOXES][COLUMNS * B_WIDTH];
  };

  /* Producers publish up to two tiles ahead for each stage, and two more can be unfinished. */
  static constexpr int QUEUE = 4 * MOST_STAGES;
  static constexpr int FIXED_BYTES =
      WARPS * STAGING + QUEUE * sizeof(tile) + 2 * MOST_STAGES * sizeof(fm_mbarrier);
  static constexpr int ROOM =
      (FM_SM90_SHARED_BYTES - FIXED_BYTES) / (sizeof(stage_values) + sizeof(stage_scales));
  static constexpr int STAGES = ROOM < MOST_STAGES ? ROOM : MOST_STAGES;

  struct shared_layout {
    stage_values values[STAGES];
    uint8_t staging[WARPS][STAGING];
    stage_scales scales[STAGES];
    tile tiles[QUEUE];
    fm_mbarrier full[STAGES], empty[STAGES];
  };
};

} // namespace fm_gemm_on_sm90

#endif
