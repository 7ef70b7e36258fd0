"""Every back end's gradients against float64 autograd of the plain formulas."""

import pytest
import torch

import fulmen
from fulmen._bench import formulas, oracle
from fulmen._bench.formulas import INDEXER_INPUTS
from support import BF16, normal, same_bits
from training import attention_case, check_gradients, indexer_case, student_of


@pytest.mark.parametrize("listed", [None, 100])
def test_the_indexers_gradients(backend, listed):
    inputs, grad_scores = student_of(indexer_case(listed)), normal(7, listed or 200).abs()
    got = backend(fulmen.indexer_backward, **inputs, grad_scores=grad_scores)
    check_gradients(got, formulas.scores, inputs, INDEXER_INPUTS, [grad_scores])


def test_the_scores_of_listed_keys(backend):
    inputs = student_of(indexer_case(100))
    expected = formulas.scores(**formulas.widened(inputs))
    assert oracle.row_error(backend(fulmen.indexer_selected, **inputs), expected) <= 1e-5


@pytest.mark.parametrize("listed", [None, 100])
def test_the_loss_and_its_gradients(backend, listed):
    inputs, grad_loss = indexer_case(listed), normal(7)
    loss, *got = backend(fulmen.indexer_loss_gradients, **inputs, grad_loss=grad_loss)
    torch.testing.assert_close(loss, formulas.loss(**formulas.widened(inputs)).float())
    assert same_bits(backend(fulmen.indexer_loss, **inputs), loss)
    check_gradients(got, formulas.loss, inputs, INDEXER_INPUTS, [grad_loss])


@pytest.mark.parametrize("deterministic", [False, True])
def test_attentions_gradients(backend, deterministic):
    inputs, grads = attention_case(), [normal(5, 8, 512, dtype=BF16), normal(5, 8)]
    output, lse = backend(fulmen.sparse_attention, **inputs)
    saved = {"output": output, "lse": lse, "grad_output": grads[0], "grad_lse": grads[1]}
    got = backend(fulmen.sparse_attention_backward, **inputs, **saved, deterministic=deterministic)
    check_gradients(got, formulas.attention, inputs, ("q", "kv", "sink"), grads)


def test_attention_in_float32(portable_backend):
    inputs = attention_case() | {"q": normal(5, 8, 576), "kv": normal(90, 576)}
    got = portable_backend(fulmen.sparse_attention, **inputs)
    for ours, right in zip(got, formulas.attention(**formulas.widened(inputs)), strict=True):
        torch.testing.assert_close(ours, right.float())


def test_the_workspace_does_not_grow_with_the_scores(device):
    def workspace(tokens):
        q = torch.zeros(1, 64, 128, dtype=BF16, device=device).expand(tokens, -1, -1)
        lse = torch.zeros(1, 64, device=device).expand(tokens, -1)
        call = fulmen.indexer_loss_gradients, q, q[:, 0], lse, q, q[:, 0], lse
        return fulmen.plan(*call, attention_scale=1, threads=4).workspace_bytes

    assert workspace(4096) <= 256 << 20
    assert workspace(1 << 17) <= 320 << 20  # the scores alone would be 64 GiB
