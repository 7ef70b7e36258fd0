/* Sparse attention in fp32 on any GPU, without tensor cores, which would round the operands. A warp
 * keeps a few heads of one query in registers, their elements striped over its lanes, and walks the
 * lists a row at a time. Bound by the latency of that walk. */
#include "attention/sparse/sparse_f32.h"
#include "gpu/launch.cuh"

namespace {

constexpr int WARPS = 4;

/* A lane's share of a row of up to DIM elements. */
template <int DIM> struct share {
  static constexpr int COUNT = DIM / FM_WARP_SIZE;
  float at[COUNT];

  __device__ __forceinline__ void load(const float *row, int dim) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      at[i] = i * FM_WARP_SIZE + fm_lane() < dim ? row[i * FM_WARP_SIZE + fm_lane()] : 0;
  }

  __device__ __forceinline__ void store(float *row, int dim, float factor) const {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      if (i * FM_WARP_SIZE + fm_lane() < dim)
        row[i * FM_WARP_SIZE + fm_lane()] = at[i] * factor;
  }
};

template <int DIM> struct head {
  share<DIM> q, acc, totals;
  fm_running_softmax softmax, carried;

  __device__ __forceinline__ void carry_acc() {
    const float factor = fm_softmax_carry(&carried, &softmax);
#pragma unroll
    for (int i = 0; i < share<DIM>::COUNT; i++) {
      totals.at[i] *= factor;
      fm_carry(&totals.at[i], &acc.at[i]);
    }
  }

  __device__ __forceinline__ void admit(const share<DIM> &row, float scale) {
    float dot = 0;
#pragma unroll
    for (int i = 0; i < share<DIM>::COUNT; i++)
      dot = fmaf(q.at[i], row.at[i], dot);
    float carry;
    const float prob = fm_softmax_admit(&softmax, fm_warp_reduce(dot, fm_plus()) * scale, &carry);
#pragma unroll
    for (int i = 0; i < share<DIM>::COUNT; i++)
      acc.at[i] = fmaf(row.at[i], prob, acc.at[i] * carry);
  }
};

template <bool LONG, int DIM, int HEADS>
FM_DEVICE void walk(const fm_sparse_problem &p, const fm_sparse_list &list, int64_t t,
                    head<DIM> (&heads)[HEADS]) {
  const int length = fm_sparse_length(&list, t);
  int next = fm_sparse_slot(&list, t, 0, length);
  for (int j = 0; j < length; j++) {
    const int slot = next;
    next = fm_sparse_slot(&list, t, j + 1, length);
    if (LONG && j && j % FM_SPARSE_F32_CHAIN == 0)
#pragma unroll
      for (int h = 0; h < HEADS; h++)
        heads[h].carry_acc();
    if (slot < 0)
      continue;
    share<DIM> row;
    row.load(fm_sparse_f32_row(&list, slot), p.dim);
#pragma unroll
    for (int h = 0; h < HEADS; h++)
      heads[h].admit(row, p.scale);
  }
}

/* Only LONG lists have more than a chain of entries. */
template <int DIM, int HEADS, bool LONG>
__global__ __launch_bounds__(WARPS *FM_WARP_SIZE) void attend(const fm_sparse_problem p) {
  const int first = ((int)blockIdx.y * WARPS + fm_warp_index()) * HEADS;
  const int64_t t = blockIdx.x;
  if (first >= p.heads)
    return;
  head<DIM> heads[HEADS] = {};
#pragma unroll
  for (int h = 0; h < HEADS; h++) {
    heads[h].q.load((const float *)fm_at(&p.q, t, min(first + h, p.heads - 1)), p.dim);
    heads[h].softmax = heads[h].carried = fm_softmax_of_nothing();
  }
  walk<LONG>(p, p.lists[0], t, heads);
  walk<LONG>(p, p.lists[1], t, heads);
#pragma unroll
  for (int h = 0; h < HEADS; h++) {
    if (first + h >= p.heads)
      break;
    heads[h].carry_acc();
    heads[h].totals.store((float *)fm_at(&p.out, t, first + h), p.value_dim,
                          fm_softmax_factor(&p, first + h, heads[h].carried));
    if (fm_lane() == 0)
      fm_softmax_report(&p, t, first + h, heads[h].carried);
  }
}

template <int DIM, int HEADS, bool LONG = false>
fm_status launch(const fm_sparse_problem &p, const fm_exec *exec) {
  const dim3 blocks(p.queries, (unsigned)fm_ceil_div(p.heads, (int64_t)WARPS * HEADS));
  return fm_launch(attend<DIM, HEADS, LONG>, {blocks, WARPS * FM_WARP_SIZE, 0}, exec, p);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_sparse_problem &p = *(const fm_sparse_problem *)problem;
  if (fm_max(p.lists[0].entries, p.lists[1].entries) > FM_SPARSE_F32_CHAIN)
    return launch<FM_KV_MAX_DIM, 1, true>(p, exec);
  return p.dim <= FM_V32_DIM ? launch<FM_V32_DIM, 3>(p, exec) : launch<FM_KV_MAX_DIM, 2>(p, exec);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_sparse_attention_f32_gpu = {"sparse_attention_f32.gpu",
                                                            FM_BACKEND_GPU, nullptr, nullptr, run};
