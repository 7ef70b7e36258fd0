"""The lightning indexer; include/fulmen/indexer.h is the contract."""

from typing import Any, Literal, overload

from fulmen._core.arguments import integer, shape_of, split_out
from fulmen._core.call import call, is_planning
from fulmen._core.dtypes import BF16, F32, I32, U8
from fulmen._core.frameworks import Array, Shape, dtype_of, framework_of
from fulmen._operand import Operand
from fulmen._ops.kv_cache.formats import FP4_BLOCK
from fulmen._ops.quant import dequantize


def _widened(name: str, x: Any, scale: Any) -> tuple[Any, Any]:
    """In bfloat16, which holds FP4 and FP8 exactly, with what is left of its scale."""
    dtype = dtype_of(name, x)
    if dtype == BF16:
        return x, scale
    if dtype == U8 and scale is None:
        raise ValueError(f"{name}_scale: expected the scales of an FP4 {name}, got none")
    operand: Any = Operand(x, scale, (1, FP4_BLOCK)) if dtype == U8 else Operand(x)
    rest = None if dtype == U8 else scale
    if is_planning():
        return framework_of(name, x).empty(x, BF16, operand.shape), rest
    return dequantize(operand), rest


def _inputs(q: Any, k: Any, weights: Any, q_scale: Any, k_scale: Any) -> tuple[Any, ...]:
    if dtype_of("q", q) == U8 or (k is not None and dtype_of("k", k) == U8):
        (q, q_scale), (k, k_scale) = _widened("q", q, q_scale), _widened("k", k, k_scale)
    return q, k, weights, q_scale, k_scale


def indexer_scores(
    q: Array,
    k: Array,
    weights: Array,
    *,
    q_scale: Array | None = None,
    k_scale: Array | None = None,
    starts: Array | None = None,
    ends: Array | None = None,
    keep_outside: bool = False,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array:
    """Scores S keys for each of T queries, and returns float32 [T, S].

        score[t, s] = k_scale[s] * sum_h weights[t, h] * q_scale[t, h] * max(0, q[t, h] . k[s])

    Args:
        q: float8_e4m3fn or bfloat16 [T, H, D].
        k: q's dtype [S, D]. Either may also be FP4 with its scales, as `indexer_prepare_q` gives
            them, and both are then copied to bfloat16.
        weights: float [T, H].
        q_scale: float [T, H].
        k_scale: float [S].
        starts: int [T], the first key of each query's range.
        ends: int [T], one past its last key.
        keep_outside: leave the scores outside a range unwritten, rather than -inf.
    """
    inputs = (*_inputs(q, k, weights, q_scale, k_scale), starts, ends)
    scores = (out, F32, shape_of(q)[:1] + shape_of(k)[:1])
    result: Array = call("indexer_scores", backend, threads, *inputs, bool(keep_outside), scores)
    return result


@overload
def indexer_topk(
    q: Array,
    k: Array,
    weights: Array,
    topk: int,
    *,
    q_scale: Array | None = None,
    k_scale: Array | None = None,
    starts: Array | None = None,
    ends: Array | None = None,
    candidates: Array | None = None,
    candidate_size: int = 8,
    sorted: bool = False,
    relative: bool = False,
    return_values: Literal[False] = False,
    out: Array | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array: ...


@overload
def indexer_topk(
    q: Array,
    k: Array,
    weights: Array,
    topk: int,
    *,
    q_scale: Array | None = None,
    k_scale: Array | None = None,
    starts: Array | None = None,
    ends: Array | None = None,
    candidates: Array | None = None,
    candidate_size: int = 8,
    sorted: bool = False,
    relative: bool = False,
    return_values: Literal[True],
    out: tuple[Array | None, Array | None] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Array, Array]: ...


def indexer_topk(
    q: Array,
    k: Array,
    weights: Array,
    topk: int,
    *,
    q_scale: Array | None = None,
    k_scale: Array | None = None,
    starts: Array | None = None,
    ends: Array | None = None,
    candidates: Array | None = None,
    candidate_size: int = 8,
    sorted: bool = False,
    relative: bool = False,
    return_values: bool = False,
    out: object = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Any:
    """Selects each query's `topk` best keys, exactly, without storing the T x S scores.

    Returns int32 [T, topk] positions in k, ascending, then -1 where a range has too few keys.
    A tie goes to the lower position. The arrays are those of `indexer_scores`.

    Args:
        candidates: int [T, n], as from `topk_blocks`. Only these blocks of `candidate_size` keys,
            which count from the query's start, are read. They may come in any order, a duplicate
            counts once, and -1 is padding. FP4 keys are then read in place, and scored as
            `paged_indexer_scores` does.
        sorted: order a row by descending score.
        relative: count positions from the query's start.
        return_values: return (values, indices), with the float32 scores padded by -inf.
    """
    inputs = (q, k, weights, q_scale, k_scale)
    if candidates is None or dtype_of("k", k) != U8:
        inputs = _inputs(*inputs)
    outputs = selection_fields(shape_of(q)[:1], topk, return_values, out)
    options = (bool(sorted), bool(relative), *candidate_fields(candidates, candidate_size))
    return call("indexer_topk", backend, threads, *inputs, starts, ends, *options, *outputs, None)


def indexer_topk_and_blocks(
    q: Array,
    k: Array,
    weights: Array,
    topk: int,
    blocks: int,
    *,
    q_scale: Array | None = None,
    k_scale: Array | None = None,
    starts: Array | None = None,
    ends: Array | None = None,
    candidate_size: int = 8,
    relative: bool = False,
    out: tuple[Array | None, Array | None] | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Array, Array]:
    """Returns `indexer_topk`'s indices, and int32 [T, blocks]: the `candidates` of later layers.

    Those are what `topk_blocks` gives of the same scores, which are computed once.
    """
    inputs = (*_inputs(q, k, weights, q_scale, k_scale), starts, ends)
    fields = choice_fields(shape_of(q)[:1], topk, blocks, candidate_size, out)
    indices, chosen = call(
        "indexer_topk", backend, threads, *inputs, False, bool(relative), *fields
    )
    return indices, chosen


def choice_fields(
    queries: Shape, topk: int, blocks: int, size: int, out: object
) -> tuple[object, ...]:
    """From `candidates` on, the fields of a top-k that chooses blocks."""
    indices, chosen = split_out(out, "indices", "blocks")
    selection = selection_fields(queries, topk, False, indices)
    shape = (*queries, integer("blocks", blocks, 0))
    return None, integer("candidate_size", size, 1), *selection, (chosen, I32, shape)


def candidate_fields(candidates: object, size: int) -> tuple[object, int]:
    return candidates, 0 if candidates is None else integer("candidate_size", size, 1)


def selection_fields(
    queries: Shape, topk: int, return_values: bool, out: object
) -> tuple[object, object]:
    """The values and the indices of an indexer's top-k, as `call` takes them."""
    shape = (*queries, integer("topk", topk, 0))
    if not return_values:
        return None, (out, I32, shape)
    values, indices = split_out(out, "values", "indices")
    return (values, F32, shape), (indices, I32, shape)
