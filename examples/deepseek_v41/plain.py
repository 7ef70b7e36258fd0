"""The same decoder in plain PyTorch, on one whole sequence. It rounds where the formats do."""

from collections.abc import Iterator

import torch
import weights as w
from torch import Tensor
from torch.nn.functional import pad, rms_norm, silu, softplus

from fulmen import Operand

EPSILON = 1e-6
# Of a row's largest score. One different rounding of q to FP8 moves a score by less.
NEAR_TIE = 0.02
FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def bf16(x: Tensor) -> Tensor:
    return x.bfloat16().float()


def e4m3(x: Tensor) -> Tensor:
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def fp8(x: Tensor, block: int = 32, power_of_two: bool = True) -> Tensor:
    blocks = x.unflatten(-1, (-1, block))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4) * (1 / 448)
    scales = scales.log2().ceil().exp2() if power_of_two else scales
    return torch.flatten(e4m3(blocks * scales.reciprocal()) * scales, -2)


def fp4(x: Tensor) -> Tensor:
    blocks = x.unflatten(-1, (-1, 16))
    scales = e4m3((blocks.abs().amax(-1, keepdim=True) / 6).clamp(min=2**-9))
    scaled = (blocks / scales).clamp(-6, 6)
    step = scaled.abs().clamp(min=1).log2().floor().exp2() / 2
    return torch.flatten((scaled / step).round() * step * scales, -2)


def dense(weight: Operand[Tensor]) -> Tensor:
    values = weight.values
    if values.dtype == torch.uint8:
        codes = torch.stack([values & 15, values >> 4], -1).flatten(-2).long()
        values = torch.tensor(FP4)[codes & 7] * (1 - codes // 8 * 2)
    assert weight.scales is not None
    scales = (weight.scales.float() - 127).exp2()
    for axis in -2, -1:
        scales = scales.repeat_interleave(values.shape[axis] // scales.shape[axis], axis)
    return values.float() * scales


def linear(x: Tensor, weight: Operand[Tensor] | Tensor) -> Tensor:
    return bf16(x @ weight.float().T if isinstance(weight, Tensor) else fp8(x) @ dense(weight).T)


def norm(x: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(x, weight.shape, weight, EPSILON)


def rope(x: Tensor, layer: w.Layer, positions: Tensor, sign: int = 1) -> Tensor:
    turns = torch.complex(layer.cos[positions], sign * layer.sin[positions])
    pairs = torch.view_as_complex(x[..., -w.ROPE_DIM :].unflatten(-1, (-1, 2)).contiguous())
    turned = torch.view_as_real(pairs * (turns if x.ndim == 2 else turns[:, None]))
    return torch.cat([x[..., : -w.ROPE_DIM], turned.flatten(-2)], -1)


def best(scores: Tensor, count: int) -> Tensor:
    """The mask of each row's highest scores."""
    ranks = scores.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    return (ranks < count) & (scores > -torch.inf)


class Attention:
    """Of all layers in turn, since they share their entries and selections."""

    candidates: Tensor | None = None

    def __init__(self, slots: Tensor, choices: Iterator[Tensor]) -> None:
        self.slots, self.choices = slots, choices

    def settled(self, scores: Tensor, names: Tensor) -> Tensor:
        """Lets the decoder's next choice among `names` win its near ties."""
        is_chosen = (next(self.choices)[..., None] == names[: scores.shape[1]]).any(1)
        return scores + is_chosen * NEAR_TIE * scores.nan_to_num(0, 0, 0).abs().amax(
            1, keepdim=True
        )

    def write_entries(self, layer: w.Layer, x: Tensor) -> None:
        ratio = layer.kind.ratio
        x = x[: len(x) // ratio * ratio].unflatten(0, (-1, ratio))
        shares = 1 if layer.entry_wgate is None else linear(x, layer.entry_wgate).softmax(1)
        entries = bf16(norm((linear(x, layer.entry_wkv) * shares).sum(1), layer.entry_norm))
        first = torch.arange(len(x)) * ratio
        self.entries = fp4(rope(entries, layer, first))
        keys = rope(norm(linear(entries, layer.index_wk), layer.index_norm), layer, first)
        self.keys = fp8(keys, w.INDEX_DIM, power_of_two=False)

    def select(self, layer: w.Layer, x: Tensor, latent: Tensor, positions: Tensor) -> None:
        q = rope(linear(latent, layer.index_wq).view(len(x), -1, w.INDEX_DIM), layer, positions)
        logits = (fp8(q, w.INDEX_DIM, power_of_two=False) @ self.keys.T).relu()
        scores = torch.einsum("th,ths->ts", linear(x, layer.index_weights), logits)
        seen = (positions + 1) // layer.kind.ratio
        allowed = torch.arange(len(self.keys)) < seen[:, None]
        if self.candidates is not None:
            allowed &= self.candidates
        scores = scores.where(allowed, -torch.inf)
        self.chosen = best(self.settled(scores, self.slots), w.TOPK)
        if layer.kind.keeps_candidates:
            size, width = w.CANDIDATE_SIZE, len(self.keys)
            blocks = pad(scores, (0, -width % size), value=-torch.inf).view(len(x), -1, size)
            maxima = blocks.amax(2).scatter(1, (seen[:, None] - 1) // size, torch.inf)
            maxima = self.settled(maxima, torch.arange(width))
            self.candidates = best(maxima, w.CANDIDATES).repeat_interleave(size, 1)[:, :width]

    def __call__(self, layer: w.Layer, x: Tensor) -> Tensor:
        positions = torch.arange(len(x))
        latent = bf16(norm(linear(x, layer.wq_a), layer.q_norm))
        q = bf16(rope(linear(latent, layer.wq_b).view(len(x), w.HEADS, -1), layer, positions))
        rows = fp8(bf16(rope(norm(linear(x, layer.wkv), layer.kv_norm), layer, positions)))
        age = positions[:, None] - positions
        mask = (age >= 0) & (age < w.WINDOW)
        if layer.kind.writes:
            self.write_entries(layer, x)
        if layer.kind.selects:
            self.select(layer, x, latent, positions)
        if layer.kind.ratio:
            rows, mask = torch.cat([rows, self.entries]), torch.cat([mask, self.chosen], 1)
        logits = (q @ rows.T * w.HEAD_DIM**-0.5).where(mask[:, None], -torch.inf)
        sinks = layer.sink[:, None].expand(len(x), -1, 1)
        return torch.cat([logits, sinks], 2).softmax(2)[..., :-1] @ rows


def project(layer: w.Layer, heads: Tensor) -> Tensor:
    turned = fp8(bf16(rope(heads, layer, torch.arange(len(heads)), sign=-1)))
    groups = torch.einsum("tgk,gnk->tgn", turned.view(len(heads), w.GROUPS, -1), dense(layer.wo_a))
    return linear(bf16(groups).flatten(1), layer.wo_b)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.clamp(max=w.SWIGLU_LIMIT).chunk(2, -1)
    return bf16(silu(gate) * up.clamp(min=-w.SWIGLU_LIMIT))


def experts(layer: w.Layer, x: Tensor) -> Tensor:
    scores = softplus(x @ layer.router.float().T).sqrt()
    shares = scores * best(scores + layer.router_bias, w.ACTIVE_EXPERTS)
    outputs = swiglu(bf16(x @ dense(layer.gate_up).mT)) @ dense(layer.down).mT
    routed = torch.einsum("te,etd->td", shares / shares.sum(1, keepdim=True), outputs)
    return routed + linear(swiglu(linear(x, layer.shared_gate_up)), layer.shared_down)


def gates(around: w.Connection, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x, sizes = streams.flatten(1), [w.STREAMS, w.STREAMS, w.STREAMS**2]
    mixes = rms_norm(x, x.shape[1:], eps=EPSILON) @ around.fn.T
    mixes = mixes * around.scale.repeat_interleave(torch.tensor(sizes)) + around.base
    pre, post, comb = mixes.split(sizes, 1)
    comb = comb.unflatten(1, (w.STREAMS, -1)).softmax(2) + EPSILON
    for axis in [1, *[2, 1] * 19]:
        comb = comb / (comb.sum(axis, keepdim=True) + EPSILON)
    return pre.sigmoid() + EPSILON, 2 * post.sigmoid(), comb


def follow(
    layers: list[w.Layer],
    streams: Tensor,
    pre: Tensor,
    results: Iterator[Tensor],
    attention: Attention,
) -> Iterator[Tensor]:
    """Yields what the decoder's results should be, but goes on from each as it is. Random weights
    would otherwise grow one different rounding into a different selection."""
    for layer in layers:
        for around in layer.around_attention, layer.around_experts:
            x = bf16(norm(bf16(torch.einsum("ts,tsd->td", pre, streams)), around.norm))
            pre, post, comb = gates(around, streams)
            if around is layer.around_attention:
                yield attention(layer, x)
                y = project(layer, next(results))
            else:
                y = experts(layer, x)
            yield post[..., None] * y[:, None] + torch.einsum("tij,tid->tjd", comb, streams)
            streams = next(results)
    yield torch.einsum("ts,tsd->td", pre, streams)
