/* The tasks of the Hopper dense kernels, and the queue that hands them to the consumers. */
#ifndef FM_ATTENTION_DENSE_SM90_TASKS_CUH
#define FM_ATTENTION_DENSE_SM90_TASKS_CUH

#include "attention/dense/sm90/plan.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

namespace fm_dense_sm90 {

constexpr int GROUP_ROWS = 64; /* of a consumer */
constexpr int KEYS = 128;      /* of a tile */
constexpr int WIDTH = 128;     /* bytes in a row of a swizzled panel */
constexpr int PANEL_BYTES = KEYS * WIDTH;

/* A cache or its scales, with strides in bytes. */
struct paged_array {
  const char *data;
  uint64_t page_step, key_step, head_step;
  uint32_t unit; /* the bytes that the job's page_units and key_units count; 0 if it has none */

  __device__ __forceinline__ uint64_t offset(fm_key_place place) const {
    return (uint32_t)place.number * key_step + (uint32_t)place.page * page_step;
  }
  __device__ __forceinline__ const char *at(fm_key_place place, uint32_t head) const {
    return data + head * head_step + offset(place);
  }
};

/* The kernel's argument. */
struct job {
  CUtensorMap tma_descs[2]; /* of k and v, if box_keys is set */
  fm_dense_problem p;
  paged_array arrays[2], scales;
  int64_t entry_step; /* in bytes between page numbers, or 1 where pages are simply counted */
  int64_t tile_step;  /* that times KEYS / page_size */
  uint32_t page_units, key_units; /* if a key has one offset in k and v, which fits in 32 bits */
  int tile_rest;                  /* KEYS % page_size */
  int box_keys;                   /* in a TMA box; 0 without TMA */
  uint32_t per_group;             /* 2^26 / group, rounded up */
  int row_bytes[2], q_bytes;      /* that the rows of k, v and q have; a tiling may be wider */
  bool prescales;                 /* every tile NEEDS_PRESCALE */
  fm_dense_plan plan;
  unsigned long long *saw_nonfinite; /* set by a non-finite output, if keys may be masked */
  float *earlier;                    /* each consumer thread's accumulators of earlier epochs */
};

using task = fm_dense_task;

/* What a task's row stands for. */
struct row_place {
  int query; /* of the sequence, which may have fewer */
  int head;

  __device__ __forceinline__ row_place(const job &work, const task &own, uint32_t row) {
    const uint32_t member = own.first_member + row;
    const int later = (int)__umulhi(member << 6, work.per_group); /* exact under 2^14 */
    query = own.first_query + later;
    head = (own.kv_head - later) * work.plan.group.value + (int)member;
  }
};

/* A tile's flags. NEEDS_PRESCALE: its scores are scaled or capped in a pass before the softmax. */
enum : uint32_t { IS_LAST = 0x01010101, IS_MASKED = 0x02020202, NEEDS_PRESCALE = 0x04040404 };

/* Comes with each K tile, so that consumers hold no registers for their place in a task. */
struct tile_note {
  uint4 present;           /* each producer warp's ballot of its keys */
  uint32_t bytes_of_flags; /* and its byte of flags */
  int tile;

  __device__ __forceinline__ void write(const task &own, int number, uint32_t bits,
                                        bool prescales) {
    const bool masked = number < own.first_whole || number >= own.end_whole || bits != ~0u;
    const uint32_t flags =
        (number + 1 == own.end_tile) * IS_LAST | masked * IS_MASKED | prescales * NEEDS_PRESCALE;
    if (fm_lane() == 0) {
      const int warp = fm_unhoisted(fm_warp_index());
      ((uint32_t *)&present)[warp] = bits;
      ((uint8_t *)&bytes_of_flags)[warp] = (uint8_t)flags;
      if (warp == 0)
        tile = number;
    }
  }
  __device__ __forceinline__ uint32_t flags() const { return fm_uniform((int)bytes_of_flags); }
};

/* Hands task number n and its rows of q to GROUPS consumers. Short rows leave room for those of the
 * next task. */
template <fm_dtype Q_, int DIM, int GROUPS_> struct task_queue {
  static constexpr fm_dtype Q = Q_;
  static constexpr int GROUPS = GROUPS_;
  static constexpr int ROWS = GROUPS * GROUP_ROWS;
  static constexpr int Q_PANEL_BYTES = ROWS * WIDTH;
  static constexpr int ROW_BYTES = DIM * (Q == FM_E4M3 ? 1 : 2);
  static constexpr int PANELS = (ROW_BYTES + WIDTH - 1) / WIDTH;
  static constexpr int BUFFERS = PANELS == 1 ? 2 : 1;
  static constexpr int TASKS = 4; /* one is claimed while the three before it may still be read */

  uint8_t q[BUFFERS][PANELS][Q_PANEL_BYTES];
  task tasks[TASKS];
  /* From a score, times its page's scale, to its logit in base 2, or to what a soft cap takes the
   * tanh of. */
  float factor;
  fm_mbarrier full[BUFFERS], empty[BUFFERS];

  __device__ __forceinline__ void init() {
    for (int buffer = 0; buffer < BUFFERS; buffer++) {
      full[buffer].init(FM_WARPGROUP);
      empty[buffer].init(GROUPS * FM_WARPGROUP);
    }
  }
};

/* A warp makes `own` the next epoch of the rows of the task before, if there is one, or claims new
 * rows. */
FM_DEVICE void claim_task(const job &work, const task *before, task &own) {
  constexpr int EPOCH_TILES = FM_DENSE_EPOCH / KEYS;
  const fm_dense_plan &plan = work.plan;
  const bool resumes = before && fm_uniform(before->end_tile < before->final_tile);
  const uint32_t number = resumes ? 0 : fm_claim_dense_task(plan, before);
  const task *from = resumes ? before : &plan.tasks[number >> plan.section_log2];
  if (fm_lane() < FM_DENSE_TASK_WORDS)
    ((int *)&own)[fm_lane()] = ((const int *)from)[fm_lane()];
  __syncwarp();
  if (fm_lane() == 0) {
    const int first_tile = resumes ? own.end_tile : own.first_tile;
    own.kv_head += (int)(number & ((1 << plan.section_log2) - 1));
    own.resumes = resumes;
    own.first_tile = first_tile;
    own.end_tile = min(own.final_tile,
                       first_tile + EPOCH_TILES - (first_tile - own.epoch_phase & EPOCH_TILES - 1));
  }
}

} // namespace fm_dense_sm90

#endif
