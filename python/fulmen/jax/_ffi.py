"""Turns a call of one of Fulmen's functions into a call of python/native/xla.c."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from fulmen import _native
from fulmen._core import dtypes
from fulmen._core.call import intercept

TARGET = "fulmen"

if not _native.XLA_HANDLERS:
    raise ImportError("this build of Fulmen has no JAX support: build it with jaxlib installed")
for _platform, _handler in _native.XLA_HANDLERS.items():
    jax.ffi.register_ffi_target(TARGET, _handler, platform=_platform)


def _stand_in(array: jax.Array, batch_rank: int) -> NDArray[Any]:
    """One element of the batch, for checks that read no memory."""
    shape = array.shape[batch_rank:]
    strides = [array.dtype.itemsize * int(np.prod(shape[d + 1 :])) for d in range(len(shape))]
    return np.lib.stride_tricks.as_strided(
        np.empty(1, array.dtype.name).view(f"V{array.dtype.itemsize}"), shape, strides
    ).view(array.dtype.name)


def ffi_call(
    function: Callable[..., object], arrays: Mapping[str, jax.Array | None], **options: object
) -> tuple[jax.Array, ...]:
    """`function(**arrays, **options)` on each element of the batch, which is the dimensions that
    `q` has before its last three. Bad arguments are refused while tracing."""
    given = {name: array for name, array in arrays.items() if array is not None}
    batch = given["q"].shape[:-3]
    for name, array in given.items():
        if array.shape[: len(batch)] != batch:
            raise ValueError(f"{name}: expected q's batch dimensions {batch}, got {array.shape}")
    stand_ins = {name: _stand_in(array, len(batch)) for name, array in given.items()}
    operation, fields = intercept(function, **stand_ins, **options)

    by_identity = {id(stand_ins[name]): array for name, array in given.items()}
    inputs: list[jax.Array] = []
    outputs: list[jax.ShapeDtypeStruct] = []
    attributes: dict[str, Any] = {}
    for name, value in fields.items():
        if isinstance(value, np.ndarray):
            if id(value) not in by_identity:
                raise TypeError(f"{name}: expected a dtype and shape that need no copy")
            attributes[name] = np.int64(len(inputs))
            inputs.append(by_identity[id(value)])
        elif isinstance(value, tuple):
            attributes[name] = np.int64(len(outputs))
            outputs.append(jax.ShapeDtypeStruct(batch + value[2], dtypes.NAMES[value[1]]))
        elif value is not None:
            attributes[name] = np.float64(value) if isinstance(value, float) else np.int64(value)
    call = jax.ffi.ffi_call(TARGET, outputs, vmap_method="expand_dims")
    first_rank = np.int64(inputs[0].ndim - len(batch))
    return tuple(call(*inputs, operation=operation, first_rank=first_rank, **attributes))
