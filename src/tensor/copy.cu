/* A CTA takes a tile of the copy. It reads runs along the operand's densest dimension, and if that
 * is across the lines, transposes them in shared memory. Bound by memory bandwidth where runs are
 * aligned. */
#include "tensor/copy.cuh"

#include "gpu/convert.cuh"
#include "gpu/launch.cuh"

#include <stdlib.h>

namespace {

constexpr int THREADS = 256, RUN = FM_TERM_RUN, RUNS = 2;
constexpr int TILE = THREADS * RUNS * RUN, WIDEST = 64, MOST_LINES = TILE / RUN;

using run = fm_lane_floats<RUN>;

/* Where a tile's lines and terms are. Those past the last repeat the last run, or element. */
struct offsets {
  int64_t lines[FM_COPY_SOURCES][MOST_LINES], terms[FM_COPY_SOURCES][WIDEST];
};

/* The line and the term at which this thread's run i starts. */
FM_DEVICE int2 start_of(const fm_operand_copy &c, int i, bool across) {
  const int at = (i * THREADS + (int)threadIdx.x) * RUN;
  return across ? make_int2(at & ((TILE >> c.width_bits) - 1), (at << c.width_bits) / TILE)
                : make_int2(at >> c.width_bits, at & ((1 << c.width_bits) - 1));
}

template <class Element>
FM_DEVICE void read(const fm_operand_copy &c, const offsets &at, int source, run (&values)[RUNS]) {
  using packet = fm_element_packet<Element, RUN>;
  packet codes[RUNS] = {};
#pragma unroll
  for (int i = 0; i < RUNS; i++) {
    const int2 start = start_of(c, i, c.reads_across);
    const int64_t *line = &at.lines[source][start.x];
    const int64_t *term = &at.terms[source][start.y];
    const Element *from =
        (const Element *)c.sources[source].data + (c.reads_across ? *term : *line);
    const int64_t *along = c.reads_across ? line : term;
    if (c.in_runs >> source & 1)
      codes[i] = *(const packet *)(from + *along);
    else
#pragma unroll
      for (int j = 0; j < RUN; j++)
        fm_put_element(codes[i], j, from[along[j]]);
  }
#pragma unroll
  for (int i = 0; i < RUNS; i++)
    values[i] = fm_widen_elements<RUN>(c.sources[source].dtype, codes[i]);
}

FM_DEVICE void transpose(const fm_operand_copy &c, run (&values)[RUNS]) {
  /* As [term][line], with a run's elements in banks of their own. */
  __shared__ float tile[TILE + TILE / 32 + WIDEST];
  const auto place = [&](int line, int term) {
    const int at = (term * TILE >> c.width_bits) + line;
    return at + at / 32 + term;
  };
#pragma unroll
  for (int i = 0; i < RUNS; i++)
#pragma unroll
    for (int j = 0; j < RUN; j++)
      tile[place(start_of(c, i, true).x, start_of(c, i, true).y) + j] = values[i].at[j];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < RUNS; i++)
#pragma unroll
    for (int j = 0; j < RUN; j++)
      values[i].at[j] = tile[place(start_of(c, i, false).x, start_of(c, i, false).y + j)];
}

__global__ __launch_bounds__(THREADS, 4) void copy_tiles(const __grid_constant__ fm_operand_copy c,
                                                         const unsigned across) {
  __shared__ offsets at;
  fm_grid_dependency_sync();
  const int width = 1 << c.width_bits;
  const int height = TILE >> c.width_bits;
  const int64_t first_line = (int64_t)(blockIdx.x / across) * height;
  const int first_term = (int)(blockIdx.x % across) * width;
#pragma unroll 1
  for (int s = 0; s < FM_COPY_SOURCES; s++)
    for (int i = (int)threadIdx.x; c.sources[s].data && i < height + width; i += THREADS) {
      const bool is_line = i < height;
      const int64_t index = is_line ? first_line + i : first_term + i - height;
      const int64_t count = is_line ? c.lines : c.terms;
      const int64_t last = count - (c.in_runs >> s & 1 && is_line == c.reads_across ? RUN : 1);
      (is_line ? at.lines[s][i] : at.terms[s][i - height]) = c.modes.offset(
          is_line ? FM_COPY_LINES : FM_COPY_TERMS, c.sources[s], fm_min(index, last));
    }
  __syncthreads();

  run values[RUNS] = {};
#pragma unroll 1
  for (int s = 0; s < FM_COPY_SOURCES; s++) {
    if (!c.sources[s].data)
      continue;
    run more[RUNS];
    fm_with_width(c.sources[s].dtype,
                  [&](auto element) { read<decltype(element)>(c, at, s, more); });
#pragma unroll
    for (int i = 0; i < RUNS * RUN; i++) {
      float &x = values[i / RUN].at[i % RUN];
      x = s == 2 ? x * more[i / RUN].at[i % RUN] : x + more[i / RUN].at[i % RUN];
    }
  }
  if (c.reads_across)
    transpose(c, values);

#pragma unroll
  for (int i = 0; i < RUNS; i++) {
    const int64_t line = first_line + start_of(c, i, false).x;
    const int term = first_term + start_of(c, i, false).y;
    const int left = (int)c.terms - term;
#pragma unroll
    for (int j = 0; j < RUN; j++)
      values[i].at[j] = j < left ? values[i].at[j] : 0;
    if (line < c.lines && left > 0)
      fm_with_dtype(c.type, [&](auto type) {
        using element = typename fm_lane_codes<decltype(type)::value, RUN>::element;
        fm_narrow<decltype(type)::value>(values[i]).template store<true>(
            (element *)c.to + line * c.pitch + term, RUN);
      });
  }
}

} // namespace

fm_operand_copy fm_plan_operand_copy(fm_modes modes, const fm_strided *sources, fm_dtype type,
                                     fm_arena *arena) {
  fm_operand_copy c = {};
  memcpy(c.sources, sources, sizeof c.sources);
  for (const int group : {FM_COPY_LINES, FM_COPY_TERMS})
    fm_simplify_group(&modes, group, nullptr, c.sources, FM_COPY_SOURCES);
  c.modes = fm_divided_modes::of(modes);
  c.lines = fm_group_size(&modes, FM_COPY_LINES);
  c.terms = fm_group_size(&modes, FM_COPY_TERMS);
  c.pitch = fm_round_up(c.terms, RUN);
  c.type = type;
  c.to = fm_arena_take(arena, c.lines * c.pitch, fm_dtype_size(type));
  c.width_bits = fm_bits_to_hold(fm_clamp(c.pitch, RUN, WIDEST));
  const int64_t line_step = llabs(fm_inner_stride(&modes, FM_COPY_LINES, c.sources));
  c.reads_across =
      line_step && line_step < llabs(fm_inner_stride(&modes, FM_COPY_TERMS, c.sources));
  const int read_group = c.reads_across ? FM_COPY_LINES : FM_COPY_TERMS;
  for (int s = 0; s < FM_COPY_SOURCES && fm_inner_size(&modes, read_group) > 1; s++)
    if (sources[s].dtype)
      c.in_runs |=
          (uint32_t)fm_has_aligned_runs(&modes, &c.sources[s], modes.first[read_group + 1] - 1, RUN)
          << s;
  return c;
}

fm_status fm_copy_operand(const fm_operand_copy &c, const fm_exec *exec) {
  if (c.lines == 0 || c.terms == 0)
    return FM_OK;
  const unsigned across = (unsigned)fm_ceil_div(c.pitch, 1 << c.width_bits);
  const int64_t ctas = fm_ceil_div(c.lines, TILE >> c.width_bits) * across;
  return fm_launch(copy_tiles, {(unsigned)ctas, THREADS, 0, true}, exec, c, across);
}
