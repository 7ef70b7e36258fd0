#include "fixture.h"

#include <string.h>

static fm_tensor matrices(fm_dtype dtype, int64_t groups, int64_t rows, int64_t columns) {
  return groups < 0 ? TENSOR(dtype, rows, columns) : TENSOR(dtype, groups, rows, columns);
}

static fm_tensor random_values(fm_dtype dtype, int64_t groups, int64_t rows, int64_t k,
                               bool exact) {
  const bool nibbles = dtype == FM_U8 || dtype == FM_I32;
  const int64_t width = nibbles ? k / 2 / (int64_t)fm_dtype_size(dtype) : k;
  const fm_tensor values = matrices(dtype, groups, rows, width);
  if (nibbles)
    for (size_t i = 0; i < byte_count(&values); i++)
      ((uint8_t *)values.data)[i] = (uint8_t)random_bits();
  else if (exact)
    fill_integers(&values, -3, 3);
  else
    fill_normal(&values);
  return values;
}

static int64_t blocks_in(int64_t size, int64_t block) {
  return block ? (size + block - 1) / block : 1;
}

fm_operand random_operand(operand_kind kind, int64_t groups, int64_t rows, int64_t k, bool exact) {
  fm_operand x = {.values = random_values(kind.values, groups, rows, k, exact),
                  .block_rows = kind.block_rows,
                  .block_k = kind.block_k};
  if (kind.scales == FM_DTYPE_NONE)
    return x;
  x.scales = matrices(kind.scales, groups, blocks_in(rows, x.block_rows), blocks_in(k, x.block_k));
  if (kind.scales == FM_U8)
    fill_integers(&x.scales, exact ? 126 : 123, 128);
  else if (!exact)
    fill_uniform(&x.scales, 0.05, 2);
  else
    for (int64_t i = 0; i < element_count(&x.scales); i++)
      set(&x.scales, i, ldexp(1, (int)random_between(-1, 1)));
  return x;
}

operand_kind random_kind(bool weights) {
  const fm_dtype values[] = {FM_E4M3, FM_E5M2, FM_BF16, FM_U8, FM_I32};
  const fm_dtype scales[] = {FM_DTYPE_NONE, FM_F32, FM_F32, FM_BF16, FM_F16, FM_U8, FM_U8};
  const int64_t rows[] = {0, 1, 1, 1, 3, 32, 64, 128, 1000};
  const int64_t depths[] = {0, 32, 32, 64, 96, 128, 128, 256, 384};
  operand_kind kind = {.values = values[random_between(0, weights ? 4 : 3)]};
  kind.scales = scales[random_between(0, COUNT(scales) - 1)];
  if (kind.scales != FM_DTYPE_NONE) {
    kind.block_rows = rows[random_between(0, COUNT(rows) - 1)];
    kind.block_k = depths[random_between(0, COUNT(depths) - 1)];
  }
  return kind;
}

static fm_tensor listed_table(const gemm_case *c) {
  const fm_tensor table = TENSOR(FM_I32, c->by == BY_IDS ? c->m : c->groups);
  const int64_t alignment = max(c->alignment, 1);
  fill(&table, -1);
  for (int64_t group = 0, row = 0; group < c->groups; group++) {
    const int64_t size = group < MOST_LISTED_GROUPS ? c->sizes[group] : 0;
    for (int64_t i = row; c->by == BY_IDS && i < min(row + size, c->m); i++)
      set(&table, i, (double)group);
    row += blocks_in(size, alignment) * alignment;
    if (c->by != BY_IDS)
      set(&table, group, (double)(c->by == BY_ENDS ? row : size));
  }
  return table;
}

static fm_tensor random_table(const gemm_case *c) {
  const fm_tensor table = TENSOR(FM_I32, c->by == BY_IDS ? c->m : c->groups);
  const int64_t longest_run = random_between(0, 1) ? 1 : 40;
  int64_t value = -2;
  for (int64_t i = 0; i < table.shape[0]; i++) {
    if (c->by == BY_COUNTS)
      value = random_between(-2, c->m + 2);
    else if (c->by == BY_ENDS)
      value += max(random_between(-c->m, 3 * c->m) / c->groups + random_between(0, 1), 0);
    else if (random_between(1, longest_run) == 1)
      value = random_between(-2, c->groups);
    set(&table, i, (double)value);
  }
  return table;
}

/* All ones is a NaN in every type that has one. */
static void spoil_rows(const fm_tensor *tensor, int64_t first, int64_t count) {
  if (!tensor->data)
    return;
  const size_t row_bytes = (size_t)tensor->shape[tensor->ndim - 1] * fm_dtype_size(tensor->dtype);
  memset((char *)tensor->data + (size_t)first * row_bytes, 0xff, (size_t)count * row_bytes);
}

static void spoil_what_is_unused(const fm_gemm_args *args, int64_t groups) {
  bool *taken = scope_alloc((size_t)groups);
  for (int64_t row = 0; row < operand_rows(&args->a); row++) {
    const int64_t group = group_of_row(args, row);
    if (group >= 0) {
      taken[group] = true;
      continue;
    }
    spoil_rows(&args->a.values, row, 1);
    if (args->a.block_rows == 1)
      spoil_rows(&args->a.scales, row, 1);
  }
  const fm_operand *b = &args->b;
  for (int64_t group = 0; group < groups; group++)
    if (!taken[group]) {
      spoil_rows(&b->values, group * b->values.shape[1], b->values.shape[1]);
      spoil_rows(&b->scales, group * b->scales.shape[1], b->scales.shape[1]);
      spoil_rows(&args->bias, group, 1);
    }
}

static void fill_addend(const fm_tensor *tensor, bool exact) {
  if (exact)
    fill_integers(tensor, -50, 50);
  else
    fill_uniform(tensor, -20, 20);
}

fm_gemm_args gemm_inputs(gemm_case c) {
  const int64_t slabs = c.by == BY_COUNTS ? c.groups : -1;
  fm_gemm_args args = {.struct_size = sizeof args, .accumulate = c.accumulate};
  args.a = random_operand(c.a, slabs, c.m, c.k, c.exact);
  args.b = random_operand(c.b, c.by == UNGROUPED ? -1 : c.groups, c.n, c.k, c.exact);
  args.out = matrices(c.out ? c.out : FM_BF16, slabs, c.m, c.n);
  if (c.accumulate)
    fill_addend(&args.out, c.exact);
  if (c.bias) {
    args.bias = c.by == UNGROUPED ? TENSOR(c.bias, c.n) : TENSOR(c.bias, c.groups, c.n);
    fill_addend(&args.bias, c.exact);
  }
  if (c.by == UNGROUPED)
    return args;
  fm_tensor *tables[] = {
      [BY_IDS] = &args.row_groups, [BY_ENDS] = &args.group_ends, [BY_COUNTS] = &args.group_counts};
  *tables[c.by] = c.random_groups ? random_table(&c) : listed_table(&c);
  spoil_what_is_unused(&args, c.groups);
  return args;
}
