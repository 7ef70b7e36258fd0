"""Arrays with any leading dimensions, for operations that C defines on a matrix's rows."""

import math
from typing import Any

from fulmen._core.arguments import shape_of
from fulmen._core.call import call
from fulmen._core.frameworks import Shape, framework_of, reshaped

# Its name, the caller's array or None, its dtype, and the shape of one row.
Output = tuple[str, object, int, Shape]


class Rows:
    """The rows of an operation's first input, `matrix` once its leading dimensions are merged."""

    def __init__(self, name: str, array: Any) -> None:
        shape = shape_of(array)
        self._leading, self.row_shape = shape[:-1], shape[-1:]
        self.count = math.prod(self._leading)
        # What has no dimensions goes through as it is, for the extension to refuse.
        self._merges = len(shape) not in (0, 2)
        self.matrix = self._merged(name, array, self.row_shape) if self._merges else array

    def _merged(self, name: str, array: Any, row_shape: Shape) -> Any:
        return reshaped(name, array, (self.count, *row_shape))

    def one_each(self, name: str, array: Any) -> Any:
        """An optional input that holds a number for each row."""
        if array is None or not self._merges:
            return array
        framework_of(name, array)  # refuses what is no array
        if shape_of(array) not in (self._leading, (self.count,)):
            raise ValueError(f"{name}: expected shape {self._leading}, got {shape_of(array)}")
        return self._merged(name, array, ())

    def _field(self, name: str, given: Any, dtype: int, row_shape: Shape) -> object:
        merged = (self.count, *row_shape)
        if given is None or not self._merges:
            return given, dtype, merged
        framework, shape = framework_of(name, given), self._leading + row_shape
        if shape_of(given) != shape:
            raise ValueError(f"out: expected {name} of shape {shape}, got {shape_of(given)}")
        view = framework.view(given, merged)
        if view is None:
            raise ValueError(
                f"out: expected {name} whose leading dimensions step through memory as one"
            )
        return view, dtype, merged

    def call(
        self,
        operation: str,
        backend: str,
        threads: int | None,
        inputs: tuple[object, ...],
        *outputs: Output,
    ) -> Any:
        """As `call`, with the inputs that follow the first."""
        fields = [self._field(*output) for output in outputs]
        result = call(operation, backend, threads, self.matrix, *inputs, *fields)
        if not self._merges:
            return result
        parts = [
            part.reshape(self._leading + row_shape) if given is None else given
            for part, (_, given, _, row_shape) in zip(
                result if len(outputs) > 1 else [result], outputs, strict=True
            )
        ]
        return tuple(parts) if len(outputs) > 1 else parts[0]
