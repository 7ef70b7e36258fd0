/* Copying the operands that are not as the kernels read them. A block takes a tile of the copy,
 * reads it the way that its source lies, and writes it by lines. Bound by its narrow reads. */
#include "basic/run.cuh"
#include "gpu/launch.cuh"
#include "tensor/element.cuh"
#include "tensor/job.cuh"

#include <stdlib.h>

namespace {

constexpr int THREADS = 256;
constexpr int TILE = 4096, WIDEST = 64, MOST_LINES = TILE / FM_TERM_RUN;
constexpr int SOURCES = 3;
enum { LINES, TERMS }; /* groups of modes */

struct copy {
  fm_divided_modes modes;
  fm_strided sources[SOURCES]; /* an operand, its addend and its multiplier */
  void *to;
  fm_dtype type;
  int64_t lines, terms, pitch;
  int width_bits; /* of a tile */
  bool reads_across;
};

struct copy_shared {
  int64_t lines[SOURCES][MOST_LINES], terms[SOURCES][WIDEST];
  float values[TILE + MOST_LINES];
};

/* Calls use(i, value) for a thread's elements of one source. All are asked for before any is used.
 */
template <class Element, class Offset, class Use>
FM_DEVICE void read(const fm_strided &x, Offset offset, Use use) {
  Element codes[TILE / THREADS];
#pragma unroll
  for (int i = 0; i < TILE / THREADS; i++)
    codes[i] = ((const Element *)x.data)[offset(i)];
#pragma unroll
  for (int i = 0; i < TILE / THREADS; i++)
    if constexpr (sizeof(Element) == 4)
      use(i, codes[i]);
    else if constexpr (sizeof(Element) == 2)
      use(i, x.dtype == FM_BF16 ? fm_bf16_to_float(codes[i]) : fm_widen_f16(codes[i]));
    else
      use(i, fm_widen_byte(x.dtype, codes[i]));
}

__global__ __launch_bounds__(THREADS, 3) void copy_tiles(const __grid_constant__ copy c,
                                                         const int across) {
  __shared__ copy_shared shared;
  const int width = 1 << c.width_bits;
  const int height = TILE >> c.width_bits;
  const int64_t first_line = (int64_t)(blockIdx.x / across) * height;
  const int64_t first_term = (int64_t)(blockIdx.x % across) * width;
  for (int s = 0; s < SOURCES; s++)
    for (int i = (int)threadIdx.x; c.sources[s].data && i < height + width; i += THREADS)
      if (i < height)
        shared.lines[s][i] =
            c.modes.offset(LINES, c.sources[s], fm_min(first_line + i, c.lines - 1));
      else
        shared.terms[s][i - height] =
            c.modes.offset(TERMS, c.sources[s], fm_min(first_term + i - height, c.terms - 1));
  __syncthreads();

  const auto place = [&](int i) {
    const int at = i * THREADS + (int)threadIdx.x;
    return c.reads_across ? make_int2(at & (height - 1), (at << c.width_bits) / TILE)
                          : make_int2(at >> c.width_bits, at & (width - 1));
  };
#pragma unroll 1
  for (int s = 0; s < SOURCES; s++) {
    const fm_strided &x = c.sources[s];
    const auto offset = [&](int i) {
      return shared.lines[s][place(i).x] + shared.terms[s][place(i).y];
    };
    const auto use = [&](int i, float value) {
      float &so_far = shared.values[place(i).x * (width + 1) + place(i).y];
      so_far = s == 0 ? value : s == 1 ? so_far + value : so_far * value;
    };
    if (!x.data)
      continue;
    if (x.dtype == FM_F32)
      read<float>(x, offset, use);
    else if (x.dtype == FM_BF16 || x.dtype == FM_F16)
      read<uint16_t>(x, offset, use);
    else
      read<uint8_t>(x, offset, use);
  }
  __syncthreads();

  for (int at = (int)threadIdx.x * FM_TERM_RUN; at < TILE; at += THREADS * FM_TERM_RUN) {
    const int line = at >> c.width_bits;
    const int term = at & (width - 1);
    fm_lane_floats<FM_TERM_RUN> run;
#pragma unroll
    for (int i = 0; i < FM_TERM_RUN; i++)
      run.at[i] =
          first_term + term + i < c.terms ? shared.values[line * (width + 1) + term + i] : 0;
    if (first_line + line < c.lines && first_term + term < c.pitch)
      fm_with_dtype(c.type, [&](auto type) {
        using element = typename fm_lane_codes<decltype(type)::value, FM_TERM_RUN>::element;
        fm_narrow<decltype(type)::value>(run).template store<true>(
            (element *)c.to + (first_line + line) * c.pitch + first_term + term, FM_TERM_RUN);
      });
  }
}

/* One mode of an operand, and where its stride is kept. */
struct operand_mode {
  int64_t size;
  int64_t *strides[SOURCES];
};

/* An operand's modes in the order of its copy. The last `terms` of them make a line. */
struct operand {
  fm_strided *sources;
  operand_mode modes[FM_MAX_MODES] = {};
  int count = 0, terms = 0;

  void add(const fm_modes &all, int first, int end) {
    for (int mode = first; mode < end; mode++)
      modes[count++] = {
          all.size[mode],
          {&sources[0].stride[mode], &sources[1].stride[mode], &sources[2].stride[mode]}};
  }
  void add_group(const fm_modes &all, int group) {
    add(all, all.first[group], all.first[group + 1]);
  }

  /* Whether the modes from `first` on step as one contiguous run. */
  bool is_dense_from(int first) const {
    int64_t run = 1;
    for (int i = count - 1; i >= first; run *= modes[i--].size)
      if (modes[i].size > 1 && *modes[i].strides[0] != run)
        return false;
    return run % FM_TERM_RUN == 0;
  }

  bool is_ready(fm_dtype type, int dense_modes) const {
    bool ready = sources[0].dtype == type && !sources[1].dtype && !sources[2].dtype &&
                 (uintptr_t)sources[0].data % 16 == 0 && is_dense_from(count - terms) &&
                 is_dense_from(count - dense_modes);
    for (int i = 0; i < count - dense_modes; i++)
      ready &= *modes[i].strides[0] % FM_TERM_RUN == 0;
    return ready;
  }

  /* Describes its copy, and points the operand at that. */
  copy replace(fm_dtype type, fm_arena *arena) const {
    copy c = {};
    memcpy(c.sources, sources, sizeof c.sources);
    c.type = type;
    fm_modes own = {};
    for (int i = 0; i < count; i++) {
      const int mode = fm_add_mode(&own, i < count - terms ? LINES : TERMS, modes[i].size);
      for (int s = 0; s < SOURCES; s++)
        c.sources[s].stride[mode] = modes[i].strides[s] ? *modes[i].strides[s] : 0;
    }
    for (const int group : {LINES, TERMS})
      fm_simplify_group(&own, group, nullptr, c.sources, SOURCES);
    c.modes = fm_divided_modes::of(own);
    c.lines = fm_group_size(&own, LINES);
    c.terms = fm_group_size(&own, TERMS);
    c.pitch = fm_round_up(c.terms, FM_TERM_RUN);
    c.width_bits = fm_bits_to_hold(fm_clamp(c.pitch, FM_TERM_RUN, WIDEST));
    const int64_t line_step = llabs(fm_inner_stride(&own, LINES, c.sources));
    c.reads_across = line_step && line_step < llabs(fm_inner_stride(&own, TERMS, c.sources));
    c.to = fm_arena_take(arena, c.lines * c.pitch, fm_dtype_size(type));

    sources[0].data = c.to;
    sources[0].dtype = type;
    int64_t stride = c.pitch;
    for (int i = count - terms - 1; i >= 0; stride *= modes[i--].size)
      *modes[i].strides[0] = stride;
    return c;
  }
};

operand left_operand(fm_tensor_product &p) {
  const fm_modes &modes = p.modes;
  operand x = {&p.tensors[FM_LEFT]};
  if (!p.window.exists) {
    for (const int group : {FM_BATCH, FM_ROWS, FM_DEPTH})
      x.add_group(modes, group);
    x.terms = modes.first[FM_MODE_GROUPS] - modes.first[FM_DEPTH];
    return x;
  }
  x.add(modes, FM_IMAGE_MODE, FM_IMAGE_MODE + 1);
  for (int d = 0; d < 3; d++)
    x.modes[x.count++] = {p.window.size[d], {&p.window.pitch[d]}};
  x.add_group(modes, FM_BATCH);
  const int channel = p.depthwise ? FM_FILTER_MODE : FM_CHANNEL_MODE;
  x.add(modes, channel, channel + 1);
  x.terms = 1;
  return x;
}

operand right_operand(fm_tensor_product &p) {
  operand x = {&p.tensors[FM_RIGHT]};
  x.add_group(p.modes, FM_BATCH);
  x.add_group(p.modes, p.depthwise ? FM_DEPTH : FM_COLUMNS);
  x.add_group(p.modes, p.depthwise ? FM_COLUMNS : FM_DEPTH);
  x.terms = p.window.exists ? 1 : p.modes.first[FM_MODE_GROUPS] - p.modes.first[FM_DEPTH];
  return x;
}

struct plan {
  fm_product_job job = {};
  copy copies[2] = {};

  plan(const void *problem, fm_arena *arena) {
    fm_tensor_product &p = job.p = *(const fm_tensor_product *)problem;
    fm_modes &modes = p.modes;
    const int depth_modes = modes.first[FM_MODE_GROUPS] - modes.first[FM_DEPTH];
    if (const operand x = left_operand(p); !x.is_ready(p.type, x.terms))
      copies[0] = x.replace(p.type, arena);
    if (const operand x = right_operand(p); p.depthwise || !x.is_ready(p.type, depth_modes))
      copies[1] = x.replace(p.type, arena);
    int64_t depth = fm_round_up(fm_group_size(&modes, FM_DEPTH), FM_TERM_RUN);
    if (p.window.exists) {
      int64_t &channels = modes.size[FM_CHANNEL_MODE];
      channels = fm_round_up(channels, p.depthwise ? 1 : FM_TERM_RUN);
      depth = fm_group_size(&modes, FM_DEPTH);
    }
    job.modes = fm_divided_modes::of(modes);
    job.batch = (int32_t)fm_group_size(&modes, FM_BATCH);
    job.rows = (int32_t)fm_group_size(&modes, FM_ROWS);
    job.columns = (int32_t)fm_group_size(&modes, FM_COLUMNS);
    job.depth = (int32_t)depth;
    for (int i = FM_OUT; i < FM_PRODUCT_TENSORS && job.columns > 1; i++)
      if (p.tensors[i].dtype)
        job.in_runs |= (uint32_t)fm_has_aligned_runs(&modes, &p.tensors[i],
                                                     modes.first[FM_DEPTH] - 1, FM_RESULT_RUN)
                       << i;
  }
};

} // namespace

size_t fm_product_job_workspace(const void *problem, const fm_exec *) {
  fm_arena arena = {};
  const plan counting(problem, &arena);
  return fm_arena_bytes(&arena);
}

fm_status fm_prepare_product_job(const void *problem, const fm_exec *exec, fm_product_job *job) {
  fm_arena arena = fm_arena_of(exec);
  const plan call(problem, &arena);
  *job = call.job;
  for (const copy &c : call.copies) {
    if (c.lines == 0 || c.terms == 0)
      continue;
    const int across = (int)fm_ceil_div(c.pitch, 1 << c.width_bits);
    const int64_t blocks = fm_ceil_div(c.lines, TILE >> c.width_bits) * across;
    FM_TRY(fm_launch(copy_tiles, {(unsigned)blocks, THREADS, 0}, exec, c, across));
  }
  return FM_OK;
}
