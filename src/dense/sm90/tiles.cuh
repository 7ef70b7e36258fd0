/* What the warpgroups of the Hopper dense kernel share: the tasks and the ring of tiles. */
#ifndef FM_DENSE_SM90_TILES_CUH
#define FM_DENSE_SM90_TILES_CUH

#include "dense/dense.h"
#include "sm90/wgmma.cuh"

namespace {

constexpr int GROUPS = 3; /* that multiply */
constexpr int THREADS = (1 + GROUPS) * FM_WARPGROUP;
constexpr int GROUP_ROWS = 64;
constexpr int ROWS = GROUPS * GROUP_ROWS; /* of a task: queries times a key head's query heads */
constexpr int KEYS = 128;                 /* of a tile */
constexpr int DIM = 128;
constexpr int SLOTS = 5;   /* tiles of keys and of values take turns in them */
constexpr int WIDTH = 128; /* bytes in a row of a swizzled panel */
constexpr int TASKS = 4;   /* one is claimed while the two before it may still be read */
constexpr int PANEL_BYTES = KEYS * WIDTH;
constexpr int Q_PANEL_BYTES = ROWS * WIDTH;

/* The types of q and of the cache. Keys are multiplied in q's. */
template <fm_dtype Q_, bool FP8_CACHE_> struct types {
  static constexpr fm_dtype Q = Q_;
  static constexpr bool FP8_CACHE = FP8_CACHE_;
  static constexpr bool WIDENS_KEYS = FP8_CACHE && Q != FM_E4M3;
  static constexpr fm_dtype VALUE = FP8_CACHE ? FM_BF16 : Q;
  static constexpr int Q_PANELS = Q == FM_E4M3 ? 1 : 2;
};

struct task {
  fm_dense_sequence sequence;
  int kv_head;
  int first_row;
  int first_tile, end_tile;   /* at least one; none ends the kernel */
  int first_whole, end_whole; /* the tiles that every row sees whole */
};

struct shared_layout {
  uint8_t tiles[SLOTS][2][PANEL_BYTES];
  uint8_t q[2][Q_PANEL_BYTES];
  alignas(16) float scales[SLOTS][KEYS];
  alignas(16) uint32_t present[SLOTS][KEYS / FM_WAVE]; /* a bit for each key */
  task tasks[TASKS];
  fm_mbarrier full[SLOTS], empty[SLOTS];
  fm_mbarrier q_full, q_empty; /* a phase for each task */
};
static_assert(sizeof(shared_layout) <= FM_SM90_SHARED_BYTES);

/* The kernel's argument. */
struct job {
  fm_dense_problem p;
  int group;             /* Hq / Hkv */
  int section;           /* key heads whose tasks are interleaved */
  int64_t *tasks_before; /* each sequence, and all of them, for one key head */
  unsigned long long *next_task;
};

} // namespace

#endif
