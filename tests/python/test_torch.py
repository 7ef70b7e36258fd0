"""fulmen.torch under autograd, opcheck, torch.compile and CUDA graphs."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import fulmen
import fulmen.torch as ft
from fulmen._bench import formulas, oracle
from fulmen._bench.formulas import INDEXER_INPUTS
from support import BF16, fp8_attention_inputs, normal, on, same_bits
from training import (
    SWITCHES,
    attention_case,
    check_best_keys,
    check_gradients,
    indexer_case,
    student_of,
)

ops = torch.ops.fulmen


def leaves(inputs, device, *names):
    moved = on(device, inputs)
    return moved | {name: moved[name].clone().requires_grad_() for name in names}


@pytest.mark.parametrize("listed", [None, 100])
def test_the_scores_have_gradients(device, listed):
    inputs = student_of(indexer_case(listed))
    grad = normal(listed or 200, 7).abs().T  # as autograd may hand it over
    got = formulas.gradients(
        ft.indexer_scores, on(device, inputs), INDEXER_INPUTS, [grad.to(device)]
    )
    check_gradients(got, formulas.scores, inputs, INDEXER_INPUTS, [grad])


def test_attention_has_gradients(device):
    inputs, trained = attention_case(), ("q", "kv", "sink")
    own = leaves(inputs, device, *trained)
    ft.sparse_attention(**own)[0].sum().backward()
    check_gradients(
        [own[name].grad for name in trained],
        formulas.attention,
        inputs,
        trained,
        [torch.ones(5, 8, 512)],
    )


@pytest.mark.parametrize("listed", [None, 100])
def test_the_loss_trains_only_the_indexer(device, listed):
    inputs = indexer_case(listed)
    own = leaves(inputs, device, *INDEXER_INPUTS, "attention_q")
    loss = ft.indexer_loss(**own)
    (4 * loss).backward()
    assert own["attention_q"].grad is None
    torch.testing.assert_close(loss.cpu(), formulas.loss(**formulas.widened(inputs)).mean().float())
    with torch.no_grad():
        assert same_bits(ft.indexer_loss(**own), loss.detach())
    got = [own[name].grad for name in INDEXER_INPUTS]
    check_gradients(got, formulas.loss, inputs, INDEXER_INPUTS, [torch.full((7,), 4 / 7)])


def test_a_batch_is_its_sequences(device):
    cases = [on(device, indexer_case(50)) for _ in range(6)]
    for case in cases:
        case["ends"] = cases[0]["ends"]
    batch = {
        name: x
        if name in ("ends", "attention_scale")
        else torch.stack([case[name] for case in cases]).unflatten(0, (2, 3))
        for name, x in cases[0].items()
    }
    scores = torch.stack([ft.indexer_scores(**student_of(case)) for case in cases])
    assert same_bits(ft.indexer_scores(**student_of(batch)).flatten(0, 1), scores)
    mean = torch.stack([ft.indexer_loss(**case) for case in cases]).mean()
    torch.testing.assert_close(ft.indexer_loss(**batch), mean)
    with pytest.raises(ValueError, match="batch of 2"):
        ft.indexer_scores(batch["q"], batch["k"][:1], batch["weights"])


def operator_calls(device):
    x = leaves(indexer_case(50), device, *INDEXER_INPUTS)
    a = leaves(attention_case(), device, "q", "kv", "sink")
    student = [x[name] for name in (*INDEXER_INPUTS, "starts", "ends", "indices")]
    teacher = [x[f"attention_{name}"] for name in ("q", "k", "lse", "scale")]
    lists = [a[name] for name in ("q", "kv", "indices", "sink", "lengths", "scale")]
    still, still_lists = (
        [v.detach() if torch.is_tensor(v) else v for v in values] for values in (student, lists)
    )
    saved = ops.sparse_attention(*still_lists, 512)
    ones = torch.ones(7, 200, device=device)
    return {
        "indexer_scores": [*student[:3], None, None, None],
        "indexer_backward": [*still, ones[:, :50]],
        "indexer_topk": [*still[:3], 9, None, None, *student[3:5], True],
        "attention_mass": [*teacher[:3], *student[3:], teacher[3]],
        "indexer_loss": [*still, *teacher],
        "indexer_loss_gradients": [*student, *teacher, ones[:, 0]],
        "sparse_attention": [*lists[:4], None, lists[5], 512],
        "sparse_attention_backward": [*still_lists, *saved, saved[0], ones[:5, :8]],
    }


@pytest.fixture
def _deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("_deterministic")
def test_every_operator_passes_opcheck(device):
    calls = operator_calls(device)
    assert set(calls) == set(ft._library.IMPLEMENTATIONS)
    for name, arguments in calls.items():
        assert set(torch.library.opcheck(getattr(ops, name).default, arguments).values()) == {
            "SUCCESS"
        }


class Layer(torch.nn.Module):
    """A step of the sparse stage: select, attend, and teach the indexer."""

    def __init__(self, device):
        super().__init__()
        self.indexer = ft.LightningIndexer(32, 4, 128, 16, topk=12, device=device, dtype=BF16)
        self.q = torch.nn.Parameter(normal(2, 40, 4, 576, dtype=BF16).to(device))
        self.kv = torch.nn.Parameter(normal(2, 40, 576, dtype=BF16).to(device))

    def forward(self, hidden):
        ends = torch.arange(1, 41, dtype=torch.int32, device=hidden.device)
        indices = self.indexer(hidden, ends=ends)
        out, lse = ft.sparse_attention(self.q, self.kv, indices, scale=0.04)
        projected = self.indexer.project(hidden)
        loss = ft.indexer_loss(
            *projected, self.q, self.kv, lse, attention_scale=0.04, indices=indices
        )
        return out.float().square().mean() + loss + 1e-3 * ft.indexer_scores(*projected).mean()


def step(layer, hidden):
    loss = layer(hidden)
    return loss.detach(), *torch.autograd.grad(loss, list(layer.parameters()))


def test_a_training_step_compiles_whole(device):
    layer, hidden = Layer(device), normal(2, 40, 32, dtype=BF16).to(device)
    compiled = step(torch.compile(layer, fullgraph=True), hidden)
    for got, expected in zip(compiled, step(layer, hidden), strict=True):
        assert expected.any()
        assert oracle.row_error(got.flatten(), expected.flatten()) <= 2e-2


@pytest.mark.usefixtures("_deterministic")
def test_a_training_step_replays_from_a_graph(gpu):
    layer, hidden = Layer(gpu), normal(2, 40, 32, dtype=BF16).to(gpu)
    step(layer, hidden)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = step(layer, hidden)
    hidden.normal_()
    graph.replay()
    assert same_bits(got, step(layer, hidden))


def test_the_module_is_the_formula(device):
    module, hidden = ft.LightningIndexer(48, 8, 64, 24, device=device), normal(2, 30, 48).to(device)
    scores = module(hidden[:, :9], hidden)
    q, k, weights = (
        module.up(module.down(hidden[:, :9])),
        module.key(hidden),
        module.weigh(hidden[:, :9]),
    )
    expected = torch.einsum(
        "bth,bths->bts", weights, (q.unflatten(2, (8, 64)) @ k[:, None].mT).relu()
    )
    assert oracle.row_error(scores, expected) <= 1e-2
    check_best_keys(module(hidden[:, :9], hidden, topk=5), scores)
    scores.sum().backward()
    assert [p.grad.any() for p in module.parameters()] == [True] * 4


@pytest.mark.parametrize(("keys", "topk"), SWITCHES)
def test_the_top_k_by_value(device, keys, topk):
    inputs = {
        "q": normal(3, 4, 32, dtype=BF16),
        "k": normal(keys, 32, dtype=BF16),
        "weights": normal(3, 4),
    }
    got = ft.indexer_topk(**on(device, inputs), topk=topk, sorted=True)
    check_best_keys(got.cpu(), formulas.scores(**formulas.widened(inputs)))


def test_what_has_no_derivative_says_so():
    own = leaves(student_of(indexer_case()), "cpu", "q")
    (first,) = torch.autograd.grad(
        ft.indexer_scores(**own)[:, 40].sum(), own["q"], create_graph=True
    )
    with pytest.raises(NotImplementedError, match="no derivative"):
        first.sum().backward()
    exact = leaves(attention_case() | {"q": normal(5, 8, 576), "kv": normal(90, 576)}, "cpu", "q")
    with pytest.raises(ValueError, match="q: expected dtype bf16"):
        ft.sparse_attention(**exact)[0].sum().backward()
    with pytest.raises(ValueError, match="requires grad"):
        fulmen.indexer_scores(**own)


def test_forward_mode_is_refused():
    x = student_of(indexer_case())
    with (
        pytest.raises(NotImplementedError, match=r"jvp|forward"),
        torch.autograd.forward_ad.dual_level(),
    ):
        ft.indexer_scores(**x | {"q": torch.autograd.forward_ad.make_dual(x["q"], x["q"])})


def test_tracers_and_transforms_see_the_operators():
    x = student_of(indexer_case())
    arguments = x["q"], x["k"], x["weights"]
    traced = make_fx(lambda *inputs: ft.indexer_scores(*inputs))(*arguments)
    assert "fulmen.indexer_scores" in traced.code
    mapped = torch.vmap(ft.indexer_scores, (0, None, None))(x["q"][None], *arguments[1:])
    assert same_bits(mapped[0], ft.indexer_scores(*arguments))
    assert ft.indexer_topk(*on("meta", arguments), 5).shape == (7, 5)
    assert not ft.indexer_topk(x["q"].requires_grad_(), *arguments[1:], 5).requires_grad


def test_a_scaled_loss_keeps_small_float16_gradients(device):
    inputs = indexer_case()
    inputs["weights"] = inputs["weights"].half()
    found = []
    for dtype in (torch.float16, torch.float32):
        own = leaves(inputs | {"weights": inputs["weights"].to(dtype)}, device, "weights")
        loss = ft.indexer_loss(**own, query_weights=torch.full((7,), 1e-8, device=device))
        loss *= 65536
        loss.backward()
        found.append(own["weights"].grad)
    assert oracle.row_error(*found) <= 2e-3


def test_the_losss_gradient_is_never_taken_for_a_constant():
    own = leaves(indexer_case(), "cpu", "q", "weights")
    loss = ft.indexer_loss(**own)
    (first,) = torch.autograd.grad(loss, own["weights"], create_graph=True)
    assert same_bits(
        first.detach(), torch.autograd.grad(loss, own["weights"], retain_graph=True)[0]
    )
    with pytest.raises(NotImplementedError, match="no derivative"):
        (loss + first.square().sum()).backward()


def test_a_loss_may_get_no_gradient():
    class Ignored(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: None)

    own = leaves(indexer_case(), "cpu", "q")
    Ignored.apply(ft.indexer_loss(**own)).backward()
    assert own["q"].grad is None or not own["q"].grad.any()


def test_what_would_lose_a_gradient_or_a_tangent_is_refused():
    case, x = attention_case(), student_of(indexer_case())
    with pytest.raises(TypeError, match="scale: expected a number"):
        ft.sparse_attention(**case | {"scale": torch.tensor(0.1, requires_grad=True)})
    extra = {"extra_kv": case["kv"].clone().requires_grad_(), "extra_indices": case["indices"]}
    with pytest.raises(NotImplementedError, match="extra_kv"):
        ft.sparse_attention(**case, **extra)[0].sum().backward()
    with pytest.raises(NotImplementedError, match="k_scale"):
        ft.indexer_scores(**x, k_scale=torch.ones(200, requires_grad=True)).sum().backward()
    with pytest.raises(ValueError, match="query_weights"), torch.no_grad():
        ft.indexer_loss(**indexer_case(), query_weights=torch.ones(7, 1))
    mapped = torch.vmap(lambda weights: ft.indexer_scores(x["q"], x["k"], weights))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(mapped, (x["weights"][None],), (x["weights"][None],))
    with pytest.raises(NotImplementedError, match="forward-mode"), forward_ad.dual_level():
        ops.indexer_scores(x["q"], x["k"], forward_ad.make_dual(*[x["weights"]] * 2), *[None] * 3)


def test_a_cache_is_named_as_one(device):
    q, cache = on(device, (normal(2, 1, 8, 576, dtype=BF16), normal(2, 64, 576, dtype=BF16)))
    slots = torch.tensor([[[3, 9, -1]], [[5, 64, 127]]], device=device)
    out, lse = ft.sparse_attention(q, cache, slots, scale=0.04)
    assert out[0].isfinite().all()
    assert out[1].isnan().all() & lse[1].isnan().all()
    lengths = torch.tensor([[3], [1]], device=device)
    assert ft.sparse_attention(q, cache, slots, scale=0.04, lengths=lengths)[0].isfinite().all()

    expected = fulmen.sparse_attention(q, cache, slots, scale=0.04)
    sink = torch.full((8,), -torch.inf, dtype=BF16, device=device)
    trained = tuple(x.requires_grad_() for x in (q, cache, sink))
    got = ft.sparse_attention(q, cache, slots, scale=0.04, sink=sink, paged=True)
    assert same_bits(tuple(x.detach() for x in got), expected)
    flat = ft.sparse_attention(q[:, 0], cache.flatten(0, 1), slots[:, 0], scale=0.04, sink=sink)
    torch.testing.assert_close(*(torch.autograd.grad(x[0].sum(), trained) for x in (got, flat)))


def test_an_empty_batch_gives_empty_results():
    case = leaves({name: x for name, x in attention_case().items() if name != "scale"}, "cpu", "q")
    batch = {name: x if x.ndim == 1 else x[None][:0] for name, x in case.items()}
    out, lse = ft.sparse_attention(**batch, scale=0.04)
    assert (out.shape, lse.shape) == ((0, 5, 8, 512), (0, 5, 8))
    out.sum().backward()
    assert not case["q"].grad.any()


def test_autocast_changes_nothing(device):
    case = on(device, attention_case())
    batch = {name: x[None] if name in ("q", "kv", "indices") else x for name, x in case.items()}
    with torch.autocast(torch.device(device).type, torch.float16):
        got = ft.sparse_attention(**batch)
    assert same_bits(got, ft.sparse_attention(**batch))


def test_attention_in_fp8(device):
    inputs = on(device, fp8_attention_inputs()) | {"lengths": None, "fp8_probabilities": True}
    inputs["indices"].clamp_(max=89)
    expected = fulmen.sparse_attention(**inputs)
    batch = inputs | {name: inputs[name][None] for name in ("q", "kv", "indices")}
    assert same_bits(tuple(x[0] for x in ft.sparse_attention(**batch)), expected)
    meta = ft.sparse_attention(**on("meta", inputs))
    assert (meta[0].dtype, meta[0].shape) == (BF16, expected[0].shape)
    with pytest.raises(NotImplementedError, match="FP8"):
        ft.sparse_attention(**leaves(inputs, device, "kv_scale"))[0].sum().backward()
