/* A task is a run of pieces of tokens. A piece's sums stay in L1 while its rows stream past, one
 * after another. Bound by memory. */
#include "cpu/convert.h"
#include "cpu/parallel.h"
#include "cpu/totals.h"
#include "moe/unpermute.h"

enum { PIECE = 4096, TASK_ELEMENTS = 1 << 14 };

FM_FORCE_INLINE void add_as(fm_dtype dtype, const void *row, float weight, int64_t count,
                            fm_vec *sums) {
  int64_t d = 0;
  for (; d + FM_LANES <= count; d += FM_LANES)
    *sums++ += weight * fm_vec_load_as(dtype, row, d, FM_LANES);
  if (d < count)
    *sums += weight * fm_vec_load_as(dtype, row, d, count - d);
}

static void add_row(const fm_view *rows, int64_t row, int64_t first, float weight, int64_t count,
                    fm_vec *sums) {
  if (rows->dtype == FM_BF16)
    add_as(FM_BF16, fm_at(rows, row, first), weight, count, sums);
  else if (rows->dtype == FM_F16)
    add_as(FM_F16, fm_at(rows, row, first), weight, count, sums);
  else
    add_as(FM_F32, fm_at(rows, row, first), weight, count, sums);
}

static void sum_chain(const fm_unpermute_problem *p, int64_t token, int64_t first_choice,
                      int64_t first, int64_t count, fm_vec *sums) {
  memset(sums, 0, (size_t)fm_ceil_div(count, FM_LANES) * sizeof *sums);
  for (int64_t j = first_choice; j < fm_min(first_choice + FM_LONGEST_CHAIN, p->choices); j++) {
    const int32_t row = fm_unpermute_row(p, token, j);
    if (row >= 0)
      add_row(&p->x, row, first, fm_float_or(&p->weights, token, j, 1), count, sums);
  }
}

static void sum_chains(const fm_unpermute_problem *p, int64_t token, int64_t first, int64_t count,
                       fm_vec *sums) {
  double totals[PIECE] = {0};
  for (int64_t j = 0; j < p->choices; j += FM_LONGEST_CHAIN, fm_checkpoint()) {
    sum_chain(p, token, j, first, count, sums);
    fm_add_to_totals(totals, (float *)sums, count);
  }
  fm_round_totals(totals, (float *)sums, count);
}

static void sum_piece(const fm_unpermute_problem *p, int64_t token, int64_t first) {
  const int64_t count = fm_min(p->width - first, PIECE);
  fm_vec sums[PIECE / FM_LANES];
  if (p->choices <= FM_LONGEST_CHAIN)
    sum_chain(p, token, 0, first, count, sums);
  else
    sum_chains(p, token, first, count, sums);
  if (p->addend.data)
    add_row(&p->addend, token, first, 1, count, sums);
  void *out = fm_at(&p->out, token, first);
  for (int64_t d = 0; d < count; d += FM_LANES)
    fm_vec_store_strided(p->out.dtype, out, 1, d, count - d, sums[d / FM_LANES]);
}

static int64_t pieces_per_task(const fm_unpermute_problem *p) {
  return TASK_ELEMENTS / fm_min(p->width, PIECE);
}

static void sum_task(const void *problem, int64_t task, int64_t worker) {
  (void)worker;
  const fm_unpermute_problem *p = problem;
  const int64_t pieces = fm_ceil_div(p->width, PIECE);
  const int64_t end = fm_min((task + 1) * pieces_per_task(p), p->tokens * pieces);
  for (int64_t piece = task * pieces_per_task(p); piece < end; piece++)
    sum_piece(p, piece / pieces, piece % pieces * PIECE);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_unpermute_problem *p = problem;
  const int64_t pieces = p->tokens * fm_ceil_div(p->width, PIECE);
  fm_parallel_for(exec, fm_ceil_div(pieces, pieces_per_task(p)), sum_task, p);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_moe_unpermute) = {
    .name = FM_ISA_KERNEL_NAME("moe_unpermute"), .backend = FM_ISA_BACKEND, .run = run};
