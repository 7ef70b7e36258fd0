"""Checks of the arguments that are not arrays, which C could not name."""

import numbers
from typing import Any

from fulmen._frameworks import Shape


def integer(name: str, value: object, least: int, most: int = 2**63 - 1) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name}: expected an integer, got {type(value).__name__}")
        value = int(value)
    if value < least:
        raise ValueError(f"{name}: expected at least {least}, got {value}")
    if value > most:
        raise ValueError(f"{name}: expected at most {most}, got {value}")
    return value


def real(name: str, value: Any) -> float:
    if type(value) is not float and not isinstance(value, numbers.Real):
        raise TypeError(f"{name}: expected a number, got {type(value).__name__}")
    return float(value)


def pair(out: object, parts: str) -> tuple[object, object]:
    """The `out` of an operation that returns two arrays."""
    if out is None:
        return None, None
    if not isinstance(out, tuple) or len(out) != 2:
        raise TypeError(f"out: expected a tuple ({parts}), got {type(out).__name__}")
    return out


def shape_of(array: Any) -> Shape:
    """Empty for what has no shape: the extension refuses inputs, by name, before outputs."""
    try:
        return tuple(array.shape)
    except (AttributeError, RuntimeError, TypeError):
        return ()
