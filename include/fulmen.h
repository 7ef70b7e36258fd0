/* Fulmen: kernels for sparse-attention mixture-of-experts models.
 * fulmen/core.h states the rules that every call follows. */
#ifndef FULMEN_H
#define FULMEN_H

#include "fulmen/attention.h"
#include "fulmen/attention_backward.h"
#include "fulmen/basic.h"
#include "fulmen/compress.h"
#include "fulmen/contract.h"
#include "fulmen/conv.h"
#include "fulmen/core.h"
#include "fulmen/epilogue.h"
#include "fulmen/exchange.h"
#include "fulmen/gemm.h"
#include "fulmen/gemm_pack.h"
#include "fulmen/group.h"
#include "fulmen/indexer.h"
#include "fulmen/indexer_backward.h"
#include "fulmen/indexer_loss.h"
#include "fulmen/kv_cache.h"
#include "fulmen/merge.h"
#include "fulmen/mhc.h"
#include "fulmen/moe.h"
#include "fulmen/moe_layer.h"
#include "fulmen/paged_append.h"
#include "fulmen/paged_attention.h"
#include "fulmen/paged_indexer.h"
#include "fulmen/prepare.h"
#include "fulmen/quant.h"
#include "fulmen/reduce.h"
#include "fulmen/rms_norm.h"
#include "fulmen/rope.h"
#include "fulmen/step.h"
#include "fulmen/topk.h"

#endif
