"""What `torch.compile` traces in place of code that it cannot follow."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled_as(substitute: Callable[..., Any]) -> Callable[[Function], Function]:
    """Dynamo inlines `substitute` wherever it meets a call of the decorated function. Unlike
    `torch.compiler`'s decorators, this needs no import of PyTorch and adds nothing to a call."""

    def mark(function: Function) -> Function:
        vars(function)["_torchdynamo_inline"] = substitute
        return function

    return mark
