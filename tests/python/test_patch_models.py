"""Every model type with an indexer against its unpatched self, and undoing the patch."""

import copy
import csv
import pickle
import re
import runpy
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fulmen
from fulmen._bench import oracle
from models import transformers
from patched import SMALL, operators_run_by, small_batch, small_model
from support import BF16, ROOT

pytest.importorskip("transformers", minversion="5.27")
pytestmark = pytest.mark.filterwarnings("error:.*runs without Fulmen")


@pytest.fixture(params=SMALL)
def kind(request):
    return request.param


@cache
def small_pair(kind, device, dtype=torch.float32):
    """Shared by the tests that change neither."""
    model = small_model(kind, dtype).to(device)
    return model, fulmen.transformers.patch(copy.deepcopy(model))


def test_no_model_type_with_an_indexer_is_left_out():
    sources = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    found = {x.parent.name for x in sources if re.search(rb"\nclass \w+Indexer\(", x.read_bytes())}
    assert found == {kind.removesuffix("_text") for kind in SMALL}


@pytest.mark.parametrize("padding", [None, "left", "right"])
def test_the_logits(kind, device, padding):
    if (kind, padding) == ("kolibri1_1", "right"):
        pytest.skip("the model's own indexer assumes padding on the left")
    model, patched = small_pair(kind, device)
    inputs = small_batch(device, padding)
    got, real = patched(**inputs).logits, inputs["attention_mask"].bool()
    assert got.isfinite().all()
    assert oracle.row_error(got[real], model(**inputs).logits[real]) <= 1e-4


@pytest.mark.parametrize("implementation", ["dynamic", "static"])
def test_generate(kind, device, implementation):
    inputs = small_batch(device, "left") | {"max_new_tokens": 5, "do_sample": False}
    inputs["suppress_tokens"] = [0]  # padding's embedding is zero, so all its scores tie
    inputs |= {"cache_implementation": implementation, "disable_compile": True}
    expected, got = (
        x.generate(**inputs, output_logits=True, return_dict_in_generate=True)
        for x in copy.deepcopy(small_pair(kind, device))  # some keep their positions' offsets
    )
    assert torch.equal(got.sequences, expected.sequences)
    assert oracle.row_error(torch.stack(got.logits), torch.stack(expected.logits)) <= 1e-4


def test_a_prompt_in_pieces_from_one_token(kind, device):
    """Kolibri goes from no scores to a top-k, and from that to a pool."""
    tokens = small_batch(device, None)["input_ids"][:1]

    def logits(model):
        state = transformers.DynamicCache(config=model.config)
        pieces = tokens.split([1, 6, 17, 1, tokens.shape[1] - 25], dim=1)
        return torch.cat([model(piece, cache=state).logits for piece in pieces], dim=1)

    expected, got = map(logits, small_pair(kind, device))
    assert oracle.row_error(got, expected) <= 1e-4


def test_bfloat16(kind, device):
    """Rounding swaps keys at the cut, so the yardstick is the unpatched model's own error."""
    model, patched = small_pair(kind, device, BF16)
    inputs = small_batch(device, None)
    exact = copy.deepcopy(model).float()(**inputs).logits
    ours, theirs = ((x(**inputs).logits - exact).norm(dim=-1).median() for x in (patched, model))
    assert ours <= 1.5 * theirs


@pytest.mark.parametrize(
    "kind", ["glm5_next", "hy_v4", "qwen4_text", "kolibri1_1", "minimax_m3_vl_text"]
)
def test_queries_in_chunks_and_hooked_indexers(kind, monkeypatch):
    monkeypatch.setattr(fulmen.transformers._attention, "_QUERIES_AT_ONCE", 50)
    monkeypatch.setattr(fulmen.transformers._unweighted, "_SCORES_AT_ONCE", 5000)
    models, inputs = copy.deepcopy(small_pair(kind, "cpu")), small_batch("cpu", None)
    lists = [], []
    for model, seen in zip(models, lists, strict=True):
        indexer = next(x for name, x in model.named_modules() if name.endswith(".indexer"))
        indexer.register_forward_hook(lambda _, __, output, seen=seen: seen.append(output))
    expected, got = (model(**inputs).logits for model in models)
    assert oracle.row_error(got, expected) <= 1e-4
    theirs, ours = (x if isinstance(x, tuple) else (x,) for (x,) in lists)
    for one, other in zip(ours, theirs, strict=True):
        assert torch.equal(one.long().sort()[0], other.long().sort()[0])


@pytest.mark.parametrize("kind", ["glm5_next", "mistral_large4", "qwen4_text"])
def test_packed_sequences(kind):
    tokens = small_batch("cpu", None)["input_ids"][:1]
    lengths = torch.tensor([0, 22, tokens.shape[1]], dtype=torch.int32)
    positions = torch.cat([torch.arange(length) for length in lengths.diff()])[None]
    inputs = {"position_ids": positions, "cu_seq_lens_q": lengths, "use_cache": False}
    expected, got = (model(tokens, **inputs).logits for model in small_pair(kind, "cpu"))
    assert oracle.row_error(got, expected) <= 1e-4


@pytest.mark.parametrize("kind", ["glm5_next", "hy_v4", "qwen4_text"])
def test_gradients_through_gates_sinks_and_groups(kind, device):
    """With fewer tokens than the top-k, so that rounding swaps no key."""
    tokens = small_batch(device, None)["input_ids"][:, :12]
    gradients = []
    for model, cast in zip(copy.deepcopy(small_pair(kind, device)), (False, True), strict=True):
        with torch.autocast(tokens.device.type, BF16, enabled=cast):
            loss = model.requires_grad_()(tokens, labels=tokens).loss
        loss.backward()
        found = [(name, x.grad) for name, x in model.named_parameters() if "self_attn" in name]
        gradients.append({name: x.flatten() for name, x in found if x is not None})
    assert gradients[0].keys() == gradients[1].keys()
    for name, expected in gradients[0].items():
        assert oracle.row_error(gradients[1][name], expected) <= 0.1, name


class Launches(TorchDispatchMode):
    """Counts the operators that are no views."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and operator is not torch.ops.aten._unsafe_view.default:
            self.counts[operator.__name__.partition(".")[0]] += 1
        return operator(*args, **kwargs or {})


def test_a_step_of_decoding_launches_and_waits_no_more(kind):
    def step(model):
        inputs = small_batch("cpu", None)["input_ids"][:1]
        state = model(inputs[:, :-1]).cache
        with Launches() as seen:
            model(inputs[:, -1:], cache=state)
        waits = ("_local_scalar_dense", "nonzero", "is_nonzero", "equal")
        return seen.counts.total(), sum(seen.counts[name] for name in waits)

    (launches, waits), (ours, our_waits) = map(step, small_pair(kind, "cpu", BF16))
    assert ours <= launches
    assert our_waits <= waits + (kind == "deepseek_v4")  # one look at the mask, for all layers


def test_unpatch(kind):
    (model, patched), inputs = small_pair(kind, "cpu"), small_batch("cpu", None)
    restored = pickle.loads(pickle.dumps(patched))
    assert "sparse_attention" in operators_run_by(lambda: restored(**inputs))
    assert fulmen.transformers.unpatch(restored) is restored
    assert not any("forward" in vars(module) for module in restored.modules())
    assert torch.equal(restored(**inputs).logits, model(**inputs).logits)


def test_unpatch_keeps_accelerates_hooks_and_refuses_other_wrappers():
    accelerate = pytest.importorskip("accelerate")
    (model, patched), inputs = small_pair("deepseek_v32", "cpu"), small_batch("cpu", None)
    offloaded = accelerate.cpu_offload(copy.deepcopy(patched), torch.device("cpu"))
    assert torch.equal(
        fulmen.transformers.unpatch(offloaded)(**inputs).logits, model(**inputs).logits
    )
    wrapped = copy.deepcopy(patched)
    wrapped.model.layers[-1].self_attn.forward = lambda *args, **kwargs: None
    with pytest.raises(TypeError, match="DeepseekV32Attention whose forward has been replaced"):
        fulmen.transformers.unpatch(wrapped)
    assert "forward" in vars(wrapped.model.layers[0].self_attn)


@pytest.mark.parametrize(
    "changes", [{"index_kpool_always_select_tail": False}, {"index_kpool": 1}], ids=str
)
def test_other_k_pools(device, changes):
    """Without its unfinished pool, an early query sees no key."""
    model, inputs = small_model("glm5_next", **changes).to(device), small_batch(device, "left")
    lists = []
    model.model.language_model.layers[0].self_attn.indexer.register_forward_hook(
        lambda _, __, output: lists.append(output.sort()[0])
    )
    expected, real = model(**inputs).logits, inputs["attention_mask"].bool()
    got = fulmen.transformers.patch(model)(**inputs).logits
    assert torch.equal(*lists)
    assert oracle.row_error(got[real], expected[real]) <= 1e-4


def test_a_k_pools_loss_is_refused_and_the_model_left_as_it_was():
    models = torch.nn.ModuleList(map(small_model, ["deepseek_v32", "glm5_next"]))
    with pytest.raises(TypeError, match="with no k-pool, got a Glm5NextTextIndexer"):
        fulmen.transformers.patch(models, indexer_loss=1.0)
    assert not any("forward" in vars(module) for module in models.modules())


def test_the_benchmark_runs(monkeypatch, capsys):
    options = ["--small", "--tokens", "40", "--least-chunk", "32", "--steps", "2", "--layers", "1"]
    monkeypatch.setattr(sys, "argv", ["patched_model.py", *options])
    runpy.run_path(str(ROOT / "bench/patched_model.py"), run_name="__main__")
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    for model in ("unpatched", "patched"):
        *prefills, whole, decode = (row for row in rows if row["model"] == model)
        assert [row["chunk"] for row in prefills] == ["32", "40"]
        assert (whole["stage"], decode["stage"]) == ("generate", "decode")
        fastest = max(prefills, key=lambda row: float(row["tokens_per_second"]))
        assert whole["chunk"] == fastest["chunk"]
