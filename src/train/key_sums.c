#include "train/key_sums.h"

#include "cpu/parallel.h"

enum { TASK_KEYS = 256 };

fm_key_sums fm_plan_key_sums(const fm_gradients *p, fm_arena *arena) {
  const fm_key_lists *lists = &p->lists;
  fm_key_sums sums = {p->grad_k, p->grad_k.data, p->grad_k.stride[0], NULL, lists->keys, p->dim};
  if (p->grad_k.dtype != FM_F32) {
    sums.pitch = fm_round_up(p->dim, 4);
    sums.data = fm_arena_take(arena, sums.keys * sums.pitch, sizeof(float));
  }
  /* What 16 chains in a row can lose is no more than a rounding to bf16. */
  const int64_t longest = (int64_t)FM_KEY_SUM_CHAIN * (p->grad_k.dtype == FM_F32 ? 1 : 16);
  if (fm_max(lists->queries, lists->listed ? lists->columns : 0) > longest)
    sums.totals = fm_arena_take(arena, (int64_t)sums.keys * sums.dim, sizeof(float));
  return sums;
}

static void sweep_keys(const void *job, int64_t task, int64_t worker) {
  (void)worker;
  const fm_key_sweep sweep = *(const fm_key_sweep *)job;
  const fm_key_sums *sums = &sweep.sums;
  for (int64_t s = task * TASK_KEYS; s < fm_min((task + 1) * TASK_KEYS, sums->keys); s++) {
    float *row = fm_sums_of_key(sums, s);
    uint16_t *rounded = fm_at(&sums->gradient, s, 0);
    if (sweep.kind == FM_CLEAR_SUMS)
      memset(row, 0, sums->dim * sizeof(float));
    else if (sweep.kind == FM_ROUND_SUMS)
      for (int32_t d = 0; d < sums->dim; d++)
        rounded[d] = fm_float_to_bf16(row[d]);
    else
      for (int32_t d = 0; d < sums->dim; d++)
        fm_sweep_total(&sweep, s, d);
  }
}

static fm_status sweep_if(bool wanted, const fm_key_sums *sums, fm_key_sweep_kind kind,
                          const fm_exec *exec) {
  static const fm_kernel *const on_gpu[] = {FM_IF_GPU(fm_sweep_key_sums_gpu) NULL};
  const fm_key_sweep sweep = {*sums, kind};
  if (!wanted || !sums->keys)
    return FM_OK;
  if (on_gpu[0] && exec->context.device_type != FM_DEVICE_CPU)
    return on_gpu[0]->run(&sweep, exec);
  fm_parallel_for(exec, fm_ceil_div(sums->keys, TASK_KEYS), sweep_keys, &sweep);
  return FM_OK;
}

fm_status fm_start_key_sums(const fm_key_sums *sums, bool accumulate, const fm_exec *exec) {
  FM_TRY(sweep_if(!accumulate, sums, FM_CLEAR_SUMS, exec));
  return sweep_if(sums->totals != NULL, sums, FM_CLEAR_TOTALS, exec);
}

fm_status fm_carry_key_sums(const fm_key_sums *sums, const fm_exec *exec) {
  return sweep_if(sums->totals != NULL, sums, FM_CARRY_SUMS, exec);
}

fm_status fm_carry_key_sums_if_due(const fm_key_sums *sums, int64_t first, int64_t end,
                                   const fm_exec *exec) {
  return first / FM_KEY_SUM_CHAIN == end / FM_KEY_SUM_CHAIN ? FM_OK : fm_carry_key_sums(sums, exec);
}

fm_status fm_finish_key_sums(const fm_key_sums *sums, const fm_exec *exec) {
  FM_TRY(sweep_if(sums->totals != NULL, sums, FM_ADD_TOTALS, exec));
  return sweep_if(sums->gradient.dtype != FM_F32, sums, FM_ROUND_SUMS, exec);
}
