/* Scheduling dense attention on Hopper. A task is a tile of a KV head's rows with a range of keys,
 * and persistent CTAs claim the tasks in order. A planning kernel reads the lengths, and decides
 * into how many ranges each sequence's keys are split. Split rows leave partials for a combine. */
#ifndef FM_ATTENTION_DENSE_SM90_PLAN_CUH
#define FM_ATTENTION_DENSE_SM90_PLAN_CUH

#include "attention/dense/schedule.cuh"

struct fm_dense_task {
  fm_dense_sequence sequence;
  int kv_head;
  int first_query, first_member; /* of its first row: in the sequence, and of the group of heads */
  int16_t rows;
  int16_t resumes;            /* the rows of the task before */
  int first_tile, end_tile;   /* of keys: at least one; none ends the kernel */
  int final_tile;             /* its rows' end_tile in their last epoch */
  int first_whole, end_whole; /* the tiles that every row sees whole */
  int partial;                /* that of the sequence's query 0 and head 0, or -1 if it is whole */
};

struct alignas(16) fm_dense_share {
  fm_dense_sequence sequence;
  int splits, first_partial;
};

/* What a kernel tells the planner. */
struct fm_dense_tiling {
  int rows, keys;
  float step_time; /* for one tile of keys, in microseconds */
  fm_dtype partial_type;
  bool lists_tasks;
};

struct fm_dense_plan {
  fm_dense_tiling tiling;
  int32_t group;   /* Hq / Hkv */
  int32_t section; /* key heads whose tasks are interleaved */
  int32_t ctas;
  int32_t partial_room; /* in rows */
  int32_t *q_offsets;   /* see fm_dense_ordered_offsets */
  fm_dense_share *shares;
  int32_t *tasks_before, *slices_before; /* each sequence, and all of them; see fm_dense_slices */
  uint32_t *next_task;                   /* starts at `ctas` */
  void *partials;                        /* [sequence, split, query, head, V] */
  fm_row_stats *stats;
  fm_dense_task *tasks; /* if the tiling lists them, and then one that ends the kernel */

  fm_dense_problem ordered(fm_dense_problem p) const {
    p.q_offsets = fm_dense_ordered_offsets(&p, q_offsets);
    return p;
  }
};

fm_dense_plan fm_reserve_dense_plan(const fm_dense_problem &p, fm_dense_tiling tiling,
                                    const fm_exec *exec, fm_arena *arena);

/* Also counts the fixup's work, if there is any. */
fm_status fm_plan_dense_tasks(const fm_dense_problem &p, const fm_dense_plan &plan,
                              const fm_dense_work &fixup, const fm_exec *exec);

/* The kernel before it must let it launch only after its own PDL wait. */
fm_status fm_combine_dense_tasks(const fm_dense_problem &p, const fm_dense_plan &plan,
                                 const fm_exec *exec);

/* A sequence's tasks go by section of heads and by split, so that their keys stay in L2, and within
 * those from the last rows to the first, so that the shortest come last. */
FM_DEVICE fm_dense_task fm_dense_task_at(const fm_dense_problem &p, const fm_dense_plan &plan,
                                         uint32_t tile_rows, uint32_t keys, int b,
                                         uint32_t number) {
  const auto [sequence, splits, first_partial] = plan.shares[b];
  const uint32_t rows = sequence.queries * plan.group;
  const uint32_t per_head = (rows + tile_rows - 1) / tile_rows;
  const uint32_t own = number - plan.tasks_before[b];
  const uint32_t turn = own / plan.section;
  const uint32_t split = turn / per_head % splits;
  const uint32_t first_row = (per_head - 1 - turn % per_head) * tile_rows;
  const uint32_t count = min(tile_rows, rows - first_row);
  const fm_key_range first = fm_dense_visible(&p, &sequence, (int)(first_row / plan.group));
  const fm_key_range last =
      fm_dense_visible(&p, &sequence, (int)((first_row + count - 1) / plan.group));
  const auto tiles_to = [&](uint32_t key) { return (int)((key + keys - 1) / keys); };
  const int begin = (int)(first.begin / keys);
  const uint32_t steps = max(tiles_to(last.end) - begin, 0);
  const uint32_t each = steps / splits, longer = steps % splits;
  const int own_steps = (int)(each + (split < longer));
  /* A task with no keys takes a tile past them. */
  const int first_tile =
      own_steps ? begin + (int)(split * each + min(split, longer)) : tiles_to(sequence.keys);
  const int end_tile = first_tile + max(own_steps, 1);
  return {sequence,
          (int)(turn / per_head / splits * plan.section + own % plan.section),
          (int)(first_row / plan.group),
          (int)(first_row % plan.group),
          (int16_t)count,
          0,
          first_tile,
          end_tile,
          end_tile,
          tiles_to(last.begin),
          (int)(first.end / keys),
          splits > 1 ? first_partial + (int)split * sequence.queries * p.heads : -1};
}

#endif
