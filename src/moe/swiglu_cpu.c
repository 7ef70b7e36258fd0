/* A task is a run of one group's rows, taken a block at a time. Bound by the vector units. */
#include "cpu/convert.h"
#include "cpu/parallel.h"
#include "moe/block_cpu.h"

enum { TASK_ELEMENTS = 1 << 15 };

FM_FORCE_INLINE fm_vec gated(fm_gating gating, fm_vec gate, fm_vec up) {
  const fm_vec limit = fm_vec_splat(gating.limit);
  gate = fm_vec_min(limit, gate);
  up = fm_vec_max(-limit, fm_vec_min(limit, up));
  const fm_vec small = fm_vec_exp2((fm_vec)fm_vec_magnitude(gate) * gating.exponent);
  const fm_vec sigmoid = fm_vec_select(gate < 0, small, fm_vec_splat(1)) / (1 + small);
  return gate * sigmoid * (up + gating.up_offset);
}

/* Elements `first` and on of a row's result, of which `count` are left. */
FM_FORCE_INLINE fm_vec activations(fm_dtype dtype, const fm_swiglu_problem *p, const void *x,
                                   int64_t first, int64_t count) {
  if (!p->interleaved)
    return gated(p->gating, fm_vec_load_as(dtype, x, first, count),
                 fm_vec_load_as(dtype, x, p->width + first, count));
  if (dtype != FM_BF16)
    return gated(
        p->gating, fm_vec_load_strided(dtype, x, 2, first, count),
        fm_vec_load_strided(dtype, (const char *)x + fm_float_size(dtype), 2, first, count));
  fm_spare spare;
  fm_uvec pairs;
  memcpy(&pairs, fm_padded((const uint32_t *)x + first, (size_t)count * 4, sizeof pairs, &spare),
         sizeof pairs);
  return gated(p->gating, (fm_vec)(pairs << 16), (fm_vec)(pairs & 0xffff0000));
}

FM_FORCE_INLINE void activate_block(const fm_swiglu_problem *p, int64_t group, int64_t row,
                                    int64_t first, int64_t count) {
  const void *x = fm_at(&p->x, group, row);
  void *out = fm_at(&p->out, group, row);
  fm_vec_block block;
  if (p->x.dtype == FM_BF16)
    for (int64_t i = 0; i < count; i += FM_LANES)
      block.at[i / FM_LANES] = activations(FM_BF16, p, x, first + i, count - i);
  else
    for (int64_t i = 0; i < count; i += FM_LANES)
      block.at[i / FM_LANES] = activations(p->x.dtype, p, x, first + i, count - i);
  if (p->out.dtype == FM_E4M3)
    *fm_swiglu_scale(p, group, row, first) =
        fm_vec_block_encode(&block, count, p->power_of_two, (uint8_t *)out + first);
  else
    for (int64_t i = 0; i < count; i += FM_LANES)
      fm_vec_store_strided(p->out.dtype, out, 1, first + i, count - i, block.at[i / FM_LANES]);
}

static int64_t rows_per_task(const fm_swiglu_problem *p) {
  return fm_ceil_div(TASK_ELEMENTS, p->width);
}

static void activate_task(const void *problem, int64_t task, int64_t worker) {
  (void)worker;
  const fm_swiglu_problem *p = problem;
  const int64_t group = task % p->groups;
  const int64_t begin = task / p->groups * rows_per_task(p);
  const int64_t end = fm_min(begin + rows_per_task(p), fm_swiglu_rows(p, group));
  const int64_t tail = p->width - p->width % FM_ACTIVATION_BLOCK;
  for (int64_t row = begin; row < end; row++) {
    for (int64_t first = 0; first < tail; first += FM_ACTIVATION_BLOCK)
      activate_block(p, group, row, first, FM_ACTIVATION_BLOCK);
    if (tail < p->width)
      activate_block(p, group, row, tail, p->width - tail);
  }
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_swiglu_problem *p = problem;
  int64_t longest = 0;
  for (int64_t group = 0; group < p->groups; group++)
    longest = fm_max(longest, fm_swiglu_rows(p, group));
  fm_parallel_for(exec, p->groups * fm_ceil_div(longest, rows_per_task(p)), activate_task, p);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_swiglu) = {
    .name = FM_ISA_KERNEL_NAME("swiglu"), .backend = FM_ISA_BACKEND, .run = run};
