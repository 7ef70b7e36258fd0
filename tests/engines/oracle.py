"""Inputs in the engines' cache layouts, and the formulas in float64. Nothing here uses Fulmen."""

import torch

FP8 = torch.float8_e4m3fn


def whole(*shape, most=4):
    return torch.randint(-most, most + 1, shape).float()


def index_queries(tokens, heads):
    """Small whole numbers, like the keys: scores are then exact, and the top-k has one answer."""
    return whole(tokens, heads, 128).to(FP8), whole(tokens, heads)


def _bytes(*parts):
    return torch.cat([part.flatten(1).view(torch.uint8) for part in parts], dim=1)


def index_pages(pages):
    """Returns [pages, 64 * 132] bytes, and the [pages, 64, 128] keys that they stand for."""
    codes, scales = whole(pages, 64, 128), 2 ** whole(pages, 64, 1, most=1)
    return _bytes(codes.to(FP8), scales), codes * scales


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


def top_positions(q, weights, keys, topk):
    """One query's best keys in ascending order, with a tie going to the lower position."""
    scores = weights.double() @ (q.double() @ keys.double().T).relu()
    return scores.sort(descending=True, stable=True).indices[:topk].sort().values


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


def assert_rows_close(got, expected, tolerance=6e-3):
    assert got.shape == expected.shape
    errors = (got.double() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < tolerance, errors.max()
