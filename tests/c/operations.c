#include "attention/dense/fixture.h"
#include "attention/merge/fixture.h"
#include "attention/sparse/fixture.h"
#include "attention/step/fixture.h"
#include "gemm/fixture.h"
#include "indexer/fixture.h"
#include "indexer/paged/fixture.h"
#include "indexer/prepare/fixture.h"
#include "kv_cache/compress/fixture.h"
#include "kv_cache/paged_append/fixture.h"
#include "kv_cache/rows/fixture.h"
#include "layer/fixture.h"
#include "moe/fixture.h"
#include "quant/fixture.h"
#include "tensor/basic/fixture.h"
#include "tensor/fixture.h"
#include "topk/fixture.h"
#include "train/fixture.h"

const operation *const operations[] = {&quantize_op,
                                       &quantize_operand_op,
                                       &dequantize_op,
                                       &convert_fp8_op,
                                       &indexer_scores_op,
                                       &indexer_topk_op,
                                       &paged_scores_op,
                                       &paged_topk_op,
                                       &candidate_topk_op,
                                       &paged_candidate_topk_op,
                                       &choosing_topk_op,
                                       &paged_choosing_topk_op,
                                       &prepare_q_op,
                                       &prepare_k_op,
                                       &prepare_cache_op,
                                       &sparse_attention_op,
                                       &sparse_e4m3_op,
                                       &kv_append_op,
                                       &kv_gather_op,
                                       &e4m3_append_op,
                                       &e4m3_gather_op,
                                       &merge_attention_op,
                                       &topk_op,
                                       &topk_logprobs_op,
                                       &argsort_op,
                                       &topk_blocks_op,
                                       &compress_op,
                                       &recent_slots_op,
                                       &expand_pools_op,
                                       &sparse_step_op,
                                       &dense_table_op,
                                       &dense_lists_op,
                                       &paged_append_op,
                                       &softmax_op,
                                       &add_op,
                                       &plain_matmul_op,
                                       &gemm_by_ids_op,
                                       &gemm_by_counts_op,
                                       &gemm_pack_op,
                                       &route_op,
                                       &route_by_table_op,
                                       &permute_op,
                                       &permute_quantizing_op,
                                       &swiglu_op,
                                       &swiglu_masked_op,
                                       &unpermute_op,
                                       &moe_layer_op,
                                       &indexer_selected_op,
                                       &indexer_backward_op,
                                       &listed_backward_op,
                                       &attention_mass_op,
                                       &indexer_loss_op,
                                       &attention_backward_op,
                                       &grouped_conv_op,
                                       &contract_op,
                                       &chained_matmul_op,
                                       &reduce_op,
                                       &rms_norm_op,
                                       &rope_op,
                                       &rope_append_op,
                                       &mhc_pre_op,
                                       &mhc_mix_op,
                                       &mhc_project_op,
                                       NULL};
