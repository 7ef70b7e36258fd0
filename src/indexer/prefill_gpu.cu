/* The indexer on any GPU, for many queries of the models' shapes. Each warp of a CTA keeps one
 * whole query in registers, as MMA fragments. Tiles of 64 keys are double-buffered in shared
 * memory, so the next tile's loads overlap the MMAs. Bound by the tensor cores.
 *
 * It sums in the same order as indexer/tiles.cuh, so both kernels give the same bits. */
#include "indexer/prefill_gpu.cuh"

#include "gpu/convert.cuh"
#include "gpu/lanes.cuh"
#include "gpu/stage.cuh"

namespace {

/* With warps of 32, two CTAs share an SM, and one multiplies while the other updates its lists. */
constexpr int CTAS_PER_SM = 64 / FM_WARP_SIZE;
constexpr int QUERIES = 8 / CTAS_PER_SM;
constexpr int MIN_QUERIES = 4; /* fewer leave too many warps idle */
constexpr int THREADS = QUERIES * FM_WARP_SIZE;
constexpr int KEYS = 64, MAX_HEADS = KEYS, DIMS = 128;
constexpr int SPAN = 4 * KEYS; /* consecutive keys in a step of the walk */
constexpr int DIM_TILES = DIMS / FM_TILE;
constexpr int PITCH = DIMS + FM_TILE_PADDING;
constexpr int VECTOR = 8; /* elements in one load */

struct shared_layout {
  uint16_t stages[2][KEYS * PITCH]; /* also q, on its way to the registers */
  fm_tile_row_parts sums[QUERIES][KEYS];
  alignas(16) float weights[QUERIES][MAX_HEADS];
  fm_select_scratch scratch;
  uint64_t thresholds[QUERIES];
  int32_t counts[QUERIES];
};
static_assert(sizeof(shared_layout) <= FM_PORTABLE_SHARED_BYTES);

/* A thread's share of KEYS rows. */
template <fm_dtype TYPE> struct fetched_rows {
  using element = std::conditional_t<TYPE == FM_E4M3, uint8_t, uint16_t>;
  using packet = fm_packet<VECTOR * sizeof(element) / 4, element>;
  static constexpr int LANES = 8; /* that share a row */
  static constexpr int ROW_STEP = THREADS / LANES, DOWN = KEYS / ROW_STEP,
                       ACROSS = DIMS / LANES / VECTOR;

  packet packets[DOWN][ACROSS];

  FM_DEVICE int row() { return (int)(threadIdx.x / LANES); }
  FM_DEVICE int column() { return (int)(threadIdx.x % LANES) * VECTOR; }

  /* Zeros past `rows` and past `dim`. */
  __device__ __forceinline__ void fetch(const void *data, int64_t offset, int64_t stride, int rows,
                                        int dim) {
    const element *from = (const element *)data + offset + (row() * stride + column());
    const auto load = [&](bool whole) {
#pragma unroll
      for (int i = 0; i < DOWN; i++)
#pragma unroll
        for (int j = 0, at = 0; j < ACROSS; j++, at += LANES * VECTOR)
          packets[i][j] =
              whole || (row() + i * ROW_STEP < rows && column() + at < dim)
                  ? packet::template load<true>(from + i * ROW_STEP * stride + at, VECTOR)
                  : packet{};
    };
    if (rows >= KEYS && dim == DIMS)
      load(true);
    else
      load(false);
  }

  __device__ __forceinline__ void store_shared(uint16_t *stage) const {
#pragma unroll
    for (int i = 0; i < DOWN; i++)
#pragma unroll
      for (int j = 0; j < ACROSS; j++) {
        uint16_t *to = &stage[(row() + i * ROW_STEP) * PITCH + column() + j * LANES * VECTOR];
        const packet &run = packets[i][j];
        if constexpr (TYPE == FM_E4M3)
          fm_widen_e4m3<FM_F16>(run.word[0], run.word[1]).template store<true>(to, VECTOR);
        else
          run.template store<true>(to, VECTOR);
      }
  }
};

template <fm_dtype TYPE, int HEAD_TILES> struct query_fragments {
  fm_mma_fragment q[HEAD_TILES][DIM_TILES] = {};
  fm_mma_accumulator weights[HEAD_TILES];

  FM_DEVICE float weight_of(int h, int v) {
    return fm_shared<shared_layout>().weights[fm_warp_index()][h * FM_TILE + fm_tile_column(v)];
  }

  /* Called by the whole CTA, for its `count` queries from `first` on. Ends with a barrier. */
  __device__ __forceinline__ query_fragments(const fm_indexer_problem &p, int first, int count,
                                             shared_layout &shared) {
    const int warp = fm_warp_index();
    for (int head = fm_lane(); head < HEAD_TILES * FM_TILE; head += FM_WARP_SIZE)
      shared.weights[warp][head] =
          warp < count && head < p.heads ? fm_indexer_weight(&p, first + warp, head) : 0;
#pragma unroll 1
    for (int i = 0; i < count; i++) {
      fetched_rows<TYPE> heads;
      heads.fetch(p.q.data, (first + i) * p.q.stride[0], p.q.stride[1], p.heads, p.dim);
      heads.store_shared(shared.stages[i % 2]);
      __syncthreads();
      if (i == warp)
#pragma unroll
        for (int at = 0; at < HEAD_TILES * DIM_TILES; at++)
          q[at / DIM_TILES][at % DIM_TILES] = fm_tile_load_right(
              &shared.stages[i % 2][(at / DIM_TILES * PITCH + at % DIM_TILES) * FM_TILE], PITCH);
    }
#pragma unroll
    for (int h = 0; h < HEAD_TILES; h++)
#pragma unroll
      for (int v = 0; v < FM_TILE_VALUES; v++)
        weights[h].value[v] = weight_of(h, v);
    __syncthreads();
  }

  __device__ __forceinline__ void sum_heads(const uint16_t *keys, fm_tile_row_parts *totals) const {
    fm_mma_accumulator acc[HEAD_TILES] = {};
#pragma unroll
    for (int d = 0; d < DIM_TILES; d++) {
      const fm_mma_fragment left = fm_tile_load_left(&keys[d * FM_TILE], PITCH);
#pragma unroll
      for (int h = 0; h < HEAD_TILES; h++)
        fm_mma<FM_OPERAND_TYPE<TYPE>>(acc[h], left, q[h][d]);
    }
    fm_mma_accumulator sums = {};
#pragma unroll
    for (int h = 0; h < HEAD_TILES; h++)
#pragma unroll
      for (int v = 0; v < FM_TILE_VALUES; v++)
        sums.value[v] = fmaf(FM_SHORT_OF_REGISTERS ? weight_of(h, v) : weights[h].value[v],
                             fm_relu(acc[h].value[v]), sums.value[v]);
    fm_tile_store_row_parts(sums, totals);
  }
};

/* Where a warp's scores go: to its query's row, or those that pass a threshold to its list. */
struct epilogue {
  fm_range range;
  void *to;
  int count;

  __device__ __forceinline__ void put(bool selects, fm_score_filter filter, int key, float score) {
    const bool seen = fm_in_range(range, key);
    const bool wanted = seen & filter.passes(score);
    const fm_lane_mask passing = fm_ballot(wanted);
    fm_candidate *entry = (fm_candidate *)to + (uint32_t)(count + fm_lanes_before(passing));
    if (wanted & selects)
      *entry = {score, key};
    if (wanted & !selects)
      ((float *)to)[(uint32_t)key] = score;
    count += fm_count_lanes(passing);
  }
};

template <fm_dtype TYPE, int HEAD_TILES> struct scorer {
  const fm_indexer_problem &p;
  const fm_indexer_pass &pass;
  shared_layout &shared = fm_shared<shared_layout>();
  const int first_query = fm_cta_first_query(pass, QUERIES);
  const int query = first_query + fm_warp_index();
  const fm_range lane_range = fm_pass_range(p, pass, first_query + fm_lane() % QUERIES);
  fm_key_walk<SPAN> walk = {};

  /* The next span that any of the queries sees, or -1. */
  __device__ __forceinline__ int next_span() {
    for (;;)
      if (const int first_key = walk.next();
          first_key < 0 || fm_warp_any(fm_meets_range(lane_range, first_key, SPAN)))
        return first_key;
  }

  __device__ __forceinline__ fetched_rows<TYPE> fetch_keys(int first_key) const {
    fetched_rows<TYPE> keys;
    keys.fetch(p.k.data, first_key * p.k.stride[0], p.k.stride[0],
               first_key < 0 ? 0 : p.keys - first_key, p.dim);
    return keys;
  }

  /* Each warp scores its own query. */
  __device__ __forceinline__ void score_tile(const query_fragments<TYPE, HEAD_TILES> &own,
                                             const uint16_t *stage, int first_key,
                                             epilogue &out) const {
    constexpr int OWN = KEYS / FM_WARP_SIZE;
    const int own_key = first_key + fm_lane();
    const float *scale = (const float *)p.k_scale.data + own_key * p.k_scale.stride[0];
    const bool in_f32 = p.k_scale.dtype == FM_F32;
    float scales[OWN];
#pragma unroll
    for (int i = 0; i < OWN; i++)
      scales[i] = p.k_scale.element_size == 2 && own_key + i * FM_WARP_SIZE < p.keys
                      ? fm_float_or(&p.k_scale, own_key + i * FM_WARP_SIZE, 0, 1)
                      : 1;
#pragma unroll
    for (int i = 0; i < OWN; i++, scale += FM_WARP_SIZE * p.k_scale.stride[0])
      if (in_f32 && own_key + i * FM_WARP_SIZE < p.keys)
        scales[i] = *scale;
    const fm_score_filter filter(shared.thresholds[fm_warp_index()], first_key);
    fm_tile_row_parts *sums = shared.sums[fm_warp_index()];
    [[maybe_unused]] constexpr int UNROLL = FM_SHORT_OF_REGISTERS ? 1 : KEYS / FM_TILE;
#pragma unroll UNROLL
    for (int key = 0; key < KEYS; key += FM_TILE)
      own.sum_heads(&stage[key * PITCH], &sums[key]);
    fm_warp_sync();
#pragma unroll
    for (int i = 0; i < OWN; i++)
      out.put(pass.entries, filter, own_key + i * FM_WARP_SIZE,
              fm_scaled_score(fm_tile_row_parts(sums[fm_lane() + i * FM_WARP_SIZE]).total(),
                              scales[i]));
  }

  __device__ __forceinline__ bool is_full(int count) const {
    return pass.entries && count + SPAN > pass.capacity;
  }

  /* Returns the span at which a list was full, or -1. Ends with a barrier. */
  __device__ __forceinline__ int score_from(int first_key) {
    const query_fragments<TYPE, HEAD_TILES> own(p, first_query,
                                                min(pass.end_query - first_query, QUERIES), shared);
    epilogue out = {fm_pass_range(p, pass, query),
                    pass.entries ? fm_list_of(pass, query) : fm_at(&p.scores, query, 0),
                    shared.counts[fm_warp_index()]};
    fetch_keys(first_key).store_shared(shared.stages[0]);
#pragma unroll 1
    while (!__syncthreads_or(is_full(out.count)) && first_key >= 0)
#pragma unroll 1
      for (int step = 0; step < SPAN / KEYS; step++) {
        const bool is_last = step == SPAN / KEYS - 1;
        const int following = is_last ? next_span() : first_key + KEYS;
        const fetched_rows<TYPE> keys = fetch_keys(following);
        if constexpr (FM_SHORT_OF_REGISTERS)
          keys.store_shared(shared.stages[~step & 1]);
        if (fm_meets_range(out.range, first_key, KEYS))
          score_tile(own, shared.stages[step & 1], first_key, out);
        if constexpr (!FM_SHORT_OF_REGISTERS)
          keys.store_shared(shared.stages[~step & 1]);
        first_key = following;
        if (!is_last)
          __syncthreads();
      }
    if (fm_lane() == 0)
      shared.counts[fm_warp_index()] = out.count;
    __syncthreads();
    return first_key;
  }

  /* Compaction needs the registers, so q is reloaded after it. Nearly full lists are compacted too,
   * or each would stall the CTA in turn. */
  __device__ __forceinline__ void compact_lists() const {
    const int k = fm_indexer_max_selected(&p);
#pragma unroll 1
    for (int row = 0; row < QUERIES; row++)
      if (is_full(shared.counts[row] + FM_LIST_HEADROOM / 4))
        fm_compact_candidates(fm_cta<THREADS>{}, fm_list_of(pass, first_query + row),
                              &shared.counts[row], &shared.thresholds[row], k, shared.scratch);
  }
};

template <fm_dtype TYPE, int HEAD_TILES>
__global__ __launch_bounds__(THREADS) void score(const __grid_constant__ fm_indexer_problem p,
                                                 const __grid_constant__ fm_indexer_pass pass) {
  scorer<TYPE, HEAD_TILES> cta = {p, pass};
  if (fm_lane() == 0) {
    cta.shared.thresholds[fm_warp_index()] = 0;
    cta.shared.counts[fm_warp_index()] = 0;
  }
  if (!pass.entries && !p.keep_outside)
    fm_fill_outside(p, cta.first_query, QUERIES);
  cta.walk.start(cta.lane_range);
  for (int key = cta.next_span(); key >= 0 && (key = cta.score_from(key)) >= 0;)
    cta.compact_lists();
  if (pass.entries && fm_lane() == 0 && cta.query < pass.end_query)
    pass.counts[fm_list_index(pass, cta.query)] = cta.shared.counts[fm_warp_index()];
}

int head_tiles(const fm_indexer_problem &p) { return (int)fm_ceil_div(p.heads, FM_TILE); }

fm_status launch(const fm_indexer_problem &p, const fm_indexer_pass &pass, dim3 grid,
                 const fm_exec *exec) {
  const auto of_fp8 = head_tiles(p) == 2 ? score<FM_E4M3, 2> : score<FM_E4M3, 4>;
  const auto of_bf16 = head_tiles(p) == 2 ? score<FM_BF16, 2> : score<FM_BF16, 4>;
  return fm_launch(p.q.dtype == FM_E4M3 ? of_fp8 : of_bf16, {grid, THREADS, sizeof(shared_layout)},
                   exec, p, pass);
}

} // namespace

FM_HOST_DATA const fm_indexer_tiling fm_prefill_tiling = {QUERIES, CTAS_PER_SM, launch};

bool fm_suits_prefill_tiling(const fm_indexer_problem &p) {
  const int64_t vector_bytes = VECTOR * p.q.element_size;
  return p.queries >= MIN_QUERIES && (head_tiles(p) == 2 || head_tiles(p) == 4) && p.dim <= DIMS &&
         p.dim % VECTOR == 0 && fm_rows_aligned(&p.q, 2, vector_bytes) &&
         fm_rows_aligned(&p.k, 1, vector_bytes);
}
