"""Attention over an indexer's selection, for any layer that goes through transformers' interface.

The model's own `forward` runs, on a stand-in for the layer. So its projections, norms, RoPE, gates
and shared caches are its own, and only the mask, the expansion of latents and attention are not.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fulmen.transformers import _checks, _latent
from fulmen.transformers._batches import as_set, attend, in_chunks, is_observed

# transformers builds no mask for an implementation that has "flash" in its name.
IMPLEMENTATION = "fulmen_patch_flash"
# Enough to fill a GPU. In V3.2, a query and its output take 0.4 MB before they are projected.
_QUERIES_AT_ONCE = 8192
# The only row that Hopper's kernel takes without RoPE, and its only width of values.
_TUNED_WIDTH = 512
# What the layers' own code consumes.
_PARAMETERS = frozenset(
    (
        "attention_mask",
        "cache",
        "hidden_states",
        "index_pool",
        "position_embeddings",
        "prev_topk_indices",
        "shared_kv_states",
    )
)


class _Config:
    _attn_implementation = IMPLEMENTATION


class _StandIn:
    """A layer for one call. It keeps its indexer's lists, and leaves the latents as they are."""

    config = _Config()

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.lists: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)

    @property
    def indexer(self) -> Any:
        return None if self.layer.indexer is None else self._select

    def _select(self, *args: Any, **kwargs: Any) -> Any:
        result = self.layer.indexer(*args, **kwargs)
        if hasattr(self.layer.indexer, "topk_blocks"):  # given its tokens, it would want a mask
            blocks, self.lists = result
            return blocks, None
        self.lists = result if isinstance(result, Tensor) else result[0]
        return result

    def expand_kv(self, latents: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        return latents, rope


def _is_latent(layer: nn.Module) -> bool:
    return hasattr(layer, "kv_b_proj")


def _absorbed(q: Tensor, to_keys: Tensor) -> Tensor:
    """Each head of q as it meets a latent and its RoPE part."""
    _, plain, rank = to_keys.shape
    is_traced = torch.is_grad_enabled() or torch.compiler.is_compiling()
    if (
        q.shape[1] == 1
        or is_traced
        or q.dtype != to_keys.dtype
        or torch.is_autocast_enabled(q.device.type)
    ):
        latent = torch.einsum("bthd,hdr->bthr", q[..., :plain], to_keys)
        return torch.cat([latent, q[..., plain:].to(latent.dtype)], dim=-1)
    # That `cat` would take a sixth of a long prefill.
    whole = q.new_empty(*q.shape[:3], rank + q.shape[3] - plain)
    source, target = (x.flatten(0, 1).transpose(0, 1) for x in (q[..., :plain], whole[..., :rank]))
    torch.bmm(source, to_keys, out=target)
    whole[..., rank:] = q[..., plain:]
    return whole


def _latent_attention(
    layer: Any, q: Tensor, latents: Tensor, rope: Tensor, lists: Tensor, sink: Any, lesson: Any
) -> Tensor:
    to_keys, to_values = _latent.expansions(layer, latents)
    kv = torch.cat([latents, rope], dim=-1)[:, 0]

    def of_queries(q: Tensor, lists: Tensor) -> Tensor:
        q = _absorbed(q, to_keys)
        out, lse = attend(layer, q, kv, lists, layer.kv_lora_rank, sink)
        if lesson is not None:
            lesson.teach(q, kv, lse, lists, layer.scaling, sink)
        del q
        return torch.einsum("bthr,hdr->bthd", out, to_values)

    size = q.shape[1] if lesson is not None else max(_QUERIES_AT_ONCE // len(q), 1)
    return in_chunks(of_queries, size, q, lists)


def _grouped_attention(layer: Any, q: Tensor, k: Tensor, v: Tensor, lists: Tensor) -> Tensor:
    """Each key head is a sequence of its own, whose rows are a value and then a key."""
    (batch, groups), width = k.shape[:2], v.shape[-1]
    kv = torch.cat([v, k], dim=-1).flatten(0, 1)
    value_dim = _TUNED_WIDTH if kv.shape[-1] == _TUNED_WIDTH else width

    def of_queries(q: Tensor, lists: Tensor) -> Tensor:
        q = nn.functional.pad(q.unflatten(2, (groups, -1)).transpose(1, 2), (width, 0))
        lists = lists.transpose(1, 2).expand(batch, groups, -1, -1)
        out = attend(layer, q.flatten(0, 1), kv, lists.flatten(0, 1), value_dim)[0]
        return out.view(batch, groups, *out.shape[1:])[..., :width].transpose(1, 2).flatten(2, 3)

    lists = lists[:, :, None] if lists.ndim == 3 else lists.transpose(1, 2)
    return in_chunks(of_queries, max(_QUERIES_AT_ONCE // batch, 1), q, lists)


def interface(
    stand_in: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    dropout: float = 0.0,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if not isinstance(stand_in, _StandIn):
        raise ValueError(f"attn_implementation: {IMPLEMENTATION} is for `patch` to choose")
    layer = stand_in.layer
    if obstacle := _checks.unusual_option(options):
        raise NotImplementedError(f"{type(layer).__name__}: Fulmen cannot attend, since {obstacle}")
    lists: Any = indices if stand_in.lists is None else stand_in.lists
    if layer.indexer is None or is_observed(layer.indexer):
        lists = as_set(lists, key.shape[2])
    q = query.transpose(1, 2)
    if not _is_latent(layer):
        return _grouped_attention(layer, q, key, value, lists), None
    sink = None if s_aux is None else s_aux.float()
    lesson = None if layer.indexer is None else options.get("indexer_lesson")
    return _latent_attention(layer, q, key, value, lists, sink, lesson), None


def attention_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    hidden = args[0] if args else kwargs["hidden_states"]
    options = {name: value for name, value in kwargs.items() if name not in _PARAMETERS}
    obstacle = _checks.unusual_attention(self, hidden, options)
    if _is_latent(self):
        obstacle = obstacle or _latent.more_than_a_matrix(self)
    return obstacle or type(self).forward(_StandIn(self), *args, **kwargs)
