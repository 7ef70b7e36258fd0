"""Sums of very many equal terms, in which each rounding errs the same way."""

import math

import pytest
import torch

import fulmen
from support import BF16

FP32, ROUNDED = 1e-4, 4e-3  # the second for results or factors in bf16
TENTH = torch.tensor(0.1, dtype=BF16).item()  # which float16 holds too


@pytest.fixture
def full(device):
    def rows_of(value, *shape, dtype=torch.float32):
        return torch.full(shape[-1:], value, dtype=dtype, device=device).expand(shape)

    return rows_of


def error(got, expected):
    if not torch.is_tensor(expected):
        got = torch.stack(got.aminmax())  # a copy in float64 would take longer than the sum
    return (got.double() / expected - 1).abs().max().item()


@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16])
@pytest.mark.parametrize(("m", "k"), [(1, 2**24), (16, 2**21)])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_matmul(full, dtype, m, k, batch_invariant):
    a, b = full(0.1, m, k, dtype=dtype).contiguous(), full(1, m, k, dtype=dtype).contiguous()
    out = full(0, m, m).contiguous()
    fulmen.matmul(a, b.T, out=out, batch_invariant=batch_invariant)
    assert error(out, a[0, 0].item() * k) <= FP32


@pytest.mark.parametrize("dtype", [BF16, torch.float8_e4m3fn])
@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_gemm(full, dtype, m, batch_invariant):
    k = 2**24 // m // 128 * 128
    a = fulmen.Operand(full(1.5, m, k, dtype=dtype), full(0.1, m, k // 128), (1, 128))
    out = full(0, m, 2).contiguous()
    fulmen.gemm(a, full(1, 2, k, dtype=dtype), out=out, batch_invariant=batch_invariant)
    assert error(out, 0.15 * k) <= FP32


def test_tensor_operations(full):
    k = 2**22
    a, b = full(0.1, 1, k), full(1, 1, k)
    assert fulmen.plan(fulmen.contract, "mk,nk->mn", a, b).workspace_bytes <= a.nbytes
    assert error(fulmen.contract("mk,nk->mn", a, b), 0.1 * k) <= FP32
    assert error(fulmen.chained_matmul(a[None], b.T[None], full(1, 1, 1, 1)), 0.1 * k) <= FP32
    assert error(fulmen.grouped_conv(a.view(1, 1, 1, k), b.view(1, 1, 1, k)), 0.1 * k) <= FP32
    for x, axis in ((full(0.1, 2, 2**24), 1), (full(0.1, 2**24, 2), 0)):
        assert error(fulmen.reduce(x, ("sum",), axes=(axis,))[0], 0.1 * 2**24) <= FP32


def test_softmax(full):
    x = full(-2.3, 2**24).clone()
    x[0] = 0
    total = x.double().exp().sum()
    assert error(fulmen.softmax(x)[0], 1 / total) <= FP32
    assert error(fulmen.topk_logprobs(x, 1)[2].double().exp(), total) <= FP32


def test_merge_and_unpermute(full):
    count = 2**20
    lse = full(-2.3, count, 1, 1).clone()
    lse[0] = 0
    out, total = fulmen.merge_attention(full(0.1, count, 1, 1, 8), lse)
    assert max(error(out, 0.1), error(total.double().exp(), lse.double().exp().sum())) <= FP32
    rows = full(0, 1, count, dtype=torch.int32)
    assert error(fulmen.moe_unpermute(full(0.1, 1, 8), rows), 0.1 * count) <= FP32


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_sparse_attention(full, device, dtype, batch_invariant):
    """The first key leads, and all have one value."""
    lengths = torch.tensor([2**20, 0, 5, 2**17 + 1], device=device)
    q, kv = full(0, 4, 4, 576, dtype=dtype).clone(), full(TENTH, 2, 576, dtype=dtype).clone()
    q[..., -1], kv[:, -1] = 1, torch.tensor([0, -2.25])
    indices = (torch.arange(2**20, device=device) > 0).int().expand(4, -1)
    out, lse = fulmen.sparse_attention(
        q, kv, indices, scale=1, lengths=lengths, batch_invariant=batch_invariant
    )
    totals = 1 + (lengths[:, None].double() - 1) * math.exp(-2.25)
    assert error(out[lengths > 0], TENTH) <= (FP32 if dtype == torch.float32 else 2 * ROUNDED)
    assert error(lse[lengths > 0].double().exp(), totals[lengths > 0]) <= FP32
    assert not out[1].any()


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_dense_attention(full, batch_invariant):
    keys = 2**22
    q, k = full(1, 1, 2, 64, dtype=torch.float16), full(0, keys, 1, 64, dtype=torch.float16)
    v = full(TENTH, keys, 1, 64, dtype=torch.float16)
    out, lse = fulmen.flash_attention(q, k, v, causal=True, batch_invariant=batch_invariant)
    assert error(out, TENTH) <= ROUNDED
    assert error(lse.double().exp(), keys) <= FP32


@pytest.mark.parametrize(("queries", "keys"), [(1, 2**19), (2**17, 1)])
@pytest.mark.parametrize("listed", [False, True])
def test_the_indexers_gradients(full, device, queries, keys, listed):
    q, k = full(TENTH, queries, 1, 128, dtype=BF16), full(TENTH, keys, 128, dtype=BF16)
    weights, grad = full(1, queries, 1), full(TENTH, queries, keys)
    indices = torch.arange(keys, device=device).expand(queries, -1) if listed else None
    out = tuple(torch.empty(x.shape, device=device) for x in (q, k, weights))
    fulmen.indexer_backward(q, k, weights, grad, indices=indices, out=out)
    expected = TENTH**2 * keys, TENTH**2 * queries, TENTH**3 * 128 * keys
    assert max(map(error, out, expected)) <= ROUNDED / 2


def test_attentions_gradients(full):
    queries = 2**15
    q, kv = full(0, queries, 1, 512, dtype=BF16), full(TENTH, 1, 512, dtype=BF16)
    lists = {"indices": full(0, queries, 1, dtype=torch.int32), "sink": full(0, 1), "scale": 1}
    out, lse = fulmen.sparse_attention(q, kv, **lists)
    saved = {"output": out, "lse": lse, "grad_output": full(TENTH, *out.shape, dtype=BF16)}
    given = (None, full(0, 1, 512).clone(), None)
    _, grad_kv, grad_sink = fulmen.sparse_attention_backward(q, kv, **lists, **saved, out=given)
    assert error(grad_kv, queries * TENTH / 2) <= FP32
    assert error(grad_sink, -queries * 512 * TENTH**2 / 4) <= FP32


def test_the_loss(full):
    """Every other key scores 2, and the rest 1, under an even attention."""
    keys = 2**21
    k = full(0.25, keys, 16, dtype=BF16).clone()
    k[::2] *= 2
    q, lse = full(0.25, 1, 1, 16, dtype=BF16), full(math.log(keys), 1, 1)
    loss = fulmen.indexer_loss(q, k, full(1, 1, 1), 0 * q, k, lse, attention_scale=1)
    assert error(loss, math.log(math.cosh(0.5))) <= FP32
