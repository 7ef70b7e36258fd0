/* The producer for a 16-bit cache. Runs of keys within a page come by TMA, and the others by
 * cp.async. */
#ifndef FM_ATTENTION_DENSE_SM90_WIDE_PRODUCER_CUH
#define FM_ATTENTION_DENSE_SM90_WIDE_PRODUCER_CUH

#include "attention/dense/sm90/wide_consumer.cuh"

namespace fm_dense_sm90 {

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

  FM_DEVICE int key() { return (int)threadIdx.x; }

  /* Fills a stage with the columns from FIRST on. */
  template <bool IS_VALUES, int FIRST>
  __device__ __forceinline__ void request(key_cursor &cursor, const task &own, int tile) {
    constexpr int LEFT = (IS_VALUES ? T::VALUE_DIM : T::DIM) - FIRST;
    constexpr int PANELS = LEFT == 64 ? 1 : 2;
    const fm_key_place place = cursor.place;
    const int head = fm_uniform(own.kv_head);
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
      shared.notes[stage].write(own, tile, bits, work.prescales);
    if (work.box_keys && bits == ~0u)
      return tma_load_rows<PANELS>(work, work.tma_descs[IS_VALUES], to, place, head, 2 * FIRST,
                                   shared.full[stage]);
    copy_rows<PANELS, FM_WARP_SIZE / 4>(to, PANEL_BYTES,
                                        work.arrays[IS_VALUES].at(place, head) + 2 * FIRST,
                                        work.row_bytes[IS_VALUES] - 2 * FIRST, present);
    shared.full[stage].cp_async_arrive();
  }

  __device__ __forceinline__ void begin(key_cursor &cursor, const task &own, int tile) {
    request<false, 0>(cursor, own, tile);
    if constexpr (T::DIM > 128)
      request<false, 128>(cursor, own, tile);
  }
  __device__ __forceinline__ void end(key_cursor &cursor, const task &own, int tile) {
    request<true, 0>(cursor, own, tile);
    if constexpr (T::VALUE_DIM > 128)
      request<true, 128>(cursor, own, tile);
  }
  __device__ __forceinline__ void flush() {}
};

} // namespace fm_dense_sm90

#endif
