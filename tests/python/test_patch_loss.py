"""The indexers' loss from a patched model, against the unpatched one's tensors, and in Trainer."""

import copy
import inspect
import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode

import fulmen
from fulmen._bench import oracle
from models import transformers
from patched import small_batch, small_model
from support import BF16

pytest.importorskip("transformers", minversion="5.27")


def labelled(device, padding):
    """No label is padding, or is predicted from it."""
    inputs = small_batch(device, padding)
    real = inputs["attention_mask"].bool()
    return inputs | {"labels": inputs["input_ids"].where(real & real.roll(1, 1), -100)}


def for_training(model, weight=1.0):
    """Only the indexers, so that float32 will do."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".indexer." in name)
    return fulmen.transformers.patch(model, indexer_loss=weight).train()


class RoundedDots(TorchFunctionMode):
    """Rounds an indexer's q and k to bfloat16, as the loss does. That flips some ReLUs."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.matmul and args[1].shape[1] == 1:
            args = [x + (x.bfloat16() - x).detach() for x in args]
        return function(*args, **kwargs or {})


def by_definition(model, inputs, monkeypatch):
    """From the scores and the attention weights of the model's own code."""
    indexers = [x for name, x in model.named_modules() if name.endswith(".indexer")]
    modeling, scores, losses = sys.modules[type(indexers[0]).__module__], [], []
    is_v4, real = model.config.model_type == "deepseek_v4", inputs["attention_mask"].bool()
    choose, attend = modeling.select_topk_indices, modeling.eager_attention_forward

    def choosing(found, *args, **kwargs):
        scores.append(found)
        return choose(found, *args, **kwargs)

    def attending(*args, **kwargs):
        out, weights = attend(*args, **kwargs)
        for found in scores:
            for row, mass, keep in zip(found, weights.detach().sum(dim=1), real, strict=True):
                mass = mass[keep][:, len(keep) :] if is_v4 else mass[keep][:, keep]
                seen = mass > 0
                logits = row[keep][:, : mass.shape[1]].masked_fill(~seen, -1e30)
                p = mass / mass.sum(dim=1, keepdim=True).clamp(min=1e-30)
                losses.append((p.xlogy(p) - p * logits.log_softmax(dim=1) * seen).sum())
        scores.clear()
        return out, weights

    def with_gradients(indexer, *args, **kwargs):
        def cut(x):
            return x.detach() if torch.is_tensor(x) else x

        args, kwargs = [*map(cut, args)], {name: cut(x) for name, x in kwargs.items()}
        chosen = own(indexer, *args, **kwargs)
        scores.clear()
        with RoundedDots():
            own(indexer, *args, **kwargs)
        return chosen

    own = inspect.unwrap(type(indexers[0]).forward)
    with monkeypatch.context() as changes:
        changes.setattr(modeling, "select_topk_indices", choosing)
        changes.setattr(modeling, "eager_attention_forward", attending)
        changes.setattr(type(indexers[0]), "forward", with_gradients)
        model.set_attn_implementation("eager")
        language = model(**inputs, use_cache=False).loss
    return language.detach(), sum(losses) / (real.sum() * len(indexers))


@pytest.mark.parametrize(
    "kind",
    [
        "axk2",
        "deepseek_v32",
        "deepseek_v4",
        "dots3_note_text",
        "glm_moe_dsa",
        "hy_v4",
        "hy_v4_vl",
        "mistral_large4",
    ],
)
def test_the_loss_and_its_gradients(kind, device, monkeypatch):
    model, inputs = small_model(kind).to(device).requires_grad_(), labelled(device, "left")
    patched = for_training(copy.deepcopy(model), 0.5)
    language, expected = by_definition(model, inputs, monkeypatch)
    got = patched(**inputs)
    torch.testing.assert_close(got.indexer_loss, expected, rtol=5e-3, atol=0)
    torch.testing.assert_close(got.loss, language + 0.5 * got.indexer_loss, rtol=1e-4, atol=0)
    expected.backward()
    got.indexer_loss.backward()
    for (name, ours), theirs in zip(patched.named_parameters(), model.parameters(), strict=True):
        if ours.requires_grad:
            assert oracle.row_error(ours.grad.flatten(), theirs.grad.flatten()) <= 2e-2, name


@pytest.mark.parametrize("kind", ["deepseek_v32", "deepseek_v4"])
def test_each_loss_reaches_only_its_own_weights(kind):
    model = for_training(small_model(kind, BF16)).requires_grad_()
    output = model(**labelled("cpu", "right"))
    names, weights = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(
        output.indexer_loss, weights, allow_unused=True, retain_graph=True
    )
    for name, gradient in zip(names, gradients, strict=True):
        assert (gradient is not None) == (".indexer." in name), name
    total = torch.autograd.grad(output.loss, weights, allow_unused=True)
    for gradient, of_both in zip(gradients, total, strict=True):
        assert gradient is None or torch.equal(gradient, of_both)


def train(model, folder, loss_function=None, **options):
    pytest.importorskip("accelerate")
    torch.manual_seed(1)
    inputs = labelled("cpu", "right")
    rows = [{name: x[i] for name, x in inputs.items()} for i in (0, 1)]
    options = {"report_to": [], "save_strategy": "no", "disable_tqdm": True} | options
    settings = transformers.TrainingArguments(folder, use_cpu=True, **options)
    trainer = transformers.Trainer(
        model, settings, train_dataset=rows, compute_loss_func=loss_function
    )
    trainer.train()
    return inputs


def test_trainer_teaches_the_indexers(tmp_path):
    model = for_training(small_model("glm_moe_dsa"))
    untrained = copy.deepcopy(model)
    options = {"max_steps": 12, "learning_rate": 3e-3, "bf16": True, "gradient_checkpointing": True}
    inputs = train(model, tmp_path, **options)
    inputs = {name: x[:2] for name, x in inputs.items()}
    assert model(**inputs).indexer_loss < 0.6 * untrained(**inputs).indexer_loss
    assert "indexer_loss" not in fulmen.transformers.unpatch(model)(**inputs)


def smoothed(outputs, labels, num_items_in_batch):
    smoother = transformers.trainer_pt_utils.LabelSmoother(0.1)
    return smoother(outputs, labels, shift_labels=True, num_items_in_batch=num_items_in_batch)


def smoothed_with_indexers(outputs, labels, num_items_in_batch):
    share = (labels[:, 1:] != -100).sum() / num_items_in_batch
    return smoothed(outputs, labels, num_items_in_batch) + share * outputs.indexer_loss


def test_accumulated_batches_add_up_to_one(tmp_path):
    start, steps = for_training(small_model("deepseek_v32")), []
    start.lm_head.requires_grad_()
    for size, loss_function in [(2, None), (1, None), (1, smoothed_with_indexers)]:
        model = copy.deepcopy(start)
        options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 2 // size}
        options |= {"max_steps": 1, "optim": "sgd", "learning_rate": 1, "max_grad_norm": 0}
        train(model, tmp_path, loss_function, **options)
        before, after = (x.model.layers[0].self_attn.indexer.wk.weight for x in (start, model))
        steps.append((after - before).detach().flatten())
    assert oracle.row_error(steps[1], steps[0]) <= 2e-2
    torch.testing.assert_close(steps[2], steps[1])


@pytest.mark.parametrize(
    "options", [{"label_smoothing_factor": 0.1, "bf16": True}, {"loss_function": smoothed}]
)
def test_a_trainer_that_ignores_the_loss_is_refused(tmp_path, options):
    model = for_training(small_model("deepseek_v32"))
    before = model.lm_head.requires_grad_().weight.clone()
    with pytest.raises(ValueError, match=r"Add outputs\.indexer_loss"):
        train(model, tmp_path, max_steps=1, **options)
    assert torch.equal(model.lm_head.weight, before)


def test_a_backward_pass_without_the_loss(tmp_path):
    model, inputs = small_model("deepseek_v32", BF16), labelled("cpu", None)
    for_training(model.model).requires_grad_()  # the head's loss knows nothing of it
    with pytest.raises(ValueError, match="leaves it out"):
        model(**inputs).loss.backward()

    for_training(model).requires_grad_()
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        parallel(**inputs).loss.backward()
        with pytest.raises(ValueError, match="leaves it out"):
            parallel(**inputs).logits.sum().backward()
    finally:
        torch.distributed.destroy_process_group()


def test_a_weight_of_zero_leaves_the_backward_passes_to_the_caller():
    model = for_training(small_model("deepseek_v32"), 0)
    model.lm_head.requires_grad_()
    output = model(small_batch("cpu", None)["input_ids"])
    output.logits.sum().backward()
    output.indexer_loss.backward()
    assert all(x.grad.any() for x in model.parameters() if x.requires_grad)


def test_under_an_adapter_that_is_added_later():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["wq_b"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(for_training(small_model("deepseek_v32")), config).train()
    model(**labelled("cpu", None)).loss.backward()
    assert all(x.grad.any() for name, x in model.named_parameters() if "lora_B" in name)


def test_evaluation_and_generation_have_no_such_loss():
    model, inputs = for_training(small_model("deepseek_v32")), labelled("cpu", None)
    tokens = model.generate(inputs["input_ids"], max_new_tokens=2)
    assert torch.equal(tokens, model.eval().generate(inputs["input_ids"], max_new_tokens=2))
    assert "indexer_loss" not in model(**inputs)
    assert "indexer_loss" not in fulmen.transformers.patch(model).train()(**inputs)
    assert "forward" not in vars(model)


def test_what_would_leave_an_indexer_untrained_is_refused():
    model, inputs = for_training(small_model("deepseek_v32")), labelled("cpu", None)
    with pytest.raises(ValueError, match="use no cache"):
        model(**inputs, use_cache=True)
    with pytest.raises(ValueError, match="return_dict"):
        model(**inputs, return_dict=False)
    with pytest.raises(ValueError, match="since it was given output_attentions"):
        model(**inputs, output_attentions=True)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(ValueError, match="use_reentrant=False"):
        model(**inputs)
    with pytest.raises(ValueError, match="a weight of 0 or more"):
        fulmen.transformers.patch(model, indexer_loss=-1)
    other = small_model("qwen4_text")
    with pytest.raises(TypeError, match="got a Qwen4TextQSAIndexer"):
        fulmen.transformers.patch(other, indexer_loss=1)
    assert not any("forward" in vars(module) for module in other.modules())
