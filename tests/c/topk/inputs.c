#include "fixture.h"

#include <string.h>

fm_dtype dtype_number(int turn) { return (fm_dtype[]){FM_F32, FM_BF16, FM_F16}[turn % 3]; }

matrix normal_matrix(fm_dtype dtype, int64_t rows, int64_t width) {
  const matrix in = {.x = TENSOR(dtype, rows, width), .note = "normal"};
  fill_normal(&in.x);
  return in;
}

matrix matrix_of(const distribution *scores, fm_dtype dtype, int64_t rows, int64_t width) {
  const matrix in = {.x = TENSOR(dtype, rows, width), .note = scores->name};
#pragma omp parallel for if (rows * width > 50000)
  for (int64_t i = 0; i < rows * width; i++)
    set(&in.x, i, scores->score(i % width, width));
  return in;
}

matrix mixed_matrix(fm_dtype dtype, int64_t rows, int64_t width) {
  const matrix in = {.x = TENSOR(dtype, rows, width), .note = "mixed"};
  const size_t size = fm_dtype_size(dtype);
  int64_t listed = 0;
  while (distributions[listed].name)
    listed++;
  const int64_t kinds = listed + 2;
  const int64_t first = random_between(0, kinds - 1);
  const uint64_t seed = random_bits();
#pragma omp parallel for if (rows * width > 50000)
  for (int64_t row = 0; row < rows; row++) {
    const int64_t kind = (first + row) % kinds;
    const int64_t shift = row / kinds * 37; /* so that no two rows are the same */
    for (int64_t i = 0, at = row * width; i < width; i++, at++) {
      const uint64_t bits = random_bits_at(seed, at);
      if (kind < listed)
        set(&in.x, at, distributions[kind].score((i + shift) % width, width));
      else if (kind == listed)
        set(&in.x, at, normal_from(bits));
      else
        memcpy((char *)in.x.data + at * size, &bits, size);
    }
  }
  return in;
}

int64_t length_of(const matrix *in, int64_t row) {
  const int64_t width = in->x.shape[1];
  return clamp((int64_t)get_or(&in->lengths, row, (double)width), 0, width);
}

void set_length(matrix *in, int64_t row, int64_t length) {
  const int64_t width = in->x.shape[1];
  if (!is_present(&in->lengths)) {
    in->lengths = TENSOR(FM_I32, in->x.shape[0]);
    fill(&in->lengths, (double)width);
  }
  set(&in->lengths, row, (double)length);
  const double garbage[] = {INFINITY, -INFINITY, NAN};
  const int64_t first = row * width + length_of(in, row);
  const int64_t count = (row + 1) * width - first;
  for (int64_t i = 0; i < min(count, COUNT(garbage)); i++)
    set(&in->x, first + i, garbage[i]);
  const size_t size = fm_dtype_size(in->x.dtype);
  char *past = (char *)in->x.data + first * size;
  for (int64_t done = COUNT(garbage); done < count; done *= 2)
    memcpy(past + done * size, past, (size_t)min(done, count - done) * size);
}

void add_ragged_lengths(matrix *in) {
  const int64_t width = in->x.shape[1];
  const int64_t special[] = {0, 1, -1, width + 1, INT32_MIN, INT32_MAX, width - 1, 7};
  for (int64_t row = 0; row < in->x.shape[0]; row++)
    set_length(in, row,
               row == 0       ? width
               : row % 3 == 2 ? special[row / 3 % COUNT(special)]
                              : random_between(0, width));
}

fm_topk_args select_args(const matrix *in, request asked) {
  const int64_t rows = in->x.shape[0];
  return (fm_topk_args){.struct_size = sizeof(fm_topk_args),
                        .x = in->x,
                        .lengths = in->lengths,
                        .values = asked.bare ? (fm_tensor){0} : TENSOR(in->x.dtype, rows, asked.k),
                        .indices = TENSOR(FM_I32, rows, asked.k),
                        .sorted = asked.sorted,
                        .smallest = asked.smallest};
}

void add_random_bounds(fm_topk_args *args) {
  const int64_t rows = args->x.shape[0], width = args->x.shape[1];
  const int64_t special[] = {INT32_MIN, -1, width - 1, width, width + 1, INT32_MAX};
  args->starts = TENSOR(FM_I32, rows);
  args->ends = TENSOR(FM_I32, rows);
  fill_integers(&args->starts, 0, width / 4);
  fill_integers(&args->ends, width / 2, width);
  for (int64_t row = 2; row < rows; row += 3)
    set(row % 2 ? &args->starts : &args->ends, row,
        (double)special[random_between(0, COUNT(special) - 1)]);
}

void add_random_table(fm_topk_args *args, int64_t page_size, int64_t count, bool with_sequences) {
  const int64_t pages = (1 << 30) / page_size;
  const int64_t missing[] = {-1, pages, INT32_MIN, INT32_MAX};
  args->page_size = page_size;
  args->block_table = TENSOR(FM_I32, count, args->x.shape[1] * 2 / 3 / page_size);
  fill_integers(&args->block_table, 0, pages - 1);
  for (int64_t i = 5; i < element_count(&args->block_table); i += 11)
    set(&args->block_table, i, (double)missing[i % COUNT(missing)]);
  if (!with_sequences)
    return;
  args->sequences = TENSOR(FM_I32, args->x.shape[0]);
  fill_integers(&args->sequences, 0, count - 1);
  for (int64_t row = 4; row < args->x.shape[0]; row += 5)
    set(&args->sequences, row, (double)(row % 2 ? -1 : count));
}

fm_topk_logprobs_args logprobs_args(const matrix *in, request asked) {
  const int64_t rows = in->x.shape[0];
  return (fm_topk_logprobs_args){.struct_size = sizeof(fm_topk_logprobs_args),
                                 .logits = in->x,
                                 .lengths = in->lengths,
                                 .temperatures = in->temperatures,
                                 .logprobs = TENSOR(FM_F32, rows, asked.k),
                                 .indices = TENSOR(FM_I32, rows, asked.k),
                                 .lse = asked.bare ? (fm_tensor){0} : TENSOR(FM_F32, rows),
                                 .temperature = asked.temperature,
                                 .sorted = asked.sorted};
}

fm_argsort_args argsort_args(const matrix *in, request asked) {
  return (fm_argsort_args){.struct_size = sizeof(fm_argsort_args),
                           .x = in->x,
                           .indices = TENSOR(FM_I32, in->x.shape[0], in->x.shape[1]),
                           .descending = !asked.smallest};
}
