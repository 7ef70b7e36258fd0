/* The CPU's backward pass, given what differs between the indexer and attention. */
#ifndef FM_TRAIN_GRADIENTS_CPU_H
#define FM_TRAIN_GRADIENTS_CPU_H

#include "train/block_cpu.h"
#include "train/gradients.h"

#define fm_gradients_workspace FM_ISA_SYMBOL(fm_gradients_workspace)
#define fm_run_gradients FM_ISA_SYMBOL(fm_run_gradients)

/* What an operation keeps for a vector's worth of one query's heads. It starts as zeros. */
typedef struct fm_head_state {
  fm_vec at[4];
} fm_head_state;

typedef struct fm_gradient_steps {
  void (*begin)(const void *problem, int64_t t, fm_head_state *heads);
  /* Turns a vector of each key's dots[0] into a, and of its dots[1], if any, into p. Those of one
   * key and the next are FM_PANEL_WIDTH apart. */
  void (*make_factors)(const void *problem, int64_t t, const fm_key_block *block,
                       fm_head_state *heads, float *const dots[2]);
  /* Called for one query after another, in order. */
  void (*end)(const void *problem, int64_t t, const fm_head_state *heads);
} fm_gradient_steps;

/* The problem starts with its fm_gradients. */
size_t fm_gradients_workspace(const void *problem, const fm_exec *exec);
void fm_run_gradients(const void *problem, const fm_gradient_steps *steps, const fm_exec *exec);

#endif
