/* The portable backward pass. It takes a chunk of the queries and a slab of their columns at a
 * time. An operation's own kernel leaves their factors in the workspace, and two GEMMs that both
 * operations share turn those into grad_q and grad_k. */
#ifndef FM_TRAIN_CHUNKS_CUH
#define FM_TRAIN_CHUNKS_CUH

#include "train/key_sums.cuh"
#include "train/square.cuh"

struct fm_chunk {
  int32_t first_query, queries;
  int32_t first_column, columns; /* the second is whole squares */
  bool is_last_slab;
  /* a and p, as [query, head, column]. Only squares that fm_may_have_keys are written. */
  uint16_t *factors[2];
  int32_t pitch;

  /* The grid of an operation's kernel: squares of columns, queries, and squares of heads. */
  fm_grid factor_grid(const fm_gradients &p) const {
    return {dim3(columns / FM_SQUARE, queries, (unsigned)fm_ceil_div(p.heads, FM_SQUARE)),
            FM_SQUARE_THREADS, 0};
  }

  __device__ __forceinline__ uint16_t *row(const fm_gradients &p, int which, int query,
                                           int h) const {
    return factors[which] + ((int64_t)query * p.heads + h) * pitch;
  }
};

/* A CTA of that grid. */
struct fm_factor_cta {
  const fm_gradients &p;
  const fm_chunk &chunk;
  int t = chunk.first_query + (int)blockIdx.y;
  int first_head = (int)blockIdx.z * FM_SQUARE;
  int first_column = chunk.first_column + (int)blockIdx.x * FM_SQUARE;

  /* Fills shared.keys, unless it returns false because the CTA has nothing to do. */
  __device__ __forceinline__ bool find_keys(fm_square_shared &shared) const {
    if (!fm_may_have_keys(fm_keys_of(&p.lists, t), first_column, FM_SQUARE))
      return false;
    fm_share_keys(shared, p.lists, t, first_column);
    return true;
  }

  /* The dot products of x's heads with those keys. */
  __device__ __forceinline__ fm_square dots(fm_square_shared &shared, const fm_view &x,
                                            int dim) const {
    fm_square square;
    square.add_dots(
        shared, dim,
        [&](int h) { return fm_row_if(first_head + h < p.heads, x, t, first_head + h); },
        [&](int j) { return fm_row_if(shared.keys[j] >= 0, p.k, shared.keys[j], 0); });
    return square;
  }

  __device__ __forceinline__ void store(fm_square_shared &shared, int which,
                                        fm_square &factors) const {
    factors.epilogue(shared, [&](int h, int j, float4 x) {
      if (first_head + h < p.heads)
        *(uint2 *)(chunk.row(p, which, (int)blockIdx.y, first_head + h) + blockIdx.x * FM_SQUARE +
                   j) = make_uint2(fm_pack_bf16(x.x, x.y), fm_pack_bf16(x.z, x.w));
    });
  }
};

struct fm_chunk_plan {
  fm_chunk largest;
  fm_key_sums sums;
  fm_key_rows rows; /* if deterministic */
  float *carried;   /* grad_q from one slab to the next */
};

fm_chunk_plan fm_plan_chunks(const fm_gradients &p, fm_arena *arena);
fm_status fm_multiply_factors(const fm_gradients &p, const fm_chunk_plan &plan,
                              const fm_chunk &chunk, const fm_exec *exec);

/* make_factors(chunk) launches the operation's kernel. One slab runs even with no columns. */
template <class MakeFactors>
static fm_status fm_run_chunks(const fm_gradients &p, const fm_chunk_plan &plan,
                               const fm_exec *exec, MakeFactors make_factors) {
  FM_TRY(fm_start_key_sums(&plan.sums, p.accumulate, exec));
  const int32_t columns = (int32_t)fm_round_up(fm_max(p.lists.columns, 1), FM_SQUARE);
  fm_chunk chunk = plan.largest;
  for (; p.heads && chunk.first_query < p.lists.queries; chunk.first_query += chunk.queries) {
    for (chunk.first_column = 0; chunk.first_column < columns; chunk.first_column += chunk.pitch) {
      chunk.queries = (int32_t)fm_min(chunk.queries, p.lists.queries - chunk.first_query);
      chunk.columns = (int32_t)fm_min(chunk.pitch, columns - chunk.first_column);
      chunk.is_last_slab = chunk.first_column + chunk.pitch >= columns;
      FM_TRY(make_factors(chunk));
      FM_TRY(fm_multiply_factors(p, plan, chunk, exec));
    }
    FM_TRY(fm_carry_key_sums_if_due(&plan.sums, chunk.first_query,
                                    chunk.first_query + chunk.queries, exec));
  }
  return fm_finish_key_sums(&plan.sums, exec);
}

#endif
