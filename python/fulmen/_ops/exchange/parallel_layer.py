"""The expert-parallel layer; `fm_moe_parallel_layer` in include/fulmen/exchange.h is the
contract."""

from collections.abc import Callable
from typing import Any, Literal

from fulmen._core.arguments import integer
from fulmen._core.frameworks import Array
from fulmen._operand import Operand
from fulmen._ops.exchange.group import EXPERTS, RECEIVE, SEND, Group, capacity_of, exchange
from fulmen._ops.exchange.rounds import Round
from fulmen._ops.moe.layer import gating_fields, layer_inputs, layer_output


class LayerRound(Round[Array]):
    """A layer whose tokens this rank has sent."""

    def __init__(self, phase: Callable[[int, object], Any]) -> None:
        self._phase, self._left = phase, EXPERTS | RECEIVE
        super().__init__(lambda out: phase(self._left, out))

    def run_experts(self) -> None:
        """Receives the tokens, runs this rank's experts and sends their results, which `receive`
        would otherwise do first. Ranks that share a thread or a stream must all call this."""
        self._check_open()
        if not self._left & EXPERTS:
            raise ValueError("this round's experts have run already")
        self._phase(EXPERTS, None)
        self._left = RECEIVE


def moe_parallel_layer(
    group: Group,
    x: Operand[Array] | Array,
    weights: Array,
    ids: Array,
    gate_up: Operand[Array] | Array,
    down: Operand[Array] | Array,
    *,
    capacity: int | None = None,
    max_rows: int | None = None,
    prereduce: bool = False,
    batch_invariant: bool = False,
    addend: Array | None = None,
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    activations: Literal["e4m3", "bf16", "f16"] | None = None,
    power_of_two: bool = False,
    expected_rows: int | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    interleaved: bool = False,
    backend: str = "auto",
    threads: int | None = None,
) -> LayerRound[Array]:
    """Starts `moe_layer` with its experts spread over the group. The round gives its result.

    `gate_up`, `down` and the biases hold this rank's G experts, and `ids` count all of them. With
    `batch_invariant` and without `prereduce`, a token gets the bits that `moe_layer` gives it with
    all the experts, on any number of ranks. A graph can capture it.

    Args:
        capacity, prereduce: as in `moe_dispatch`.
        max_rows: how many rows this rank's experts have room for. If None, R * C * min(k, G), which
            is always enough if a token's ids are distinct.
        expected_rows: how many rows an expert usually gets; C * k / G if None.
    """
    capacity = capacity_of(group, capacity)
    inputs = layer_inputs(
        (x, weights, ids, gate_up, down),
        (gate_up_bias, down_bias, addend),
        gating_fields(limit, alpha, up_offset, interleaved),
        (activations, power_of_two, 0, expected_rows, batch_invariant),
    )
    room = None if max_rows is None else integer("max_rows", max_rows, 1)
    options = capacity, room, bool(prereduce)

    def phase(phases: int, out: object) -> Any:
        output = layer_output(x, out)
        return exchange(
            group, "moe_parallel_layer", backend, threads, phases, *inputs, output, *options
        )

    phase(SEND, None)
    return LayerRound(phase)
