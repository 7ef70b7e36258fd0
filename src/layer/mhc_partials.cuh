/* How a GPU splits mHC's projection along K, so that a token's bits do not depend on the batch.
 *
 * A stage is 64 elements of one stream, and the streams take turns. A part is 3 or 4 stages, summed
 * from zero. A group is 8 parts added in order in fp32, and the groups are added in order in
 * double. With few tokens a CTA takes one part, and with many a whole group, which leaves an eighth
 * of the partials. The additions are the same either way. */
#ifndef FM_LAYER_MHC_PARTIALS_CUH
#define FM_LAYER_MHC_PARTIALS_CUH

#include "core/arena.h"
#include "gpu/warp.cuh"
#include "layer/mhc.h"

constexpr int FM_MHC_STAGE = 64, FM_MHC_GROUP = 8;
constexpr int FM_MHC_SUMS = FM_MHC_MAX_COLUMNS + 1; /* room for N products, and then the squares */

struct fm_mhc_partials {
  int stages, part_stages;
  int cta_parts; /* 1 or FM_MHC_GROUP */
  int splits;    /* CTAs along K */
  float *sums;   /* [T, splits, FM_MHC_SUMS] */

  __device__ __forceinline__ float *of(int64_t token, int split) const {
    return sums + (token * splits + split) * FM_MHC_SUMS;
  }

  __device__ __forceinline__ float total(int64_t token, int column) const {
    constexpr int IN_FLIGHT = 4 * FM_MHC_GROUP;
    const float *from = of(token, 0) + column;
    double whole = 0;
#pragma unroll 1
    for (int left = splits; left > 0; left -= IN_FLIGHT) {
      float terms[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++, from += FM_MHC_SUMS)
        terms[i] = i < left ? *from : 0;
      float group = 0;
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) {
        group += terms[i];
        if (cta_parts > 1 || i % FM_MHC_GROUP == FM_MHC_GROUP - 1) {
          whole += group;
          group = 0;
        }
      }
    }
    return (float)whole;
  }
};

fm_mhc_partials fm_plan_mhc_partials(const fm_mhc_problem &p, const fm_exec *exec, fm_arena *arena);

/* With previous_pre it writes `out` too, while the streams are at hand. */
fm_status fm_launch_mhc_partials(const fm_mhc_problem &p, const fm_mhc_partials &partials,
                                 const fm_exec *exec);

#endif
