"""Calls that PyTorch may be recording or differentiating, which must not go past it unseen."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from fulmen._core.frameworks import PyTorch, framework_of, is_stand_in
from fulmen._core.operators import EXCHANGES, FIELDS, OPERATORS, TOKEN

PYTORCH = PyTorch()


def is_recorded(operation: str, fields: tuple[Any, ...]) -> bool:
    """Whether the call has to be made as an operator. Refuses what that would not get right."""
    if torch._C._is_tracing():
        raise TypeError(f"{operation}: torch.jit.trace cannot record this call")
    for (name, _, _), field in zip(FIELDS[operation], fields, strict=True):
        array = field[0] if isinstance(field, tuple) else field
        if not isinstance(array, Tensor):
            continue
        if torch._C._functorch.is_functorch_wrapped_tensor(array):
            raise TypeError(f"{name}: got a tensor that vmap or another transform has wrapped")
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(array).tangent is not None:
            raise NotImplementedError(f"{name}: Fulmen has no forward-mode derivatives")
    if operation in EXCHANGES:
        if get_proxy_mode():
            raise TypeError(f"{operation}: a traced graph cannot hold a group; use torch.compile")
        return False
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._ops._len_torch_dispatch_stack_pre_dispatch()
        or is_stand_in(fields[0])
    )


def can_compile(first: object) -> bool:
    transformed = forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    return isinstance(first, Tensor) and not transformed


def between_graphs(function: Callable[[], Any]) -> Any:
    return torch.compiler.disable(function)()


def _checked(name: str, array: Any) -> Any:
    """The operator checks all the rest, when it runs."""
    framework = framework_of(name, array)
    if not isinstance(array, Tensor):
        raise TypeError(f"{name}: expected a PyTorch tensor, got a {framework}")
    PYTORCH.check_no_gradient(name, array)
    return array


def _output(
    name: str, like: Tensor, given: Any, dtype: int, shape: Any, zeroed: bool = False
) -> Any:
    if given is None:
        return PYTORCH.zeros(like, dtype, shape) if zeroed else PYTORCH.empty(like, dtype, shape)
    # The library takes sizes such as topk from its outputs, so it cannot see the two disagree.
    if _checked(name, given).ndim != len(shape) or tuple(given.shape) != shape:
        raise ValueError(f"out: expected {name} of shape {shape}, got {tuple(given.shape)}")
    return given


def record(operation: str, backend: int, threads: int, fields: tuple[Any, ...]) -> Any:
    """Allocates in PyTorch's sight, and runs as one operator that writes to those tensors."""
    first = _checked(FIELDS[operation][0][0], fields[0])
    keywords, outputs = {"token_": TOKEN} if operation in EXCHANGES else {}, []
    for (name, kind, keyword), field in zip(FIELDS[operation], fields, strict=True):
        if field is None:
            continue
        if kind == "input":
            field = _checked(name, field)
        elif kind == "output":
            field = _output(name, first, *field)
            outputs.append(field)
        elif isinstance(field, bool):
            field = int(field)
        keywords[keyword] = field
    OPERATORS[operation](**keywords, backend=backend, threads=threads)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
