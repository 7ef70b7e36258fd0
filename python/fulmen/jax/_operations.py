"""The operations and their gradients."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import fulmen
from fulmen.jax._ffi import ffi_call

Arrays = dict[str, Array | None]


def _array(x: Any) -> Array:
    """JAX would wrap NumPy's int64 around."""
    if isinstance(x, np.ndarray) and x.dtype == np.int64:
        x = x.clip(-(2**31), 2**31 - 1)
    return jnp.asarray(x)


def _arrays(batch: tuple[int, ...], **named: Any) -> Arrays:
    """Vectors serve the whole batch."""
    arrays = {name: None if x is None else _array(x) for name, x in named.items()}
    return {
        name: jnp.broadcast_to(x, (*batch, len(x))) if x is not None and x.ndim == 1 else x
        for name, x in arrays.items()
    }


def _batch(q: Array) -> tuple[int, ...]:
    return jnp.shape(q)[:-3]


def _widened(x: Any) -> Any:
    """A small input as float32, in which its gradient is then found."""
    is_narrow = x is not None and jnp.result_type(x) in (jnp.bfloat16, jnp.float16)
    return jnp.asarray(x, jnp.float32) if is_narrow else x


def _gradients(of: Arrays, **given: Array | None) -> tuple[Arrays]:
    return ({name: given.get(name) for name in of},)


def _has_scales(arrays: Arrays) -> bool:
    return arrays["q_scale"] is not None or arrays["k_scale"] is not None


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _scores(arrays: Arrays, deterministic: bool) -> Array:
    listed = arrays["indices"] is not None
    if listed and _has_scales(arrays):
        raise ValueError("indices: expected None, since q_scale or k_scale is given")
    return ffi_call(fulmen.indexer_selected if listed else fulmen.indexer_scores, arrays)[0]


def _scores_backward(deterministic: bool, arrays: Arrays, grad_scores: Array) -> tuple[Arrays]:
    if _has_scales(arrays):
        raise NotImplementedError("Fulmen has no derivative of scores with q_scale or k_scale")
    given = arrays | {"grad_scores": grad_scores}
    q, k, weights = ffi_call(fulmen.indexer_backward, given, deterministic=deterministic)
    return _gradients(arrays, q=q, k=k, weights=weights)


_scores.defvjp(lambda arrays, flag: (_scores(arrays, flag), arrays), _scores_backward)


def indexer_scores(
    q: Array,
    k: Array,
    weights: Array,
    *,
    q_scale: Array | None = None,
    k_scale: Array | None = None,
    starts: Array | None = None,
    ends: Array | None = None,
    indices: Array | None = None,
    deterministic: bool = False,
) -> Array:
    """`fulmen.indexer_scores`, or with `indices` `fulmen.indexer_selected`, with gradients.

    Args:
        deterministic: as in `fulmen.indexer_backward`.
    """
    keys = {"starts": starts, "ends": ends, "indices": indices}
    arrays = _arrays(_batch(q), q=q, k=k, weights=weights, q_scale=q_scale, k_scale=k_scale, **keys)
    return _scores(arrays, deterministic)


def select_keys(
    q: Array,
    k: Array,
    weights: Array,
    topk: int,
    *,
    q_scale: Array | None = None,
    k_scale: Array | None = None,
    starts: Array | None = None,
    ends: Array | None = None,
    sorted: bool = True,
    relative: bool = False,
) -> Array:
    """`fulmen.indexer_topk`: int32 [T, topk] by descending score, then -1."""
    optional = {"q_scale": q_scale, "k_scale": k_scale, "starts": starts, "ends": ends}
    arrays = jax.lax.stop_gradient(_arrays(_batch(q), q=q, k=k, weights=weights, **optional))
    return ffi_call(fulmen.indexer_topk, arrays, topk=topk, sorted=sorted, relative=relative)[0]


class _Options(NamedTuple):
    scale: float
    value_dim: int
    batch_invariant: bool
    fp8_probabilities: bool
    deterministic: bool


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _attention(arrays: Arrays, options: _Options) -> tuple[Array, Array]:
    out, lse = ffi_call(
        fulmen.sparse_attention,
        arrays,
        scale=options.scale,
        value_dim=options.value_dim,
        batch_invariant=options.batch_invariant,
        fp8_probabilities=options.fp8_probabilities,
    )
    return out, lse


def _attention_forward(arrays: Arrays, options: _Options) -> tuple[tuple[Array, Array], Any]:
    results = _attention(arrays, options)
    return results, (arrays, results)


def _attention_backward(options: _Options, saved: Any, grads: tuple[Array, Array]) -> tuple[Arrays]:
    arrays, (output, lse) = saved
    if arrays["extra_kv"] is not None:
        raise NotImplementedError("Fulmen has no derivative of attention with extra_kv")
    if arrays["q"].dtype == jnp.float8_e4m3fn:
        raise NotImplementedError("Fulmen has no derivative of attention in FP8")
    kv = arrays["kv"]
    q, rows, *sink = ffi_call(
        fulmen.sparse_attention_backward,
        arrays
        | {"kv": jax.lax.collapse(kv, len(_batch(output)), kv.ndim - 1)}
        | {"output": output, "lse": lse, "grad_output": grads[0], "grad_lse": grads[1]},
        scale=options.scale,
        deterministic=options.deterministic,
    )
    return _gradients(arrays, q=q, kv=rows.reshape(kv.shape), sink=sink[0] if sink else None)


_attention.defvjp(_attention_forward, _attention_backward)


def _strays(kv: Any, indices: Any, lengths: Any) -> Any:
    """Which queries of a batch list an index past their sequence's keys."""
    if kv is None:
        return False
    past = indices >= math.prod(kv.shape[indices.ndim - 2 : -1])
    if lengths is not None:
        past &= jnp.arange(past.shape[-1]) < lengths[..., None]
    return past.any(-1)


def _one_sequence(arrays: Arrays, queries: tuple[int, ...]) -> Arrays:
    """With one dimension for the queries, in whatever has theirs."""

    def merged(name: str, x: Array | None) -> Array | None:
        if x is None or name in ("kv", "extra_kv", "sink") or x.shape[: len(queries)] != queries:
            return x
        return jax.lax.collapse(x, 0, len(queries))

    return {name: merged(name, x) for name, x in arrays.items()}


def sparse_attention(
    q: Array,
    kv: Array,
    indices: Array,
    *,
    scale: float,
    value_dim: int = 512,
    sink: Array | None = None,
    lengths: Array | None = None,
    extra_kv: Array | None = None,
    extra_indices: Array | None = None,
    extra_lengths: Array | None = None,
    q_scale: Array | None = None,
    kv_scale: Array | None = None,
    batch_invariant: bool = False,
    fp8_probabilities: bool = False,
    paged: bool = False,
    deterministic: bool = False,
) -> tuple[Array, Array]:
    """`fulmen.sparse_attention`, with gradients if q and kv are bfloat16 and there is no extra_kv.

    Returns (out, lse). In a batch, each sequence has its own kv, and an index past its keys makes
    the query's results NaN: it may have been meant as a slot of a cache.

    Args:
        paged: kv is one cache for all of q [B, next_n, H, D], as `fulmen.sparse_attention` has it.
        deterministic: as in `fulmen.sparse_attention_backward`.
    """
    batch, queries = () if paged else _batch(q), jnp.shape(q)[:-2]
    lists = {"kv": kv, "indices": indices, "lengths": lengths}
    extra = {"extra_kv": extra_kv, "extra_indices": extra_indices, "extra_lengths": extra_lengths}
    scales = {"q_scale": q_scale, "kv_scale": kv_scale}
    arrays = _arrays(batch, q=q, sink=_widened(sink), **lists, **extra, **scales)
    for name in ("kv", "extra_kv"):
        if (cache := arrays[name]) is not None and cache.shape[len(batch) + 2 : -1] == (1,):
            arrays[name] = cache.squeeze(-2)
    options = _Options(scale, value_dim, batch_invariant, fp8_probabilities, deterministic)
    if paged:
        out, lse = _attention(_one_sequence(arrays, queries), options)
        return out.reshape(queries + out.shape[1:]), lse.reshape(queries + lse.shape[1:])
    out, lse = _attention(arrays, options)
    if not batch:
        return out, lse
    strays = _strays(*map(arrays.get, lists)) | _strays(*map(arrays.get, extra))
    factor = jnp.where(strays, jnp.nan, 1)[..., None]
    return out * factor[..., None].astype(out.dtype), lse * factor.astype(lse.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _loss(arrays: Arrays, scale: float, deterministic: bool) -> Array:
    (losses,) = ffi_call(fulmen.indexer_loss, arrays | {"grad_loss": None}, attention_scale=scale)
    return jnp.sum(arrays["grad_loss"] * losses)  # type: ignore[operator]


def _loss_forward(arrays: Arrays, scale: float, deterministic: bool) -> tuple[Array, Any]:
    losses, q, k, weights = ffi_call(
        fulmen.indexer_loss_gradients, arrays, attention_scale=scale, deterministic=deterministic
    )
    found = _gradients(arrays, q=q, k=k, weights=weights, grad_loss=losses)
    return jnp.sum(arrays["grad_loss"] * losses), found  # type: ignore[operator]


def _loss_backward(scale: float, deterministic: bool, found: Any, factor: Array) -> Any:
    return jax.tree.map(lambda gradient: (factor * gradient).astype(gradient.dtype), found)


_loss.defvjp(_loss_forward, _loss_backward)


def indexer_loss(
    q: Array,
    k: Array,
    weights: Array,
    attention_q: Array,
    attention_k: Array,
    attention_lse: Array,
    *,
    attention_scale: float,
    starts: Array | None = None,
    ends: Array | None = None,
    indices: Array | None = None,
    query_weights: Array | None = None,
    deterministic: bool = False,
) -> Array:
    """The mean of `fulmen.indexer_loss` over all queries. The main attention gets no gradient.

    Args:
        query_weights: float [T], for a weighted sum in place of the mean.
    """
    queries = jnp.shape(q)[:-2]
    if query_weights is None:
        query_weights = jnp.full(queries, 1 / max(math.prod(queries), 1), jnp.float32)
    if jnp.shape(query_weights) not in (queries, queries[-1:]):
        raise ValueError(f"query_weights: expected shape {queries}, got {jnp.shape(query_weights)}")
    arrays = _arrays(
        _batch(q),
        q=q,
        k=k,
        weights=_widened(weights),
        attention_q=attention_q,
        attention_k=attention_k,
        attention_lse=attention_lse,
        starts=starts,
        ends=ends,
        indices=indices,
        grad_loss=_widened(query_weights),
    )
    return _loss(arrays, attention_scale, deterministic)
