"""The decoder on Fulmen, with paged caches. Prefill and decode are the same calls."""

from dataclasses import dataclass
from typing import Any

import torch
import weights as w
from torch import Tensor

import fulmen
from fulmen import Operand

PAGE_SIZE = 16
MXFP8: dict[str, Any] = {"quantize": True, "block_size": 32, "scale_format": "ue8m0"}
PAIRS_AT_THE_END: dict[str, Any] = {"interleaved": True, "trailing": True}


def mxfp8(x: Tensor) -> Operand[Tensor]:
    return fulmen.quantize_operand(x, "e4m3", (1, 32), scale_format="ue8m0")


@dataclass
class Selection:
    """What a step's layers leave for later ones."""

    kv: Tensor | None = None
    keys: Tensor | None = None
    candidates: Tensor | None = None
    slots: Tensor | None = None


class Attention:
    def __init__(self, layer: w.Layer, table: Tensor) -> None:
        self.layer, self.table = layer, table
        self.rope: dict[str, Any] = {"cos": layer.cos, "sin": layer.sin}
        self.window = self.cache(fulmen.kv_cache_shape, w.HEAD_DIM, "v41")
        if layer.kind.writes:
            self.kv = self.cache(fulmen.kv_cache_shape, w.HEAD_DIM, "v41_fp4")
            self.keys = self.cache(fulmen.indexer_cache_shape, w.INDEX_DIM, "fp8")
            shape = (len(table), layer.kind.ratio, 2 * w.HEAD_DIM)
            self.state = torch.empty(shape, dtype=torch.bfloat16) if layer.kind.ratio > 1 else None

    def cache(self, shape_of: Any, dim: int, format: str) -> Tensor:
        shape = shape_of(self.table.numel(), PAGE_SIZE, dim, format=format)
        return torch.empty(shape, dtype=torch.uint8)

    def write_entries(self, x: Tensor, positions: Tensor, slots: Tensor) -> None:
        """A token that closes no entry has the slot -1, so its row goes nowhere."""
        layer, ratio = self.layer, self.layer.kind.ratio
        entries = fulmen.compress(
            fulmen.gemm(x, layer.entry_wkv),
            None if layer.entry_wgate is None else fulmen.gemm(x, layer.entry_wgate),
            ratio=ratio,
            norm_weight=layer.entry_norm,
            positions=positions,
            state=self.state,
            slots=torch.arange(len(x)),
            out=torch.zeros(len(x), w.HEAD_DIM),
        ).bfloat16()
        place: dict[str, Any] = {"positions": positions - (ratio - 1), "slots": slots, **self.rope}
        fulmen.compress(entries, ratio=1, normalize=False, out=self.kv, format="v41_fp4", **place)
        fulmen.indexer_prepare_k(
            fulmen.gemm(entries, layer.index_wk),
            cache=self.keys,
            norm="rms",
            norm_weight=layer.index_norm,
            **place,
            **PAIRS_AT_THE_END,
        )

    def select(
        self, x: Tensor, latent: Operand[Tensor], positions: Tensor, seen: Tensor, last: Selection
    ) -> None:
        heads = fulmen.gemm(latent, self.layer.index_wq).view(len(x), w.INDEX_HEADS, w.INDEX_DIM)
        q, q_scale = fulmen.indexer_prepare_q(
            heads, positions=positions, **self.rope, **PAIRS_AT_THE_END
        )
        assert last.keys is not None
        inputs = (q, last.keys, fulmen.gemm(x, self.layer.index_weights), self.table, seen)
        if not self.layer.kind.keeps_candidates:
            last.slots = fulmen.paged_indexer_topk(
                *inputs, w.TOPK, q_scale=q_scale, candidates=last.candidates, slots=True
            )
            return
        last.slots, last.candidates = fulmen.paged_indexer_topk_and_blocks(
            *inputs, w.TOPK, w.CANDIDATES, q_scale=q_scale, slots=True
        )

    def __call__(self, x: Tensor, positions: Tensor, last: Selection) -> Tensor:
        layer, kind, x8 = self.layer, self.layer.kind, mxfp8(x)
        recent, _, slots = fulmen.recent_slots(positions, self.table, PAGE_SIZE, count=w.WINDOW)
        latent = fulmen.rms_norm(fulmen.gemm(x8, layer.wq_a), layer.q_norm, **MXFP8)
        q = fulmen.gemm(latent, layer.wq_b).view(len(x), w.HEADS, w.HEAD_DIM)
        fulmen.rope_and_append(
            q,
            fulmen.gemm(x8, layer.wkv),
            self.window,
            slots,
            positions=positions,
            kv_weight=layer.kv_norm,
            format="v41",
            out=q,
            **self.rope,
        )

        if kind.selects:
            _, seen, slots = fulmen.recent_slots(positions, self.table, PAGE_SIZE, ratio=kind.ratio)
            if kind.writes:
                self.write_entries(x, positions, slots)
                last.kv, last.keys = self.kv, self.keys
            self.select(x, latent, positions, seen, last)
        heads, _ = fulmen.sparse_attention(
            q,
            self.window,
            recent,
            scale=w.HEAD_DIM**-0.5,
            sink=layer.sink,
            format="v41",
            extra_kv=last.kv if kind.ratio else None,
            extra_indices=last.slots if kind.ratio else None,
            extra_format="v41_fp4" if kind.ratio else None,
        )
        return heads

    def project(self, heads: Tensor, positions: Tensor) -> Tensor:
        """The values are the keys, so they come rotated."""
        turned = fulmen.rope(
            heads, positions=positions, inverse=True, **self.rope, **PAIRS_AT_THE_END, **MXFP8
        )
        groups = fulmen.grouped_linear(turned, self.layer.wo_a)
        return fulmen.gemm(mxfp8(groups.flatten(1)), self.layer.wo_b)


def experts(layer: w.Layer, x: Tensor) -> Tensor:
    logits = fulmen.gemm(x, layer.router, out=torch.empty(len(x), w.EXPERTS))
    choice = fulmen.moe_route(
        logits, w.ACTIVE_EXPERTS, score="sqrtsoftplus", bias=layer.router_bias
    )
    hidden = fulmen.swiglu(fulmen.gemm(mxfp8(x), layer.shared_gate_up), limit=w.SWIGLU_LIMIT)
    shared = fulmen.gemm(mxfp8(hidden), layer.shared_down)
    return fulmen.moe_layer(
        x, *choice, layer.gate_up, layer.down, addend=shared, limit=w.SWIGLU_LIMIT
    )


class Decoder:
    def __init__(self, layers: list[w.Layer], batch: int, tokens: int) -> None:
        pages = -(-tokens // PAGE_SIZE)
        table = torch.randperm(batch * pages, dtype=torch.int32).view(batch, pages)
        self.slots = (PAGE_SIZE * table[..., None] + torch.arange(PAGE_SIZE)).flatten(1)
        self.layers = [(layer, Attention(layer, table)) for layer in layers]

    def __call__(self, streams: Tensor, pre: Tensor, positions: Tensor) -> list[Tensor]:
        """Takes T new tokens, as many from each sequence. Returns each layer's heads, and the
        streams after each of its sublayers; then the last hidden state; and then the slots and the
        blocks that were chosen."""
        last = Selection()
        results, choices = [], []

        def enter(around: w.Connection) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            x, *gates = fulmen.mhc_pre(
                streams, around.fn, around.scale, around.base, previous_pre=pre
            )
            return fulmen.rms_norm(x, around.norm), gates[0], gates[1], gates[2]

        for layer, attention in self.layers:
            x, pre, post, comb = enter(layer.around_attention)
            heads = attention(x, positions, last)
            streams = fulmen.mhc_post(streams, attention.project(heads, positions), post, comb)
            results += [heads, streams]
            choices += [last.slots] * layer.kind.selects + [
                last.candidates
            ] * layer.kind.keeps_candidates
            x, pre, post, comb = enter(layer.around_experts)
            streams = fulmen.mhc_post(streams, experts(layer, x), post, comb)
            results.append(streams)
        return [*results, fulmen.mhc_collapse(streams, pre), *(x for x in choices if x is not None)]
