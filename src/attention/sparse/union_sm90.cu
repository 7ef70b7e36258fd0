/* A CTA finds one group's union, with a few warps for each query. It marks the listed slots in a
 * bitmap, whose running count then gives each slot its place. Bound by latency. */
#include "attention/sparse/union.cuh"
#include "gpu/launch.cuh"
#include "sm90/sync.cuh"

namespace {

constexpr int MAX_WORDS = 1 << 13; /* of the bitmap */
constexpr int RUN = 16;            /* neighbouring entries that a thread takes */
constexpr int LOW_WORDS = 1 << 11; /* whose slots 16 bits tell apart */
constexpr int MOST_SHARERS = 128;  /* threads of one query */
constexpr int SM_WARPS = 40;       /* for which there are registers */
constexpr size_t FREE_SHARED_BYTES = 48 << 10;

struct header {
  alignas(16) int partials[FM_MAX_GROUP_WARPS];
  int least, steps_apart;
};

/* Shared memory holds the header, masks[group_size][2 * steps] and bitmap[words] of 32 bits, and
 * places[words] and offsets[steps * FM_STEP] of 16. */
constexpr size_t shared_bytes(int group_size, int steps, int words) {
  return sizeof(header) + (size_t)steps * (8 * group_size + 2 * FM_STEP) + (size_t)words * 6;
}

struct group_of_warps {
  __device__ int thread() const { return (int)threadIdx.x; }
  __device__ void sync() const { __syncthreads(); }
};

/* Calls visit(slot) for this thread's share of a query's valid entries. It is `own` of `sharers`.
 */
template <class Visit>
FM_DEVICE void for_each_slot(const fm_sparse_list &list, int query, int length, int own,
                             int sharers, Visit visit) {
  const fm_view &indices = list.indices;
  const bool is_plain =
      indices.dtype == FM_I32 && indices.stride[1] == 1 && fm_rows_aligned(&indices, 1, 16);
#pragma unroll 1
  for (int first = own * RUN; first < length; first += RUN * sharers) {
    if (is_plain && first + RUN <= list.entries) {
      const int4 *from = (const int4 *)fm_at(&indices, query, first);
      int4 fours[RUN / 4] = {from[0], from[1], from[2], from[3]};
#pragma unroll 1 /* the code is run once, so fetching it takes longer than running it */
      for (int j = first; j < min(first + RUN, length); j += 4) {
#pragma unroll
        for (int i = 0; i < 4; i++)
          if (const int32_t slot = (&fours[0].x)[i];
              j + i < length && fm_kv_has_slot(&list.cache, slot))
            visit(slot);
#pragma unroll
        for (int i = 1; i < RUN / 4; i++)
          fours[i - 1] = fours[i];
      }
    } else {
#pragma unroll 1
      for (int j = first; j < first + RUN; j++)
        if (const int32_t slot = fm_sparse_slot(&list, query, j, length); slot >= 0)
          visit(slot);
    }
  }
}

/* Sets bits of a bitmap in shared memory, with one atomic for neighbours in a word. */
struct bit_setter {
  uint32_t *words;
  uint32_t word = 0, bits = 0;
  uint32_t repeated = 0; /* nonzero if a bit was set already */

  __device__ __forceinline__ void flush() {
    if (bits)
      repeated |= atomicOr(&words[word], bits) & bits;
    bits = 0;
  }

  __device__ __forceinline__ void set(uint32_t bit) {
    if (bit / 32 != word)
      flush();
    word = bit / 32;
    repeated |= bits & 1u << bit % 32;
    bits |= 1u << bit % 32;
  }
};

__global__ __launch_bounds__(FM_MAX_GROUP *MOST_SHARERS,
                             1) void find_unions(const __grid_constant__ fm_sparse_problem p,
                                                 const __grid_constant__ fm_unions unions,
                                                 const int words, const int sharers) {
  header &shared = fm_shared<header>();
  const int steps = unions.masks.steps;
  uint32_t *masks = (uint32_t *)(&shared + 1);
  uint32_t *bitmap = masks + unions.group_size * 2 * steps;
  uint16_t *places = (uint16_t *)(bitmap + words);
  uint16_t *offsets = places + words;
  const int thread = (int)threadIdx.x, threads = (int)blockDim.x;
  for (int i = thread; i < unions.group_size * steps + words / 2; i += threads)
    ((uint64_t *)masks)[i] = 0;
  const fm_sparse_list &list = p.lists[0];
  const uint32_t window = 32 * words;
  const bool is_windowed = (uint32_t)list.cache.slots > window;
  if (thread == 0) {
    shared.least = is_windowed ? INT32_MAX : 0;
    shared.steps_apart = 0;
  }
  __syncthreads();
  fm_grid_dependency_sync();

  const int group = (int)blockIdx.x, member = thread / sharers, share = thread % sharers;
  const int query = group * unions.group_size + member;
  const int length = query < p.queries ? fm_sparse_length(&list, query) : 0;
  if (share == 0 && query < p.queries)
    atomicAdd(&shared.steps_apart, fm_steps_of(length, 0));
  if (group == 0 && p.sink.data && thread < unions.group_size * p.heads)
    unions.sink[thread] = fm_float_or(&p.sink, thread % p.heads, 0, 0);
  if (is_windowed) {
    int least = INT32_MAX;
    for_each_slot(list, query, length, share, sharers,
                  [&](int32_t slot) { least = min(least, slot); });
    atomicMin(&shared.least, least);
    __syncthreads();
  }
  const int least = shared.least;

  bool fails = false;
  bit_setter listed = {bitmap};
  for_each_slot(list, query, length, share, sharers, [&](int32_t slot) {
    if ((uint32_t)(slot - least) < window)
      listed.set(slot - least);
    else
      fails = true;
  });
  listed.flush();
  fails = __syncthreads_or(fails);

  const int each = (words + threads - 1) / threads | 1; /* odd, for the banks */
  const int end = min((thread + 1) * each, words);
  int own = 0;
#pragma unroll 1
  for (int word = thread * each; word < end; word++)
    own += __popc(bitmap[word]);
  int place = fm_group_scan(group_of_warps{}, own, shared.partials);
  const int count =
      fm_warp_sum(fm_lane() < threads / FM_WARP_SIZE ? shared.partials[fm_lane()] : 0);
  fails |= count > steps * FM_STEP;
  if (!fails) {
#pragma unroll 1
    for (int word = thread * each; word < end; word++) {
      places[word] = (uint16_t)place;
      for (uint32_t bits = bitmap[word]; bits; bits &= bits - 1)
        offsets[place++] = (uint16_t)(32 * word + __ffs((int)bits) - 1);
    }
    __syncthreads();
#pragma unroll 1
    for (int at = thread; at < count; at += threads) {
      int slot = least + offsets[at];
#pragma unroll 1
      for (int word = LOW_WORDS; word < words && places[word] <= at; word += LOW_WORDS)
        slot += 32 * LOW_WORDS;
      unions.slots[(int64_t)group * steps * FM_STEP + at] = slot;
    }
    bit_setter own_mask = {masks + member * 2 * steps};
    for_each_slot(list, query, length, share, sharers, [&](int32_t slot) {
      const uint32_t offset = slot - least;
      own_mask.set(places[offset / 32] + __popc(bitmap[offset / 32] & ((1u << offset % 32) - 1)));
    });
    own_mask.flush();
    fails = own_mask.repeated;
  }
  fails = __syncthreads_or(fails);

  const int together = fails ? FM_NO_UNION : fm_steps_of(count, 0);
#pragma unroll 1
  for (int i = thread; i < together * FM_MAX_GROUP; i += threads) {
    const int step = i / FM_MAX_GROUP, whose = i % FM_MAX_GROUP;
    unions.masks.at(group, step)->of[whose] =
        whose < unions.group_size ? ((const uint64_t *)masks)[whose * steps + step] : 0;
  }
  if (thread == 0) {
    unions.lengths[group] = count;
    unions.steps[group] = {shared.steps_apart, together};
  }
}

} // namespace

fm_unions fm_plan_unions(const fm_sparse_problem &p, int group_size, fm_arena *arena) {
  const fm_sparse_list &list = p.lists[0];
  const int64_t most = fm_min((int64_t)group_size * list.entries, list.cache.slots);
  const int64_t steps = fm_ceil_div(fm_min(most, FM_MAX_UNION), FM_STEP);
  const int64_t groups = fm_ceil_div(p.queries, group_size);
  return {(int32_t)groups,
          group_size,
          {(fm_step_masks *)fm_arena_take(arena, groups * steps, sizeof(fm_step_masks)),
           (int32_t)steps, (int32_t)fm_ceil_div(1 << 16, p.heads)},
          (int32_t *)fm_arena_take(arena, groups * steps * FM_STEP, sizeof(int32_t)),
          (int32_t *)fm_arena_take(arena, groups, sizeof(int32_t)),
          (fm_group_steps *)fm_arena_take(arena, groups, sizeof(fm_group_steps)),
          (float *)fm_arena_take(arena, (int64_t)group_size * p.heads, sizeof(float))};
}

fm_status fm_find_unions(const fm_sparse_problem &p, const fm_unions &unions, const fm_exec *exec) {
  const int words = (int)fm_min(fm_ceil_div(p.lists[0].cache.slots, 64) * 2, MAX_WORDS);
  size_t bytes = shared_bytes(unions.group_size, unions.masks.steps, words);
  if (bytes > FREE_SHARED_BYTES)
    bytes = shared_bytes(FM_MAX_GROUP, FM_MAX_UNION / FM_STEP, MAX_WORDS);
  /* Smaller CTAs if there are many, so that they hide each other's latency. */
  const int64_t resident =
      fm_min(fm_ceil_div(unions.groups, exec->num_sms), FM_SM90_SHARED_BYTES / bytes);
  const int64_t warps = fm_min(fm_ceil_div(p.lists[0].entries, RUN * FM_WARP_SIZE),
                               SM_WARPS / (resident * unions.group_size));
  const int sharers = (int)fm_clamp(warps, 1, MOST_SHARERS / FM_WARP_SIZE) * FM_WARP_SIZE;
  return fm_launch(find_unions, {unions.groups, unions.group_size * sharers, bytes, true}, exec, p,
                   unions, words, sharers);
}
