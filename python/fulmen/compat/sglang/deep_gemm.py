"""`fulmen.compat.deep_gemm`, with the arguments that SGLang passes to its fork.

from fulmen.compat.sglang import deep_gemm
"""

from typing import Any

import torch
from torch import Tensor

from fulmen._core.arguments import integer
from fulmen.compat import deep_gemm
from fulmen.compat._checks import check_tensor
from fulmen.compat.deep_gemm import *  # noqa: F403
from fulmen.compat.deep_gemm._gemm import ROWS_AT_ONCE, Pair
from fulmen.compat.deep_gemm._logits import flat_logits, paged_logits, queries_of

__all__ = ["fp8_m_grouped_gemm_nt_masked", "get_compile_mode", "set_compile_mode"]
__all__ += deep_gemm.__all__
__path__ = deep_gemm.__path__  # so that `utils.layout` can be imported from here too

_settings = {"compile_mode": 0}


def get_compile_mode() -> int:
    return _settings["compile_mode"]


def set_compile_mode(new_compile_mode: int) -> None:
    """Only `get_compile_mode` reads this: nothing is compiled, and every call runs."""
    _settings["compile_mode"] = integer("new_compile_mode", new_compile_mode, 0, 1)


def _dtype(logits_dtype: torch.dtype | None, weights: object) -> torch.dtype:
    is_bf16 = isinstance(weights, Tensor) and weights.dtype == torch.bfloat16
    return logits_dtype or (torch.bfloat16 if is_bf16 else torch.float32)


def fp8_fp4_mqa_logits(  # type: ignore[no-redef]
    q: tuple[Tensor, Tensor | None],
    kv: Pair,
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool | int = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype | None = None,
) -> Tensor:
    """vLLM's function of this name, with the options of `fp8_mqa_logits`.

    Args:
        clean_logits: or an integer, which is `max_seqlen_k`. SGLang calls it both ways.
        logits_dtype: that of `weights` if None.
    """
    queries, ranges = queries_of(q, "T, H"), (cu_seq_len_k_start, cu_seq_len_k_end)
    width = integer("max_seqlen_k", max_seqlen_k, 0) or None
    if not isinstance(clean_logits, bool):
        if width:
            raise TypeError("clean_logits: expected a bool, since max_seqlen_k is given")
        clean_logits, width = False, integer("max_seqlen_k", clean_logits, 0)
    dtype = _dtype(logits_dtype, weights)
    return flat_logits(queries, kv, weights, *ranges, clean_logits, width, dtype)


def fp8_fp4_paged_mqa_logits(  # type: ignore[no-redef]
    q: tuple[Tensor, Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype | None = None,
    indices: Tensor | None = None,
) -> Tensor:
    """vLLM's function of this name, with `clean_logits`, and by default the dtype of `weights`."""
    if not isinstance(clean_logits, bool):
        raise TypeError(f"clean_logits: expected a bool, got {type(clean_logits).__name__}")
    arrays = (queries_of(q, "B, next_n, H"), kv_cache, weights, context_lens, block_table, indices)
    return paged_logits(*arrays, max_context_len, clean_logits, _dtype(logits_dtype, weights))


def fp8_m_grouped_gemm_nt_masked(
    a: Pair,
    b: Pair,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    *options: Any,
    enable_overlap: bool = False,
    max_block_n: int = 256,
    signal: Tensor | None = None,
    **keywords: Any,
) -> tuple[int, int] | None:
    """`m_grouped_fp8_gemm_nt_masked`, with its options.

    Args:
        enable_overlap: return (block_m, threshold), and set all of `signal` to that threshold once
            the whole product is done. So a combine that waits for it is right, but starts late.
        max_block_n: not read.
        signal: int32, a counter for each `block_m` rows of each group.
    """
    if enable_overlap:
        check_tensor("signal", signal, torch.int32, "blocks")
    deep_gemm.m_grouped_fp8_gemm_nt_masked(a, b, d, masked_m, expected_m, *options, **keywords)
    if signal is None or not enable_overlap:
        return None
    signal.fill_(1)
    return ROWS_AT_ONCE, 1
