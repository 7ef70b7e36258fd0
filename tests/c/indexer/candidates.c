/* Candidate blocks, and what they leave of a query's keys. */
#include "oracle.h"

fm_tensor mixed_candidates(int64_t queries, int64_t n, int64_t blocks) {
  const double outside[] = {-1, (double)blocks, INT32_MAX, INT32_MIN, 1 << 29};
  const fm_tensor candidates = TENSOR(FM_I32, queries, n);
  for (int64_t t = 0; t < queries; t++)
    for (int64_t j = 0; j < n; j++) {
      const int64_t ascending = j < n - 2 ? (j + 1) * blocks / n + j % 2 : -1;
      const double mixed =
          random_between(0, 7) ? (double)random_between(0, blocks) : outside[j % COUNT(outside)];
      set(&candidates, t * n + j, t % 5 > 2 ? (double)j : t % 3 == 2 ? (double)ascending : mixed);
    }
  return candidates;
}

typedef struct narrowed {
  key_map all;
  int64_t size, blocks;
  bool *named; /* [T, blocks] */
} narrowed;

static range narrowed_range(const void *inputs, int64_t query) {
  const narrowed *map = inputs;
  return map->all.range(map->all.inputs, query);
}

static int64_t narrowed_slot(const void *inputs, int64_t query, int64_t position) {
  const narrowed *map = inputs;
  const int64_t block = (position - narrowed_range(map, query).start) / map->size;
  return map->named[query * map->blocks + block] ? slot_in(map->all, query, position) : -1;
}

key_map among_candidates(key_map all, const fm_tensor *candidates, int64_t size) {
  const int64_t queries = candidates->shape[0], n = candidates->shape[1];
  narrowed map = {.all = all, .size = size};
  for (int64_t t = 0; t < queries; t++)
    map.blocks = max(map.blocks, all.range(all.inputs, t).end / size + 1);
  map.named = scope_alloc((size_t)(queries * map.blocks));
  for (int64_t i = 0; i < queries * n; i++)
    if (get(candidates, i) >= 0 && get(candidates, i) < (double)map.blocks)
      map.named[i / n * map.blocks + (int64_t)get(candidates, i)] = true;
  return (key_map){scope_copy(&map, sizeof map), narrowed_range, narrowed_slot};
}
