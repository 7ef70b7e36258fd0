/* Warpgroups, named barriers, mbarriers and proxy fences. */
#ifndef FM_SM90_SYNC_CUH
#define FM_SM90_SYNC_CUH

#include "gpu/memory.cuh"

constexpr int FM_WARPGROUP = 128;
constexpr size_t FM_SM90_SHARED_BYTES = 227 << 10;

FM_DEVICE uint32_t fm_shared_address(const void *pointer) {
  return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* Shows the compiler that a value is the same across the warp, so that it, and whatever it steers,
 * can live in uniform registers. */
FM_DEVICE int fm_uniform(int value) { return (int)__reduce_or_sync(~0u, value); }

/* fm_shared, whose every use would work out the address again from a slow special register. */
template <class Layout> FM_DEVICE Layout &fm_shared_once() {
  const int address = fm_uniform((int)fm_shared_address(&fm_shared<Layout>()));
  return *(Layout *)__cvta_shared_to_generic((uint32_t)address);
}

FM_DEVICE int fm_warpgroup_index() { return fm_uniform((int)threadIdx.x / FM_WARPGROUP); }

/* True in one lane. Unlike a test of the lane's number, it keeps uniform registers usable. */
FM_DEVICE bool fm_elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

/* Named barriers 1 to 15; `threads` counts those that wait and those that only arrive. */
FM_DEVICE void fm_named_barrier_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
FM_DEVICE void fm_named_barrier_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

/* A group, in the sense of gpu/warp.cuh. Warpgroup i uses named barrier 1 + i. */
struct fm_warpgroup {
  static constexpr int size = FM_WARPGROUP;
  int index;
  __device__ int thread() const { return (int)(threadIdx.x % FM_WARPGROUP); }
  __device__ void sync() const { fm_named_barrier_sync(1 + index, size); }
};

template <int REGISTERS> FM_DEVICE void fm_reg_alloc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS> FM_DEVICE void fm_reg_dealloc() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

/* The first half of fm_grid_dependency_sync. */
FM_DEVICE void fm_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }

/* Orders ordinary shared-memory writes before reads by the tensor cores or TMA. */
FM_DEVICE void fm_fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Orders mbarrier.init before the next barrier, for TMA and the cluster too. */
FM_DEVICE void fm_fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

struct alignas(8) fm_mbarrier {
  uint64_t state;

  __device__ __forceinline__ uint32_t address() const { return fm_shared_address(this); }

  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }
  /* Before another init. */
  __device__ __forceinline__ void invalidate() {
    asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }
  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  /* Arrives, and holds the phase open until bulk copies have delivered `bytes`. */
  __device__ __forceinline__ void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
  /* Arrives once this thread's earlier fm_cp_async_4 and fm_cp_async_16 calls have landed. */
  __device__ __forceinline__ void cp_async_arrive() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }
  /* Whether the phase of this parity is over. A new barrier has finished one of parity 1. */
  __device__ __forceinline__ bool test(uint32_t parity) const {
    uint32_t over;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 "
                 "%0, 1, 0, p; }"
                 : "=r"(over)
                 : "r"(address()), "r"(parity)
                 : "memory");
    return over;
  }
  __device__ __forceinline__ void wait(uint32_t parity) const {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p "
                 "bra again; }" ::"r"(address()),
                 "r"(parity)
                 : "memory");
  }
  /* The same, but it asks again less often, which saves issue slots and power. */
  __device__ __forceinline__ void wait_long(uint32_t parity) const {
    constexpr uint32_t NANOSECONDS = 10000;
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1, %2; "
                 "@!p bra again; }" ::"r"(address()),
                 "r"(parity), "r"(NANOSECONDS)
                 : "memory");
  }
};

/* A position in a pipeline's stages, with the parity of its barriers' current phase. */
template <int STAGES> struct fm_pipeline_state {
  int stage = 0;
  uint32_t parity = 0;

  /* Of the number of advances so far. */
  __device__ __forceinline__ uint32_t step_parity() const { return (parity * STAGES + stage) % 2; }

  __device__ __forceinline__ void advance() {
    if (++stage == STAGES) {
      stage = 0;
      parity ^= 1;
    }
  }
};

#endif
