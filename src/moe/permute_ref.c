/* The definition of the permutation. */
#include "moe/block_ref.h"
#include "moe/permute.h"

static int32_t group_of(const fm_permute_problem *p, int64_t token, int64_t choice) {
  return fm_permute_group(p, fm_index_at(&p->ids, token, choice));
}

void fm_permute_number_rows(const fm_permute_problem *p) {
  int32_t next[FM_PERMUTE_MAX_GROUPS]; /* first the counts */
  memset(next, 0, (size_t)p->groups * sizeof *next);
  for (int64_t t = 0; t < p->tokens; t++, fm_checkpoint_at(t))
    for (int64_t j = 0; j < p->choices; j++)
      if (group_of(p, t, j) >= 0)
        next[group_of(p, t, j)]++;
  int32_t end = 0;
  for (int64_t g = 0; g < p->groups; g++) {
    const int32_t count = next[g];
    next[g] = end;
    end += (int32_t)fm_round_up(count, p->alignment);
    fm_permute_write_group(p, g, end, count);
  }
  for (int64_t t = 0; t < p->tokens; t++, fm_checkpoint_at(t))
    for (int64_t j = 0; j < p->choices; j++) {
      const int32_t group = group_of(p, t, j);
      *fm_permute_row(p, t, j) = group < 0 ? -1 : next[group]++;
    }
}

void fm_permute_copy_row(const fm_permute_problem *p, const fm_view *values, const fm_view *scales,
                         int64_t from, int64_t to) {
  memcpy(fm_at(&p->out, to, 0), fm_at(values, from, 0), (size_t)p->width * p->out.element_size);
  for (int64_t s = 0; s < p->scales; s++)
    fm_permute_copy_scale(fm_at(&p->out_scales, to, s), fm_at(scales, from, s), scales->dtype);
}

static void quantize_row(const fm_permute_problem *p, int64_t token, int64_t row) {
  for (int64_t block = 0; block < p->scales; block++) {
    const int64_t first = block * FM_ACTIVATION_BLOCK;
    const int64_t count = fm_min(p->width - first, FM_ACTIVATION_BLOCK);
    float values[FM_ACTIVATION_BLOCK];
    for (int64_t i = 0; i < count; i++)
      values[i] = fm_load_float(fm_at(&p->x, token, first), p->x.dtype, i);
    *(float *)fm_at(&p->out_scales, row, block) =
        fm_encode_block(values, count, p->power_of_two, fm_at(&p->out, row, first));
  }
}

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_permute_problem *p = problem;
  fm_permute_number_rows(p);
  for (int64_t t = 0; p->width && t < p->tokens; t++, fm_checkpoint())
    for (int64_t j = 0; j < p->choices; j++) {
      const int32_t row = *fm_permute_row(p, t, j);
      if (row >= 0 && p->quantizes)
        quantize_row(p, t, row);
      else if (row >= 0)
        fm_permute_copy_row(p, &p->x, &p->x_scales, t, row);
    }
  return FM_OK;
}

const fm_kernel fm_moe_permute_reference = {
    .name = "moe_permute.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
