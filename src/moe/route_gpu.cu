/* Routing on any GPU. A CTA takes a token: its threads put the experts' keys in shared memory, its
 * warps rank the groups, and the first warp takes the best key k times. Bound by latency. */
#include "gpu/launch.cuh"
#include "moe/route.h"

namespace {

constexpr int THREADS = 128;
constexpr int WARPS = THREADS / FM_WARP_SIZE;

/* The launch allocates only as many keys as the problem has. */
struct shared {
  fm_choices chosen;
  uint32_t keys[2 * FM_ROUTE_MAX_EXPERTS]; /* the experts', then the groups' */
};

/* Each warp works this out for itself. */
FM_DEVICE fm_softmax_row softmax_stats(const fm_route_problem &p, int token) {
  float row_max = -FLT_MAX;
  for (int e = fm_lane(); e < p.experts; e += FM_WARP_SIZE)
    row_max = fmaxf(row_max, fm_finite_logit(fm_route_logit(&p, token, e)));
  row_max = fm_warp_reduce(row_max, fm_maximum{});
  long long terms = 0;
#pragma unroll 1
  for (int e = fm_lane(); e < p.experts; e += FM_WARP_SIZE)
    terms += fm_softmax_term(fm_route_logit(&p, token, e), row_max);
  return {row_max, fm_softmax_row_sum(fm_warp_reduce(terms, fm_plus{}))};
}

struct winner {
  uint32_t key;
  int index;
};

/* The first of the largest keys, apart from the one at `skipped`. */
FM_DEVICE winner find_best(const uint32_t *keys, int count, int skipped = -1) {
  winner own = {0, 0};
#pragma unroll 4
  for (int i = fm_lane(); i < count; i += FM_WARP_SIZE)
    if (const uint32_t key = keys[i]; key > own.key && i != skipped)
      own = {key, i};
  const uint32_t best = fm_warp_max(own.key);
  return {best, (int)fm_warp_min(own.key == best ? (uint32_t)own.index : ~0u)};
}

FM_DEVICE void drop_groups(const fm_route_problem &p, uint32_t *keys) {
  const int size = p.experts / p.groups;
  uint32_t *group_keys = keys + p.experts;
  for (int g = fm_warp_index(); g < p.groups; g += WARPS) {
    const winner best = find_best(keys + g * size, size);
    const winner second = find_best(keys + g * size, size, best.index);
    if (fm_lane() == 0)
      group_keys[g] = fm_route_group_key(&p, best.key, second.key);
  }
  __syncthreads();
  for (int g = fm_warp_index(); g < p.groups; g += WARPS) {
    int ahead = 0;
#pragma unroll 1
    for (int other = fm_lane(); other < p.groups; other += FM_WARP_SIZE)
      ahead += group_keys[other] + (other < g) > group_keys[g];
    if (fm_warp_sum(ahead) >= p.keep_groups)
#pragma unroll 1
      for (int e = fm_lane(); e < size; e += FM_WARP_SIZE)
        keys[g * size + e] = 0;
  }
  __syncthreads();
}

/* A lane reads only keys that it alone clears, so the rounds need no barrier. */
FM_DEVICE void choose(const fm_route_problem &p, shared &smem) {
  for (int j = 0; j < p.choices; j++) {
    const int id = find_best(smem.keys, p.experts).index;
    if (fm_lane() == id % FM_WARP_SIZE) {
      smem.keys[id] = 0;
      smem.chosen.ids[j] = id;
    }
  }
  fm_warp_sync();
}

__global__ __launch_bounds__(THREADS) void route(const fm_route_problem p) {
  fm_grid_dependency_sync();
  shared &smem = fm_shared<shared>();
  const int token = (int)blockIdx.x;
  const fm_softmax_row row =
      p.score == FM_SCORE_SOFTMAX ? softmax_stats(p, token) : fm_softmax_row{};
  if (!p.has_table) {
#pragma unroll 1
    for (int e = (int)threadIdx.x; e < p.experts; e += THREADS)
      smem.keys[e] = fm_route_expert_key(&p, token, e, row);
    __syncthreads();
    if (p.keep_groups < p.groups)
      drop_groups(p, smem.keys);
  }
  if (fm_warp_index() > 0)
    return;
  if (!p.has_table)
    choose(p, smem);
  fm_choices &chosen = smem.chosen;
#pragma unroll 1
  for (int j = fm_lane(); j < p.choices; j += FM_WARP_SIZE) {
    if (p.has_table)
      chosen.ids[j] = fm_route_table_id(&p, token, j);
    chosen.scores[j] = fm_route_chosen_score(&p, token, chosen.ids[j], row);
  }
  fm_warp_sync();
  const float divisor = fm_route_divisor(&p, &chosen);
#pragma unroll 1
  for (int j = fm_lane(); j < p.choices; j += FM_WARP_SIZE)
    fm_route_write(&p, token, &chosen, j, divisor);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_route_problem &p = *(const fm_route_problem *)problem;
  const size_t bytes = offsetof(shared, keys) + (size_t)(p.experts + p.groups) * sizeof(uint32_t);
  return fm_launch(route, {dim3((unsigned)p.tokens), THREADS, bytes, true}, exec, p);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_moe_route_gpu = {"moe_route.gpu", FM_BACKEND_GPU, nullptr, nullptr,
                                                 run};
