"""The scale of a whole FP8 tensor."""

from typing import Any

from fulmen._core.arguments import is_number, positive
from fulmen._core.dtypes import F32
from fulmen._core.frameworks import framework_of


def one_scale(name: str, scale: Any, beside: object, beside_name: str = "q") -> Any:
    """C takes an array on the device, not a number."""
    if is_number(scale):
        array = framework_of(beside_name, beside).empty(beside, F32, (1,))
        array[...] = positive(name, scale)
        return array
    return scale
