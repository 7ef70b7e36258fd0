"""A small DeepSeek-V4.1 with random weights, in the formats of its checkpoints."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fulmen import Operand

# The heads have the model's dimensions. All counts are smaller than its own.
HIDDEN, STREAMS, LATENT = 256, 4, 128
HEADS, HEAD_DIM, ROPE_DIM, GROUPS = 8, 512, 64, 2
INDEX_HEADS, INDEX_DIM = 32, 128
WINDOW, TOPK, CANDIDATES, CANDIDATE_SIZE = 16, 12, 4, 8
EXPERTS, ACTIVE_EXPERTS, INTERMEDIATE, SWIGLU_LIMIT = 8, 2, 128, 10.0
MAX_TOKENS = 4096


@dataclass(frozen=True)
class Kind:
    name: str
    ratio: int = 0  # tokens to an entry; 0 if the layer has only its window
    writes: bool = False  # else it reads the entries and index keys of the last layer that does
    selects: bool = False  # else it takes the last selection
    keeps_candidates: bool = False


KINDS = (
    Kind("window alone"),
    Kind("writes pairs, selects", 2, writes=True, selects=True),
    Kind("reuses that selection", 2),
    Kind("writes, keeps candidates", 1, writes=True, selects=True, keeps_candidates=True),
    Kind("selects among those", 1, selects=True),
    Kind("reuses that selection", 1),
)


def scales(*shape: int, near: float) -> Tensor:
    """ue8m0, which is an exponent alone."""
    return (torch.randint(2, shape) + torch.tensor(near).log2().floor() + 127).to(torch.uint8)


def fp8(*shape: int) -> Operand[Tensor]:
    *groups, n, k = shape
    values = (64 * torch.randn(shape)).to(torch.float8_e4m3fn)
    return Operand(values, scales(*groups, n // 32, k // 32, near=k**-0.5 / 64), (32, 32))


def mxfp4(experts: int, n: int, k: int) -> Operand[Tensor]:
    values = torch.randint(256, (experts, n, k // 2), dtype=torch.uint8)
    return Operand(values, scales(experts, n, k // 32, near=k**-0.5 / 3), (1, 32))


def bf16(n: int, k: int) -> Tensor:
    return torch.randn(n, k).mul(k**-0.5).bfloat16()


def norm(dim: int) -> Tensor:
    return 1 + torch.randn(dim) / 4


class Connection:
    """What joins a sublayer to the streams."""

    def __init__(self) -> None:
        gates = STREAMS * (STREAMS + 2)
        self.fn = bf16(gates, STREAMS * HIDDEN).float()
        self.scale, self.base, self.norm = torch.rand(3), torch.randn(gates), norm(HIDDEN)


class Layer:
    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        frequencies = (160000 if kind.ratio else 10000) ** -(torch.arange(0, 1, 2 / ROPE_DIM))
        angles = torch.arange(MAX_TOKENS)[:, None] * frequencies  # a real model adds YaRN
        self.cos, self.sin = angles.cos(), angles.sin()
        self.around_attention, self.around_experts = Connection(), Connection()

        self.wq_a, self.q_norm = fp8(LATENT, HIDDEN), norm(LATENT)
        self.wq_b, self.sink = fp8(HEADS * HEAD_DIM, LATENT), torch.randn(HEADS)
        self.wkv, self.kv_norm = fp8(HEAD_DIM, HIDDEN), norm(HEAD_DIM)
        self.wo_a = fp8(GROUPS, LATENT, HEADS // GROUPS * HEAD_DIM)
        self.wo_b = fp8(HIDDEN, GROUPS * LATENT)
        if kind.writes:
            self.entry_wkv, self.entry_norm = bf16(HEAD_DIM, HIDDEN), norm(HEAD_DIM)
            self.entry_wgate = bf16(HEAD_DIM, HIDDEN) if kind.ratio > 1 else None
            self.index_wk, self.index_norm = bf16(INDEX_DIM, HEAD_DIM), norm(INDEX_DIM)
        if kind.selects:
            self.index_wq = fp8(INDEX_HEADS * INDEX_DIM, LATENT)
            self.index_weights = bf16(INDEX_HEADS, HIDDEN)

        self.router, self.router_bias = bf16(EXPERTS, HIDDEN), torch.randn(EXPERTS) / 8
        self.gate_up = mxfp4(EXPERTS, 2 * INTERMEDIATE, HIDDEN)
        self.down = mxfp4(EXPERTS, HIDDEN, INTERMEDIATE)
        self.shared_gate_up = fp8(2 * INTERMEDIATE, HIDDEN)
        self.shared_down = fp8(HIDDEN, INTERMEDIATE)
