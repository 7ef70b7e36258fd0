#include "core/status.h"
#include "gemm/sm90/plan.cuh"

namespace fm_gemm_on_sm90 {

/* TMA counts bytes in an int32. */
constexpr int MOST_COLUMNS = 1 << 29;
constexpr int MOST_DEPTH = FM_LONGEST_CHAIN * BLOCK_K;
constexpr int MOST_BAND_ROWS = 2048;

static fm_stack stack_of(const fm_operand_view &x, int matrices, int rows, int k) {
  return {x.values, matrices, rows, fm_format_bytes(x.format, k), x.group_stride, x.row_stride};
}

fm_stack stack_of_a(const fm_gemm_problem &p) { return stack_of(p.a, fm_gemm_slabs(&p), p.m, p.k); }

static int boxes_across(const fm_gemm_problem &p) {
  return (int)fm_ceil_div(fm_format_bytes(p.b.format, p.k), FM_BOX_BYTES);
}

fm_stack stack_of_b(const fm_gemm_problem &p) {
  if (!p.b.tiled)
    return stack_of(p.b, p.groups, p.n, p.k);
  const int64_t rows = fm_round_up(p.n, PIECE) * boxes_across(p);
  return {p.b.values, p.groups, rows, FM_BOX_BYTES, p.b.group_stride, FM_BOX_BYTES};
}

static fm_stack stack_of_out(const fm_gemm_problem &p) {
  const int64_t size = p.out.element_size;
  return {p.out.data, fm_gemm_slabs(&p),      p.m,
          p.n * size, p.out.stride[0] * size, p.out.stride[1] * size};
}

static bool is_power_of_two(int x) { return (x & (x - 1)) == 0; }

static bool has_whole_blocks(const fm_operand_view &x, int least_rows) {
  return x.scale_dtype != FM_F16 && x.block_rows >= least_rows && is_power_of_two(x.block_rows) &&
         x.block_k >= BLOCK_K && is_power_of_two(x.block_k);
}

/* Not ue8m0, which may make up for a scale of a that overflows the accumulators by itself. */
static bool scales_columns(const fm_gemm_problem &p) {
  return p.a.format == FM_FORMAT_E4M3 && has_whole_blocks(p.a, 1) && p.b.format == FM_FORMAT_E4M3 &&
         p.b.block_rows == 1 && p.b.block_k == FM_MAX_ROWS &&
         (p.b.scale_dtype == FM_F32 || p.b.scale_dtype == FM_BF16);
}

bool is_mxfp4(const fm_operand_view &x) {
  return x.format == FM_FORMAT_FP4 && x.scale_dtype == FM_U8 && x.block_rows == 1 &&
         x.block_k == FM_FP4_BLOCK;
}

static bool has_fine_blocks(const fm_operand_view &x) {
  return !x.nvfp4 && is_power_of_two(x.block_rows) && is_power_of_two(x.block_k);
}

static bool is_int4_in_rows(const fm_operand_view &x) {
  const bool is_half = x.scale_dtype == FM_BF16 || x.scale_dtype == FM_F16;
  return x.format == FM_FORMAT_INT4 && x.block_rows == 1 && is_power_of_two(x.block_k) &&
         (is_half || (x.scale_dtype == FM_F32 && x.block_k >= BLOCK_K));
}

tiling_family family_of(const fm_gemm_problem &p) {
  const fm_format a = p.a.format;
  const bool fp8 = p.b.format == FM_FORMAT_E4M3;
  if (a == FM_FORMAT_BF16 || a == FM_FORMAT_F16) {
    const bool suits =
        is_int4_in_rows(p.b) || (a == FM_FORMAT_BF16 && (is_mxfp4(p.b) || p.b.nvfp4));
    return suits && has_whole_blocks(p.a, 1) ? MIXED_WIDTHS : NO_TILING;
  }
  const bool suits = a == FM_FORMAT_E4M3 ? fp8 || is_mxfp4(p.b) : a == FM_FORMAT_E5M2 && fp8;
  if (suits && has_whole_blocks(p.a, 1) &&
      (!fp8 || has_whole_blocks(p.b, 2 * PIECE) || scales_columns(p)))
    return WHOLE_BLOCKS;
  return suits && has_fine_blocks(p.a) && has_fine_blocks(p.b) ? FINE_BLOCKS : NO_TILING;
}

const char *cannot_implement_operands(const fm_gemm_problem &p, tiling_family family) {
  if (family_of(p) != family)
    return "FP8 by e4m3; e4m3, bf16 or MXFP4 by MXFP4; bf16 or NVFP4 by NVFP4; or bf16 or f16 by "
           "int4, in blocks that are powers of two";
  if (p.k == 0 || p.k > MOST_DEPTH || p.n > MOST_COLUMNS)
    return "K from 1 to 2^17, and N of at most 2^29";
  if (!fm_tma_can_address_3d(stack_of_a(p)) || !fm_tma_can_address_3d(stack_of_b(p)))
    return "the rows of a and b aligned to 16 bytes, in ascending order";
  return nullptr;
}

int64_t most_row_tiles(const fm_gemm_problem &p, int tile_rows) {
  if (p.grouping == FM_GEMM_GROUP_ENDS)
    return fm_min(p.m, (p.m + (int64_t)p.groups * (tile_rows - 1)) / tile_rows);
  return fm_gemm_slabs(&p) * fm_ceil_div(p.m, tile_rows);
}

scale_layout layout_of_scales(const fm_operand_view &x, int block) {
  const int64_t size = (int64_t)fm_dtype_size(x.scale_dtype);
  return {(const char *)x.scales,
          x.scale_group_stride * size,
          x.scale_row_stride * size,
          x.scale_k_stride * size,
          __builtin_ctz(x.tiled ? PIECE : x.block_rows),
          (int)fm_max(__builtin_ctz(x.block_k) - __builtin_ctz(block), 0),
          x.scale_dtype};
}

static row_scale_layout layout_of_rows(const fm_operand_view &x, int k) {
  const int size = x.nvfp4 ? 1 : (int)fm_dtype_size(x.scale_dtype);
  const int block_k = x.nvfp4 ? FM_NVFP4_BLOCK : x.block_k;
  const fm_fine_scales given =
      x.nvfp4 ? x.fine
              : fm_fine_scales{(const uint8_t *)x.scales, x.scale_group_stride * size,
                               x.scale_row_stride * size, x.scale_k_stride * size};
  const bool by_row = x.nvfp4 || x.scales_by_row;
  row_scale_layout layout = {};
  layout.data = (const char *)given.data;
  layout.group_pitch = given.group_stride;
  layout.run_pitch = given.k_stride;
  layout.run_shift = !x.tiled ? 0 : x.nvfp4 ? __builtin_ctz(FM_NVFP4_RUN) : x.run_shift;
  layout.piece_pitch = given.row_stride * (x.tiled ? 1 : PIECE);
  layout.row_pitch = !x.tiled ? given.row_stride : by_row ? size << layout.run_shift : 0;
  layout.row_shift = x.tiled || x.nvfp4 ? 0 : __builtin_ctz(x.block_rows);
  layout.k_shift = __builtin_ctz(block_k);
  layout.size = size;
  const int count = (int)fm_ceil_div(BLOCK_K, block_k);
  const uint64_t starts =
      (uintptr_t)given.data | given.group_stride | layout.piece_pitch | layout.row_pitch;
  const bool are_adjacent = x.tiled ? 1 << layout.run_shift >= count : given.k_stride == size;
  if (count == 1 || (are_adjacent && fm_ceil_div(k, block_k) % count == 0 &&
                     starts % fm_max(count * size, 1) == 0))
    layout.word_bytes = count * size;
  return layout;
}

static bool can_use_tma_store(const fm_gemm_problem &p) {
  return p.out.dtype == FM_BF16 && !p.bias.data && !p.accumulate && !scales_columns(p) &&
         p.n % 8 == 0 && fm_tma_can_address_3d(stack_of_out(p));
}

plan plan_for(const fm_gemm_problem &p, tile_shape shape, int splits, const fm_exec *exec) {
  const int64_t row_tiles = most_row_tiles(p, shape.rows);
  const int steps = (int)fm_ceil_div(p.k, (int64_t)shape.blocks * BLOCK_K);
  plan plan = {};
  plan.split_steps = (int)fm_ceil_div(steps, splits);
  splits = (int)fm_ceil_div(steps, plan.split_steps);
  plan.unit = 1;
  plan.tile_rows = shape.rows;
  plan.row_tiles = (int)row_tiles;
  plan.column_tiles = (int)fm_ceil_div(p.n, shape.columns);
  plan.column_pitch = shape.columns;
  plan.upper_half = 2 * PIECE;
  const auto waves = [&](int64_t pair) {
    return fm_ceil_div(fm_ceil_div(row_tiles, pair) * plan.column_tiles, exec->num_sms / pair);
  };
  const bool pairs_well = p.grouping != FM_GEMM_UNGROUPED || 32 * waves(2) <= 33 * waves(1);
  plan.pair = shape.can_pair && p.expected_rows > shape.rows && pairs_well ? 2 : 1;
  const int64_t places = fm_ceil_div(row_tiles, plan.pair) * plan.column_tiles;
  plan.clusters = (int)(splits > 1 ? places : fm_min(places, exec->num_sms / plan.pair));
  /* With few columns, whole rows of tiles are square enough, and read a only once. */
  const bool by_rows = p.groups == 1 && 4 * plan.column_tiles <= plan.clusters;
  const int64_t band_rows = by_rows ? 1 : fm_min(p.expected_rows, MOST_BAND_ROWS);
  plan.band = (int)fm_ceil_div(band_rows, (int64_t)plan.pair * shape.rows);
  if (p.chunks.signals) {
    const int rows = plan.pair * shape.rows;
    plan.band = (int)fm_clamp(p.chunks.rows / rows, 1, plan.band);
    plan.first_place = fm_first_run(&p.chunks, rows, fm_ceil_div(row_tiles, plan.pair));
  }
  plan.streams_out = p.groups > 1 && places > 2 * (int64_t)plan.clusters;
  plan.splits = splits;
  plan.steps = steps;
  plan.last_block = (p.k - 1) / BLOCK_K;
  plan.tiles_across = p.b.tiled ? boxes_across(p) : 0;
  plan.box_rows = (int)fm_min(shape.rows, p.m);
  plan.a = layout_of_scales(p.a);
  plan.steps_of_a = layout_of_scales(p.a, FM_GEMM_BLOCK_STEP);
  plan.b = scales_columns(p) ? scale_layout{} : layout_of_scales(p.b);
  plan.reads_b_once = p.expected_rows <= shape.rows;
  plan.copies_scales = plan.a.dtype == FM_F32 && plan.b.dtype == FM_F32;
  plan.scales_columns = scales_columns(p);
  plan.rows_of_a = layout_of_rows(p.a, p.k);
  plan.rows = layout_of_rows(p.b, p.k);
  plan.stores_vectors = !p.accumulate && !plan.scales_columns && p.n % 4 == 0 &&
                        fm_rows_aligned(&p.out, 2, 4 * (int64_t)p.out.element_size);
  plan.use_tma_store = shape.rows >= LEAST_TMA_STORE_ROWS && splits == 1 && can_use_tma_store(p);
  return plan;
}

b_prefetch b_prefetch_of(const fm_gemm_problem &p, const plan &plan, int stage_bytes) {
  const fm_operand_view &b = p.b;
  const bool one_row_tile = p.grouping == FM_GEMM_UNGROUPED && plan.row_tiles == 1;
  return {b.values,
          b.tiled ? b.row_stride : PIECE * b.row_stride,
          b.tiled ? FM_BOX_BYTES : b.row_stride,
          (uint32_t)(b.tiled ? FM_GEMM_TILE_BYTES : FM_BOX_BYTES),
          (uint32_t)(one_row_tile ? p.n : 0),
          (uint32_t)boxes_across(p),
          (uint32_t)(plan.split_steps * stage_bytes / FM_BOX_BYTES)};
}

fm_status make_tma_descs(call *c, int b_width) {
  FM_TRY(fm_make_tma_desc_3d(stack_of_a(c->p), c->plan.box_rows, &c->desc_a));
  FM_TRY(fm_make_tma_desc_3d(stack_of_b(c->p), PIECE, &c->desc_b, b_width));
  return c->plan.use_tma_store ? fm_make_tma_desc_3d(stack_of_out(c->p), WARP_ROWS, &c->desc_out)
                               : FM_OK;
}

} // namespace fm_gemm_on_sm90
