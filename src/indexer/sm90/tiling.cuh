/* The shapes and shared memory of a Hopper indexer CTA. */
#ifndef FM_INDEXER_SM90_TILING_CUH
#define FM_INDEXER_SM90_TILING_CUH

#include "indexer/lists.cuh"
#include "sm90/sync.cuh"

namespace fm_indexer_sm90 {

constexpr int WARPGROUPS = 4;
constexpr int THREADS = WARPGROUPS * FM_WARPGROUP;
constexpr int COLUMNS = 128;
constexpr int LANE_HEADS = 32;
constexpr int TILE_KEYS = 64;
constexpr int STAGES = 4;

/* What the producer tells the CTA about a stage. */
struct alignas(8) stage_info {
  int32_t first_key; /* negative after the last stage */
  int32_t flags;     /* COMPACT_FIRST, and a bit for each query whose range meets the stage */
};
constexpr int32_t COMPACT_FIRST = 1 << 16;

/* LANES neighbouring lanes share a query's heads. */
template <fm_dtype TYPE_, int DIM, int LANES_, bool SELECTS_> struct tiling {
  static constexpr fm_dtype TYPE = TYPE_;
  static constexpr int LANES = LANES_;
  static constexpr bool SELECTS = SELECTS_;
  static constexpr int ROW_BYTES = TYPE == FM_E4M3 ? DIM : 2 * DIM;
  static constexpr int WIDTH = ROW_BYTES < 128 ? ROW_BYTES : 128; /* of a swizzled panel */
  static constexpr int PANELS = ROW_BYTES / WIDTH;
  static constexpr int WARPGROUP_QUERIES = 4 / LANES;
  static constexpr int QUERIES = WARPGROUPS * WARPGROUP_QUERIES;
  static constexpr int STAGE_KEYS = PANELS == 1 ? 256 : 64;
  /* The list counts that the producer reads lag the stage it loads by this many keys. */
  static constexpr int IN_FLIGHT_KEYS = STAGES * STAGE_KEYS;
  static_assert(2 * IN_FLIGHT_KEYS <= FM_LIST_HEADROOM);

  using key_walk = fm_key_walk<STAGE_KEYS, SELECTS>;

  struct producer_state {
    key_walk walk;
    int unchecked_stages; /* that are sure to fit in every list */
    bool finished;
  };

  struct shared_layout {
    uint8_t keys[STAGES][PANELS][STAGE_KEYS * WIDTH];
    uint8_t q[WARPGROUPS][PANELS][COLUMNS * WIDTH];
    float k_scales[STAGES][STAGE_KEYS];
    float weights[WARPGROUPS * COLUMNS];
    fm_select_scratch scratch[WARPGROUPS];
    fm_mbarrier full[STAGES], empty[STAGES];
    stage_info stage_infos[STAGES];
    fm_range ranges[QUERIES];
    uint64_t thresholds[QUERIES];
    int32_t counts[QUERIES];
    producer_state producer;
  };
  static_assert(sizeof(shared_layout) <= FM_SM90_SHARED_BYTES);
};

} // namespace fm_indexer_sm90

#endif
