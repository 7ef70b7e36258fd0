/* Appending to dense attention's caches on any GPU, with a launch for each pass of paged_append.h.
 * A few lanes share one head of a token, and the grid's second dimension is k and v. Bound by
 * latency for a decode step, and otherwise by memory bandwidth. */
#include "gpu/convert.cuh"
#include "gpu/launch.cuh"
#include "gpu/numeric.cuh"
#include "kv_cache/paged_append.h"

namespace {

constexpr int THREADS = 256;
constexpr int RUN = 8;         /* elements that a lane takes at a time */
constexpr int LANES = 8;       /* for a head */
constexpr int RUNS = 2;        /* that a lane has in flight */
constexpr int STALE_BATCH = 8; /* rows in flight */

using run_floats = fm_lane_floats<RUN>;
using run_bytes = fm_packet<RUN / 4, uint8_t>;

/* The head that falls to this thread, if SHARERS threads have each. */
template <int SHARERS> struct own_head {
  int64_t t;
  int head, which;
  fm_key_place place; /* the page is -1 past the last token too */

  __device__ __forceinline__ explicit own_head(const fm_paged_append_problem &p) {
    const int64_t index = ((int64_t)blockIdx.x * THREADS + threadIdx.x) / SHARERS;
    t = fm_quotient(index, p.heads);
    head = (int)(index - t * p.heads);
    which = (int)blockIdx.y;
    place = t < p.tokens ? fm_append_place(&p, t) : fm_key_place{-1, 0};
  }
};

FM_DEVICE int own_first_element() { return (int)threadIdx.x % LANES * RUN; }

/* Calls visit(first element, values) for the lane's runs of a row, with zeros past its end. */
template <fm_dtype TYPE, class Visit>
FM_DEVICE void for_runs(const void *row, int width, Visit visit) {
#pragma unroll 1
  for (int first = own_first_element(); first < width; first += RUNS * LANES * RUN) {
    fm_lane_codes<TYPE, RUN> codes[RUNS];
#pragma unroll
    for (int i = 0; i < RUNS; i++)
      codes[i] = codes->load(row, first + i * LANES * RUN, width - first - i * LANES * RUN);
#pragma unroll
    for (int i = 0; i < RUNS; i++)
      visit(first + i * LANES * RUN, codes[i].widen());
  }
}

FM_DEVICE void encode(fm_dtype dtype, void *row, int first, int width, run_floats x, float factor) {
#pragma unroll
  for (float &value : x.at)
    value = fm_append_scaled(value, factor, dtype);
  if (dtype == FM_E4M3)
    return x.to_e4m3(1).store((uint8_t *)row + first, width - first);
  if (dtype == FM_E5M2) {
    run_bytes bytes = {};
#pragma unroll
    for (int i = 0; i < RUN; i += 2)
      bytes.word[i / 4] |= fm_pack_fp8<FM_E5M2>(x.at[i], x.at[i + 1], 1) << i % 4 * 8;
    return bytes.store((uint8_t *)row + first, width - first);
  }
  fm_packet<RUN / 2, uint16_t> codes;
#pragma unroll
  for (int i = 0; i < RUN; i += 2)
    codes.word[i / 2] = fm_narrow_pair(dtype, x.at[i], x.at[i + 1]);
  codes.store((uint16_t *)row + first, width - first);
}

FM_DEVICE run_floats decode(run_bytes codes) {
  fm_lane_codes<FM_F16, RUN> wide;
#pragma unroll
  for (int pair = 0; pair < RUN / 2; pair++)
    wide.codes.word[pair] = fm_widen_pair(codes.word[pair / 2] >> pair % 2 * 16);
  return wide.widen();
}

FM_DEVICE void rescale(const fm_paged_append_problem &p, const fm_append_ledger &ledger,
                       const fm_append_side &side, int page, int head, const fm_append_plan &plan) {
#pragma unroll 1
  for (int number = 0; number < plan.stale_rows; number += STALE_BATCH)
#pragma unroll 1
    for (int first = own_first_element(); first < side.width; first += LANES * RUN) {
      uint8_t *run = (uint8_t *)fm_head_row(&side.cache, {page, number}, head) + first;
      uint32_t stale = (1u << min(plan.stale_rows - number, STALE_BATCH)) - 1;
#pragma unroll 1
      for (int i = 0; plan.some_replaced && stale >> i; i++)
        stale &= ~((uint32_t)fm_append_replaces(&p, &ledger, {page, number + i}) << i);
      const auto count = [&](int i) { return stale >> i & 1 ? side.width - first : 0; };
      run_bytes codes[STALE_BATCH];
#pragma unroll
      for (int i = 0; i < STALE_BATCH; i++)
        codes[i] = run_bytes::load(run + i * side.cache.stride[1], count(i));
#pragma unroll
      for (int i = 0; i < STALE_BATCH; i++)
        decode(codes[i]).to_e4m3(plan.ratio).store(run + i * side.cache.stride[1], count(i));
    }
}

template <fm_dtype TYPE>
__global__ __launch_bounds__(THREADS) void take_notes(const fm_paged_append_problem p,
                                                      const fm_append_ledger ledger) {
  fm_grid_dependency_sync();
  const own_head<LANES> own(p);
  const fm_append_side &side = p.sides[own.which];
  const bool keeps_books = own.place.page >= 0 && own.head == 0 && own.which == 0;
  const int live = keeps_books ? fm_append_live_rows(&p, own.place.page) : 0;
  float amax = 0;
  if (own.place.page >= 0)
    for_runs<TYPE>(fm_at(&side.x, own.t, own.head), side.width,
                   [&](int, const run_floats &x) { amax = fmaxf(amax, x.largest_finite()); });
  amax = fm_warp_reduce(amax, fm_maximum{}, LANES);
  if (own.place.page < 0 || own_first_element() > 0)
    return;
  *fm_append_note(&p, &ledger, own.t, own.head, own.which) = {
      fm_append_needed_scale(amax), fm_append_read_scale(&side, own.place.page, own.head)};
  if (!keeps_books)
    return;
  /* Any winner gives the same. */
  atomicExch(&ledger.owners[own.place.page], (int32_t)own.t);
  ledger.live_rows[own.t] = live;
  if (own.place.number < live) {
    atomicExch(&ledger.replacers[own.place.page], (int32_t)own.t);
    *fm_append_writer(&p, &ledger, own.place) = (int32_t)own.t;
  }
}

/* Among the codes of the live rows that are not replaced. */
FM_DEVICE uint8_t largest_kept_code(const fm_paged_append_problem &p,
                                    const fm_append_ledger &ledger, const own_head<1> &own,
                                    int live) {
  using packet = fm_packet<4, uint8_t>;
  const fm_append_side &side = p.sides[own.which];
  uint32_t largest = 0;
#pragma unroll 1
  for (fm_key_place at = {own.place.page, 0}; at.number < live; at.number++) {
    const uint8_t *row = (const uint8_t *)fm_head_row(&side.cache, at, own.head);
    const int width = fm_append_replaces(&p, &ledger, at) ? 0 : side.width;
#pragma unroll 2
    for (int first = 0; first < width; first += (int)sizeof(packet)) {
      const packet codes = packet::load(row + first, width - first);
#pragma unroll
      for (int i = 0; i < (int)sizeof codes; i++)
        largest = max(largest, (uint32_t)fm_finite_e4m3_magnitude(codes.word[i / 4] >> i % 4 * 8));
    }
  }
  return (uint8_t)largest;
}

__global__ __launch_bounds__(THREADS) void pool_notes(const fm_paged_append_problem p,
                                                      const fm_append_ledger ledger) {
  /* The first pass is launched without PDL, so the caller's tensors are ready before it ends. */
  const own_head<1> own(p);
  const int live = own.place.page < 0 ? 0 : fm_append_live_rows(&p, own.place.page);
  fm_grid_dependency_sync();
  if (own.place.page < 0)
    return;
  const int64_t owner = ledger.owners[own.place.page];
  const bool speaks_for_kept = own.place.number < live && ledger.replacers[own.place.page] == own.t;
  if (owner == own.t && !speaks_for_kept)
    return;
  const fm_scale_note note = *fm_append_note(&p, &ledger, own.t, own.head, own.which);
  float needed = note.needed;
  if (speaks_for_kept) {
    needed = fmaxf(needed, fm_append_kept_scale(largest_kept_code(p, ledger, own, live), note.old));
    if (own.head == 0 && own.which == 0)
      ledger.live_rows[owner] = ~live;
  }
  /* Positive floats order as their bits do. */
  atomicMax((uint32_t *)&fm_append_note(&p, &ledger, owner, own.head, own.which)->needed,
            fm_bits_of(needed));
}

template <fm_dtype TYPE>
__global__ __launch_bounds__(THREADS) void append(const fm_paged_append_problem p,
                                                  const fm_append_ledger ledger) {
  fm_grid_dependency_sync();
  const own_head<LANES> own(p);
  if (own.place.page < 0)
    return;
  const fm_append_side &side = p.sides[own.which];
  const fm_append_plan plan =
      fm_plan_append(&p, &ledger, own.t, own.place.page, own.head, own.which);
  void *to = (void *)fm_head_row(&side.cache, own.place, own.head);
  const float factor = 1 / plan.scale;
  for_runs<TYPE>(fm_at(&side.x, own.t, own.head), side.width, [&](int first, const run_floats &x) {
    encode(side.cache.dtype, to, first, side.width, x, factor);
  });
  if (plan.stores_scale && own_first_element() == 0)
    fm_append_store_scale(&side, own.place.page, own.head, plan.scale);
  rescale(p, ledger, side, own.place.page, own.head, plan);
}

int64_t blocks_for(const fm_paged_append_problem &p, int sharers) {
  return fm_ceil_div((int64_t)p.tokens * p.heads * sharers, THREADS);
}

template <fm_dtype TYPE> fm_status launch(const fm_paged_append_problem &p, const fm_exec *exec) {
  fm_arena arena = fm_arena_of(exec);
  const fm_append_ledger ledger = fm_take_append_ledger(&p, &arena);
  const auto grid = [&](int sharers, bool use_pdl) {
    return fm_grid{dim3((unsigned)blocks_for(p, sharers), 2), THREADS, 0, use_pdl};
  };
  if (p.maintains_scales) {
    FM_TRY(fm_launch(take_notes<TYPE>, grid(LANES, false), exec, p, ledger));
    FM_TRY(fm_launch(pool_notes, grid(1, true), exec, p, ledger));
  }
  return fm_launch(append<TYPE>, grid(LANES, p.maintains_scales), exec, p, ledger);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_paged_append_problem &p = *(const fm_paged_append_problem *)problem;
  const fm_dtype dtype = p.sides[0].x.dtype;
  return dtype == FM_F32    ? launch<FM_F32>(p, exec)
         : dtype == FM_BF16 ? launch<FM_BF16>(p, exec)
                            : launch<FM_F16>(p, exec);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_paged_append_gpu = {"paged_append.gpu", FM_BACKEND_GPU, nullptr,
                                                    fm_append_ledger_bytes, run};
