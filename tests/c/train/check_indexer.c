/* The indexer's scores, gradients and loss, and the attention mass, in double. */
#include "fixture.h"

#define GRADIENT_TOLERANCE 1e-2

typedef struct gradients {
  truth q, k, weights;
} gradients;

static int64_t columns_of(const fm_indexer_backward_args *args) {
  return is_present(&args->indices) ? args->indices.shape[1] : args->k.shape[0];
}

static double work_of(const fm_indexer_backward_args *args) {
  return 12.0 * (double)(element_count(&args->q) * columns_of(args));
}

static void describe(const char *what, const fm_indexer_backward_args *args, layout arrangement) {
  describe_case("%s T=%" PRId64 " S=%" PRId64 " H=%" PRId64 " D=%" PRId64 " n=%" PRId64
                " ranges=%d %s",
                what, args->q.shape[0], args->k.shape[0], args->q.shape[1], args->q.shape[2],
                args->indices.shape[1], is_present(&args->ends), layout_name(arrangement));
}

static truth true_scores(const fm_indexer_backward_args *args, const fm_tensor *like) {
  const int64_t heads = args->q.shape[1], dim = args->q.shape[2], columns = columns_of(args);
  const double *q = as_doubles(&args->q), *k = as_doubles(&args->k);
  const truth scores = truth_for(like);
  for (int64_t i = 0; i < element_count(like); i++) {
    const int64_t t = i / columns, s = key_in(args, t, i % columns);
    scores.values[i] = s < 0 ? -INFINITY : 0;
    scores.typical[t] = 1;
    for (int64_t row = t * heads; s >= 0 && row < (t + 1) * heads; row++)
      scores.values[i] += get(&args->weights, row) * fmax(0, dot(q + row * dim, k + s * dim, dim));
  }
  return scores;
}

static gradients true_gradients(const fm_indexer_backward_args *args, const double *grad_scores) {
  const int64_t heads = args->q.shape[1], dim = args->q.shape[2], columns = columns_of(args);
  const double *q = as_doubles(&args->q), *k = as_doubles(&args->k);
  const gradients sums = {truth_for(&args->grad_q), truth_for(&args->grad_k),
                          truth_for(&args->grad_weights)};
  for (int64_t i = 0; i < args->q.shape[0] * columns; i++) {
    const int64_t t = i / columns, s = key_in(args, t, i % columns);
    for (int64_t row = t * heads; s >= 0 && row < (t + 1) * heads; row++) {
      const double z = dot(q + row * dim, k + s * dim, dim), g = grad_scores[i];
      if (z <= 0)
        continue;
      sums.weights.values[row] += g * z;
      sums.weights.typical[t] = hypot(sums.weights.typical[t], g * z / sqrt((double)heads));
      add_to_run(sums.q, row, dim, g * get(&args->weights, row), k + s * dim, dim);
      add_to_run(sums.k, s, dim, g * get(&args->weights, row), q + row * dim, dim);
    }
  }
  return sums;
}

static void expect_gradients(const fm_indexer_backward_args *args, const gradients *expected) {
  expect_close_rows("grad_q", &args->grad_q, expected->q, GRADIENT_TOLERANCE);
  expect_close_rows("grad_k", &args->grad_k, expected->k, GRADIENT_TOLERANCE);
  expect_close_rows("grad_weights", &args->grad_weights, expected->weights, GRADIENT_TOLERANCE);
}

void check_selected(const fm_indexer_backward_args *of, layout arrangement) {
  const fm_indexer_selected_args args = selected_args(of);
  const truth scores = true_scores(of, &args.scores);
  describe("selected", of, arrangement);
  FOR_EACH_BACKEND(work_of(of))
    if (run(&indexer_selected_op, &args, arrangement))
      expect_close_rows("scores", &args.scores, scores, 1e-5);
}

void check_backward(const fm_indexer_backward_args *args, layout arrangement) {
  const gradients expected = true_gradients(args, as_doubles(&args->grad_scores));
  fm_indexer_backward_args unordered = *args;
  unordered.deterministic = 0;
  const operation *op = is_present(&args->indices) ? &listed_backward_op : &indexer_backward_op;
  describe("backward", args, arrangement);
  FOR_EACH_BACKEND(work_of(args)) {
    if (run(op, args, arrangement))
      expect_gradients(args, &expected);
    if (backend_is_gpu() && run_once(op, &unordered, (call_options){.layout = arrangement}))
      expect_gradients(args, &expected);
  }
}

static fm_indexer_backward_args student_of(const fm_indexer_loss_args *x) {
  return (fm_indexer_backward_args){0,
                                    x->q,
                                    x->k,
                                    x->weights,
                                    x->starts,
                                    x->ends,
                                    x->indices,
                                    .grad_q = x->grad_q,
                                    .grad_k = x->grad_k,
                                    .grad_weights = x->grad_weights};
}

static truth true_mass(const fm_indexer_backward_args *student,
                       const fm_attention_mass_args *args) {
  const int64_t heads = args->q.shape[1], dim = args->q.shape[2], columns = columns_of(student);
  const int64_t groups = args->k.ndim == 3 ? args->k.shape[1] : 1;
  const double *q = as_doubles(&args->q), *k = as_doubles(&args->k);
  const truth mass = truth_for(&args->mass);
  for (int64_t i = 0; i < element_count(&args->mass); i++) {
    const int64_t t = i / columns, s = key_in(student, t, i % columns);
    for (int64_t h = 0; s >= 0 && h < heads; h++) {
      const double z =
          dot(q + (t * heads + h) * dim, k + (s * groups + h * groups / heads) * dim, dim);
      const double lse = get(&args->lse, t * heads + h);
      mass.values[i] += isinf(lse) ? 0 : exp(args->scale * z - lse);
    }
  }
  return mass;
}

void check_mass(const fm_indexer_loss_args *of, layout arrangement) {
  const fm_indexer_backward_args student = student_of(of);
  const fm_attention_mass_args args = mass_args(of);
  const truth mass = true_mass(&student, &args);
  describe("mass", &student, arrangement);
  FOR_EACH_BACKEND(4 * element_count(&args.q) * columns_of(&student))
    if (run(&attention_mass_op, &args, arrangement))
      expect_close_rows("mass", &args.mass, mass, 2e-5);
}

/* Turns one query's scores into their gradient, and returns its loss. */
static double diverge(double *scores, const double *mass, int64_t columns, double factor) {
  double total_weight = 0, total_mass = 0, loss = 0;
  for (int64_t j = 0; j < columns; j++) {
    total_weight += exp(scores[j]);
    total_mass += mass[j];
  }
  for (int64_t j = 0; j < columns; j++) {
    const double student = exp(scores[j]) / total_weight, teacher = mass[j] / total_mass;
    loss += mass[j] > 0 ? teacher * log(teacher / student) : 0;
    scores[j] = total_mass > 0 ? factor * (student - teacher) : 0;
  }
  return loss;
}

void check_loss(const fm_indexer_loss_args *args, layout arrangement) {
  const fm_indexer_backward_args student = student_of(args);
  const fm_attention_mass_args teacher = mass_args(args);
  const int64_t queries = args->q.shape[0], columns = columns_of(&student);
  const double *mass = true_mass(&student, &teacher).values;
  double *scores = true_scores(&student, &teacher.mass).values;
  double *loss = scope_alloc((size_t)queries * sizeof *loss);
  for (int64_t t = 0; t < queries; t++)
    loss[t] =
        diverge(scores + t * columns, mass + t * columns, columns, get_or(&args->grad_loss, t, 1));
  const gradients expected = true_gradients(&student, scores);
  /* Where the softmax meets its target, only fp32's error of the two is left. */
  for (int64_t i = 0; i < queries * args->q.shape[1]; i++)
    expected.q.typical[i] += 1e-4;
  for (int64_t s = 0; s < args->k.shape[0]; s++)
    expected.k.typical[s] += 1e-7;
  for (int64_t t = 0; t < queries; t++)
    expected.weights.typical[t] += 1e-3;

  fm_indexer_loss_args alone = *args;
  alone.grad_q = alone.grad_k = alone.grad_weights = (fm_tensor){0};
  alone.loss = tensor_copy(&args->loss);
  describe("loss", &student, arrangement);
  FOR_EACH_BACKEND(work_of(&student)) {
    if (!run(&indexer_loss_op, args, arrangement))
      continue;
    expect_close_elements("loss", &args->loss, loss, 2e-5);
    expect_gradients(&student, &expected);
    if (run_once(&indexer_loss_op, &alone, (call_options){.layout = arrangement}))
      expect_same_bits("loss without gradients", &alone.loss, &args->loss);
  }
}
