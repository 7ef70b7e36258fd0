/* Split-KV changes the order of the sums, so batch-invariant calls spread their work in two other
 * ways: the logits by steps, and then the softmax and P V by heads and columns. That passes the
 * rows through the workspace, and gives the bits of one unsplit pass. */
#include "attention/sparse/sm90/values_pass.cuh"
#include "attention/sparse/two_pass.cuh"
#include "gpu/launch.cuh"

namespace {

constexpr int64_t MAX_ROUNDS = 8; /* after which a last, partial round matters little */
constexpr size_t MOST_BYTES = 192 << 20;

/* In tenths of a step of one pass. */
constexpr int LOGITS_STEP = 10, STORING_VALUES = 11; /* the tiles of heads share the second */
constexpr int SECOND_LAUNCH = 15;

stored_steps plan_steps(const fm_sparse_problem &p, fm_arena *arena) {
  const int64_t steps = fm_most_steps(&p), octets = fm_ceil_div(p.heads, OCTET);
  return {(octet_logits *)fm_arena_take(arena, p.queries * steps * octets, sizeof(octet_logits)),
          (step_values *)fm_arena_take(arena, p.queries * steps, sizeof(step_values)),
          (int32_t)steps, (int32_t)octets};
}

struct values_slice {
  int heads, panels;
  void (*kernel)(values_job);

  dim3 grid(const fm_sparse_problem &p) const {
    return {(unsigned)(LAST_PANEL / panels), (unsigned)fm_ceil_div(p.heads, heads),
            (unsigned)p.queries};
  }

  int64_t cost(const fm_sparse_problem &p, int sms) const {
    const dim3 ctas = grid(p);
    const int64_t steps = fm_round_up(fm_most_steps(&p), ROUND_PANELS / panels);
    return fm_ceil_div((int64_t)ctas.x * ctas.y * ctas.z, sms) *
           (10 + steps * (32 * panels + heads) / 64);
  }
};

template <int HEADS, int PANELS>
constexpr values_slice SLICE = {HEADS, PANELS, values_pass<HEADS, PANELS>};

values_slice choose_slice(const fm_sparse_problem &p, int sms) {
  values_slice best = SLICE<8, 1>;
  for (const values_slice &slice :
       {SLICE<16, 1>, SLICE<16, 2>, SLICE<32, 2>, SLICE<16, 4>, SLICE<32, 4>, SLICE<64, 4>})
    if (slice.cost(p, sms) < best.cost(p, sms))
      best = slice;
  return best;
}

template <int DIM, int HEADS>
fm_status launch(const job &work, const stored_steps &stored, const fm_exec *exec) {
  return fm_launch(
      logits_pass<DIM, HEADS>,
      {work.split.grid(work.p), THREADS, sizeof(shared_of<DIM, HEADS, ANY_ROWS>), true}, exec, work,
      stored);
}

template <int DIM>
fm_status launch_for_heads(const job &work, const stored_steps &stored, const fm_exec *exec) {
  return work.split.tile_heads == 16   ? launch<DIM, 16>(work, stored, exec)
         : work.split.tile_heads == 32 ? launch<DIM, 32>(work, stored, exec)
                                       : launch<DIM, 64>(work, stored, exec);
}

} // namespace

int32_t fm_two_pass_queries(const fm_sparse_problem &p, const fm_exec *exec) {
  const int64_t steps = fm_most_steps(&p);
  const int64_t tiles = fm_ceil_div(p.heads, choose_tile(p));
  const int64_t ctas = fm_max(exec->num_sms / tiles, 1);
  fm_sparse_problem rest = p;
  rest.queries = (int32_t)(p.queries % ctas);
  if (!p.batch_invariant || !rest.queries || p.queries > MAX_ROUNDS * ctas ||
      steps > FM_CHAIN_STEPS || fm_two_pass_workspace(rest) > MOST_BYTES)
    return 0;
  const int64_t cost =
      (LOGITS_STEP + STORING_VALUES / tiles) * fm_ceil_div(rest.queries * steps, ctas) +
      choose_slice(rest, exec->num_sms).cost(rest, exec->num_sms) +
      SECOND_LAUNCH * (p.queries > ctas ? 2 : 1);
  return cost < 10 * steps ? rest.queries : 0;
}

size_t fm_two_pass_workspace(const fm_sparse_problem &p) {
  fm_arena arena = {};
  plan_steps(p, &arena);
  return fm_arena_bytes(&arena);
}

fm_status fm_attend_in_two_passes(const fm_sparse_problem &p, const fm_exec *exec) {
  fm_arena arena = fm_arena_of(exec);
  const stored_steps stored = plan_steps(p, &arena);
  const int tile = (int)fm_max(choose_tile(p), FM_TILE);
  job work = {};
  work.p = p;
  work.split = fm_plan_step_ranges(p, tile, exec->num_sms);
  FM_TRY(p.dim == 576 ? launch_for_heads<576>(work, stored, exec)
                      : launch_for_heads<512>(work, stored, exec));
  const values_slice slice = choose_slice(p, exec->num_sms);
  return fm_launch(slice.kernel, {slice.grid(p), VALUES_THREADS, sizeof(values_shared), true}, exec,
                   values_job{p, stored, tile / FM_TILE});
}
