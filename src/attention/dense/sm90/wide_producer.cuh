/* The producer for 16-bit probabilities. K and V tiles alternate in one pipeline. Runs of keys
 * within a page come by TMA, the others by cp.async, and FP8 rows are widened in place. */
#ifndef FM_ATTENTION_DENSE_SM90_WIDE_PRODUCER_CUH
#define FM_ATTENTION_DENSE_SM90_WIDE_PRODUCER_CUH

#include "attention/dense/sm90/producer.cuh"
#include "kv_cache/cache.cuh"

namespace fm_dense_sm90 {

/* The types of q and of the cache, and the head sizes. Keys are multiplied in q's type. */
template <fm_dtype Q_, bool FP8_CACHE_, int DIM_, int VALUE_DIM_> struct wide_shape {
  static constexpr fm_dtype Q = Q_;
  static constexpr bool FP8_CACHE = FP8_CACHE_;
  static constexpr bool WIDENS_KEYS = FP8_CACHE && Q != FM_E4M3;
  static constexpr fm_dtype VALUE = FP8_CACHE ? FM_BF16 : Q;
  static constexpr int DIM = DIM_, VALUE_DIM = VALUE_DIM_;
  static constexpr int GROUPS = VALUE_DIM > 128 ? 2 : 3;
  /* A stage has room for 128 columns, so a wider tile takes two. */
  static constexpr int STAGES = DIM == 192 && GROUPS == 3 ? 4 : 5;
  static constexpr int TILE_STAGES = (DIM + 127) / 128 + (VALUE_DIM + 127) / 128;
  using queue = task_queue<Q, DIM, GROUPS>;
};

template <class T> struct wide_layout {
  static constexpr int STAGES = T::STAGES;
  uint8_t tiles[STAGES][2][PANEL_BYTES];
  typename T::queue queue;
  alignas(16) float scales[STAGES][T::FP8_CACHE ? KEYS : 1];
  tile_note notes[STAGES];
  fm_mbarrier full[STAGES], empty[STAGES];

  __device__ __forceinline__ void init_own_barriers() {}
};

/* The warp's rows of codes in the first panel become rows of one or both. */
template <fm_dtype CODES, fm_dtype TYPE, int PANELS> FM_DEVICE void widen_rows(uint8_t *tile) {
  const int first_row = fm_warp_index() * FM_WARP_SIZE + fm_lane() / 8;
#pragma unroll 2
  for (int line = 0; line < FM_WARP_SIZE / 4; line++) {
    const int row = first_row + 4 * line;
    uint2 codes[PANELS];
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++)
      codes[panel] =
          *(const uint2 *)&tile[row * WIDTH + (panel ^ first_row % 2) * 64 + fm_lane() % 8 * 8];
    __syncwarp();
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++) {
      const auto [low, high] = codes[panel];
      *(fm_kv_packet
            *)&tile[panel * PANEL_BYTES + fm_swizzle<WIDTH>(row * WIDTH + fm_lane() % 8 * 16)] =
          CODES == FM_E5M2  ? fm_widen_e5m2<TYPE>(low, high)
          : TYPE == FM_BF16 ? fm_widen_codes(low, high, 1)
                            : fm_kv_packet{{fm_widen_pair(low), fm_widen_pair(low >> 16),
                                            fm_widen_pair(high), fm_widen_pair(high >> 16)}};
    }
  }
}

/* The warp's rows, all of which are present, from `byte` on. */
template <int PANELS>
FM_DEVICE void tma_load_rows(const job &work, const CUtensorMap &desc, uint32_t to,
                             fm_key_place place, int head, int byte, fm_mbarrier &done) {
  __syncwarp();
  if (fm_elect_one())
    done.arrive_expect_tx(PANELS * FM_WARP_SIZE * WIDTH);
  else
    done.arrive();
#pragma unroll 1
  for (int first = 0; first < FM_WARP_SIZE; first += work.box_keys) {
    const int page = fm_uniform(fm_lane() == first ? place.page : 0);
    const int number = fm_uniform(fm_lane() == first ? place.number : 0);
    if (fm_elect_one())
#pragma unroll
      for (int panel = 0; panel < PANELS; panel++)
        fm_tma_load(to + panel * PANEL_BYTES + first * WIDTH, desc,
                    {byte + panel * WIDTH, head, number, page}, done);
  }
}

template <class T> struct wide_producer {
  const job &work;
  wide_layout<T> &shared;
  fm_pipeline_state<T::STAGES> pipeline = {};
  /* A stage is widened after the next two are requested. These are the last two's kinds. */
  enum kind : uint32_t { DELIVERED, OF_KEYS, OF_VALUES };
  uint32_t awaiting = 0;

  FM_DEVICE int key() { return (int)threadIdx.x; }

  /* Fills a stage with the columns from FIRST on. */
  template <bool IS_VALUES, int FIRST>
  __device__ __forceinline__ void request(key_cursor &cursor, int head, const task &own, int tile) {
    constexpr int LEFT = (IS_VALUES ? T::VALUE_DIM : T::DIM) - FIRST;
    constexpr int PANELS = T::FP8_CACHE || LEFT == 64 ? 1 : 2;
    const fm_key_place place = cursor.place;
    constexpr bool WIDENS = IS_VALUES ? T::FP8_CACHE : T::WIDENS_KEYS;
    const fm_dense_problem &p = work.p;
    const int stage = pipeline.stage;
    const bool present = fm_dense_is_present(&p, place);
    const uint32_t bits = fm_ballot(present);
    const uint32_t to = own_rows(shared.tiles[stage][0]);
    if (IS_VALUES && LEFT <= 128)
      cursor.advance(work);
    shared.empty[stage].wait(pipeline.parity ^ 1);
    pipeline.advance();
    if (!IS_VALUES && FIRST == 0)
      shared.notes[stage].write(own, tile, bits, p.soft_cap != 0);
    if (!T::FP8_CACHE && work.box_keys && bits == ~0u)
      return tma_load_rows<PANELS>(work, work.tma_descs[IS_VALUES], to, place, head, 2 * FIRST,
                                   shared.full[stage]);
    constexpr int BYTE = T::FP8_CACHE ? FIRST : 2 * FIRST;
    copy_rows<PANELS, FM_WARP_SIZE / 4, WIDENS>(to, PANEL_BYTES,
                                                work.arrays[IS_VALUES].at(place, head) + BYTE,
                                                work.row_bytes[IS_VALUES] - BYTE, present);
    float *scale = &shared.scales[stage][T::FP8_CACHE ? threadIdx.x : 0];
    if (T::FP8_CACHE && FIRST == 0 && work.scales.data && p.kv_scales.dtype == FM_F32)
      fm_cp_async_small<4>(fm_shared_address(scale), work.scales.at({place.page, IS_VALUES}, head),
                           present);
    else if (T::FP8_CACHE && FIRST == 0)
      *scale =
          work.scales.data && present
              ? fm_load_wide(work.scales.at({place.page, IS_VALUES}, head), p.kv_scales.dtype, 0)
              : 1;
    if (!WIDENS)
      shared.full[stage].cp_async_arrive();
    if (T::FP8_CACHE) {
      fm_cp_async_commit();
      awaiting = awaiting << 2 | (!WIDENS ? DELIVERED : IS_VALUES ? OF_VALUES : OF_KEYS);
      fm_cp_async_wait<2>();
      deliver(2);
    }
  }

  template <fm_dtype CODES> FM_DEVICE void widen(uint8_t *tile, uint32_t kind) {
    constexpr int PANELS = T::DIM == 64 ? 1 : 2;
    if (T::Q == FM_F16 && kind == OF_KEYS)
      widen_rows<CODES, FM_F16, PANELS>(tile);
    else
      widen_rows<CODES, FM_BF16, PANELS>(tile);
  }

  /* The stage of that many requests before the latest, which has landed. */
  __device__ __forceinline__ void deliver(int age) {
    const uint32_t own = awaiting >> 2 * age & 3;
    const int stage = pipeline.stage - 1 - age + (pipeline.stage <= age ? T::STAGES : 0);
    awaiting ^= own << 2 * age;
    if (own == DELIVERED)
      return;
    __syncwarp();
    if (T::Q != FM_E4M3 && work.p.k.dtype == FM_E5M2)
      widen<FM_E5M2>(shared.tiles[stage][0], own);
    else
      widen<FM_E4M3>(shared.tiles[stage][0], own);
    shared.full[stage].arrive();
  }

  __device__ __forceinline__ void begin(key_cursor &cursor, int head, const task &own, int tile) {
    request<false, 0>(cursor, head, own, tile);
    if constexpr (T::DIM > 128)
      request<false, 128>(cursor, head, own, tile);
  }
  __device__ __forceinline__ void end(key_cursor &cursor, int head, const task &own, int tile) {
    request<true, 0>(cursor, head, own, tile);
    if constexpr (T::VALUE_DIM > 128)
      request<true, 128>(cursor, head, own, tile);
  }
  __device__ __forceinline__ void flush() {
    if (!T::FP8_CACHE)
      return;
    fm_cp_async_wait<0>();
#pragma unroll 1
    for (int age = 1; age >= 0; age--)
      deliver(age);
  }
};

} // namespace fm_dense_sm90

#endif
