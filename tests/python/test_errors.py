"""A bad argument is refused by name, and nothing is written."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import fulmen
from fulmen._core.convert import to_numpy
from support import EXAMPLES, FP8, attention_inputs, each, indexer_inputs, integers, on

# The argument, how to spoil it, and what is raised.
TENSOR_FAULTS = {
    "missing first": ("q", lambda q: None, TypeError, "NoneType"),
    "missing": ("k", lambda k: None, ValueError, "got none"),
    "list": ("q", torch.Tensor.tolist, TypeError, "got list"),
    "mixed kinds": ("k", to_numpy, TypeError, "PyTorch tensor like q, got a NumPy array"),
    "float64": ("weights", torch.Tensor.double, TypeError, "float64"),
    "int16": ("ends", torch.Tensor.short, TypeError, "int16"),
    "other fp8": ("k", lambda k: k.to(torch.float8_e5m2), ValueError, "e5m2"),
    "mixed dtypes": ("k", lambda k: k.to(FP8), ValueError, "expected dtype bf16, got e4m3"),
    "scalar": ("q", lambda q: q[0, 0, 0], ValueError, r"expected shape \[T, H, D\], got \[\]"),
    "nine dimensions": ("q", lambda q: q[(None,) * 6], ValueError, "at most 8 dimensions"),
    "short": ("k_scale", lambda scales: scales[1:], ValueError, "S = 90 from k"),
    "transposed": ("k", lambda k: k.T.contiguous().T, ValueError, "contiguous last dimension"),
    "negated": ("weights", torch._neg_view, ValueError, "lazily negated"),
    "sparse": ("weights", torch.Tensor.to_sparse, TypeError, "sparse_coo"),
    "nested": ("q", torch.nested.as_nested_tensor, TypeError, "nested"),
    "meta": ("q", lambda q: q.to("meta"), ValueError, "on meta"),
    "fake": ("k", lambda k: FakeTensorMode().from_tensor(k), TypeError, "FakeTensor"),
    "gradient": ("weights", torch.nn.Parameter, ValueError, "requires grad"),
}
NUMPY_FAULTS = {
    "float64": ("weights", lambda w: w.astype(np.float64), TypeError, "float64"),
    "int16": ("ends", lambda ends: ends.astype(np.int16), TypeError, "int16"),
    "other fp8": ("k", lambda k: k.astype(ml_dtypes.float8_e4m3), TypeError, "float8_e4m3,"),
    "unpacked fp4": ("k", lambda k: k.astype(ml_dtypes.float4_e2m1fn), TypeError, "e2m1fn,"),
    "swapped": ("weights", lambda w: w.astype(w.dtype.newbyteorder()), TypeError, "byte order"),
    "odd stride": ("ends", lambda e: np.zeros(5, "i4,i1")["f0"], ValueError, r"strides \(5,\)"),
    "odd address": ("ends", lambda e: np.zeros(21, "i1")[1:].view("i4"), ValueError, "address"),
    "masked": ("weights", np.ma.masked_invalid, TypeError, "MaskedArray"),
    "read-only": ("out", lambda out: np.broadcast_to(out, out.shape), ValueError, "read-only"),
}
OPTION_FAULTS = [
    ({"topk": -1}, ValueError, "topk: expected at least 0"),
    ({"topk": 2**40}, ValueError, "expected topk from 0 to 16777216"),
    ({"topk": 2**70}, ValueError, "topk: expected at most"),
    ({"topk": 7.0}, TypeError, "topk: expected an integer"),
    ({"topk": True}, TypeError, "topk: expected an integer"),
    ({"threads": 0}, ValueError, "threads: expected at least 1"),
    ({"backend": "fast"}, ValueError, "backend: expected one of auto, reference"),
    ({"backend": "sm90"}, ValueError, "backend: this CPU cannot run back end sm90"),
    ({"out": torch.empty(5, 8).int()}, ValueError, r"out: expected indices of shape \(5, 7\)"),
    ({"out": torch.empty(5, 7)}, ValueError, "indices: expected dtype i32"),
    ({"out": torch.empty(7).int().expand(5, 7)}, ValueError, "indices: .* overlap itself"),
    ({"out": torch.empty(5, 7), "return_values": True}, TypeError, "out: expected a tuple"),
]


def check_refusal(arguments, name, spoil, error, cause):
    out = arguments["out"]
    out[:] = 99
    arguments[name] = spoil(arguments[name])
    blamed = "indices" if name == "out" else name
    with pytest.raises(error, match=rf"\b{blamed}: .*{cause}"):
        fulmen.indexer_topk(**arguments, topk=7)
    assert (out == 99).all()


@pytest.fixture
def arguments():
    return indexer_inputs() | {"out": torch.empty(5, 7, dtype=torch.int32)}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("fault", TENSOR_FAULTS)
def test_bad_tensor(arguments, fault):
    check_refusal(arguments, *TENSOR_FAULTS[fault])


@pytest.mark.parametrize("fault", NUMPY_FAULTS)
def test_bad_numpy_array(arguments, fault):
    check_refusal(each(to_numpy, arguments), *NUMPY_FAULTS[fault])


def test_mixed_devices(arguments, gpu):
    on_gpu = on(gpu, arguments)
    check_refusal(on_gpu, "ends", torch.Tensor.cpu, ValueError, "on cuda:0 like q, got one on cpu")


@pytest.mark.parametrize(("options", "error", "message"), OPTION_FAULTS)
def test_bad_indexer_option(options, error, message):
    with pytest.raises(error, match=message):
        fulmen.indexer_topk(**indexer_inputs(), **{"topk": 7, **options})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"scale": float("nan")}, ValueError, "scale: expected a finite"),
        ({"scale": torch.ones(())}, TypeError, "scale: expected a number"),
        ({"value_dim": 577}, ValueError, "value_dim at most D = 576"),
        ({"value_dim": 0}, ValueError, "value_dim: expected at least 1"),
    ],
)
def test_bad_attention_option(options, error, message):
    with pytest.raises(error, match=message):
        fulmen.sparse_attention(**attention_inputs() | options)


CACHE = torch.zeros(2, 4, 132, dtype=torch.uint8)
APPEND = {"cache": CACHE, "slots": torch.arange(5).int()}
CUBE = {"x": torch.ones(2, 3, 9), "lengths": None}


@pytest.mark.parametrize(
    ("operation", "changes", "error", "message"),
    [
        ("topk", {"x": [1.0]}, TypeError, "x: expected a plain NumPy array"),
        ("topk", {"x": torch.ones(())}, ValueError, "x: expected shape"),
        ("topk", {"x": torch.ones(9).double(), "lengths": None}, TypeError, "x: .*float64"),
        ("topk", {"x": torch.ones(9).to_sparse()}, TypeError, "x: expected a dense tensor"),
        ("topk", {"k": -1}, ValueError, "k: expected at least 0"),
        ("topk", CUBE | {"lengths": integers(0, 9, 3, 2)}, ValueError, r"lengths: .* \(2, 3\)"),
        ("topk", {"x": torch.ones(9), "lengths": 4}, TypeError, "lengths: .* got int"),
        ("topk", CUBE | {"out": (torch.ones(6, 7), None)}, ValueError, r"values .* \(2, 3, 7\)"),
        ("topk", {"out": (torch.ones(5, 7), None)}, ValueError, "values: expected dtype bf16"),
        ("topk_logprobs", {"temperature": 0}, ValueError, "temperature: expected a positive"),
        ("topk_logprobs", {"temperature": 1e30}, ValueError, "temperature: expected"),
        ("topk_logprobs", {"out": (None, None)}, TypeError, r"\(logprobs, indices, lse\)"),
        ("argsort", {"x": integers(0, 9, 4)}, ValueError, "x: expected dtype"),
        ("paged_indexer_scores", {"cache": None}, ValueError, "cache: .*got none"),
        ("paged_indexer_scores", {"cache": CACHE[..., :128]}, ValueError, "cache: expected a key"),
        ("paged_indexer_scores", {"cache": CACHE.view(2, 2, 2, 132)}, ValueError, "cache: "),
        ("paged_indexer_scores", {"block_table": integers(0, 9, 4, 5)}, ValueError, "block_table"),
        ("paged_indexer_scores", {"max_length": -1}, ValueError, "max_length: expected at least"),
        ("paged_indexer_topk", {"q_scale": None}, ValueError, "q_scale: .*got none"),
        ("sparse_attention", {"extra_lengths": integers(0, 9, 5)}, ValueError, "extra_kv: "),
        ("sparse_step", {"window": 0}, ValueError, "window: "),
        ("sparse_step", {"topk": 0}, ValueError, "topk: "),
        ("sparse_step", {"ratio": 0}, ValueError, "ratio: expected at least 1"),
        ("sparse_step", {"index_cache": CACHE}, ValueError, "index_cache: "),
        ("sparse_step", {"index_weights": None}, ValueError, "index_weights: "),
        ("sparse_step", {"out": (None, None)}, TypeError, r"\(out, lse, indices\)"),
        ("merge_attention", {"parts": [CACHE]}, TypeError, "parts: .*got list"),
        ("merge_attention", {"parts_lse": torch.ones(5, 8)}, ValueError, "parts_lse: "),
        ("softmax", {"x": integers(0, 9, 5, 90)}, ValueError, "x: expected dtype"),
        ("softmax", {"out": torch.ones(5, 90).half()}, ValueError, "out: expected"),
        ("add", {"b": torch.ones(5)}, ValueError, r"b: .* broadcasts with a's \(5, 90\)"),
        ("add", {"b": torch.ones(90).half()}, ValueError, "b: expected .*dtype"),
        ("add", {"b": 1.0}, TypeError, "b: .*got float"),
        ("matmul", {"b": torch.ones(9, 7).bfloat16()}, ValueError, "b: .*K = 90 from a"),
        ("matmul", {"b": torch.ones(90, 7)}, ValueError, "b: expected .*dtype"),
        ("matmul", {"a": torch.ones(2, 5, 90).bfloat16()}, ValueError, r"a: .*shape \[M, K\]"),
        ("kv_gather", {"cache": CACHE}, ValueError, "cache: expected a u8 row"),
        ("kv_gather", {"cache": None}, TypeError, "cache: .*NoneType"),
        ("compress", {"positions": torch.arange(22).int()}, ValueError, "out: expected an array"),
        ("compress", {"x": None}, TypeError, "x: .*NoneType"),
        ("compress", {"bias": None}, ValueError, "bias: "),
        ("compress", {"state": torch.ones(1, 7, 512).bfloat16()}, ValueError, "state: "),
        ("recent_slots", {"page_size": 0}, ValueError, "page_size: expected at least 1"),
        ("indexer_prepare_q", {"format": "int8"}, ValueError, "format: expected one of fp8"),
        ("indexer_prepare_q", {"norm": "batch"}, ValueError, "norm: expected one of"),
        ("indexer_prepare_q", {"norm": None}, ValueError, "norm_weight: "),
        ("indexer_prepare_q", {"epsilon": 0}, ValueError, "epsilon: expected a positive"),
        ("indexer_prepare_q", {"sin": None}, ValueError, "sin: "),
        ("indexer_prepare_q", {"format": "bf16", "out": (None, CACHE)}, ValueError, "out: .*None"),
        ("indexer_prepare_k", APPEND | {"slots": None}, ValueError, "slots: "),
        ("indexer_prepare_k", APPEND | {"cache": None}, ValueError, "slots: "),
        ("indexer_prepare_k", APPEND | {"format": "fp4"}, ValueError, "cache: .* 68 for format"),
        ("indexer_prepare_k", APPEND | {"out": (None, None)}, ValueError, "out: expected None"),
        ("indexer_prepare_k", APPEND | {"cache": CACHE[:, ::2]}, ValueError, "cache: .* dense"),
    ],
)
def test_bad_argument(operation, changes, error, message):
    with pytest.raises(error, match=message):
        getattr(fulmen, operation)(**EXAMPLES[operation]() | changes)
    assert not CACHE.any()


def test_bad_cache_size():
    with pytest.raises(ValueError, match="dim: expected a multiple of 32"):
        fulmen.indexer_cache_shape(2, 64, 100)


def test_an_output_may_not_be_an_input():
    inputs = attention_inputs(dim=512)
    with pytest.raises(ValueError, match=r"out: .* overlaps q"):
        fulmen.sparse_attention(**inputs, out=(inputs["q"], None))


def test_bad_block_size():
    with pytest.raises(ValueError, match="block_size: expected at least 1"):
        fulmen.quantize(torch.ones(4), block_size=0)


def test_vmap_is_refused():
    with pytest.raises(TypeError, match=r"x: .*vmap"):
        torch.vmap(fulmen.quantize)(torch.ones(3, 4))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no tracer")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_tracing_is_refused():
    with pytest.raises(TypeError, match="cannot be traced"):
        torch.jit.trace(lambda x: fulmen.quantize(x)[1], torch.ones(3, 4))


def test_plan_refuses_what_the_call_would_and_leaves_no_trace():
    with pytest.raises(TypeError, match="x: got dtype"):
        fulmen.plan(fulmen.quantize, np.ones(4))
    with pytest.raises(TypeError, match="operation: expected one of Fulmen's"):
        fulmen.plan(len, [])
    assert fulmen.quantize(torch.ones(4))[0].float().tolist() == [448] * 4
