"""Checks of the arguments that are not arrays, which C could not name."""

import numbers
import sys
from collections.abc import Mapping
from typing import Any, TypeVar

from fulmen._core.frameworks import Shape

Meaning = TypeVar("Meaning")


def _is_symbolic(value: object) -> bool:
    """A size of a tensor that PyTorch is tracing, or a number computed from one."""
    module = sys.modules.get("torch")
    return module is not None and isinstance(value, (module.SymInt, module.SymFloat))


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) or _is_symbolic(value)


def integer(name: str, value: Any, least: int, most: int = 2**63 - 1) -> int:
    if type(value) is not int:
        if isinstance(value, numbers.Integral) and not isinstance(value, bool):
            value = int(value)
        elif _is_symbolic(value) and hasattr(value, "__index__"):
            most = value  # torch.export would have the caller declare any bound that we asked about
        else:
            raise TypeError(f"{name}: expected an integer, got {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name}: expected at least {least}, got {value}")
    if value > most:
        raise ValueError(f"{name}: expected at most {most}, got {value}")
    return value  # type: ignore[no-any-return]


def real(name: str, value: Any) -> float:
    if type(value) is not float and not is_number(value):
        raise TypeError(f"{name}: expected a number, got {type(value).__name__}")
    return float(value)


def positive(name: str, value: object) -> float:
    """For a field in which C would take 0 to mean its default."""
    number = real(name, value)
    if not number > 0:
        raise ValueError(f"{name}: expected a positive number, got {number}")
    return number


def choice(name: str, value: Any, meanings: Mapping[Any, Meaning]) -> Meaning:
    try:
        return meanings[value]
    except (KeyError, TypeError):
        names = ", ".join(map(str, meanings))
        raise ValueError(f"{name}: expected one of {names}, got {value!r}") from None


def split_out(out: object, *parts: str) -> tuple[object, ...]:
    """The `out` of an operation that returns several arrays."""
    if out is None:
        return (None,) * len(parts)
    if not isinstance(out, tuple) or len(out) != len(parts):
        got = f"one of {len(out)}" if isinstance(out, tuple) else type(out).__name__
        raise TypeError(f"out: expected a tuple ({', '.join(parts)}), got {got}")
    return out


def shape_of(array: Any) -> Shape:
    """Empty for what has no shape: the extension refuses inputs, by name, before outputs."""
    try:
        return tuple(array.shape)
    except (AttributeError, RuntimeError, TypeError):
        return ()
