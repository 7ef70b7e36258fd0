/* Dense attention on Hopper. A persistent CTA claims tasks of up to 192 rows, which are
 * queries times the query heads of one KV head. A producer warpgroup loads K and V tiles of 128
 * keys into a pipeline. Three consumer warpgroups have 64 rows each, and one's softmax overlaps the
 * others' wgmmas; there are two if V is wider than 128, and those without rows idle. Decode is
 * bound by memory bandwidth. Prefill is bound by the tensor cores and by power, or with FP8
 * probabilities by the softmax's instructions.
 *
 * A masked key's probability is 0, which a non-finite value turns into NaN, and so does an
 * extreme scale of a widened value. If any output is not
 * finite, the portable kernel recomputes those in a fixup pass. */
#include "attention/dense/decode.h"
#include "attention/dense/sm90/variants.cuh"

namespace {

using namespace fm_dense_sm90;

variant choose_variant(const fm_dense_problem &p) {
  return p.fp8_probabilities    ? for_fp8_probabilities(p)
         : fm_is_fp8(p.k.dtype) ? for_widened_cache(p)
                                : for_16_bit_cache(p);
}

/* Lets TMA fetch 16-bit keys, where they lie evenly spaced in runs of 16 or 32. */
fm_status make_tma_descs(job &work) {
  const fm_dense_problem &p = work.p;
  const bool flat =
      p.page_size == 1 && (p.paging == FM_PAGES_BY_OFFSETS || p.paging == FM_PAGES_IN_ORDER);
  const int keys = flat || pages_hold_runs_of(p, FM_WARP_SIZE) ? FM_WARP_SIZE : FM_WARP_SIZE / 2;
  if (fm_is_fp8(p.k.dtype) || p.pages == 0 || !(flat || pages_hold_runs_of(p, keys)) ||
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
  work.row_bytes[0] = p.dim * p.k.element_size;
  work.row_bytes[1] = p.value_dim * p.v.element_size;
  work.q_bytes = p.dim * p.q.element_size;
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

/* A tile of keys takes the softmax's time or the tensor cores', and with few rows the memory's. */
fm_dense_tiling tiling_of(const fm_dense_problem &p) {
  const int rows = choose_variant(p).groups * GROUP_ROWS;
  const float width = (float)tiled_dim(p);
  const float per_row = fmaxf(9e-3f, width * (p.fp8_probabilities ? 8.3e-5f : 10.4e-5f));
  const float loading = 2 * KEYS * width / (fm_is_fp8(p.k.dtype) ? 24e3f : 15e3f);
  return {rows, KEYS, (float)rows * per_row, loading, FM_F32};
}

struct plan {
  fm_dense_work fixup = {};
  job work = {};

  plan(const fm_dense_problem &p, const fm_exec *exec, fm_arena *arena) {
    work.plan = fm_reserve_dense_plan(p, tiling_of(p), exec, arena);
    /* A lone query sees all keys but those before its window. */
    const bool has_lone_queries = !p.q_offsets.dtype && p.queries == p.sequences;
    const bool hides_keys = has_lone_queries ? p.window != INT32_MAX : fm_dense_may_hide_keys(&p);
    if (hides_keys || (p.kv_scales.data && !p.fp8_probabilities))
      fixup = fm_plan_dense_fixup(p, exec, arena);
    fixup.counter_is_final = work.plan.partial_room > 0;
    work.p = p;
    work.prescales = p.soft_cap != 0 || (fm_is_fp8(p.k.dtype) && !has_scales_by_run(p));
    plan_addresses(work);
    work.per_group = (uint32_t)fm_ceil_div(1 << 26, work.plan.group.value);
    work.saw_nonfinite = fixup.counter;
    if (fm_dense_most_keys(&p) > FM_DENSE_EPOCH)
      work.earlier = (float *)fm_arena_take(
          arena, (int64_t)exec->num_sms * EARLIER_THREADS * earlier_floats(tiled_dim(p) / 2),
          sizeof(float));
  }
};

const char *cannot_implement(const void *problem) {
  const fm_dense_problem &p = *(const fm_dense_problem *)problem;
  if (tiled_dim(p) > 256)
    return "head sizes of at most 256, or MLA's in bf16";
  if (fm_is_fp8(p.k.dtype) && (p.dim | p.value_dim) % 16)
    return "head sizes that are multiples of 16 for an FP8 k";
  if ((int64_t)p.queries * p.heads > FM_MAX_ROWS)
    return "T * Hq of at most 2^30";
  if (!fm_rows_aligned(&p.q, 2, 16) || !fm_rows_aligned(&p.k, 3, 16) ||
      !fm_rows_aligned(&p.v, 3, 16) || !fm_rows_aligned(&p.out, 2, 16))
    return "the rows of q, k, v and out aligned to 16 bytes";
  return nullptr;
}

/* With few rows, the portable kernel widens a cache faster. */
bool defers(const void *problem) {
  const fm_dense_problem &p = *(const fm_dense_problem *)problem;
  return fm_dense_is_decode(&p) && fm_is_fp8(p.k.dtype) && !p.fp8_probabilities;
}

size_t workspace(const void *problem, const fm_exec *exec) {
  if (defers(problem))
    return fm_paged_attention_gpu.workspace(problem, exec);
  fm_arena arena = {};
  const plan counting(*(const fm_dense_problem *)problem, exec, &arena);
  return fm_arena_bytes(&arena);
}

fm_status run(const void *problem, const fm_exec *exec) {
  if (defers(problem))
    return fm_paged_attention_gpu.run(problem, exec);
  fm_arena arena = fm_arena_of(exec);
  const fm_dense_problem &p = *(const fm_dense_problem *)problem;
  plan call(p, exec, &arena);
  FM_TRY(make_tma_descs(call.work));
  const auto [kernel, groups, shared_bytes] = choose_variant(p);
  FM_TRY(fm_plan_dense_tasks(p, call.work.plan, call.fixup, exec));
  FM_TRY(fm_launch(kernel, {dim3(exec->num_sms), (1 + groups) * FM_WARPGROUP, shared_bytes, true},
                   exec, call.work));
  FM_TRY(fm_combine_dense_tasks(p, call.work.plan, exec));
  return call.work.saw_nonfinite ? fm_fix_up_dense(p, call.fixup, exec) : FM_OK;
}

} // namespace

const fm_kernel fm_paged_attention_sm90 = {"paged_attention.sm90", FM_BACKEND_SM90,
                                           cannot_implement, workspace, run};
