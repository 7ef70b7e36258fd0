"""Inputs whose gradients each framework must find, and float64 autograd's answers."""

import torch

from fulmen._bench import formulas, oracle
from support import BF16, integers, loss_inputs, normal

TOLERANCE = 1e-2
# On both sides of each length at which the indexer's top-k changes its ways.
SWITCHES = [
    (keys + side, 40) for keys in (41, 1024, 2048, 4096, 8192, 200 << 10) for side in (-1, 0, 1)
] + [(9000, 4096), (9000, 4097)]


def indexer_case(listed=None):
    inputs = loss_inputs(listed, queries=7, keys=200, heads=16, dim=128)
    inputs["starts"], inputs["ends"] = integers(-2, 30, 7), integers(150, 203, 7)
    return inputs


def student_of(inputs):
    return {name: x for name, x in inputs.items() if not name.startswith("attention_")}


def attention_case():
    return {
        "q": normal(5, 8, 576, dtype=BF16),
        "kv": normal(90, 576, dtype=BF16),
        "indices": integers(-3, 93, 5, 70),
        "sink": 3 + normal(8),
        "lengths": torch.tensor([70, 0, 31, 99, 64], dtype=torch.int32),
        "scale": 576**-0.5,
    }


def check_gradients(got, formula, inputs, trained, grad_outputs):
    expected = formulas.gradients(formula, formulas.widened(inputs), trained, grad_outputs)
    for name, ours, right in zip(trained, got, expected, strict=True):
        assert ours.dtype == inputs[name].dtype, name
        assert oracle.row_error(ours.cpu(), right) <= TOLERANCE, name


def check_best_keys(indices, scores):
    """By value, since rounding may swap keys that nearly tie."""
    best = scores.topk(min(indices.shape[-1], scores.shape[-1])).values
    chosen = scores.gather(-1, indices.long().clamp(min=0)).masked_fill(indices < 0, -torch.inf)
    torch.testing.assert_close(chosen[..., : best.shape[-1]], best, rtol=1e-4, atol=1e-4)
    assert (indices[..., best.shape[-1] :] == -1).all()
    ordered = indices.sort().values
    assert ((ordered.diff() > 0) | (ordered[..., 1:] < 0)).all()
