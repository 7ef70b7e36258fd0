/* Thread block clusters and distributed shared memory. A CTA launched without one is a cluster by
 * itself. */
#ifndef FM_SM90_CLUSTER_CUH
#define FM_SM90_CLUSTER_CUH

#include "sm90/sync.cuh"

FM_DEVICE int fm_cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

FM_DEVICE int fm_cluster_index() {
  int index;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

FM_DEVICE void fm_cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
FM_DEVICE void fm_cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/* Waits for every thread of the cluster that has not exited. Orders no memory. */
FM_DEVICE void fm_cluster_sync_relaxed() {
  fm_cluster_arrive_relaxed();
  fm_cluster_wait();
}

/* The same, after which the cluster sees what each CTA has put in its own shared memory. */
FM_DEVICE void fm_cluster_sync() {
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 8 /* the lighter fence needs PTX 8.6 */
  asm volatile("fence.acq_rel.cluster;" ::: "memory");
#else
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#endif
  fm_cluster_sync_relaxed();
}

/* The address of this shared-memory variable in the CTA of that rank. */
FM_DEVICE uint32_t fm_map_to_cta(const void *variable, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(fm_shared_address(variable)), "r"(rank));
  return address;
}

FM_DEVICE float4 fm_load_from_cta(const float4 &variable, int rank) {
  float4 v;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(fm_map_to_cta(&variable, rank))
               : "memory");
  return v;
}

FM_DEVICE int4 fm_load_from_cta(const int4 &variable, int rank) {
  const float4 v = fm_load_from_cta((const float4 &)variable, rank);
  return {__float_as_int(v.x), __float_as_int(v.y), __float_as_int(v.z), __float_as_int(v.w)};
}

/* Of 4 or 8 bytes. */
template <class Word> FM_DEVICE Word fm_load_word_from_cta(const Word &variable, int rank) {
  Word word;
  const uint32_t address = fm_map_to_cta(&variable, rank);
  if constexpr (sizeof word == 4)
    asm volatile("ld.shared::cluster.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  else
    asm volatile("ld.shared::cluster.b64 %0, [%1];" : "=l"(word) : "r"(address) : "memory");
  return word;
}

/* Completes its bytes on that CTA's `done`, which costs far less than a fence. */
FM_DEVICE void fm_store_to_cta(int32_t &variable, int32_t value, fm_mbarrier &done, int rank) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                   fm_map_to_cta(&variable, rank)),
               "r"(value), "r"(fm_map_to_cta(&done, rank))
               : "memory");
}
FM_DEVICE void fm_store_to_cta(uint64_t &variable, uint64_t value, fm_mbarrier &done, int rank) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
                   fm_map_to_cta(&variable, rank)),
               "l"(value), "r"(fm_map_to_cta(&done, rank))
               : "memory");
}

FM_DEVICE void fm_store_to_cta(float4 &variable, float4 value, fm_mbarrier &done, int rank) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, "
               "%4}, [%5];" ::"r"(fm_map_to_cta(&variable, rank)),
               "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w),
               "r"(fm_map_to_cta(&done, rank))
               : "memory");
}

/* At a barrier whose address fm_map_to_cta gave. */
FM_DEVICE void fm_arrive_at(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

FM_DEVICE void fm_arrive_in_cta(const fm_mbarrier &barrier, int rank) {
  fm_arrive_at(fm_map_to_cta(&barrier, rank));
}

#endif
