/* The union of the lists of each group of neighbouring queries, and who lists what in it. */
#ifndef FM_ATTENTION_SPARSE_UNION_CUH
#define FM_ATTENTION_SPARSE_UNION_CUH

#include "attention/sparse/schedule.cuh"

constexpr int FM_MAX_GROUP = 8;
constexpr int FM_MAX_UNION = 1 << 14;

/* For each query of a group, a bit for each entry of a step. */
struct alignas(16) fm_step_masks {
  uint64_t of[FM_MAX_GROUP];
};

struct fm_union_masks {
  fm_step_masks *data; /* [groups, steps] */
  int32_t steps;
  int32_t inverse_heads; /* 2^16 / H, rounded up */

  __device__ __forceinline__ fm_step_masks *at(int group, int step) const {
    return data + (int64_t)group * steps + step;
  }
  /* Whose head stands in that row of a tile. */
  __device__ __forceinline__ int query_of(int row) const {
    return min(row * inverse_heads >> 16, FM_MAX_GROUP - 1);
  }
};

/* Steps of a group: of its queries one by one, and of their union. */
struct alignas(8) fm_group_steps {
  int32_t apart, together;
};

/* `together` for a group without a union: one whose slots are too many or too far apart, or where a
 * list has a duplicate. */
constexpr int32_t FM_NO_UNION = -1;

struct fm_unions {
  int32_t groups, group_size;
  fm_union_masks masks;
  int32_t *slots;        /* [groups, masks.steps * FM_STEP], ascending */
  int32_t *lengths;      /* [groups] */
  fm_group_steps *steps; /* [groups] */
  float *sink;           /* p's, if it has one, repeated for each query of a group */
};

/* Of p's first list, which has an entry and a slot. */
fm_unions fm_plan_unions(const fm_sparse_problem &p, int group_size, fm_arena *arena);
fm_status fm_find_unions(const fm_sparse_problem &p, const fm_unions &unions, const fm_exec *exec);

#endif
