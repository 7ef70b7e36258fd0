"""What `torch.export` must know before it traces or loads a program that uses Fulmen."""

import json
from collections.abc import Iterable
from typing import Any

from torch.utils import _pytree as pytree

import fulmen._core.operators  # noqa: F401  (a stored program names them)
from fulmen._operand import Operand

_ARRAYS = ("values", "scales", "global_scale", "zero_points")
_FORMAT = ("block", "layout", "packed_size")


def _flatten_with_keys(x: Operand[Any]) -> tuple[list[Any], Any]:
    is_plain = x.global_scale is None and x.zero_points is None
    names = _ARRAYS[:2] if is_plain else _ARRAYS  # as stored programs have them
    arrays = [(pytree.GetAttrKey(name), getattr(x, name)) for name in names]
    return arrays, tuple(getattr(x, name) for name in _FORMAT)


def _flatten(x: Operand[Any]) -> tuple[list[Any], Any]:
    arrays, format = _flatten_with_keys(x)
    return [array for _, array in arrays], format


def _unflatten(arrays: Iterable[Any], format: Any) -> Operand[Any]:
    """Without the constructor's checks, since PyTorch also builds trees of what are no arrays."""
    x = object.__new__(Operand)
    for name, value in (*zip(_ARRAYS, arrays, strict=False), *zip(_FORMAT, format, strict=True)):
        object.__setattr__(x, name, value)
    return x


def _load_format(text: str) -> Any:
    return tuple(tuple(part) if isinstance(part, list) else part for part in json.loads(text))


def register() -> None:
    pytree.register_pytree_node(
        Operand,
        _flatten,
        _unflatten,
        serialized_type_name="fulmen.Operand",
        to_dumpable_context=json.dumps,
        from_dumpable_context=_load_format,
        flatten_with_keys_fn=_flatten_with_keys,
    )
