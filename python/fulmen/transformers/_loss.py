"""The indexers' loss, gathered in a call of the model and added to its own."""

import dataclasses
from collections.abc import Callable
from functools import cache, partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Variable
from transformers import Cache
from transformers.utils.generic import ModelOutput

import fulmen.torch

_WEIGHT = "_fulmen_indexer_loss"
_IGNORED_LABEL = -100


class Lesson:
    """Goes down to the layers as `indexer_lesson`. An argument, unlike any state of theirs, is
    still there when a checkpointed layer runs again."""

    def __init__(self) -> None:
        self.has_gradients = torch.is_grad_enabled()
        self.student: tuple[Tensor, ...] | None = None
        self.losses: list[Tensor] = []
        self.is_over = False

    def set_student(self, q: Tensor, k: Tensor, weights: Tensor, is_real: Tensor) -> None:
        if self.has_gradients and not torch.is_grad_enabled():
            raise ValueError(
                "indexer_loss: a layer runs without gradients; checkpoint with use_reentrant=False"
            )
        self.student = q.bfloat16(), k.bfloat16(), weights, is_real / is_real.sum().clamp(min=1)

    def teach(
        self, q: Tensor, keys: Tensor, lse: Tensor, lists: Tensor, scale: float, sink: Any
    ) -> None:
        """From the attention that used the student's selection. A sink takes its share of each
        head's probabilities."""
        if self.student is None:
            raise ValueError("indexer_loss: a layer's indexer has not been patched")
        (*student, shares), self.student = self.student, None
        lse = lse if sink is None else torch.logaddexp(lse, sink)
        inputs: list[Tensor] = [*student, q.bfloat16(), keys.bfloat16(), lse.view(q.shape[:3])]
        loss = fulmen.torch.indexer_loss(
            *inputs, attention_scale=scale, indices=lists, query_weights=shares
        )
        if not self.is_over:  # or every recomputed layer's gradients would stay in memory
            self.losses.append(loss)


def learning(options: dict[str, Any]) -> Any:
    """An indexer has gradients only from its own loss."""
    return torch.set_grad_enabled("indexer_lesson" in options and torch.is_grad_enabled())


@cache
def _with_indexer_loss(kind: type) -> Any:
    """A field, since DistributedDataParallel and Accelerate build an output again from those."""
    field = ("indexer_loss", Tensor | None, dataclasses.field(default=None))
    return dataclasses.make_dataclass(kind.__name__, [field], bases=(kind,))


def _share_of_batch(options: dict[str, Any]) -> Any:
    """Trainer adds up the losses of accumulated batches, if it gives their count of labels."""
    total, labels = options.get("num_items_in_batch"), options.get("shift_labels")
    if total is None:
        return 1
    labels = options["labels"][..., 1:] if labels is None else labels
    return (labels != _IGNORED_LABEL).sum() / total


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _require_backward(loss: Tensor, output: ModelOutput) -> None:
    """Fails a backward pass that trains the model on its predictions and leaves `loss` out.

    The gradient cannot be added for the caller, as MoE layers add their auxiliary loss's: its
    scale depends on the labels, which Trainer keeps, and on how ranks and batches are averaged.
    """
    predictions = output.get("logits", output.get("last_hidden_state"))
    if predictions is None or not (predictions.requires_grad and loss.requires_grad):
        return
    is_reached = False

    # DistributedDataParallel sends None to the outputs that the caller did not use.
    def on_loss(gradient: Tensor | None) -> None:
        nonlocal is_reached
        is_reached |= gradient is not None

    def check() -> None:
        if not is_reached:
            raise ValueError(
                "indexer_loss: this backward pass leaves it out, so the indexers would not learn. "
                "Trainer ignores the model's loss under label_smoothing_factor and "
                "compute_loss_func. Add outputs.indexer_loss to the loss in compute_loss_func, or "
                "in your own loop. For a backward pass of its own, patch with indexer_loss=0."
            )

    loss.register_hook(on_loss)
    predictions.register_hook(lambda _: Variable._execution_engine.queue_callback(check))


def _forward(model: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    weight = model.__dict__.get(_WEIGHT)
    if weight is None or not model.training or "indexer_lesson" in kwargs:
        return inner(*args, **kwargs)
    if kwargs.get("use_cache") or any(isinstance(x, Cache) for x in (*args, *kwargs.values())):
        if kwargs.get("labels") is not None:
            raise ValueError("indexer_loss: expected a call with labels to use no cache")
        return inner(*args, **kwargs)
    lesson = Lesson()
    output = inner(*args, **kwargs | {"use_cache": False, "indexer_lesson": lesson})
    if not isinstance(output, ModelOutput):
        raise ValueError("indexer_loss: expected return_dict=True")
    if not lesson.losses:
        raise ValueError("indexer_loss: no patched indexer ran")
    device = output[0].device
    loss = torch.stack([x.to(device) for x in lesson.losses]).mean()
    lesson.losses, lesson.is_over = [], True
    if weight:
        _require_backward(loss, output)
    fields = dict(output, indexer_loss=loss)
    if "loss" in fields:
        fields["loss"] = fields["loss"] + weight * _share_of_batch(kwargs) * loss
    return _with_indexer_loss(type(output))(**fields)


def add_to(model: nn.Module, weight: float) -> None:
    """Not by hooks, since PEFT calls a model's `forward` directly."""
    model.forward = update_wrapper(partial(_forward, model, model.forward), model.forward)
    model.__dict__[_WEIGHT] = weight


def remove_from(model: nn.Module) -> None:
    """If Accelerate has wrapped our forward, that stays and does nothing."""
    for module in model.modules():
        module.__dict__.pop(_WEIGHT, None)
        forward = module.__dict__.get("forward")
        if isinstance(forward, partial) and forward.func is _forward:
            module.forward = inner = forward.args[1]
            if getattr(inner, "__func__", None) is type(module).forward:
                del module.forward
