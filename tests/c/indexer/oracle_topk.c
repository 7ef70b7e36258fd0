/* Either indexer's top-k against a stable sort. */
#include "oracle.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_SORTED_SCORES = 1 << 20, LEAST_SAMPLED_ROWS = 12 };

typedef struct entry {
  float score;
  int32_t position;
} entry;

static int by_position(const void *a, const void *b) {
  return ((const entry *)a)->position - ((const entry *)b)->position;
}

static int by_rank(const void *a, const void *b) {
  const float x = ((const entry *)a)->score;
  const float y = ((const entry *)b)->score;
  if (!isnan(x) != !isnan(y))
    return isnan(x) ? 1 : -1;
  return x > y ? -1 : x < y ? 1 : by_position(a, b);
}

selection sample_rows(key_map map, int64_t queries, int64_t keys, int64_t topk) {
  const int64_t count = min(queries, max(MOST_SORTED_SCORES / max(keys, 1), LEAST_SAMPLED_ROWS));
  const selection best = {map,
                          topk,
                          count,
                          scope_alloc((size_t)count * sizeof(int64_t)),
                          scope_alloc((size_t)(count * topk) * sizeof(entry)),
                          scope_alloc((size_t)(count * topk) * sizeof(entry))};
  for (int64_t i = 1; i < count; i++)
    best.rows[i] = i == count - 1
                       ? queries - 1
                       : random_between(i * queries / count, (i + 1) * queries / count - 1);
  return best;
}

void select_by_sorting(const selection *best, const fm_tensor *scores) {
  const int64_t keys = scores->shape[1], topk = best->topk;
  entry *entries = scope_alloc((size_t)(best->count * keys) * sizeof(entry));
#pragma omp parallel for schedule(dynamic) if (best->count * keys > 50000)
  for (int64_t i = 0; i < best->count; i++) {
    const range seen = best->map.range(best->map.inputs, best->rows[i]);
    entry *row = entries + i * keys;
    int64_t count = 0;
    for (int64_t s = seen.start; s < seen.end; s++)
      if (slot_in(best->map, best->rows[i], s) >= 0)
        row[count++] = (entry){(float)get(scores, i * keys + s), (int32_t)s};
    const size_t kept = (size_t)min(topk, count);
    qsort(row, (size_t)count, sizeof *row, by_rank);
    memcpy(best->ranked + i * topk, row, kept * sizeof *row);
    qsort(row, kept, sizeof *row, by_position);
    memcpy(best->ascending + i * topk, row, kept * sizeof *row);
  }
}

/* How many keys query t selects. */
static int64_t selected_count(const selection *best, int64_t t) {
  const range seen = best->map.range(best->map.inputs, t);
  int64_t count = 0;
  for (int64_t s = seen.start; s < seen.end && count < best->topk; s++)
    count += slot_in(best->map, t, s) >= 0;
  return count;
}

static int64_t origin_of(topk_result got, range seen) {
  return got.numbering == FROM_START ? seen.start : 0;
}

static bool names_a_key(key_map map, topk_result got, int64_t t, int32_t index) {
  if (got.numbering == AS_SLOTS)
    return index >= 0;
  const range seen = map.range(map.inputs, t);
  const int64_t s = index + origin_of(got, seen);
  return seen.start <= s && s < seen.end && slot_in(map, t, s) >= 0;
}

static void expect_well_formed(topk_result got, const selection *best) {
  const bool ascends = !got.sorted && got.numbering != AS_SLOTS;
  for (int64_t t = 0; t < got.indices.shape[0]; t++) {
    const int32_t *row = (const int32_t *)got.indices.data + t * best->topk;
    const int64_t count = selected_count(best, t);
    for (int64_t i = 0; i < best->topk; i++) {
      const bool in_order = i == 0 || !ascends || row[i - 1] < row[i];
      if (i < count ? in_order && names_a_key(best->map, got, t, row[i]) : row[i] == -1)
        continue;
      fail("indices[%" PRId64 "][%" PRId64 "] is %d, after %d, where %" PRId64 " keys are selected",
           t, i, row[i], i ? row[i - 1] : -1, count);
      return;
    }
  }
}

void expect_selection(topk_result got, const selection *best) {
  const fm_tensor indices = tensor_copy(&got.indices), values = tensor_copy(&got.values);
  for (int64_t i = 0; i < best->count; i++) {
    const int64_t t = best->rows[i], count = selected_count(best, t);
    const int64_t origin = origin_of(got, best->map.range(best->map.inputs, t));
    const entry *row = (got.sorted ? best->ranked : best->ascending) + i * best->topk;
    for (int64_t j = 0; j < best->topk; j++) {
      const int64_t index = j >= count                  ? -1
                            : got.numbering == AS_SLOTS ? slot_in(best->map, t, row[j].position)
                                                        : row[j].position - origin;
      set(&indices, t * best->topk + j, (double)index);
      if (is_present(&values))
        set(&values, t * best->topk + j, j < count ? row[j].score : -INFINITY);
    }
  }
  if (expect_same_bits("indices", &got.indices, &indices)) {
    expect_same_values("values", &got.values, &values);
    expect_well_formed(got, best);
  }
}
