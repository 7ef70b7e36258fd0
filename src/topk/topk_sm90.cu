/* Top-k on Hopper, in one launch whose time follows the rows' lengths. A CTA reads its part of a
 * row once, and keeps a 16-bit bin for each element in shared memory. One histogram of those
 * settles all but a few elements, and a bitmap puts the result in order. If rows are few, the CTAs
 * of a cluster share one. A part too long for that is first cut down by a threshold that a sample
 * guesses; a wrong guess costs a slower pass, never a wrong result. Long rows are bound by memory
 * bandwidth, and short ones by latency. */
#include "topk/levels.cuh"
#include "topk/sm90/filter.cuh"
#include "topk/sm90/result.cuh"

namespace {

using namespace fm_topk_sm90_steps;

using SMALL = tiling<128, 12288, 7>;
using MEDIUM = tiling<256, 23040, 4>;
using LARGE = tiling<512, 49152, 2>;
using LARGEST = tiling<1024, 65536, 1>;

FM_DEVICE void end_cta() {
  if (blockIdx.x == 0) /* the next kernel waits for this one alone */
    fm_grid_dependency_wait();
}

FM_DEVICE part part_of(const rows_argument &rows, const float *x, int length, team all,
                       int &share) {
  const int lead = (int)((uintptr_t)x / sizeof *x % CHUNK);
  share = (((length + lead - 1) >> __popc(all.parts - 1)) + CHUNK) & -CHUNK;
  const int origin = all.rank * share - lead;
  return {x + origin, origin,         max(-origin, 0), min(length - origin, share),
          rows.sign,  rows.is_scratch};
}

template <class T>
FM_DEVICE void write_staged(shared_of<T> &shared, const rows_argument &rows, uint32_t r,
                            const row_range &row, const part &own, selection taken, team all) {
  if (all.parts > 1) /* so that none exits before the others have read its memory */
    fm_cluster_arrive_relaxed();
  const int places = all.rank == all.parts - 1 ? rows.k - taken.earlier : taken.own;
  const result<T::THREADS> out = {rows, r, row, taken.earlier, taken.own, places};
  const auto position_at = [&](int i) { return own.origin + shared.staged[i]; };
  out.write_indices(position_at);
  if (__builtin_expect(rows.values != nullptr, false)) {
    out.write_values(own.base - own.origin, position_at);
    __syncthreads();
  }
  if (rows.is_scratch && row.length > rows.k)
    fm_discard_keys((const uint32_t *)own.base + own.begin, own.end - own.begin);
  fm_cp_async_wait_all();
  if (all.parts > 1)
    fm_cluster_wait();
}

template <class T>
FM_DEVICE void select_row(shared_of<T> &shared, const rows_argument &rows, uint32_t r,
                          const row_range &row, const float *x, team all) {
  int share = 0;
  part own = part_of(rows, x, row.length, all, share);
  const bool is_long = fm_warp_any(share > T::CAPACITY);
  const bool is_binned =
      row.length > rows.k && !is_long && bin_part<T>(shared, own, row.length, rows.k);
  if (is_binned) {
    if (rows.slots)
      warm_table(rows.table, row.sequence, own.origin + own.begin, own.origin + own.end,
                 shared.warmed);
    const cut found = find_cut<T>(shared, rows.k, all);
    if (fm_warp_any(found.inside <= T::BOUNDARY)) {
      const selection taken = select<T>(shared, {own, own.end, false}, found, rows.k, all);
      write_staged<T>(shared, rows, r, row, own, taken, all);
      end_cta();
      /* Always. As ptxas cannot tell, it has to put the rare cases after this code and not inside
       * it, where each jump over them would wait for instructions from memory. */
      if (fm_warp_any(rows.k > 0))
        asm volatile("exit;");
    }
    if (all.parts > 1) /* all have read the sums, which are about to be sent again */
      fm_cluster_sync_relaxed();
  }

  selection taken = {};
  if (row.length <= rows.k) {
    const result<T::THREADS> out = {rows, r, row, 0, row.length, rows.k};
    const bool may_be_masked = rows.is_scratch && rows.table.is_given;
    const bool lacks_page = out.write_indices([](int i) { return i; }, may_be_masked);
    if (rows.values)
      out.write_values(x, [](int i) { return i; });
    if (!may_be_masked || !fm_warp_any(__syncthreads_or(lacks_page)))
      return;
    taken.own = stage_unmasked<T>(shared, rows.table, row);
    own.base = x;
    own.origin = 0;
  } else {
    if (!is_long && !is_binned)
      bin_tied_part<T>(shared, own, row.length);
    taken = select_in_general<T>(shared, own, row.length, rows.k, all, is_long);
  }
  write_staged<T>(shared, rows, r, row, own, taken, all);
}

template <class T, bool CLUSTERS>
__global__
__launch_bounds__(T::THREADS,
                  T::CTAS_PER_SM) void sieve(const __grid_constant__ rows_argument rows) {
  const uint32_t r = CLUSTERS ? blockIdx.x >> rows.cluster_bits : blockIdx.x;
  team all = {CLUSTERS ? (int)(blockIdx.x - (r << rows.cluster_bits)) : 0, 1};
  const float *x = rows.x + r * rows.x_pitch;
  auto &shared = fm_shared_once<shared_of<T>>();
  if (CLUSTERS) {
    if (threadIdx.x == 0) {
      shared.has_sums.init(1);
      shared.has_boundary.init(1);
      shared.sums_parity = shared.boundary_parity = 0;
      fm_fence_barrier_init();
    }
    fm_cluster_arrive_relaxed();
  }
  if (threadIdx.x == 0 && rows.ends) /* L2 is coherent, so this may precede the wait */
    fm_prefetch(rows.ends + (rows.has_usual_ranges ? r : 0));
  if ((int)threadIdx.x < rows.blind_lines)
    fm_prefetch(x + (all.rank * rows.blind_lines + threadIdx.x) * (FM_LINE_BYTES / sizeof *x));
  /* Otherwise the indexer has waited for whatever writes them. */
  if (rows.waits_for_lengths)
    fm_grid_dependency_wait();
  row_range row = rows.range_of(r);
  fm_launch_dependents();
  clear_histogram<T>(shared);
  row = {fm_uniform(row.start), fm_uniform(row.length), fm_uniform(row.sequence)};
  if (CLUSTERS && row.length > rows.k) /* a power of two */
    all.parts = 1 << min(32 - __clz(max((row.length >> rows.part_bits) - 1, 0)), rows.cluster_bits);

  if (all.rank < all.parts && rows.shortest <= row.length && row.length <= rows.longest) {
    if (all.parts > 1) /* before any loads, as it empties L1 */
      fm_cluster_wait();
    int offset = 0;
    x += row.start;
    if (row.length > (rows.values ? 0 : rows.k)) {
      fm_grid_dependency_wait();
      if (rows.offsets) {
        offset = fm_uniform(__ldcg(rows.offsets + r));
        x = rows.x + offset;
      }
    }
    if (offset >= 0)
      select_row<T>(shared, rows, r, row, x, all);
  }
  end_cta();
}

template <class T, bool MAY_CLUSTER = true>
fm_status launch(rows_argument &rows, const fm_sieve_job &job, const fm_exec *exec) {
  using layout = typename T::shared_layout;
  const int64_t longest = fm_min(job.p.longest, job.longest);
  const size_t needed = offsetof(layout, bins) + fm_max(2 * (longest + 2 * UNIT), 4 * MAX_K);
  const size_t bytes =
      longest + 2 * CHUNK <= T::CAPACITY && needed <= 48 << 10 ? needed : sizeof(layout);
  const int64_t ctas = (int64_t)job.p.rows << rows.cluster_bits;
  if (!job.is_scratch && !job.p.starts.data && ctas <= exec->num_sms)
    rows.blind_lines =
        (int32_t)fm_min(longest * sizeof(float) / FM_LINE_BYTES >> rows.cluster_bits, T::THREADS);
  return fm_launch(rows.cluster_bits ? sieve<T, MAY_CLUSTER> : sieve<T, false>,
                   {dim3((unsigned)ctas), T::THREADS, bytes, true, 1 << rows.cluster_bits}, exec,
                   rows);
}

struct launch_shape {
  int threads;
  uint8_t cluster_bits = 0, part_bits = 0;
};

/* Few rows are spread widely, as their time is latency. Many are bound by instructions, and get the
 * smallest CTA that holds one. In between, clusters keep a long row from holding up the rest, but
 * each CTA that a short row leaves idle still takes a turn on an SM. */
launch_shape choose_shape(const fm_sieve_job &job, int64_t sms) {
  const int64_t rows = job.p.rows;
  const int64_t length = job.usual_length;
  const uint8_t most_bits = sms >= 100 ? 4 : 3; /* smaller parts of the chip cannot hold 16 */
  const fm_topk_problem &p = job.p;
  const bool is_ragged = p.lengths.data || p.starts.data || p.ends.data;
  if (length >= 16384 && 2 * rows <= sms) {
    if (length > 16 * LARGE::CAPACITY && 16 * rows <= sms)
      return {LARGEST::THREADS, most_bits, 12};
    if (4 * rows <= sms && length > (rows <= 9 ? 40000 : 8 * LARGE::CAPACITY) &&
        (8 * rows <= sms || is_ragged))
      return {LARGE::THREADS, most_bits, (uint8_t)(length < 1 << 17 ? 11 : 12)};
    if (4 * rows > sms && length <= 4 * MEDIUM::CAPACITY)
      return {MEDIUM::THREADS, 2, 12};
    if (length <= (4 * rows <= sms ? 8 : is_ragged ? 4 : 0) * LARGE::CAPACITY)
      return {LARGE::THREADS, 3, (uint8_t)(length > 1 << 17 ? 14 : 12)};
    return is_ragged ? launch_shape{LARGE::THREADS, 3, 14} : launch_shape{LARGEST::THREADS, 1, 14};
  }
  const bool may_spread = rows <= (job.are_rows_alike ? 2 : 5) * sms;
  if (may_spread && length > (rows <= sms ? 16384 : LARGE::CAPACITY) &&
      length <= 8 * MEDIUM::CAPACITY)
    return {MEDIUM::THREADS, (uint8_t)(length > 4 * MEDIUM::CAPACITY ? 3 : 2), 13};
  if (length > LARGE::CAPACITY && job.are_rows_alike) /* they may well all be short */
    return {MEDIUM::THREADS};
  if (length > LARGE::CAPACITY)
    return {LARGEST::THREADS, (uint8_t)(rows <= sms), 14};
  if (length > MEDIUM::CAPACITY || rows <= sms)
    return {LARGE::THREADS};
  return {length > 8192 || rows <= 4 * sms ? MEDIUM::THREADS : SMALL::THREADS};
}

const char *cannot_implement(const void *problem) {
  const fm_topk_problem &p = *(const fm_topk_problem *)problem;
  if (p.width > FM_SIEVE_LONGEST)
    return "N of at most 2^20";
  return p.x.dtype == FM_F32 ? fm_sieve_cannot_implement(p) : "x in f32";
}

const char *cannot_beat_levels(const void *problem) {
  const fm_topk_problem &p = *(const fm_topk_problem *)problem;
  const bool is_ragged = p.lengths.dtype || p.starts.dtype || p.ends.dtype;
  /* A CTA for each row then fills the GPU, and does not mind if the winners lie close together. */
  const bool is_one_wave = p.width <= FM_RADIX_SLICE && 32 < p.rows && p.rows <= 128;
  const bool wins = is_ragged || (p.width > 2048 && p.k > FM_BITONIC_KEEP && !is_one_wave);
  return wins ? cannot_implement(problem) : "longer rows";
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_topk_problem &p = *(const fm_topk_problem *)problem;
  return fm_launch_sieve({p, p.longest}, exec);
}

} // namespace

const char *fm_sieve_cannot_implement(const fm_topk_problem &p) {
  return p.sorted ? "an unsorted result" : p.k > MAX_K ? "k of at most 2048" : nullptr;
}

fm_status fm_launch_sieve(const fm_sieve_job &job, const fm_exec *exec) {
  rows_argument rows(job);
  const launch_shape shape = choose_shape(job, exec->num_sms);
  rows.cluster_bits = shape.cluster_bits;
  rows.part_bits = shape.part_bits;
  return shape.threads == SMALL::THREADS    ? launch<SMALL, false>(rows, job, exec)
         : shape.threads == MEDIUM::THREADS ? launch<MEDIUM>(rows, job, exec)
         : shape.threads == LARGE::THREADS  ? launch<LARGE>(rows, job, exec)
                                            : launch<LARGEST>(rows, job, exec);
}

const fm_kernel fm_topk_sm90 = {"topk.sm90", FM_BACKEND_SM90, cannot_implement, nullptr, run};
const fm_kernel fm_topk_sm90_if_faster = {"topk.sm90", FM_BACKEND_SM90, cannot_beat_levels, nullptr,
                                          run};
