/* One thread numbers the rows, which is little beside copying them. A task is then a run of tokens,
 * each quantized into its first row and copied from there while it is in cache. Bound by memory. */
#include "cpu/parallel.h"
#include "moe/block_cpu.h"
#include "moe/permute.h"

enum { TASK_ELEMENTS = 1 << 17 };

FM_FORCE_INLINE float quantize_block(const fm_permute_problem *p, int64_t token, int64_t row,
                                     int64_t first, int64_t count) {
  return fm_quantize_halves(fm_at(&p->x, token, first), p->x.dtype, count, p->power_of_two,
                            fm_at(&p->out, row, first));
}

static void quantize_row(const fm_permute_problem *p, int64_t token, int64_t row) {
  for (int64_t first = 0; first < p->width; first += FM_ACTIVATION_BLOCK)
    *(float *)fm_at(&p->out_scales, row, first / FM_ACTIVATION_BLOCK) =
        p->width - first >= FM_ACTIVATION_BLOCK
            ? quantize_block(p, token, row, first, FM_ACTIVATION_BLOCK)
            : quantize_block(p, token, row, first, p->width - first);
}

static void scatter_token(const fm_permute_problem *p, int64_t token) {
  int32_t quantized = -1;
  for (int64_t j = 0; j < p->choices; j++) {
    const int32_t row = *fm_permute_row(p, token, j);
    if (row < 0)
      continue;
    if (!p->quantizes) {
      fm_permute_copy_row(p, &p->x, &p->x_scales, token, row);
    } else if (quantized >= 0) {
      fm_permute_copy_row(p, &p->out, &p->out_scales, quantized, row);
    } else {
      quantize_row(p, token, row);
      quantized = row;
    }
  }
}

static int64_t tokens_per_task(const fm_permute_problem *p) {
  return fm_ceil_div(TASK_ELEMENTS, (int64_t)p->width * p->choices);
}

static void scatter_task(const void *problem, int64_t task, int64_t worker) {
  (void)worker;
  const fm_permute_problem *p = problem;
  const int64_t each = tokens_per_task(p);
  for (int64_t token = task * each; token < fm_min((task + 1) * each, p->tokens); token++)
    scatter_token(p, token);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_permute_problem *p = problem;
  fm_permute_number_rows(p);
  if (p->width && p->choices)
    fm_parallel_for(exec, fm_ceil_div(p->tokens, tokens_per_task(p)), scatter_task, p);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_moe_permute) = {
    .name = FM_ISA_KERNEL_NAME("moe_permute"), .backend = FM_ISA_BACKEND, .run = run};
