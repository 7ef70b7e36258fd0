"""Rounds in which ranks exchange rows; include/fulmen/exchange.h is the contract."""

from __future__ import annotations  # PyTorch 2.10 cannot compile a generic one on a closure

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from fulmen._core.arguments import integer, shape_of, split_out
from fulmen._core.dtypes import BF16, F16, F32, I32, NAMES
from fulmen._core.frameworks import Array, Shape, dtype_of, framework_of
from fulmen._operand import FP8_ACTIVATIONS, Operand, as_operand
from fulmen._ops.exchange.group import COUNT, RECEIVE, SEND, Group, capacity_of, exchange
from fulmen._ops.moe.layer import token_encoding

Result = TypeVar("Result")
_Fields = tuple[object, ...]


class Round(Generic[Result]):
    """An exchange that this rank has sent. Its group takes no other until `receive`.

    Other work may run in between, if it leaves the ids, weights and addend as they are.
    """

    def __init__(self, receive: Callable[[Any], Result]) -> None:
        self._receive: Callable[[Any], Result] | None = receive

    def _check_open(self) -> Callable[[Any], Result]:
        if self._receive is None:
            raise ValueError("this round has been received already")
        return self._receive

    def receive(self, out: Any = None) -> Result:
        """Waits for the peers' rows, on a GPU in the stream. If it refuses `out`, call it again."""
        result = self._check_open()(out)
        self._receive = None
        return result


@dataclass(frozen=True, eq=False)
class Dispatched(Generic[Array]):
    """What `moe_dispatch` brought to this rank's G experts, and what `moe_combine` needs of it.

    Attributes:
        tokens: [M, D], or [G, M, D] in low-latency mode; an Operand if x is one or is quantized.
        group_counts: int32 [G], each expert's rows, without padding.
        group_ends: int32 [G], where each expert's rows end; None in low-latency mode.
        rows: int32 [R, C, k], the row here of each choice of each rank's tokens, or -1.
        row_weights: float32 [R, C, k], those choices' weights, if the combine is to pre-reduce.
        ids, weights, prereduce: as they were given to the dispatch.
        ticket: int32 [1], by which a combine knows that all ranks mean the same dispatch.
    """

    tokens: Any
    group_counts: Array
    group_ends: Array | None
    rows: Array
    row_weights: Array | None
    ids: Array
    weights: Array | None
    prereduce: bool
    ticket: Array | None = None


class _Rows:
    """The rows that a call sends, and the form in which they arrive."""

    def __init__(self, x: Any, quantize: bool = False) -> None:
        source: Operand[Any] = as_operand("x", x)
        self.fields = source.values, source.scales
        self._dtype = dtype_of("x", source.values)
        if quantize and (source is x or self._dtype not in (BF16, F16)):
            raise ValueError("quantize: expected False, since x is no bfloat16 or float16 array")
        self._encoding = token_encoding(x) if source is x else FP8_ACTIVATIONS if quantize else None
        self._width = shape_of(x)[-1:]

    def outputs(self, out: Any, leading: Shape, zeroed: bool = True) -> tuple[object, object]:
        shape = leading + self._width
        if self._encoding:
            return self._encoding.output_fields(out, shape, zeroed)
        if out is not None and dtype_of("out", out) != self._dtype:
            raise ValueError(f"out: expected x's dtype, {NAMES[self._dtype]}, got {out.dtype}")
        return (out, self._dtype, shape, zeroed), None

    def result(self, out: Any, written: tuple[Any, ...]) -> Any:
        return self._encoding.result(out, *written[:2]) if self._encoding else written[0]


def _room(max_rows: int | None, out: object) -> int | None:
    """M, if the caller has said."""
    shape = shape_of(out)
    return shape[-2] if max_rows is None and len(shape) > 1 else max_rows


def all_to_all(
    group: Group,
    x: Operand[Array] | Array,
    counts: Array,
    *,
    capacity: int | None = None,
    max_rows: int | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Round[tuple[Any, Array]]:
    """Sends rows that are already in order: the first counts[0].sum() to rank 0, and so on.

    The round gives (rows, counts): [M, D] with rank 0's run first and no gaps, and [R, n] with each
    rank's counts for this one. So the same call on those sends every row back. Later rows are zero
    in a new result, and left as they were in `out`.

    Args:
        x: [T, D] of any dtype, or an Operand with float32 or ue8m0 scales for blocks of one row.
        counts: int [R, n], such as the rows for each expert.
        capacity: C, the longest run, the same on every rank; the group's max_tokens if None.
        max_rows: M. If None, that of `out`, or else R * C, which is always enough.
    """
    capacity = capacity_of(group, capacity)
    max_rows = None if max_rows is None else integer("max_rows", max_rows, 0)
    sent: _Rows = _Rows(x)
    inputs: _Fields = (*sent.fields, counts, capacity)
    phase = partial(exchange, group, "all_to_all", backend, threads)
    phase(SEND, *inputs, None, None, None)

    def receive(out: object) -> tuple[Any, Any]:
        given, given_counts = split_out(out, "rows", "counts")
        room = _room(max_rows, given)
        outputs = sent.outputs(given, (group.ranks * capacity if room is None else room,))
        written = phase(RECEIVE, *inputs, *outputs, (given_counts, I32, shape_of(counts)))
        return sent.result(given, written), written[-1]

    return Round(receive)


def moe_dispatch(
    group: Group,
    x: Operand[Array] | Array,
    ids: Array,
    weights: Array | None = None,
    *,
    low_latency: bool = False,
    quantize: bool = False,
    power_of_two: bool = False,
    alignment: int = 1,
    scatter: Array | None = None,
    prereduce: bool = False,
    capacity: int | None = None,
    max_rows: int | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Round[Dispatched[Array]]:
    """Sends each token once to each rank that serves one of its choices.

    The round gives a `Dispatched`, and its `out` is that one's `tokens`. Each choice gets a row, in
    the order of expert, source rank, token and choice. A row that no choice has is zero in a new
    result, and left as it was in `out`.

    Args:
        x: [T, D] of any dtype, or an Operand with float32 or ue8m0 scales for blocks of one row.
        ids: int [T, k]. One that names no expert, such as -1, goes nowhere.
        weights: float [T, k], which `moe_combine` applies; 1 if None.
        low_latency: give each expert M rows of its own, for `gemm`'s group_counts. Otherwise one
            expert's rows follow another's, for its group_ends.
        quantize: send a 16-bit x as FP8, with a float32 scale for each 128 elements.
        power_of_two: round those scales up to powers of two.
        alignment: in normal mode, pad each expert's rows to a multiple of this.
        scatter: int [T, k], the row that each choice gets instead. No two may be the same.
        prereduce: have each rank sum its own terms of a token before the combine sends them. Fewer
            bytes travel, but the bits then depend on the number of ranks.
        capacity: C, the most tokens on any rank, the same on each; the group's max_tokens if None.
        max_rows: M. If None, that of `out`, or else R * C for low latency. In normal mode it is
            then exact, for which the host waits for the counts, and no graph can capture that.
    """
    capacity = capacity_of(group, capacity)
    max_rows = None if max_rows is None else integer("max_rows", max_rows, 0)
    alignment = integer("alignment", alignment, 1, 1 if low_latency else 2**30)
    _check_weights(weights, ids)
    sent: _Rows = _Rows(x, quantize)
    carried = weights if prereduce else None
    options: _Fields = capacity, alignment, bool(quantize), bool(power_of_two)
    inputs: _Fields = (*sent.fields, ids, carried, scatter, *options)
    phase = partial(exchange, group, "moe_dispatch", backend, threads)
    phase(SEND, *inputs, *[None] * 7)

    def receive(out: object) -> Dispatched[Array]:
        experts: Shape = (group.local_experts,)
        counts: _Fields = (None, I32, experts)
        room, gaps = _room(max_rows, out), True
        if low_latency:
            leading = (*experts, group.ranks * capacity if room is None else room)
        elif room is None:
            ends: Any = phase(COUNT, *inputs, *[None] * 5, counts, counts)[-1]
            group.check()  # unlike PyTorch's wait, this one is bounded under NCCL
            leading = (int(ends[-1]),)
            gaps = alignment > 1 or scatter is not None
        else:
            leading = (room,)
        choices = (group.ranks, capacity, shape_of(ids)[-1])
        written: Any = phase(
            RECEIVE,
            *inputs,
            *sent.outputs(out, leading, gaps),
            None if carried is None else (None, F32, choices),
            (None, I32, (1,)),
            (None, I32, choices),
            counts,
            None if low_latency else counts,
        )
        # The extension leaves out the outputs that were not wanted.
        last: Any = (*written, None) if low_latency else written
        return Dispatched(
            tokens=sent.result(out, written),
            row_weights=None if carried is None else last[-5],
            ticket=last[-4],
            rows=last[-3],
            group_counts=last[-2],
            group_ends=last[-1],
            ids=ids,
            weights=weights,
            prereduce=bool(prereduce),
        )

    return Round(receive)


def _check_weights(weights: Any, ids: object) -> None:
    """C would not see them until the combine."""
    if weights is None:
        return
    dtype = framework_of("weights", weights).numbers.get(weights.dtype)
    if dtype not in (F32, BF16, F16) or shape_of(weights) != shape_of(ids):
        got = f"{weights.dtype} {shape_of(weights)}"
        raise ValueError(f"weights: expected floats of shape {shape_of(ids)} like ids, got {got}")


def moe_combine(
    group: Group,
    x: Array,
    dispatched: Dispatched[Array],
    *,
    addend: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Round[Array]:
    """Sends each row back to its token.

    The round gives each token's weighted sum of its rows, [T, D] of x's dtype unless `out` is given
    in another. Sums are in float32, in the order of the choices.

    Args:
        x: float, the experts' results for `dispatched.tokens`, row for row.
        dispatched: from any earlier dispatch, the same on every rank, with its ids unchanged.
        addend: float [T, D], such as the shared expert's output.
    """
    capacity_of(group, None)
    if not isinstance(dispatched, Dispatched):
        raise TypeError(f"dispatched: expected a Dispatched, got {type(dispatched).__name__}")
    leading = shape_of(dispatched.tokens)[:-1]
    dtype = dtype_of("x", x)
    if shape_of(x)[:-1] != leading:
        sizes = ", ".join(map(str, leading))
        raise ValueError(f"x: expected shape ({sizes}, D) like the tokens, got {shape_of(x)}")
    ids, prereduce = dispatched.ids, dispatched.prereduce
    weights = None if prereduce else dispatched.weights
    of_rows: _Fields = (x, dispatched.rows, dispatched.row_weights)
    inputs: _Fields = (*of_rows, ids, weights, addend, dispatched.ticket, prereduce)
    phase = partial(exchange, group, "moe_combine", backend, threads)
    phase(SEND, *inputs, None)
    shape = shape_of(ids)[:1] + shape_of(x)[-1:]
    return Round(lambda out: phase(RECEIVE, *inputs, (out, dtype, shape)))
