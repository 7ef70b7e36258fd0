/* The permutation on any GPU, in two kernels.
 *
 * Numbering is a counting sort. A CTA owns a run of the choices but builds a histogram of all of
 * them, counting those ahead of its run separately, so it needs nothing from another CTA, and no
 * workspace. There is at most one CTA per SM, so the time is that of one pass over the ids.
 *
 * Then a warp reads a piece of a token once, quantizes it if asked to, and writes it to each of the
 * token's rows. Bound by memory bandwidth. */
#include "gpu/lanes.cuh"
#include "moe/block.cuh"
#include "moe/permute.h"

namespace {

constexpr int THREADS = 1024;
constexpr int GROUPS_EACH = FM_PERMUTE_MAX_GROUPS / THREADS;
constexpr int LEAST_RUN = 64;
constexpr int IN_FLIGHT = 8; /* loads of ids, per thread */

struct histograms {
  int next[FM_PERMUTE_MAX_GROUPS]; /* choices ahead of the run, and later a group's next row */
  int rest[FM_PERMUTE_MAX_GROUPS];
  int partials[FM_MAX_GROUP_WARPS];
};

/* Choices are numbered in the order of the tokens. FLAT says that they are int32 with no gaps. */
template <bool FLAT> FM_DEVICE int64_t offset_of(const fm_view &view, int choices, int choice) {
  return FLAT ? choice : choice / choices * view.stride[0] + choice % choices * view.stride[1];
}

template <bool FLAT> FM_DEVICE int group_of(const fm_permute_problem &p, int choice, int end) {
  const fm_dtype dtype = FLAT ? FM_I32 : p.ids.dtype;
  return fm_permute_group(
      &p, choice < end ? fm_load_index(p.ids.data, dtype, offset_of<FLAT>(p.ids, p.choices, choice))
                       : -1);
}

template <bool FLAT>
FM_DEVICE void count(const fm_permute_problem &p, int begin, histograms &histogram) {
  for (int g = (int)threadIdx.x; g < p.groups; g += THREADS)
    histogram.next[g] = histogram.rest[g] = 0;
  __syncthreads();
  const int total = p.tokens * p.choices;
  for (int first = (int)threadIdx.x; first < total; first += IN_FLIGHT * THREADS) {
    int groups[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++)
      groups[i] = group_of<FLAT>(p, first + i * THREADS, total);
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++)
      if (groups[i] >= 0)
        atomicAdd((first + i * THREADS < begin ? histogram.next : histogram.rest) + groups[i], 1);
  }
  __syncthreads();
}

FM_DEVICE void place_groups(const fm_permute_problem &p, histograms &histogram) {
  const int first = (int)threadIdx.x * GROUPS_EACH;
  const int last = min(first + GROUPS_EACH, p.groups);
  const auto padded = [&](int count) {
    return (int)((uint32_t)(count + p.alignment - 1) / (uint32_t)p.alignment) * p.alignment;
  };
  int rows = 0;
#pragma unroll 1
  for (int g = first; g < last; g++)
    rows += padded(histogram.next[g] + histogram.rest[g]);
  int end = fm_group_scan(fm_cta<THREADS>{}, rows, histogram.partials);
#pragma unroll 1
  for (int g = first; g < last; g++) {
    const int count = histogram.next[g] + histogram.rest[g];
    histogram.next[g] += end;
    end += padded(count);
    if (blockIdx.x == 0)
      fm_permute_write_group(&p, g, end, count);
  }
}

/* The lanes that have this lane's value, which is at most `most`. */
FM_DEVICE fm_lane_mask lanes_alike(int value, int most) {
  fm_lane_mask alike = ~fm_lane_mask{0};
#pragma unroll 1
  for (int bit = 1; bit <= most; bit *= 2) {
    const fm_lane_mask set = fm_ballot(value & bit);
    alike &= value & bit ? set : ~set;
  }
  return alike;
}

template <bool FLAT>
__global__ __launch_bounds__(THREADS) void number_rows(const fm_permute_problem p, const int run) {
  __shared__ histograms histogram;
  fm_grid_dependency_sync();
  const int begin = (int)blockIdx.x * run;
  const int end = min(begin + run, p.tokens * p.choices);
  count<FLAT>(p, begin, histogram);
  place_groups(p, histogram);
  for (int first = begin; first < end; first += THREADS) {
    const int choice = first + (int)threadIdx.x;
    const int group = group_of<FLAT>(p, choice, end);
    const fm_lane_mask alike = lanes_alike(group + 1, p.groups);
    const int ahead = fm_lanes_before(alike);
    int row = -1;
    /* The warps take their rows in turn. */
#pragma unroll 1
    for (int warp = 0; warp * FM_WARP_SIZE < min(end - first, THREADS); warp++) {
      __syncthreads();
      if (warp != fm_warp_index())
        continue;
      row = group < 0 ? -1 : histogram.next[group] + ahead;
      fm_warp_sync();
      if (group >= 0 && alike >> fm_lane() == 1)
        histogram.next[group] = row + 1;
    }
    if (choice < end)
      ((int32_t *)p.rows.data)[offset_of<FLAT>(p.rows, p.choices, choice)] = row;
  }
}

/* Calls `write` with each of the token's rows. */
template <class Write>
FM_DEVICE void for_each_row(const fm_permute_problem &p, int64_t token, int first_rows,
                            Write write) {
  int rows = first_rows;
  for (int j = 0; j < p.choices; j++) {
    if (j > 0 && j % FM_WARP_SIZE == 0 && j + fm_lane() < p.choices)
      rows = *fm_permute_row(&p, token, j + fm_lane());
    const int row = fm_shuffle(rows, j % FM_WARP_SIZE);
    if (row >= 0)
      write(row);
  }
}

constexpr int LANE_BYTES = 16;
static_assert(LANE_BYTES == FM_LANE_ACTIVATIONS);

/* TYPE is that of an x to quantize, or FM_U8 to copy bytes. */
template <fm_dtype TYPE>
__global__ __launch_bounds__(FM_PIECE_THREADS) void scatter(const fm_permute_problem p,
                                                            const int64_t pieces) {
  fm_grid_dependency_sync();
  for (int64_t piece = fm_first_piece(); piece < p.tokens * pieces; piece += fm_piece_step()) {
    const int64_t token = fm_quotient(piece, pieces);
    const int64_t place = (piece - token * pieces) * FM_WARP_SIZE + fm_lane();
    const int rows = fm_lane() < p.choices ? *fm_permute_row(&p, token, fm_lane()) : -1;
    const void *x = fm_at(&p.x, token, 0);
    if constexpr (TYPE != FM_U8) {
      const int first = (int)place * FM_LANE_ACTIVATIONS;
      const auto block = fm_lane_block::encode(
          fm_lane_codes<TYPE, FM_LANE_ACTIVATIONS>::load(x, first, p.width - first).widen(),
          p.power_of_two);
      for_each_row(p, token, rows, [&](int row) {
        block.store((uint8_t *)p.out.data + row * p.out.stride[0],
                    (float *)p.out_scales.data + row * p.out_scales.stride[0],
                    p.out_scales.stride[1], first, p.width);
      });
    } else {
      const int64_t first = place * LANE_BYTES;
      const int count = (int)fm_clamp((int64_t)p.width * p.x.element_size - first, 0, LANE_BYTES);
      const auto bytes =
          fm_packet<LANE_BYTES / 4, uint8_t>::load((const uint8_t *)x + first, count);
      float scale = 0; /* or a byte */
      if (place < p.scales)
        fm_permute_copy_scale(&scale, fm_at(&p.x_scales, token, place), p.x_scales.dtype);
      for_each_row(p, token, rows, [&](int row) {
        bytes.store((uint8_t *)fm_at(&p.out, row, 0) + first, count);
        if (place < p.scales)
          fm_permute_copy_scale(fm_at(&p.out_scales, row, place), &scale, p.x_scales.dtype);
      });
    }
  }
}

bool is_flat(const fm_permute_problem &p, const fm_view &view) {
  return view.dtype == FM_I32 && (p.tokens == 1 || view.stride[0] == p.choices) &&
         (p.choices == 1 || view.stride[1] == 1);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_permute_problem &p = *(const fm_permute_problem *)problem;
  const int64_t total = (int64_t)p.tokens * p.choices;
  const int64_t run =
      fm_max(fm_round_up(fm_ceil_div(total, exec->num_sms), FM_WARP_SIZE), LEAST_RUN);
  FM_TRY(fm_launch(is_flat(p, p.ids) && is_flat(p, p.rows) ? number_rows<true> : number_rows<false>,
                   {dim3((unsigned)fm_max(fm_ceil_div(total, run), 1)), THREADS, 0, true}, exec, p,
                   (int)run));
  if (!total || !p.width)
    return FM_OK;
  const int64_t places =
      fm_max(fm_ceil_div((int64_t)p.width * p.out.element_size, LANE_BYTES), p.scales);
  const int64_t pieces = fm_ceil_div(places, FM_WARP_SIZE);
  const auto kernel = !p.quantizes           ? scatter<FM_U8>
                      : p.x.dtype == FM_BF16 ? scatter<FM_BF16>
                                             : scatter<FM_F16>;
  return fm_launch(kernel, fm_piece_grid(p.tokens * pieces), exec, p, pieces);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_moe_permute_gpu = {"moe_permute.gpu", FM_BACKEND_GPU, nullptr,
                                                   nullptr, run};
