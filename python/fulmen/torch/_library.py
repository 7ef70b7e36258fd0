"""The operators in `torch.ops.fulmen`, each on one sequence, with their shapes and gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fulmen

Function = Callable[..., Any]

_library = torch.library.Library("fulmen", "DEF")
ops = torch.ops.fulmen
IMPLEMENTATIONS: dict[str, Function] = {}

INDEXER = "Tensor q, Tensor k, Tensor weights"
KEYS = "Tensor? starts, Tensor? ends, Tensor? indices"
TEACHER = "Tensor attention_q, Tensor attention_k, Tensor attention_lse, float attention_scale"
SCALES = "Tensor? q_scale=None, Tensor? k_scale=None"
EXTRA = "Tensor? extra_kv=None, Tensor? extra_indices=None, Tensor? extra_lengths=None"
LISTS = "Tensor q, Tensor kv, Tensor indices, Tensor? sink, Tensor? lengths, float scale"


def _operator(schema: str, fake: Function) -> Callable[[Function], Function]:
    """Not `custom_op`, whose checks cost several times as much as the rest of a call."""

    def register(function: Function) -> Function:
        name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        IMPLEMENTATIONS[name] = function
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fulmen::{name}", fake, lib=_library)
        return function

    return register


def _like(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in tensors)


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _fake_columns(
    q: Tensor, k: Tensor, _: Tensor, starts: Any, ends: Any, indices: Tensor | None, *rest: Any
) -> Tensor:
    return _floats(q, q.shape[0], k.shape[0] if indices is None else indices.shape[1])


@_operator(f"indexer_scores({INDEXER}, {KEYS}, {SCALES}) -> Tensor", _fake_columns)
def _indexer_scores(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    starts: Any,
    ends: Any,
    indices: Any,
    q_scale: Any = None,
    k_scale: Any = None,
) -> Tensor:
    if indices is None:
        return fulmen.indexer_scores(
            q, k, weights, q_scale=q_scale, k_scale=k_scale, starts=starts, ends=ends
        )
    if q_scale is not None or k_scale is not None:
        raise ValueError("indices: expected None, since q_scale or k_scale is given")
    return fulmen.indexer_selected(q, k, weights, indices, starts=starts, ends=ends)


@_operator(
    f"indexer_backward({INDEXER}, {KEYS}, Tensor grad_scores) -> (Tensor, Tensor, Tensor)",
    lambda q, k, weights, *_: _like(q, k, weights),
)
def _indexer_backward(
    q: Tensor, k: Tensor, weights: Tensor, starts: Any, ends: Any, indices: Any, grad_scores: Tensor
) -> tuple[Tensor, ...]:
    return fulmen.indexer_backward(
        q, k, weights, _dense_rows(grad_scores), starts=starts, ends=ends, indices=indices
    )


@_operator(
    f"indexer_topk({INDEXER}, int topk, Tensor? q_scale, Tensor? k_scale, Tensor? starts, "
    "Tensor? ends, bool sorted, bool relative=False) -> Tensor",
    lambda q, k, weights, topk, *_: q.new_empty((q.shape[0], topk), dtype=torch.int32),
)
def _indexer_topk(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    topk: int,
    q_scale: Any,
    k_scale: Any,
    starts: Any,
    ends: Any,
    sorted: bool,
    relative: bool = False,
) -> Tensor:
    return fulmen.indexer_topk(
        q,
        k,
        weights,
        topk,
        q_scale=q_scale,
        k_scale=k_scale,
        starts=starts,
        ends=ends,
        sorted=sorted,
        relative=relative,
    )


@_operator(
    f"attention_mass(Tensor q, Tensor k, Tensor lse, {KEYS}, float scale) -> Tensor", _fake_columns
)
def _attention_mass(
    q: Tensor, k: Tensor, lse: Tensor, starts: Any, ends: Any, indices: Any, scale: float
) -> Tensor:
    return fulmen.attention_mass(q, k, lse, scale=scale, starts=starts, ends=ends, indices=indices)


@_operator(
    f"indexer_loss({INDEXER}, {KEYS}, {TEACHER}) -> Tensor", lambda q, *_: _floats(q, q.shape[0])
)
def _indexer_loss(
    q: Tensor, k: Tensor, weights: Tensor, starts: Any, ends: Any, indices: Any, *teacher: Any
) -> Any:
    keys = {"starts": starts, "ends": ends, "indices": indices}
    return fulmen.indexer_loss(q, k, weights, *teacher[:3], attention_scale=teacher[3], **keys)


@_operator(
    f"indexer_loss_gradients({INDEXER}, {KEYS}, {TEACHER}, Tensor query_weights) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    lambda q, k, weights, *_: (
        _floats(q),
        *_like(q, k),
        _floats(q, *weights.shape),
        _floats(q, q.shape[0]),
    ),
)
def _indexer_loss_gradients(
    q: Tensor, k: Tensor, weights: Tensor, starts: Any, ends: Any, indices: Any, *rest: Any
) -> tuple[Tensor, ...]:
    """The weighted sum, and its gradients in q, k, the weights and the query weights."""
    *teacher, scale, query_weights = rest
    options = {"starts": starts, "ends": ends, "indices": indices, "grad_loss": query_weights}
    # The loss may yet be scaled, and float16 would have lost by then what is small.
    out = (None, None, None, _floats(weights, *weights.shape))
    losses, *gradients = fulmen.indexer_loss_gradients(
        q, k, weights, *teacher, attention_scale=scale, out=out, **options
    )
    return (losses * query_weights).sum(), *gradients, losses


def _fake_attention(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    value_dim, dtype = rest[5], q.dtype if q.dtype == torch.float32 else torch.bfloat16
    return q.new_empty((*q.shape[:-1], value_dim), dtype=dtype), _floats(q, *q.shape[:-1])


@_operator(
    f"sparse_attention({LISTS}, int value_dim, {EXTRA}, bool batch_invariant=False, "
    "Tensor? q_scale=None, Tensor? kv_scale=None, bool fp8_probabilities=False) "
    "-> (Tensor, Tensor)",
    _fake_attention,
)
def _sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sink: Any,
    lengths: Any,
    scale: float,
    value_dim: int,
    extra_kv: Any = None,
    extra_indices: Any = None,
    extra_lengths: Any = None,
    batch_invariant: bool = False,
    q_scale: Any = None,
    kv_scale: Any = None,
    fp8_probabilities: bool = False,
) -> tuple[Tensor, Tensor]:
    return fulmen.sparse_attention(
        q,
        kv,
        indices,
        scale=scale,
        value_dim=value_dim,
        sink=sink,
        lengths=lengths,
        extra_kv=extra_kv,
        extra_indices=extra_indices,
        extra_lengths=extra_lengths,
        q_scale=q_scale,
        kv_scale=kv_scale,
        batch_invariant=batch_invariant,
        fp8_probabilities=fp8_probabilities,
    )


@_operator(
    f"sparse_attention_backward({LISTS}, Tensor output, Tensor lse, Tensor grad_output, "
    "Tensor grad_lse) -> (Tensor, Tensor, Tensor)",
    lambda q, kv, indices, sink, *_: (*_like(q, kv), _floats(q, 0 if sink is None else len(sink))),
)
def _sparse_attention_backward(
    q: Tensor, kv: Tensor, indices: Tensor, sink: Any, lengths: Any, scale: float, *saved: Tensor
) -> tuple[Tensor, ...]:
    output, lse, grad_output, grad_lse = saved
    grad_q, grad_kv, grad_sink = fulmen.sparse_attention_backward(
        q,
        kv.flatten(0, -2),
        indices,
        output,
        lse,
        _dense_rows(grad_output.flatten(0, -3)),
        scale=scale,
        sink=sink,
        lengths=lengths,
        grad_lse=grad_lse.flatten(0, -2),
    )
    return grad_q, grad_kv.view(kv.shape), _floats(q, 0) if grad_sink is None else grad_sink


def _dense_rows(gradient: Tensor) -> Tensor:
    """Autograd may expand or transpose a gradient."""
    return gradient if gradient.stride(-1) == 1 else gradient.contiguous()
