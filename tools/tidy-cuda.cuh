/* The loads and stores with cache hints, which Clang's CUDA headers lack in the host pass. */
#pragma clang system_header

template <typename T> __device__ T __ldca(const T *from);
template <typename T> __device__ T __ldcg(const T *from);
template <typename T> __device__ T __ldcs(const T *from);
template <typename T> __device__ void __stcg(T *to, T value);
template <typename T> __device__ void __stcs(T *to, T value);
