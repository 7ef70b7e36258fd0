"""Reductions; include/fulmen/reduce.h is the contract."""

from collections.abc import Sequence
from typing import Any

from fulmen._core.arguments import choice, integer, shape_of, split_out
from fulmen._core.call import call
from fulmen._core.dtypes import F32
from fulmen._core.frameworks import Array, Shape, framework_of, reshaped

REDUCTIONS = {name: place for place, name in enumerate(("sum", "mean", "max", "min", "squares"))}


class Reductions:
    """The outputs of some reductions. C has them in its own order, with the reduced axes in."""

    def __init__(self, name: str, wanted: Sequence[str]) -> None:
        if not isinstance(wanted, list | tuple):
            raise TypeError(f"{name}: expected a tuple of names, got {type(wanted).__name__}")
        self._places = [choice(name, one, REDUCTIONS) for one in wanted]
        if len(set(self._places)) < len(self._places):
            raise ValueError(f"{name}: expected each name once, got {wanted}")
        self._name = name

    def fields(self, given: Sequence[object], kept: Shape, shape: Shape) -> list[object]:
        """`shape` is the one that the caller sees, and `kept` is C's."""
        fields: list[object] = [None] * len(REDUCTIONS)
        for place, array in zip(self._places, given, strict=True):
            if array is not None:
                framework = framework_of("out", array)
                if shape_of(array) != shape:
                    raise ValueError(f"out: expected shape {shape}, got {shape_of(array)}")
                array = framework.reshape("out", array, kept)
            fields[place] = (array, F32, kept)
        return fields

    def results(
        self, written: Sequence[Any], given: Sequence[object], shape: Shape
    ) -> tuple[Any, ...]:
        by_place = dict(zip(sorted(self._places), written, strict=True))
        return tuple(
            reshaped(self._name, by_place[place], shape) if array is None else array
            for place, array in zip(self._places, given, strict=True)
        )


def reduce(
    x: Array,
    reductions: Sequence[str],
    *,
    axes: int | Sequence[int] | None = -1,
    keepdims: bool = False,
    out: tuple[Array | None, ...] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Array, ...]:
    """Several reductions in one pass. Returns a float32 array for each, in their order.

    Args:
        x: float.
        reductions: some of "sum", "mean", "max", "min" and "squares", the sum of them.
        axes: None for all.
    """
    outputs, sizes = Reductions("reductions", reductions), shape_of(x)
    if not reductions:
        raise ValueError("reductions: expected at least one, got none")
    rank = max(len(sizes), 1)
    listed = range(rank) if axes is None else axes if isinstance(axes, list | tuple) else [axes]
    chosen = {integer("axes", axis, -rank, rank - 1) % rank for axis in listed}
    if len(chosen) < len(listed):
        raise ValueError(f"axes: expected each axis once, got {axes}")
    kept = tuple(1 if d in chosen else size for d, size in enumerate(sizes))
    shape = kept if keepdims else tuple(size for d, size in enumerate(sizes) if d not in chosen)
    given = split_out(out, *reductions)
    written = call(
        "reduce",
        backend,
        threads,
        x,
        sum(1 << d for d in chosen),
        *outputs.fields(given, kept, shape),
    )
    return outputs.results(written if len(given) > 1 else [written], given, shape)
