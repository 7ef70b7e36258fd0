/* The indexer on Hopper. Four warpgroups share a ring of key tiles, the M side of wgmma. Each keeps
 * 128 heads of its own queries in shared memory as the N side, and runs its ReLU and weighted sum
 * while the others multiply. Heads are ordered so that a lane's 32 columns are 32 heads of one
 * query, which leaves little or nothing to sum across lanes. Warp 0 also feeds the ring: a warp
 * for that alone would cost every thread 16 registers. Bound by the tensor cores and by power. */
#include "indexer/lists.cuh"
#include "sm90/copy.cuh"
#include "sm90/wgmma.cuh"

namespace {

constexpr int GROUPS = 4;
constexpr int THREADS = GROUPS * FM_WARPGROUP;
constexpr int COLUMNS = 128;
constexpr int LANE_HEADS = 32;
constexpr int TILE_KEYS = 64;
constexpr int STAGES = 4;

/* What the feeder tells the block about a stage. */
struct alignas(8) command {
  int32_t first_key; /* negative after the last stage */
  int32_t flags;     /* COMPACT_FIRST, and a bit for each query whose range meets the stage */
};
constexpr int32_t COMPACT_FIRST = 1 << 16;

/* LANES neighbouring lanes share a query's heads. */
template <fm_dtype TYPE_, int DIM, int LANES_, bool SELECTS_> struct tiling {
  static constexpr fm_dtype TYPE = TYPE_;
  static constexpr int LANES = LANES_;
  static constexpr bool SELECTS = SELECTS_;
  static constexpr int ROW_BYTES = TYPE == FM_E4M3 ? DIM : 2 * DIM;
  static constexpr int WIDTH = ROW_BYTES < 128 ? ROW_BYTES : 128; /* of a swizzled panel */
  static constexpr int PANELS = ROW_BYTES / WIDTH;
  static constexpr int GROUP_QUERIES = 4 / LANES;
  static constexpr int QUERIES = GROUPS * GROUP_QUERIES;
  static constexpr int STAGE_KEYS = PANELS == 1 ? 256 : 64;
  /* The feeder sees counts that are this many keys behind the stage it loads. */
  static constexpr int UNSEEN_KEYS = STAGES * STAGE_KEYS;
  static_assert(2 * UNSEEN_KEYS <= FM_LIST_HEADROOM);

  struct feeder_state {
    fm_key_walk<STAGE_KEYS, SELECTS> walk;
    fm_ring<STAGES> ring;
    int unchecked_stages; /* that are sure to fit in every list */
  };

  struct shared_layout {
    uint8_t keys[STAGES][PANELS][STAGE_KEYS * WIDTH];
    uint8_t q[GROUPS][PANELS][COLUMNS * WIDTH];
    float k_scales[STAGES][STAGE_KEYS];
    float weights[GROUPS * COLUMNS];
    fm_select_scratch scratch[GROUPS];
    fm_mbarrier full[STAGES], empty[STAGES];
    command commands[STAGES];
    fm_range ranges[QUERIES];
    uint64_t thresholds[QUERIES];
    int32_t counts[QUERIES];
    feeder_state feeder;
  };
  static_assert(sizeof(shared_layout) <= FM_SM90_SHARED_BYTES);
};

/* Warp 0 loads the next stage. It also decides when to compact, so that all warpgroups do so at
 * the same stage, with no barrier between them, and none holds up the ring alone. */
template <class T>
FM_DEVICE void feed(typename T::shared_layout &shared, const CUtensorMap &keys, const fm_indexer_problem &p, int capacity) {
  const int row = fm_lane() % T::QUERIES;
  const fm_range range = shared.ranges[row];
  typename T::feeder_state state = shared.feeder;
  const int slot = fm_uniform(state.ring.slot);
  const int first_key = fm_uniform(state.walk.next());
  const uint32_t rows = __ballot_sync(~0u, first_key >= 0 && fm_meets_range(range, first_key, T::STAGE_KEYS));
  shared.empty[slot].wait(fm_uniform((int)state.ring.parity) ^ 1);
  state.ring.advance();

  if (p.k_scale.data && rows) {
    const int64_t stride = p.k_scale.stride[0];
    const float *from = (const float *)p.k_scale.data + (first_key + fm_lane()) * stride;
#pragma unroll
    for (int key = 0; key < T::STAGE_KEYS; key += FM_WAVE, from += FM_WAVE * stride)
      if (key < p.keys - first_key - fm_lane())
        fm_copy_4(fm_shared_address(&shared.k_scales[slot][key + fm_lane()]), from);
  }
  shared.full[slot].arrive_after_copies();

  bool compact = false;
  if (T::SELECTS && fm_wave_any(--state.unchecked_stages < 0)) {
    compact = fm_wave_any(atomicAdd(&shared.counts[row], 0) + T::UNSEEN_KEYS > capacity);
    state.unchecked_stages = compact ? STAGES - 1 : 0;
  }
  __syncwarp();
  if (fm_elect()) {
    shared.feeder = state;
    shared.commands[slot] = {first_key, (int32_t)(rows % COMPACT_FIRST) | (compact ? COMPACT_FIRST : 0)};
    shared.full[slot].arrive_expecting(rows ? (int)sizeof shared.keys[0] : 0);
    if (rows)
#pragma unroll
      for (int panel = 0; panel < T::PANELS; panel++)
        fm_copy_box(shared.keys[slot][panel], keys, first_key, panel * T::WIDTH, shared.full[slot]);
  }
  __syncwarp();
}

/* Column 8i + 2j + c belongs to lane j of each quad, as its head 2i + c. */
template <class T>
FM_DEVICE void load_q(const fm_indexer_problem &p, typename T::shared_layout &shared,
                      fm_warpgroup group, int first_query, int end_query) {
  constexpr int PIECES = T::ROW_BYTES / 16;
#pragma unroll
  for (int i = 0; i < PIECES; i++) {
    const int column = (i * FM_WARPGROUP + group.thread()) / PIECES;
    const int byte = group.thread() % PIECES * 16;
    const int owner = column % 8 / 2;
    const int query = first_query + owner / T::LANES;
    const int head = owner % T::LANES * LANE_HEADS + column / 8 * 2 + column % 2;
    const bool exists = query < end_query && head < p.heads;
    fm_copy_16(fm_shared_address(shared.q[group.index][byte / T::WIDTH]) +
                   fm_swizzle<T::WIDTH>(column * T::WIDTH + byte % T::WIDTH),
               exists ? (const char *)fm_at(&p.q, query, head) + byte : p.q.data, exists);
  }
}

template <class T>
FM_DEVICE void start_dots(float (&dots)[64], fm_matrix<T::WIDTH> keys, int tile,
                          fm_matrix<T::WIDTH> q) {
  fm_wgmma_begin();
#pragma unroll
  for (int byte = 0; byte < T::ROW_BYTES; byte += 32) {
    const int panel = byte / T::WIDTH;
    const int key_row = panel * T::STAGE_KEYS + tile * TILE_KEYS;
    fm_wgmma_n128<T::TYPE>(dots, keys.at(key_row * T::WIDTH + byte % T::WIDTH),
                           q.at(panel * COLUMNS * T::WIDTH + byte % T::WIDTH), byte > 0);
  }
  fm_wgmma_commit();
}

/* Sums over heads. A lane starts with two keys, 8 apart; if it shares its query, it ends with
 * only the one that its lowest bit names, in sums[0]. */
template <class T>
FM_DEVICE void sum_heads(const float (&dots)[64], const float (&weights)[LANE_HEADS],
                         float (&sums)[2]) {
  float chains[4];
#pragma unroll
  for (int i = 0; i < 64; i++) {
    const float weight = weights[i / 4 * 2 + i % 2];
    chains[i % 4] = i < 4 ? fm_rounded_product(weight, fm_relu(dots[i]))
                          : fmaf(weight, fm_relu(dots[i]), chains[i % 4]);
  }
  sums[0] = chains[0] + chains[1];
  sums[1] = chains[2] + chains[3];
  if constexpr (T::LANES > 1) {
    const bool odd = fm_lane() & 1;
    sums[0] = (odd ? sums[1] : sums[0]) + fm_from_lane_xor(odd ? sums[0] : sums[1], 1);
  }
  if constexpr (T::LANES > 2)
    sums[0] += fm_from_lane_xor(sums[0], 2);
}

template <class T>
FM_DEVICE void compact_lists(const fm_indexer_problem &p, const fm_indexer_pass &pass,
                             typename T::shared_layout &shared, fm_warpgroup group) {
  const int k = fm_indexer_most_selected(&p);
  group.sync();
#pragma unroll 1
  for (int i = 0; i < T::GROUP_QUERIES; i++) {
    const int row = group.index * T::GROUP_QUERIES + i;
    if (fm_uniform(shared.counts[row]) > (k + pass.capacity) / 2)
      fm_compact_candidates(group, fm_list_of(pass, fm_block_first_query(pass, T::QUERIES) + row),
              &shared.counts[row], &shared.thresholds[row], k, shared.scratch[group.index]);
  }
  group.sync();
}

/* A lane's scores in a stage. */
template <class T> struct lane_scores {
  static constexpr int PER_TILE = T::LANES == 1 ? 2 : 1;
  static constexpr int COUNT = PER_TILE * T::STAGE_KEYS / TILE_KEYS;
  float at[COUNT];

  /* How far score i's key is past the lane's first. */
  FM_DEVICE int offset(int i) { return i / PER_TILE * TILE_KEYS + i % PER_TILE * 8; }
};

/* Appends the scores that reach the threshold, with one atomic for each query in the warp. */
template <class T>
FM_DEVICE void append(const lane_scores<T> &scores, int key, fm_range range, fm_score_filter filter,
                      fm_candidate *list, int32_t *count) {
  constexpr int N = lane_scores<T>::COUNT;
  bool passes[N];
#pragma unroll
  for (int i = 0; i < N; i++)
    passes[i] = filter.passes(scores.at[i]) & fm_in_range(range, key + scores.offset(i));
#if APPEND == 1
  uint32_t total = 0;
#pragma unroll
  for (int i = 0; i < N; i++)
    total += passes[i];
  if (total) {
    fm_candidate *to = list + (uint32_t)atomicAdd(count, total);
#pragma unroll
    for (int i = 0; i < N; i++)
      if (passes[i])
        *to++ = {scores.at[i], key + scores.offset(i)};
  }
#else
  const int leader = fm_lane() % 4 & -T::LANES;
  const uint32_t same_query = 0x11111111u * ((1 << T::LANES) - 1) << leader;
  const uint32_t earlier = same_query & ((1u << fm_lane()) - 1);
  uint32_t places[N];
  uint32_t total = 0;
#pragma unroll
  for (int i = 0; i < N; i++) {
    const uint32_t passing = __ballot_sync(~0u, passes[i]);
    places[i] = total + __popc(passing & earlier);
    total += __popc(passing & same_query);
  }
  uint32_t base = 0;
  if (fm_lane() == leader)
    base = atomicAdd(count, (int)total);
  list += fm_from_lane(base, leader);
#pragma unroll
  for (int i = 0; i < N; i++)
    if (passes[i])
      list[places[i]] = {scores.at[i], key + scores.offset(i)};
#endif
}

template <class T> FM_DEVICE command await_stage(typename T::shared_layout &shared, fm_ring<STAGES> ring) {
  shared.full[ring.slot].wait(ring.parity);
  const command stage = shared.commands[ring.slot];
  return {fm_uniform(stage.first_key), fm_uniform(stage.flags)};
}

template <class T>
FM_DEVICE void set_up(const CUtensorMap &keys, const fm_indexer_problem &p, const fm_indexer_pass &pass,
                      typename T::shared_layout &shared, fm_warpgroup group) {
  const int first_query = fm_block_first_query(pass, T::QUERIES);
  load_q<T>(p, shared, group, first_query + group.index * T::GROUP_QUERIES, pass.end_query);
  const int query = first_query + (int)threadIdx.x / (T::LANES * LANE_HEADS);
  const int head = (int)threadIdx.x % (T::LANES * LANE_HEADS);
  const float weight = query < pass.end_query && head < p.heads ? fm_indexer_weight(&p, query, head) : 0;
  if (fm_uniform(fm_wave_index()) == 0) {
    const int row = fm_lane() % T::QUERIES;
    const fm_range range = fm_pass_range(p, pass, first_query + row);
    typename T::feeder_state state = {{}, {}, pass.capacity / T::STAGE_KEYS};
    state.walk.start(range);
    if (fm_lane() < T::QUERIES) {
      shared.ranges[row] = range;
      shared.thresholds[row] = 0;
      shared.counts[row] = 0;
    }
    if (fm_lane() == 0) {
      shared.feeder = state;
      for (int slot = 0; slot < STAGES; slot++) {
        shared.full[slot].init(1 + FM_WAVE);
        shared.empty[slot].init(THREADS / FM_WAVE);
      }
      fm_fence_async_proxy();
    }
    __syncwarp();
#pragma unroll 1
    for (int ahead = 0; ahead < STAGES - 1; ahead++)
      feed<T>(shared, keys, p, pass.capacity);
  }
  shared.weights[threadIdx.x] = weight;
  for (int i = (int)threadIdx.x; !p.k_scale.data && i < STAGES * T::STAGE_KEYS; i += THREADS)
    shared.k_scales[i / T::STAGE_KEYS][i % T::STAGE_KEYS] = 1.0f;
  if (!T::SELECTS && !p.keep_outside)
    fm_fill_outside(p, first_query, T::QUERIES);
  fm_wait_for_copies();
  fm_fence_async_proxy();
  __syncthreads();
}

/* Scores the stage that `ring` is at, which has landed, and those after it until one is the last
 * or asks for compaction. Returns that one's command. Compaction needs the registers, so all that
 * the loop keeps in them is loaded here. */
template <class T>
FM_DEVICE command score_stages(const CUtensorMap &keys, const fm_indexer_problem &p, const fm_indexer_pass &pass,
                               typename T::shared_layout &shared, fm_ring<STAGES> &ring, command stage) {
  constexpr int PER_TILE = lane_scores<T>::PER_TILE;
  const int warp = fm_uniform(fm_wave_index());
  const int group = warp / 4;
  const int row = group * T::GROUP_QUERIES + fm_lane() % 4 / T::LANES;
  const int query = fm_block_first_query(pass, T::QUERIES) + row;
  float weights[LANE_HEADS];
#pragma unroll
  for (int i = 0; i < LANE_HEADS; i++)
    weights[i] = shared.weights[group * COLUMNS + fm_lane() % 4 * LANE_HEADS + i];
  /* With four lanes a query, two of them hold each score. */
  const fm_range range = T::LANES == 4 && fm_lane() & 2 ? fm_range{0, 0} : shared.ranges[row];
  const int own_key = warp % 4 * 16 + fm_lane() / 4 + (PER_TILE == 1 ? fm_lane() % 2 * 8 : 0);
  const uint32_t own_rows = ((1 << T::GROUP_QUERIES) - 1) << group * T::GROUP_QUERIES;
  const fm_matrix<T::WIDTH> q(fm_shared_address(shared.q[group]));
  void *const out = T::SELECTS ? fm_list_of(pass, query) : fm_at(&p.scores, query, 0);

  do {
    if (stage.flags & own_rows) {
      const fm_matrix<T::WIDTH> stage_keys(fm_shared_address(shared.keys[ring.slot]));
      const float *k_scales = &shared.k_scales[ring.slot][own_key];
      lane_scores<T> scores;
#pragma unroll
      for (int tile = 0; tile < T::STAGE_KEYS / TILE_KEYS; tile++) {
        float dots[64];
        float sums[2];
        start_dots<T>(dots, stage_keys, tile, q);
        fm_wgmma_wait(dots);
        sum_heads<T>(dots, weights, sums);
#pragma unroll
        for (int i = tile * PER_TILE; i < (tile + 1) * PER_TILE; i++)
          scores.at[i] = fm_scaled_score(sums[i % PER_TILE], k_scales[scores.offset(i)]);
      }
      const int key = stage.first_key + own_key;
      if constexpr (T::SELECTS)
        append<T>(scores, key, range, fm_score_filter(shared.thresholds[row], stage.first_key), (fm_candidate *)out, &shared.counts[row]);
      else
#pragma unroll
        for (int i = 0; i < scores.COUNT; i++)
          if (fm_in_range(range, key + scores.offset(i)))
            ((float *)out + key)[scores.offset(i)] = scores.at[i];
    }
    __syncwarp();
    if (fm_elect())
      shared.empty[ring.slot].arrive();
    ring.advance();
    if (warp == 0)
      feed<T>(shared, keys, p, pass.capacity);
    stage = await_stage<T>(shared, ring);
  } while (stage.first_key >= 0 && !(stage.flags & COMPACT_FIRST));
  return stage;
}

template <class T>
__global__ __launch_bounds__(THREADS, 1) void score(const __grid_constant__ CUtensorMap keys,
                                                    const __grid_constant__ fm_indexer_problem p,
                                                    const __grid_constant__ fm_indexer_pass pass) {
  auto &shared = fm_shared<typename T::shared_layout>();
  set_up<T>(keys, p, pass, shared, {fm_warpgroup_index()});
  fm_ring<STAGES> ring;
  for (command stage = await_stage<T>(shared, ring); stage.first_key >= 0;) {
    if (T::SELECTS && stage.flags & COMPACT_FIRST)
      compact_lists<T>(p, pass, shared, {fm_warpgroup_index()});
    stage = score_stages<T>(keys, p, pass, shared, ring, stage);
  }
  if constexpr (T::SELECTS) {
    __syncthreads();
    const int query = fm_block_first_query(pass, T::QUERIES) + (int)threadIdx.x;
    if (threadIdx.x < T::QUERIES && query < pass.end_query)
      pass.counts[fm_list_index(pass, query)] = shared.counts[threadIdx.x];
  }
}

template <class T>
fm_status launch(const fm_indexer_problem &p, const fm_indexer_pass &pass, dim3 blocks,
                 const fm_exec *exec) {
  CUtensorMap keys = {};
  if (p.keys > 0)
    FM_TRY(fm_map_rows(p.k, p.keys, T::ROW_BYTES, T::STAGE_KEYS, T::WIDTH, &keys));
  return fm_launch(score<T>, {blocks, THREADS, sizeof(typename T::shared_layout)}, exec, keys, p, pass);
}

template <class T> constexpr fm_indexer_tiling TILING = {T::QUERIES, 1, launch<T>};

template <bool SELECTS, fm_dtype TYPE, int DIM> fm_indexer_tiling tiling_by_heads(int heads) {
  if (heads <= LANE_HEADS)
    return TILING<tiling<TYPE, DIM, 1, SELECTS>>;
  if (heads <= 2 * LANE_HEADS)
    return TILING<tiling<TYPE, DIM, 2, SELECTS>>;
  return TILING<tiling<TYPE, DIM, 4, SELECTS>>;
}

template <bool SELECTS, fm_dtype TYPE> fm_indexer_tiling tiling_by_dim(const fm_indexer_problem &p) {
#ifndef FEW
  if (p.dim == 32)
    return tiling_by_heads<SELECTS, TYPE, 32>(p.heads);
  if (p.dim == 64)
    return tiling_by_heads<SELECTS, TYPE, 64>(p.heads);
#endif
  return tiling_by_heads<SELECTS, TYPE, 128>(p.heads);
}

template <bool SELECTS> fm_indexer_tiling tiling_for(const fm_indexer_problem &p) {
#ifdef FEW
  return tiling_by_dim<SELECTS, FM_E4M3>(p);
#else
  return p.q.dtype == FM_E4M3 ? tiling_by_dim<SELECTS, FM_E4M3>(p) : tiling_by_dim<SELECTS, FM_BF16>(p);
#endif
}

const char *objection(const void *problem) {
  const fm_indexer_problem &p = *(const fm_indexer_problem *)problem;
  if (p.dim != 32 && p.dim != 64 && p.dim != 128)
    return "D of 32, 64 or 128";
  if (p.heads > 4 * LANE_HEADS)
    return "H of at most 128";
  if (!fm_rows_aligned(&p.q, 2, 16))
    return "the rows of q aligned to 16 bytes";
  return fm_can_map_rows(p.k) ? nullptr : "the rows of k aligned to 16 bytes, in ascending order";
}

fm_status run_scores(const void *problem, const fm_exec *exec) {
  const fm_indexer_problem &p = *(const fm_indexer_problem *)problem;
  return fm_indexer_run_scores(p, tiling_for<false>(p), exec);
}

size_t topk_workspace(const void *problem, const fm_exec *exec) {
  const fm_indexer_problem &p = *(const fm_indexer_problem *)problem;
  return fm_indexer_topk_bytes(p, tiling_for<true>(p), exec);
}

fm_status run_topk(const void *problem, const fm_exec *exec) {
  const fm_indexer_problem &p = *(const fm_indexer_problem *)problem;
  return fm_indexer_run_topk(p, tiling_for<true>(p), exec);
}

} // namespace

const fm_kernel fm_indexer_scores_sm90 = {"indexer_scores.sm90", FM_BACKEND_SM90, objection, nullptr, run_scores};
const fm_kernel fm_indexer_topk_sm90 = {"indexer_topk.sm90", FM_BACKEND_SM90, objection, topk_workspace, run_topk};
