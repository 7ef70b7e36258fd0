/* The indexer's part in the CPU's backward pass. */
#include "cpu/totals.h"
#include "train/gradients_cpu.h"

enum { WEIGHT, GRAD_WEIGHT, UNCARRIED };

static void begin(const void *problem, int64_t t, fm_head_state *heads) {
  const fm_indexer_gradients *p = problem;
  for (int64_t h = 0; h < p->base.heads; h++)
    heads[h / FM_LANES].at[WEIGHT][h % FM_LANES] = fm_head_weight(p, t, h);
}

static void make_factors(const void *problem, int64_t t, const fm_key_block *block,
                         fm_head_state *heads, float *const dots[2]) {
  const fm_vec zero = {0};
  fm_vec grad_weight = zero;
  for (int64_t j = 0; j < block->count; j++) {
    const fm_vec g = fm_vec_splat(fm_grad_score(problem, t, block->columns[j]));
    const fm_vec z = fm_vec_load(dots[0] + j * FM_PANEL_WIDTH);
    grad_weight = fm_vec_fma(g, fm_vec_max(zero, z), grad_weight);
    fm_vec_store(dots[0] + j * FM_PANEL_WIDTH, fm_vec_select(z > 0, g * heads->at[WEIGHT], zero));
  }
  heads->at[UNCARRIED] += grad_weight;
  fm_carry_each((float *)&heads->at[GRAD_WEIGHT], (float *)&heads->at[UNCARRIED], FM_LANES);
}

static void end(const void *problem, int64_t t, const fm_head_state *heads) {
  const fm_indexer_gradients *p = problem;
  for (int64_t h = 0; h < p->base.heads; h++)
    fm_store_float(fm_at(&p->grad_weights, t, h), p->grad_weights.dtype, 0,
                   heads[h / FM_LANES].at[GRAD_WEIGHT][h % FM_LANES]);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  fm_run_gradients(problem, &(fm_gradient_steps){begin, make_factors, end}, exec);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_indexer_backward) = {
    FM_ISA_KERNEL_NAME("indexer_backward"), FM_ISA_BACKEND, NULL, fm_gradients_workspace, run};
