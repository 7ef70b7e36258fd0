/* An output may lie in the gaps of another argument, but may share no byte with it. */
#include "harness/harness.h"

enum { SIDE = 24 };

/* A block of a matrix, with any steps. */
static fm_tensor random_view(float *matrix, int64_t rows, int64_t columns) {
  const int64_t down = random_between(1, 3), across = random_between(1, 3);
  const int64_t top = random_between(0, SIDE - 1 - (rows - 1) * down);
  const int64_t left = random_between(0, SIDE - 1 - (columns - 1) * across);
  fm_tensor view = {matrix + top * SIDE + left, FM_F32, 2, {rows, columns},
                    {down * SIDE, across},      0};
  if (random_between(0, 3) == 0) {
    view.data = (float *)view.data + (rows - 1) * view.strides[0];
    view.strides[0] *= -1;
  }
  return view;
}

static float *element(const fm_tensor *view, int64_t i) {
  return (float *)view->data + i / view->shape[1] * view->strides[0] +
         i % view->shape[1] * view->strides[1];
}

TEST(calls_refuse_exactly_the_views_that_share_a_byte, CPU_ONLY) {
  float matrix[SIDE * SIDE] = {0};
  FOR_EACH_BACKEND(0)
    for (int trial = 0; trial < 3000; trial++) {
      const fm_context context = backend_context();
      const int64_t rows = random_between(1, 8), columns = random_between(1, 8);
      const fm_tensor a = random_view(matrix, rows, columns);
      const fm_add_args args = {sizeof args, a, a, random_view(matrix, rows, columns)};
      bool shares = false;
      for (int64_t i = 0; i < rows * columns; i++)
        for (int64_t j = 0; j < rows * columns; j++)
          shares |= element(&a, i) == element(&args.out, j);
      describe_variant("trial %d", trial);
      EXPECT(fm_add(&args, &context) == (shares ? FM_INVALID_ARGUMENT : FM_OK));
    }
}
