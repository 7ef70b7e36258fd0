"""Calls that PyTorch may be recording or differentiating, which must not go past it unseen."""

import json
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from fulmen import _native
from fulmen._core.frameworks import framework_of

_library = torch.library.Library("fulmen", "FRAGMENT")
_library.define(
    "call(str operation, int backend, int threads, str fields, Tensor[] inputs, "
    "Tensor(a!)[] outputs) -> ()"
)


def _replay(
    operation: str,
    backend: int,
    threads: int,
    fields: str,
    inputs: list[Tensor],
    outputs: list[Tensor],
) -> None:
    """`fields` is JSON, in which {} is the next input and [dtype, shape] the next output."""
    next_input, next_output = iter(inputs).__next__, iter(outputs).__next__

    def field(entry: Any) -> Any:
        if isinstance(entry, list):
            return next_output(), entry[0], tuple(entry[1])
        return next_input() if isinstance(entry, dict) else entry

    _native.run(_native.OPERATIONS[operation], backend, threads, *map(field, json.loads(fields)))


_library.impl("call", _replay, "CompositeExplicitAutograd")


def _record(operation: str, backend: int, threads: int, fields: tuple[Any, ...]) -> Any:
    """Allocates in PyTorch's sight, and runs as one operator that writes to those tensors."""
    framework = framework_of(operation, fields[0])
    entries, inputs, outputs = [], [], []
    for field in fields:
        if isinstance(field, tuple):
            given, dtype, shape, *zeroed = field
            allocate = framework.zeros if any(zeroed) else framework.empty
            outputs.append(allocate(fields[0], dtype, shape) if given is None else given)
            field = [dtype, shape]
        elif isinstance(field, Tensor):
            inputs.append(field)
            field = {}
        entries.append(field)
    torch.ops.fulmen.call(operation, backend, threads, json.dumps(entries), inputs, outputs)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def run_watched(operation: str, backend: int, threads: int, fields: tuple[Any, ...]) -> Any:
    number = _native.OPERATIONS[operation]
    if torch._C._is_tracing():
        raise TypeError(f"{operation}: torch.jit.trace cannot record this call")
    named = dict(zip(_native.field_names(number), fields, strict=True))
    for name, field in named.items():
        array = field[0] if isinstance(field, tuple) else field
        if not isinstance(array, Tensor):
            continue
        if torch._C._functorch.is_functorch_wrapped_tensor(array):
            raise TypeError(f"{name}: got a tensor that a torch.func transform has wrapped")
        if forward_ad.unpack_dual(array).tangent is not None:
            raise NotImplementedError(f"{name}: Fulmen has no forward-mode derivatives")
    if not (
        torch._C._len_torch_dispatch_stack() or torch._ops._len_torch_dispatch_stack_pre_dispatch()
    ):
        return _native.run(number, backend, threads, *fields)
    has_group = any(name.endswith("group") for name in named)
    if has_group and get_proxy_mode():
        raise TypeError(f"{operation}: a traced graph cannot hold a group")
    return _record(operation, backend, threads, fields)
