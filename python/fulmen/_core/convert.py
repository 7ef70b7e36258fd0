"""Arrays between NumPy and PyTorch, which exchange bf16 and FP8 only as integers."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def to_torch(array: NDArray[Any], device: str) -> torch.Tensor:
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.to(device).view(getattr(torch, array.dtype.name))


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    bits = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return bits.cpu().numpy().view(np.dtype(str(tensor.dtype).removeprefix("torch.")))
