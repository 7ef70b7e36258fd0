"""Each row of python/native/operations.c as a PyTorch operator, `fulmen::fm_<operation>`.

Like its C function, an operator allocates no result, and writes to the outputs that it is given.
"""

import re
from functools import partial
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.functional_tensor import FunctionalTensorMode

from fulmen import _native
from fulmen._core import groups
from fulmen._core.dtypes import F32

# Keywords with defaults, so that a stored graph keeps its meaning when an operation gains a field.
_DECLARATIONS = {
    "input": "Tensor? {name}=None",
    "output": "Tensor(a{place}!)? {name}=None, SymInt[]? {name}view=None",
    "integer": "SymInt? {name}=None",
    "real": "float? {name}=None",
    "text": "str? {name}=None",
    "group": "SymInt? {name}=None, Tensor(a{place}!)? token_=None",
}
_BACKENDS = {number: name for name, number in _native.BACKENDS.items()}

# Every exchange claims to write this, so that a compiler keeps them all, and in order. It is made
# without the dispatcher, since this module may be imported while PyTorch traces.
with torch.inference_mode(False):
    TOKEN = torch.frombuffer(bytearray(4), dtype=torch.int32)

_library = torch.library.Library("fulmen", "FRAGMENT")

# Each field's name in C, its kind, and its keyword in the operator.
Fields = tuple[tuple[str, str, str], ...]


def _keyword(name: str, kind: str) -> str:
    """An output's ends in an underscore: Dynamo has its own rules for one that is called `out`."""
    return "_".join(re.findall(r"\w+", name)) + ("_" if kind == "output" else "")


def _run(operation: str, /, backend: int = 0, threads: int = 0, **given: Any) -> None:
    values: list[Any] = []
    for _, kind, keyword in FIELDS[operation]:
        value = given.get(keyword)
        if kind == "output" and value is not None:
            if view := given.get(f"{keyword}view"):
                value = value.as_strided(view[1::2], view[2::2], value.storage_offset() + view[0])
            value = value, F32, value.shape  # the extension takes a given array's own dtype
        values.append(value)
    if operation in EXCHANGES:
        *values, group, phases = values
        groups.find(group)._call(operation, _BACKENDS[backend], threads or None, phases, *values)
    else:
        _native.run(_native.OPERATIONS[operation], backend, threads, *values)


def _functionalize(mode: Any, operator: Any, types: Any, args: Any, given: dict[str, Any]) -> Any:
    """Passes an output that is a view as its base, with the view's offset, sizes and strides.

    PyTorch would rebuild the view itself, but at the wrong place if the offset is symbolic or the
    base has one too. A cache that is one layer of a pool would then have another layer written.
    """
    rebased = dict(given)
    for keyword, x in given.items():
        if keyword.endswith("_") and x is not None and (base := get_base(x)) is not None:
            axes = [number for axis in zip(x.shape, x.stride(), strict=True) for number in axis]
            rebased[keyword] = base
            rebased[f"{keyword}view"] = [x.storage_offset() - base.storage_offset(), *axes]
    return mode.__torch_dispatch__(operator, types, args, rebased)


def _define(operation: str, fields: Fields) -> Any:
    name = f"fm_{operation}"
    declarations = ", ".join(
        _DECLARATIONS[kind].format(name=keyword, place=place)
        for place, (_, kind, keyword) in enumerate(fields)
    )
    _library.define(
        f"{name}(*, {declarations}, int backend=0, int threads=0) -> ()",
        tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
    )
    _library.impl(name, partial(_run, operation), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fulmen::{name}", lambda **_: None, lib=_library)
    torch.library.register_torch_dispatch(
        f"fulmen::{name}", FunctionalTensorMode, _functionalize, lib=_library
    )
    return getattr(torch.ops.fulmen, name).default


FIELDS: dict[str, Fields] = {
    operation: tuple((name, kind, _keyword(name, kind)) for name, kind in _native.fields(number))
    for operation, number in _native.OPERATIONS.items()
}
EXCHANGES = {name for name, fields in FIELDS.items() if any(f[1] == "group" for f in fields)}
OPERATORS = {operation: _define(operation, fields) for operation, fields in FIELDS.items()}
