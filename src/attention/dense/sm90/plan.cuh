/* Scheduling dense attention on Hopper. A task is a tile of a KV head's rows with a range of keys.
 * A planning kernel reads the lengths, splits long sequences' keys into ranges and lists the tasks,
 * which persistent CTAs claim in order. Split rows leave partials for a combine. */
#ifndef FM_ATTENTION_DENSE_SM90_PLAN_CUH
#define FM_ATTENTION_DENSE_SM90_PLAN_CUH

#include "attention/dense/schedule.cuh"
#include "gpu/divisor.cuh"
#include "sm90/sync.cuh"

struct alignas(16) fm_dense_task {
  fm_dense_sequence sequence;
  int kv_head;
  int first_query, first_member; /* of its first row: in the sequence, and of the group of heads */
  int16_t rows;
  int16_t resumes;            /* the rows of the task before */
  int first_tile, end_tile;   /* of keys: at least one; none ends the kernel */
  int final_tile;             /* its rows' end_tile in their last epoch */
  int first_whole, end_whole; /* the tiles that every row sees whole */
  int partial;                /* that of the sequence's query 0 and head 0, or -1 if it is whole */
  int16_t is_only;            /* no CTA has a second task */
  int16_t epoch_phase;        /* epochs start at this tile, modulo their length */
};
constexpr int FM_DENSE_TASK_WORDS = sizeof(fm_dense_task) / sizeof(int);

/* What the combine needs of a sequence. Each of its lanes has FM_COMBINED_COLUMNS of a row, which
 * 2^ways_log2 lanes share. */
struct alignas(16) fm_dense_share {
  int first_query, rows;
  int first_partial;
  int16_t splits, ways_log2;
};
constexpr int FM_COMBINED_COLUMNS = 8;

/* The partials that such a lane has in flight. */
constexpr __host__ __device__ int fm_combined_batch(fm_dtype type) {
  return type == FM_F32 ? 4 : 8;
}

/* What a kernel tells the planner. */
struct fm_dense_tiling {
  int rows, keys;
  float step_time, least_step_time; /* microseconds for a tile of keys: with all rows, with few */
  fm_dtype partial_type;
};

struct fm_dense_allotment;

struct fm_dense_plan {
  fm_dense_tiling tiling;
  fm_divisor32 group;   /* Hq / Hkv */
  int32_t section_log2; /* an entry of `tasks` stands for as many neighbouring key heads */
  int32_t ctas;
  int32_t partial_room; /* in rows */
  int32_t task_room;    /* in entries, without those that end the kernel */
  fm_dense_task *tasks; /* and then enough that end the kernel */
  uint32_t *next_task;  /* starts at `ctas` */
  void *partials;       /* [sequence, split, query, head, V] */
  fm_row_stats *stats;
  fm_dense_share *shares;
  int32_t *warps_before; /* the combine's: before each sequence, and all of them */
  /* The planner's own, for more sequences than its shared memory holds. */
  fm_dense_allotment *allotments;
  int32_t *q_offsets; /* see fm_dense_ordered_offsets */
};

fm_dense_plan fm_reserve_dense_plan(const fm_dense_problem &p, fm_dense_tiling tiling,
                                    const fm_exec *exec, fm_arena *arena);

/* Also counts the fixup's work, if there is any. */
fm_status fm_plan_dense_tasks(const fm_dense_problem &p, const fm_dense_plan &plan,
                              const fm_dense_work &fixup, const fm_exec *exec);

/* The kernel before it must let it launch only after its own PDL wait, and so does this
 * one. It is not launched if there is no room for partials. */
fm_status fm_combine_dense_tasks(const fm_dense_problem &p, const fm_dense_plan &plan,
                                 const fm_exec *exec);

/* A warp claims the number of the CTA's next task. The first has none `before` it. */
FM_DEVICE uint32_t fm_claim_dense_task(const fm_dense_plan &plan, const fm_dense_task *before) {
  if (!before)
    return blockIdx.x;
  if (fm_uniform(before->is_only))
    return plan.ctas + (1 << plan.section_log2) - 1;
  return fm_uniform(fm_lane() ? 0 : (int)atomicAdd(plan.next_task, 1));
}

#endif
