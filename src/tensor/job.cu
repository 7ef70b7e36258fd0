/* Deciding which operands must be copied, describing the rest of a job, and running it. */
#include "tensor/job.cuh"

#include "gpu/launch.cuh"
#include "tensor/copy.cuh"
#include "tensor/epilogue.cuh"
#include "tensor/lines.cuh"

namespace {

constexpr int SOURCES = FM_COPY_SOURCES;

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
  fm_operand_copy replace(fm_dtype type, fm_arena *arena) const {
    fm_modes own = {};
    fm_strided from[] = {sources[0], sources[1], sources[2]};
    for (int i = 0; i < count; i++) {
      const int mode =
          fm_add_mode(&own, i < count - terms ? FM_COPY_LINES : FM_COPY_TERMS, modes[i].size);
      for (int s = 0; s < SOURCES; s++)
        from[s].stride[mode] = modes[i].strides[s] ? *modes[i].strides[s] : 0;
    }
    const fm_operand_copy c = fm_plan_operand_copy(own, from, type, arena);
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
  fm_operand_copy copies[2] = {};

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
    } else {
      p.window.size[0] = p.window.size[1] = p.window.size[2] = 1;
    }
    job.modes = fm_divided_modes::of(modes);
    job.batch = (int32_t)fm_group_size(&modes, FM_BATCH);
    job.rows = (int32_t)fm_group_size(&modes, FM_ROWS);
    job.columns = (int32_t)fm_group_size(&modes, FM_COLUMNS);
    job.depth = (int32_t)depth;
    /* Splits short enough for fp32 results are no slower for the others, and fill more SMs. */
    const bool is_long = depth > fm_longest_product(p.tensors[FM_OUT].dtype);
    job.split =
        fm_plan_split_k(job.depth, FM_TERM_RUN, 1, is_long ? fm_longest_product(FM_F32) : INT32_MAX,
                        (int64_t)job.batch * job.rows * job.columns, arena);
    describe_results();
  }

  bool has_runs(int tensor, int length) const {
    const fm_modes &modes = job.p.modes;
    return job.columns > 1 &&
           fm_has_aligned_runs(&modes, &job.p.tensors[tensor], modes.first[FM_DEPTH] - 1, length);
  }

  void describe_results() {
    const fm_tensor_product &p = job.p;
    for (int i = FM_OUT; i < FM_PRODUCT_TENSORS; i++)
      if (p.tensors[i].dtype) {
        job.given |= 1u << i;
        job.in_runs |= (uint32_t)has_runs(i, FM_RESULT_RUN) << i;
      }
    job.is_plain = !job.split.is_split() && job.given == 1u << FM_OUT && p.scale == 1 &&
                   !p.activator.kind && p.tensors[FM_OUT].dtype == p.type &&
                   has_runs(FM_OUT, FM_TERM_RUN);
  }
};

using combine_tile = fm_product_tile<16, FM_COMBINE_THREADS / 16 * FM_RESULT_RUN>;

/* Adds a round's split-K partials, and after the last round runs the epilogue. */
__global__ __launch_bounds__(FM_COMBINE_THREADS) void combine_split_k(
    const __grid_constant__ fm_product_job given) {
  const fm_product_job &job = fm_in_place(given);
  __shared__ fm_result_offsets<combine_tile> offsets;
  const combine_tile at(job);
  offsets.fill(job, at);
  __syncthreads();
  constexpr int ACROSS = combine_tile::COLUMNS / FM_RESULT_RUN;
  fm_result_runs<combine_tile, 1> acc = {
      job, offsets, (int)threadIdx.x / ACROSS, 0, (int)threadIdx.x % ACROSS * FM_RESULT_RUN, {}};
  const int row = at.row + acc.row;
  const int column = at.column + acc.column;
  bool whole = false;
#pragma unroll
  for (int i = 0; i < FM_RESULT_RUN; i++)
    if (row < job.rows && column + i < job.columns)
      whole = job.split.combine(job.element_at(at.batch, row, column + i), acc.runs[0].at[i]);
  if (whole)
    acc.apply_epilogue(at);
}

} // namespace

size_t fm_product_job_workspace(const void *problem, const fm_exec *) {
  fm_arena arena = {};
  const plan counting(problem, &arena);
  return fm_arena_bytes(&arena);
}

fm_status fm_run_product_job(const void *problem, const fm_exec *exec,
                             fm_product_launcher *launch) {
  fm_arena arena = fm_arena_of(exec);
  const plan call(problem, &arena);
  FM_TRY(fm_copy_operand(call.copies[0], exec));
  FM_TRY(fm_copy_operand(call.copies[1], exec));
  fm_product_job job = call.job;
  return call.job.split.for_each_round([&](const fm_split_k &round) -> fm_status {
    job.split = round;
    FM_TRY(launch(job, exec));
    if (!round.is_split())
      return FM_OK;
    const dim3 ctas(job.ctas(combine_tile::ROWS, combine_tile::COLUMNS).x);
    return fm_launch(combine_split_k, {ctas, FM_COMBINE_THREADS, 0}, exec, job);
  });
}
