/* Moving a thread's registers to and from a run of f32, bf16 or f16 elements that lie `step`
 * elements apart. At most `count` of them are touched, and a load fills the rest with zeros. */
#ifndef FM_GPU_RUN_CUH
#define FM_GPU_RUN_CUH

#include "gpu/lane.cuh"
#include "gpu/numeric.cuh"

template <int WORDS, class Element>
FM_DEVICE fm_packet<WORDS, Element> fm_run_load(const Element *from, int64_t step, int count) {
  using packet = fm_packet<WORDS, Element>;
  constexpr int PER_WORD = packet::PER_WORD;
  if (step == 1 && count >= WORDS * PER_WORD && (uintptr_t)from % alignof(packet) == 0)
    return *(const packet *)from;
  packet gathered = {};
  if (count > 0)
#pragma unroll
    for (int i = 0; i < WORDS * PER_WORD; i++, from += step)
      if (i < count)
        gathered.word[i / PER_WORD] |= (uint32_t)*from << i % PER_WORD * 16;
  return gathered;
}

template <fm_dtype TYPE, int N>
FM_DEVICE typename fm_lane_codes<TYPE, N>::packet fm_narrow(const fm_lane_floats<N> &x) {
  typename fm_lane_codes<TYPE, N>::packet codes;
#pragma unroll
  for (int i = 0; i < N; i += codes.PER_WORD)
    if constexpr (TYPE == FM_F32)
      codes.word[i] = fm_bits_of(x.at[i]);
    else
      codes.word[i / 2] = fm_narrow_pair(TYPE, x.at[i], x.at[i + 1]);
  return codes;
}

/* At most `count` neighbours from row[first] on, of any of the three dtypes. WHOLE promises that
 * all are there, and aligned. */
template <bool WHOLE, int N>
FM_DEVICE fm_lane_floats<N> fm_load_run(const void *row, fm_dtype dtype, int first, int count) {
  fm_lane_floats<N> x;
  fm_with_dtype(dtype, [&](auto type) {
    x = fm_lane_codes<decltype(type)::value, N>::template load<WHOLE>(row, first, count).widen();
  });
  return x;
}

template <bool WHOLE, int N>
FM_DEVICE void fm_store_run(void *row, fm_dtype dtype, int first, int count,
                            const fm_lane_floats<N> &x) {
  if (dtype == FM_F32)
    fm_narrow<FM_F32>(x).template store<WHOLE>((uint32_t *)row + first, count);
  else
    (dtype == FM_BF16 ? fm_narrow<FM_BF16>(x) : fm_narrow<FM_F16>(x))
        .template store<WHOLE>((uint16_t *)row + first, count);
}

/* `offset` is the run's place in `data`, in elements. */
template <fm_dtype TYPE, int N>
FM_DEVICE void fm_run_store(void *data, int64_t offset, int64_t step, int count,
                            const fm_lane_floats<N> &x) {
  using element = typename fm_lane_codes<TYPE, N>::element;
  const auto codes = fm_narrow<TYPE>(x);
  element *to = (element *)data + offset;
  if (step == 1 && count >= N && (uintptr_t)to % alignof(decltype(codes)) == 0) {
    codes.template store<true>(to, N);
    count = 0;
  }
  if (count > 0)
#pragma unroll
    for (int i = 0; i < N; i++, to += step)
      if (i < count)
        *to = (element)(codes.word[i / codes.PER_WORD] >> i % codes.PER_WORD * 16);
}

#endif
