"""The operators' backward formulas."""

from typing import Any

import torch
from torch import Tensor

from fulmen.torch._library import ops

Gradients = tuple[Tensor | None, ...]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs)


def _scores_backward(ctx: Any, grad_scores: Tensor) -> Gradients:
    *inputs, q_scale, k_scale = ctx.saved_tensors
    if q_scale is not None or k_scale is not None:
        raise NotImplementedError("Fulmen has no derivative of scores with q_scale or k_scale")
    return *ops.indexer_backward(*inputs, grad_scores), *[None] * 5


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.scale, ctx.has_extra_kv = inputs[5], inputs[7] is not None


def _attention_backward(ctx: Any, grad_output: Tensor, grad_lse: Tensor) -> Gradients:
    if ctx.has_extra_kv:
        raise NotImplementedError("Fulmen has no derivative of attention with extra_kv")
    q, kv, indices, sink, lengths, output, lse = ctx.saved_tensors
    if q.dtype == torch.float8_e4m3fn:
        raise NotImplementedError("Fulmen has no derivative of attention in FP8")
    grad_q, grad_kv, grad_sink = ops.sparse_attention_backward(
        q, kv, indices, sink, lengths, ctx.scale, output, lse, grad_output, grad_lse
    )
    return grad_q, grad_kv, None, None if sink is None else grad_sink, *[None] * 10


def _save_gradients(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output)


class _FirstDerivative(torch.autograd.Function):
    """Ties a stored gradient to its loss, so that it is never taken for a constant."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, loss: Tensor) -> Tensor:
        return gradient.view_as(gradient)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Gradients:
        return _refuse(ctx)


def _loss_backward(ctx: Any, factor: Tensor | None, *unused: None) -> Gradients:
    if factor is None:
        return (None,) * 11
    loss, *stored = ctx.saved_tensors
    if torch.is_grad_enabled():
        stored = [_FirstDerivative.apply(gradient, loss) for gradient in stored]
    *of_indexer, of_query_weights = (gradient * factor for gradient in stored)
    return *of_indexer, *[None] * 7, of_query_weights


def _refuse(ctx: Any, *gradients: Tensor) -> Gradients:
    raise NotImplementedError("Fulmen has no derivative of this operator")


def _save_nothing(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    pass


def register() -> None:
    formulas: dict[str, tuple[Any, Any]] = {
        "indexer_scores": (_scores_backward, _save_inputs),
        "sparse_attention": (_attention_backward, _save_attention),
        "indexer_loss_gradients": (_loss_backward, _save_gradients),
    }
    without = (
        "indexer_backward",
        "sparse_attention_backward",
        "attention_mass",
        "indexer_loss",
        "indexer_topk",
    )
    for name, (backward, save) in (
        formulas | dict.fromkeys(without, (_refuse, _save_nothing))
    ).items():
        torch.library.register_autograd(f"fulmen::{name}", backward, setup_context=save)
