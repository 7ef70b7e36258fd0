/* The compressor on any GPU. A CTA looks through a few tokens and makes the entries that they
 * close, one after another. A thread has four channels; a team of threads has them all, and a long
 * window's rows are dealt out to several teams. D and W alone fix that division, and so the bits.
 * Bound by memory bandwidth in prefill and by its latency in decode. */
#include "core/status.h"
#include "gpu/launch.cuh"
#include "kv_cache/compress.h"
#include "kv_cache/store.cuh"

#include <float.h>

namespace {

constexpr int RUN = 4;   /* a thread's channels */
constexpr int BATCH = 8; /* rows that it loads at once */
constexpr int MOST_THREADS = 512;
constexpr int SAVING_THREADS = 128;
constexpr int MOST_TEAM_WARPS = FM_KV_MAX_DIM / RUN / FM_WARP_SIZE;

using run_of_floats = fm_lane_floats<RUN>;

struct division {
  int team_size; /* whole warps */
  int teams;
  int tokens; /* of a CTA; at most FM_WARP_SIZE */
  bool saves; /* the same launch saves the rows */
};

/* Opaque to the compiler, or all that follows from it would be hoisted out of the token loop, and
 * spill. */
FM_DEVICE int thread_index() {
  float bits[] = {fm_float_of(threadIdx.x)};
  fm_fence_operand(bits);
  return (int)fm_bits_of(bits[0]);
}

/* One channel's online softmax, with sums relative to `max_logit`. */
struct softmax {
  float max_logit; /* finite at the start, so that a logit of -inf always weighs 0 */
  float exp_sum, sum;

  __device__ __forceinline__ float exp_from_max(float logit) const {
    return fm_exp2((logit - max_logit) * FM_LOG2_E);
  }

  /* Products are fused or not by hand, so that every instance of the kernel rounds alike. */
  __device__ __forceinline__ void raise_to(float logit) {
    const float before = max_logit;
    max_logit = fmaxf(max_logit, logit);
    exp_sum = fm_rounded_product(exp_sum, exp_from_max(before));
    sum = fm_rounded_product(sum, exp_from_max(before));
  }

  __device__ __forceinline__ void add(const softmax &part) {
    const float weight = exp_from_max(part.max_logit);
    exp_sum = fmaf(weight, part.exp_sum, exp_sum);
    sum = fmaf(weight, part.sum, sum);
  }
};

/* The CTA's shared memory. */
struct scratch {
  fm_compress_row *rows; /* [W] */
  softmax *parts;        /* [teams - 1, RUN, team_size] */
  float *pooled;         /* [team_size * RUN] */
  float *squares;        /* a sum for each warp of the first team */

  __device__ scratch(const fm_compress_problem &p, const division &by)
      : rows(&fm_shared<fm_compress_row>()), parts((softmax *)(rows + p.span)),
        pooled((float *)(parts + (by.teams - 1) * RUN * by.team_size)),
        squares(pooled + RUN * by.team_size) {}

  static size_t bytes(const fm_compress_problem &p, const division &by) {
    return p.span * sizeof(fm_compress_row) +
           ((by.teams - 1) * sizeof(softmax) + sizeof(float)) * RUN * by.team_size +
           MOST_TEAM_WARPS * sizeof(float);
  }
};

/* A TYPE other than FM_DTYPE_NONE promises the dtype, and a whole and aligned run. */
template <fm_dtype TYPE>
FM_DEVICE run_of_floats load(const char *row, fm_dtype dtype, int first, int dim) {
  run_of_floats x;
  if constexpr (TYPE != FM_DTYPE_NONE)
    x = fm_lane_codes<TYPE, RUN>::template load<true>(row, first, RUN).widen();
  else
#pragma unroll
    for (int i = 0; i < RUN; i++)
      x.at[i] = first + i < dim ? fm_load_float(row, dtype, first + i) : 0;
  return x;
}

/* Adds BATCH rows from row `start` on. In place of one that is left out it loads the last, which is
 * always there, so that no branch comes between the loads. */
template <fm_dtype TYPE>
FM_DEVICE void add_rows(const fm_compress_problem &p, const fm_compress_row *rows, int start,
                        int first, softmax (&channels)[RUN]) {
  constexpr fm_dtype BIAS_TYPE = TYPE == FM_DTYPE_NONE ? FM_DTYPE_NONE : FM_F32;
  run_of_floats logits[BATCH];
  run_of_floats values[BATCH];
#pragma unroll
  for (int r = 0; r < BATCH; r++) {
    const bool counts = start + r < p.span && rows[min(start + r, p.span - 1)].x;
    const int j = counts ? start + r : p.span - 1;
    const run_of_floats gate = load<TYPE>(rows[j].gate, p.x.dtype, first, p.dim);
    const run_of_floats bias =
        p.bias.data ? load<BIAS_TYPE>(fm_compress_bias(&p, j), p.bias.dtype, first, p.dim)
                    : run_of_floats{};
    const run_of_floats x = load<TYPE>(rows[j].x, p.x.dtype, first, p.dim);
    const float fixed_logit = counts ? 0 : -INFINITY;
#pragma unroll
    for (int i = 0; i < RUN; i++) {
      logits[r].at[i] = counts && p.has_gate ? gate.at[i] + bias.at[i] : fixed_logit;
      values[r].at[i] = counts ? x.at[i] : 0;
    }
  }
#pragma unroll
  for (int i = 0; i < RUN; i++) {
    float max_logit = logits[0].at[i];
#pragma unroll
    for (int r = 1; r < BATCH; r++)
      max_logit = fmaxf(max_logit, logits[r].at[i]);
    channels[i].raise_to(max_logit);
#pragma unroll
    for (int r = 0; r < BATCH; r++)
      channels[i].add({logits[r].at[i], 1, values[r].at[i]});
  }
}

/* Leaves the pooled entry and the sums of its squares in shared memory. */
template <fm_dtype TYPE>
FM_DEVICE void pool(const fm_compress_problem &p, const division &by, const scratch &shared,
                    fm_compress_entry entry) {
  for (int j = thread_index(); j < p.span; j += (int)blockDim.x)
    shared.rows[j] = fm_compress_row_of(&p, entry, j);
  __syncthreads();

  const int team = thread_index() / by.team_size;
  const int member = thread_index() % by.team_size;
  const auto part = [&](int of, int i) -> softmax & {
    return shared.parts[((of - 1) * RUN + i) * by.team_size + member];
  };
  softmax channels[RUN];
#pragma unroll
  for (softmax &channel : channels)
    channel = {-FLT_MAX, 0, 0};
  if (member * RUN < p.dim)
#pragma unroll 1
    for (int start = team * BATCH; start < p.span; start += by.teams * BATCH)
      add_rows<TYPE>(p, shared.rows, start, member * RUN, channels);
  if (team > 0)
#pragma unroll
    for (int i = 0; i < RUN; i++)
      part(team, i) = channels[i];
  __syncthreads();

  if (team == 0) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < RUN; i++) {
#pragma unroll 1
      for (int other = 1; other < by.teams; other++) {
        channels[i].raise_to(part(other, i).max_logit);
        channels[i].add(part(other, i));
      }
      const float pooled = channels[i].exp_sum == 0 ? 0 : channels[i].sum / channels[i].exp_sum;
      shared.pooled[member * RUN + i] = pooled;
      squares = fmaf(pooled, pooled, squares);
    }
    squares = fm_warp_reduce(squares, fm_plus{});
    if (fm_lane() == 0)
      shared.squares[fm_warp_index()] = squares;
  }
  __syncthreads();
}

/* Element d of the entry, given the reciprocal of its root mean square. */
FM_DEVICE float finish(const fm_compress_problem &p, const float *pooled, float r, int angles,
                       int d) {
  const auto normalized = [&](int at) {
    return fm_rounded_product(pooled[at] * r, fm_compress_weight(&p, at));
  };
  const int turned = d - (p.dim - p.rope_dim);
  if (turned < 0)
    return normalized(d);
  const float cosine = fm_float_or(&p.cos, angles, turned / 2, 1);
  const float sine = fm_float_or(&p.sin, angles, turned / 2, 0);
  const bool second = turned % 2;
  return fmaf(normalized(d), cosine,
              fm_rounded_product(normalized(second ? d - 1 : d + 1), second ? sine : -sine));
}

/* For the first team. */
FM_DEVICE void write_entry(const fm_compress_problem &p, const division &by, const scratch &shared,
                           fm_compress_entry entry) {
  float squares = 0;
  for (int warp = 0; warp < by.team_size / FM_WARP_SIZE; warp++)
    squares += shared.squares[warp];
  const float r = fm_compress_factor(&p, squares);
  const int angles = fm_compress_angles(&p, entry);
  const int first = thread_index() * RUN;
  run_of_floats x;
#pragma unroll
  for (int i = 0; i < RUN; i++)
    x.at[i] = first + i >= p.dim ? 0
              : angles < 0       ? NAN
                                 : finish(p, shared.pooled, r, angles, first + i);
  if (!p.matrix.data) {
    fm_kv_store_run(p.cache, fm_kv_row_of(p.cache, entry.slot), first, x);
    return;
  }
  fm_packet<RUN, uint32_t> words;
#pragma unroll
  for (int i = 0; i < RUN; i++)
    words.word[i] = fm_bits_of(x.at[i]);
  words.store((uint32_t *)fm_at(&p.matrix, entry.slot, 0) + first, p.dim - first);
}

/* By the whole CTA, in units of two bytes whatever the dtype. */
FM_DEVICE void save_row(const fm_compress_problem &p, int t) {
  uint16_t *to = (uint16_t *)fm_compress_saved_row(&p, t);
  if (!to)
    return;
  using packet = fm_packet<4, uint16_t>;
  constexpr int EACH = sizeof(packet) / sizeof(uint16_t);
  const int count = p.columns * p.x.element_size / (int)sizeof(uint16_t);
  for (int i = thread_index() * EACH; i < count; i += (int)blockDim.x * EACH) {
    const packet x = packet::load((const uint16_t *)fm_at(&p.x, t, 0) + i, count - i);
    const packet gate = packet::load((const uint16_t *)fm_at(&p.gate, t, 0) + i, count - i);
    x.store(to + i, count - i);
    gate.store(to + count + i, count - i);
  }
}

template <fm_dtype TYPE>
__global__ __launch_bounds__(MOST_THREADS) void compress(const fm_compress_problem p,
                                                         const division by) {
  const scratch shared(p, by);
  const int start = (int)blockIdx.x * by.tokens;
  const int count = min(by.tokens, p.tokens - start);
  /* Every warp finds the same tokens, so that all meet at the barriers. */
  const fm_lane_mask closing =
      fm_ballot(fm_lane() < count && fm_compress_entry_at(&p, start + fm_lane()).slot >= 0);
#pragma unroll 1
  for (int i = 0; i < count; i++) {
    if (by.saves)
      save_row(p, start + i);
    if (!(closing >> i & 1))
      continue;
    const fm_compress_entry entry = fm_compress_entry_at(&p, start + i);
    pool<TYPE>(p, by, shared, entry);
    if (thread_index() < by.team_size)
      write_entry(p, by, shared, entry);
  }
}

__global__ __launch_bounds__(SAVING_THREADS) void save_rows(const fm_compress_problem p) {
  save_row(p, (int)blockIdx.x);
}

bool has_whole_runs(const fm_compress_problem &p) {
  const int64_t bytes = RUN * p.x.element_size;
  return p.dim % RUN == 0 && (p.bias.dtype == FM_F32 || !p.bias.data) &&
         fm_rows_aligned(&p.bias, 1, RUN * sizeof(float)) && fm_rows_aligned(&p.x, 1, bytes) &&
         fm_rows_aligned(&p.gate, 1, bytes) && fm_rows_aligned(&p.state, 2, bytes);
}

division divide(const fm_compress_problem &p, const fm_exec *exec) {
  const int team_size = (int)fm_round_up(fm_ceil_div(p.dim, RUN), FM_WARP_SIZE);
  const int teams = (int)fm_clamp(p.span / (2 * BATCH), 1, MOST_THREADS / team_size);
  const int64_t filling = (int64_t)2 * exec->num_sms * (MOST_THREADS / (teams * team_size));
  const int tokens = (int)fm_min(fm_ceil_div(p.tokens, filling), fm_min(p.ratio, FM_WARP_SIZE));
  /* A ring that holds both what a sequence reads and what it brings needs no order between them. */
  const int64_t longest = p.batch.sequences.data ? p.tokens : p.batch.queries_per_sequence;
  return {team_size, teams, tokens, p.state.data && p.span - 1 + longest <= p.ring};
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_compress_problem &p = *(const fm_compress_problem *)problem;
  const division by = divide(p, exec);
  const auto kernel = !has_whole_runs(p)     ? compress<FM_DTYPE_NONE>
                      : p.x.dtype == FM_F32  ? compress<FM_F32>
                      : p.x.dtype == FM_BF16 ? compress<FM_BF16>
                                             : compress<FM_F16>;
  const dim3 blocks((unsigned)fm_ceil_div(p.tokens, by.tokens));
  FM_TRY(fm_launch(kernel, {blocks, by.teams * by.team_size, scratch::bytes(p, by)}, exec, p, by));
  if (!p.state.data || by.saves)
    return FM_OK;
  return fm_launch(save_rows, {dim3((unsigned)p.tokens), SAVING_THREADS, 0}, exec, p);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_compress_gpu = {"compress.gpu", FM_BACKEND_GPU, nullptr, nullptr,
                                                run};
