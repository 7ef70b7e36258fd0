/* Dense attention on Hopper, for prefill. A persistent CTA claims tasks of 192 rows, which are
 * queries times the query heads of one KV head. A producer warpgroup loads K and V tiles of 128
 * keys into a pipeline. Three consumer warpgroups have 64 rows each, and one's softmax overlaps the
 * others' wgmmas; there are two if V is 256 wide. With 16-bit operands it is bound by the tensor
 * cores and by power, with FP8 probabilities by the softmax's instructions, and otherwise by
 * widening the cache.
 *
 * A masked key's probability is 0, which a non-finite value turns into NaN. If any output is not
 * finite, the portable kernel recomputes those in a fixup pass. */
#include "attention/dense/decode.h"
#include "attention/dense/sm90/fp8_consumer.cuh"
#include "attention/dense/sm90/wide_consumer.cuh"
#include "core/arena.h"
#include "gpu/launch.cuh"

namespace {

constexpr int SECTION = 4;
constexpr int LONG_KEYS = 4096;

template <class Layout, class Producer, class Consumer, int GROUPS>
__global__ __launch_bounds__((1 + GROUPS) * FM_WARPGROUP,
                             1) void attend(const __grid_constant__ job work) {
  static_assert(sizeof(Layout) <= FM_SM90_SHARED_BYTES);
  auto &shared = fm_shared<Layout>();
  if (threadIdx.x == 0) {
    for (size_t stage = 0; stage < FM_COUNT(shared.full); stage++) {
      shared.full[stage].init(FM_WARPGROUP);
      shared.empty[stage].init(GROUPS * FM_WARPGROUP);
    }
    shared.queue.init();
    fm_fence_async_proxy();
  }
  __syncthreads();
  fm_grid_dependency_sync();
  if (fm_warpgroup_index() == 0) {
    fm_reg_dealloc<GROUPS == 3 ? 32 : 40>();
    produce_tasks(work, shared.queue, Producer{work, shared});
  } else {
    fm_reg_alloc<GROUPS == 3 ? 160 : 232>();
    consume_tasks(shared.queue, Consumer{work, shared});
  }
}

struct variant {
  void (*kernel)(job);
  int groups;
  size_t shared_bytes;
};

template <class Layout, class Producer, class Consumer> variant variant_of() {
  constexpr int GROUPS = decltype(Layout::queue)::GROUPS;
  return {attend<Layout, Producer, Consumer, GROUPS>, GROUPS, sizeof(Layout)};
}

template <fm_dtype Q, bool FP8_CACHE, int DIM = FP8_DIM, int VALUE_DIM = DIM> variant wide() {
  using T = wide_shape<Q, FP8_CACHE, DIM, VALUE_DIM>;
  return variant_of<wide_layout<T>, wide_producer<T>, wide_consumer<T>>();
}

template <fm_dtype Q> variant for_halves(const fm_dense_problem &p) {
  return p.k.dtype == FM_E4M3 ? wide<Q, true>()
         : p.dim == 64        ? wide<Q, false, 64>()
         : p.dim == 128       ? wide<Q, false, 128>()
         : p.dim == 192       ? wide<Q, false, 192, 128>()
                              : wide<Q, false, 256>();
}

template <class Scales> variant narrow() {
  return variant_of<fp8_layout, fp8_producer, fp8_consumer<Scales>>();
}

/* Whether a sequence's keys, taken `keys` at a time, never straddle two pages. */
bool pages_hold_runs_of(const fm_dense_problem &p, int keys) {
  return p.most_pages == 1 || (p.paging != FM_PAGES_BY_OFFSETS && p.page_size % keys == 0);
}

variant choose_variant(const fm_dense_problem &p) {
  if (p.fp8_probabilities) {
    const bool runs = p.kv_scales.stride[0] == 0 || pages_hold_runs_of(p, scales_by_run::RUN);
    return runs && p.soft_cap == 0 && !p.batch_invariant ? narrow<scales_by_run>()
                                                         : narrow<scales_by_key>();
  }
  if (p.q.dtype == FM_E4M3)
    return wide<FM_E4M3, true>();
  return p.q.dtype == FM_F16 ? for_halves<FM_F16>(p) : for_halves<FM_BF16>(p);
}

/* Lets TMA fetch 16-bit keys, where they lie evenly spaced in runs of 16 or 32. */
fm_status make_tma_descs(job &work) {
  const fm_dense_problem &p = work.p;
  const bool flat =
      p.page_size == 1 && (p.paging == FM_PAGES_BY_OFFSETS || p.paging == FM_PAGES_IN_ORDER);
  const int keys = flat || pages_hold_runs_of(p, FM_WARP_SIZE) ? FM_WARP_SIZE : FM_WARP_SIZE / 2;
  if (p.k.dtype == FM_E4M3 || p.pages == 0 || !(flat || pages_hold_runs_of(p, keys)) ||
      !fm_tma_can_address(p.k, 3) || !fm_tma_can_address(p.v, 3))
    return FM_OK;
  work.box_keys = keys;
  for (int which = 0; which < 2; which++) {
    const fm_view &cache = which ? p.v : p.k;
    const int64_t size = cache.element_size;
    const fm_tma_dim axes[] = {{(which ? p.value_dim : p.dim) * size, 1, WIDTH},
                               {p.kv_heads, cache.stride[2] * size, 1},
                               {p.page_size, cache.stride[1] * size, flat ? 1 : keys},
                               {p.pages, cache.stride[0] * size, flat ? keys : 1}};
    FM_TRY(fm_make_tma_desc(cache.data, FM_COUNT(axes), axes, &work.tma_descs[which]));
  }
  return FM_OK;
}

paged_array array_of(const fm_view &view, int key_axis, int head_axis) {
  const uint64_t size = view.element_size;
  return {(const char *)view.data, view.stride[0] * size, view.stride[key_axis] * size,
          view.stride[head_axis] * size, 0};
}

/* Lets the producers step from tile to tile and from key to row with few instructions. */
void plan_addresses(job &work) {
  const fm_dense_problem &p = work.p;
  work.arrays[0] = array_of(p.k, 1, 2);
  work.arrays[1] = array_of(p.v, 1, 2);
  if (p.pages > 0)
    work.scales = array_of(p.kv_scales, 2, 1); /* with k and v as a page's two keys */
  work.paired_scales = p.kv_scales.dtype == FM_F32 && p.kv_scales.stride[2] == 1 &&
                       fm_rows_aligned(&p.kv_scales, 2, sizeof(float2));
  const int64_t entry_stride = p.page_numbers.stride[p.paging == FM_PAGES_BY_TABLE];
  work.entry_step = p.page_numbers.data ? entry_stride * p.page_numbers.element_size : 1;
  work.tile_step = KEYS / p.page_size * work.entry_step;
  work.tile_rest = KEYS % p.page_size;

  constexpr int UNIT = 16;
  const paged_array &keys = work.arrays[0];
  const int64_t *stride = p.k.stride;
  if (stride[0] != p.v.stride[0] || stride[1] != p.v.stride[1] || stride[0] < 0 || stride[1] < 0 ||
      (p.pages - 1) * keys.page_step + (p.page_size - 1) * keys.key_step >=
          (uint64_t)UINT32_MAX * UNIT)
    return;
  work.arrays[0].unit = work.arrays[1].unit = UNIT;
  work.page_units = (uint32_t)(keys.page_step / UNIT);
  work.key_units = (uint32_t)(keys.key_step / UNIT);
}

struct plan {
  fm_dense_work tasks, fixup = {};
  job work = {};

  plan(const fm_dense_problem &p, const fm_exec *exec, fm_arena *arena)
      : tasks(fm_plan_dense_tiles(p, choose_variant(p).groups * GROUP_ROWS, arena)) {
    if (fm_dense_may_hide_keys(&p))
      fixup = fm_plan_dense_fixup(p, exec, arena);
    work.p = tasks.ordered(p);
    plan_addresses(work);
    work.group = tasks.group;
    work.per_group = (uint32_t)fm_ceil_div(1 << 26, fm_max(work.group, 1));
    work.section = p.kv_heads % SECTION ? p.kv_heads : SECTION;
    work.tasks_before = tasks.starts;
    work.next_task = tasks.counter;
    work.saw_nonfinite = fixup.counter;
    if (fm_dense_most_keys(&p) > FM_DENSE_EPOCH)
      work.earlier = (float *)fm_arena_take(
          arena, (int64_t)exec->num_sms * EARLIER_THREADS * earlier_floats(p.value_dim / 2),
          sizeof(float));
  }
};

const char *cannot_implement(const void *problem) {
  const fm_dense_problem &p = *(const fm_dense_problem *)problem;
  if (!fm_dense_has_usual_sizes(&p))
    return "head sizes of (64, 64), (128, 128), (192, 128) or (256, 256)";
  if (!p.causal && p.window_after != INT32_MAX)
    return "no window_after";
  if (p.k.dtype == FM_E4M3 && p.dim != FP8_DIM)
    return "a D of 128 for an e4m3 k";
  if ((int64_t)p.queries * p.heads > FM_MAX_ROWS)
    return "T * Hq of at most 2^30";
  if (!fm_rows_aligned(&p.q, 2, 16) || !fm_rows_aligned(&p.k, 3, 16) ||
      !fm_rows_aligned(&p.v, 3, 16) || !fm_rows_aligned(&p.out, 2, 16))
    return "the rows of q, k, v and out aligned to 16 bytes";
  return nullptr;
}

/* With few rows, the portable kernel is the faster one here too, since it has split-KV. */
bool defers(const void *problem, const fm_exec *exec) {
  const fm_dense_problem &p = *(const fm_dense_problem *)problem;
  const int64_t tasks =
      fm_max(fm_ceil_div((int64_t)p.queries * p.heads, choose_variant(p).groups * GROUP_ROWS),
             (int64_t)p.sequences * p.kv_heads);
  return fm_dense_is_decode(&p) ||
         (!p.batch_invariant && 4 * tasks < exec->num_sms && fm_dense_most_keys(&p) > LONG_KEYS);
}

size_t workspace(const void *problem, const fm_exec *exec) {
  if (defers(problem, exec))
    return fm_paged_attention_gpu.workspace(problem, exec);
  fm_arena arena = {};
  const plan counting(*(const fm_dense_problem *)problem, exec, &arena);
  return fm_arena_bytes(&arena);
}

fm_status run(const void *problem, const fm_exec *exec) {
  if (defers(problem, exec))
    return fm_paged_attention_gpu.run(problem, exec);
  fm_arena arena = fm_arena_of(exec);
  const fm_dense_problem &p = *(const fm_dense_problem *)problem;
  plan call(p, exec, &arena);
  FM_TRY(make_tma_descs(call.work));
  const auto [kernel, groups, shared_bytes] = choose_variant(p);
  FM_TRY(fm_count_dense_work(p, call.tasks, exec, call.fixup));
  FM_TRY(fm_launch(kernel, {dim3(exec->num_sms), (1 + groups) * FM_WARPGROUP, shared_bytes, true},
                   exec, call.work));
  return call.work.saw_nonfinite ? fm_fix_up_dense(p, call.fixup, exec) : FM_OK;
}

} // namespace

const fm_kernel fm_paged_attention_sm90 = {"paged_attention.sm90", FM_BACKEND_SM90,
                                           cannot_implement, workspace, run};
