/* The epilogue on a GPU. A thread takes a run of columns in each of several rows, and asks for all
 * of a tensor's runs before it uses any. */
#ifndef FM_TENSOR_EPILOGUE_CUH
#define FM_TENSOR_EPILOGUE_CUH

#include "basic/run.cuh"
#include "tensor/element.cuh"
#include "tensor/job.cuh"

#include <type_traits>

using fm_result_run = fm_lane_floats<FM_RESULT_RUN>;

/* Where a block's rows and columns are in out and in the epilogue's tensors. */
template <class Block> struct fm_result_offsets {
  static constexpr int TENSORS = FM_PRODUCT_TENSORS - FM_OUT;
  int64_t rows[TENSORS][Block::ROWS], columns[TENSORS][Block::COLUMNS];

  /* A barrier must follow. Rows and columns past the last repeat it. */
  __device__ __forceinline__ void fill(const fm_product_job &job, const Block &block) {
#pragma unroll 1
    for (int tensor = 0; tensor < TENSORS; tensor++) {
      const fm_strided &x = job.p.tensors[FM_OUT + tensor];
      for (int i = (int)threadIdx.x; x.data && i < Block::ROWS + Block::COLUMNS;
           i += (int)blockDim.x)
        if (i < Block::ROWS)
          rows[tensor][i] = job.modes.offset(FM_BATCH, x, block.batch) +
                            job.modes.offset(FM_ROWS, x, min(block.row + i, job.rows - 1));
        else
          columns[tensor][i - Block::ROWS] =
              job.modes.offset(FM_COLUMNS, x, min(block.column + i - Block::ROWS, job.columns - 1));
    }
  }
};

/* Calls function(element) with a value of an unsigned type as wide as the dtype. */
template <class Function> FM_DEVICE void fm_with_width(fm_dtype dtype, Function function) {
  if (dtype == FM_F32)
    function(uint32_t{});
  else if (dtype == FM_BF16 || dtype == FM_F16)
    function(uint16_t{});
  else
    function(uint8_t{});
}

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

/* The runs from a block's `column` on, in its rows `row`, `row + apart` and so on. */
template <class Block, int COUNT> struct fm_result_runs {
  const fm_product_job &job;
  const fm_result_offsets<Block> &offsets;
  int row, apart, column;
  fm_result_run runs[COUNT];

  __device__ __forceinline__ void finish(const Block &block) {
    if (block.column + column >= job.columns)
      return;
    for_values([&](int, int, float &y) { y *= job.p.scale; });
#pragma unroll 1
    for (int tensor = FM_INPUT_SCALE; tensor < FM_PRODUCT_TENSORS; tensor++) {
      if (tensor == FM_MULTIPLIER)
        activate();
      if (job.p.tensors[tensor].data)
        apply(tensor);
    }
    fm_with_width(job.p.tensors[FM_OUT].dtype, [&](auto element) {
      store<decltype(element)>(job.rows - block.row, job.columns - block.column);
    });
  }

private:
  template <class Element> using packet = fm_packet<sizeof(Element), Element>;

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
    constexpr int PER_WORD = packet<Element>::PER_WORD;
    packet<Element> codes[COUNT] = {};
    if (job.in_runs >> tensor & 1) {
#pragma unroll
      for (int i = 0; i < COUNT; i++)
        codes[i] = *(const packet<Element> *)address<Element>(tensor, i, 0);
    } else {
      for_values([&](int i, int j, float) {
        codes[i].word[j / PER_WORD] |= (uint32_t)*address<Element>(tensor, i, j)
                                       << j % PER_WORD * (32 / PER_WORD);
      });
    }
    const fm_dtype dtype = job.p.tensors[tensor].dtype;
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      if constexpr (PER_WORD == 1)
        values[i] = fm_lane_codes<FM_F32, FM_RESULT_RUN>{codes[i]}.widen();
      else if constexpr (PER_WORD == 2)
        values[i] = dtype == FM_BF16 ? fm_lane_codes<FM_BF16, FM_RESULT_RUN>{codes[i]}.widen()
                                     : fm_lane_codes<FM_F16, FM_RESULT_RUN>{codes[i]}.widen();
      else
#pragma unroll
        for (int j = 0; j < FM_RESULT_RUN; j++)
          values[i].at[j] = fm_widen_byte(dtype, (uint8_t)(codes[i].word[0] >> 8 * j));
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
