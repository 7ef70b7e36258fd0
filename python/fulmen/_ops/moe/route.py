"""Choosing each token's experts; include/fulmen/moe.h is the contract."""

from typing import Literal

from fulmen._core.arguments import choice, integer, positive, shape_of, split_out
from fulmen._core.call import call
from fulmen._core.dtypes import F32, I32
from fulmen._core.frameworks import Array

_SCORES = {"sigmoid": 0, "sqrtsoftplus": 1, "softmax": 2}


def moe_route(
    logits: Array,
    topk: int,
    *,
    score: Literal["sigmoid", "sqrtsoftplus", "softmax"] = "sigmoid",
    bias: Array | None = None,
    groups: int = 1,
    keep_groups: int = 1,
    scale: float = 1.0,
    normalize: bool = True,
    table: Array | None = None,
    tokens: Array | None = None,
    out: tuple[Array | None, Array | None] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Array, Array]:
    """Chooses each token's `topk` distinct experts, best first, and weighs them by their scores.

    Returns (weights, ids): float32 and int32 [T, topk]. Any T may be B, n instead.

    Args:
        logits: float [T, E].
        score: DeepSeek-V3's and GLM-5's, DeepSeek-V4's, or gpt-oss's.
        bias: float [E], added to the scores for the choice but not for the weights.
        groups, keep_groups: the experts form `groups` equal runs, of which only the best
            `keep_groups` compete. A run counts its best two with a bias, and otherwise its best.
        scale: multiplies the weights.
        normalize: divide a token's weights by their sum first.
        table, tokens: int [V, topk] and [T]; token t takes table[tokens[t]] without any ranking.
            An id or a token out of range gives the id -1 and the weight 0.
    """
    given_weights, given_ids = split_out(out, "weights", "ids")
    shape = (*shape_of(logits)[:-1], integer("topk", topk, 0))
    inputs = (
        logits,
        bias,
        table,
        tokens,
        choice("score", score, _SCORES),
        integer("groups", groups, 1),
        integer("keep_groups", keep_groups, 1),
        not normalize,
        positive("scale", scale),
    )
    outputs = (given_weights, F32, shape), (given_ids, I32, shape)
    result: tuple[Array, Array] = call("moe_route", backend, threads, *inputs, *outputs)
    return result
