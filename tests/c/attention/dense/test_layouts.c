/* Where the tensors lie, and the shapes that they may come in. */
#include "fixture.h"

#include <string.h>

#include "core/examples.h"
#include "harness/gpu.h"

static dense_case mixed_batch(dense_types types, dense_paging paging, int page_size) {
  return (dense_case){types,       paging,         .page_size = page_size,      .kv_heads = 2,
                      .group = 3,  .sequences = 2, .of = {{25, 150}, {1, 270}}, .causal = true,
                      .sink = true};
}

TEST(dense_takes_any_strides, 0) {
  for (int i = 0; i < 8; i++)
    check_dense_case(mixed_batch((dense_types)(i % DENSE_TYPES),
                                 (dense_paging)((i + i / 4) % PAGINGS), i % 3 ? 16 : 0),
                     (layout)(PADDED + i % 4));
}

TEST(dense_lse_is_optional, 0) {
  for (int queries = 1; queries <= 70; queries += 69) {
    dense_case shape = mixed_batch(ALL_BF16, BY_TABLE, 16);
    shape.of[0] = (dense_extent){queries, 1500};
    shape.rows_after = 1;
    dense_args args = dense_inputs(shape);
    args.lse = (fm_tensor){0};
    check_dense(&args, DENSE);
  }
}

/* Strides of pages, keys and heads, and where v starts after k, all in elements. */
typedef struct cache_layout {
  const char *name;
  int64_t strides[3], v_offset;
} cache_layout;

static void set_strides(fm_tensor *view, const int64_t *strides) {
  for (int d = 0; d < view->ndim; d++)
    view->strides[d] = strides[d];
  view->flags = FM_TENSOR_EXACT_STRIDES;
}

/* Points `view` at a copy of `host` that starts `offset` elements into `memory`. */
static void lay_out(const fm_tensor *host, const int64_t *strides, int64_t offset, buffer memory,
                    fm_tensor *view) {
  const size_t size = fm_dtype_size(host->dtype), row_bytes = (size_t)host->shape[3] * size;
  const char *row = host->data;
  for (int64_t page = 0; page < host->shape[0]; page++)
    for (int64_t key = 0; key < host->shape[1]; key++)
      for (int64_t head = 0; head < host->shape[2]; head++, row += row_bytes) {
        const int64_t at = offset + page * strides[0] + key * strides[1] + head * strides[2];
        buffer_write(&memory, (size_t)at * size, row, row_bytes);
      }
  set_strides(view, (int64_t[]){strides[0], strides[1], strides[2], 1});
}

static void check_shared_buffer(const dense_args *args, cache_layout how) {
  const size_t bytes = byte_count(&args->k) + byte_count(&args->v);
  const buffer image = {.data = scope_alloc(bytes), .bytes = bytes};
  const buffer memory = buffer_new(bytes, 16, backend_is_gpu(), true);
  const call *prepared = prepare_example(&dense_op, args, (call_options){0});
  dense_args *placed = prepared->args;
  lay_out(&args->k, how.strides, 0, image, &placed->k);
  lay_out(&args->v, how.strides, how.v_offset, image, &placed->v);
  buffer_write(&memory, 0, image.data, bytes);
  placed->k.data = memory.data;
  placed->v.data = memory.data + (size_t)how.v_offset * fm_dtype_size(args->v.dtype);
  if (backend_is_gpu())
    gpu_wait();
  describe_variant("%s", how.name);
  EXPECT_OK(call_launch(prepared));
  expect_plain_result(prepared, args, "against NHD");
}

TEST(dense_caches_may_be_hnd_or_packed, 0) {
  for (int i = 0; i < 3; i++) {
    const int64_t page_size = i ? 128 : 16, dim = 128, head = page_size * dim, page = 2 * head;
    dense_args args =
        dense_inputs(mixed_batch(i ? FP8_TO_BF16 : ALL_BF16, BY_TABLE, (int)page_size));
    args.batch_invariant = 1;
    args.fp8_probabilities = i == 2;
    poison_unused_keys(&args);
    const cache_layout layouts[] = {
        {"[2, pages, H, N, D]", {page, dim, head}, element_count(&args.k)},
        {"[pages, 2, N, H, D]", {2 * page, 2 * dim, dim}, page},
        {"[pages, H, N, 2, D]", {2 * page, 2 * dim, 2 * head}, dim},
    };
    describe_dense(&args, DENSE);
    FOR_EACH_BACKEND(0)
      for (int j = 0; j < COUNT(layouts); j++)
        check_shared_buffer(&args, layouts[j]);
  }
}

/* In a sequence's pages, v's keys run backwards in memory and k's forwards. */
TEST(dense_caches_may_differ_in_their_strides, 0) {
  dense_args args = dense_inputs(mixed_batch(FP8_TO_BF16, BY_TABLE, 16));
  args.batch_invariant = args.fp8_probabilities = 1;
  poison_unused_keys(&args);
  const int64_t key = args.v.shape[2] * args.v.shape[3], page = 16 * key;
  dense_args reversed = args;
  reversed.v = TENSOR(FM_E4M3, args.v.shape[0], 16, args.v.shape[2], args.v.shape[3]);
  for (int64_t slot = 0; slot < 16 * args.v.shape[0]; slot++)
    memcpy((char *)reversed.v.data + (slot ^ 15) * key, (char *)args.v.data + slot * key,
           (size_t)key);
  FOR_EACH_BACKEND(0) {
    const call *prepared = prepare_example(&dense_op, &reversed, (call_options){0});
    dense_args *placed = prepared->args;
    placed->v.data = (char *)placed->v.data + page - key;
    set_strides(&placed->v, (int64_t[]){page, -key, args.v.shape[3], 1});
    EXPECT_OK(call_launch(prepared));
    expect_plain_result(prepared, &args, "against equal strides");
  }
}

/* A page of 16,384 bytes holds k and then v. The last two start past 2^31 and 2^32 bytes. */
static void check_distant_pages(const dense_args *args) {
  const int64_t pages[] = {1, 131073, 262145}, half = 8192;
  const buffer far = buffer_new((size_t)((pages[2] + 1) * 2 * half), 16, backend_is_gpu(), false);
  dense_args renumbered = *args;
  renumbered.block_table = TENSOR(FM_I32, 1, COUNT(pages));
  for (int i = 0; i < COUNT(pages); i++) {
    const int64_t from = (int64_t)get(&args->block_table, i) * half;
    set(&renumbered.block_table, i, (double)pages[i]);
    buffer_write(&far, (size_t)(pages[i] * 2 * half), (char *)args->k.data + from, half);
    buffer_write(&far, (size_t)((pages[i] * 2 + 1) * half), (char *)args->v.data + from, half);
  }
  const call *prepared = prepare_example(&dense_op, &renumbered, (call_options){0});
  dense_args *placed = prepared->args;
  placed->k.shape[0] = pages[2] + 1;
  set_strides(&placed->k, (int64_t[]){2 * half / (int64_t)fm_dtype_size(args->k.dtype), 128, 0, 1});
  placed->v = placed->k;
  placed->k.data = far.data;
  placed->v.data = far.data + half;
  EXPECT_OK(call_launch(prepared));
  expect_plain_result(prepared, args, "against the same keys in the first pages");
}

TEST(dense_reaches_distant_pages, 0) {
  for (int i = 0; i < 3; i++) {
    const int page_size = i ? 64 : 32;
    dense_args args = dense_inputs((dense_case){page_size == 32 ? ALL_BF16 : FP8_TO_BF16, BY_TABLE,
                                                .page_size = page_size, .kv_heads = 1, .group = 4,
                                                .sequences = 1, .of = {{3, 3 * page_size - 2}},
                                                .unscaled = true, .fp8_probabilities = i == 2});
    args.batch_invariant = 1;
    describe_dense(&args, DENSE);
    FOR_EACH_BACKEND(0)
      check_distant_pages(&args);
  }
}

/* A shifted table ends at a guard page. On the CPU its shape then claims entries beyond that. */
TEST(dense_reads_no_page_number_past_a_length, 0) {
  const dense_args args =
      dense_inputs((dense_case){BF16_OVER_FP8, BY_TABLE, .page_size = 16, .kv_heads = 1, .group = 4,
                                .sequences = 1, .of = {{2, 2048}}, .causal = true});
  const dense_truth expected = dense_oracle(&args);
  FOR_EACH_BACKEND(0) {
    call *prepared = prepare_example(&dense_op, &args, (call_options){.shifted = true});
    if (!backend_is_gpu()) {
      ((dense_args *)prepared->args)->block_table.shape[1] += 3;
      fm_context *context = &prepared->context;
      EXPECT_OK(fm_paged_attention_workspace(prepared->args, context, &context->workspace_bytes));
      context->workspace = scope_alloc(context->workspace_bytes);
    }
    EXPECT_OK(call_launch(prepared));
    call_collect(prepared, &args);
    expect_dense_outputs(&args, expected);
  }
}

TEST(dense_scales_may_be_broadcast, 0) {
  const int64_t strides[][3] = {{0, 0, 0}, {0, 0, 1}, {0, 2, 1}};
  for (int i = 0; i < COUNT(strides); i++) {
    const dense_args args =
        dense_inputs(mixed_batch((dense_types)(FP8_TO_BF16 + i), (dense_paging)(i + 1), 16 * i));
    for (int64_t j = 0; j < element_count(&args.kv_scales); j++)
      set(&args.kv_scales, j, get(&args.kv_scales, j % (1 << i)));
    const dense_truth expected = dense_oracle(&args);
    describe_dense(&args, DENSE);
    FOR_EACH_BACKEND(0) {
      const call *prepared = prepare_example(&dense_op, &args, (call_options){0});
      set_strides(&((dense_args *)prepared->args)->kv_scales, strides[i]);
      EXPECT_OK(call_launch(prepared));
      call_collect(prepared, &args);
      expect_dense_outputs(&args, expected);
    }
  }
}

/* [B, n, Hq, D] over [B, S, Hkv, D], or [n, Hq, D] over [S, Hkv, D], and nothing else. */
TEST(dense_takes_a_plain_batch, 0) {
  for (int batch = 1; batch <= 3; batch += 2) {
    const dense_extent each = {20, 131};
    dense_args args = dense_inputs((dense_case){
        ALL_F16, IN_ORDER, .page_size = batch > 1 ? each.keys : 0, .kv_heads = 2, .group = 1,
        .sequences = batch, .of = {each, each, each}, .causal = true, .even = true});
    const dense_truth expected = dense_oracle(&args);
    describe_dense(&args, DENSE);
    FOR_EACH_BACKEND(0) {
      const call *prepared = prepare_example(&dense_op, &args, (call_options){0});
      dense_args *placed = prepared->args;
      placed->kv_lengths = (fm_tensor){0};
      if (batch > 1) {
        tensor_split_rows(&placed->q, batch);
        tensor_split_rows(&placed->out, batch);
        tensor_split_rows(&placed->lse, batch);
      }
      EXPECT_OK(call_launch(prepared));
      call_collect(prepared, &args);
      expect_dense_outputs(&args, expected);
    }
  }
}

/* One graph, whose batch turns from long decodes to nothing, and to a short prefill. */
TEST(dense_replays_from_a_graph_as_lengths_change, GPU_ONLY) {
  const dense_extent steps[][2] = {
      {{1, 40}, {1, 3}}, {{1, 4096}, {1, 2049}}, {{0, 9}, {1, 0}}, {{7, 7}, {1, 3000}}};
  for (dense_paging paging = BY_TABLE; paging <= BY_LISTS; paging++) {
    dense_args args[COUNT(steps)];
    dense_truth expected[COUNT(steps)];
    for (int i = 0; i < COUNT(steps); i++) {
      args[i] = dense_inputs((dense_case){
          paging == BY_TABLE ? ALL_BF16 : BF16_OVER_FP8, paging, .page_size = 16, .kv_heads = 1,
          .group = 8, .sequences = 2, .of = {steps[i][0], steps[i][1]}, .room = 4096,
          .rows_after = 8 - steps[i][0].queries - steps[i][1].queries, .causal = true});
      poison_unused_keys(&args[i]);
      expected[i] = dense_oracle(&args[i]);
    }
    describe_dense(args, DENSE);
    FOR_EACH_BACKEND(0) {
      const call *prepared = prepare_example(&dense_op, args, (call_options){0});
      gpu_capture_begin(prepared->context.stream);
      EXPECT_OK(call_launch(prepared));
      void *graph = gpu_capture_end(prepared->context.stream);
      for (int i = 0; i < COUNT(steps); i++) {
        describe_variant("replay %d", i);
        call_store(prepared, &args[i]);
        gpu_replay(graph, prepared->context.stream);
        call_collect(prepared, &args[i]);
        expect_dense_outputs(&args[i], expected[i]);
      }
    }
  }
}
