"""What the extension needs from each array library; python/native/arrays.c is the caller."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import ml_dtypes  # noqa: F401  (teaches NumPy the names of bf16 and FP8)
import numpy as np
from numpy.typing import NDArray

from fulmen._core import dtypes
from fulmen._core.dynamo import compiled_as

if TYPE_CHECKING:
    import torch

    Array = TypeVar("Array", NDArray[Any], torch.Tensor)
else:
    Array = TypeVar("Array")

Shape = tuple[int, ...]


class NumPy:
    """NumPy exports no ml_dtypes array through DLPack, so its arrays are described here."""

    exchange_api = None

    def __init__(self) -> None:
        self._dtypes = {number: np.dtype(name) for number, name in dtypes.NAMES.items()}
        self.numbers = {dtype: number for number, dtype in self._dtypes.items()}
        self.numbers[np.dtype(dtypes.UE8M0_NAME)] = dtypes.U8

    def __str__(self) -> str:
        return "NumPy array"

    def describe(
        self, name: str, array: NDArray[Any], written: bool
    ) -> tuple[int, int, Shape, Shape]:
        """The address, dtype, shape and strides in elements."""
        number = self.numbers.get(array.dtype)
        if not array.dtype.isnative:
            raise TypeError(f"{name}: expected the machine's byte order, got dtype {array.dtype}")
        if number is None:
            raise dtypes.unsupported(name, array.dtype)
        if written and not array.flags.writeable:
            raise ValueError(f"{name}: expected a writable output, got a read-only array")
        size = array.itemsize
        if not array.flags.aligned:
            raise ValueError(
                f"{name}: expected an address and strides that are multiples of {size} bytes, "
                f"got address {array.ctypes.data:#x} and strides {array.strides}"
            )
        strides = tuple([stride // size for stride in array.strides])
        return array.ctypes.data, number, array.shape, strides

    def empty(self, like: NDArray[Any], dtype: int, shape: Shape) -> NDArray[Any]:
        return np.empty(shape, self._dtypes[dtype])

    def zeros(self, like: NDArray[Any], dtype: int, shape: Shape) -> NDArray[Any]:
        return np.zeros(shape, self._dtypes[dtype])

    def contiguous(self, array: NDArray[Any]) -> Any:
        return np.ascontiguousarray(array)

    def reshape(self, name: str, array: NDArray[Any], shape: Shape) -> Any:
        return array.reshape(shape)

    def broadcast(self, name: str, array: NDArray[Any], shape: Shape) -> Any:
        return np.broadcast_to(array, shape)

    def view(self, array: NDArray[Any], shape: Shape) -> Any:
        """The same memory in another shape, or None if its strides do not allow that."""
        reshaped = array.reshape(shape)
        return reshaped if not array.size or np.may_share_memory(reshaped, array) else None

    def mark_written(self, array: NDArray[Any]) -> None:
        """NumPy keeps no record of writes."""

    def demands_determinism(self) -> bool:
        return False

    def may_be_watched(self) -> bool:
        return False


class PyTorch:
    """The extension reads tensors through DLPack's C exchange API, and asks here when in doubt."""

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self._dtypes = {n: getattr(self._torch, name) for n, name in dtypes.NAMES.items()}
        self.numbers = {dtype: number for number, dtype in self._dtypes.items()}
        for name in (dtypes.UE8M0_NAME, dtypes.FP4_PAIR_NAME):
            self.numbers[getattr(self._torch, name)] = dtypes.U8
        self.exchange_api = self._torch.Tensor.__dlpack_c_exchange_api__
        self.mark_written = self._torch.autograd.graph.increment_version
        self.demands_determinism = self._torch.are_deterministic_algorithms_enabled
        self._dispatch_modes = self._torch._C._len_torch_dispatch_stack
        self._has_function_mode = self._torch._C._is_torch_function_mode_enabled
        self._transforms = self._torch._C._are_functorch_transforms_active
        self._is_tracing = self._torch._C._is_tracing
        self._forward_ad = self._torch.autograd.forward_ad

    def __str__(self) -> str:
        return "PyTorch tensor"

    def may_be_watched(self) -> Any:
        """By a tracer or a transform, or by forward-mode differentiation."""
        return (
            self._dispatch_modes()
            or self._has_function_mode()
            or self._transforms()
            or self._is_tracing()
            or self._forward_ad._current_level >= 0
        )

    def check(self, name: str, tensor: torch.Tensor) -> None:
        """Refuses a tensor that is more than the numbers in its memory."""
        if tensor.is_neg():
            raise ValueError(f"{name}: got a lazily negated tensor; call resolve_neg() on it")
        self.check_no_gradient(name, tensor)

    def check_no_gradient(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.requires_grad and self._torch.is_grad_enabled():
            raise ValueError(
                f"{name}: got a tensor that requires grad, but this call has no backward; "
                "detach it, or call under torch.no_grad()"
            )

    def refuse(self, name: str, tensor: torch.Tensor) -> NoReturn:
        """Says why the extension could not view a tensor."""
        if tensor.is_nested or tensor.layout != self._torch.strided:
            layout = "a nested one" if tensor.is_nested else f"layout {tensor.layout}"
            raise TypeError(f"{name}: expected a dense tensor, got {layout}")
        if tensor.device.type not in ("cpu", "cuda"):
            raise ValueError(f"{name}: expected a CPU or CUDA tensor, got one on {tensor.device}")
        if tensor.dtype not in self.numbers:
            raise dtypes.unsupported(name, tensor.dtype)
        raise TypeError(f"{name}: got a tensor whose memory is out of reach, as under torch.vmap")

    def refuse_device(
        self, name: str, tensor: torch.Tensor, first_name: str, first: torch.Tensor
    ) -> NoReturn:
        raise ValueError(
            f"{name}: expected a tensor on {first.device} like {first_name}, "
            f"got one on {tensor.device}"
        )

    def empty(self, like: torch.Tensor, dtype: int, shape: Shape) -> Any:
        return self._torch.empty(size=shape, dtype=self._dtypes[dtype], device=like.device)

    def zeros(self, like: torch.Tensor, dtype: int, shape: Shape) -> Any:
        return self._torch.zeros(size=shape, dtype=self._dtypes[dtype], device=like.device)

    def contiguous(self, tensor: torch.Tensor) -> Any:
        return tensor.contiguous()

    def reshape(self, name: str, tensor: torch.Tensor, shape: Shape) -> Any:
        if tensor.layout != self._torch.strided:
            self.refuse(name, tensor)
        return tensor.reshape(shape)

    def broadcast(self, name: str, tensor: torch.Tensor, shape: Shape) -> Any:
        if tensor.is_nested or tensor.layout != self._torch.strided:
            self.refuse(name, tensor)
        return tensor.expand(shape)

    def view(self, tensor: torch.Tensor, shape: Shape) -> Any:
        try:
            return tensor.view(shape)
        except RuntimeError:
            return None


# The extension looks here first, and calls find() for a type that it has not met.
BY_TYPE: dict[type, NumPy | PyTorch] = {np.ndarray: NumPy()}


def find(name: str, array: object) -> NumPy | PyTorch:
    kind = type(array)
    # Whoever holds a tensor has imported PyTorch, so we never have to.
    module = sys.modules.get("torch")
    # A mask or a __torch_dispatch__ means that the memory is not the whole of the array.
    if isinstance(array, np.ndarray) and not isinstance(array, np.ma.MaskedArray):
        return BY_TYPE.setdefault(kind, BY_TYPE[np.ndarray])
    if module and isinstance(array, module.Tensor):
        if not hasattr(kind, "__dlpack_c_exchange_api__"):
            raise TypeError(f"{name}: expected PyTorch 2.10 or later, got {module.__version__}")
        if array.__torch_dispatch__ is module.Tensor.__torch_dispatch__:
            return BY_TYPE.setdefault(kind, BY_TYPE.setdefault(module.Tensor, PyTorch()))
    raise TypeError(f"{name}: expected a plain NumPy array or PyTorch tensor, got {kind.__name__}")


def is_stand_in(array: object) -> bool:
    """For a tensor, while PyTorch traces. It has no memory, so the extension never meets it."""
    module = sys.modules.get("torch._subclasses")
    return module is not None and isinstance(
        array, (module.FakeTensor, module.functional_tensor.FunctionalTensor)
    )


def _traced_framework_of(name: str, array: object) -> Any:
    """Keeps clear of BY_TYPE, whose growth would make Dynamo compile again."""
    import torch

    from fulmen._core import tracing

    return tracing.PYTORCH if isinstance(array, torch.Tensor) else find(name, array)


@compiled_as(_traced_framework_of)
def framework_of(name: str, array: object) -> Any:
    return BY_TYPE.get(type(array)) or (
        _traced_framework_of(name, array) if is_stand_in(array) else find(name, array)
    )


def dtype_of(name: str, array: Any) -> int:
    """Any number will do for a dtype that we lack: the extension refuses the array by name."""
    number: int = framework_of(name, array).numbers.get(array.dtype, dtypes.F32)
    return number


def reshaped(name: str, array: object, shape: Shape) -> Any:
    """A view if the strides allow one, or else a copy."""
    return framework_of(name, array).reshape(name, array, shape)


def broadcast(name: str, array: object, shape: Shape) -> Any:
    return framework_of(name, array).broadcast(name, array, shape)
