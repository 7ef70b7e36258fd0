/* RoPE with a cache insert on any GPU, in one launch. The first CTAs take the rows of kv, with a
 * thread for each run, and the others the queries, as in rope.cuh. Bound by memory bandwidth. */
#include "kv_cache/store.cuh"
#include "layer/rope.cuh"
#include "layer/rope_append.h"

namespace {

using namespace fm_rope_teams;

struct row_teams {
  int bits; /* log2 of one's threads */
  unsigned ctas;
};

template <bool USUAL> FM_DEVICE void append_rows(const fm_rope_append_problem &p, int team_bits) {
  using run = fm_run<USUAL>;
  const fm_rope_problem &q = p.q;
  const int first = (int)(threadIdx.x & ((1 << team_bits) - 1)) * FM_RUN;
  const int number = (int)(blockIdx.x * (THREADS >> team_bits) + (threadIdx.x >> team_bits));
  const int token = min(number, q.tokens - 1);
  fm_grid_dependency_sync();

  const run given[] = {run::load(fm_at(&p.kv, token, 0), p.kv.dtype, first, q.dim - first)};
  const fm_pending_index slot = fm_request_index_at(&p.slots, token, 0, number == token);
  fm_run_floats weights = {};
  if (p.kv_weight.data)
    weights = fm_gather_run(p.kv_weight, first, q.dim - first);
  const int position = fm_rope_position(&q.positions, token);
  const bool lacks = fm_rope_lacks(&q, position);
  const auto angle = [&](int i) { return lacks ? -1 : first + i - q.rope_start; };
  float cos[FM_RUN / 2], sin[FM_RUN / 2];
  fm_with_dtype(q.cos.dtype, [&](auto type) {
#pragma unroll
    for (int i = 0; i < FM_RUN; i += 2) {
      const auto load = [&](const fm_view &table) {
        return turns(q, angle(i))
                   ? fm_load_wide(fm_at(&table, position, 0), type.value, angle(i) / 2)
                   : 0;
      };
      cos[i / 2] = load(q.cos);
      sin[i / 2] = load(q.sin);
    }
  });

  fm_run_floats x = given[0].widen();
  if (p.kv_weight.data) {
    float factor[1];
    find_factors(q, 1 << team_bits, given, factor);
    x = fm_times(fm_times(x, factor[0]), weights);
  }
#pragma unroll
  for (int i = 0; i < FM_RUN; i += 2)
    if (turns(q, angle(i)))
      turn_pair(x.at[i], x.at[i + 1], cos[i / 2], sin[i / 2]);
  x = (lacks ? fm_filled_run<USUAL>(fm_rope_filler(position), p.kv.dtype)
             : run::rounding(x, p.kv.dtype))
          .widen();
  fm_kv_store_divided(p.cache, p.scale, fm_kv_row_of(p.cache, fm_settle_index(slot)), first, x);
}

template <bool USUAL, int HEADS, bool NORMALIZES>
__global__ __launch_bounds__(THREADS) void rotate_and_append(const fm_rope_append_problem p,
                                                             const teams of, const row_teams rows) {
  if (blockIdx.x < rows.ctas)
    append_rows<USUAL>(p, rows.bits);
  else
    rotate_heads<USUAL, HEADS, NORMALIZES>(p.q, of, blockIdx.x - rows.ctas);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_rope_append_problem &p = *(const fm_rope_append_problem *)problem;
  const plan by(p.q, fm_are_usual(p.q.dim, 1, {&p.kv}), exec);
  const int bits = fm_bits_to_hold(fm_ceil_div(p.q.dim, FM_RUN));
  const row_teams rows = {bits, (unsigned)fm_ceil_div(p.q.tokens, THREADS >> bits)};
  const auto kernel = by.kernel(p.q.normalizes, [](auto usual, auto heads, auto normalizes) {
    return rotate_and_append<usual.value, heads.value, normalizes.value>;
  });
  return fm_launch(kernel, {dim3(rows.ctas + by.ctas), THREADS, 0, true}, exec, p, by.of, rows);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_rope_and_append_gpu = {"rope_and_append.gpu", FM_BACKEND_GPU,
                                                       nullptr, nullptr, run};
