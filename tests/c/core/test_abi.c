/* Freezes the released ABI. A new field or value adds a line here; no line ever changes. */
#include "harness/harness.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

#define FROZEN(condition) _Static_assert(condition, #condition)
#define FROZEN_FIELD(type, name, offset, size) \
  FROZEN(offsetof(type, name) == (offset) && sizeof(((type *)0)->name) == (size))
#define FROZEN_TENSOR(type, name, position) FROZEN_FIELD(type, name, 8 + 152 * (position), 152)

FROZEN(FM_OK == 0 && FM_INVALID_ARGUMENT == 1 && FM_UNSUPPORTED == 2);
FROZEN(FM_WORKSPACE_TOO_SMALL == 3 && FM_DEVICE_ERROR == 4);
FROZEN(FM_INTERRUPTED == 8);
FROZEN(FM_DTYPE_NONE == 0 && FM_F32 == 1 && FM_BF16 == 2 && FM_F16 == 3);
FROZEN(FM_E4M3 == 4 && FM_I32 == 5);
FROZEN(FM_U8 == 6 && FM_E5M2 == 7);
FROZEN(FM_E4M3_FNUZ == 8 && FM_E5M2_FNUZ == 9);
FROZEN(FM_I64 == 11);
FROZEN(FM_DEVICE_CPU == 0 && FM_DEVICE_CUDA == 1 && FM_DEVICE_HIP == 2);
FROZEN(FM_BACKEND_AUTO == 0 && FM_BACKEND_REFERENCE == 1 && FM_BACKEND_GENERIC == 2);
FROZEN(FM_BACKEND_AVX2 == 3 && FM_BACKEND_AVX512 == 4 && FM_BACKEND_AVX512_BF16 == 5);
FROZEN(FM_BACKEND_GPU == 6 && FM_BACKEND_SM90 == 7);
FROZEN(FM_BACKEND_AMX == 8 && FM_BACKEND_NEON == 9 && FM_BACKEND_NEON_BF16 == 10);
FROZEN(FM_MAX_DIMS == 8 && FM_TENSOR_EXACT_STRIDES == 1 && FM_WORKSPACE_ALIGNMENT == 16);

/* Argument structs embed it, so it can never grow. */
FROZEN(sizeof(fm_tensor) == 152);
FROZEN_FIELD(fm_tensor, data, 0, 8);
FROZEN_FIELD(fm_tensor, dtype, 8, 4);
FROZEN_FIELD(fm_tensor, ndim, 12, 4);
FROZEN_FIELD(fm_tensor, shape, 16, 64);
FROZEN_FIELD(fm_tensor, strides, 80, 64);
FROZEN_FIELD(fm_tensor, flags, 144, 8);

FROZEN_FIELD(fm_context, struct_size, 0, 8);
FROZEN_FIELD(fm_context, device_type, 8, 4);
FROZEN_FIELD(fm_context, device_index, 12, 4);
FROZEN_FIELD(fm_context, stream, 16, 8);
FROZEN_FIELD(fm_context, backend, 24, 4);
FROZEN_FIELD(fm_context, threads, 28, 4);
FROZEN_FIELD(fm_context, workspace, 32, 8);
FROZEN_FIELD(fm_context, workspace_bytes, 40, 8);
FROZEN_FIELD(fm_context, interrupted, 48, 8);
FROZEN_FIELD(fm_context, user, 56, 8);
FROZEN_FIELD(fm_context, max_sms, 64, 8);

FROZEN_TENSOR(fm_quantize_args, x, 0);
FROZEN_TENSOR(fm_quantize_args, out, 1);
FROZEN_TENSOR(fm_quantize_args, scales, 2);
FROZEN_FIELD(fm_quantize_args, block_size, 464, 8);
FROZEN_FIELD(fm_quantize_args, power_of_two, 472, 8);

FROZEN_TENSOR(fm_quantize_operand_args, x, 0);
FROZEN_FIELD(fm_quantize_operand_args, out, 160, 328);
FROZEN_FIELD(fm_quantize_operand_args, power_of_two, 488, 8);
FROZEN_FIELD(fm_quantize_operand_args, least_amax, 496, 8);

FROZEN_FIELD(fm_dequantize_args, x, 8, 328);
FROZEN_FIELD(fm_dequantize_args, out, 336, 152);
FROZEN_FIELD(fm_dequantize_args, x_global_scale, 488, 152);
FROZEN_FIELD(fm_dequantize_args, x_zero_points, 640, 152);

FROZEN_TENSOR(fm_convert_fp8_args, x, 0);
FROZEN_TENSOR(fm_convert_fp8_args, out, 1);
FROZEN_TENSOR(fm_convert_fp8_args, scales, 2);
FROZEN_TENSOR(fm_convert_fp8_args, out_scales, 3);
FROZEN_FIELD(fm_convert_fp8_args, saturate, 616, 8);

#define FROZEN_INDEXER_INPUTS(type) \
  FROZEN_TENSOR(type, q, 0);        \
  FROZEN_TENSOR(type, k, 1);        \
  FROZEN_TENSOR(type, weights, 2);  \
  FROZEN_TENSOR(type, q_scale, 3);  \
  FROZEN_TENSOR(type, k_scale, 4);  \
  FROZEN_TENSOR(type, starts, 5);   \
  FROZEN_TENSOR(type, ends, 6)

FROZEN_INDEXER_INPUTS(fm_indexer_scores_args);
FROZEN_TENSOR(fm_indexer_scores_args, scores, 7);
FROZEN_FIELD(fm_indexer_scores_args, keep_outside, 1224, 8);

FROZEN_INDEXER_INPUTS(fm_indexer_topk_args);
FROZEN_TENSOR(fm_indexer_topk_args, indices, 7);
FROZEN_TENSOR(fm_indexer_topk_args, values, 8);
FROZEN_FIELD(fm_indexer_topk_args, sorted, 1376, 4);
FROZEN_FIELD(fm_indexer_topk_args, relative, 1380, 4);
FROZEN_FIELD(fm_indexer_topk_args, candidates, 1384, 152);
FROZEN_FIELD(fm_indexer_topk_args, candidate_size, 1536, 8);
FROZEN_FIELD(fm_indexer_topk_args, blocks, 1544, 152);

#define FROZEN_PAGED_INPUTS(type)      \
  FROZEN_TENSOR(type, q, 0);           \
  FROZEN_TENSOR(type, cache, 1);       \
  FROZEN_TENSOR(type, weights, 2);     \
  FROZEN_TENSOR(type, q_scale, 3);     \
  FROZEN_TENSOR(type, block_table, 4); \
  FROZEN_TENSOR(type, lengths, 5);     \
  FROZEN_TENSOR(type, sequences, 6)

FROZEN_PAGED_INPUTS(fm_paged_indexer_scores_args);
FROZEN_TENSOR(fm_paged_indexer_scores_args, scores, 7);
FROZEN_FIELD(fm_paged_indexer_scores_args, keep_outside, 1224, 8);

FROZEN_PAGED_INPUTS(fm_paged_indexer_topk_args);
FROZEN_TENSOR(fm_paged_indexer_topk_args, indices, 7);
FROZEN_TENSOR(fm_paged_indexer_topk_args, values, 8);
FROZEN_FIELD(fm_paged_indexer_topk_args, sorted, 1376, 4);
FROZEN_FIELD(fm_paged_indexer_topk_args, slots, 1380, 4);
FROZEN_FIELD(fm_paged_indexer_topk_args, candidates, 1384, 152);
FROZEN_FIELD(fm_paged_indexer_topk_args, candidate_size, 1536, 8);
FROZEN_FIELD(fm_paged_indexer_topk_args, blocks, 1544, 152);

FROZEN_TENSOR(fm_topk_blocks_args, x, 0);
FROZEN_TENSOR(fm_topk_blocks_args, starts, 1);
FROZEN_TENSOR(fm_topk_blocks_args, ends, 2);
FROZEN_TENSOR(fm_topk_blocks_args, indices, 3);
FROZEN_FIELD(fm_topk_blocks_args, block_size, 616, 8);

FROZEN(FM_NORM_NONE == 0 && FM_NORM_LAYER == 1 && FM_NORM_RMS == 2);
FROZEN(FM_PREPARE_ROPE_INTERLEAVED == 1 && FM_PREPARE_ROPE_TRAILING == 2);
FROZEN(FM_PREPARE_HADAMARD == 4 && FM_PREPARE_POWER_OF_TWO == 8);

#define FROZEN_PREPARE_TENSORS(type)   \
  FROZEN_TENSOR(type, x, 0);           \
  FROZEN_TENSOR(type, norm_weight, 1); \
  FROZEN_TENSOR(type, norm_bias, 2);   \
  FROZEN_TENSOR(type, cos, 3);         \
  FROZEN_TENSOR(type, sin, 4);         \
  FROZEN_TENSOR(type, positions, 5);   \
  FROZEN_TENSOR(type, out, 6);         \
  FROZEN_TENSOR(type, scales, 7)

FROZEN_PREPARE_TENSORS(fm_indexer_prepare_q_args);
FROZEN_FIELD(fm_indexer_prepare_q_args, epsilon, 1224, 8);
FROZEN_FIELD(fm_indexer_prepare_q_args, norm, 1232, 4);
FROZEN_FIELD(fm_indexer_prepare_q_args, flags, 1236, 4);

FROZEN_PREPARE_TENSORS(fm_indexer_prepare_k_args);
FROZEN_TENSOR(fm_indexer_prepare_k_args, cache, 8);
FROZEN_TENSOR(fm_indexer_prepare_k_args, slots, 9);
FROZEN_FIELD(fm_indexer_prepare_k_args, epsilon, 1528, 8);
FROZEN_FIELD(fm_indexer_prepare_k_args, norm, 1536, 4);
FROZEN_FIELD(fm_indexer_prepare_k_args, flags, 1540, 4);

FROZEN_TENSOR(fm_sparse_attention_args, q, 0);
FROZEN_TENSOR(fm_sparse_attention_args, kv, 1);
FROZEN_TENSOR(fm_sparse_attention_args, indices, 2);
FROZEN_TENSOR(fm_sparse_attention_args, lengths, 3);
FROZEN_TENSOR(fm_sparse_attention_args, sink, 4);
FROZEN_TENSOR(fm_sparse_attention_args, out, 5);
FROZEN_TENSOR(fm_sparse_attention_args, lse, 6);
FROZEN_FIELD(fm_sparse_attention_args, scale, 1072, 8);
FROZEN_FIELD(fm_sparse_attention_args, extra_kv, 1080, 152);
FROZEN_FIELD(fm_sparse_attention_args, extra_indices, 1232, 152);
FROZEN_FIELD(fm_sparse_attention_args, extra_lengths, 1384, 152);
FROZEN_FIELD(fm_sparse_attention_args, batch_invariant, 1536, 8);
FROZEN_FIELD(fm_sparse_attention_args, max_logits, 1544, 152);
FROZEN_FIELD(fm_sparse_attention_args, q_scale, 1696, 152);
FROZEN_FIELD(fm_sparse_attention_args, kv_scale, 1848, 152);
FROZEN_FIELD(fm_sparse_attention_args, fp8_probabilities, 2000, 8);
FROZEN_FIELD(fm_sparse_attention_args, format, 2008, 8);
FROZEN_FIELD(fm_sparse_attention_args, extra_format, 2016, 8);

FROZEN(FM_KV_AUTO == 0 && FM_KV_BF16 == 1 && FM_KV_E4M3 == 2 && FM_KV_V32 == 3);
FROZEN(FM_KV_V32_NO_ROPE == 4 && FM_KV_V4 == 5 && FM_KV_V41 == 6 && FM_KV_V41_FP4 == 7);
FROZEN(FM_KV_V41_PLANAR == 8 && FM_KV_V41_FP4_PLANAR == 9);

FROZEN_TENSOR(fm_kv_append_args, x, 0);
FROZEN_TENSOR(fm_kv_append_args, tail, 1);
FROZEN_TENSOR(fm_kv_append_args, slots, 2);
FROZEN_TENSOR(fm_kv_append_args, cache, 3);
FROZEN_FIELD(fm_kv_append_args, format, 616, 8);
FROZEN_FIELD(fm_kv_append_args, scale, 624, 152);

FROZEN_TENSOR(fm_kv_gather_args, cache, 0);
FROZEN_TENSOR(fm_kv_gather_args, slots, 1);
FROZEN_TENSOR(fm_kv_gather_args, out, 2);
FROZEN_FIELD(fm_kv_gather_args, format, 464, 8);
FROZEN_FIELD(fm_kv_gather_args, scale, 472, 152);

FROZEN_TENSOR(fm_merge_attention_args, parts, 0);
FROZEN_TENSOR(fm_merge_attention_args, parts_lse, 1);
FROZEN_TENSOR(fm_merge_attention_args, sink, 2);
FROZEN_TENSOR(fm_merge_attention_args, out, 3);
FROZEN_TENSOR(fm_merge_attention_args, lse, 4);

FROZEN_TENSOR(fm_topk_args, x, 0);
FROZEN_TENSOR(fm_topk_args, lengths, 1);
FROZEN_TENSOR(fm_topk_args, values, 2);
FROZEN_TENSOR(fm_topk_args, indices, 3);
FROZEN_FIELD(fm_topk_args, sorted, 616, 4);
FROZEN_FIELD(fm_topk_args, smallest, 620, 4);
FROZEN_FIELD(fm_topk_args, starts, 624, 152);
FROZEN_FIELD(fm_topk_args, ends, 776, 152);
FROZEN_FIELD(fm_topk_args, block_table, 928, 152);
FROZEN_FIELD(fm_topk_args, sequences, 1080, 152);
FROZEN_FIELD(fm_topk_args, page_size, 1232, 8);
FROZEN_FIELD(fm_topk_args, relative, 1240, 8);

FROZEN_TENSOR(fm_topk_logprobs_args, logits, 0);
FROZEN_TENSOR(fm_topk_logprobs_args, lengths, 1);
FROZEN_TENSOR(fm_topk_logprobs_args, temperatures, 2);
FROZEN_TENSOR(fm_topk_logprobs_args, logprobs, 3);
FROZEN_TENSOR(fm_topk_logprobs_args, indices, 4);
FROZEN_TENSOR(fm_topk_logprobs_args, lse, 5);
FROZEN_FIELD(fm_topk_logprobs_args, temperature, 920, 8);
FROZEN_FIELD(fm_topk_logprobs_args, sorted, 928, 8);

FROZEN_TENSOR(fm_argsort_args, x, 0);
FROZEN_TENSOR(fm_argsort_args, indices, 1);
FROZEN_FIELD(fm_argsort_args, descending, 312, 8);

FROZEN_TENSOR(fm_compress_args, x, 0);
FROZEN_TENSOR(fm_compress_args, gate, 1);
FROZEN_TENSOR(fm_compress_args, bias, 2);
FROZEN_TENSOR(fm_compress_args, norm_weight, 3);
FROZEN_TENSOR(fm_compress_args, cos, 4);
FROZEN_TENSOR(fm_compress_args, sin, 5);
FROZEN_TENSOR(fm_compress_args, positions, 6);
FROZEN_TENSOR(fm_compress_args, sequences, 7);
FROZEN_TENSOR(fm_compress_args, state, 8);
FROZEN_TENSOR(fm_compress_args, slots, 9);
FROZEN_TENSOR(fm_compress_args, out, 10);
FROZEN_FIELD(fm_compress_args, epsilon, 1680, 8);
FROZEN_FIELD(fm_compress_args, overlap, 1688, 8);
FROZEN_FIELD(fm_compress_args, format, 1696, 8);
FROZEN_FIELD(fm_compress_args, ratio, 1704, 8);
FROZEN_FIELD(fm_compress_args, skip_norm, 1712, 8);

FROZEN_TENSOR(fm_recent_slots_args, positions, 0);
FROZEN_TENSOR(fm_recent_slots_args, block_table, 1);
FROZEN_TENSOR(fm_recent_slots_args, sequences, 2);
FROZEN_TENSOR(fm_recent_slots_args, indices, 3);
FROZEN_TENSOR(fm_recent_slots_args, lengths, 4);
FROZEN_TENSOR(fm_recent_slots_args, slots, 5);
FROZEN_FIELD(fm_recent_slots_args, page_size, 920, 8);
FROZEN_FIELD(fm_recent_slots_args, ratio, 928, 8);

FROZEN_TENSOR(fm_expand_pools_args, pools, 0);
FROZEN_TENSOR(fm_expand_pools_args, positions, 1);
FROZEN_TENSOR(fm_expand_pools_args, block_table, 2);
FROZEN_TENSOR(fm_expand_pools_args, sequences, 3);
FROZEN_TENSOR(fm_expand_pools_args, indices, 4);
FROZEN_FIELD(fm_expand_pools_args, page_size, 768, 8);
FROZEN_FIELD(fm_expand_pools_args, ratio, 776, 8);

FROZEN_TENSOR(fm_sparse_step_args, q, 0);
FROZEN_TENSOR(fm_sparse_step_args, positions, 1);
FROZEN_TENSOR(fm_sparse_step_args, sequences, 2);
FROZEN_TENSOR(fm_sparse_step_args, kv, 3);
FROZEN_TENSOR(fm_sparse_step_args, block_table, 4);
FROZEN_TENSOR(fm_sparse_step_args, index_q, 5);
FROZEN_TENSOR(fm_sparse_step_args, index_q_scale, 6);
FROZEN_TENSOR(fm_sparse_step_args, index_weights, 7);
FROZEN_TENSOR(fm_sparse_step_args, index_cache, 8);
FROZEN_TENSOR(fm_sparse_step_args, window_kv, 9);
FROZEN_TENSOR(fm_sparse_step_args, window_block_table, 10);
FROZEN_TENSOR(fm_sparse_step_args, sink, 11);
FROZEN_TENSOR(fm_sparse_step_args, out, 12);
FROZEN_TENSOR(fm_sparse_step_args, lse, 13);
FROZEN_TENSOR(fm_sparse_step_args, indices, 14);
FROZEN_FIELD(fm_sparse_step_args, scale, 2288, 8);
FROZEN_FIELD(fm_sparse_step_args, ratio, 2296, 8);
FROZEN_FIELD(fm_sparse_step_args, topk, 2304, 8);
FROZEN_FIELD(fm_sparse_step_args, window, 2312, 8);
FROZEN_FIELD(fm_sparse_step_args, batch_invariant, 2320, 8);
FROZEN_FIELD(fm_sparse_step_args, format, 2328, 8);
FROZEN_FIELD(fm_sparse_step_args, window_format, 2336, 8);
FROZEN_FIELD(fm_sparse_step_args, kv_scale, 2344, 152);
FROZEN_FIELD(fm_sparse_step_args, candidates, 2496, 152);
FROZEN_FIELD(fm_sparse_step_args, candidate_size, 2648, 8);

FROZEN_TENSOR(fm_paged_attention_args, q, 0);
FROZEN_TENSOR(fm_paged_attention_args, k, 1);
FROZEN_TENSOR(fm_paged_attention_args, v, 2);
FROZEN_TENSOR(fm_paged_attention_args, q_offsets, 3);
FROZEN_TENSOR(fm_paged_attention_args, block_table, 4);
FROZEN_TENSOR(fm_paged_attention_args, kv_lengths, 5);
FROZEN_TENSOR(fm_paged_attention_args, page_indptr, 6);
FROZEN_TENSOR(fm_paged_attention_args, page_indices, 7);
FROZEN_TENSOR(fm_paged_attention_args, last_page_lengths, 8);
FROZEN_TENSOR(fm_paged_attention_args, kv_offsets, 9);
FROZEN_TENSOR(fm_paged_attention_args, q_scale, 10);
FROZEN_TENSOR(fm_paged_attention_args, kv_scales, 11);
FROZEN_TENSOR(fm_paged_attention_args, sink, 12);
FROZEN_TENSOR(fm_paged_attention_args, out, 13);
FROZEN_TENSOR(fm_paged_attention_args, lse, 14);
FROZEN_FIELD(fm_paged_attention_args, scale, 2288, 8);
FROZEN_FIELD(fm_paged_attention_args, soft_cap, 2296, 8);
FROZEN_FIELD(fm_paged_attention_args, window, 2304, 8);
FROZEN_FIELD(fm_paged_attention_args, causal, 2312, 4);
FROZEN_FIELD(fm_paged_attention_args, batch_invariant, 2316, 4);
FROZEN_FIELD(fm_paged_attention_args, fp8_probabilities, 2320, 8);
FROZEN_FIELD(fm_paged_attention_args, window_after, 2328, 8);

FROZEN_TENSOR(fm_paged_append_args, k, 0);
FROZEN_TENSOR(fm_paged_append_args, v, 1);
FROZEN_TENSOR(fm_paged_append_args, slots, 2);
FROZEN_TENSOR(fm_paged_append_args, k_cache, 3);
FROZEN_TENSOR(fm_paged_append_args, v_cache, 4);
FROZEN_TENSOR(fm_paged_append_args, kv_scales, 5);
FROZEN_FIELD(fm_paged_append_args, fixed_scales, 920, 8);
FROZEN_FIELD(fm_paged_append_args, live_rows, 928, 152);

FROZEN_TENSOR(fm_rms_norm_args, x, 0);
FROZEN_TENSOR(fm_rms_norm_args, weight, 1);
FROZEN_TENSOR(fm_rms_norm_args, residual, 2);
FROZEN_TENSOR(fm_rms_norm_args, out, 3);
FROZEN_TENSOR(fm_rms_norm_args, scales, 4);
FROZEN_TENSOR(fm_rms_norm_args, residual_out, 5);
FROZEN_FIELD(fm_rms_norm_args, epsilon, 920, 8);
FROZEN_FIELD(fm_rms_norm_args, block_size, 928, 8);
FROZEN_FIELD(fm_rms_norm_args, power_of_two, 936, 8);

FROZEN_TENSOR(fm_rope_args, x, 0);
FROZEN_TENSOR(fm_rope_args, cos, 1);
FROZEN_TENSOR(fm_rope_args, sin, 2);
FROZEN_TENSOR(fm_rope_args, positions, 3);
FROZEN_TENSOR(fm_rope_args, out, 4);
FROZEN_TENSOR(fm_rope_args, scales, 5);
FROZEN_FIELD(fm_rope_args, block_size, 920, 8);
FROZEN_FIELD(fm_rope_args, power_of_two, 928, 8);
FROZEN_FIELD(fm_rope_args, flags, 936, 4);
FROZEN_FIELD(fm_rope_args, epsilon, 944, 8);
FROZEN(FM_ROPE_INTERLEAVED == 1 && FM_ROPE_TRAILING == 2 && FM_ROPE_INVERSE == 4);

FROZEN_TENSOR(fm_rope_and_append_args, q, 0);
FROZEN_TENSOR(fm_rope_and_append_args, kv, 1);
FROZEN_TENSOR(fm_rope_and_append_args, kv_weight, 2);
FROZEN_TENSOR(fm_rope_and_append_args, cos, 3);
FROZEN_TENSOR(fm_rope_and_append_args, sin, 4);
FROZEN_TENSOR(fm_rope_and_append_args, positions, 5);
FROZEN_TENSOR(fm_rope_and_append_args, slots, 6);
FROZEN_TENSOR(fm_rope_and_append_args, scale, 7);
FROZEN_TENSOR(fm_rope_and_append_args, cache, 8);
FROZEN_TENSOR(fm_rope_and_append_args, out, 9);
FROZEN_FIELD(fm_rope_and_append_args, format, 1528, 8);
FROZEN_FIELD(fm_rope_and_append_args, normalize, 1536, 8);
FROZEN_FIELD(fm_rope_and_append_args, epsilon, 1544, 8);

FROZEN_TENSOR(fm_mhc_pre_args, streams, 0);
FROZEN_TENSOR(fm_mhc_pre_args, fn, 1);
FROZEN_TENSOR(fm_mhc_pre_args, scale, 2);
FROZEN_TENSOR(fm_mhc_pre_args, base, 3);
FROZEN_TENSOR(fm_mhc_pre_args, previous_pre, 4);
FROZEN_TENSOR(fm_mhc_pre_args, out, 5);
FROZEN_TENSOR(fm_mhc_pre_args, pre, 6);
FROZEN_TENSOR(fm_mhc_pre_args, post, 7);
FROZEN_TENSOR(fm_mhc_pre_args, comb, 8);
FROZEN_FIELD(fm_mhc_pre_args, norm_epsilon, 1376, 8);
FROZEN_FIELD(fm_mhc_pre_args, epsilon, 1384, 8);
FROZEN_FIELD(fm_mhc_pre_args, iterations, 1392, 8);

FROZEN_TENSOR(fm_mhc_mix_args, streams, 0);
FROZEN_TENSOR(fm_mhc_mix_args, comb, 1);
FROZEN_TENSOR(fm_mhc_mix_args, x, 2);
FROZEN_TENSOR(fm_mhc_mix_args, post, 3);
FROZEN_TENSOR(fm_mhc_mix_args, out, 4);

FROZEN_TENSOR(fm_mhc_project_args, x, 0);
FROZEN_TENSOR(fm_mhc_project_args, fn, 1);
FROZEN_TENSOR(fm_mhc_project_args, out, 2);
FROZEN_TENSOR(fm_mhc_project_args, squares, 3);

FROZEN_TENSOR(fm_softmax_args, x, 0);
FROZEN_TENSOR(fm_softmax_args, lengths, 1);
FROZEN_TENSOR(fm_softmax_args, out, 2);
FROZEN_FIELD(fm_softmax_args, log, 464, 8);

FROZEN_TENSOR(fm_add_args, a, 0);
FROZEN_TENSOR(fm_add_args, b, 1);
FROZEN_TENSOR(fm_add_args, out, 2);

FROZEN_TENSOR(fm_plain_matmul_args, a, 0);
FROZEN_TENSOR(fm_plain_matmul_args, b, 1);
FROZEN_TENSOR(fm_plain_matmul_args, out, 2);
FROZEN_FIELD(fm_plain_matmul_args, batch_invariant, 464, 8);

FROZEN(FM_LAYOUT_PLAIN == 0 && FM_LAYOUT_TILES_1 == 1);
/* Argument structs embed it, so a new kind of operand is a new layout. */
FROZEN(sizeof(fm_operand) == 328);
FROZEN_FIELD(fm_operand, values, 0, 152);
FROZEN_FIELD(fm_operand, scales, 152, 152);
FROZEN_FIELD(fm_operand, block_rows, 304, 8);
FROZEN_FIELD(fm_operand, block_k, 312, 8);
FROZEN_FIELD(fm_operand, layout, 320, 8);

FROZEN_FIELD(fm_gemm_args, a, 8, 328);
FROZEN_FIELD(fm_gemm_args, b, 336, 328);
FROZEN_FIELD(fm_gemm_args, bias, 664, 152);
FROZEN_FIELD(fm_gemm_args, row_groups, 816, 152);
FROZEN_FIELD(fm_gemm_args, group_ends, 968, 152);
FROZEN_FIELD(fm_gemm_args, group_counts, 1120, 152);
FROZEN_FIELD(fm_gemm_args, out, 1272, 152);
FROZEN_FIELD(fm_gemm_args, expected_rows, 1424, 8);
FROZEN_FIELD(fm_gemm_args, accumulate, 1432, 4);
FROZEN_FIELD(fm_gemm_args, batch_invariant, 1436, 4);
FROZEN_FIELD(fm_gemm_args, chunk_signals, 1440, 152);
FROZEN_FIELD(fm_gemm_args, late_chunk, 1592, 152);
FROZEN_FIELD(fm_gemm_args, chunk_rows, 1744, 8);
FROZEN_FIELD(fm_gemm_args, first_chunk, 1752, 8);
FROZEN_FIELD(fm_gemm_args, timeout, 1760, 8);
FROZEN_FIELD(fm_gemm_args, zero_skipped, 1768, 8);
FROZEN_FIELD(fm_gemm_args, a_global_scale, 1776, 152);
FROZEN_FIELD(fm_gemm_args, b_global_scale, 1928, 152);
FROZEN_FIELD(fm_gemm_args, b_zero_points, 2080, 152);

FROZEN_FIELD(fm_gemm_pack_args, weights, 8, 328);
FROZEN_FIELD(fm_gemm_pack_args, packed, 336, 328);

FROZEN(FM_SCORE_SIGMOID == 0 && FM_SCORE_SQRT_SOFTPLUS == 1 && FM_SCORE_SOFTMAX == 2);
FROZEN_TENSOR(fm_moe_route_args, logits, 0);
FROZEN_TENSOR(fm_moe_route_args, bias, 1);
FROZEN_TENSOR(fm_moe_route_args, table, 2);
FROZEN_TENSOR(fm_moe_route_args, tokens, 3);
FROZEN_TENSOR(fm_moe_route_args, weights, 4);
FROZEN_TENSOR(fm_moe_route_args, ids, 5);
FROZEN_FIELD(fm_moe_route_args, score, 920, 8);
FROZEN_FIELD(fm_moe_route_args, groups, 928, 8);
FROZEN_FIELD(fm_moe_route_args, keep_groups, 936, 8);
FROZEN_FIELD(fm_moe_route_args, unnormalized, 944, 8);
FROZEN_FIELD(fm_moe_route_args, scale, 952, 8);

FROZEN_TENSOR(fm_moe_permute_args, ids, 0);
FROZEN_TENSOR(fm_moe_permute_args, x, 1);
FROZEN_TENSOR(fm_moe_permute_args, x_scales, 2);
FROZEN_TENSOR(fm_moe_permute_args, out, 3);
FROZEN_TENSOR(fm_moe_permute_args, out_scales, 4);
FROZEN_TENSOR(fm_moe_permute_args, rows, 5);
FROZEN_TENSOR(fm_moe_permute_args, group_ends, 6);
FROZEN_TENSOR(fm_moe_permute_args, group_counts, 7);
FROZEN_FIELD(fm_moe_permute_args, first_expert, 1224, 8);
FROZEN_FIELD(fm_moe_permute_args, alignment, 1232, 8);
FROZEN_FIELD(fm_moe_permute_args, power_of_two, 1240, 8);

FROZEN_TENSOR(fm_swiglu_args, x, 0);
FROZEN_TENSOR(fm_swiglu_args, group_ends, 1);
FROZEN_TENSOR(fm_swiglu_args, group_counts, 2);
FROZEN_TENSOR(fm_swiglu_args, out, 3);
FROZEN_TENSOR(fm_swiglu_args, scales, 4);
FROZEN_FIELD(fm_swiglu_args, limit, 768, 8);
FROZEN_FIELD(fm_swiglu_args, alpha, 776, 8);
FROZEN_FIELD(fm_swiglu_args, up_offset, 784, 8);
FROZEN_FIELD(fm_swiglu_args, interleaved, 792, 8);
FROZEN_FIELD(fm_swiglu_args, power_of_two, 800, 8);

FROZEN_TENSOR(fm_moe_unpermute_args, x, 0);
FROZEN_TENSOR(fm_moe_unpermute_args, rows, 1);
FROZEN_TENSOR(fm_moe_unpermute_args, weights, 2);
FROZEN_TENSOR(fm_moe_unpermute_args, addend, 3);
FROZEN_TENSOR(fm_moe_unpermute_args, out, 4);

FROZEN_TENSOR(fm_moe_layer_args, x, 0);
FROZEN_TENSOR(fm_moe_layer_args, x_scales, 1);
FROZEN_TENSOR(fm_moe_layer_args, ids, 2);
FROZEN_TENSOR(fm_moe_layer_args, weights, 3);
FROZEN_FIELD(fm_moe_layer_args, gate_up, 616, 328);
FROZEN_FIELD(fm_moe_layer_args, down, 944, 328);
FROZEN_FIELD(fm_moe_layer_args, gate_up_bias, 1272, 152);
FROZEN_FIELD(fm_moe_layer_args, down_bias, 1424, 152);
FROZEN_FIELD(fm_moe_layer_args, addend, 1576, 152);
FROZEN_FIELD(fm_moe_layer_args, out, 1728, 152);
FROZEN_FIELD(fm_moe_layer_args, activations, 1880, 8);
FROZEN_FIELD(fm_moe_layer_args, power_of_two, 1888, 8);
FROZEN_FIELD(fm_moe_layer_args, intermediate, 1896, 8);
FROZEN_FIELD(fm_moe_layer_args, first_expert, 1904, 8);
FROZEN_FIELD(fm_moe_layer_args, expected_rows, 1912, 8);
FROZEN_FIELD(fm_moe_layer_args, limit, 1920, 8);
FROZEN_FIELD(fm_moe_layer_args, alpha, 1928, 8);
FROZEN_FIELD(fm_moe_layer_args, up_offset, 1936, 8);
FROZEN_FIELD(fm_moe_layer_args, interleaved, 1944, 8);
FROZEN_FIELD(fm_moe_layer_args, batch_invariant, 1952, 8);
FROZEN_FIELD(fm_moe_layer_args, gate_up_global_scale, 1960, 152);
FROZEN_FIELD(fm_moe_layer_args, down_global_scale, 2112, 152);
FROZEN_FIELD(fm_moe_layer_args, gate_up_zero_points, 2264, 152);
FROZEN_FIELD(fm_moe_layer_args, down_zero_points, 2416, 152);

/* NOLINTBEGIN(bugprone-sizeof-expression): some fields are pointers */
FROZEN(FM_TIMEOUT == 5 && FM_OVERFLOW == 6 && FM_MISMATCH == 7);
FROZEN(FM_PHASE_SEND == 1 && FM_PHASE_COUNT == 2 && FM_PHASE_EXPERTS == 4 && FM_PHASE_RECEIVE == 8);
FROZEN(sizeof(fm_group_address) == 256 && sizeof(fm_messenger) == 32);
FROZEN_FIELD(fm_messenger, post, 8, 8);
FROZEN_FIELD(fm_messenger, poll, 16, 8);
FROZEN_FIELD(fm_messenger, close, 24, 8);

FROZEN_FIELD(fm_group_args, rank, 8, 8);
FROZEN_FIELD(fm_group_args, ranks, 16, 8);
FROZEN_FIELD(fm_group_args, experts, 24, 8);
FROZEN_FIELD(fm_group_args, max_tokens, 32, 8);
FROZEN_FIELD(fm_group_args, max_choices, 40, 8);
FROZEN_FIELD(fm_group_args, max_row_bytes, 48, 8);
FROZEN_FIELD(fm_group_args, synchronize, 56, 8);
FROZEN_FIELD(fm_group_args, timeout, 64, 8);
FROZEN_FIELD(fm_group_args, machine, 72, 8);
FROZEN_FIELD(fm_group_args, memory, 80, 8);
FROZEN_FIELD(fm_group_args, nccl, 88, 8);
FROZEN_FIELD(fm_group_args, messenger, 96, 32);

FROZEN_FIELD(fm_all_to_all_args, group, 8, 8);
FROZEN_FIELD(fm_all_to_all_args, phases, 16, 8);
FROZEN_FIELD(fm_all_to_all_args, capacity, 24, 8);
FROZEN_FIELD(fm_all_to_all_args, x, 32, 152);
FROZEN_FIELD(fm_all_to_all_args, x_scales, 184, 152);
FROZEN_FIELD(fm_all_to_all_args, counts, 336, 152);
FROZEN_FIELD(fm_all_to_all_args, out, 488, 152);
FROZEN_FIELD(fm_all_to_all_args, out_scales, 640, 152);
FROZEN_FIELD(fm_all_to_all_args, out_counts, 792, 152);

FROZEN_FIELD(fm_moe_dispatch_args, group, 8, 8);
FROZEN_FIELD(fm_moe_dispatch_args, phases, 16, 8);
FROZEN_FIELD(fm_moe_dispatch_args, capacity, 24, 8);
FROZEN_FIELD(fm_moe_dispatch_args, x, 32, 152);
FROZEN_FIELD(fm_moe_dispatch_args, x_scales, 184, 152);
FROZEN_FIELD(fm_moe_dispatch_args, ids, 336, 152);
FROZEN_FIELD(fm_moe_dispatch_args, weights, 488, 152);
FROZEN_FIELD(fm_moe_dispatch_args, scatter, 640, 152);
FROZEN_FIELD(fm_moe_dispatch_args, out, 792, 152);
FROZEN_FIELD(fm_moe_dispatch_args, out_scales, 944, 152);
FROZEN_FIELD(fm_moe_dispatch_args, out_weights, 1096, 152);
FROZEN_FIELD(fm_moe_dispatch_args, rows, 1248, 152);
FROZEN_FIELD(fm_moe_dispatch_args, group_counts, 1400, 152);
FROZEN_FIELD(fm_moe_dispatch_args, group_ends, 1552, 152);
FROZEN_FIELD(fm_moe_dispatch_args, alignment, 1704, 8);
FROZEN_FIELD(fm_moe_dispatch_args, quantize, 1712, 8);
FROZEN_FIELD(fm_moe_dispatch_args, power_of_two, 1720, 8);
FROZEN_FIELD(fm_moe_dispatch_args, ticket, 1728, 152);

FROZEN_FIELD(fm_moe_combine_args, group, 8, 8);
FROZEN_FIELD(fm_moe_combine_args, phases, 16, 8);
FROZEN_FIELD(fm_moe_combine_args, x, 24, 152);
FROZEN_FIELD(fm_moe_combine_args, rows, 176, 152);
FROZEN_FIELD(fm_moe_combine_args, row_weights, 328, 152);
FROZEN_FIELD(fm_moe_combine_args, ids, 480, 152);
FROZEN_FIELD(fm_moe_combine_args, weights, 632, 152);
FROZEN_FIELD(fm_moe_combine_args, addend, 784, 152);
FROZEN_FIELD(fm_moe_combine_args, out, 936, 152);
FROZEN_FIELD(fm_moe_combine_args, prereduce, 1088, 8);
FROZEN_FIELD(fm_moe_combine_args, ticket, 1096, 152);

FROZEN_FIELD(fm_moe_parallel_layer_args, group, 8, 8);
FROZEN_FIELD(fm_moe_parallel_layer_args, phases, 16, 8);
FROZEN_FIELD(fm_moe_parallel_layer_args, capacity, 24, 8);
FROZEN_FIELD(fm_moe_parallel_layer_args, layer, 32, 8);
FROZEN_FIELD(fm_moe_parallel_layer_args, max_rows, 40, 8);
FROZEN_FIELD(fm_moe_parallel_layer_args, prereduce, 48, 8);

FROZEN_TENSOR(fm_indexer_selected_args, q, 0);
FROZEN_TENSOR(fm_indexer_selected_args, k, 1);
FROZEN_TENSOR(fm_indexer_selected_args, weights, 2);
FROZEN_TENSOR(fm_indexer_selected_args, starts, 3);
FROZEN_TENSOR(fm_indexer_selected_args, ends, 4);
FROZEN_TENSOR(fm_indexer_selected_args, indices, 5);
FROZEN_TENSOR(fm_indexer_selected_args, scores, 6);

FROZEN_TENSOR(fm_indexer_backward_args, q, 0);
FROZEN_TENSOR(fm_indexer_backward_args, k, 1);
FROZEN_TENSOR(fm_indexer_backward_args, weights, 2);
FROZEN_TENSOR(fm_indexer_backward_args, starts, 3);
FROZEN_TENSOR(fm_indexer_backward_args, ends, 4);
FROZEN_TENSOR(fm_indexer_backward_args, indices, 5);
FROZEN_TENSOR(fm_indexer_backward_args, grad_scores, 6);
FROZEN_TENSOR(fm_indexer_backward_args, grad_q, 7);
FROZEN_TENSOR(fm_indexer_backward_args, grad_k, 8);
FROZEN_TENSOR(fm_indexer_backward_args, grad_weights, 9);
FROZEN_FIELD(fm_indexer_backward_args, deterministic, 1528, 4);
FROZEN_FIELD(fm_indexer_backward_args, accumulate, 1532, 4);

FROZEN_TENSOR(fm_attention_mass_args, q, 0);
FROZEN_TENSOR(fm_attention_mass_args, k, 1);
FROZEN_TENSOR(fm_attention_mass_args, lse, 2);
FROZEN_TENSOR(fm_attention_mass_args, starts, 3);
FROZEN_TENSOR(fm_attention_mass_args, ends, 4);
FROZEN_TENSOR(fm_attention_mass_args, indices, 5);
FROZEN_TENSOR(fm_attention_mass_args, mass, 6);
FROZEN_FIELD(fm_attention_mass_args, scale, 1072, 8);

FROZEN_TENSOR(fm_indexer_loss_args, q, 0);
FROZEN_TENSOR(fm_indexer_loss_args, k, 1);
FROZEN_TENSOR(fm_indexer_loss_args, weights, 2);
FROZEN_TENSOR(fm_indexer_loss_args, starts, 3);
FROZEN_TENSOR(fm_indexer_loss_args, ends, 4);
FROZEN_TENSOR(fm_indexer_loss_args, indices, 5);
FROZEN_TENSOR(fm_indexer_loss_args, attention_q, 6);
FROZEN_TENSOR(fm_indexer_loss_args, attention_k, 7);
FROZEN_TENSOR(fm_indexer_loss_args, attention_lse, 8);
FROZEN_TENSOR(fm_indexer_loss_args, grad_loss, 9);
FROZEN_TENSOR(fm_indexer_loss_args, loss, 10);
FROZEN_TENSOR(fm_indexer_loss_args, grad_q, 11);
FROZEN_TENSOR(fm_indexer_loss_args, grad_k, 12);
FROZEN_TENSOR(fm_indexer_loss_args, grad_weights, 13);
FROZEN_FIELD(fm_indexer_loss_args, attention_scale, 2136, 8);
FROZEN_FIELD(fm_indexer_loss_args, deterministic, 2144, 8);

FROZEN_TENSOR(fm_sparse_attention_backward_args, q, 0);
FROZEN_TENSOR(fm_sparse_attention_backward_args, kv, 1);
FROZEN_TENSOR(fm_sparse_attention_backward_args, indices, 2);
FROZEN_TENSOR(fm_sparse_attention_backward_args, lengths, 3);
FROZEN_TENSOR(fm_sparse_attention_backward_args, sink, 4);
FROZEN_TENSOR(fm_sparse_attention_backward_args, out, 5);
FROZEN_TENSOR(fm_sparse_attention_backward_args, lse, 6);
FROZEN_TENSOR(fm_sparse_attention_backward_args, grad_out, 7);
FROZEN_TENSOR(fm_sparse_attention_backward_args, grad_lse, 8);
FROZEN_TENSOR(fm_sparse_attention_backward_args, grad_q, 9);
FROZEN_TENSOR(fm_sparse_attention_backward_args, grad_kv, 10);
FROZEN_TENSOR(fm_sparse_attention_backward_args, grad_sink, 11);
FROZEN_FIELD(fm_sparse_attention_backward_args, scale, 1832, 8);
FROZEN_FIELD(fm_sparse_attention_backward_args, deterministic, 1840, 8);
FROZEN(FM_I8 == 10);
FROZEN(FM_ACTIVATION_NONE == 0);
FROZEN(FM_ACTIVATION_RELU == 1);
FROZEN(FM_ACTIVATION_LEAKY_RELU == 2);
FROZEN(FM_ACTIVATION_CLIP == 3);
FROZEN(FM_ACTIVATION_ABS == 4);
FROZEN(FM_ACTIVATION_SIGMOID == 5);
FROZEN(FM_ACTIVATION_SILU == 6);
FROZEN(FM_ACTIVATION_GELU == 7);
FROZEN(FM_ACTIVATION_TANH == 8);
FROZEN(FM_ACTIVATION_SOFTPLUS == 9);
FROZEN(FM_ACTIVATION_ELU == 10);
FROZEN(FM_ACTIVATION_POWER == 11);
FROZEN_FIELD(fm_epilogue, input_scale, 0, 152);
FROZEN_FIELD(fm_epilogue, weight_scale, 152, 152);
FROZEN_FIELD(fm_epilogue, addend, 304, 152);
FROZEN_FIELD(fm_epilogue, bias, 456, 152);
FROZEN_FIELD(fm_epilogue, multiplier, 608, 152);
FROZEN_FIELD(fm_epilogue, out_scale, 760, 152);
FROZEN_FIELD(fm_epilogue, scale, 912, 8);
FROZEN_FIELD(fm_epilogue, addend_scale, 920, 8);
FROZEN_FIELD(fm_epilogue, alpha, 928, 8);
FROZEN_FIELD(fm_epilogue, beta, 936, 8);
FROZEN_FIELD(fm_epilogue, activation, 944, 4);
FROZEN_FIELD(fm_epilogue, invert_scales, 948, 4);
FROZEN(sizeof(fm_epilogue) == 952);

FROZEN_FIELD(fm_reductions, sum, 0, 152);
FROZEN_FIELD(fm_reductions, mean, 152, 152);
FROZEN_FIELD(fm_reductions, max, 304, 152);
FROZEN_FIELD(fm_reductions, min, 456, 152);
FROZEN_FIELD(fm_reductions, squares, 608, 152);
FROZEN(sizeof(fm_reductions) == 760);

FROZEN_FIELD(fm_reduce_args, x, 8, 152);
FROZEN_FIELD(fm_reduce_args, out, 160, 760);
FROZEN_FIELD(fm_reduce_args, axes, 920, 8);

FROZEN_FIELD(fm_grouped_conv_args, x, 8, 152);
FROZEN_FIELD(fm_grouped_conv_args, weight, 160, 152);
FROZEN_FIELD(fm_grouped_conv_args, out, 312, 152);
FROZEN_FIELD(fm_grouped_conv_args, epilogue, 464, 952);
FROZEN_FIELD(fm_grouped_conv_args, groups, 1416, 8);
FROZEN_FIELD(fm_grouped_conv_args, stride, 1424, 24);
FROZEN_FIELD(fm_grouped_conv_args, padding, 1448, 24);
FROZEN_FIELD(fm_grouped_conv_args, dilation, 1472, 24);

FROZEN_FIELD(fm_contract_args, a, 8, 152);
FROZEN_FIELD(fm_contract_args, b, 160, 152);
FROZEN_FIELD(fm_contract_args, out, 312, 152);
FROZEN_FIELD(fm_contract_args, a_addend, 464, 152);
FROZEN_FIELD(fm_contract_args, a_multiplier, 616, 152);
FROZEN_FIELD(fm_contract_args, b_addend, 768, 152);
FROZEN_FIELD(fm_contract_args, b_multiplier, 920, 152);
FROZEN_FIELD(fm_contract_args, epilogue, 1072, 952);
FROZEN_FIELD(fm_contract_args, rows, 2024, 760);
FROZEN_FIELD(fm_contract_args, equation, 2784, 8);

FROZEN_FIELD(fm_chained_matmul_args, a, 8, 152);
FROZEN_FIELD(fm_chained_matmul_args, b, 160, 152);
FROZEN_FIELD(fm_chained_matmul_args, c, 312, 152);
FROZEN_FIELD(fm_chained_matmul_args, out, 464, 152);
FROZEN_FIELD(fm_chained_matmul_args, hidden_epilogue, 616, 952);
FROZEN_FIELD(fm_chained_matmul_args, epilogue, 1568, 952);

/* NOLINTEND(bugprone-sizeof-expression) */

TEST(abi_version_matches_the_header, 0) {
  char version[32];
  snprintf(version, sizeof version, "%d.%d.%d", FM_VERSION_MAJOR, FM_VERSION_MINOR,
           FM_VERSION_PATCH);
  EXPECT(strcmp(fm_version(), version) == 0);
}

TEST(abi_names_known_values_only, 0) {
  EXPECT(strcmp(fm_status_name(FM_WORKSPACE_TOO_SMALL), "workspace too small") == 0);
  EXPECT(strcmp(fm_status_name(FM_MISMATCH), "mismatch") == 0);
  EXPECT(strcmp(fm_dtype_name(FM_E4M3), "e4m3") == 0);
  EXPECT(strcmp(fm_backend_name(FM_BACKEND_SM90), "sm90") == 0);
  for (int32_t unknown = -99; unknown <= 99; unknown += 198) {
    EXPECT(!fm_status_name(unknown) && !fm_dtype_name(unknown) && !fm_backend_name(unknown));
    EXPECT(fm_dtype_size(unknown) == 0 && fm_device_count(unknown) == 0);
  }
}

TEST(abi_says_which_devices_exist, 0) {
  EXPECT(fm_device_count(FM_DEVICE_CPU) == 1);
  EXPECT_OK(fm_context_check(NULL));
  for (fm_device_type type = FM_DEVICE_CUDA; type <= FM_DEVICE_HIP; type++) {
    const fm_context gpu = {.struct_size = sizeof gpu, .device_type = type};
    EXPECT(type == fm_gpu_type() || fm_device_count(type) == 0);
    EXPECT(fm_device_count(type) > 0 || fm_context_check(&gpu) == FM_UNSUPPORTED);
  }
}

static void *provoke_another_error(void *unused) {
  EXPECT(fm_quantize(NULL, NULL) == FM_INVALID_ARGUMENT);
  return unused;
}

TEST(abi_keeps_the_last_error_of_each_thread, 0) {
  EXPECT(fm_indexer_topk(NULL, NULL) == FM_INVALID_ARGUMENT);
  pthread_t other;
  if (EXPECT(pthread_create(&other, NULL, provoke_another_error, NULL) == 0))
    pthread_join(other, NULL);
  EXPECT(strstr(fm_last_error(), "fm_indexer_topk"));
}
