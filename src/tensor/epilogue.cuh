/* The epilogue on a GPU. A thread takes a run of columns in each of several rows, and issues the
 * loads of all of a tensor's runs before it uses any. */
#ifndef FM_TENSOR_EPILOGUE_CUH
#define FM_TENSOR_EPILOGUE_CUH

#include "gpu/convert.cuh"
#include "tensor/job.cuh"

using fm_result_run = fm_lane_floats<FM_RESULT_RUN>;

FM_DEVICE int fm_lowest_tensor(uint32_t tensors) { return __ffs((int)tensors) - 1; }

/* Where a tile's rows and columns are in out and in the epilogue's tensors. */
template <class Tile> struct fm_result_offsets {
  static constexpr int TENSORS = FM_PRODUCT_TENSORS - FM_OUT;
  int64_t rows[TENSORS][Tile::ROWS], columns[TENSORS][Tile::COLUMNS];

  /* A barrier must follow. Rows and columns past the last repeat it. */
  __device__ __forceinline__ void fill(const fm_product_job &job, const Tile &tile) {
#pragma unroll 1
    for (uint32_t left = job.given; left; left &= left - 1) {
      const int tensor = fm_lowest_tensor(left) - FM_OUT;
      const fm_strided &x = job.p.tensors[FM_OUT + tensor];
      for (int i = (int)threadIdx.x; i < Tile::ROWS + Tile::COLUMNS; i += (int)blockDim.x)
        if (i < Tile::ROWS)
          rows[tensor][i] = job.modes.offset(FM_BATCH, x, tile.batch) +
                            job.modes.offset(FM_ROWS, x, min(tile.row + i, job.rows - 1));
        else
          columns[tensor][i - Tile::ROWS] =
              job.modes.offset(FM_COLUMNS, x, min(tile.column + i - Tile::ROWS, job.columns - 1));
    }
  }
};

static __device__ __noinline__ fm_result_run fm_activate_run(fm_activator f, fm_result_run run) {
#pragma unroll
  for (float &x : run.at)
    x = fm_activate(f, x);
  return run;
}

static __device__ __noinline__ uint32_t fm_narrow_to_bytes(fm_dtype dtype, fm_result_run run) {
  uint32_t codes = 0;
#pragma unroll
  for (int i = 0; i < FM_RESULT_RUN; i++)
    codes |= (uint32_t)fm_float_to_byte(dtype, run.at[i]) << 8 * i;
  return codes;
}

/* The runs from a tile's `column` on, in its rows `row`, `row + apart` and so on. */
template <class Tile, int COUNT> struct fm_result_runs {
  const fm_product_job &job;
  const fm_result_offsets<Tile> &offsets;
  int row, apart, column;
  fm_result_run runs[COUNT];

  __device__ __forceinline__ void epilogue(const Tile &tile) {
    if (__builtin_expect(!job.split.is_split(), 1))
      return apply_epilogue(tile);
    for_values([&](int i, int j, float y) {
      const int down = tile.row + row + i * apart;
      const int across = tile.column + column + j;
      if (down < job.rows && across < job.columns)
        job.split.own_partials()[job.element_at(tile.batch, down, across)] = y;
    });
  }

  __device__ __forceinline__ void apply_epilogue(const Tile &tile) {
    if (tile.column + column >= job.columns)
      return;
    if (job.p.scale != 1)
      for_values([&](int, int, float &y) { y *= job.p.scale; });
#pragma unroll 1
    for (uint32_t left = job.given >> FM_INPUT_SCALE | 1 << (FM_MULTIPLIER - FM_INPUT_SCALE); left;
         left &= left - 1) {
      const int tensor = FM_INPUT_SCALE + fm_lowest_tensor(left);
      if (tensor == FM_MULTIPLIER)
        activate();
      if (job.given >> tensor & 1)
        apply(tensor);
    }
    fm_with_width(job.p.tensors[FM_OUT].dtype, [&](auto element) {
      store<decltype(element)>(job.rows - tile.row, job.columns - tile.column);
    });
  }

private:
  template <class Element> using packet = fm_element_packet<Element, FM_RESULT_RUN>;

  template <class Function> __device__ __forceinline__ void for_values(Function function) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
#pragma unroll
      for (int j = 0; j < FM_RESULT_RUN; j++)
        function(i, j, runs[i].at[j]);
  }

  template <class Element>
  __device__ __forceinline__ Element *address(int tensor, int i, int j) const {
    return (Element *)job.p.tensors[tensor].data + offsets.rows[tensor - FM_OUT][row + i * apart] +
           offsets.columns[tensor - FM_OUT][column + j];
  }

  __device__ __forceinline__ void activate() {
    if (job.p.activator.kind == FM_ACTIVATION_RELU)
      for_values([](int, int, float &y) { y = fm_relu(y); });
    else if (job.p.activator.kind != FM_ACTIVATION_NONE)
#pragma unroll
      for (fm_result_run &run : runs)
        run = fm_activate_run(job.p.activator, run);
  }

  template <class Element>
  __device__ __forceinline__ void load(int tensor, fm_result_run (&values)[COUNT]) {
    packet<Element> codes[COUNT] = {};
    if (job.in_runs >> tensor & 1) {
#pragma unroll
      for (int i = 0; i < COUNT; i++)
        codes[i] = *(const packet<Element> *)address<Element>(tensor, i, 0);
    } else {
      for_values([&](int i, int j, float) {
        fm_put_element(codes[i], j, *address<Element>(tensor, i, j));
      });
    }
    const auto widen = [&](fm_dtype dtype) {
#pragma unroll
      for (int i = 0; i < COUNT; i++)
        values[i] = fm_widen_elements<FM_RESULT_RUN>(dtype, codes[i]);
    };
    /* One branch for all runs, where the compiler would work out both types of each. */
    if (sizeof(Element) == 2 && job.p.tensors[tensor].dtype == FM_BF16)
      widen(FM_BF16);
    else
      widen(sizeof(Element) == 2 ? FM_F16 : job.p.tensors[tensor].dtype);
  }

  __device__ __forceinline__ void apply(int tensor) {
    fm_result_run values[COUNT];
    fm_with_width(job.p.tensors[tensor].dtype,
                  [&](auto element) { load<decltype(element)>(tensor, values); });
    const fm_epilogue_step step = fm_step_for(&job.p, tensor);
    if (step.adds)
      for_values([&](int i, int j, float &y) { y = fmaf(step.factor, values[i].at[j], y); });
    else if (step.divides)
      for_values([&](int i, int j, float &y) { y /= values[i].at[j]; });
    else
      for_values([&](int i, int j, float &y) { y *= values[i].at[j]; });
  }

  template <class Element> __device__ __forceinline__ void store(int rows, int columns) const {
    constexpr int PER_WORD = packet<Element>::PER_WORD;
    const fm_dtype dtype = job.p.tensors[FM_OUT].dtype;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      packet<Element> codes;
      if constexpr (PER_WORD == 1)
        codes = fm_narrow<FM_F32>(runs[i]);
      else if constexpr (PER_WORD == 2)
        codes = dtype == FM_BF16 ? fm_narrow<FM_BF16>(runs[i]) : fm_narrow<FM_F16>(runs[i]);
      else
        codes.word[0] = fm_narrow_to_bytes(dtype, runs[i]);
      if (row + i * apart >= rows)
        break;
      if (job.in_runs >> FM_OUT & 1)
        *(packet<Element> *)address<Element>(FM_OUT, i, 0) = codes;
      else
#pragma unroll
        for (int j = 0; j < FM_RESULT_RUN; j++)
          if (column + j < columns)
            *address<Element>(FM_OUT, i, j) =
                (Element)(codes.word[j / PER_WORD] >> j % PER_WORD * (32 / PER_WORD));
    }
  }
};

#endif
