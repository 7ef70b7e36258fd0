/* Dense attention on Hopper, for prefill. A persistent block claims tasks of 192 rows, which are
 * queries times the query heads of one key head. One warpgroup copies tiles of 128 keys and values
 * into a ring, widening FP8 values exactly to bf16. Three more have 64 rows each,
 * and make weights while the others multiply. Bound by the tensor cores and by power, but over an
 * FP8 cache by the widening. */
#include "core/arena.h"
#include "dense/decode.h"
#include "dense/sm90/attend.cuh"
#include "dense/sm90/feed.cuh"
#include "gpu/launch.cuh"

namespace {

constexpr int COUNTERS = 256;
constexpr int SECTION = 4;
constexpr int LONG_KEYS = 4096;

__global__ __launch_bounds__(COUNTERS) void count_tasks(const job work) {
  __shared__ int partials[COUNTERS / FM_WAVE];
  fm_await_predecessor();
  const int sequences = fm_dense_sequence_count(&work.p);
  if (threadIdx.x == 0)
    *work.next_task = 0;
  int64_t before = 0;
  for (int first = 0; first <= sequences; first += COUNTERS) {
    const int b = first + (int)threadIdx.x;
    const int rows = b < sequences ? fm_dense_queries_of(&work.p, b).queries * work.group : 0;
    const int earlier = fm_group_scan(fm_block<COUNTERS>{}, (rows + ROWS - 1) / ROWS, partials);
    if (b <= sequences)
      work.tasks_before[b] = before + earlier;
    before += fm_group_total(fm_block<COUNTERS>{}, partials);
    __syncthreads();
  }
}

template <class T>
__global__ __launch_bounds__(THREADS, 1) void attend(const __grid_constant__ job work) {
  auto &shared = fm_shared<shared_layout>();
  if (threadIdx.x == 0) {
    for (int slot = 0; slot < SLOTS; slot++) {
      shared.full[slot].init(FM_WARPGROUP);
      shared.empty[slot].init(GROUPS * FM_WARPGROUP / FM_WAVE);
    }
    shared.q_full.init(FM_WARPGROUP);
    shared.q_empty.init(GROUPS * FM_WARPGROUP / FM_WAVE);
  }
  __syncthreads();
  fm_await_predecessor();
  if (fm_warpgroup_index() == 0) {
    fm_yield_registers<32>();
    feeder<T>{work, shared, {}}.run();
  } else {
    fm_take_registers<160>();
    attender<T>{work, shared}.run();
  }
}

job plan(const void *problem, fm_arena *arena) {
  const fm_dense_problem &p = *(const fm_dense_problem *)problem;
  return {p, p.heads / p.kv_heads, p.kv_heads % SECTION ? p.kv_heads : SECTION,
          (int64_t *)fm_arena_take(arena, fm_dense_sequence_count(&p) + 1, sizeof(int64_t)),
          (unsigned long long *)fm_arena_take(arena, 1, sizeof(unsigned long long))};
}

const char *objection(const void *problem) {
  const fm_dense_problem &p = *(const fm_dense_problem *)problem;
  if (p.dim != DIM || p.value_dim != DIM)
    return "D and V of 128";
  if ((int64_t)p.queries * p.heads > FM_MAX_ROWS)
    return "T * Hq of at most 2^30";
  if (!fm_rows_aligned(&p.q, 2, 16) || !fm_rows_aligned(&p.k, 3, 16) ||
      !fm_rows_aligned(&p.v, 3, 16) || !fm_rows_aligned(&p.out, 2, 16))
    return "the rows of q, k, v and out aligned to 16 bytes";
  return nullptr;
}

/* With few rows, the portable kernel is the faster one here too, since it splits the keys. */
bool defers(const void *problem, const fm_exec *exec) {
  const fm_dense_problem &p = *(const fm_dense_problem *)problem;
  const int64_t tasks =
      fm_max(fm_ceil_div((int64_t)p.queries * p.heads, ROWS), (int64_t)p.sequences * p.kv_heads);
  return fm_dense_is_decode(&p) || (!p.batch_invariant && 4 * tasks < exec->gpu_processors &&
                                    (int64_t)p.most_pages * p.page_size > LONG_KEYS);
}

size_t workspace(const void *problem, const fm_exec *exec) {
  if (defers(problem, exec))
    return fm_paged_attention_gpu.workspace(problem, exec);
  fm_arena arena = {};
  plan(problem, &arena);
  return fm_arena_bytes(&arena);
}

fm_status run(const void *problem, const fm_exec *exec) {
  if (defers(problem, exec))
    return fm_paged_attention_gpu.run(problem, exec);
  fm_arena arena = fm_arena_of(exec);
  const job work = plan(problem, &arena);
  const bool fp8 = work.p.k.dtype == FM_E4M3;
  const auto kernel = work.p.q.dtype == FM_E4M3 ? attend<types<FM_E4M3, true>>
                      : work.p.q.dtype == FM_BF16
                          ? (fp8 ? attend<types<FM_BF16, true>> : attend<types<FM_BF16, false>>)
                          : (fp8 ? attend<types<FM_F16, true>> : attend<types<FM_F16, false>>);
  FM_TRY(fm_launch(count_tasks, {1, COUNTERS, 0}, exec, work));
  return fm_launch(kernel, {dim3(exec->gpu_processors), THREADS, sizeof(shared_layout), true}, exec,
                   work);
}

} // namespace

const fm_kernel fm_paged_attention_sm90 = {"paged_attention.sm90", FM_BACKEND_SM90, objection,
                                           workspace, run};
