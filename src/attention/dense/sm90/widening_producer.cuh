/* The producer for an FP8 cache under 16-bit probabilities. Codes land in their own rows, where
 * the warp that copied them widens them to f16, which takes one instruction a pair. Under an FP8 q,
 * keys stay as they are. */
#ifndef FM_ATTENTION_DENSE_SM90_WIDENING_PRODUCER_CUH
#define FM_ATTENTION_DENSE_SM90_WIDENING_PRODUCER_CUH

#include "attention/dense/sm90/dealt.cuh"
#include "attention/dense/sm90/wide_consumer.cuh"

namespace fm_dense_sm90 {

/* Between scales further apart, a probability times the lesser could underflow and leave the row's
 * sum. So a value whose scale's logarithm is past this spoils the rows that see it, which the fixup
 * pass then computes. */
constexpr float MOST_OFFSET = 50;

/* A key's exponent is its score times `factors`, capped if need be, plus `offsets`. */
struct key_scales {
  key_table factors, offsets;
};

template <class T> struct widening_layout : wide_layout<T> {
  key_scales
      scales[T::DIM > 128 ? 2 : 512 / T::DIM]; /* a tile's last until its values are released */

  __device__ __forceinline__ key_scales &scales_of(uint32_t tile) {
    return scales[tile % FM_COUNT(scales)];
  }
};

template <class T> struct widening_producer {
  static constexpr int PARTS = T::TILE_STAGES / 2; /* the stages of K, and of V */
  static constexpr int PANEL_CODES = WIDTH / 2;    /* of a row */
  static constexpr int LINES = 4;                  /* of 8 rows, with four lanes to a row */
  static constexpr int LINE_BYTES = 8 * WIDTH;
  static constexpr int MOST_IN_FLIGHT = 3;
  const job &work;
  widening_layout<T> &shared;
  uint32_t requested = 0, delivered = 0; /* stages */

  FM_DEVICE int key() { return dealt_key(); }

  FM_DEVICE bool has_two_panels(uint32_t number) {
    return T::DIM % 128 == 0 || (T::DIM > 128 && number % PARTS == 0);
  }

  /* Of this lane's first row in a panel of f16. */
  FM_DEVICE uint32_t row_offset(uint32_t thread) {
    return (thread / FM_WARP_SIZE * FM_WARP_SIZE + thread % FM_WARP_SIZE / 4) * WIDTH;
  }
  /* Neighbouring rows' codes take different halves, and so different banks. */
  FM_DEVICE uint32_t codes_offset(uint32_t thread) { return row_offset(thread) + thread % 8 * 16; }

  template <bool E5M2> __device__ __forceinline__ void widen(uint8_t *stage, bool both) const {
    const uint32_t thread = fm_unhoisted((int)threadIdx.x);
    const uint8_t *from = stage + codes_offset(thread);
    const uint32_t to = fm_swizzle<WIDTH>(row_offset(thread) + thread % 4 * 32);
    const auto store = [&](uint32_t offset, uint32_t low, uint32_t high) {
      *(fm_eight_wide *)&stage[offset] =
          E5M2 ? fm_widen_e5m2<FM_F16>(low, high) : fm_widen_e4m3<FM_F16>(low, high);
    };
    const auto widen_two = [&](uint32_t first, uint32_t apart) {
      const uint4 codes[] = {*(const uint4 *)&from[first], *(const uint4 *)&from[first + apart]};
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 2; i++) {
        store(to + first + i * apart, codes[i].x, codes[i].y);
        store((to ^ 16) + first + i * apart, codes[i].z, codes[i].w);
      }
    };
    /* If these were unrolled, ptxas would spill the next page's number, and so wait for it. */
    if (both)
#pragma unroll 1
      for (uint32_t at = 0; at < LINES * LINE_BYTES; at += LINE_BYTES)
        widen_two(at, PANEL_BYTES);
    else
#pragma unroll 1
      for (uint32_t at = 0; at < LINES * LINE_BYTES; at += 2 * LINE_BYTES)
        widen_two(at, LINE_BYTES);
  }

  /* Finishes the oldest stage in flight. */
  __device__ __forceinline__ void deliver() {
    const uint32_t number = delivered++;
    const uint32_t stage = number % T::STAGES;
    if (requested - delivered == 2)
      fm_cp_async_wait<2>();
    else if (requested - delivered == 1)
      fm_cp_async_wait<1>();
    else
      fm_cp_async_wait<0>();
    if (number % T::TILE_STAGES == 0) {
      key_scales &scales = shared.scales_of(number / T::TILE_STAGES);
      const float offset = __log2f(scales.offsets.of_thread());
      scales.factors.of_thread() *= shared.queue.factor;
      scales.offsets.of_thread() = fabsf(offset) <= MOST_OFFSET ? offset : NAN;
    }
    if (T::Q != FM_E4M3 && work.p.k.dtype == FM_E5M2)
      widen<true>(shared.tiles[stage][0], has_two_panels(number));
    else if (T::Q != FM_E4M3 || number % T::TILE_STAGES >= PARTS)
      widen<false>(shared.tiles[stage][0], has_two_panels(number));
    shared.full[stage].arrive();
  }

  /* While the next stage is not free, there is time to deliver. */
  __device__ __forceinline__ void await_stage() {
    const fm_mbarrier &empty = shared.empty[requested % T::STAGES];
    const uint32_t parity = ~(requested / T::STAGES) & 1;
#pragma unroll 1
    while (delivered != requested &&
           (requested - delivered == MOST_IN_FLIGHT || fm_warp_any(!empty.test(parity))))
      deliver();
    empty.wait(parity);
  }

  /* Into the next stage. */
  template <bool IS_VALUES>
  __device__ __forceinline__ void copy(fm_key_place place, uint32_t present, int head) const {
    constexpr bool STAYS = !IS_VALUES && T::Q == FM_E4M3;
    const uint32_t thread = fm_unhoisted((int)threadIdx.x);
    const int byte = (int)(requested % PARTS * 2 * PANEL_CODES + thread % 4 * 16);
    const uint32_t source = (thread & 24) + thread / 4 % 2; /* the lane with the first row's key */
    const uint32_t to = fm_shared_address(shared.tiles[requested % T::STAGES]) +
                        (STAYS ? fm_swizzle<PANEL_CODES>(row_offset(thread) / 2 + thread % 4 * 16)
                               : codes_offset(thread));
    const char *own = work.arrays[IS_VALUES].at(place, head);
#pragma unroll
    for (int line = 0; line < LINES; line++) {
      const char *from = (const char *)fm_shuffle((uintptr_t)own, (int)source + 2 * line) + byte;
#pragma unroll
      for (int panel = 0; panel < 2; panel++)
        if (panel == 0 || has_two_panels(requested))
          fm_cp_async_16(
              to + (line * LINE_BYTES + panel * PANEL_BYTES) / (STAYS ? 2 : 1),
              from + panel * PANEL_CODES,
              (byte < work.row_bytes[IS_VALUES] - panel * PANEL_CODES ? present >> source : 0) >>
                      2 * line &
                  1);
    }
  }

  template <bool IS_VALUES>
  __device__ __forceinline__ void request(key_cursor &cursor, const task &own, int tile) {
#pragma unroll 1
    for (int part = 0; part < PARTS; part++) {
      await_stage();
      const int head = own.kv_head;
      const bool present = fm_dense_is_present(&work.p, cursor.place);
      const uint32_t bits = fm_ballot(present);
      copy<IS_VALUES>(cursor.place, bits, head);
      if (!IS_VALUES && part == 0) {
        key_scales &scales = shared.scales_of(requested / T::TILE_STAGES);
        request_scales(work, scales.factors, scales.offsets, cursor.place.page, present, head);
        shared.notes[requested % T::STAGES].write(own, tile, bits, work.prescales);
      }
      fm_cp_async_commit();
      requested++;
    }
  }

  __device__ __forceinline__ void begin(key_cursor &cursor, const task &own, int tile) {
    request<false>(cursor, own, tile);
  }
  __device__ __forceinline__ void end(key_cursor &cursor, const task &own, int tile) {
    request<true>(cursor, own, tile);
    cursor.advance(work);
  }
  __device__ __forceinline__ void flush() {
#pragma unroll 1
    while (delivered != requested)
      deliver();
  }
};

} // namespace fm_dense_sm90

#endif
