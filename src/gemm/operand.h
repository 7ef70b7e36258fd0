/* Checking an fm_operand. */
#ifndef FM_GEMM_OPERAND_H
#define FM_GEMM_OPERAND_H

#include "gemm/gemm.h"

#define FM_GEMM_A_TYPES (FM_TYPE(FM_E4M3) | FM_TYPE(FM_E5M2) | FM_HALVES | FM_TYPE(FM_U8))
#define FM_GEMM_B_TYPES (FM_GEMM_A_TYPES | FM_TYPE(FM_I32))

typedef struct fm_operand_rule {
  const char *name, *values_name, *scales_name;
  const fm_operand *operand;
  fm_gemm_operand *checked;
  uint32_t value_types;
  uint32_t flags; /* FM_OUTPUT or 0 */
  fm_dim *groups; /* NULL for one matrix */
  /* Tiles do not tell these sizes, so an operand may be tiled only if both are known already. */
  fm_dim *rows, *k;
} fm_operand_rule;

/* The first four members of a rule. */
#define FM_OPERAND_OF(args, member) #member, #member ".values", #member ".scales", &(args)->member

fm_status fm_check_operand(fm_checker *checker, const fm_operand_rule *rule);

/* Checks a tensor that has `groups`, unless NULL, before the rule's dimensions. Its view has that
 * dimension in any case. */
fm_status fm_check_grouped(fm_checker *checker, fm_dim *groups, fm_tensor_rule rule);

/* The limit on the rows of all groups together. */
fm_status fm_check_group_total(const fm_dim *groups, const fm_dim *each);

/* Sets the shapes in `tiled` to those that FM_LAYOUT_TILES_1 gives a checked operand. `groups` is
 * negative for one matrix. */
void fm_set_tiled_shapes(fm_operand *tiled, const fm_gemm_operand *x, int64_t groups, int64_t rows,
                         int64_t k);

#endif
