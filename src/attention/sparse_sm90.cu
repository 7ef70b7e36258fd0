/* Sparse attention on Hopper. A persistent block takes one query and 64 heads at a time, and its
 * list 64 rows at a time. One warpgroup holds q in registers and makes the softmax weights. Two
 * more each hold half of the output's columns; when one is done with a stage, it gathers its half
 * of the rows that come three steps later. Keeping q out of shared memory is what makes room for
 * the third stage, and q itself arrives as a step of the same ring. Bound by the gather from L2 and
 * by power. */
#include "attention/softmax.cuh"
#include "gpu/launch.cuh"
#include "sm90/copy.cuh"
#include "sm90/wgmma.cuh"

namespace {

constexpr int THREADS = 3 * FM_WARPGROUP;
constexpr int ROWS = 64; /* heads of a task, and keys of a step */
constexpr int STAGES = 3;
constexpr int VALUE_DIM = 512;
constexpr int WIDTH = 128; /* bytes in a row of a swizzled panel */
constexpr int PANEL_BYTES = ROWS * WIDTH;
constexpr int HALF_PANELS = VALUE_DIM / WIDTH;

/* After the value's panels: a row's last 64 dimensions, if it has them, and then the weights. */
constexpr int LAST_PANEL = 2 * HALF_PANELS;
/* A piece is 16 dimensions. The halves need 160 registers each, which leaves room for these. */
constexpr int REGISTER_PIECES = 31;
constexpr int PIECE_WIDTH = 32;

/* Named barriers, after the warpgroups' own. */
constexpr int LOGITS_QUEUED = 4;   /* one for each half */
constexpr int LAST_PANEL_FREE = 6; /* one for each stage */

template <int DIM> struct shared_layout {
  uint8_t stages[STAGES][LAST_PANEL + 1][PANEL_BYTES];
  uint8_t q_rest[DIM / 16 - REGISTER_PIECES][ROWS * PIECE_WIDTH];
  float corrections[ROWS];
  float final_factors[ROWS];
  alignas(8) uint16_t present[STAGES][4]; /* a bit for each row of the stage */
  fm_mbarrier full[STAGES];
  fm_mbarrier weights_ready, factors_free; /* a phase for each step */
};

/* A block's tasks, in the order that every warpgroup goes through them. Neighbouring blocks take
 * the same query, so that its rows are in L2 for all but the first. */
struct task {
  int query;
  int first_head;

  __device__ __forceinline__ explicit task(const fm_sparse_problem &p) : query(0), first_head(0) {
    skip(p, blockIdx.x);
  }
  __device__ __forceinline__ void advance(const fm_sparse_problem &p) { skip(p, gridDim.x); }
  __device__ __forceinline__ void skip(const fm_sparse_problem &p, uint32_t tasks) {
    const uint32_t per_query = (p.heads + ROWS - 1) / ROWS;
    tasks += first_head / ROWS;
    query += (int)(tasks / per_query);
    first_head = (int)(tasks % per_query) * ROWS;
  }
  /* An empty list takes one step too, wholly masked. */
  __device__ __forceinline__ int steps(const fm_sparse_problem &p) const {
    return fm_uniform(max((fm_sparse_length(&p, query) + ROWS - 1) / ROWS, 1));
  }
};

FM_DEVICE int warp_first_row() { return fm_wave_index() % 4 * 16; }
/* The first of the two rows, 8 apart, that this lane holds in a wgmma sum. */
FM_DEVICE int sum_row() { return warp_first_row() + fm_lane() / 4; }

/* This lane's part in moving the warp's 16 x 16 piece number `piece` of a row of panels. */
template <int ROW_BYTES> FM_DEVICE uint32_t first_piece_offset() {
  return fm_swizzle<ROW_BYTES>((warp_first_row() + fm_lane() % 16) * ROW_BYTES +
                               fm_lane() / 16 * 16);
}
FM_DEVICE uint32_t piece_offset(int piece) {
  return (first_piece_offset<WIDTH>() ^ piece % 4 * PIECE_WIDTH) + piece / 4 * PANEL_BYTES;
}

/* Global memory is moved four rows of a panel at a time, by 16 bytes a lane. */
FM_DEVICE int line_row(int i) { return 4 * i + fm_lane() / 8; }
FM_DEVICE uint32_t line_offset(int i) {
  return fm_swizzle<WIDTH>((warp_first_row() + line_row(i % 2)) * WIDTH + fm_lane() % 8 * 16) +
         i / 2 * 8 * WIDTH;
}

template <int DIM> struct gatherer {
  task at;
  int length = 0;
  int entry = -ROWS; /* the step's first in the list; negative for the step that brings q */
  int index = 0;     /* this lane's, loaded a step ahead */

  /* A warp brings 16 rows of its half. The second half brings the last panel too. */
  __device__ __forceinline__ void gather(const fm_sparse_problem &p, shared_layout<DIM> &shared,
                                         int half, int slot) {
    if (at.query >= p.queries)
      return;
    const int lane_row = warp_first_row() + fm_lane() % 16;
    const bool brings_q = entry < 0;
    const char *source =
        (const char *)(brings_q ? fm_at(&p.q, at.query, 0) : p.kv.data) + fm_lane() % 8 * 16;
    const int64_t pitch = 2 * (brings_q ? p.q.stride[1] : p.kv.stride[0]);
    int row = brings_q ? at.first_head + lane_row : index;
    if ((uint32_t)row >= (uint32_t)(brings_q ? p.heads : p.keys))
      row = -1;
    const uint32_t present = __ballot_sync(~0u, row >= 0);
    if (half == 0 && fm_lane() == 0)
      shared.present[slot][fm_wave_index() % 4] = (uint16_t)present;

    const uint32_t stage = fm_shared_address(shared.stages[slot]);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int own = fm_from_lane(row, line_row(i));
      const char *from = source + own * pitch;
#pragma unroll
      for (int panel = 0; panel < HALF_PANELS; panel++)
        fm_copy_16(stage + line_offset(i) + (half * HALF_PANELS + panel) * PANEL_BYTES,
                   from + (half * HALF_PANELS + panel) * WIDTH, own >= 0);
      if (DIM > VALUE_DIM && half == 1)
        fm_copy_16(stage + line_offset(i) + LAST_PANEL * PANEL_BYTES, from + 2 * VALUE_DIM,
                   own >= 0);
    }
    shared.full[slot].arrive_after_copies();

    if (brings_q)
      length = fm_uniform(fm_sparse_length(&p, at.query));
    entry += ROWS;
    if (entry >= max(length, 1)) {
      at.advance(p);
      entry = -ROWS;
    } else {
      index = fm_sparse_entry(&p, at.query, entry + lane_row, length);
    }
  }
};

FM_DEVICE void scale_rows(float (&out)[128], const float *factors) {
  const float factor[2] = {factors[sum_row()], factors[sum_row() + 8]};
  if (fm_wave_any(factor[0] != 1.0f || factor[1] != 1.0f))
#pragma unroll
    for (int i = 0; i < 128; i++)
      out[i] *= factor[i / 2 % 2];
}

/* Through the rows of `panels` that this warp is about to refill, for whole-line stores. */
FM_DEVICE void store_output(const fm_sparse_problem &p, task at, int half, const float (&out)[128],
                            uint8_t *panels) {
#pragma unroll
  for (int piece = 0; piece < 16; piece++)
    fm_store_matrices(fm_shared_address(panels) + piece_offset(piece),
                      fm_pack_piece(&out[8 * piece]));
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const int head = at.first_head + warp_first_row() + line_row(i);
    char *to = (char *)fm_at(&p.out, at.query, head) + half * VALUE_DIM + fm_lane() % 8 * 16;
    if (head < p.heads)
#pragma unroll
      for (int panel = 0; panel < HALF_PANELS; panel++)
        __stcs((uint4 *)&to[panel * WIDTH],
               *(const uint4 *)&panels[panel * PANEL_BYTES + line_offset(i)]);
  }
  __syncwarp();
}

/* Returns once no warp reads what this half is about to refill. */
FM_DEVICE void leave_stage(fm_warpgroup group, int slot) {
  if (group.index == 1) {
    fm_named_arrive(LAST_PANEL_FREE + slot, 2 * FM_WARPGROUP);
    group.sync();
  } else {
    fm_named_wait(LAST_PANEL_FREE + slot, 2 * FM_WARPGROUP);
  }
}

template <int DIM>
FM_DEVICE void sum_values(const fm_sparse_problem &p, shared_layout<DIM> &shared,
                          fm_warpgroup group) {
  const int half = group.index - 1;
  gatherer<DIM> ahead = {task(p)};
#pragma unroll 1
  for (int slot = 0; slot < STAGES; slot++)
    ahead.gather(p, shared, half, slot);
  shared.factors_free.arrive();

  fm_ring<STAGES> ring;
  for (task at(p); at.query < p.queries; at.advance(p)) {
    int steps = at.steps(p);
    shared.weights_ready.wait(ring.step_parity()); /* q has left its stage */
    shared.factors_free.arrive();
    ahead.gather(p, shared, half, ring.slot);
    ring.advance();

    float out[128] = {};
    for (;;) {
      uint8_t *panels = shared.stages[ring.slot][half * HALF_PANELS];
      const fm_matrix<WIDTH> weights(fm_shared_address(shared.stages[ring.slot][LAST_PANEL]));
      const fm_matrix<WIDTH> values(fm_shared_address(panels), PANEL_BYTES);
      shared.weights_ready.wait(ring.step_parity());
      scale_rows(out, shared.corrections);
      fm_pin(out);
      fm_named_wait(LOGITS_QUEUED + half, 2 * FM_WARPGROUP);
      if (steps > 1)
        shared.factors_free.arrive();
      fm_wgmma_begin();
#pragma unroll
      for (int key = 0; key < ROWS; key += 16)
        fm_wgmma_n256_transposed(out, weights.at(2 * key), values.at(key * WIDTH));
      fm_wgmma_commit();
      fm_wgmma_wait(out);
      if (--steps == 0)
        break;
      leave_stage(group, ring.slot);
      ahead.gather(p, shared, half, ring.slot);
      ring.advance();
    }
    scale_rows(out, shared.final_factors);
    shared.factors_free.arrive();
    leave_stage(group, ring.slot);
    store_output(p, at, half, out, shared.stages[ring.slot][half * HALF_PANELS]);
    ahead.gather(p, shared, half, ring.slot);
    ring.advance();
  }
}

/* Turns dot products into softmax weights in place. */
FM_DEVICE void weigh(float (&dots)[32], float scale, uint64_t present,
                     fm_online_softmax (&softmax)[2], float (&corrections)[2]) {
#pragma unroll
  for (float &dot : dots)
    dot = fm_rounded_product(dot, scale);
  if (present != ~0ull) {
    present >>= fm_lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 32; i++)
      if (!(present >> (i / 4 * 8 + i % 2) & 1))
        dots[i] = -INFINITY;
  }
  float largest[4] = {dots[0], dots[1], dots[2], dots[3]};
#pragma unroll
  for (int i = 4; i < 32; i++)
    largest[i % 4] = fmaxf(largest[i % 4], dots[i]);
#pragma unroll
  for (int r = 0; r < 2; r++)
    corrections[r] = softmax[r].advance(fmaxf(largest[2 * r], largest[2 * r + 1]));
#pragma unroll
  for (int i = 0; i < 32; i++)
    dots[i] = softmax[i / 2 % 2].weigh(dots[i]);
}

FM_DEVICE void release_halves() {
#pragma unroll
  for (int half = 0; half < 2; half++)
    fm_named_arrive(LOGITS_QUEUED + half, 2 * FM_WARPGROUP);
}

template <int DIM>
FM_DEVICE void make_weights(const fm_sparse_problem &p, shared_layout<DIM> &shared) {
  fm_ring<STAGES> ring;
  for (task at(p); at.query < p.queries; at.advance(p)) {
    int steps = at.steps(p);
    fm_tile_operand q[REGISTER_PIECES];
    shared.full[ring.slot].wait(ring.parity);
#pragma unroll
    for (int piece = DIM / 16 - 1; piece >= 0; piece--) {
      const fm_tile_operand loaded =
          fm_load_matrices<false>(shared.stages[ring.slot][0] + piece_offset(piece));
      if (piece < REGISTER_PIECES)
        q[piece] = loaded;
      else
        fm_store_matrices(fm_shared_address(shared.q_rest[piece - REGISTER_PIECES]) +
                              first_piece_offset<PIECE_WIDTH>(),
                          loaded);
    }
    fm_fence_async_proxy();
    fm_warpgroup{0}.sync();
    shared.factors_free.wait(ring.step_parity());
    shared.weights_ready.arrive();
    ring.advance();

    fm_online_softmax softmax[2];
    bool holding = false;
    while (steps-- > 0) {
      const uint32_t stage = fm_shared_address(shared.stages[ring.slot]);
      const fm_matrix<WIDTH> keys(stage);
      shared.full[ring.slot].wait(ring.parity);
      fm_fence_async_proxy();
      float dots[32];
      fm_wgmma_begin();
#pragma unroll
      for (int piece = 0; piece < DIM / 16; piece++) {
        const uint64_t key_piece = keys.at(piece / 4 * PANEL_BYTES + piece % 4 * PIECE_WIDTH);
        if (piece < REGISTER_PIECES)
          fm_wgmma_from_registers<FM_BF16>(dots, q[piece], key_piece, piece > 0);
        else
          fm_wgmma_n64(
              dots,
              fm_matrix<PIECE_WIDTH>(fm_shared_address(shared.q_rest[piece - REGISTER_PIECES]))
                  .at(0),
              key_piece);
      }
      fm_wgmma_commit();
      if (holding)
        release_halves();
      fm_wgmma_wait(dots);

      float corrections[2];
      weigh(dots, p.scale * FM_LOG2_E, *(const uint64_t *)shared.present[ring.slot], softmax,
            corrections);
      if (DIM > VALUE_DIM)
        fm_warpgroup{0}.sync(); /* every warp reads the panel that the weights replace */
#pragma unroll
      for (int piece = 0; piece < ROWS / 16; piece++)
        fm_store_matrices(stage + LAST_PANEL * PANEL_BYTES + piece_offset(piece),
                          fm_pack_piece(&dots[8 * piece]));
      shared.factors_free.wait(ring.step_parity());
      if (fm_lane() % 4 < 2)
        shared.corrections[sum_row() + fm_lane() % 2 * 8] =
            fm_lane() % 2 ? corrections[1] : corrections[0];
      if (steps == 0)
#pragma unroll
        for (int r = 0; r < 2; r++) {
          const float factor = softmax[r].finish(p, at.query, at.first_head + sum_row() + 8 * r);
          if (fm_lane() % 4 == 0)
            shared.final_factors[sum_row() + 8 * r] = factor;
        }
      fm_fence_async_proxy();
      shared.weights_ready.arrive();
      ring.advance();
      /* Held back until the next logits are under way, the halves' products fill the tensor cores
       * during the next softmax. But if the gather is behind, it must get its stage at once. */
      holding = steps > 0 && fm_wave_any(shared.full[ring.slot].test(ring.parity));
      if (!holding)
        release_halves();
    }
  }
}

template <int DIM>
__global__ __launch_bounds__(THREADS, 1) void attend(const __grid_constant__ fm_sparse_problem p) {
  auto &shared = fm_shared<shared_layout<DIM>>();
  if (threadIdx.x == 0) {
    for (fm_mbarrier &full : shared.full)
      full.init(2 * FM_WARPGROUP);
    shared.weights_ready.init(FM_WARPGROUP);
    shared.factors_free.init(2 * FM_WARPGROUP);
  }
  __syncthreads();
  const fm_warpgroup group = {fm_warpgroup_index()};
  if (group.index == 0) {
    fm_take_registers<184>();
    make_weights(p, shared);
  } else {
    fm_yield_registers<160>();
    sum_values(p, shared, group);
  }
}

template <int DIM> fm_status launch(const fm_sparse_problem &p, const fm_exec *exec) {
  static_assert(sizeof(shared_layout<DIM>) <= FM_SM90_SHARED_BYTES);
  const int64_t tasks = p.queries * fm_ceil_div(p.heads, ROWS);
  const dim3 blocks((unsigned)fm_min(tasks, exec->gpu_processors));
  return fm_launch(attend<DIM>, {blocks, THREADS, sizeof(shared_layout<DIM>)}, exec, p);
}

const char *objection(const void *problem) {
  const fm_sparse_problem &p = *(const fm_sparse_problem *)problem;
  if ((p.dim != 512 && p.dim != 576) || p.value_dim != VALUE_DIM)
    return "D of 512 or 576 and value_dim of 512";
  if (!fm_rows_aligned(&p.q, 2, 16))
    return "the rows of q aligned to 16 bytes";
  if (!fm_rows_aligned(&p.kv, 1, 16))
    return "the rows of kv aligned to 16 bytes";
  return fm_rows_aligned(&p.out, 2, 16) ? nullptr : "the rows of out aligned to 16 bytes";
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_sparse_problem &p = *(const fm_sparse_problem *)problem;
  return p.dim == 576 ? launch<576>(p, exec) : launch<512>(p, exec);
}

} // namespace

const fm_kernel fm_sparse_attention_sm90 = {"sparse_attention.sm90", FM_BACKEND_SM90, objection,
                                            nullptr, run};
