/* A deterministic scatter-add: each element of the sums belongs to one thread, so rows are added in
 * a fixed order. A CTA owns the keys that hash to it: it reads all entries' keys and queues its
 * own, in order. Its warps then split the columns of each. Bound by reading the rows. */
#include "gpu/lanes.cuh"
#include "gpu/launch.cuh"
#include "gpu/numeric.cuh"
#include "gpu/vector.cuh"
#include "train/key_sums.cuh"

namespace {

constexpr int PACKET = 4; /* floats */
using float_packet = fm_packet<PACKET, uint32_t>;

int packets_in(int dim) { return (int)fm_ceil_div(dim, PACKET); }

constexpr int SWEEP_THREADS = 256;

template <bool ROUNDS>
__global__ __launch_bounds__(SWEEP_THREADS) void sweep(const fm_key_sums sums, const int packets) {
  for (int64_t at = (int64_t)blockIdx.x * SWEEP_THREADS + threadIdx.x;
       at < (int64_t)sums.keys * packets; at += (int64_t)gridDim.x * SWEEP_THREADS) {
    const int64_t key = fm_quotient(at, packets);
    const int column = (int)(at - key * packets) * PACKET;
    float *sum = fm_sums_of_key(&sums, key) + column;
    if constexpr (ROUNDS) {
      const float4 x = *(const float4 *)sum;
      const fm_packet<2, uint16_t> rounded = {{fm_pack_bf16(x.x, x.y), fm_pack_bf16(x.z, x.w)}};
      rounded.store((uint16_t *)fm_at(&sums.gradient, key, 0) + column, sums.dim - column);
    } else {
      const bool padded = sums.gradient.dtype != FM_F32;
      float_packet{}.store((uint32_t *)sum, padded ? PACKET : sums.dim - column);
    }
  }
}

__global__ __launch_bounds__(SWEEP_THREADS) void sweep_totals(const fm_key_sweep pass) {
  for (int64_t at = (int64_t)blockIdx.x * SWEEP_THREADS + threadIdx.x;
       at < (int64_t)pass.sums.keys * pass.sums.dim; at += (int64_t)gridDim.x * SWEEP_THREADS) {
    const int64_t key = fm_quotient(at, pass.sums.dim);
    fm_sweep_total(&pass, key, at - key * pass.sums.dim);
  }
}

fm_status run_sweep(const void *problem, const fm_exec *exec) {
  const fm_key_sweep &pass = *(const fm_key_sweep *)problem;
  const int packets = packets_in(pass.sums.dim);
  const int64_t ctas = fm_min(fm_ceil_div((int64_t)pass.sums.keys * packets, SWEEP_THREADS),
                              32 * (int64_t)exec->num_sms);
  const fm_grid grid = {(unsigned)ctas, SWEEP_THREADS, 0};
  if (pass.kind != FM_CLEAR_SUMS && pass.kind != FM_ROUND_SUMS)
    return fm_launch(sweep_totals, grid, exec, pass);
  return fm_launch(pass.kind == FM_ROUND_SUMS ? sweep<true> : sweep<false>, grid, exec, pass.sums,
                   packets);
}

constexpr int THREADS = 1024;
constexpr int WARPS = THREADS / FM_WARP_SIZE;
constexpr int QUEUE = THREADS * PACKET;

struct queued_row {
  int32_t entry, key;
};

/* Any stride between keys still spreads them. */
FM_DEVICE uint32_t hash_of(int32_t key) { return (uint32_t)key * 0x9e3779b1u; }

/* The first of the columns that this warp has of a key, which may be past the last. */
FM_DEVICE int own_columns(int32_t key) {
  return (int)((fm_warp_index() + (hash_of(key) >> 16)) % WARPS) * FM_WARP_SIZE * PACKET;
}

FM_DEVICE void add_queued(const fm_key_sums &sums, const fm_key_rows &rows, const queued_row *queue,
                          int count) {
  constexpr int IN_FLIGHT = 4;
  __syncthreads();
  for (int first = 0; first < count; first += FM_WARP_SIZE) {
    const int at = first + fm_lane();
    fm_lane_mask own = fm_ballot(at < count && own_columns(queue[at].key) < sums.dim);
    while (own) {
      float4 terms[IN_FLIGHT];
      float *to[IN_FLIGHT];
      int left[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++, own &= own - 1) {
        const queued_row next = queue[first + (own ? fm_first_lane(own) : 0)];
        const int column = own_columns(next.key) + fm_lane() * PACKET;
        left[i] = own ? sums.dim - column : 0;
        to[i] = fm_sums_of_key(&sums, next.key) + column;
        if (left[i] > 0)
          terms[i] = *(const float4 *)(rows.row(next.entry) + column);
      }
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++)
        if (left[i] > 0)
          fm_accumulate(to[i], terms[i], left[i]);
    }
  }
  __syncthreads();
}

__global__ __launch_bounds__(THREADS) void add_rows(const fm_key_sums sums, const fm_key_rows rows,
                                                    const int entries) {
  __shared__ queued_row queue[QUEUE];
  __shared__ int partials[2][WARPS];
  const auto load_keys = [&](int entry) {
    return float_packet::load((const uint32_t *)rows.keys + entry, entries - entry);
  };
  int queued = 0;
  float_packet upcoming = load_keys((int)threadIdx.x * PACKET);
  for (int first = 0; first < entries; first += QUEUE) {
    const int entry = first + (int)threadIdx.x * PACKET;
    const float_packet keys = upcoming;
    upcoming = load_keys(entry + QUEUE);
    bool own[PACKET];
    int count = 0;
#pragma unroll
    for (int i = 0; i < PACKET; i++) {
      const int32_t key = (int32_t)keys.word[i];
      own[i] = entry + i < entries && key >= 0 && __umulhi(hash_of(key), gridDim.x) == blockIdx.x;
      count += own[i];
    }
    int *counts = partials[first / QUEUE % 2];
    int place = fm_group_scan(fm_cta<THREADS>{}, count, counts);
    const int total = fm_group_total(fm_cta<THREADS>{}, counts);
    if (queued + total > QUEUE) {
      add_queued(sums, rows, queue, queued);
      queued = 0;
    }
#pragma unroll
    for (int i = 0; i < PACKET; i++)
      if (own[i])
        queue[queued + place++] = {entry + i, (int32_t)keys.word[i]};
    queued += total;
  }
  add_queued(sums, rows, queue, queued);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_sweep_key_sums_gpu = {"sweep_key_sums.gpu", FM_BACKEND_GPU, nullptr,
                                                      nullptr, run_sweep};

int64_t fm_key_rows_that_fit(int64_t bytes, int32_t dim) {
  return bytes / (int64_t)(packets_in(dim) * sizeof(float_packet) + sizeof(int32_t));
}

fm_key_rows fm_plan_key_rows(int64_t entries, int32_t dim, fm_arena *arena) {
  const int32_t pitch = packets_in(dim) * PACKET;
  float *data = (float *)fm_arena_take(arena, entries * pitch, sizeof(float));
  return {data, (int32_t *)fm_arena_take(arena, entries, sizeof(int32_t)), pitch};
}

fm_status fm_add_key_rows(const fm_key_sums &sums, const fm_key_rows &rows, int64_t entries,
                          const fm_exec *exec) {
  const int64_t ctas = fm_min(fm_min(entries, sums.keys), exec->num_sms);
  if (ctas == 0)
    return FM_OK;
  return fm_launch(add_rows, {(unsigned)ctas, THREADS, 0}, exec, sums, rows, (int)entries);
}
