/* The indexer on any GPU, for many queries of the models' shapes. Each warp of a CTA keeps one
 * whole query in registers, as MMA fragments. Tiles of 64 keys are double-buffered in shared
 * memory. A turn of the loop has no branch, so that loading the next tile and writing the last
 * one's scores fill the gaps between this one's MMAs. Bound by the tensor cores.
 *
 * It sums in the same order as indexer/tiles.cuh, so both kernels give the same bits. */
#include "indexer/prefill_gpu.cuh"

#include "gpu/async_copy.cuh"
#include "gpu/convert.cuh"
#include "gpu/lanes.cuh"
#include "indexer/tiles.cuh"

namespace {

using fm_indexer_tiles::add_dots, fm_indexer_tiles::true_sum;
using fm_indexer_tiles::AS_CODES, fm_indexer_tiles::TERMS_PER_ELEMENT;

/* With warps of 32, two CTAs share an SM, and one multiplies while the other updates its lists. */
constexpr int CTAS_PER_SM = 64 / FM_WARP_SIZE;
constexpr int QUERIES = 8 / CTAS_PER_SM;
constexpr int MIN_QUERIES = 4; /* fewer leave too many warps idle */
constexpr int THREADS = QUERIES * FM_WARP_SIZE;
constexpr int KEYS = 64, MAX_HEADS = KEYS, DIMS = 128;
constexpr int SPAN = 4 * KEYS; /* consecutive keys in a step of the walk */
constexpr int PITCH = DIMS + FM_TILE_PADDING;
constexpr int OWN_KEYS = KEYS / FM_WARP_SIZE; /* of a tile, whose scores a lane writes */

struct shared_layout {
  uint16_t stages[2][KEYS * PITCH]; /* also q, on its way to the registers */
  fm_tile_row_parts sums[QUERIES][KEYS];
  alignas(16) float weights[QUERIES][MAX_HEADS];
  fm_select_scratch scratch;
  uint64_t thresholds[QUERIES];
  int32_t counts[QUERIES];
};
static_assert(sizeof(shared_layout) <= FM_PORTABLE_SHARED_BYTES);

/* A thread's share of KEYS rows on their way to a stage. They are copied, unless they have to be
 * widened. */
template <fm_dtype TYPE> class row_loader {
  static constexpr bool WIDENS = TYPE == FM_E4M3 && !AS_CODES<TYPE>;
  using element = std::conditional_t<TYPE == FM_E4M3, uint8_t, uint16_t>;
  static constexpr int VECTOR = AS_CODES<TYPE> ? 16 : 8; /* elements in one load */
  static constexpr int LANES = 8;                        /* that share a row */
  static constexpr int ROW_STEP = THREADS / LANES, DOWN = KEYS / ROW_STEP,
                       ACROSS = DIMS / LANES / VECTOR;

  fm_packet<2, uint8_t> narrow[DOWN][ACROSS] = {};
  fm_copy_group<DOWN * ACROSS> copies;

  FM_DEVICE int row(int i) { return (int)(threadIdx.x / LANES) + i * ROW_STEP; }
  FM_DEVICE int column(int j) { return ((int)(threadIdx.x % LANES) + j * LANES) * VECTOR; }
  FM_DEVICE uint16_t *place(uint16_t *stage, int i, int j) {
    return &stage[row(i) * PITCH + column(j) / TERMS_PER_ELEMENT<TYPE>];
  }

public:
  /* Zeros past `dim`. Past `rows` too, or what an earlier call left there. */
  __device__ __forceinline__ void start(uint16_t *stage, const void *data, int64_t offset,
                                        int64_t stride, int rows, int dim) {
    const element *from = (const element *)data + offset + (row(0) * stride + column(0));
#pragma unroll
    for (int i = 0; i < DOWN; i++, from += ROW_STEP * stride)
#pragma unroll
      for (int j = 0; j < ACROSS; j++) {
        const bool wanted = row(i) < rows && column(j) < dim;
        if constexpr (!WIDENS)
          copies.start(i * ACROSS + j, place(stage, i, j), from + j * LANES * VECTOR, wanted);
        else if (wanted)
          narrow[i][j] = narrow[i][j].template load<true>(from + j * LANES * VECTOR, VECTOR);
        else if (FM_SHORT_OF_REGISTERS) /* so that they are free between calls */
          narrow[i][j] = {};
      }
  }

  /* The next barrier shows the rows to all. */
  __device__ __forceinline__ void finish([[maybe_unused]] uint16_t *stage) {
    if constexpr (WIDENS) {
#pragma unroll
      for (int i = 0; i < DOWN; i++)
#pragma unroll
        for (int j = 0; j < ACROSS; j++)
          fm_widen_e4m3<FM_F16>(narrow[i][j].word[0], narrow[i][j].word[1])
              .template store<true>(place(stage, i, j), VECTOR);
    } else {
      AS_CODES<TYPE> ? copies.commit_e4m3() : copies.commit();
      fm_wait_for_copies(0);
    }
  }
};

template <fm_dtype TYPE, int HEAD_TILES> struct query_fragments {
  static constexpr int DIM_TILES = DIMS / TERMS_PER_ELEMENT<TYPE> / FM_TILE;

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
      row_loader<TYPE> heads;
      heads.start(shared.stages[i % 2], p.q.data, (first + i) * p.q.stride[0], p.q.stride[1],
                  p.heads, p.dim);
      heads.finish(shared.stages[i % 2]);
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

  /* For 16 keys, as rows that are still to be summed. */
  __device__ __forceinline__ fm_mma_accumulator sum_heads(const uint16_t *keys) const {
    fm_mma_accumulator acc[HEAD_TILES] = {};
#pragma unroll
    for (int d = 0; d < DIM_TILES; d++) {
      const fm_mma_fragment left = fm_tile_load_left(&keys[d * FM_TILE], PITCH);
#pragma unroll
      for (int h = 0; h < HEAD_TILES; h++)
        add_dots<TYPE>(acc[h], left, q[h][d]);
    }
    fm_mma_accumulator sums = {};
#pragma unroll
    for (int h = 0; h < HEAD_TILES; h++)
#pragma unroll
      for (int v = 0; v < FM_TILE_VALUES; v++)
        sums.value[v] = fmaf(FM_SHORT_OF_REGISTERS ? weight_of(h, v) : weights[h].value[v],
                             fm_relu(acc[h].value[v]), sums.value[v]);
#pragma unroll
    for (float &sum : sums.value)
      sum = true_sum<TYPE>(sum);
    return sums;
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

/* A tile whose sums are in shared memory, with the scales of the lane's keys as they are stored.
 * Each size has a register of its own, so that no load waits for the other. */
struct summed_tile {
  int first_key = -KEYS;
  uint32_t words[OWN_KEYS] = {}, halves[OWN_KEYS] = {};

  __device__ __forceinline__ void fetch(int first, const fm_view &scales, int keys) {
    first_key = first;
#pragma unroll
    for (int i = 0; i < OWN_KEYS; i++) {
      const int key = first_key + fm_lane() + i * FM_WARP_SIZE;
      const char *at = (const char *)scales.data + key * (scales.stride[0] * scales.element_size);
      if ((scales.element_size == 4) & (key < keys))
        words[i] = *(const uint32_t *)at;
      if ((scales.element_size == 2) & (key < keys))
        halves[i] = *(const uint16_t *)at;
    }
  }

  __device__ __forceinline__ float scale(fm_dtype dtype, int i) const {
    const uint32_t absent = dtype == FM_DTYPE_NONE ? fm_bits_of(1) : 0;
    const float shifted = fm_float_of(words[i] | halves[i] << 16 | absent);
    return dtype == FM_F16 ? fm_widen_f16((uint16_t)halves[i]) : shifted;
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

  /* None if `first_key` is negative. */
  __device__ __forceinline__ void start_keys(row_loader<TYPE> &keys, int first_key,
                                             int stage) const {
    keys.start(shared.stages[stage], p.k.data, first_key * p.k.stride[0], p.k.stride[0],
               first_key < 0 ? 0 : p.keys - first_key, p.dim);
  }

  /* Each warp has its own query. */
  __device__ __forceinline__ void write_scores(const summed_tile &tile, epilogue &out) const {
    const fm_score_filter filter(shared.thresholds[fm_warp_index()], tile.first_key);
#pragma unroll
    for (int i = 0, key = fm_lane(); i < OWN_KEYS; i++, key += FM_WARP_SIZE)
      out.put(pass.entries, filter, tile.first_key + key,
              fm_scaled_score(fm_tile_row_parts(shared.sums[fm_warp_index()][key]).total(),
                              tile.scale(p.k_scale.dtype, i)));
  }

  /* Writes the last tile's scores, and makes this one the last. Sums are stored 16 keys late, since
   * no load from shared memory can pass a store. */
  __device__ __forceinline__ void score_tile(const query_fragments<TYPE, HEAD_TILES> &own,
                                             const uint16_t *stage, int first_key,
                                             summed_tile &last, epilogue &out) const {
    fm_tile_row_parts *totals = shared.sums[fm_warp_index()];
    if constexpr (FM_SHORT_OF_REGISTERS) { /* then nothing overlaps */
      write_scores(last, out);
      last.fetch(first_key, p.k_scale, p.keys);
      fm_warp_sync();
#pragma unroll 1
      for (int key = 0; key < KEYS; key += FM_TILE)
        fm_tile_store_row_parts(own.sum_heads(&stage[key * PITCH]), &totals[key]);
      return;
    }
    fm_mma_accumulator sums = own.sum_heads(stage);
    write_scores(last, out);
    last.fetch(first_key, p.k_scale, p.keys);
#pragma unroll
    for (int key = FM_TILE; key < KEYS; key += FM_TILE) {
      const fm_mma_accumulator next = own.sum_heads(&stage[key * PITCH]);
      if (key == FM_TILE)
        fm_warp_sync();
      fm_tile_store_row_parts(sums, &totals[key - FM_TILE]);
      sums = next;
    }
    fm_tile_store_row_parts(sums, &totals[KEYS - FM_TILE]);
  }

  /* A tile's scores are written a turn late. */
  __device__ __forceinline__ bool is_full(int count) const {
    return pass.entries && count + KEYS + SPAN > pass.capacity;
  }

  /* Returns the span at which a list was full, or -1. Ends with a barrier. */
  __device__ __forceinline__ int score_from(int first_key) {
    const query_fragments<TYPE, HEAD_TILES> own(p, first_query,
                                                min(pass.end_query - first_query, QUERIES), shared);
    epilogue out = {fm_pass_range(p, pass, query),
                    pass.entries ? fm_list_of(pass, query) : fm_at(&p.scores, query, 0),
                    shared.counts[fm_warp_index()]};
    const int end = (int)fm_warp_max(lane_range.end);
    row_loader<TYPE> keys;
    summed_tile last;
    int stage = 0;
    start_keys(keys, first_key, stage);
    keys.finish(shared.stages[stage]);
#pragma unroll 1
    while (!__syncthreads_or(is_full(out.count)) && first_key >= 0) {
      const int stop = min(first_key + SPAN, end);
      const int following = next_span();
#pragma unroll 1
      for (bool more = true; more; stage ^= 1) {
        more = first_key + KEYS < stop;
        const int next_key = more ? first_key + KEYS : following;
        start_keys(keys, next_key, stage ^ 1);
        if constexpr (FM_SHORT_OF_REGISTERS)
          keys.finish(shared.stages[stage ^ 1]);
        score_tile(own, shared.stages[stage], first_key, last, out);
        first_key = next_key;
        if constexpr (!FM_SHORT_OF_REGISTERS)
          keys.finish(shared.stages[stage ^ 1]);
        if (more)
          __syncthreads();
      }
    }
    write_scores(last, out);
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
  return p.queries >= MIN_QUERIES && (head_tiles(p) == 2 || head_tiles(p) == 4) && p.dim <= DIMS &&
         p.dim * p.q.element_size % FM_COPY_BYTES == 0 && fm_rows_aligned(&p.q, 2, FM_COPY_BYTES) &&
         fm_rows_aligned(&p.k, 1, FM_COPY_BYTES);
}
