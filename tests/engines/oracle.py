"""Inputs in the engines' cache layouts, and the formulas in float64. Nothing here uses Fulmen."""

import itertools
import math

import torch

FP8 = torch.float8_e4m3fn
FP8_BLOCKS = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
# A last bit can move a value to the next FP8 one.
QUANTIZED_TOLERANCE = 2e-2


def whole(*shape, most=4):
    return torch.randint(-most, most + 1, shape).float()


def index_queries(tokens, heads):
    """Small whole numbers, like the keys: scores are then exact, and the top-k has one answer."""
    return whole(tokens, heads, 128).to(FP8), whole(tokens, heads)


def _bytes(*parts):
    return torch.cat([part.flatten(1).view(torch.uint8) for part in parts], dim=1)


def index_pages(pages, size=64):
    """Returns [pages, size * 132] bytes, and the [pages, size, 128] keys that they stand for."""
    codes, scales = whole(pages, size, 128), 2 ** whole(pages, size, 1, most=1)
    return _bytes(codes.to(FP8), scales), codes * scales


def fp4_index_pages(pages, size):
    """The same in MXFP4, with 68 bytes a key."""
    packed, scales, keys = mxfp4_matrix(pages * size, 128)
    return _bytes(packed.view(pages, -1), scales.view(pages, -1)), keys.view(pages, size, 128)


def v32_rows(rows):
    """Returns [rows, 656] bytes, and the [rows, 576] values that they stand for."""
    codes, scales = torch.randn(rows, 4, 128).to(FP8), 2 ** whole(rows, 4, 1, most=1)
    rope = torch.randn(rows, 64).bfloat16()
    values = torch.cat([(codes.float() * scales).flatten(1), rope], dim=1)
    return _bytes(codes, scales, rope), values


def v4_pages(pages, page_size):
    """Returns [pages, page_size * 584] bytes, and the [pages, page_size, 512] values."""
    rows = pages * page_size
    codes, exponents = torch.randn(rows, 7, 64).to(FP8), whole(rows, 8, 1, most=1)
    rope = torch.randn(rows, 64).bfloat16()
    values = torch.cat([(codes.float() * 2 ** exponents[:, :7]).flatten(1), rope], dim=1)
    scales = (exponents + 127).to(torch.uint8)
    data = _bytes(_bytes(codes, rope).view(pages, -1), scales.view(pages, -1))
    return data, values.view(pages, page_size, 512)


def tokens_of(requests):
    """Each token's request and position, from each request's (past, new) token counts."""
    return [(r, past + i) for r, (past, new) in enumerate(requests) for i in range(new)]


def _scores(q, weights, keys):
    return weights.double() @ (q.double() @ keys.double().T).relu()


def _best(scores, count):
    return scores.sort(descending=True, stable=True).indices[:count].sort().values


def top_positions(q, weights, keys, topk, blocks=None):
    """One query's best keys in ascending order, with a tie going to the lower position."""
    allowed = torch.arange(len(keys))
    if blocks is not None:
        allowed = allowed[torch.isin(allowed // 8, blocks)]
    return allowed[_best(_scores(q, weights, keys[allowed]), topk)]


def top_blocks(q, weights, keys, count):
    """V4.1's candidates: the newest block of 8 keys, and those with the best keys."""
    older = _scores(q, weights, keys)[: max(len(keys) - 1, 0) // 8 * 8].view(-1, 8).amax(1)
    return _best(torch.cat([older, torch.full((min(len(keys), 1),), math.inf)]), count)


def pooled_tokens(q, weights, keys, position, size, topk):
    """GLM's list: the tokens of the best complete pools, then those of the unfinished one."""
    complete = (position + 1) // size
    pools = top_positions(q, weights, keys[:complete], topk // size)
    tokens = (pools[:, None] * size + torch.arange(size)).flatten()
    return torch.cat([tokens, torch.arange(complete * size, position + 1)])


def padded(lists, width, rows=None):
    out = torch.full((rows or len(lists), width), -1, dtype=torch.int32)
    for row, entries in zip(out, lists, strict=False):
        row[: len(entries)] = entries
    return out


def attention(q, rows, scale, sink=None):
    logits = scale * q.double() @ rows.double().T
    if sink is not None:
        logits = torch.cat([logits, sink.double()[:, None]], dim=1)
    return logits.softmax(1)[:, : len(rows)] @ rows.double()[:, :512]


def fp8_matrix(rows, k, power_of_two=False):
    """A checkpoint's weight and its scales for blocks of 128 x 128, and what they stand for."""
    codes, exponents = torch.randn(rows, k).to(FP8), torch.rand(-(-rows // 128), k // 128) * 2 - 1
    exponents -= math.log2(k) / 2
    scales = 2 ** (exponents.round() if power_of_two else exponents)
    return codes, scales, codes.double() * scales.double().kron(torch.ones(128, 128))[:rows]


def mxfp4_matrix(rows, k):
    """The same, with two elements in a byte and an exponent for each 32."""
    codes, exponents = torch.randint(16, (rows, k)), whole(rows, k // 32, most=1) - 5
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double()
    values = torch.cat([magnitudes, -magnitudes])[codes] * 2 ** exponents.repeat_interleave(32, 1)
    packed = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    return packed, (2**exponents).to(torch.float8_e8m0fnu), values


def load_experts(layer, count, hidden, inner, is_fp4=False, scales=None):
    """Gives a checkpoint's tensors to an engine's loaders. Returns each id's gate, up and down."""
    draw = mxfp4_matrix if is_fp4 else fp8_matrix
    suffixes = "weight", scales or ("weight_scale" if is_fp4 else "weight_scale_inv")
    shards = [
        ("w1", "w13", inner, hidden),
        ("w3", "w13", inner, hidden),
        ("w2", "w2", hidden, inner),
    ]
    matrices = {expert: [] for expert in range(count)}
    for expert, (shard, joined, *shape) in itertools.product(matrices, shards):
        *tensors, matrix = draw(*shape)
        for suffix, tensor in zip(suffixes, tensors, strict=True):
            parameter = getattr(layer, name := f"{joined}_{suffix}")
            parameter.weight_loader(parameter, tensor, name, shard, expert)
        matrices[expert].append(matrix)
    return matrices


def quantize(x, power_of_two=False):
    """Activations as FP8, and a scale for each 128."""
    blocks = x.float().unflatten(-1, (-1, 128))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    scales = 2 ** scales.log2().ceil() if power_of_two else scales
    return (blocks / scales).to(FP8).flatten(-2), scales.squeeze(-1)


def rounded(x, power_of_two=False):
    codes, scales = quantize(x, power_of_two)
    return codes.double() * scales.repeat_interleave(128, -1)


def linear(x, matrix, power_of_two=False):
    return rounded(x, power_of_two) @ matrix.T


def experts(x, weights, ids, matrices, limit=math.inf, power_of_two=False):
    """`matrices` has the gate, up and down of each id that is served."""
    out = torch.zeros(x.shape, dtype=torch.float64)
    for expert, (*first, down) in matrices.items():
        gate, up = (linear(x, matrix, power_of_two).bfloat16().double() for matrix in first)
        hidden = torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        shares = weights.where(ids == expert, 0).sum(1, keepdim=True)
        out += shares * linear(hidden, down, power_of_two)
    return out


def exact_tokens(tokens, width):
    """FP8 holds these. Other bfloat16 values often fall midway, where quantizers may differ."""
    codes = (100 * torch.randn(tokens, width)).clamp(-448, 448).to(FP8).bfloat16()
    codes[:, ::128] = 448
    return codes / 32


def routing(tokens, experts, topk):
    return torch.rand(tokens, topk) + 0.1, torch.rand(tokens, experts).topk(topk).indices.int()


def assert_rows_close(got, expected, tolerance=6e-3):
    assert got.shape == expected.shape
    errors = (got.double() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < tolerance, errors.max()
