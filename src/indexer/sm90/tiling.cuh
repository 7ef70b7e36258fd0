/* The shapes and shared memory of a Hopper indexer CTA. */
#ifndef FM_INDEXER_SM90_TILING_CUH
#define FM_INDEXER_SM90_TILING_CUH

#include "indexer/sm90/job.cuh"
#include "sm90/tma.cuh"

namespace fm_indexer_sm90 {

constexpr int WARPGROUPS = 4; /* of consumers */
constexpr int CONSUMERS = WARPGROUPS * FM_WARPGROUP;
constexpr int THREADS = CONSUMERS + FM_WARPGROUP;
constexpr int WARPS = THREADS / FM_WARP_SIZE;
constexpr int COLUMNS = 128;
constexpr int LANE_HEADS = 32;
constexpr int TILE_KEYS = 64;
constexpr int WARP_KEYS = 16;
constexpr int BLOCK_BITS = 3; /* log2 of the keys under a maximum */
constexpr int STAGES = 4;
constexpr int MAX_CHUNKS = 256;

struct arguments {
  CUtensorMap k_desc;
  fm_scorer_job job;
  fm_divisor32 ctas, list_ctas;
  int32_t chunk_queries, chunks; /* a warp plans a chunk at a time */
  int32_t box_bits;              /* log2 of the keys in one TMA load */
  int32_t keys, heads, topk;
  int32_t room_tiles;
  bool reads_keys_once;
  fm_view q, weights, q_scale, k_scale, k;
};

/* What a producer tells the consumers about a stage. */
struct alignas(8) stage_info {
  int32_t first_key;
  int32_t flags; /* a low bit for each masked box, and this */
};
constexpr int32_t COMPACT_AFTER = 1 << 16;

/* A query of a segment. */
struct alignas(16) row {
  void *start; /* where its key 0 would go, or its list */
  int32_t first_key;
  uint32_t keys;

  template <class Element> __device__ __forceinline__ Element *as() const {
    __builtin_assume(__isGlobal(start));
    return (Element *)start;
  }
  __device__ __forceinline__ bool has(int key) const { return (uint32_t)(key - first_key) < keys; }
};

/* Producers and consumers meet from different places in the code, which bar.sync does not allow. */
constexpr int ROLES_BARRIER = 2 + WARPGROUPS;

FM_DEVICE void sync_roles() {
  asm volatile("barrier.sync %0, %1;" ::"n"(ROLES_BARRIER), "n"(THREADS) : "memory");
}

/* The same on an mbarrier, since racecheck does not see that the above orders memory. */
FM_DEVICE void meet_at(fm_mbarrier &barrier) {
  asm volatile("{ .reg .pred p; .reg .b64 phase; mbarrier.arrive.shared::cta.b64 phase, [%0]; "
               "again: mbarrier.try_wait.shared::cta.b64 p, [%0], phase; @!p bra again; }" ::"r"(
                   barrier.address())
               : "memory");
}

FM_DEVICE void sync_consumers() { fm_named_barrier_sync(1 + WARPGROUPS, CONSUMERS); }

/* LANES neighbouring lanes share a query's heads. */
template <fm_dtype TYPE_, int DIM_, int LANES_, bool READS_PAGES_, bool KEEPS_MAXIMA_ = false>
struct tiling {
  static constexpr fm_dtype TYPE = TYPE_;
  static constexpr int DIM = DIM_, LANES = LANES_;
  static constexpr bool READS_PAGES = READS_PAGES_, KEEPS_MAXIMA = KEEPS_MAXIMA_;
  static constexpr int ROW_BYTES = TYPE == FM_E4M3 ? DIM : 2 * DIM;
  static constexpr int WIDTH = ROW_BYTES < 128 ? ROW_BYTES : 128; /* of a swizzled panel */
  static constexpr int PANELS = ROW_BYTES / WIDTH;
  static constexpr int WARPGROUP_QUERIES = 4 / LANES;
  static constexpr int QUERIES = WARPGROUPS * WARPGROUP_QUERIES;
  static constexpr int STAGE_TILES = PANELS == 1 ? 4 : 1;
  static constexpr int STAGE_KEYS = STAGE_TILES * TILE_KEYS;
  /* The list counts that the producer reads lag the stage it loads by this many keys. */
  static constexpr int IN_FLIGHT_KEYS = (STAGES + 1) * STAGE_KEYS;
  static_assert(2 * IN_FLIGHT_KEYS <= FM_LIST_HEADROOM);

  /* A stretch of a group's keys. */
  struct alignas(16) segment {
    int first_query, queries; /* no queries after the CTA's last */
    int first_key, end_key;
    int sequence;
    int slot_bits; /* log2 of the warpgroups that the queries fill; the others share their keys */
    int first_list, splits;
    bool uses_lists;
    row rows[QUERIES];
    float *maxima[KEEPS_MAXIMA ? QUERIES : 1]; /* where that of key 0 would go */
  };

  struct shared_layout {
    uint8_t keys[STAGES][PANELS][STAGE_KEYS * WIDTH];
    uint8_t q[WARPGROUPS][PANELS][COLUMNS * WIDTH];
    float k_scales[STAGES * STAGE_KEYS];
    float weights[WARPGROUPS * COLUMNS];
    fm_select_scratch scratch[WARPGROUPS];
    fm_mbarrier full[STAGES + 1], empty[STAGES + 1]; /* one more for a rehearsal */
    stage_info stage_infos[STAGES + 1];
    fm_mbarrier planned[2], scored[2];
    fm_mbarrier between_passes;
    segment segments[2];
    uint64_t thresholds[QUERIES];
    int32_t counts[QUERIES];
    int32_t has_wrong_guess;
    int2 chunk_totals[MAX_CHUNKS];
  };
  static_assert(sizeof(shared_layout) <= FM_SM90_SHARED_BYTES);

  FM_DEVICE shared_layout &shared() { return fm_shared<shared_layout>(); }

  /* Both roles call this after a pass that filled lists. */
  FM_DEVICE bool needs_another_pass() {
    meet_at(shared().between_passes);
    return fm_warp_any(shared().has_wrong_guess);
  }
};

} // namespace fm_indexer_sm90

#endif
