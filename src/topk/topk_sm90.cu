/* Top-k on Hopper, in one launch whose time follows the rows' lengths. A CTA selects among up to
 * 8192 candidates in shared memory. A longer row is first cut down to those by a threshold that a
 * sample guesses, which costs one comparison an element; if rows are few, the CTAs of a cluster
 * share that pass. A wrong guess costs a slower pass, never a wrong result. Long rows are bound by
 * memory bandwidth, and short ones by latency. */
#include "topk/levels.cuh"
#include "topk/sieve.cuh"
#include "topk/sm90/filter.cuh"

namespace {

using namespace fm_topk_sm90_steps;

constexpr int MAX_K = 2048;
constexpr int MAX_WIDTH = 1 << 20;
constexpr int MAX_CLUSTER = 8;

/* A row gets a cluster, of which it uses a CTA for every 2^part_bits elements. */
struct sharing {
  int cluster_bits;
  int part_bits;
};

/* Two threads set the CTA up. If every warp did, they would be bound by instruction issue. */
FM_DEVICE void describe_row(const fm_sieve_job &job, sharing shares, int r) {
  const fm_topk_problem &p = job.p;
  shared_layout &shared = list();
  if (threadIdx.x == 0) {
    const int length = fm_topk_length(&p, r);
    const bool is_ours = job.shortest <= length && length <= job.longest;
    shared.length = is_ours ? length : -1;
    shared.parts = min(max(shared.length >> shares.part_bits, 1), 1 << shares.cluster_bits);
  } else if (threadIdx.x == FM_WARP_SIZE) {
    shared.first_element = r * p.x.stride[0] + fm_topk_start(&p, r);
    shared.numbering = fm_numbering::of_row(p, r);
    shared.first_index = r * p.indices.stride[0];
    shared.last_tie = 0;
  }
}

/* Lists a row that is kept whole, but for its masked pages. */
template <class Row> FM_DEVICE void list_unread(const Row &row, const fm_topk_problem &p, int r) {
  fill_list<Row::THREADS, 4>(row.length, [&](int i) {
    return list_entry{i, !Row::KEYED || fm_slot_of(&p.table, fm_topk_sequence(&p, r), i) >= 0};
  });
}

/* After a wrong guess: the best so far and as much more of the row as fits, again and again. Leaves
 * the last such list, and returns its length. */
template <class Row> FM_DEVICE int list_without_guess(const Row &row, int k) {
  constexpr int THREADS = Row::THREADS;
  shared_layout &shared = list();
#pragma unroll 1
  for (int held = 0, listed = 0;;) {
    __syncthreads();
    const int count = min(held + row.length - listed, CAPACITY);
    row.template gather<8>(
        count, [&](int i) { return i < held ? shared.positions[i] : listed + i - held; });
    listed += count - held;
    if (listed == row.length)
      return count;
    held = apply_cutoff<THREADS>(count, find_cutoff<THREADS>(count, k));
#pragma unroll 1
    for (int i = (int)threadIdx.x; i < held; i += THREADS)
      shared.kept[i] = shared.positions[shared.kept[i]];
    __syncthreads();
#pragma unroll 1
    for (int i = (int)threadIdx.x; i < held; i += THREADS)
      shared.positions[i] = shared.kept[i];
  }
}

template <class Row>
FM_DEVICE void write_result(const Row &row, const fm_topk_problem &p, int r, int kept) {
  constexpr int OWN = MAX_K / Row::THREADS;
  const auto slot_of = [](int i) { return i * Row::THREADS + (int)threadIdx.x; };
  int positions[OWN];
#pragma unroll
  for (int i = 0; i < OWN; i++)
    positions[i] = slot_of(i) < kept ? list().positions[list().kept[slot_of(i)]] : -1;
  if (p.values.data) {
    float values[OWN];
#pragma unroll
    for (int i = 0; i < OWN; i++) {
      const uint32_t bits = positions[i] < 0 ? 0 : row.elements[positions[i]];
      values[i] = positions[i] < 0 ? -INFINITY * row.sign
                  : Row::KEYED     ? fm_sort_key_score(bits)
                                   : fm_float_of(bits);
    }
#pragma unroll
    for (int i = 0; i < OWN; i++)
      if (slot_of(i) < p.k)
        ((float *)fm_at(&p.values, r, 0))[slot_of(i)] = values[i];
  }
  fm_numbering(list().numbering).apply(p, positions);
  int32_t *indices = (int32_t *)p.indices.data + list().first_index;
#pragma unroll
  for (int i = 0; i < OWN; i++)
    if (slot_of(i) < p.k)
      indices[slot_of(i)] = positions[i];
}

template <class Row>
__global__ __launch_bounds__(Row::THREADS, 1024 / Row::THREADS) void sieve(
    const __grid_constant__ fm_sieve_job job, const sharing shares) {
  constexpr int THREADS = Row::THREADS;
  const fm_topk_problem &p = job.p;
  const int r = (int)blockIdx.x >> shares.cluster_bits;
  const int rank = (int)blockIdx.x - (r << shares.cluster_bits);
  clear_histogram<THREADS>();
  if (job.is_first)
    fm_grid_dependency_wait();
  describe_row(job, shares, r);
  __syncthreads();
  const Row row = {(const uint32_t *)p.x.data + list().first_element, list().length,
                   p.smallest ? -1.0f : 1.0f};
  const int parts = list().parts;
  if (rank >= parts)
    return;
  fm_grid_dependency_sync(); /* even with nothing to do, as the next kernel waits for this alone */
  if (row.length < 0)
    return;

  int count = row.length;
  if (count <= job.unread) {
    list_unread(row, p, r);
  } else if (count <= CAPACITY) {
    row.template gather<8>(count, [](int i) { return i; });
  } else {
    count = filter_row(row, p.k, rank, parts);
    if (rank > 0)
      return;
    if (__builtin_expect(count < p.k || count > CAPACITY, false))
      count = list_without_guess(row, p.k);
  }
  count = apply_cutoff<THREADS>(count, find_cutoff<THREADS>(count, p.k));
  write_result(row, p, r, count);
  if (Row::KEYED && row.length > job.unread)
    fm_discard_keys(row.elements, row.length);
}

template <int THREADS>
fm_status launch(const fm_sieve_job &job, sharing shares, const fm_exec *exec) {
  const auto kernel = job.p.x.dtype == FM_I32 ? sieve<row_reader<THREADS, true>>
                                              : sieve<row_reader<THREADS, false>>;
  const dim3 grid((unsigned)job.p.rows << shares.cluster_bits);
  return fm_launch(kernel, {grid, THREADS, sizeof(shared_layout), true, 1 << shares.cluster_bits},
                   exec, job, shares);
}

const char *cannot_implement(const void *problem) {
  const fm_topk_problem &p = *(const fm_topk_problem *)problem;
  if (p.width <= CAPACITY / 2) /* the levels have smaller CTAs for those */
    return "N over 4096";
  return p.x.dtype == FM_F32 ? fm_sieve_cannot_implement(p) : "x in f32";
}

/* A row that one level holds in registers needs no sample, and the levels spread one very long row
 * over more SMs than a cluster has. But their time follows N, whatever the ranges. */
const char *cannot_beat_levels(const void *problem) {
  constexpr int ONE_WAVE = 128;
  const fm_topk_problem &p = *(const fm_topk_problem *)problem;
  const bool is_ragged = p.lengths.dtype || p.starts.dtype || p.ends.dtype;
  const bool wins = is_ragged ? p.width > (p.rows > ONE_WAVE ? CAPACITY : FM_RADIX_SLICE)
                              : p.width > FM_RADIX_SLICE && p.k > FM_BITONIC_KEEP &&
                                    (p.rows > 2 || p.width <= MAX_WIDTH / 2);
  return wins ? cannot_implement(problem) : "longer rows";
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_topk_problem &p = *(const fm_topk_problem *)problem;
  return fm_launch_sieve({p, 0, p.longest, p.k, p.longest, true}, exec);
}

} // namespace

const char *fm_sieve_cannot_implement(const fm_topk_problem &p) {
  return p.sorted              ? "an unsorted result"
         : p.k > MAX_K         ? "k of at most 2048"
         : p.width > MAX_WIDTH ? "N of at most 2^20"
                               : nullptr;
}

fm_status fm_launch_sieve(const fm_sieve_job &job, const fm_exec *exec) {
  /* Each part repeats the sample, and a CTA that a short row leaves idle still takes a turn. So
   * there are more CTAs than fit at once only where one long row would outlast the others. */
  const int64_t most_ctas = 2 * exec->num_sms * fm_max(job.usual_length >> 17, 1);
  sharing shares = {};
  for (int size = 2; size <= MAX_CLUSTER && (int64_t)job.p.rows * size <= most_ctas &&
                     size * CAPACITY <= job.usual_length;
       size *= 2)
    shares.cluster_bits++;
  const int64_t ctas = (int64_t)job.p.rows << shares.cluster_bits;
  /* Clusters do not reach the SMs that are left over in each GPC. */
  const bool has_own_sm = ctas <= exec->num_sms - (shares.cluster_bits > 1 ? exec->num_sms / 7 : 0);
  shares.part_bits = has_own_sm ? 13 : ctas <= 2 * exec->num_sms ? 14 : 16;
  static_assert(CAPACITY <= 1 << 13, "a row that is shared must be one that is filtered");
  return (has_own_sm ? launch<1024> : launch<512>)(job, shares, exec);
}

const fm_kernel fm_topk_sm90 = {"topk.sm90", FM_BACKEND_SM90, cannot_implement, nullptr, run};
const fm_kernel fm_topk_sm90_if_faster = {"topk.sm90", FM_BACKEND_SM90, cannot_beat_levels, nullptr,
                                          run};
