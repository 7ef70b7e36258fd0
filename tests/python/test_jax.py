"""fulmen.jax and fulmen.flax under jit, grad and vmap, against PyTorch in float64."""

import os
from functools import partial

import numpy as np
import pytest
import torch

import fulmen
from fulmen._bench import formulas, oracle
from fulmen._bench.formulas import INDEXER_INPUTS
from fulmen._core.convert import to_numpy, to_torch
from support import BF16, check_attention, each, fp8_attention_inputs, normal, same_bits
from training import (
    SWITCHES,
    attention_case,
    check_best_keys,
    check_gradients,
    indexer_case,
    student_of,
)

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
jax = pytest.importorskip("jax")
fj = pytest.importorskip("fulmen.jax")


@pytest.fixture(params=["cpu", "gpu"], autouse=True)
def _platform(request):
    if request.param == "gpu" and not (
        jax.default_backend() == "gpu" and "cuda:0" in fulmen.backends()
    ):
        pytest.skip("no GPU here that both Fulmen and JAX can use")
    with jax.default_device(jax.devices(request.param)[0]):
        yield


def ours(value):
    return each(lambda tensor: jax.numpy.asarray(to_numpy(tensor)), value)


def back(value):
    return jax.tree.map(lambda array: to_torch(np.array(array), "cpu"), value)


def pulled_back(function, inputs, trained, grad_outputs):
    def of_trained(*values):
        return function(**ours(inputs) | dict(zip(trained, values, strict=True)))

    gradients = jax.jit(lambda values, grads: jax.vjp(of_trained, *values)[1](grads))
    return back(gradients([ours(inputs[name]) for name in trained], ours(grad_outputs)))


@pytest.mark.parametrize("listed", [None, 100])
def test_the_scores_and_their_gradients(listed):
    inputs, grad = student_of(indexer_case(listed)), normal(7, listed or 200).abs()
    expected = formulas.scores(**formulas.widened(inputs))
    assert oracle.row_error(back(fj.indexer_scores(**ours(inputs))), expected) <= 1e-5
    got = pulled_back(fj.indexer_scores, inputs, INDEXER_INPUTS, grad)
    check_gradients(got, formulas.scores, inputs, INDEXER_INPUTS, [grad])


@pytest.mark.parametrize("trained", [("q", "kv"), ("q", "kv", "sink")])
def test_attention_and_its_gradients(trained):
    inputs, grads = attention_case(), (normal(5, 8, 512, dtype=BF16), normal(5, 8))
    if "sink" not in trained:
        del inputs["sink"]
    out, _ = back(fj.sparse_attention(**ours(inputs)))
    assert oracle.row_error(out, formulas.attention(**formulas.widened(inputs))[0]) <= 4e-3
    got = pulled_back(partial(fj.sparse_attention, deterministic=True), inputs, trained, grads)
    check_gradients(got, formulas.attention, inputs, trained, grads)


@pytest.mark.parametrize("listed", [None, 100])
def test_the_loss_and_its_gradients(listed):
    inputs = indexer_case(listed)
    expected = formulas.loss(**formulas.widened(inputs)).mean().float()
    torch.testing.assert_close(back(fj.indexer_loss(**ours(inputs))), expected)
    got = pulled_back(fj.indexer_loss, inputs, INDEXER_INPUTS, torch.tensor(4.0))
    check_gradients(got, formulas.loss, inputs, INDEXER_INPUTS, [torch.full((7,), 4 / 7)])


def test_vmap_is_a_batch_and_sums_what_is_shared():
    q, k, weights = (
        normal(2, 3, 5, 8, 32, dtype=BF16),
        normal(3, 60, 32, dtype=BF16),
        normal(2, 3, 5, 8),
    )
    arrays = ours((q, k, weights))
    mapped = jax.vmap(jax.vmap(fj.indexer_scores), in_axes=(0, None, 0))
    partly = jax.vmap(fj.indexer_scores, in_axes=(0, None, 0))
    batched = fj.indexer_scores(*ours((q, k.expand(2, -1, -1, -1), weights)))
    assert same_bits(back(jax.jit(mapped)(*arrays)), back(batched))
    assert same_bits(back(partly(*arrays)), back(batched))
    wide = k.double().requires_grad_()
    expected = torch.einsum(
        "abth,abths->abts", weights.double(), (q.double() @ wide[:, None].mT).relu()
    )
    assert oracle.row_error(back(batched), expected) <= 1e-5
    grad_k = jax.grad(lambda *x: mapped(*x).sum(), argnums=1)(*arrays)
    assert oracle.row_error(back(grad_k), torch.autograd.grad(expected.sum(), wide)[0]) <= 1e-2


@pytest.mark.parametrize("batch", [(), (2,), (2, 3), (0,)])
def test_the_indexer_with_its_projections(batch):
    shapes = [(*batch, 9, 48), (*batch, 70, 48), (8, 24, 64), (48, 24), (48, 64), (48, 8)]
    queries, keys, w_uq, w_dq, w_k, w_w = tensors = tuple(
        normal(*shape, dtype=BF16) for shape in shapes
    )
    ends = torch.arange(62, 71, dtype=torch.int32)
    q = torch.einsum("...tc,hcd->...thd", queries @ w_dq, w_uq).double()
    z = torch.einsum("...thd,...sd->...ths", q, (keys @ w_k).double()).relu()
    expected = torch.einsum("...th,...ths->...ts", (queries @ w_w).double(), z)
    expected = expected.masked_fill(torch.arange(70) >= ends[:, None], -torch.inf)
    scores = back(jax.jit(fj.indexer)(*ours(tensors), ends=ours(ends)))
    assert scores.shape == expected.shape
    assert oracle.row_error(scores, expected) <= 1e-2
    check_best_keys(
        back(fj.indexer_topk(*ours(tensors), 65, ends=ours(ends))),
        back(fj.indexer(*ours(tensors), ends=ours(ends))),
    )


@pytest.mark.parametrize(("keys", "topk"), SWITCHES)
def test_the_top_k_by_value(keys, topk):
    inputs = {
        "q": normal(3, 4, 32, dtype=BF16),
        "k": normal(keys, 32, dtype=BF16),
        "weights": normal(3, 4),
    }
    got = back(fj.select_keys(**ours(inputs), topk=topk))
    check_best_keys(got, formulas.scores(**formulas.widened(inputs)))


def test_the_flax_module_learns_and_selects():
    module = pytest.importorskip("fulmen.flax").LightningIndexer(heads=4, head_dim=32, rank=16)
    hidden = ours(normal(2, 20, 24))
    parameters = module.init(jax.random.key(0), hidden)
    assert set(parameters["params"]) == {"w_uq", "w_dq", "w_k", "w_w"}
    scores = back(module.apply(parameters, hidden))
    check_best_keys(back(module.apply(parameters, hidden, topk=6)), scores)
    check_best_keys(back(module.clone(topk=30).apply(parameters, hidden)), scores)
    error = jax.jit(jax.value_and_grad(lambda p: (module.apply(p, hidden) ** 2).mean()))
    before, gradients = error(parameters)
    assert error(jax.tree.map(lambda p, g: p - 1e-4 * g, parameters, gradients))[0] < before


def test_selection_passes_no_gradient():
    x = ours(student_of(indexer_case()))

    def best(q):
        chosen = fj.select_keys(q, x["k"], x["weights"], 3)
        return fj.indexer_scores(q, x["k"], x["weights"], indices=chosen).sum()

    assert back(jax.grad(best)(x["q"])).any()


def test_bad_arguments_are_refused_while_tracing():
    q, k, weights = ours(
        (normal(2, 5, 8, 32, dtype=BF16), normal(2, 60, 32, dtype=BF16), normal(2, 5, 8))
    )
    for arguments, message in [
        ((q.astype("float32"), k, weights), "q: expected"),
        ((q, k[..., :16], weights), "k: expected"),
        ((q, k[:1], weights), "k: expected q's batch"),
    ]:
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(fj.indexer_scores, *arguments)


def test_a_scaled_loss_keeps_small_float16_gradients():
    inputs = ours(indexer_case()) | {"query_weights": jax.numpy.full(7, 1e-8)}
    gradient = jax.grad(lambda weights: 65536 * fj.indexer_loss(**inputs | {"weights": weights}))
    narrow = inputs["weights"].astype("float16")
    assert oracle.row_error(*back((gradient(narrow), gradient(narrow.astype("float32"))))) <= 2e-3
    with pytest.raises(ValueError, match="cannot be differentiated"):
        jax.grad(lambda weights: gradient(weights).sum())(narrow)


def test_a_cache_is_named_as_one():
    q, cache, sink = (normal(*shape, dtype=BF16) for shape in ((2, 1, 8, 576), (2, 64, 576), (8,)))
    slots = torch.tensor([[[3, 9, -1]], [[5, 64, 2**32]]])
    attend = partial(fj.sparse_attention, indices=slots.numpy(), scale=0.04)
    out, lse = back(attend(*ours((q, cache))))
    assert out[0].isfinite().all()
    assert out[1].isnan().all() & lse[1].isnan().all()
    got = back(attend(*ours((q, cache)), sink=ours(sink), paged=True))
    expected = fulmen.sparse_attention(q, cache, slots, scale=0.04, sink=sink)
    assert oracle.row_error(got[0], expected[0]) <= 8e-3

    def total(kv, sink):
        return attend(ours(q), kv, sink=sink, paged=True)[0].astype("float32").sum()

    grad_cache, grad_sink = back(jax.grad(total, (0, 1))(*ours((cache, sink))))
    assert grad_cache.flatten(0, 1).any(dim=1).nonzero().flatten().tolist() == [3, 5, 9, 64]
    assert grad_sink.dtype == BF16
    assert grad_sink.all()


def test_attention_in_fp8():
    inputs = fp8_attention_inputs()
    attend = partial(fj.sparse_attention, **ours(inputs))
    check_attention(back(jax.jit(attend)()), oracle.sparse_attention(**inputs))
    with pytest.raises(NotImplementedError, match="FP8"):
        jax.grad(lambda sink: attend(sink=sink)[1].sum())(ours(inputs["sink"]))
