/* The producer for FP8 probabilities. FP8 wgmma needs V K-major, so each warp transposes the values
 * that it copied, where they lie. Keys are dealt as dealt.cuh says. */
#ifndef FM_ATTENTION_DENSE_SM90_FP8_PRODUCER_CUH
#define FM_ATTENTION_DENSE_SM90_FP8_PRODUCER_CUH

#include "attention/dense/sm90/dealt.cuh"

#include <float.h>

namespace fm_dense_sm90 {

constexpr float LEAST_VALUE_SCALE = 0x1p-64f;
/* Up to this, exponents stay under 2^23, where their rounding cannot make a probability
 * overflow. */
constexpr float MAX_FUSED_FACTOR = 0.25f;

/* A key's exponent is its score times `factors`, plus `offsets`: its logit in base 2, plus the
 * logarithm of its value's scale. `inverses` takes that scale out of a probability again. Under a
 * soft cap, a score first becomes tanh(score * `slopes`). */
struct key_facts {
  key_table factors, offsets, inverses, slopes;
  tile_note note;
};

/* A block is 32 keys by 32 columns of V, and a warp's blocks are the N side of one wgmma. */
constexpr int BLOCK = 32, BLOCK_BYTES = BLOCK * BLOCK;

template <int DIM_> struct fp8_shape {
  static constexpr int DIM = DIM_;
  static constexpr int KEY_WIDTH = DIM % WIDTH ? WIDTH / 2 : WIDTH; /* of a swizzled panel */
  static constexpr int STAGES = DIM == 64 ? 8 : DIM == 128 ? 5 : 3;
  static constexpr int KEY_STAGES = DIM == 256 ? 2 : STAGES;
  static constexpr int LAG = DIM == 64    ? 4
                             : DIM == 128 ? 2
                                          : 1; /* from a request to its delivery */
  using queue = task_queue<FM_E4M3, DIM, (DIM > 128 ? 2 : 3)>;
};

template <class T> struct fp8_layout {
  uint8_t keys[T::KEY_STAGES][KEYS * T::DIM];
  uint8_t values[T::STAGES][KEYS / BLOCK][T::DIM * BLOCK];
  typename T::queue queue;
  key_facts facts[T::STAGES];
  fm_mbarrier full[T::STAGES], empty[T::STAGES];
  fm_mbarrier keys_empty[T::KEY_STAGES]; /* if those are fewer */

  __device__ __forceinline__ void init_own_barriers() {
    for (int stage = 0; T::KEY_STAGES < T::STAGES && stage < T::KEY_STAGES; stage++)
      keys_empty[stage].init(T::queue::GROUPS * FM_WARPGROUP);
  }
};

/* Where a row's bytes land in the warp's blocks. Neither the copies nor ldmatrix meet a conflict.
 */
FM_DEVICE uint32_t arrival_offset(uint32_t row, uint32_t byte) {
  const uint32_t block = byte / BLOCK;
  return block * BLOCK_BYTES + (row ^ block % 2 * 2 ^ block / 2 % 2) * BLOCK +
         ((byte ^ row * 4) & 16);
}

/* The keys of each block come to lie in the order in which a lane's probabilities pack into an A
 * fragment. Of each 16 rows, the first 8 are v's even columns. */
template <int DIM> FM_DEVICE void transpose_blocks(uint8_t *blocks) {
  const uint32_t lane = fm_unhoisted((int)threadIdx.x) % FM_WARP_SIZE;
  const uint32_t source = arrival_offset(lane, 0);
  const uint32_t target =
      fm_shared_address(blocks) + fm_swizzle<BLOCK>(lane % 16 * BLOCK + lane / 16 * 16);
  const auto load = [&](int byte) {
    return fm_load_matrices<true>(
        &blocks[byte / BLOCK * BLOCK_BYTES + (source ^ arrival_offset(0, byte) % BLOCK_BYTES)]);
  };
  fm_mma_fragment loaded[] = {load(0), load(16)}; /* a whole block ahead */
#pragma unroll
  for (int byte = 0; byte < DIM; byte += 16) {
    const uint32_t *in = loaded[byte / 16 % 2].pairs;
    const fm_mma_fragment turned = {
        {__byte_perm(in[0], in[1], 0x6420), __byte_perm(in[0], in[1], 0x7531),
         __byte_perm(in[2], in[3], 0x6420), __byte_perm(in[2], in[3], 0x7531)}};
    if (byte % BLOCK == 0)
      __syncwarp();
    if (byte + BLOCK < DIM)
      loaded[byte / 16 % 2] = load(byte + BLOCK);
    fm_stmatrix(target + byte * BLOCK, turned);
  }
}

template <class T> struct fp8_producer {
  const job &work;
  fp8_layout<T> &shared;
  uint32_t requested = 0, delivered = 0; /* tiles */

  FM_DEVICE int key() { return dealt_key(); }

  /* Where the key of this thread's neighbour number i of eight lies in the warp's rows. */
  FM_DEVICE uint32_t row_of(uint32_t thread, uint32_t i) {
    return i / 2 * 8 + (thread >> 2 & 6) + i % 2;
  }

  __device__ __forceinline__ void copy(fm_key_place place, bool present, int head) const {
    constexpr int PANEL = T::KEY_WIDTH, AT_ONCE = WIDTH / PANEL;
    const uint32_t thread = fm_unhoisted((int)threadIdx.x);
    const uint32_t byte = thread * 16 % PANEL;
    const int first = (int)(thread % 8 * 16 / PANEL);
    const uint32_t row = row_of(thread, first);
    const uint32_t to_keys = fm_shared_address(shared.keys[requested % T::KEY_STAGES]) +
                             fm_swizzle<PANEL>(((thread & 96) + row) * PANEL + byte);
    const uint32_t to_values =
        fm_shared_address(shared.values[requested % T::STAGES][thread / FM_WARP_SIZE]) +
        arrival_offset(row, byte);
    const auto copy_row = [&](int i, const char *key_row, const char *value_row, bool wanted) {
#pragma unroll
      for (int at = 0; at < T::DIM; at += PANEL) {
        fm_cp_async_16((to_keys ^ i % 2 * (WIDTH + 16)) + i / 2 * 8 * PANEL + at * KEYS,
                       key_row + at, wanted && (int)byte < work.row_bytes[0] - at);
        fm_cp_async_16((to_values ^ (i + at / 64) % 2 * BLOCK) + i / 2 * 8 * BLOCK + at * BLOCK,
                       value_row + at, wanted && (int)byte < work.row_bytes[1] - at);
      }
    };
    const char *keys = work.arrays[0].at({}, head) + byte;
    const char *values = work.arrays[1].at({}, head) + byte;
    asm("" : "+l"(keys), "+l"(values)); /* so that each row then costs one multiply-add */
    if (work.arrays[0].unit == 0) {
#pragma unroll 1
      for (int i = 0; i < 8; i += AT_ONCE) {
        const fm_key_place from = {__shfl_sync(~0u, place.page, i + first, 8),
                                   __shfl_sync(~0u, place.number, i + first, 8)};
        copy_row(i, keys + work.arrays[0].offset(from), values + work.arrays[1].offset(from),
                 fm_dense_is_present(&work.p, from));
      }
      return;
    }
    const uint32_t own =
        present ? place.page * work.page_units + place.number * work.key_units : ~0u;
    uint32_t offsets[8];
#pragma unroll
    for (int i = 0; i < 8; i += AT_ONCE)
      offsets[i] = __shfl_sync(~0u, own, i + first, 8);
#pragma unroll
    for (int i = 0; i < 8; i += AT_ONCE)
      copy_row(i, keys + (uint64_t)offsets[i] * work.arrays[0].unit,
               values + (uint64_t)offsets[i] * work.arrays[1].unit, offsets[i] != ~0u);
  }

  /* Finishes the oldest tile, which has landed. */
  __device__ __forceinline__ void deliver() {
    const uint32_t stage = delivered++ % T::STAGES;
    key_facts &facts = shared.facts[stage];
    uint8_t *values = shared.values[stage][producer_warp()];
    const float given_scale = facts.offsets.of_thread();
    const bool erases = given_scale < LEAST_VALUE_SCALE; /* the scale counts as 0 */
    const float value_scale = erases ? LEAST_VALUE_SCALE : given_scale;
    facts.offsets.of_thread() = __log2f(value_scale);
    facts.inverses.of_thread() = fm_fast_reciprocal(value_scale);
    /* Never 0, so that a masked score stays -inf. */
    const float factor = fmaxf(facts.factors.of_thread() * shared.queue.factor, FLT_MIN);
    const bool capped = work.p.soft_cap != 0;
    facts.factors.of_thread() = capped ? work.p.soft_cap * FM_LOG2_E : factor;
    if (capped)
      facts.slopes.of_thread() = factor;
    if (fm_warp_any(capped || factor > MAX_FUSED_FACTOR) && fm_lane() == 0)
      ((uint8_t *)&facts.note.bytes_of_flags)[fm_warp_index()] |= (uint8_t)NEEDS_PRESCALE;
    __syncwarp();
    if (erases)
#pragma unroll 1
      for (int byte = 0; byte < T::DIM; byte += 16)
        *(uint4 *)&values[arrival_offset(row_of(fm_unhoisted((int)threadIdx.x), threadIdx.x % 8),
                                         byte)] = {};
    __syncwarp();
    transpose_blocks<T::DIM>(values);
    fm_fence_async_proxy();
    shared.full[stage].arrive();
  }

  __device__ __forceinline__ void begin(key_cursor &cursor, const task &own, int tile) {
    const fm_key_place place = cursor.place;
    const bool present = fm_dense_is_present(&work.p, place);
    key_facts &facts = shared.facts[requested % T::STAGES];
    shared.empty[requested % T::STAGES].wait(~(requested / T::STAGES) & 1);
    if (T::KEY_STAGES < T::STAGES)
      shared.keys_empty[requested % T::KEY_STAGES].wait(~(requested / T::KEY_STAGES) & 1);
    const int head = own.kv_head;
    copy(place, present, head);
    request_scales(work, facts.factors, facts.offsets, place.page, present, head);
    fm_cp_async_commit();
    facts.note.write(own, tile, fm_ballot(present), false);
    requested++;
    cursor.advance(work);
  }

  __device__ __forceinline__ void end(key_cursor &, const task &, int) {
    fm_cp_async_wait<T::LAG>();
    if (requested - delivered > T::LAG)
      deliver();
  }

  __device__ __forceinline__ void flush() {
    fm_cp_async_wait<0>();
#pragma unroll 1
    while (delivered != requested)
      deliver();
  }
};

} // namespace fm_dense_sm90

#endif
