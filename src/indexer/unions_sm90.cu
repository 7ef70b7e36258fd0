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
  fm_index_reader starts, ends, sequences, candidates; /* the last steps along a row */
  int64_t candidates_pitch;
  fm_table_reader table;
  fm_block_unions unions;
  int32_t count;
  bool slots, relative;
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
};

/* Lane i has query i % QUERIES of the group. */
FM_DEVICE fm_candidate_query query_of_lane(const arguments &args) {
  const fm_block_lists &lists = args.unions.lists;
  const int member = fm_lane() % QUERIES;
  const int own = (int)blockIdx.x * args.unions.group_queries + member;
  const bool exists = member < args.unions.group_queries && own < lists.rows;
  const int row = min(own, lists.rows - 1);
  const fm_pending_index start = args.starts.request(row, 0);
  const fm_pending_index end = args.ends.request(row, args.ends.limit);
  const int sequence = args.sequences.settle(
      args.sequences.request(row, args.table.sequence_queries.quotient(lists.first + row)));
  const int first = max(args.starts.settle(start), 0);
  const bool sees = exists && (!args.table.is_given || args.table.has_sequence(sequence));
  return {exists ? row : -1, args.table.is_given ? sequence : 0, first,
          sees ? max(args.ends.settle(end) - first, 0) : 0};
}

/* A thread's candidates, QUERY_THREADS apart. */
template <int QUERY_THREADS> struct batch {
  static constexpr int BATCH = HELD / QUERY_THREADS;
  int blocks[BATCH], pages[BATCH]; /* a block is negative if it does not count */

  __device__ __forceinline__ void load(const arguments &args, int row, int first) {
    fm_index_reader own = args.candidates;
    own.data += row * args.candidates_pitch;
    fm_pending_index given[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      given[i] = own.request(min(first + i * QUERY_THREADS, args.count - 1), 0);
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      blocks[i] = first + i * QUERY_THREADS < args.count ? own.settle(given[i]) : -1;
  }

  __device__ __forceinline__ void locate(const arguments &args, fm_candidate_query query) {
    fm_pending_index given[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const int key = blocks[i] * FM_UNION_BLOCK;
      blocks[i] = key < query.length ? blocks[i] : -1;
      given[i] = args.table.request(query.sequence, key, args.table.is_given && blocks[i] >= 0);
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      pages[i] = args.table.is_given ? given[i].low : query.start + blocks[i] * FM_UNION_BLOCK;
      blocks[i] = !args.table.is_given || args.table.exists(given[i]) ? blocks[i] : -1;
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
  const int key = block * FM_UNION_BLOCK;
  const int page_offset = args.table.is_given ? args.table.page_size.remainder(key) : 0;
  unions.lists.blocks[query.t * args.count + places.of(member)] =
      args.slots ? page * args.table.page_size.value + page_offset
                 : key + (args.relative ? 0 : query.start);
  const auto place = [&](uint32_t word, int i) {
    return word & bit ? (uint16_t)places.of(i) : FM_NOT_LISTED;
  };
  if (member == (bits.x & bit ? 0 : bits.y & bit ? 1 : bits.z & bit ? 2 : 3))
    unions.blocks[blockIdx.x * unions.group_queries * args.count + places.words[2]] = {
        page,
        (uint32_t)page_offset,
        (uint32_t)min(longest - key, FM_UNION_BLOCK),
        {place(bits.x, 0), place(bits.y, 1), place(bits.z, 2), place(bits.w, 3)}};
}

template <int QUERY_THREADS>
__global__ __launch_bounds__(THREADS, 1) void unite(const __grid_constant__ arguments args) {
  auto &shared = fm_shared<shared_layout>();
  const int member = fm_uniform((int)threadIdx.x / QUERY_THREADS);
  const int first = (int)threadIdx.x % QUERY_THREADS;
  const int row =
      min((int)blockIdx.x * args.unions.group_queries + member, args.unions.lists.rows - 1);
  if (const int at = first * (FM_LINE_BYTES / (int)sizeof(int32_t));
      at < args.count) /* L2 is coherent */
    fm_prefetch(args.candidates.data + row * args.candidates_pitch + at * args.candidates.pitch);
  else if (first == QUERY_THREADS - 1 && args.ends.data)
    fm_prefetch(args.ends.data + row * args.ends.pitch);
  fm_grid_dependency_sync();
  batch<QUERY_THREADS> held;
  held.load(args, row, first);
  const fm_candidate_query all = query_of_lane(args);
  const fm_candidate_query own = {fm_shuffle(all.t, member), fm_shuffle(all.sequence, member),
                                  fm_shuffle(all.start, member), fm_shuffle(all.length, member)};
  held.locate(args, own);

  tally total = {};
  int lacking = 0; /* keys that the query's last block lacks, if that is listed */
  /* Only queries whose keys start at the same place can share blocks. */
#pragma unroll 1
  for (uint32_t left = fm_ballot(all.length > 0) % (1 << QUERIES); left;) {
    const int head = __ffs((int)left) - 1;
    const int sequence = fm_shuffle(all.sequence, head), start = fm_shuffle(all.start, head);
    const uint32_t run = left & fm_ballot(all.sequence == sequence && all.start == start);
    left ^= run;
    const int longest = (int)fm_warp_max(run >> fm_lane() & 1 ? all.length : 0);
    const int blocks = (longest - 1) / FM_UNION_BLOCK + 1;
    const auto for_batches = [&](auto visit) {
#pragma unroll 1
      for (int at = first; run >> member & 1 && at - first < args.count; at += HELD) {
        if (args.count > HELD) {
          held.load(args, row, at);
          held.locate(args, own);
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
      const uint32_t last = (own.length - 1) / FM_UNION_BLOCK - origin;
      if (run >> member & 1 && last < WINDOW &&
          (&shared.bits[last / 32].x)[member] >> last % 32 & 1)
        lacking = -own.length & (FM_UNION_BLOCK - 1);
    }
  }
  if (first == 0 && own.t >= 0)
    args.unions.lists.lengths[own.t] = total.of(member) * FM_UNION_BLOCK - lacking;
  if (threadIdx.x == 0)
    args.unions.counts[blockIdx.x] = (int32_t)total.words[2];
}

} // namespace

fm_status fm_unite_blocks(const fm_candidate_problem &p, const fm_block_unions &unions,
                          const fm_exec *exec) {
  const fm_indexer_problem &in = p.all.indexer;
  const int32_t first = unions.lists.first;
  fm_view along_row = fm_view_from(p.candidates, first);
  along_row.stride[0] = along_row.stride[1];
  const arguments args = {fm_index_reader::of(in.starts, first, in.keys),
                          fm_index_reader::of(in.ends, first, in.keys),
                          fm_index_reader::of(p.all.table.sequences, first, INT32_MAX),
                          fm_index_reader::of(along_row, 0, FM_MAX_ROWS / FM_UNION_BLOCK),
                          p.candidates.stride[0] * p.candidates.element_size,
                          fm_table_reader::of(p.all.table),
                          unions,
                          p.count,
                          p.all.slots,
                          in.relative};
  return fm_launch(unions.group_queries == 1   ? unite<THREADS>
                   : unions.group_queries == 2 ? unite<THREADS / 2>
                                               : unite<THREADS / QUERIES>,
                   {unions.groups(), THREADS, sizeof(shared_layout), true}, exec, args);
}
