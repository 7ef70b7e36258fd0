"""How arrays get in and out: kinds, layouts, `out`, and the options that every operation has."""

import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

import fulmen
from fulmen import _native
from fulmen._bench import oracle
from fulmen._core.convert import to_numpy, to_torch
from support import (
    ATTENTION_TOLERANCE,
    arrays_in,
    attention_inputs,
    each,
    indexer_inputs,
    on,
    same_bits,
    through_numpy,
)


def with_gaps(tensor):
    """The same values in every other row of a larger tensor, after an offset."""
    larger = tensor.new_empty(2 * len(tensor) + 1, *tensor.shape[1:])
    return larger[1::2].copy_(tensor)


def test_numpy_gives_numpy_and_the_same_bits(example):
    operation, arguments = example
    assert all(
        type(part) is np.ndarray for part in arrays_in(operation(**each(to_numpy, arguments)))
    )
    assert same_bits(through_numpy(operation, **arguments), operation(**arguments))


def test_results_stay_on_the_device(example, device):
    operation, arguments = example
    assert {str(part.device) for part in arrays_in(operation(**on(device, arguments)))} == {device}


def test_sliced_inputs_and_outputs(example, device):
    operation, arguments = example
    expected = operation(**on(device, arguments))
    out = each(lambda tensor: with_gaps(torch.zeros_like(tensor)), expected)
    operation(**each(with_gaps, on(device, arguments)), out=out)
    assert same_bits(out, expected)


def test_reversed_read_only_numpy_arrays(example):
    def backwards_in_memory(tensor):
        array = to_numpy(tensor)[::-1].copy()[::-1]
        array.flags.writeable = False
        return array

    operation, arguments = example
    result = operation(**each(backwards_in_memory, arguments))
    assert same_bits(each(lambda array: to_torch(array, "cpu"), result), operation(**arguments))


def test_broadcast_inputs(device):
    inputs = on(device, indexer_inputs())
    for name in ("weights", "q_scale", "k_scale", "ends"):
        inputs[name] = inputs[name].flatten()[0].expand_as(inputs[name])
    inputs["q"] = inputs["q"][:1].expand_as(inputs["q"])
    expected = fulmen.indexer_scores(**each(torch.Tensor.contiguous, inputs))
    assert same_bits(fulmen.indexer_scores(**inputs), expected)
    if device == "cpu":
        assert same_bits(through_numpy(fulmen.indexer_scores, **inputs), expected)


def test_empty_numpy_arrays():
    q, k = (np.ones(shape, ml_dtypes.bfloat16) for shape in ((2, 4, 32), (0, 32)))
    weights = np.ones((2, 4), np.float32)
    assert fulmen.indexer_scores(q, k, weights).shape == (2, 0)
    assert fulmen.indexer_topk(q[:0], k, weights[:0], 3).shape == (0, 3)
    assert fulmen.indexer_topk(q, k, weights, 3).tolist() == [[-1] * 3] * 2


def test_out_is_returned_and_its_version_rises(example, device):
    operation, arguments = example
    out = each(torch.empty_like, operation(**on(device, arguments)))
    before = [part._version for part in arrays_in(out)]
    result = operation(**on(device, arguments), out=out)
    assert all(a is b for a, b in zip(arrays_in(result), arrays_in(out), strict=True))
    assert all(
        part._version > version for part, version in zip(arrays_in(out), before, strict=True)
    )


def test_half_of_out_is_allocated():
    inputs = attention_inputs()
    expected = fulmen.sparse_attention(**inputs)
    lse = torch.empty_like(expected[1])
    result = fulmen.sparse_attention(**inputs, out=(None, lse))
    assert result[1] is lse
    assert same_bits(result, expected)


def test_keep_outside_writes_only_the_ranges(backend):
    inputs = indexer_inputs()
    cleaned = backend(fulmen.indexer_scores, **inputs)
    kept = backend(
        fulmen.indexer_scores, **inputs, keep_outside=True, out=torch.full_like(cleaned, 7)
    )
    assert torch.equal(kept, cleaned.nan_to_num(neginf=7))


def test_value_dim_sets_the_width(device):
    inputs = attention_inputs(dim=160) | {"value_dim": np.int64(128)}
    out, _ = fulmen.sparse_attention(**on(device, inputs))
    assert oracle.row_error(out.cpu(), oracle.sparse_attention(**inputs)[0]) <= ATTENTION_TOLERANCE


def test_the_thread_count_changes_no_bit(example):
    operation, arguments = example
    assert same_bits(operation(**arguments, threads=1), operation(**arguments, threads=3))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_are_taken_when_no_gradient_is_due(mode):
    inputs = indexer_inputs()
    expected = fulmen.indexer_scores(**inputs)
    inputs["weights"] = torch.nn.Parameter(inputs["weights"])
    with mode():
        assert same_bits(fulmen.indexer_scores(**inputs, out=torch.empty_like(expected)), expected)


def test_no_array_outlives_its_call(example):
    operation, arguments = example
    arrays = each(to_numpy, arguments)
    result = operation(**arrays)
    operation(**arrays, out=result)
    held = [weakref.ref(a) for a in arrays_in((arrays, result))]
    del arrays, result
    assert all(reference() is None for reference in held)


def test_plan_names_the_kernel_and_writes_nothing(backend):
    inputs = on(backend.device, indexer_inputs())
    out = torch.full((5, 7), 99, dtype=torch.int32, device=backend.device)
    plan = fulmen.plan(fulmen.indexer_topk, **inputs, topk=7, out=out, backend=backend.name)
    assert plan.kernel.startswith(f"indexer_topk.{backend.name}")
    assert (out == 99).all()


def test_plan_allocates_nothing_and_the_workspace_is_bounded(device):
    def plan(operation, keys, **options):
        inputs = on(device, indexer_inputs(queries=1, keys=1, heads=64, dim=128))
        q, weights = inputs["q"].expand(4096, -1, -1), inputs["weights"].expand(4096, -1)
        return fulmen.plan(operation, q, inputs["k"].expand(keys, -1), weights, **options)

    assert plan(fulmen.indexer_scores, 2**30).kernel  # 16 TiB of scores
    short, long = (plan(fulmen.indexer_topk, keys, topk=2048, threads=2) for keys in (2**15, 2**20))
    assert long.workspace_bytes <= short.workspace_bytes <= 256 << 20


def test_a_budget_of_sms_reaches_the_library_and_keeps_the_results(device):
    inputs = attention_inputs(queries=40)
    with pytest.raises(ValueError, match="count: expected at least 2"):
        fulmen.set_max_sms(1)
    try:
        _native.set_max_sms(1)
        with pytest.raises(ValueError, match=r"context\.max_sms"):
            fulmen.sparse_attention(**on(device, inputs))
        fulmen.set_max_sms(4)
        assert fulmen.get_max_sms() == 4
        out, _ = fulmen.sparse_attention(**on(device, inputs))
    finally:
        fulmen.set_max_sms(None)
    assert fulmen.get_max_sms() is None
    assert oracle.row_error(out.cpu(), oracle.sparse_attention(**inputs)[0]) <= ATTENTION_TOLERANCE


def test_every_cpu_has_the_portable_back_ends():
    assert fulmen.backends()["cpu"][:2] == ["reference", "generic"]
