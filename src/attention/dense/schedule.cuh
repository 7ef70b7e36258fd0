/* Scheduling dense attention over CTAs.
 *
 * A KV head's rows are the pairs of a query and a head of its group, query by query, and each
 * sequence's rows are cut into tiles. A tile costs one unit of work, or with split-KV about one for
 * each step of keys. Each of a KV head's CTAs takes an equal range of all the units, as in
 * stream-K. A tile that spans CTAs leaves partials in the workspace for the combine kernel.
 *
 * The accumulators restart at each epoch of keys, and the epochs are merged, because tensor cores
 * truncate and a longer sum would drift. */
#ifndef FM_ATTENTION_DENSE_SCHEDULE_CUH
#define FM_ATTENTION_DENSE_SCHEDULE_CUH

#include "attention/dense/dense.h"
#include "attention/sink.h"
#include "attention/split_kv.cuh"
#include "core/arena.h"
#include "gpu/split_k.cuh"

constexpr int FM_DENSE_EPOCH = fm_longest_product(FM_BF16);

/* A tile's rows. */
struct fm_dense_rows {
  int32_t first_query;  /* of q */
  int32_t first_member; /* of the group of heads */
  int32_t count;
};

/* The tile that goes on past the end of a CTA's range; no rows if there is none. */
struct fm_dense_span {
  fm_dense_rows rows;
  fm_cta_span ctas;
};

/* How a row's accumulators are scaled: its probabilities are exp(logit - shift), in the kernel's
 * own base, and the accumulators count in units of `unit`. */
struct fm_dense_acc_scale {
  float shift, row_sum, unit;

  /* Merges in an earlier epoch, and returns the factors for this one's accumulators and for that
   * one's. A row that saw no key in one keeps every bit of the other. */
  __device__ __forceinline__ float2 join(fm_dense_acc_scale earlier, float to_log2) {
    const float top = fmaxf(shift, earlier.shift);
    const float kept = shift == top ? 1 : fm_exp2((shift - top) * to_log2);
    const float taken = earlier.shift == top ? 1 : fm_exp2((earlier.shift - top) * to_log2);
    const float2 units = {unit * kept, earlier.unit * taken};
    *this = {top, row_sum * kept + earlier.row_sum * taken, fmaxf(units.x, units.y)};
    return {units.x / unit, units.y / unit};
  }
};

struct fm_dense_work {
  int32_t group; /* Hq / Hkv */
  int32_t tile_rows, step_keys;
  int32_t ctas;
  bool splits;
  int64_t *starts;             /* each sequence's first unit, then the total */
  int64_t *units_per_cta;      /* set by the planning kernel */
  int32_t *q_offsets;          /* see fm_dense_ordered_offsets */
  unsigned long long *counter; /* cleared with the counting, for a kernel that wants one */
  bool is_fixup;         /* only replaces non-finite outputs, and only if the counter is set */
  bool counter_is_final; /* before the fixup launches, so it need not wait to read it */
  int32_t partial_rows;
  float *earlier;       /* [CTA, row, V] and a scale: the epochs so far, if there may be several */
  float *partials;      /* [partial, row, V] */
  fm_row_stats *stats;  /* [partial, row], in base e */
  fm_dense_span *spans; /* [CTA] */

  /* CTAs of one wave should read neighbouring heads of a page with split-KV, and otherwise the same
   * keys, with the last tiles first because a causal mask leaves them most. */
  dim3 grid(const fm_dense_problem &p) const {
    return splits ? dim3(p.kv_heads, ctas) : dim3(ctas, p.kv_heads);
  }
  __device__ __forceinline__ int kv_head() const { return (int)(splits ? blockIdx.x : blockIdx.y); }
  __device__ __forceinline__ int cta() const {
    return splits ? (int)blockIdx.y : ctas - 1 - (int)blockIdx.x;
  }

  fm_dense_problem ordered(fm_dense_problem p) const {
    p.q_offsets = fm_dense_ordered_offsets(&p, q_offsets);
    return p;
  }

  static constexpr int SCALE_FLOATS = 4;
  __device__ __forceinline__ float *earlier_row(int row, int value_dim) const {
    return earlier +
           (((int64_t)kv_head() * ctas + cta()) * partial_rows + row) * (value_dim + SCALE_FLOATS);
  }

  __device__ __forceinline__ int64_t partial_row(int of_cta, bool begins, int row) const {
    return (int64_t)fm_partial_number(kv_head(), ctas, of_cta, begins) * partial_rows + row;
  }

  __device__ __forceinline__ int query_of(fm_dense_rows rows, int row) const {
    return rows.first_query + (int)((uint32_t)(rows.first_member + row) / (uint32_t)group);
  }
  __device__ __forceinline__ int head_of(fm_dense_rows rows, int row) const {
    return kv_head() * group + (int)((uint32_t)(rows.first_member + row) % (uint32_t)group);
  }
};

/* The rows of a key head in an average sequence. */
static inline int64_t fm_dense_usual_rows(const fm_dense_problem &p) {
  return fm_ceil_div((int64_t)p.queries * (p.heads / p.kv_heads), fm_max(p.sequences, 1));
}

/* A fixup pass has at most `resident_ctas`, and no split-KV. */
fm_dense_work fm_plan_dense_work(const fm_dense_problem &p, int tile_rows, int step_keys,
                                 int resident_ctas, bool is_fixup, fm_arena *arena);

/* The fixup pass: the portable kernel, run after one that lets a non-finite value leak through the
 * mask. That one sets the work's counter if any output is not finite. */
fm_dense_work fm_plan_dense_fixup(const fm_dense_problem &p, const fm_exec *exec, fm_arena *arena);
fm_status fm_fix_up_dense(const fm_dense_problem &p, const fm_dense_work &work,
                          const fm_exec *exec);

/* The planning and combine launches. */
fm_status fm_count_dense_work(const fm_dense_problem &p, const fm_dense_work &work,
                              const fm_exec *exec);
fm_status fm_combine_dense_splits(const fm_dense_problem &p, const fm_dense_work &work,
                                  const fm_exec *exec);

/* The units of each of a sequence's tiles. A poor estimate only hurts the load balance. */
FM_DEVICE int fm_dense_tile_cost(const fm_dense_problem &p, const fm_dense_work &work,
                                 const fm_dense_sequence &sequence) {
  const uint32_t keys = (uint32_t)min(sequence.keys, p.window);
  return work.splits ? 1 + (int)((keys + work.step_keys - 1) / (uint32_t)work.step_keys) : 1;
}

/* The last sequence that starts at or before `unit`. The warp narrows the range by its width. */
template <class Unit>
FM_DEVICE int fm_dense_sequence_of(const fm_dense_problem &p, const Unit *starts, Unit unit) {
  int first = 0;
  int count = fm_dense_sequence_count(&p);
  while (count > 1) {
    const int step = (count + FM_WARP_SIZE - 1) / FM_WARP_SIZE;
    const int probe = fm_lane() * step;
    const int skipped = (fm_warp_count(probe < count && starts[first + probe] <= unit) - 1) * step;
    first += skipped;
    count = min(step, count - skipped);
  }
  return first;
}

/* What a CTA has of one tile. */
struct fm_dense_piece {
  fm_dense_sequence sequence;
  fm_dense_rows rows;
  fm_key_range keys; /* begins at a multiple of a step's keys, whatever the tile */
  int units;
  int units_before, units_after; /* that are left to other CTAs */

  /* The piece at the front of the units from `unit` to `end` - 1. */
  __device__ __forceinline__ fm_dense_piece(const fm_dense_problem &p, const fm_dense_work &work,
                                            int64_t unit, int64_t end) {
    const int b = fm_dense_sequence_of(p, work.starts, unit);
    const int64_t offset = unit - work.starts[b];
    sequence = fm_dense_sequence_at(&p, b);
    const int cost = fm_dense_tile_cost(p, work, sequence);
    const int64_t tile = fm_quotient(offset, cost);
    units_before = (int)(offset - tile * cost);
    units = (int)fm_min(cost - units_before, end - unit);
    units_after = cost - units_before - units;

    const int64_t first_row = tile * work.tile_rows;
    const int64_t first = fm_quotient(first_row, work.group);
    rows = {sequence.first_query + (int)first, (int)(first_row - first * work.group),
            (int)fm_min(work.tile_rows, (int64_t)sequence.queries * work.group - first_row)};

    const int first_step = visible(p, work, 0).begin / work.step_keys;
    const int end_key = visible(p, work, rows.count - 1).end;
    const int64_t steps = max((end_key + work.step_keys - 1) / work.step_keys - first_step, 0);
    const auto key_at = [&](int at) {
      return (first_step + (int)fm_quotient(at * steps, cost)) * work.step_keys;
    };
    keys = {key_at(units_before), min(key_at(units_before + units), end_key)};
  }

  __device__ __forceinline__ bool is_whole() const { return units_before == 0 && units_after == 0; }

  __device__ __forceinline__ fm_key_range visible(const fm_dense_problem &p,
                                                  const fm_dense_work &work, int row) const {
    return fm_dense_visible(&p, &sequence, work.query_of(rows, row) - sequence.first_query);
  }
};

/* Stores lse if `stores`, and returns the factor from the row's accumulators to its output. */
FM_DEVICE float fm_dense_finalize(const fm_dense_problem &p, int query, int head, fm_row_stats row,
                                  bool stores) {
  const float lse = row.shift + logf(row.row_sum);
  if (p.lse.data && stores)
    *(float *)fm_at(&p.lse, query, head) = lse;
  return row.row_sum == 0 ? 0 : fm_sink_gate(&p.sink, head, lse) / row.row_sum;
}

#endif
