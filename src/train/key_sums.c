#include "train/key_sums.h"

#include "cpu/parallel.h"

enum { TASK_KEYS = 256 };

fm_key_sums fm_plan_key_sums(const fm_gradients *p, fm_arena *arena) {
  fm_key_sums sums = {p->grad_k, p->grad_k.data, p->grad_k.stride[0], p->lists.keys, p->dim};
  if (p->grad_k.dtype != FM_F32) {
    sums.pitch = fm_round_up(p->dim, 4);
    sums.data = fm_arena_take(arena, sums.keys * sums.pitch, sizeof(float));
  }
  return sums;
}

static void zero_keys(const void *job, int64_t task, int64_t worker) {
  (void)worker;
  const fm_key_sums *sums = job;
  for (int64_t s = task * TASK_KEYS; s < fm_min((task + 1) * TASK_KEYS, sums->keys); s++)
    memset(fm_sums_of_key(sums, s), 0, sums->dim * sizeof(float));
}

static void round_keys(const void *job, int64_t task, int64_t worker) {
  (void)worker;
  const fm_key_sums *sums = job;
  for (int64_t s = task * TASK_KEYS; s < fm_min((task + 1) * TASK_KEYS, sums->keys); s++) {
    const float *from = fm_sums_of_key(sums, s);
    uint16_t *to = fm_at(&sums->gradient, s, 0);
    for (int32_t d = 0; d < sums->dim; d++)
      to[d] = fm_float_to_bf16(from[d]);
  }
}

void fm_zero_key_sums(const fm_key_sums *sums, const fm_exec *exec) {
  fm_parallel_for(exec, fm_ceil_div(sums->keys, TASK_KEYS), zero_keys, sums);
}

void fm_round_key_sums(const fm_key_sums *sums, const fm_exec *exec) {
  fm_parallel_for(exec, fm_ceil_div(sums->keys, TASK_KEYS), round_keys, sums);
}
