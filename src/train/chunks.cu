/* The two GEMMs of the portable backward pass, for grad_q and grad_k. A CTA computes one 64 x 64
 * square of the result. Bound by loading the operands from L2, and by the atomic adds. */
#include "train/chunks.cuh"

namespace {

constexpr int SLAB = 4096;
constexpr int64_t FACTOR_BYTES = 96 << 20, CARRIED_BYTES = 16 << 20, ROW_BYTES = 96 << 20;
/* Without lists, this many queries add up their terms before any atomic addition. */
constexpr int DENSE_SPAN = 16;

__host__ __device__ int span_of(const fm_gradients &p) { return p.lists.listed ? 1 : DENSE_SPAN; }

FM_DEVICE void store_run(const fm_view &to, int64_t t, int h, int d, int dim, float4 x) {
  if (to.dtype == FM_F32)
    fm_packet<4, uint32_t>{{fm_bits_of(x.x), fm_bits_of(x.y), fm_bits_of(x.z), fm_bits_of(x.w)}}
        .store((uint32_t *)fm_at(&to, t, h) + d, dim - d);
  else
    fm_packet<2, uint16_t>{{fm_pack_bf16(x.x, x.y), fm_pack_bf16(x.z, x.w)}}.store(
        (uint16_t *)fm_at(&to, t, h) + d, dim - d);
}

/* The grid runs over squares of dimensions, queries, and squares of heads. */
__global__ __launch_bounds__(FM_SQUARE_THREADS, 4) void find_grad_q(const fm_gradients p,
                                                                    const fm_chunk chunk,
                                                                    float *carried) {
  __shared__ fm_square_shared shared;
  const int query = (int)blockIdx.y;
  const int t = chunk.first_query + query;
  const int first_dim = (int)blockIdx.x * FM_SQUARE;
  const int first_head = (int)blockIdx.z * FM_SQUARE;
  const fm_query_keys own = fm_keys_of(&p.lists, t);
  const int first = max(own.first_column - chunk.first_column, 0) / FM_SQUARE * FM_SQUARE;
  const int end = fm_may_have_keys(own, chunk.first_column, chunk.columns)
                      ? min(own.end_column - chunk.first_column, chunk.columns)
                      : 0;
  fm_square acc;
  acc.add<FM_K_MAJOR, FM_MN_MAJOR>(
      shared, first, end,
      [&](int column) {
        return fm_square_operand(
            [&](int h) {
              return first_head + h < p.heads ? chunk.row(p, 0, query, first_head + h) : nullptr;
            },
            column, chunk.columns);
      },
      [&](int column) {
        return fm_square_operand(
            [&](int j) {
              const int32_t key = fm_key_in(&p.lists, own, chunk.first_column + column + j);
              return fm_row_if(key >= 0, p.k, key, 0);
            },
            first_dim, p.dim);
      });
  const int64_t cta = (blockIdx.y * gridDim.z + blockIdx.z) * gridDim.x + blockIdx.x;
  acc.epilogue(shared, [&](int h, int d, float4 x) {
    float4 *so_far = (float4 *)&carried[(cta * FM_SQUARE + h) * FM_SQUARE + d];
    if (chunk.first_column)
      x = make_float4(x.x + so_far->x, x.y + so_far->y, x.z + so_far->z, x.w + so_far->w);
    if (!chunk.is_last_slab)
      *so_far = x;
    else if (first_head + h < p.heads)
      store_run(p.grad_q, t, first_head + h, first_dim + d, p.dim, x);
  });
}

FM_DEVICE void add_terms(const fm_gradients &p, const fm_chunk &chunk, fm_square_shared &shared,
                         int which, int query, fm_square &acc) {
  const fm_view &rows = which ? p.grad_out : p.q;
  const int dim = which ? p.value_dim : p.dim;
  const int first_dim = (int)blockIdx.x * FM_SQUARE;
  acc.add<FM_MN_MAJOR, FM_MN_MAJOR>(
      shared, 0, first_dim < dim ? p.heads : 0,
      [&](int first) {
        return fm_square_operand(
            [&](int h) {
              return first + h < p.heads ? chunk.row(p, which, query, first + h) : nullptr;
            },
            (int)blockIdx.y * FM_SQUARE, chunk.columns);
      },
      [&](int first) {
        return fm_square_operand(
            [&](int h) {
              return fm_row_if(first + h < p.heads, rows, chunk.first_query + query, first + h);
            },
            first_dim, dim);
      });
}

/* The grid runs over squares of dimensions, squares of columns, and spans of queries. */
template <bool LISTED>
__global__ __launch_bounds__(FM_SQUARE_THREADS, LISTED ? 4 : 3) void find_grad_k(
    const fm_gradients p, const fm_chunk chunk, const fm_key_sums sums, const fm_key_rows rows) {
  constexpr int SPAN = LISTED ? 1 : DENSE_SPAN;
  __shared__ fm_square_shared shared;
  const int first_column = chunk.first_column + (int)blockIdx.y * FM_SQUARE;
  const int first_query = (int)blockIdx.z * SPAN;
  int32_t own_key = -1; /* of column threadIdx.x, in any of the queries */
  fm_square total;
#pragma unroll 1
  for (int i = 0; i < SPAN && first_query + i < chunk.queries; i++) {
    if (!fm_share_keys(shared, p.lists, chunk.first_query + first_query + i, first_column))
      continue;
    own_key = max(own_key, shared.keys[threadIdx.x % FM_SQUARE]);
    fm_square acc;
    add_terms(p, chunk, shared, 0, first_query + i, acc);
    if constexpr (LISTED)
      add_terms(p, chunk, shared, 1, first_query + i, acc);
    /* A factor of 0 would not keep a NaN in q from the other keys. */
    total.for_each([&](int tile, int at, float &value) {
      const float term = acc.tiles[tile].value[at];
      value = LISTED ? term : value + (shared.keys[fm_square::row(at)] < 0 ? 0 : term);
    });
  }
  const int64_t first_entry = ((int64_t)blockIdx.z * gridDim.y + blockIdx.y) * FM_SQUARE;
  if (rows.keys && blockIdx.x == 0 && threadIdx.x < FM_SQUARE)
    rows.keys[first_entry + threadIdx.x] = own_key;
  if (!__syncthreads_or(own_key >= 0))
    return;
  if (threadIdx.x < FM_SQUARE)
    shared.keys[threadIdx.x] = own_key;
  total.epilogue(shared, [&](int j, int column, float4 x) {
    const int d = (int)blockIdx.x * FM_SQUARE + column;
    if (shared.keys[j] < 0 || d >= p.dim)
      return;
    if (rows.keys)
      *(float4 *)(rows.row(first_entry + j) + d) = x;
    else
      fm_accumulate(fm_sums_of_key(&sums, shared.keys[j]) + d, x, p.dim - d);
  });
}

} // namespace

fm_chunk_plan fm_plan_chunks(const fm_gradients &p, fm_arena *arena) {
  const int64_t pitch = fm_round_up(fm_clamp(p.lists.columns, 1, SLAB), FM_SQUARE);
  const int64_t heads = fm_max(p.heads, 1);
  const int kinds = p.value_dim ? 2 : 1;
  const int64_t carried =
      p.lists.columns > SLAB ? fm_round_up(heads, FM_SQUARE) * fm_round_up(p.dim, FM_SQUARE) : 0;
  int64_t queries = fm_min(FACTOR_BYTES / (2 * heads * pitch * kinds), FM_KEY_SUM_CHAIN);
  if (carried)
    queries = fm_min(queries, CARRIED_BYTES / (4 * carried));
  if (p.deterministic)
    queries = fm_min(queries, fm_key_rows_that_fit(ROW_BYTES, p.dim) / pitch * span_of(p));
  queries = fm_max(fm_min(queries, p.lists.queries), 1);

  fm_chunk_plan plan = {};
  plan.largest.queries = (int32_t)queries;
  plan.largest.pitch = (int32_t)pitch;
  for (int i = 0; i < kinds; i++)
    plan.largest.factors[i] = (uint16_t *)fm_arena_take(arena, queries * heads * pitch, 2);
  plan.carried = (float *)fm_arena_take(arena, queries * carried, sizeof(float));
  plan.sums = fm_plan_key_sums(&p, arena);
  if (p.deterministic)
    plan.rows = fm_plan_key_rows(fm_ceil_div(queries, span_of(p)) * pitch, p.dim, arena);
  return plan;
}

fm_status fm_multiply_factors(const fm_gradients &p, const fm_chunk_plan &plan,
                              const fm_chunk &chunk, const fm_exec *exec) {
  const unsigned dim_squares = (unsigned)fm_ceil_div(p.dim, FM_SQUARE);
  fm_grid grid = chunk.factor_grid(p);
  grid.blocks.x = dim_squares;
  FM_TRY(fm_launch(find_grad_q, grid, exec, p, chunk, plan.carried));
  const int64_t spans = fm_ceil_div(chunk.queries, span_of(p));
  grid.blocks = dim3(dim_squares, chunk.columns / FM_SQUARE, (unsigned)spans);
  FM_TRY(fm_launch(p.lists.listed ? find_grad_k<true> : find_grad_k<false>, grid, exec, p, chunk,
                   plan.sums, plan.rows));
  return p.deterministic ? fm_add_key_rows(plan.sums, plan.rows, spans * chunk.columns, exec)
                         : FM_OK;
}
