/* The scores of listed keys and the attention mass on any GPU. A CTA takes 64 of one query's
 * columns. Their keys are the M side of a GEMM whose N side is the heads, 64 at a time, and the
 * epilogue sums over heads. Bound by loading both operands from L2. */
#include "train/head_sum.cuh"
#include "train/square.cuh"

namespace {

template <bool IS_MASS>
FM_DEVICE void add_heads(const fm_head_sum_problem &p, fm_square_shared &shared, int64_t t,
                         int group, int first, int count, fm_mma_accumulator &sums) {
  __shared__ float per_head[FM_SQUARE];
  const float own = (int)threadIdx.x < count ? fm_per_head(&p, t, first + threadIdx.x) : 0;
  fm_square acc;
  acc.add_dots(
      shared, p.dim,
      [&](int j) { return fm_row_if(shared.keys[j] >= 0, p.k, shared.keys[j], group); },
      [&](int h) { return fm_row_if(h < count, p.q, t, first + h); });
  if (threadIdx.x < FM_SQUARE)
    per_head[threadIdx.x] = own;
  __syncthreads();
  acc.for_each([&](int tile, int i, float z) {
    if (const int h = fm_square::column(tile, i); h < count)
      sums.value[i] += fm_head_term<IS_MASS>(p, z, per_head[h]);
  });
}

template <bool IS_MASS>
__global__ __launch_bounds__(FM_SQUARE_THREADS, 4) void sum_heads(const fm_head_sum_problem p,
                                                                  const int squares) {
  __shared__ fm_square_shared shared;
  __shared__ float totals[FM_SQUARE];
  const int group_heads = p.heads / p.groups;
  for (int64_t task = blockIdx.x; task < (int64_t)p.lists.queries * squares; task += gridDim.x) {
    const int64_t t = fm_quotient(task, squares);
    const int first_column = (int)(task - t * squares) * FM_SQUARE;
    if (fm_share_keys(shared, p.lists, t, first_column)) {
      fm_mma_accumulator sums = {};
      for (int group = 0; group < p.groups; group++)
        for (int h = 0; h < group_heads; h += FM_SQUARE)
          add_heads<IS_MASS>(p, shared, t, group, group * group_heads + h,
                             min(group_heads - h, FM_SQUARE), sums);
      fm_tile_store_row_sums(sums, &totals[fm_warp_index() * FM_TILE]);
      __syncthreads();
    }
    const int j = (int)threadIdx.x;
    if (j < min(FM_SQUARE, p.lists.columns - first_column))
      ((float *)fm_at(&p.out, t, 0))[first_column + j] =
          shared.keys[j] < 0 ? fm_sum_of_no_key(&p) : totals[j];
  }
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_head_sum_problem &p = *(const fm_head_sum_problem *)problem;
  const int squares = (int)fm_ceil_div(p.lists.columns, FM_SQUARE);
  const unsigned ctas = (unsigned)fm_min((int64_t)p.lists.queries * squares, 1 << 22);
  return fm_launch(p.is_mass ? sum_heads<true> : sum_heads<false>, {ctas, FM_SQUARE_THREADS, 0},
                   exec, p, squares);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_indexer_selected_gpu = {"indexer_selected.gpu", FM_BACKEND_GPU,
                                                        nullptr, nullptr, run};
FM_HOST_DATA const fm_kernel fm_attention_mass_gpu = {"attention_mass.gpu", FM_BACKEND_GPU, nullptr,
                                                      nullptr, run};
