"""Pooling tokens into entries; include/fulmen/compress.h is the contract."""

from fulmen._core.arguments import integer, positive, shape_of
from fulmen._core.call import call
from fulmen._core.dtypes import F32
from fulmen._core.frameworks import Array, Shape, dtype_of
from fulmen._ops.kv_cache.formats import KvFormat, kv_format_number, written_field


def _entries_shape(x: object, bias: object, ratio: int, overlap: bool) -> Shape:
    """Of a whole sequence. Any will do for inputs that the extension is going to refuse."""
    tokens, width = (*shape_of(x), 0, 0)[:2]
    ratio = ratio or (*shape_of(bias), 1)[0]
    return tokens // max(ratio, 1), width // 2 if overlap else width


def compress(
    x: Array,
    gate: Array | None = None,
    bias: Array | None = None,
    *,
    ratio: int | None = None,
    overlap: bool = False,
    normalize: bool = True,
    norm_weight: Array | None = None,
    epsilon: float = 1e-6,
    cos: Array | None = None,
    sin: Array | None = None,
    positions: Array | None = None,
    sequences: Array | None = None,
    state: Array | None = None,
    slots: Array | None = None,
    out: Array | None = None,
    format: KvFormat | None = None,
    backend: str = "auto",
    threads: int | None = None,
) -> Array:
    """Pools every `ratio` tokens into an entry of D elements, then applies RMSNorm and RoPE.

    Each channel of x is weighted by a softmax of gate + bias over the window. Without `out`, x is
    one whole sequence, and the result is float32 [T // ratio, D]. With it, a token that ends a
    window writes its slot and nothing else changes; any T may then be B, n instead.

    Args:
        x, gate: float [T, C], of one dtype. A sequence's tokens are neighbouring rows at
            consecutive positions. With `ratio=1` the gate may be None.
        bias: float [ratio, C]; 0 if None, and then `ratio` is needed.
        overlap: C is 2 D, not D, and an entry pools the second half of its own window's columns
            with the first half of the previous window's, as in CSA and its indexer.
        normalize: divide by the root mean square, which the k-pool does not.
        norm_weight: float [D].
        cos, sin: float [P, R / 2]. The row of a window's first position rotates the entry's last
            R elements, in neighbouring pairs. An entry whose row they lack becomes NaN.
        positions: int [T]; negative for padding. If None, every sequence starts at 0.
        sequences: int [T], each token's row of `state`. If None, each sequence has T / B
            consecutive tokens.
        state: [B, ring, 2 C] of x's dtype, which carries unfinished windows from call to call and
            needs no clearing. `ring` is at least the ratio, or twice that with `overlap`.
        slots: int [T], from `recent_slots`. If None, entry e of the one sequence goes to slot e.
        out: float32 [S, D], or a cache of `kv_cache_shape` in any format but "e4m3".
        format: of that cache. Rows of 528 and 288 bytes need it.
    """
    ratio = 0 if ratio is None else integer("ratio", ratio, 1)
    if out is not None:
        entries = written_field("out", out)
    elif positions is None and slots is None and len(shape_of(x)) <= 2:
        entries = (None, F32, _entries_shape(x, bias, ratio, overlap))
    else:  # some rows of a new array would go unwritten
        raise ValueError("out: expected an array, since there are positions, slots or a batch")
    carried = None if state is None else (state, dtype_of("state", state), shape_of(state))
    inputs = (x, gate, bias, norm_weight, cos, sin, positions, sequences, slots)
    options = (
        positive("epsilon", epsilon),
        bool(overlap),
        kv_format_number("format", format),
        ratio,
        not normalize,
    )
    written = call("compress", backend, threads, *inputs, *options, carried, entries)
    if out is not None:
        return out
    result: Array = written if state is None else written[1]
    return result
