#include "fixture.h"

void check_mixed(selection_check *check, fm_dtype dtype, int64_t rows, int64_t width,
                 request asked) {
  const scope begun = scope_begin();
  const matrix in = mixed_matrix(dtype, rows, width);
  check(&in, asked);
  scope_end(begun);
}

static void check_every_k(selection_check *check, const matrix *in, int turn) {
  const int sizes[] = {1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 300, 2048, 2049, 8192, 8193};
  for (int i = 0; i < COUNT(sizes); i++) {
    /* A large k on short rows is nearly all padding, which few rows show as well as many. */
    if (sizes[i] > max(in->x.shape[1], 32) + 1 && in->x.shape[0] > 10)
      return;
    const bool sorted = (turn + (sizes[i] > 33 ? 0 : i)) % 2;
    check(in, (request){.k = sizes[i], .sorted = sorted, .smallest = random_bits() & 1});
  }
}

void check_boundaries(selection_check *check, int64_t rows, int64_t widest, int dtypes) {
  const int widths[] = {32, 256, 1024, 2048, 4096, 8192, 32768};
  for (int w = 0; w < COUNT(widths) && widths[w] <= widest; w++)
    for (int past = 0; past < 2; past++)
      for (int d = 0; d < dtypes; d++) {
        const scope begun = scope_begin();
        matrix in = mixed_matrix(dtype_number(2 * w + past + d), rows, widths[w] + past);
        if (random_bits() & 1)
          add_ragged_lengths(&in);
        check_every_k(check, &in, w + past + d);
        scope_end(begun);
      }
}
