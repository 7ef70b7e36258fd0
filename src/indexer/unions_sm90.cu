/* Listing a group's candidate blocks. A CTA sets a bit for each in shared memory, which sorts them
 * and drops duplicates, and a count of the bits before one gives its places. Bound by latency. */
#include "gpu/launch.cuh"
#include "indexer/sm90/unions.cuh"
#include "sm90/sync.cuh"

namespace {

constexpr int QUERIES = FM_UNION_QUERIES;
constexpr int THREADS = 1024;
constexpr int HELD = 2048;                       /* of a query's candidates, at a time */
constexpr int WORDS = 4096, WINDOW = 32 * WORDS; /* blocks at a time */

struct arguments {
  fm_candidate_reader given;
  fm_block_unions unions;
  int32_t unscored;
};

/* Counts of 16 bits: for each query, and then for the union. */
struct tally {
  uint32_t words[3];

  __device__ __forceinline__ int of(int query) const {
    return (int)((query < 2 ? words[0] : words[1]) >> query % 2 * 16 & 0xffff);
  }
  __device__ __forceinline__ void add(uint4 bits) {
    words[0] += __popc(bits.x) | __popc(bits.y) << 16;
    words[1] += __popc(bits.z) | __popc(bits.w) << 16;
    words[2] += __popc(bits.x | bits.y | bits.z | bits.w);
  }
};

struct shared_layout {
  uint4 bits[WORDS];
  tally before[WORDS];
  int partials[3][FM_MAX_GROUP_WARPS];
  bool differs[FM_MAX_GROUP_WARPS];
};

/* Lane i has query i % QUERIES of the group. */
FM_DEVICE fm_candidate_query query_of_lane(const arguments &args) {
  const fm_block_lists &lists = args.unions.lists;
  const int member = fm_lane() % QUERIES;
  const int own = (int)blockIdx.x * args.unions.group_queries + member;
  const bool exists = member < args.unions.group_queries && own < lists.rows;
  const int row = min(own, lists.rows - 1);
  fm_candidate_query query = args.given.settle_query(row, args.given.request_query(row));
  query.t = exists ? row : -1;
  query.length = exists ? query.length : 0;
  return query;
}

/* A thread's candidates, QUERY_THREADS apart. */
template <int QUERY_THREADS> struct batch {
  static constexpr int BATCH = HELD / QUERY_THREADS;
  fm_pending_index given[BATCH];
  int blocks[BATCH], pages[BATCH]; /* a block is negative if it does not count */

  __device__ __forceinline__ void request(const arguments &args, int row, int first) {
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      given[i] = args.given.request_block(row, first + i * QUERY_THREADS);
  }

  __device__ __forceinline__ void locate(const arguments &args, fm_candidate_query query,
                                         int first) {
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      blocks[i] = args.given.settle_block(query, first + i * QUERY_THREADS, given[i]);
      given[i] = args.given.request_page(query, blocks[i]);
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      pages[i] = args.given.settle_page(query, blocks[i], given[i]);
      blocks[i] = pages[i] < 0 ? -1 : blocks[i];
    }
  }

  __device__ __forceinline__ void set_bits(shared_layout &shared, int member, int origin) const {
#pragma unroll
    for (const int block : blocks) {
      /* Lists mostly ascend, and atomics on one word take turns. So a lane collects its next 7
       * neighbours' bits of the same word. */
      const uint32_t at = block - origin;
      if (!fm_warp_any(at < WINDOW))
        continue;
      const uint32_t starts = fm_ballot(__shfl_up_sync(~0u, at, 1) / 32 != at / 32) | 0x01010101;
      const uint32_t later = starts >> fm_lane() >> 1;
      uint32_t bits = 1u << at % 32;
#pragma unroll
      for (int distance = 1; distance < 8; distance *= 2) {
        const uint32_t more = __shfl_down_sync(~0u, bits, distance);
        bits |= later & ((1 << distance) - 1) ? 0 : more;
      }
      fm_set_bits_if(at < WINDOW && starts >> fm_lane() & 1,
                     &shared.bits[at / 32 % WORDS].x + member, bits);
    }
  }
};

/* Fills `before`, and advances `total`. Begins and ends with a barrier. */
FM_DEVICE void count_bits(shared_layout &shared, int words, tally &total) {
  const int each = (words + THREADS - 1) / THREADS;
  const int first = (int)threadIdx.x * each;
  const int end = min(first + each, words);
  __syncthreads();
  tally own = {};
#pragma unroll 1
  for (int word = first; word < end; word++)
    own.add(shared.bits[word]);
  tally before = total;
#pragma unroll
  for (int i = 0; i < 3; i++) {
    const int through = fm_warp_scan((int)own.words[i]);
    before.words[i] += through - own.words[i];
    if (fm_lane() == FM_WARP_SIZE - 1)
      shared.partials[i][fm_warp_index()] = through;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 3; i++) {
    const int partial = shared.partials[i][fm_lane()];
    before.words[i] += fm_warp_sum(fm_lane() < fm_warp_index() ? partial : 0);
    total.words[i] += fm_warp_sum(partial);
  }
#pragma unroll 1
  for (int word = first; word < end; word++) {
    shared.before[word] = before;
    before.add(shared.bits[word]);
  }
  __syncthreads();
}

/* The first query that has a block also puts it in the union. `longest` is that of the run. */
FM_DEVICE void emit(const arguments &args, const shared_layout &shared, fm_candidate_query query,
                    int member, int longest, int block, int page) {
  const fm_block_unions &unions = args.unions;
  const uint4 bits = shared.bits[block / 32 % WORDS];
  const uint32_t bit = 1u << block % 32;
  tally places = shared.before[block / 32 % WORDS];
  places.add({bits.x & (bit - 1), bits.y & (bit - 1), bits.z & (bit - 1), bits.w & (bit - 1)});
  const int key = block * FM_BLOCK_KEYS;
  unions.lists.blocks[query.t * args.given.count + places.of(member)] =
      args.given.number(query, block, page);
  const auto place = [&](uint32_t word, int i) {
    return word & bit ? (uint16_t)places.of(i) : FM_NOT_LISTED;
  };
  if (member == (bits.x & bit ? 0 : bits.y & bit ? 1 : bits.z & bit ? 2 : 3))
    unions.blocks[blockIdx.x * unions.group_queries * args.given.count + places.words[2]] = {
        page,
        (uint32_t)args.given.page_offset(block),
        (uint32_t)min(longest - key, FM_BLOCK_KEYS),
        {place(bits.x, 0), place(bits.y, 1), place(bits.z, 2), place(bits.w, 3)}};
}

/* Lists the queries whose candidates start with all of their blocks, in order, and returns a bit
 * for each of them. */
template <int QUERY_THREADS>
FM_DEVICE uint32_t list_whole(const arguments &args, shared_layout &shared, fm_candidate_query own,
                              int first, const batch<QUERY_THREADS> &held) {
  constexpr int WARPS = QUERY_THREADS / FM_WARP_SIZE;
  const int blocks = (own.length + FM_BLOCK_KEYS - 1) / FM_BLOCK_KEYS;
  bool differs = blocks > HELD;
#pragma unroll
  for (int i = 0, j = first; i < held.BATCH; i++, j += QUERY_THREADS)
    differs |= j < blocks && held.blocks[i] != j;
  if (differs = fm_warp_any(differs); fm_lane() == 0)
    shared.differs[fm_warp_index()] = differs;
  __syncthreads();
  const uint32_t warps = fm_ballot(shared.differs[fm_lane()]);
  const uint32_t whole = fm_ballot(fm_lane() < THREADS / QUERY_THREADS &&
                                   !(warps >> fm_lane() * WARPS % 32 & ((1u << WARPS) - 1)));
  const bool is_whole = whole >> threadIdx.x / QUERY_THREADS & 1;
#pragma unroll
  for (int i = 0, j = first; i < held.BATCH; i++, j += QUERY_THREADS)
    if (is_whole && j < blocks)
      args.unions.lists.blocks[own.t * args.given.count + j] =
          args.given.number(own, j, held.pages[i]);
  if (first == 0 && own.t >= 0)
    args.unions.whole_ends[own.t] =
        is_whole && own.length > args.unscored ? own.start + own.length : 0;
  return whole;
}

template <int QUERY_THREADS>
__global__ __launch_bounds__(THREADS, 1) void unite(const __grid_constant__ arguments args) {
  auto &shared = fm_shared<shared_layout>();
  const fm_candidate_reader &given = args.given;
  const int member = fm_uniform((int)threadIdx.x / QUERY_THREADS);
  const int first = (int)threadIdx.x % QUERY_THREADS;
  const int row =
      min((int)blockIdx.x * args.unions.group_queries + member, args.unions.lists.rows - 1);
  if (const int at = first * (FM_LINE_BYTES / (int)sizeof(int32_t));
      at < given.count) /* L2 is coherent */
    fm_prefetch(given.along_row.data + row * given.pitch + at * given.along_row.pitch);
  else if (first == QUERY_THREADS - 1 && given.ends.data)
    fm_prefetch(given.ends.data + row * given.ends.pitch);
  fm_grid_dependency_sync();
  batch<QUERY_THREADS> held;
  held.request(args, row, first);
  const fm_candidate_query all = query_of_lane(args);
  const fm_candidate_query own = {fm_shuffle(all.t, member), fm_shuffle(all.sequence, member),
                                  fm_shuffle(all.start, member), fm_shuffle(all.length, member)};
  held.locate(args, own, first);
  const uint32_t whole = args.unions.whole_ends ? list_whole(args, shared, own, first, held) : 0;

  tally total = {};
  int lacking = 0; /* keys that the query's last block lacks, if that is listed */
  /* Only queries whose keys start at the same place can share blocks. */
#pragma unroll 1
  for (uint32_t left = fm_ballot(all.length > 0) % (1 << QUERIES) & ~whole; left;) {
    const int head = __ffs((int)left) - 1;
    const int sequence = fm_shuffle(all.sequence, head), start = fm_shuffle(all.start, head);
    const uint32_t run = left & fm_ballot(all.sequence == sequence && all.start == start);
    left ^= run;
    const int longest = (int)fm_warp_max(run >> fm_lane() & 1 ? all.length : 0);
    const int blocks = (longest - 1) / FM_BLOCK_KEYS + 1;
    const auto for_batches = [&](auto visit) {
#pragma unroll 1
      for (int at = first; run >> member & 1 && at - first < given.count; at += HELD) {
        if (given.count > HELD) {
          held.request(args, row, at);
          held.locate(args, own, at);
        }
        visit();
      }
    };
#pragma unroll 1
    for (int origin = 0; origin < blocks; origin += WINDOW) {
      const int words = min((blocks - origin + 31) / 32, WORDS);
      __syncthreads();
#pragma unroll 1
      for (int word = (int)threadIdx.x; word < words; word += THREADS)
        shared.bits[word] = {};
      __syncthreads();
      for_batches([&] { held.set_bits(shared, member, origin); });
      count_bits(shared, words, total);
      for_batches([&] {
#pragma unroll
        for (int i = 0; i < held.BATCH; i++)
          if ((uint32_t)(held.blocks[i] - origin) < WINDOW)
            emit(args, shared, own, member, longest, held.blocks[i], held.pages[i]);
      });
      const uint32_t last = (own.length - 1) / FM_BLOCK_KEYS - origin;
      if (run >> member & 1 && last < WINDOW &&
          (&shared.bits[last / 32].x)[member] >> last % 32 & 1)
        lacking = -own.length & (FM_BLOCK_KEYS - 1);
    }
  }
  if (first == 0 && own.t >= 0)
    args.unions.lists.lengths[own.t] =
        whole >> member & 1 ? own.length : total.of(member) * FM_BLOCK_KEYS - lacking;
  if (threadIdx.x == 0)
    args.unions.counts[blockIdx.x] = (int32_t)total.words[2];
}

} // namespace

fm_status fm_unite_blocks(const fm_candidate_problem &p, const fm_block_unions &unions,
                          const fm_exec *exec) {
  const arguments args = {fm_candidate_reader::of(p, unions.lists.first), unions,
                          fm_indexer_unscored(&p.all.indexer)};
  return fm_launch(unions.group_queries == 2 ? unite<THREADS / 2> : unite<THREADS / QUERIES>,
                   {unions.groups(), THREADS, sizeof(shared_layout), true}, exec, args);
}
